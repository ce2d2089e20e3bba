"""verify_vector, on devices that are the lane-by-lane oracle with one argument changed."""

import json
import operator

import jax
import ml_dtypes
import numpy as np
import pytest

import ascendjax as aj
from ascendjax import vector, verify_vector
from tests.oracles import vector as oracle
from tests.vector.planted_bugs import BUGS

RNG = np.random.default_rng(0)
DST, SRC = oracle.random_bits(RNG, np.int16, (2, 4096))
SCALAR, BITS = 0x7F80, [0x00FF_0F0F_1234_8001, 0xFFFF_0000_0000_0003]
CALL = {"mask": 100, "repeat_time": 8}


def device(
    op=operator.and_, scalar=SCALAR, strides=(1, 1, 8, 8), starts=(0, 0), dst=DST, src=SRC, **form
):
    out = dst.copy()
    repeats = oracle.schedule(dst.dtype, **(form if "count" in form else CALL | form))
    scalar, layouts = np.array(scalar).astype(dst.dtype)[()], [strides[0::2], strides[1::2]]
    with np.errstate(all="ignore"):
        oracle.run(lambda x: op(x, scalar), out[starts[0] :], [src[starts[1] :]], repeats, layouts)
    return out


def judge(actual, strides=(1, 1, 8, 8), scalar=SCALAR, dst=DST, src=SRC, **form):
    form = form if "count" in form else CALL | form
    params = aj.UnaryRepeatParams(*strides)
    return verify_vector(actual, aj.ands, dst, src, scalar, repeat_params=params, **form)


def causes(report):
    return [(x.kind, x.arguments) for x in report.findings]


@pytest.mark.parametrize(
    ("meant", "ran", "kind", "arguments", "words"),
    [
        ({"mask": BITS}, {"mask": BITS[::-1]}, "mask", {"mask": BITS[::-1]}, "words are swapped"),
        ({}, {"mask": BITS}, "mask", {"mask": BITS}, "mask=[0xFF0F0F12348001, 0xFFFF0"),
        ({}, {"mask": 112}, "mask", {"mask": 112}, "rounded up"),
        ({}, {"mask": 37}, "mask", {"mask": 37}, "mask=37, not 100"),
        ({"mask": 0}, {"mask": 37}, "mask", {"mask": 37}, "mask=37, not 0"),
        ({}, {"repeat_time": 13}, "count", {"repeat_time": 13}, "13, not 8"),
        ({"count": 300}, {"count": 304}, "count", {"count": 304}, "rounded up"),
        ({"count": 300}, {"count": 1234}, "count", {"count": 1234}, "not count=300"),
        ({"count": 300}, {"mask": 44, "repeat_time": 3}, "mask", {"mask": 44}, "last repeat"),
        ({}, {"strides": (1, 16, 8, 8)}, "stride", {"src_blk_stride": 16}, "in elements"),
        ({}, {"strides": (1, 1, 0, 8)}, "stride", {"dst_rep_stride": 0}, "=0, not 8"),
        (
            {"strides": (1, 1, 10, 8)},
            {"strides": (1, 1, 8, 10)},
            "stride",
            {"dst_rep_stride": 8, "src_rep_stride": 10},
            "swapped",
        ),
        ({}, {"starts": (0, 3)}, "offset", {"src0_offset": 3}, "not a whole number"),
        ({}, {"starts": (48, 800)}, "offset", {"dst_offset": 48, "src0_offset": 800}, "later"),
        ({}, {"scalar": -SCALAR}, "scalar", {"scalar": -SCALAR}, "opposite sign"),
        ({}, {"scalar": 0x1357}, "scalar", {"scalar": 0x1357}, "0x1357"),
        ({}, {"op": operator.or_}, "instruction", {"instruction": "ors"}, "ors, not ands"),
    ],
)
def test_the_changed_argument_is_named(meant, ran, kind, arguments, words):
    assert judge(device(**meant), **meant).verdict == "pass"
    report = judge(device(**ran), **meant)
    assert report.verdict == "fail"
    assert causes(report) == [(kind, arguments)]
    assert words in report.findings[0].message


QUICK_BUGS = (
    "tail_rounded_down_to_a_block",
    "counter_mode_left_on",
    "tail_tile_with_the_full_width",
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK_BUGS else pytest.mark.thorough) for x in BUGS]
)
def test_planted_bugs_get_their_own_kind_and_no_other(name):
    BUGS[name].check()
    actual, instruction, args, keywords, kinds, _ = BUGS[name]()
    report = verify_vector(actual, instruction, *args, **keywords)
    assert report.verdict == "fail"
    assert set() < {x.kind for x in report.findings} <= kinds


def test_two_faults_are_both_named():
    report = judge(device(mask=64, scalar=0x0FF0))
    assert causes(report) == [("mask", {"mask": 64}), ("scalar", {"scalar": 0x0FF0})]
    assert not any(x.tie for x in report.findings)


def test_zeroed_inactive_lanes():
    actual = device()
    actual[:1024].reshape(8, 128)[:, 100:] = 0
    assert causes(judge(actual)) == [("mask", {"inactive_lanes": 0})]


@pytest.mark.parametrize(("repeats", "missing"), [(8, 5), (3, 1), (8, 0)])
def test_a_missing_repeat_is_placed_by_the_strides_and_gets_no_cause(repeats, missing):
    call = {"strides": (1, 1, 10, 8), "repeat_time": repeats}
    actual, skipped = device(**call), slice(160 * missing, 160 * missing + 160)
    actual[skipped] = DST[skipped]
    report = judge(actual, **call)
    assert causes(report) == [("unexplained", {})]
    assert f"(repeat {missing}, block 0, lane 0)" in report.findings[0].message
    assert (report.first_wrong.repeat, report.first) == (missing, (0, 160 * missing))
    np.testing.assert_array_equal(report.status_map[0] == 2, actual != device(**call))


@pytest.mark.parametrize("element", [0, 100, 995, 996, 4095])
def test_a_cause_must_give_every_bit(element):
    for actual in (device(), device(mask=64)):
        actual[element] ^= 4
        assert causes(judge(actual)) == [("unexplained", {})]


def test_reads_outside_the_source_are_not_named_as_a_cause():
    report = judge(device(starts=(0, 16)), src=SRC[:996])
    assert causes(report) == [("unexplained", {})]
    assert "16 of its lanes read outside" in report.findings[0].message


def test_data_that_cannot_show_a_fault():
    zeros = np.zeros_like(DST)
    report = judge(zeros, scalar=0, dst=zeros)
    assert (report.verdict, report.undecided) == ("suspect", 800)
    assert "cannot show whether the instruction ran at all" in str(report)
    assert judge(device(scalar=0), scalar=0).hidden == ("which elements of the source were read",)
    assert judge(device(src=SRC & 0xFFF), src=SRC & 0xFFF).hidden == (
        "the bits 0xf000 of the scalar",
    )
    assert judge(device()).hidden == ()
    tied = judge(zeros, dst=zeros).findings
    assert [(x.kind, x.tie) for x in tied[:2]] == [("count", False), ("scalar", True)]


@pytest.mark.parametrize(
    ("name", "dtype", "meant", "ran"),
    [
        ("adds", np.float32, 0.25, 0.001),
        ("muls", np.int64, 3, 0x1234_5678_9ABC_DEF1),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("muls", np.float32, 2, 1.2345),
                ("muls", np.float16, 2, -0.337),
                ("adds", ml_dtypes.bfloat16, 1, 0.3),
                ("adds", np.int8, 1, -77),
                ("muls", np.int32, 5, -12346),
                ("ors", np.uint64, 1, 0x1234_0000_9ABC_0001),
                ("shift_right", np.int32, 2, 19),
            ]
        ),
    ],
)
def test_any_scalar_is_solved(name, dtype, meant, ran):
    rng = np.random.default_rng(1)
    dst, src = oracle.random_bits(rng, dtype, (2, 600))
    if isinstance(ran, float):
        dst, src = rng.normal(size=(2, 600)).astype(dtype)
    op = {"adds": np.add, "muls": np.multiply, "ors": np.bitwise_or}.get(name, np.right_shift)
    actual = device(op, ran, dst=dst, src=src, count=500)
    instruction = getattr(vector, name)
    assert verify_vector(actual, instruction, dst, src, ran, 500).verdict == "pass"
    report = verify_vector(actual, instruction, dst, src, meant, 500)
    assert causes(report) == [("scalar", {"scalar": np.array(ran).astype(dtype).item()})]


def test_only_a_computed_nan_may_have_any_bits():
    x = np.float32([np.nan, 0, np.nan])
    for element, verdict in ((0, "pass"), (1, "fail"), (2, "fail")):
        actual = np.float32([np.nan, 0, np.nan])
        actual.view(np.uint32)[element] ^= 1 << 31
        assert verify_vector(actual, vector.adds, x[[1, 0, 2]], x, 0, 2).verdict == verdict


@pytest.mark.thorough
def test_duplicate_and_add():
    actual = device(lambda x, s: s, strides=(1, 1, 12, 8))
    report = verify_vector(actual, vector.duplicate, DST, SCALAR, dst_rep_stride=16, **CALL)
    assert causes(report) == [("stride", {"dst_rep_stride": 12})]
    actual = device(lambda x, s: s, starts=(32, 0), count=1636)
    report = verify_vector(actual, vector.duplicate, DST, SCALAR, 1636)
    assert causes(report) == [("offset", {"dst_offset": 32})]
    other, repeats = SRC[::-1], oracle.schedule(np.int16, **CALL)
    with np.errstate(over="ignore"):
        actual = oracle.run(np.add, DST.copy(), [SRC, other], repeats, [(1, 8), (1, 8), (1, 0)])
    report = verify_vector(actual, vector.add, DST, SRC, other, **CALL)
    assert causes(report) == [("stride", {"src1_rep_stride": 0})]


def test_a_buffer_whole_or_as_dsts_view():
    whole = vector.LocalTensor(0, "int16", 4096)
    before = vector.UnifiedBuffer.zeros().write(whole, SRC)
    dst, src = whole[2048:3072], whole[:1024]
    after = device(dst=SRC, starts=(2048, 32))
    for actual in (before.write(whole, after), after[2048:3072]):
        report = verify_vector(actual, aj.ands, dst, src, SCALAR, buffer=before, **CALL)
        assert causes(report) == [("offset", {"src0_offset": 32})]
    after = device(dst=SRC, starts=(2048, 0), scalar=SRC[4001])
    report = verify_vector(after[2048:3072], aj.ands, dst, src, whole[4000], buffer=before, **CALL)
    assert "That is src1[1]" in report.findings[0].message


@pytest.mark.thorough
def test_an_accumulating_add():
    values = np.random.default_rng(2).integers(0, 1000, 1024, np.int32)
    whole = vector.LocalTensor(0, "int32", 1024)
    before = vector.UnifiedBuffer.zeros().write(whole, values)
    params = vector.BinaryRepeatParams(dst_rep_stride=0, src1_rep_stride=0)
    call = {"mask": 64, "repeat_time": 8, "repeat_params": params, "buffer": before}
    for repeats, expected in ((8, []), (5, [("count", {"repeat_time": 5})])):
        actual = values[: 64 * (repeats + 1)].reshape(-1, 64).sum(axis=0, dtype=np.int32)
        report = verify_vector(actual, vector.add, whole[:64], whole[64:], whole[:64], **call)
        assert causes(report) == expected


def test_text_and_json():
    report = judge(device(mask=112))
    lines = str(report).splitlines()
    assert lines[0] == "fail: 96 of 4096 elements are wrong"
    assert lines[1].startswith("mask: The device ran with mask=112, not 100.")
    assert f"expected {DST[100]} " in str(report.first_wrong)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["version"] == aj.__version__
    assert data["operands"]["src0"] == {"dtype": "int16", "shape": [4096]}
    assert data["findings"][0]["arguments"] == {"mask": 112}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: judge(DST[:100]), r"actual has shape \(100,\), but dst has 4096"),
        (lambda: judge(DST.astype(np.int32)), "actual is int32, but dst is int16"),
        (lambda: judge(DST, src=SRC[:0], count=0), "src0 is empty"),
        (lambda: judge(DST, mask=129), "mask is 129"),
        (lambda: judge(vector.UnifiedBuffer.zeros()), "give buffer="),
        (lambda: verify_vector(DST, np.add, DST, SRC), "instruction is add; pass one of"),
        (lambda: verify_vector(DST, aj.ands, DST), "do not fit ands"),
        (lambda: jax.jit(judge)(DST), "outside jit"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(aj.AscendError, match=words):
        call()
