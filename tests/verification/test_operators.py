"""`simulate` and `verify` serve every operator."""

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import assert_same

GATHER = {"operator": "all_gather_matmul"}


def integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float16)


@pytest.mark.parametrize("driver", ["pmap", "shard_map", "serial"])
def test_all_gather_matmul(rng, driver):
    x1, x2 = integers(rng, 2, 3, 256), integers(rng, 2, 256, 5)
    expected = (x1.reshape(6, 256).astype(np.float32) @ x2.astype(np.float32)).astype(np.float16)
    assert_same(aj.simulate(x1, x2, driver=driver, target="A2", **GATHER), expected)
    assert aj.verify(expected, x1, x2, target="A2", **GATHER).verdict == "pass"
    assert aj.verify(expected[1], x1, x2, target="A2", rank=1, **GATHER).verdict == "pass"
    assert aj.verify(expected[0], x1, x2, target="A2", rank=1, **GATHER).verdict == "fail"


def test_a_fault_on_one_rank_of_a_gather_is_named_with_its_place(rng):
    x1, x2 = integers(rng, 4, 4, 256), integers(rng, 4, 256, 8)
    faulty = x2.copy()
    faulty[2, 128:] = 0
    actual = (x1.reshape(16, 256).astype(np.float32) @ faulty).astype(np.float16)
    (cause,) = aj.verify(actual, x1, x2, target="950", **GATHER).findings
    assert (cause.kind, cause.rank, cause.k_block, cause.factor) == ("k_block_factor", 2, 1, 0)
    assert cause.rows == (32, 48)


def test_the_950_applies_its_own_per_tensor_scale_to_gathered_rows(rng):
    x1, x2 = (integers(rng, 2, *s).astype(jax.numpy.float8_e4m3fn) for s in [(2, 256), (256, 3)])
    call = {"x1_scale": np.float32([[1], [2]]), "x2_scale": np.float32([[1], [1]]), **GATHER}
    sums = x1.reshape(4, 256).astype(np.float32) @ x2.astype(np.float32)
    own, gathered = sums * np.float32([[[1]], [[2]]]), sums * np.float32([[1], [1], [2], [2]])
    for target, right, wrong in (("950", own, gathered), (None, gathered, own)):
        options = {"target": target, "output_dtype": "float32", **call}
        assert aj.verify(right, x1, x2, **options).verdict == "pass"
        assert aj.verify(wrong, x1, x2, **options).verdict == "fail"


def test_one_ranks_partial(rng):
    x1, x2, bias = integers(rng, 4, 256), integers(rng, 256, 8), integers(rng, 8)
    call = {"target": "A3", "operator": "quant_matmul", "bias": bias}
    product = x1.astype(np.float32) @ x2
    report = aj.verify((product + bias).astype(np.float16), x1, x2, **call)
    assert (report.verdict, report.operator, report.rank_sums) == ("pass", "quant_matmul", ())
    assert aj.verify(product.astype(np.float16), x1, x2, **call).findings[0].kind == "bias"
    with pytest.raises(aj.AscendError, match="adds nothing over ranks"):
        aj.verify(product, x1, x2, order="ring", **call)
    with pytest.raises(aj.AscendError, match="operator is 'quant_matmul'"):
        aj.simulate(x1, x2, operator="quant_matmul")
