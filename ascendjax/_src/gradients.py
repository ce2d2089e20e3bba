"""Gives a bit-exact value the derivative of another function, or refuses to differentiate it."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ascendjax._src.errors import AscendError


def straight_through(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value`, with the derivatives of `surrogate` to every order.

    Compute `value` from `stop_gradient` of the inputs. Both must have the same shape and dtype.
    Under jit the surrogate costs nothing unless it is differentiated.
    """
    # The selects give both the same type, including the vmap and mesh axes over which they vary.
    value, surrogate = lax.select(True, value, surrogate), lax.select(True, surrogate, value)
    return _straight_through_p.bind(value, surrogate)


def _straight_through_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value, surrogate = primals
    _, surrogate_tangent = tangents
    return straight_through(value, surrogate), surrogate_tangent


# This is a primitive because JAX 0.10 drops a custom_jvp rule inside a differentiated scan, which
# makes second derivatives silently wrong. JAX 0.12 keeps the rule.
_straight_through_p = Primitive("straight_through")
_straight_through_p.def_impl(lambda value, surrogate: value)
_straight_through_p.def_abstract_eval(lambda value, surrogate: value)
mlir.register_lowering(_straight_through_p, lambda context, value, surrogate: [value])
batching.defbroadcasting(_straight_through_p)
ad.primitive_jvps[_straight_through_p] = _straight_through_jvp


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_gradient(x: jax.Array, message: str) -> jax.Array:
    """Returns `x`, and raises `message` if anything differentiates through it."""
    del message
    return x


def _refuse_gradient_jvp(
    message: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    if not isinstance(tangents[0], SymbolicZero):
        raise AscendError(message)
    return primals[0], tangents[0]


refuse_gradient.defjvp(_refuse_gradient_jvp, symbolic_zeros=True)


def refuse_forward_mode(*arrays: jax.Array, message: str) -> Sequence[jax.Array]:
    """Returns `arrays`, and raises `message` if anything but reverse mode differentiates them.

    Call it before a `custom_vjp`, whose own error does not say which option caused it.
    """
    return _reverse_only_p.bind(*arrays, message=message)


def _raise(*_: object, message: str) -> NoReturn:
    raise AscendError(message)


# The identity. With a custom_jvp instead, vmap would batch `_transpose_only_p`, which raises.
_reverse_only_p = Primitive("reverse_only")
_reverse_only_p.multiple_results = True
_reverse_only_p.def_impl(lambda *arrays, message: arrays)
_reverse_only_p.def_abstract_eval(lambda *arrays, message: arrays)
mlir.register_lowering(_reverse_only_p, lambda context, *arrays, message: arrays)
batching.fancy_primitive_batchers[_reverse_only_p] = lambda axis, arrays, dims, message: (
    refuse_forward_mode(*arrays, message=message),
    dims,
)
ad.primitive_jvps[_reverse_only_p] = lambda arrays, tangents, message: (
    arrays,
    _transpose_only_p.bind(*map(ad.instantiate_zeros, tangents), message=message),
)

# The identity on tangents. Reverse mode removes it by transposition, so only forward mode runs it.
_transpose_only_p: Primitive = Primitive("transpose_only")
_transpose_only_p.multiple_results = True
_transpose_only_p.def_abstract_eval(lambda *tangents, message: tangents)
ad.primitive_transposes[_transpose_only_p] = lambda cotangents, *tangents, message: [
    cotangent if ad.is_undefined_primal(tangent) else None
    for cotangent, tangent in zip(cotangents, tangents, strict=True)
]
_transpose_only_p.def_impl(_raise)
mlir.register_lowering(_transpose_only_p, _raise)
batching.fancy_primitive_batchers[_transpose_only_p] = _raise
