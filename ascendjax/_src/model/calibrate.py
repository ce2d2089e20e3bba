"""`calibrate`: computes static scales for a model's activations from sample batches.

It collects the range of each product's input, and then converts each range to a scale.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src.errors import AscendError, warn
from ascendjax._src.model.collect import Batch, Measurement, RowMask, first_missing_layer, measure
from ascendjax._src.model.products import Rules
from ascendjax._src.model.quantize import ChosenProduct, Scales
from ascendjax._src.model.tracing import Model, Position
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer


def calibrate(
    fn: Model,
    rules: Rules,
    params: object,
    batches: Iterable[Batch],
    *,
    row_mask: RowMask | None = None,
    **kwargs: object,
) -> Scales:
    """Runs the unquantized model on batches, and returns static scales for its activations.

    Each path whose recipe quantizes x per tensor or per token gets one scale, the one that
    `quantize` would give all of its inputs together. MX and 2-D blocks keep computing theirs.
    Products that share a path share its scale, but each layer of a scan has its own. A path that
    saw only zeros, even in one layer of a scan, gets no entry and a warning.

    Args:
        fn, rules: as for `quantize_model`.
        params: `fn`'s first argument.
        batches, row_mask, **kwargs: as for `collect`. Each new set of shapes compiles once,
            whatever the padding.

    Returns:
        `quantize_model`'s `scales`: a dict from each path to `{"x_scale": ...}`, with
        `"x_zero_point"` for an asymmetric quantizer. Each is float32: one number, or one for each
        layer of a scan. An entry remembers its format, and is refused under another.

    Examples:
        >>> fn, params = lambda params, x: x @ params["w"], {"w": jnp.ones((2, 1))}
        >>> batches = [(jnp.array([1.0, -254.0]),), (jnp.array([3.0, 4.0]),)]
        >>> aj.calibrate(fn, "int8", params, batches)["w"]["x_scale"].item()
        2.0
    """
    quantizers: dict[str, Quantizer] = {}

    def select(chosen: dict[Position, ChosenProduct]) -> dict[Position, ChosenProduct]:
        selected = {}
        for position, choice in chosen.items():
            quantizer = None if choice.product.stored else choice.layer.recipe.x
            if quantizer and quantizer.granularity in ("tensor", "channel"):
                selected[position], quantizers[choice.product.path] = choice, quantizer
        if not selected:
            raise AscendError(
                "No rule quantizes x per tensor or per token, so there is nothing to calibrate. MX "
                "and 2-D blocks compute their scales from the data, and a QuantizedLinear holds "
                "its own; leave scales out."
            )
        return selected

    measurement = Measurement(_range_of, jnp.maximum, select, is_range=True)
    ranges = measure(fn, rules, params, batches, measurement, row_mask, kwargs)
    entries = {
        path: _scales_for_range(path, np.asarray(ranges[path].value), quantizers[path])
        for path in sorted(ranges)
    }
    return {path: entry for path, entry in entries.items() if entry}


def _range_of(x: jax.Array) -> jax.Array:
    """Returns `[-min(x), max(x)]` over all devices and 0, or infinities if x holds NaN."""
    # A maximum over devices may drop a NaN, but keeps an infinity.
    extent = jnp.where(
        jnp.isnan(x).any(), jnp.inf, jnp.stack([0 - x.min(initial=0), x.max(initial=0)])
    )
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(extent, axes) if axes else extent


def _scales_for_range(path: str, extent: np.ndarray, quantizer: Quantizer) -> dict[str, jax.Array]:
    """Returns one path's entry of the scales. It is empty if a range was not measured."""
    if not np.isfinite(extent).all():
        raise AscendError(
            f"The input of {path!r} held NaN or Inf, which no scale fits. Calibrate on batches for "
            "which the unquantized model is finite."
        )
    is_measured = extent.any(-1)
    if not is_measured.all():
        # Any static scale would be a guess, which could clip the input or round it to zero.
        where = first_missing_layer(is_measured)
        warn(
            f"The product of {path!r}{where} never ran, or only on zeros, so this path gets no "
            "static scale and keeps computing its own. Add a batch that reaches it."
        )
        return {}
    if quantizer.symmetric:
        entry = {"x_scale": quantizer.scale_for(extent.max(-1))}
    else:
        scale, zero_point = quantizer.scale_and_zero_point_for(-extent[..., 0], extent[..., 1])
        entry = {"x_scale": scale, "x_zero_point": zero_point}
    return Calibrated(range_name(quantizer), entry.items())
