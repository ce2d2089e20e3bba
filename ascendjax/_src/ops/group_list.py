"""Reads the vendor's three kinds of group list, which say which rows go to which expert."""

from typing import Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ascendjax._src.arguments import is_known
from ascendjax._src.errors import AscendError, bad_argument
from ascendjax._src.kernels.grouped import INVALID
from ascendjax._src.quantization.operand import array_or_shape
from ascendjax._src.targets.schema import INVALID_ARGUMENT

GroupListName = Literal["totals", "sizes", "pairs"]
GroupListType = Literal[GroupListName, 0, 1, 2]
_NAMES: tuple[GroupListName, ...] = ("totals", "sizes", "pairs")
_Integers = TypeVar("_Integers", jax.Array, np.ndarray)


def read_group_list_type(value: object) -> GroupListName:
    """Reads the name of a kind of group list, or the vendor's number for it."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= value <= 2:
        return _NAMES[value]
    if isinstance(value, str) and value in _NAMES:
        return value
    raise bad_argument(
        "group_list_type",
        f'is {value!r}; use "totals" (the vendor\'s 0), "sizes" (1, as lax.ragged_dot takes) or '
        '"pairs" (2).',
        INVALID_ARGUMENT,
    )


def read_groups(
    group_list: object, kind: GroupListName, experts: int, rows: int, *, empty_pairs_last: bool
) -> jax.Array:
    """Returns the groups as int32 (expert, size) pairs in row order, for `kernels.grouped`.

    A wrong list is refused if its values are known. If it is traced, it is marked INVALID.
    """
    if group_list is None:
        raise _refusal("is None; pass the experts' rows, as group_list_type says.")
    if isinstance(group_list, list | tuple) and not all(map(_is_known_entry, group_list)):
        group_list = jnp.asarray(group_list)
    given = array_or_shape(group_list, "group_list")
    shape = (experts, 2) if kind == "pairs" else (experts,)
    if given.dtype.kind not in "iu" or given.shape != shape:
        raise _refusal(
            f"is {given.dtype} of shape {given.shape}, but {kind!r} for {experts} experts are "
            f"integers of shape {shape}."
        )
    if isinstance(given, jax.ShapeDtypeStruct):
        return given
    if not is_known(given):
        # Clipping first keeps narrow, unsigned and 64-bit entries from wrapping into valid ones.
        ceiling = min(max(rows, experts) + 1, np.iinfo(given.dtype).max)
        floor = max(-1, np.iinfo(given.dtype).min)
        clipped = jnp.clip(given, floor, ceiling).astype(jnp.int32)
        pairs, errors = _pairs_and_errors(clipped, kind, rows, empty_pairs_last)
        return jnp.where(jnp.stack(list(errors.values())).any(), INVALID, pairs)
    known = np.asarray(given)
    pairs_on_host, found = _pairs_and_errors(
        known.clip(max=min(2**40, np.iinfo(known.dtype).max)).astype(np.int64),
        kind,
        rows,
        empty_pairs_last,
    )
    for error, is_present in found.items():
        if is_present:
            shown = np.array2string(known, separator=", ", threshold=16).replace("\n", "")
            raise _refusal(f"is {shown}: read as {kind}, {error}. Check group_list_type.")
    return cast(jax.Array, pairs_on_host.astype(np.int32))


def _is_known_entry(entry: object) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entry))


def _pairs_and_errors(
    entries: _Integers, kind: GroupListName, rows: int, empty_pairs_last: bool
) -> tuple[_Integers, dict[str, _Integers]]:
    """Returns the (expert, size) pairs, and for each possible error whether the list has it."""
    xp = entries.__array_namespace__()
    experts, sizes = xp.arange(len(entries), dtype=entries.dtype), entries
    if kind == "pairs":
        experts, sizes = entries[:, 0], entries[:, 1]
    if kind == "totals":
        sizes = xp.diff(entries, prepend=xp.zeros_like(entries[:1]))
    unknown = (experts < 0) | (experts >= len(entries))
    errors = {
        "a group has fewer than 0 rows": (sizes < 0).any(),
        f"the groups hold more than the {rows} rows of x1": (xp.cumsum(sizes) > rows).any(),
        f"an expert is not from 0 to {len(entries) - 1}": (unknown & (sizes != 0)).any(),
    }
    if kind == "pairs" and empty_pairs_last:
        after_empty = (sizes[:-1] == 0) & (sizes[1:] != 0)
        errors["a pair with rows follows an empty one, at which this chip stops"] = (
            after_empty.any()
        )
    return xp.stack([xp.where(unknown, 0, experts), sizes], axis=1), errors


def _refusal(message: str) -> AscendError:
    return bad_argument("group_list", message, INVALID_ARGUMENT)
