"""`QuantizedArray`, a pytree of codes and scales, and `split_k`, which shards it over ranks.

After those two come the checks of an array's leaves, the readers of the scales and zero points
that users give, and the JSON form of the static fields, for saved files and `jax.export`.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import AnyArray, Array, as_array, is_known, scale_array
from ascendjax._src.errors import AscendError, bad_argument, check_choice, renaming, static_int
from ascendjax._src.formats.codecs import (
    check_unpacked,
    codes_from_bytes,
    element_values,
    packed_byte_mask,
    plain_codes,
)
from ascendjax._src.formats.table import E8M0, FORMATS
from ascendjax._src.meshes import Splits, on_any_mesh, splits_of
from ascendjax._src.quantization import tiling
from ascendjax._src.quantization.default_axis import AxisSource, is_square, read_axis
from ascendjax._src.quantization.quantizer import Quantizer, check_quantizer
from ascendjax._src.quantization.tiling import PER_LINE, Shape, dequantize, other_axis, tiling_of

# quantizer, axis, k, kept and axis_source.
StaticFields = tuple[Quantizer, int, int, int | None, AxisSource]


E8M0_DTYPES = (E8M0, "uint8")

_EXPORT_VERSION = 1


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
        k: static; that axis's length when the scales were made, which is used to detect a
            shard that starts inside a block.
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
        check_leaves_match(self, "The QuantizedArray")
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
                in each byte. Integer codes are signed: if a checkpoint's run from 0 to 15,
                subtract 8 from them and from their zero points, and cast the codes to int4.
            scale: laid out as `scale` is. A per-tensor scale may be a scalar, a per-channel one
                may lack the contracted axis, and MX scales may be unpaired. With any granularity,
                float8_e8m0fnu and uint8 scales are E8M0 codes, which stand for `2**(code - 127)`.
            quantizer: gives the format and the block, which is never guessed from shapes.
            axis: the contracted axis, by default the last. A square weight must state it.
            zero_point: for a quantizer with `symmetric=False`: signed integers or floats, laid
                out as `scale`, or one for all. It is minus the vendor's weight offset.

        Examples:
            >>> q = aj.QuantizedArray.from_codes(
            ...     np.int8([[1, 2], [3, 4]]), np.float32([1, 10]),
            ...     aj.Quantizer("int8", "channel"), axis=-1)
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
            _refuse_ambiguous_axis(StaticScale(scales, zeros), "", quantizer, given.shape)
        if scales.dtype.name in E8M0_DTYPES and not tiling_of(quantizer.granularity).powers_of_two:
            scales = element_values(exact.opaque(jnp.array(scales)), E8M0)
        stored = _stored_scale(scales, quantizer, given.shape, k_axis)
        if (packed := packed_byte_mask(given, format.name)) is not False:
            stored = jnp.where(packed.any(), np.array(np.nan, stored.dtype), stored)
        typed = codes_from_bytes(exact.opaque(jnp.array(given)), format)
        q = dataclasses.replace(
            unsharded_array(typed, stored, quantizer, k_axis), axis_source=source
        )
        return q if zeros is None else _with_zero_point(q, zeros)

    def dequantize(self) -> jax.Array:
        """Returns `(code - zero_point) * scale` for each element, in float32.

        A NaN or Inf scale makes its whole block NaN. Differentiable in a float scale.

        Examples:
            >>> q = aj.quantize(jnp.array([1.0, 17.0]), aj.Quantizer("float8_e4m3fn", "mx"))
            >>> q.dequantize().tolist()
            [1.0, 16.0]
        """
        return _dequantize(self)


def _splits_of_shards(arguments: Mapping[str, Any]) -> Splits:
    """Returns the sharding of `split_k`'s result: the rank axis takes the mesh axes of k."""
    x = arguments["x"]
    splits = splits_of(x)
    if not splits:
        return []
    axis = x.axis if isinstance(x, QuantizedArray) else arguments["axis"]
    axis = -1 if axis is None else axis
    k_split, splits[axis] = splits[axis], ()
    return [k_split, *splits]


@overload
def split_k(x: QuantizedArray, ranks: int, *, axis: int | None = ...) -> QuantizedArray: ...
@overload
def split_k(x: AnyArray, ranks: int, *, axis: int | None = ...) -> AnyArray: ...
@on_any_mesh(_splits_of_shards)
def split_k(
    x: Array | QuantizedArray, ranks: int, *, axis: int | None = None
) -> Array | QuantizedArray:
    """Cuts the contracted axis into equal shards and stacks them on a new leading rank axis.

    The values do not change. A QuantizedArray's scales are regrouped, which is exact when no
    block of a shard overlaps two of the original blocks; any other split is refused.
    Differentiable in a float array or a float scale.

    Args:
        x: an array or a QuantizedArray.
        ranks: the number of shards, which must divide k.
        axis: the contracted axis. By default a QuantizedArray's own, and otherwise the last.

    Examples:
        >>> aj.split_k(jnp.ones((256, 16)), 4, axis=0).shape
        (4, 64, 16)
    """
    ranks = static_int("ranks", ranks, 1)
    if not isinstance(x, QuantizedArray):
        array = as_array(x, "x")
        return _split(array, ranks, read_axis(axis, array.shape)[0])  # type: ignore[type-var]
    if axis not in (None, -1) and read_axis(axis, x.shape)[0] != x.axis:
        raise AscendError(
            f"axis is {axis}, but x was quantized with contracted axis {x.axis + len(x.shape)}. "
            "Leave axis out, or quantize along the axis that the matmul contracts."
        )
    check_leaves_match(x, "x")
    codes = _split(x.codes, ranks, x.axis)
    # The axis stays ambiguous only if the matrix was square and this call states no axis.
    is_ambiguous = x.axis_source == "default of a square" and axis is None
    return dataclasses.replace(
        x,
        codes=codes,
        scale=_split_scale(x, x.scale, ranks),
        zero_point=None if x.zero_point is None else _split_scale(x, x.zero_point, ranks),
        axis_source=x.axis_source if is_ambiguous else "stated",
        k=codes.shape[x.axis],
    )


class StaticScale(NamedTuple):
    """A static scale and zero point: the user gives them, so they do not depend on the data."""

    scale: Array
    zero_point: Array | None = None


def unsharded_array(
    codes: jax.Array,
    scale: jax.Array,
    quantizer: Quantizer,
    axis: int,
    zero_point: jax.Array | None = None,
) -> QuantizedArray:
    """Builds a QuantizedArray that is not a shard, so its first block starts at element 0."""
    lines_in_block = tiling_of(quantizer.granularity).block[0] or 1
    spans_lines = lines_in_block > 1 and codes.ndim > 1
    kept = codes.shape[other_axis(axis)] if spans_lines else None
    return QuantizedArray(codes, scale, quantizer, axis, codes.shape[axis], kept, zero_point)


def check_leaves_match(q: QuantizedArray, argument: str) -> None:
    """Refuses an array whose codes and scales no longer match after a cast, slice or join."""
    _check_dtypes(q, argument)
    granularity, tiling = q.quantizer.granularity, tiling_of(q.quantizer.granularity)
    if len(q.shape) < (2 if q.kept else -q.axis):
        raise AscendError(f"{argument} has lost an axis of its blocks: its codes are {q.shape}.")
    if tiling.varies_along_k:
        _check_whole_blocks(q, q.axis, q.k, argument)
    if q.kept is not None:
        _check_whole_blocks(q, other_axis(q.axis), q.kept, argument)
    expected = tiling.stored_shape(q.shape, q.axis)
    is_stack = tiling.per_tensor and _is_stack_of_scales(q.scale.shape, q.shape)
    if q.scale.shape != expected and not is_stack:
        raise AscendError(
            f"{argument} has codes {q.shape} and scale {q.scale.shape}, but {granularity!r} scales "
            f"for those codes are {expected}. Shard both in the same way, as split_k does; "
            "to transpose, use its T."
        )
    _check_zero_point(q, argument)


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


def read_static(
    scale: object, zero_point: object, prefix: str, x: Array, quantizer: Quantizer, axis: int | None
) -> StaticScale | None:
    """Reads the arguments `<prefix>scale` and `<prefix>zero_point`. Returns None without them.

    Call it outside jit, where the values are known. `axis` is None where the user stated none.
    """
    if scale is None and zero_point is None:
        return None
    zeros = read_zero_point(zero_point, f"{prefix}zero_point", quantizer)
    if scale is None:
        complaint = f"is given without {prefix}scale; give both, or neither for dynamic ones."
        raise bad_argument(f"{prefix}zero_point", complaint)
    static = StaticScale(scale_array(scale, f"{prefix}scale"), zeros)
    if axis is None:
        _refuse_ambiguous_axis(static, prefix, quantizer, x.shape)
    if _has_zero_scale_on_nonzero_block(static.scale, x, quantizer, read_axis(axis, x.shape)[0]):
        raise bad_argument(
            f"{prefix}scale",
            "holds 0, which would turn every value under it into 0. Give a positive scale, such "
            "as quantizer.scale_for(amax) for an amax above 0.",
        )
    return static


def read_zero_point(zero_point: object, argument: str, quantizer: Quantizer) -> Array | None:
    """Returns a user's zero point in float32. It is required if asymmetric, and else refused."""
    if quantizer.symmetric:
        if zero_point is not None:
            fix = "Make it with symmetric=False, or leave the zero point out."
            raise bad_argument(argument, f"is given, but the quantizer is symmetric. {fix}")
        return None
    if zero_point is None:
        fix = "give one with the scale, as from quantizer.scale_and_zero_point_for."
        raise bad_argument(argument, f"is missing, but the quantizer has symmetric=False; {fix}")
    array = scale_array(zero_point, argument)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if not (is_float or jnp.issubdtype(array.dtype, jnp.signedinteger)):
        raise bad_argument(
            argument,
            f"is {array.dtype}; pass signed integers or floats. The codes are signed, so take "
            f"{-FORMATS[quantizer.format].min:.0f} from the zero point of unsigned ones.",
        )
    return exact.widen(array) if isinstance(array, jax.Array) else array.astype(np.float32)


def static_grids(
    static: StaticScale, quantizer: Quantizer, shape: Shape, axis: int
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the static scales and zero points, each as a grid."""
    scales = static_grid(static.scale, quantizer, shape, axis)
    if static.zero_point is None:
        return scales, None
    with renaming(scale="zero_point"):
        return scales, static_grid(static.zero_point, quantizer, shape, axis)


def static_grid(scale: Array, quantizer: Quantizer, shape: Shape, axis: int) -> jax.Array:
    """Returns a static scale as a grid. A single number is used for every block."""
    tiling = tiling_of(quantizer.granularity)
    grid = tiling.grid_shape(shape, axis)
    whole = jnp.broadcast_to(scale.reshape(()), grid) if scale.size == 1 else scale
    stored = _stored_scale(whole, quantizer, shape, axis)
    if not tiling.per_tensor:
        return tiling.to_grid(stored, shape, axis)
    if stored.size != math.prod(grid):
        complaint = f"has shape {scale.shape}, but a per-tensor scale is one number."
        raise bad_argument("scale", complaint)
    return stored.reshape(grid)


def to_json(static_fields: StaticFields) -> dict[str, object]:
    """Returns the static fields of a QuantizedArray as plain JSON values."""
    quantizer, axis, k, kept, source = static_fields
    sizes = {"k": int(k), "kept": None if kept is None else int(kept)}
    return {"quantizer": dataclasses.asdict(quantizer), "axis": axis, "axis_is": source} | sizes


def from_json(fields: Mapping[str, Any]) -> StaticFields:
    """The inverse of `to_json`."""
    axis, source = static_int("axis", fields["axis"], high=-1), fields["axis_is"]
    check_choice("axis_is", source, get_args(AxisSource))
    kept = None if fields["kept"] is None else static_int("kept", fields["kept"], 0)
    return Quantizer(**fields["quantizer"]), axis, static_int("k", fields["k"], 0), kept, source


def register_for_export(
    node: type,
    write: Callable[[Any], dict[str, object]],
    read: Callable[[Mapping[str, Any]], object],
) -> None:
    """Lets `jax.export` store a pytree class, whose static fields these functions convert."""

    def serialize(static_fields: object) -> bytes:
        return json.dumps({"version": _EXPORT_VERSION} | write(static_fields)).encode()

    def deserialize(data: bytes) -> object:
        fields = json.loads(data)
        if fields["version"] != _EXPORT_VERSION:
            raise AscendError(
                f"The exported function has a {node.__name__} of version {fields['version']}, and "
                f"this release reads version {_EXPORT_VERSION}. Upgrade ascendjax."
            )
        return read(fields)

    jax.export.register_pytree_node_serialization(
        node,
        serialized_name=f"ascendjax.{node.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=deserialize,
    )


def _with_zero_point(q: QuantizedArray, zero_point: Array) -> QuantizedArray:
    if zero_point.size == 1:
        zero_point = jnp.broadcast_to(zero_point.reshape(()), q.scale.shape)
    with renaming(scale="zero_point"):
        stored = _stored_scale(zero_point, q.quantizer, q.shape, q.axis)
    q = dataclasses.replace(q, zero_point=stored)
    _check_zero_point(q, "The QuantizedArray")
    return q


def dequantized(q: QuantizedArray) -> jax.Array:
    """Does the work of `dequantize`. It is not jitted, so it is not compiled where it is unused."""
    check_leaves_match(q, "The QuantizedArray")
    q = exact.opaque(q)
    tiling = tiling_of(q.quantizer.granularity)
    return dequantize(q.codes, q.quantizer.format, q.scale, tiling, q.axis, q.zero_point)


_dequantize = on_any_mesh()(jax.jit(dequantized))


def _check_zero_point(q: QuantizedArray, argument: str) -> None:
    def type_of(leaf: jax.Array | None) -> tuple[np.dtype, Shape] | None:
        return None if leaf is None else (leaf.dtype, leaf.shape)

    def describe(leaf: jax.Array | None) -> str:
        return "None" if leaf is None else f"{leaf.dtype} of shape {leaf.shape}"

    template = None if q.quantizer.symmetric else q.scale
    if type_of(q.zero_point) != type_of(template):
        found, expected = describe(q.zero_point), describe(template)
        raise AscendError(
            f"{argument} has the zero point {found}, but its quantizer and its scale require "
            f"{expected}. Change the scale and the zero point in the same way, or use from_codes."
        )


def _check_dtypes(q: QuantizedArray, argument: str) -> None:
    codes = FORMATS[q.quantizer.format].dtype.name
    if tiling_of(q.quantizer.granularity).powers_of_two:
        # Two uint8 leaves are refused, because they could come from a cast instead of a view.
        allowed = [(codes, E8M0), ("uint8", E8M0), (codes, "uint8")]
    else:
        allowed = [(codes, "float32"), ("uint8", "float32"), (codes, "float64")]
    if (q.codes.dtype.name, q.scale.dtype.name) not in allowed:
        raise AscendError(
            f"{argument} has {q.codes.dtype} codes and a {q.scale.dtype} scale, but its quantizer "
            f"gives {codes} and {allowed[0][1]}: its leaves were cast. In jax.tree.map, skip it "
            "with is_leaf=lambda x: isinstance(x, QuantizedArray); to wrap bytes, use from_codes."
        )


def _check_whole_blocks(q: QuantizedArray, axis: int, quantized: int, argument: str) -> None:
    """Refuses an axis of original length `quantized` that was sliced or joined inside a block."""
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


def _stored_scale(scale: Array, quantizer: Quantizer, shape: Shape, axis: int) -> jax.Array:
    """Checks the scales of an array of `shape`, and lays them out as the operators take them."""
    granularity, tiling = quantizer.granularity, tiling_of(quantizer.granularity)
    expected, grid = tiling.stored_shape(shape, axis), tiling.grid_shape(shape, axis)
    if tiling.powers_of_two:
        if scale.dtype.name not in E8M0_DTYPES:
            complaint = f"is {scale.dtype}; MX scales are {E8M0} or its uint8 codes."
            raise bad_argument("scale", complaint)
        if scale.shape == grid:
            return tiling.from_grid(exact.opaque(jnp.array(scale)), axis)
        if scale.shape == expected:
            return codes_from_bytes(exact.opaque(jnp.array(scale)), FORMATS[E8M0])
    else:
        if not jnp.issubdtype(scale.dtype, jnp.floating) or scale.dtype.itemsize < 2:
            raise bad_argument("scale", f"is {scale.dtype}; {granularity!r} scales are float32.")
        accepted_shapes = [expected, grid]
        if tiling.per_tensor:
            accepted_shapes.append(())
        if tiling == PER_LINE:
            accepted_shapes.append(tuple(np.delete(grid, axis).tolist()))
        if scale.shape in accepted_shapes:
            return jnp.array(scale, jnp.float32).reshape(expected)
        if tiling.per_tensor and _is_stack_of_scales(scale.shape, shape):
            return jnp.array(scale, jnp.float32)
    complaint = (
        f"has shape {scale.shape}, but {granularity!r} scales for shape {shape} with "
        f"contracted axis {axis} are {expected}. A ragged last block has a scale too; check axis."
    )
    if isinstance(granularity, tuple) and granularity[0] != granularity[1]:
        complaint += " A block's second size is the one along k, however the matrix is stored."
    raise bad_argument("scale", complaint)


def _is_stack_of_scales(scale: Shape, shape: Shape) -> bool:
    """Returns whether these are per-tensor arrays stacked on leading axes, as by vmap."""
    stack = len(scale) - 1
    return scale == (*shape[:stack], 1) and stack < len(shape)


def _refuse_ambiguous_axis(
    given: StaticScale, prefix: str, quantizer: Quantizer, shape: Shape
) -> None:
    """Refuses flat per-channel scales or zero points for a square matrix with no stated axis."""
    if tiling_of(quantizer.granularity) != PER_LINE or not is_square(shape):
        return
    for name, array in given._asdict().items():
        if array is not None and array.shape == shape[:-1]:
            columns = "pass axis=-2"
            if prefix:
                columns = "divide x by them first: a 'channel' scale cannot vary along k"
            raise bad_argument(
                prefix + name,
                f"has shape {array.shape}, which fits either axis of a square matrix. If there is "
                f"one for each row, pass shape {(*shape[:-1], 1)}. If one for each column, "
                f"{columns}.",
            )


def _has_zero_scale_on_nonzero_block(
    scale: Array, x: Array, quantizer: Quantizer, axis: int
) -> bool:
    """Returns whether a scale is 0 on a block with a nonzero value. It is False for tracers."""
    tiling = tiling_of(quantizer.granularity)
    if tiling.powers_of_two or not (is_known(scale) and is_known(x)):
        return False
    is_zero = np.abs(np.asarray(scale).astype(np.float32)) < exact.SMALLEST_NORMAL
    if not is_zero.any():
        return False
    grid = tiling.grid_shape(x.shape, axis)
    if is_zero.size not in (1, math.prod(grid)):
        return False  # `static_grid` refuses this shape later.
    is_zero = np.resize(is_zero, grid)
    nonzero = np.nonzero(np.asarray(x).astype(np.float32))
    block = tiling.block_in(x.shape, axis)
    return bool(is_zero[tuple(i // size for i, size in zip(nonzero, block, strict=True))].any())


def _split(x: AnyArray, ranks: int, axis: int) -> AnyArray:
    k, position = x.shape[axis], x.ndim + axis
    if k % ranks:
        raise AscendError(
            f"k is {k}, which {ranks} ranks cannot share equally. "
            f"Pad it with zeros to {tiling.ceil_div(k, ranks) * ranks}, or check axis."
        )
    shards = x.reshape(*x.shape[:position], ranks, k // ranks, *x.shape[position + 1 :])
    return x.__array_namespace__().moveaxis(shards, position, 0)


def _split_scale(q: QuantizedArray, scale: jax.Array, ranks: int) -> jax.Array:
    """Splits the scale of `q`, or its zero point, which has the same layout."""
    tiling = tiling_of(q.quantizer.granularity)
    if not tiling.varies_along_k:
        return jnp.broadcast_to(scale, (ranks, *scale.shape))
    grid = tiling.to_grid(exact.opaque(scale), q.shape, q.axis)
    k, width = q.shape[q.axis], tiling.block_in(q.shape, q.axis)[q.axis]
    shard = k // ranks
    starts = np.arange(0, shard, width)
    offsets = shard * np.arange(ranks)[:, None]
    source = (offsets + starts) // width
    if (source != (offsets + np.minimum(starts + width, shard) - 1) // width).any():
        raise AscendError(
            f"k = {k} over {ranks} ranks gives shards of {shard}, so a shard starts inside a block "
            f"of {width} and no regrouping of the scales is exact. Split the float array first and "
            f"quantize each shard, or pad k to a multiple of {ranks * width}."
        )
    grids = _split(jnp.take(grid, source.ravel(), axis=q.axis), ranks, q.axis)
    return tiling.from_grid(grids, q.axis)


register_for_export(QuantizedArray, to_json, from_json)
