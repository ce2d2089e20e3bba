import errno
import os

import pytest

from ascendjax import AscendError
from ascendjax._src.files.write import write_bytes, write_set


def fail(*args):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("hard_links", [True, False])
def test_overwrites_only_by_force(tmp_path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", fail)
    path = tmp_path / "new" / "x.bin"
    write_bytes(path, b"one", force=False)
    with pytest.raises(AscendError, match="--force"):
        write_bytes(path, b"two", force=False)
    assert path.read_bytes() == b"one"
    write_bytes(path, b"two", force=True)
    assert path.read_bytes() == b"two"
    assert os.listdir(path.parent) == ["x.bin"]


def test_permissions_are_ordinary(tmp_path):
    write_bytes(tmp_path / "a", b"", force=False)
    (tmp_path / "b").write_bytes(b"")
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "a"
    path.touch()
    path.chmod(mode)
    write_bytes(path, b"one", force=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"one", mode)
    write_set(tmp_path, [("a", b"two")], remove=[], force=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"two", mode)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(AscendError, match="No space"):
        write_bytes(tmp_path / "x", b"new", force=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "x").write_bytes(b"theirs"))
    with pytest.raises(AscendError, match="--force"):
        write_bytes(tmp_path / "x", b"ours", force=False)
    assert (tmp_path / "x").read_bytes() == b"theirs"


def test_a_folder_is_never_replaced(tmp_path):
    with pytest.raises(AscendError, match="folder"):
        write_bytes(tmp_path, b"", force=True)
