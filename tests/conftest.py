from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import ascendjax as aj

aj.use_virtual_devices(8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Odd, so that a sample meets both values of a two-way parameter.
SAMPLE_STRIDE = 5


@pytest.hookimpl(tryfirst=True)  # Before -m selects by the marks.
def pytest_collection_modifyitems(items):
    """Leaves most cases of a `sampled` test to the thorough run, since each one compiles anew."""
    cases_seen = Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            if cases_seen[item.function] % SAMPLE_STRIDE:
                item.add_marker(pytest.mark.thorough)
            cases_seen[item.function] += 1


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def nnx():
    """Flax NNX uses JAX's private names, so it may not import until it has caught up with JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
