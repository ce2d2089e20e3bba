"""Runs the operator on several processes, one rank each, and checks it against one process.

Without --rank, it starts every rank on this machine, at 127.0.0.1. To use several machines, start
one process on each, with its --rank and with rank 0's address as --coordinator HOST:PORT.
"""

import argparse
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import ascendjax as aj

M_PER_RANK, K, N = 16, 256, 96
DEADLINE_SECONDS = 300


def operands(ranks: int) -> dict[str, np.ndarray]:
    """Returns the int8 operands of all ranks. Every process gets the same ones."""
    rng, m = np.random.default_rng(0), M_PER_RANK * ranks
    return {
        "x1": rng.integers(-128, 128, (ranks, m, K), np.int8),
        "x2": rng.integers(-128, 128, (ranks, K, N), np.int8),
        "x1_scale": rng.uniform(0.01, 0.02, (ranks, m, 1)).astype(np.float32),
        "x2_scale": rng.uniform(0.01, 0.02, (ranks, 1, N)).astype(np.float32),
    }


def one_rank(own: dict[str, Any]) -> dict[str, jax.Array]:
    """Computes one rank's results. The code is the same for one process and for many."""
    partial = aj.quant_matmul(**own, output_dtype="float32")
    return {
        "A2 aiv": aj.matmul_reduce_scatter(**own, axis_name="rank", target="A2"),
        "950 AllReduce": aj.matmul_all_reduce(
            **own, axis_name="rank", target="950", output_dtype="float16"
        ),
        "float32 ring": aj.reduce_scatter(partial, axis_name="rank", order="ring"),
    }


def work(rank: int, ranks: int, coordinator: str) -> bool:
    """Runs this process's rank. Returns whether its results equal those of a single process."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        coordinator,
        ranks,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    everything = operands(ranks)
    results = jax.pmap(one_rank, "rank")(
        {name: x[rank : rank + 1] for name, x in everything.items()}
    )
    alone = jax.vmap(one_rank, axis_name="rank")(everything)
    same = True
    for name, result in results.items():
        shard = np.asarray(result.addressable_shards[0].data)
        equal = shard.tobytes() == np.asarray(alone[name])[rank].tobytes()
        print(
            f"rank {rank}, {name}: {'same bits as' if equal else 'DIFFERS from'} one process\n",
            end="",
            flush=True,
        )
        same &= equal
    multihost_utils.sync_global_devices("finished")
    jax.distributed.shutdown()
    return same


def launch(ranks: int) -> bool:
    """Starts every rank on this machine, and stops them all after a failure or a timeout."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--ranks", str(ranks), "--coordinator", coordinator]
    workers = [subprocess.Popen([*command, "--rank", str(rank)]) for rank in range(ranks)]
    deadline = time.monotonic() + DEADLINE_SECONDS
    try:
        while True:
            codes = [worker.poll() for worker in workers]
            if None not in codes or any(codes) or time.monotonic() > deadline:
                return codes == [0] * ranks
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    """Launches all ranks, or runs one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, choices=[2, 4, 8])
    parser.add_argument("--rank", type=int)
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    args = parser.parse_args()
    if (args.rank is None) != (args.coordinator is None):
        parser.error("give --rank and --coordinator together")
    succeeded = (
        launch(args.ranks) if args.rank is None else work(args.rank, args.ranks, args.coordinator)
    )
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
