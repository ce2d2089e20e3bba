"""Changes the arguments of a call until it gives the device's bits.

One step proposes changes to each argument. Strides, offsets and scalars have many values, so they
are first tried on a sample of lanes. If no proposal is exact, the next step starts from the best.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ascendjax._src.diagnosis.vector import slips, solve
from ascendjax._src.diagnosis.vector.trial import Dump, Fill, Trial
from ascendjax._src.diagnosis.vector.wording import changes
from ascendjax._src.formats.table import storage_dtype
from ascendjax._src.vector.addressing import Layout
from ascendjax._src.vector.arithmetic import is_float_dtype
from ascendjax._src.vector.plan import ADD, DUPLICATE, INSTRUCTIONS

_STEPS = 3
_SAMPLES_PER_PART = 12
_SHORTLIST, _BEST_OF_GROUP, _LAYOUTS_RUN, _SCALARS_RUN = 128, 4, 12, 4
_MAX_STRIDE, _MAX_PAIRED_STRIDE, _MAX_OFFSET_BLOCKS = 255, 32, 8192
# With fewer wrong elements than this, two changes together could fit by chance.
_LEAST_FOR_TWO_KINDS = 8
# A change that leaves this share of the errors may have gained by chance, and is not followed.
_CHANCE_GAIN = 0.99
# A layout that fits fewer sampled lanes than this is not run, unless fewer elements changed.
_LEAST_HITS = 4

# The layouts of many proposals. Each field is a number, or a column with one row for each.
_Group = Sequence[Sequence[Any]]


class Result(NamedTuple):
    """What the search found.

    Attributes:
        causes: the calls with the fewest changes that give the device's bits, best first.
        more_ties: whether other values of the same arguments give those bits too.
        unchecked: a call that fits wherever it reads inside the sources, if there is no cause.
    """

    causes: list[Trial]
    more_ties: bool = False
    unchecked: Trial | None = None


def search(dump: Dump) -> Result:
    """Returns the calls that explain an output with wrong elements."""
    best, best_fit, unchecked = dump.call, _fit(dump, dump.expected), None
    tried = {dump.call}
    for _ in range(_STEPS):
        start, start_fit, exact = best, best_fit, []
        for trial in _proposals(dump, start):
            if trial in tried:
                continue
            tried.add(trial)
            bits, unknown = dump.run(trial)
            fit = _fit(dump, bits)
            if unknown:
                if not any(fit) and dump.wrong.sum() >= 2 * unknown + _LEAST_FOR_TWO_KINDS:
                    unchecked = unchecked or trial
            elif not any(fit):
                exact += [trial] if _is_credible(dump, trial) else []
            elif fit < best_fit:
                best, best_fit = trial, fit
        if exact:
            return _simplest(dump, exact)
        if all(new >= _CHANCE_GAIN * old for new, old in zip(best_fit, start_fit, strict=True)):
            break
    return Result([], unchecked=unchecked)


def _fit(dump: Dump, bits: np.ndarray) -> tuple[int, int]:
    """Counts the elements that differ from the device's: those that it changed, and all."""
    differs = bits != dump.actual
    return int(np.count_nonzero(differs & dump.changed)), int(np.count_nonzero(differs))


def _is_credible(dump: Dump, trial: Trial) -> bool:
    """Rejects a combination of changes that only steps around a few or unwritten elements."""
    kinds = set(changes(dump, trial))
    if len(kinds) == 1 or kinds == {"mask", "count"}:
        return bool(kinds)
    return int(np.count_nonzero(dump.wrong & dump.changed)) >= _LEAST_FOR_TWO_KINDS


def _simplest(dump: Dump, exact: list[Trial]) -> Result:
    """Keeps the causes with the fewest changes, and one of them for each set of arguments."""
    found = []
    for trial in exact:
        kinds = changes(dump, trial)
        names = tuple(name for arguments in kinds.values() for name in arguments)
        writes_outside = not dump.is_seen(trial.schedule.touched(trial.layouts[0])).all()
        # A count and a mask can describe the same lanes; the call's own form is then kept.
        cost = len(kinds), len(names), writes_outside, trial.counted != dump.call.counted
        found.append((cost, (names, trial.instruction), trial))
    least = min(cost for cost, _, _ in found)
    causes: dict[object, Trial] = {}
    more_ties = False
    for cost, key, trial in found:
        if cost == least:
            more_ties |= causes.setdefault(key, trial) is not trial and trial.count > 0
    return Result(list(causes.values()), more_ties)


def _proposals(dump: Dump, trial: Trial) -> Iterator[Trial]:
    for other in (*_familiar_schedules(dump, trial), *solve.schedules(dump, trial)):
        is_count = dump.call.counted and other.schedule.is_dense(Layout())
        yield other.with_count(other.count) if is_count else other
    yield from _fills(dump, trial)
    if trial.count:
        sample = _Sample(dump, trial)
        yield from sample.best_scalars(trial)
        yield from sample.best_layouts()
        for other in _other_instructions(dump, trial):
            yield other
            yield from sample.best_scalars(other)


def _familiar_schedules(dump: Dump, trial: Trial) -> Iterator[Trial]:
    call = dump.call
    for count, _ in slips.counts(call):
        yield trial.with_count(count)
    for repeats, _ in slips.repeat_times(call):
        yield trial.with_mask(trial.mask, repeats)
    for mask, _ in slips.masks(call):
        yield trial.with_mask(mask, trial.schedule.repeats)


def _fills(dump: Dump, trial: Trial) -> Iterator[Trial]:
    values: list[int | None] = [0, int(dump.actual[np.flatnonzero(dump.wrong)[-1]])]
    # One stray element is no sign that the inactive lanes were written.
    if np.count_nonzero(dump.wrong) > 1:
        for fill in itertools.product(values + [None] * len(trial.tensors[1:2]), (True, False)):
            yield dataclasses.replace(trial, fill=Fill(*fill))


def _other_instructions(dump: Dump, trial: Trial) -> Iterator[Trial]:
    """Yields the call with another option, element type, instruction or side of the scalar."""
    mode, own = trial.mode, trial.instruction
    modes = []
    if own.shifts:
        modes.append(dataclasses.replace(mode, round_en=not mode.round_en))
    elif not own.bitwise and (mode.dtype.kind in "iu" or mode.dtype.name == "float16"):
        modes.append(dataclasses.replace(mode, saturate=not mode.saturate))
    for dtype in map(storage_dtype, () if own.bitwise else own.masked + own.count_only):
        if dtype.itemsize == mode.dtype.itemsize and dtype != mode.dtype:
            modes.append(dataclasses.replace(mode, dtype=dtype))
    yield from (dataclasses.replace(trial, mode=other) for other in modes)

    dst, *sources = zip(trial.tensors, trial.layouts, strict=True)

    def call(instruction: Any, operands: Sequence[tuple[str, Layout]], scalar: int | None) -> Trial:
        tensors, layouts = zip(dst, *operands, strict=True)
        return dataclasses.replace(
            trial, instruction=instruction, tensors=tensors, layouts=layouts, scalar=scalar
        )

    def first_element(name: str, layout: Layout) -> int:
        return int(dump.memory[name].take(layout.start, mode="clip"))

    if dump.scalar_tensor is not None and len(sources) == 1 and trial.fill is None:
        name, start = dump.scalar_tensor
        vector = (name, sources[0][1]._replace(start=start))
        yield call(own, [vector], first_element(*sources[0]))
        yield call(ADD, [sources[0], vector], None)
    for source, other in zip(sources, reversed(sources), strict=True):
        scalar = first_element(*other) if trial.scalar is None else trial.scalar
        for instruction in INSTRUCTIONS.values():
            takes_type = instruction.formula or not is_float_dtype(mode.dtype)
            if takes_type and instruction not in (own, ADD) and trial.fill is None:
                yield call(instruction, [] if instruction is DUPLICATE else [source], scalar)


class _Sample:
    """A few lanes of a call, on which many values of an argument are tried at once."""

    def __init__(self, dump: Dump, trial: Trial) -> None:
        self.dump, self.trial = dump, trial
        schedule = trial.schedule
        active = np.flatnonzero(schedule.active())
        repeat = active // schedule.width
        writes = trial.with_all_lanes(schedule.repeats).schedule.elements(trial.layouts[0])
        missed = dump.changed & (dump.run(trial).bits != dump.actual)
        missed_lanes = missed.take(writes, mode="clip") & dump.is_seen(writes)
        if len(trial.tensors) == 1:  # With no source, an inactive lane fits any written element.
            missed_lanes &= schedule.active()
        parts = [
            np.flatnonzero(missed_lanes),
            *(active[repeat == r] for r in (0, 1, repeat[-1])),
            active,
        ]
        rng = np.random.default_rng(0)
        chosen = [rng.choice(x, min(len(x), _SAMPLES_PER_PART), replace=False) for x in parts]
        # The call's first and last lanes come first.
        lanes = np.concatenate([active[[0, -1]], *chosen])
        self.repeats, self.lanes = np.divmod(lanes, schedule.width)
        self.telling = dump.changed | dump.wrong
        self.ends = np.flatnonzero(dump.changed if dump.changed.any() else dump.wrong)[[0, -1]]

    def best_scalars(self, trial: Trial) -> Iterator[Trial]:
        """Yields the call with the scalars that fit most lanes."""
        if trial.scalar is None:
            return
        familiar = [bits for bits, _ in slips.scalars(self.dump)]
        solved = list(solve.scalars(self.dump, trial))
        scalars = np.array(list(dict.fromkeys(familiar + solved)), self.dump.actual.dtype)
        hits = self._hits(trial, trial.layouts, scalars[:, None])[1].sum(axis=1)
        if not hits.any():
            return
        best = [int(x) for x in scalars[hits == hits.max()]]
        for scalar in best[:_SCALARS_RUN] + [x for x in solved if x in best][:_SCALARS_RUN]:
            yield dataclasses.replace(trial, scalar=scalar)

    def best_layouts(self) -> Iterator[Trial]:
        """Yields the call with the strides and offsets that fit more lanes than its own."""
        own, _ = self._ranked(self.trial.layouts)[0]
        groups = [*_stride_groups(self.trial), *_offset_groups(self)]
        ranked = [x for group in groups for x in self._ranked(group)]
        least = min(_LEAST_HITS, max(int(self.dump.changed.sum()) // 2, 1))
        better = [x for x in sorted(ranked, key=lambda x: x[0]) if x[0] < own and -x[0][0] >= least]
        chosen = list(dict.fromkeys(layouts for _, layouts in better))[:_LAYOUTS_RUN]
        if self.dump.chained:  # A sample cannot judge sums over many repeats.
            chosen += _nearby_strides(self.trial)
        for layouts in chosen:
            yield dataclasses.replace(self.trial, layouts=layouts)

    def _ranked(self, group: _Group) -> list[tuple[tuple[int, int], tuple[Layout, ...]]]:
        """Returns the best layouts of a group, each after its rank. A lower rank is better."""
        writes, hits = self._hits(self.trial, [Layout(*fields) for fields in group])
        # If many lanes have one value, only the ends of the written part tell layouts apart.
        ends = writes[:, :2].clip(self.dump.seen.start, self.dump.seen.stop - 1)
        distance = np.abs(ends - self.ends).sum(axis=1)
        rows = np.lexsort((distance, -hits.sum(axis=1)))[:_SHORTLIST]
        elements = np.sort(np.where(hits[rows], writes[rows], -1), axis=1)
        distinct = (np.diff(elements, axis=1, prepend=-1) > 0).sum(axis=1)
        # Samples that fall on one element count once, so a stride of 0 does not fit everything.
        return [
            ((-int(distinct[i]), int(distance[rows[i]])), _row_of(group, rows[i]))
            for i in np.lexsort((distance[rows], -distinct))[:_BEST_OF_GROUP]
        ]

    def _hits(
        self, trial: Trial, layouts: Sequence[Layout], scalars: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each (proposal, lane)'s element of dst, and whether it has the device's bits."""
        dump = self.dump
        elements = [trial.schedule.element_at(x, self.repeats[None], self.lanes) for x in layouts]
        writes = elements[0]
        hits = dump.values(trial, elements, scalars) == dump.actual.take(writes, mode="clip")
        hits &= dump.is_seen(writes) & self.telling.take(writes, mode="clip")
        return np.broadcast_to(writes, hits.shape), hits


def _stride_groups(trial: Trial) -> Iterator[_Group]:
    layouts, operands = trial.layouts, range(len(trial.layouts))
    strides = np.arange(_MAX_STRIDE + 1)
    pairs = np.divmod(np.arange((_MAX_PAIRED_STRIDE + 1) ** 2), _MAX_PAIRED_STRIDE + 1)
    for field in (0, 1):
        for chosen in _operand_sets(len(layouts)):
            yield _with_columns(layouts, {(i, field): strides for i in chosen})
    # One mistake in any set of strides, and the strides in another order.
    places = [(i, field) for i in operands for field in (0, 1)]
    given = [layouts[i][field] for i, field in places]
    rows = list(itertools.permutations(given))
    wrong = [
        [x for x, _ in slips.strides(layouts[i][field], bool(field), trial.schedule.block)]
        for i, field in places
    ]
    for mistake in zip(*wrong, strict=False):
        rows += itertools.product(*zip(given, mistake, strict=True))
    unique = sorted(set(rows), key=lambda row: (np.not_equal(row, given).sum(), row))
    yield _with_columns(layouts, dict(zip(places, np.array(unique).T, strict=True)))
    for a, b in itertools.combinations(places, 2):
        if a[0] == b[0] or a[1] == b[1]:
            yield _with_columns(layouts, {a: pairs[0], b: pairs[1]})


def _offset_groups(sample: _Sample) -> Iterator[_Group]:
    trial, dump = sample.trial, sample.dump
    layouts, schedule = trial.layouts, trial.schedule
    blocks = np.arange(-_MAX_OFFSET_BLOCKS, _MAX_OFFSET_BLOCKS + 1) * schedule.block
    every = np.union1d(blocks, np.arange(-schedule.width, schedule.width))
    every = every[np.argsort(np.abs(every), kind="stable")]

    def moved(base: Sequence[Layout], chosen: Sequence[int]) -> _Group:
        start, length = base[chosen[0]].start, len(dump.memory[trial.tensors[chosen[0]]])
        shifts = every[(start + every >= -2 * schedule.width) & (start + every <= length)]
        return _with_columns(base, {(i, 2): base[i].start + np.append(shifts, 0) for i in chosen})

    for chosen in _operand_sets(len(layouts)):
        yield moved(layouts, chosen)
    # dst starts where the first changed element says, and a source anywhere.
    first = schedule.element_at(layouts[0], sample.repeats[0], sample.lanes[0])
    shift = int(sample.ends[0] - first)
    at_first = (layouts[0]._replace(start=layouts[0].start + shift), *layouts[1:])
    yield at_first
    if shift:
        yield from (moved(at_first, [i]) for i in range(1, len(layouts)))


def _nearby_strides(trial: Trial) -> Iterator[tuple[Layout, ...]]:
    for i, layout in enumerate(trial.layouts):
        for stride in {0, 8, 2 * layout.repeat_stride, layout.repeat_stride // 2}:
            yield (
                *trial.layouts[:i],
                layout._replace(repeat_stride=stride),
                *trial.layouts[i + 1 :],
            )


def _operand_sets(operands: int) -> list[tuple[int, ...]]:
    """Returns each operand alone, all the sources, and all the operands."""
    sets = [*((i,) for i in range(operands)), tuple(range(1, operands)), tuple(range(operands))]
    return [x for x in dict.fromkeys(sets) if x]


def _with_columns(layouts: Sequence[Layout], columns: dict[tuple[int, int], Any]) -> _Group:
    """Returns the layouts with many values in each (operand, field) of `columns`."""
    group: list[list[Any]] = [list(layout) for layout in layouts]
    for (operand, field), values in columns.items():
        group[operand][field] = values[:, None]
    return group


def _row_of(group: _Group, row: int) -> tuple[Layout, ...]:
    return tuple(Layout(*(int(x[row, 0]) if np.ndim(x) else x for x in fields)) for fields in group)
