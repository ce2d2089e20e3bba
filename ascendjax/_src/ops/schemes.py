"""Table of quantization schemes. A scheme says how the scales enter a product.

`ascendjax.reference` has the formula of each scheme.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ascendjax._src import exact
from ascendjax._src.formats.codecs import element_values
from ascendjax._src.formats.table import E8M0_BIAS, E8M0_NAN
from ascendjax._src.gradients import straight_through
from ascendjax._src.kernels import dot, mx, per_block
from ascendjax._src.kernels.floats import float_dot
from ascendjax._src.quantization.operand import JaxOperand
from ascendjax._src.quantization.tiling import MX, Tiling
from ascendjax._src.targets.schema import SchemeName, Step

Kernel = Callable[[JaxOperand, JaxOperand, jax.Array | None, dot.Finish], jax.Array]


class Scheme(NamedTuple):
    """One way in which scales enter a product.

    Attributes:
        name: the name that reports show.
        published_steps: the operations from the accumulator to the result in the published formula.
        scales_in_sum: whether the scales are applied inside the sum over k, and not by the steps.
        formula: computes the accumulator in a simple way. It provides the gradient.
        kernel: computes the result quickly and bit-exactly. If there is none, the formula is used.
    """

    name: SchemeName
    published_steps: tuple[Step, ...]
    scales_in_sum: bool
    formula: Callable[[JaxOperand, JaxOperand], jax.Array]
    kernel: Kernel | None = None


def _sum_of_codes(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    """Computes `x1 @ x2` without scales. The value is exact, as the scales' gradients use it."""
    a, b = (element_values(x.codes, x.element_type) for x in (x1, x2.k_first()))
    plain = float_dot(a, b)
    if 0 in (x1.lines, x1.k, x2.lines):
        return plain
    return straight_through(dot.product(*lax.stop_gradient((x1, x2))), plain)


def _sum_of_values(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    return float_dot(x1.values(), x2.k_first().values())


def _sum_of_mx_values(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    return float_dot(_mx_values(x1), _mx_values(x2.k_first()))


def _mx_values(x: JaxOperand) -> jax.Array:
    """Dequantizes as `Operand.values` does, but multiplies, so a float matrix has a gradient."""
    values = element_values(x.codes, x.element_type)
    if x.scale is None:
        return values
    code = MX.spread(x.scale, values.shape, x.k_axis)
    scaled = mx.times_power_of_two(values, code.astype(jnp.int32) - E8M0_BIAS)
    return exact.where(code == E8M0_NAN, exact.NAN, scaled)


UNQUANTIZED = Scheme("unquantized", (Step.BIAS,), False, _sum_of_codes)
PER_TENSOR = Scheme("tensor", (Step.BIAS, Step.SCALES), False, _sum_of_codes)
PER_CHANNEL = Scheme("channel", (Step.BIAS, Step.SCALES), False, _sum_of_codes)
PER_BLOCK = Scheme("block", (Step.BIAS,), True, _sum_of_values, per_block.product)
MX_SCHEME = Scheme("mx", (Step.BIAS,), True, _sum_of_mx_values, mx.product)
# The plan's weight steps have dequantized x2 before this scheme's formula runs.
WEIGHT_ONLY = Scheme("weight_only", (Step.BIAS,), True, _sum_of_codes)
# `ops.int4` computes the value. It needs no formula for the gradient, as words have none.
INT4 = Scheme("int4", (), True, _sum_of_values)

SCHEMES = {
    scheme.name: scheme
    for scheme in (UNQUANTIZED, PER_TENSOR, PER_CHANNEL, PER_BLOCK, MX_SCHEME, WEIGHT_ONLY, INT4)
}


def scheme_of(*tilings: Tiling | None) -> Scheme:
    """Returns the scheme of the operand that has the finest scales."""
    present = [tiling for tiling in tilings if tiling is not None]
    if not present:
        return UNQUANTIZED
    if any(tiling.powers_of_two for tiling in present):
        return MX_SCHEME
    if any(tiling.varies_along_k for tiling in present):
        return PER_BLOCK
    return PER_TENSOR if all(tiling.per_tensor for tiling in present) else PER_CHANNEL
