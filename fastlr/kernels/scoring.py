"""Scores w·x + b from a table of weights. Tables are flat, row after row, with no padding."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.rows import dot, row_ahead
from fastlr.kernels.simd.access import load_run, store_run, zeros
from fastlr.kernels.simd.lanes import WIDTH, lane_sum, like
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows, read_only

_NOTHING = read_only(np.zeros(0, np.int32))


class Table(NamedTuple):
    """A (features, classes) table: dense if `indptr` is empty, else CSR."""

    indptr: np.ndarray
    classes: np.ndarray
    values: np.ndarray
    intercept: np.ndarray  # float64

    @staticmethod
    def dense(weights: np.ndarray, intercept: np.ndarray) -> "Table":
        return Table(_NOTHING, _NOTHING, read_only(weights.reshape(-1)), intercept)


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


@Tasks
def score(chunk: int, rows: Rows, chunks: np.ndarray, table: Table, out: np.ndarray) -> None:
    for i in range(chunks[chunk], chunks[chunk + 1]):
        z = out[i]
        if len(table.indptr):
            _sparse_scores(rows, i, table, z)
        elif len(z) == 1:
            ahead = row_ahead(rows, i + 1, table.values)
            z[0] = lane_sum(dot(rows, i, table.values, zeros(z), ahead)) + table.intercept[0]
        else:
            _dense_scores(rows, i, table, z)
