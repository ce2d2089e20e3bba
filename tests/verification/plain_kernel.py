"""Calls of every operator, and a simple NumPy kernel to which the tests add bugs."""

import dataclasses
import functools

import ml_dtypes
import numpy as np

import ascendjax as aj

BF16, E4M3, F32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32
RANKS, M, K, N = 4, 64, 256, 96
SIZES = (20, 0, 31, 13)
SUMMED = "matmul_reduce_scatter", "matmul_all_reduce"


@dataclasses.dataclass(frozen=True)
class Call:
    """The arrays have a leading axis, of length 1 where the operator has none."""

    operator: str
    dtype: type
    x1: np.ndarray
    x2: np.ndarray
    x1_scale: np.ndarray | None = None
    x2_scale: np.ndarray | None = None
    x2_offset: np.ndarray | None = None
    bias: np.ndarray | None = None
    residual: np.ndarray | None = None
    sizes: tuple[int, ...] = SIZES
    group_size: object = None

    def but(self, **changes):
        """Returns the call with other arrays. A function is applied to a copy of the array."""
        new = {k: v(getattr(self, k).copy()) if callable(v) else v for k, v in changes.items()}
        return dataclasses.replace(self, **new)

    def factors(self):
        """The float64 matrices with their scales applied, one pair for each partial."""
        a, b = self.x1.astype(float), self.x2.astype(float)
        if self.x2_offset is not None:
            b = b + _spread(self.x2_offset, b.shape, 1)
        a = a if self.x1_scale is None else a * _spread(self.x1_scale, a.shape, 2)
        b = b if self.x2_scale is None else b * _spread(self.x2_scale, b.shape, 1)
        return a.reshape(1, -1, a.shape[2]) if self.operator == "all_gather_matmul" else a, b

    def exact(self):
        """Each partial, before any rounding and without the residual."""
        y = np.matmul(*self.factors())
        if self.x1.dtype.kind in "iu" and self.dtype != np.int32:
            y = self._scaled_sum()
        y = y if self.bias is None else y + self.bias.astype(y.dtype)[:, None]
        if self.operator == "grouped_matmul":
            experts = np.repeat(np.arange(len(self.sizes)), self.sizes)
            return y[experts, np.arange(len(experts))][None]
        return y

    def _scaled_sum(self):
        """Scales in the operator's order. The integer sum is exact, so no other order passes."""
        total = np.matmul(*self.but(x1_scale=None, x2_scale=None).factors()).astype(F32)
        s1, s2 = self.x1_scale.astype(F32), self.x2_scale.astype(F32)
        s1 = s1.reshape(1, -1, 1) if self.operator == "all_gather_matmul" else s1
        return (
            total * s2 * s1 if self.operator in ("matmul", "grouped_matmul") else total * (s1 * s2)
        )

    def partials(self):
        y = self.cast(self.exact())
        return y if self.residual is None else self.cast(y + self.residual.astype(F32))

    def cast(self, y):
        with np.errstate(all="ignore"):
            return (
                y.astype(self.dtype if self.dtype == np.int32 else F32)
                .astype(self.dtype)
                .astype(float)
            )

    def run(self, partials=None):
        """The results of all ranks, joined along the rows."""
        y = self.partials() if partials is None else self.cast(partials)
        if self.operator in SUMMED:
            y = functools.reduce(np.add, y if self.dtype == np.int32 else y.astype(F32))
            y = np.tile(y, (RANKS, 1)) if self.operator == "matmul_all_reduce" else y
        return self.cast(y).reshape(-1, y.shape[-1])

    def verify(self, output, **options):
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        if self.operator == "grouped_matmul":
            options |= {"group_list": list(self.sizes), "group_list_type": "sizes"}
            arrays = {k: v[0] if k.startswith("x1") else v for k, v in arrays.items()}
        elif len(self.x1) == 1:
            arrays = {k: v[0] for k, v in arrays.items()}
        with np.errstate(all="ignore"):
            output = output.astype(self.dtype)
        options |= {"operator": self.operator, "group_size": self.group_size}
        return aj.verify(output, **arrays, **options, output_dtype=self.dtype, target=None)


def _spread(scale, shape, k_axis):
    if scale.ndim == 4:  # MX codes, in pairs.
        codes = np.moveaxis(scale, 3, k_axis + 1).reshape(
            *(-1 if i == k_axis else x for i, x in enumerate(shape))
        )
        scale = 2.0 ** (codes.astype(int) - 127)
    for axis in (1, 2):
        scale = np.repeat(scale, shape[axis] // scale.shape[axis], axis)
    return scale.astype(float)


@functools.cache
def call(operator, scheme, *extras, dtype=BF16, shape=(M, K, N)):
    """A call on seeded random data. `extras` are "bias", "residual" and "batch"."""
    rng, (m, k, n) = np.random.default_rng(0), shape
    count = RANKS if operator not in ("matmul", "quant_matmul") or "batch" in extras else 1
    own = 1 if operator == "grouped_matmul" else count
    m = m // RANKS if operator == "all_gather_matmul" else m

    def scales(*shape):
        return rng.uniform(0.005, 0.02, shape).astype(F32)

    def codes(*shape, largest=127):
        return rng.integers(-largest, largest + 1, shape).astype(np.int8)

    x1, x2 = rng.normal(size=(own, m, k)), rng.normal(size=(count, k, n))
    if scheme == "plain":
        arrays = {"x1": x1.astype(dtype), "x2": x2.astype(dtype)}
    elif scheme == "int8":
        arrays = {"x1": codes(own, m, k), "x2": codes(count, k, n)}
        if dtype != np.int32:
            arrays |= {"x1_scale": scales(own, m, 1), "x2_scale": scales(count, 1, n)}
    elif scheme == "weights":
        arrays = {"x1": x1.astype(dtype), "x2": codes(count, k, n, largest=7), "group_size": 64}
        arrays["x2_scale"] = scales(count, k // 64, n).astype(dtype)
        arrays["x2_offset"] = codes(count, k // 64, n, largest=3).astype(dtype)
    else:
        arrays = {"x1": (8 * x1).astype(E4M3), "x2": (8 * x2).astype(E4M3)}
    if scheme == "block":
        arrays |= {"x1_scale": scales(own, m, k // 64), "x2_scale": scales(count, k // 64, n // 32)}
        arrays["group_size"] = 1, 32, 64
    if scheme == "mx":
        arrays["x1_scale"] = rng.integers(121, 125, (own, m, k // 64, 2)).astype(np.uint8)
        arrays["x2_scale"] = rng.integers(121, 125, (count, k // 64, n, 2)).astype(np.uint8)
    if "bias" in extras:
        arrays["bias"] = (4 * rng.normal(size=(count, n))).astype(
            dtype if scheme in ("plain", "weights") else F32
        )
    if "residual" in extras:
        arrays["residual"] = (4 * rng.normal(size=(count, m, n))).astype(dtype)
    return Call(operator, dtype, **arrays)
