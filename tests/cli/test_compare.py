import io
import json
import math

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from ascendjax._src.cli import error_map
from ascendjax._src.cli.compare import compare

GOLDEN = np.linspace(1, 2, 64 * 32, dtype=np.float32).reshape(64, 32)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = GOLDEN.astype(np.float16)
    bad = good.copy()
    bad[3, 4], bad[40, 5] = np.nan, 9
    good.tofile("good.bin")
    bad.tofile("bad.bin")
    GOLDEN.tofile("golden.bin")
    np.save("golden.npy", GOLDEN)
    np.savez("all.npz", y=good, expected=GOLDEN)
    app = typer.Typer()
    app.command()(compare)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("good.bin golden.npy --dtype HALF", 0, "float16 against float32, shape (64, 32)"),
        ("good.bin golden.bin --dtype half --golden-dtype float --shape 64x32", 0, "pass"),
        ("all.npz all.npz --name y --golden-name expected", 0, "float16 against float32"),
        ("all.npz golden.npy --name y", 0, "pass"),
        ("good.bin golden.npy --dtype half --benchmark good.bin", 0, "pass (dual_benchmark_l1)"),
        ("good.bin golden.npy --dtype half --standard exact", 1, "fail (exact)"),
        ("bad.bin golden.npy --dtype half", 1, "[40, 5]"),
        ("bad.bin good.bin --dtype int16", 1, "lanes with a mismatch: 5, 100"),
        ("good.bin golden.npy", 2, "--dtype"),
        ("golden.npy good.bin --dtype half", 2, "--golden-dtype"),
        ("good.bin golden.bin --dtype half", 2, "(2048,) and golden has (4096,)"),
        ("good.bin golden.bin --dtype half --shape 64x32", 2, "a 32-bit dtype"),
        ("good.bin golden.npy --dtype half --shape 32x64", 2, "file says (64, 32)"),
        ("all.npz golden.npy", 2, "--name"),
        ("golden.npy golden.npy --name y", 2, "leave it out"),
        ("[red]none.npy golden.npy", 2, "[red]none.npy: there is no such file"),
        ("golden.npy golden.npy --plot golden.npy --force", 2, ".png"),
        ("golden.npy golden.npy --ranks 2", 2, "add --plot"),
    ],
)
def test_exit_codes(run, line, code, text):
    result = run(line)
    assert result.exit_code == code
    assert text in (result.stderr if code == 2 else result.stdout)


def test_json_is_strict(run):
    result = run("bad.bin golden.npy --dtype half --json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["verdict"]) == (1, "fail")
    assert [(x["index"], x["actual"]) for x in report["worst"][:2]] == [
        ([3, 4], "nan"),
        ([40, 5], 9),
    ]


def test_dump_text_says_that_it_is_lossy(run, tmp_path):
    (tmp_path / "log").write_text("DumpTensor: desc=1, data_type=float, dump_size=1\n[0.000000]")
    np.save("small.npy", np.float32([1e-7]))
    result = run("log small.npy")
    assert result.exit_code == 2 and "6 decimals" in result.stderr
    np.save("small.npy", np.float32([1e-5]))
    assert run("log small.npy").exit_code == 1


def test_dump_text_says_which_e8m0_codes_it_lost(run, tmp_path):
    (tmp_path / "log").write_text("DumpTensor: desc=1, data_type=fp8_e8m0_t\n[0.000000]")
    np.uint8([100]).tofile("scale.bin")
    assert "codes 0 to 106" in run("log scale.bin --dtype e8m0").stderr


def test_a_flag_is_suggested_for_its_cause_and_not_for_a_word_in_the_file(run):
    np.savez("odd.npz", **{"dtype is": GOLDEN, "y": GOLDEN})
    message = run("odd.npz golden.npy").stderr
    assert "--name" in message and "--dtype" not in message


@pytest.mark.thorough
def test_a_name_in_the_plot_stays_text(run, tmp_path):
    pytest.importorskip("matplotlib")
    np.save("a\x1b.npy", GOLDEN)
    assert run(["a\x1b.npy", "golden.npy", "--plot", "map.svg"]).exit_code == 0
    assert "\x1b" not in (tmp_path / "map.svg").read_text()


def test_hifloat8_is_decoded_on_request(run):
    np.save("codes.npy", np.uint8([0x08]))
    np.save("one.npy", np.float32([1]))
    assert run("codes.npy one.npy").exit_code == 2
    assert run("codes.npy one.npy --dtype hifloat8").exit_code == 0


@pytest.mark.thorough
def test_plot_is_not_overwritten_without_force(run, tmp_path):
    pytest.importorskip("matplotlib")
    line = "bad.bin golden.npy --dtype half --plot map.SVG --ranks 4 --block 16x16"
    assert run(line).exit_code == 1
    assert "rank 3" in (tmp_path / "map.SVG").read_text()
    assert "--force" in run(line).stderr
    assert run("good.bin good.bin --dtype int16 --plot map.SVG --force").exit_code == 0
    assert "lane" in (tmp_path / "map.SVG").read_text()


def test_pooling_keeps_each_cells_worst(rng):
    errors = rng.random((300, 1001))
    cells, (down, across) = error_map.max_pool(errors)
    for i, j in np.ndindex(cells.shape):
        assert cells[i, j] == errors[i * down :, j * across :][:down, :across].max()
    assert cells.shape == (math.ceil(300 / down), math.ceil(1001 / across))


@pytest.mark.thorough
def test_one_bad_element_shows_in_the_picture():
    images = pytest.importorskip("matplotlib.image")
    errors = np.zeros((2049, 4097), np.float32)
    errors[-1, -1], errors[0, 0] = np.nan, 3
    figure = error_map.draw(errors, title=r"$\bad$.bin", unit="ULP", shards=3, block=(128, 128))
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    picture.seek(0)
    pixels = (images.imread(picture)[::-1, :, :3] * 255).round()
    for place, colour in [((4096, 2048), (0x00, 0x72, 0xB2)), ((0, 0), (0x4A, 0x00, 0x10))]:
        x, y = figure.axes[0].transData.transform(place).astype(int)
        assert (pixels[y - 8 : y + 8, x - 10 : x + 10] == colour).all(axis=-1).sum() >= 9
