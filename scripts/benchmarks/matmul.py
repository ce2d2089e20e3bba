"""Times `matmul_reduce_scatter` on 4 ranks of (1024, 1024, 4096), and with m = 32."""

from collections.abc import Iterator

from . import peers, workloads
from .harness import OURS, Comparison, Goal

M, K, N = 1024, 1024, 4096
# Tolerances: the baseline is not quantized, and other libraries round differently.
_NOISE, _ROUNDING = 0.1, 0.01


def suite() -> Iterator[Comparison]:
    """Compares each scheme with a plain dot and with other libraries."""
    baseline = peers.baseline(workloads.gaussian(4, M, K), workloads.gaussian(4, K, N))
    for scheme in workloads.SCHEMES:
        x1, x2 = workloads.operands(scheme, M, K, N)
        warm, default = (1.5, 1.5) if scheme == "per-block FP8" else (1.15, 1.5)
        if scheme in ("bfloat16", "float16"):
            rivals, goals = {}, [Goal(peers.BASELINE, 1.1, default)]
            if scheme == "float16":
                goals = [Goal(peers.BASELINE[:1], 1.1, default)]
        else:
            rivals = (
                peers.qwix_methods(x1, x2) | peers.scaled_dot(x1, x2) | peers.numpy_golden(x1, x2)
            )
            goals = [
                Goal(peers.BASELINE, warm, default),
                Goal(("lax.scaled_dot",), 1.0),
                Goal(peers.QWIX[:2]),
                Goal(peers.QWIX),
                Goal(("NumPy golden",)),
            ]
        tolerances = dict.fromkeys(baseline, _NOISE) | dict.fromkeys(rivals, _ROUNDING)
        contenders = {OURS: workloads.ours(x1, x2)} | baseline | rivals
        yield Comparison(f"operator, {scheme}", contenders, goals, tolerances)

    sparse = workloads.gaussian(4, M, K).copy()
    sparse[:, ::8], sparse[:, :, :64] = 0, 0
    x1, x2 = workloads.stack(sparse, "MXFP8", -1), workloads.operands("MXFP8", M, K, N)[1]
    baseline = peers.baseline(sparse, workloads.gaussian(4, K, N))
    yield Comparison(
        "MXFP8 with all-zero blocks",
        {OURS: workloads.ours(x1, x2)} | baseline,
        [Goal(peers.BASELINE, 1.15, 1.5)],
        dict.fromkeys(baseline, _NOISE),
    )

    yield _extreme_scales()

    for scheme in ("bfloat16", "per-tensor FP8", "int8", "per-block FP8", "MXFP8"):
        x1, x2 = workloads.operands(scheme, M, K, N)
        stored = workloads.stack(workloads.gaussian(4, K, N).mT.copy(), scheme, -1)
        transposed = workloads.ours(x1, stored, transpose_x2=True)
        yield Comparison(
            f"x2 stored (n, k), {scheme}",
            {OURS: transposed, "stored (k, n)": workloads.ours(x1, x2)},
            [Goal(("stored (k, n)",))],
            {"stored (k, n)": _ROUNDING},
        )

    x1, x2 = workloads.operands("bfloat16", M, K, N)
    for target, comm_mode in (("A3", "aiv"), ("950", "ccu")):
        chip = workloads.ours(x1, x2, target=target, comm_mode=comm_mode)
        yield Comparison(
            f"rank order of {target} {comm_mode}",
            {OURS: chip, "default sum": workloads.ours(x1, x2)},
            [Goal(("default sum",), 1.15)],
            {"default sum": _ROUNDING},
        )

    for scheme in list(workloads.SCHEMES)[2:]:
        x1, x2 = workloads.operands(scheme, 32, K, N)
        rivals = peers.qwix_methods(x1, x2) | peers.scaled_dot(x1, x2) | peers.numpy_golden(x1, x2)
        yield Comparison(
            f"decode, {scheme}",
            {OURS: workloads.ours(x1, x2)} | rivals,
            [Goal(tuple(rivals), 1.0)],
            dict.fromkeys(rivals, _ROUNDING),
        )


def _extreme_scales() -> Comparison:
    """Times the slow MX path, with one k-block that is tiny in x1 and huge in x2."""
    x1, x2 = workloads.gaussian(4, M, K).copy(), workloads.gaussian(4, K, N).copy()
    baseline = peers.baseline(workloads.gaussian(4, M, K), workloads.gaussian(4, K, N))
    # Below 2^-118 the quantizer would zero the block.
    x1[:, :, :32] *= 2.0**-115
    x2[:, :32] *= 2.0**115
    ours = workloads.ours(workloads.stack(x1, "MXFP8", -1), workloads.stack(x2, "MXFP8", -2))
    return Comparison(
        "MXFP8 with extreme scales",
        {OURS: ours} | baseline,
        [Goal(peers.BASELINE)],
        dict.fromkeys(baseline, _NOISE),
    )
