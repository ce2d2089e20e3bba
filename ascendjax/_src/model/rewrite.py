"""Runs a jaxpr with some of its products replaced.

Each call, loop and branch around such a product is built again with JAX's own function for it, so
it keeps its meaning under every transform. All other equations are bound as they are.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import PartitionSpec, Sharding

from ascendjax._src.gradients import straight_through
from ascendjax._src.model import tracing
from ascendjax._src.model.tracing import Body, Position, Traced

Values = list[Any]
State = dict[str, jax.Array]  # What products record. It is carried through every loop and branch.


class Context(NamedTuple):
    """The arrays that every product can read.

    Attributes:
        key: a PRNG key that is new at each step of each loop, or None.
        steps: the step that each enclosing scan is at, by the scan's position.
        given: any pytree of the caller's.
    """

    key: jax.Array | None
    steps: dict[Position, jax.Array]
    given: Any

    def folded(self, number: jax.Array | int) -> "Context":
        """This context, with a key that is new for each number."""
        if self.key is None:
            return self
        return self._replace(key=jax.random.fold_in(self.key, number))


# From a product's position, its operands, a context and the state, to its result and the new state.
Replacement = Callable[[Position, Values, Context, State], tuple[jax.Array, State]]
_Run = Callable[[Values, Context, State], tuple[Values, State]]  # One body of an equation.


def rewrite(
    traced: Traced,
    positions: Collection[Position],
    replacement: Replacement,
    arrays: Values,
    context: Context,
    state: State,
) -> tuple[Values, State]:
    """The model's outputs for `arrays`, with `replacement` for the products at `positions`."""
    around = {position[:end] for position in positions for end in range(1, len(position), 2)}

    def runner(body: Body, start: Position) -> _Run:
        def run(inputs: Values, context: Context, state: State) -> tuple[Values, State]:
            def step(index: int, eqn: JaxprEqn, operands: Values) -> Values:
                nonlocal state
                here = (*start, index)
                if here in positions:
                    result, state = replacement(here, operands, context, state)
                    return [result]
                if here not in around:
                    return bind(eqn, operands)
                runs = [runner(b, (*here, i)) for i, b in enumerate(tracing.bodies_of(eqn))]
                rebuild = _REBUILDERS[tracing.kind_of(eqn)]
                outputs, state = rebuild(_Enclosure(eqn, here, runs), operands, context, state)
                return outputs

            return _evaluate(body, inputs, step), state

        return run

    return runner(traced.body, ())(arrays, context, state)


def bind(eqn: JaxprEqn, operands: Values) -> Values:
    """The outputs of an equation as it stands."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _evaluate(
    body: Body, inputs: Values, step: Callable[[int, JaxprEqn, Values], Values]
) -> Values:
    jaxpr = body.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *inputs], strict=True))
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    def read(atom: Var | Literal) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for index, eqn in enumerate(jaxpr.eqns):
        # Errors and profiles then still point at the model's own lines and scopes.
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


class _Enclosure(NamedTuple):
    """An equation that holds a replaced product, with a function that runs each of its bodies."""

    eqn: JaxprEqn
    position: Position
    runs: list[_Run]


def _jit(call: _Enclosure, inputs: Values, context: Context, state: State) -> tuple[Values, State]:
    def constrained(arrays: Values, shardings: Iterable[object]) -> Values:
        return [
            lax.with_sharding_constraint(x, sharding) if isinstance(sharding, Sharding) else x
            for x, sharding in zip(arrays, shardings, strict=True)
        ]

    def body(inputs: Values, context: Context, state: State) -> tuple[Values, State]:
        inputs = constrained(inputs, call.eqn.params["in_shardings"])
        outputs, state = call.runs[0](inputs, context, state)
        return constrained(outputs, call.eqn.params["out_shardings"]), state

    return jax.jit(body)(inputs, context, state)


def _remat(
    call: _Enclosure, inputs: Values, context: Context, state: State
) -> tuple[Values, State]:
    prevent_cse, policy = call.eqn.params["prevent_cse"], call.eqn.params["policy"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = any(prevent_cse)
    body = jax.checkpoint(call.runs[0], prevent_cse=prevent_cse, policy=policy)
    return body(inputs, context, state)


def _shard_map(
    call: _Enclosure, inputs: Values, context: Context, state: State
) -> tuple[Values, State]:
    params = call.eqn.params

    def body(inputs: Values, context: Context, state: State) -> tuple[Values, State]:
        if not params["check_vma"]:
            # No type says which products differ by device, so all draw noise that does.
            for name in dict.fromkeys(jax.tree.leaves(list(map(tuple, params["in_specs"])))):
                context = context.folded(lax.axis_index(name))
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
    call: _Enclosure, inputs: Values, context: Context, state: State
) -> tuple[Values, State]:
    """The new values, with the derivatives that the model's own rule gives the old ones."""
    values, state = call.runs[0](*lax.stop_gradient((inputs, context)), state)
    outputs = [
        straight_through(new, old) if jnp.issubdtype(new.dtype, jnp.inexact) else new
        for new, old in zip(values, bind(call.eqn, inputs), strict=True)
    ]
    return outputs, state


def _scan(call: _Enclosure, inputs: Values, context: Context, state: State) -> tuple[Values, State]:
    consts, first, xs = tracing.split_scan(call.eqn, inputs)
    options = {name: call.eqn.params[name] for name in ("length", "reverse", "unroll")}

    def body(carried: tuple[Values, State], sliced: tuple[Values, jax.Array]) -> tuple[Any, Values]:
        (carry, state), (x, step) = carried, sliced
        inner = context.folded(step)._replace(steps=context.steps | {call.position: step})
        outputs, state = call.runs[0](consts + carry + x, inner, state)
        return (outputs[: len(carry)], state), outputs[len(carry) :]

    steps = jnp.arange(options["length"], dtype=jnp.int32)
    (last, state), ys = lax.scan(body, (first, state), (xs, steps), **options)
    return last + ys, state


def _while(
    call: _Enclosure, inputs: Values, context: Context, state: State
) -> tuple[Values, State]:
    for_test, consts, first = tracing.split_while(call.eqn, inputs)
    test, advance = call.runs

    # The test runs in the loop's body, since only that can pass on what a product records.
    def tested(step: jax.Array, carry: Values, state: State) -> tuple[Any, ...]:
        (goes_on,), state = test(for_test + carry, context.folded(step), state)
        return goes_on, step, carry, state

    def body(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        goes_on, step, old, state = carried
        new, state = advance(consts + old, context.folded(step), state)
        if goes_on.ndim:  # The model has a vmap over this loop, and finished entries stand still.
            new = [_where_rows(goes_on, *pair) for pair in zip(new, old, strict=True)]
        return tested(step + 1, new, state)

    start = tested(jnp.int32(0), first, state)
    _, _, last, state = lax.while_loop(lambda carried: carried[0].any(), body, start)
    return last, state


def _where_rows(mask: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(mask, a.shape, range(mask.ndim)), a, b)


def _cond(call: _Enclosure, inputs: Values, context: Context, state: State) -> tuple[Values, State]:
    return lax.switch(inputs[0], call.runs, inputs[1:], context, state)


_REBUILDERS: dict[
    str | None, Callable[[_Enclosure, Values, Context, State], tuple[Values, State]]
] = {
    "jit": _jit,
    "remat": _remat,
    "shard_map": _shard_map,
    "custom": _custom,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
