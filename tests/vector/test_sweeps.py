"""A sweep over a call's static arguments keeps no program for each call, and stays exact."""

import gc
import itertools

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend
from numpy.testing import assert_array_equal

from ascendjax import vector
from ascendjax._src import lru_jit
from ascendjax.vector import LocalTensor, MaskRegister, UnifiedBuffer
from tests.oracles import vector as oracle
from tests.selection import quick_cases

STEPS = 12
FORMS = {"counts": ["count"], "masks": ["mask", "mask", "counter"]}
# Each is an element type and a lane's result, from the vector sources and then the scalar.
INSTRUCTIONS = {
    "ands": ("uint16", np.bitwise_and),
    "ors": ("int16", np.bitwise_or),
    "adds": ("int32", np.add),
    "muls": ("float16", np.multiply),
    "shift_right": ("uint32", np.right_shift),
    "duplicate": ("float32", lambda s: s),
    "add": ("int16", np.add),
}


@pytest.fixture
def compilations():
    """A list that grows with each program that JAX lowers, which no cache on disk prevents."""
    seen = []

    def listen(event, *_, **__):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 0)()
    assert seen.pop()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def run_sweep(step, compilations):
    """Runs every step. Only the first may compile."""
    step(0)
    compilations.clear()
    for i in range(1, STEPS):
        step(i)
    assert not compilations


def variant(name, form, i):
    """The keywords of step i, its lanes, and the strides of each operand."""
    dtype, operands = INSTRUCTIONS[name][0], {"duplicate": 1, "add": 3}.get(name, 2)
    if form == "count":
        count = 1 + 37 * i
        return {"count": count}, oracle.schedule(dtype, count=count), [(1, 8)] * operands
    pairs = [(2 + (i + n) % 2, (3 * i + n) % 11) for n in range(operands)]
    blocks, steps = zip(*pairs, strict=True)
    if name == "duplicate":
        options = {"dst_blk_stride": blocks[0], "dst_rep_stride": steps[0]}
    else:
        params = vector.BinaryRepeatParams if name == "add" else vector.UnaryRepeatParams
        options = {"repeat_params": params(*blocks, *steps)}
    if form == "counter":
        options |= {"is_set_mask": False, "mask_register": MaskRegister(9 + 13 * i, counter=True)}
        return options, oracle.schedule(dtype, count=9 + 13 * i), pairs
    lanes = {
        "mask": 1 + 5 * i if i % 2 else [0xF00D_0000_0BAD * (i + 1), 0],
        "repeat_time": 1 + i % 3,
    }
    return options | lanes, oracle.schedule(dtype, **lanes), pairs


@pytest.mark.parametrize(
    ("name", "swept", "storage"),
    quick_cases(
        itertools.product(INSTRUCTIONS, FORMS, ["arrays", "buffer"]),
        "ands-counts-arrays",
        "ands-masks-arrays",
        "ands-masks-buffer",
        "muls-counts-buffer",
        "duplicate-masks-arrays",
        "add-masks-buffer",
        name="-".join,
    ),
)
def test_new_static_arguments_compile_nothing(rng, compilations, name, swept, storage):
    forms, in_buffer = FORMS[swept], storage == "buffer"
    dtype, lane = INSTRUCTIONS[name]
    memory = rng.integers(0, 999, 3 * 1024).astype(dtype)
    whole = LocalTensor(0, dtype, len(memory))

    def step(i):
        options, repeats, pairs = variant(name, forms[i % len(forms)], i)
        starts = [2048 + 16 * i, 32 * i, 1024 - 16 * i][: len(pairs)]
        scalar = [] if name == "add" else [i]
        expected = memory.copy()
        dst, *sources = (expected[start : start + 800] for start in starts)
        if in_buffer:
            ub = UnifiedBuffer(memory.view(np.uint16))
            ub = getattr(vector, name)(*(whole[at] for at in starts), *scalar, buffer=ub, **options)
            out = np.asarray(ub.words).view(dtype)
        else:
            out = np.array(getattr(vector, name)(dst, *sources, *scalar, **options))
        oracle.run(lambda *x: lane(*x, *np.array(scalar, dtype)), dst, sources, repeats, pairs)
        assert_array_equal(out, expected if in_buffer else dst, strict=True)

    run_sweep(step, compilations)


def test_offsets_of_reads_writes_and_scalar_elements_compile_nothing(compilations):
    whole, values = LocalTensor(0, "int8", 512), np.arange(5, dtype=np.int8)

    def step(i):
        ub = UnifiedBuffer(np.zeros(256, np.uint16)).write(whole[501 - 2 * i :][:5], values)
        ub = vector.duplicate(whole[32 * i + 32], whole[504 - 2 * i], 3, buffer=ub)
        assert ub.read(whole[32 * i + 33 :][:4]).tolist() == [3, 3, 0, 0]

    run_sweep(step, compilations)


@pytest.mark.parametrize("start", [0, 4096, 8160])
def test_a_batch_of_buffers_is_written_up_to_its_end(rng, start):
    words, whole = oracle.random_bits(rng, np.uint16, (2, 8192)), LocalTensor(0, "uint16", 8192)
    call = jax.vmap(lambda ub: vector.ands(whole[start], whole[64], 0xF0F, 32, buffer=ub))
    expected = words.copy()
    expected[:, start : start + 32] = words[:, 64:96] & 0xF0F
    assert_array_equal(call(UnifiedBuffer(words)).words, expected)


def test_accumulating_compiles_once(compilations):
    whole, memory = LocalTensor(0, "int32", 1024), np.arange(1024, dtype=np.int32)
    params = vector.BinaryRepeatParams(dst_rep_stride=0, src1_rep_stride=0)

    def step(i):
        options = {"mask": 1 + i, "repeat_time": 2 + i, "repeat_params": params}
        ub = UnifiedBuffer(memory.view(np.uint16))
        expected = memory.copy()
        expected[: 1 + i] = memory.reshape(-1, 64)[: 3 + i, : 1 + i].sum(0)
        ub = vector.add(whole, whole[64], whole, buffer=ub, **options)
        assert_array_equal(ub.read(whole), expected)

    run_sweep(step, compilations)


@pytest.mark.parametrize("counted", [False, True])
def test_vmap_and_grad_compile_nothing(compilations, counted):
    x = np.arange(128, dtype=np.float32).reshape(2, 64)

    def step(i):
        form = {"count": 1 + i} if counted else {"mask": [2 << i, 0], "repeat_time": 1}
        gradient = jax.vmap(jax.grad(lambda x, s: vector.muls(x, x, s, **form).sum(), 1))
        expected = x[:, : 1 + i].sum(1) if counted else x[:, 1 + i]
        assert_array_equal(gradient(x, np.float32([2, 3])), expected)

    run_sweep(step, compilations)


def test_calls_that_do_nothing_compile_once(compilations):
    x = np.arange(8, dtype=np.int16)
    run_sweep(
        lambda i: assert_array_equal(vector.ands(x, x, 0, mask=i, repeat_time=0), x), compilations
    )


@pytest.mark.thorough
def test_programs_of_old_shapes_are_freed(monkeypatch):
    monkeypatch.setattr(lru_jit, "MAX_CACHED_PROGRAMS", 2)
    shift = lru_jit.lru_jit(lambda by, x: x >> by)

    def live_after(lengths):
        for length in lengths:
            assert shift(1, np.full(length, 6, np.int16)).tolist() == [3] * length
        gc.collect()
        return len(get_backend().live_executables())

    assert live_after(range(1, 3)) >= live_after(range(3, 9))
