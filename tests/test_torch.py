"""torch tensors wherever an array is taken, and `to_torch`."""

import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from tests.oracles.numbers import assert_same

torch = pytest.importorskip("torch")

E4M3 = aj.Quantizer("float8_e4m3fn", "channel")
X = np.linspace(-3, 5, 4 * 64).reshape(4, 64).astype(ml_dtypes.bfloat16)
CODES = X.astype(ml_dtypes.float8_e4m3fn)
SCALE = np.float32([[1], [2], [3], [4]])
LANES = np.arange(128, dtype=np.int16)


def parameter(x):
    """The same values in torch, by way of float64, as a parameter where they are floats."""
    if "float" not in x.dtype.name:
        return torch.tensor(x)
    return torch.nn.Parameter(torch.tensor(x.astype(np.float64)).to(getattr(torch, x.dtype.name)))


def in_buffer(values):
    view = aj.vector.LocalTensor(0, np.int16, 128)
    return aj.vector.UnifiedBuffer.zeros().write(view, values).read(view)


CALLS = {
    "encode": (lambda x: aj.encode(x, "int8", saturate=True), X),
    "decode": (aj.decode, CODES),
    "quantize": (lambda x, scale: aj.quantize(x, E4M3, scale=scale), X, SCALE),
    "fake_quantize": (lambda x: aj.fake_quantize(x, E4M3), X),
    "scale_for": (E4M3.scale_for, X),
    "from_codes": (lambda *parts: aj.QuantizedArray.from_codes(*parts, E4M3), CODES, SCALE),
    "split_k": (lambda x: aj.split_k(x, 2), X),
    "quant_matmul": (
        lambda x1, x2, s1, s2, b: aj.quant_matmul(x1, x2, x1_scale=s1, x2_scale=s2, bias=b),
        *(CODES, CODES.T, SCALE, SCALE.T, X[0, :4]),
    ),
    "grouped_matmul": (
        lambda x1, x2, sizes: aj.grouped_matmul(x1, x2, sizes, group_list_type="sizes"),
        *(X, X.reshape(2, 64, 2), np.int64([1, 3])),
    ),
    "linear": (lambda x, w, b: aj.linear(x, w, b, recipe="int8"), X, X.T, X[0, :4]),
    "ands": (lambda *parts: aj.ands(*parts, count=99), LANES, LANES, np.array(6, np.int16)),
    "write": (in_buffer, LANES),
    "pack_fractal_nz": (aj.aclnn.pack_fractal_nz, X),
    "unpack_fp4": (aj.aclnn.unpack_fp4, np.uint8([0xF1])),
    "pack_scale": (aj.aclnn.pack_scale, SCALE[:, 0]),
    "compare": (lambda *pair: np.array(aj.compare(*pair).max_abs_error), CODES, X),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_gives_what_its_array_gives(name):
    call, *arrays = CALLS[name]
    jax.tree.map(assert_same, call(*map(parameter, arrays)), call(*arrays))


def test_verify_takes_a_list_of_each_ranks_tensors():
    x, w = parameter(X), parameter(X).t()
    y = (x.double() @ w.double()).bfloat16() * 2
    assert aj.verify(list(y.chunk(2)), [x, x], [w, w], target=None).verdict == "pass"
    assert aj.verify(y / 2, [x, x], [w, w], target=None).verdict == "fail"


@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint16"]
)
def test_every_code_keeps_its_value_and_its_bits(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(16, -1)
    tensor = aj.to_torch(codes.T)
    assert tensor.dtype == getattr(torch, name)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(tensor.float().numpy(), codes.T.astype(np.float32))
    assert aj.split_k(tensor.t(), 1).tobytes() == codes.tobytes()


def test_to_torch_copies_and_keeps_odd_shapes():
    source = np.array(2**60 + 1)
    tensor = aj.to_torch(source)
    source[...] = 0
    assert tensor.shape == () and tensor.item() == 2**60 + 1
    assert aj.to_torch(jax.numpy.zeros((0, 3), bool)).shape == (0, 3)
    assert aj.to_torch(np.array([-8, 7], ml_dtypes.int4)).tolist() == [-8, 7]


def test_fp4_is_paired_along_the_contiguous_axis():
    codes = np.array([[0.5, -6, 1, 2], [3, 4, 0, 1.5]], ml_dtypes.float4_e2m1fn)
    tensor = aj.to_torch(codes)
    assert tensor.view(torch.uint8).tolist() == [[0xF1, 0x42], [0x65, 0x30]]
    assert_same(aj.split_k(tensor, 1)[0], codes)
    assert_same(aj.split_k(tensor.t(), 1)[0], codes.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aj.quantize(torch.eye(2).to_sparse(), E4M3), "x is a sparse"),
        (lambda: aj.compare(torch.empty(2, device="meta"), X), "actual is a sparse"),
        (lambda: aj.to_torch(aj.quantize(X, E4M3)), "x is a QuantizedArray"),
        (lambda: aj.to_torch(np.zeros(3, ml_dtypes.float4_e2m1fn)), "even length"),
        (lambda: jax.jit(aj.to_torch)(1.0), "outside jit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(aj.AscendError, match=message):
        call()


@pytest.mark.slow
def test_torch_is_not_imported_for_arrays():
    program = (
        "import sys, ascendjax as aj; aj.compare([1.0], [1.0]); aj.to_torch; "
        "assert 'jax' not in sys.modules; aj.split_k([1.0], 1); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
