import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ascendjax import AscendError, vector
from ascendjax.vector import MaskRegister
from tests.oracles import vector as oracle

COUNTER = MaskRegister(counter=True)
ZEROS = np.zeros(512, np.int16)


def written(dst=ZEROS, **options):
    return np.flatnonzero(vector.duplicate(dst, 1, **options)).tolist()


@given(
    dtype=st.sampled_from(["int16", "uint32", "float32"]),
    total=st.integers(0, 400),
    blocks=st.tuples(st.integers(1, 2), st.integers(0, 2), st.integers(0, 2)),
    steps=st.tuples(*[st.sampled_from([8, 0, 3, 16])] * 3),
)
def test_counter_mode_matches_the_lane_loop(dtype, total, blocks, steps):
    rng = np.random.default_rng(0)
    repeats, pairs = oracle.schedule(dtype, count=total), list(zip(blocks, steps, strict=True))
    dst, a, b = (
        rng.integers(0, 999, oracle.needed(dtype, repeats, p)).astype(dtype) for p in pairs
    )
    params = vector.BinaryRepeatParams(*blocks, *steps)
    expected = oracle.run(np.add, dst.copy(), [a, b], repeats, pairs)
    call = functools.partial(vector.add, mask=total, repeat_params=params, mask_register=COUNTER)
    for run in (call, jax.jit(call)):
        assert_array_equal(run(dst, a, b), expected, strict=True)


def test_counter_mode_keeps_strides_and_ignores_repeat_time_and_the_high_word():
    options = {"dst_blk_stride": 2, "dst_rep_stride": 16, "mask_register": COUNTER}
    even_blocks = [i for i in range(256) if i // 16 % 2 == 0]
    assert written(mask=[130, 99], repeat_time=0, **options) == [*even_blocks, 256, 257]


def test_counter_mode_runs_more_than_255_repeats():
    assert written(np.zeros(40000, np.int16), mask=39999, mask_register=COUNTER) == [*range(39999)]


def test_register_replaces_the_mask_only_when_asked():
    register = MaskRegister([8, 2])
    assert written(mask=0, repeat_time=2, is_set_mask=False, mask_register=register) == [
        3,
        65,
        131,
        193,
    ]
    assert written(mask=2, repeat_time=1, mask_register=register) == [0, 1]
    for instruction in (vector.ands, vector.ors):  # Only the 950 has them, and it uses count.
        out = instruction(ZEROS, ZEROS + 1, 1, 2, is_set_mask=False, mask_register=register)
        assert np.flatnonzero(out).tolist() == [0, 1]
    assert written(count=2, is_set_mask=False, mask_register=MaskRegister(2, counter=True)) == [
        0,
        1,
    ]
    assert written(is_set_mask=False, mask_register=MaskRegister(3, counter=True)) == [0, 1, 2]


@pytest.mark.parametrize(("dtype", "lanes"), [(np.int16, 128), (np.int32, 64)])
def test_a_reset_register_passes_through_jit_and_activates_every_lane(dtype, lanes):
    def fill(dst, register):
        return vector.duplicate(dst, 1, repeat_time=1, is_set_mask=False, mask_register=register)

    assert jax.jit(fill)(np.zeros(200, dtype), MaskRegister()).sum() == lanes


def test_32_bit_masks_have_one_word():
    dst = ZEROS.view(np.int32)
    for mask in ([2**63 + 1], [2**63 + 1, 0]):
        assert written(dst, mask=mask, repeat_time=2) == [0, 63, 64, 127]
    with pytest.raises(AscendError, match=r"mask\[1\] is 0x1"):
        written(dst, mask=[0, 1], repeat_time=1)
    with pytest.raises(AscendError, match="mask is 65"):
        written(dst, mask=65, repeat_time=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": 1, "repeat_time": 1, "is_set_mask": False}, "mask_register is missing"),
        ({"repeat_time": 1, "mask_register": MaskRegister(1)}, "give is_set_mask=False"),
        ({"is_set_mask": False, "mask_register": COUNTER}, "holds no count"),
        ({"count": 2, "is_set_mask": False}, "depends on the chip"),
        (
            {"count": 2, "is_set_mask": False, "mask_register": MaskRegister(3, counter=True)},
            "depends on the chip",
        ),
        ({"mask": 2**32, "mask_register": COUNTER}, "a count in counter mode"),
        ({"mask": 513, "mask_register": COUNTER}, "repeat 4 writes"),
        ({"mask": 1, "mask_register": 5}, "must be a MaskRegister"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(AscendError, match=message):
        written(**options)
