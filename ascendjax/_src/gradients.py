"""Ways to give a bit-exact value the derivative that it should have, or none."""

import functools

import jax
from jax.custom_derivatives import SymbolicZero

from ascendjax._src.errors import AscendError


@jax.custom_jvp
def straight_through(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value`, with the derivatives of `surrogate` to every order.

    Compute `value` from `stop_gradient` of the inputs. Both have one shape and dtype. Under jit
    the surrogate costs nothing unless it is differentiated.
    """
    del surrogate
    return value


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1]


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
