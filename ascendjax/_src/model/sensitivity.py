"""Ranks a model's paths by the damage that quantizing each does alone."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.errors import AscendError
from ascendjax._src.model.equations import Position
from ascendjax._src.model.quantize import check_chip, choose, noise_key, scales_for
from ascendjax._src.model.rewrite import Context, State, Values, bind, rewrite
from ascendjax._src.model.rows import Rows
from ascendjax._src.model.rules import Rules, read_rules
from ascendjax._src.model.scales import ScalesLike
from ascendjax._src.model.tracing import Model, trace_with_key

_NO_PATH = -1


@dataclasses.dataclass(frozen=True)
class SensitivityRow:
    """One path.

    Attributes:
        path: a weight's.
        error: the relative L2 change of the model's output when this path alone is quantized.
    """

    path: str
    error: float

    HEADINGS: ClassVar[tuple[str, ...]] = ("path", "error")

    def cells(self) -> tuple[str, ...]:
        """Its line of the table."""
        return self.path, f"{self.error:.3g}"


def sensitivity(
    fn: Model,
    rules: Rules,
    params: object,
    *args: object,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    scales: ScalesLike | None = None,
    key: jax.Array | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Rows[SensitivityRow]:
    """Quantizes one path at a time, and measures how much the model's output changes.

    The model compiles once, and runs once for each path that has a recipe and once unquantized.
    The other arguments are those of `quantize_model`, of its result and of `fn`.

    Args:
        progress: called after each path, with the number that are done and their total.

    Returns:
        Rows with `path` and `error`, worst first, which print as a table. `error` is the relative
        L2 change of all the floats that `fn` returns. A path that makes NaN comes first.

    Examples:
        >>> params = {"exact": jnp.full((32, 1), 16.0), "rounded": jnp.full((32, 1), 17.0)}
        >>> fn = lambda params, x: x @ params["exact"] + x @ params["rounded"]
        >>> aj.sensitivity(fn, "mxfp8", params, jnp.ones(32))
        path     error
        rounded  0.0303
        exact    0
    """
    table = read_rules(rules)
    check_chip(target, comm_mode)
    if progress is not None and not callable(progress):
        raise AscendError(f"progress is {progress!r}; pass a function of (done, total).")
    traced = trace_with_key(fn, params, args, {}, key)
    chosen = choose(traced, table, target, comm_mode)
    paths = list(dict.fromkeys(choice.product.path for choice in chosen.values()))

    def replacement(
        position: Position, operands: Values, context: Context, state: State
    ) -> tuple[jax.Array, State]:
        choice, (selected, static) = chosen[position], context.given
        result = lax.cond(
            selected == paths.index(choice.product.path),
            lambda: choice.compute(operands, context, static),
            lambda: bind(choice.product.eqn, operands)[0],
        )
        return result, state

    @jax.jit
    def floats(arrays: Values, context: Context) -> Values:
        outputs, _ = rewrite(traced, chosen, replacement, arrays, context, {})
        return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]

    arrays, noise, static = (
        jax.device_put(traced.arrays),
        noise_key(key),
        scales_for(traced, chosen, scales),
    )

    def run(selected: int) -> list[np.ndarray]:
        context = Context(noise, {}, (np.int32(selected), static))
        return [np.asarray(x) for x in floats(arrays, context)]

    reference = run(_NO_PATH)
    size = _size_of(reference)
    rows = []
    for index, path in enumerate(paths):
        rows.append(SensitivityRow(path, math.hypot(*map(_distance, run(index), reference)) / size))
        if progress is not None:
            progress(index + 1, len(paths))
    return Rows(sorted(rows, key=lambda row: -math.inf if math.isnan(row.error) else -row.error))


def _size_of(reference: list[np.ndarray]) -> float:
    """The L2 norm of the unquantized output. Masked logits, at -inf, do not count."""
    wide = (x.astype(np.float64) for x in reference)
    size = math.hypot(*(np.linalg.norm(x[~np.isinf(x)]) for x in wide))
    if not size > 0:
        raise AscendError(
            "The unquantized model's output holds NaN, or no floats other than 0, so a relative "
            "change has no meaning. Let fn return its logits or its loss, on a real batch."
        )
    return size


def _distance(actual: np.ndarray, reference: np.ndarray) -> float:
    changed = actual != reference
    difference = actual[changed].astype(np.float64) - reference[changed].astype(np.float64)
    return float(np.linalg.norm(difference))
