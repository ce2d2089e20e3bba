"""Whatever `jax.tree.map` does to a QuantizedArray's leaves, its values are right or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import assert_same

E4M3 = "float8_e4m3fn"
QUANTIZERS = [
    aj.Quantizer("int8", "tensor"),
    aj.Quantizer("hifloat8", "channel"),
    aj.Quantizer(E4M3, "mx"),
    aj.Quantizer("float4_e2m1fn", "mx"),
    aj.Quantizer(E4M3, (2, 32)),
]
CHANGES = {
    "first rows": lambda x: x[:2],
    "last rows": lambda x: x[1:],
    "first columns": lambda x: x[..., :32],
    "last columns": lambda x: x[..., 32:],
    "joined rows": lambda x: np.concatenate([x, x]),
    "joined columns": lambda x: np.concatenate([x, x], axis=min(x.ndim - 1, 1)),
    "stacked": lambda x: np.stack([x, x]),
    "transposed": lambda x: x.T,
}


def quantized(quantizer, axis=-1):
    x = np.random.default_rng(0).normal(size=(4, 48)) * 2.0 ** (np.arange(48) // 8)
    return jax.tree.map(np.asarray, aj.quantize(x if axis == -1 else x.T, quantizer, axis=axis))


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: f"{q.format}-{q.granularity}")
def test_cut_joined_or_transposed_leaves(quantizer):
    q = quantized(quantizer)
    values, right = np.asarray(q.dequantize()), 0
    for change in CHANGES.values():
        try:
            changed = jax.tree.map(change, q).dequantize()
        except aj.AscendError:
            continue
        assert_same(changed, change(values))
        right += 1
    assert right  # At least stacking is always accepted.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.uint8])
@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: f"{q.format}-{q.granularity}")
def test_cast_leaves_are_refused_on_every_route(quantizer, dtype):
    q = jax.tree.map(lambda x: x.astype(np.float32).astype(dtype), quantized(quantizer))
    x = np.ones((1, 48), np.float32)
    for use in (
        q.dequantize,
        lambda: q.T,
        lambda: aj.split_k(q, 1),
        lambda: aj.quant_matmul(x, q),
        lambda: aj.linear(x, q, recipe=aj.Recipe(None, None)),
    ):
        with pytest.raises(aj.AscendError, match="were cast"):
            use()


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=lambda q: f"{q.format}-{q.granularity}")
def test_transposing_is_quantizing_the_transposed_matrix(quantizer):
    q, expected = quantized(quantizer), quantized(quantizer, axis=-2)
    assert jax.tree.structure(q.T) == jax.tree.structure(expected)
    assert_same(q.T.dequantize(), np.asarray(q.dequantize()).T)
    assert q.T.scale.tobytes() == expected.scale.tobytes()
    assert jax.tree.structure(q.T.T) == jax.tree.structure(q)
