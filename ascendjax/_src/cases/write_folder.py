"""Writes a case folder, and decides what becomes of the files that were there."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ascendjax._src.cases.case import FILE_NAME, INPUTS, Case, Tensor, format_case, read_case
from ascendjax._src.errors import AscendError
from ascendjax._src.files.interpret import PACKED_TYPES
from ascendjax._src.files.write import check_set, linked_parent, write_set
from ascendjax._src.nibbles import pack_nibbles

# Where the vendor's samples look for each tensor.
_PLACES = {name: f"rank{{rank}}/input/{name}_gm.bin" for name in INPUTS} | {
    "output": "rank{rank}/output/output.bin",
    "golden": "rank{rank}/output/golden.bin",
}
_PACKED_LAYOUTS = {type_name: layout for layout, type_name in PACKED_TYPES.items()}


class Changes(NamedTuple):
    """What became of earlier files, by their paths inside the folder.

    Attributes:
        removed: those of the earlier case that the new one has no use for.
        replaced: those that were overwritten although no earlier case listed them, and links.
        kept: inputs that belong to neither case, which a kernel might take for the new one's.
    """

    removed: list[str]
    replaced: list[str]
    kept: list[str]


def describe_tensor(name: str, type_name: str, shape: tuple[int, ...]) -> Tensor:
    """One rank's tensor, in its usual place."""
    layout = _PACKED_LAYOUTS.get(type_name) if shape[-1] % 2 == 0 else None
    return Tensor(_PLACES[name], type_name, list(shape), layout=layout)


def check_free(folder: Path, case: Case, *, force: bool) -> None:
    """Refuses, before any work, a folder that `write_folder` would refuse."""
    check_set(folder, [FILE_NAME, *sorted(_generated_files(case))], force=force)


def write_folder(
    folder: Path, case: Case, stacks: Mapping[str, np.ndarray], comment: str, *, force: bool
) -> Changes:
    """Writes each rank's tensors and the case.toml, or on failure leaves the folder as it was."""

    def contents() -> Iterator[tuple[str, bytes]]:
        for name, stack in stacks.items():
            tensor = case.tensors[name]
            for rank, array in enumerate(stack):
                stored = pack_nibbles(array) if tensor.layout else array
                yield tensor.of_rank(rank).file, stored.tobytes()
        yield FILE_NAME, format_case(case, comment).encode()

    changes = _changes(folder, case)
    write_set(folder, contents(), remove=changes.removed, force=force)
    return changes


def _generated_files(case: Case) -> set[str]:
    """A case's inputs and goldens, where they are in their usual places.

    A case.toml may name any file, such as a checkpoint, and those are never ours to remove.
    Nor is a device's output.
    """
    return {
        tensor.of_rank(rank).file
        for name, tensor in case.tensors.items()
        if name != "output" and tensor.file == _PLACES[name]
        for rank in range(case.ranks)
    }


def _changes(folder: Path, case: Case) -> Changes:
    try:
        earlier = _generated_files(read_case(folder / FILE_NAME))
    except (AscendError, OSError):  # With no case.toml to say which files are its own, none are.
        earlier = set()
    new = _generated_files(case)
    removed = [
        name
        for name in sorted(earlier - new)
        if (folder / name).is_file() and not linked_parent(folder, name)
    ]
    replaced = [
        name
        for name in sorted(new)
        if (folder / name).is_symlink() or (name not in earlier and os.path.exists(folder / name))
    ]
    inputs = {path.relative_to(folder).as_posix() for path in folder.glob("rank*/input/*_gm.bin")}
    return Changes(removed, replaced, kept=sorted(inputs - new - set(removed)))
