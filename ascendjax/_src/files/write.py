"""Writes files atomically.

`write_bytes` writes one file, completely or not at all. `write_set` changes several files of a
folder together: either all of them change, or none.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from ascendjax._src.errors import AscendError


def write_bytes(path: str | os.PathLike[str], *parts: bytes | memoryview, force: bool) -> None:
    """Writes a file atomically, and creates its folder. A replaced file keeps its permissions."""
    check_writable(path, force=force)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_new(temporary, *parts, replaces=target)
            _move_into_place(temporary, target, force)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise _write_error(path, error) from None


def check_writable(path: str | os.PathLike[str], *, force: bool) -> None:
    """Raises the errors of `write_bytes` early, so that a command can stop before slow work."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise AscendError(f"{os.fspath(path)} is a folder or a device; give the path of a file.")
    if os.path.lexists(path) and not force:
        raise AscendError(f"{os.fspath(path)} exists; pass --force to overwrite it.")


def write_set(
    folder: Path,
    contents: Iterable[tuple[str, bytes | list[bytes | memoryview]]],
    *,
    remove: Sequence[str],
    force: bool,
) -> None:
    """Writes `(name, data)` pairs and removes other files. On failure, nothing is changed.

    `data` may be a list of parts. No old file is changed until all new data is on the disk. The
    last file of `contents` is the first to be moved away and the last to be put in place. So if
    that file exists, the set is complete, even after the process was killed.
    """
    try:
        # Each step registers how to undo it. An error or Ctrl-C undoes the steps in reverse order.
        with contextlib.ExitStack() as undo:
            _make_folder(folder, undo)
            staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
            new, old = staging / "new", staging / "old"
            # Unlike `new`, `old` is removed only while empty: it may hold the only copy of a file.
            undo.callback(_remove_if_empty, staging)
            undo.callback(shutil.rmtree, new, ignore_errors=True)

            names = []
            for name, data in contents:
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                parts = data if isinstance(data, list) else [data]
                _write_new(new / name, *parts, replaces=folder / name)
                names.append(name)

            check_set(folder, names, force=force)
            for name in [*reversed(names), *remove]:
                if os.path.lexists(folder / name):
                    _move(folder / name, old / name, undo)
            for name in names:
                _move(new / name, folder / name, undo)
            undo.pop_all()
    except OSError as error:
        raise _write_error(folder, error) from None
    shutil.rmtree(staging, ignore_errors=True)
    for name in remove:
        for parent in Path(name).parents[:-1]:
            _remove_if_empty(folder / parent)


def check_set(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Raises the errors of `write_set` early, so that a command can stop before slow work."""
    for name in names:
        if link := linked_parent(folder, name):
            raise AscendError(
                f"{link} is a symbolic link, and nothing is written through one. "
                "Remove the link, or choose another folder."
            )
        # If the file itself is a link, the link is replaced and its target is not changed.
        if not (force and (folder / name).is_symlink()):
            check_writable(folder / name, force=force)


def linked_parent(folder: Path, name: str) -> Path | None:
    """Returns the first folder between `folder` and a file that is a symbolic link, if any."""
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink():
            return folder / parent
    return None


def _write_new(path: Path, *parts: bytes | memoryview, replaces: Path) -> None:
    """Writes a new file with the permissions of `replaces`, if that exists, and syncs it."""
    with path.open("xb") as file:
        # Some file systems have no modes, and refuse to set one.
        with contextlib.suppress(OSError):
            shutil.copymode(replaces, path)
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def _write_error(path: str | os.PathLike[str], error: OSError) -> AscendError:
    """Returns the error for a write that the operating system did not allow."""
    # mkdir says "File exists" where a file stands in the place of a folder.
    reason = os.strerror(errno.ENOTDIR) if error.errno == errno.EEXIST else error.strerror
    return AscendError(f"{os.fspath(path)} cannot be written: {reason}.")


def _move_into_place(temporary: Path, target: Path, force: bool) -> None:
    """Moves a finished temporary file to its final path."""
    if not force:
        try:
            os.link(temporary, target)  # Unlike a rename, this fails if the file has just appeared.
            return
        except OSError:  # The file exists now, or this file system has no hard links.
            check_writable(target, force=False)
    os.replace(temporary, target)


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    _make_folder(target.parent, undo)
    os.replace(source, target)
    undo.callback(os.replace, target, source)


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for level in [*reversed(folder.parents), folder]:
        if not level.is_dir():
            level.mkdir()
            undo.callback(_remove_if_empty, level)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
