"""Evaluates a jaxpr with some of its products replaced.

`rewrite` is the entry point. Each call, loop and branch around a replaced product is rebuilt with
JAX's own function for it, so it keeps its meaning under every transform. The functions that do this
are listed in `_REBUILDERS`. All other equations are evaluated unchanged.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import PartitionSpec, Sharding

from ascendjax._src.gradients import straight_through
from ascendjax._src.layers.quantized_linear import QuantizedLinear
from ascendjax._src.model import tracing
from ascendjax._src.model.tracing import Body, Position, TracedModel

Values = list[Any]
# Arrays that the replacements record. They are carried through every loop and branch.
Measurements = dict[Any, Any]


class Context(NamedTuple):
    """The arrays that every product can read.

    Attributes:
        key: a PRNG key that differs at each step of each loop, or None.
        steps: the current step of each enclosing scan, by the scan's position.
        extra: any pytree that the caller passes to the replacements.
        layers: the stored layers, as in `TracedModel`.
    """

    key: jax.Array | None
    steps: dict[Position, jax.Array]
    extra: Any
    layers: dict[int, QuantizedLinear]

    def fold_in(self, number: jax.Array | int) -> "Context":
        """Returns this context with `number` folded into its key."""
        if self.key is None:
            return self
        return self._replace(key=jax.random.fold_in(self.key, number))


class Overrides(NamedTuple):
    """The equations, other than products, that do not run as they were traced.

    Attributes:
        equations: a function from the operands to the outputs, for each of them.
        calls: the calls, loops and branches that must be rebuilt because an operand has changed.
    """

    equations: Mapping[Position, Callable[[Values], Values]]
    calls: Collection[Position]


# Takes a product's position and operands. Returns its result and the updated measurements.
Replacement = Callable[[Position, Values, Context, Measurements], tuple[jax.Array, Measurements]]
_RunBody = Callable[[Values, Context, Measurements], tuple[Values, Measurements]]
# The rebuilt `jit` calls of a model, each of which keeps its compiled programs.
JittedCalls = dict[Position, _RunBody]


def rewrite(
    traced: TracedModel,
    positions: Collection[Position],
    replacement: Replacement,
    arrays: Values,
    context: Context,
    state: Measurements,
    overrides: Overrides,
    jitted: JittedCalls | None = None,
) -> tuple[Values, Measurements]:
    """Runs the model on `arrays`, and calls `replacement` for the products at `positions`.

    The rebuilt `jit` calls are added to `jitted`, and those that it already has are reused.
    """
    jitted = {} if jitted is None else jitted
    enclosing = {position[:end] for position in positions for end in range(1, len(position), 2)}
    enclosing.update(overrides.calls)

    def make_runner(body: Body, start: Position) -> _RunBody:
        def run(
            inputs: Values, context: Context, state: Measurements
        ) -> tuple[Values, Measurements]:
            def step(index: int, eqn: JaxprEqn, operands: Values) -> Values:
                nonlocal state
                here = (*start, index)
                if here in positions:
                    result, state = replacement(here, operands, context, state)
                    return [result]
                if here in overrides.equations:
                    return overrides.equations[here](operands)
                if here not in enclosing:
                    return bind(eqn, operands)
                runs = [make_runner(b, (*here, i)) for i, b in enumerate(tracing.bodies_of(eqn))]
                kind, call = tracing.kind_of(eqn), _EnclosingEquation(eqn, here, runs)
                rebuilt: _RunBody = functools.partial(_REBUILDERS[kind], call)
                if kind == "jit":
                    rebuilt = jitted.setdefault(here, jax.jit(rebuilt))
                outputs, state = rebuilt(operands, context, state)
                return outputs

            return _evaluate(body, inputs, step), state

        return run

    return make_runner(traced.body, ())(arrays, context, state)


def bind(eqn: JaxprEqn, operands: Values) -> Values:
    """Evaluates an equation unchanged, and returns its outputs."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _evaluate(
    body: Body, inputs: Values, step: Callable[[int, JaxprEqn, Values], Values]
) -> Values:
    """Evaluates a jaxpr, calling `step` for each equation."""
    jaxpr = body.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *inputs], strict=True))
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    def read(atom: Var | Literal) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for index, eqn in enumerate(jaxpr.eqns):
        # This keeps errors and profiles pointing at the model's own lines and scopes.
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with source, eqn.ctx.manager:
            outputs = step(index, eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, outputs, strict=True))
        for variable in _variables(eqn.invars):
            if last_use[variable] == index:  # An eager call would otherwise hold every activation.
                del values[variable]
    return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in map(read, jaxpr.outvars)]


def _variables(atoms: Iterable[Var | Literal]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


class _EnclosingEquation(NamedTuple):
    """An equation that contains a replaced product, and a function to run each of its bodies."""

    eqn: JaxprEqn
    position: Position
    runs: list[_RunBody]


def _jit_body(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    def constrained(arrays: Values, shardings: Iterable[object]) -> Values:
        return [
            lax.with_sharding_constraint(x, sharding) if isinstance(sharding, Sharding) else x
            for x, sharding in zip(arrays, shardings, strict=True)
        ]

    inputs = constrained(inputs, call.eqn.params["in_shardings"])
    outputs, state = call.runs[0](inputs, context, state)
    return constrained(outputs, call.eqn.params["out_shardings"]), state


def _remat(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    prevent_cse, policy = call.eqn.params["prevent_cse"], call.eqn.params["policy"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = any(prevent_cse)
    body = jax.checkpoint(call.runs[0], prevent_cse=prevent_cse, policy=policy)
    return body(inputs, context, state)


def _shard_map(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    params = call.eqn.params

    def body(inputs: Values, context: Context, state: Measurements) -> tuple[Values, Measurements]:
        if not params["check_vma"]:
            # The types do not show which products differ by device, so every product gets a
            # different key on each device.
            for name in dict.fromkeys(jax.tree.leaves(list(map(tuple, params["in_specs"])))):
                context = context.fold_in(lax.axis_index(name))
        return call.runs[0](inputs, context, state)

    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec(), PartitionSpec()),
        out_specs=(list(params["out_specs"]), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(inputs, context, state)


def _custom(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    """Rebuilds a `custom_jvp` or `custom_vjp` call.

    The values come from the rewritten body. The derivatives come from the model's own rule, applied
    to the original body.
    """
    values, state = call.runs[0](*lax.stop_gradient((inputs, context)), state)
    outputs = [
        straight_through(new, old) if jnp.issubdtype(new.dtype, jnp.inexact) else new
        for new, old in zip(values, bind(call.eqn, inputs), strict=True)
    ]
    return outputs, state


def _scan(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    consts, first, xs = tracing.split_scan(call.eqn, inputs)
    options = {name: call.eqn.params[name] for name in ("length", "reverse", "unroll")}

    def body(
        carried: tuple[Values, Measurements], sliced: tuple[Values, jax.Array]
    ) -> tuple[Any, Values]:
        (carry, state), (x, step) = carried, sliced
        inner = context.fold_in(step)._replace(steps=context.steps | {call.position: step})
        outputs, state = call.runs[0](consts + carry + x, inner, state)
        return (outputs[: len(carry)], state), outputs[len(carry) :]

    steps = jnp.arange(options["length"], dtype=jnp.int32)
    (last, state), ys = lax.scan(body, (first, state), (xs, steps), **options)
    return last + ys, state


def _while(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    test_consts, consts, first = tracing.split_while(call.eqn, inputs)
    test, advance = call.runs

    # The loop's test runs inside the body, because only the body can update the measurements.
    def run_test(step: jax.Array, carry: Values, state: Measurements) -> tuple[Any, ...]:
        (continues,), state = test(test_consts + carry, context.fold_in(step), state)
        return continues, step, carry, state

    def body(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        continues, step, old, state = carried
        new, state = advance(consts + old, context.fold_in(step), state)
        if continues.ndim:  # The loop is under vmap, so finished entries keep their values.
            new = [_select_batch_entries(continues, *pair) for pair in zip(new, old, strict=True)]
        return run_test(step + 1, new, state)

    start = run_test(jnp.int32(0), first, state)
    _, _, last, state = lax.while_loop(lambda carried: carried[0].any(), body, start)
    return last, state


def _select_batch_entries(mask: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(mask, a.shape, range(mask.ndim)), a, b)


def _cond(
    call: _EnclosingEquation, inputs: Values, context: Context, state: Measurements
) -> tuple[Values, Measurements]:
    return lax.switch(inputs[0], call.runs, inputs[1:], context, state)


_REBUILDERS: dict[
    str | None,
    Callable[[_EnclosingEquation, Values, Context, Measurements], tuple[Values, Measurements]],
] = {
    "jit": _jit_body,
    "remat": _remat,
    "shard_map": _shard_map,
    "custom": _custom,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
