"""The chips, by name."""

from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.targets.reduce_scatter import ALL_GATHER, REDUCE_SCATTER
from ascendjax._src.targets.rows import UNKNOWN_CHIP, Support, Target

# For each operator, the chips that have it.
_OPERATORS = {
    "matmul_reduce_scatter": REDUCE_SCATTER,
    "quant_matmul": REDUCE_SCATTER,
    "all_gather_matmul": ALL_GATHER,
}


def _operators_of(chip: str) -> dict[str, Support]:
    return {name: chips[chip] for name, chips in _OPERATORS.items() if chip in chips}


TARGETS = {
    "A2": Target(
        "A2", _operators_of("A2"), 192 * 1024, empty_amax_out=True, quantizes_by_reciprocal=True
    ),
    "A3": Target(
        "A3", _operators_of("A3"), 192 * 1024, empty_amax_out=True, quantizes_by_reciprocal=True
    ),
    "950": Target("950", _operators_of("950"), 248 * 1024),
}


def get_target(name: object) -> Target:
    """Looks a chip up by name, in any letter case."""
    if isinstance(name, str | int) and str(name).upper() in TARGETS:
        return TARGETS[str(name).upper()]
    raise AscendError(f"target is {name!r}; use {one_of(map(repr, TARGETS))}.", UNKNOWN_CHIP)


def check_comm_mode_type(comm_mode: object) -> None:
    """Refuses what is not a name. Which names exist depends on the chip."""
    if not isinstance(comm_mode, str | None):
        raise AscendError(f'comm_mode is {comm_mode!r}; pass a name such as "aiv".')
