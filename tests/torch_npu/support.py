"""Random tensors, and packing written in torch alone."""

import pytest

import ascendjax as aj

torch = pytest.importorskip("torch")

A2, A3, A950 = aj.TorchNpu("A2"), aj.TorchNpu("A3"), aj.TorchNpu("950")
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4, E8M0 = 296, 293


def integers(*shape, low=-8, high=8, dtype=torch.int8):
    return torch.randint(low, high, shape).to(dtype)


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def powers_of_two(*shape, dtype=torch.float32):
    return (2.0 ** torch.randint(-3, 1, shape)).to(dtype)


def cut_to_19_bits(scale):
    return (scale.view(torch.int32) & -(2**13)).view(torch.float32)


def pack_int4(codes):
    nibbles = (codes.long() & 15).unflatten(-1, (-1, 8))
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def pack_fp4(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def mx_matrix(*shape, fp4=False):
    """The codes, the scales and the values of an MX matrix that has k last."""
    codes = torch.randint(0, 16, shape)
    exponents = torch.randint(126, 129, (*shape[:-1], shape[-1] // 32))
    values = E2M1_VALUES[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, -1)
    stored = pack_fp4(codes) if fp4 else E2M1_VALUES[codes].to(torch.float8_e4m3fn)
    return stored, exponents.to(torch.uint8).unflatten(-1, (-1, 2)), values


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check(module, function, expected, *args, **kwargs):
    """The function gives `expected`, which passes `verify`, while its negative fails."""
    assert_equal(getattr(module, function)(*args, **kwargs), expected)
    report = module.verify(expected, function, *args, **kwargs)
    assert (report.verdict, report.operator) == ("pass", function)
    wrong = [-y for y in expected] if isinstance(expected, list) else -expected
    assert module.verify(wrong, function, *args, **kwargs).verdict == "fail"
