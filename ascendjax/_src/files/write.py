"""Writes files whole or not at all.

Changes several files of a folder together: all of them, or none.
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


def check_writable(path: str | os.PathLike[str], *, force: bool) -> None:
    """Refuses what `write_bytes` would, so that a command can stop before its long work."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise AscendError(f"{os.fspath(path)} is a folder or a device; name a file.")
    if os.path.lexists(path) and not force:
        raise AscendError(f"{os.fspath(path)} exists; pass --force to overwrite it.")


def write_bytes(path: str | os.PathLike[str], *parts: bytes | memoryview, force: bool) -> None:
    """Writes a file atomically, making its folder if need be. A replaced file keeps its mode."""
    check_writable(path, force=force)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_new(draft, *parts, replaces=target)
            _publish(draft, target, force)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_new(path: Path, *parts: bytes | memoryview, replaces: Path) -> None:
    """Writes a new file with the mode of any that it replaces, and waits for the disk."""
    with path.open("xb") as file:
        # Some file systems have no modes, and refuse to set one.
        with contextlib.suppress(OSError):
            shutil.copymode(replaces, path)
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def cannot_write(path: str | os.PathLike[str], error: OSError) -> AscendError:
    """The refusal of a write that the system did not allow."""
    # mkdir says "File exists" where a file stands in the place of a folder.
    reason = os.strerror(errno.ENOTDIR) if error.errno == errno.EEXIST else error.strerror
    return AscendError(f"{os.fspath(path)} cannot be written: {reason}.")


def _publish(draft: Path, target: Path, force: bool) -> None:
    if not force:
        try:
            os.link(draft, target)  # Unlike a rename, this fails if the file has just appeared.
            return
        except OSError:  # It has, or this file system has no hard links.
            check_writable(target, force=False)
    os.replace(draft, target)


def linked_parent(folder: Path, name: str) -> Path | None:
    """The first symbolic link on the way from `folder` to a file, which may lead anywhere."""
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink():
            return folder / parent
    return None


def check_set(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Refuses what `write_set` would, so that a command can stop before its long work."""
    for name in names:
        if link := linked_parent(folder, name):
            raise AscendError(
                f"{link} is a symbolic link, and nothing is written through one. "
                "Remove the link, or choose another folder."
            )
        # A link in a file's own place is replaced like a file, wherever it points.
        if not (force and (folder / name).is_symlink()):
            check_writable(folder / name, force=force)


def write_set(
    folder: Path, contents: Iterable[tuple[str, bytes]], *, remove: Sequence[str], force: bool
) -> None:
    """Writes `(name, data)` pairs and removes other files. On failure the folder is as it was.

    Nothing old is touched until all new data is on the disk. The last file of `contents` is the
    first to go and the last to arrive, so even if the process is killed it marks a whole set.
    """
    try:
        # Each step registers its own undoing, which an error or Ctrl-C runs in reverse order.
        with contextlib.ExitStack() as undo:
            _make_folder(folder, undo)
            staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
            new, old = staging / "new", staging / "old"
            # Unlike `new`, `old` is removed only while empty: it may hold the one copy of a file.
            undo.callback(_remove_if_empty, staging)
            undo.callback(shutil.rmtree, new, ignore_errors=True)

            names = []
            for name, data in contents:
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                write_new(new / name, data, replaces=folder / name)
                names.append(name)

            check_set(folder, names, force=force)
            for name in [*reversed(names), *remove]:
                if os.path.lexists(folder / name):
                    _move(folder / name, old / name, undo)
            for name in names:
                _move(new / name, folder / name, undo)
            undo.pop_all()
    except OSError as error:
        raise cannot_write(folder, error) from None
    shutil.rmtree(staging, ignore_errors=True)
    for name in remove:
        for parent in Path(name).parents[:-1]:
            _remove_if_empty(folder / parent)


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
