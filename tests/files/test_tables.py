"""Tables as spreadsheets and pandas save them, and files that could be text or raw data."""

import numpy as np
import pytest

from ascendjax import AscendError
from ascendjax.files import read_tensor

ROWS = [[1.5, -2], [3, 4.25]]


@pytest.fixture
def read(tmp_path):
    def read(text, name="y.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_tensor(tmp_path / name, **options).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,-2\n3,4.25\n",
        'Output of rank 0\n,\n"col 0","col 1"\n1.5,-2\n3,4.25\n',
        "Output of rank 0\n\n1.5 -2\n3 4.25\n",
        "输出,\n,\n1.5,-2\n3,4.25\n",
        "########\n### y\n1.5,-2\n3,4.25\n",
        "sep=;\n1,5;-2\n3;4,25\n",
        "a\tb\n1,5\t-2\n3\t4,25\n",
        "1.5, -2, \n3, 4.25, \n",
    ],
)
def test_titles_headers_and_decimal_commas(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "message", "readings"),
    [
        ("0,1\n1.5,-2\n3,4.25\n", "pandas' header", [ROWS, [[0, 1], *ROWS]]),
        ("0,1\n5,6\n7,8\n", "could be", [[[5, 6], [7, 8]], [[0, 1], [5, 6], [7, 8]]]),
        ("0,1.5\n1,2.5\n", "counts the rows", [[[0, 1.5], [1, 2.5]]]),
        ("y, of rank 0\n1,5\n7,25\n", "one number with a comma", [[1.5, 7.25]]),
        ("0\n7\n8\n", "pandas' header", [[7, 8], [0, 7, 8]]),
        ("1,5\n2,25\n", "one number with a comma", [[1.5, 2.25], [[1, 5], [2, 25]]]),
        ("1.5,-2,\n3,4.25,\n", "line 1 .* last cell is empty", [ROWS]),
        ("1.5\t-2\t\n3\t4.25\t\n", "line 1 .* last cell is empty", [ROWS]),
        ("1.5,-2\n,\n3,4.25\n", "line 2 .* last cell is empty", [ROWS]),
        ('1.5\n""\n3\n', "line 2 .* last cell is empty", [[1.5, 3]]),
        ("id,y\n0,1.5\n1,3\n", "counts the rows", [[[0, 1.5], [1, 3]]]),
    ],
)
def test_only_the_shape_decides_between_two_readings(read, text, message, readings):
    with pytest.raises(AscendError, match=message):
        read(text)
    for values in readings:
        assert read(text, shape=np.shape(values)) == values
    with pytest.raises(AscendError, match="shape"):
        read(text, shape=(5, 3))


def test_plain_integers_need_no_shape(read):
    assert read("0 1 2\n3 4 5\n", "y.txt") == [[0, 1, 2], [3, 4, 5]]
    assert read("0\n1\n2\n", "y.txt") == [0, 1, 2]
    assert read("0,128\n1,256\n", dtype="int64") == [[0, 128], [1, 256]]
    assert read("a,b\n1,5\n7,25\n") == [[1, 5], [7, 25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("########,2\n3,4\n", "line 1 is '########,2'"),
        ("1\n########\n3\n", "line 2 is '########'"),
        ("1 ########\n3 ########\n", "line 1 is '1 ########'"),
        ("#WERT!;2\n3;4\n", "line 1 is '#WERT!;2'"),
        ("1\t\t2\n3\t\t4\n", "line 1 .* no empty cells"),
        ("\t1\t2\n\t3\t4\n", "line 1 .* no empty cells"),
        ("N/A\n3\n", "line 1 is 'N/A'"),
        ("about 1.5\n3\n", "line 1 is 'about 1.5'"),
        ("oops,2\n3,4\n", "line 1 is 'oops,2'"),
        ("y: 1 2\n3 4\n", "line 1 is 'y: 1 2'"),
        ("1,2\na,b\n3,4\n", "line 2 is 'a,b'"),
        ("a,b\n", "line 1 is 'a,b'"),
        ("a\1\2\n3\n", "line 1"),
        ("1\xa0234\n2\xa0345\n", "line 1"),
        ("1,234;2\n", "decimals or thousands"),
        ("1.234;2,5\n", "decimals or thousands"),
        (f"{2**62 + 1}\n", "float64 would round"),
    ],
)
def test_no_cell_is_dropped_or_changed(read, text, message):
    with pytest.raises(AscendError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_never_taken_for_raw_data(read, encoding):
    assert read("# 输出\r\n1\r\n2\r\n", "y.out", encoding, dtype="int16") == [1, 2]
    for name, text in (("y.dat", "1\n2\n"), ("y.bin", "1\n2\n"), ("y.dat", "1 2 34")):
        with pytest.raises(AscendError, match="could be text or raw"):
            read(text, name, encoding, dtype="int16")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("form", ["%s", "%.9g", "%g", "%f", "%.4f", "%.2f", "%.3e"])
def test_printed_floats_come_back_exactly_or_are_refused(read, rng, dtype, form):
    values = (rng.standard_normal(200) * np.logspace(-4, 1, 200)).astype(dtype)
    text = "\n".join(form % value for value in values)
    if form in ("%s", "%.9g") or (form, dtype) == ("%g", "float16"):
        assert read(text, dtype=dtype) == values.tolist()
    else:
        with pytest.raises(AscendError, match="too few digits"):
            read(text, dtype=dtype)


def test_typed_floats_are_the_nearest_values(read):
    assert read("0.1 0.02 3", dtype="float32") == np.float32([0.1, 0.02, 3]).tolist()


def test_text_of_the_size_of_raw_data(read):
    with pytest.raises(AscendError, match="could be text or raw"):
        read("1\n2\n", "y.out", dtype="int16", shape=2)
    assert read("1\n2\n", "y.raw", dtype="int16") == [0x0A31, 0x0A32]
    assert read("1\n2\n", "y.bin", dtype="int16", shape=2) == [0x0A31, 0x0A32]


@pytest.mark.parametrize("name", ["y.bin", "y.dat", "y.out"])
def test_ordinary_raw_data_stays_raw(tmp_path, rng, name):
    for dtype in ("int8", "int16", "int32"):
        constants = [np.full(64, value) for value in (0, 10, 32, 49)]
        for values in (*constants, np.arange(100), rng.integers(-128, 128, 64)):
            values.astype(dtype).tofile(tmp_path / name)
            assert read_tensor(tmp_path / name, dtype=dtype).tolist() == values.tolist()
