import pytest


@pytest.fixture(autouse=True)
def seeded_torch():
    pytest.importorskip("torch").manual_seed(0)
