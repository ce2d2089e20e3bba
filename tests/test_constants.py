"""Every entry point hides its arrays from XLA's folding, which reorders a transposed constant.

`test_exact.py` shows that fault in the same loop, without the library.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import assert_same

E4M3 = "float8_e4m3fn"
CHANNEL, BLOCK = aj.Quantizer(E4M3, "channel"), aj.Quantizer(E4M3, (128, 128))
EYE = np.eye(8, dtype=np.float32)


def wrap(codes, quantizer=BLOCK, scale=((1.0,),)):
    return aj.QuantizedArray.from_codes(codes, np.float32(scale), quantizer, axis=0)


def sum_ranks(x):
    return jax.vmap(lambda p: aj.reduce_scatter(p, axis_name="r", order="ring"), 1, axis_name="r")(
        x
    )


CALLS = {
    "encode": ("float32", lambda w: aj.decode(aj.encode(w, E4M3, saturate=True))),
    "decode": (E4M3, aj.decode),
    "quantize": ("bfloat16", lambda w: aj.quantize(w, CHANNEL).dequantize()),
    "dequantize": (E4M3, lambda w: wrap(w).dequantize()),
    "from_bytes": ("uint8", lambda w: aj.decode(wrap(w).codes)),
    "fake_quantize": ("bfloat16", lambda w: aj.fake_quantize(w, CHANNEL)),
    "plain": ("bfloat16", lambda w: aj.quant_matmul(EYE, w)),
    "block": (E4M3, lambda w: aj.quant_matmul(EYE, wrap(w))),
    "transposed": (
        E4M3,
        lambda w: aj.quant_matmul(EYE[:, :4], w, x2_scale=EYE[:1, :1], transpose_x2=True),
    ),
    "linear": ("bfloat16", lambda w: aj.linear(EYE, w, recipe="mxfp8")),
    "reduce_scatter": ("bfloat16", sum_ranks),
    "words": ("int32", lambda w: aj.aclnn.unpack_scale(w, truncate=False)),
    "ands": ("int16", jax.vmap(lambda row: aj.ands(row, row, 7, 4))),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_closed_over_transposed_constant(name):
    dtype, call = CALLS[name]
    stored = jnp.asarray((np.arange(32).reshape(4, 8) % 15).astype(jnp.dtype(dtype)))

    expected = call(stored.T)

    @jax.jit
    def in_a_loop(start):
        def step(index, _):
            return call(jax.lax.dynamic_slice_in_dim(stored.T, 8 * index, 8))

        return jax.lax.fori_loop(0, 1, step, start)

    assert_same(in_a_loop(jnp.zeros_like(expected)), expected)
