"""`verify_vector`: reads a call and the device's output, and builds the report."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ascendjax._src.diagnosis.vector import wording
from ascendjax._src.diagnosis.vector.search import search
from ascendjax._src.diagnosis.vector.trial import Dump, Trial, to_value
from ascendjax._src.errors import AscendError
from ascendjax._src.host_arrays import host_array
from ascendjax._src.metrics.standards import TypedArray, ulp_errors
from ascendjax._src.vector.arithmetic import is_scalar
from ascendjax._src.vector.buffer import LocalTensor, UnifiedBuffer
from ascendjax._src.vector.instructions import read_call
from ascendjax._src.vector.plan import VectorCall, plan_instruction
from ascendjax._src.vector.programs import is_compiling, is_traced
from ascendjax._src.verification.judge import FAIL
from ascendjax._src.verification.report import Element, ErrorSize, Finding, Report, describe_array

_WORST_KEPT, _WORST_SHOWN = 5, 3


def verify_vector(
    actual: object, instruction: Callable[..., Any], /, *args: Any, **keywords: Any
) -> "VectorReport":
    """Checks a device's output of a vector instruction bit for bit, and names the cause of errors.

    A cause is a call with another mask, count, stride, offset, scalar or instruction. It is named
    only if that call gives the device's bits. Otherwise the finding is "unexplained".

    Args:
        actual: all of dst after the device's call. With `buffer`, it is the `UnifiedBuffer` after
            the call, or an array with the elements of the whole buffer or of dst's view.
        instruction: a function of `ascendjax.vector`, such as `aj.ands`.
        *args: its arguments. dst holds its values from before the call.
        **keywords: its keywords.

    Returns:
        A `Report`. Its verdict is "suspect" if dst already held the whole result, so that a device
        which did nothing would match. `docs/vector-unit.md` lists its added fields.

    Raises:
        AscendError: the instruction refuses the call, or `actual` has another dtype or length.

    Examples:
        >>> src, dst = np.arange(128, dtype=np.int16), np.full(128, -1, np.int16)
        >>> device = aj.ands(dst, src, 0x0F, 112)
        >>> finding = aj.verify_vector(device, aj.ands, dst, src, 0x0F, 100).findings[0]
        >>> finding.kind, finding.arguments
        ('count', {'count': 112})
    """
    if is_compiling() or is_traced(*jax.tree.leaves((actual, args, keywords))):
        raise AscendError("verify_vector needs values; call it outside jit, vmap and grad.")
    call = read_call(instruction, args, keywords)
    dump = _read_dump(actual, call)
    with np.errstate(all="ignore"):
        return _report(dump, call)


@dataclasses.dataclass(frozen=True)
class VectorElement(Element):
    """An `Element` with its place by the call's strides, which is None outside every repeat."""

    repeat: int | None
    block: int | None
    lane: int | None
    text: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VectorReport(Report):
    """A `Report` on a vector instruction. The output counts as one row.

    Attributes:
        first_wrong: the wrong element with the lowest address.
        hidden: after a match, the faults that would have given the same bits on these inputs.
    """

    first_wrong: VectorElement | None
    hidden: tuple[str, ...]

    def _headline(self) -> str:
        if self.first_wrong is not None:
            return f"fail: {self.failing} of {self.elements} elements are wrong"
        matches = f"{self.verdict}: all {self.elements} elements match bit for bit"
        return matches if self.verdict == "pass" else f"{matches}, but dst already held the result"

    def _note_lines(self) -> list[str]:
        if not self.hidden:
            return []
        return [
            f"This data cannot show {'; or '.join(self.hidden)}. Test with random values in dst "
            "and the sources, and with a scalar that lets the source through."
        ]

    def _worst_lines(self) -> list[str]:
        if self.first_wrong is None:
            return []
        lines = [f"  {x}" for x in self.worst[:_WORST_SHOWN]]
        return [f"first wrong: {self.first_wrong}", *(["worst:", *lines] * (self.failing > 1))]

    def _error_lines(self) -> list[str]:
        return []

    def _call_lines(self) -> list[str]:
        return [f"checked as {self.operator} with {self.scheme}", *super()._call_lines()[1:]]


def _read_dump(actual: object, call: VectorCall) -> Dump:
    plan, arrays, scalar = plan_instruction(call)
    dtype = plan.mode.dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def bits_of(x: object, name: str) -> np.ndarray:
        return np.ascontiguousarray(host_array(x, name)).reshape(-1).view(unsigned)

    if call.buffer is None:
        memory = {name: bits_of(x, name) for name, x in zip(call.tensors, arrays, strict=True)}
    else:
        memory = dict.fromkeys(call.tensors, bits_of(call.buffer.words, "buffer"))
    for name, bits in memory.items():
        if not len(bits):
            raise AscendError(f"{name} is empty, so there is nothing to verify.")
    before, scalar_tensor = memory["dst"], None
    scalar_bits = None if scalar is None else int(bits_of(scalar, "the scalar")[0])
    if call.scalar is not None and not is_scalar(call.scalar[1]):
        name, tensor = call.scalar
        start = 0 if plan.scalar_view is None else plan.scalar_view.offset // dtype.itemsize
        memory[name] = bits_of(tensor, name) if plan.scalar_view is None else before
        scalar_tensor, scalar_bits = (name, start), int(memory[name][start])

    values, start = _read_actual(actual, call, dtype, len(before))
    seen, after = slice(start, start + len(values)), before.copy()
    after[seen] = bits_of(values, "actual")
    register = call.form.mask_register
    counted = call.form.count is not None or (register is not None and register.counter)
    schedule = plan.schedule
    if not schedule.lanes:  # A plan drops the repeats of an empty mask, but a report names them.
        schedule = dataclasses.replace(schedule, repeats=int(call.form.repeat_time or 0))
    meant = Trial(
        plan.instruction,
        plan.mode,
        schedule,
        counted,
        tuple(call.tensors),
        plan.layouts,
        scalar_bits,
    )
    return Dump(meant, memory, after, seen, call.buffer is not None, scalar_tensor, plan.chained)


def _read_actual(
    actual: object, call: VectorCall, dtype: np.dtype, length: int
) -> tuple[np.ndarray, int]:
    """Returns the device's elements, and the index in dst or the buffer at which they start."""
    view = call.tensors["dst"]
    if isinstance(actual, UnifiedBuffer):
        if call.buffer is None or actual.words.shape != call.buffer.words.shape:
            raise AscendError(
                f"actual is a UnifiedBuffer of {actual.capacity} bytes; give buffer=, the buffer "
                "of the same size from before the call."
            )
        return np.array(actual.words).view(dtype), 0
    values = host_array(actual, "actual")
    if values.dtype != dtype:
        raise AscendError(
            f"actual is {values.dtype}, but dst is {dtype}; pass the device's bits as {dtype}."
        )
    if values.shape == (length,):
        return values, 0
    if isinstance(view, LocalTensor) and values.shape == (view.length,):
        return values, view.offset // dtype.itemsize
    wanted = f"dst has {length} elements"
    if isinstance(view, LocalTensor):
        wanted = f"dst has {view.length} elements and the buffer {length}"
    raise AscendError(
        f"actual has shape {values.shape}, but {wanted}. Pass all of dst after the call, flat, "
        "with the elements that no lane writes."
    )


def _report(dump: Dump, call: VectorCall) -> VectorReport:
    meant, dtype, seen = dump.call, dump.call.mode.dtype, dump.seen
    wrong = np.flatnonzero(dump.wrong)
    written = np.zeros(len(dump.actual), bool)
    written[meant.schedule.touched(meant.layouts[0])] = True
    undecided = written & (dump.expected == dump.before)
    size = ErrorSize()
    size.add(dump.actual[seen].view(dtype), dump.expected[seen].view(dtype).astype(np.float64))
    findings: list[Finding] = []
    more_ties = False
    if len(wrong):
        causes, more_ties, unchecked = search(dump)
        for cause in causes:
            findings += wording.findings(dump, cause, tie=bool(findings))
        findings = findings or [wording.unexplained(dump, unchecked)]
    actual, expected = (x[wrong].view(dtype).astype(float) for x in (dump.actual, dump.expected))
    errors = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
    worst = wrong[np.argsort(-errors, kind="stable")[:_WORST_KEPT]]
    shows_nothing = written.any() and np.array_equal(written, undecided)
    operands = {"actual": describe_array(dtype, dump.actual[seen].shape)}
    for name, tensor in call.tensors.items():
        length = tensor.length if isinstance(tensor, LocalTensor) else len(dump.memory[name])
        operands[name] = describe_array(dtype, (length,))
    return VectorReport(
        verdict="fail" if len(wrong) else "suspect" if shows_nothing else "pass",
        findings=tuple(findings),
        more_ties=more_ties,
        elements=seen.stop - seen.start,
        failing=len(wrong),
        suspect=0,
        undecided=int(undecided.sum()),
        first=(0, int(wrong[0]) - seen.start) if len(wrong) else None,
        status_map=dump.wrong[None, seen] * np.uint8(FAIL),
        rank_sums=(),
        rank=None,
        ranks=1,
        operator=meant.instruction.name,
        scheme=wording.describe_arguments(meant),
        output_dtype=dtype.name,
        target=None,
        comm_mode=None,
        allowed="",
        worst=tuple(_element(dump, int(x)) for x in worst),
        max_abs_error=size.largest,
        relative_error=size.relative,
        cosine=size.cosine,
        non_finite=size.non_finite,
        operands=operands,
        first_wrong=_element(dump, int(wrong[0])) if len(wrong) else None,
        hidden=() if len(wrong) else tuple(_hidden_faults(dump)),
    )


def _element(dump: Dump, index: int) -> VectorElement:
    dtype = dump.call.mode.dtype
    both = dump.actual[[index]], dump.expected[[index]]
    ulps = ulp_errors(*(TypedArray(x.view(dtype), dtype.name) for x in both))
    got, expected = (int(x[0]) for x in both)
    repeat, lane, _ = wording.locate(dump, index) or (None, None, None)
    return VectorElement(
        index=(0, index - dump.seen.start),
        actual=to_value(got, dtype),
        low=to_value(expected, dtype),
        high=to_value(expected, dtype),
        ulps=max(float(ulps[0]), 1.0),  # The bits differ, even where -0 stands for 0.
        repeat=repeat,
        block=None if lane is None else lane // dump.call.schedule.block,
        lane=lane,
        text=f"{wording.describe_element(dump, index)}: expected "
        f"{wording.describe_bits(expected, dtype)}, got {wording.describe_bits(got, dtype)}",
    )


def _hidden_faults(dump: Dump) -> Iterator[str]:
    """Yields the faults that these inputs cannot show, for an output that matches."""
    call, schedule = dump.call, dump.call.schedule
    if not call.count:
        return
    elements = [schedule.elements(layout) for layout in call.layouts]
    active, seen = schedule.active(), dump.is_seen(elements[0])
    written = active & (dump.expected != dump.before).take(elements[0], mode="clip")
    if not written.any():
        yield "whether the instruction ran at all"
    else:
        for axis, noun in ((1, "repeat"), (0, "lane")):
            silent = np.flatnonzero(active.any(axis) & ~written.any(axis))
            if len(silent):
                yield f"whether {wording.describe_numbers(noun, silent)} ran"
    idle = ~active & seen & dump.is_readable(call, elements)
    idle &= ~np.isin(elements[0], elements[0][active])
    differs = dump.values(call, elements) != dump.before.take(elements[0], mode="clip")
    if idle.any() and not (idle & differs).any():
        yield "whether inactive lanes were written"
    results = dump.expected[elements[0][active]]
    if len(call.tensors) > 1 and len(results) > 1 and np.ptp(results) == 0:
        yield "which elements of the source were read"
    if call.instruction.bitwise and call.scalar is not None:
        reads = [x[active] for x in elements]
        scalars = np.array([0, -1]).astype(results.dtype)
        zeros, ones = (dump.values(call, reads, np.asarray(x)) for x in scalars)
        if bits := int(~np.bitwise_or.reduce(zeros ^ ones)):
            yield f"the bits {bits:#x} of the scalar"
