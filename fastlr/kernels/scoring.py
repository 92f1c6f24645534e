"""Scores w·x + b, their probabilities, and each row's best classes.

Tables of weights are flat, row after row, with no padding. Probabilities are finite at any margin.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import exp, log, log_sigmoid, sigmoid
from fastlr.kernels.rows import dot, row_ahead
from fastlr.kernels.simd import (
    WIDTH,
    bits_of,
    lane_max,
    lane_sum,
    like,
    load_run,
    lowest_bit,
    maximum,
    minimum,
    store_run,
    zeros,
)
from fastlr.runtime.jit import helper, kernel
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows, read_only

_NOTHING = read_only(np.zeros(0, np.int32))

SIGMOID, SOFTMAX, NORMALISED_SIGMOID = range(3)

_LEAST_PLAIN_SCORE = -30.0  # if a row's best score is above this, its sigmoids cannot all vanish


class WeightTable(NamedTuple):
    """A (features, classes) table: dense if `indptr` is empty, else CSR."""

    indptr: np.ndarray
    classes: np.ndarray
    values: np.ndarray
    intercept: np.ndarray  # float64

    @staticmethod
    def dense(weights: np.ndarray, intercept: np.ndarray) -> "WeightTable":
        return WeightTable(_NOTHING, _NOTHING, read_only(weights.reshape(-1)), intercept)


@helper
def _dense_scores(rows: Rows, i: int, table: WeightTable, out: np.ndarray) -> None:
    classes = len(out)
    for first in range(0, classes, WIDTH):
        total = load_run(table.intercept, first, classes, 0.0)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            start = np.int64(rows.indices[k]) * classes
            weights = load_run(table.values, start + first, start + classes, 0.0)
            total += like(total, weights) * rows.values[k]
        store_run(out, first, classes, total)


@helper
def _sparse_scores(rows: Rows, i: int, table: WeightTable, out: np.ndarray) -> None:
    for c in range(len(out)):
        out[c] = table.intercept[c]
    for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
        j, x = np.int64(rows.indices[k]), np.float64(rows.values[k])
        for at in range(np.uint64(table.indptr[j]), np.uint64(table.indptr[j + 1])):
            out[table.classes[at]] += table.values[at] * x


@Tasks
def score(chunk: int, rows: Rows, chunks: np.ndarray, table: WeightTable, out: np.ndarray) -> None:
    for i in range(chunks[chunk], chunks[chunk + 1]):
        z = out[i]
        if len(table.indptr):
            _sparse_scores(rows, i, table, z)
        elif len(z) == 1:
            ahead = row_ahead(rows, i + 1, table.values)
            z[0] = lane_sum(dot(rows, i, table.values, zeros(z), ahead)) + table.intercept[0]
        else:
            _dense_scores(rows, i, table, z)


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
