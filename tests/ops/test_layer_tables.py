"""Every signature of matmul, matmul_all_reduce and grouped_matmul: its calls and its bits."""

import dataclasses
import functools
import itertools
import random

import jax
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles import layer_operators as oracle
from tests.oracles.layer_operators import (
    ALL_REDUCE,
    E4M3,
    F32,
    GROUPED,
    I32,
    MATMUL,
    OPERATORS,
    WORD,
)
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

CHIPS = ("A2", "950")
SIZES = (50, 70)
PAIRS = tuple(enumerate(SIZES))


def run(call, arrays, sizes=SIZES):
    if call.operator == ALL_REDUCE:
        return aj.simulate(**arrays, **call.options, operator=ALL_REDUCE, driver="serial")[0]
    groups = {"group_list": sizes, "group_list_type": "sizes"} if call.operator == GROUPED else {}
    return getattr(aj, call.operator)(**arrays, **groups, **call.options)


def expected(call, arrays):
    if call.operator == ALL_REDUCE:
        return oracle.all_reduce(call.partials(arrays))
    return call.product(**arrays) if call.operator == MATMUL else call.grouped(arrays, PAIRS)


def one_of_each(key):
    """A seeded choice among the legal calls, and their copies without a target, for each key."""
    choose, kinds = random.Random(0), {}
    for operator in OPERATORS:
        for call in (c for chip in CHIPS for c in oracle.neighbourhood(operator, chip)):
            if oracle.is_computed_here(call):
                has_offset = call.family == "weight_only"
                call = dataclasses.replace(
                    call,
                    offset=has_offset and (choose.random() < 0.8 or not oracle.takes(call)),
                    transpose=call.transpose if call.s2 == "mx" else choose.random() < 0.5,
                    residual=operator == ALL_REDUCE and choose.random() < 0.5,
                )
                for twin in (call, dataclasses.replace(call, target=None)):
                    if twin.target or twin.s2_dtype != WORD:
                        kinds.setdefault((operator, twin.target, key(twin)), []).append(twin)
    return [choose.choice(calls) for calls in kinds.values()]


def bias_kind(call):
    return call.bias and call.bias == I32


def signature(c):
    x1 = c.x1 if c.family == "weight_only" else c.family
    return x1, "4" in c.x2[:6], c.s1, c.s2, c.s2_dtype == WORD, bias_kind(c), c.out == I32


def family(c):
    return c.family if c.bias or c.family == "fp8" else None


def kind(call):
    return f"{call.operator}-{call.target}-{call.family}"


# Block scales take the longest to compile, so the slow cases cover them, except for the experts.
FAMILIES = quick_cases(
    [
        call
        for call in one_of_each(family)
        if call.target and family(call) and (call.family != "blocks" or call.operator == GROUPED)
    ],
    "matmul-A2-int8",
    "matmul-A2-weight_only",
    "matmul_all_reduce-950-fp8",
    "grouped_matmul-950-int8",
    name=kind,
)
CALLS = [
    *FAMILIES,
    *(pytest.param(call, marks=pytest.mark.slow) for call in one_of_each(signature)),
]


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_a_call_has_the_oracles_bits_and_they_verify(call, rng):
    """The output is large because two float32 orders differ in few 16-bit results."""
    arrays = call.draw(rng, (130, 192 if call.s2 == "block" else 64, 192))
    correct = expected(call, arrays)
    assert_same(run(call, arrays), correct)
    if call.operator == GROUPED:
        arrays |= {"group_list": SIZES, "group_list_type": "sizes"}
    aj.assert_verifies(correct, **arrays, **call.options, operator=call.operator)


@pytest.mark.parametrize("operator", quick_cases([MATMUL, ALL_REDUCE], MATMUL))
def test_a_single_block_is_rounded_as_a_block_and_not_as_a_tensor(operator, rng):
    call = oracle.Call(operator, "950", E4M3, E4M3, "block", "block", out=F32)
    arrays = call.draw(rng, (1, 32, 64))
    for name in ("x1_scale", "x2_scale"):
        arrays[name] = rng.uniform(1, 2, arrays[name].shape).astype(np.float32)
    assert_same(run(call, arrays), expected(call, arrays))


def is_taken(call):
    arrays = call.draw(np.random.default_rng(0), (8, 64, 64))
    try:
        jax.eval_shape(functools.partial(run, call, arrays, (3, 4)))
    except aj.AscendError:
        return False
    return True


@pytest.mark.parametrize("step", [41, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("operator", "target"),
    quick_cases(
        itertools.product(OPERATORS, CHIPS), "matmul-A2", "grouped_matmul-950", name="-".join
    ),
)
def test_a_chip_takes_what_the_vendor_lists_and_no_more(operator, target, step):
    calls = list(oracle.neighbourhood(operator, target))[::step]
    wrong = [c for c in calls if oracle.takes(c) not in (None, is_taken(c))]
    assert not wrong, "\n".join(f"{call}: listed is {oracle.takes(call)}" for call in wrong)
