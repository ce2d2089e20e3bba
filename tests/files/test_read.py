"""Raw files, and what all kinds of file share."""

import gzip
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from ascendjax import AscendError
from ascendjax.files import read_tensor

X = np.arange(24, dtype=np.float16).reshape(4, 6)


@pytest.fixture
def raw(tmp_path):
    def write(data, name="x.bin"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.tobytes())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "dtype", ["float16", "HALF", "torch.float16", "DT_FLOAT16", "ACL_FLOAT16", "F16", np.float16]
)
def test_raw_with_any_spelling(raw, dtype):
    array = read_tensor(raw(X, "X.BIN"), dtype=dtype, shape=[4, 6])
    np.testing.assert_array_equal(array, X, strict=True)
    assert array.flags.writeable and array.flags.c_contiguous


def test_raw_is_flat_without_a_shape_and_keeps_64_bits(raw):
    # The second word starts as a safetensors header does.
    words = np.array([16, 0x227B, 2**64 - 1, 2**53 + 1], np.uint64)
    np.testing.assert_array_equal(read_tensor(raw(words), dtype="uint64_t"), words, strict=True)


def test_hifloat8_is_uint8(raw):
    assert read_tensor(raw(b"\x08\x80"), dtype="HiFloat8").tolist() == [8, 128]


@pytest.mark.parametrize("start", [b"PK\3\4", b"\x80\x02", b"\x1f\x8b\x08", b"12 34\n"])
def test_raw_data_that_starts_like_something_else(raw, start):
    data = start.ljust(16, b"7")
    assert read_tensor(raw(data), dtype="int8", shape=16).tobytes() == data


def test_wrong_size_names_what_would_fit(raw):
    with pytest.raises(AscendError) as refusal:
        read_tensor(raw(X), dtype="float32", shape=(4, 6))
    for part in ("x.bin", "holds 48 bytes", "takes 96", "float16", "(2, 6)", "(4, 3)", "(12,)"):
        assert part in str(refusal.value)


def test_packed_fp4(raw):
    array = read_tensor(raw(b"\xf1\x72"), layout="packed_fp4", shape=(2, 2))
    assert array.dtype == ml_dtypes.float4_e2m1fn
    assert array.astype(float).tolist() == [[0.5, -6], [1, 6]]


@pytest.mark.parametrize(("dtype", "width"), [("int8", 32), ("float16", 16), ("float32", 8)])
def test_fractal_nz_with_padding(raw, rng, tmp_path, dtype, width):
    matrix = rng.integers(-99, 99, (20, 40)).astype(dtype)
    nz = np.full((-(-40 // width), 2, 16, width), 7, dtype)
    for i, j in np.ndindex(20, 40):
        nz[j // width, i // 16, i % 16, j % width] = matrix[i, j]
    np.save(tmp_path / "nz.npy", nz)
    for path in (raw(nz), tmp_path / "nz.npy"):
        array = read_tensor(path, dtype=dtype, shape=(20, 40), layout="fractal_nz")
        np.testing.assert_array_equal(array, matrix, strict=True)
        assert array.flags.c_contiguous
    with pytest.raises(AscendError, match="would fit: layout 'fractal_nz'"):
        read_tensor(raw(nz), dtype=dtype, shape=(20, 40))


@pytest.mark.parametrize(
    ("data", "name", "options", "message"),
    [
        (b"", "x.bin", {"dtype": "int8"}, "empty"),
        (b"", "x.npy", {}, "empty"),
        (b"abcd", "x.bin", {}, "give a dtype"),
        (b"abc", "x.bin", {"dtype": "half"}, "3 bytes"),
        (b"abcd", "x.bin", {"dtype": "float17"}, "not a known type"),
        (b"abcd", "x.bin", {"dtype": np.dtype(">f4")}, "big-endian"),
        (b"abcd", "x.bin", {"dtype": "int8", "shape": "2x2"}, "pass integers"),
        (b"abcd", "x.bin", {"dtype": "int8", "shape": (-2, -2)}, "at least 0"),
        (b"abcd", "x.bin", {"dtype": "int8", "shape": (2**40, 2**40)}, "holds 4 bytes"),
        (b"abcd", "x.bin", {"dtype": "int8", "name": "y"}, "leave name out"),
        (b"abcd", "x.bin", {"dtype": "e2m1"}, "packed_fp4"),
        (b"abcd", "x.bin", {"dtype": "bool"}, "not bool"),
        (b"abcd", "x.bin", {"dtype": "int8", "layout": "packed_fp4"}, "use float4"),
        (b"abcd", "x.bin", {"dtype": "int8", "layout": "fractal_nz"}, "rows, columns"),
        (b"abcd", "x.bin", {"layout": "nchw"}, "layout is"),
        (b"abcd", "x.NPY", {"dtype": "int8"}, "do not start as a .npy"),
        (b"[1.0, 2.0]\n", "x.txt", {"dtype": "half"}, "keep the 'DumpTensor"),
        (b"[1.0, 2.0]\n", "x.out", {"dtype": "half"}, "keep the 'DumpTensor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "x.safetensors", {}, "LFS"),
        (gzip.compress(b"abcd", mtime=0), "x.bin.gz", {"dtype": "int8"}, "gzip"),
        *[(pickle.dumps(X, n), "x.bin", {"dtype": "int8"}, "pickle") for n in (2, 3, 4, 5)],
    ],
    ids=lambda value: "data" if isinstance(value, bytes) else None,
)
def test_refusals(raw, data, name, options, message):
    with pytest.raises(AscendError, match=message):
        read_tensor(raw(data, name), **options)


def test_missing_file_and_folder(raw, tmp_path):
    with pytest.raises(AscendError, match="no such file"):
        read_tensor(tmp_path / "none.bin")
    raw(X)
    with pytest.raises(AscendError, match=r"folder.*x\.bin"):
        read_tensor(tmp_path)


def atb(dims="4,6", dtype=1, format=2, newline="\n"):
    lines = ["$Version=1.0", "$Object.Count=1", f"format={format}", f"dtype={dtype}"]
    return newline.join([*lines, f"dims={dims}", "$End=1", ""]).encode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_atb_dump(raw, newline):
    array = read_tensor(raw(atb(newline=newline) + X.tobytes()))
    np.testing.assert_array_equal(array, X, strict=True)


@pytest.mark.parametrize(
    "header",
    [
        b"dtype=1\ndims=4,6\n$End=1\n",
        b"dtype=1\ndims=4,6\n$END=1\n",
        b"dims=4,6\r\nformat=2\r\ndtype=1\r\n$End=1\r\n",
        b"$Object.Length=48\n$Version=1.0\ndtype=1\ndims=4,6\n$End=1\n",
        b"name=fc.weight\ndtype=1\ndims=4,6\n$End=1\n",
    ],
)
def test_an_atb_header_needs_no_version_first(raw, header):
    for dtype in (None, "float16"):
        array = read_tensor(raw(header + X.tobytes()), dtype=dtype)
        np.testing.assert_array_equal(array, X, strict=True)


def test_an_atb_dump_that_refers_to_another(raw):
    def referring(name, dims="4,6"):
        return raw(atb(dims).replace(b"$End", f"data={name}\n$End".encode()))

    other = raw(atb() + X.tobytes(), "输入.bin")
    for name in (other, other.name):
        np.testing.assert_array_equal(read_tensor(referring(name)), X, strict=True)
    for name, dims, message in [
        ("gone.bin", "4,6", "'gone.bin', which is not there"),
        (other.name, "6,4", "not a dump with data"),
        ("x.bin", "4,6", "not a dump with data"),
    ]:
        with pytest.raises(AscendError, match=message):
            read_tensor(referring(name, dims))
    with pytest.raises(AscendError, match="header and no data"):
        read_tensor(raw(atb()))


def test_raw_data_that_starts_like_one_header_line_stays_raw(raw):
    assert read_tensor(raw(b"dtype=1\n\0\1"), dtype="uint8").tobytes() == b"dtype=1\n\0\1"


@pytest.mark.parametrize(
    "shape", [(0, 2**40, 2**40), (10**5000,), (-(10**5000),), (1,) * 33], ids=range(4)
)
def test_a_shape_past_the_limits_is_refused(raw, shape):
    with pytest.raises(AscendError, match="shape is"):
        read_tensor(raw(b""), dtype="int8", shape=shape)


def test_atb_dump_in_fractal_nz(raw):
    matrix = np.arange(512, dtype=np.float16).reshape(16, 32)
    path = raw(atb("1,2,16,16", format=29) + matrix[:, :16].tobytes() + matrix[:, 16:].tobytes())
    np.testing.assert_array_equal(read_tensor(path, shape=(16, 32), layout="fractal_nz"), matrix)
    with pytest.raises(AscendError, match="FRACTAL_NZ"):
        read_tensor(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (atb("400000,6000000"), "claims 4800000000000 bytes"),
        (atb("4,x"), "dims="),
        (atb(dtype=99), "known codes"),
        (atb()[:-7], "no .End"),
        (b"dtype=1\ndims=4,6\n", "no .End"),
    ],
)
def test_damaged_atb_dump(raw, header, message):
    with pytest.raises(AscendError, match=message):
        read_tensor(raw(header + X.tobytes()))


def test_reading_and_comparing_start_no_jax(raw):
    code = (
        "import sys; from ascendjax.files import read_tensor;"
        "from ascendjax._src.metrics.compare import compare;"
        "x = read_tensor(sys.argv[1], dtype='bf16'); assert compare(x, x).verdict == 'pass';"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, raw(X)], check=True)
