"""A model's static scales: for each path, the `x_scale` and `x_zero_point` that `linear` takes."""

from collections.abc import Collection, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ascendjax._src.arguments import is_known, scale_array
from ascendjax._src.errors import AscendError, one_of
from ascendjax._src.model.products import Product
from ascendjax._src.model.rewrite import Context
from ascendjax._src.quantization.array import Static, read_zero_point
from ascendjax._src.quantization.calibrated import Calibrated, range_name
from ascendjax._src.quantization.quantizer import Quantizer

Scales = dict[str, dict[str, jax.Array]]
ScalesLike = Mapping[str, Mapping[str, ArrayLike]]


def read_scales(
    scales: ScalesLike | None,
    quantized: Iterable[tuple[Product, Quantizer | None]],
    leaves: Collection[str],
) -> Scales:
    """Checks a user's scales against the products that are quantized, and their quantizers of x.

    An entry for any other of the `leaves` of params is not used, as this call may not reach it.
    """
    if scales is None:
        return {}
    if not isinstance(scales, Mapping):
        raise AscendError(f"scales is a {type(scales).__name__}; pass what calibrate returns.")
    quantized = list(quantized)
    spare = set(leaves) - {product.path for product, _ in quantized}
    read = {
        product.path: _read_entry(scales[product.path], product, quantizer)
        for product, quantizer in quantized
        if product.path in scales and quantizer is not None
    }
    if unused := [path for path in scales if path not in read and path not in spare]:
        raise AscendError(
            f"scales has the path {unused[0]!r}, but no product with that path quantizes its x. "
            "Calibrate with these rules, or take the entry out."
        )
    return read


def _read_entry(entry: object, product: Product, quantizer: Quantizer) -> dict[str, jax.Array]:
    where = f"scales[{product.path!r}]"
    names = ["x_scale"] if quantizer.symmetric else ["x_scale", "x_zero_point"]
    if not isinstance(entry, Mapping) or set(entry) != set(names):
        found = f"has {list(entry)}" if isinstance(entry, Mapping) else "is not a dict"
        raise AscendError(f"{where} {found}; this path's recipe takes a dict with {names}.")
    if isinstance(entry, Calibrated) and entry.made_for != range_name(quantizer):
        raise AscendError(
            f"{where} was calibrated for {entry.made_for}, but this path's recipe quantizes x to "
            f"{range_name(quantizer)}. Calibrate with these rules, or take the entry out."
        )
    arrays = {"x_scale": scale_array(entry["x_scale"], f"{where}['x_scale']")}
    zero_point = read_zero_point(entry.get("x_zero_point"), f"{where}['x_zero_point']", quantizer)
    if zero_point is not None:
        arrays["x_zero_point"] = zero_point
    shapes = list(dict.fromkeys([(), product.layer_shape]))
    for name, array in arrays.items():
        if array.shape not in shapes:
            raise AscendError(
                f"{where}[{name!r}] has shape {array.shape}; give {one_of(shapes)}: one number, or "
                "one for each layer of a scan."
            )
    scale = arrays["x_scale"]
    is_factor = quantizer.granularity != "mx"  # An MX scale may be given as its exponent's code.
    if is_factor and not is_known(scale) and jnp.issubdtype(scale.dtype, jnp.floating):
        arrays["x_scale"] = jnp.where(scale < 0, jnp.nan, scale)  # The layer gives NaN for 0.
    if is_factor and is_known(scale) and not (np.asarray(scale) > 0).all():
        raise AscendError(
            f"{where} has an x_scale that is not above 0. Calibrate it, or take the entry out."
        )
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def layer_index(product: Product, context: Context) -> tuple[jax.Array, ...]:
    """Which of the layers that share a product's equation is running."""
    return tuple(context.steps[scan] for scan, _ in product.layers)


def static_now(scales: Scales, product: Product, context: Context) -> Static | None:
    """The static scale and zero point of the layer that is running, if it has any."""
    if product.path not in scales:
        return None
    index = layer_index(product, context)
    now = {name: x[index] if x.ndim else x for name, x in scales[product.path].items()}
    return Static(now["x_scale"], now.get("x_zero_point"))
