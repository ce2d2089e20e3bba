"""Writes files whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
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
