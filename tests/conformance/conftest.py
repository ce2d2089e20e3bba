"""Expected values from the vendor, kept outside the project."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def conformance_dir():
    folder = os.environ.get("ASCENDJAX_CONFORMANCE_DIR")
    if not folder:
        pytest.skip("ASCENDJAX_CONFORMANCE_DIR is not set")
    return Path(folder)
