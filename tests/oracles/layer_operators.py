"""matmul, matmul_all_reduce and grouped_matmul in plain NumPy: what each chip takes, and its bits.

The inputs are drawn so that every sum over k is exact, and any correct accumulator has these bits.
"""

import dataclasses
import itertools

import numpy as np

from tests.oracles.matmul import Case, ceil, saturated, t19
from tests.oracles.numbers import DTYPES, codes_of, values

f32 = np.float32
F16, BF16, F32, I32, WORD = "float16", "bfloat16", "float32", "int32", "int64"
E4M3, E5M2, HIF8, E2M1 = "float8_e4m3fn", "float8_e5m2", "hifloat8", "float4_e2m1fn"
MATMUL, ALL_REDUCE, GROUPED = OPERATORS = ("matmul", "matmul_all_reduce", "grouped_matmul")
BLOCKS = {"mx": "mx", "block": (128, 128), "row_block": (1, 128)}
GROUP = 32


@dataclasses.dataclass(frozen=True)
class Call:
    """s1 and s2 are None, "tensor", "channel", "group" or a key of BLOCKS."""

    operator: str
    target: str | None
    x1: str
    x2: str
    s1: str | None = None
    s2: str | None = None
    s2_dtype: str | None = None
    bias: str | None = None
    out: str = BF16
    offset: bool = False
    transpose: bool = False
    residual: bool = False

    def __str__(self):
        fields = dataclasses.asdict(self).items()
        return "-".join(name if value is True else value for name, value in fields if value)

    @property
    def family(self):
        if self.x1 in (F16, BF16):
            return "plain" if self.x2 in (F16, BF16) else "weight_only"
        return "blocks" if self.s2 in BLOCKS else "int8" if self.x1 == "int8" else "fp8"

    @property
    def options(self):
        options = {"x1_dtype": self.x1, "x2_dtype": self.x2, "output_dtype": self.out}
        options |= {"target": self.target, "transpose_x2": self.transpose}
        if self.s2 == "group":
            options["group_size"] = GROUP
        if self.s1 == "row_block":
            options["group_size"] = (1, 128, 128)
        return options

    def _blocks(self, shape):
        scalings = BLOCKS[self.s1], BLOCKS[self.s2]
        return Case(self.x1, self.x2, *scalings, self.bias, self.out, self.transpose, shape)

    def draw_one(self, rng, shape):
        """The arrays of one product."""
        m, _, n = shape
        if self.family == "blocks":
            arrays = {name: x[0] for name, x in self._blocks(shape).draw(rng, 1)[0].items()}
        elif self.family == "weight_only":
            arrays = self._draw_weight_only(rng, shape)
        else:
            case = Case(self.x1, self.x2, transpose=self.transpose, shape=shape)
            arrays = {name: x[0] for name, x in case.draw(rng, 1)[0].items()}
            if self.s1:
                arrays["x1_scale"] = rng.uniform(0.1, 1, m if self.s1 == "channel" else 1)
                arrays["x1_scale"] = arrays["x1_scale"].astype(f32)
            if self.s2:
                scale = rng.uniform(1e-4, 8e-4, n if self.s2 == "channel" else 1)
                scale = (scale * (1 if self.x1 == "int8" else 1000)).astype(f32)
                words = t19(scale).view(np.uint32).astype(np.int64) | 1 << 46
                is_word = self.s2_dtype == WORD
                arrays["x2_scale"] = words if is_word else scale.astype(DTYPES[self.s2_dtype])
        if self.bias == I32:  # Some are above 2**24, where float32 would round them.
            arrays["bias"] = (rng.uniform(-1, 1, n) * 2.0 ** rng.integers(8, 26, n)).astype("i4")
        elif self.bias:
            arrays["bias"] = rng.normal(0, 9, n).astype(DTYPES[self.bias])
        if self.residual:
            arrays["residual"] = rng.normal(0, 9, (m, n)).astype(DTYPES[self.out])
        return arrays

    def _draw_weight_only(self, rng, shape):
        """The dequantized weights stay far from 0, which keeps their sums exact."""
        m, k, n = shape
        if self.x2 == "int8":
            w, low = rng.integers(40, 128, (k, n)) * rng.choice([-1, 1], (k, n)), -2
        else:
            w, low = rng.integers(-8, 8, (k, n)), 10
        scales = {"tensor": (1,), "channel": (n,), "group": (ceil(k, GROUP), n)}[self.s2]
        scale, offset = rng.uniform(1, 2, scales), rng.uniform(low, low + 4, scales)
        if self.target is None:  # The weights stay in float32, so they must be short already.
            scale, offset = np.round(scale * 8) / 8, np.round(offset * 4) / 4
        arrays = {"x2": codes_of(w, self.x2), "x2_scale": scale / 16, "x2_offset": offset}
        for name in ("x2_scale", "x2_offset"):
            arrays[name] = arrays[name].astype(DTYPES[self.s2_dtype])
        if not self.offset:
            del arrays["x2_offset"]
        arrays = {name: x.T if self.transpose else x for name, x in arrays.items()}
        return {"x1": rng.integers(-1, 2, (m, k)).astype(DTYPES[self.x1]), **arrays}

    def draw(self, rng, shape, count=2):
        """The arrays of the call, on `count` ranks or with `count` experts."""
        if self.operator == MATMUL:
            return self.draw_one(rng, shape)
        drawn = [self.draw_one(rng, shape) for _ in range(count)]
        arrays = {name: np.stack([one[name] for one in drawn]) for name in drawn[0]}
        if self.operator == GROUPED:
            arrays |= {name: x for name, x in drawn[0].items() if name.startswith("x1")}
        return arrays

    def rounded(self, y):
        return y.astype(DTYPES[self.out]).astype(f32)

    def weights(self, x2, x2_scale, x2_offset=None):
        """The dequantized (k, n) weights of a weight-only call."""

        def spread(scale):
            scale = (scale.T if self.transpose else scale).astype(f32)
            return scale[np.arange(len(w)) // GROUP] if self.s2 == "group" else scale

        w = values(x2.T if self.transpose else x2, self.x2).astype(f32)
        w = w if x2_offset is None else w + spread(x2_offset)
        if self.target is None:
            return w * spread(x2_scale)
        if self.target == "950" or self.out == F16:
            w = self.rounded(w)
        return self.rounded(w * spread(x2_scale))

    def product(self, x1, x2, bias=None, x1_scale=None, x2_scale=None, x2_offset=None):
        """One product, in the output dtype."""
        if self.family == "blocks":
            return self._blocks(None).partial(x1, x2, bias, x1_scale, x2_scale)
        if self.family == "weight_only":
            w, x2_scale = self.weights(x2, x2_scale, x2_offset), None
        else:
            w = values(x2.T if self.transpose else x2, self.x2)
        acc = values(x1, self.x1) @ w.astype(np.float64)
        if self.bias == I32:
            acc, bias = acc + bias, None
        if self.out == I32:
            return acc.astype(np.int32)
        bias = None if bias is None else bias.astype(f32)
        return self._finish(acc.astype(f32), bias, x1_scale, x2_scale).astype(DTYPES[self.out])

    def _finish(self, y, bias, s1, s2):
        def plus_bias(y):
            return y if bias is None else y + bias

        def output_stage(y):
            return saturated(y, self.out) if self.x1 == "int8" else y

        if s2 is None:
            twice = (self.operator, self.target, self.family) == (ALL_REDUCE, "950", "plain")
            return plus_bias(self.rounded(y) if twice else y)
        if self.s2_dtype == WORD:
            return output_stage(plus_bias(y) * t19(s2.astype(np.uint32).view(f32)))
        s1, s2 = f32(1) if s1 is None else s1[:, None], s2.astype(f32)
        if self.operator == ALL_REDUCE:
            return plus_bias(y) * s2 * s1
        one_scale = self.s2 == "tensor" and self.s1 != "channel"
        if (self.operator, self.target) == (MATMUL, "950") and one_scale and bias is None:
            return output_stage(y * t19(s1 * s2))
        return plus_bias(y * s2 * s1)

    def partials(self, arrays):
        """What each rank of matmul_all_reduce sends."""
        partials = []
        for rank in range(len(arrays["x1"])):
            own = {name: x[rank] for name, x in arrays.items()}
            residual = own.pop("residual", None)
            q = self.product(**own)
            partials.append(q if residual is None else (f32(q) + f32(residual)).astype(q.dtype))
        return np.stack(partials)

    def grouped(self, arrays, pairs):
        """grouped_matmul, for (expert, size) pairs."""
        everywhere = [
            self.product(**{name: x if "x1" in name else x[expert] for name, x in arrays.items()})
            for expert in range(len(arrays["x2"]))
        ]
        result, start = np.zeros_like(everywhere[0]), 0
        for expert, size in pairs:
            result[start : start + size] = everywhere[expert][start : start + size]
            start += size
        return result


def all_reduce(partials, order=None, stepwise=False):
    """The (m, n) sum of (R, m, n) partials: by default ascending in float32, from +0."""
    total = np.zeros(partials.shape[1:], f32)
    for rank in order or range(len(partials)):
        total = total + partials[rank].astype(f32)
        total = total.astype(partials.dtype).astype(f32) if stepwise else total
    return total.astype(partials.dtype)


def digit_kernel(x, w, scale, offset, bias, bits):
    """A2's weight-only kernel for few rows. w is (k, n) codes; scale and offset are (groups, n).

    Each row of x is divided by its largest magnitude and split into integer digits of `bits` bits.
    """
    top, count = (f32(127.499), 2) if bits == 8 else (f32(7.49), 3)
    dtype, x, width = x.dtype, x.astype(f32), len(w) // len(scale)
    peak = np.maximum(np.abs(x).max(axis=1, keepdims=True), f32(1e-30))
    rest, weight, digits = x / peak * top, peak / top, []
    for _ in range(count):
        digits.append((np.rint(rest), weight))
        rest, weight = (rest - np.rint(rest)) * (2 * top), weight / (2 * top)
    y = np.zeros((len(x), w.shape[1]), f32)
    for group, (s, o) in enumerate(zip(scale.astype(f32), offset.astype(f32), strict=True)):
        ks = slice(group * width, (group + 1) * width)
        codes = w[ks].astype(np.float64)
        total = sum(f32(digit[:, ks] @ codes) * weight for digit, weight in digits)
        y += (total + x[:, ks].sum(axis=1, keepdims=True) * o) * s
    y += bias.astype(f32)
    return (y.astype(np.float64) * (1 + 2.0**-22)).astype(dtype)  # Ties go away from zero.


def neighbourhood(operator, target):
    """Calls of every family, with every dtype of scale, bias and output. Few are legal."""
    lines, outputs = ("tensor", "channel"), (F16, BF16, F32, I32)
    inputs = [(x, x, None, None, None) for x in (F16, BF16)] + [(F16, BF16, None, None, None)]
    inputs += [("int8", "int8", None, None, None)]
    for pair in (("int8", "int8"), (E4M3, E5M2), (HIF8, HIF8)):
        dtypes = (F32, BF16, F16, WORD) if pair[0] == "int8" else (F32, BF16, WORD)
        inputs += [(*pair, *s) for s in itertools.product((None, *lines), lines, dtypes)]
    for pair in ((E5M2, E4M3), (HIF8, HIF8), (E2M1, E2M1), (E4M3, E2M1)):
        inputs += [(*pair, s1, s1.removeprefix("row_"), None) for s1 in BLOCKS]
    for x1, x2, s2 in itertools.product((F16, BF16), ("int8", "int4"), (*lines, "group")):
        inputs += [(x1, x2, None, s2, dtype) for dtype in (x1, F32)]
    for one, bias, out in itertools.product(inputs, (None, I32, F32, F16, BF16), outputs):
        call = Call(operator, target, *one, bias, out)
        yield call
        if call.s2 == "mx":
            yield dataclasses.replace(call, transpose=True)


def takes(c):
    """Whether the chip takes the call, or None where the vendor does not say."""
    if c.target == "A3" and c.operator == ALL_REDUCE:
        return False
    if c.target != "950" and c.family in ("fp8", "blocks"):
        return False
    if c.out == I32 and c.family != "int8":
        return False
    rules = {"plain": _plain, "int8": _int8, "fp8": _fp8, "blocks": _blocks}
    return rules.get(c.family, _weight_only)(c)


def is_computed_here(c):
    """Whether the chip takes the call, with an offset if it needs one, and `Call` computes it."""
    with_offset = dataclasses.replace(c, offset=c.family == "weight_only")
    return takes(with_offset) and not _is_deployed_form(c)


def _is_deployed_form(c):
    """Whether a grouped call has one of the forms whose arithmetic is in `oracles.deployed`."""
    if c.operator != GROUPED or c.family in ("plain", "weight_only"):
        return False
    if c.family == "blocks":
        return c.s2 == "block" or (c.x1, c.x2) == (E4M3, E2M1)
    return c.s2 == "tensor" or c.s2_dtype == WORD or (c.family == "fp8" and c.s1 != "channel")


def _wide_biases(c):
    return (None, c.out, F32) if c.target == "950" else (None, F16 if c.out == F16 else F32)


def _plain(c):
    if not c.x1 == c.x2 == c.out or c.bias not in (None, c.out, F32):
        return False
    if c.operator == MATMUL:
        return True if c.bias is None else None
    return c.bias in (_wide_biases(c) if c.operator == GROUPED else (None, c.out))


def _weight_only(c):
    if not c.x1 == c.s2_dtype == c.out:
        return False
    if c.operator == ALL_REDUCE:
        return c.bias in (None, c.out)
    if c.operator == GROUPED and (c.s2 == "tensor" or (c.s2, c.x2) == ("group", "int8")):
        return False
    if (c.operator, c.target, c.x2) == (GROUPED, "A2", "int8") and not c.offset:
        return False
    return c.bias in ((None, F16) if c.out == F16 else _wide_biases(c))


def _int8(c):
    integer_bias, pair = c.bias in (None, I32), (c.s2_dtype, c.out)
    if c.s1 == "tensor":
        return False
    if c.operator == ALL_REDUCE:
        pairs = [(BF16, BF16), (F32, F16) if c.s1 else (WORD, F16)]
        return integer_bias and pair in pairs
    if c.operator == GROUPED:
        if c.s2_dtype == WORD:
            on_a2 = c.out == I32 and c.s2 == "channel"
            return (
                integer_bias and not c.s1 and (c.out in (F16, BF16) if c.target == "950" else on_a2)
            )
        if c.out == I32 or c.s2 is None:
            return integer_bias and pair == (None, I32)
        pairs = [(BF16, BF16), (F32, F16)] + [(F32, BF16)] * (c.target == "950")
        float_bias = c.target == "950" and c.bias in (F32, c.out)
        has_layout = c.s2 == "channel" or c.target == "950"
        return has_layout and pair in pairs and (integer_bias or float_bias)
    if c.s1:
        pairs = [(F32, F16), (F32, BF16), (BF16, BF16)]
        return pair in pairs and c.bias in (None, I32, F32, c.out)
    if c.s2_dtype == WORD:
        return integer_bias and c.out in ((F16, BF16) if c.target == "950" else (F16,))
    biases = {BF16: (None, I32, F32, BF16), I32: (None, I32)}.get(c.out, ())
    return c.s2_dtype in (F32, BF16) and c.bias in biases


def _fp8(c):
    if c.operator == GROUPED:
        scales = (None, F32), ("channel", F32), (None, WORD)
        return (c.s1, c.s2_dtype) in scales and c.bias is None
    if c.bias not in (None, F32):
        return False
    if c.s2_dtype == WORD:
        return c.s1 is None
    return c.s2_dtype == F32 and c.s1 in ("channel", "tensor" if c.operator == MATMUL else "")


def _blocks(c):
    if c.s2 == "block":
        layouts = {MATMUL: ("block", "row_block"), ALL_REDUCE: ("block",), GROUPED: ("row_block",)}
        return E2M1 not in (c.x1, c.x2) and c.bias is None and c.s1 in layouts[c.operator]
    if c.x1 == HIF8:
        return False
    if (c.x1, c.x2) == (E4M3, E2M1):
        return c.operator != ALL_REDUCE and c.transpose and c.out != F32 and c.bias in (None, c.out)
    if c.operator == ALL_REDUCE and not c.transpose:
        return False
    return c.bias in ((None,) if c.operator == GROUPED and c.x1 != E2M1 else (None, F32))
