"""Times `verify` against `simulate`, and measures the extra time of a diagnosis."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj
from ascendjax._src.arguments import Granularity

from .harness import OURS, Comparison, Goal

ALLOCATORS = ("default",)
RANKS, M, K, N = 8, 4096, 1024, 8192
AT_REAL_SIZES, ON_UNIFORM_INPUTS = Goal(("verify",), default=5), Goal(("verify",), default=10)
# These are the slowest calls to verify. They have, in order, eight rotated rank orders, twelve
# possible rank sums, and 32 blocks of scales on each rank.
CALLS: dict[str, tuple[Granularity | None, dict[str, Any]]] = {
    "bfloat16": (None, {"target": "950"}),
    "int8": ("channel", {"target": "A3", "output_dtype": "float16"}),
    "float8_e4m3fn": ("mx", {"target": "950", "comm_mode": "ccu"}),
}


def operands(name: str, m: int = M) -> tuple[Any, Any]:
    """Returns x1 and x2 for one of CALLS. They are made one rank at a time, to save memory."""
    rng, granularity = np.random.default_rng(0), CALLS[name][0]

    def one_rank(shape: tuple[int, int], axis: int) -> Any:
        x = jnp.asarray(rng.standard_normal(shape, np.float32))
        if granularity is None:
            return x.astype(name)
        return aj.quantize(x, aj.Quantizer(name, granularity), axis=axis)

    def stack(shape: tuple[int, int], axis: int) -> Any:
        return jax.tree.map(lambda *x: jnp.stack(x), *(one_rank(shape, axis) for _ in range(RANKS)))

    return stack((m, K), -1), stack((K, N), 0)


def with_dropped_element(x1: Any) -> Any:
    """Returns x1 with one k index of one rank set to zero."""
    codes, *rest = jax.tree.leaves(x1)
    faulty = np.array(codes)
    faulty[2, :, 700] = 0
    return jax.tree.unflatten(jax.tree.structure(x1), [jnp.asarray(faulty), *rest])


def judge(output: Any, x1: Any, x2: Any, name: str, cause: str | None = None) -> np.ndarray:
    """Verifies, and stops the benchmark unless the report is the expected one."""
    report = aj.verify(output, x1, x2, **CALLS[name][1])
    if [finding.kind for finding in report.findings] != ([cause] if cause else []):
        raise SystemExit(f"verify, {name}: expected {cause or 'a pass'}, but got {report}")
    return report.status_map


def verify_once(name: str = "bfloat16", faulty: bool = False) -> None:
    """Makes operands and an output and verifies it, for the measurement of peak memory."""
    x1, x2 = operands(name)
    on_device = with_dropped_element(x1) if faulty else x1
    output = aj.simulate(on_device, x2, driver="serial", **CALLS[name][1])
    judge(output, x1, x2, name, "k_element" if faulty else None)


def comparisons(name: str, m: int = M) -> Iterator[Comparison]:
    """Times `verify` on a correct output against `simulate`, then on wrong outputs."""
    x1, x2 = operands(name, m)
    options = CALLS[name][1]
    faulty = aj.simulate(with_dropped_element(x1), x2, **options)
    simulate = functools.partial(aj.simulate, x1, x2, **options)
    right = functools.partial(judge, simulate(), x1, x2, name)
    wrong = functools.partial(judge, faulty, x1, x2, name, "k_element")
    size = f"{name}, {RANKS} ranks of ({m}, {K}, {N})"
    goal = Goal(("simulate",), default=8 if name == "float8_e4m3fn" else 10)
    yield Comparison(f"verify, {size}", {OURS: right, "simulate": simulate}, [goal], rounds=1)
    yield Comparison(f"diagnose, {size}", {OURS: wrong, "verify": right}, [AT_REAL_SIZES], rounds=1)
    if name == "int8":
        # A shuffled output goes through every search. A transposed one needs every interval.
        output = np.asarray(simulate())
        for cause, wrong_output in (
            ("unexplained", np.random.default_rng(1).permutation(output.ravel())),
            ("output_layout", output.reshape(m, N).T),
        ):
            wrong = functools.partial(
                judge, wrong_output.reshape(output.shape), x1, x2, name, cause
            )
            contenders = {OURS: wrong, "verify": right}
            yield Comparison(f"diagnose {cause}, {size}", contenders, [AT_REAL_SIZES], rounds=1)


def uniform_comparisons(k: int = 4096) -> Iterator[Comparison]:
    """Times the diagnosis on constant inputs, where thousands of faults fit equally well."""
    x1, x2 = np.ones((RANKS, 64, k), np.float16), np.ones((RANKS, k, 64), np.float16)

    def verify(value: int) -> np.ndarray:
        return aj.verify(np.full((64, 64), value, np.float16), x1, x2, target="A3").status_map

    right = functools.partial(verify, RANKS * k)
    for fault, value in (("all zeros", 0), ("a k-block lost", RANKS * k - 128)):
        contenders = {OURS: functools.partial(verify, value), "verify": right}
        work = f"diagnose {fault}, constant inputs, {RANKS} ranks of (64, {k}, 64)"
        yield Comparison(work, contenders, [ON_UNIFORM_INPUTS], rounds=3)


def suite() -> Iterator[Comparison]:
    yield from uniform_comparisons()
    for name in CALLS:
        yield from comparisons(name, M // 4 if name == "int8" else M)
