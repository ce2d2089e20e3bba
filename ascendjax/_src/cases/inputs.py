"""Generates the inputs of a case.

`gaussian` gives random inputs, `exact` gives inputs whose sums are exact in any order, and `probe`
gives inputs that reveal how a device sums the ranks.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ascendjax._src.cases.spec import CaseSpec, MatrixStorage, Shards, convert_shards
from ascendjax._src.errors import AscendError
from ascendjax._src.formats.codecs import encode
from ascendjax._src.formats.scale_words import pack_scale, unpack_scale
from ascendjax._src.formats.table import E8M0_BIAS, storage_dtype
from ascendjax._src.layers.storage import w4a8_correction
from ascendjax._src.ops.operators import QUANT_MATMUL
from ascendjax._src.quantization.array import QuantizedArray
from ascendjax._src.quantization.tiling import Shape, tiling_of
from ascendjax._src.verification.judge import golden

# A case's tensors by the names of their arguments. Each has a leading rank axis.
TensorsByName = dict[str, np.ndarray]
# The typical product of two Gaussian int8 codes. It scales an int32 bias to the size of their sum.
_CODE_PRODUCT = 1500


def gaussian(spec: CaseSpec, rng: np.random.Generator) -> TensorsByName:
    """Returns Gaussian matrices, quantized on each rank, with partial products of size near 1."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    x1 = convert_shards(rng.standard_normal((ranks, m, k), np.float32), spec.storages[0], -1)
    x2 = rng.standard_normal((spec.weights, n, k), np.float32) * np.float32(k**-0.5)
    bias = rng.standard_normal((spec.weights, n))
    if spec.bias_type == "int32":
        bias *= _CODE_PRODUCT * k**0.5
    tensors = _device_tensors(spec, x1, convert_shards(x2, spec.storages[1], -1), bias)
    others = _offset_and_residual(spec, rng.standard_normal) | _group_list(spec, rng)
    if spec.is_w4a8 and spec.x2_offset:  # This offset includes the scale.
        others["x2_offset"] *= np.asarray(unpack_scale(tensors["x2_scale"]))
    return tensors | others


def exact(spec: CaseSpec, rng: np.random.Generator) -> TensorsByName:
    """Returns small integers that are so sparse that no sum over k or ranks rounds in any order."""
    ranks, m, k, n = spec.ranks, spec.m, spec.k, spec.n
    plan, _ = spec.plan(spec.shapes())
    if plan.has_integer_pipeline:
        raise AscendError("This call is bit-exact on any inputs; leave --exact out.")
    dtype = plan.output_dtype
    # Whole numbers below this are exact in the output dtype, so no sum of them rounds.
    limit = 2 ** (jnp.finfo(np.float32 if dtype == np.int32 else dtype).nmant + 1)

    def draw(storage: MatrixStorage, count: int, lines: int, density: float) -> Shards:
        signs = rng.choice(np.array([-1, 1], np.float32), (count, lines, k))
        codes = np.where(rng.random(signs.shape, np.float32) < density, signs, np.float32(0))
        return _encode_with_scales(
            codes, storage, rng.integers(0, 2, _scale_grid_shape(storage, codes.shape))
        )

    def sparse_signs(shape: Shape) -> np.ndarray:
        return rng.choice([-1.0, 1.0], shape) * (rng.random(shape) < terms)

    x2 = draw(spec.storages[1], spec.weights, n, 1.0)
    terms = min((limit / (4 * ranks)) ** 2, k)  # A sum of t random signs is about sqrt(t).
    while True:
        bias = sparse_signs((spec.weights, n))
        tensors = _device_tensors(spec, draw(spec.storages[0], ranks, m, terms / k), x2, bias)
        tensors |= _offset_and_residual(spec, sparse_signs) | _group_list(spec, rng)
        if _sum_of_magnitudes(spec, tensors).max() < limit:
            return tensors
        terms /= 2


def probe(spec: CaseSpec, rng: np.random.Generator) -> TensorsByName:
    """Returns inputs whose result depends on the order and the precision of the rank sum.

    Each element of a rank's partial product has only one nonzero term, so it is exact. In even rows
    the partial products have similar sizes, and a 16-bit sum rounds them. In odd rows two ranks
    have large values that cancel, and a float32 sum loses the small values added between them.
    """
    if not spec.operator.sums_ranks:
        raise AscendError(f"--probe tests a sum over ranks, and {spec.operator.name} has none.")
    if spec.bias or spec.residual or not spec.x1_scale:
        raise AscendError(
            "--probe needs exact partial products; leave --bias, --residual and --no-x1-scale out."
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

    # Each row of x1 has one nonzero entry, value * 2**exponent. The columns form triples for
    # small, medium and large entries. `column` selects a triple, and `group` a column in it.
    value, group = significands(ranks, m), np.ones((ranks, m), int)
    exponent, column = rng.integers(-5, 6, (ranks, m)), rng.integers(0, k // 3, (ranks, m))
    if ranks > 2:
        for row in range(1, m, 2):
            pair = rng.choice(ranks, 2, replace=False)
            exponent[:, row], group[:, row] = rng.integers(-12, -8, ranks), 0
            exponent[pair, row], group[pair, row], column[pair, row] = 13, 2, column[0, row]
            value[pair, row] = value[0, row] * np.array([1, -1])
    # Where a row has no scale of its own, both matrices' codes share the exponent.
    x1_grid = _scale_grid_shape(spec.storages[0], (ranks, m, k))
    has_row_scales = not isinstance(spec.storages[0], str) and x1_grid[1] == m
    x2_exponents = np.zeros(k, int) if has_row_scales else np.array([-6, 0, 7])[np.arange(k) % 3]
    column = 3 * column + group
    x1 = np.zeros((ranks, m, k), np.float32)
    entries = value if has_row_scales else value * 2.0 ** (exponent - x2_exponents[column])
    np.put_along_axis(x1, column[..., None], entries[..., None], axis=-1)
    x2 = np.broadcast_to(significands(n, k) * np.float32(2.0**x2_exponents), (ranks, n, k))
    return _device_tensors(
        spec,
        _encode_with_scales(
            x1, spec.storages[0], exponent[..., None] + shift if has_row_scales else 0
        ),
        _encode_with_scales(x2, spec.storages[1], shift),
        None,
    )


def _sum_of_magnitudes(spec: CaseSpec, tensors: TensorsByName) -> np.ndarray:
    """Sums the magnitudes of all partial products and residuals. This bounds every running sum."""
    takes_one_rank = not (spec.operator.scatters or spec.operator.gathers)
    one_rank_spec = spec if takes_one_rank else dataclasses.replace(spec, operator=QUANT_MATMUL)
    total = np.zeros((spec.m, spec.n), np.float32)
    for rank in range(spec.ranks):
        rank_tensors = {name: x[rank : rank + 1] for name, x in tensors.items()}
        if "residual" in rank_tensors:
            total += np.abs(rank_tensors.pop("residual")[0].astype(np.float32))
        total += np.abs(golden(*one_rank_spec.plan(rank_tensors))[0].astype(np.float32))
    return total


def _scale_grid_shape(storage: MatrixStorage, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the scales for a stack of matrices whose last axis is k."""
    if isinstance(storage, str):
        return shape[0], 1, 1
    return shape[0], *tiling_of(storage.granularity).grid_shape(shape[1:], -1)


def _encode_with_scales(
    values: np.ndarray, storage: MatrixStorage, exponents: np.ndarray | int
) -> Shards:
    """Encodes these values as codes, with scales of 2**exponents."""
    if isinstance(storage, str):
        return values.astype(storage_dtype(storage))
    grid = np.broadcast_to(exponents, _scale_grid_shape(storage, values.shape))
    if storage.granularity == "mx":
        scale = (grid + E8M0_BIAS).astype(np.uint8)
    else:
        scale = (2.0**grid).astype(np.float32)
    if storage.granularity == "tensor":
        scale = scale[:, 0]
    return QuantizedArray.from_codes(encode(values, storage.format, saturate=True), scale, storage)


def _device_tensors(
    spec: CaseSpec, x1: Shards, x2: Shards, bias: np.ndarray | None
) -> TensorsByName:
    """Returns the device's tensors for stacks of x1 (m, k) and x2 (n, k)."""
    structs = spec.shapes()
    left, right = (np.asarray(getattr(x, "codes", x)) for x in (x1, x2))
    tensors = {"x1": left, "x2": right if spec.transpose_x2 else right.swapaxes(1, 2)}
    if "bias" in structs and bias is not None:
        tensors["bias"] = bias
        if spec.is_w4a8 and isinstance(x2, QuantizedArray):
            tensors["bias"] = np.asarray(w4a8_correction(x2))
    if "x1_scale" in structs and isinstance(x1, QuantizedArray):
        tensors["x1_scale"] = np.asarray(x1.scale)
    if "x2_scale" in structs and isinstance(x2, QuantizedArray):
        scale = np.asarray(x2.scale)
        if not spec.transpose_x2:
            scale = tiling_of(x2.quantizer.granularity).transpose(scale)
        if spec.scale_type == "int64":
            offsets = np.arange(scale.size).reshape(scale.shape) % 33 - 16
            scale = pack_scale(scale, offsets if spec.output_dtype == "int8" else None)
        tensors["x2_scale"] = scale
    if spec.repeats_scales:
        for name in {"x1_scale", "x2_scale"} & tensors.keys():
            tensors[name] = np.repeat(tensors[name], structs[name].shape[-1], axis=-1)
    return {
        name: x.reshape(structs[name].shape).astype(structs[name].dtype, copy=False)
        for name, x in tensors.items()
    }


def _offset_and_residual(spec: CaseSpec, draw: Callable[[Shape], np.ndarray]) -> TensorsByName:
    """Draws the offsets and the residual, if the call has them."""
    wanted = {name: x for name, x in spec.shapes().items() if name in ("x2_offset", "residual")}
    return {name: draw(x.shape).astype(x.dtype) for name, x in wanted.items()}


def _group_list(spec: CaseSpec, rng: np.random.Generator) -> TensorsByName:
    """Draws uneven groups that cover all rows. With three or more experts, one or more is empty."""
    if not spec.experts:
        return {}
    weights = rng.uniform(0.2, 1, spec.experts)
    if spec.experts > 2:
        weights[rng.integers(spec.experts)] = 0
    sizes = rng.multinomial(spec.m, weights / weights.sum())
    empty_last = np.argsort(sizes == 0, kind="stable")
    lists = {
        "totals": np.cumsum(sizes),
        "sizes": sizes,
        "pairs": np.stack([empty_last, sizes[empty_last]], axis=1),
    }
    return {"group_list": lists[str(spec.group_list_type)].astype(np.int64)[None]}
