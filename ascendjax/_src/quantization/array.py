"""Codes with their scales, as a pytree."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import Array, as_array, scale_array
from ascendjax._src.errors import AscendError, renaming
from ascendjax._src.formats.codecs import (
    check_unpacked,
    codes_from_bytes,
    element_values,
    packed_by_mistake,
    plain_codes,
)
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.quantization import statics
from ascendjax._src.quantization.default_axis import AxisSource, read_axis
from ascendjax._src.quantization.dequantize import dequantize
from ascendjax._src.quantization.given_scales import (
    E8M0_DTYPES,
    Static,
    check_fits_one_axis,
    is_stack_of_scales,
    read_zero_point,
    stored_scale,
)
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer
from ascendjax._src.quantization.tiling import other_axis, tiling_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array held as codes times scales. Make one with `quantize` or `from_codes`.

    It is a pytree whose leaves are `codes`, `scale` and any `zero_point`, so it passes through
    jit, vmap, pmap and shard_map, and may carry leading rank axes. Leaves that were cast, or cut or
    joined inside a block, are refused on use. To transpose it use `T`, never `jax.tree.map`: shapes
    cannot show that the scales of a square matrix now cover the wrong elements.

    Attributes:
        codes: one code per element, in the format's JAX dtype; uint8 for HiFloat8.
        scale: as the operator takes it. `(1,)` per tensor, else one float32 per block, or for MX
            float8_e8m0fnu with the blocks of the contracted axis in pairs on a new last axis.
        quantizer: static; gives the format and the block.
        axis: static; the contracted axis, counted from the end.
        k: static; that axis's length when the scales were made, which exposes a shard that
            starts inside a block.
        kept: static; the same for the other axis of a 2-D block, and otherwise None.
        zero_point: float32, laid out as `scale`; None if the quantizer is symmetric. A value is
            `(code - zero_point) * scale`.
        axis_source: static; "stated", or else "default" or "default of a square". A weight whose
            shape cannot show which axis is k is refused unless its axis was stated.

    Examples:
        >>> q = aj.quantize(jnp.ones((4, 96)), aj.Quantizer("float8_e4m3fn", "mx"))
        >>> q.codes.shape, q.scale.shape
        ((4, 96), (4, 2, 2))
    """

    codes: jax.Array
    scale: jax.Array
    quantizer: Quantizer = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    k: int = dataclasses.field(metadata={"static": True})
    kept: int | None = dataclasses.field(default=None, metadata={"static": True})
    zero_point: jax.Array | None = None
    axis_source: AxisSource = dataclasses.field(default="stated", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the codes."""
        return self.codes.shape

    @property
    def T(self) -> "QuantizedArray":
        """The transposed matrix, with its scales and its axis. In a stack, each matrix.

        Examples:
            >>> q = aj.quantize(jnp.ones((4, 96)), aj.Quantizer("float8_e4m3fn", "mx"))
            >>> q.T.shape, q.T.scale.shape, q.T.axis
            ((96, 4), (2, 4, 2), -2)
        """
        check_intact(self, "The QuantizedArray")
        if len(self.shape) < 2 or self.axis < -2:
            raise AscendError(
                f"T swaps the last two axes, but this array is {self.shape} with contracted axis "
                f"{self.axis}. Dequantize it, move its axes and quantize it again."
            )
        tiling = tiling_of(self.quantizer.granularity)
        scale, zero_point = jax.tree.map(tiling.transpose, (self.scale, self.zero_point))
        codes, axis = self.codes.swapaxes(-1, -2), other_axis(self.axis)
        return dataclasses.replace(self, codes=codes, scale=scale, zero_point=zero_point, axis=axis)

    @classmethod
    @on_any_mesh()
    def from_codes(
        cls,
        codes: ArrayLike,
        scale: ArrayLike,
        quantizer: Quantizer,
        *,
        axis: int | None = None,
        zero_point: ArrayLike | None = None,
    ) -> "QuantizedArray":
        """Wraps codes and scales from a checkpoint or a device, checking that they fit.

        Args:
            codes: in the format's dtype. A float format's may be uint8, with the bits of one code
                in each byte. Integer codes are signed: if a checkpoint's run from 0 to 15, take 8
                from them and from their zero points, and cast the codes to int4.
            scale: laid out as `scale` is. A per-tensor scale may be a scalar, a per-channel one
                may lack the contracted axis, and MX scales may be unpaired. With any granularity,
                float8_e8m0fnu and uint8 scales are E8M0 codes, which stand for `2**(code - 127)`.
            quantizer: says the format and the block, which is never guessed from shapes.
            axis: the contracted axis, by default the last. A square weight must state it.
            zero_point: for a quantizer with `symmetric=False`: signed integers or floats, laid
                out as `scale`, or one for all. It is minus the vendor's weight offset.

        Examples:
            >>> q = aj.QuantizedArray.from_codes(
            ...     np.int8([[1, 2], [3, 4]]), np.float32([1, 10]), aj.Quantizer("int8", "channel"))
            >>> q.dequantize().tolist()
            [[1.0, 2.0], [30.0, 40.0]]
        """
        check_quantizer(quantizer)
        format = FORMATS[quantizer.format]
        given = plain_codes(as_array(codes, "codes"))
        if given.dtype not in (format.dtype, np.uint8):
            raise AscendError(
                f"codes is {given.dtype}, but the quantizer's format is {format.name}. Pass codes "
                "of that format or their uint8 bytes. Codes that are held in a wider dtype need "
                "astype; to make codes from values, use quantize."
            )
        check_unpacked(given, format.name, "codes")
        check_signed(given.dtype, format.name, "codes")
        k_axis, source = read_axis(axis, given.shape)
        scales = scale_array(scale, "scale")
        zeros = read_zero_point(zero_point, "zero_point", quantizer)
        if axis is None:
            check_fits_one_axis(Static(scales, zeros), "", quantizer, given.shape)
        if scales.dtype.name in E8M0_DTYPES and not tiling_of(quantizer.granularity).powers_of_two:
            scales = element_values(exact.opaque(jnp.array(scales)), E8M0)
        stored = stored_scale(scales, quantizer, given.shape, k_axis)
        if (packed := packed_by_mistake(given, format.name)) is not False:
            stored = jnp.where(packed.any(), np.array(np.nan, stored.dtype), stored)
        typed = codes_from_bytes(exact.opaque(jnp.array(given)), format)
        q = dataclasses.replace(whole_array(typed, stored, quantizer, k_axis), axis_source=source)
        return q if zeros is None else _with_zero_point(q, zeros)

    def dequantize(self) -> jax.Array:
        """Returns each code's value, less any zero point, times its scale, in float32.

        A NaN or Inf scale makes its whole block NaN. Differentiable in a float scale.

        Examples:
            >>> q = aj.quantize(jnp.array([1.0, 17.0]), aj.Quantizer("float8_e4m3fn", "mx"))
            >>> q.dequantize().tolist()
            [1.0, 16.0]
        """
        return _dequantize(self)


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="ascendjax.QuantizedArray",
    serialize_auxdata=statics.serialize,
    deserialize_auxdata=statics.deserialize,
)


def check_signed(dtype: np.dtype, format: str, argument: str) -> None:
    """Refuses uint8 for an integer format: it may hold unsigned codes, or signed codes' bits."""
    if dtype == np.uint8 and format in FORMATS and FORMATS[format].kind == "int":
        middle = -int(FORMATS[format].min)
        raise AscendError(
            f"{argument} is uint8, but {format} is signed, so it can be read two ways. For "
            f"unsigned codes from 0 to {2 * middle - 1}, as GPTQ and AWQ store them, pass "
            f"({argument}.astype(jnp.int16) - {middle}).astype(jnp.{format}), and take {middle} "
            f"from their zero points too. For the bits of signed codes, pass "
            f"{argument}.{'view' if format == 'int8' else 'astype'}(jnp.{format})."
        )


def whole_array(
    codes: jax.Array,
    scale: jax.Array,
    quantizer: Quantizer,
    axis: int,
    zero_point: jax.Array | None = None,
) -> QuantizedArray:
    """An array whose first block starts at its first element."""
    lines_in_block = tiling_of(quantizer.granularity).block[0] or 1
    spans_lines = lines_in_block > 1 and codes.ndim > 1
    kept = codes.shape[other_axis(axis)] if spans_lines else None
    return QuantizedArray(codes, scale, quantizer, axis, codes.shape[axis], kept, zero_point)


def _with_zero_point(q: QuantizedArray, zero_point: Array) -> QuantizedArray:
    if zero_point.size == 1:
        zero_point = jnp.broadcast_to(zero_point.reshape(()), q.scale.shape)
    with renaming(scale="zero_point"):
        stored = stored_scale(zero_point, q.quantizer, q.shape, q.axis)
    q = dataclasses.replace(q, zero_point=stored)
    _check_zero_point(q, "The QuantizedArray")
    return q


@on_any_mesh()
@jax.jit
def _dequantize(q: QuantizedArray) -> jax.Array:
    check_intact(q, "The QuantizedArray")
    q = exact.opaque(q)
    tiling = tiling_of(q.quantizer.granularity)
    return dequantize(q.codes, q.quantizer.format, q.scale, tiling, q.axis, q.zero_point)


def check_intact(q: QuantizedArray, argument: str) -> None:
    """Refuses an array whose leaves were cast, cut, joined or moved so that they no longer fit."""
    _check_dtypes(q, argument)
    granularity, tiling = q.quantizer.granularity, tiling_of(q.quantizer.granularity)
    if len(q.shape) < (2 if q.kept else -q.axis):
        raise AscendError(f"{argument} has lost an axis of its blocks: its codes are {q.shape}.")
    if tiling.varies_along_k:
        _check_whole_blocks(q, q.axis, q.k, argument)
    if q.kept is not None:
        _check_whole_blocks(q, other_axis(q.axis), q.kept, argument)
    expected = tiling.stored_shape(q.shape, q.axis)
    is_stack = tiling.per_tensor and is_stack_of_scales(q.scale.shape, q.shape)
    if q.scale.shape != expected and not is_stack:
        raise AscendError(
            f"{argument} has codes {q.shape} and scale {q.scale.shape}, but {granularity!r} scales "
            f"for those codes are {expected}. Shard both alike, as split_k does; to transpose, "
            "use its T."
        )
    _check_zero_point(q, argument)


def _check_zero_point(q: QuantizedArray, argument: str) -> None:
    def describe(leaf: jax.Array | None) -> str:
        return "None" if leaf is None else f"{leaf.dtype} of shape {leaf.shape}"

    found, expected = describe(q.zero_point), describe(None if q.quantizer.symmetric else q.scale)
    if found != expected:
        raise AscendError(
            f"{argument} has the zero point {found}, but its quantizer and its scale call for "
            f"{expected}. Treat the scale and the zero point alike, or use from_codes."
        )


def _check_dtypes(q: QuantizedArray, argument: str) -> None:
    codes = FORMATS[q.quantizer.format].dtype.name
    if tiling_of(q.quantizer.granularity).powers_of_two:
        # If both leaves are uint8, they may have been cast as well as viewed.
        allowed = [(codes, E8M0), ("uint8", E8M0), (codes, "uint8")]
    else:
        allowed = [(codes, "float32"), ("uint8", "float32"), (codes, "float64")]
    if (q.codes.dtype.name, q.scale.dtype.name) not in allowed:
        raise AscendError(
            f"{argument} has {q.codes.dtype} codes and a {q.scale.dtype} scale, but its quantizer "
            f"gives {codes} and {allowed[0][1]}: its leaves were cast. In jax.tree.map, pass it by "
            "with is_leaf=lambda x: isinstance(x, QuantizedArray); to wrap bytes, use from_codes."
        )


def _check_whole_blocks(q: QuantizedArray, axis: int, quantized: int, argument: str) -> None:
    """Refuses an axis that was `quantized` long, and was then cut or joined inside a block."""
    tiling, length = tiling_of(q.quantizer.granularity), q.shape[axis]
    block = tiling.block_in(q.shape, q.axis)[axis]
    if length != quantized and length % block:
        raise AscendError(
            f"{argument} holds {length} of the {quantized} values that were quantized along "
            f"axis {axis}, which is not a multiple of the block, {block}. So some shard "
            "starts inside a block and would take the wrong scales. Quantize each shard by "
            "itself, or use split_k."
        )
    stored_together = 2 * block if tiling.paired else block
    if length > quantized and quantized % stored_together:
        raise AscendError(
            f"{argument} was joined along axis {axis} from parts of {quantized}, which is not a "
            f"multiple of {stored_together}, so the later parts would take the wrong scales. "
            "Join the float arrays first, and then quantize."
        )
