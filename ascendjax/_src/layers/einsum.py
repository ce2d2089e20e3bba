"""A quantized stand-in for `jnp.einsum` of activations and a weight."""

import dataclasses
import string
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ascendjax._src.arguments import Array, CommModeName, TargetName, as_array
from ascendjax._src.errors import AscendError
from ascendjax._src.layers.dot_general import OutSharding, dot_general_with
from ascendjax._src.layers.recipe import Recipe
from ascendjax._src.quantization.array import QuantizedArray


def einsum_with(
    recipe: Recipe | str, *, target: TargetName | None = None, comm_mode: CommModeName | None = None
) -> Callable[..., jax.Array]:
    """Returns a drop-in for `jnp.einsum(subscripts, x, w)`, as `nnx.Einsum` takes for `einsum_op`.

    The first operand is always `linear`'s x and the second its w, whatever the order of the
    output. An axis that only one operand has, and the output lacks, is summed before quantizing.
    All else is as for `dot_general_with`, whose arguments these are.

    Examples:
        >>> einsum = aj.einsum_with("mxfp8")
        >>> einsum("...d,hd->h...", jnp.full((1, 32), 17.0), jnp.ones((2, 32))).tolist()
        [[512.0], [512.0]]
    """
    return _Einsum(dot_general_with(recipe, target=target, comm_mode=comm_mode))


@dataclasses.dataclass(frozen=True)
class _Einsum:
    """Equal recipes give equal functions, so a module that holds one is not traced again."""

    dot_general: Callable[..., jax.Array]

    def __call__(
        self,
        subscripts: str,
        *operands: ArrayLike | QuantizedArray,
        optimize: object = "auto",
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: OutSharding = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        del optimize, precision
        if not isinstance(subscripts, str) or len(operands) != 2:
            raise AscendError(
                f"einsum got {len(operands)} operands after a {type(subscripts).__name__}; pass "
                'subscripts, x and w, as in ("bk,kn->bn", x, w). Split a longer product into pairs.'
            )
        x = as_array(operands[0], "x")
        w = operands[1] if isinstance(operands[1], QuantizedArray) else as_array(operands[1], "w")
        dtype = _result_type(subscripts, x, w, preferred_element_type)
        left, right, output = _labels(subscripts, len(x.shape), len(w.shape))
        x_sizes = dict(zip(left, x.shape, strict=True))
        w_sizes = dict(zip(right, w.shape, strict=True))
        x_labels = _needed(x_sizes, w_sizes, output)
        w_labels = _needed(w_sizes, x_sizes, output)
        shared = [label for label in w_labels if label in x_labels]
        batch = [label for label in shared if label in output]
        contracted = [label for label in shared if label not in output]
        numbers = [
            ([x_labels.index(c) for c in labels], [w_labels.index(c) for c in labels])
            for labels in (contracted, batch)
        ]
        result = batch + [label for label in x_labels + w_labels if label not in shared]
        y = self.dot_general(
            _reduced(x, left, x_labels),
            _reduced(w, right, w_labels),
            numbers,
            preferred_element_type=dtype,
            out_sharding=_permuted(out_sharding, [output.index(label) for label in result]),
            key=key,
        )
        return y.transpose([result.index(label) for label in output])


def _result_type(
    subscripts: str, x: Array, w: Array | QuantizedArray, preferred: DTypeLike | None
) -> DTypeLike:
    """Lets JAX check the call, and say what dtype it gives."""
    w_dtype = x.dtype if isinstance(w, QuantizedArray) else w.dtype
    shapes = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(w.shape, w_dtype)
    try:
        return jax.eval_shape(
            lambda x, w: jnp.einsum(subscripts, x, w, preferred_element_type=preferred), *shapes
        ).dtype
    except (TypeError, ValueError) as error:
        raise AscendError(f"{subscripts!r} with x {x.shape} and w {w.shape}: {error}") from None


def _labels(subscripts: str, x_axes: int, w_axes: int) -> tuple[str, str, str]:
    """A letter for each axis of x, of w and of the output, from subscripts that are valid."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    left, right = inputs.split(",")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    hidden = x_axes - len(left.replace("...", "")), w_axes - len(right.replace("...", ""))

    def spelled(term: str, count: int) -> str:
        return term.replace("...", spare[max(hidden) - count : max(hidden)])

    return spelled(left, hidden[0]), spelled(right, hidden[1]), spelled(output, max(hidden))


def _needed(own: dict[str, int], other: dict[str, int], output: str) -> str:
    """The axes that an operand brings to the product. One of size 1 that is broadcast is not."""

    def is_needed(label: str) -> bool:
        if label in other and other[label] != own[label]:
            return own[label] != 1 and label in output
        return label in other or label in output

    return "".join(filter(is_needed, own))


def _reduced(x: Array | QuantizedArray, labels: str, needed: str) -> Array | QuantizedArray:
    """Takes an operand's diagonals, and sums the axes that the product does not need."""
    if labels == needed:
        return x
    if isinstance(x, QuantizedArray):
        raise AscendError(
            f"w is a QuantizedArray {x.shape}, but the subscripts sum, repeat or broadcast one of "
            "its axes before the product. Do that to the floats, and then quantize."
        )
    return jnp.einsum(f"{labels}->{needed}", x)


def _permuted(sharding: OutSharding, axes: list[int]) -> OutSharding:
    if sharding is None:
        return None
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    moved = PartitionSpec(*(spec[axis] if axis < len(spec) else None for axis in axes))
    return NamedSharding(sharding.mesh, moved) if isinstance(sharding, NamedSharding) else moved
