"""Files written by NumPy, safetensors and torch themselves."""

import contextlib
import io
import json
import struct
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from ascendjax import AscendError
from ascendjax.files import read_tensor

X = np.arange(24, dtype=np.float32).reshape(4, 6)
PLAIN = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "uint64"]
EXTENSIONS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)


def random_bits(name, shape, seed=0):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def assert_same_bits(array, expected):
    assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
    assert array.tobytes() == expected.tobytes()
    assert array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensor.BIN"  # A suffix that says nothing.


@settings(max_examples=100)
@given(
    name=st.sampled_from(PLAIN + EXTENSIONS),
    shape=shapes,
    order=st.sampled_from("CF"),
    big_endian=st.booleans(),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
)
def test_numpy_round_trip(path, name, shape, order, big_endian, save):
    expected = random_bits(name, shape)
    array = np.array(expected, order=order)
    if big_endian and name in PLAIN:
        array = array.byteswap().view(array.dtype.newbyteorder(">"))
    path.write_bytes(saved(save, array))
    needs_dtype = name in ("float8_e4m3fn", "float8_e8m0fnu")
    assert_same_bits(read_tensor(path, dtype=name if needs_dtype else None), expected)


@settings(max_examples=50)
@given(name=st.sampled_from(PLAIN + EXTENSIONS), shape=shapes)
def test_safetensors_round_trip(path, name, shape):
    expected = random_bits(name, shape)
    safetensors.numpy.save_file({"a": X, "b": expected}, path, metadata={"format": "pt"})
    assert_same_bits(read_tensor(path, name="b"), expected)


def safetensors_bytes(entry, data):
    header = json.dumps({"x": entry}).encode()
    return struct.pack("<Q", len(header)) + header + data


def test_safetensors_fp4_is_unpacked(path):
    entry = {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}
    path.write_bytes(safetensors_bytes(entry, b"\xf1\x72"))
    assert read_tensor(path).astype(float).tolist() == [[0.5, -6], [1, 6]]


def test_unsigned_integers_carry_bit_patterns(path):
    path.write_bytes(saved(np.save, np.uint16([0x3FC0])))
    assert read_tensor(path, dtype="bf16").astype(float).tolist() == [1.5]
    path.write_bytes(saved(np.save, np.uint8([[0xF1], [0x7F]])))
    assert read_tensor(path, dtype="e8m0").astype(float).tolist() == [[2.0**114], [1]]
    assert read_tensor(path, layout="packed_fp4").astype(float).tolist() == [[0.5, -6], [-6, 6]]


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (X, {"dtype": "int32"}, "file says float32"),
        (X.astype("f2"), {"dtype": "bfloat16"}, "file says float16"),
        (X.astype("u1"), {"dtype": "int8"}, "file says uint8"),
        (X, {"shape": (6, 4)}, "transpose"),
        (X, {"shape": (3, 8)}, r"file says \(4, 6\)"),
        (X.astype(ml_dtypes.float8_e4m3fn), {}, "give a dtype"),
        (X.astype(ml_dtypes.float8_e4m3fn), {"dtype": "half"}, "1 byte wide"),
        (X.astype(object), {}, "pickled"),
        (X.astype(complex), {}, "real numbers"),
        (np.zeros(2, "i4,f4"), {}, "real numbers"),
    ],
)
def test_contradictions_and_odd_arrays(path, array, options, message):
    path.write_bytes(saved(np.save, array))
    with pytest.raises(AscendError, match=message):
        read_tensor(path, **options)


@pytest.mark.parametrize("shape", [(24,), (2, 2, 6), (1, 4, 6)])
def test_axes_may_be_merged_or_split(path, shape):
    path.write_bytes(saved(np.save, X))
    assert_same_bits(read_tensor(path, shape=shape), X.reshape(shape))


def test_names(path):
    tensors = {f"layers.{i}.weight": X + i for i in range(20)}
    path.write_bytes(saved(np.savez, odd=np.array([None]), **tensors))
    assert_same_bits(read_tensor(path, name="layers.7.weight"), X + 7)
    with pytest.raises(AscendError, match=r"21 tensors; give a name.*13 more"):
        read_tensor(path)
    with pytest.raises(AscendError, match=r"similar names are 'layers\.17\.weight'"):
        read_tensor(path, name="layer.17.weights")


@pytest.mark.parametrize("kind", ["npz", "safetensors"])
def test_one_tensor_is_read_without_the_rest(path, kind):
    tensors = {"big": np.zeros(2**23, np.uint8), "small": X}
    path.write_bytes(
        saved(np.savez, **tensors) if kind == "npz" else safetensors.numpy.save(tensors)
    )
    with allocating_under(2**21):
        assert_same_bits(read_tensor(path, name="small"), X)


def npy_header(count):
    header = {"descr": "|u1", "fortran_order": False, "shape": (count,)}
    return saved(np.lib.format.write_array_header_1_0, header)


def npz_claiming(count, data):
    """An archive whose directory and .npy header both claim `count` bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header(count) + data)
        archive.filelist[0].file_size = len(npy_header(count)) + count
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy_header(2**40) + b"abc", "claims 1099511627776 bytes of data, but it holds 3"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "claims an .npy header"),
        (npz_claiming(2**30, b"abc"), "but stores only"),
        (npz_claiming(2**29, np.random.default_rng(0).bytes(2**20)), "would unpack to 536870912"),
        (npz_claiming(1000, b"abc"), "damaged"),
        (struct.pack("<Q", 2**30) + b'{"weight":{"dtype":"U8"', "claims a header"),
        (
            safetensors_bytes({"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}, b"a"),
            "claims 1099511627776",
        ),
        (
            safetensors_bytes({"dtype": "U8", "shape": [2**40], "data_offsets": [0, 1]}, b"a"),
            "safetensors cannot read",
        ),
    ],
    ids=lambda value: "data" if isinstance(value, bytes) else None,
)
def test_false_claims_are_refused_before_allocating(path, data, message):
    path.write_bytes(data)
    with allocating_under(2**21), pytest.raises(AscendError, match=message):
        read_tensor(path)


SAMPLES = {
    ".npy": saved(np.save, X),
    ".npz": saved(np.savez_compressed, x=X),
    ".safetensors": safetensors.numpy.save({"x": X}),
    ".bin": b"$Version=1.0\nformat=2\ndtype=0\ndims=4,6\n$End=1\n" + X.tobytes(),
}


@pytest.mark.parametrize("suffix", SAMPLES)
def test_every_truncation_is_refused(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    for length in range(len(SAMPLES[suffix])):
        path.write_bytes(SAMPLES[suffix][:length])
        with pytest.raises(AscendError):
            read_tensor(path)


@settings(max_examples=300)
@given(suffix=st.sampled_from(list(SAMPLES)), place=st.integers(0, 400), byte=st.integers(0, 255))
def test_a_changed_byte_gives_the_size_or_a_refusal(tmp_path, suffix, place, byte):
    data = bytearray(SAMPLES[suffix])
    data[place % len(data)] = byte
    (path := tmp_path / f"x{suffix}").write_bytes(data)
    with contextlib.suppress(AscendError):
        assert read_tensor(path).nbytes == X.nbytes


class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("name", PLAIN + EXTENSIONS)
    def test_strided_views(self, torch, path, name):
        expected = random_bits(name, (4, 6))
        tensor = torch.from_numpy(expected.view(np.uint8)).view(getattr(torch, name))
        torch.save(tensor.T[1::2], path)
        assert_same_bits(read_tensor(path), expected.T[1::2].copy())

    def test_nested_state_dict(self, torch, path):
        weight = torch.nn.Parameter(torch.from_numpy(X))
        torch.save({"model": {"fc.weight": weight}, "step": 3, "more": [torch.tensor(7)]}, path)
        assert_same_bits(read_tensor(path, name="model.fc.weight"), X)
        assert_same_bits(read_tensor(path, name="more.0"), np.array(7))

    def test_packed_fp4(self, torch, path):
        torch.save(torch.tensor([[0xF1]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2), path)
        assert read_tensor(path).astype(float).tolist() == [[0.5, -6]]

    def test_refusals(self, torch, path):
        for value, options, message in [
            (torch.nn.Linear(2, 2), {}, "Linear.*could run code"),
            (torch.ones(2), {"_use_new_zipfile_serialization": False}, "pickle"),
            (torch.ones(1).expand(2**40), {}, "would unpack"),
            (torch.ones(2, device="meta"), {}, "dense"),
            ({"step": 3}, {}, "no tensors"),
        ]:
            torch.save(value, path, **options)
            with pytest.raises(AscendError, match=message):
                read_tensor(path)

    def test_a_flipped_bit_is_refused(self, torch, path):
        tensors = {"first": torch.from_numpy(X)[1:], "other": torch.ones(2), "none": torch.ones(0)}
        data = saved(lambda file: torch.save(tensors, file))
        for part in (b"first", X[2].tobytes()):
            at = data.index(part)
            path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            with pytest.raises(AscendError, match="damaged"):
                read_tensor(path, name="first")
        assert read_tensor(path, name="other").tolist() == [1, 1]
        assert read_tensor(path, name="none").tolist() == []

    def test_saved_without_checksums(self, torch, path):
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(torch.from_numpy(X), path)
        finally:
            torch.serialization.set_crc32_options(True)
        assert_same_bits(read_tensor(path), X)

    def test_truncated_or_compressed(self, torch, path):
        data = saved(lambda file: torch.save(torch.ones(64), file))
        path.write_bytes(data[:-100])
        with pytest.raises(AscendError, match="damaged"):
            read_tensor(path)
        with (
            zipfile.ZipFile(io.BytesIO(data)) as old,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        with pytest.raises(AscendError, match="compressed"):
            read_tensor(path)
