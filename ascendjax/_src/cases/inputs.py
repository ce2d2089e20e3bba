"""Inputs for testing a device: Gaussian, exact in any order, or made to expose the rank sum."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.cases.presets import CASE_PRESETS, Shards, Storage, convert_shards
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.encode import encode
from ascendjax._src.formats.names import storage_dtype
from ascendjax._src.formats.scale_words import pack_scale
from ascendjax._src.formats.table import E8M0, E8M0_BIAS
from ascendjax._src.ops.call import Inputs, Keywords
from ascendjax._src.ops.operators import RANK_PARTIAL, REDUCE_SCATTER, Operator
from ascendjax._src.ops.plan import Plan, plan_call
from ascendjax._src.ops.run import run_rank
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.tiling import tiling_of

# A case's tensors by the names of their arguments. Each has a leading rank axis.
Tensors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class CaseSpec:
    """The call to make inputs for. m, k and n are one rank's."""

    scheme: str
    ranks: int
    m: int
    k: int
    n: int
    target: str | None
    comm_mode: str | None = None
    output_dtype: str | None = None
    transpose_x2: bool = False
    bias: bool = False
    x1_scale: bool = True
    int64_scale: bool = False
    operator: Operator = REDUCE_SCATTER

    @property
    def storages(self) -> tuple[Storage, Storage]:
        """How x1 and x2 are held."""
        return CASE_PRESETS[self.scheme]

    @property
    def types(self) -> tuple[str, ...]:
        """The element types of x1 and x2."""
        return tuple(
            storage if isinstance(storage, str) else storage.format for storage in self.storages
        )

    @property
    def group_size(self) -> list[int] | None:
        """(M, N, K), where the scales lie on 2-D blocks."""
        x1, x2 = (getattr(storage, "granularity", None) for storage in self.storages)
        return [x1[0], x2[0], x1[1]] if isinstance(x1, tuple) and x2 else None

    @property
    def options(self) -> Keywords:
        """The operator's keywords other than arrays."""
        return {
            "group_size": self.group_size,
            "transpose_x2": self.transpose_x2,
            "x1_dtype": self.types[0],
            "x2_dtype": self.types[1],
            "output_dtype": self.output_dtype,
            "target": self.target,
            "comm_mode": self.comm_mode,
        }

    @property
    def peak_bytes(self) -> int:
        """About the most memory that making the inputs and their golden needs."""
        output_rows = self.ranks * self.operator.output_rows(self.m, self.ranks)
        return 16 * self.ranks * self.k * (self.m + self.n) + 24 * output_rows * self.n

    def plan(
        self, tensors: Mapping[str, np.ndarray | jax.ShapeDtypeStruct]
    ) -> tuple[Plan, Inputs[jax.Array]]:
        """Plans the call on these tensors, or on their shapes."""
        if not self.operator.has_ranks:
            tensors = {name: _only_rank(x) for name, x in tensors.items()}
        return plan_call(self.operator, **tensors, **self.options)  # type: ignore[arg-type,misc]


def _only_rank(x: np.ndarray | jax.ShapeDtypeStruct) -> np.ndarray | jax.ShapeDtypeStruct:
    return x[0] if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def shapes(spec: CaseSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of a spec's tensors, by which it can be planned with nothing allocated."""
    if spec.scheme != "int8" and (spec.int64_scale or not spec.x1_scale):
        raise AscendError("--int64-scale and --no-x1-scale apply to --scheme int8 only.")

    def struct(shape: tuple[int, ...], name: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((spec.ranks, *shape), storage_dtype(name))

    m, k, n = spec.m, spec.k, spec.n
    layouts = {"x1": ((m, k), -1), "x2": ((n, k), -1) if spec.transpose_x2 else ((k, n), -2)}
    found = {name: struct(layouts[name][0], t) for name, t in zip(layouts, spec.types, strict=True)}
    if spec.bias:
        found["bias"] = struct((n,), _bias_type(spec))
    for (name, (shape, axis)), storage in zip(layouts.items(), spec.storages, strict=True):
        if not isinstance(storage, str):
            tiling = tiling_of(storage.granularity)
            scale_type = E8M0 if tiling.powers_of_two else "float32"
            found[f"{name}_scale"] = struct(tiling.stored_shape(shape, axis), scale_type)
    if spec.scheme == "int8":
        found["x2_scale"] = struct((1, n), "int64" if spec.int64_scale else "float32")
    if not spec.x1_scale:
        del found["x1_scale"]
    return found


def gaussian(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Gaussian matrices, quantized on each rank, whose partials are of about unit size."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    x1 = convert_shards(rng.standard_normal((ranks, m, k), np.float32), spec.storages[0], -1)
    x2 = rng.standard_normal((ranks, n, k), np.float32) * np.float32(k**-0.5)
    return _assemble(
        spec, x1, convert_shards(x2, spec.storages[1], -1), rng.standard_normal((ranks, n))
    )


def exact(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Small whole numbers, so sparse that no sum over k or over ranks rounds, in any order."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    # Whole numbers below this are exact in the output dtype, so no sum of them rounds.
    limit = 2 ** (jnp.finfo(spec.plan(shapes(spec))[0].output_dtype).nmant + 1)

    def draw(storage: Storage, lines: int, density: float) -> Shards:
        signs = rng.choice(np.array([-1, 1], np.float32), (ranks, lines, k))
        codes = np.where(rng.random(signs.shape, np.float32) < density, signs, np.float32(0))
        return _scaled(codes, storage, rng.integers(0, 2, _grid(storage, codes.shape)))

    x2 = draw(spec.storages[1], n, 1.0)
    terms = min((limit / (4 * ranks)) ** 2, k)  # A partial grows as the root of its terms.
    while True:
        bias = rng.choice([-1.0, 1.0], (ranks, n)) * (rng.random((ranks, n)) < terms)
        stacked = _assemble(spec, draw(spec.storages[0], m, terms / k), x2, bias)
        if _sum_of_magnitudes(spec, stacked).max() < limit:
            return stacked
        terms /= 2


def _sum_of_magnitudes(spec: CaseSpec, tensors: Tensors) -> np.ndarray:
    """Over the ranks' partials. No running sum of them can be larger."""
    alone = dataclasses.replace(spec, operator=RANK_PARTIAL)
    total = np.zeros((spec.m, spec.n), np.float32)
    for rank in range(spec.ranks):
        plan, inputs = alone.plan({name: x[rank : rank + 1] for name, x in tensors.items()})
        total += np.abs(np.asarray(run_rank(plan, inputs), np.float32))
    return total


def probe(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Partials of one product each, so exact, whose sum depends on its order and its width.

    In even rows they are near in size, and a 16-bit sum rounds them. In odd rows two ranks hold
    large values that cancel, and a float32 sum loses the small ones that come between.
    """
    if not spec.operator.sums_ranks:
        raise AscendError(f"--probe exposes a sum over ranks, which {spec.operator.name} lacks.")
    if spec.bias or not spec.x1_scale:
        raise AscendError("--probe makes its own partials; leave --bias and --no-x1-scale out.")
    if spec.k < 3:
        raise AscendError(f"k is {spec.k}; --probe needs 3 or more.")
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    # Significands are 1 to 1.875 in eighths. int8 codes hold them times 8, and the scales undo it.
    unit, shift = (8, -3) if spec.scheme == "int8" else (1, 0)

    def significands(*shape: int) -> np.ndarray:
        return (rng.choice([-1, 1], shape) * rng.integers(8, 16, shape) / 8 * unit).astype(
            np.float32
        )

    # Each row of x1 has one nonzero entry, value * 2**exponent. The columns come in threes, for
    # small, middling and large entries: `column` picks a three, and `group` the place in it.
    value, group = significands(ranks, m), np.ones((ranks, m), int)
    exponent, column = rng.integers(-5, 6, (ranks, m)), rng.integers(0, k // 3, (ranks, m))
    for row in range(1, m if ranks > 2 else 0, 2):
        pair = rng.choice(ranks, 2, replace=False)
        exponent[:, row], group[:, row] = rng.integers(-12, -8, ranks), 0
        exponent[pair, row], group[pair, row], column[pair, row] = 13, 2, column[0, row]
        value[pair, row] = value[0, row] * np.array([1, -1])
    # Where a row has no scale of its own, both matrices' codes share the exponent.
    x1_grid = _grid(spec.storages[0], (ranks, m, k))
    own_scales = not isinstance(spec.storages[0], str) and x1_grid[1] == m
    x2_exponents = np.zeros(k, int) if own_scales else np.array([-6, 0, 7])[np.arange(k) % 3]
    column = 3 * column + group
    x1 = np.zeros((ranks, m, k), np.float32)
    entries = value if own_scales else value * 2.0 ** (exponent - x2_exponents[column])
    np.put_along_axis(x1, column[..., None], entries[..., None], axis=-1)
    x2 = np.broadcast_to(significands(n, k) * np.float32(2.0**x2_exponents), (ranks, n, k))
    return _assemble(
        spec,
        _scaled(x1, spec.storages[0], exponent[..., None] + shift if own_scales else 0),
        _scaled(x2, spec.storages[1], shift),
        None,
    )


def _bias_type(spec: CaseSpec) -> str:
    return spec.scheme if isinstance(spec.storages[0], str) else "float32"


def _grid(storage: Storage, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The scales of a stack of matrices whose last axis is k."""
    if isinstance(storage, str):
        return shape[0], 1, 1
    return shape[0], *tiling_of(storage.granularity).grid_shape(shape[1:], -1)


def _scaled(values: np.ndarray, storage: Storage, exponents: np.ndarray | int) -> Shards:
    """These values as codes, with scales that are these powers of two."""
    if isinstance(storage, str):
        return values.astype(storage_dtype(storage))
    grid = np.broadcast_to(exponents, _grid(storage, values.shape))
    scale = (
        (grid + E8M0_BIAS).astype(np.uint8)
        if storage.granularity == "mx"
        else (2.0**grid).astype(np.float32)
    )
    scale = scale[:, 0] if storage.granularity == "tensor" else scale
    return QuantizedArray.from_codes(encode(values, storage.format, saturate=True), scale, storage)


def _assemble(spec: CaseSpec, x1: Shards, x2: Shards, bias: np.ndarray | None) -> Tensors:
    """Device tensors from the stacks x1 (m, k) and x2 (n, k)."""
    left, right = (np.asarray(getattr(x, "codes", x)) for x in (x1, x2))
    tensors = {"x1": left, "x2": right if spec.transpose_x2 else right.swapaxes(1, 2)}
    if spec.bias and bias is not None:
        tensors["bias"] = bias.astype(storage_dtype(_bias_type(spec)))
    if isinstance(x1, QuantizedArray) and spec.x1_scale:
        tensors["x1_scale"] = np.asarray(x1.scale)
    if isinstance(x2, QuantizedArray):
        scale = np.asarray(x2.scale)
        if spec.scheme == "int8" or not spec.transpose_x2:  # int8's is (1, n) either way.
            scale = tiling_of(x2.quantizer.granularity).transpose(scale)
        tensors["x2_scale"] = pack_scale(scale) if spec.int64_scale else scale
    return tensors
