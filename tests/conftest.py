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


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def nnx():
    """Flax NNX uses JAX's private names, so it may not import until it has caught up with JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
