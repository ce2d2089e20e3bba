import json

import numpy as np
import pytest
import typer
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

from ascendjax._src.cli.ands import ands
from tests.oracles import vector as oracle

app = typer.Typer()
app.command()(ands)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.arange(256, dtype=np.int16).tofile("x.bin")
    return tmp_path


def run(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_table_lists_each_repeat_and_the_lengths():
    output = run("--dtype int16 --mask 20 --repeat-time 2 --src-blk-stride 2 --src-rep-stride 16")
    assert output.splitlines() == [
        "repeat  reads src           writes dst",
        "     0  0..15, 32..35       0..19",
        "     1  256..271, 288..291  128..147",
        "src needs 292 int16 elements (584 bytes).",
        "dst needs 148 int16 elements (296 bytes).",
    ]


@pytest.mark.parametrize("mask", ["8,2", "[0x8,0b10]", "{8ULL,2ULL}"])
def test_bitwise_masks_as_people_type_them(mask):
    assert "0  3, 65" in run(f"--dtype uint16_t --mask {mask} --repeat-time 1")


def test_counts_and_empty_calls():
    assert "1  128..129" in run("--dtype int16 --counter --mask 130")
    assert "dst needs 0 " in run("--dtype int16 --mask 0 --repeat-time 3")
    lines = run("--dtype int64 --count 2000000000 --unfold").splitlines()
    assert len(lines) == 260
    assert lines[-3].endswith("1999999968..1999999999")


def test_golden_matches_the_lane_loop(rng):
    before = oracle.random_bits(rng, np.int16, 300)
    np.save("before.npy", before.reshape(3, 100))
    line = (
        "--dtype int16 --mask 40 --repeat-time 2 --dst-blk-stride 2 --input x.bin --scalar 0xFFF6"
    )
    run(f"{line} --golden zeros.bin")
    run(f"{line} --golden kept.npy --dst before.npy")
    repeats = oracle.schedule(np.int16, mask=40, repeat_time=2)
    for dst, golden in (
        (np.zeros(200, np.int16), np.fromfile("zeros.bin", np.int16)),
        (before, np.load("kept.npy")),
    ):
        oracle.run(lambda x: x & -10, dst, [np.arange(256)], repeats, [(2, 8), (1, 8)])
        assert_array_equal(golden, dst, strict=True)


def test_64_bit_golden_is_whole():
    run("--dtype int64 --count 64 --input x.bin --scalar -65536 --golden g.bin")
    assert_array_equal(np.fromfile("g.bin", np.int64), np.fromfile("x.bin", np.int64) & -65536)


def test_text_is_never_taken_for_raw_input(folder):
    line = "--dtype int16 --count 4 --scalar 6 --golden g.bin --input"
    np.savetxt("in.dat", np.arange(4))
    assert "text or raw" in run(f"{line} in.dat", code=2)
    np.savetxt("in.out", np.arange(4), encoding="utf-8-sig")
    run(f"{line} in.out")
    assert np.fromfile("g.bin", np.int16).tolist() == [0, 0, 2, 2]


def test_plot_is_drawn(folder):
    pytest.importorskip("matplotlib")
    run("--dtype int16 --mask 64 --repeat-time 2 --plot p.svg")
    assert "needs 192 elements" in (folder / "p.svg").read_text(encoding="utf-8")


def test_nothing_is_overwritten_without_force(folder):
    (folder / "g.bin").write_bytes(b"mine")
    line = "--dtype int16 --count 1 --input x.bin --scalar 1 --golden g.bin"
    assert "--force" in run(line, code=2)
    assert (folder / "g.bin").read_bytes() == b"mine"
    run(f"{line} --force")
    assert (folder / "g.bin").read_bytes() == b"\0\0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give --mask"),
        ("--mask 129 --repeat-time 1", "mask is 129"),
        ("--mask 010 --repeat-time 1", "no leading zero"),
        ("--mask [8] --repeat-time 1", "one word"),
        ("--mask 1 --repeat-time 256", "repeat_time is 256"),
        ("--count 1 --dst-length 9", "the golden needs"),
        ("--count 9 --input x.bin --scalar 1 --golden g.bin --dst-length 8", "--dst-length has 8"),
        ("--count 1 --counter", "in counter mode use --mask"),
        ("--count 1 --dtype half", "--dtype is float16"),
        ("--count 1 --plot p.txt", "'.png'"),
        ("--count 1 --input x.bin", "add --scalar and --golden"),
        ("--count 257 --input x.bin --scalar 1 --golden g.bin", "--input has 256 elements"),
        ("--count 1 --input x.bin --scalar 0x10000 --golden g.bin", "--scalar is 65536"),
        ("--count 1 --input absent.bin --scalar 1 --golden g.bin", "absent.bin"),
        ("--count 1 --input x.bin --scalar 1 --golden g.png --plot g.png", "name two files"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(folder, line, message):
    assert message in run(f"--dtype int16 {line}", code=2)
    assert [path.name for path in folder.iterdir()] == ["x.bin"]


CHECKED = "--dtype int16 --mask 100 --repeat-time 3 --input s.bin --dst d.bin --scalar 0x0FF0"


@pytest.mark.thorough
def test_actual_gives_the_verdict_the_cause_and_the_plot(folder):
    run(f"{CHECKED} --seed 1 --golden g.bin")
    assert run(f"{CHECKED} --actual g.bin") == (
        "pass: all 512 elements match bit for bit\n"
        "checked as ands with mask=100, repeat_time=3, scalar 4080 (0x0FF0)\n"
        "arrays: actual int16[512], dst int16[512], src0 int16[512]\n"
    )
    src, out = (np.fromfile(name, np.int16) for name in ("s.bin", "d.bin"))
    out[:384] = src[:384] & 0x0FF0
    out.tofile("y.bin")
    report = json.loads(run(f"{CHECKED} --actual y.bin --json --plot wrong.svg", 1))
    assert (report["failing"], report["findings"][0]["arguments"]) == (84, {"mask": 128})
    assert "Wrong elements: 84, in black" in (folder / "wrong.svg").read_text()


def test_actual_that_shows_nothing_is_suspect():
    np.zeros(256, np.int16).tofile("y.bin")
    assert "cannot show" in run(
        "--dtype int16 --count 9 --input x.bin --scalar 0 --actual y.bin", 3
    )


@pytest.mark.parametrize("scalar", [1, 0x7FFF, -1, -2])
def test_seeded_inputs_show_every_lane_and_every_bit_of_the_scalar(scalar):
    run(f"--dtype int16 --count 3 --input s.bin --dst d.bin --scalar {scalar} --seed 0")
    src, dst = (np.fromfile(name, np.int16) for name in ("s.bin", "d.bin"))
    assert len(src) == len(dst) == 256
    assert (src & scalar != dst).all()
    assert np.bitwise_or.reduce(src[:3]) == -1


def test_shape_of_a_text_file():
    np.savetxt("y.txt", np.arange(256).reshape(2, 128) & 7, "%d")
    line = "--dtype int16 --count 256 --input x.bin --scalar 7 --actual y.txt --shape"
    assert run(f"{line} 2x128").startswith("pass")
    assert "y.txt" in run(f"{line} 3x128", 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--json", "add --actual"),
        ("--actual x.bin", "add --input and --scalar"),
        ("--seed 0 --input s.bin --scalar 1", "add --dst"),
        ("--seed 0 --input s.bin --dst s.bin --scalar 1", "name two files"),
        ("--seed 0 --input x.bin --dst d.bin --scalar 1", "--force"),
        ("--seed 0 --actual x.bin", "leave it out"),
        ("--input x.bin --scalar 1 --actual x.bin --golden x.bin --force", "name two files"),
        ("--input x.bin --scalar 1 --actual x.bin --dst-length 300", "dst has 300"),
    ],
)
def test_bad_options_for_a_check(options, words, folder):
    assert words in run(f"--dtype int16 --count 9 {options}", 2)
    assert [path.name for path in folder.iterdir()] == ["x.bin"]
