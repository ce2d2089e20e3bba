"""Times `matmul`, `matmul_all_reduce` and `grouped_matmul` against plain dots."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ascendjax as aj

from . import peers, workloads
from .harness import OURS, Comparison, Goal

RANKS, M, K, N = 4, 1024, 1024, 2048
ROWS, EXPERTS, WIDTH = 4096, 32, 1024
# `lax.ragged_dot` multiplies all rows by all experts, so it is timed on smaller experts.
_RAGGED_WIDTH = WIDTH // 4
_ROUNDS = 5
# Tolerances: the baseline is not quantized, and other libraries round differently.
_NOISE, _ROUNDING = 0.15, 0.01
_WEIGHT_ONLY = {"w8a16": aj.Quantizer("int8", "channel"), "w4a16": aj.Quantizer("int4", (1, 128))}
# The limits relative to the baseline, with the warm allocator and with the default one.
_GOALS = dict.fromkeys(("bfloat16", "int8", "MXFP8"), Goal(peers.BASELINE, 1.15, 1.5))
_GOALS["per-block FP8"] = Goal(peers.BASELINE, 1.5, 1.5)
_GOALS |= dict.fromkeys(_WEIGHT_ONLY, Goal(peers.BASELINE, 1.6, 1.8))
_DENSE = "one dense product"


def _operands(scheme: str, x1: np.ndarray, x2: np.ndarray) -> tuple[Any, Any]:
    """Converts two stacks of float matrices to the scheme's formats."""
    if scheme not in _WEIGHT_ONLY:
        return workloads.stack(x1, scheme, -1), workloads.stack(x2, scheme, 0)
    weights = [aj.quantize(w, _WEIGHT_ONLY[scheme], axis=0) for w in x2]
    return x1.astype(jnp.bfloat16), jax.tree.map(lambda *leaves: np.stack(leaves), *weights)


def _first(stacks: Any) -> Any:
    return jax.tree.map(lambda stack: stack[0], stacks)


def _on_one_card(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function), *jax.device_put(arrays))


def _dot(x1: jax.Array, x2: jax.Array) -> jax.Array:
    return jnp.dot(x1, x2, preferred_element_type=jnp.float32)


def _baseline(
    place: Callable[..., Any], plain_dot: Any, x1: np.ndarray, x2: np.ndarray
) -> peers.Contenders:
    """Returns `plain_dot` on float32 and on bfloat16 operands."""
    return {
        name: place(plain_dot, x1.astype(dtype), x2.astype(dtype))
        for name, dtype in zip(peers.BASELINE, (jnp.float32, jnp.bfloat16), strict=True)
    }


def _against_baseline(work: str, ours: Any, baseline: peers.Contenders, goal: Goal) -> Comparison:
    tolerances = dict.fromkeys(baseline, _NOISE)
    return Comparison(work, {OURS: ours} | baseline, [goal], tolerances, _ROUNDS)


def _weight_only_on_950(x1: jax.Array, x2: Any) -> jax.Array:
    """Runs a weight-only product with a target, so that the weights are 16-bit and not float32."""
    scale = x2.scale.astype(x1.dtype)
    if len(scale) == 1:
        return aj.matmul(x1, x2.codes, x2_scale=scale[0], target="950")
    return aj.matmul(x1, x2.codes, x2_scale=scale, group_size=K // len(scale), target="950")


def _dense() -> Iterator[Comparison]:
    x1, x2 = workloads.gaussian(RANKS, M, K), workloads.gaussian(RANKS, K, N)
    one_card = _baseline(_on_one_card, _dot, x1[0], x2[0])
    summed = _baseline(workloads.on_ranks, lambda a, b: lax.psum(_dot(a, b), "rank"), x1, x2)
    all_reduce = functools.partial(aj.matmul_all_reduce, axis_name="rank")
    for scheme, goal in _GOALS.items():
        operands = _operands(scheme, x1, x2)
        ours = _on_one_card(aj.matmul, *_first(operands))
        yield _against_baseline(f"matmul, {scheme}", ours, one_card, goal)
        ours = workloads.on_ranks(all_reduce, *operands)
        yield _against_baseline(f"matmul_all_reduce, {scheme}", ours, summed, goal)
        if scheme in _WEIGHT_ONLY:
            ours = _on_one_card(_weight_only_on_950, *_first(operands))
            yield _against_baseline(f"matmul, {scheme}, on the 950", ours, one_card, goal)


def _grouped(x1: Any, x2: Any, sizes: jax.Array) -> jax.Array:
    return aj.grouped_matmul(x1, x2, sizes, group_list_type="sizes")


def _experts(width: int) -> tuple[Any, Any, np.ndarray]:
    """Returns int8 rows, int8 experts, and groups of different sizes."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(ROWS, rng.dirichlet(np.full(EXPERTS, 4.0))).astype(np.int32)
    rows, experts = workloads.gaussian(1, ROWS, width), workloads.gaussian(EXPERTS, width, width)
    x1, x2 = _operands("int8", rows, experts)
    return _first(x1), x2, sizes


def _ragged_dot(x1: Any, x2: Any, sizes: jax.Array) -> jax.Array:
    sums = lax.ragged_dot(x1.codes, x2.codes, sizes, preferred_element_type=jnp.int32)
    return sums * jnp.repeat(x2.scale[:, 0], sizes, axis=0, total_repeat_length=ROWS) * x1.scale


def _deployed_forms() -> Iterator[tuple[str, str, Any, Any, dict[str, Any], dict[str, Any]]]:
    """Yields the name, chip, x1, x2, and the keywords of the rows and of the experts."""
    x, w = workloads.gaussian(ROWS, WIDTH), workloads.gaussian(EXPERTS, WIDTH, WIDTH)

    def quantized(preset: str) -> tuple[Any, Any]:
        recipe = aj.Recipe.preset(preset)
        assert recipe.x and recipe.w
        each_expert = jax.vmap(functools.partial(aj.quantize, quantizer=recipe.w, axis=0))
        return aj.quantize(x, recipe.x), each_expert(w)

    yield "FP8 in blocks", "950", *quantized("fp8_deepseek"), {}, {}
    x1, x2 = quantized("w4a8_mx")
    yield "W4A8 MX", "950", x1, x2.T, {}, {}
    x1, x2 = quantized("fp8")
    scales = {"x1_scale": jnp.repeat(x1.scale, ROWS)}, {"x2_scale": x2.scale}
    yield "FP8, per-tensor weights", "950", x1.codes, x2.codes, *scales
    yield "float32", "950", x, w, {}, {}
    x1, x2 = quantized("w4a4")
    words = x2.scale.view(jnp.int32)
    yield "W4A4", "A2", x1, x2.codes, {}, {"x2_scale": words}
    correction = 8 * x2.dequantize().sum(axis=1)
    x1 = aj.quantize(x, aj.Quantizer("int8", "channel"))
    yield "W4A8", "A2", x1, x2.codes, {}, {"x2_scale": words, "bias": correction}


def _deployed(sizes: np.ndarray, int8_product: Callable[[], Any]) -> Iterator[Comparison]:
    """Times each form against one expert on all rows. For 4-bit integers that product is int8."""
    for name, chip, x1, x2, of_rows, of_experts in _deployed_forms():

        def grouped(x1: Any, x2: Any, sizes: Any, keywords: Any, chip: Any = chip) -> jax.Array:
            return aj.grouped_matmul(
                x1, x2, sizes, group_list_type="sizes", **keywords, target=chip
            )

        ours = _on_one_card(grouped, x1, x2, sizes, of_rows | of_experts)
        dense = int8_product
        if chip == "950":
            arrays = x1, _first(x2), of_rows | _first(of_experts)
            dense = _on_one_card(lambda a, b, keywords: aj.matmul(a, b, **keywords), *arrays)
        limit = 4.0 if name == "W4A8" else 2.2
        work, goal = f"grouped_matmul, {name}", Goal((_DENSE,), limit, limit)
        yield Comparison(work, {OURS: ours, _DENSE: dense}, [goal], rounds=_ROUNDS)


def _compiler(experts: int) -> Callable[[], Any]:
    """Returns a function that compiles a grouped product. Each call has a new, uncached n."""
    widths, shape = itertools.count(WIDTH, 128), jax.ShapeDtypeStruct

    def grouped(x1: Any, x2: Any, sizes: Any, x1_scale: Any, x2_scale: Any) -> jax.Array:
        scales = {"x1_scale": x1_scale, "x2_scale": x2_scale}
        return aj.grouped_matmul(x1, x2, sizes, group_list_type="sizes", **scales)

    def compile_next() -> Any:
        n = next(widths)
        codes = shape((ROWS, WIDTH), "int8"), shape((experts, WIDTH, n), "int8")
        scales = shape((ROWS,), "float32"), shape((experts, n), "float32")
        return jax.jit(grouped).lower(*codes, shape((experts,), "int32"), *scales).compile()

    return compile_next


def suite() -> Iterator[Comparison]:
    """Times the two dense operators in each scheme, and then the grouped one."""
    yield from _dense()

    x1, x2, sizes = _experts(WIDTH)
    contenders = {OURS: _on_one_card(_grouped, x1, x2, sizes)}
    contenders[_DENSE] = _on_one_card(aj.matmul, x1, _first(x2))
    contenders |= _baseline(_on_one_card, _dot, x1.codes, x2.codes[0])
    goals = [Goal((_DENSE,), 2.2, 2.2), Goal(peers.BASELINE, 2.2, 2.2)]
    yield Comparison(f"grouped_matmul, int8, {EXPERTS} experts", contenders, goals, rounds=_ROUNDS)
    yield from _deployed(sizes, contenders[_DENSE])

    arrays = _experts(_RAGGED_WIDTH)
    yield Comparison(
        f"grouped_matmul, int8, experts of {_RAGGED_WIDTH} x {_RAGGED_WIDTH}",
        {
            OURS: _on_one_card(_grouped, *arrays),
            "lax.ragged_dot": _on_one_card(_ragged_dot, *arrays),
        },
        [Goal(("lax.ragged_dot",), 1.0, 1.0)],
        {"lax.ragged_dot": _ROUNDING},
        rounds=3,
    )

    contenders = {OURS: _compiler(64), "4 experts": _compiler(4)}
    yield Comparison("compile, 64 experts", contenders, [Goal(("4 experts",), 1.5, 1.5)], rounds=3)
