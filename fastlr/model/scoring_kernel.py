"""Scores w·x + b, their probabilities, and each row's best classes.

Tables of weights are flat, row after row, with no padding. Probabilities are finite at any margin.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows, read_only
from fastlr.kernels.loss import exp, log, log_sigmoid, sigmoid
from fastlr.kernels.rows import (
    add_nothing,
    after_dot,
    dot,
    feature,
    prefetch_run,
    value,
    window_ahead,
)
from fastlr.kernels.simd import (
    NARROW,
    WIDTH,
    aligned_zeros,
    bits_of,
    from_high_bits,
    lane_max,
    lane_sum,
    like,
    load_full,
    load_run,
    lowest_bit,
    maximum,
    minimum,
    prefetch,
    store_run,
    zeros,
)
from fastlr.runtime.jit import helper, kernel
from fastlr.runtime.tasks import Tasks

_NOTHING = read_only(np.zeros(0, np.int32))
_NO_ROOM = Rows(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0))

_MOST_FULL = 1 << 22  # weights
_LANES_A_WEIGHT, _FEWEST_FOR_FULL = 8, 4  # so many lanes are added in the time of one listed weight
_SOON, _LATER = np.uint64(16), np.uint64(64)

SIGMOID, SOFTMAX, NORMALISED_SIGMOID = range(3)

_LEAST_PLAIN_SCORE = -30.0  # if a row's best score is above this, its sigmoids cannot all vanish


class WeightTable(NamedTuple):
    """A (features, classes) table, which is dense if `spans` is empty.

    Otherwise it has two for each feature: the start and the stop of its entries. One with many
    weights has instead the place of a dense row in `full`, which vectors add up, and then −1.
    """

    spans: np.ndarray
    classes: np.ndarray
    values: np.ndarray
    intercept: np.ndarray  # float64
    full: np.ndarray  # in 16 bits if that is exact, as for a model within a size
    room: Rows = _NO_ROOM  # for an entry for each nonzero of the rows that are scored

    @staticmethod
    def dense(weights: np.ndarray, intercept: np.ndarray) -> "WeightTable":
        values = read_only(weights.reshape(-1))
        return WeightTable(_NOTHING, _NOTHING, values, intercept, values)

    @staticmethod
    def sparse(table: Any, intercept: np.ndarray) -> "WeightTable":
        counts, width = np.diff(table.indptr), -(-table.shape[1] // WIDTH) * WIDTH
        with_as_many = np.bincount(counts, minlength=width + 2)[::-1].cumsum()[::-1]
        fewest = int(np.argmax(with_as_many * width <= _MOST_FULL))
        many = max(fewest, width // _LANES_A_WEIGHT, _FEWEST_FOR_FULL)
        rows = np.flatnonzero(counts >= many)
        spans = np.column_stack([table.indptr[:-1], table.indptr[1:]]).astype(np.int32)
        spans[rows, 0], spans[rows, 1] = np.arange(len(rows)) * width, -1
        weights = np.pad(table[rows].toarray(), [(0, 0), (0, width - table.shape[1])])
        if not ((bits := weights.astype(np.float64).view(np.uint64)) << 16).any():
            weights = (bits >> 48).astype(np.uint16).reshape(-1, NARROW, NARROW).swapaxes(1, 2)
        (full := aligned_zeros(weights.shape, weights.dtype))[...] = weights
        spans, classes, values, full = (
            read_only(x.reshape(-1)) for x in (spans, table.indices, table.data, full)
        )
        return WeightTable(spans, classes, values, intercept, full)

    def with_room(self, nonzeros: int) -> "WeightTable":
        room = _NO_ROOM._replace(indices=np.empty(nonzeros, np.int32), values=np.empty(nonzeros))
        return self._replace(room=room)


@helper
def _dense_scores(rows: Rows, i: int, table: WeightTable, out: np.ndarray) -> None:
    """Lanes past the last class get the next feature's weights, and are never stored."""
    classes, last, size = len(out), np.uint64(len(rows.indices) - 1), len(table.values)
    for first in range(0, classes, WIDTH):
        total = load_run(table.intercept, first, classes, 0.0)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            soon = np.int64(feature(rows, min(k + _SOON, last))) * classes + first
            prefetch_run(table.values, soon, soon + WIDTH)
            start = np.int64(feature(rows, k)) * classes + first
            if start + WIDTH <= size:
                weights = load_full(table.values, start)
            else:
                weights = load_run(table.values, start, size, 0.0)
            total += like(total, weights) * value(rows, k)
        store_run(out, first, classes, total)


@helper
def _sparse_scores(rows: Rows, i: int, table: WeightTable, out: np.ndarray) -> None:
    """The features that have full rows are listed in the row's own part of the room."""
    room, last = table.room, np.uint64(len(rows.indices) - 1)
    one, two = np.uint64(1), np.uint64(2)
    for c in range(len(out)):
        out[c] = table.intercept[c]
    start = listed = np.uint64(rows.indptr[i])
    for k in range(start, np.uint64(rows.indptr[i + 1])):
        prefetch(table.spans, two * feature(rows, min(k + _LATER, last)))
        soon = two * feature(rows, min(k + _SOON, last))
        ahead = table.spans[soon] * (table.spans[soon + one] >= 0)
        prefetch(table.classes, ahead)
        prefetch(table.values, ahead)
        j, x = two * feature(rows, k), np.float64(value(rows, k))
        first, stop = table.spans[j], table.spans[j + one]
        if stop < 0:
            room.indices[listed], room.values[listed], listed = first, x, listed + one
        else:
            for at in range(np.uint64(first), np.uint64(stop)):
                out[np.uint64(table.classes[at])] += table.values[at] * x
    for block in range(0, len(out) * (listed > start), WIDTH):
        total = load_run(out, block, len(out), 0.0)
        for k in range(start, listed):
            total += from_high_bits(load_full(table.full, room.indices[k] + block)) * room.values[k]
        store_run(out, block, len(out), total)


@Tasks
def score(chunk: int, rows: Rows, chunks: np.ndarray, table: WeightTable, out: np.ndarray) -> None:
    for i in range(chunks[chunk], chunks[chunk + 1]):
        z = out[i]
        if len(table.spans):
            _sparse_scores(rows, i, table, z)
        elif len(z) == 1:
            ahead = window_ahead(rows, i, table.values)
            z[0] = lane_sum(dot(rows, i, table.values, zeros(z), ahead)) + table.intercept[0]
            add_nothing(rows, table.values, after_dot(rows, i, ahead))
        else:
            _dense_scores(rows, i, table, z)


@kernel
def bend(logits: np.ndarray, knee: float, slopes: tuple[float, float, float, float]) -> None:
    """`model.decision.PiecewiseLinear`, in place."""
    low, middle, high, level = slopes
    for k in range(0, len(logits), WIDTH):
        z = load_run(logits, k, len(logits), 0.0)
        bent = minimum(z - knee, 0) * low + maximum(minimum(z, 0), knee) * middle
        store_run(logits, k, len(logits), bent + maximum(z, 0) * high + level)


class Link(NamedTuple):
    """SIGMOID is σ(scale·z + shift), SOFTMAX is softmax(scale·z), and NORMALISED_SIGMOID is
    softmax(scale·ln σ(z)), which at a scale of 1 is σ(z) / Σ σ(z)."""

    kind: int
    scale: float
    shift: float
    logarithm: int


@helper
def _sigmoids(z: np.ndarray, link: Link) -> None:
    for k in range(0, len(z), WIDTH):
        logit = load_run(z, k, len(z), 0.0) * link.scale + link.shift
        store_run(z, k, len(z), log_sigmoid(logit) if link.logarithm else sigmoid(logit))


@helper
def _largest(z: np.ndarray) -> float:
    top = load_run(z, 0, len(z), -np.inf)
    for k in range(WIDTH, len(z), WIDTH):
        top = maximum(top, load_run(z, k, len(z), -np.inf))
    return lane_max(top)


@helper
def _normalise(z: np.ndarray, link: Link) -> None:
    top, total = _largest(z), load_run(z, 0, 0, 0.0)
    # The plain quotient needs no logarithm and half the exponentials.
    plain = link.kind == NORMALISED_SIGMOID and link.scale == 1 and not link.logarithm
    plain = plain and top > _LEAST_PLAIN_SCORE
    if link.kind == NORMALISED_SIGMOID and not plain:
        _sigmoids(z, Link(SIGMOID, 1.0, 0.0, 1))
        top = _largest(z)
    for k in range(0, len(z), WIDTH):
        scores = load_run(z, k, len(z), -np.inf)
        logit = (scores - top) * link.scale
        share = sigmoid(scores) if plain else exp(logit)
        store_run(z, k, len(z), logit if link.logarithm else share)
        total += share
    total = like(total, lane_sum(total))
    normaliser = log(total) if link.logarithm else total
    for k in range(0, len(z), WIDTH):
        kept = load_run(z, k, len(z), 0.0)
        store_run(z, k, len(z), kept - normaliser if link.logarithm else minimum(kept / total, 1))


@Tasks
def apply_link(chunk: int, chunks: int, link: Link, scores: np.ndarray, classes: int) -> None:
    """Turn a chunk of the flat `scores` into probabilities, in place. Each row has `classes`."""
    rows = len(scores) // classes
    ours = scores[rows * chunk // chunks * classes : rows * (chunk + 1) // chunks * classes]
    if link.kind == SIGMOID:
        _sigmoids(ours, link)
    else:
        for start in range(0, len(ours), classes):
            _normalise(ours[start : start + classes], link)


@helper
def _is_worse(scores: np.ndarray, a: int, b: int) -> bool:
    return (scores[a] < scores[b]) | ((scores[a] == scores[b]) & (a > b))


@helper
def _sink(scores: np.ndarray, heap: np.ndarray, at: int, place: int) -> None:
    """Put `place` at `at` or under it, in a heap that has its worst on top."""
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        child += _is_worse(scores, heap[min(child + 1, len(heap) - 1)], heap[child])
        if not _is_worse(scores, heap[child], place):
            break
        heap[at], at = heap[child], child
    heap[at] = place


@kernel
def best_places(scores: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with each row's best places, best first. Of equal scores, the earlier wins."""
    count, width = out.shape[1], scores.shape[1]
    for i in range(len(scores)):
        row, heap = scores[i], out[i]
        for k in range(count - 1, -1, -1):
            _sink(row, heap, k, k)
        for start in range(count, width, WIDTH):
            better = bits_of(load_run(row, start, width, -np.inf) > row[heap[0]])
            while better:
                place = start + lowest_bit(better)
                if row[place] > row[heap[0]]:
                    _sink(row, heap, 0, place)
                better &= better - 1
        for last in range(count - 1, 0, -1):
            worst = heap[0]
            _sink(row, heap[:last], 0, heap[last])
            heap[last] = worst
