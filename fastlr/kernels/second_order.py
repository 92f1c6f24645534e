"""Second derivatives of the loss, for Newton's method. Tasks are as in `objective`.

As in LIBLINEAR (Lin, Weng and Keerthi 2008), the Hessian Xᵀ·D·X is not formed: the curvatures D
are found once for each step, and `Hv` then takes one pass over the rows.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import softmax
from fastlr.kernels.rows import Targets, add_at, add_row, row_ahead, row_cost, score
from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.elementary import exp
from fastlr.kernels.simd.lanes import lane_sum, maximum
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

_FLATTEST = 1e-14  # keeps a Newton step finite where every probability is 0 or 1


class Pass(NamedTuple):
    chunks: np.ndarray
    is_softmax: int
    curvature: np.ndarray  # (blocks, rows) lanes: p·(1 − p), or p under softmax
    scratch: np.ndarray  # (tasks, at least the blocks of a task) lanes


@Tasks
def curvature(
    task: int, rows: Rows, targets: Targets, at: Pass, weights: np.ndarray, diagonal: np.ndarray
) -> None:
    """Fill `at.curvature` and, if it has any features, add up the Hessian's diagonal."""
    chunk, first = divmod(task, len(weights))
    span = len(weights) if at.is_softmax else 1
    scores = at.scratch[task]
    zero = zeros(scores)
    for i in range(at.chunks[chunk], at.chunks[chunk + 1]):
        cost, ahead = row_cost(targets, i), row_ahead(rows, i + 1, weights[first])
        for k in range(span):
            store(scores, k, score(rows, i, weights[first + k], zero, ahead))
        if at.is_softmax:
            softmax(scores, span)
        for k in range(span):
            if at.is_softmax:
                kept = load(scores, k)
                slope = maximum(kept * (1 - kept), _FLATTEST)
            else:
                small = exp(-abs(load(scores, k)))
                kept = slope = maximum(small / ((1 + small) * (1 + small)), _FLATTEST)
            store(at.curvature[first + k], i, kept)
            out = diagonal[chunk, first + k]
            if len(out):
                slope *= cost
                for j in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
                    add_at(out, rows.indices[j], slope * rows.values[j] * rows.values[j])
                add_at(out, len(out) - 1, slope)


@Tasks
def Hv(task: int, rows: Rows, targets: Targets, at: Pass, v: np.ndarray, out: np.ndarray) -> None:
    """out += Xᵀ·D·X·v. Under softmax a row's D is diag(p) − p·pᵀ."""
    chunk, first = divmod(task, len(v))
    span = len(v) if at.is_softmax else 1
    scores = at.scratch[task]
    zero = zeros(scores)
    for i in range(at.chunks[chunk], at.chunks[chunk + 1]):
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        expected, ahead = zero, row_ahead(rows, i + 1, v[first])
        for k in range(span):
            z = score(rows, i, v[first + k], zero, ahead)
            store(scores, k, z)
            expected += z * load(at.curvature[first + k], i)
        centre = lane_sum(expected) if at.is_softmax else 0.0
        for k in range(span):
            step = (load(scores, k) - centre) * (load(at.curvature[first + k], i) * cost)
            add_row(rows, i, out[chunk, first + k], step, step, ahead)


@Tasks
def gram(chunk: int, rows: Rows, chunks: np.ndarray, D: np.ndarray, out: np.ndarray) -> None:
    """Add up Σ Dᵢ·(xᵢ, 1)(xᵢ, 1)ᵀ, each pair of features on one side of the diagonal."""
    total = out[chunk]
    last = len(total) - 1
    for i in range(chunks[chunk], chunks[chunk + 1]):
        start, stop = np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])
        for a in range(start, stop):
            line = total[rows.indices[a]]
            scaled = D[i] * rows.values[a]
            b = np.uint64(a)
            while b < stop:
                line[rows.indices[b]] += scaled * rows.values[b]
                b += np.uint64(1)
            line[last] += scaled
        total[last, last] += D[i]
