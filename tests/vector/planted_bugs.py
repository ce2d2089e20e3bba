"""Forty kernel mistakes, and a NumPy model of the vector unit that runs them.

They are model-written, without sight of the code of `verify_vector`.
"""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import ascendjax as aj
from ascendjax import vector

BUFFER_BYTES = 248 * 1024


@dataclass(frozen=True)
class Call:
    """One call. Each triple is in the order dst, first source, second source."""

    name: str
    dtype: str
    scalar: object = None
    count: object = None
    mask: object = None
    repeats: int = 1
    blk: tuple = (1, 1, 1)
    rep: tuple = (8, 8, 8)
    counter: bool = False
    from_register: bool = False
    length: int = 2048
    at: object = None  # Byte offsets in a unified buffer, or None for plain arrays.
    element: object = None  # The scalar is this element of the second source.
    round_en: bool = False
    moved: tuple = (0, 0, 0)  # A fault: each tensor starts this many elements later.
    zeroing: bool = False  # A fault: inactive lanes are stored as zeros.
    stale_from: object = None  # A fault: from here on, the first source holds another tile.

    @property
    def type(self):
        return np.dtype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)


def _random(rng, dtype, size):
    if dtype.kind in "iu":
        return rng.integers(0, 256, size * dtype.itemsize, dtype=np.uint8).view(dtype)
    return (rng.normal(size=size) * 5).astype(dtype)


def _data(call, seed):
    rng = np.random.default_rng(seed)
    if call.at is None:
        return [_random(rng, call.type, call.length) for _ in range(3)]
    return [_random(rng, call.type, BUFFER_BYTES // call.type.itemsize)] * 3


def _repeats(call, lanes):
    """Lists which lanes are active in each repeat."""
    lane = np.arange(lanes)
    if call.count is not None or call.counter:
        total = call.mask if call.count is None else call.count
        return [lane < total - start for start in range(0, total, lanes)]
    if isinstance(call.mask, int):
        return [lane < call.mask] * call.repeats
    bits = call.mask[0] | call.mask[1] << 64
    return [np.array([bits >> j & 1 for j in range(lanes)], bool)] * call.repeats


def _compute(call, a, b, scalar):
    dtype = call.type
    if call.name == "shift_right":
        result = a >> scalar
        return result + (a >> (scalar - 1) & 1) if call.round_en else result
    if call.name != "add":
        b = np.full(a.shape, scalar).astype(dtype)
    if call.name == "duplicate":
        return b
    if dtype.kind not in "iu":
        a, b = a.astype(np.float64), b.astype(np.float64)
    operations = {"ands": np.bitwise_and, "ors": np.bitwise_or, "muls": np.multiply}
    return operations.get(call.name, np.add)(a, b).astype(dtype)


def run(call, seed):
    """Returns dst after the call, or the whole buffer as elements of the call's type."""
    dst, first, second = _data(call, seed)
    if call.stale_from is not None:
        first[call.stale_from :] = _data(call, seed + 1000)[1][call.stale_from :]
    size = call.type.itemsize
    block = 32 // size
    starts = [
        at // size + moved for at, moved in zip(call.at or (0, 0, 0), call.moved, strict=True)
    ]
    scalar = call.scalar if call.element is None else second[starts[2] + call.element]
    for r, active in enumerate(_repeats(call, 8 * block)):
        lane = np.arange(8 * block) if call.zeroing else np.flatnonzero(active)
        d, a, b = (
            start + (r * rep + lane // block * blk) * block + lane % block
            for start, rep, blk in zip(starts, call.rep, call.blk, strict=True)
        )
        x = np.zeros(len(lane), call.type) if call.name == "duplicate" else first[a]
        values = _compute(call, x, second[b] if call.name == "add" else None, scalar)
        values[~active[lane]] = 0
        dst[d] = values
    return dst


def _buffer(elements):
    data = elements.view(np.uint8)
    return vector.UnifiedBuffer.zeros().write(vector.LocalTensor(0, "uint8", data.size), data)


def as_bytes(result):
    """Returns the bytes of an array or of a unified buffer."""
    if isinstance(result, vector.UnifiedBuffer):
        result = result.read(vector.LocalTensor(0, "uint8", BUFFER_BYTES))
    return np.asarray(result).tobytes()


def _library_call(call, seed):
    tensors, keywords = _data(call, seed), {}
    if call.at is not None:
        keywords["buffer"] = _buffer(tensors[0])
        tensors = [vector.LocalTensor(at, call.dtype, call.length) for at in call.at]
    dst, first, second = tensors
    scalar = call.scalar if call.element is None else second[call.element :]
    args = {"duplicate": (dst, scalar), "add": tuple(tensors)}.get(call.name, (dst, first, scalar))
    instruction = aj.ands if call.name == "ands" else getattr(vector, call.name)
    if call.count is not None:
        return instruction, (*args, call.count), keywords

    mask = call.mask if isinstance(call.mask, int) else list(call.mask)
    if call.from_register:
        register = vector.MaskRegister(mask, counter=call.counter)
        keywords.update(is_set_mask=False, mask_register=register)
    else:
        keywords["mask"] = mask
        if call.counter:
            keywords["mask_register"] = vector.MaskRegister(counter=True)
    if not call.counter:
        keywords["repeat_time"] = call.repeats
    if call.round_en:
        keywords["round_en"] = True
    if (call.blk, call.rep) != (Call.blk, Call.rep):
        if call.name == "duplicate":
            keywords.update(dst_blk_stride=call.blk[0], dst_rep_stride=call.rep[0])
        elif call.name == "add":
            keywords["repeat_params"] = vector.BinaryRepeatParams(*call.blk, *call.rep)
        else:
            keywords["repeat_params"] = vector.UnaryRepeatParams(*call.blk[:2], *call.rep[:2])
    return instruction, args, keywords


class Bug:
    """An intended call, and the changes with which the device ran it."""

    def __init__(self, seed, kinds, truth, intended, **changes):
        self.seed, self.kinds, self.truth = seed, set(kinds.split()), truth
        self.intended, self.faulty = intended, replace(intended, **changes)

    def __call__(self):
        actual = run(self.faulty, self.seed)
        if self.intended.at is not None:
            actual = _buffer(actual)
        return (actual, *_library_call(self.intended, self.seed), self.kinds, self.truth)

    def check(self):
        """Asserts that this model matches the library, and that the fault shows."""
        actual, instruction, args, keywords, _, _ = self()
        expected = as_bytes(instruction(*args, **keywords))
        assert as_bytes(run(self.intended, self.seed)) == expected, "the model differs"
        assert as_bytes(actual) != expected, "the fault does not show"


BUGS = {
    "tail_rounded_down_to_a_block": Bug(
        100,
        "count",
        "The count 1237 was rounded down to whole blocks, so 1232 elements were written.",
        Call("ands", "int16", 0x3DE7, count=1237),
        count=1232,
    ),
    "mask_words_in_register_order": Bug(
        101,
        "mask",
        "The two mask words were swapped.",
        Call("ands", "uint16", 0x7A3C, mask=(0x00FF3C00F0F01E77, 0x1B6D), repeats=5),
        mask=(0x1B6D, 0x00FF3C00F0F01E77),
    ),
    "mask_built_with_a_32_bit_shift": Bug(
        102,
        "mask",
        "The mask of 43 lanes was built as (1 << 43) - 1 in 32 bits, which gave 11 lanes.",
        Call("ands", "int16", 0x1FF3, mask=(2**43 - 1, 0), repeats=7),
        mask=(2**11 - 1, 0),
    ),
    "row_pitch_without_padding": Bug(
        103,
        "stride",
        "The source's repeat stride was 6 blocks, not the padded pitch of 7.",
        Call("ands", "uint16", 0xF81F, mask=91, repeats=13, rep=(6, 7, 8)),
        rep=(6, 6, 8),
    ),
    "hexadecimal_typed_as_decimal": Bug(
        104,
        "scalar",
        "The scalar 0x1770 was typed as the decimal 1770.",
        Call("ands", "int16", 0x1770, count=777),
        scalar=1770,
    ),
    "pong_half_read_on_a_ping_turn": Bug(
        105,
        "offset",
        "The source was the other half of a double buffer, 2976 bytes later.",
        Call("ands", "uint16", 0xE3F8, count=1480, length=1488, at=(20480, 4096, 0)),
        moved=(0, 1488, 0),
    ),
    "counter_mode_never_set": Bug(
        106,
        "mask count",
        "Normal mode was still set, so the total of 717 was clamped to one repeat of 128 lanes.",
        Call("ands", "int16", 0x5EED, mask=717, counter=True, rep=(9, 8, 8)),
        counter=False,
    ),
    "or_left_from_the_line_above": Bug(
        107,
        "instruction",
        "The device ran ors in place of ands.",
        Call(
            "ands",
            "uint16",
            0x0C71,
            mask=(0xAAAAAAAAAAAAAAAA, 0x2AAAAAAA),
            repeats=6,
            at=(8192, 8192, 0),
        ),
        name="ors",
    ),
    "wide_scalar_through_an_unsigned_int": Bug(
        108,
        "scalar",
        "The 64-bit scalar lost its upper 32 bits.",
        Call("ands", "int64", 0x0003FFE0FFFF81C0, count=173, length=256),
        scalar=0xFFFF81C0,
    ),
    "tail_tile_with_the_full_width": Bug(
        109,
        "mask stride",
        "The full tile's width of 112 replaced the tail's 75, so the mask was 112 and dst's repeat"
        " stride was 7, not 5.",
        Call("ands", "int16", 0x6DB6, mask=75, repeats=9, rep=(5, 7, 8)),
        mask=112,
        rep=(7, 7, 8),
    ),
    "repeats_wrap_in_a_byte": Bug(
        110,
        "count",
        "A total of 283 repeats passed through 8 bits, so only 27 repeats ran.",
        Call("adds", "float32", 0.37, count=283 * 64, length=18432),
        count=27 * 64,
    ),
    "scale_not_inverted": Bug(
        111,
        "scalar",
        "The device multiplied by 11.3125 in place of its reciprocal.",
        Call("muls", "float16", 0.08837890625, mask=104, repeats=11),
        scalar=11.3125,
    ),
    "shift_counts_the_sign_bit": Bug(
        112,
        "scalar",
        "The shift was 13, not 12.",
        Call("shift_right", "int32", 12, mask=53, repeats=10),
        scalar=13,
    ),
    "padding_mask_inverted": Bug(
        113,
        "mask",
        "The mask was inverted, so the 37 valid lanes were filled and the padding was not.",
        Call("duplicate", "float32", -30000.0, mask=(2**64 - 2**37, 0), repeats=14),
        mask=(2**37 - 1, 0),
    ),
    "bias_row_not_broadcast": Bug(
        114,
        "stride",
        "The second source's repeat stride was left at 8, not 0.",
        Call("add", "float16", mask=96, repeats=12, rep=(6, 6, 0)),
        rep=(6, 6, 8),
    ),
    "byte_offset_used_as_an_index": Bug(
        115,
        "offset",
        "A byte offset of 352 was used as an index, so dst started 264 elements late.",
        Call("adds", "int32", -70913, count=419, length=1024, at=(16384 + 352, 1024, 0)),
        moved=(264, 0, 0),
    ),
    "stride_fields_grouped_by_tensor": Bug(
        116,
        "stride",
        "The strides were given tensor by tensor, so the source's block stride was 16 and dst's "
        "repeat stride was 1.",
        Call("muls", "bfloat16", 1.703125, mask=128, repeats=2, blk=(2, 1, 1), rep=(16, 8, 8)),
        blk=(2, 16, 1),
        rep=(1, 8, 8),
    ),
    "lanes_of_a_16_bit_type": Bug(
        117,
        "count",
        "The repeats were counted with 128 lanes each, so 11 of 22 ran.",
        Call("add", "float32", mask=64, repeats=22, at=(0, 8192, 16384)),
        repeats=11,
    ),
    "register_left_by_an_earlier_call": Bug(
        118,
        "mask",
        "The register still held an earlier call's bit mask.",
        Call("ors", "int16", 0x4203, mask=(2**64 - 1, 2**19 - 1), repeats=8, from_register=True),
        mask=(0x0707070707070707, 0x0707070707070707),
    ),
    "source_read_before_the_copy_ended": Bug(
        119,
        "unexplained",
        "The copy into the source had not ended, so from element 592 on the device read an older "
        "tile.",
        Call("ands", "uint16", 0x7BDE, count=1100),
        stale_from=592,
    ),
    "count_given_in_bytes": Bug(
        200,
        "count",
        "The count was given in bytes, so 1366 elements were written, not 683.",
        Call("ands", "uint16", 0x9E37, count=683, at=(12288, 2048, 0)),
        count=1366,
    ),
    "last_lane_index_as_the_mask": Bug(
        201,
        "mask",
        "The mask was the index of the last lane, 86, not the number of lanes, 87.",
        Call("ands", "int16", 0x2B5D, mask=87, repeats=6, blk=(1, 2, 1), rep=(8, 16, 8)),
        mask=86,
    ),
    "mask_word_sign_extended": Bug(
        202,
        "mask",
        "The low mask word passed through an int32, which turned on lanes 32 to 63.",
        Call("ands", "uint16", 0xFC0F, mask=(0x9249E38E, 0x71C), repeats=9),
        mask=(0xFFFFFFFF9249E38E, 0x71C),
    ),
    "repeat_stride_given_in_elements": Bug(
        203,
        "stride",
        "The source's repeat stride of 19 blocks was given as 304 elements, which wrapped to 48.",
        Call("ands", "int16", 0x77F1, mask=120, repeats=5, rep=(8, 19, 8), length=4096),
        rep=(8, 48, 8),
    ),
    "neighbour_in_the_table_of_scalars": Bug(
        204,
        "scalar offset",
        "The scalar came from element 6 of its table, not element 5.",
        Call("ands", "uint16", count=930, length=1024, at=(4096, 8192, 512), element=5),
        element=6,
    ),
    "bits_to_clear_not_complemented": Bug(
        205,
        "scalar",
        "The scalar was the bits to clear, 0x0A46, not their complement.",
        Call("ands", "uint16", 0xF5B9, mask=1411, counter=True, from_register=True),
        scalar=0x0A46,
    ),
    "counter_mode_left_on": Bug(
        206,
        "count mask",
        "Counter mode was left on, so the mask of 109 was a total and only one repeat ran.",
        Call("ands", "int16", 0x0DDB, mask=109, repeats=12),
        counter=True,
    ),
    "tile_index_starts_at_one": Bug(
        207,
        "offset",
        "The tile index started at one, so dst and the source both started 432 elements late.",
        Call("ands", "int16", 0x3C9F, count=432),
        moved=(432, 432, 0),
    ),
    "masked_store_zeroes_the_rest": Bug(
        208,
        "mask",
        "The inactive lanes were written as zeros.",
        Call("ands", "uint16", 0xBFF7, mask=(0x0FFF0FFF0FFF0FFF, 0x0FFF0FFF), repeats=4),
        zeroing=True,
    ),
    "rows_and_columns_swapped": Bug(
        209,
        "mask count",
        "Rows and columns were swapped, so the mask was 14 and 23 repeats ran.",
        Call("ands", "uint16", 0x1F7C, mask=23, repeats=14, rep=(2, 3, 8)),
        mask=14,
        repeats=23,
    ),
    "adds_typed_for_ands": Bug(
        210,
        "instruction",
        "The device ran adds in place of ands.",
        Call("ands", "int16", 0x03E5, mask=1003, counter=True, blk=(1, 2, 1), rep=(8, 16, 8)),
        name="adds",
    ),
    "scale_passed_through_a_half": Bug(
        211,
        "scalar",
        "The scalar was rounded to float16 first.",
        Call("muls", "float32", 0.07216878235340118, count=1531),
        scalar=float(np.float16(0.07216878)),
    ),
    "zero_point_with_the_wrong_sign": Bug(
        212,
        "scalar",
        "The scalar was 37, not -37.",
        Call("adds", "int8", -37, count=1777),
        scalar=37,
    ),
    "repeats_rounded_up": Bug(
        213,
        "count",
        "The repeats were rounded up to 14, although a separate call handles the tail.",
        Call("shift_right", "uint16", 5, mask=128, repeats=13),
        repeats=14,
    ),
    "source_strides_swapped": Bug(
        214,
        "stride",
        "The repeat strides of the two sources were swapped.",
        Call("add", "int32", mask=(0x1FFFFFFFFFF, 0), repeats=9, rep=(6, 11, 7)),
        rep=(6, 7, 11),
    ),
    "second_source_skips_no_header": Bug(
        215,
        "offset",
        "The second source started 96 bytes early, at its header.",
        Call("add", "bfloat16", count=845, length=1024, at=(0, 4096, 10336)),
        moved=(0, 0, -48),
    ),
    "block_stride_given_as_a_gap": Bug(
        216,
        "stride",
        "dst's block stride was given as the gap between blocks, 2, not 3.",
        Call("duplicate", "int16", 0x7C01, mask=555, counter=True, blk=(3, 1, 1), rep=(24, 8, 8)),
        blk=(2, 1, 1),
    ),
    "muls_for_adds": Bug(
        217,
        "instruction",
        "The device ran muls in place of adds.",
        Call(
            "adds",
            "float16",
            2.71875,
            mask=(0xFFFFFFFF00000000, 0x3FFFFF),
            repeats=7,
            at=(6144, 0, 0),
        ),
        name="muls",
    ),
    "block_size_of_a_16_bit_type": Bug(
        218,
        "stride",
        "The pitch of 80 floats was divided by 16, not 8, so both repeat strides were 5, not 10.",
        Call("muls", "float32", -1.4375, mask=39, repeats=15, rep=(10, 10, 8)),
        rep=(5, 5, 8),
    ),
    "source_overwritten_by_the_next_tile": Bug(
        219,
        "unexplained",
        "The next tile's copy began early, so from element 1048 on the device read other data.",
        Call("adds", "float32", 19.625, mask=64, repeats=19),
        stale_from=1048,
    ),
}
