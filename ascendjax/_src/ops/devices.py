"""Virtual CPU devices, on which pmap and shard_map run without an accelerator."""

import os
import re
from pathlib import Path

import jax

from ascendjax._src.errors import AscendError, static_int

# By default XLA aborts the whole process when one rank keeps the others waiting for a minute.
_PATIENCE = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 86400,
    "--xla_cpu_collective_timeout_seconds": 86400,
}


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
    missing = [f"{flag}={seconds}" for flag, seconds in _PATIENCE.items() if flag not in flags]
    if missing:
        # Ours go first, as XLA stops reading at the first word that is not a flag.
        os.environ["XLA_FLAGS"] = " ".join([*missing, flags]).strip()


def _xla_flags() -> str:
    """The flags in XLA_FLAGS. XLA takes a value that does not start with a dash as a file name."""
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
    """The size of XLA's thread pool: NPROC, or else the CPUs that this process may run on."""
    if os.environ.get("NPROC", "").isdecimal():
        return int(os.environ["NPROC"])
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
