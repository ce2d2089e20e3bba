import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import ascendjax as aj
from tests.model.support import (
    INT8,
    PER_TENSOR,
    assert_same,
    assert_same_values_and_gradients,
    normal,
    slow,
)

PARAMS = {"stack": normal(3, 8, 8), "head": normal(8, 2)}
BATCHES = [(normal(4, 8),), (3 * normal(4, 8, seed=1),), (normal(6, 8),)]
ASYMMETRIC = aj.Recipe(aj.Quantizer("int8", "tensor", symmetric=False), INT8)


def model(p, x):
    x, _ = lax.scan(jax.checkpoint(lambda x, w: (jax.nn.relu(x @ w), None)), x, p["stack"])
    return x @ p["head"]


def ranges():
    """The least and the greatest input of each layer and of the head, in NumPy."""
    inputs = [np.concatenate([x for (x,) in BATCHES])]
    for w in np.asarray(PARAMS["stack"]):
        inputs.append(np.maximum(inputs[-1] @ w, 0))
    return np.min(inputs, axis=(1, 2)), np.max(inputs, axis=(1, 2))


def joined(scales, name):
    return np.append(scales["stack"][name], scales["head"][name])


def test_each_layer_of_a_scan_has_its_own_scale():
    scales = aj.calibrate(model, "int8", PARAMS, iter(BATCHES))
    assert jax.tree.map(jnp.shape, scales) == {"head": {"x_scale": ()}, "stack": {"x_scale": (3,)}}
    np.testing.assert_allclose(joined(scales, "x_scale"), np.abs(ranges()).max(0) / 127, rtol=1e-5)


@pytest.mark.thorough
def test_zero_points():
    scales, (low, high) = aj.calibrate(model, ASYMMETRIC, PARAMS, BATCHES), ranges()
    step = (high - low) / 255
    np.testing.assert_allclose(joined(scales, "x_scale"), step, rtol=1e-5)
    np.testing.assert_array_equal(joined(scales, "x_zero_point"), np.rint(-128 - low / step))


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", [slow(PER_TENSOR), ASYMMETRIC], ids=["symmetric", "asymmetric"])
def test_scales_apply_and_learn_as_those_of_linear(recipe):
    def quantized(scales, x):
        return aj.quantize_model(model, recipe, scales=scales)(PARAMS, x)

    def by_hand(scales, x):
        def layer(x, own):
            return jax.nn.relu(aj.linear(x, own[0], recipe=recipe, **own[1])), None

        x, _ = lax.scan(layer, x, (PARAMS["stack"], scales["stack"]))
        return aj.linear(x, PARAMS["head"], recipe=recipe, **scales["head"])

    assert_same_values_and_gradients(
        quantized, by_hand, aj.calibrate(model, recipe, PARAMS, BATCHES[:1]), *BATCHES[1]
    )


@pytest.mark.parametrize("recipe", [PER_TENSOR, ASYMMETRIC], ids=["symmetric", "asymmetric"])
def test_a_scale_of_zero_is_refused_or_gives_nan(recipe):
    def quantized(scale):
        entry = {"x_scale": scale} | ({"x_zero_point": 3.0} if recipe is ASYMMETRIC else {})
        return aj.quantize_model(model, {"head": recipe}, scales={"head": entry})

    with pytest.raises(aj.AscendError, match="not above 0"):
        jax.jit(quantized(jnp.float32(0))).eval_shape(PARAMS, *BATCHES[0])
    traced = jax.jit(lambda scale: quantized(scale)(PARAMS, *BATCHES[0]))
    assert np.isnan(traced(0.0)).all() and np.isnan(traced(-1.0)).all()
    assert np.isfinite(traced(1.0)).all()


def test_scales_remember_their_format(tmp_path):
    def fn(p, x):
        return x @ p["head"]

    (x,), fp8 = BATCHES[0], aj.Recipe(aj.Quantizer("float8_e4m3fn", "tensor"), None)
    scales = aj.calibrate(fn, fp8, PARAMS, [(x,)])
    aj.files.save_quantized(tmp_path / "scales.safetensors", scales)
    loaded = aj.files.load_quantized(tmp_path / "scales.safetensors")
    for same in (scales, loaded, jax.tree.map(jnp.abs, scales)):
        assert_same(same, scales)
        with pytest.raises(aj.AscendError, match=r"calibrated for float8_e4m3fn, but .* int8"):
            jax.jit(lambda s: aj.quantize_model(fn, "int8", scales=s)(PARAMS, x))(same)
    expected = aj.linear(x, PARAMS["head"], recipe=fp8, **scales["head"])
    for same in (loaded, {"head": dict(scales["head"])}):
        assert_same(aj.quantize_model(fn, fp8, scales=same)(PARAMS, x), expected)


@pytest.mark.thorough
def test_ranges_come_out_of_every_construct():
    def fn(p, x):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
        yield jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))(
            x, p[0]
        )
        yield lax.while_loop(lambda x: x.max() < 1000, lambda x: 2 * x @ p[1], x)
        yield lax.scan(lambda _, row: (None, row @ p[2]), None, x)[1]  # The steps share a weight.
        yield lax.cond(x.max() > 0, lambda: 2 * x @ p[3], lambda: 9 * x @ p[3])
        yield x @ p[4] + 3 * x @ p[4]

    x = jnp.float32([[1, 2], [3, 127]])
    scales = aj.calibrate(lambda *a: list(fn(*a)), "int8", [jnp.eye(2, dtype="f4")] * 5, [(x,)])
    assert [entry["x_scale"].item() for entry in scales.values()] == [1, 8, 1, 2, 3]


@pytest.mark.thorough
def test_a_path_with_an_unmeasured_layer_keeps_computing_its_scales():
    def fn(p, x, gains):
        def layer(x, own):
            gain, w = own
            return lax.cond(gain < 0, lambda: x @ p["never"], lambda: x), x * gain @ w

        return lax.scan(layer, x, (gains, p["stack"]))[1] @ p["head"]

    identity, x = jnp.eye(2, dtype="f4"), jnp.float32([1, 127])
    params = {"never": identity, "stack": jnp.stack([identity] * 2), "head": identity}
    with pytest.warns(aj.AscendWarning) as caught:
        scales = aj.calibrate(fn, "int8", params, [(x, jnp.float32([0, 2]))])
    # With the range of the second layer, the first would be clipped to 254.
    quantized = aj.quantize_model(fn, {"stack": "int8"}, scales=scales)
    y = jax.jit(quantized)(params, x, jnp.float32([64, 2]))
    np.testing.assert_allclose(y, [64 * x, 2 * x], rtol=1e-6)
    assert list(scales) == ["head"]
    assert "'never' never ran" in str(caught[0].message)
    assert "'stack' in layer 0 of its scan never ran" in str(caught[1].message)


@pytest.mark.parametrize(
    ("rules", "batches", "message"),
    [
        ("int8", [], "batches is empty"),
        ("int8", [normal(4, 8)], "each is a tuple"),
        ("mxfp8", BATCHES, "nothing to calibrate"),
        ("int8", [(jnp.full((4, 8), np.nan, "f4"),), BATCHES[0]], "held NaN or Inf"),
    ],
)
def test_refusals(rules, batches, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.calibrate(model, rules, PARAMS, batches)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"tail": {"x_scale": 1.0}}, "has the path 'tail'"),
        ({"head": 1.0}, "is not a dict"),
        ({"head": {"x_scale": 1.0, "x_zero_point": 0.0}}, r"takes a dict with \['x_scale'\]"),
        ({"stack": {"x_scale": np.ones(2, "f4")}}, r"has shape \(2,\); give \(\) or \(3,\)"),
        (1.0, "pass what calibrate returns"),
    ],
)
def test_scales_that_do_not_fit(scales, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.quantize_model(model, "int8", scales=scales)(PARAMS, *BATCHES[0])
