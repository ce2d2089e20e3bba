"""Reads and writes the tensors of a case folder."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ascendjax._src.cases.case import FILE_NAME, INPUTS, Case, Tensor, format_case
from ascendjax._src.errors import AscendError
from ascendjax._src.files.read import Loaded, load
from ascendjax._src.files.write import check_writable, write_bytes
from ascendjax._src.formats.layouts import pack_fp4

_FILES = {name: f"rank{{rank}}/input/{name}_gm.bin" for name in INPUTS} | {
    "output": "rank{rank}/output/output.bin",
    "golden": "rank{rank}/output/golden.bin",
}


def describe_tensor(name: str, type_name: str, shape: tuple[int, ...]) -> Tensor:
    """One rank's tensor, in the place where the vendor's samples look for it."""
    packed = type_name == "float4_e2m1fn" and shape[-1] % 2 == 0
    return Tensor(_FILES[name], type_name, list(shape), layout="packed_fp4" if packed else None)


def check_free(folder: Path, case: Case, *, force: bool) -> None:
    """Refuses, before any work, a folder in which `write_folder` would overwrite a file."""
    check_writable(folder / FILE_NAME, force=force)
    for name in case.tensors.keys() - {"output"}:
        for rank in range(case.ranks):
            check_writable(folder / case.tensors[name].of_rank(rank).file, force=force)


def write_folder(
    folder: Path, case: Case, stacks: dict[str, np.ndarray], comment: str, *, force: bool
) -> None:
    """Writes each rank's tensors. case.toml comes last, so a folder that has one is whole."""
    check_free(folder, case, force=force)
    (folder / FILE_NAME).unlink(missing_ok=True)
    for name in _FILES.keys() - case.tensors.keys() if force else ():
        for rank in range(case.ranks):  # A kernel must not find an earlier case's bias or scales.
            (folder / _FILES[name].format(rank=rank)).unlink(missing_ok=True)
    for name, stack in stacks.items():
        tensor = case.tensors[name]
        for rank, array in enumerate(stack):
            stored = pack_fp4(array) if tensor.layout else array
            write_bytes(folder / tensor.of_rank(rank).file, stored.tobytes(), force=force)
    write_bytes(folder / FILE_NAME, format_case(case, comment).encode(), force=force)


def stored_bytes(folder: Path, case: Case) -> int:
    """About the size of all ranks' tensors, without reading any."""
    total = 0
    for tensor in case.tensors.values():
        path = folder / tensor.of_rank(0).file
        if path.is_file():  # A file with named tensors may hold every rank's.
            total += path.stat().st_size * (case.ranks if tensor.name is None else 1)
    return total


def read_inputs(folder: Path, case: Case) -> dict[str, Any]:
    """The keywords of `simulate` for a case."""
    operands: dict[str, Any] = {
        "target": case.target,
        "comm_mode": case.comm_mode,
        "transpose_x2": case.transpose_x2,
        "group_size": case.group_size,
        "output_dtype": case.tensors["output"].dtype,
    }
    for name in [name for name in INPUTS if name in case.tensors]:
        operands[name], type_name = _stack(folder, name, case.tensors[name], range(case.ranks))
        if name not in ("x1", "x2"):
            continue
        if operands[name].ndim != 3:
            raise AscendError(
                f"[{name}] gives each rank shape {operands[name].shape[1:]}; "
                "set its shape to one rank's matrix, such as [64, 256]."
            )
        if type_name == "uint8":
            raise AscendError(
                f'[{name}] holds uint8 codes; name their format, as in dtype = "hifloat8".'
            )
        operands[f"{name}_dtype"] = type_name
    return operands


def read_output(
    folder: Path, tensor: Tensor, ranks: int, m: int, n: int, rank: int | None
) -> np.ndarray:
    """The `(m, n)` output, or one rank's rows of it. One file for all ranks holds the whole."""
    share = m // ranks
    if rank is not None and not 0 <= rank < ranks:
        raise AscendError(f"rank is {rank}, but the case has ranks 0 to {ranks - 1}.")
    rows = share if tensor.per_rank else m
    if tensor.shape is not None and (np.prod(tensor.shape), tensor.shape[-1:]) != (rows * n, [n]):
        raise AscendError(
            f"shape in [output] is {tensor.shape}, but the inputs give [{rows}, {n}]."
        )
    shaped = dataclasses.replace(tensor, shape=[rows, n])
    if tensor.per_rank:
        return _stack(folder, "output", shaped, range(ranks) if rank is None else [rank])[
            0
        ].reshape(-1, n)
    whole = _read(folder, "output", shaped).array
    return whole if rank is None else whole[rank * share : (rank + 1) * share]


def _stack(
    folder: Path, name: str, tensor: Tensor, ranks: range | list[int]
) -> tuple[np.ndarray, str]:
    shards = [_read(folder, name, tensor.of_rank(rank)) for rank in ranks]
    kinds = {f"{shard.type} of shape {shard.array.shape}" for shard in shards}
    if len(kinds) > 1:
        raise AscendError(
            f"[{name}] must be alike on every rank, but is {' and '.join(sorted(kinds))}."
        )
    return np.stack([shard.array for shard in shards]), shards[0].type


def _read(folder: Path, name: str, tensor: Tensor) -> Loaded:
    try:
        path = folder / Path(tensor.file).expanduser()
        return load(
            path, dtype=tensor.dtype, shape=tensor.shape, name=tensor.name, layout=tensor.layout
        )
    except AscendError as error:
        raise AscendError(f"[{name}] {error}") from None
