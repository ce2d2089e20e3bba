"""Layers store their operands so that the chip's deployed kernels take them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.layers.storage import plan_product, w4a8_correction
from ascendjax._src.ops.operators import MATMUL
from tests.oracles import deployed as oracle
from tests.oracles.numbers import assert_same
from tests.selection import quick_cases

SIZES = (2, 0, 3)


def experts(recipe, target, x, w, sizes=SIZES):
    return aj.ragged_dot_with(recipe, target=target)(x, w, np.int32(sizes))


@pytest.mark.parametrize("group", quick_cases([None, 256], "None"))
def test_w4a8_is_the_digit_kernel_with_its_correction(group):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.integers(-127, 128, (5, 512)) / 32, jnp.bfloat16).at[:, 0].set(127 / 32)
    codes = rng.integers(-8, 8, (3, 512, 8)).astype(jnp.int4)
    # The correction is exact in float32 with such scales.
    scale = np.float32(rng.integers(64, 256, (3, 512 // (group or 512), 8)) / 4096)
    quantizer = aj.Quantizer("int4", (1, group) if group else "channel")
    w = aj.QuantizedArray.from_codes(codes, scale, quantizer, axis=-2)
    recipe = aj.Recipe(aj.Recipe.preset("w4a8").x, quantizer)
    q, words = aj.quantize(x, recipe.x, target="A2"), scale.view(np.uint32).astype(np.int64)
    rows = {"x": np.asarray(q.codes), "s1": np.asarray(q.scale)}
    correction = np.stack(list(map(oracle.w4a8_correction, codes, words)))
    each = {"w": codes, "words": words, "correction": correction}
    expected = oracle.by_expert(oracle.w4a8, SIZES, rows, each, dtype=oracle.BF16)
    assert_same(experts(recipe, "A2", x, w), expected)
    first = jax.tree.map(lambda leaf: leaf[0], w)
    assert_same(aj.linear(x[:2], first.T, recipe=recipe, target="A2"), expected[:2])


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", [(2, 40, 6), (1, 1024, 1024)], ids=["stack", "large"])
def test_the_correction_per_channel_is_rounded_once(rng, shape, axis):
    codes = rng.integers(-8, 8, shape).astype(jnp.int4)
    scale = np.float32(rng.uniform(0.01, 1, (shape[0], 1, shape[2])))
    w = aj.QuantizedArray.from_codes(codes, scale, aj.Quantizer("int4", "channel"), axis=-2)
    expected = list(map(oracle.w4a8_correction, codes, scale.view(np.uint32).astype(np.int64)))
    assert_same(jax.jit(w4a8_correction)(w if axis == -2 else w.T), np.stack(expected))


@pytest.mark.thorough
@pytest.mark.parametrize(("preset", "target"), [("w4a8_mx", "950"), ("w4a8", "A2")])
def test_a_weight_stays_in_its_layout_and_both_give_the_same_bits(rng, preset, target):
    recipe = aj.Recipe.preset(preset)
    x = jnp.asarray(rng.integers(-4, 5, (2, 128)), jnp.bfloat16)  # The sums are exact.
    w = aj.quantize(np.float32(rng.integers(-4, 5, (128, 64))), recipe.w, axis=0)
    layer = jax.jit(lambda w: aj.linear(x, w, recipe=recipe, target=target))
    assert_same(layer(w), layer(w.T))
    for stored in (w, w.T):
        options = {"target": target}
        plan, inputs = plan_product(
            MATMUL, aj.quantize(x, recipe.x), stored, x.dtype, None, options
        )
        assert plan.x2.k_axis == inputs.x2.k_axis == stored.axis
        assert plan.x2.codes.shape == inputs.x2.codes.shape == stored.shape
        assert plan.x2.scale.shape == inputs.x2.scale.shape


@pytest.mark.thorough
def test_asymmetric_int4_experts_on_a2():
    x, w = jnp.ones((2, 256), jnp.float16), jnp.tile(jnp.float16([[0], [15]]), (2, 128, 8))
    recipe = aj.Recipe(None, aj.Quantizer("int4", (1, 128), symmetric=False))
    assert (experts(recipe, "A2", x, w, (1, 1)) == 1920).all()


def weight_only(format, granularity):
    return aj.Recipe(None, aj.Quantizer(format, granularity))


CASES = {
    "odd n": (weight_only("int4", "channel"), "950", (64, 7)),
    "odd k and n": (weight_only("int4", (1, 32)), "A2", (65, 7)),
    "int8 blocks": (
        aj.Recipe(aj.Quantizer("int8", (1, 128)), aj.Quantizer("int8", (128, 128))),
        "A2",
        (512, 256),
    ),
    "vocabulary": ("int8", "A2", (8, 65536)),
    "w4a4": ("w4a4", "950", (64, 7)),
    "experts, no offset": ("w8a16", "A2", (3, 64, 8)),
    "experts, odd k and n": (weight_only("int4", "channel"), "A2", (3, 33, 7)),
    "experts, long groups": (weight_only("int4", (1, 96)), "950", (3, 192, 8)),
    "experts, w4a4": ("w4a4", "A2", (3, 64, 8)),
    "experts, w4a8_mx": ("w4a8_mx", "950", (3, 64, 64)),
    "experts, fp8_deepseek": ("fp8_deepseek", "950", (3, 256, 8)),
    "experts, one block": ("fp8_deepseek", "950", (3, 64, 8)),
}


@pytest.mark.parametrize("name", quick_cases(CASES, "odd k and n", "experts, fp8_deepseek"))
def test_a_converted_call_gives_the_published_result_up_to_rounding(name):
    recipe, target, shape = CASES[name]
    rng = np.random.default_rng(0)
    x, w = (jnp.asarray(rng.normal(size=s), jnp.bfloat16) for s in ((5, shape[-2]), shape))

    def run(target, rows=5):
        if w.ndim == 2:
            return aj.linear(x[:rows], w, recipe=recipe, target=target)
        return experts(recipe, target, x[:rows], w, SIZES if rows else (0, 0, 0))

    on_chip, published = np.float32(run(target)), np.float32(run(None))
    assert np.linalg.norm(on_chip - published) < 0.04 * np.linalg.norm(published)
    if w.ndim == 3 or getattr(recipe, "x", True) is None:
        assert run(target, rows=0).shape == (0, shape[-1])
