"""torch_npu's fused collectives, translated to the operators that have ranks.

Each rank gathers the operands of all ranks, and simulates the whole call. The backend of
`torch.distributed` therefore only moves bytes, and the sum is the chip's.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ascendjax._src.errors import import_extra, static_int
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.host_arrays import is_torch_tensor, tensor_words, to_torch
from ascendjax._src.ops.operators import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.torch_npu.calls import Judged, NpuCall
from ascendjax._src.torch_npu.matmuls import antiquant_argument
from ascendjax._src.torch_npu.product import (
    Product,
    fixed_output_type,
    read_group_sizes,
    read_product,
    stack_products,
)
from ascendjax._src.torch_npu.refusals import NpuError, check_unused, refusal
from ascendjax._src.torch_npu.tensors import (
    Argument,
    DType,
    Tensor,
    read_result,
    split_result,
    type_name,
)
from ascendjax._src.verification.report import Finding

ProcessGroup = Any  # torch is optional, and so are its types.
_Sent = TypeVar("_Sent")
_DERIVED_GROUP_SIZE = [0, 0, 0]  # The chip derives each zero from the shapes.


def npu_mm_reduce_scatter_base(
    target: str,
    input: Tensor,
    x2: Tensor,
    hcom: str | ProcessGroup,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: DType = None,
    comm_mode: str | None = None,
) -> "CollectiveCall":
    """This rank's rows of the sum of all ranks' products. `comm_mode` is "ai_cpu" by default."""
    _check_only_values(reduce_op=(reduce_op, "sum"), comm_turn=(comm_turn, 0))
    tensors = _scaled_tensors(input, x2, bias, x1_scale, x2_scale)
    product = read_product("npu_mm_reduce_scatter_base", REDUCE_SCATTER, target, **tensors)
    product = _with_base_settings(product, output_dtype, comm_mode)
    return CollectiveCall(product, hcom, static_int("world_size", world_size, 2, 32))


def npu_quant_mm_reduce_scatter(
    target: str,
    input: Tensor,
    x2: Tensor,
    hcom: str | ProcessGroup,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    amax_output: bool = False,
    y_dtype: DType = None,
    x1_dtype: DType = None,
    x2_dtype: DType = None,
    x1_scale_dtype: DType = None,
    x2_scale_dtype: DType = None,
    comm_mode: str | None = None,
) -> "CollectiveCall":
    """The ReduceScatter for every format. It returns this rank's rows, and None for amax."""
    _check_only_values(
        reduce_op=(reduce_op, "sum"),
        comm_turn=(comm_turn, 0),
        quant_scale=(quant_scale, None),
        amax_output=(amax_output, False),
    )
    check_unused(block_size=block_size)
    tags = x1_dtype, x2_dtype, x1_scale_dtype, x2_scale_dtype
    tensors = _scaled_tensors(input, x2, bias, x1_scale, x2_scale, tags)
    product = read_product("npu_quant_mm_reduce_scatter", REDUCE_SCATTER, target, **tensors)
    product = _with_quant_settings(product, y_dtype, group_sizes, comm_mode)
    return CollectiveCall(product, hcom, static_int("world_size", world_size, 2), has_amax=True)


def npu_all_gather_base_mm(
    target: str,
    input: Tensor,
    x2: Tensor,
    hcom: str | ProcessGroup,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: DType = None,
    comm_mode: str | None = None,
) -> "CollectiveCall":
    """The product of all ranks' rows with this rank's x2. It returns those rows too."""
    _check_only_values(gather_index=(gather_index, 0), comm_turn=(comm_turn, 0))
    tensors = _scaled_tensors(input, x2, bias, x1_scale, x2_scale)
    product = read_product("npu_all_gather_base_mm", ALL_GATHER, target, **tensors)
    product = _with_base_settings(product, output_dtype, comm_mode)
    ranks = static_int("world_size", world_size, 2, 32)
    return CollectiveCall(product, hcom, ranks, **_rows_to_gather(input, gather_output))


def npu_all_gather_quant_mm(
    target: str,
    input: Tensor,
    x2: Tensor,
    hcom: str | ProcessGroup,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    amax_output: bool = False,
    y_dtype: DType = None,
    x1_dtype: DType = None,
    x2_dtype: DType = None,
    x1_scale_dtype: DType = None,
    x2_scale_dtype: DType = None,
    comm_mode: str | None = None,
) -> "CollectiveCall":
    """The AllGather for every format. It returns the product, all rows, and None for amax."""
    _check_only_values(
        gather_index=(gather_index, 0),
        comm_turn=(comm_turn, 0),
        quant_scale=(quant_scale, None),
        amax_output=(amax_output, False),
    )
    check_unused(block_size=block_size)
    tags = x1_dtype, x2_dtype, x1_scale_dtype, x2_scale_dtype
    tensors = _scaled_tensors(input, x2, bias, x1_scale, x2_scale, tags)
    product = read_product("npu_all_gather_quant_mm", ALL_GATHER, target, **tensors)
    product = _with_quant_settings(product, y_dtype, group_sizes, comm_mode)
    ranks = static_int("world_size", world_size, 2)
    return CollectiveCall(
        product, hcom, ranks, has_amax=True, **_rows_to_gather(input, gather_output)
    )


def npu_mm_all_reduce_base(
    target: str,
    x1: Tensor,
    x2: Tensor,
    hcom: str | ProcessGroup,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: DType = None,
    x1_dtype: DType = None,
    x2_dtype: DType = None,
    dequant_scale_dtype: DType = None,
    pertoken_scale_dtype: DType = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> "CollectiveCall":
    """The sum of all ranks' products. `x1` is `(m, k)` or `(b, s, k)`."""
    _check_only_values(reduce_op=(reduce_op, "sum"), comm_turn=(comm_turn, 0))
    check_unused(
        comm_quant_scale_1=comm_quant_scale_1,
        comm_quant_scale_2=comm_quant_scale_2,
        comm_quant_mode=comm_quant_mode,
    )
    left = Argument("x1", x1, x1_dtype)
    x1_type = left.element_type
    group_size: int | list[int] | None
    unused: dict[str, object]
    if x1_type in WIDE_FLOATS:
        scale = antiquant_argument("antiquant_scale", antiquant_scale)
        group_name, group_size = "antiquant_group_size", antiquant_group_size or None
        unused = {"dequant_scale": dequant_scale, "group_sizes": read_group_sizes(group_sizes)}
    else:
        scale = Argument("dequant_scale", dequant_scale, dequant_scale_dtype)
        group_name, group_size = "group_sizes", read_group_sizes(group_sizes)
        unused = {
            "antiquant_scale": antiquant_scale,
            "antiquant_group_size": antiquant_group_size or None,
        }
    for name, value in unused.items():
        if value is not None:
            raise refusal(
                name, f"is not for an x1 of {x1_type}; use {scale.name} and {group_name}."
            )
    product = read_product(
        "npu_mm_all_reduce_base",
        ALL_REDUCE,
        target,
        x1=left,
        x2=Argument("x2", x2, x2_dtype),
        x1_scale=Argument("pertoken_scale", pertoken_scale, pertoken_scale_dtype),
        x2_scale=scale,
        x2_offset=Argument("antiquant_offset", antiquant_offset),
        bias=Argument("bias", bias),
        residual=Argument("x3", x3),
    )
    product.names.update(group_size=group_name, output_dtype="y_dtype")
    if x1_type in WIDE_FLOATS:
        output = fixed_output_type(x1_type, y_dtype, "y_dtype")
    elif x1_type == "int8":
        has_bfloat16_scale = dequant_scale is not None and scale.element_type == "bfloat16"
        output = fixed_output_type(
            "bfloat16" if has_bfloat16_scale else "float16", y_dtype, "y_dtype"
        )
    else:
        output = _required_y_dtype(y_dtype, x1_type)
    product = product.with_settings(output_dtype=output, group_size=group_size, comm_mode=comm_mode)
    batch = tuple(x1.shape[:-1])
    return CollectiveCall(_with_merged_rows(product, batch), hcom, None, batch=batch)


@dataclasses.dataclass(frozen=True)
class CollectiveCall(NpuCall):
    """One rank's call of a collective function.

    Attributes:
        product: this rank's operands.
        hcom, world_size: as given. An AllReduce has no `world_size`.
        has_amax: whether the result ends with an amax.
        batch: the leading axes of an AllReduce's result.
        rows, rows_dtype: the bits that this rank adds to an AllGather's second result, and its
            torch dtype.
        groups: the process group of each `hcom` that is not the default group's.
    """

    product: Product
    hcom: str | ProcessGroup
    world_size: int | None
    has_amax: bool = False
    batch: Shape | None = None
    rows: np.ndarray | None = None
    rows_dtype: DType = None
    groups: Mapping[str, ProcessGroup] = dataclasses.field(default_factory=dict)

    def run(self) -> Any:
        rank, calls = self._gather(self._portable())
        y = _whole_call(calls).run()[rank]
        results = [to_torch(y.reshape(*(self.batch or y.shape[:1]), y.shape[1]))]
        if self.rows is not None:
            results.append(to_torch(_gathered_rows(calls)).view(self.rows_dtype))
        if self.has_amax:
            results.append(None)
        return tuple(results) if len(results) > 1 else results[0]

    def judge(self, actual: Any) -> Judged:
        """Verifies the results of all ranks, so that every rank gets the same report."""
        rank, sent = self._gather((self._portable(), _on_cpu(actual)))
        judged = judge_ranks([call for call, _ in sent], [result for _, result in sent])
        return Judged(judged.report) if rank else judged  # One rank is enough to save the call.

    def _portable(self) -> "CollectiveCall":
        """Returns the call without its process groups, which cannot be sent."""
        return dataclasses.replace(self, hcom="", groups={})

    def _gather(self, own: _Sent) -> tuple[int, list[_Sent]]:
        """Returns this process's rank in the group, and the object of each rank."""
        distributed = import_extra("torch.distributed", "torch")
        if not distributed.is_initialized():
            raise NpuError(
                "This function runs over a process group; call "
                'torch.distributed.init_process_group("gloo") first. To verify in one process, '
                "pass a list of each rank's tensors."
            )
        group = self._process_group(distributed)
        gathered: list[Any] = [None] * group.size()
        distributed.all_gather_object(gathered, own, group)
        return group.rank(), gathered

    def _process_group(self, distributed: Any) -> ProcessGroup:
        group = self.groups.get(self.hcom) if isinstance(self.hcom, str) else self.hcom
        if group is None and isinstance(self.hcom, str):
            # A name means the default group only where it cannot mean a smaller one.
            is_whole = self.world_size == distributed.get_world_size()
            if is_whole or distributed.get_pg_count() == 1:
                group = distributed.group.WORLD
        if not isinstance(group, distributed.ProcessGroup):
            raise refusal(
                "hcom",
                f"is {self.hcom!r}, which does not say which process group this rank is in. Pass "
                "the group itself, or name it with TorchNpu(target, groups={hcom: group}).",
            )
        return group


def judge_ranks(calls: Sequence[CollectiveCall], actuals: Sequence[Any]) -> Judged:
    """Verifies each rank's result of a collective function."""
    first, product = calls[0], _whole_call(calls)
    plan, _ = product.plan()
    count = 1 + (first.rows is not None) + first.has_amax
    results = [[x] if count == 1 else split_result(x, count) for x in actuals]
    shape = (*(first.batch or plan.output_shape[:1]), plan.n)
    outputs = [
        read_result(parts[0], f"actual on rank {rank}", shape, plan.output_dtype.name)
        for rank, parts in enumerate(results)
    ]
    stacked = np.stack(outputs).reshape(len(calls), *plan.output_shape)
    report = product.verify(stacked)
    if first.rows is not None and first.rows.size:
        rows = _gathered_rows(calls)
        for rank, (_, gathered, *_) in enumerate(results):
            if not (
                is_torch_tensor(gathered) and np.array_equal(tensor_words(gathered, "actual"), rows)
            ):
                message = f"on rank {rank}, the second result is not the ranks' inputs in order."
                findings = (Finding("output_layout", message, rank=rank), *report.findings)
                report = dataclasses.replace(report, verdict="fail", findings=findings)
                break
    return Judged(report, product, stacked)


def _whole_call(calls: Sequence[CollectiveCall]) -> Product:
    """Stacks the operands of all ranks, and refuses a call that the chip does not take."""
    for call in calls:
        if call.world_size not in (None, len(calls)):
            raise refusal("world_size", f"is {call.world_size}, but there are {len(calls)} ranks.")
    product = stack_products([call.product for call in calls], "rank")
    try:
        product.plan()
    except NpuError as error:
        # The `_base` functions do not default to the chip's own mode, which takes more calls.
        with contextlib.suppress(NpuError):
            mode = product.with_settings(comm_mode=None).plan()[0].comm_mode
            error.args = (f'{error} With comm_mode="{mode}" the chip takes this call.',)
        raise
    return product


def _check_only_values(**arguments: tuple[object, object]) -> None:
    """Refuses each argument that is not the one value that torch_npu supports for it."""
    for name, (value, only) in arguments.items():
        if is_torch_tensor(value) or value != only:
            raise refusal(name, f"must be {only!r}, the only value that torch_npu supports.")


def _scaled_tensors(
    input: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    tags: tuple[DType, DType, DType, DType] = (None,) * 4,
) -> dict[str, Any]:
    """Returns the tensors of a ReduceScatter or an AllGather, under the operator's keywords."""
    return {
        "x1": Argument("input", input, tags[0]),
        "x2": Argument("x2", x2, tags[1]),
        "x1_scale": Argument("x1_scale", x1_scale, tags[2]),
        "x2_scale": Argument("x2_scale", x2_scale, tags[3]),
        "bias": Argument("bias", bias),
    }


def _with_base_settings(product: Product, output_dtype: DType, comm_mode: str | None) -> Product:
    scale = product.arrays.get("x2_scale")
    if scale is None or scale.dtype == np.int64:
        fixed = product.settings["x1_dtype"] if scale is None else "float16"
        output = fixed_output_type(fixed, output_dtype, "output_dtype")
    else:
        output = "bfloat16" if output_dtype is None else type_name(output_dtype, "output_dtype")
    mode = "ai_cpu" if comm_mode is None else comm_mode
    return product.with_settings(
        output_dtype=output, group_size=_DERIVED_GROUP_SIZE, comm_mode=mode
    )


def _with_quant_settings(
    product: Product, y_dtype: DType, group_sizes: Sequence[int] | None, comm_mode: str | None
) -> Product:
    product.names.update(group_size="group_sizes", output_dtype="y_dtype")
    x1_type = product.settings["x1_dtype"]
    is_default = y_dtype is None and x1_type in WIDE_FLOATS
    return product.with_settings(
        output_dtype=x1_type if is_default else _required_y_dtype(y_dtype, x1_type),
        group_size=read_group_sizes(group_sizes) or _DERIVED_GROUP_SIZE,
        comm_mode=comm_mode,
    )


def _required_y_dtype(y_dtype: DType, x1_type: str) -> str:
    if y_dtype is None:
        raise refusal("y_dtype", f"is required for {x1_type} inputs; pass the result's dtype.")
    return type_name(y_dtype, "y_dtype")


def _with_merged_rows(product: Product, batch: Shape) -> Product:
    """Merges the leading axes of x1 and of the residual into one axis of rows."""
    merged = {}
    for name in ("x1", "residual"):
        if (x := product.arrays.get(name)) is not None:
            if x.shape[:-1] != batch:
                raise refusal(
                    "x3", f"has shape {x.shape}, but must start with {batch}, as x1 does."
                )
            merged[name] = x.reshape(math.prod(batch), x.shape[-1])
    return product.with_arrays(**merged)


def _rows_to_gather(input: Tensor, gather_output: bool) -> dict[str, Any]:
    words = tensor_words(input, "input")
    return {"rows": words if gather_output else np.empty(0, words.dtype), "rows_dtype": input.dtype}


def _gathered_rows(calls: Sequence[CollectiveCall]) -> np.ndarray:
    rows = [np.asarray(call.rows) for call in calls]
    if len({x.shape for x in rows}) > 1:
        raise refusal("gather_output", "must be the same for every rank.")
    return np.concatenate(rows)


def _on_cpu(result: Any) -> Any:
    """Copies a device's result to the CPU, so that it can be sent to other processes."""
    if isinstance(result, list | tuple):
        return [_on_cpu(part) for part in result]
    return result.detach().cpu() if is_torch_tensor(result) else result
