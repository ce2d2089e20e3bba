"""Which operand is the weight, how it is laid out, and what several cards do to the product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import (
    PER_TENSOR,
    assert_same,
    assert_same_values_and_gradients,
    normal,
    slow,
)

# Blocks along k, so that the order in which axes merge shows, and products that are exact.
MX_WEIGHTS = aj.Recipe(None, aj.Quantizer("float4_e2m1fn", "mx"))


@pytest.mark.parametrize(
    ("subscripts", "x_shape", "w_shape", "as_matrices"),
    [
        slow("btd,ndh->bnth", (2, 3, 64), (2, 64, 4), "btd,dnh->btnh"),
        slow("btnh,nhd->btd", (2, 3, 2, 32), (2, 32, 5), "btnh,nhd->btd"),
        ("bthn,dnh->dbt", (2, 3, 32, 2), (5, 2, 32), "btnh,nhd->btd"),
    ],
)
def test_einsum(subscripts, x_shape, w_shape, as_matrices):
    x, w = jnp.round(3 * normal(*x_shape)), normal(*w_shape)
    w = w * 4 ** jnp.round(normal(*w_shape[:2], 1) / 2)
    (x_in, w_in, out), (x_to, w_to, y_from) = (
        s.replace("->", ",").split(",") for s in (subscripts, as_matrices)
    )
    rows, matrix = jnp.einsum(f"{x_in}->{x_to}", x), jnp.einsum(f"{w_in}->{w_to}", w)
    y = aj.linear(rows.reshape(2, 3, 64), matrix.reshape(64, -1), recipe=MX_WEIGHTS)
    y = y.reshape(jnp.einsum(as_matrices, rows, matrix).shape)
    quantized = aj.quantize_model(lambda w, x: jnp.einsum(subscripts, x, w), MX_WEIGHTS)
    assert_same(jax.jit(quantized)(w, x), jnp.einsum(f"{y_from}->{out}", y))


@pytest.mark.thorough
def test_a_weight_on_the_left_under_a_vmap_over_tokens_sees_all_tokens():
    quantized = aj.quantize_model(lambda w, x: jax.vmap(lambda token: w @ token)(x), PER_TENSOR)
    assert_same_values_and_gradients(
        quantized, lambda w, x: aj.linear(x, w.T, recipe=PER_TENSOR), normal(6, 8), normal(4, 8)
    )


@pytest.mark.thorough
def test_a_tied_embedding_is_quantized_in_the_head_alone():
    tokens = np.array([1, 4, 1])
    quantized = aj.quantize_model(lambda table, tokens: table[tokens] @ table.T, "int8")
    assert_same_values_and_gradients(
        lambda table, _: quantized(table, tokens),
        lambda table, _: aj.linear(table[tokens], table.T, recipe="int8"),
        normal(6, 8),
        None,
    )


def test_the_result_has_the_products_dtype():
    x, w = normal(4, 8, dtype=jnp.bfloat16), normal(8, 8, dtype=jnp.bfloat16)
    quantized = aj.quantize_model(lambda w, x: lax.dot(x, w, preferred_element_type="f4"), "int8")
    assert_same(quantized(w, x), aj.linear(x.astype("f4"), w.astype("f4"), recipe="int8"))


@pytest.mark.thorough
def test_own_layers_and_operators_stay_as_they_are():
    def model(p, x):
        y = aj.linear(x, p["a"], recipe="int8") + aj.quant_matmul(x, p["a"])
        return y + aj.dot_general_with("int8")(x, p["a"], (((1,), (0,)), ((), ())))

    params, x = {"a": normal(8, 6, dtype=np.float16)}, normal(4, 8, dtype=np.float16)
    rows = aj.describe_model(model, "mxfp4", params, x)
    assert [(r.path, r.m, r.k, r.n, r.recipe) for r in rows] == [("a", 4, 8, 6, None)] * 3
    assert_same(aj.quantize_model(model, "mxfp4")(params, x), model(params, x))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "dtype", "ranks", "rows", "options"),
    [
        slow("int8", np.float32, 8, 8, {}),
        ("int8", jnp.bfloat16, 4, 7, {"target": "A2"}),
        slow("mxfp4", jnp.bfloat16, 4, 8, {"target": "950", "comm_mode": "ccu"}),
    ],
)
def test_row_parallel_gives_the_numbers_of_devices(recipe, dtype, ranks, rows, options):
    x, w = normal(rows, 256 * ranks, dtype=dtype), normal(256 * ranks, 16, dtype=dtype)

    def rank(x, w):
        return aj.row_parallel_linear(x, w, axis_name="r", recipe=recipe, **options)

    def on_devices(w, x):
        mesh = jax.sharding.Mesh(jax.devices()[:ranks], ("r",))
        specs = {"in_specs": (jax.P(None, "r"), jax.P("r")), "out_specs": jax.P("r")}
        return jax.shard_map(rank, mesh=mesh, **specs)(jnp.pad(x, ((0, 8 - rows), (0, 0))), w)[
            :rows
        ]

    quantized = aj.quantize_model(
        lambda w, x: x @ w, aj.RowParallel(recipe, ranks=ranks), **options
    )
    if dtype == np.float32:
        assert_same_values_and_gradients(quantized, on_devices, w, x)
    else:
        assert_same(jax.jit(quantized)(w, x), jax.jit(on_devices)(w, x))


@pytest.mark.slow
def test_row_parallel_on_more_ranks_than_devices():
    x, w = normal(64, 64 * 256, dtype=jnp.bfloat16), normal(64 * 256, 4, dtype=jnp.bfloat16)
    x, w = jnp.round(x * 4), jnp.round(w * 4)  # Each partial is exact before it is rounded.
    rule = aj.RowParallel(aj.Recipe(None, None), ranks=64)
    chip = {"target": "950", "comm_mode": "ai_cpu"}
    actual = jax.jit(aj.quantize_model(lambda w, x: x @ w, rule, **chip))(w, x)
    expected = aj.simulate(aj.split_k(x, 64), aj.split_k(w, 64, axis=0), **chip)
    assert_same(actual, expected.reshape(64, 4))
