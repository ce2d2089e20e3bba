"""The instructions, as data. Element types are those of the Ascend 950."""

import dataclasses

import jax.numpy as jnp

from ascendjax._src.vector.movement import Compute


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One instruction.

    Attributes:
        name: the public function's name.
        masked: element types of every form.
        count_only: further element types of the count form.
        compute: the result from the operands' bits.
    """

    name: str
    masked: tuple[str, ...]
    count_only: tuple[str, ...]
    compute: Compute


ANDS = Instruction("ands", ("int16", "uint16"), ("int64", "uint64"), jnp.bitwise_and)
