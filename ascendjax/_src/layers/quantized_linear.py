"""`QuantizedLinear`: a layer that holds its weight as stored codes.

After the class come the functions that compute it, then the checks of its fields, and last the JSON
form of its static fields, for saved files and `jax.export`.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src import exact
from ascendjax._src.arguments import TargetName, as_array, flag, float_array, is_known, scale_array
from ascendjax._src.errors import AscendError, one_of, static_int
from ascendjax._src.host_arrays import FLOAT_DTYPES
from ascendjax._src.layers.dot_general import Axes, as_stack
from ascendjax._src.layers.fused import Fused
from ascendjax._src.layers.product import (
    MAX_RANKS,
    Layer,
    make_layer,
    on_first_rank,
    product,
    product_on_simulated_ranks,
)
from ascendjax._src.layers.recipe import Recipe, as_recipe, check_fits_recipe
from ascendjax._src.layers.shared_code import jit_layer
from ascendjax._src.layers.storage import folded_zero_point
from ascendjax._src.meshes import Splits, on_any_mesh, splits_of
from ascendjax._src.quantization.array import (
    QuantizedArray,
    StaticScale,
    read_zero_point,
    register_for_export,
    split_k,
)
from ascendjax._src.quantization.operand import weight_axis
from ascendjax._src.quantization.quantizer import Quantizer
from ascendjax._src.quantization.tiling import Shape, other_axis, tiling_of
from ascendjax._src.targets.schema import INVALID_ARGUMENT

ARRAY_FIELDS = ("weight", "bias", "x_scale", "x_zero_point", "deq_scale", "quant_bias")


class WeightLayout(NamedTuple):
    """The last axes of a weight that is not a plain matrix, such as `(d, heads, head_dim)`.

    Attributes:
        shape: their sizes.
        stack, k, n: which of them form the stack, k and n, slowest first. They count from the end.
    """

    shape: Shape
    stack: Axes
    k: Axes
    n: Axes


class StaticFields(NamedTuple):
    """The fields of a QuantizedLinear that are part of its tree structure."""

    recipe: Recipe
    dtype: np.dtype
    also_dynamic: bool
    layout: WeightLayout | None


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class QuantizedLinear:
    """A frozen linear layer, which runs on its stored codes as the chip's operator does.

    `files.load_checkpoint` and `quantize_params` make these, and `quantize_model` runs a model that
    has them in place of its weights. It is a pytree. Layers of one kind can be stacked with
    `jax.tree.map`, which gives every array leading stack axes. Its arrays get no gradient.

    Attributes:
        weight: a QuantizedArray, `(n, k)` or `(k, n)` as its `axis` says.
        recipe: a Recipe or a preset's name. `recipe.x` quantizes the input, and `recipe.w` must
            describe the weight.
        dtype: the model's dtype, which the weight has inside `quantize_model`.
        bias: `(n,)` floats. Give it even where `quant_bias` holds it; it is added only once.
        x_scale, x_zero_point: one number each, for static activations.
        deq_scale, quant_bias: `(n,)` in float32 and int32, for static W8A8. With them the result is
            `(x_codes @ w_codes + quant_bias) * deq_scale`, and the weight's own scale serves only
            `dequantize` and gradients.
        also_dynamic: whether a serving stack may ignore the static scales, as with msmodelslim's
            W8A8_MIX. Only saved files depend on it.

    Examples:
        >>> int8 = aj.Recipe.preset("int8")
        >>> weight = aj.quantize(jnp.array([[127.0, 0.4]]), int8.w, axis=-1)
        >>> layer = aj.QuantizedLinear(weight, int8, dtype=jnp.float32, bias=jnp.array([0.5]))
        >>> layer.shape, layer(jnp.array([127.0, 127.0])).tolist()
        ((1, 2), [16129.5])
    """

    weight: QuantizedArray
    recipe: Recipe
    dtype: np.dtype
    bias: jax.Array | None
    x_scale: jax.Array | None
    x_zero_point: jax.Array | None
    deq_scale: jax.Array | None
    quant_bias: jax.Array | None
    also_dynamic: bool
    layout: WeightLayout | None = dataclasses.field(default=None, init=False, repr=False)

    def __init__(
        self,
        weight: QuantizedArray,
        recipe: Recipe | str,
        *,
        dtype: DTypeLike,
        bias: ArrayLike | None = None,
        x_scale: ArrayLike | None = None,
        x_zero_point: ArrayLike | None = None,
        deq_scale: ArrayLike | None = None,
        quant_bias: ArrayLike | None = None,
        also_dynamic: bool = False,
    ) -> None:
        recipe = as_recipe(recipe)
        weight = _read_weight(weight, recipe)
        x_scale, x_zero_point = _read_x_static(x_scale, x_zero_point, recipe.x, weight.shape[:-2])
        if deq_scale is not None:
            deq_scale = jnp.asarray(float_array(deq_scale, "deq_scale"), jnp.float32)
        vars(self).update(
            weight=weight,
            recipe=dataclasses.replace(recipe, w=recipe.w or weight.quantizer),
            dtype=_read_dtype(dtype),
            bias=None if bias is None else jnp.asarray(float_array(bias, "bias")),
            x_scale=x_scale,
            x_zero_point=x_zero_point,
            deq_scale=deq_scale,
            quant_bias=None if quant_bias is None else _read_quant_bias(quant_bias),
            also_dynamic=flag(also_dynamic, "also_dynamic"),
        )
        check_layer(self)

    def __call__(self, x: ArrayLike, target: TargetName | None = None, ranks: int = 1) -> jax.Array:
        """Returns `x @ weight + bias` in x's dtype, with x quantized by `recipe.x`.

        The operator adds the bias before it rounds. Where it cannot, as with block scales on a
        chip, the bias is added to the rounded product. Special values and the gradient in x are
        those of `linear`.

        Args:
            x: `(..., k)` floats.
            target: "A2", "A3" or "950", for what that chip refuses and where its product rounds.
            ranks: the number of cards that share k, as in `split_k`. Their rounded results are
                added in float32, in ascending order.
        """
        ranks = static_int("ranks", ranks, 1, MAX_RANKS)
        options = make_layer(self.recipe, target, None)
        return _check_and_run(
            options._replace(simulated_ranks=ranks if ranks > 1 else None), x, self
        )

    @property
    def shape(self) -> Shape:
        """The shape of the weight as it is stored: `(n, k)` in a checkpoint."""
        if self.layout is None:
            return self.weight.shape
        return self.weight.shape[: -2 - len(self.layout.stack)] + self.layout.shape

    def dequantize(self) -> jax.Array:
        """Returns the weight's values in float32, with the shape `shape`."""
        values = self.weight.dequantize()
        if self.layout is None:
            return values
        order = sum(weight_axes(self), ())
        return values.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def split_k(self, ranks: int) -> "QuantizedLinear":
        """Cuts k for row-parallel ranks, and stacks their layers for pmap, shard_map or vmap.

        Add the ranks' results with `lax.psum`. Only rank 0 keeps `bias` and `quant_bias`. Static
        scales are shared, and each rank computes dynamic ones from its own part of x.

        Args:
            ranks: their number. Each must get whole blocks of x and of the weight.
        """
        ranks = static_int("ranks", ranks, 1)
        check_layer(self)
        _check_whole_blocks(self, ranks)
        shared = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (ranks, *leaf.shape)), _with(self, weight=None)
        )
        bias, quant_bias = jax.vmap(on_first_rank, (0, None))(
            jnp.arange(ranks), (self.bias, self.quant_bias)
        )
        weight = split_k(self.weight, ranks)
        return _with(shared, weight=weight, bias=bias, quant_bias=quant_bias, layout=None)

    def tree_flatten(self) -> tuple[list[Any], StaticFields]:
        """Returns the fields that hold arrays, and the static ones. JAX calls it."""
        static = StaticFields(self.recipe, self.dtype, self.also_dynamic, self.layout)
        return [getattr(self, name) for name in ARRAY_FIELDS], static

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Any]], StaticFields]:
        """Like `tree_flatten`, with the name of each field. JAX calls it."""
        arrays, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, ARRAY_FIELDS), arrays, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: StaticFields, arrays: Iterable[Any]) -> "QuantizedLinear":
        """The inverse of `tree_flatten`. It checks nothing, as JAX passes any object as a leaf."""
        layer = object.__new__(cls)
        vars(layer).update(zip(ARRAY_FIELDS, arrays, strict=True), **static._asdict())
        return layer


def is_stored(leaf: object) -> bool:
    """Whether a node of a pytree is a QuantizedLinear. Pass it as `is_leaf`."""
    return isinstance(leaf, QuantizedLinear)


def sizes_of(layer: QuantizedLinear) -> tuple[Shape, int, int]:
    """Returns the shape of the stack, which is `()` for one layer, and then k and n."""
    shape, axis = layer.weight.shape, layer.weight.axis
    return shape[:-2], shape[axis], shape[other_axis(axis)]


def weight_axes(layer: QuantizedLinear) -> tuple[Axes, Axes, Axes]:
    """Returns the axes of `layer.shape` that form the stack, k and n, slowest first."""
    ndim, axis = len(layer.shape), layer.weight.axis
    shape, *groups = layer.layout or WeightLayout(
        layer.shape[-2:], (), (axis,), (other_axis(axis),)
    )
    stack, k, n = (tuple(ndim + axis for axis in group) for group in groups)
    return (*range(ndim - len(shape)), *stack), k, n


def with_layout(layer: QuantizedLinear, layout: WeightLayout) -> QuantizedLinear:
    """Returns the layer with the shape of `layout`. Its weight must be stored `(..., k, n)`."""
    return _with(layer, layout=layout)


def without_bias(layer: QuantizedLinear) -> QuantizedLinear:
    """Returns the layer that computes the product alone."""
    if layer.quant_bias is None:
        return _with(layer, bias=None)
    _check_not_cut_along_k(layer)
    if layer.bias is None:
        return layer
    return _with(layer, bias=None, quant_bias=folded_terms(layer).quant_bias)


def folded_terms(layer: QuantizedLinear) -> Fused:
    """Computes the `deq_scale` and `quant_bias` of a static W8A8 product without a bias."""
    assert layer.x_scale is not None
    zero_point = jnp.zeros_like(layer.x_scale) if layer.x_zero_point is None else layer.x_zero_point
    return Fused(None, *folded_zero_point(layer.weight, layer.x_scale, zero_point))


def stored_product(
    options: Layer,
    x: jax.Array,
    layer: QuantizedLinear,
    output_dtype: np.dtype,
    key: jax.Array | None = None,
) -> jax.Array:
    """Like `product`, for x `(m, k)` and one layer, with its bias."""
    _check_not_cut_along_k(layer)
    layer = lax.stop_gradient(layer)
    static = None if layer.x_scale is None else StaticScale(layer.x_scale, layer.x_zero_point)
    fused = Fused(layer.bias, layer.deq_scale, layer.quant_bias)
    if options.simulated_ranks is None:
        return product(options, x, layer.weight, output_dtype, key, static, fused=fused)
    _check_whole_blocks(layer, options.simulated_ranks)
    return product_on_simulated_ranks(options, x, layer.weight, output_dtype, key, static, fused)


def _output_splits(arguments: Mapping[str, Any]) -> Splits:
    """Returns the sharding of the result: that of x's batch axes and of the weight's n."""
    weight = arguments["layer"].weight
    return [*splits_of(arguments["x"])[:-1], splits_of(weight)[other_axis(weight.axis)]]


@on_any_mesh(_output_splits)
def _check_and_run(options: Layer, x: ArrayLike, layer: QuantizedLinear) -> jax.Array:
    check_layer(layer)
    rows, (stack, k, _) = float_array(x, "x"), sizes_of(layer)
    if stack:
        raise AscendError(
            f"This is a stack of {stack} layers. Use vmap or scan over it, or take one with "
            "jax.tree.map(lambda leaf: leaf[0], layer)."
        )
    if rows.shape[-1:] != (k,):
        raise AscendError(
            f"x has shape {rows.shape}; this layer takes (..., {k}).", INVALID_ARGUMENT
        )
    return _run(options, rows, layer)


@jit_layer(static_argnums=0)
def _run(options: Layer, x: jax.Array, layer: QuantizedLinear) -> jax.Array:
    rows = as_stack(x, tuple(range(x.ndim - 1)), (x.ndim - 1,))
    y = stored_product(options, rows, layer, rows.dtype)
    return y.reshape(*x.shape[:-1], y.shape[1]).astype(x.dtype)


def _with(layer: QuantizedLinear, **fields: object) -> QuantizedLinear:
    """Like `dataclasses.replace`, but it checks nothing and keeps the layout."""
    changed = object.__new__(QuantizedLinear)
    vars(changed).update(vars(layer), **fields)
    return changed


def check_layer(layer: QuantizedLinear) -> None:
    """Refuses a layer whose fields do not fit each other, as after a cast or a slice."""
    check_fits_recipe(layer.weight, layer.recipe.w, "weight")
    if len(layer.weight.shape) < 2:
        raise AscendError(f"weight has shape {layer.weight.shape}; a layer needs a matrix.")
    stack, k, n = sizes_of(layer)
    expected = {
        "bias": ((*stack, n), FLOAT_DTYPES),
        "x_scale": (stack, ("float32",)),
        "x_zero_point": (stack, ("float32",)),
        "deq_scale": ((*stack, n), ("float32",)),
        "quant_bias": ((*stack, n), ("int32",)),
    }
    for name, (shape, dtypes) in expected.items():
        array = getattr(layer, name)
        if array is not None and (array.shape != shape or array.dtype.name not in dtypes):
            raise AscendError(
                f"{name} is {array.dtype} of shape {array.shape}, but a weight "
                f"{layer.weight.shape} with k = {k} needs {one_of(dtypes)} of shape {shape}. If "
                "jax.tree.map changed it, skip the layer with is_leaf."
            )
    if layer.layout is not None:
        groups = [[layer.shape[axis] for axis in axes] for axes in weight_axes(layer)]
        if (tuple(groups[0]), *map(math.prod, groups[1:])) != (stack, k, n):
            raise AscendError(
                f"This layer was made from a weight {layer.layout.shape}, and its codes were cut "
                f"to {layer.weight.shape}. Cut the floats, and then call quantize_params."
            )
    if layer.deq_scale is not None or layer.quant_bias is not None:
        _check_static_w8a8(layer)


def _check_static_w8a8(layer: QuantizedLinear) -> None:
    if layer.deq_scale is None or layer.quant_bias is None or layer.x_scale is None:
        raise AscendError("deq_scale and quant_bias go together, and with x_scale; give all three.")
    quantizers = layer.recipe.x, layer.weight.quantizer
    are_int8 = all(
        q and q.format == "int8" and q.granularity in ("tensor", "channel") for q in quantizers
    )
    if not (are_int8 and layer.weight.quantizer.symmetric):
        raise AscendError(
            'deq_scale and quant_bias need int8 x and a symmetric int8 weight, each per "tensor" '
            'or "channel". Leave them out for any other recipe.'
        )


def _check_not_cut_along_k(layer: QuantizedLinear) -> None:
    """Refuses a shard of k that still has the whole layer's bias, which every rank would add."""
    _, k, _ = sizes_of(layer)
    if k != layer.weight.k and (layer.bias is not None or layer.quant_bias is not None):
        raise AscendError(
            f"This layer holds {k} of its {layer.weight.k} inputs, but the bias of all of them, so "
            "every rank would add that. Cut it with layer.split_k(ranks)."
        )


def _check_whole_blocks(layer: QuantizedLinear, ranks: int) -> None:
    """Refuses a number of ranks that would not give each rank whole blocks along k."""
    _, k, _ = sizes_of(layer)
    quantizers = filter(None, (layer.recipe.x, layer.weight.quantizer))
    blocks = [tiling_of(quantizer.granularity).block[1] or 1 for quantizer in quantizers]
    block = 1 if ranks == 1 else math.lcm(*blocks)
    if k % (ranks * block):
        whole = f" in whole blocks of {block}" if block > 1 else " equally"
        raise AscendError(
            f"k is {k}, which {ranks} ranks cannot share{whole}. Use another number of ranks.",
            INVALID_ARGUMENT,
        )


def _read_weight(weight: object, recipe: Recipe) -> QuantizedArray:
    """Checks the weight, and gives each matrix of a stack a scale of its own."""
    if not isinstance(weight, QuantizedArray):
        raise AscendError(
            f"weight is a {type(weight).__name__}; pass a QuantizedArray, from quantize or "
            "QuantizedArray.from_codes."
        )
    check_fits_recipe(weight, recipe.w, "weight")
    if recipe.w is not None and recipe.w.symmetric != weight.quantizer.symmetric:
        raise AscendError(
            f"weight has symmetric={weight.quantizer.symmetric}, but recipe.w does not. Use "
            "Recipe(recipe.x, weight.quantizer)."
        )
    weight_axis("weight", weight, weight.shape[weight.axis])  # Refuses an unclear k.
    weight = dataclasses.replace(weight, axis_source="stated")
    if not tiling_of(weight.quantizer.granularity).per_tensor:
        return weight
    stack = weight.shape[:-2]

    def for_each_matrix(leaf: jax.Array) -> jax.Array:
        missing = len(stack) + 1 - leaf.ndim
        if missing < 0:
            raise AscendError(f'weight has scales {leaf.shape}; "tensor" is one for each matrix.')
        return jnp.broadcast_to(leaf.reshape(*leaf.shape, *[1] * missing), (*stack, 1))

    scale, zero_point = jax.tree.map(for_each_matrix, (weight.scale, weight.zero_point))
    return dataclasses.replace(weight, scale=scale, zero_point=zero_point)


def _read_x_static(
    scale: object, zero_point: object, quantizer: Quantizer | None, stack: Shape
) -> tuple[jax.Array | None, jax.Array | None]:
    """Returns x's static scale and zero point in float32, with one value for each layer."""
    if scale is None:
        if zero_point is not None:
            raise AscendError("x_zero_point is given without x_scale; give both, or neither.")
        return None, None
    if quantizer is None or quantizer.granularity not in ("tensor", "channel"):
        raise AscendError(
            'x_scale is given, but recipe.x does not quantize per "tensor" or "channel"; leave '
            "it out."
        )
    scales = float_array(scale_array(scale, "x_scale"), "x_scale")
    if is_known(scales) and not (np.asarray(scales, np.float32) >= exact.SMALLEST_NORMAL).all():
        raise AscendError("x_scale is not above 0. Calibrate it, or leave it out.")

    def for_each_layer(array: ArrayLike) -> jax.Array:
        values = jnp.asarray(array, jnp.float32)
        if values.size == 1:
            return jnp.broadcast_to(values.reshape(()), stack)
        return values[..., 0] if values.shape == (*stack, 1) else values

    zeros = read_zero_point(zero_point, "x_zero_point", quantizer)
    return for_each_layer(scales), None if zeros is None else for_each_layer(zeros)


def _read_quant_bias(quant_bias: object) -> jax.Array:
    array = as_array(quant_bias, "quant_bias")
    if array.dtype != np.int32:
        raise AscendError(f"quant_bias is {array.dtype}; pass int32. A float bias goes in bias.")
    return jnp.asarray(array)


def _read_dtype(dtype: Any) -> np.dtype:
    try:
        if dtype is not None and jnp.dtype(dtype).name in FLOAT_DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise AscendError(f"dtype is {dtype!r}; pass the model's dtype: {one_of(FLOAT_DTYPES)}.")


def static_to_json(static: StaticFields) -> dict[str, object]:
    """Returns the static fields of a QuantizedLinear as plain JSON values."""
    plain = {"recipe": dataclasses.asdict(static.recipe), "dtype": static.dtype.name}
    return static._asdict() | plain


def static_from_json(fields: Mapping[str, Any]) -> StaticFields:
    """The inverse of `static_to_json`."""
    given, layout = fields["recipe"], fields["layout"]
    x, w, grad = (given[name] and Quantizer(**given[name]) for name in ("x", "w", "grad"))
    return StaticFields(
        Recipe(x, w, grad, zero_saturated=given["zero_saturated"]),
        _read_dtype(fields["dtype"]),
        flag(fields["also_dynamic"], "also_dynamic"),
        layout and WeightLayout(*(tuple(static_int("layout", i) for i in part) for part in layout)),
    )


register_for_export(QuantizedLinear, static_to_json, static_from_json)
