"""`ascendjax check FOLDER`: reports whether a chip accepts each kind of layer in a checkpoint.

Only the headers are read. Each kind is traced on shapes, with the code that would compute it.
"""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from ascendjax._src.cli.console import Exit, print_json, print_lines
from ascendjax._src.errors import AscendError, NotModelledError
from ascendjax._src.files.checkpoints.folder import open_checkpoint
from ascendjax._src.files.checkpoints.layout import (
    CheckpointLayout,
    Fields,
    StoredLayer,
    build_layer,
    field_types,
    is_row_parallel,
)
from ascendjax._src.layers.product import make_layer
from ascendjax._src.layers.ragged_dot import layer_ragged_dot
from ascendjax._src.quantization.array import StaticScale
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import tiling_of
from ascendjax._src.targets.schema import INVALID_ARGUMENT

_TOKENS = 16
_COLUMNS = ("layer", "count", "n", "k", "cut", "scheme", "x", "w", "verdict")


def check_checkpoint(
    folder: str, target: str, ranks: int, dtype: str | None, as_json: bool
) -> None:
    """Prints one row for each kind of layer, and exits with the worst verdict."""
    kinds: dict[tuple[object, ...], list[StoredLayer]] = {}
    with open_checkpoint(folder, dtype, "--output-dtype") as (layers, _, model_dtype):
        if model_dtype is None or not layers:
            raise AscendError("it has no quantized layer. Check a float call with --x1 and --x2.")
    for layer in layers:
        layout = layer.layout
        key = (
            _pattern(layer.name),
            layer.shape,
            layout.name,
            layout.x,
            layout.w,
            *sorted(layer.tensors),
        )
        kinds.setdefault(key, []).append(layer)
    rows = [_row(same, target, ranks, model_dtype) for same in kinds.values()]
    verdicts = {row["verdict"] for row in rows}
    if as_json:
        accepted = "refused" not in verdicts and (verdicts == {"accepted"} or None)
        print_json({"accepted": accepted, "layers": rows})
    else:
        _print_table(rows)
    if verdicts != {"accepted"}:
        raise typer.Exit(Exit.FAIL if "refused" in verdicts else Exit.SUSPECT)


def _row(same: list[StoredLayer], target: str, ranks: int, dtype: np.dtype) -> dict[str, Any]:
    """Describes layers of one kind, with the chip's verdict."""
    layer, verdict, status, reason = same[0], "accepted", 0, None
    cut = "k" if is_row_parallel(layer.name) else "n"
    if re.search(r"(^|\.)experts\.\d+\.", layer.name):
        cut = "experts"
    try:
        _trace(layer, cut, target, ranks, dtype)
    except AscendError as error:
        verdict = "not modelled" if isinstance(error, NotModelledError) else "refused"
        status, reason = error.status, str(error)  # type: ignore[assignment]
    layout = layer.layout
    values = (
        _pattern(layer.name) if len(same) > 1 else layer.name,
        len(same),
        *layer.shape,
        cut if ranks > 1 else "-",
        layout.name,
        _words(layout.x, "token") + (" static" if layout.find("x_scale") else "") or dtype.name,
        _words(layout.w, "channel"),
        verdict,
    )
    return dict(zip(_COLUMNS, values, strict=True)) | {"status": status, "reason": reason}


def _trace(layer: StoredLayer, cut: str, target: str, ranks: int, dtype: np.dtype) -> None:
    """Raises the error that running the layer would raise."""
    (n, k), layout = layer.shape, layer.layout
    if cut == "n" and ranks > 1:
        lines = tiling_of(layout.w.granularity).block[0] or 1
        if n % (ranks * lines):
            how = f"in whole blocks of {lines}" if lines > 1 else "equally"
            raise AscendError(
                f"n is {n}, which {ranks} ranks cannot share {how}. Use another number of ranks.",
                INVALID_ARGUMENT,
            )
        n //= ranks
    types = field_types(layout, (n, k))
    present = {"scale", *(layout.parts[key].field for key in layer.tensors if key != "bias")}
    fields = {field: types[field] for field in present - {"shape"}}
    if "bias" in layer.tensors:
        fields["bias"] = jax.ShapeDtypeStruct((n,), dtype)
    run = functools.partial(_run, layout, cut, target, ranks)
    jax.eval_shape(run, fields, jax.ShapeDtypeStruct((_TOKENS, k), dtype))


def _run(
    layout: CheckpointLayout, cut: str, target: Any, ranks: int, fields: Fields, x: jax.Array
) -> jax.Array:
    layer = build_layer(layout, fields, x.dtype)
    if cut != "experts":
        return layer(x, target, ranks if cut == "k" else 1)
    # A rank holds whole experts, and multiplies them in one grouped_matmul.
    weights = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), layer.weight.T)
    static = None if layer.x_scale is None else StaticScale(layer.x_scale, layer.x_zero_point)
    options, sizes = make_layer(layer.recipe, target, None), np.ones(2, np.int32)
    return layer_ragged_dot(options, x.dtype, x, weights, sizes, None, static)


def _pattern(name: str) -> str:
    """Replaces the numbers of layers and experts with *."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def _words(quantizer: Quantizer | None, line: str) -> str:
    """Describes a quantizer. `line` is what one of its "channel" scales covers."""
    if quantizer is None:
        return ""
    block = quantizer.granularity
    text = "x".join(map(str, block)) if isinstance(block, tuple) else block
    return f"{quantizer.format}/{line if block == 'channel' else text}"


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = [_COLUMNS, *([str(row[column]) for column in _COLUMNS] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_lines(*("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells))
    first_with_reason = {row["reason"]: row["layer"] for row in reversed(rows) if row["reason"]}
    for reason, name in reversed(first_with_reason.items()):
        print_lines("", f"{name}: {reason}")
