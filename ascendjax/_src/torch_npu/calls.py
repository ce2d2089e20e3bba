"""`NpuCall`, which each translated function returns, and the call of a one-card matmul."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ascendjax._src.host_arrays import to_torch
from ascendjax._src.quantization.tiling import Shape
from ascendjax._src.torch_npu.product import Product
from ascendjax._src.torch_npu.refusals import NpuError
from ascendjax._src.torch_npu.tensors import read_result, split_result
from ascendjax._src.verification.report import Report, Verdict


class NpuCall(abc.ABC):
    """A call of one of torch_npu's functions, whose arguments have been read."""

    @abc.abstractmethod
    def run(self) -> Any:
        """Returns what the function returns."""

    @abc.abstractmethod
    def judge(self, actual: Any) -> "Judged":
        """Verifies what the function returned on a device."""


@dataclasses.dataclass(frozen=True)
class Judged:
    """A report. If this process can save the call, it comes with its product and its result."""

    report: Report
    product: Product | None = None
    actual: np.ndarray | None = None

    def save(self, folder: Path) -> None:
        assert self.product is not None and self.actual is not None
        self.product.save(self.actual, folder)


@dataclasses.dataclass(frozen=True)
class OneCardCall(NpuCall):
    """A matmul function on one card.

    Attributes:
        products: one, or for `npu_grouped_matmul` one for each pair of matrices.
        shapes: the leading axes of each tensor of a result that is a list, without n. If one tensor
            holds several products, they are joined along the rows. None is for a single tensor.
    """

    products: list[Product]
    shapes: list[Shape] | None = None

    def run(self) -> Any:
        results = [product.run() for product in self.products]
        if self.shapes is None:
            return to_torch(results[0])
        if len(self.shapes) < len(results):
            results = [np.concatenate(results)]
        pairs = zip(results, self.shapes, strict=True)
        return [to_torch(y.reshape(*shape, y.shape[-1])) for y, shape in pairs]

    def judge(self, actual: Any) -> Judged:
        judged = [
            Judged(product.verify(y), product, y)
            for product, y in zip(self.products, self._read_results(actual), strict=True)
            if y.size
        ]
        if not judged:
            raise NpuError("The result is empty, so there is nothing to verify.")
        worst = max(judged, key=lambda x: get_args(Verdict).index(x.report.verdict))
        counts: dict[str, Any] = {
            count: sum(getattr(x.report, count) for x in judged)
            for count in ("elements", "failing", "suspect", "undecided")
        }
        return dataclasses.replace(worst, report=dataclasses.replace(worst.report, **counts))

    def _read_results(self, actual: Any) -> list[np.ndarray]:
        """Returns each product's part of a device's result."""
        plans = [product.plan()[0] for product in self.products]
        dtype = plans[0].output_dtype.name
        if self.shapes is None:
            return [read_result(actual, "actual", plans[0].output_shape, dtype)]
        tensors = split_result(actual, len(self.shapes))
        results = [
            read_result(tensors[i], f"actual[{i}]", (*shape, plans[i].n), dtype)
            for i, shape in enumerate(self.shapes)
        ]
        if len(results) < len(plans):
            results = np.split(results[0], np.cumsum([plan.m for plan in plans[:-1]]))
        return [y.reshape(plan.output_shape) for y, plan in zip(results, plans, strict=True)]
