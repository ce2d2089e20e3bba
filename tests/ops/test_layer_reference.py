"""Holds matmul, matmul_all_reduce and grouped_matmul to `ascendjax.reference`, bit for bit.

Each case compiles once and then takes many seeded draws, whose sums over k are exact.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import reference
from tests.mapping import AXIS, MAPS
from tests.oracles.layer_operators import (
    ALL_REDUCE,
    BF16,
    F16,
    F32,
    GROUP,
    GROUPED,
    I32,
    MATMUL,
    Call,
)
from tests.oracles.numbers import assert_same

DRAWS = 20
INT8 = "int8", "int8", "channel", "channel"


def assert_agree(operator, formula, draw):
    both = jax.jit(lambda arrays: (operator(**arrays), formula(**arrays)))
    for _ in range(DRAWS):
        assert_same(*both(draw()))


@pytest.mark.parametrize(("scale", "bias"), [(F32, I32), (BF16, F32)])
def test_one_card(rng, scale, bias):
    call = Call(MATMUL, None, *INT8, scale, bias, F32)
    assert_agree(
        lambda **arrays: aj.matmul(**arrays, **call.options),
        reference.one_card,
        lambda: call.draw(rng, (4, 70, 5)),
    )


def test_weight_only(rng):
    call = Call(MATMUL, None, F16, "int4", None, "group", F16, F16, F32, offset=True)

    def formula(x1, x2, x2_scale, x2_offset, bias):
        group = np.arange(len(x2)) // GROUP
        return (
            reference.weight_only(x1, x2, x2_scale[group], x2_offset[group])
            + jnp.float32(bias)[None]
        )

    assert_agree(
        lambda **arrays: aj.matmul(**arrays, **call.options),
        formula,
        lambda: call.draw(rng, (4, 70, 5)),
    )


@pytest.mark.thorough
def test_grouped(rng):
    call = Call(GROUPED, None, *INT8, F32, I32, F32)

    def formula(x1, x2, x1_scale, x2_scale, bias, group_list):
        each_expert = jax.vmap(reference.one_card, (None, 0, None, 0, 0))
        rows = jnp.arange(len(x1), dtype=group_list.dtype)
        experts = jnp.searchsorted(jnp.cumsum(group_list), rows, side="right")
        products = each_expert(x1, x2, x1_scale, x2_scale, bias)
        return products.at[experts, rows].get(mode="fill", fill_value=0)

    assert_agree(
        lambda **arrays: aj.grouped_matmul(**arrays, group_list_type="sizes", **call.options),
        formula,
        lambda: call.draw(rng, (9, 32, 5), 3) | {"group_list": rng.integers(0, 4, 3, np.int32)},
    )


def test_all_reduce(rng):
    call = Call(ALL_REDUCE, None, *INT8, F32, I32, F32)

    def operator(own):
        return aj.matmul_all_reduce(**own, axis_name=AXIS, **call.options)

    def formula(own):
        return jax.lax.psum(reference.one_card(**own), AXIS)

    assert_agree(
        lambda **arrays: MAPS["vmap"](operator)(arrays),
        lambda **arrays: MAPS["vmap"](formula)(arrays),
        lambda: call.draw(rng, (3, 32, 50)),
    )
