"""Every family of faults runs on every kind of call, and none reports a cause for noise."""

import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.selection import quick_cases

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
RANKED = "matmul_reduce_scatter", "all_gather_matmul", "matmul_all_reduce"
SHAPES = (1, 1, 1), (6, 70, 1), (1, 130, 33), (34, 200, 50)


def arrays(rng, scheme, own, count, m, k, n):
    """The keywords of a call. `own` and `count` are the leading axes of x1 and x2."""

    def scales(*shape):
        return rng.uniform(0.01, 0.03, shape).astype(F32)

    def codes(*shape, dtype=np.int8):
        return rng.integers(-7, 8, shape).astype(dtype)

    x1, x2, bias = codes(*own, m, k), codes(*count, k, n), rng.normal(size=(*count, n))
    if scheme == "plain":
        x2 = rng.normal(size=(*count, n, k))
        return {
            "x1": x1.astype(F16),
            "x2": x2.astype(F16),
            "transpose_x2": True,
            "bias": bias.astype(F16),
        }
    if scheme == "int32":
        return {"x1": x1, "x2": x2, "bias": (9 * bias).astype(np.int32), "output_dtype": "int32"}
    if scheme == "weights":
        call = {"x1": x1.astype(BF16), "x2": x2.astype(ml_dtypes.int4), "group_size": 64}
        grid = *count, -(-k // 64), n
        return call | {
            "x2_scale": scales(*grid).astype(BF16),
            "x2_offset": codes(*grid, dtype=BF16),
        }
    call = {"x1": x1, "x2": x2, "bias": bias.astype(F32), "output_dtype": "bfloat16"}
    if scheme == "channel":
        return call | {"x1_scale": scales(*own, m, 1), "x2_scale": scales(*count, 1, n)}
    if scheme == "tensor":
        call["output_dtype"] = "float32"
        return call | {"x1_scale": scales(*own, 1), "x2_scale": scales(*count, 1)}
    call |= {name: call[name].astype(F32).astype(ml_dtypes.float8_e4m3fn) for name in ("x1", "x2")}
    if scheme == "block":
        call["x1_scale"] = scales(*own, -(-m // 16), -(-k // 64))
        return call | {
            "x2_scale": scales(*count, -(-k // 64), -(-n // 16)),
            "group_size": (16, 16, 64),
        }
    call["x1_scale"] = rng.integers(120, 126, (*own, m, -(-k // 64), 2)).astype(np.uint8)
    return call | {"x2_scale": rng.integers(120, 126, (*count, -(-k // 64), n, 2)).astype(np.uint8)}


def right_output(rng, operator, scheme, m, k, n):
    """A call's keywords, and what the library computes for it."""
    if operator in RANKED:
        m *= 3 if operator == "matmul_reduce_scatter" else 1
        call = arrays(rng, scheme, (3,), (3,), m, k, n) | {"operator": operator}
        if operator == "matmul_all_reduce" and scheme == "plain":
            call["residual"] = rng.normal(size=(3, m, n)).astype(F16)
        return call, aj.simulate(**call, driver="serial")
    if operator == "grouped_matmul":
        call = arrays(rng, scheme, (), (3,), m + 2, k, n)
        call |= {"group_list": [m // 2, 0, m - m // 2], "group_list_type": "sizes"}
    else:
        batch = (2,) * (operator == "batch")
        call = arrays(rng, scheme, batch, batch, m, k, n)
        if batch and "bias" in call:
            call["bias"] = call["bias"][:, None]
        if batch and scheme == "tensor":
            call |= {name: call[name][0] for name in ("x1_scale", "x2_scale")}
    operator = "matmul" if operator == "batch" else operator
    return call | {"operator": operator}, getattr(aj, operator)(**call)


CALLS = [
    (operator, scheme)
    for operator in (*RANKED, "quant_matmul", "matmul", "batch", "grouped_matmul")
    for scheme in ("plain", "channel", "tensor", "block", "mx", "int32", "weights")
    if scheme not in ("int32", "weights") or operator not in (*RANKED[:2], "quant_matmul")
]


def check_noise(rng, operator, scheme, shape):
    call, right = right_output(rng, operator, scheme, *shape)
    right = np.asarray(right)
    values = right.astype(float)
    for size in (1, 0.01):
        noisy = values + (size * values.std() + 1e-3) * rng.normal(size=values.shape)
        report = aj.verify(noisy.astype(right.dtype), **call, target=None)
        allowed = {"unexplained", "region", "rounding" if size < 1 else ""}
        if report.failing > 100:  # A few elements can fit a cause by chance.
            assert {x.kind for x in report.findings} <= allowed, str(report)
        assert bool(report.findings) == (report.verdict != "pass")


@pytest.mark.parametrize(
    ("operator", "scheme"),
    quick_cases(CALLS[::6], "matmul_reduce_scatter-plain", "grouped_matmul-weights", name="-".join),
)
def test_some_calls(rng, operator, scheme):
    check_noise(rng, operator, scheme, SHAPES[-1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("operator", "scheme"), CALLS)
def test_all_calls(rng, operator, scheme, shape):
    check_noise(rng, operator, scheme, shape)
