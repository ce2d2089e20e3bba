"""The schemes, as rows: how scales enter a product. `ascendjax.reference` has their formulas."""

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
    """One way to scale a product.

    Attributes:
        name: as reports give it.
        published_steps: from the accumulator to the result, in the published formula.
        scales_in_sum: whether the scales belong to the accumulator, and not to the steps.
        formula: the accumulator, plainly. It gives the gradient.
        kernel: the finished sum, fast and to the bit. Without one, the formula runs.
    """

    name: SchemeName
    published_steps: tuple[Step, ...]
    scales_in_sum: bool
    formula: Callable[[JaxOperand, JaxOperand], jax.Array]
    kernel: Kernel | None = None


def _sum_of_codes(x1: JaxOperand, x2: JaxOperand) -> jax.Array:
    """`x1 @ x2`, before any scale. The fast dot gives the value, which scale gradients need too."""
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
    """As `Operand.values`, but by multiplication, so that a float matrix has a gradient."""
    values = element_values(x.codes, x.element_type)
    if x.scale is None:
        return values
    code = MX.spread(x.scale, values.shape, x.k_axis)
    scaled = mx.times_power_of_two(values, code.astype(jnp.int32) - E8M0_BIAS)
    return jnp.where(code == E8M0_NAN, exact.NAN, scaled)


UNQUANTIZED = Scheme("unquantized", (Step.BIAS,), False, _sum_of_codes)
PER_TENSOR = Scheme("tensor", (Step.BIAS, Step.SCALES), False, _sum_of_codes)
PER_CHANNEL = Scheme("channel", (Step.BIAS, Step.SCALES), False, _sum_of_codes)
PER_BLOCK = Scheme("block", (Step.BIAS,), True, _sum_of_values, per_block.product)
MICROSCALED = Scheme("mx", (Step.BIAS,), True, _sum_of_mx_values, mx.product)
# Its x2 has been through the plan's weight steps, and so holds plain floats.
WEIGHT_ONLY = Scheme("weight_only", (Step.BIAS,), True, _sum_of_codes)

SCHEMES = {
    row.name: row
    for row in (UNQUANTIZED, PER_TENSOR, PER_CHANNEL, PER_BLOCK, MICROSCALED, WEIGHT_ONLY)
}


def scheme_of(*tilings: Tiling | None) -> Scheme:
    """The scheme of the operand whose scales are finest."""
    present = [tiling for tiling in tilings if tiling is not None]
    if not present:
        return UNQUANTIZED
    if any(tiling.powers_of_two for tiling in present):
        return MICROSCALED
    if any(tiling.varies_along_k for tiling in present):
        return PER_BLOCK
    return PER_TENSOR if all(tiling.per_tensor for tiling in present) else PER_CHANNEL
