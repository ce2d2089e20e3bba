"""matmul, matmul_all_reduce and grouped_matmul: shapes, transformations, gradients and refusals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import ascendjax as aj
from tests.mapping import AXIS, MAPS
from tests.oracles.layer_operators import (
    ALL_REDUCE,
    BF16,
    E4M3,
    F16,
    F32,
    GROUP,
    GROUPED,
    I32,
    MATMUL,
    Call,
    all_reduce,
)
from tests.oracles.numbers import assert_same

slow = pytest.mark.slow
DYNAMIC = {"x1": "int8", "x2": "int8", "s1": "channel", "s2": "channel", "s2_dtype": F32}
DYNAMIC |= {"bias": I32, "out": F16}
W4 = {"x1": F16, "x2": "int4", "s2": "group", "s2_dtype": F16, "bias": F16, "out": F16}
W4 |= {"offset": True}
MX = {"x1": E4M3, "x2": E4M3, "s1": "mx", "s2": "mx", "transpose": True}


def integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def assert_same_trees(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def first_gradient(function, arrays, cotangent):
    return jax.grad(lambda arrays: jnp.sum(function(**arrays) * cotangent))(arrays)


@pytest.mark.parametrize(
    ("first", "second"),
    [((2, 1), (3,)), *(pytest.param(*b, marks=slow) for b in [((2,), ()), ((), (2,)), ((0,), ())])],
    ids=str,
)
@pytest.mark.parametrize("fields", [DYNAMIC, pytest.param(MX, marks=slow)], ids=["int8", "mx"])
def test_batch_axes_broadcast(rng, first, second, fields):
    call = Call(MATMUL, None, **fields)
    arrays = call.draw(rng, (3, 64, 5))
    x1, x2 = (
        rng.permuted(np.broadcast_to(arrays[name], batch + arrays[name].shape), axis=-1)
        for name, batch in (("x1", first), ("x2", second))
    )
    batch = np.broadcast_shapes(first, second)
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (x1, x2))
    expected = np.empty((*batch, 3, 5), call.product(**arrays).dtype)
    for index in np.ndindex(batch):
        expected[index] = call.product(**arrays | {"x1": a[index], "x2": b[index]})
    arrays |= {"x1": x1, "x2": x2}
    assert_same(aj.matmul(**arrays, **call.options), expected)
    if expected.size:
        aj.assert_verifies(expected, **arrays, **call.options, operator=MATMUL)
    else:
        with pytest.raises(aj.AscendError, match="nothing to verify"):
            aj.verify(expected, **arrays, **call.options, operator=MATMUL)


def test_each_batch_may_have_its_own_token_scales(rng):
    x1, x2 = (integers(rng, *shape).astype(np.int8) for shape in ((2, 2, 8), (8, 2)))
    s1, s2 = integers(rng, 2, 2, 1), integers(rng, 2)
    actual = aj.matmul(x1, x2, x1_scale=s1, x2_scale=s2, output_dtype=F32)
    np.testing.assert_array_equal(actual, np.float32(x1) @ x2 * s1 * s2)


@pytest.mark.parametrize("transpose", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("target", [pytest.param(None, marks=slow), "A2"])
def test_the_last_weight_group_may_be_short(rng, target, transpose):
    call = Call(MATMUL, target, **W4, transpose=transpose)
    arrays = call.draw(rng, (3, 2 * GROUP + 8, 8))
    assert_same(aj.matmul(**arrays, **call.options), call.product(**arrays))


@pytest.mark.parametrize("symmetric", [pytest.param(True, marks=slow), False])
def test_a_quantized_weight_brings_its_scales_and_zero_points(rng, symmetric):
    x, codes = integers(rng, 3, 64), integers(rng, 64, 4)
    scale, zero = 2 ** integers(rng, 1, 4), integers(rng, 1, 4) * (not symmetric)
    w = aj.QuantizedArray.from_codes(
        codes.astype(np.int8),
        scale,
        aj.Quantizer("int8", "channel", symmetric=symmetric),
        axis=0,
        zero_point=None if symmetric else zero,
    )
    expected = x @ ((codes - zero) * scale)
    np.testing.assert_array_equal(aj.matmul(x, w, output_dtype=F32), expected)
    assert aj.verify(expected, x, w, target=None, operator=MATMUL).verdict == "pass"
    np.testing.assert_array_equal(aj.matmul(x, w.T, transpose_x2=True, output_dtype=F32), expected)


@pytest.mark.parametrize("side", [0, 1])
def test_a_zero_point_in_an_integer_product_is_refused_not_dropped(rng, side):
    arrays = []
    for axis, codes in ((-1, np.ones((2, 8), np.int8)), (0, np.ones((8, 3), np.int8))):
        symmetric, scale = axis + 1 != side, np.ones(1, np.float32)
        quantizer = aj.Quantizer("int8", "tensor", symmetric=symmetric)
        zero = None if symmetric else scale
        arrays.append(
            aj.QuantizedArray.from_codes(codes, scale, quantizer, axis=axis, zero_point=zero)
        )
    with pytest.raises(aj.AscendError, match=r"zero.point"):
        aj.matmul(*arrays)


def test_a_static_layers_int32_bias_goes_before_the_scale():
    x1, x2 = np.full((1, 256), 5, np.int8), np.full((256, 1), 2, np.int8)
    operands = {"bias": np.int32([-1536]), "x2_scale": np.float32([[0.125]]), "target": "A2"}
    one = np.ones((1, 1, 1), np.float32)
    assert aj.matmul(x1, x2, **operands).item() == 128
    with pytest.raises(aj.AscendError, match=r"\bmatmul\b"):
        aj.quant_matmul(x1, x2, **operands)
    with pytest.raises(aj.AscendError, match=r"\bmatmul\b"):
        aj.verify(np.float32([[128]]), x1, x2, **operands)
    with pytest.raises(aj.AscendError, match=r"\bmatmul\b"):
        aj.verify(np.float32([[128]]), x1[None], x2[None], x2_scale=one, target="A2")


@pytest.mark.thorough
def test_matmul_under_vmap_and_grad(rng):
    x1, x2 = integers(rng, 2, 3, 40), integers(rng, 40, 4).astype(np.int8)
    arrays = {"x1": x1, "x2_scale": integers(rng, 2, 4), "x2_offset": integers(rng, 2, 4)}
    arrays["bias"], cotangent = integers(rng, 4), integers(rng, 2, 3, 4)

    def ours(x1, **operands):
        options = {"group_size": GROUP, "output_dtype": F32}
        return jax.vmap(lambda x: aj.matmul(x, x2, **operands, **options))(x1)

    def dense(x1, x2_scale, x2_offset, bias):
        group = np.arange(40) // GROUP
        return x1 @ ((np.float32(x2) + x2_offset[group]) * x2_scale[group]) + bias[None, None]

    gradient = jax.jit(first_gradient, static_argnums=0)
    assert_same_trees(gradient(ours, arrays, cotangent), gradient(dense, arrays, cotangent))


@pytest.mark.thorough
@pytest.mark.parametrize("target", [None, "A2"])
@pytest.mark.parametrize("bias", [I32, pytest.param(F32, marks=slow)])
def test_the_gradients_of_scales_see_the_bias_where_it_is_added(rng, bias, target):
    x1, x2 = (integers(rng, *shape).astype(np.int8) for shape in ((3, 8), (8, 4)))
    b, cotangent = integers(rng, 4).astype(bias), integers(rng, 3, 4)
    s1, s2 = integers(rng, 3), integers(rng, 4)

    def ours(**scales):
        return aj.matmul(x1, x2, bias=b, **scales, target=target).astype(F32)

    scales = {"x1_scale": s1, "x2_scale": s2}
    actual = jax.jit(first_gradient, static_argnums=0)(ours, scales, cotangent)
    weighted = (np.float32(x1) @ x2 + (b if bias == I32 else 0)) * cotangent
    assert_same_trees(actual, {"x1_scale": weighted @ s2, "x2_scale": s1 @ weighted})


@pytest.mark.parametrize("target", [pytest.param(None, marks=slow), "950"])
@pytest.mark.parametrize(
    "name", [n if n == "shard_map" else pytest.param(n, marks=slow) for n in MAPS]
)
@pytest.mark.parametrize("ranks", [4, pytest.param(8, marks=slow), pytest.param(2, marks=slow)])
def test_every_rank_gets_the_whole_sum_of_one_token(rng, name, target, ranks):
    call = Call(ALL_REDUCE, target, **DYNAMIC, residual=True)
    arrays = call.draw(rng, (1, 32, 7), ranks)
    run = MAPS[name](lambda own: aj.matmul_all_reduce(**own, **call.options, axis_name=AXIS))
    assert_same(run(arrays), np.stack([all_reduce(call.partials(arrays))] * ranks))


@pytest.mark.thorough
@pytest.mark.parametrize("target", [None, *(pytest.param(x, marks=slow) for x in ("A2", "950"))])
def test_shard_map_knows_the_sum_is_replicated_and_its_gradient_is_the_dense_one(rng, target):
    x1, x2 = (integers(rng, *shape).astype(np.float16) for shape in ((3, 32), (32, 5)))
    bias, residual, cotangent = (np.float16(integers(rng, *s)) for s in ((5,), (3, 5), (3, 5)))

    def rank(x1, x2, bias, residual):
        operands = {"bias": bias, "residual": residual, "target": target}
        return aj.matmul_all_reduce(x1, x2, axis_name=AXIS, **operands)

    whole = PartitionSpec()
    specs = PartitionSpec(None, AXIS), PartitionSpec(AXIS), whole, whole
    mesh = Mesh(jax.devices()[:4], (AXIS,))

    @jax.jit
    def both(*arrays):
        mapped = jax.shard_map(rank, mesh=mesh, in_specs=specs, out_specs=whole)
        y, backward = jax.vjp(mapped, *arrays)
        return y, backward(cotangent)

    gradients = cotangent @ x2.T, x1.T @ cotangent, 4 * cotangent.sum(0), 4 * cotangent
    assert_same_trees(both(x1, x2, bias, residual), (x1 @ x2 + 4 * (bias + residual), gradients))


@pytest.mark.parametrize("target", [pytest.param(None, marks=slow), "A2"])
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 4])
@pytest.mark.parametrize("driver", ["pmap", pytest.param("shard_map", marks=slow), "serial"])
def test_simulate_gives_the_same_sum_under_each_driver(rng, driver, target, ranks):
    call = Call(ALL_REDUCE, target, **W4, residual=True)
    arrays = call.draw(rng, (3, 64, 8), ranks)
    actual = aj.simulate(**arrays, **call.options, operator=ALL_REDUCE, driver=driver)
    assert_same(actual, np.stack([all_reduce(call.partials(arrays))] * ranks))


@pytest.mark.parametrize(("target", "ranks"), [("A3", 2), ("A2", 16), ("A2", 3), ("950", 6)])
def test_a_chip_refuses_rank_counts_that_it_lacks(target, ranks):
    x = np.ones((ranks, 32, 32), np.float16)
    with pytest.raises(aj.AscendError, match=target):
        aj.simulate(x, x, operator=ALL_REDUCE, target=target)


def test_with_no_k_the_sum_is_that_of_bias_and_residual():
    x1, x2 = np.ones((2, 1, 0), np.float16), np.ones((2, 0, 3), np.float16)
    operands = {"bias": np.ones((2, 3), np.float16), "residual": np.ones((2, 1, 3), np.float16)}
    actual = aj.simulate(x1, x2, **operands, operator=ALL_REDUCE, target="A2", driver="serial")
    assert_same(actual, np.full((2, 1, 3), 4, np.float16))


LISTS = {
    "totals": ([2, 2, 5], [(0, 2), (2, 3)]),
    "sizes": ([0, 6, 1], [(1, 6), (2, 1)]),
    "pairs": ([[2, 3], [0, 1], [1, 0]], [(2, 3), (0, 1)]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", LISTS)
def test_each_kind_of_group_list_known_and_traced(rng, kind):
    call = Call(GROUPED, "950", **DYNAMIC)
    arrays, (group_list, pairs) = call.draw(rng, (7, 32, 4), 3), LISTS[kind]
    expected = call.grouped(arrays, pairs)

    def run(group_list, kind=kind):
        return aj.grouped_matmul(
            **arrays, group_list=group_list, group_list_type=kind, **call.options
        )

    assert_same(run(np.int64(group_list), list(LISTS).index(kind)), expected)
    assert_same(jax.jit(run)(np.int32(group_list)), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("fields", [DYNAMIC, pytest.param(W4, marks=slow)], ids=["int8", "int4"])
@pytest.mark.parametrize(("rows", "experts"), [(300, 7), pytest.param(5, 9, marks=slow)])
def test_random_traced_groups_under_vmap(rng, fields, rows, experts):
    call = Call(GROUPED, None, **fields)
    arrays = call.draw(rng, (rows, 64, 8), experts)
    shares = rng.dirichlet(np.full(experts, 0.3), 10)
    lists = rng.multinomial([0, rows, rows, *rng.integers(rows, size=7)], shares)
    options = {"group_list_type": "sizes", **call.options}
    run = jax.jit(jax.vmap(lambda sizes: aj.grouped_matmul(**arrays, group_list=sizes, **options)))
    expected = np.stack([call.grouped(arrays, enumerate(sizes)) for sizes in lists])
    assert_same(run(np.int32(lists)), expected)


BAD_LISTS = {
    "sizes": [[2, -1, 1], [2, 2, 1], [2**31 - 1, 2**31 - 1, 3]],
    "totals": [[2, 1, 3], [-1, 2, 3], [1, 2, 5], [2, -(2**31), -1]],
    "pairs": [[[3, 1], [0, 1], [1, 1]], [[-1, 1], [0, 1], [1, 1]], [[0, 5], [1, 0], [2, 0]]],
}


@pytest.mark.parametrize("kind", BAD_LISTS)
def test_a_bad_group_list_is_refused_if_known_and_gives_nan_if_traced(kind):
    def run(group_list):
        x1, x2 = np.ones((4, 2), np.float32), np.ones((3, 2, 2), np.float32)
        return aj.grouped_matmul(x1, x2, group_list, group_list_type=kind)

    traced = jax.jit(run)
    for group_list in BAD_LISTS[kind]:
        with pytest.raises(aj.AscendError, match="group_list"):
            run(group_list)
        assert np.isnan(traced(np.int32(group_list))).all()
    for malformed in (np.ones(2, int), np.ones((3, 3), int), np.ones(np.shape(group_list))):
        with pytest.raises(aj.AscendError, match="group_list"):
            run(malformed)
    with pytest.raises(aj.AscendError, match="group_list"):
        run(np.full(np.shape(group_list), 2**32 + 1))


@pytest.mark.thorough
def test_grouped_gradients_of_first_and_second_order_are_the_dense_ones(rng):
    arrays = {"x1": integers(rng, 7, 4), "x2": integers(rng, 3, 4, 2), "bias": integers(rng, 3, 2)}
    member = np.float32(np.arange(3) == np.array([0, 0, 2, 2, 2, 2, -1])[:, None])

    def ours(sizes, **arrays):
        return aj.grouped_matmul(**arrays, group_list=sizes, group_list_type="sizes")

    def dense(sizes, x1, x2, bias):
        return jnp.einsum("me,mk,ekn->mn", member, x1, x2) + member @ bias

    def both_orders(function, sizes):
        first = jax.grad(lambda arrays: jnp.sum(function(sizes, **arrays) ** 2))
        second = jax.grad(lambda arrays: sum(x.sum() for x in first(arrays).values()))
        return first(arrays), second(arrays), jax.jvp(first, (arrays,), (arrays,))[1]

    run, sizes = jax.jit(both_orders, static_argnums=0), np.int32([2, 0, 4])
    assert_same_trees(run(ours, sizes), run(dense, sizes))


@pytest.mark.thorough
def test_a_nan_in_an_idle_expert_or_an_unused_row_reaches_no_result_or_gradient():
    x1, x2 = np.ones((3, 2), np.float32), np.ones((2, 2, 2), np.float32)
    x1[2], x2[0] = np.nan, np.nan

    def total(x1, x2):
        return aj.grouped_matmul(x1, x2, [0, 2], group_list_type="sizes").sum()

    value, (d1, d2) = jax.jit(jax.value_and_grad(total, (0, 1)))(x1, x2)
    assert (value, d1[:, 0].tolist(), d2[:, 0, 0].tolist()) == (8, [2, 2, 0], [0, 2])


@slow
def test_the_gradients_of_each_experts_scales(rng):
    x1, x2 = (integers(rng, *shape).astype(np.int8) for shape in ((5, 8), (3, 8, 4)))
    scales = {"x1_scale": integers(rng, 5), "x2_scale": integers(rng, 3, 4)}
    member, cotangent = np.float32(np.eye(4)[[0, 2, 2, 2, 3], :3]), integers(rng, 5, 4)

    def ours(**scales):
        return aj.grouped_matmul(x1, x2, [1, 1, 4], group_list_type=0, **scales, output_dtype=F32)

    def dense(x1_scale, x2_scale):
        codes = np.float32(x1), np.float32(x2)
        return jnp.einsum("me,mk,ekn,m,en->mn", member, *codes, x1_scale, x2_scale)

    gradient = jax.jit(first_gradient, static_argnums=0)
    assert_same_trees(gradient(ours, scales, cotangent), gradient(dense, scales, cotangent))


@pytest.mark.parametrize(
    ("call", "shape", "changes"),
    [
        (Call(MATMUL, "A2", **W4), (2, 96, 8), {"group_size": 40}),
        (Call(MATMUL, "A2", **W4), (2, 32, 8), {}),
        (Call(MATMUL, None, **DYNAMIC), (2, 8, 4), {"x2_offset": np.ones(4, np.float32)}),
        (Call(MATMUL, None, **W4), (2, 64, 8), {"x2_offset": np.ones(8, np.float16)}),
        (Call(MATMUL, None, **W4), (2, 64, 8), {"group_size": None}),
        (Call(MATMUL, "950", **DYNAMIC), (2, 8, 4), {"x1": np.ones((1,) * 5 + (2, 8), np.int8)}),
        (Call(ALL_REDUCE, "950", **W4), (2, 64, 32), {}),
        (Call(ALL_REDUCE, "A2", **DYNAMIC), (2, 32, 8), {"comm_mode": "ccu"}),
        (Call(ALL_REDUCE, "A2", **DYNAMIC), (2, 0, 8), {}),
        (Call(ALL_REDUCE, "A2", **DYNAMIC), (2, 32, 8), {"residual": np.ones((2, 2, 8), "f4")}),
        (Call(ALL_REDUCE, None, **DYNAMIC), (2, 32, 8), {"residual": np.ones((2, 8), "f2")}),
        (Call(GROUPED, "950", **W4), (2, 72, 8), {}),
        (Call(GROUPED, "950", BF16, BF16), (2, 32, 8), {"group_list_type": "pairs"}),
    ],
    ids=str,
)
def test_a_call_past_a_limit_is_refused(rng, call, shape, changes):
    arguments = call.draw(rng, shape) | call.options | changes
    if call.operator == GROUPED:
        kind = arguments.setdefault("group_list_type", "sizes")
        arguments["group_list"] = [[0, 1], [1, 1]] if kind == "pairs" else [1, 1]
    with pytest.raises(aj.AscendError):
        if call.operator == ALL_REDUCE:
            aj.simulate(**arguments, operator=ALL_REDUCE)
        else:
            getattr(aj, call.operator)(**arguments)


def test_a3_computes_as_a2(rng):
    call = Call(MATMUL, "A2", **W4 | {"x1": BF16, "s2_dtype": BF16, "bias": F32, "out": BF16})
    arrays = call.draw(rng, (3, 64, 8))
    on_a3 = dataclasses.replace(call, target="A3").options
    assert_same(aj.matmul(**arrays, **on_a3), call.product(**arrays))
