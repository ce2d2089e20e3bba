"""Times `ands` on 256 buffers under vmap against a plain `&` and NumPy indexing.

It also times `verify_vector`, and measures the memory of long sweeps of eager calls.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax import vector, verify_vector

from .harness import OURS, Comparison, Footprint, Goal, Ratio

BUFFERS = 256
REPEATS = 255
LANES = 128
SCALAR = 0x7F80
SWEEP = 1700
BARE, NUMPY = "plain &", "NumPy indexing"

# Each is a mask and (dst block, src block, dst repeat, src repeat) strides.
SPARSE_FORMS: dict[str, tuple[Any, tuple[int, int, int, int]]] = {
    "contiguous mask": (100, (1, 1, 8, 8)),
    "bitwise mask": ([0x5555_5555_5555_5555] * 2, (1, 1, 8, 8)),
    "masked and strided": (100, (2, 2, 16, 16)),
    "unequal strides": (LANES, (1, 2, 8, 16)),
}


def suite() -> Iterator[Comparison | Footprint | Ratio]:
    """Yields the dense, masked and strided forms, the compile time, and the memory of sweeps."""
    yield from _dense()
    yield from _eager()
    for name, (mask, strides) in SPARSE_FORMS.items():
        yield _sparse(name, mask, strides)
    yield _compile_time()
    yield from _diagnoses()
    for kind in ("masks", "counts", "strides", "offsets", "lengths"):
        code = f"from benchmarks.vector import sweep; sweep({kind!r})"
        yield Footprint(f"ands, a sweep of {SWEEP} {kind}", code, at_most=0.5)


def sweep(kind: str) -> None:
    """Makes eager calls that differ in one kind of argument. Only new lengths are compiled."""
    x, view = np.arange(2**15, dtype=np.uint16), vector.LocalTensor(0, "uint16", 2**15)
    ub = vector.UnifiedBuffer.zeros()
    calls: dict[str, Callable[[int], Any]] = {
        "masks": lambda i: vector.ands(x, x, i, mask=[i, 1], repeat_time=4),
        "counts": lambda i: vector.ands(x, x, i, i),
        "strides": lambda i: _masked(100, 4, (1, 1 + i // 256, 8, i % 256))(x, x),
        "offsets": lambda i: vector.ands(view[16 * i], view[16 * i], i, 99, buffer=ub),
        "lengths": lambda i: vector.ands(x[:i], x[:i], i, i),
    }
    for i in range(SWEEP):
        jax.block_until_ready(calls[kind](i))


def _random(length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 2**16, (BUFFERS, length), np.uint16)


def _batched(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(jax.vmap(function)), *jax.device_put(arrays))


def _dense() -> Iterator[Comparison]:
    def against_bare(work: str, ours: Callable[..., Any], dst: Any, src: Any) -> Comparison:
        contenders = {OURS: _batched(ours, dst, src), BARE: _batched(lambda x: x & SCALAR, src)}
        return Comparison(f"ands, {work}", contenders, [Goal((BARE,), 1.3)], {BARE: 0}, 41)

    forms: list[tuple[str, int, dict[str, Any]]] = [
        ("count", 2 * REPEATS * LANES, {"count": 2 * REPEATS * LANES}),
        ("full mask", REPEATS * LANES, {"mask": LANES, "repeat_time": REPEATS}),
    ]
    for work, length, form in forms:
        call = functools.partial(vector.ands, src1=SCALAR, **form)
        yield against_bare(work, call, _random(length, 0), _random(length, 1))

    view = vector.LocalTensor(0, "uint16", vector.UnifiedBuffer.zeros().capacity // 2)

    def in_place(_: None, words: jax.Array) -> vector.UnifiedBuffer:
        return vector.ands(view, view, SCALAR, view.length, buffer=vector.UnifiedBuffer(words))

    yield against_bare("count, in a unified buffer", in_place, None, _random(view.length, 0))

    # This reads dst as well as src, which a plain & does not, so it is reported with no limit.
    dst, src = (_random(2 * REPEATS * LANES, seed) for seed in range(2))
    partial = _batched(lambda d, x: vector.ands(d, x, SCALAR, len(x) - 100), dst, src)
    contenders = {OURS: partial, BARE: _batched(lambda x: x & SCALAR, src)}
    yield Comparison("ands, count short of dst", contenders, [Goal((BARE,))], rounds=41)


def _eager() -> Iterator[Comparison]:
    dst, src = (jnp.asarray(_random(REPEATS * LANES, seed).ravel()) for seed in range(2))
    for work, count in (("count", len(src)), ("count short of dst", len(src) - 100)):
        ours = functools.partial(vector.ands, dst, src, SCALAR, count)
        contenders: dict[str, Callable[[], Any]] = {OURS: ours, BARE: lambda: src & SCALAR}
        yield Comparison(f"ands, eager, {work}", contenders, [Goal((BARE,))], rounds=41)


def _sparse(name: str, mask: Any, strides: tuple[int, int, int, int]) -> Comparison:
    bits = (1 << mask) - 1 if isinstance(mask, int) else mask[0] | mask[1] << 64
    lanes = np.array([lane for lane in range(LANES) if bits >> lane & 1])
    writes, reads = (
        ((np.arange(REPEATS)[:, None] * repeat + lanes // 16 * block) * 16 + lanes % 16).ravel()
        for block, repeat in (strides[0::2], strides[1::2])
    )
    dst, src = (_random(REPEATS * 16 * strides[2 + i], i) for i in range(2))

    def indexing() -> np.ndarray:
        out = dst.copy()
        out[:, writes] = src[:, reads] & SCALAR
        return out

    contenders = {OURS: _batched(_masked(mask, REPEATS, strides), dst, src), NUMPY: indexing}
    return Comparison(f"ands, {name}", contenders, [Goal((NUMPY,), 0.25)], {NUMPY: 0})


def _masked(mask: Any, repeats: int, strides: tuple[int, ...]) -> Callable[..., Any]:
    params = vector.UnaryRepeatParams(*strides)
    return functools.partial(
        vector.ands, src1=SCALAR, mask=mask, repeat_time=repeats, repeat_params=params
    )


def _compile_time() -> Comparison:
    def compile_without_cache(repeats: int) -> None:
        jax.clear_caches()
        dst, src = (jax.ShapeDtypeStruct((BUFFERS, n * repeats), jnp.uint16) for n in (128, 256))
        jax.jit(jax.vmap(_masked(100, repeats, (1, 2, 8, 16)))).lower(dst, src).compile()

    contenders = {
        OURS: lambda: compile_without_cache(REPEATS),
        "one repeat": lambda: compile_without_cache(1),
    }
    return Comparison("ands, compiling 255 repeats", contenders, [Goal(("one repeat",), 2.0)])


def _diagnoses() -> Iterator[Ratio]:
    """Yields diagnoses of 255 repeats. The search is longest for several faults in a buffer."""
    dst, src, other = _random(2 * REPEATS * LANES, 0)[:3]
    view = vector.LocalTensor(0, "uint16", len(src))
    in_place = {"buffer": vector.UnifiedBuffer.zeros().write(view, src)}
    several = np.array(_masked(100, 200, (1, 1, 8, 8))(src, src[16:]))
    several[::1000] ^= 4
    cases: dict[str, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {
        "a wrong mask": (_masked(100, REPEATS, (1, 1, 8, 8))(dst, src), (dst, src), {}),
        "unrelated values": (other, (dst, src), {}),
        "three faults and noise, in place": (several, (view, view), in_place),
    }
    lanes = np.arange(REPEATS * LANES)

    def golden() -> None:
        dst.copy()[lanes] = src[lanes] & SCALAR

    for name, (actual, tensors, keywords) in cases.items():
        call = {"mask": LANES, "repeat_time": REPEATS, **keywords}
        ours = functools.partial(verify_vector, actual, vector.ands, *tensors, SCALAR, **call)
        share = functools.partial(_share_of_limit, ours, golden)
        yield Ratio(f"verify_vector, {name}", "20 NumPy goldens, or 1 s if longer", share, 1.0)


def _share_of_limit(ours: Callable[[], Any], golden: Callable[[], Any]) -> float:
    """Returns the processor time of one call, with any compilation, over its limit."""

    def seconds(function: Callable[[], Any]) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    return seconds(ours) / max(20 * seconds(golden), 1.0)
