"""The `.index.json` of a checkpoint in several safetensors files."""

import contextlib
import functools
import json
from pathlib import Path

from ascendjax._src.errors import AscendError
from ascendjax._src.files import safetensors_file
from ascendjax._src.files.stored import Contents, Stored, damaged


def safetensors_index_contents(text: str, folder: Path, opened: contextlib.ExitStack) -> Contents:
    """Lists the tensors of all shards. Only the shard of the chosen one need be there."""
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not valid JSON ({error})") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
        raise AscendError(
            'it is JSON, but has no "weight_map" from tensors to files. '
            "Name the checkpoint's .safetensors.index.json, or one of its .safetensors files."
        )
    return {
        name: functools.partial(_indexed_tensor, folder, shard, name, opened)
        for name, shard in shards.items()
    }


def _indexed_tensor(folder: Path, shard: str, name: str, opened: contextlib.ExitStack) -> Stored:
    where = f"it puts {name!r} in {shard!r}"
    if Path(shard).is_absolute() or ".." in Path(shard).parts:
        raise AscendError(f"{where}, outside its folder. Name that file itself.")
    if not (folder / shard).is_file():
        raise AscendError(f"{where}, which is not beside it. Fetch that file too.")
    try:
        found = safetensors_file.safetensors_contents(
            opened.enter_context((folder / shard).open("rb"))
        )
    except AscendError as error:
        raise AscendError(f"{where}, but {error}") from None
    if name not in found:
        raise AscendError(f"{where}, which has no such tensor. They are of different checkpoints.")
    return found[name]()
