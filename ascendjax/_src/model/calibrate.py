"""`calibrate`: computes static scales for a model's activations from sample batches.

It records the range of each product's input, and then converts each range to a scale.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, warn
from ascendjax._src.model.products import Rules, RuleTable, read_rules
from ascendjax._src.model.quantize import Scales, activations, choose_products, layer_index
from ascendjax._src.model.rewrite import Context, Measurements, Values, bind, rewrite
from ascendjax._src.model.tracing import Model, Position, TreeTemplate, split_arrays, trace
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer


def calibrate(
    fn: Model, rules: Rules, params: object, batches: Iterable[tuple[object, ...]]
) -> Scales:
    """Runs the unquantized model on batches, and returns static scales for its activations.

    Each path whose recipe quantizes x per tensor or per token gets one scale, the one that
    `quantize` would give all of its inputs together. MX and 2-D blocks keep computing theirs.
    Products that share a path share its scale, but each layer of a scan has its own. A path that
    saw only zeros, even in one layer of a scan, gets no entry and a warning.

    Args:
        fn, rules: as for `quantize_model`.
        params: `fn`'s first argument.
        batches: tuples of `fn`'s other arguments. Each new set of shapes compiles once.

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
    measure = jax.jit(
        functools.partial(_measure_ranges, fn, read_rules(rules), quantizers), static_argnums=0
    )
    ranges: dict[str, np.ndarray] = {}
    for batch in batches:
        if not isinstance(batch, tuple):
            raise AscendError(
                f"A batch is a {type(batch).__name__}; each is a tuple of fn's other arguments, "
                "as in batches=[(x1,), (x2,)]."
            )
        arrays, template = split_arrays((params, batch))
        for path, extent in jax.device_get(measure(template, arrays)).items():
            ranges[path] = np.maximum(ranges.get(path, extent), extent)
    if not ranges:
        raise AscendError("batches is empty; pass at least one tuple of fn's other arguments.")
    entries = {
        path: _scales_for_range(path, extent, quantizers[path]) for path, extent in ranges.items()
    }
    return {path: entry for path, entry in entries.items() if entry}


def _measure_ranges(
    fn: Model,
    rules: RuleTable,
    quantizers: dict[str, Quantizer],
    template: TreeTemplate,
    arrays: Values,
) -> Measurements:
    """Runs one batch, and returns the range of x for each path, with shape `(*layers, 2)`.

    It also stores each path's quantizer in `quantizers`.
    """
    params, args = template.with_arrays(arrays)
    traced = trace(fn, params, args, {})
    products, shapes = {}, dict[str, tuple[int, ...]]()
    for position, (product, layer, _) in choose_products(traced, rules).items():
        if layer.recipe.x and layer.recipe.x.granularity in ("tensor", "channel"):
            products[position], quantizers[product.path] = product, layer.recipe.x
            if shapes.setdefault(product.path, product.layer_shape) != product.layer_shape:
                # Products in scans of different lengths share this path, so it gets one scale.
                shapes[product.path] = ()
    if not products:
        raise AscendError(
            "No rule quantizes x per tensor or per token, so there is nothing to calibrate. MX and "
            "2-D blocks compute their scales from the data; leave scales out."
        )

    def record(
        position: Position, operands: Values, context: Context, state: Measurements
    ) -> tuple[jax.Array, Measurements]:
        product = products[position]
        index = layer_index(product, context) if shapes[product.path] else ()
        extent = _range_of(activations(product, operands))
        state = state | {product.path: state[product.path].at[index].max(extent)}
        return bind(product.eqn, operands)[0], state

    start = {path: jnp.zeros((*shape, 2), jnp.float32) for path, shape in shapes.items()}
    return rewrite(traced, products, record, traced.arrays, Context(None, {}, None), start)[1]


def _range_of(x: jax.Array) -> jax.Array:
    """Returns `[-min(x), max(x)]` over all devices, or infinities if x holds NaN."""
    x = exact.widen(x)
    # A maximum over devices may drop a NaN, but keeps an infinity.
    extent = jnp.where(jnp.isnan(x).any(), jnp.inf, jnp.stack([-x.min(), x.max()]))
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
        where = ""
        if is_measured.any():
            index = ", ".join(map(str, np.argwhere(~is_measured)[0]))
            where = f" in layer {index} of its scan"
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
