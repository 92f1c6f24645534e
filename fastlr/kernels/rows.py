"""The operations on one CSR row that every solver is made of.

Weights have a row for each feature and a last one for the intercept.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.simd import (
    CACHE_LINE,
    STRIDE,
    Lanes,
    feature_at,
    is_packed,
    like,
    load,
    prefetch,
    prefetch_each,
    store,
    stride_add,
    stride_dot,
    value_at,
)
from fastlr.runtime.jit import helper

# A row takes about as long as a fetch from memory, so a few rows of notice are enough. Its offset
# must have arrived by then, so the numbers of a row are asked for much earlier.
_ROWS_AHEAD = 3
_SCALARS_AHEAD = 16
_CACHED_BYTES = 1 << 19  # weights that a second-level cache holds need no notice
_HALF_STRIDE, _WINDOW = STRIDE // 2, 64


class Targets(NamedTuple):
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the class in lane k
    sample_weight: np.ndarray  # sᵢ
    doubts: np.ndarray  # see `Part.doubts`
    C: float


class Ahead(NamedTuple):
    """What to prefetch, a little with each stride of a row: a burst would stall the loop."""

    entry: int  # the indices and values from here
    last_entry: int
    weight: int  # the weights of the nonzeros from here; `dot` leaves half to `add_features`
    last_weight: int


@helper
def feature(rows: Rows, k: int) -> int:
    return feature_at(rows.indices, rows.values, k)


@helper
def value(rows: Rows, k: int) -> float:
    return value_at(rows.values, k)


@helper
def row_cost(targets: Targets, i: int) -> float:
    """cᵢ = C·sᵢ."""
    return targets.C * targets.sample_weight[i]


@helper
def row_doubt(doubts: np.ndarray, i: int) -> float:
    return doubts[i] if len(doubts) else np.float32(0)


@helper
def nothing_ahead() -> Ahead:
    return Ahead(0, 0, 0, 0)


@helper
def row_ahead(rows: Rows, i: int, weights: np.ndarray) -> Ahead:
    """The weights of row i, if they are unlikely to be in the cache."""
    if weights.size * weights.itemsize <= _CACHED_BYTES or i + 1 >= len(rows.indptr):
        return Ahead(0, 0, 0, 0)
    stop = min(rows.indptr[i + 1], len(rows.indices) - _HALF_STRIDE)
    return Ahead(0, 0, rows.indptr[i], stop)


@helper
def window_ahead(rows: Rows, i: int, weights: np.ndarray) -> Ahead:
    """The weights a fixed way past row i, for a loop that takes the rows in order."""
    if weights.size * weights.itemsize <= _CACHED_BYTES:
        return Ahead(0, 0, 0, 0)
    stop = min(rows.indptr[i + 1] + _WINDOW, len(rows.indices) - _HALF_STRIDE)
    return Ahead(0, 0, rows.indptr[i] + _WINDOW, stop)


@helper
def look_ahead(
    rows: Rows, weights: np.ndarray, order: np.ndarray, position: int
) -> tuple[Ahead, int]:
    """What the rows that come next will need, and the row whose own numbers to prefetch."""
    last = len(order) - 1
    near, far = (
        order[min(position + _ROWS_AHEAD, last)],
        order[min(position + _SCALARS_AHEAD, last)],
    )
    prefetch(rows.indptr, far)
    _, _, weight, last_weight = row_ahead(rows, order[min(position + 1, last)], weights)
    return Ahead(rows.indptr[near], rows.indptr[near + 1] + STRIDE, weight, last_weight), far


@helper
def prefetch_targets(targets: Targets, block: int, i: int) -> None:
    prefetch(targets.sample_weight, i)
    prefetch(targets.bits[block], i)
    if len(targets.doubts):
        prefetch(targets.doubts, i)


@helper
def prefetch_run(array: np.ndarray, start: int, stop: int) -> None:
    stride = CACHE_LINE // array.itemsize
    while start < stop + stride - 1:
        prefetch(array, start)
        start += stride


@helper
def _fetched_a_stride(rows: Rows) -> int:
    """The weights of packed rows are too many for any cache, and most such rows take no step."""
    return STRIDE if is_packed(rows.values) else _HALF_STRIDE


@helper
def _prefetch_stride(rows: Rows, weights: np.ndarray, weight: int, last_weight: int) -> int:
    for _ in range(_fetched_a_stride(rows) // _HALF_STRIDE):
        if weight < last_weight:
            prefetch_each(weights, rows.indices, rows.values, weight, _HALF_STRIDE)
            weight += _HALF_STRIDE
    return weight


@helper
def dot(rows: Rows, i: int, weights: np.ndarray, zero: Lanes, ahead: Ahead) -> Lanes:
    """xᵢ·w without the intercept, in the precision of `zero`."""
    k, stop, total = rows.indptr[i], rows.indptr[i + 1], zero
    entry, last_entry, weight, last_weight = ahead
    while k + STRIDE <= stop:
        if entry < last_entry:
            prefetch(rows.indices, entry)
            prefetch(rows.values, entry)
            entry += STRIDE
        weight = _prefetch_stride(rows, weights, weight, last_weight)
        total += stride_dot(weights, rows.indices, rows.values, k, zero)
        k += STRIDE
    while k < stop:
        total += like(zero, load(weights, feature(rows, k))) * value(rows, k)
        k += 1
    while entry < last_entry:
        prefetch(rows.indices, entry)
        prefetch(rows.values, entry)
        entry += STRIDE
    return total


@helper
def intercept(weights: np.ndarray) -> Lanes:
    return load(weights, len(weights) - 1)


@helper
def score(rows: Rows, i: int, weights: np.ndarray, zero: Lanes, ahead: Ahead) -> Lanes:
    """xᵢ·w + b."""
    return dot(rows, i, weights, zero, ahead) + intercept(weights)


@helper
def add_at(array: np.ndarray, index: int, amount: Lanes) -> None:
    store(array, index, load(array, index) + amount)


@helper
def add_nothing(rows: Rows, weights: np.ndarray, ahead: Ahead) -> None:
    """Fetch what `add_features` would have."""
    for weight in range(ahead.weight, ahead.last_weight, _HALF_STRIDE):
        prefetch_each(weights, rows.indices, rows.values, weight, _HALF_STRIDE)


@helper
def after_dot(rows: Rows, i: int, ahead: Ahead) -> Ahead:
    """What is still to fetch, if the next step is on the same weights."""
    fetched = (rows.indptr[i + 1] - rows.indptr[i]) // STRIDE * _fetched_a_stride(rows)
    return Ahead(0, 0, ahead.weight + fetched, ahead.last_weight)


@helper
def add_features(rows: Rows, i: int, weights: np.ndarray, step: Lanes, ahead: Ahead) -> None:
    """w += step · xᵢ."""
    k, stop, weight = rows.indptr[i], rows.indptr[i + 1], ahead.weight
    while k + STRIDE <= stop:
        weight = _prefetch_stride(rows, weights, weight, ahead.last_weight)
        stride_add(weights, rows.indices, rows.values, k, step)
        k += STRIDE
    while k < stop:
        add_at(weights, feature(rows, k), step * value(rows, k))
        k += 1
    add_nothing(rows, weights, Ahead(0, 0, weight, ahead.last_weight))


@helper
def add_row(
    rows: Rows, i: int, weights: np.ndarray, step: Lanes, intercept_step: Lanes, ahead: Ahead
) -> None:
    """w += step · xᵢ and b += intercept_step."""
    add_features(rows, i, weights, step, ahead)
    add_at(weights, len(weights) - 1, intercept_step)
