"""The vendor's static quantizer, with the vendor's arguments."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, flag, float_array, scale_array
from ascendjax._src.errors import bad_argument
from ascendjax._src.formats import codecs
from ascendjax._src.formats.table import FORMATS
from ascendjax._src.gradients import refuse_gradient
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization.tiling import Shape, axis_from_end


@on_any_mesh()
def ascend_quant(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    div_mode: bool,
    axis: int = -1,
) -> jax.Array:
    """`npu_quantize`: `x * scale + offset`, or `x / scale + offset`, rounded to int8.

    Each step is one float32 operation. The result rounds ties to even and saturates, and NaN gives
    0. Differentiating raises: use `fake_quantize`.

    Args:
        x: float16, bfloat16 or float32, of any shape.
        scale: one value, or one for each position along `axis`, which a Quantizer cannot express.
        offset: the zero point, shaped in either of those ways. It is added before rounding.
        div_mode: True divides, as the operator Quantize does. False multiplies, as AscendQuantV3
            does, so `scale` is then the reciprocal of a checkpoint's.
        axis: the axis along which scale and offset vary.

    Returns:
        int8, shaped like `x`.

    Examples:
        >>> aj.aclnn.ascend_quant(np.float16([1.25, 100]), 2.0, 1.0, div_mode=False).tolist()
        [4, 127]
    """
    divides = flag(div_mode, "div_mode")
    values = float_array(x, "x")
    axis = axis_from_end(axis, values.ndim)
    scales = _aligned_to_axis(
        float_array(scale_array(scale, "scale"), "scale"), "scale", values.shape, axis
    )
    offsets = (
        None
        if offset is None
        else _aligned_to_axis(_float_offsets(offset), "offset", values.shape, axis)
    )
    return _ascend_quant(values, scales, offsets, divides)


def _float_offsets(offset: ArrayLike) -> Array:
    array = scale_array(offset, "offset")
    if jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(jnp.float32)
    return float_array(array, "offset")


def _aligned_to_axis(given: Array, argument: str, shape: Shape, axis: int) -> Array:
    """Reshapes one value, or a vector along `axis`, so that it broadcasts against x."""
    aligned = [1] * len(shape)
    aligned[axis] = given.size
    is_vector = given.size == shape[axis] and given.shape in ((given.size,), tuple(aligned))
    if given.size != 1 and not is_vector:
        raise bad_argument(
            argument,
            f"has shape {given.shape}; give (1,), or ({shape[axis]},) "
            f"for axis {axis} of x {shape}.",
        )
    return given.reshape(aligned)


@functools.partial(jax.jit, static_argnums=3)
def _ascend_quant(
    x: jax.Array, scale: jax.Array, offset: jax.Array | None, divides: bool
) -> jax.Array:
    message = "ascend_quant has no gradient. For a straight-through one, use fake_quantize."
    x, scale, offset = jax.tree.map(
        lambda array: exact.widen(refuse_gradient(array, message)), exact.opaque((x, scale, offset))
    )
    scaled = exact.pin(exact.divide(x, scale) if divides else x * scale)
    shifted = scaled if offset is None else scaled + offset
    return codecs.cast(shifted, FORMATS["int8"], saturate=True, rounding="ties_even", key=None)
