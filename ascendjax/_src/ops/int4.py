"""The int4 scheme: integer W4A8, and grouped W4A4.

The matrix unit multiplies only int4 by int4. So W4A8 splits each int8 x into two digits, with
`x = 16 * high + low + 8`, and the bias is the correction for the 8: `8 * sum(x2 * scale)` over k.
The integer sum of each group along k is scaled, and the groups are added in ascending order.

`product` runs on JAX arrays for the operators, and on NumPy arrays for `verify`.
"""

from collections.abc import Callable

import numpy as np

from ascendjax._src.arguments import AnyArray
from ascendjax._src.ops.plan import Plan
from ascendjax._src.ops.terms import Arithmetic, Terms, saturate
from ascendjax._src.targets.schema import Int4Kernel

# A function of the total so far, one group's integer sums in float32, and that group's scales.
AddGroup = Callable[[AnyArray, AnyArray, AnyArray], AnyArray]


def product(
    plan: Plan,
    x: AnyArray,
    terms: Terms[AnyArray],
    sum_groups: Callable[[AnyArray, AddGroup[AnyArray]], AnyArray],
    arithmetic: Arithmetic[AnyArray],
) -> AnyArray:
    """Returns the float32 result, before it is rounded to the output dtype.

    Args:
        x: the `(m, k)` codes of x1, as int8.
        terms: the bias, x1's scale and x2's zero point, which is minus the offset.
        sum_groups: multiplies int8 rows by each group of x2, and adds the groups, starting at -0.
    """
    kernel, settle, xp = plan.int4_kernel, arithmetic.finalize, x.__array_namespace__()

    def add_group(total: AnyArray, sums: AnyArray, scale: AnyArray) -> AnyArray:
        if kernel is Int4Kernel.PUBLISHED:
            return total + settle(sums * arithmetic.truncate(scale))
        if kernel is Int4Kernel.DIGITS_FLOAT32:
            return total + settle(arithmetic.round_to(sums, np.float16) * scale)
        if kernel is Int4Kernel.UNSPLIT and plan.k_block >= plan.k:
            is_bfloat16 = plan.output_dtype.name == "bfloat16"
            return settle(sums * (_floor_to_bfloat16(scale) if is_bfloat16 else scale))
        scale = arithmetic.truncate(scale)
        term = saturate(settle(sums * scale), scale, plan.saturates_at)
        return arithmetic.round_to(total + arithmetic.round_to(term, np.float16), np.float16)

    if terms.bias is None or kernel is Int4Kernel.UNSPLIT:
        y = sum_groups(x, add_group)
    else:
        both = sum_groups(xp.concatenate([x >> 4, (x & 15) - 8]), add_group)
        y = arithmetic.add(settle(both[: len(x)] * 16 + both[len(x) :]), terms.bias)
    if terms.zero_point is not None:
        row_sums = x.sum(axis=1, keepdims=True, dtype=np.int32).astype(np.float32)
        y = settle(y) - settle(row_sums * terms.zero_point)
    return y if terms.x1_scale is None else settle(settle(y) * terms.x1_scale)


def _floor_to_bfloat16(x: AnyArray) -> AnyArray:
    """Rounds float32 toward -Inf, to the precision of bfloat16."""
    bits = x.view(np.int32)
    return ((bits + (bits >> 31 & 0xFFFF)) & -0x10000).view(np.float32)
