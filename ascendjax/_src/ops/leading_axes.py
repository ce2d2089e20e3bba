"""The axes that stand before one product's own: of ranks, of experts, or of a batch."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from ascendjax._src.errors import AscendError
from ascendjax._src.quantization.array import E8M0_DTYPES
from ascendjax._src.quantization.operand import Operand
from ascendjax._src.quantization.tiling import Shape

if TYPE_CHECKING:
    from ascendjax._src.ops.call import Inputs

_OF_EACH_EXPERT = ("x2", "x2_scale", "x2_offset", "bias")


class LeadingAxes(NamedTuple):
    """Their shape, and how many of them each argument has. One that is not listed has none."""

    shape: Shape
    counts: dict[str, int]


def rank_axis(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """Every array has one axis for the ranks."""
    shape, arrays = inputs.x1.codes.shape, inputs.by_name()
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x1 has shape {shape}, but here it is (ranks, m, k). Use split_k to shard whole "
            "matrices. The operator for one card is matmul, and for one partial quant_matmul."
        )
    ranks = shape[0]
    for name, x in arrays.items():
        if x.shape[:1] != (ranks,):
            raise AscendError(
                f"{name} has shape {x.shape}, but every array needs a leading axis of {ranks} "
                f"ranks, as x1 has. To give all ranks one value, use np.stack([{name}] * {ranks})."
            )
    return LeadingAxes((ranks,), dict.fromkeys(arrays, 1))


def expert_axis(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """x2, and all that goes with it, has one axis for the experts."""
    shape = inputs.x2.codes.shape
    if len(shape) != 3 or shape[0] == 0:
        raise AscendError(
            f"x2 has shape {shape}, but here it is (experts, k, n). For one weight, use matmul."
        )
    experts = shape[0]
    for name, x in inputs.by_name().items():
        if name in _OF_EACH_EXPERT and x.shape[:1] != (experts,):
            raise AscendError(
                f"{name} has shape {x.shape}, but it needs a leading axis of {experts} experts, as "
                "x2 has. Each expert has its own; to quantize each per tensor, vmap over quantize."
            )
    return LeadingAxes((experts,), dict.fromkeys(_OF_EACH_EXPERT, 1))


def batch_axes(inputs: "Inputs[jax.Array]") -> LeadingAxes:
    """The matrices' leading axes broadcast. A scale or a bias may have them too, or serve all."""
    x1, x2, bias = inputs.x1, inputs.x2, inputs.bias
    try:
        batch = np.broadcast_shapes(x1.codes.shape[:-2], x2.codes.shape[:-2])
    except ValueError:
        raise AscendError(
            f"x1 is {x1.codes.shape} and x2 is {x2.codes.shape}, whose batch axes do not broadcast."
        ) from None
    if not batch:
        return LeadingAxes((), {})
    counts = {
        "x1": max(x1.codes.ndim - 2, 0),
        "x2": max(x2.codes.ndim - 2, 0),
        "x1_scale": _batch_axes_of_scale("x1", x1),
        "x2_scale": _batch_axes_of_scale("x2", x2),
        "x2_offset": _batch_axes_of_scale("x2", x2),
        "bias": 0 if bias is None else max(bias.ndim - 2, 0),
    }
    for name, x in inputs.by_name().items():
        own = x.shape[: counts[name]]
        fits = all(size in (1, whole) for size, whole in zip(own[::-1], batch[::-1], strict=False))
        if not fits or len(own) > len(batch):
            raise AscendError(
                f"{name} has shape {x.shape}, whose leading axes {own} do not broadcast to the "
                f"batch, {batch}. Give it those axes, or none."
            )
    return LeadingAxes(batch, counts)


def _batch_axes_of_scale(name: str, x: Operand[jax.Array]) -> int:
    own = x.codes.ndim - 2
    if x.scale is None or own <= 0:
        return 0
    if x.tiling is None or not x.tiling.per_tensor:
        return max(x.scale.ndim - (3 if x.scale.dtype.name in E8M0_DTYPES else 2), 0)
    stacked = min(x.scale.ndim - 1, own)
    if 0 < stacked < own:
        raise AscendError(
            f"{name} is {x.codes.shape} with per-tensor scales {x.scale.shape}, which cover only "
            "some of its batch axes. Map matmul over those with vmap."
        )
    return stacked
