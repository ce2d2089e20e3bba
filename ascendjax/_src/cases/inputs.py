"""Inputs for testing a device: Gaussian, exact in any order, or made to expose the rank sum."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ascendjax._src.cases.spec import CaseSpec, Shards, Storage, convert_shards
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.codecs import encode
from ascendjax._src.formats.scale_words import pack_scale
from ascendjax._src.formats.table import E8M0_BIAS, storage_dtype
from ascendjax._src.ops.operators import QUANT_MATMUL
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.tiling import Shape, tiling_of
from ascendjax._src.verification.judge import golden

# A case's tensors by the names of their arguments. Each has a leading rank axis.
Tensors = dict[str, np.ndarray]
# About the product of two Gaussian int8 codes. It brings an int32 bias to the size of their sum.
_CODE_PRODUCT = 1500


def gaussian(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Gaussian matrices, quantized on each rank, whose partials are of about unit size."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    x1 = convert_shards(rng.standard_normal((ranks, m, k), np.float32), spec.storages[0], -1)
    x2 = rng.standard_normal((spec.weights, n, k), np.float32) * np.float32(k**-0.5)
    bias = rng.standard_normal((spec.weights, n))
    if spec.bias_type == "int32":
        bias *= _CODE_PRODUCT * k**0.5
    tensors = _assemble(spec, x1, convert_shards(x2, spec.storages[1], -1), bias)
    return tensors | _addends(spec, rng.standard_normal) | _group_list(spec, rng)


def exact(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Small whole numbers, so sparse that no sum over k or over ranks rounds, in any order."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    dtype = spec.plan(spec.shapes())[0].output_dtype
    # Whole numbers below this are exact in the output dtype, so no sum of them rounds.
    limit = 2 ** (jnp.finfo(np.float32 if dtype == np.int32 else dtype).nmant + 1)

    def draw(storage: Storage, count: int, lines: int, density: float) -> Shards:
        signs = rng.choice(np.array([-1, 1], np.float32), (count, lines, k))
        codes = np.where(rng.random(signs.shape, np.float32) < density, signs, np.float32(0))
        return _scaled(codes, storage, rng.integers(0, 2, _grid(storage, codes.shape)))

    def sparse_signs(shape: Shape) -> np.ndarray:
        return rng.choice([-1.0, 1.0], shape) * (rng.random(shape) < terms)

    x2 = draw(spec.storages[1], spec.weights, n, 1.0)
    terms = min((limit / (4 * ranks)) ** 2, k)  # A partial grows as the root of its terms.
    while True:
        bias = sparse_signs((spec.weights, n))
        tensors = _assemble(spec, draw(spec.storages[0], ranks, m, terms / k), x2, bias)
        tensors |= _addends(spec, sparse_signs) | _group_list(spec, rng)
        if _sum_of_magnitudes(spec, tensors).max() < limit:
            return tensors
        terms /= 2


def _sum_of_magnitudes(spec: CaseSpec, tensors: Tensors) -> np.ndarray:
    """Over the ranks' partials and residuals. No running sum of them can be larger."""
    takes_one_rank = not (spec.operator.scatters or spec.operator.gathers)
    alone = spec if takes_one_rank else dataclasses.replace(spec, operator=QUANT_MATMUL)
    total = np.zeros((spec.m, spec.n), np.float32)
    for rank in range(spec.ranks):
        own = {name: x[rank : rank + 1] for name, x in tensors.items()}
        if "residual" in own:
            total += np.abs(own.pop("residual")[0].astype(np.float32))
        total += np.abs(golden(*alone.plan(own))[0].astype(np.float32))
    return total


def probe(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Partials of one product each, so exact, whose sum depends on its order and its width.

    In even rows they are near in size, and a 16-bit sum rounds them. In odd rows two ranks hold
    large values that cancel, and a float32 sum loses the small ones that come between.
    """
    if not spec.operator.sums_ranks:
        raise AscendError(f"--probe exposes a sum over ranks, which {spec.operator.name} lacks.")
    if spec.bias or spec.residual or not spec.x1_scale:
        raise AscendError(
            "--probe makes its own partials; leave --bias, --residual and --no-x1-scale out."
        )
    if spec.is_weight_only:
        raise AscendError(f"--probe has no inputs for {spec.scheme}; use --scheme float16.")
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
    structs = spec.shapes()
    left, right = (np.asarray(getattr(x, "codes", x)) for x in (x1, x2))
    tensors = {"x1": left, "x2": right if spec.transpose_x2 else right.swapaxes(1, 2)}
    if "bias" in structs and bias is not None:
        tensors["bias"] = bias
    if "x1_scale" in structs and isinstance(x1, QuantizedArray):
        tensors["x1_scale"] = np.asarray(x1.scale)
    if "x2_scale" in structs and isinstance(x2, QuantizedArray):
        scale = np.asarray(x2.scale)
        if not spec.transpose_x2:
            scale = tiling_of(x2.quantizer.granularity).transpose(scale)
        tensors["x2_scale"] = pack_scale(scale) if spec.scale_type == "int64" else scale
    if spec.repeats_scales:
        for name in {"x1_scale", "x2_scale"} & tensors.keys():
            tensors[name] = np.repeat(tensors[name], structs[name].shape[-1], axis=-1)
    return {
        name: x.reshape(structs[name].shape).astype(structs[name].dtype, copy=False)
        for name, x in tensors.items()
    }


def _addends(spec: CaseSpec, draw: Callable[[Shape], np.ndarray]) -> Tensors:
    """The offsets and the residual, where the call has them."""
    wanted = {name: x for name, x in spec.shapes().items() if name in ("x2_offset", "residual")}
    return {name: draw(x.shape).astype(x.dtype) for name, x in wanted.items()}


def _group_list(spec: CaseSpec, rng: np.random.Generator) -> Tensors:
    """Uneven groups that hold every row. Of three or more experts, at least one has none."""
    if not spec.experts:
        return {}
    shares = rng.uniform(0.2, 1, spec.experts)
    if spec.experts > 2:
        shares[rng.integers(spec.experts)] = 0
    sizes = rng.multinomial(spec.m, shares / shares.sum())
    empty_last = np.argsort(sizes == 0, kind="stable")
    lists = {
        "totals": np.cumsum(sizes),
        "sizes": sizes,
        "pairs": np.stack([empty_last, sizes[empty_last]], axis=1),
    }
    return {"group_list": lists[str(spec.group_list_type)].astype(np.int64)[None]}
