"""Draws the calls of the campaign, and devices that compute them correctly."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tests.campaign.device import ACCUMULATIONS, F32, HIFLOAT8, Device, Job, dtype_of

DATA = ("gaussian", "heavy_tailed", "positive")
USUAL_ORDERS = ("ascending", "own_first", "ring", "reverse_ring", "tree", "halving", "nhr")
# What the vendor's source shows for ai_cpu. All of these round after each addition.
_AI_CPU_ORDERS = {
    "A3": ("own_first", "halving", "ring", "reverse_ring"),
    "950": ("own_first", "chunked_mesh", "nhr"),
}
_HALF_TYPES = ("float16", "bfloat16")
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_LARGEST = {"int8": 127, "hifloat8": 224, "float4_e2m1fn": 6, _FP8[0]: 448, _FP8[1]: 57344}
_SCHEMES_950 = ("unquantized", "tensor", "block", "mx")
_MODES = (
    ("A2", "aiv", ("unquantized", "channel")),
    ("A3", "aiv", ("unquantized", "channel", "channel")),
    ("A3", "ai_cpu", ("unquantized",)),
    *[("950", "ai_cpu", _SCHEMES_950), ("950", "ccu", _SCHEMES_950)] * 2,
    (None, None, (*_SCHEMES_950, "channel")),
)
_Choice = TypeVar("_Choice")


def pick(rng: np.random.Generator, choices: Sequence[_Choice]) -> _Choice:
    return choices[int(rng.integers(len(choices)))]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A job before its values are drawn. `types` are x1's and x2's."""

    target: str | None
    comm_mode: str | None
    scheme: str
    types: tuple[str, str]
    output: str
    shape: tuple[int, int, int, int]
    bias: bool = False
    per_token: bool = True
    word: bool = False
    block: tuple[int, int, int] = (128, 128, 128)


def draw_setup(rng: np.random.Generator, longest_k: int = 4096) -> Setup:
    """Draws a call that its target accepts. Its shape is (ranks, m, k, n)."""
    target, comm_mode, schemes = pick(rng, _MODES)
    scheme, on_a2 = pick(rng, schemes), target in ("A2", "A3")
    ranks = pick(rng, (2, 4, 8)) if target else int(rng.integers(2, 9))
    k = int(256 * (longest_k / 256) ** rng.random())
    k = pick(rng, (k - k % 2, k - k % 2, 2 ** round(np.log2(k))))
    m, n = ranks * pick(rng, (3, 4, 8)), pick(rng, (32, 48, 72))
    if scheme == "block":
        m, n = pick(rng, ((ranks * 2, 144), (ranks * 2, 264), (ranks * (136 // ranks), 16)))
    elif (target, scheme) == ("A2", "unquantized") and rng.random() < 0.6:
        m, n = ranks, 520  # The small-m kernel.
    output = pick(rng, _HALF_TYPES if on_a2 else (*_HALF_TYPES, "float32"))
    fp8 = pick(rng, _FP8), pick(rng, _FP8)
    if scheme == "unquantized":
        output = pick(rng, _HALF_TYPES) if target else output
        types = output, output
    elif on_a2 or (target is None and scheme != "mx" and rng.random() < 0.4):
        types = "int8", "int8"
    else:
        other = "float4_e2m1fn" if scheme == "mx" else "hifloat8"
        types = pick(rng, (fp8, fp8, (other, other)))
    per_token = scheme != "channel" or rng.random() < 0.6
    word = on_a2 and scheme == "channel" and output == "float16" and rng.random() < 0.5
    takes_bias = (
        not (on_a2 and comm_mode == "ai_cpu")
        and (target, scheme) != ("950", "block")
        and (per_token or not word)
    )
    return Setup(
        *(target, comm_mode, scheme, types, output, (ranks, m, k, n)),
        bias=takes_bias and rng.random() < 0.5,
        per_token=per_token,
        word=word,
        block=(128, 128, 128) if target else pick(rng, ((128, 128, 128), (1, 128, 128))),
    )


def draw_job(rng: np.random.Generator, setup: Setup, data: str = "gaussian") -> Job:
    """Draws activations near 1 and weights near 0.05, and quantizes them by their maxima."""
    ranks, m, k, n = setup.shape

    def draw(*shape: int) -> np.ndarray:
        values = rng.standard_t(3, shape) if data == "heavy_tailed" else rng.normal(size=shape)
        return np.abs(values) if data == "positive" else values

    x1, s1 = _quantize(draw(ranks, m, k), setup, 0)
    x2, s2 = _quantize(0.05 * draw(ranks, n, k), setup, 1)
    if s2 is not None and s2.ndim > 2:
        s2 = np.ascontiguousarray(s2.swapaxes(1, 2))
    if not setup.per_token:
        s2, s1 = s2 * s1.mean(), None
    if setup.scheme == "channel":
        s2 = s2 * rng.choice(np.array([-1, 1, 1], F32), s2.shape)
    bias = None
    if setup.bias:
        bias = np.tile(rng.normal(size=n), (ranks, 1))
        if setup.scheme in ("tensor", "channel") and setup.comm_mode != "aiv":
            bias /= np.abs(s2).mean() * (1 if s1 is None else s1.mean())  # It precedes the scales.
        bias = bias.astype(dtype_of(setup.output if setup.scheme == "unquantized" else "float32"))
    if setup.word:
        s2 = (s2.view(np.uint32) & 0xFFFFE000).astype(np.int64) | 1 << 46
    x2 = np.ascontiguousarray(x2.swapaxes(1, 2))
    head = setup.target, setup.comm_mode, setup.scheme, setup.output, *setup.types
    return Job(*head, x1, x2, s1, s2, bias, setup.block)


def _quantize(x: np.ndarray, setup: Setup, side: int) -> tuple[np.ndarray, Any]:
    """The codes and scales of (ranks, lines, k) values."""
    name, (ranks, lines, k) = setup.types[side], x.shape
    if setup.scheme == "unquantized":
        return x.astype(dtype_of(name)), None
    height, width = {
        "tensor": (lines, k),
        "channel": (1, k),
        "block": (setup.block[side], setup.block[2]),
        "mx": (1, 32),
    }[setup.scheme]
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, k, width), axis=2)
    scale = np.maximum.reduceat(largest, np.arange(0, lines, height), axis=1) / _LARGEST[name]
    scale = 2 ** np.ceil(np.log2(scale)) if setup.scheme == "mx" else scale
    codes = _encode(x / scale[:, np.arange(lines) // height][:, :, np.arange(k) // width], name)
    if setup.scheme == "mx":
        exponents = np.pad(np.log2(scale) + 127, ((0, 0), (0, 0), (0, scale.shape[2] % 2)))
        return codes, exponents.astype(np.uint8).reshape(ranks, lines, -1, 2)
    return codes, (scale[:, 0] if setup.scheme == "tensor" else scale).astype(F32)


def _encode(x: np.ndarray, name: str) -> np.ndarray:
    if name == "hifloat8":
        codes = np.flatnonzero(np.isfinite(HIFLOAT8))
        codes = codes[np.argsort(HIFLOAT8[codes])].astype(np.uint8)
        return codes[np.searchsorted((HIFLOAT8[codes][1:] + HIFLOAT8[codes][:-1]) / 2, x)]
    return np.rint(x).astype(np.int8) if name == "int8" else x.astype(getattr(ml_dtypes, name))


def order_is_known(job: Job) -> bool:
    """Whether the vendor's source fixes the rank sum, or there is only one addition."""
    return job.comm_mode in ("aiv", "ccu") or len(job.x1) == 2


def draw_device(rng: np.random.Generator, job: Job) -> Device:
    """Draws a correct device for the job, with one of the rank orders that it may use."""
    if job.comm_mode == "aiv":
        small = job.target == "A2" and job.scheme == "unquantized" and job.x2.shape[2] > 512
        order, stepwise = "rotated_ascending" if small else "rotated_own_first", True
    elif job.comm_mode == "ccu":
        order, stepwise = "ascending", False
    elif job.comm_mode == "ai_cpu":
        order, stepwise = pick(rng, _AI_CPU_ORDERS[job.target]), True
    else:
        order, stepwise = pick(rng, USUAL_ORDERS), False
    return Device(pick(rng, ACCUMULATIONS), order, stepwise, int(rng.integers(2**31)))


def keywords(job: Job) -> dict[str, Any]:
    """The job as keyword arguments of `verify` or `simulate`."""
    names = ("x1", "x2", "x1_scale", "x2_scale", "bias", "target", "comm_mode")
    return {name: getattr(job, name) for name in names} | {
        "x1_dtype": job.x1_type,
        "x2_dtype": job.x2_type,
        "output_dtype": job.output,
        "group_size": job.block if job.scheme == "block" else None,
    }
