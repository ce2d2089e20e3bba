"""torch_npu's names, passed to our own functions."""

import numpy as np
import pytest

import ascendjax as aj

X = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aj.matmul(X, X, pertoken_scale=X), "matmul calls it x1_scale"),
        (lambda: aj.quant_matmul(X, X, x3=X), "quant_matmul does not have it"),
        (lambda: aj.matmul_all_reduce(X, X, hcom="name"), "calls it axis_name"),
        (lambda: aj.grouped_matmul(X, X, [2], split_item=3), "split_item is torch_npu's"),
        (lambda: aj.simulate(X, X, y_dtype="float16"), "simulate calls it output_dtype"),
        (lambda: aj.simulate(X, X, operator="npu_mm_all_reduce_base"), "'matmul_all_reduce'"),
        (lambda: aj.verify(X, X, X, target="A2", pertoken_scale=X), "verify calls it x1_scale"),
        (lambda: aj.assert_verifies(X, X, X, target="A2", scale=X), "calls it x2_scale"),
        (lambda: aj.verify(X, X, X, target="A2", operator="npu_quant_matmul"), "'matmul'"),
    ],
)
def test_the_error_points_to_torch_npu(call, message):
    with pytest.raises(aj.AscendError, match=f"{message}.*ascendjax.TorchNpu"):
        call()


def test_any_other_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="colour"):
        aj.matmul(X, X, colour=1)
