"""Finds the range of k whose products are most like what an output has too much or little of."""

import numpy as np

from ascendjax._src.verification.diagnosis.sample import Sample
from ascendjax._src.verification.hypothesis import Part

# Ranges of k are sought between multiples of this, and so many elements tell them apart.
_STRIDE, _MOST_STARTS, _RANGE_ELEMENTS = 8, 256, (6, 8)
_REFINEMENTS = 4


def likeliest_ranges(sample: Sample, owners: list[int | None]) -> list[Part]:
    """For each owner, the range of k whose sum is most like the residual of a few elements."""
    (a, b), (height, width) = sample.factors, _RANGE_ELEMENTS
    ranks, _, k = a.shape
    rows = slice(None, None, max(a.shape[1] // height, 1))
    columns = slice(None, None, max(b.shape[2] * len(a[0, rows]) // (height * width), 1))
    roots = np.sqrt(sample.weights)[rows, columns]
    residual = (sample.residual[rows, columns] * roots).ravel()
    products = a[:, rows, None] * b[:, :, columns].swapaxes(1, 2)[:, None]
    running = np.zeros((ranks, roots.size, k + 1))
    np.cumsum(products.reshape(ranks, -1, k), axis=2, out=running[:, :, 1:])
    running *= (sample.gains[:, rows, columns] * roots).reshape(ranks, -1, 1)
    stride = _STRIDE * -(-k // (_STRIDE * _MOST_STARTS))
    cuts = np.append(np.arange(0, k, stride), k)
    found = []
    for owner in owners:
        own = running.sum(axis=0) if owner is None else running[owner]
        # Both ends are found among the cuts, and then in turn among all indices.
        gain, ends = _best_range(own, residual, cuts, cuts)
        for _ in range(_REFINEMENTS):
            gain, ends = _best_range(own, residual, np.array(ends), np.arange(k + 1))
        if 1 < ends[1] - ends[0] < k:
            found.append((gain, Part(owner, *ends)))
    return [part for _, part in sorted(found, key=lambda pair: -pair[0])]


def _best_range(
    running: np.ndarray, residual: np.ndarray, some: np.ndarray, others: np.ndarray
) -> tuple[float, tuple[int, int]]:
    """The most of the residual that a range with one end in each set removes, and that range."""
    a, b = running[:, some], running[:, others]
    squares = (a**2).sum(axis=0)[:, None] + (b**2).sum(axis=0)
    norms = squares - 2 * a.T @ b
    along = (residual @ a)[:, None] - residual @ b
    gains = np.where(norms > 1e-9 * squares, along**2 / norms, 0)
    first, second = np.unravel_index(gains.argmax(), gains.shape)
    start, stop = sorted((int(some[first]), int(others[second])))
    return float(gains.max()), (start, stop)
