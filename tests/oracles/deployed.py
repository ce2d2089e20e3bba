"""Slow NumPy models of the quantized matmuls that people deploy.

They share no code with the library. Each function handles one matrix pair, x of shape (m, k)
and w of shape (k, n), and `by_expert` applies one to every group of rows. Arithmetic on float32
arrays rounds after every operation, as the chips do.
"""

import ml_dtypes
import numpy as np

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64


def f32(x):
    return np.asarray(x).astype(F32)


def column(x):
    """One float32 value for each row, or one for all rows."""
    return f32(x).reshape(-1, 1)


def keep_19_bits(x):
    """Clear the 13 lowest bits of a float32."""
    return (f32(x).view(np.uint32) >> 13 << 13).view(F32)


def floor_to_bfloat16(x):
    """The largest bfloat16 that does not exceed x, as a float32."""
    bits = f32(x).view(np.uint32)
    chopped = bits >> 16 << 16
    return np.where(chopped.view(F32) > f32(x), chopped + 0x10000, chopped).view(F32)


def scale_of(words):
    """The float32 in the low half of each int64 word."""
    return (words & 0xFFFFFFFF).astype(np.uint32).view(F32)


def offset_of(words):
    """The nine-bit two's complement number that starts at bit 37."""
    field = (words >> 37) & 511
    return np.where(field < 256, field, field - 512)


def saturate(x, dtype):
    """Round to dtype, with the largest finite value in place of an overflow."""
    top = F32(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -top, top).astype(dtype)


def is_integer(x):
    return x.dtype.name.startswith("int")


def product(x, w):
    """x @ w, in int64 for integers. A float sum must be exact in float32, in every order."""
    if is_integer(x) and is_integer(w):
        return x.astype(np.int64) @ w.astype(np.int64)
    x, w = x.astype(F64), w.astype(F64)
    largest = (np.abs(x) @ np.abs(w)).max(initial=0)
    assert largest <= 2**24 * grid(x) * grid(w), "this sum would depend on its order"
    return f32(x @ w)


def grid(x):
    """The largest power of two, up to 1, of which every element is a multiple."""
    step = 1.0
    while (x % step).any():
        step /= 2
    return step


def by_expert(function, sizes, rows, experts, **shared):
    """Call `function` for each expert, on its part of `rows` and its entry of `experts`.

    Both map argument names to arrays. Rows that belong to no expert give zeros.
    """
    parts, start = [], 0
    for expert, size in enumerate(sizes):
        mine = {name: a[start : start + size] for name, a in rows.items() if a is not None}
        mine |= {name: a[expert] for name, a in experts.items() if a is not None}
        parts.append(function(**mine, **shared))
        start += size
    parts.append(np.zeros((len(rows["x"]) - start, parts[0].shape[1]), parts[0].dtype))
    return np.concatenate(parts)


def group_products(x, w, groups):
    """The integer product of each of `groups` equal slices of k, as float32."""
    pairs = zip(np.split(x, groups, axis=1), np.split(w, groups, axis=0), strict=True)
    return [f32(product(a, b)) for a, b in pairs]


def float16_group_sum(x, w, words):
    """Scale each group's product into float16, and add the groups in float16, first to last."""
    scales = keep_19_bits(scale_of(np.atleast_2d(words)))
    terms = [saturate(p * scales[g], F16) for g, p in enumerate(group_products(x, w, len(scales)))]
    total = terms[0]
    with np.errstate(over="ignore"):
        for term in terms[1:]:
            total = (total.astype(F64) + term.astype(F64)).astype(F16)
    return f32(total)


def float32_group_sum(x, w, words):
    """The tuned kernel's sum: round each product to float16, then scale and add in float32."""
    scales = scale_of(np.atleast_2d(words))
    total = F32(0)
    for g, p in enumerate(group_products(x, w, len(scales))):
        total = total + f32(saturate(p, F16)) * scales[g]
    return total


def w4a8_correction(w, words):
    """What a checkpoint stores to make up for the 8 that is taken from every activation."""
    scales = scale_of(np.atleast_2d(words)).astype(F64)
    weights = w.astype(F64) * np.repeat(scales, len(w) // len(scales), axis=0)
    return f32(8 * weights.sum(axis=0))


def w4a8(x, w, words, s1, correction, dtype, offset=None, group_sum=float16_group_sum):
    """int8 by int4, with each activation split into two signed four-bit digits."""
    high, rest = np.divmod(x.astype(np.int64), 16)
    y = group_sum(high, w, words) * F32(16) + group_sum(rest - 8, w, words)
    y = y + correction
    if offset is not None:
        y = y + column(x.astype(np.int64).sum(axis=1)) * offset
    return (y * column(s1)).astype(dtype)


def unsplit(x, w, words, dtype, s1=None):
    """Grouped W4A4, and W4A8 with group scales and no correction: x is its own only digit."""
    y = float16_group_sum(x, w, words)
    return (y if s1 is None else y * column(s1)).astype(dtype)


def w4a8_unsplit_per_channel(x, w, words, s1, dtype):
    """Grouped W4A8 with one scale for each column and no correction."""
    s2 = floor_to_bfloat16(scale_of(words)) if dtype == BF16 else scale_of(words)
    return (f32(product(x, w)) * s2 * column(s1)).astype(dtype)


def cut_scale(x, w, s2, dtype, bias=None):
    """The matrix unit scales its own output, with 19 bits. Only integer sums saturate."""
    acc = product(x, w)
    y = f32(acc if bias is None else acc + bias) * keep_19_bits(s2)
    return saturate(y, dtype) if is_integer(acc) else y.astype(dtype)


def whole_scales(x, w, s2, dtype, s1=None, bias=None):
    """Scale by s2 and then s1. An integer bias comes before them, and a float bias after."""
    acc = product(x, w)
    if bias is not None and is_integer(bias):
        acc, bias = acc + bias, None
    y = f32(acc) * f32(s2)
    if s1 is not None:
        y = y * column(s1)
    if bias is not None:
        y = y + f32(bias)
    return y.astype(dtype)


def unscaled(x, w, bias):
    """float32 throughout."""
    return product(x, w) + bias


def blocks(x, w, s1, s2, dtype, bias=None, bias_first=False):
    """s1 covers 128 elements of a row, and s2 a square of 128. The last ones may be short."""
    n = w.shape[1]
    y = np.zeros((len(x), n), F32)
    if bias is not None and bias_first:
        y = y + bias
    for j, start in enumerate(range(0, len(w), 128)):
        acc = f32(product(x[:, start : start + 128], w[start : start + 128]))
        y = y + acc * (column(s1[:, j]) * np.repeat(s2[j], 128)[:n])
    if bias is not None and not bias_first:
        y = y + bias
    return y.astype(dtype)


def int8_output(x, w, words, bias=None):
    """Round to a nine-bit integer, add the word's offset, and clamp to eight bits."""
    assert ((words >> 46) & 1).all(), "only signed output is modelled"
    whole = np.rint(cut_scale(x, w, scale_of(words), F32, bias))
    return np.clip(np.clip(whole, -256, 255) + offset_of(words), -128, 127).astype(np.int8)


def mx_values(codes, scales):
    """The values of a matrix whose last axis is k, with E8M0 codes in pairs."""
    powers = 2.0 ** (scales.astype(F64) - 127).reshape(len(codes), 2 * scales.shape[1])
    return codes.astype(F64) * np.repeat(powers, 32, axis=1)[:, : codes.shape[1]]


def w4a8_mx(x, stored_w, s1, s2, dtype, bias=None):
    """E4M3 by E2M1 stored (n, k). The bias passes through dtype at a 64th of its size."""
    y = product(mx_values(x, s1), mx_values(stored_w, s2).T)
    if bias is not None:
        y = y + F32(64) * f32((f32(bias) / F32(64)).astype(dtype))
    return y.astype(dtype)


def a2_weight_only(x, w, scale, offset, bias=None):
    """Add the offset to the codes and scale them. float16 also rounds between the two."""
    scale, offset = np.atleast_2d(scale), np.atleast_2d(offset)
    size = len(w) // len(scale)
    shifted = f32(w) + np.repeat(f32(offset), size, axis=0)
    if x.dtype == F16:
        shifted = f32(shifted.astype(F16))
    y = product(x, (shifted * np.repeat(f32(scale), size, axis=0)).astype(x.dtype))
    return (y if bias is None else y + f32(bias)).astype(x.dtype)
