"""`collect` against inputs that are computed in NumPy, and the options that it shares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import assert_same_to_rounding, normal

PARAMS = {"stack": normal(2, 4, 4), "head": normal(4, 3)}
BATCHES = [(normal(2, 3, 4),), (normal(2, 3, 4, seed=1),)]
KEPT = np.array([[True, True, False], [True, False, False]])


def model(p, x, gain=1.0):
    x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), gain * x, p["stack"])
    return x.reshape(-1, 4) @ p["head"]


def inputs(rows):
    first = np.float32(rows)
    second = np.tanh(first @ np.asarray(PARAMS["stack"][0]))
    head = np.tanh(second @ np.asarray(PARAMS["stack"][1]))
    return {"stack": np.stack([first, second]), "head": head}


def join(a, b):
    return jnp.concatenate([a, b])


def test_a_statistic_is_summed_for_each_layer_and_keywords_reach_fn():
    found = aj.collect(
        model, "int8", PARAMS, BATCHES, lambda x: (x.T @ x, np.float32(len(x))), gain=2.0
    )
    rows = inputs(2 * np.reshape(BATCHES, (-1, 4)))
    expected = {path: (x.mT @ x, np.full(x.shape[:-2], 12, "f4")) for path, x in rows.items()}
    assert_same_to_rounding(found, expected)


@pytest.mark.thorough
def test_padding_rows_are_left_out_and_a_batch_may_be_keywords():
    batches = [{"x": x} for (x,) in BATCHES]
    found = aj.collect(
        model, "int8", PARAMS, batches, lambda x: x, combine=join, row_mask=lambda x: KEPT
    )
    assert_same_to_rounding(found, inputs(np.concatenate([x[KEPT] for (x,) in BATCHES])))


@pytest.mark.thorough
def test_padding_does_not_raise_a_calibrated_scale():
    x = np.where(KEPT[..., None], BATCHES[0][0], np.float32(np.nan))
    scales = aj.calibrate(model, "int8", PARAMS, [(x,)], row_mask=lambda x: KEPT, gain=3.0)
    expected = {
        path: np.abs(rows).max((-2, -1)) / 127 for path, rows in inputs(3 * x[KEPT]).items()
    }
    assert_same_to_rounding(scales, expected)


def test_repeated_uses_are_combined_without_a_starting_value():
    def fn(p, x):
        y = lax.scan(lambda _, row: (None, p["loop"] @ row), None, x)[1] + 2 * x @ p["loop"]
        return lax.cond(x.sum() < 0, lambda: y @ p["never"], lambda: y)

    params, x = {"loop": normal(2, 2), "never": normal(2, 2)}, np.float32([[5, 3], [4, 7]])
    with pytest.warns(aj.AscendWarning, match="'never' never ran"):
        found = aj.collect(fn, "int8", params, [(x,)], lambda x: x.min(0), combine=jnp.minimum)
    assert list(found) == ["loop"] and found["loop"].tolist() == [4, 3]
    with pytest.raises(aj.AscendError, match="one fixed type"):
        aj.collect(fn, "int8", params, [(x,)], lambda x: x, combine=join)


@pytest.mark.thorough
def test_stored_layers_run_on_their_codes_before_a_collected_product():
    def fn(p, x):
        return x @ p[0] @ p[1]

    x = normal(3, 4)
    params = aj.quantize_params(fn, {"0": "int8"}, [normal(4, 5), normal(5, 2)], x)
    found = aj.collect(fn, {"1": "int8"}, params, [(x,)], lambda x: x)
    assert list(found) == ["1"]
    np.testing.assert_array_equal(found["1"], params[0](x))
    assert [entry.path for entry in aj.sensitivity(fn, {"1": "int8"}, params, x)] == ["1"]


@pytest.mark.parametrize(
    ("row_mask", "message"),
    [
        (KEPT, "pass a function of a batch's arguments"),
        (lambda x: np.int32(KEPT), "one boolean for each row"),
        (lambda x: KEPT.T, "does not have those rows"),
        (lambda x: KEPT & False, "all padding"),
    ],
)
def test_masks_that_do_not_fit(row_mask, message):
    with pytest.raises(aj.AscendError, match=message):
        aj.collect(model, "int8", PARAMS, BATCHES, jnp.sum, row_mask=row_mask)


@pytest.mark.parametrize(
    ("tokens", "move"),
    [
        (3, lambda x: x.swapaxes(0, 1).reshape(-1, 4)),
        (2, lambda x: x.swapaxes(0, 1)),
        (2, lambda x: jnp.einsum("btd,de->tbe", x, jnp.eye(4, dtype=x.dtype))),
        (2, lambda x: lax.fori_loop(0, 3, lambda _, x: x.swapaxes(0, 1), x)),
        (2, lambda x: lax.cond(x.sum() > 0, lambda: x, lambda: x[::-1])),
        (3, lambda x: jnp.roll(x, 1, 1)),
        (3, lambda x: x[:, jnp.argsort(x[0, :, 0])]),
    ],
)
def test_a_mask_is_refused_for_reordered_rows(tokens, move):
    batches, mask = [(normal(2, tokens, 4),)], KEPT[:, :tokens]
    for measure in (aj.calibrate, lambda *args, **kwargs: aj.collect(*args, len, **kwargs)):
        with pytest.raises(aj.AscendError, match="in the order of fn's arguments"):
            measure(
                lambda w, x: move(x) @ w, "int8", normal(4, 3), batches, row_mask=lambda x: mask
            )


def test_a_mask_follows_its_rows_through_attention():
    def attend(p, tokens):
        h = jnp.take(p["table"], tokens, axis=0).swapaxes(0, 1).reshape(9, 4)
        heads = jax.nn.gelu(h).reshape(3, 3, 2, 2).transpose(1, 2, 0, 3)
        heads = (jax.nn.softmax(heads @ heads.mT) @ heads).swapaxes(1, 2)
        return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(9, 4)

    def fn(p, tokens):
        return attend(p, tokens) @ p["w"]

    params, tokens = (
        {"table": normal(7, 4), "w": normal(4, 3)},
        np.int32([[1, 2, 0], [3, 0, 0], [4, 5, 6]]),
    )
    found = aj.collect(
        fn, {"w": "int8"}, params, [(tokens,)], lambda x: x, row_mask=lambda t: t != 0
    )
    assert_same_to_rounding(found, {"w": attend(params, tokens)[tokens.ravel() != 0]})


def test_a_product_on_several_devices_is_refused():
    with pytest.raises(aj.AscendError, match="only a part of its input"):
        aj.collect(jax.pmap(jnp.matmul), "int8", normal(2, 3, 3), [(normal(2, 3, 3),)], jnp.sum)


@pytest.mark.thorough
def test_sensitivity_ranks_by_a_metric_and_the_reports_pass_keywords():
    def fn(p, x, *, gain):
        return {"first": gain * (x @ p["a"]), "second": x @ p["b"]}

    def metric(quantized, exact):
        return (exact["second"] - quantized["second"]).sum()

    params, x = (
        {"a": jnp.full((32, 1), 17, "f4"), "b": jnp.full((32, 1), 17, "f4")},
        jnp.ones(32, "f4"),
    )
    assert aj.sensitivity(fn, "mxfp8", params, x, gain=9.0)[0].path == "a"
    table = aj.sensitivity(fn, "mxfp8", params, x, metric=metric, gain=9.0)
    assert [(entry.path, entry.error) for entry in table] == [("b", 32), ("a", 0)]
    assert len(aj.describe_model(fn, "mxfp8", params, x, gain=9.0)) == 2
    with pytest.raises(aj.AscendError, match="return one number"):
        aj.sensitivity(fn, "mxfp8", params, x, metric=lambda a, b: a["first"], gain=9.0)
