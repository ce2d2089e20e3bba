"""The faults that the campaign plants in the simulated device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.campaign.device import F32, Device, Job
from tests.campaign.jobs import Setup, pick

_8_BIT_FLOATS = ("float8_e4m3fn", "float8_e5m2", "hifloat8")
Generator = np.random.Generator


class Planted(NamedTuple):
    """A faulty output, the job that `verify` is given, and where the fault is."""

    output: np.ndarray
    job: Job
    rank: int | None = None
    k_block: int | None = None


class Fault(NamedTuple):
    """A fault, the kind of finding that names it, and the calls that can have it."""

    kind: str
    name: str
    plant: Callable[[Generator, Job, Device], Planted]
    fits: Callable[[Setup], bool] = lambda setup: True


def _mean(rng: Generator, job: Job, device: Device) -> Planted:
    total = device.run(job)
    return Planted((total.astype(F32) / F32(len(total))).astype(total.dtype), job)


def _reduced_twice(rng: Generator, job: Job, device: Device) -> Planted:
    total = np.concatenate(device.run(job))
    return Planted(device.reduce(np.stack([total] * len(job.x1))), job)


def _all_scales_off(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(replace(device, gains=np.full((len(job.x1), 1), 1.01)).run(job), job)


def _rank_counts(times: int, rng: Generator, job: Job, device: Device) -> Planted:
    partials, rank = device.partials(job), int(rng.integers(len(job.x1)))
    partials[rank] = partials[rank].astype(F32) * times
    return Planted(device.reduce(partials), job, rank)


def _rank_scale_off(rng: Generator, job: Job, device: Device) -> Planted:
    gains, rank = np.ones((len(job.x1), 1)), int(rng.integers(len(job.x1)))
    gains[rank] = pick(rng, (0.99, 1.01))
    return Planted(replace(device, gains=gains).run(job), job, rank)


def _recount(job: Job, device: Device, rank: int | None, k: range, times: float) -> Planted:
    counts = np.ones(job.x1.shape[::2])
    counts[slice(None) if rank is None else rank, k.start : k.stop] = times
    return Planted(replace(device, counts=counts).run(job), job, rank, k.start // job.k_block)


def _block_counts(times: float, rng: Generator, job: Job, device: Device) -> Planted:
    ranks, _, k = job.x1.shape
    start = pick(rng, range(0, k, job.k_block))
    return _recount(job, device, int(rng.integers(ranks)), range(start, start + job.k_block), times)


def _block_scale_off(rng: Generator, job: Job, device: Device) -> Planted:
    gains = np.ones(job.x2_scale.shape[:2])
    rank, block = (int(rng.integers(size)) for size in gains.shape)
    gains[rank, block] = rng.uniform(1.05, 1.5)
    return Planted(replace(device, gains=gains).run(job), job, rank, block)


def _lost_tail(rng: Generator, job: Job, device: Device) -> Planted:
    ranks, _, k = job.x1.shape
    tail = range(k - k % pick(rng, (32, job.k_block)), k)
    return _recount(job, device, pick(rng, (None, int(rng.integers(ranks)))), tail, 0)


def _element_counts(times: int, rng: Generator, job: Job, device: Device) -> Planted:
    rank, index = map(int, rng.integers(job.x1.shape[::2]))
    return _recount(job, device, rank, range(index, index + 1), times)


def _no_bias(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(device.run(replace(job, bias=None)), job)


def _on_rank_0(job: Job) -> Job:
    bias = job.bias.copy()
    bias[1:] = 0
    return replace(job, bias=bias)


def _bias_once(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(device.run(_on_rank_0(job)), job, 0)


def _bias_everywhere(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(device.run(job), _on_rank_0(job))


def _bias_on_wrong_side(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(replace(device, swap_bias=True).run(job), job)


def _wrong_shard_order(rng: Generator, job: Job, device: Device) -> Planted:
    order, pair = np.arange(len(job.x1)), rng.choice(len(job.x1), 2, replace=False)
    order[pair] = pair[::-1]
    return Planted(device.run(job)[pick(rng, (order, np.roll(np.sort(order), 1)))], job)


def _grid_transposed(rng: Generator, job: Job, device: Device) -> Planted:
    name = "x2_scale" if job.x2_scale.shape[2] > 1 else "x1_scale"
    grid = getattr(job, name)
    misread = grid.reshape(len(grid), grid.shape[2], -1).swapaxes(1, 2)
    return Planted(device.run(replace(job, **{name: misread})), job)


def _pairs_not_interleaved(rng: Generator, job: Job, device: Device) -> Planted:
    ranks, pairs, n, _ = job.x2_scale.shape
    misread = job.x2_scale.reshape(ranks, pairs, 2, n).swapaxes(2, 3)
    return Planted(device.run(replace(job, x2_scale=misread)), job)


def _wrong_format(rng: Generator, job: Job, device: Device) -> Planted:
    other = pick(rng, [name for name in _8_BIT_FLOATS if name != job.x2_type])
    x1_type = other if job.x1_type == job.x2_type and rng.random() < 0.5 else job.x1_type
    return Planted(device.run(replace(job, x1_type=x1_type, x2_type=other)), job)


def _other_width(rng: Generator, job: Job, device: Device) -> Planted:
    order = "ascending" if device.stepwise else pick(rng, ("ring", "rotated_own_first"))
    return Planted(replace(device, order=order, stepwise=not device.stepwise).run(job), job)


def _truncation(rng: Generator, job: Job, device: Device) -> Planted:
    return Planted(replace(device, swap_truncation=True).run(job), job)


def _region(content: float | None, rng: Generator, job: Job, device: Device) -> Planted:
    output = device.run(job)
    _, share, n = output.shape
    rank, top, left = map(int, rng.integers((len(output), share, n - 8)))
    tile = output[rank, top:, left : left + int(rng.integers(8, n))]
    tile[...] = rng.normal(size=tile.shape) * 10 if content is None else content
    return Planted(output, job, rank)


def _has_bias(setup: Setup) -> bool:
    return setup.bias


def _fixed_width(setup: Setup) -> bool:
    return setup.comm_mode != "ai_cpu" and setup.shape[0] > 2 and setup.output != "float32"


FAULTS = (
    Fault("uniform_factor", "mean for sum", _mean),
    Fault("uniform_factor", "reduced twice", _reduced_twice),
    Fault("uniform_factor", "all scales off by 1%", _all_scales_off),
    Fault("rank_factor", "rank dropped", partial(_rank_counts, 0)),
    Fault("rank_factor", "rank doubled", partial(_rank_counts, 2)),
    *[Fault("rank_factor", "one rank's scale off by 1%", _rank_scale_off)] * 3,
    Fault("k_block_factor", "k-block dropped", partial(_block_counts, 0)),
    Fault("k_block_factor", "k-block doubled", partial(_block_counts, 2)),
    Fault(
        "k_block_factor",
        "block scale off by 5 to 50%",
        _block_scale_off,
        lambda s: s.scheme == "block",
    ),
    Fault("k_block_factor", "ragged tail lost", _lost_tail, lambda s: s.shape[2] % 32 > 0),
    *[Fault("k_element", "one k element dropped", partial(_element_counts, 0))] * 3,
    Fault("k_element", "one k element doubled", partial(_element_counts, 2)),
    Fault("bias", "bias missing", _no_bias, _has_bias),
    Fault("bias", "bias on one rank only", _bias_once, _has_bias),
    Fault("bias", "one rank's bias on all", _bias_everywhere, _has_bias),
    Fault(
        "bias",
        "bias on the wrong side",
        _bias_on_wrong_side,
        lambda s: s.bias and s.scheme in ("tensor", "channel"),
    ),
    Fault("shard_order", "shards swapped or rotated", _wrong_shard_order),
    Fault("scale_layout", "scale grid transposed", _grid_transposed, lambda s: s.scheme == "block"),
    Fault(
        "scale_layout",
        "MX pairs not interleaved",
        _pairs_not_interleaved,
        lambda s: s.scheme == "mx",
    ),
    Fault(
        "format",
        "codes read as another format",
        _wrong_format,
        lambda s: s.types[1] in _8_BIT_FLOATS,
    ),
    Fault("arithmetic", "rank sum of another width", _other_width, _fixed_width),
    Fault("arithmetic", "scale truncation swapped", _truncation, lambda s: s.scheme == "tensor"),
    Fault("region", "tile of zeros", partial(_region, 0.0)),
    Fault("region", "tile of NaN", partial(_region, np.nan)),
    Fault("region", "tile of garbage", partial(_region, None)),
)
