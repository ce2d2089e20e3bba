"""`collect`: computes a statistic of each product's input over sample batches.

`measure` does the work for it and for `calibrate`. It compiles one run of the model, in which each
product records its own values, and it combines the products and the batches outside that.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src import exact
from ascendjax._src.arguments import as_array
from ascendjax._src.errors import AscendError, warn
from ascendjax._src.layers.dot_general import Axes, merge_axes
from ascendjax._src.model import tracing
from ascendjax._src.model.products import Product, Rules, RuleTable, read_rules
from ascendjax._src.model.quantize import ChosenProduct, activations, choose_products, layer_index
from ascendjax._src.model.rewrite import Context, Measurements, Values, bind, rewrite
from ascendjax._src.model.row_order import Spans, boundaries, follow_rows, is_in_order
from ascendjax._src.model.stored import model_inputs
from ascendjax._src.model.tracing import Model, Position, TreeTemplate, split_arrays, trace

Batch = tuple[object, ...] | Mapping[str, object]
RowMask = Callable[..., ArrayLike]


class Measurement(NamedTuple):
    """What to record of a model.

    Attributes:
        stat, combine: as for `collect`.
        select: takes the products that have a rule, and returns those to record.
        is_range: whether zero rows do not change `stat`, and it combines the devices itself.
    """

    stat: Callable[[jax.Array], Any]
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    select: Callable[[dict[Position, ChosenProduct]], dict[Position, ChosenProduct]]
    is_range: bool = False


class Recorded(NamedTuple):
    """A statistic, with a leading axis for each scan over layers, and which layers have run."""

    value: Any
    has_run: Any


def collect(
    fn: Model,
    rules: Rules,
    params: object,
    batches: Iterable[Batch],
    stat: Callable[[jax.Array], Any],
    *,
    combine: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add,
    row_mask: RowMask | None = None,
    **kwargs: object,
) -> dict[str, Any]:
    """Runs the model on batches, and returns a statistic of the input of each chosen product.

    Float weights run unquantized, and QuantizedLinear leaves on their codes. Experts that share a
    path share its statistic. A path that never ran, even in one layer, gets a warning and no entry.

    Args:
        fn, rules: as for `quantize_model`. Each path that gets a recipe is recorded.
        params: `fn`'s first argument.
        batches: tuples of `fn`'s other arguments, or dicts of its keywords. Each new set of shapes
            compiles once.
        stat: a JAX function from an input, `(rows, k)` in float32, to an array or a pytree.
        combine: joins two arrays of `stat`, from two batches or two uses of a weight. It may change
            their shape, unless a loop uses one weight repeatedly.
        row_mask: takes a batch's arguments, and returns booleans such as `(batch, tokens)` that
            are False for padding. `stat` gets only the other rows, so each new number of them
            compiles once. It has the order of the rows in `fn`'s arguments. Each product must get
            those rows in that order, flattened or not; any other product is refused.
        **kwargs: further keywords for `fn`.

    Returns:
        A dict from each path to its statistic. A scan over layers adds a leading axis to it.

    Examples:
        >>> fn, params = lambda params, x: x @ params["w"], {"w": jnp.ones((2, 1))}
        >>> batches = [(jnp.array([[1.0, 2.0]]),), (jnp.array([[3.0, 0.0]]),)]
        >>> aj.collect(fn, "int8", params, batches, lambda x: x.T @ x)["w"].tolist()
        [[10.0, 2.0], [2.0, 4.0]]
    """
    for name, function in (("stat", stat), ("combine", combine)):
        if not callable(function):
            raise AscendError(f"{name} is {function!r}; pass a function.")
    measurement = Measurement(stat, combine, _at_least_one)
    results = {}
    for path, (value, has_run) in measure(
        fn, rules, params, batches, measurement, row_mask, kwargs
    ).items():
        if has_run.all():
            results[path] = value
        else:
            warn(
                f"The product of {path!r}{first_missing_layer(has_run)} never ran, so this path "
                "gets no entry. Add a batch that reaches it."
            )
    return results


def measure(
    fn: Model,
    rules: Rules,
    params: object,
    batches: Iterable[Batch],
    measurement: Measurement,
    row_mask: RowMask | None,
    kwargs: Mapping[str, object],
) -> dict[str, Recorded]:
    """Returns each path's statistic over all batches. A layer that never ran has zeros."""
    if row_mask is not None and not callable(row_mask):
        raise AscendError(
            f"row_mask is a {type(row_mask).__name__}; pass a function of a batch's arguments, "
            "such as lambda tokens: tokens != pad_id."
        )
    shared, shared_template = split_arrays(kwargs)
    run = jax.jit(
        functools.partial(_run_batch, fn, read_rules(rules), measurement, shared_template),
        static_argnums=(0, 1),
    )
    totals: dict[str, Recorded] = {}
    for batch in batches:
        args, keywords = _read_batch(batch)
        mask = None if row_mask is None else _read_mask(row_mask(*args, **keywords))
        if mask is not None and not mask.any():
            continue
        kept = None if mask is None or measurement.is_range else int(mask.sum())
        arrays, template = split_arrays((params, args, keywords))
        for (_, path), (value, has_run) in sorted(
            run(template, kept, shared, arrays, mask).items()
        ):
            new = Recorded(value, np.asarray(has_run))
            totals[path] = _merge(totals[path], new, measurement) if path in totals else new
    if not totals:
        raise AscendError(
            "batches is empty, or all padding; pass at least one tuple of fn's other arguments."
        )
    return totals


def first_missing_layer(is_present: np.ndarray | np.bool_) -> str:
    """Names, for a message, the first layer of a scan that has no value, if others have one."""
    if not is_present.any():
        return ""
    return f" in layer {', '.join(map(str, np.argwhere(~is_present)[0]))} of its scan"


def _at_least_one(chosen: dict[Position, ChosenProduct]) -> dict[Position, ChosenProduct]:
    if not chosen:
        raise AscendError("No rule gives a recipe to a product, so there is nothing to collect.")
    return chosen


def _read_batch(batch: object) -> tuple[tuple[object, ...], Mapping[str, object]]:
    if isinstance(batch, tuple):
        return batch, {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    raise AscendError(
        f"A batch is a {type(batch).__name__}; each is a tuple of fn's other arguments, as in "
        "batches=[(x1,), (x2,)], or a dict of its keywords."
    )


def _read_mask(mask: object) -> np.ndarray:
    array = np.asarray(as_array(mask, "row_mask's result"))
    if array.dtype != bool or not array.ndim:
        raise AscendError(
            f"row_mask returned {array.dtype} of shape {array.shape}; return one boolean for each "
            "row, such as attention_mask == 1."
        )
    return array


def _run_batch(
    fn: Model,
    rules: RuleTable,
    measurement: Measurement,
    shared_template: TreeTemplate,
    template: TreeTemplate,
    kept: int | None,
    shared: Values,
    arrays: Values,
    mask: jax.Array | None,
) -> dict[tuple[int, str], Recorded]:
    """Runs one batch. Returns each product's record, by the product's number and its path.

    `shared` holds the arrays of the keywords that all batches get.
    """
    params, args, keywords = template.with_arrays(arrays)
    traced = trace(fn, params, args, shared_template.with_arrays(shared) | keywords)
    chosen, overrides = choose_products(traced, rules)
    recorded = measurement.select({at: choice for at, choice in chosen.items() if choice.rule})
    shapes: dict[str, Axes] = {}
    for choice in recorded.values():
        path, shape = choice.product.path, choice.product.layer_shape
        # If scans of different lengths share a path, it gets one value.
        shapes[path] = shape if shapes.get(path, shape) == shape else ()

    orders = {} if mask is None else follow_rows(traced, mask.shape)

    def stat_of(position: Position, x: jax.Array) -> Any:
        product = recorded[position].product
        spans = orders[position][int(product.weight_is_left)] if position in orders else Spans()
        return jax.tree.map(jnp.asarray, measurement.stat(_rows(product, x, mask, spans, kept)))

    start = {}
    for position, choice in recorded.items():
        product, shape = choice.product, shapes[choice.product.path]
        enclosing = tracing.enclosing_equations(traced.body, position).values()
        if not measurement.is_range and "shard_map" in map(tracing.kind_of, enclosing):
            raise AscendError(
                f"The product of {product.path!r} is inside shard_map or pmap, where a device has "
                "only a part of its input. Collect on a model that uses plain jit."
            )
        x = tracing.type_of(product.eqn.invars[int(product.weight_is_left)])
        value = jax.eval_shape(functools.partial(stat_of, position), x)
        start[choice.number, product.path] = _nothing_recorded(value, shape)

    def replacement(
        position: Position, operands: Values, context: Context, state: Measurements
    ) -> tuple[jax.Array, Measurements]:
        choice = chosen[position]
        product, slot = choice.product, (choice.number, choice.product.path)
        if position in recorded:
            index = layer_index(product, context) if shapes[product.path] else ()
            new = stat_of(position, activations(product, operands))
            repeats = _repeats(traced.body, position, product if shapes[product.path] else None)
            state = state | {slot: _record(state[slot], index, new, measurement, repeats)}
        if product.stored:
            return choice.compute(operands, context, {}), state
        return bind(product.eqn, operands)[0], state

    context = Context(None, {}, None, traced.layers)
    return rewrite(traced, chosen, replacement, model_inputs(traced), context, start, overrides)[1]


def _nothing_recorded(value: Any, layers: Axes) -> Recorded:
    zeros = jax.tree.map(lambda x: jnp.zeros(layers + x.shape, x.dtype), value)
    return Recorded(zeros, jnp.zeros(layers, bool))


def _repeats(body: tracing.Body, position: Position, by_layer: Product | None) -> bool:
    """Whether a product is in a loop other than the scans over the layers of `by_layer`."""
    layers = dict(by_layer.layers) if by_layer else {}
    enclosing = tracing.enclosing_equations(body, position).items()
    return any(tracing.kind_of(x) in ("scan", "while") and at not in layers for at, x in enclosing)


def _record(
    old: Recorded, index: tuple[jax.Array, ...], new: Any, measurement: Measurement, repeats: bool
) -> Recorded:
    """Stores one layer's new value. If it may have run already, the two values are combined."""

    def store(stored: jax.Array, value: jax.Array) -> jax.Array:
        if repeats:
            value = _combine_where(old.has_run[index], np.True_, stored[index], value, measurement)
        return stored.at[index].set(value)

    return Recorded(jax.tree.map(store, old.value, new), old.has_run.at[index].set(True))


def _merge(old: Recorded, new: Recorded, measurement: Measurement) -> Recorded:
    """Combines two records of one path, layer by layer."""
    if not (old.has_run.any() and new.has_run.any()):
        return old if old.has_run.any() else new
    if old.has_run.shape != new.has_run.shape:
        raise AscendError("Two batches run different numbers of layers. Collect each by itself.")
    have_all_run = old.has_run.all() and new.has_run.all()

    def merge_layer(has_a: jax.Array, has_b: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        if have_all_run:
            return measurement.combine(a, b)
        return _combine_where(has_a, has_b, a, b, measurement)

    merge = merge_layer
    for _ in old.has_run.shape:
        merge = jax.vmap(merge)
    value = jax.tree.map(functools.partial(merge, old.has_run, new.has_run), old.value, new.value)
    return Recorded(value, old.has_run | new.has_run)


def _combine_where(
    has_a: ArrayLike, has_b: ArrayLike, a: jax.Array, b: jax.Array, measurement: Measurement
) -> jax.Array:
    """Combines two values, or returns the only one that was recorded."""
    both = measurement.combine(a, b)
    if not (both.shape, both.dtype) == (a.shape, a.dtype) == (b.shape, b.dtype):
        raise AscendError(
            f"combine turns {a.dtype}{list(a.shape)} into {both.dtype}{list(both.shape)}, but a "
            "loop or a branch needs one fixed type. Use a sum, a maximum or a histogram."
        )
    return jnp.where(has_a, jnp.where(has_b, both, a), b)


def _rows(
    product: Product, x: jax.Array, mask: jax.Array | None, spans: Spans, kept: int | None
) -> jax.Array:
    """Returns x as `(rows, k)`. With a mask it has the `kept` rows, or else zeros for padding."""
    summed, _ = tracing.dimension_numbers(product.eqn)
    x_k, w_k = summed[::-1] if product.weight_is_left else summed
    k = product.stored.dot.x_k if product.stored else tuple(x_k[i] for i in np.argsort(w_k))
    rows = tuple(axis for axis in range(x.ndim) if axis not in k)
    x = exact.widen(x)
    if mask is None:
        return merge_axes(x, (rows, k))
    masked = _masked_axes(product, x.shape, rows, mask.shape)
    if not is_in_order(spans, x.shape, masked):
        raise AscendError(
            f"row_mask gives {mask.shape}, but the rows of the input {x.shape} of {product.path!r} "
            "cannot be shown to be in the order of fn's arguments. Transpose, cut or sort the "
            "batch before fn, or give this path None and measure it on batches without padding."
        )
    parts = merge_axes(x, (masked, tuple(axis for axis in rows if axis not in masked), k))
    if kept is None:
        parts = jnp.where(mask.reshape(-1, 1, 1), parts, 0)
    else:
        parts = parts[jnp.flatnonzero(mask, size=kept)]
    return parts.reshape(-1, parts.shape[-1])


def _masked_axes(product: Product, shape: Axes, rows: Axes, mask: Axes) -> Axes:
    """Returns the one run of x's row axes that has the mask's shape, or is flattened from it."""
    longer = [axis for axis in rows if shape[axis] > 1]
    runs = {tuple(longer[i:j]) for i in range(len(longer) + 1) for j in range(i, len(longer) + 1)}
    fitting = [
        run
        for run in runs
        if math.prod(shape[axis] for axis in run) == math.prod(mask)
        and boundaries(shape[axis] for axis in run) <= boundaries(mask)
    ]
    if len(fitting) != 1 or product.eqn.primitive.name == tracing.RAGGED_DOT:
        raise AscendError(
            f"row_mask gives {mask}, but the input {shape} of {product.path!r} does not have those "
            "rows in one clear order. Give this path None, and measure it in a call of its own."
        )
    return fitting[0]
