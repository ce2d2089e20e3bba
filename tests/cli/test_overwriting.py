"""What `gen` does to the files that are already in its folder."""

import errno
import itertools
import json
import os
from pathlib import Path

import pytest

GEN = "gen case --scheme float16 --target none --shape 4x8x2 --ranks 2"


def snapshot():
    """Every file's bytes and every folder, hidden ones too."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_nothing_is_overwritten_without_force(cli):
    cli(GEN)
    Path("case/case.toml").unlink()
    Path("case/rank0/output/output.bin").write_bytes(b"device")
    before = snapshot()
    assert "--force" in cli(f"{GEN} --seed 1", exit_code=2)
    assert snapshot() == before
    printed = cli(f"{GEN} --seed 1 --force")
    assert "not changed" in printed and "no case.toml listed them: rank0/input/x1_gm.bin" in printed
    unchanged = [name for name, data in snapshot().items() if data and before.get(name) == data]
    assert unchanged == ["case/rank0/output/output.bin"]


def test_force_removes_what_the_earlier_case_listed_and_says_so(cli):
    cli(GEN)
    fresh = snapshot()
    cli(f"{GEN} --bias --ranks 4 --force")
    printed = cli(f"{GEN} --force")
    assert "Removed" in printed and "rank0/input/bias_gm.bin" in printed
    assert snapshot() == fresh


def test_force_keeps_a_file_that_no_case_listed(cli):
    cli(GEN)
    Path("case/rank1/input/bias_gm.bin").write_bytes(b"mine")
    assert "not changed: rank1/input/bias_gm.bin" in cli(f"{GEN} --force")
    assert Path("case/rank1/input/bias_gm.bin").read_bytes() == b"mine"


@pytest.mark.parametrize("place", ["../weights.bin", "weights.bin"])
def test_force_keeps_the_users_own_dumps_though_they_are_listed(cli, place):
    cli(f"{GEN} --bias")
    toml = Path("case/case.toml")
    toml.write_text(toml.read_text().replace("rank{rank}/input/bias_gm.bin", place))
    Path("case", place).write_bytes(b"mine")
    assert json.loads(cli(f"{GEN} --force --json"))["removed"] == []
    assert Path("case", place).read_bytes() == b"mine"


@pytest.mark.parametrize("name", ["case.toml", "rank0/input/x1_gm.bin", "rank1/output/golden.bin"])
def test_a_linked_file_is_replaced_and_its_target_kept(cli, name):
    cli(GEN)
    Path("case", name).rename("outside")
    Path("case", name).symlink_to(Path("outside").resolve())
    before = Path("outside").read_bytes()
    cli(f"{GEN} --seed 1 --force")
    assert Path("outside").read_bytes() == before
    assert not Path("case", name).is_symlink()


def test_nothing_is_written_or_removed_through_a_linked_folder(cli):
    cli(f"{GEN} --ranks 4")
    Path("case/rank3").rename("outside")
    Path("case/rank3").symlink_to(Path("outside").resolve())
    before = snapshot()
    assert "symbolic link" in cli(f"{GEN} --ranks 4 --seed 1 --force", exit_code=2)
    assert snapshot() == before
    cli(f"{GEN} --force")
    outside = {name: data for name, data in before.items() if name.startswith("outside")}
    assert outside.items() <= snapshot().items()


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("earlier", [True, False])
def test_a_failure_at_any_step_leaves_the_folder_as_it_was(cli, monkeypatch, call, earlier):
    if earlier:
        cli(f"{GEN} --ranks 1 --bias")
    before, real = snapshot(), getattr(os, call)
    moved_aside = 5 if earlier and call == "replace" else 0
    for step in range(7 + moved_aside):  # The new case has 7 files.

        def failing(*args, step=step, calls=itertools.count()):  # noqa: B008
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        monkeypatch.setattr(os, call, failing)
        assert "No space" in cli(f"{GEN} --seed 1 --force", exit_code=2)
        assert snapshot() == before
