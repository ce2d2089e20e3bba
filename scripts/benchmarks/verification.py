"""What `verify` costs next to `simulate`, and what a diagnosis adds."""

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
# Each has the most work of its kind: eight rotations, twelve usual rank sums, 32 blocks a rank.
CALLS: dict[str, tuple[Granularity | None, dict[str, Any]]] = {
    "bfloat16": (None, {"target": "950"}),
    "int8": ("channel", {"target": "A3", "output_dtype": "float16"}),
    "float8_e4m3fn": ("mx", {"target": "950", "comm_mode": "ccu"}),
}


def operands(name: str, m: int = M) -> tuple[Any, Any]:
    """x1 and x2 for one of CALLS, made a rank at a time to keep the peak of memory low."""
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
    """x1 without one k index of one rank."""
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
    """Makes operands and an output, and verifies it: the work whose peak memory is reported."""
    x1, x2 = operands(name)
    on_device = with_dropped_element(x1) if faulty else x1
    output = aj.simulate(on_device, x2, driver="serial", **CALLS[name][1])
    judge(output, x1, x2, name, "k_element" if faulty else None)


def comparisons(name: str, m: int = M) -> Iterator[Comparison]:
    """A right output against `simulate`, then a wrong one against the right one."""
    x1, x2 = operands(name, m)
    options = CALLS[name][1]
    faulty = aj.simulate(with_dropped_element(x1), x2, **options)
    simulate = functools.partial(aj.simulate, x1, x2, **options)
    right = functools.partial(judge, simulate(), x1, x2, name)
    wrong = functools.partial(judge, faulty, x1, x2, name, "k_element")
    size = f"{name}, {RANKS} ranks of ({m}, {K}, {N})"
    goal = Goal(("simulate",), default=10)
    yield Comparison(f"verify, {size}", {OURS: right, "simulate": simulate}, [goal], rounds=1)
    goal = Goal(("verify",), default=3)  # A diagnosis may add twice the time of the verdict.
    yield Comparison(f"diagnose, {size}", {OURS: wrong, "verify": right}, [goal], rounds=1)


def suite() -> Iterator[Comparison]:
    for name in CALLS:
        yield from comparisons(name, M if name == "bfloat16" else M // 4)
