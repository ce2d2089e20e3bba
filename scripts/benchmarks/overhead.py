"""Measures the extra time of a call outside `jit`, and of importing ascendjax."""

import functools
import subprocess
import sys
from collections.abc import Iterator

import jax

import ascendjax as aj

from . import workloads
from .harness import OURS, Comparison, Goal

ALLOCATORS = ("warm",)


def suite() -> Iterator[Comparison]:
    """Compares eager and jitted calls on small arrays, and then times the imports."""
    x = jax.numpy.asarray(workloads.gaussian(512, 512))
    for scheme in ("int8", "MXFP8"):
        q = aj.quantize(x, workloads.SCHEMES[scheme], axis=-1)
        for name, function, arguments in (
            ("quantize", functools.partial(aj.quantize, quantizer=q.quantizer), (x,)),
            ("quant_matmul", aj.quant_matmul, (q, q)),
            ("simulate", functools.partial(aj.simulate, driver="serial"), (aj.split_k(q, 4),) * 2),
        ):
            contenders = {
                OURS: functools.partial(function, *arguments),
                "jitted": functools.partial(jax.jit(function), *arguments),
            }
            work = f"eager {name}, {scheme}, size 512"
            yield Comparison(work, contenders, [Goal(("jitted",), 1.2)], {"jitted": 0}, rounds=51)

    def importing(code: str) -> None:
        subprocess.run([sys.executable, "-c", code], check=True)

    for work, code, limit in (
        ("import jax, ascendjax", "import jax, ascendjax", 1.3),
        ("the same, and load the operator", "import jax; from ascendjax import simulate", None),
    ):
        contenders = {
            OURS: functools.partial(importing, code),
            "import jax": functools.partial(importing, "import jax"),
        }
        yield Comparison(work, contenders, [Goal(("import jax",), limit)], rounds=5)
