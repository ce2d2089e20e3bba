"""The vendor's two-phase API for MatmulReduceScatterV2.

The first phase checks and plans a call from its shapes, and returns an `Executor`. The second phase
runs that executor on arrays.
"""

import dataclasses
from collections.abc import Hashable, Iterator

import jax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.errors import AscendError, static_int
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.ops import admission, reduce
from ascendjax._src.ops.admission import Violation
from ascendjax._src.ops.api import operator_splits
from ascendjax._src.ops.call import Call, GroupSizeLike, Keywords, Matrix
from ascendjax._src.ops.operators import REDUCE_SCATTER
from ascendjax._src.ops.plan import plan_call
from ascendjax._src.ops.read import read_call
from ascendjax._src.ops.run import run_rank
from ascendjax._src.targets.chips import get_target
from ascendjax._src.targets.schema import INVALID_ARGUMENT, NULL_ARGUMENT, TILING_FAILED, Target


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Executor:
    """A call that a chip has accepted. It is hashable and holds no arrays, so it can be reused.

    Attributes:
        output: the shape and dtype of each rank's result.

    Examples:
        >>> x1, x2 = (jax.ShapeDtypeStruct(shape, np.float16) for shape in [(8, 256), (256, 4)])
        >>> plan = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size
        >>> _, executor = plan(x1, x2, world_size=2, target="A3")
        >>> executor.output.shape
        (4, 4)
    """

    output: jax.ShapeDtypeStruct
    _call: Call = dataclasses.field(repr=False)
    _group: Hashable = dataclasses.field(repr=False)


def matmul_reduce_scatter_v2_get_workspace_size(
    x1: Matrix | jax.ShapeDtypeStruct,
    x2: Matrix | jax.ShapeDtypeStruct,
    *,
    world_size: int,
    target: TargetName,
    group: Hashable = "rank",
    quant_scale: ArrayLike | jax.ShapeDtypeStruct | None = None,
    block_size: int = 0,
    reduce_op: str = "sum",
    comm_turn: int = 0,
    stream_mode: int = 1,
    amax_out: ArrayLike | jax.ShapeDtypeStruct | None = None,
    bias: ArrayLike | jax.ShapeDtypeStruct | None = None,
    x1_scale: ArrayLike | jax.ShapeDtypeStruct | None = None,
    x2_scale: ArrayLike | jax.ShapeDtypeStruct | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    comm_mode: CommModeName | None = None,
) -> tuple[int, Executor]:
    """The first phase: decides whether a chip takes a call, with no device and no allocation.

    Tensors are one rank's, as arrays or `jax.ShapeDtypeStruct`s. The arguments not listed here
    are those of `quant_matmul`; a zero in `group_size` is derived as the chip derives it.

    Args:
        world_size: the number of ranks.
        target: "A2", "A3" or "950".
        group: the name of the mapped axis.
        quant_scale: must be None.
        block_size: must be 0, except that the 950 ignores it for 8-bit floats.
        reduce_op: must be "sum".
        comm_turn: must be 0.
        stream_mode: must be 1.
        amax_out: must be None, or on A2 and A3 empty.

    Returns:
        A workspace size and the executor. The size is this model's, not the chip's: the bytes of
        one float32 partial. Nothing needs to be allocated for it.

    Raises:
        AscendError: with the chip's code in `.status`.

    Examples:
        >>> x = jax.ShapeDtypeStruct((256, 256), jnp.float16)
        >>> _, executor = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        ...     x, x, world_size=4, target="A2")
        >>> executor.output.shape
        (64, 256)
    """
    for name, value in (("x1", x1), ("x2", x2), ("group", group), ("reduce_op", reduce_op)):
        if value is None:
            raise AscendError(f"{name} is None; it is required.", NULL_ARGUMENT)
    chip = get_target(target)
    ranks = static_int("world_size", world_size)
    if ranks < 1:
        raise AscendError(f"world_size is {ranks}; give the number of ranks.", TILING_FAILED)
    for name, value, only in (
        ("reduce_op", reduce_op, "sum"),
        ("comm_turn", comm_turn, 0),
        ("stream_mode", stream_mode, 1),
    ):
        if value != only:
            raise AscendError(f"{name} is {value!r}; only {only!r} is supported.", INVALID_ARGUMENT)
    errors = list(_output_quantization_refusals(chip, quant_scale, amax_out))
    if isinstance(comm_mode, str) and comm_mode != comm_mode.lower():
        errors.append(_refusal(chip, "comm_mode", f"comm_mode is {comm_mode!r}; use lower case."))
    try:
        keywords = Keywords(
            bias=bias,
            x1_scale=x1_scale,
            x2_scale=x2_scale,
            group_size=group_size,
            transpose_x2=transpose_x2,
            x1_dtype=x1_dtype,
            x2_dtype=x2_dtype,
            output_dtype=output_dtype,
            target=target,
            comm_mode=comm_mode,
        )
        plan, _ = plan_call(REDUCE_SCATTER, x1, x2, ranks=ranks, **keywords)
        if block_size != 0 and not (plan.signature and plan.signature.ignores_block_size):
            raise _refusal(chip, "block_size", f"block_size must be 0, not {block_size}.")
    except AscendError as error:
        errors.append(error)
    if errors:
        raise admission.first_refusal(errors)
    call, _ = read_call(REDUCE_SCATTER, x1, x2, ranks, keywords)
    output = jax.ShapeDtypeStruct(plan.output_shape, plan.output_dtype)
    return 4 * plan.m * plan.n, Executor(output, call, group)


@on_any_mesh(operator_splits)
def matmul_reduce_scatter_v2(
    executor: Executor,
    x1: Matrix,
    x2: Matrix,
    *,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
) -> jax.Array:
    """The second phase: runs an executor on this rank's tensors, inside pmap, shard_map or vmap.

    The tensors must have the shapes and dtypes that the first phase saw. The result, its special
    values and its gradients are those of `matmul_reduce_scatter`.

    Examples:
        >>> x = np.ones((2, 256, 256), np.float16)
        >>> _, executor = aj.aclnn.matmul_reduce_scatter_v2_get_workspace_size(
        ...     x[0], x[0], world_size=2, target="A2")
        >>> run = lambda x1, x2: aj.aclnn.matmul_reduce_scatter_v2(executor, x1, x2)
        >>> float(jax.pmap(run, axis_name="rank")(x, x)[0, 0, 0])
        512.0
    """
    if not isinstance(executor, Executor):
        raise AscendError(
            f"executor is a {type(executor).__name__}; pass the second of the two values that "
            "matmul_reduce_scatter_v2_get_workspace_size returns.",
            NULL_ARGUMENT if executor is None else INVALID_ARGUMENT,
        )
    planned = executor._call
    plan, inputs = plan_call(
        REDUCE_SCATTER,
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        group_size=planned.group_size,
        transpose_x2=planned.arguments.x2.k_axis == -1,
        x1_dtype=_format_of_bytes(x1, planned.arguments.x1.element_type),
        x2_dtype=_format_of_bytes(x2, planned.arguments.x2.element_type),
        output_dtype=planned.output_type,
        target=planned.target,
        comm_mode=planned.comm_mode,
        ranks=reduce.axis_size(executor._group),
        adjust_call=lambda call: _check_same_as_planned(call, planned),
    )
    return run_rank(plan, inputs, executor._group)


def _check_same_as_planned(call: Call, planned: Call) -> Call:
    """Refuses a call that differs from the one that the first phase saw."""

    def describe(call: Call) -> dict[str, object]:
        settings = {"world_size": call.ranks, "transpose_x2": call.arguments.x2.k_axis == -1}
        return {**call.arguments.by_name(), **settings}

    current, expected = describe(call), describe(planned)
    for name in current | expected:
        if current.get(name) != expected.get(name):
            raise AscendError(
                f"{name} is {current.get(name)}, but the executor was made for "
                f"{expected.get(name)}. Run the first phase again.",
                INVALID_ARGUMENT,
            )
    return call


def _format_of_bytes(x: object, planned: str) -> str | None:
    """Returns the first phase's format for codes that are plain bytes, and otherwise None."""
    return planned if getattr(x, "dtype", None) == "uint8" else None


def _output_quantization_refusals(
    chip: Target, quant_scale: object, amax_out: object
) -> Iterator[AscendError]:
    """Yields the errors for the arguments of output quantization, which no chip supports."""
    if quant_scale is not None:
        yield _refusal(chip, "quant_scale", "the output is never quantized; leave quant_scale out.")
    if amax_out is not None and not (chip.empty_amax_out and 0 in getattr(amax_out, "shape", ())):
        yield _refusal(chip, "amax_out", "no amax is produced; leave amax_out out.")


def _refusal(chip: Target, rule: str, message: str) -> AscendError:
    return admission.refusal(chip.name, REDUCE_SCATTER.name, Violation(rule, message))
