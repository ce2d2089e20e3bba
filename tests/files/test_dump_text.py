import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ascendjax import AscendError
from ascendjax.files import read_tensor


def dump(values, size, data_type="float16", desc=5):
    fields = f"desc={desc}, addr=0x40, data_type={data_type}, position=UB, dump_size={size}"
    return f"DumpTensor: {fields}\n{values}\n"


LOG = (
    "[INFO] 启动 kernel [1, 2]\nopType=Add, DumpHead: AIV-0, block dim=8\n"
    + dump("[1.500000, -2.000000,\n0.099976]", 3)
    + "[2026-01-05 10:00:00] step\n\x1b[32m[AIV Block 1] "
    + dump("\x1b[0m[12] a log line\n[[1,2],\n[3,4]]", 4, "int16_t", desc=6)
    + dump("[inf, -inf, -nan]", 3)
    + "done [0, 0]\n"
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", file="run.log", **options):
        (tmp_path / file).write_bytes(text.encode(encoding))
        return read_tensor(tmp_path / file, **options)

    return read


@pytest.mark.parametrize("file", ["run.LOG", "dump.bin"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_several_dumps_in_a_noisy_log(read, encoding, newline, file):
    expected = {
        "5.0": np.float16([1.5, -2, 0.1]),
        6: np.int16([[1, 2], [3, 4]]),
        "5.1": np.float16([np.inf, -np.inf, np.nan]),
    }
    for name, values in expected.items():
        array = read(LOG.replace("\n", newline), encoding, file, name=name)
        np.testing.assert_array_equal(array, values, strict=True)


def test_a_repeated_desc_is_never_guessed(read):
    with pytest.raises(AscendError, match=r"'5\.0', '5\.1'"):
        read(LOG, name=5)


def test_dump_after_much_noise(read):
    assert read("noise\n" * 20_000 + dump("[7]", 1), file="nohup.out").tolist() == [7]


def test_shapes_that_do_not_match_the_size(read):
    notice = "shape is [2, 2], dumpSize is {}, they differ.\n"
    assert read(dump(notice.format(3) + "[[1,-2],\n[3,-]]", 3)).tolist() == [1, -2, 3]
    assert read(dump(notice.format(6) + "[[1,2],\n[3,4]]", 6)).tolist() == [[1, 2], [3, 4]]


def test_older_header_without_a_size(read):
    text = "DumpTensor: desc=5, addr=0, data_type=DT_FLOAT16, position=UB\n[40, 82]"
    np.testing.assert_array_equal(read(text), np.float16([40, 82]), strict=True)


def test_8_bit_floats_and_bools(read):
    values = "[1.000000, -inf, nan, 0.000000]"
    assert read(dump(values, 4, "hifloat8_t")).tolist() == [0x08, 0xEF, 0x80, 0]
    assert read(dump("[448.000000]", 1, "fp8_e4m3fn_t")).tobytes() == b"\x7e"
    assert read(dump("[1, 0]", 2, "bool")).tolist() == [True, False]


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fn", "float8_e5m2"])
def test_every_code_of_an_8_bit_float(read, name):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float64)
    found = read(dump(f"[{', '.join(f'{x:.6f}' for x in values)}]", 256, name))
    if name == "float8_e8m0fnu":
        values[:107] = 2.0**-127  # These all print as 0.000000.
    np.testing.assert_array_equal(found.astype(np.float64), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (dump("[1, 2", 3), "never closes"),
        (dump("[1, 2]", 3), "dump_size=3, but lists 2"),
        (dump("[[1, 2],\n[3, 4]]", 6), "dump_size=6, but lists 4"),
        (dump("[1, 2, ...]", 16), "line 2 has '...'"),
        (dump("[1, -, 2]", 3), "line 2 has '-'"),
        (dump("[1,\n[INFO] x\n2]", 2), "line 3"),
        (dump("[1, 2\n3]", 2), "a comma"),
        (dump("[1,, 2]", 2), "a value"),
        (dump("[[1, 2], [3]]", 3), "row of 2"),
        (dump("[[1, 2], 3]", 3), "like those before"),
        (dump("[" * 5000, 3), "like those before"),
        (dump("[70000.000000]", 1), "float16 can hold"),
        (dump("[40000]", 1, "int16"), "int16 can hold"),
        (dump("[1.5]", 1, "int16"), "value of int16"),
        (dump("[56]", 1, "e4m3"), "value of float8_e4m3fn"),
        (dump("[1.010000]", 1, "e4m3"), "can hold"),
        (dump("[8]", 1, "int4"), "int4 can hold"),
        (dump("[1]", 1, "int3"), "data_type of the dump at line 1"),
        (dump("", 3), "no list"),
    ],
    ids=lambda value: value[-20:],
)
def test_refusals(read, text, message):
    with pytest.raises(AscendError, match=message):
        read(text)


@given(
    array=arrays.arrays(
        st.sampled_from([np.int16, np.uint16, np.int64, np.uint64]), arrays.array_shapes()
    ),
    separator=st.sampled_from([",", ", ", ",\n", " ,\r\n  "]),
)
def test_integers_round_trip(read, array, separator):
    text = dump(str(array.tolist()).replace(", ", separator), array.size, array.dtype.name)
    np.testing.assert_array_equal(read(text), array, strict=True)


def test_every_float16_that_6_decimals_can_tell_apart(read):
    values = np.arange(0x1800, 0x7C00, dtype=np.uint16).view(np.float16)  # From 2**-9.
    text = dump(f"[{', '.join(f'{x:.6f}' for x in values.tolist())}]", values.size)
    np.testing.assert_array_equal(read(text), values, strict=True)


@settings(max_examples=150)
@given(place=st.integers(0, 100), cut=st.integers(0, 3), new=st.text("[],-.e \n1x", max_size=3))
def test_an_edit_keeps_the_count_or_is_refused(read, place, cut, new):
    text = dump("[[1.0,2.0],\n[3.0,4.0]]", 4)
    place = len(text) - 1 - place % 23
    with contextlib.suppress(AscendError):
        assert read(text[:place] + new + text[place + cut :]).size == 4
