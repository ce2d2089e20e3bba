"""Models on QuantizedLinear leaves, against the same models on floats and layers called by hand."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P, lax
from jax.sharding import Mesh

import ascendjax as aj
from tests.model.support import INT8, PER_TENSOR, assert_same, assert_same_to_rounding, normal, slow

BF16 = jnp.bfloat16
STATIC = aj.Recipe(aj.Quantizer("int8", "tensor", symmetric=False), aj.Quantizer("int8", "channel"))
X = normal(4, 8)
ROUTES, SIZES = np.int32([[2, 0], [1, 2], [0, 1], [2, 1]]), np.int32([1, 0, 2])


def is_layer(leaf):
    return isinstance(leaf, aj.QuantizedLinear)


def layers_of(params):
    return [leaf for leaf in jax.tree.leaves(params, is_leaf=is_layer) if is_layer(leaf)]


def assert_runs_as_on_floats(fn, rules, params, *args, scales=None, target=None):
    stored = aj.quantize_params(fn, rules, params, *args, scales=scales)
    assert layers_of(stored)
    expected = jax.jit(aj.quantize_model(fn, rules, scales=scales, target=target))(params, *args)
    assert_same(jax.jit(aj.quantize_model(fn, target=target))(stored, *args), expected)
    return stored


def scanned(w, x):
    return lax.scan(jax.checkpoint(lambda x, w: (jax.nn.relu(x @ w), None)), x, w)[0]


def routed(w, x):
    return jnp.einsum("td,tedf->tef", x, w[ROUTES + (x[0, 0] > 99).astype(np.int32)])


def on_two_devices(w, x):
    mesh = Mesh(jax.devices()[:2], ("d",))
    return jax.shard_map(
        jnp.matmul, mesh=mesh, in_specs=(P(), P(None, "d")), out_specs=P(None, "d")
    )(x, w)


def branches(w, x):
    x = lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1])
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ w[c[0]]), (1, x))[1]


MODELS = {
    "transposed": ((6, 8), lambda w, x: x @ w.T),
    "on the left": ((6, 8), lambda w, x: jax.vmap(lambda row: w @ row)(x)),
    "cut along n": ((8, 6), lambda w, x: [x @ part for part in (*jnp.split(w, 2, 1), w[:, ::-2])]),
    "heads in n": ((2, 8, 3), lambda w, x: jnp.einsum("td,hde->the", x, w)),
    "heads in k": ((4, 3, 2), lambda w, x: jnp.einsum("the,edh->td", x.reshape(4, 2, 4), w)),
    "scan": ((3, 8, 8), scanned),
    "routed experts": ((3, 8, 5), routed),
    "ragged": ((3, 8, 5), lambda w, x: lax.ragged_dot(x, w, SIZES)),
    "reshaped": (
        (8, 6),
        lambda w, x: jnp.einsum("tab,abhe->hte", x.reshape(4, 2, 4), w.reshape(2, 4, 2, 3)),
    ),
    "vector": ((8,), lambda w, x: x @ w),
    "cast": ((8, 6), lambda w, x: jax.jit(lambda w: x.astype(BF16) @ w.astype(BF16))(w)),
    "stack in the middle": ((8, 3, 5), lambda w, x: [x @ w[:, 2], x @ w[:, 0]]),
    "unstacked": ((2, 8, 5), lambda w, x: [x @ part for part in w]),
    "batched experts": ((2, 8, 5), lambda w, x: x.reshape(2, 2, 8) @ w),
    "ragged in a scan": (
        (2, 3, 5, 8),
        lambda w, x: lax.map(lambda w: lax.ragged_dot(x, w.mT, SIZES), w),
    ),
    "batched ragged": (
        (2, 3, 8, 5),
        lambda w, x: jax.vmap(lax.ragged_dot)(jnp.stack([x, -x]), w, np.stack([SIZES] * 2)),
    ),
    "branches": ((3, 8, 8), branches),
    "shard_map": ((8, 6), on_two_devices),
}
QUICK = ("transposed", "cut along n", "heads in k", "scan", "routed experts", "ragged")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_stored_weights_give_the_bits_of_float_weights(name):
    shape, fn = MODELS[name]
    w = normal(*shape)
    layer = assert_runs_as_on_floats(fn, "int8", w, X)
    assert (layer.shape, layer.dtype) == (shape, w.dtype)
    assert 0 < np.abs(layer.dequantize() - w).max() < np.abs(w).max() / 127


@pytest.mark.parametrize(
    ("recipe", "target"),
    [("mxfp4", "950"), slow("w4a16", "A2"), slow("int8", "A2"), slow("fp8_block", None)],
)
def test_recipes_and_targets(recipe, target):
    w = normal(2, 128, 128, dtype=BF16).at[0, :32, 0].set(0)  # A block with the E8M0 code 0.
    assert_runs_as_on_floats(scanned, recipe, w, normal(2, 128, dtype=BF16), target=target)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "recipe"),
    [("scan", STATIC), ("ragged in a scan", STATIC), slow("ragged in a scan", PER_TENSOR)],
)
def test_each_layer_of_a_scan_keeps_its_static_scale(name, recipe):
    shape, model = MODELS[name]

    def fn(w, x):
        return model(w.swapaxes(0, 1), x)

    w = normal(*shape).swapaxes(0, 1)
    steps = np.arange(1, shape[0] + 1, dtype=np.float32)
    entry = {"x_scale": steps / 50} | ({"x_zero_point": -9 * steps} if recipe is STATIC else {})
    assert_runs_as_on_floats(fn, recipe, w, X, scales={"": entry})


def static_layer(seed, n=6, k=8):
    """A layer as a checkpoint holds it, with its bias inside quant_bias."""
    weight, bias = aj.quantize(normal(n, k, seed=seed), STATIC.w, axis=-1), normal(n, dtype=BF16)
    x_scale, zero_point = np.float32((1 + seed) / 40), 3 + seed
    deq_scale = np.asarray(weight.scale)[:, 0] * x_scale
    sums = np.asarray(weight.codes, np.int32).sum(1)
    quant_bias = np.rint(np.float32(bias) / deq_scale - zero_point * sums).astype(np.int32)
    static = {"x_scale": x_scale, "x_zero_point": zero_point, "deq_scale": deq_scale}
    return aj.QuantizedLinear(
        weight, STATIC, dtype=BF16, bias=np.float32(bias), quant_bias=quant_bias, **static
    )


def without_bias(layer):
    sums = np.asarray(layer.weight.codes, np.int32).sum(1, dtype=np.int32)
    return dataclasses.replace(layer, bias=None, quant_bias=-int(layer.x_zero_point) * sums)


def biased(p, x):
    return jnp.einsum("nk,tk->tn", p["w"], x) + p["b"][None]


@pytest.mark.thorough
def test_the_bias_is_fused_once_and_an_edited_bias_is_honoured():
    layer, x = static_layer(0), normal(64, 8, dtype=BF16)
    params, model = (
        {"w": layer, "b": layer.bias.astype(BF16)},
        aj.quantize_model(biased, target="A2"),
    )
    fused = layer(x, "A2")
    assert (fused != without_bias(layer)(x, "A2") + params["b"][None]).any()
    assert_same(jax.jit(model)(params, x), fused)
    y, back = jax.vjp(lambda b: jax.jit(model)(params | {"b": b}, x), 2 * params["b"])
    assert_same(y, without_bias(layer)(x, "A2") + 2 * params["b"][None])
    assert_same(back(jnp.ones_like(y))[0], jnp.full(6, 64, BF16))
    assert aj.describe_model(biased, None, params, x)[0].note == "stored, with its bias"


@pytest.mark.thorough
def test_a_large_stored_bias_does_not_round_the_sum_with_another_bias():
    x = X.astype(BF16)
    plain = aj.quantize_params(lambda w, x: x @ w.T, "int8", normal(6, 8, dtype=BF16), x)
    layer = dataclasses.replace(plain, bias=jnp.full(6, 300, BF16))
    b, model = jnp.array([300, 0, 0.5, 300, -1, 298], BF16), aj.quantize_model(biased)
    y, back = jax.vjp(lambda b: model({"w": layer, "b": b}, x), b)
    assert_same(y, jnp.where(b[None] == 300, layer(x), plain(x) + b[None]))
    assert_same(back(jnp.ones_like(y))[0], jnp.full(6, len(x), BF16))


@pytest.mark.thorough
def test_a_product_that_is_not_followed_by_its_bias_runs_without_it():
    def fn(p, x):
        y = x @ p["w"].T
        return y * 0.5 + p["b"][None], y + p["b"][None]

    layer, x = static_layer(0), X.astype(BF16)
    params, y = {"w": layer, "b": layer.bias.astype(BF16)}, without_bias(layer)(x)
    assert_same(
        aj.quantize_model(fn)(params, x), (y * 0.5 + params["b"][None], y + params["b"][None])
    )
    assert "without its bias" in aj.describe_model(fn, None, params, x)[0].note


@pytest.mark.thorough
def test_each_expert_of_a_ragged_dot_has_its_own_stored_terms():
    experts, x = [static_layer(seed) for seed in range(3)], X.astype(BF16)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *experts)
    model = aj.quantize_model(lambda w, x: lax.ragged_dot(x, w.mT, SIZES))
    rows = [
        without_bias(experts[0])(x)[:1],
        without_bias(experts[2])(x)[1:3],
        0 * jnp.abs(x[:1, :6]),
    ]
    assert_same(jax.jit(model)(stack, x), jnp.concatenate(rows))


def test_an_expert_that_does_not_exist_gives_nan():
    def fn(w, x, ids):
        return jnp.einsum("td,tdf->tf", x, jnp.take(w, ids, axis=0))

    y = aj.quantize_model(fn)(
        aj.quantize_params(fn, "int8", normal(3, 8, 5), X, ROUTES[:, 0]), X, np.int32([0, 3, 1, 2])
    )
    assert np.isnan(y).all(1).tolist() == [False, True, False, False]


@pytest.mark.thorough
@pytest.mark.parametrize("operator", ["matmul", "matmul_all_reduce"])
def test_a_static_layer_on_several_cards_of_a2(operator):
    layer, x = static_layer(0, k=64), normal(3, 64, dtype=BF16)
    params, rule = {"w": layer, "b": layer.bias.astype(BF16)}, aj.RowParallel(None, 2, operator)
    model = jax.jit(aj.quantize_model(biased, {"w": rule}, target="A2"))
    codes = aj.quantize(x, STATIC.x, scale=layer.x_scale, zero_point=layer.x_zero_point).codes
    # The AllReduce takes only a bfloat16 scale, and the one-card matmul a float32 one.
    scale = np.float32(layer.deq_scale.astype(BF16 if operator == "matmul_all_reduce" else "f4"))
    sums = np.einsum(
        "trk,nrk->rtn", *(np.int32(a).reshape(-1, 2, 32) for a in (codes, layer.weight.codes))
    )
    sums[0] += np.asarray(layer.quant_bias)
    partials = (np.float32(sums) * scale).astype(BF16)
    assert_same(model(params, x), np.float32(partials).sum(0).astype(BF16))
    with pytest.raises(aj.AscendError, match="use matmul, or matmul_all_reduce"):
        aj.quantize_model(biased, aj.RowParallel(None, 2), target="A2")(params, x)


@pytest.mark.thorough
@pytest.mark.parametrize("operator", ["matmul", slow("matmul_all_reduce")])
def test_float_weights_as_w4a16_on_several_cards_of_a2(operator):
    w, x = normal(512, 8, dtype=BF16), normal(3, 512, dtype=BF16)
    model = aj.quantize_model(lambda w, x: x @ w, aj.RowParallel("w4a16", 2, operator), target="A2")
    halves = zip(jnp.split(x, 2, 1), jnp.split(w, 2), strict=True)
    partials = [aj.linear(*half, recipe="w4a16", target="A2") for half in halves]
    assert_same(jax.jit(model)(w, x), np.float32(partials).sum(0).astype(BF16))


def test_lora_on_a_frozen_base_has_the_gradients_of_float_weights():
    def fn(p, x):
        return x @ p["base"] + (x @ p["a"]) @ p["b"]

    def gradients(model, base):
        def loss(lora, x):
            return (model({"base": base, **lora}, x) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))({"a": params["a"], "b": params["b"]}, X)

    params, rules = {"base": normal(8, 6), "a": normal(8, 2), "b": normal(2, 6)}, {"base": "int8"}
    base = aj.quantize_params(fn, rules, params, X)["base"]
    expected = gradients(aj.quantize_model(fn, rules), params["base"])
    assert_same_to_rounding(gradients(aj.quantize_model(fn), base), expected)


@pytest.mark.thorough
def test_a_model_inside_shard_map_takes_a_cut_layer():
    def fn(w, x):
        return lax.scan(lambda total, x: (total + x @ w.T, None), x @ w.T, x[None])[0]

    layer, mesh = aj.quantize_params(fn, "int8", normal(6, 8), X), Mesh(jax.devices()[:2], ("d",))
    model = jax.shard_map(
        aj.quantize_model(fn), mesh=mesh, in_specs=(P("d"), P()), out_specs=P(None, "d")
    )
    assert_same(jax.jit(model)(layer, X), 2 * layer(X))


@pytest.mark.thorough
def test_a_model_on_an_explicit_mesh():
    shape, fn = MODELS["scan"]
    layer = aj.quantize_params(fn, "int8", normal(*shape), X)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        y = jax.jit(aj.quantize_model(fn))(layer, jax.device_put(X, P("d")))
    assert_same(y, jax.jit(aj.quantize_model(fn))(layer, X))


@pytest.mark.thorough
@pytest.mark.parametrize("framework", ["equinox", slow("linen"), slow("nnx")])
def test_frameworks(framework, request):
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.enable_x64(False),
    ):
        if framework == "equinox":
            params, fn = eqx.nn.MLP(8, 3, 6, 1, key=jax.random.key(0)), lambda m, x: jax.vmap(m)(x)
        elif framework == "linen":
            module = linen.MultiHeadDotProductAttention(2)
            params, fn = jax.jit(module.init)(jax.random.key(0), X), module.apply
        else:
            nnx = request.getfixturevalue("nnx")
            params = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0), 2)
            )

            def fn(model, x):
                return nnx.jit(
                    nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
                )(x, model)

        stored = aj.quantize_params(fn, "int8", params, X)
        assert type(stored) is type(params) and layers_of(stored)
        assert_same(aj.quantize_model(fn)(stored, X), aj.quantize_model(fn, "int8")(params, X))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, x: w[jnp.argmax(x, 1)] + x, "embedding table.*dequantize"),
        (lambda w, x: jax.nn.one_hot(jnp.argmax(x, 1), 8, dtype="f4") @ w, "a lookup.*dequantize"),
        (lambda w, x: x @ (w + x.T @ x).T, r"passes it to add.*x @ w \+"),
        (lambda w, x: x @ (2 * w).T, "Scale the product's result"),
        (lambda w, x: x @ jnp.concatenate([w, w]).T, "outside fn, with jax.tree.map"),
        (lambda w, x: x[:, :4] @ w[:, :4].T, "cuts or reorders its k.*RowParallel"),
        (lambda w, x: x @ w[:, ::-1].T, "cuts or reorders its k"),
        (lambda w, x: x @ w.reshape(4, 16).reshape(8, 8).T, "merges k with another axis"),
        (lambda w, x: x @ w, "has k on axes.*sums over others"),
        (lambda w, x: x @ (np.eye(8, dtype="f4") @ w.T), "not a layer: a weight by a constant"),
        (lambda w, x: x @ w.astype(jnp.float8_e5m2).astype("f4").T, "convert_element_type"),
        (lambda w, x: aj.linear(x, w, recipe="int8"), "a layer or a quantizer of ascendjax"),
        (lambda w, x: jax.grad(lambda x: (x @ w.T).sum())(x), "takes a derivative"),
        (lambda w, x: (x @ w.T, w), "fn returns it"),
    ],
)
def test_any_other_use_of_a_stored_weight_is_refused(fn, message):
    layer = aj.QuantizedLinear(aj.quantize(normal(8, 8), INT8, axis=-1), PER_TENSOR, dtype="f4")
    with pytest.raises(aj.AscendError, match=message):
        jax.eval_shape(aj.quantize_model(fn), layer, X)


def test_rules_and_scales_cannot_change_a_stored_layer():
    params, x = {"w": static_layer(0), "b": jnp.zeros(6, BF16)}, X.astype(BF16)
    with pytest.raises(aj.AscendError, match="stored under another recipe"):
        aj.quantize_model(biased, "mxfp8")(params, x)
    with pytest.raises(aj.AscendError, match="holds its own static scales"):
        aj.quantize_model(biased, scales={"w": {"x_scale": 1.0, "x_zero_point": 0.0}})(params, x)
    shapes = jax.eval_shape(lambda: params)
    (entry,) = aj.describe_model(biased, aj.RowParallel(None, 2), shapes, x, target="A2")
    assert entry.recipe == aj.RowParallel(STATIC, 2) and entry.note.startswith("refused")


@pytest.mark.parametrize(
    ("fn", "recipe", "message"),
    [
        (lambda w, x: w[jnp.argmax(x, 1)] @ w.T, "int8", "cannot run on stored|embedding"),
        (lambda w, x: x @ w + x @ w.T, "int8", "sums over others"),
        (lambda w, x: x[:, :4] @ w[:4], "int8", "cuts or reorders its k"),
        (lambda w, x: x @ w, aj.Recipe(INT8, None), "no fixed codes"),
    ],
)
def test_quantize_params_refuses_what_could_not_run(fn, recipe, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.quantize_params(fn, recipe, normal(8, 8), X)


@pytest.mark.thorough
def test_each_layer_of_a_scan_fuses_its_own_bias():
    def fn(p, x):
        return lax.scan(lambda x, own: (biased(own, x), None), x, p)[0]

    first, second, x = static_layer(0, n=8), static_layer(1, n=8), X.astype(BF16)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    y = jax.jit(aj.quantize_model(fn))({"w": stack, "b": stack.bias.astype(BF16)}, x)
    assert_same(y, second(first(x)))


@pytest.mark.thorough
def test_a_part_of_a_fused_layer_has_its_part_of_the_bias():
    def fn(p, x):
        return biased({"w": p["w"][2:5], "b": p["b"][2:5]}, x)

    layer, x = static_layer(0), X.astype(BF16)
    assert_same(
        aj.quantize_model(fn)({"w": layer, "b": layer.bias.astype(BF16)}, x), layer(x)[:, 2:5]
    )
