"""Every public array function gives the same bits on a mesh as on one device.

Inputs are small integers and powers of two, so that sums are exact however XLA splits them.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ascendjax as aj
from ascendjax._src.layers.recipe import PRESETS
from tests.oracles.numbers import assert_same
from tests.test_surface import public_objects


class Split(NamedTuple):
    """An argument, and its sharding on the mesh."""

    array: np.ndarray
    spec: P


class Case(NamedTuple):
    """A call, and the sharding that its result's first array has on explicit axes."""

    function: Callable
    arguments: list[Split]
    spec: P
    exact: bool = True  # If not, XLA's order of additions shows in the last bits.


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
W = Split(integers((256, 8)) - 2, P(None, "model"))
W_BY_K = Split(W.array, P("model", None))
BIAS = Split(integers((8,)), P("model"))
X1 = Split(integers((4, 4, 256), np.float16), P("data"))
X2 = Split(integers((4, 256, 8), np.float16), P("data", None, "model"))
MX = aj.Quantizer("float8_e4m3fn", "mx")
BLOCKS = aj.Quantizer("float8_e4m3fn", (2, 64))
INT8 = aj.Quantizer("int8", "channel")
ASYMMETRIC = aj.Quantizer("int8", "channel", symmetric=False)


def linear_with_gradients(recipe):
    def run(x, w, b):
        y, pull_back = jax.vjp(functools.partial(aj.linear, recipe=recipe), x, w, b)
        return y, pull_back(jnp.ones_like(y))

    # Each block's maximum is 1.75 * 2**e, so every FP8 scale is a power of two.
    exact_x = Split(np.sign(X.array) * np.float32(1.75), X.spec)
    exact_w = Split(np.sign(W.array) * np.float32(1.75), W.spec)
    return Case(run, [exact_x, exact_w, BIAS], P("data", "model"), exact=recipe.startswith("mx"))


def on_two_ranks(function, *arguments):
    """`function` under shard_map over "model" alone, or with no mesh under vmap over the shards."""
    axes = [tuple(x.spec).index("model") for x in arguments]

    def run(*arrays):
        if isinstance(arrays[0], jax.core.Tracer):
            mesh = jax.typeof(arrays[0]).sharding.mesh
        else:
            mesh = arrays[0].sharding.mesh
        if mesh.empty:
            shards = [aj.split_k(x, 2, axis=axis) for x, axis in zip(arrays, axes, strict=True)]
            return jnp.concatenate(jax.vmap(function, axis_name="model")(*shards), axis=1)
        specs = tuple(P(*[None] * axis, "model") for axis in axes)
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=P(None, "model"), axis_names={"model"}
        )
        return jax.jit(mapped)(*arrays)

    return Case(run, list(arguments), P("data", "model"))


def formula(function, x1_scale_shape, x2_scale_shape, dtype):
    scales = [np.full(shape, 128, dtype) for shape in (x1_scale_shape, x2_scale_shape)]
    return Case(lambda x1, x2: function(x1, x2, *scales), [X, W], P("data", "model"))


def two_phases(x1, x2):
    plan = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size
    x1, x2 = x1.astype(jnp.float16), x2.astype(jnp.float16)
    x1, x2 = jnp.tile(x1, (1, 2)), jnp.tile(x2, (2, 1))  # The chip needs k of 256 on each rank.
    _, executor = plan(x1, x2, world_size=2, target="A3", group="model")
    return aj.aclnn.matmul_reduce_scatter_v2(executor, x1, x2)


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


def one_layer(w, x):
    return x @ w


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
    "aclnn.pack_int4": Case(lambda x: aj.aclnn.pack_int4(x.astype(jnp.int4)), [TILED], TILED.spec),
    "aclnn.unpack_int4": Case(aj.aclnn.unpack_int4, [BYTES], BYTES.spec),
    "aclnn.ascend_quant": Case(
        lambda x: aj.aclnn.ascend_quant(x, 0.5, 1.0, div_mode=False), [TILED], TILED.spec
    ),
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
    "quantize": Case(lambda x: aj.quantize(x, MX), [TILED], TILED.spec),
    "quantize static": Case(
        lambda x, scale: aj.quantize(x, INT8, scale=scale),
        [TILED, Split(np.float32([[1], [2], [4], [8]]), P("data"))],
        TILED.spec,
    ),
    "QuantizedArray T and dequantize": Case(
        lambda x: aj.quantize(x, MX).T.dequantize(), [TILED], P("model", "data")
    ),
    "QuantizedArray from_codes": Case(
        lambda codes, scale: aj.QuantizedArray.from_codes(codes, scale, MX),
        [BYTES, Split(integers((32, 2), np.uint8), P("data", "model"))],
        BYTES.spec,
    ),
    "Quantizer scale_for": Case(MX.scale_for, [FLOATS], FLOATS.spec),
    "Quantizer scale_and_zero_point_for": Case(
        lambda x: ASYMMETRIC.scale_and_zero_point_for(x - 1, x), [FLOATS], FLOATS.spec
    ),
    "split_k": Case(lambda x: aj.split_k(aj.quantize(x, BLOCKS), 4), [TILED], P("model", "data")),
    "fake_quantize gradients": Case(
        jax.grad(lambda x: (x * aj.fake_quantize(x, BLOCKS, scale=0.5)).sum()), [TILED], TILED.spec
    ),
    "quant_matmul": Case(
        lambda x, w, b: aj.quant_matmul(aj.quantize(x, MX), aj.quantize(w, MX, axis=0), bias=b),
        [X, W, BIAS],
        P("data", "model"),
    ),
    "quant_matmul split k": Case(aj.quant_matmul, [TILED, W_BY_K], P("data")),
    "matmul": Case(lambda x, w, b: aj.matmul(x, w, bias=b), [X, W, BIAS], P("data", "model")),
    "grouped_matmul": Case(
        lambda x, w: aj.grouped_matmul(x, w, [1, 0, 2, 0], group_list_type="sizes"),
        [X, Split(X2.array, P(None, None, "model"))],
        P("data", "model"),
    ),
    "matmul_all_reduce": on_two_ranks(
        functools.partial(aj.matmul_all_reduce, axis_name="model"), TILED, W_BY_K
    ),
    "simulate": Case(functools.partial(aj.simulate, target="A3"), [X1, X2], X2.spec),
    "matmul_reduce_scatter": on_two_ranks(
        functools.partial(aj.matmul_reduce_scatter, axis_name="model"), TILED, W_BY_K
    ),
    "all_gather_matmul": on_two_ranks(
        functools.partial(aj.all_gather_matmul, axis_name="model"), TILED, W_BY_K
    ),
    "reduce_scatter": on_two_ranks(
        functools.partial(aj.reduce_scatter, axis_name="model", order="ring"), TILED
    ),
    "aclnn.matmul_reduce_scatter_v2": on_two_ranks(two_phases, TILED, W_BY_K),
    "row_parallel_linear": on_two_ranks(
        functools.partial(aj.row_parallel_linear, axis_name="model", recipe="mxfp8"), TILED, W_BY_K
    ),
    "column_parallel_linear": on_two_ranks(
        functools.partial(aj.column_parallel_linear, axis_name="model", recipe="mxfp8"),
        TILED,
        W_BY_K,
    ),
    **{f"linear {recipe} gradients": linear_with_gradients(recipe) for recipe in PRESETS},
    "reference.unquantized": Case(aj.reference.unquantized, [X, W, BIAS], P("data", "model")),
    "reference.per_tensor": formula(aj.reference.per_tensor, (), (), np.float32),
    "reference.per_channel": formula(aj.reference.per_channel, (4, 1), (1, 8), np.float32),
    "reference.one_card": formula(aj.reference.one_card, (4,), (8,), np.float32),
    "reference.weight_only": formula(aj.reference.weight_only, (1, 8), (1, 8), np.float32),
    "reference.per_block": formula(aj.reference.per_block, (1, 2), (2, 1), np.float32),
    "reference.mx": formula(aj.reference.mx, (4, 4, 2), (4, 8, 2), np.uint8),
    "reference.reduce_scatter": on_two_ranks(
        lambda x: aj.reference.reduce_scatter(x, "model", jnp.bfloat16), TILED
    ),
    "reference.ands": Case(lambda x: aj.reference.ands(x, x, 6, 40, 2), [SHORTS], SHORTS.spec),
    "einsum_with": Case(
        lambda x, w: aj.einsum_with("mxfp8")("mk,kn->nm", x, w), [X, W], P("model", "data")
    ),
    "ragged_dot_with": Case(
        lambda x, w: aj.ragged_dot_with("mxfp8")(x, w, np.int32([1, 0, 2, 1])),
        [X, Split(X2.array, P(None, None, "model"))],
        P("data", "model"),
    ),
    "dot_general_with": Case(
        lambda x, w: aj.dot_general_with("mxfp8")(x, w, (((1,), (0,)), ((), ()))),
        [X, W],
        P("data", "model"),
    ),
    "quantize_model": Case(aj.quantize_model(one_layer, "mxfp8"), [W, X], P("data", "model")),
}

# Every case in every way takes minutes. Only these always run: under jit, on a set explicit mesh.
QUICK = {"encode", "ands", "vector.add", "quantize", "simulate", "linear int8 gradients"}


def runs():
    ways = itertools.product(CASES, ["explicit", "auto"], ["set", "unset"], ["jit", "eager"])
    for name, *way in ways:
        if "gradients" in name and way == ["explicit", "unset", "eager"]:
            continue  # JAX cannot differentiate even a sum that way.
        quick = name in QUICK and way == ["explicit", "set", "jit"]
        yield pytest.param(name, *way, marks=() if quick else pytest.mark.slow)


def make_mesh(axes="explicit"):
    axis_type = AxisType.Explicit if axes == "explicit" else AxisType.Auto
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def place(mesh, arguments):
    return [jax.device_put(x.array, NamedSharding(mesh, x.spec)) for x in arguments]


@functools.cache
def on_one_device(name):
    function, arguments, *_ = CASES[name]
    return jax.tree.map(np.asarray, jax.jit(function)(*(x.array for x in arguments)))


@pytest.mark.parametrize(("name", "axes", "context", "mode"), list(runs()))
def test_a_mesh_changes_no_bit(name, axes, context, mode):
    function, arguments, spec, exact = CASES[name]
    mesh = make_mesh(axes)
    with jax.set_mesh(mesh) if context == "set" else contextlib.nullcontext():
        result = (jax.jit(function) if mode == "jit" else function)(*place(mesh, arguments))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(assert_same if exact else close, result, on_one_device(name))
    if (axes, context) == ("explicit", "set"):
        first = jax.tree.leaves(result)[0]
        assert jax.typeof(first).sharding.spec == P(*spec, *[None] * (first.ndim - len(spec)))


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["explicit", "auto"])
def test_simulating_and_judging_inside_set_mesh(axes):
    mesh = make_mesh(axes)
    golden = (X1.array.astype(float) @ X2.array).sum(axis=0)
    with jax.set_mesh(mesh):
        for driver in (None, "pmap", "shard_map", "serial"):
            y = aj.simulate(X1.array, X2.array, driver=driver, output_dtype="float32")
            assert aj.compare(y.reshape(4, 8), golden, standard="exact").verdict == "pass"
        x1, x2 = place(mesh, [X1, X2])
        x1, x2 = aj.quantize(x1, MX), aj.quantize(x2, MX, axis=1)
        y = aj.simulate(x1, x2, target="950")
        aj.assert_verifies(y, x1, x2, target="950")
        assert aj.verify(2 * y, x1, x2, target="950").findings[0].factor == 2
        assert aj.aclnn.pack_scale(place(mesh, [FLOATS])[0]).shape == (256,)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["explicit", "auto"])
def test_studying_and_saving_a_model_inside_set_mesh(axes, tmp_path):
    def study(w, x, floats):
        (row,) = aj.describe_model(one_layer, "int8", w, x)
        (damage,) = aj.sensitivity(one_layer, "int8", w, x)
        scales = jax.tree.leaves(aj.calibrate(one_layer, "int8", w, [(x,)]))
        q = aj.quantize(x, INT8)
        aj.files.save_quantized(tmp_path / "q.safetensors", {"q": q})
        loaded = aj.files.load_quantized(tmp_path / "q.safetensors")["q"]
        assert aj.verify_quantized(q, x, target=None).verdict == "pass"
        scales += jax.tree.leaves(aj.collect(one_layer, "int8", w, [(x,)], lambda x: abs(x).max(0)))
        stored = aj.quantize_params(one_layer, "int8", w, x)
        scales.append(np.asarray(aj.quantize_model(one_layer)(stored, x)))
        added = aj.vector.adds(floats, floats, 1.0, 8)
        assert aj.verify_vector(added, aj.vector.adds, floats, floats, 1.0, 8).verdict == "pass"
        return [row.m, row.k, row.n], damage.error, scales, np.asarray(loaded.dequantize())

    expected, mesh = study(W.array, X.array, FLOATS.array), make_mesh(axes)
    with jax.set_mesh(mesh):
        found = study(*place(mesh, [W, X, FLOATS]))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3), found, expected)


def test_a_product_with_no_rows_can_be_read():
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        assert np.asarray(aj.quant_matmul(X.array[:0], *place(mesh, [W]))).shape == (0, 8)


def test_a_constant_on_no_mesh_is_still_checked():
    zero = jnp.zeros(())
    mesh = make_mesh()
    with jax.set_mesh(mesh), pytest.raises(aj.AscendError, match="scale holds 0"):
        jax.jit(lambda: aj.quantize(X.array, INT8, scale=zero))()


def test_every_public_function_is_tried():
    on_the_host = {"compare", "verify", "assert_verifies", "aclnn.pack_scale"}  # Tried above.
    on_the_host |= {"describe_model", "sensitivity", "calibrate", "verify_quantized"}
    on_the_host |= {"collect", "quantize_params", "verify_vector"}
    # These read an array as NumPy does.
    on_the_host |= {"files.save_quantized", "files.save_checkpoint", "to_torch"}
    take_no_array = {
        "aclnn.matmul_reduce_scatter_v2_get_workspace_size",
        "aclnn.pack_group_size",
        "aclnn.unpack_group_size",
        "files.load_checkpoint",
        "files.load_quantized",
        "files.read_tensor",
        "use_virtual_devices",
    }
    functions = {name for name, member in public_objects().items() if inspect.isfunction(member)}
    assert functions - {name.split()[0] for name in CASES} == on_the_host | take_no_array


def test_numpy_arguments_stay_whole_under_a_mesh():
    x = np.uint64([2**63 + 5, 6])
    with jax.set_mesh(make_mesh()):
        assert aj.ands(x, x, 2**63 + 4, 2).tolist() == [2**63 + 4, 4]
        assert isinstance(aj.aclnn.unpack_fp4(BYTES.array), np.ndarray)
