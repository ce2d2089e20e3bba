"""Checks a call and reduces it to a static plan. The engine that runs it checks nothing."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.vector import scalars
from ascendjax._src.vector.addressing import Layout, Sweep, check_extent
from ascendjax._src.vector.masks import plan_sweep
from ascendjax._src.vector.params import BinaryConfig, check_type, layouts_of
from ascendjax._src.vector.table import Instruction


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static about a call. Layouts are dst's, then each vector source's."""

    instruction: Instruction
    dtype: np.dtype
    sweep: Sweep
    layouts: tuple[Layout, ...]


def split_sources(src0: Any, src1: Any, config: BinaryConfig) -> tuple[dict[str, Any], str, Any]:
    """Returns the vector source by name, then the scalar's name and value."""
    check_type("config", config, BinaryConfig)
    left, right = scalars.is_scalar(src0), scalars.is_scalar(src1)
    if left and right:
        raise AscendError("src0 and src1 are both scalars; one of them must be a flat tensor.")
    if left or (not right and config.scalar_tensor_index == 0):
        return {"src1": src1}, "src0", src0
    return {"src0": src0}, "src1", src1


def check_tensor(argument: str, tensor: Any) -> None:
    """Refuses anything but a flat array."""
    if not isinstance(tensor, np.ndarray | jax.Array):
        raise AscendError(
            f"{argument} is of type {type(tensor).__name__}; it must be a flat NumPy or JAX array, "
            "such as np.array(values, np.int16)."
        )
    if tensor.ndim != 1:
        raise AscendError(
            f"{argument} has shape {tensor.shape}; tensors are flat. "
            "Use reshape(-1), or batch with jax.vmap."
        )


def check_dtype(instruction: Instruction, dtype: np.dtype, counted: bool) -> None:
    """Refuses an element type that this form of the instruction lacks."""
    name, masked, extra = instruction.name, instruction.masked, instruction.count_only
    if dtype.name in masked or (counted and dtype.name in extra):
        return
    message = f"dst is {dtype}; {name} takes {one_of(masked)}, and with count also {one_of(extra)}."
    if dtype.name in extra:
        message += " Give count in place of the mask."
    elif dtype.name in ("int32", "uint32") and not jax.config.read("jax_enable_x64"):
        message += (
            " If this was 64-bit data, jit or another JAX call made it 32-bit, because x64 is off: "
            f"call {name} on the NumPy arrays outside jit, or enable x64."
        )
    raise AscendError(message)


def make_plan(
    instruction: Instruction,
    tensors: dict[str, Any],
    count: Any,
    mask: Any,
    repeat_time: Any,
    repeat_params: Any,
    hint: str,
) -> Plan:
    """Plans a call on `tensors`, dst first. `hint` ends the message about a source's overrun."""
    for argument, tensor in tensors.items():
        check_tensor(argument, tensor)
    dtype = tensors["dst"].dtype.newbyteorder("=")
    check_dtype(instruction, dtype, mask is None)
    sweep = plan_sweep(dtype, count, mask, repeat_time)
    layouts = tuple(Layout(*strides) for strides in layouts_of(repeat_params))
    if count is not None and set(layouts) != {Layout()}:
        raise AscendError(
            "count and strides are both given, but the count form takes consecutive elements. "
            "For strides, give mask and repeat_time."
        )
    for (argument, tensor), layout in zip(tensors.items(), layouts, strict=True):
        scalars.check_same_dtype(argument, tensor.dtype, dtype)
        verb, ending = ("writes", "") if argument == "dst" else ("reads", hint)
        check_extent(argument, len(tensor), sweep, layout, verb, ending)
    return Plan(instruction, dtype, sweep, layouts)
