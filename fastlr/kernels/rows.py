"""The operations on one CSR row that every solver is made of.

Weights have a row for each feature and a last one for the intercept.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.simd.access import CACHE_LINE, load, prefetch, store
from fastlr.kernels.simd.lanes import Lanes, like
from fastlr.runtime.jit import helper
from fastlr.spec.arrays import Rows

# A row takes about as long as a fetch from memory, so a few rows of notice are enough. Its offset
# must have arrived by then, so the numbers of a row are asked for much earlier.
_ROWS_AHEAD = 3
_SCALARS_AHEAD = 16


class Targets(NamedTuple):
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the class in lane k
    sample_weight: np.ndarray  # sᵢ
    C: float


@helper
def row_cost(targets: Targets, i: int) -> float:
    """cᵢ = C·sᵢ."""
    return targets.C * targets.sample_weight[i]


@helper
def _term(rows: Rows, k: int, weights: np.ndarray, zero: Lanes) -> Lanes:
    at = np.uint64(k)
    return like(zero, load(weights, rows.indices[at])) * rows.values[at]


@helper
def dot(rows: Rows, i: int, weights: np.ndarray, zero: Lanes) -> Lanes:
    """xᵢ·w without the intercept, in the precision of `zero`."""
    k, stop = rows.indptr[i], rows.indptr[i + 1]
    a = b = c = d = zero  # four sums hide the latency of an addition
    while k + 4 <= stop:
        a += _term(rows, k, weights, zero)
        b += _term(rows, k + 1, weights, zero)
        c += _term(rows, k + 2, weights, zero)
        d += _term(rows, k + 3, weights, zero)
        k += 4
    while k < stop:
        a += _term(rows, k, weights, zero)
        k += 1
    return (a + b) + (c + d)


@helper
def intercept(weights: np.ndarray) -> Lanes:
    return load(weights, len(weights) - 1)


@helper
def score(rows: Rows, i: int, weights: np.ndarray, zero: Lanes) -> Lanes:
    """xᵢ·w + b."""
    return dot(rows, i, weights, zero) + intercept(weights)


@helper
def add_at(array: np.ndarray, index: int, amount: Lanes) -> None:
    store(array, index, load(array, index) + amount)


@helper
def add_features(rows: Rows, i: int, weights: np.ndarray, step: Lanes) -> None:
    """w += step · xᵢ."""
    k, stop = np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])
    while k < stop:
        add_at(weights, rows.indices[k], step * rows.values[k])
        k += np.uint64(1)


@helper
def add_row(rows: Rows, i: int, weights: np.ndarray, step: Lanes, intercept_step: Lanes) -> None:
    """w += step · xᵢ and b += intercept_step."""
    add_features(rows, i, weights, step)
    add_at(weights, len(weights) - 1, intercept_step)


@helper
def prefetch_run(array: np.ndarray, start: int, stop: int) -> None:
    stride = CACHE_LINE // array.itemsize
    while start < stop + stride - 1:
        prefetch(array, start)
        start += stride


@helper
def look_ahead(rows: Rows, targets: Targets, block: int, order: np.ndarray, position: int) -> int:
    """Prefetch for the rows that come next. Returns the row whose own state to prefetch."""
    last = len(order) - 1
    near = order[min(position + _ROWS_AHEAD, last)]
    prefetch_run(rows.indices, rows.indptr[near], rows.indptr[near + 1])
    prefetch_run(rows.values, rows.indptr[near], rows.indptr[near + 1])
    far = order[min(position + _SCALARS_AHEAD, last)]
    prefetch(rows.indptr, far)
    prefetch(targets.sample_weight, far)
    prefetch(targets.bits[block], far)
    return far
