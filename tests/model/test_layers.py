"""Which products of a model are layers, and which are refused until a rule names them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import INT8, assert_same, normal

X, H, MASK = normal(4, 8), normal(8, 8, seed=1), normal(8, 8, seed=2) > 0
PARAMS = {"w": normal(8, 8), "v": normal(8, 8, seed=3), "position": normal(4, 8, seed=4)}
PARAMS |= {"bias": normal(4, 4), "a": normal(8, 2), "b": normal(2, 8), "stack": normal(3, 8, 8)}


def linear(x, w):
    return aj.linear(x, w, recipe="int8")


def run(fn, rules, *args):
    return aj.quantize_model(fn, rules)(PARAMS, X, *args)


def layers(fn, rules, *args):
    """The paths that are quantized, of a model that is not refused."""
    jax.eval_shape(aj.quantize_model(fn, rules), PARAMS, X, *args)
    return [row.path for row in aj.describe_model(fn, rules, PARAMS, X, *args) if row.recipe]


def test_rotary_angles_are_no_layer():
    def fn(p, x, positions):
        return p["inv_freq"] @ positions.astype("f4"), x @ p["w"]

    params, positions = PARAMS | {"inv_freq": np.ones((1, 1), "f4")}, np.arange(96, 104)[None]
    angles, _ = aj.quantize_model(fn, "mxfp8")(params, X, positions)
    assert_same(angles, positions.astype("f4"))


@pytest.mark.parametrize(
    "one_hot",
    [
        lambda ids: jax.nn.one_hot(ids, 4, dtype="f4"),
        lambda ids: jnp.where(ids[None] == np.int32([[0], [1], [2], [3]]), np.float32(1), 0).T,
    ],
)
def test_a_one_hot_is_a_lookup(one_hot):
    def fn(table, ids):
        rows = one_hot(ids) @ table
        return rows, rows @ table.T

    table = np.float32([[254, 254], [0.75, 3], [1, 1], [0, 0]])
    actual = aj.quantize_model(fn, "int8")(table, np.int32([1]))
    assert_same(actual, (table[1:2], linear(table[1:2], table.T)))


@pytest.mark.thorough
def test_a_one_hot_picks_an_expert():
    def fn(p, x, i):
        return x @ jnp.einsum("e,ekn->kn", jax.nn.one_hot(i, 3, dtype="f4"), p["stack"])

    assert_same(run(fn, "int8", np.int32(2)), linear(X, PARAMS["stack"][2]))


@pytest.mark.thorough
def test_a_part_of_an_expert_is_a_weight():
    actual = run(lambda p, x, i: x @ p["stack"][i, :, :4], "int8", np.int32(2))
    assert_same(actual, linear(X, PARAMS["stack"][2, :, :4]))


def test_integers_and_masked_inputs_are_activations():
    assert layers(lambda p, _, i: i.astype("f4") @ p["w"], "int8", np.ones((4, 8), "u1")) == ["w"]
    assert layers(lambda p, x: (x * (x == 1).astype("f4")) @ p["w"], "int8") == ["w"]


def test_a_transformed_weight_is_a_weight():
    def fn(p, x):
        return (x @ H) @ (H.T @ p["w"])

    assert_same(run(fn, {"<constant>": None, "*": "int8"}), linear(X @ H, H.T @ PARAMS["w"]))


@pytest.mark.parametrize("rules", ["int8", {"a": None, "*": "int8"}, {"<constant>": "int8"}])
def test_a_closed_over_weight_is_refused(rules):
    def lora(p, x):
        return x @ H + x @ p["a"] @ p["b"]

    with pytest.raises(aj.AscendError, match=r"pass it in params.*'<constant>': None"):
        run(lora, rules)
    assert aj.describe_model(lora, rules, PARAMS, X)[0].note.startswith("refused")
    assert layers(lora, {"[ab]": "int8"}) == ["a", "b"]


def test_a_closed_over_input_is_refused():
    def fn(p, x):
        return x @ p["v"], X @ p["w"]

    for rules in ("int8", {"w": "int8"}):
        with pytest.raises(aj.AscendError, match=r"'w'.*meets no activation"):
            run(fn, rules)
    assert layers(fn, {"w": None, "*": "int8"}) == ["v"]
    assert layers(lambda p, x: sum(fn(p, x)), "int8") == ["v"]
    with pytest.raises(aj.AscendError, match="can be quantized"):
        run(lambda p, labels: X @ p["w"] @ p["v"] - labels, "int8")


CHANGES = {
    "scale": (lambda p, s: p["w"] * s, np.float32(0.5)),
    "mask": (lambda p, mask: jnp.where(mask, p["w"], 0).T, MASK),
    "threshold": (lambda p, t: p["w"] * (abs(p["w"]) > t).astype("f4"), np.float32(0.5)),
    "noise": (lambda p, noise: p["w"] + noise * p["w"].max(), H),
    "adapter": (lambda p, ab: p["w"] + ab[0] @ ab[1], (PARAMS["a"], PARAMS["b"])),
    "scaled adapter": (lambda p, s: p["w"] + s * p["a"] @ p["b"], np.float32(0.5)),
    "stack": (lambda p, s: (p["w"][None] * s)[0], np.ones((2, 1, 1), "f4")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_matrix_that_an_argument_changes_needs_its_path(name):
    change, argument = CHANGES[name]

    def fn(p, x, argument):
        return x @ change(p, argument)

    with pytest.raises(aj.AscendError, match=r"'w'.*a weight or an activation"):
        run(fn, "int8", argument)
    assert_same(run(fn, {"w": "int8"}, argument), linear(X, change(PARAMS, argument)))
    assert_same(run(fn, {"w": None, "b": None, "*": "int8"}, argument), fn(PARAMS, X, argument))


def test_where_both_operands_are_changed_the_rules_choose():
    def fn(p, x, s):
        return ((p["w"] * s).T @ (x + p["position"]).T).T

    s = np.float32(2)
    assert_same(
        run(fn, {"w": "int8", "*": "fp8"}, s), linear(X + PARAMS["position"], 2 * PARAMS["w"])
    )
    with pytest.raises(aj.AscendError, match=r"'w'.*a weight or an activation"):
        run(fn, {"position": None, "*": "int8"}, s)
    with pytest.raises(aj.AscendError, match="both have a recipe"):
        run(fn, {"position": "int8", "w": "int8"}, s)


def test_masks_in_a_scan():
    def fn(p, x, mask):
        return lax.scan(lambda x, w: (x @ jnp.where(mask, w, 0), None), x, p["stack"])[0]

    assert layers(fn, {"stack": "int8"}, MASK) == ["stack"]


def test_learned_positions_and_biases_leave_layers_and_attention_as_they_are():
    def fn(p, x):
        h = x + p["position"]
        q, k = h @ p["w"] + p["position"], h @ p["v"]
        yield (q @ k.T + p["bias"]) @ k
        yield jax.nn.softmax(x @ x.T + p["bias"]) @ x
        yield lax.dynamic_update_slice(p["position"], k[:1], (1, 0)) @ q.T  # A cache of keys.

    assert layers(lambda p, x: list(fn(p, x)), "int8") == ["w", "v"]


@pytest.mark.parametrize(
    "quantized",
    [
        lambda w: w.astype(jnp.float8_e4m3fn).astype("f4") * 2,
        lambda w: w + lax.stop_gradient(jnp.round(w * 4) / 4 - w),
        lambda w: aj.fake_quantize(w, INT8),
        lambda w: aj.quantize(w, INT8).dequantize().T,
    ],
    ids=["cast", "round", "fake_quantize", "dequantize"],
)
def test_an_operand_that_fn_has_quantized_needs_its_path(quantized):
    def fn(p, x):
        return x @ quantized(p["a"] @ p["a"].T) @ p["v"]

    with pytest.raises(aj.AscendError, match="'a': fn has already quantized"):
        run(fn, "int8")
    assert layers(fn, {"a": None, "*": "int8"}) == ["v"]
    assert layers(fn, {"a": "int8", "*": "int8"}) == ["a", "v"]
