"""Table of chips, and the lookup of a chip by name."""

import re

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.targets.all_reduce import ALL_REDUCE
from ascendjax._src.targets.grouped import GROUPED
from ascendjax._src.targets.one_card import MATMUL
from ascendjax._src.targets.reduce_scatter import ALL_GATHER, REDUCE_SCATTER
from ascendjax._src.targets.schema import UNKNOWN_CHIP, Support, Target

# For each operator, the chips that have it.
_OPERATORS = {
    "matmul_reduce_scatter": REDUCE_SCATTER,
    "quant_matmul": REDUCE_SCATTER,
    "all_gather_matmul": ALL_GATHER,
    "matmul_all_reduce": ALL_REDUCE,
    "matmul": MATMUL,
    "grouped_matmul": GROUPED,
}


def _operators_of(chip: str) -> dict[str, Support]:
    return {name: chips[chip] for name, chips in _OPERATORS.items() if chip in chips}


def _a2_family(chip: str) -> Target:
    return Target(
        chip,
        _operators_of(chip),
        192 * 1024,
        empty_amax_out=True,
        quantizes_by_reciprocal=True,
        saturation_is_assumed=True,
    )


TARGETS = {
    "A2": _a2_family("A2"),
    "A3": _a2_family("A3"),
    "950": Target("950", _operators_of("950"), 248 * 1024),
}
# The vendor's names for each chip and its models, such as 910B3, 910_9391 and 950PR, in upper case
# and without separators. 910_95 is the 950's earlier name.
_VENDOR_NAMES = {
    "A2": r"910B([1-4]C?|41)?",
    "A3": r"910C|91093(\d\d)?",
    "950": r"950(PR|DT)(\d\w{3})?|91095(\d\w)?",
}


def get_target(name: object) -> Target:
    """Returns the chip that has this name or vendor's name, in any letter case."""
    if isinstance(name, str | int):
        word = re.sub(r"^\s*(ASCEND|ATLAS)|[\s_-]", "", str(name).upper())
        if word in TARGETS:
            return TARGETS[word]
        for chip, pattern in _VENDOR_NAMES.items():
            if re.fullmatch(pattern, word):
                return TARGETS[chip]
    raise AscendError(f"target is {name!r}; use {one_of(map(repr, TARGETS))}.", UNKNOWN_CHIP)


def check_comm_mode_type(comm_mode: object) -> None:
    """Refuses a comm_mode that is not a string. Which names exist depends on the chip."""
    if not isinstance(comm_mode, str | None):
        raise AscendError(f'comm_mode is {comm_mode!r}; pass a name such as "aiv".')
