"""Tensors as people save them: widened, viewed as integers, as text, or behind an index."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from ascendjax import AscendError
from ascendjax.files import read_tensor
from tests.oracles.numbers import DTYPES, assert_same

X = np.float32([[0.1, -2.5, 3e-3], [1e4, np.inf, np.nan]])
NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def every_code(name):
    dtype = np.dtype(DTYPES[name])
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(16, -1)


@pytest.mark.parametrize("name", NARROW)
@np.errstate(invalid="ignore")
def test_every_value_widened_or_viewed(name):
    codes = every_code(name)
    np.save("wide.npy", codes.astype(np.float32))
    assert_same(read_tensor("wide.npy", dtype=name), codes)
    np.save("bits.npy", codes.view(f"i{codes.itemsize}"))
    assert read_tensor("bits.npy", dtype=name).tobytes() == codes.tobytes()
    np.savetxt("y.txt", codes[:, :: codes.itemsize**5].astype(np.float64))
    assert_same(read_tensor("y.txt", dtype=name), codes[:, :: codes.itemsize**5])


def test_hifloat8_and_4_bit_values():
    np.save("x.npy", np.float32([1, -np.inf, np.inf, np.nan, -0.0, 32768, 2**-22]))
    assert read_tensor("x.npy", dtype="hifloat8").tolist() == [8, 0xEF, 0x6F, 0x80, 0, 0x6E, 1]
    np.save("x.npy", np.int8([-6, 3]))
    assert_same(read_tensor("x.npy", dtype="int4"), np.array([-6, 3], ml_dtypes.int4))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bfloat16", 1 + 2**-8),
        ("float16", 65520),
        ("float16", 2**-25),
        ("float8_e4m3fn", np.inf),
        ("hifloat8", 17),
        ("float4_e2m1fn", np.nan),
        ("e8m0", 0),
        ("int8", 128),
        ("int8", 0.5),
        ("int4", 8),
    ],
)
def test_a_value_that_does_not_fit_is_never_rounded(name, value):
    values = np.float32([[1, 1], [value, 1]])
    np.save("x.npy", values)
    np.savetxt("x.txt", values)
    for file in ("x.npy", "x.txt"):
        with pytest.raises(AscendError, match=r"element \[1, 0\] is .* nothing is rounded"):
            read_tensor(file, dtype=name)


def test_raw_float32_is_read_only_if_it_was_widened():
    values = X.astype(ml_dtypes.bfloat16)
    values.astype(np.float32).tofile("y.bin")
    assert_same(read_tensor("y.bin", dtype="bf16", shape=(2, 3)), values)
    np.tile(values, (2, 1)).tofile("y.bin")
    with pytest.raises(AscendError, match=r"shape \(4, 3\)"):
        read_tensor("y.bin", dtype="bf16", shape=(2, 3))


def test_the_other_16_bit_float_is_not_a_container():
    np.save("y.npy", np.float16([1, 2]))
    with pytest.raises(AscendError, match="file says float16"):
        read_tensor("y.npy", dtype="bfloat16")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delimiter": ",", "fmt": "%.9g", "newline": "\r\n", "encoding": "utf-8-sig"},
        {"delimiter": "\t", "fmt": "%s", "header": "y, of rank 0", "encoding": "utf-16"},
        {"delimiter": ";", "fmt": '"%s"', "newline": "; \n\n"},
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tables(options, dtype):
    np.savetxt("y.csv", X.astype(dtype), **options)
    assert_same(read_tensor("y.csv", dtype=dtype), X.astype(dtype))


def test_text_keeps_64_bit_integers_and_is_float64_by_default():
    np.savetxt("y.txt", np.int64([2**62 + 1, -1]), fmt="%d")
    assert read_tensor("y.txt", dtype="int64").tolist() == [2**62 + 1, -1]
    np.savetxt("y.txt", np.int64([2**62, -1]), fmt="%d")
    assert read_tensor("y.txt").dtype == np.float64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# y\n1,2\n\n3\n", "line 4 is '3'"),
        (",0,1\n0,5,6\n", "no empty cells"),
        ("#N/A,2\n3,4\n", "line 1 is '#N/A,2'"),
        ("1\n1.#INF\n", "line 2 is '1.#INF'"),
        ("# nothing\n", "no numbers"),
        ("1.001\n", "1.001, which bfloat16 cannot hold"),
        ("257\n", "257, which bfloat16 cannot hold"),
        ('{"a": 1}', "weight_map"),
        ('{"weight_map": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_refused_text(folder, text, message):
    (folder / "y.csv").write_text(text)
    with pytest.raises(AscendError, match=message):
        read_tensor("y.csv", dtype="bfloat16")


def test_an_index_leads_to_the_one_shard_that_is_needed(folder):
    safetensors.numpy.save_file({"w": X}, "one.safetensors")
    shards = {"w": "one.safetensors", "v": "one.safetensors", "u": "two", "t": "../one"}
    (folder / "m.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert_same(read_tensor(folder / "m.index.json", name="w"), X)
    for name, message in (("v", "no such tensor"), ("u", "not in its folder"), ("t", "outside")):
        with pytest.raises(AscendError, match=message):
            read_tensor("m.index.json", name=name)


@pytest.mark.parametrize(("width", "layout"), [(8, "fractal_nz"), (16, "fractal_nz_16")])
def test_float32_tiles_of_either_width(width, layout):
    matrix = np.arange(20 * 24, dtype=np.float32).reshape(20, 24)
    nz = np.zeros((-(-24 // width), 2, 16, width), np.float32)
    for i, j in np.ndindex(matrix.shape):
        nz[j // width, i // 16, i % 16, j % width] = matrix[i, j]
    np.save("y.npy", nz)
    nz.tofile("y.bin")
    assert_same(read_tensor("y.npy", shape=(20, 24), layout="fractal_nz"), matrix)
    assert_same(read_tensor("y.bin", dtype="float", shape=(20, 24), layout=layout), matrix)


HEADER = "DumpTensor: desc=5, addr=0, data_type=int16, position=UB, dump_size=4"


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank0]: ",
        "[default0]:",
        "[1,0]<stdout>:",
        "2026-01-05 10:00:0{n},12{n} INFO ",
        "2026-01-05T10:00:0{n}.1234567Z ",
        "[2026-01-05-10:00:0{n}.123.456] [rank0]: ",
        "[   1{n}.000123] ",
        "Jan  5 10:00:0{n} node-3 app[77]: ",
    ],
)
@pytest.mark.parametrize("prefixed", [2, 3, 5])
def test_dump_behind_a_prefix(folder, prefix, prefixed):
    lines = ["start", HEADER, "[1, 2,", "3, 4]", "done"]
    log = [prefix.format(n=n) * (n < prefixed) + line for n, line in enumerate(lines)]
    (folder / "run.log").write_text("\n".join(log))
    assert read_tensor("run.log").tolist() == [1, 2, 3, 4]


def test_ranks_that_write_in_turn_are_told_apart(folder):
    lines = [(10, HEADER), (1, HEADER), (10, "[5, 6,"), (1, "[1, 2,"), (1, "3, 4]"), (10, "7, 8]")]
    (folder / "run.log").write_text("".join(f"[rank{rank}]: {line}\n" for rank, line in lines))
    for names, values in ((("5.1", "rank1.5"), [1, 2, 3, 4]), (("5.0", "rank10.5"), [5, 6, 7, 8])):
        assert [read_tensor("run.log", name=name).tolist() for name in names] == [values] * 2
