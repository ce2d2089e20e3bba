"""`Product`: one call of an operator, read from torch_npu's arguments.

`read_product` reads the tensors of any of the matmul functions. The product then runs, verifies a
device's result, or saves itself as a case folder.
"""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ascendjax._src.cases.case import Case
from ascendjax._src.cases.folder import describe_tensor, write_folder
from ascendjax._src.errors import warn
from ascendjax._src.formats.table import E8M0, WIDE_FLOATS
from ascendjax._src.lru_jit import lru_jit
from ascendjax._src.ops.call import Inputs
from ascendjax._src.ops.operators import Operator
from ascendjax._src.ops.plan import Plan, plan_call
from ascendjax._src.ops.run import run_rank
from ascendjax._src.torch_npu.refusals import NpuError, as_npu_errors, refusal, rename
from ascendjax._src.torch_npu.tensors import (
    Argument,
    DType,
    is_transposed,
    read_matrix,
    read_scale,
    read_tensor,
    type_name,
)
from ascendjax._src.verification.report import Report
from ascendjax._src.verify import verify


@dataclasses.dataclass(frozen=True)
class Product:
    """The arguments of an operator, under its own keywords.

    Attributes:
        operator: the operator.
        arrays: its arrays, unpacked. For a collective that can run, each has a rank axis.
        settings: its other keywords.
        names: torch_npu's names for the operator and for those keywords.
    """

    operator: Operator
    arrays: dict[str, np.ndarray]
    settings: dict[str, Any]
    names: dict[str, str]

    def with_arrays(self, **arrays: np.ndarray) -> "Product":
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def with_settings(self, **settings: object) -> "Product":
        return dataclasses.replace(self, settings=self.settings | settings)

    def plan(self) -> tuple[Plan, Inputs[jax.Array]]:
        """Plans the call, or raises the chip's refusal."""
        keywords: dict[str, Any] = self.arrays | self.settings
        with as_npu_errors(self.names):
            return plan_call(self.operator, **keywords)

    def run(self) -> np.ndarray:
        """Returns the operator's result."""
        with as_npu_errors(self.names):
            return np.asarray(_run(*self.plan()))

    def verify(self, actual: np.ndarray) -> Report:
        """Returns the operator's report on a result."""
        keywords: dict[str, Any] = self.arrays | self.settings
        with as_npu_errors(self.names):
            report = verify(actual, operator=self.operator.name, **keywords)
        return renamed_report(report, self.operator.name, self.names)

    def save(self, actual: np.ndarray, folder: Path) -> None:
        """Writes the call and a device's result as a case folder."""
        plan, _ = self.plan()
        stacks = self.arrays | {"output": actual}
        if not self.operator.has_ranks:
            stacks = {name: x[None] for name, x in stacks.items()}
        types = {"x1": plan.x1.element_type, "x2": plan.x2.element_type}
        case = Case(
            target=plan.target,
            ranks=plan.ranks,
            tensors={
                name: describe_tensor(name, types.get(name, x.dtype.name), x.shape[1:])
                for name, x in stacks.items()
            },
            comm_mode=plan.comm_mode,
            transpose_x2=self.settings["transpose_x2"],
            group_size=self.settings.get("group_size"),
            operator=self.operator.name,
            group_list_type=plan.group_list_type,
        )
        comment = f"A call of {self.names[self.operator.name]}, and the device's result."
        write_folder(folder, case, stacks, comment, force=False)


def read_product(
    function: str,
    operator: Operator,
    target: str,
    *,
    has_expert_axis: bool = False,
    **given: Argument,
) -> Product:
    """Reads tensors, each under the operator's keyword for it. An absent one holds None."""
    x1, x2 = given["x1"], given["x2"]
    x1_codes, x1_type = read_matrix(x1)
    may_hold_fp4 = x1_type != "float32" and not operator.moves_rows
    x2_codes, x2_type = read_matrix(x2, float32_is_fp4=may_hold_fp4)
    if is_transposed(x1.tensor):
        if operator.has_ranks or operator.has_experts:
            raise refusal(x1.name, f"is a transposed view; pass {x1.name}.contiguous().")
        x1_codes = x1_codes.swapaxes(-1, -2)
    arrays = {"x1": x1_codes, "x2": x2_codes}
    for keyword, argument in given.items():
        if keyword in arrays:
            continue
        if argument.tensor is None:
            if argument.tag is not None:
                type_name(argument.tag, argument.tag_name)
        elif keyword.endswith("scale"):
            arrays[keyword] = read_scale(argument)
        else:
            arrays[keyword] = read_tensor(argument.tensor, argument.name)
    if x1_type not in WIDE_FLOATS and x2_type != "int4":
        for keyword in ("x1", "x2"):
            if f"{keyword}_scale" in arrays:
                _check_same_layout(
                    given[keyword], given[f"{keyword}_scale"], keyword == "x2" and has_expert_axis
                )
    transposed = is_transposed(x2.tensor)
    for keyword in ("x2_scale", "x2_offset"):
        if transposed and keyword in arrays:
            axes = _grid_axes(arrays[keyword].ndim, arrays[keyword].dtype.name, has_expert_axis)
            arrays[keyword] = arrays[keyword].swapaxes(*axes) if axes else arrays[keyword]
    names = {keyword: argument.name for keyword, argument in given.items()}
    names |= {"x1_dtype": x1.tag_name, "x2_dtype": x2.tag_name, operator.name: function}
    settings = {
        "target": target,
        "transpose_x2": transposed,
        "x1_dtype": x1_type,
        "x2_dtype": x2_type,
    }
    return Product(operator, arrays, settings, names)


def stack_products(products: Sequence[Product], each: str, shared: Collection[str] = ()) -> Product:
    """Stacks the arrays of each rank or expert on a new first axis, except the `shared` ones."""
    first = products[0]
    expected = _describe(first)
    for index, product in enumerate(products):
        found = _describe(product)
        for keyword in expected | found:
            if found.get(keyword) != expected.get(keyword):
                name = "whether x2 is transposed" if keyword == "transpose_x2" else keyword
                raise NpuError(
                    f"{rename(name, first.names)} must be the same for every {each}, but is "
                    f"{expected.get(keyword)} for {each} 0 and {found.get(keyword)} for {each} "
                    f"{index}."
                )
    keywords = [keyword for keyword in first.arrays if keyword not in shared]
    return first.with_arrays(**{x: np.stack([p.arrays[x] for p in products]) for x in keywords})


def renamed_report(report: Report, operator: str, names: Mapping[str, str]) -> Report:
    """Returns a report with torch_npu's names for the operator and its arguments."""
    return dataclasses.replace(
        report,
        operator=names[operator],
        operands={names.get(name, name): x for name, x in report.operands.items()},
        findings=tuple(
            dataclasses.replace(x, message=rename(x.message, names)) for x in report.findings
        ),
    )


def read_group_sizes(group_sizes: Sequence[int] | None) -> list[int] | None:
    """Reads `[m, n, k]`. None and an empty list leave the sizes to the operator."""
    if not isinstance(group_sizes, list | tuple | None):
        raise refusal("group_sizes", f"is {group_sizes!r}; pass a list [m, n, k].")
    return list(group_sizes) if group_sizes else None


def fixed_output_type(fixed: str, stated: DType, argument: str) -> str:
    """Returns an output type that torch_npu takes from the inputs, whatever the call states."""
    if stated is not None and (name := type_name(stated, argument)) != fixed:
        warn(f"{argument} is {name}, but for these inputs torch_npu always gives {fixed}.")
    return fixed


@lru_jit
def _run(plan: Plan, inputs: Inputs[jax.Array]) -> jax.Array:
    run = inspect.unwrap(run_rank)  # Its own `jit` would keep a trace for each shape.
    if not plan.operator.has_ranks:
        return run(plan, inputs)
    return jax.vmap(lambda own: run(plan, own, "rank"), axis_name="rank")(inputs)


def _grid_axes(ndim: int, type: str, has_expert_axis: bool) -> tuple[int, int] | None:
    """Returns the two axes of a scale that go with those of its matrix, if it has both."""
    last = -2 if type == E8M0 else -1  # MX scales come in pairs, on an axis of their own.
    return (last - 1, last) if ndim - has_expert_axis >= 1 - last else None


def _check_same_layout(matrix: Argument, scale: Argument, has_expert_axis: bool) -> None:
    """Refuses a grid of scales that is not transposed as its matrix is."""
    tensor = scale.tensor
    axes = _grid_axes(tensor.ndim, scale.element_type, has_expert_axis)
    if axes is None or min(tensor.shape[axis] for axis in axes) < 2:
        return
    if (tensor.stride(axes[0]) < tensor.stride(axes[1])) != is_transposed(matrix.tensor):
        raise refusal(
            scale.name,
            f"and {matrix.name} must both be transposed views, or neither. Make the scale with "
            f"the axes of the stored matrix, and transpose it when you transpose {matrix.name}.",
        )


def _describe(product: Product) -> dict[str, object]:
    arrays = {name: f"{x.dtype} of shape {x.shape}" for name, x in product.arrays.items()}
    return {"the function": product.names[product.operator.name], **product.settings, **arrays}
