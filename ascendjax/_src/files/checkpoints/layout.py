"""`CheckpointLayout` lists the tensors of a quantized layer. This file reads and writes them.

A layer consists of *fields*, such as its codes and its scale. A `Part` says how one field is stored
as a tensor. `check_headers`, `read_fields` and `build_layer` load a layer, and `layer_tensors`
saves one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.files.stored import StoredTensor, differs, round_to_type
from ascendjax._src.formats.table import E8M0, FORMATS, storage_dtype, values_of
from ascendjax._src.layers.quantized_linear import QuantizedLinear, sizes_of
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.nibbles import pack_nibbles, unpack_nibbles
from ascendjax._src.quantization.array import unsharded_array
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of

FLOATS = ("float32", "bfloat16", "float16")
_SCALE_BIAS_SLICES = 16
# The fields that follow from the others. Loading checks them, and saving computes them.
_DERIVED = {
    "zeros": "all zeros",
    "shape": "the shape of the unpacked weight",
    "scale_bias": "8 times the weight's sums along k",
}
_ROW_PARALLEL = ("o_proj", "down_proj")

Tensors = Mapping[str, StoredTensor]
Fields = dict[str, Any]


class Part(NamedTuple):
    """How one field of a layer is stored as a tensor.

    Attributes:
        field: a key of `field_types`.
        types: the element types that the tensor may have. The first is written if it is exact.
        packed_axis: the axis along which several codes share an element, the first code in the
            lowest bits.
        unsigned: whether 8 was added to packed int4 codes, or 128 to int8 codes.
        optional: whether the tensor may be missing. Such a tensor is not written.
    """

    field: str
    types: tuple[str, ...]
    packed_axis: int | None = None
    unsigned: bool = False
    optional: bool = False


@dataclasses.dataclass(frozen=True)
class CheckpointLayout:
    """How a tool stores one kind of quantized layer.

    Attributes:
        name: the tool's name for it.
        x: the activations' quantizer, or None.
        w: the weight's quantizer. If it is symmetric although zero points are stored, their values
            decide.
        parts: by the end of each tensor's name.
        also_dynamic: as in `QuantizedLinear`.
    """

    name: str
    x: Quantizer | None
    w: Quantizer
    parts: Mapping[str, Part]
    also_dynamic: bool = False

    def find(self, field: str) -> str | None:
        """Returns the end of the name of the tensor that holds a field, if there is one."""
        return next((key for key, part in self.parts.items() if part.field == field), None)


class StoredLayer(NamedTuple):
    """A quantized layer in a folder. Its `tensors` are keyed by the ends of their names."""

    name: str
    layout: CheckpointLayout
    tensors: Tensors

    @property
    def shape(self) -> tuple[int, int]:
        """The weight's (n, k)."""
        key = str(self.layout.find("codes"))
        part, sizes = self.layout.parts[key], list(matrix_shape(self.name, key, self.tensors))
        if part.packed_axis is not None:
            sizes[part.packed_axis] *= _codes_per_element(part, self.layout)
        return sizes[0], sizes[1]

    @property
    def types(self) -> Fields:
        """The result of `field_types` for this layer."""
        sums = self.tensors.get("scale_bias")
        sliced = sums is not None and sums.shape == (self.shape[0], _SCALE_BIAS_SLICES)
        return field_types(self.layout, self.shape, sliced=sliced)


def input_quantizer(layer: QuantizedLinear) -> Quantizer | None:
    """Returns a layer's `recipe.x`. A static scale is one number, whatever the recipe says."""
    x = layer.recipe.x
    return x if x is None or layer.x_scale is None else dataclasses.replace(x, granularity="tensor")


def has_whole_groups(layer: QuantizedLinear) -> bool:
    """Returns whether the groups of x and of the weight divide k. A 2-D block need not."""
    quantizers = filter(None, (layer.recipe.x, layer.weight.quantizer))
    blocks = (tiling_of(quantizer.granularity).block for quantizer in quantizers)
    _, k, _ = sizes_of(layer)
    return all(lines != 1 or k % (group or k) == 0 for lines, group in blocks)


def is_row_parallel(name: str) -> bool:
    """Returns whether serving stacks cut this layer along k. They cut the others along n."""
    return name.rpartition(".")[2] in _ROW_PARALLEL


def matrix_shape(layer: str, key: str, tensors: Tensors) -> tuple[int, int]:
    """Returns the shape of one of a layer's tensors, which must exist and be a matrix."""
    if key not in tensors:
        raise _missing_error(f"{layer}.{key}")
    shape = tensors[key].shape or ()
    if len(shape) != 2 or 0 in shape:
        raise AscendError(
            f"{layer}.{key} has shape {shape}, but a quantized layer is one matrix. "
            "Store each expert as a layer of its own."
        )
    return shape[0], shape[1]


def field_types(
    layout: CheckpointLayout, shape: tuple[int, ...], *, sliced: bool = False
) -> Fields:
    """Returns the shape and dtype of each field that a layer with a weight of `shape` can have.

    With `sliced`, `scale_bias` has a sum for each slice of k, for row-parallel ranks.
    """
    n, tiling = shape[0], tiling_of(layout.w.granularity)
    grid = (1,) if tiling.per_tensor else tiling.grid_shape(shape, -1)
    types: dict[str, tuple[tuple[int, ...], Any]] = {
        "codes": (shape, FORMATS[layout.w.format].dtype),
        "scale": (grid, np.uint8 if tiling.powers_of_two else np.float32),
        "zero_point": (grid, np.float32),
        "bias": ((n,), np.float32),
        "x_scale": ((1,), np.float32),
        "x_zero_point": ((1,), np.float32),
        "deq_scale": ((n,), np.float32),
        "quant_bias": ((n,), np.int32),
        "zeros": (grid, np.float32),
        "shape": ((2,), np.int64),
        "scale_bias": ((n, _SCALE_BIAS_SLICES if sliced else 1), np.float32),
    }
    return {field: jax.ShapeDtypeStruct(*entry) for field, entry in types.items()}


def check_headers(layer: StoredLayer) -> None:
    """Refuses a layer unless it has exactly its layout's tensors, with their types and shapes."""
    name, layout, tensors = layer
    parts = {**layout.parts, "bias": Part("bias", FLOATS, optional=True)}
    for key in tensors:
        if key not in parts:
            raise unused_tensor_error(f"{name}.{key}")
    types = layer.types
    for key, part in parts.items():
        if key not in tensors:
            if not part.optional:
                raise _missing_error(f"{name}.{key}")
            continue
        found = tensors[key]
        expected = _stored_shape(f"{name}.{key}", part, layout, types[part.field].shape)
        if found.type not in part.types or (found.shape or (1,)) != expected:
            raise AscendError(
                f"{name}.{key} is {found.type} {found.shape}, but {layout.name} with a weight of "
                f"{layer.shape} has {one_of(part.types)} {expected}. Check that the JSON files "
                "belong to these tensors."
            )


def unused_tensor_error(name: str) -> AscendError:
    """Returns the error for a tensor that would change the results, but that is not modelled."""
    return AscendError(
        f"{name} is not part of a known layout, and the results would be wrong without it. "
        "Quantize the model without what adds it, such as unfused smoothing, rotations, "
        "activation order or a quantized KV cache."
    )


def read_fields(layer: StoredLayer) -> Fields:
    """Reads and decodes the tensors of a layer's layout, as NumPy arrays."""
    name, layout, tensors = layer
    types = layer.types
    parts = {key: part for key, part in layout.parts.items() if key in tensors}
    fields = {
        part.field: _decode(f"{name}.{key}", tensors[key], part, layout, types[part.field])
        for key, part in parts.items()
    }
    if "scale" not in fields:
        with np.errstate(all="ignore"):
            fields["scale"] = (fields["deq_scale"] / fields["x_scale"])[:, None]
    for key, part in parts.items():
        if (expected := _derived(part.field, fields, types)) is None:
            continue
        # The tool may have summed in another order.
        limit = 1e-3 * np.abs(expected).max() if part.field == "scale_bias" else 0
        if not (np.abs(fields[part.field] - expected) <= limit).all():
            raise AscendError(
                f"{name}.{key} is not {_DERIVED[part.field]}, as it must be for {layout.name}. "
                "Copy the checkpoint again, or quantize it with symmetric weights."
            )
    if layout.w.symmetric and "zero_point" in fields and not fields["zero_point"].view("i4").any():
        del fields["zero_point"]
    return fields


def build_layer(layout: CheckpointLayout, fields: Fields, dtype: np.dtype) -> QuantizedLinear:
    """Builds a layer from its fields, which may be traced."""
    w = dataclasses.replace(layout.w, symmetric="zero_point" not in fields)
    codes, grid, zero_point = jax.device_put(
        (fields["codes"], fields["scale"], fields.get("zero_point"))
    )
    weight = unsharded_array(codes, tiling_of(w.granularity).from_grid(grid, -1), w, -1, zero_point)
    names = ("bias", "x_scale", "x_zero_point", "deq_scale", "quant_bias")
    given = {name: fields[name] for name in names if name in fields}
    recipe = Recipe(layout.x, w)
    return QuantizedLinear(weight, recipe, dtype=dtype, also_dynamic=layout.also_dynamic, **given)


def layer_tensors(name: str, layout: CheckpointLayout, fields: Fields) -> dict[str, np.ndarray]:
    """Returns the tensors that store a layer's fields, by their full names."""
    types = field_types(layout, fields["codes"].shape, sliced=is_row_parallel(name))
    tensors = {}
    for key, part in layout.parts.items():
        if not part.optional:
            values = fields.get(part.field, _derived(part.field, fields, types))
            if values is None:  # A zero point that the layer does not have.
                values = np.zeros(types[part.field].shape, np.float32)
            tensors[f"{name}.{key}"] = _encode(f"{name}.{key}", values, part, layout)
    return tensors


def _derived(field: str, fields: Fields, types: Fields) -> np.ndarray | None:
    """Returns a field that follows from the others, or None if it is not such a field."""
    if field == "zeros":
        return np.zeros(types[field].shape, np.float32)
    if field == "shape":
        return np.array(fields["codes"].shape, np.int64)
    if field != "scale_bias":
        return None
    (n, slices), k = types[field].shape, fields["codes"].shape[1]
    if k % slices:
        raise AscendError(f"scale_bias sums {slices} equal slices of k, but k is {k}; pad it.")
    sums = fields["codes"].astype(np.int8).reshape(n, slices, -1).sum(-1, np.int64)
    return (8 * sums * fields["scale"]).astype(np.float32)


def _decode(
    name: str,
    stored: StoredTensor,
    part: Part,
    layout: CheckpointLayout,
    wanted: jax.ShapeDtypeStruct,
) -> np.ndarray:
    array = stored.read_data().view(storage_dtype(str(stored.type))).reshape(stored.shape or (1,))
    format = FORMATS[layout.w.format]
    if part.packed_axis is not None:
        data = np.ascontiguousarray(np.moveaxis(array, part.packed_axis, -1)).view(np.uint8)
        data ^= _sign_bits(part, layout)
        codes = unpack_nibbles(data, format.dtype) if format.bits == 4 else data.view(format.dtype)
        array = np.moveaxis(codes, -1, part.packed_axis)
    elif part.field == "deq_scale" and stored.type == "int64":
        if (array >> 32).any():
            raise AscendError(
                f"{name} has bits set above its float32 scales, so it was converted for a chip. "
                "Load the folder that msmodelslim wrote."
            )
        array = array.astype(np.uint32).view(np.float32)
    elif part.field == "codes" and format.bits == 4 and (array.min() < -8 or array.max() > 7):
        raise AscendError(
            f"{name} has values outside [-8, 7], so it is not one int4 code in each byte. "
            "Check that the JSON files belong to these tensors."
        )
    elif stored.type == E8M0 or (stored.type == "uint8" and wanted.dtype == np.float32):
        is_code = wanted.dtype == np.uint8
        array = array.view(np.uint8) if is_code else values_of(array.view(np.uint8), E8M0)
    return np.ascontiguousarray(array, wanted.dtype)


def _encode(name: str, values: np.ndarray, part: Part, layout: CheckpointLayout) -> np.ndarray:
    format, stored = FORMATS[layout.w.format], part.types[0]
    if part.field == "deq_scale" and stored == "int64":
        return values.view(np.uint32).astype(np.int64)
    element = stored if part.packed_axis is None else format.name
    elements = values if values.dtype.name == element else round_to_type(values, element)
    if values.dtype.kind == "f" and elements is not values:
        is_changed = differs(elements, element, values).any()
        if is_changed and "float32" in part.types:
            return values
        if is_changed:
            raise AscendError(
                f"{name} is stored as {element}, which cannot hold its values. "
                f"Quantize with zero points that are whole numbers within {element}."
            )
    if part.packed_axis is None:
        return elements
    _stored_shape(name, part, layout, values.shape)
    codes = np.moveaxis(elements, part.packed_axis, -1)
    data = pack_nibbles(codes) if format.bits == 4 else codes.view(np.uint8)
    packed = np.ascontiguousarray(data ^ _sign_bits(part, layout)).view(stored)
    return np.moveaxis(packed, -1, part.packed_axis)


def _stored_shape(
    name: str, part: Part, layout: CheckpointLayout, shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns the shape of the tensor that stores a field of `shape`."""
    if part.packed_axis is None:
        return shape
    sizes, count = list(shape), _codes_per_element(part, layout)
    sizes[part.packed_axis], rest = divmod(shape[part.packed_axis], count)
    if rest:
        raise AscendError(
            f"{name} packs {count} codes together along axis {part.packed_axis}, but its unpacked "
            f"shape is {shape}. Pad that axis to a multiple of {count}, or keep float weights."
        )
    return tuple(sizes)


def _codes_per_element(part: Part, layout: CheckpointLayout) -> int:
    return 8 * storage_dtype(part.types[0]).itemsize // FORMATS[layout.w.format].bits


def _sign_bits(part: Part, layout: CheckpointLayout) -> np.uint8:
    """Returns the bits of a byte that differ between its stored codes and two's complement."""
    return np.uint8({4: 0x88, 8: 0x80}[FORMATS[layout.w.format].bits] if part.unsigned else 0)


def _missing_error(name: str) -> AscendError:
    return AscendError(f"{name} is missing. Copy the whole checkpoint again.")
