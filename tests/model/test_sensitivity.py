import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ascendjax as aj
from tests.model.support import normal

X = normal(4, 8)


def test_errors_are_those_of_each_path_alone(caplog):
    def model(dots, p, x):
        x, _ = lax.scan(lambda x, w: (dots["stack"](x, w), None), x, p["stack"])
        return {"a": dots["a"](x, p["a"]), "b": dots["b"](x, p["b"]), "c": x @ p["c"], "n": 3}

    def flat(**dots):
        outputs = model(dict.fromkeys(params, jnp.matmul) | dots, params, X)
        return np.float64([outputs[name] for name in "abc"])

    params = {name: normal(8, 8, seed=ord(name)) for name in "abc"} | {"stack": normal(2, 8, 8)}
    exact, expected, calls = flat(), {}, []
    for path in ("a", "b", "stack"):
        alone = flat(**{path: lambda x, w: aj.linear(x, w, recipe="int8")})
        expected[path] = np.linalg.norm(alone - exact) / np.linalg.norm(exact)
    with jax.log_compiles():
        rows = aj.sensitivity(
            lambda p, x: model(dict.fromkeys(params, jnp.matmul), p, x),
            {"c": None, "*": "int8"},
            params,
            X,
            progress=lambda *counts: calls.append(counts),
        )
    assert [row.path for row in rows] == sorted(expected, key=expected.get, reverse=True)
    assert {row.path: row.error for row in rows} == pytest.approx(expected, rel=1e-4)
    assert calls == [(1, 3), (2, 3), (3, 3)]
    assert sum(record.message.startswith("Compiling") for record in caplog.records) == 1


def test_masked_logits_do_not_hide_the_error():
    def model(w, x):
        return jnp.where(jnp.arange(8)[None] < 6, x @ w, -jnp.inf)

    (masked,) = aj.sensitivity(model, "int8", normal(8, 8), X)
    assert 0.001 < masked.error < 0.02


def test_an_output_without_floats_is_refused():
    with pytest.raises(aj.AscendError, match="return its logits"):
        aj.sensitivity(lambda w, x: (x @ w).argmax(), "int8", normal(8, 8), X)
