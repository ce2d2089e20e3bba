"""Measures the peak memory of whole processes, at the sizes of the vendor's own tests."""

import functools
from collections.abc import Iterator

from .checkpoints import peak_over_result
from .harness import Footprint, Ratio
from .workloads import SCHEMES

ALLOCATORS = ("default",)


def suite() -> Iterator[Footprint | Ratio]:
    """Runs `simulate` on 8 ranks of (8192, 1536, 12288), and `verify` on (4096, 1024, 8192)."""
    for driver, limit in (("serial", 4), ("pmap", None)):
        for scheme in SCHEMES:
            call = f"run_large({scheme!r}, {driver!r}, 8, 8192, 1536, 12288)"
            code = f"from benchmarks.workloads import run_large; {call}"
            yield Footprint(f"simulate, {driver}, {scheme}", code, at_most=limit)
    code = "from benchmarks.verification import verify_once; verify_once(faulty=True)"
    yield Footprint("verify and diagnose, bfloat16", code, at_most=3)
    for preset in ("int8", "w4a16"):
        measure = functools.partial(peak_over_result, preset)
        yield Ratio(f"load_checkpoint, 1 GB, {preset}", "size of the result", measure, at_most=1.3)
