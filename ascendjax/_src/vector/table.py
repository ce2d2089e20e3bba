"""The instructions, as data. Element types are those of the Ascend 950."""

import dataclasses

import jax.numpy as jnp

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.vector import arithmetic
from ascendjax._src.vector.movement import Compute


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One instruction.

    Attributes:
        name: the public function's name.
        masked: element types of every form.
        count_only: further element types of the count form.
        compute: `(mode, *vector bits, scalar bits) -> bits`. Those that take the scalar on either
            side commute, so it always comes last.
        formula: the same on floats, whose derivatives the instruction has.
        bitwise: each bit of the result depends on that bit alone, so elements may be split.
        shifts: the scalar is a number of bits, not an element.
        accumulates: element types for which src1 may be what an earlier repeat wrote.
        only_950: A2 and A3 lack the instruction.
    """

    name: str
    masked: tuple[str, ...]
    count_only: tuple[str, ...]
    compute: Compute
    formula: Compute | None = None
    bitwise: bool = False
    shifts: bool = False
    accumulates: tuple[str, ...] = ()
    only_950: bool = False

    def check_dtype(self, argument: str, dtype: str, counted: bool, hint: str = "") -> None:
        """Refuses an element type that the count form, or else the masked forms, lack."""
        if dtype not in self.masked + (self.count_only if counted else ()):
            fix = " Give count in place of the mask." if dtype in self.count_only else ""
            raise AscendError(
                f"{argument} is {dtype}; {self.name} takes {one_of(self.masked)}, and with count "
                f"also {one_of(self.count_only)}.{fix}{hint}"
            )


_8, _16, _32, _64 = ((f"int{bits}", f"uint{bits}") for bits in (8, 16, 32, 64))
_SIGNED = ("int16", "int32", *WIDE_FLOATS)
_ALL = _16 + _32 + WIDE_FLOATS

ANDS = Instruction("ands", _16, _64, lambda mode, x, s: x & s, bitwise=True, only_950=True)
ORS = Instruction("ors", _16, _64, lambda mode, x, s: x | s, bitwise=True, only_950=True)
ADDS = Instruction("adds", _SIGNED, _8 + _64, arithmetic.add, jnp.add)
MULS = Instruction("muls", _SIGNED, _64, arithmetic.multiply, jnp.multiply)
SHIFT_RIGHT = Instruction("shift_right", _16 + _32, _8 + _64, arithmetic.shift_right, shifts=True)
DUPLICATE = Instruction("duplicate", _ALL, _8 + _64, lambda mode, s: s, lambda s: s, bitwise=True)
ADD = Instruction(
    "add", _ALL, _8 + _64, arithmetic.add, jnp.add, accumulates=("float16", "float32", "int32")
)
