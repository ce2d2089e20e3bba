"""`npu_grouped_matmul`, translated to `grouped_matmul`.

One x and one result make one call of the operator. If x or the result is a list, the matrices may
differ in shape, so each pair is a call with one expert.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ascendjax._src.errors import static_int
from ascendjax._src.formats.table import WIDE_FLOATS
from ascendjax._src.host_arrays import is_torch_tensor
from ascendjax._src.ops.group_list import GroupListName, read_group_list_type, read_groups
from ascendjax._src.ops.operators import GROUPED
from ascendjax._src.targets.schema import E2M1
from ascendjax._src.torch_npu.calls import OneCardCall
from ascendjax._src.torch_npu.matmuls import antiquant_argument
from ascendjax._src.torch_npu.product import Product, read_product, stack_products
from ascendjax._src.torch_npu.refusals import as_npu_errors, check_unused, not_modelled, refusal
from ascendjax._src.torch_npu.tensors import (
    Argument,
    DType,
    Tensor,
    read_tensor,
    tensor_type,
    type_name,
)

Tensors = Sequence[Tensor] | None
_ROW_KEYWORDS = ("x1", "x1_scale")
_SEPARATE, _BY_ROWS, _BY_K = -1, 0, 2


class _List(NamedTuple):
    """A list of tensors under torch_npu's name for it. An absent list is empty."""

    name: str
    tensors: list[Tensor]
    tag: DType = None

    def at(self, index: int, *, numbered: bool = False) -> Argument:
        name = f"{self.name}[{index}]" if numbered else self.name
        tensor = self.tensors[index] if self.tensors else None
        if self.name == "antiquant_scale":
            return antiquant_argument(name, tensor)
        return Argument(name, tensor, self.tag)


def npu_grouped_matmul(
    target: str,
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DType = None,
    x_dtype: DType = None,
    weight_dtype: DType = None,
    scale_dtype: DType = None,
    per_token_scale_dtype: DType = None,
) -> OneCardCall:
    """The product of each group of rows with its own weight. It returns a list of tensors."""
    check_unused(
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
        act_type=act_type,
        tuning_config=any(tuning_config or ()),  # Zeros give no hint.
    )
    lists = {
        "x1": _read_list("x", x, x_dtype),
        "x2": _read_list("weight", weight, weight_dtype),
        "x1_scale": _read_list("per_token_scale", per_token_scale, per_token_scale_dtype),
        "bias": _read_list("bias", bias),
    }
    lists["x2_scale"], lists["x2_offset"] = _choose_weight_lists(
        lists["x1"],
        lists["x2"],
        (_read_list("scale", scale, scale_dtype), _read_list("offset", offset)),
        (
            _read_list("antiquant_scale", antiquant_scale),
            _read_list("antiquant_offset", antiquant_offset),
        ),
    )
    _check_lengths(lists)
    joins = static_int("split_item", split_item or 0, 0, 3) >= 2
    _check_group_type(group_type, group_list, joins)
    xs = lists["x1"].tensors
    if group_type != _SEPARATE and any(rows.ndim != 2 for rows in xs):
        raise refusal("x", "must hold matrices, unless group_type is -1; reshape it to (m, k).")
    groups = None if group_list is None else _read_group_list(group_list)
    kind = read_group_list_type(group_list_type or 0)
    output = (
        tensor_type(xs[0], "x") if output_dtype is None else type_name(output_dtype, "output_dtype")
    )

    if len(xs) == 1 and joins and groups is not None:
        product = _one_product(target, lists).with_arrays(group_list=groups)
        products = [product.with_settings(group_list_type=kind)]
        shapes = [tuple(xs[0].shape[:1])]
    else:
        pairs = _cut_into_pairs(lists, groups, kind)
        products = [_product_of_pair(target, pairs, i) for i in range(len(pairs["x1"].tensors))]
        shapes = [tuple(rows.shape[:-1]) for rows in pairs["x1"].tensors]
        if joins:
            _check_same_n(products)
            shapes = [(sum(shape[0] for shape in shapes),)]
    return OneCardCall(
        [_with_group_size(p).with_settings(output_dtype=output) for p in products], shapes
    )


def _read_list(name: str, tensors: Tensors, tag: DType = None) -> _List:
    if not isinstance(tensors, list | tuple | None) or not all(map(is_torch_tensor, tensors or ())):
        raise refusal(name, f"must be a list of tensors; for one tensor, pass [{name}].")
    return _List(name, list(tensors or ()), tag)


def _choose_weight_lists(
    x: _List, weight: _List, plain: tuple[_List, _List], antiquant: tuple[_List, _List]
) -> tuple[_List, _List]:
    """Returns the lists that hold the weight's scales and offsets in this kind of call."""
    for matrices in (x, weight):
        if not matrices.tensors:
            raise refusal(matrices.name, "is empty; pass at least one tensor.")
    x_type = x.at(0).element_type
    has_float_x = x_type in WIDE_FLOATS
    widens_fp4 = x_type != E2M1 and weight.at(0).element_type in (E2M1, "float32")
    used, unused = (antiquant, plain) if has_float_x or widens_fp4 else (plain, antiquant)
    if plain[0].tensors and antiquant[0].tensors and not has_float_x:
        raise not_modelled("scale", "together with antiquant_scale is not modelled.")
    for given, right in zip(unused, used, strict=True):
        if given.tensors:
            raise refusal(given.name, f"is not for an x of {x_type}; use {right.name}.")
    return used


def _check_lengths(lists: dict[str, _List]) -> None:
    for keyword, given in lists.items():
        matrices = lists["x1" if keyword in _ROW_KEYWORDS else "x2"]
        if len(given.tensors) not in (0, len(matrices.tensors)):
            raise refusal(
                given.name,
                f"has {len(given.tensors)} tensors and {matrices.name} has "
                f"{len(matrices.tensors)}; give them the same length.",
            )


def _check_group_type(group_type: int | None, group_list: object, joins: bool) -> None:
    if group_type == _BY_K:
        raise not_modelled("group_type", "is 2, and groups along k are not modelled.")
    if group_type is None and isinstance(group_list, list | tuple):
        return
    if group_type not in (_SEPARATE, _BY_ROWS):
        raise refusal(
            "group_type",
            f"is {group_type}; pass -1 for separate products, or 0 for groups of rows.",
        )
    if group_type == _SEPARATE and (joins or group_list is not None):
        raise refusal("group_type", "is -1, which takes split_item 0 or 1 and no group_list.")


def _read_group_list(group_list: Tensor | Sequence[int]) -> np.ndarray:
    if isinstance(group_list, list | tuple):
        return np.array([static_int("group_list", x, 0, 2**63 - 1) for x in group_list], np.int64)
    return read_tensor(group_list, "group_list", ("int64",))


def _is_stacked(lists: dict[str, _List]) -> bool:
    """Whether the weights are one tensor with an axis of experts."""
    return [weight.ndim for weight in lists["x2"].tensors] == [3]


def _read(target: str, arguments: dict[str, Argument], *, has_expert_axis: bool = False) -> Product:
    return read_product(
        "npu_grouped_matmul", GROUPED, target, has_expert_axis=has_expert_axis, **arguments
    )


def _one_product(target: str, lists: dict[str, _List]) -> Product:
    """Reads a call that has one x, and weights of one shape."""
    experts = [
        _read(
            target,
            {name: x.at(0 if name in _ROW_KEYWORDS else index) for name, x in lists.items()},
            has_expert_axis=_is_stacked(lists),
        )
        for index in range(len(lists["x2"].tensors))
    ]
    return experts[0] if _is_stacked(lists) else stack_products(experts, "expert", _ROW_KEYWORDS)


def _cut_into_pairs(
    lists: dict[str, _List], groups: np.ndarray | None, kind: GroupListName
) -> dict[str, _List]:
    """Returns lists in which each expert has its own tensors, also for x."""
    pairs = dict(lists)
    if _is_stacked(lists):
        for keyword in lists.keys() - _ROW_KEYWORDS:
            if lists[keyword].tensors:
                pairs[keyword] = lists[keyword]._replace(tensors=list(lists[keyword].tensors[0]))
    xs, experts = lists["x1"].tensors, len(pairs["x2"].tensors)
    if groups is not None:
        if kind == "pairs" or (kind == "sizes" and len(xs) == 1):
            raise refusal("group_list_type", "must be 0 for these lists and this split_item.")
        with as_npu_errors({"x1": "x"}):
            rows = sum(map(len, xs))
            sizes = read_groups(groups, kind, experts, rows, empty_pairs_last=False)[:, 1].tolist()
        if len(xs) == 1:
            for keyword in _ROW_KEYWORDS:
                if lists[keyword].tensors:
                    whole = lists[keyword].tensors[0]
                    if whole.shape[:1] != (rows,):
                        raise refusal(lists[keyword].name, f"must have the {rows} rows of x.")
                    pairs[keyword] = lists[keyword]._replace(
                        tensors=list(whole[: sum(sizes)].split(sizes))
                    )
        elif sizes != list(map(len, xs)):
            raise refusal(
                "group_list", f"gives groups of {sizes} rows, which those of x do not have."
            )
    if len(pairs["x1"].tensors) != experts:
        raise refusal(
            "x", f"has {len(xs)} tensors for {experts} weights; pass one for each, or a group_list."
        )
    _check_lengths(pairs)
    return pairs


def _product_of_pair(target: str, pairs: dict[str, _List], index: int) -> Product:
    """Reads one expert's tensors as a call with a single group."""
    product = _read(target, {name: x.at(index, numbered=True) for name, x in pairs.items()})
    product.names["output"] = f"output[{index}]"
    x = product.arrays["x1"]
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = stack_products([product], "expert", _ROW_KEYWORDS)
    product = product.with_arrays(x1=rows, group_list=np.array([len(rows)], np.int64))
    return product.with_settings(group_list_type="sizes")


def _check_same_n(products: list[Product]) -> None:
    widths = [p.arrays["x2"].shape[-2 if p.settings["transpose_x2"] else -1] for p in products]
    if len(set(widths)) > 1:
        raise refusal("weight", f"has matrices with n = {widths}; use split_item 0 or 1 for those.")


def _with_group_size(product: Product) -> Product:
    """Takes the size of an int4 weight's groups along k from the shape of its scale."""
    scale = product.arrays.get("x2_scale")
    if product.settings["x2_dtype"] != "int4" or scale is None or scale.ndim != 3:
        return product
    k, count = (
        product.arrays["x1"].shape[-1],
        scale.shape[-1 if product.settings["transpose_x2"] else -2],
    )
    if count < 1 or k % count:
        raise refusal(product.names["x2_scale"], f"has {count} groups, which must divide k = {k}.")
    return product.with_settings(group_size=k // count if count > 1 else None)
