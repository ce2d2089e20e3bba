"""Static scales for a model's activations, from the ranges that they take on sample batches."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ascendjax._src import exact
from ascendjax._src.errors import AscendError, warn
from ascendjax._src.model.products import Rules, RuleTable, read_rules
from ascendjax._src.model.quantize import Scales, activations, choose, layer_index
from ascendjax._src.model.rewrite import Context, State, Values, bind, rewrite
from ascendjax._src.model.tracing import Model, Position, Skeleton, split_arrays, trace
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer


def calibrate(
    fn: Model, rules: Rules, params: object, batches: Iterable[tuple[object, ...]]
) -> Scales:
    """Runs the unquantized model on batches, and returns static scales for its activations.

    Each path whose recipe quantizes x per tensor or per token gets one scale, the one that
    `quantize` would give all of its inputs together. MX and 2-D blocks keep computing theirs.
    Products that share a path share its scale, but each layer of a scan has its own.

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
        functools.partial(_reaches, fn, read_rules(rules), quantizers), static_argnums=0
    )
    reaches: dict[str, np.ndarray] = {}
    for batch in batches:
        if not isinstance(batch, tuple):
            raise AscendError(
                f"A batch is a {type(batch).__name__}; each is a tuple of fn's other arguments, "
                "as in batches=[(x1,), (x2,)]."
            )
        arrays, skeleton = split_arrays((params, batch))
        for path, reach in jax.device_get(measure(skeleton, arrays)).items():
            reaches[path] = np.maximum(reaches.get(path, reach), reach)
    if not reaches:
        raise AscendError("batches is empty; pass at least one tuple of fn's other arguments.")
    entries = {path: _entry(path, reach, quantizers[path]) for path, reach in reaches.items()}
    return {path: entry for path, entry in entries.items() if entry}


def _reaches(
    fn: Model,
    rules: RuleTable,
    quantizers: dict[str, Quantizer],
    skeleton: Skeleton,
    arrays: Values,
) -> State:
    """`(*layers, 2)` for each path: how far x goes below and above 0. It fills in `quantizers`."""
    params, args = skeleton.filled(arrays)
    traced = trace(fn, params, args, {})
    products, shapes = {}, dict[str, tuple[int, ...]]()
    for position, (product, layer, _) in choose(traced, rules).items():
        if layer.recipe.x and layer.recipe.x.granularity in ("tensor", "channel"):
            products[position], quantizers[product.path] = product, layer.recipe.x
            if shapes.setdefault(product.path, product.layer_shape) != product.layer_shape:
                shapes[product.path] = ()  # Its products lie in unlike scans, so one number serves.
    if not products:
        raise AscendError(
            "No rule quantizes x per tensor or per token, so there is nothing to calibrate. MX and "
            "2-D blocks compute their scales from the data; leave scales out."
        )

    def record(
        position: Position, operands: Values, context: Context, state: State
    ) -> tuple[jax.Array, State]:
        product = products[position]
        index = layer_index(product, context) if shapes[product.path] else ()
        reach = _reach(activations(product, operands))
        state = state | {product.path: state[product.path].at[index].max(reach)}
        return bind(product.eqn, operands)[0], state

    start = {path: jnp.zeros((*shape, 2), jnp.float32) for path, shape in shapes.items()}
    return rewrite(traced, products, record, traced.arrays, Context(None, {}, None), start)[1]


def _reach(x: jax.Array) -> jax.Array:
    x = exact.widen(x)
    # A maximum over devices may drop a NaN, but keeps an infinity.
    reach = jnp.where(jnp.isnan(x).any(), jnp.inf, jnp.stack([-x.min(), x.max()]))
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(reach, axes) if axes else reach


def _entry(path: str, reach: np.ndarray, quantizer: Quantizer) -> dict[str, jax.Array]:
    if not np.isfinite(reach).all():
        raise AscendError(
            f"The input of {path!r} held NaN or Inf, which no scale fits. Calibrate on batches for "
            "which the unquantized model is finite."
        )
    if not reach.any():
        warn(
            f"The product of {path!r} never ran, or only on zeros, so it gets no static scale and "
            "keeps computing its own. Add a batch that reaches it."
        )
        return {}
    # A layer that saw nothing takes the range of all the others, as a scale of 0 would erase it.
    reach = np.where(reach.any(-1, keepdims=True), reach, reach.reshape(-1, 2).max(0))
    if quantizer.symmetric:
        entry = {"x_scale": quantizer.scale_for(reach.max(-1))}
    else:
        scale, zero_point = quantizer.scale_and_zero_point_for(-reach[..., 0], reach[..., 1])
        entry = {"x_scale": scale, "x_zero_point": zero_point}
    return Calibrated(range_name(quantizer), entry.items())
