"""Ascend's masked, strided vector instructions, on plain arrays or in a unified buffer."""

from ascendjax._src.vector.buffer import LocalTensor, UnifiedBuffer
from ascendjax._src.vector.instructions import add, adds, ands, duplicate, muls, ors, shift_right
from ascendjax._src.vector.params import (
    BinaryConfig,
    BinaryRepeatParams,
    MaskRegister,
    UnaryRepeatParams,
)

__all__ = [
    "BinaryConfig",
    "BinaryRepeatParams",
    "LocalTensor",
    "MaskRegister",
    "UnaryRepeatParams",
    "UnifiedBuffer",
    "add",
    "adds",
    "ands",
    "duplicate",
    "muls",
    "ors",
    "shift_right",
]
