"""Holds the manual's table of presets and chips to the code. Run this file to print the table."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import ascendjax as aj
from ascendjax._src.layers.recipe import PRESETS
from ascendjax._src.targets.chips import TARGETS

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def experts(x, w, *, axis_name, **options):
    return aj.ragged_dot_with(**options)(x, w[None], [len(x)])


LAYERS = {
    "matmul_reduce_scatter": aj.row_parallel_linear,
    "all_gather_matmul": aj.column_parallel_linear,
    "matmul_all_reduce": functools.partial(aj.row_parallel_linear, scatter_axis=None),
    "matmul": lambda x, w, *, axis_name, **options: aj.linear(x, w, **options),
    "grouped_matmul": experts,
}


def runs(layer, preset, chip, dtype):
    on_a_rank = functools.partial(layer, axis_name="r", recipe=preset, target=chip)
    square = jax.ShapeDtypeStruct((256, 256), dtype)
    try:
        jax.make_jaxpr(on_a_rank, axis_env=[("r", 2)])(square, square)
    except aj.AscendError:
        return False
    return True


def line(cells):
    return f"| {' | '.join(cells)} |"


def header():
    return line(["preset", *(f"`{operator}`" for operator in LAYERS)])


def row(preset, dtype=np.float16):
    chips = [[c for c in TARGETS if runs(layer, preset, c, dtype)] for layer in LAYERS.values()]
    return line([f"`{preset}`", *(", ".join(names) or "none" for names in chips)])


def test_the_table_has_every_preset():
    rows = PAGE.read_text(encoding="utf-8").partition(header())[2].partition("\n\n")[0]
    assert [text.split("`")[1] for text in rows.splitlines()[2:]] == list(PRESETS)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "preset", [pytest.param(p, marks=() if p == "w4a16" else pytest.mark.slow) for p in PRESETS]
)
def test_a_row_is_what_the_layers_do(preset, dtype):
    assert row(preset, jax.numpy.dtype(dtype)) in PAGE.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    print(header(), "|---" * (len(LAYERS) + 1) + "|", *map(row, PRESETS), sep="\n")
