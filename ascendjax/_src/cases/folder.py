"""Reads and writes the tensors of a case folder.

The functions for `verify` come first, and read the inputs and the output. Those for `gen` follow:
they write a case, and decide what happens to the files of an earlier case.
"""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ascendjax._src.cases.case import FILE_NAME, INPUTS, Case, Tensor, format_case, read_case
from ascendjax._src.errors import AscendError
from ascendjax._src.files.interpret import PACKED_TYPES
from ascendjax._src.files.limits import check_fits
from ascendjax._src.files.read import FileTensor, read_file_tensor
from ascendjax._src.files.write import check_set, linked_parent, write_set
from ascendjax._src.formats.table import values_of
from ascendjax._src.nibbles import pack_nibbles
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.operators import Operator, get_operator
from ascendjax._src.ops.plan import Plan, plan_call

# Verifying keeps about this many copies of the tensors in memory.
_COPIES_IN_MEMORY = 3

# Where the vendor's samples look for each tensor.
_DEFAULT_PATHS = {name: f"rank{{rank}}/input/{name}_gm.bin" for name in INPUTS} | {
    "output": "rank{rank}/output/output.bin",
    "golden": "rank{rank}/output/golden.bin",
}
_PACKED_LAYOUTS = {type_name: layout for layout, type_name in PACKED_TYPES.items()}


class Changes(NamedTuple):
    """What happened to earlier files. Paths are relative to the folder.

    Attributes:
        removed: files of the earlier case that the new case does not use.
        replaced: links, and files that were overwritten although no earlier case listed them.
        kept: inputs that belong to neither case. A kernel might read them by mistake.
    """

    removed: list[str]
    replaced: list[str]
    kept: list[str]


def check_case_fits(folder: Path, case: Case) -> None:
    """Raises an error if a case's files are too large for the memory. It reads none of them."""
    total = 0
    for name, tensor in case.tensors.items():
        path = _path(folder, tensor.of_rank(0))
        # A named tensor may be a small part of its file, so `_read_stack` checks those.
        if name != "golden" and tensor.name is None and path.is_file():
            read_once = name == "output" and not tensor.per_rank
            total += path.stat().st_size * (1 if read_once else case.ranks)
    check_fits(_COPIES_IN_MEMORY * total)


def read_inputs(folder: Path, case: Case) -> tuple[Plan, Inputs[jax.Array], dict[str, str]]:
    """Reads a case's inputs and plans its call.

    It also returns a caveat for each input whose text file has lost information.
    """
    caveats = {}
    operator = get_operator(case.operator)
    operands: dict[str, Any] = {
        "target": case.target,
        "comm_mode": case.comm_mode,
        "transpose_x2": case.transpose_x2,
        "group_size": case.group_size,
        "group_list_type": case.group_list_type,
        "output_dtype": case.tensors["output"].dtype,
    }
    for name in [name for name in INPUTS if name in case.tensors]:
        found = _read_stack(folder, name, case.tensors[name], range(case.ranks))
        stack, type_name = found.array, found.type
        if found.caveat:
            caveats[name] = found.caveat
            _check_not_printed_as_zero(name, found)
        operands[name] = stack if operator.has_ranks else stack[0]
        if name not in ("x1", "x2"):
            continue
        _check_axes(operator, name, stack.shape[1:])
        if type_name == "uint8":
            raise AscendError(
                f'[{name}] holds uint8 codes; name their format, as in dtype = "hifloat8".'
            )
        operands[f"{name}_dtype"] = type_name
    return *plan_call(operator, normalize_scales=True, **operands), caveats


def read_output(folder: Path, tensor: Tensor, plan: Plan, rank: int | None) -> FileTensor:
    """Reads the outputs of all ranks joined along the rows, or the output of one rank.

    A single file holds the whole output. If `rank` is given, it may hold only that rank's output
    instead. After an AllReduce, it may hold one copy of the sum that every rank has.
    """
    ranks, rows_per_rank, n = plan.ranks, plan.output_rows, plan.n
    if rank is not None and not 0 <= rank < ranks:
        raise AscendError(f"rank is {rank}, but the case has ranks 0 to {ranks - 1}.")
    rows = rows_per_rank if tensor.per_rank else ranks * rows_per_rank
    sizes = (rows * n, rows_per_rank * n) if plan.operator.all_reduces else (rows * n,)
    if tensor.shape is not None and (
        math.prod(tensor.shape) not in sizes or tensor.shape[-1:] != [n]
    ):
        expected = list(plan.output_shape) if rows_per_rank * n in sizes else [rows, n]
        raise AscendError(f"shape in [output] is {tensor.shape}, but the inputs give {expected}.")
    shard, whole = (
        dataclasses.replace(tensor, shape=[m, n]) for m in (rows_per_rank, ranks * rows_per_rank)
    )
    if tensor.per_rank:
        wanted = range(ranks) if rank is None else [rank]
        shards = _read_stack(folder, "output", shard, wanted)
        return shards._replace(array=shards.array.reshape(len(wanted) * rows_per_rank, n))
    if rank is None and not plan.operator.all_reduces:
        try:
            return _read_tensor(folder, "output", whole)
        except AscendError as error:
            if _read_if_it_fits(folder, shard) is None:
                raise
            raise AscendError(f"{error} If it is one rank's output, give --rank.") from None
    try:
        return _read_tensor(folder, "output", shard)
    except AscendError:
        if (joined := _read_if_it_fits(folder, whole)) is None:
            raise
        return joined if rank is None else joined._replace(array=joined.array[plan.rows_of(rank)])


def cannot_judge_error(caveats: Mapping[str, str], finding: str) -> AscendError:
    """Returns the error for a verdict that may be caused by the limited precision of text files."""
    losses = " ".join(f"[{name}] {caveat}" for name, caveat in caveats.items())
    return AscendError(
        f"The output cannot be judged. {losses} {finding} Give the values as the device held "
        "them: in a .bin or .npy file, or as text with all their digits and a dtype."
    )


def describe_tensor(name: str, type_name: str, shape: tuple[int, ...]) -> Tensor:
    """Describes one rank's tensor, at its default path."""
    layout = _PACKED_LAYOUTS.get(type_name) if shape[-1] % 2 == 0 else None
    return Tensor(_DEFAULT_PATHS[name], type_name, list(shape), layout=layout)


def check_folder_writable(folder: Path, case: Case, *, force: bool) -> None:
    """Raises the errors of `write_folder` early, before any work is done."""
    check_set(folder, [FILE_NAME, *sorted(_generated_files(case))], force=force)


def write_folder(
    folder: Path, case: Case, stacks: Mapping[str, np.ndarray], comment: str, *, force: bool
) -> Changes:
    """Writes each rank's tensors and the case.toml. On failure, the folder is not changed."""

    def contents() -> Iterator[tuple[str, bytes]]:
        for name, stack in stacks.items():
            tensor = case.tensors[name]
            for rank, array in enumerate(stack):
                stored = pack_nibbles(array) if tensor.layout else array
                yield tensor.of_rank(rank).file, stored.tobytes()
        yield FILE_NAME, format_case(case, comment).encode()

    changes = _find_changes(folder, case)
    write_set(folder, contents(), remove=changes.removed, force=force)
    return changes


def _check_not_printed_as_zero(name: str, found: FileTensor) -> None:
    """Rejects small inputs that may have been printed as zero. An output of zeros would pass."""
    is_zero = np.abs(values_of(found.array, found.type)) <= 2.0**-127  # E8M0 has no zero.
    is_scale, is_matrix = name in ("x1_scale", "x2_scale"), name in ("x1", "x2")
    if found.uncertainty and ((is_scale and is_zero.any()) or (is_matrix and is_zero.all())):
        raise cannot_judge_error({name: str(found.caveat)}, "Values that read as 0 may not be 0.")


def _check_axes(operator: Operator, name: str, shape: tuple[int, ...]) -> None:
    if operator.has_experts and name == "x2":
        if len(shape) != 3:
            raise AscendError(
                f"[x2] has shape {shape}; set its shape to the experts' matrices, such as "
                "[8, 64, 256]."
            )
    elif len(shape) < 2 or (len(shape) > 2 and not operator.has_batch_axes):
        raise AscendError(
            f"[{name}] gives each rank shape {shape}; "
            "set its shape to one rank's matrix, such as [64, 256]."
        )


def _read_if_it_fits(folder: Path, tensor: Tensor) -> FileTensor | None:
    try:
        return _read_tensor(folder, "output", tensor)
    except AscendError:
        return None


def _read_stack(folder: Path, name: str, tensor: Tensor, ranks: Sequence[int]) -> FileTensor:
    """Stacks these ranks' tensors on a new first axis, with the caveat of the least certain one."""
    first = least_certain = _read_tensor(folder, name, tensor.of_rank(ranks[0]))
    check_fits(_COPIES_IN_MEMORY * len(ranks) * first.array.nbytes)
    stack = np.empty((len(ranks), *first.array.shape), first.array.dtype)
    for index, rank in enumerate(ranks):
        is_new = index > 0 and tensor.per_rank
        shard = _read_tensor(folder, name, tensor.of_rank(rank)) if is_new else first
        if (shard.type, shard.array.shape) != (first.type, first.array.shape):
            raise AscendError(
                f"[{name}] must have the same dtype and shape on every rank, but is "
                f"{first.type} of shape {first.array.shape} on rank {ranks[0]} and "
                f"{shard.type} of shape {shard.array.shape} on rank {rank}."
            )
        stack[index] = shard.array
        if shard.caveat and shard.uncertainty >= least_certain.uncertainty:
            least_certain = shard
    return least_certain._replace(array=stack)


def _read_tensor(folder: Path, name: str, tensor: Tensor) -> FileTensor:
    try:
        return read_file_tensor(
            _path(folder, tensor),
            dtype=tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            layout=tensor.layout,
        )
    except AscendError as error:
        raise AscendError(f"[{name}] {error}") from None


def _path(folder: Path, tensor: Tensor) -> Path:
    return folder / os.path.expanduser(tensor.file)


def _generated_files(case: Case) -> set[str]:
    """Returns the paths of a case's inputs and goldens that are at their default paths.

    Only these files may be removed. A case.toml can name any file, such as a checkpoint, and
    neither those files nor a device's output may be removed.
    """
    return {
        tensor.of_rank(rank).file
        for name, tensor in case.tensors.items()
        if name != "output" and tensor.file == _DEFAULT_PATHS[name]
        for rank in range(case.ranks)
    }


def _find_changes(folder: Path, case: Case) -> Changes:
    """Finds the existing files that writing this case would remove, replace or leave."""
    try:
        earlier = _generated_files(read_case(folder / FILE_NAME))
    except (AscendError, OSError):  # Without a readable case.toml, no file may be removed.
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
