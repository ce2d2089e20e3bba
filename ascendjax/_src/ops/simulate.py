"""Runs all ranks of a collective operator from one call.

`simulate` runs them under pmap or shard_map, or one after another on a single device.
`use_virtual_devices` creates the CPU devices that pmap and shard_map need without an accelerator.
"""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import CommModeName, TargetName
from ascendjax._src.errors import AscendError, check_choice, static_int
from ascendjax._src.kernels.floats import zeros_like_result
from ascendjax._src.meshes import on_any_mesh
from ascendjax._src.ops import reduce
from ascendjax._src.ops.api import operator_splits
from ascendjax._src.ops.call import GroupSizeLike, Inputs, Matrix
from ascendjax._src.ops.operators import COLLECTIVE_OPERATORS, CollectiveOperatorName, get_operator
from ascendjax._src.ops.plan import Plan, check_sum_options, plan_call
from ascendjax._src.ops.rank_sum import Accumulate, RankSum, RunnableOrder
from ascendjax._src.ops.run import canonical_inputs, rank_partial, run_rank
from ascendjax._src.ops.torch_npu_names import explains_torch_npu_keywords
from ascendjax._src.quantization.tiling import ceil_div

Driver = Literal["pmap", "shard_map", "serial"]
# By default XLA aborts the whole process when one rank keeps the others waiting for a minute.
_COLLECTIVE_TIMEOUTS = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 86400,
    "--xla_cpu_collective_timeout_seconds": 86400,
}
_AXIS = "rank"


@explains_torch_npu_keywords
@on_any_mesh(operator_splits)
def simulate(
    x1: Matrix,
    x2: Matrix,
    *,
    operator: CollectiveOperatorName = "matmul_reduce_scatter",
    driver: Driver | None = None,
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    x2_offset: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    group_size: GroupSizeLike | None = None,
    transpose_x2: bool | None = None,
    x1_dtype: DTypeLike | None = None,
    x2_dtype: DTypeLike | None = None,
    output_dtype: DTypeLike | None = None,
    target: TargetName | None = None,
    comm_mode: CommModeName | None = None,
    order: RunnableOrder | None = None,
    accumulate: Accumulate | None = None,
) -> jax.Array:
    """Runs a collective operator on all R ranks. Every array has a leading rank axis.

    The other arguments, special values and gradients are those of the operator. All drivers
    give the same bits for the same partials. A call on devices returns when they have finished,
    since collectives that pile up can deadlock.

    Args:
        x1: `(R, m, k)`.
        x2: `(R, k, n)`.
        operator: the name of its function.
        driver: "pmap" or "shard_map", which need R devices, or "serial", which needs none and
            holds one partial at a time. None is pmap where there are R devices and no input is
            traced, and otherwise serial. Inside `jax.set_mesh` each of them is serial, on that
            mesh's devices.
        order, accumulate: as in `reduce_scatter`. Each replaces that part of the target's sum.

    Returns:
        Each rank's result. For `matmul_reduce_scatter` that is `(R, m / R, n)`, which reshapes to
        the whole `(m, n)` sum.

    Examples:
        >>> x1, x2 = aj.split_k(jnp.ones((4, 64)), 4), aj.split_k(jnp.ones((64, 1)), 4, axis=0)
        >>> aj.simulate(x1, x2).ravel().tolist()
        [64.0, 64.0, 64.0, 64.0]
    """
    check_choice("driver", driver, (None, "pmap", "shard_map", "serial"))
    plan, stacked = plan_call(
        get_operator(operator, COLLECTIVE_OPERATORS),
        x1,
        x2,
        bias=bias,
        x1_scale=x1_scale,
        x2_scale=x2_scale,
        x2_offset=x2_offset,
        residual=residual,
        group_size=group_size,
        transpose_x2=transpose_x2,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        output_dtype=output_dtype,
        target=target,
        comm_mode=comm_mode,
    )
    check_sum_options(plan, order, accumulate)
    plan = plan._replace(rank_sum=plan.rank_sum.with_overrides(order, accumulate))
    return _run_ranks(plan, stacked, driver)


def use_virtual_devices(count: int) -> None:
    """Makes JAX start with at least `count` CPU devices, safe from slow ranks and queued calls.

    Call it before any array is made. Afterwards it does nothing if there are enough devices, and
    raises otherwise. It sets `jax_num_cpu_devices`, `jax_platforms` (to "cpu", or pmap would look
    for GPUs), long collective timeouts in `XLA_FLAGS` and, before JAX 0.12.1, XLA's thread count
    `PJRT_NPROC`. Platforms, timeouts and a thread count that are set stay. Where `XLA_FLAGS` names
    a file of flags, it gets that file's text in place of the name.

    Examples:
        >>> aj.use_virtual_devices(4)
        >>> jax.local_device_count() >= 4
        True
    """
    count = static_int("count", count, 1)
    flags = _xla_flags()
    by_flag = map(int, re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags))
    devices = max(count, jax.config.values["jax_num_cpu_devices"], *by_flag)
    try:
        # JAX refuses any change once it has started, so this also tells whether it has.
        jax.config.update("jax_num_cpu_devices", devices + 1)
    except RuntimeError:
        if (found := jax.local_device_count()) < count:
            raise AscendError(
                f"JAX has started with {found} {jax.default_backend().upper()} device(s), so it is "
                f"too late to ask for {count}. Call use_virtual_devices before any other use of "
                "JAX, with JAX_PLATFORMS unset or cpu; in a notebook, restart first."
            ) from None
        return
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_platforms", jax.config.values["jax_platforms"] or "cpu")
    if jax.__version_info__ < (0, 12, 1) and _default_threads() < 2 * devices:
        # With fewer threads, JAX before 0.12.1 deadlocks once a few hundred collectives are queued.
        os.environ.setdefault("PJRT_NPROC", str(2 * devices))
    missing = [
        f"{flag}={seconds}" for flag, seconds in _COLLECTIVE_TIMEOUTS.items() if flag not in flags
    ]
    if missing:
        # The new flags go first, because XLA stops reading at the first word that is not a flag.
        os.environ["XLA_FLAGS"] = " ".join([*missing, flags]).strip()


def _run_ranks(plan: Plan, stacked: Inputs[jax.Array], driver: Driver | None) -> jax.Array:
    """Runs a planned call, whose arrays have a leading rank axis."""
    ranks, available = plan.ranks, jax.local_device_count()
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(stacked))
    if driver in ("pmap", "shard_map") and available < ranks:
        raise AscendError(
            f"driver={driver!r} needs {ranks} devices, but JAX has {available}. Call "
            f'use_virtual_devices({ranks}) before any other use of JAX, or pass driver="serial".'
        )
    if not jax.sharding.get_abstract_mesh().empty:  # pmap and shard_map would need another mesh.
        return _serial(plan, stacked)
    empty = 0 in (plan.m, plan.k, plan.n)  # JAX cannot shard arrays that hold nothing.
    if driver == "serial" or empty or (driver is None and (traced or available < ranks)):
        return _serial(plan, jax.tree.map(_on_one_device, stacked))
    sharding = _rank_sharding(ranks)
    # pmap refuses an array that is committed to other devices, or laid out otherwise.
    placed = jax.tree.map(lambda x: _place(x, sharding), stacked)
    if driver == "shard_map":
        return jax.block_until_ready(_shard_mapped(plan, placed, sharding))
    return jax.block_until_ready(_pmapped(ranks)(plan, placed, _AXIS))


@functools.cache
def _rank_sharding(ranks: int) -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices()[:ranks], (_AXIS,)), PartitionSpec(_AXIS))


def _on_one_device(x: jax.Array) -> jax.Array:
    committed = not isinstance(x, jax.core.Tracer) and getattr(x, "committed", False)
    return jax.device_put(x, jax.local_devices()[0]) if committed else x


def _place(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    in_place = not isinstance(x, jax.core.Tracer) and getattr(x, "sharding", None) == sharding
    return x if in_place else jax.device_put(x, sharding)


@functools.cache
def _pmapped(ranks: int) -> Callable[..., jax.Array]:
    devices = jax.local_devices()[:ranks]
    return jax.pmap(run_rank, _AXIS, static_broadcasted_argnums=(0, 2), devices=devices)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _shard_mapped(plan: Plan, stacked: Inputs[jax.Array], sharding: NamedSharding) -> jax.Array:
    def one_rank(own: Inputs[jax.Array]) -> jax.Array:
        return run_rank(plan, jax.tree.map(lambda x: x[0], own), _AXIS)[None]

    specs = sharding.spec
    return jax.shard_map(one_rank, mesh=sharding.mesh, in_specs=specs, out_specs=specs)(stacked)


@functools.partial(jax.jit, static_argnums=0)
def _serial(plan: Plan, stacked: Inputs[jax.Array]) -> jax.Array:
    """Runs the ranks one after another on one device."""
    if not plan.operator.sums_ranks or plan.output_dtype == np.int32:  # The order has no effect.
        return jax.vmap(lambda own: run_rank(plan, own, _AXIS), axis_name=_AXIS)(stacked)
    ranks = plan.ranks
    shape = (ranks, 1, ceil_div(plan.m * plan.n, ranks))
    dtype, rank_sum = plan.output_dtype, plan.rank_sum

    def shards_of(rank: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, rank, keepdims=False), stacked)
        return reduce.into_shares(rank_partial(plan, canonical_inputs(plan, own)), ranks)

    def visit(total: jax.Array, entry: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        rank, starts, adds = entry
        shards = shards_of(rank)
        added = reduce.add(total, shards, dtype, rank_sum)
        return jnp.where(starts, shards, jnp.where(adds, added, total)), None

    if rank_sum.pattern.brackets == "chain":
        start = zeros_like_result(shape, *jax.tree.leaves(stacked))
        total, _ = lax.scan(visit, start, _visit_schedule(rank_sum, ranks))
    else:
        # A tree has no single running sum, so all partials are held at once.
        owners = np.arange(ranks)
        partials = lax.map(shards_of, jnp.asarray(owners))
        terms = partials[rank_sum.term_ranks(owners, ranks).T, owners[None]]
        total = rank_sum.fold(terms, lambda a, b: reduce.add(a, b, dtype, rank_sum))
    whole = reduce.from_shares(reduce.round_sum(total, dtype, rank_sum), (plan.m, plan.n))
    if plan.operator.scatters:
        return whole.reshape(ranks, *plan.output_shape)
    return jnp.broadcast_to(whole, (ranks, *plan.output_shape))


def _visit_schedule(rank_sum: RankSum, ranks: int) -> tuple[jax.Array, ...]:
    """Returns the ranks to visit, and for each visit the shards that start with it or add it.

    Each shard may need the ranks in a different order, so the ranks are visited in several passes.
    Computing a partial twice needs less memory than keeping it.
    """
    owners = np.arange(ranks)
    wanted = rank_sum.term_ranks(owners, ranks)
    # A shard that needs a lower rank than its previous one waits for the next pass.
    pass_number = np.cumsum(np.diff(wanted, prepend=-1, axis=1) < 0, axis=1)
    times = pass_number * ranks + wanted
    visit_times = np.unique(times)
    visits = np.searchsorted(visit_times, times)
    starts, adds = np.zeros((2, len(visit_times), ranks, 1, 1), bool)
    starts[visits[:, 0], owners] = True
    adds[visits, owners[:, None]] = True
    return jnp.asarray(visit_times % ranks, jnp.int32), jnp.asarray(starts), jnp.asarray(adds)


def _xla_flags() -> str:
    """Returns the flags in XLA_FLAGS. XLA reads a value without a leading dash as a file name."""
    value = os.environ.get("XLA_FLAGS", "")
    if not value.strip() or value.lstrip().startswith("-"):
        return value
    try:
        return os.fsdecode(Path(value).read_bytes())
    except OSError as error:
        raise AscendError(
            f"XLA_FLAGS is {value!r}, which XLA takes as the name of a file of flags, and that "
            f"cannot be read: {error.strerror}. Correct the name, or start each flag with --."
        ) from None


def _default_threads() -> int:
    """Returns the size of XLA's thread pool: NPROC, or else the CPUs this process may use."""
    if os.environ.get("NPROC", "").isdecimal():
        return int(os.environ["NPROC"])
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
