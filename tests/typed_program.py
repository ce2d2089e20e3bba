"""A user's program, for `mypy --strict`, which also reports an ignore comment that hides nothing.

So `correct` must have no error, and each line of `mistaken` must have the error that it names.
"""

from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj


def correct() -> None:
    x1, x2 = np.ones((2, 4, 256), np.float16), np.ones((2, 256, 8), np.float16)
    y = assert_type(aj.simulate(x1, x2, target="A3"), jax.Array)
    report = assert_type(aj.verify(y, x1, x2, target="A3"), aj.Report)
    assert report.verdict == "pass"
    assert not [finding for finding in report.findings if finding.kind == "rank_factor"]

    result = assert_type(aj.compare(y, np.full(y.shape, 512.0), standard="exact"), aj.Comparison)
    assert_type(result.standards["mere_mare"], aj.Outcome)
    assert_type(result.worst, tuple[aj.Mismatch, ...])
    _, executor = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        x1[0], x2[0], world_size=2, target="A3"
    )
    assert_type(executor, aj.aclnn.Executor)

    x, w = jnp.ones((4, 64)), jnp.ones((64, 8))
    quantizer = aj.Quantizer("float8_e4m3fn", "mx")
    left, right = aj.quantize(x, quantizer), aj.quantize(w, quantizer, axis=0)
    assert_type(aj.quant_matmul(left, right, output_dtype=jnp.float32), jax.Array)
    assert_type(aj.linear(x, w, recipe="mxfp8"), jax.Array)
    codes = aj.encode(x, "float4_e2m1fn", saturate=True, rounding="ties_away")
    assert_type(aj.decode(codes), jax.Array)
    assert_type(aj.aclnn.pack_fp4(codes), jax.Array)

    values, view = np.arange(4, dtype=np.int16), aj.vector.LocalTensor(0, "int16", 4)
    assert_type(aj.ands(values, values, 6, mask=[5, 0], repeat_time=1), jax.Array)
    buffer = aj.vector.UnifiedBuffer.zeros().write(view, values)
    assert_type(aj.ands(view, view, 6, 4, buffer=buffer), aj.vector.UnifiedBuffer)


def mistaken(x: jax.Array, report: aj.Report, result: aj.Comparison) -> None:
    aj.quant_matmul("a", "b")  # type: ignore[arg-type]
    aj.quantise(x)  # type: ignore[attr-defined]
    aj.simulate(x, x, target="A4")  # type: ignore[arg-type]
    aj.encode(x, "int8", saturate=True, rounding="nearest")  # type: ignore[arg-type]
    aj.decode("codes")  # type: ignore[arg-type]
    aj.ands(x, x, "6", 4)  # type: ignore[arg-type]
    aj.compare(x, x, standard="best")  # type: ignore[arg-type]
    print(report.verdict == "passed")  # type: ignore[comparison-overlap]
    print(report.findings[0].kind == "rank")  # type: ignore[comparison-overlap]
    print(result.verdict == "suspect")  # type: ignore[comparison-overlap]
    print(report.failures)  # type: ignore[attr-defined]


if __name__ == "__main__":
    correct()
