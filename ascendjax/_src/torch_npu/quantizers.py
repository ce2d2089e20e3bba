"""torch_npu's quantizers, and the functions that only pack or move bits."""

import dataclasses
import inspect
import math
from typing import Any

import jax
import numpy as np

from ascendjax._src.arguments import TargetName, flag
from ascendjax._src.errors import check_choice, static_int
from ascendjax._src.formats.scale_words import pack_scale
from ascendjax._src.formats.table import E8M0, FORMATS, WIDE_FLOATS
from ascendjax._src.host_arrays import to_torch
from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.quantization.array import QuantizedArray, unsharded_array
from ascendjax._src.quantization.ascend_quant import ascend_quant
from ascendjax._src.quantization.chip_support import check_chip_supports
from ascendjax._src.quantization.quantize import quantize_checked
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import MX_BLOCK, Shape, axis_from_end, tiling_of
from ascendjax._src.targets.schema import E2M1, FP8, HALF_FLOATS
from ascendjax._src.torch_npu.calls import Judged, NpuCall
from ascendjax._src.torch_npu.product import renamed_report
from ascendjax._src.torch_npu.refusals import as_npu_errors, check_unused, not_modelled, refusal
from ascendjax._src.torch_npu.tensors import (
    TAGS,
    DType,
    Tensor,
    codes_to_tensor,
    packed_shape,
    read_result,
    read_tensor,
    split_result,
    tensor_type,
    type_name,
)
from ascendjax._src.verification.quantized.verify import verify_quantized

_QUANT_MODES: dict[str, Any] = {
    "pertoken": ("channel", -1),
    "perchannel": ("channel", -2),
    "pertensor": ("tensor", -1),
}
_ROUND_MODES: dict[str, Any] = {"rint": "ties_even", "round": "ties_away", "floor": "floor"}
_FORMATS_OF_SCALE_ALG = ((*FP8, E2M1), FP8, (E2M1,))
_STATIC_NAMES = {
    "x": "input",
    "scale": "scales",
    "offset": "zero_points",
}
_ND, _FRACTAL_NZ = 2, 29


def npu_dynamic_quant(
    target: TargetName,
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DType = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> NpuCall:
    """Quantizes with float32 scales, to int8 by default. It returns the codes and the scales."""
    check_choice("quant_mode", quant_mode, _QUANT_MODES)
    granularity, axis = _QUANT_MODES[quant_mode]
    x = read_tensor(input, "input", HALF_FLOATS)
    if x.ndim < 2:
        raise refusal("input", f"has shape {x.shape}; it needs at least two axes.")
    format = "int8" if dst_type is None else type_name(dst_type, "dst_type")
    check_choice("dst_type", format, ("int8", "int4", *FP8, "hifloat8"))
    quantizer = Quantizer(format, granularity, dst_type_max=dst_type_max or None)
    if smooth_scales is not None:
        # float32 holds the product of two 16-bit floats without rounding.
        factors = _smoothing_factors(x, smooth_scales, group_index, axis)
        with np.errstate(all="ignore"):
            x = x.astype(np.float32) * factors.astype(np.float32)
    elif group_index is not None:
        raise refusal("group_index", "selects rows of smooth_scales; pass those too.")
    return _DynamicCall("npu_dynamic_quant", x, quantizer, axis, target)


def npu_dynamic_mx_quant(
    target: TargetName,
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DType = TAGS["float4_e2m1fn_x2"],
    block_size: int = MX_BLOCK,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> NpuCall:
    """Quantizes to MX, to FP4 by default. It returns the codes, and the scales as uint8."""
    check_unused(max_low_bound=max_low_bound)
    check_choice("round_mode", round_mode, _ROUND_MODES)
    if static_int("block_size", block_size, MX_BLOCK, 1024) % MX_BLOCK:
        raise refusal("block_size", f"is {block_size}; it must be a multiple of {MX_BLOCK}.")
    if block_size != MX_BLOCK:
        raise not_modelled("block_size", f"is {block_size}, but only {MX_BLOCK} is modelled.")
    algorithm = static_int("scale_alg", scale_alg or 0, 0, 2)
    format = type_name(dst_type, "dst_type")
    check_choice(f"dst_type with scale_alg={algorithm}", format, _FORMATS_OF_SCALE_ALG[algorithm])
    if dst_type_max and algorithm != 2:
        raise not_modelled("dst_type_max", "is modelled with scale_alg=2 only; leave it out.")
    quantizer = Quantizer(
        format,
        "mx",
        rounding=_ROUND_MODES[round_mode],
        scale_rule="ceil" if algorithm else "floor",
        dst_type_max=dst_type_max if algorithm == 2 else None,
    )
    x = read_tensor(input, "input", WIDE_FLOATS)
    return _DynamicCall("npu_dynamic_mx_quant", x, quantizer, axis_from_end(axis, x.ndim), target)


def npu_quantize(
    target: TargetName,
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: DType,
    axis: int = 1,
    div_mode: bool = True,
) -> NpuCall:
    """Quantizes with given scales. It divides by them, or with `div_mode=False` multiplies."""
    format, divides = type_name(dtype, "dtype"), flag(div_mode, "div_mode")
    if format != "int8" and (format != "int4" or divides):
        raise not_modelled(
            "dtype", f"is {format}, but only int8 is modelled, and int4 with div_mode=False."
        )
    x = read_tensor(input, "input", WIDE_FLOATS)
    scale = read_tensor(scales, "scales", WIDE_FLOATS)
    offset = None if zero_points is None else read_tensor(zero_points, "zero_points")
    axis = static_int("axis", axis)
    if not divides:  # torch_npu then reads every axis from -1 up as the last.
        axis = min(axis, -1)
    elif scale.size == 1 and (offset is None or offset.size == 1):
        axis = -1
    return _StaticCall(x, scale, offset, format, axis_from_end(axis, x.ndim), divides, target)


def npu_trans_quant_param(
    target: TargetName, scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    """Packs float32 scales, `(n,)` or `(1, n)`, and their offsets into int64 words."""
    scales = read_tensor(scale, "scale", ("float32",))
    offsets = None if offset is None else read_tensor(offset, "offset", ("float32",))
    mode: Any = round_mode or 0
    return to_torch(pack_scale(scales, offsets, round_mode=mode))


def npu_convert_weight_to_int4pack(
    target: TargetName, weight: Tensor, inner_k_tiles: int = 0
) -> Tensor:
    """Packs eight values to an element: int32 as int4 codes, and float32 as FP4 codes."""
    check_unused(inner_k_tiles=inner_k_tiles)
    values = read_tensor(weight, "weight", ("int32", "float32"))
    if values.ndim not in (2, 3):
        raise refusal("weight", f"has shape {values.shape}; pass a matrix, or a stack of them.")
    packed_shape(values.shape, "int4", "weight")
    if not weight.is_contiguous():
        raise not_modelled("weight", "is not contiguous. Pack it first, and then transpose it.")
    format = "int4" if values.dtype == np.int32 else E2M1
    if not np.isin(values, FORMATS[format].values()).all():
        raise refusal("weight", f"holds values that {format} does not have; quantize it first.")
    return codes_to_tensor(values.astype(FORMATS[format].dtype), format).view(weight.dtype)


def npu_format_cast(
    target: TargetName,
    input: Tensor,
    acl_format: int,
    *,
    customize_dtype: DType = None,
    input_dtype: DType = None,
) -> Tensor:
    """Returns a copy, since ND (2) and FRACTAL_NZ (29) have the same shape and values."""
    tensor_type(input, "input")
    if static_int("acl_format", acl_format) not in (_ND, _FRACTAL_NZ):
        raise not_modelled(
            "acl_format", f"is {acl_format}, but only {_ND} and {_FRACTAL_NZ} are modelled."
        )
    # These choose the size of the tiles in the device's memory, which no result shows.
    for name, tag in (("customize_dtype", customize_dtype), ("input_dtype", input_dtype)):
        if tag is not None:
            type_name(tag, name)
    return input.clone()


@dataclasses.dataclass(frozen=True)
class _DynamicCall(NpuCall):
    """A quantizer that finds its own scales along `axis`."""

    function: str
    x: np.ndarray
    quantizer: Quantizer
    axis: int
    target: TargetName

    def run(self) -> tuple[Tensor, Tensor]:
        packed_shape(self.x.shape, self.quantizer.format, "input")
        x, rows = self.x, None
        if x.size and self.axis == -1 and self.quantizer.granularity != "tensor":
            # Each row is quantized alone, so similar numbers of rows can share one program.
            rows = math.prod(x.shape[:-1])
            step = 2 ** max(rows.bit_length() - 3, 3)
            x = np.pad(x.reshape(rows, x.shape[-1]), ((0, -rows % step), (0, 0)))
        with as_npu_errors(self._names):
            q = _quantize((self.quantizer, self.axis, self.target), x)
        codes = np.asarray(q.codes)[:rows].reshape(self.x.shape)
        scale = np.asarray(q.scale)[:rows].reshape(self._scale_shape)
        scale = scale.view(np.uint8) if self._is_mx else scale
        return codes_to_tensor(codes, self.quantizer.format), to_torch(scale)

    def judge(self, actual: Any) -> Judged:
        given_codes, given_scale = split_result(actual, 2)
        codes = read_result(given_codes, "actual[0]", self.x.shape, self.quantizer.format)
        scale_type = E8M0 if self._is_mx else "float32"
        scale = read_result(given_scale, "actual[1]", self._scale_shape, scale_type)
        q = _quantized(codes, scale.reshape(self._stored_shape), self.quantizer, self.axis)
        with as_npu_errors(self._names):
            report = verify_quantized(q, self.x, target=self.target)
        return Judged(renamed_report(report, "quantize", self._names))

    @property
    def _names(self) -> dict[str, str]:
        return {"x": "input", "quantize": self.function}

    @property
    def _is_mx(self) -> bool:
        return self.quantizer.granularity == "mx"

    @property
    def _stored_shape(self) -> Shape:
        return tiling_of(self.quantizer.granularity).stored_shape(self.x.shape, self.axis)

    @property
    def _scale_shape(self) -> Shape:
        """The shape of torch_npu's scales. One for each line lacks the quantized axis."""
        if self.quantizer.granularity != "channel":
            return self._stored_shape
        return tuple(np.delete(self.x.shape, self.axis).tolist())


@dataclasses.dataclass(frozen=True)
class _StaticCall(NpuCall):
    """`npu_quantize`, whose scales and offsets vary along `axis`."""

    x: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None
    format: str
    axis: int
    divides: bool
    target: TargetName

    def run(self) -> Tensor:
        packed_shape(self.x.shape, self.format, "input")
        format = FORMATS[self.format]
        codes = np.clip(self._int8_codes(), int(format.min), int(format.max))
        return codes_to_tensor(codes.astype(format.dtype), self.format)

    def judge(self, actual: Any) -> Judged:
        self._int8_codes()  # It refuses scales of a wrong shape.
        codes = read_result(actual, "actual", self.x.shape, self.format)
        # The rows and the columns stay those of the input, while each line has one scale.
        before, after = (
            math.prod(self.x.shape[: self.axis]),
            math.prod(self.x.shape[self.axis :][1:]),
        )
        size = self.x.shape[self.axis]
        shape: Shape
        lines: Shape
        if self.axis == -1:
            shape, lines, k_axis = (before, size), (1, size), -2
        else:
            shape, lines, k_axis = (before, size, after), (before, size, 1), -1

        def per_line(values: np.ndarray) -> np.ndarray:
            along_axis = values.astype(np.float32).reshape((1, -1, 1)[: len(shape)])
            return np.broadcast_to(along_axis, lines)

        with np.errstate(all="ignore"):
            scale = per_line(self.scale) if self.divides else 1 / per_line(self.scale)
        zero_point = None if self.offset is None else per_line(self.offset)
        # The scales of a QuantizedArray are positive, so a negative one gives its sign to x.
        x = np.where(scale < 0, -self.x.reshape(shape), self.x.reshape(shape))
        quantizer = Quantizer(self.format, "channel", symmetric=zero_point is None)
        q = _quantized(codes.reshape(shape), np.abs(scale), quantizer, k_axis, zero_point)
        with as_npu_errors(_STATIC_NAMES):
            report = verify_quantized(q, x, target=self.target, static=True)
        names = {"x": "input", "quantize": "npu_quantize"}
        return Judged(renamed_report(report, "quantize", names))

    def _int8_codes(self) -> np.ndarray:
        with as_npu_errors(_STATIC_NAMES):
            return np.asarray(
                _ascend_quant((self.divides, self.axis), self.x, self.scale, self.offset)
            )


def _smoothing_factors(
    x: np.ndarray, smooth_scales: Tensor, group_index: Tensor | None, axis: int
) -> np.ndarray:
    """Returns the factors for x, in a shape that broadcasts against it."""
    factors = read_tensor(smooth_scales, "smooth_scales", (x.dtype.name,))
    totals = None if group_index is None else read_tensor(group_index, "group_index", ("int32",))
    shape = (x.shape[axis],) if totals is None else (totals.size, x.shape[axis])
    if factors.shape != shape:
        raise refusal("smooth_scales", f"has shape {factors.shape}, but must have {shape}.")
    if totals is None:
        return factors if axis == -1 else factors[:, None]
    if axis != -1:
        raise not_modelled("group_index", 'is not modelled with quant_mode="perchannel".')
    rows = math.prod(x.shape[:-1])
    sizes = np.diff(totals.ravel().tolist(), prepend=0)
    if totals.ndim != 1 or (sizes < 0).any() or sizes.sum() != rows:
        raise refusal("group_index", f"must hold running totals that end at the {rows} rows.")
    return np.repeat(factors, sizes, axis=0).reshape(x.shape)


def _quantized(
    codes: Any, scale: Any, quantizer: Quantizer, axis: int, zero_point: Any = None
) -> QuantizedArray:
    """Wraps NumPy arrays as they are. `from_codes` would compile programs for each new shape."""
    return unsharded_array(codes, scale, quantizer, axis, zero_point)


@lru_jit
def _quantize(settings: tuple[Quantizer, int, str], x: jax.Array) -> QuantizedArray:
    quantizer, axis, target = settings
    check_chip_supports(quantizer, target)
    quantize = inspect.unwrap(quantize_checked)  # Its own `jit` would keep a trace for each shape.
    return quantize(x, quantizer, axis, None, None, target)


@lru_jit
def _ascend_quant(
    settings: tuple[bool, int], x: jax.Array, scale: jax.Array, offset: jax.Array | None
) -> jax.Array:
    divides, axis = settings
    return ascend_quant(x, scale, offset, div_mode=divides, axis=axis)
