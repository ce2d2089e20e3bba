import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from tests.layers.support import assert_close, fake, gradients, normal, pullback

INT8 = aj.Quantizer("int8", "channel")
# The two sides differ, so an exchange of x and w shows.
RECIPE = aj.Recipe(aj.Quantizer("int4", "channel"), INT8, grad=INT8)


@pytest.mark.parametrize(
    ("subscripts", "x_shape", "w_shape"),
    [
        ("bsec,ecf->fbes", (2, 3, 4, 5), (4, 5, 6)),
        ("...k, ...kn", (2, 3, 4), (3, 4, 5)),
        ("b...k,...nk->n...b", (2, 1, 4), (3, 5, 4)),
        ("zk,kA", (2, 4), (4, 3)),
        ("iik,knj->in", (3, 3, 4), (4, 2, 5)),
        ("ak,kn->an", (2, 1), (4, 3)),
    ],
)
def test_subscripts_mean_what_they_mean_in_numpy(rng, subscripts, x_shape, w_shape):
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in (x_shape, w_shape))
    actual = aj.einsum_with(aj.Recipe(None, None))(subscripts, x, w)
    np.testing.assert_array_equal(actual, np.einsum(subscripts, x, w), strict=True)


@pytest.mark.thorough
def test_x_is_the_first_operand_and_k_runs_in_the_weights_order(rng):
    x, w, g = normal(rng, 5, 3, 4), normal(rng, 4, 3, 6), normal(rng, 6, 5)
    einsum = aj.einsum_with(RECIPE)
    y, (dx, dw) = pullback(lambda x, w: einsum("tah,had->dt", x, w), g, x, w)
    rows, matrix = x.swapaxes(1, 2).reshape(5, 12), w.reshape(12, 6)
    assert_close(y.T, fake(rows, RECIPE.x, 1) @ fake(matrix, RECIPE.w, 0))
    expected = gradients(rows, matrix, g.T, RECIPE)
    assert_close(dx.swapaxes(1, 2).reshape(5, 12), expected[0])
    assert_close(dw.reshape(12, 6), expected[1])


@pytest.mark.thorough
def test_flax_and_quantized_weights(rng, nnx):
    einsum, x = aj.einsum_with("w8a16"), normal(rng, 2, 8)
    layer = nnx.Einsum("td,ndh->nth", (3, 8, 4), einsum_op=einsum, rngs=nnx.Rngs(0))
    q = aj.quantize(layer.kernel[...], INT8, axis=1)
    assert_close(layer(x), np.einsum("td,ndh->nth", x, q.dequantize()))
    np.testing.assert_array_equal(einsum("td,ndh->nth", x, q), layer(x))
    assert einsum == aj.einsum_with("w8a16")


def test_out_sharding_is_the_outputs(rng):
    x, w = normal(rng, 4, 8), normal(rng, 8, 6)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "r"))):
        split = jax.device_put((x, w), (P(None, "r"), P("r", None)))
        y = aj.einsum_with("int8")("mk,kn->nm", *split, out_sharding=P("data"))
    assert y.sharding.spec == P("data", None)
    assert_close(y, (fake(x, INT8, 1) @ fake(w, INT8, 0)).T)


def test_refusals():
    einsum, x = aj.einsum_with("int8"), jnp.ones((2, 3))
    with pytest.raises(aj.AscendError, match="3 operands"):
        einsum("ab,bc,cd", x, x.T, x)
    with pytest.raises(aj.AscendError, match=r"x \(2, 3\) and w \(2, 3\)"):
        einsum("ab,bc", x, x)
