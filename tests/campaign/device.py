"""A slow, simple simulated device for the campaign. It shares no code with ascendjax."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tests.oracles import hccl

F32 = np.float32
ACCUMULATIONS = ("sequential", "tiled", "pairwise")
_TILE = 16
_BY_MESSAGES = {"nhr": hccl.nhr, "chunked_mesh": hccl.chunked_mesh}


def _hifloat8(code: int) -> float:
    sign, bits = (-1.0 if code & 0x80 else 1.0), f"{code & 0x7F:07b}"
    if bits == "0000000":
        return 0.0 if sign > 0 else np.nan
    if bits == "1101111":
        return sign * np.inf
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    prefix, width = next(
        x
        for x in (("0001", 0), ("001", 1), ("01", 2), ("10", 3), ("11", 4))
        if bits.startswith(x[0])
    )
    field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if width else 0
    return sign * 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))


HIFLOAT8 = np.array([_hifloat8(code) for code in range(256)], F32)


def dtype_of(name: str) -> np.dtype:
    return np.dtype(np.uint8 if name == "hifloat8" else getattr(ml_dtypes, name, name))


def read(codes: np.ndarray, name: str) -> np.ndarray:
    """The float32 values of an array whose bits are read as the type `name`."""
    if name == "hifloat8":
        return HIFLOAT8[codes.view(np.uint8)]
    return codes.view(dtype_of(name)).astype(F32)


@dataclasses.dataclass(frozen=True)
class Job:
    """One call: (R, m, k) and (R, k, n) matrices, and each rank's bias and scales.

    `block` is (rows of x1, columns of x2, k) for the block scheme.
    """

    target: str | None
    comm_mode: str | None
    scheme: str
    output: str
    x1_type: str
    x2_type: str
    x1: np.ndarray
    x2: np.ndarray
    x1_scale: Any = None
    x2_scale: Any = None
    bias: Any = None
    block: tuple[int, int, int] = (128, 128, 128)

    @property
    def word(self) -> bool:
        return self.x2_scale is not None and self.x2_scale.dtype == np.int64

    @property
    def k_block(self) -> int:
        return {"mx": 32, "block": self.block[2]}.get(self.scheme, 128)


@dataclasses.dataclass(frozen=True)
class Device:
    """How a job is computed. The defaults of the last four fields are a correct device.

    Attributes:
        accumulation: one of ACCUMULATIONS.
        order, stepwise: the sum over ranks; see `_BY_MESSAGES` and `_add_ranks`.
        seed: for shuffled tiles, rotations and random trees.
        counts: (R, k), how many times each product is added.
        gains: (R, k-blocks) factors on the scales; outside the block scheme, (R, 1).
        swap_bias: the bias goes on the other side of the scales.
        swap_truncation: a per-tensor scale is wrongly cut to 19 bits, or wrongly left whole.
    """

    accumulation: str
    order: str
    stepwise: bool
    seed: int = 0
    counts: np.ndarray | None = None
    gains: np.ndarray | None = None
    swap_bias: bool = False
    swap_truncation: bool = False

    def run(self, job: Job) -> np.ndarray:
        """The (R, m / R, n) output."""
        return self.reduce(self.partials(job))

    @np.errstate(all="ignore")
    def partials(self, job: Job) -> np.ndarray:
        """Each rank's (m, n) partial in the output dtype."""
        a, b = read(job.x1, job.x1_type), read(job.x2, job.x2_type)
        if self.counts is not None:
            a = a * self.counts[:, None].astype(F32)
        gains = np.ones((len(a), 1), F32) if self.gains is None else self.gains.astype(F32)
        bias = None if job.bias is None else job.bias.astype(F32)[:, None]
        if job.scheme in ("tensor", "channel"):
            y = self._scaled(job, a, b, bias, gains[:, :, None])
        elif job.scheme == "block":
            y = self._blockwise(job, a, b, gains)
            y = y if bias is None else y + bias
        else:
            if job.scheme == "mx":
                a, b = apply_mx_scales(job, a.astype(float), b.astype(float))
            y = self._dot(a * gains[:, :, None], b, bias)
        return y.astype(dtype_of(job.output))

    def _scaled(self, job: Job, a: Any, b: Any, bias: Any, gain: np.ndarray) -> np.ndarray:
        s1, s2 = line_scales(job)
        s2 = cut_to_19_bits(s2 * gain) if job.word else s2 * gain
        on_a2 = job.target in ("A2", "A3")
        early, late = (None, bias) if on_a2 != self.swap_bias else (bias, None)
        if job.x1_type == job.x2_type == "int8":
            y = (a.astype(float) @ b.astype(float)).astype(F32)
            y = y if early is None else y + early
        else:
            y = self._dot(a, b, early)
        if not on_a2:
            cut = job.scheme == "tensor" and (job.target == "950") != self.swap_truncation
            y = y * (cut_to_19_bits(s1 * s2) if cut else s1 * s2)
        elif job.word and job.x1_scale is None:
            return y * s2
        else:
            y = ((y * s2).astype(np.float16).astype(F32) if job.word else y * s2) * s1
        return y if late is None else y + late

    def _blockwise(self, job: Job, a: np.ndarray, b: np.ndarray, gains: np.ndarray) -> np.ndarray:
        s1, s2 = block_scales(job)
        s2, y = s2 * gains[:, :, None], np.zeros((*a.shape[:2], b.shape[2]), F32)
        for block, start in enumerate(range(0, a.shape[2], job.k_block)):
            k = slice(start, start + job.k_block)
            y = y + self._dot(a[:, :, k], b[:, k], None) * (s1[:, :, [block]] * s2[:, [block]])
        return y

    def _dot(self, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        """A float32 accumulator whose first value is the bias."""
        left, right = np.moveaxis(a, 2, 0)[..., None], np.moveaxis(b, 1, 0)[:, :, None]
        total = np.zeros((*a.shape[:2], b.shape[2]), F32) + (F32(0) if bias is None else bias)
        starts = list(range(0, len(left), _TILE))
        if self.accumulation == "tiled":
            np.random.default_rng(self.seed).shuffle(starts)
        tiles = []
        for start in starts:
            k = slice(start, start + _TILE)
            products = list((left[k] * right[k]).astype(F32, copy=False))
            if self.accumulation == "sequential":
                total = functools.reduce(np.add, products, total)
            elif self.accumulation == "tiled":
                total = total + functools.reduce(np.add, products)
            else:
                tiles.append(_pairwise(products, np.add))
        return _pairwise([total, *tiles], np.add)

    @np.errstate(all="ignore")
    def reduce(self, partials: np.ndarray) -> np.ndarray:
        """Sums (R, m, n) partials, and scatters the rows."""
        ranks, m, n = partials.shape
        rng, dtype = np.random.default_rng(self.seed), partials.dtype
        if self.order in _BY_MESSAGES:
            sent = partials if self.stepwise else partials.astype(F32)
            return _BY_MESSAGES[self.order](sent).astype(dtype)
        shards = partials.astype(F32).reshape(ranks, ranks, -1)
        result = np.empty(shards.shape[1:], F32)

        def add(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return (x + y).astype(dtype).astype(F32) if self.stepwise else x + y

        for owner in range(ranks):
            for core, chunk in enumerate(np.array_split(np.arange(shards.shape[2]), 16)):
                terms = list(shards[:, owner, chunk])
                result[owner, chunk] = _add_ranks(self.order, terms, owner, core, add, rng)
        return result.astype(dtype).reshape(ranks, m // ranks, n)


def _pairwise(terms: Sequence[np.ndarray], add: Callable[..., np.ndarray]) -> np.ndarray:
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return add(_pairwise(terms[:half], add), _pairwise(terms[half:], add))


def _add_ranks(
    order: str,
    terms: list[np.ndarray],
    owner: int,
    core: int,
    add: Callable[..., np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """One chunk's sum, on the vector core `core` of the rank `owner`."""
    ranks = len(terms)
    if order == "tree":
        return _pairwise(terms, add)
    if order in ("halving", "random_tree"):
        while len(terms) > 1:
            if order == "random_tree":
                terms.append(add(*(terms.pop(rng.integers(len(terms))) for _ in range(2))))
            else:
                half = -(-len(terms) // 2)
                for rank in range(half, len(terms)):
                    terms[rank - half] = add(terms[rank - half], terms[rank])
                del terms[half:]
        return terms[0]
    rotation = [(core + i) % ranks for i in range(ranks)]
    turns = {
        "ascending": list(range(ranks)),
        "own_first": [owner, *(r for r in range(ranks) if r != owner)],
        "ring": [(owner + 1 + i) % ranks for i in range(ranks)],
        "reverse_ring": [(owner - 1 - i) % ranks for i in range(ranks)],
        "rotated_own_first": [owner, *(r for r in rotation if r != owner)],
        "rotated_ascending": rotation,
    }[order]
    return functools.reduce(add, [terms[rank] for rank in turns])


def cut_to_19_bits(x: np.ndarray) -> np.ndarray:
    return (x.astype(F32).view(np.uint32) & 0xFFFFE000).view(F32)


def line_scales(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Per-tensor or per-channel scales, shaped to broadcast against (R, m, n)."""
    ranks = len(job.x1)
    s1 = np.ones((ranks, 1), F32) if job.x1_scale is None else job.x1_scale
    s2 = cut_to_19_bits(job.x2_scale.astype(np.uint32).view(F32)) if job.word else job.x2_scale
    return s1.reshape(ranks, -1, 1), s2.reshape(ranks, 1, -1)


def block_scales(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """(R, m, k-blocks) and (R, k-blocks, n)."""
    rows, columns = np.arange(job.x1.shape[1]), np.arange(job.x2.shape[2])
    return job.x1_scale[:, rows // job.block[0]], job.x2_scale[:, :, columns // job.block[1]]


def apply_mx_scales(job: Job, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float64 matrices times their MX scales."""
    k = np.arange(a.shape[2])
    codes = (
        job.x1_scale[:, :, k // 64, k // 32 % 2],
        job.x2_scale.swapaxes(2, 3)[:, k // 64, k // 32 % 2],
    )
    s1, s2 = (np.where(x == 255, np.nan, np.ldexp(1.0, x.astype(int) - 127)) for x in codes)
    return a * s1, b * s2


def unrounded(job: Job) -> np.ndarray:
    """The (R, m / R, n) float64 golden that the vendor's standards take."""
    a, b = read(job.x1, job.x1_type).astype(float), read(job.x2, job.x2_type).astype(float)
    bias = 0 if job.bias is None else job.bias.astype(float)[:, None]
    scale: Any = 1.0
    if job.scheme == "mx":
        a, b = apply_mx_scales(job, a, b)
    elif job.scheme == "block":
        (s1, s2), block = block_scales(job), np.arange(a.shape[2]) // job.k_block
        a, b = a * s1[:, :, block], b * s2[:, block]
    elif job.scheme != "unquantized":
        s1, s2 = line_scales(job)
        scale = s1.astype(float) * s2
    partials = a @ b * scale + bias if job.target in ("A2", "A3") else (a @ b + bias) * scale
    return partials.sum(axis=0).reshape(len(a), -1, b.shape[2])
