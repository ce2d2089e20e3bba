"""Every public array function gives the same bits on a mesh as on one device.

Inputs are small integers and powers of two, so that sums are exact however XLA splits them.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from tests.oracles.numbers import assert_same


class Split(NamedTuple):
    """An argument, and how it lies on the mesh."""

    array: np.ndarray
    spec: P


class Case(NamedTuple):
    """A call, and the sharding that its result's first array has on explicit axes."""

    function: Callable
    arguments: list[Split]
    spec: P


def integers(shape, dtype=np.float32, high=4):
    return np.random.default_rng(sum(shape)).integers(0, high + 1, shape).astype(dtype)


X = Split(integers((4, 256)) - 2, P("data", None))
TILED = Split(X.array, P("data", "model"))
BYTES = Split(integers((32, 64), np.uint8, 15), P("data", "model"))
FP4 = Split(BYTES.array.view(jnp.float4_e2m1fn), BYTES.spec)
SHORTS = Split(integers((512,), np.int16, 999), P("data"))
FLOATS = Split(integers((256,)), P("data"))
WORDS = Split(integers((512,), np.uint16, 999), P("data"))
VIEW = aj.vector.LocalTensor(64, "int16", 256)
STRIDED = {"mask": [0x0F0F, 0], "repeat_time": 2}
EVERY_OTHER_BLOCK = STRIDED | {"repeat_params": aj.UnaryRepeatParams(src_blk_stride=2)}


def strided(instruction, scalar, x):
    return Case(lambda x: instruction(x, x, scalar, **EVERY_OTHER_BLOCK), [x], x.spec)


def accumulate_in_a_buffer(words):
    total, terms = aj.vector.LocalTensor(0, "int32", 64), aj.vector.LocalTensor(256, "int32", 128)
    strides = aj.vector.BinaryRepeatParams(dst_rep_stride=0, src1_rep_stride=0)
    buffer = aj.vector.UnifiedBuffer(words)
    return aj.vector.add(total, terms, total, **STRIDED, repeat_params=strides, buffer=buffer)


def muls_gradients(x):
    def total(x, scalar):
        return aj.vector.muls(x, x, scalar, **EVERY_OTHER_BLOCK).sum()

    return jax.grad(total, (0, 1))(x, x.max())


# A case's name is that of a public function, and then what is special about the call.
CASES = {
    "encode": Case(lambda x: aj.encode(x, "hifloat8", saturate=True), [TILED], TILED.spec),
    "encode stochastic": Case(
        lambda x: aj.encode(
            x * 1.125, "float4_e2m1fn", saturate=True, rounding="stochastic", key=jax.random.key(0)
        ),
        [TILED],
        TILED.spec,
    ),
    "decode": Case(lambda x: aj.decode(x, "hifloat8"), [BYTES], BYTES.spec),
    "decode vmap": Case(jax.vmap(aj.decode), [FP4], FP4.spec),
    "aclnn.pack_fp4": Case(aj.aclnn.pack_fp4, [FP4], FP4.spec),
    "aclnn.unpack_fp4": Case(aj.aclnn.unpack_fp4, [BYTES], BYTES.spec),
    "aclnn.pack_fractal_nz": Case(aj.aclnn.pack_fractal_nz, [BYTES], BYTES.spec),
    "aclnn.unpack_fractal_nz": Case(
        lambda nz: aj.aclnn.unpack_fractal_nz(nz, (21, 40)),
        [Split(BYTES.array.reshape(2, 2, 16, 32), P("data", "model"))],
        P(None, "model"),
    ),
    "aclnn.unpack_scale": Case(
        aj.aclnn.unpack_scale, [Split(FLOATS.array.view(np.uint32), P("data"))], P("data")
    ),
    "ands": strided(aj.ands, 0x55, SHORTS),
    "ands scalar tensor": Case(lambda x: aj.ands(x, x, x, 100), [SHORTS], SHORTS.spec),
    "vector.ands buffer": Case(
        lambda words: aj.ands(VIEW, VIEW, 6, **STRIDED, buffer=aj.vector.UnifiedBuffer(words)),
        [WORDS],
        WORDS.spec,
    ),
    "vector.ors": strided(aj.vector.ors, 0x55, SHORTS),
    "vector.adds": strided(aj.vector.adds, 3, SHORTS),
    "vector.muls": strided(aj.vector.muls, 0.1, FLOATS),
    "vector.muls gradients": Case(muls_gradients, [FLOATS], FLOATS.spec),
    "vector.shift_right": strided(aj.vector.shift_right, 2, SHORTS),
    "vector.duplicate": Case(lambda x: aj.vector.duplicate(x, 7, **STRIDED), [SHORTS], P("data")),
    "vector.add": Case(accumulate_in_a_buffer, [WORDS], WORDS.spec),
    "vector.UnifiedBuffer": Case(
        lambda x: aj.vector.UnifiedBuffer.zeros().write(VIEW[1:129], x).read(VIEW),
        [Split(SHORTS.array[:128], P("data"))],
        P(),
    ),
}

# Where a call runs: (the type of the mesh's axes, whether the mesh is set, whether under jit).
WAYS = [
    pytest.param(AxisType.Explicit, True, True, id="explicit-set-jit"),
    pytest.param(AxisType.Explicit, True, False, id="explicit-set-eager", marks=pytest.mark.slow),
    pytest.param(AxisType.Explicit, False, True, id="explicit-jit", marks=pytest.mark.slow),
    pytest.param(AxisType.Explicit, False, False, id="explicit-eager", marks=pytest.mark.slow),
    pytest.param(AxisType.Auto, True, True, id="auto-set-jit", marks=pytest.mark.slow),
    pytest.param(AxisType.Auto, True, False, id="auto-set-eager", marks=pytest.mark.slow),
    pytest.param(AxisType.Auto, False, True, id="auto-jit", marks=pytest.mark.slow),
    pytest.param(AxisType.Auto, False, False, id="auto-eager", marks=pytest.mark.slow),
]


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def place(mesh, arguments):
    return [jax.device_put(x.array, NamedSharding(mesh, x.spec)) for x in arguments]


@functools.cache
def on_one_device(name):
    function, arguments, _ = CASES[name]
    return jax.tree.map(np.asarray, jax.jit(function)(*(x.array for x in arguments)))


@pytest.mark.parametrize(("axis_type", "is_set", "jit"), WAYS)
@pytest.mark.parametrize("name", CASES)
def test_a_mesh_changes_no_bit(name, axis_type, is_set, jit):
    function, arguments, spec = CASES[name]
    explicit, mesh = axis_type == AxisType.Explicit, make_mesh(axis_type)
    if explicit and not is_set and not jit and "gradients" in name:
        pytest.skip("JAX cannot differentiate even a sum so.")
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        result = (jax.jit(function) if jit else function)(*place(mesh, arguments))
    jax.tree.map(assert_same, result, on_one_device(name))
    if explicit and is_set:
        first = jax.tree.leaves(result)[0]
        assert jax.typeof(first).sharding.spec == P(*spec, *[None] * (first.ndim - len(spec)))


def test_numpy_arguments_stay_whole_under_a_mesh():
    x = np.uint64([2**63 + 5, 6])
    with jax.set_mesh(make_mesh()):
        assert aj.ands(x, x, 2**63 + 4, 2).tolist() == [2**63 + 4, 4]
        assert isinstance(aj.aclnn.unpack_fp4(BYTES.array), np.ndarray)
