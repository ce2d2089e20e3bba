"""The operator in plain NumPy, one rounding at a time, and random calls to try it on.

Codes are small enough that every sum over k is exact, so any correct accumulator has these bits.
"""

import dataclasses

import numpy as np

from tests.oracles.numbers import DTYPES, WIDE, codes_of, values

f32 = np.float32


def saturated(y, dtype):
    largest = f32({"float16": 65504, "bfloat16": 255 * 2.0**120}[dtype])
    return np.minimum(np.maximum(y, -largest), largest)


def t19(x):
    return (np.asarray(x, f32).view(np.uint32) & np.uint32(0xFFFFE000)).view(f32)


def ceil(a, b):
    return -(-a // b)


@dataclasses.dataclass(frozen=True)
class Case:
    """A call. A scaling is None, "tensor", "channel", "word", "mx" or (kept, contracted)."""

    x1: str
    x2: str
    s1: object = None
    s2: object = None
    bias: str | None = None
    out: str = "bfloat16"
    transpose: bool = False
    shape: tuple = (24, 290, 133)
    target: str | None = None
    comm_mode: str | None = None

    def __str__(self):
        return "-".join(str(v).replace(" ", "") for v in dataclasses.astuple(self) if v)

    def draw(self, rng, ranks):
        """The call's arrays with a rank axis, and its other keywords."""
        m, k, n = self.shape
        arrays = {
            "x1": _codes(rng, self.x1, self.x2, (ranks, m, k)),
            "x2": _codes(rng, self.x2, self.x1, (ranks, k, n)),
            "x1_scale": _scale(rng, self.s1, ranks, m, k),
            "x2_scale": _scale(rng, self.s2, ranks, n, k),
        }
        if self.bias:
            arrays["bias"] = rng.normal(0, 30, (ranks, n)).astype(DTYPES[self.bias])
        if self.transpose:
            arrays["x2"] = arrays["x2"].swapaxes(1, 2)
        if self.s2 in ("channel", "word") or (
            self.s2 not in (None, "tensor") and not self.transpose
        ):
            arrays["x2_scale"] = arrays["x2_scale"].swapaxes(1, 2)
        options = {"x1_dtype": self.x1, "x2_dtype": self.x2, "output_dtype": self.out}
        options |= {
            "transpose_x2": self.transpose,
            "target": self.target,
            "comm_mode": self.comm_mode,
        }
        blocks = [s if isinstance(s, tuple) else None for s in (self.s1, self.s2)]
        if any(block not in (None, (128, 128)) for block in blocks):
            first, second = blocks[0] or blocks[1], blocks[1] or blocks[0]
            options["group_size"] = (first[0], second[0], first[1])
        return {name: x for name, x in arrays.items() if x is not None}, options

    def partial(self, x1, x2, bias=None, x1_scale=None, x2_scale=None):
        """One rank's partial in the output dtype."""
        a, b = values(x1, self.x1), values(x2.T if self.transpose else x2, self.x2)
        (m, k), n = a.shape, b.shape[1]
        if self.s2 not in (None, "tensor", "channel", "word") and not self.transpose:
            x2_scale = x2_scale.swapaxes(0, 1)
        s1, s2 = _spread(x1_scale, self.s1, m, k), _spread(x2_scale, self.s2, n, k).T
        bias = None if bias is None else bias.astype(f32)
        widths = [s[1] for s in (self.s1, self.s2) if isinstance(s, tuple)]
        with np.errstate(over="ignore", invalid="ignore"):
            if "mx" in (self.s1, self.s2):
                y = _plus(((a * s1) @ (b * s2)).astype(f32), bias)
            elif widths:
                y = np.zeros((m, n), f32)
                for j in range(0, k, widths[0]):
                    block = (a[:, j : j + widths[0]] @ b[j : j + widths[0]]).astype(f32)
                    y = y + _scaled(block, s1[:, j, None].astype(f32), s2[j].astype(f32))
                y = _plus(y, bias)
            else:
                y = self._dequantize(
                    (a @ b).astype(f32), s1[:, :1].astype(f32), s2[:1].astype(f32), bias
                )
            return y.astype(DTYPES[self.out])

    def _dequantize(self, y, s1, s2, bias):
        if self.target is None or self.s2 is None:
            return _scaled(_plus(y, bias), s1, s2)
        if self.target == "950":
            return _plus(y, bias) * t19(s1 * s2)
        if self.s2 != "word":
            return _plus(y * s2 * s1, bias)
        half = saturated(y * s2, "float16").astype(np.float16).astype(f32)
        return half if self.s1 is None else _plus(half * s1, bias)

    def partials(self, arrays):
        ranks = range(len(arrays["x1"]))
        return np.stack([self.partial(**{name: x[r] for name, x in arrays.items()}) for r in ranks])


def _scaled(y, s1, s2):
    """y * (s1 * s2), where the product of the scales has 24 bits and any exponent."""
    fraction, exponent = np.frexp(s1.astype(np.float64) * s2)
    return (y * np.ldexp(fraction.astype(f32).astype(np.float64), exponent)).astype(f32)


def _plus(y, bias):
    return y if bias is None else y + bias


def _codes(rng, format, partner, shape):
    if format == partner == "int8":
        return rng.integers(-128, 128, shape).astype(np.int8)
    numbers = rng.choice([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6], shape) / (
        1 if format == "int8" else 2
    )
    return numbers.astype(DTYPES[format]) if format in WIDE else codes_of(numbers, format)


def _scale(rng, scaling, ranks, kept, k):
    """Kept axis first."""
    if scaling is None:
        return None
    if scaling == "mx":
        codes = rng.integers(125, 130, (ranks, kept, ceil(k, 64), 2)).astype(np.uint8)
        codes[:, :, -1, 1][..., : kept * (ceil(k, 32) % 2)] = 255  # The unused half of a pair.
        return codes.view(DTYPES["float8_e8m0fnu"])
    shapes = {"tensor": (1,), "channel": (kept, 1), "word": (kept, 1)}
    shape = shapes.get(scaling) or (ceil(kept, scaling[0]), ceil(k, scaling[1]))
    scale = rng.normal(0, 0.05, (ranks, *shape)).astype(f32)
    return scale.view(np.int32).astype(np.int64) if scaling == "word" else scale


def _spread(scale, scaling, kept, k):
    """The scale of every element, kept axis first, in float64."""
    i, j = np.indices((kept, k))
    if scaling is None:
        return np.ones((kept, k))
    if scaling == "mx":
        return values(scale, "float8_e8m0fnu")[i, j // 64, j // 32 % 2]
    if scaling == "word":
        scale = t19(scale.astype(np.uint32).view(f32))
    if isinstance(scaling, tuple):
        return scale[i // scaling[0], j // scaling[1]].astype(np.float64)
    return scale.ravel()[i * (scaling != "tensor")].astype(np.float64)


def rank_sum(partials, order="ascending", accumulate="float32", from_zero=True):
    """(R, m, n) partials to (R, m / R, n) shards."""
    ranks, dtype = len(partials), partials.dtype
    shards = partials.reshape(ranks, ranks, -1, partials.shape[-1]).astype(f32)
    result = []
    for d in range(ranks):
        sequence = {
            "ascending": list(range(ranks)),
            "own_first": [d] + [r for r in range(ranks) if r != d],
            "ring": [*range(d + 1, ranks), *range(d + 1)],
        }[order]
        with np.errstate(over="ignore", invalid="ignore"):
            total = shards[sequence[0], d] + f32(0) if from_zero else shards[sequence[0], d]
            for r in sequence[1:]:
                total = total + shards[r, d]
                if accumulate == "stepwise":
                    total = total.astype(dtype).astype(f32)
            result.append(total.astype(dtype))
    return np.stack(result)
