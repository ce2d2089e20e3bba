"""`CaseSpec`, which describes the call that `gen` makes inputs for.

The user gives some of its options, and `complete_spec` chooses the others from the signatures of
the chip. The tables at the top give the storage of x1 and x2 for each scheme name.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import jax
import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import E8M0, WIDE_FLOATS, dtype_name, storage_dtype
from ascendjax._src.layers.recipe import ALIASES, PRESETS
from ascendjax._src.ops.admission import takes_types
from ascendjax._src.ops.call import Call, Inputs, Keywords
from ascendjax._src.ops.operators import REDUCE_SCATTER, Operator
from ascendjax._src.ops.plan import Plan, plan_call, try_plan
from ascendjax._src.ops.read import read_call
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.quantize import quantize
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import PER_LINE, PER_TENSOR, Shape, Tiling, tiling_of
from ascendjax._src.targets.chips import get_target
from ascendjax._src.targets.schema import FLOATS, HALF_FLOATS, Signature

# How a matrix is stored: its quantizer, or the name of its dtype if it is not quantized.
MatrixStorage = Quantizer | str
# The matrices of all ranks, stacked on the first axis.
Shards = QuantizedArray | np.ndarray

# The storage of x1 and x2 in the schemes that quantize both or neither.
CASE_PRESETS: dict[str, tuple[MatrixStorage, MatrixStorage]] = {
    name: (name, name) for name in WIDE_FLOATS
} | {name: (recipe.x, recipe.w) for name, recipe in PRESETS.items() if recipe.x and recipe.w}
# The storage of x2 in the schemes that leave x1 in 16 bits.
WEIGHT_ONLY_PRESETS = {
    name: recipe.w for name, recipe in PRESETS.items() if recipe.w and not recipe.x
}
# Further storages that the chips have kernels for.
_BLOCK_PRESETS: dict[str, tuple[MatrixStorage, MatrixStorage]] = {
    "int8_block": (Quantizer("int8", (1, 128)), Quantizer("int8", (128, 128))),
    "w4a8_group": (Quantizer("int8", "channel"), Quantizer("int4", (1, 256))),
}
SCHEME_NAMES = (*CASE_PRESETS, *_BLOCK_PRESETS, *WEIGHT_ONLY_PRESETS)

_ArrayOrShape = np.ndarray | jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class CaseSpec:
    """The options of a call. m, k and n are per rank, and a dtype of None is the default.

    Attributes:
        bias, x1_scale, x2_scale, x2_offset, residual: whether the call has that input. The scales
            are there only if the scheme has them.
        scale_dtype: the dtype of x2_scale. "int64" means scales packed into 64-bit words.
        repeats_scales: whether a per-tensor scale is given once for each token or channel.
        experts: 0 for an operator that has none.
    """

    scheme: str
    ranks: int
    m: int
    k: int
    n: int
    target: str | None
    operator: Operator = REDUCE_SCATTER
    comm_mode: str | None = None
    output_dtype: str | None = None
    transpose_x2: bool = False
    bias: bool = False
    bias_dtype: str | None = None
    x1_scale: bool = True
    x2_scale: bool = True
    scale_dtype: str | None = None
    repeats_scales: bool = False
    x2_offset: bool = False
    residual: bool = False
    experts: int = 0
    group_list_type: str | None = None

    @property
    def is_weight_only(self) -> bool:
        return self.scheme in WEIGHT_ONLY_PRESETS

    @property
    def storages(self) -> tuple[MatrixStorage, MatrixStorage]:
        """How x1 and x2 are stored. A weight-only call uses a single 16-bit dtype."""
        if not self.is_weight_only:
            return (CASE_PRESETS | _BLOCK_PRESETS)[self.scheme]
        stated = (self.output_dtype, self.scale_dtype, self.bias_dtype)
        x1_type = next((name for name in stated if name and name in HALF_FLOATS), "float16")
        return x1_type, WEIGHT_ONLY_PRESETS[self.scheme]

    @property
    def types(self) -> tuple[str, ...]:
        """The element types of x1 and x2."""
        return tuple(
            storage if isinstance(storage, str) else storage.format for storage in self.storages
        )

    @property
    def has_int4_words(self) -> bool:
        return self.types[1] == "int4" and self.scale_dtype == "int64"

    @property
    def is_w4a8(self) -> bool:
        """Whether this is the chip's integer W4A8, whose bias is a correction."""
        return self.has_int4_words and self.types[0] == "int8"

    @property
    def bias_type(self) -> str:
        return self.bias_dtype or (self.types[0] if self.types[0] in HALF_FLOATS else "float32")

    @property
    def scale_type(self) -> str:
        """The dtype of x2_scale, unless it is an MX scale."""
        has_x1_dtype = self.is_weight_only and self.operator.takes_weight_only
        return self.scale_dtype or (self.types[0] if has_x1_dtype else "float32")

    @property
    def weights(self) -> int:
        """The number of matrices in x2, over all ranks or experts."""
        return self.experts or self.ranks

    @property
    def tilings(self) -> tuple[Tiling | None, ...]:
        """How the scales of x1 and x2 are stored."""

        def stored(storage: MatrixStorage) -> Tiling | None:
            if isinstance(storage, str):
                return None
            tiling = tiling_of(storage.granularity)
            is_one_group = self.is_weight_only and (tiling.block[1] or 0) >= self.k
            is_repeated = self.repeats_scales and tiling == PER_TENSOR
            return PER_LINE if is_one_group or is_repeated else tiling

        x1, x2 = map(stored, self.storages)
        return x1 if self.x1_scale else None, x2 if self.x2_scale else None

    @property
    def group_size(self) -> list[int] | int | None:
        """(M, N, K) for per-block float scales, or the group along k of a weight-only call."""
        x1, x2 = self.tilings
        if x2 is None or x2.powers_of_two or not x2.varies_along_k:
            return None
        n, k = x2.block[0] or 1, x2.block[1] or 1
        if self.has_int4_words or (self.is_weight_only and self.operator.takes_weight_only):
            return k
        return [(x1 and x1.block[0]) or 1, n, k]

    @property
    def options(self) -> Keywords:
        """The operator's keywords other than arrays."""
        return {
            "group_size": self.group_size,
            "group_list_type": self.group_list_type,
            "transpose_x2": self.transpose_x2,
            "x1_dtype": self.types[0],
            "x2_dtype": self.types[1],
            "output_dtype": self.output_dtype,
            "target": self.target,
            "comm_mode": self.comm_mode,
        }

    @property
    def peak_bytes(self) -> int:
        """An estimate of the peak memory for making the inputs and their golden."""
        output_rows = self.ranks * self.operator.output_rows(self.m, self.ranks)
        lines = self.ranks * self.m + self.weights * self.n
        return 16 * self.k * lines + 24 * output_rows * self.n

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of the tensors with a rank axis, for planning without allocating."""
        m, k, n = self.m, self.k, self.n
        expert_axis = (self.experts,) if self.experts else ()
        x2_shape, k_axis = ((n, k), -1) if self.transpose_x2 else ((k, n), -2)
        found: dict[str, tuple[Shape, str]] = {
            "x1": ((m, k), self.types[0]),
            "x2": (expert_axis + x2_shape, self.types[1]),
        }
        if self.bias:
            found["bias"] = (*expert_axis, n), self.bias_type
        x1_tiling, x2_tiling = self.tilings
        is_flat = self.operator.has_1d_scales
        if x1_tiling:
            is_column = self.is_w4a8 and (self.x2_offset or (self.group_size and not self.experts))
            shape = x1_tiling.stored_shape((m, k), -1)
            if x1_tiling == PER_LINE and is_flat and not is_column:
                shape = (m,)
            found["x1_scale"] = shape, E8M0 if x1_tiling.powers_of_two else "float32"
        if x2_tiling:
            shape = x2_tiling.stored_shape(x2_shape, k_axis)
            if x2_tiling == PER_LINE:
                shape = (n,) if is_flat and not (self.is_w4a8 and self.experts) else (1, n)
            type_name = E8M0 if x2_tiling.powers_of_two else self.scale_type
            found["x2_scale"] = expert_axis + shape, type_name
        if self.x2_offset:
            shape, type_name = found["x2_scale"]
            found["x2_offset"] = shape, "float32" if self.is_w4a8 else type_name
        if self.experts:
            pair = (2,) if self.group_list_type == "pairs" else ()
            found["group_list"] = expert_axis + pair, "int64"
        structs = {
            name: jax.ShapeDtypeStruct((self.ranks, *shape), storage_dtype(type_name))
            for name, (shape, type_name) in found.items()
        }
        if self.residual:
            dtype = storage_dtype(self.call(structs).output_type)
            structs["residual"] = jax.ShapeDtypeStruct((self.ranks, m, n), dtype)
        return structs

    def plan(self, tensors: Mapping[str, _ArrayOrShape]) -> tuple[Plan, Inputs[jax.Array]]:
        """Plans the call on these tensors, or on their shapes."""
        x1, x2, keywords = self._arguments(tensors)
        return plan_call(self.operator, x1, x2, **keywords)

    def call(self, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Call:
        """Describes the call on these shapes, without checking whether the chip accepts it."""
        x1, x2, keywords = self._arguments(shapes)
        return read_call(self.operator, x1, x2, None, keywords)[0]

    def _arguments(self, tensors: Mapping[str, _ArrayOrShape]) -> tuple[object, object, Keywords]:
        arrays = {n: x if self.operator.has_ranks else _only_rank(x) for n, x in tensors.items()}
        return arrays.pop("x1"), arrays.pop("x2"), cast(Keywords, {**arrays, **self.options})


def complete_spec(spec: CaseSpec) -> CaseSpec:
    """Returns the most similar call that the chip accepts, or `spec` itself if there is none.

    Only options that the user did not set are changed.
    """
    _check_options(spec)
    if spec.output_dtype == "int8" and spec.target is None:
        return dataclasses.replace(spec, x1_scale=False, scale_dtype="int64", bias_dtype="int32")
    if spec.target is None:
        return spec
    support = get_target(spec.target).operators.get(spec.operator.name)
    comm_modes = support.comm_modes if support else ()
    signatures = [s for mode in comm_modes for s in mode.signatures]
    variants = [v for s in signatures if takes_types(s, *spec.types) for v in _variants(spec, s)]

    def distance(variant: CaseSpec) -> tuple[int, ...]:
        """Ranks a variant. Dropping a scale matters most, then packing or narrowing one."""
        dropped_scales = (not variant.x1_scale) + (not variant.x2_scale)
        changes = sum(value != vars(spec)[name] for name, value in vars(variant).items())
        lacks_correction = variant.is_w4a8 and not variant.bias
        return dropped_scales, variant.scale_type != spec.scale_type, lacks_correction, changes

    nearest_first = sorted(dict.fromkeys([spec, *variants]), key=distance)
    return next((v for v in nearest_first if try_plan(v.call(v.shapes()))), spec)


def preset_name(text: str) -> str:
    """Returns the canonical name of a scheme. It accepts any letter case, and aliases like bf16."""
    name = text.strip().lower()
    with contextlib.suppress(AscendError):
        if dtype_name(name) in CASE_PRESETS:
            return dtype_name(name)
    return ALIASES.get(name, name)


def convert_shards(shards: np.ndarray, storage: MatrixStorage, axis: int) -> Shards:
    """Casts or quantizes each rank's matrix separately, as that rank would. Returns NumPy data."""
    if isinstance(storage, str):
        with np.errstate(over="ignore"):
            return shards.astype(storage_dtype(storage))
    quantized = [quantize(shard, storage, axis=axis) for shard in shards]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *quantized)


def _only_rank(x: _ArrayOrShape) -> _ArrayOrShape:
    return x[0] if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _variants(spec: CaseSpec, signature: Signature) -> Iterator[CaseSpec]:
    """Yields the spec with its unset options filled in each way that a signature allows."""

    def choices(stated: str | None, listed: Iterable[str]) -> list[str | None]:
        return [stated] if stated else [None, *listed]

    needs_x2_scale = spec.scale_dtype is not None or spec.x2_offset
    scale_types = [t for t in signature.x2_scale.types if t in FLOATS]
    if signature.int4_kernels or signature.outputs == ("int8",):
        scale_types = list(signature.x2_scale.types)
    has_bias = spec.bias or "bias" in signature.required
    for output, scale, bias, repeats in itertools.product(
        choices(spec.output_dtype, (t for t in signature.outputs if t in FLOATS)),
        choices(spec.scale_dtype, scale_types),
        choices(spec.bias_dtype, signature.bias if has_bias else ()),
        (False, True),
    ):
        yield dataclasses.replace(
            spec,
            output_dtype=output,
            scale_dtype=scale,
            bias_dtype=(output or signature.outputs[0]) if bias == "output" else bias,
            bias=has_bias,
            x2_offset=spec.x2_offset or "x2_offset" in signature.required,
            repeats_scales=repeats,
            transpose_x2=spec.transpose_x2 or bool(signature.transpose_x2),
            x1_scale=spec.x1_scale and bool(signature.x1_scale.types or spec.is_weight_only),
            x2_scale=bool(signature.x2_scale.types) or needs_x2_scale,
        )


def _check_options(spec: CaseSpec) -> None:
    schemes = ["int8", "fp8", "hifloat8"] if spec.operator.words_include_x1_scale else ["int8"]
    if spec.operator.takes_int4_words:
        schemes += ["w4a8", "w4a8_group", "w4a4"]
    if spec.scheme not in schemes and (spec.scale_dtype == "int64" or not spec.x1_scale):
        raise AscendError(
            f"--int64-scale and --no-x1-scale apply to --scheme {one_of(schemes)} only."
        )
    if spec.scale_dtype not in (None, "int64", *FLOATS):
        raise AscendError(
            f"--scale-dtype is {spec.scale_dtype}; use {one_of(FLOATS)}, or --int64-scale for "
            "packed words."
        )
    tiling = spec.tilings[1]
    if spec.scale_dtype and (tiling is None or tiling.powers_of_two):
        raise AscendError(f"--scheme {spec.scheme} has no float scales; leave --scale-dtype out.")
    if spec.x2_offset and spec.scheme not in (with_offsets := (*WEIGHT_ONLY_PRESETS, "w4a8")):
        raise AscendError(f"--x2-offset applies to --scheme {one_of(with_offsets)} only.")
