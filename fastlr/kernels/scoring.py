"""Scores, probabilities and best classes. Tables are flat, row after row, with no padding."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from fastlr.kernels.loss import sigmoid
from fastlr.kernels.rows import Rows, dot
from fastlr.kernels.simd.access import load_run, store_run, zeros
from fastlr.kernels.simd.elementary import exp
from fastlr.kernels.simd.lanes import WIDTH, lane_max, lane_sum, like, maximum, minimum, where
from fastlr.runtime.jit import helper, kernel, parallel
from fastlr.runtime.tasks import Tasks, address_of

SCORES, SIGMOID, NORMALISED_SIGMOID, SOFTMAX = range(4)


class Table(NamedTuple):
    """A (features, classes) table: dense if `indptr` is empty, else CSR."""

    indptr: np.ndarray
    classes: np.ndarray
    values: np.ndarray
    intercept: np.ndarray  # float64


@helper
def _dense_scores(rows: Rows, i: int, table: Table, out: np.ndarray) -> None:
    classes = len(out)
    for first in range(0, classes, WIDTH):
        total = load_run(table.intercept, first, classes, 0.0)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            start = np.int64(rows.indices[k]) * classes
            weights = load_run(table.values, start + first, start + classes, 0.0)
            total += like(total, weights) * rows.values[k]
        store_run(out, first, classes, total)


@helper
def _sparse_scores(rows: Rows, i: int, table: Table, out: np.ndarray) -> None:
    for c in range(len(out)):
        out[c] = table.intercept[c]
    for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
        j, x = np.int64(rows.indices[k]), np.float64(rows.values[k])
        for at in range(np.uint64(table.indptr[j]), np.uint64(table.indptr[j + 1])):
            out[table.classes[at]] += table.values[at] * x


@helper
def _normalise(z: np.ndarray, link: int) -> None:
    """Under one-vs-all, σ(z) = e^min(z, 0) / (1 + e^−|z|), so the largest exponent cancels too."""
    top = load_run(z, 0, len(z), -np.inf)
    for first in range(WIDTH, len(z), WIDTH):
        top = maximum(top, load_run(z, first, len(z), -np.inf))
    shift = lane_max(top) if link == SOFTMAX else min(lane_max(top), 0.0)
    total = like(top, 0.0)
    for first in range(0, len(z), WIDTH):
        scores = load_run(z, first, len(z), -np.inf)
        if link == SOFTMAX:
            weight = exp(scores - shift)
        elif shift == 0:
            weight = sigmoid(scores)
        else:
            weight = exp(minimum(scores, 0) - shift)
            weight = where(weight > 0, weight / (1 + weight * exp(like(top, shift))), 0)
        store_run(z, first, len(z), weight)
        total += weight
    for first in range(0, len(z), WIDTH):
        store_run(z, first, len(z), minimum(load_run(z, first, len(z), 0.0) / lane_sum(total), 1))


@kernel
def _predict(
    chunk: int, rows: Rows, chunks: np.ndarray, table: Table, link: int, out: np.ndarray
) -> None:
    for i in range(chunks[chunk], chunks[chunk + 1]):
        z = out[i]
        if len(table.indptr):
            _sparse_scores(rows, i, table, z)
        elif len(z) == 1:
            z[0] = lane_sum(dot(rows, i, table.values, zeros(z))) + table.intercept[0]
        else:
            _dense_scores(rows, i, table, z)
        if link == SIGMOID:
            for first in range(0, len(z), WIDTH):
                store_run(z, first, len(z), sigmoid(load_run(z, first, len(z), 0.0)))
        elif link != SCORES:
            _normalise(z, link)


@parallel
def _predict_all(chunks: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(chunks)):
        _predict(chunks[k], *shared[0])


predict = Tasks(_predict, _predict_all)
