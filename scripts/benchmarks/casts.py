"""Times the quantization and encoding of 4096 x 4096 values."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ascendjax as aj

from .harness import OURS, Comparison, Goal, optional
from .workloads import SCHEMES, gaussian


def suite() -> Iterator[Comparison]:
    """Compares MXFP8 with qwix and torchao, and HiFloat8 with en_dtypes."""
    host = gaussian(4096, 4096)
    yield _mxfp8(host)
    x = jnp.asarray(host)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: lambda: aj.encode(x, "hifloat8", saturate=False)
    }
    if en_dtypes := optional("en_dtypes"):
        contenders["en_dtypes"] = lambda: host.astype(en_dtypes.hifloat8).view(np.uint8)
    yield Comparison(
        "HiFloat8 encode", contenders, [Goal(("en_dtypes",), 1 / 25)], {"en_dtypes": 0}
    )


def _mxfp8(host: np.ndarray) -> Comparison:
    x = jnp.asarray(host, jnp.bfloat16)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: lambda: aj.quantize(x, SCHEMES["MXFP8"]).codes
    }
    if qwix := optional("qwix"):
        theirs = jax.jit(
            lambda x: qwix.quantize(x, "mxfp8", channelwise_axes=[0], tiled_axes={1: 32})
        )
        contenders["qwix"] = lambda: theirs(x).qvalue
    if mx_tensor := optional("torchao.prototype.mx_formats.mx_tensor"):
        torch = optional("torch")
        tensor = torch.from_numpy(host).bfloat16()

        def torchao() -> np.ndarray:
            codes = mx_tensor.to_mx(tensor, torch.float8_e4m3fn, 32)[1]
            return codes.view(torch.uint8).numpy().view(jnp.float8_e4m3fn)

        contenders["torchao"] = torchao
    goals = [Goal(("qwix",), 1 / 3), Goal(("torchao",), 1 / 6)]
    # qwix's own scale rule halves the codes of about one block in eight.
    return Comparison("MXFP8 quantize", contenders, goals, {"qwix": 0.35, "torchao": 0})
