import jax
import pytest

from ascendjax._src.kernels import host


@pytest.fixture(scope="module", params=[False, True], ids=["float32_dots", "bfloat16_dots"])
def either_carrier(request):
    """Runs a module's tests on the route of each kind of processor, whichever this one is."""
    if request.param == host.has_fast_bfloat16_dot():
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "has_fast_bfloat16_dot", lambda: request.param)
        jax.clear_caches()
        yield
    jax.clear_caches()
