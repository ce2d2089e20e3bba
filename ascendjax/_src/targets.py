"""The chips, as data."""

import dataclasses

from ascendjax._src.errors import AscendError


@dataclasses.dataclass(frozen=True)
class Target:
    """One chip."""

    name: str
    unified_buffer_bytes: int


TARGETS = {
    row.name: row
    for row in (Target("A2", 192 * 1024), Target("A3", 192 * 1024), Target("950", 248 * 1024))
}


def get_target(name: str) -> Target:
    """Looks a chip up by name."""
    if name not in TARGETS:
        raise AscendError(f"target is {name!r}; use 'A2', 'A3' or '950'.", 561000)
    return TARGETS[name]
