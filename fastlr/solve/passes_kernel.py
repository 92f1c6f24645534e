"""The loss, its gradient and its Hessian at fixed weights, and the dual objective, in float64.

    fun = Σ cᵢ·loss(xᵢ·w + b)        neg_grad = Σ cᵢ·yᵢ·αᵢ·(xᵢ, 1)

The duals α are SDCA's if they are given, and `neg_grad` is then the v(α) of Shalev-Shwartz and
Zhang. Otherwise they are the model's own probabilities of the wrong side, which makes it minus the
gradient of `fun`. A task is one chunk of rows for one block, or for all blocks under softmax.

As in LIBLINEAR (Lin, Weng and Keerthi 2008), the Hessian Xᵀ·D·X is not formed: the curvatures D
are found once for each step, and `Hv` then takes one pass over the rows.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.loss import binary_entropy, exp, log, logistic_loss, sigmoid, softmax
from fastlr.kernels.rows import (
    Targets,
    add_at,
    add_nothing,
    add_row,
    after_dot,
    feature,
    row_ahead,
    row_cost,
    row_doubt,
    score,
    value,
    window_ahead,
)
from fastlr.kernels.simd import lane_sum, like, load, mask_of, maximum, store, where, zeros
from fastlr.runtime.tasks import Tasks

_FLATTEST = 1e-14  # keeps a Newton step finite where every probability is 0 or 1


class Point(NamedTuple):
    weights: np.ndarray  # (blocks, features + 1) lanes
    duals: np.ndarray  # (blocks, rows) lanes, or no rows
    shrink: np.ndarray  # like `dual_sums`: what the duals of each group of rows are multiplied by
    with_entropy: int
    split: int  # with `duals` only: one task takes `fun`, and the next all the rest


class Sums(NamedTuple):
    """Sums over rows, with a leading axis of chunks. Groups are classes, or signs of yᵢ·αᵢ."""

    fun: np.ndarray  # (blocks,) lanes
    entropy: np.ndarray  # Σ cᵢ·entropy(αᵢ)
    dual_sums: np.ndarray  # (groups, blocks) lanes: Σ cᵢ·αᵢ over the rows of a group
    neg_grad: np.ndarray  # (blocks, features + 1) lanes, or no features


@Tasks
def logistic(
    task: int, rows: Rows, targets: Targets, chunks: np.ndarray, point: Point, sums: Sums
) -> None:
    """loss = logistic_loss(yᵢ·z, doubt), and αᵢ = σ(−yᵢ·z) − doubt."""
    side, task = divmod(task, len(point.weights) * (len(chunks) - 1))
    chunk, block = divmod(task, len(point.weights))
    weights, duals, neg_grad = point.weights[block], point.duals[block], sums.neg_grad[chunk, block]
    loss = entropy = positives = negatives = margin = zero = zeros(neg_grad)
    shrink_negative, shrink_positive = load(point.shrink[0], block), load(point.shrink[1], block)
    for i in range(chunks[chunk], chunks[chunk + 1]):
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        positive, doubt = mask_of(zero, targets.bits[block, i]), row_doubt(targets.doubts, i)
        if side == 0:
            ahead = window_ahead(rows, i, weights)
            z = score(rows, i, weights, zero, ahead)
            add_nothing(rows, weights, after_dot(rows, i, ahead))
            margin = where(positive, z, -z)
            loss += logistic_loss(margin, doubt) * cost
        if side < point.split:
            continue
        dual = like(zero, load(duals, i)) if len(duals) else sigmoid(-margin) - doubt
        pulls_up = where(positive, dual, -dual) > 0
        dual *= where(pulls_up, shrink_positive, shrink_negative)
        signed = where(positive, dual, -dual) * cost
        if len(neg_grad):
            add_row(rows, i, neg_grad, signed, signed, window_ahead(rows, i, neg_grad))
        positives += where(pulls_up, signed, 0)
        negatives -= where(pulls_up, 0, signed)
        if point.with_entropy:
            entropy += binary_entropy(dual + doubt) * cost
            if doubt:
                entropy -= binary_entropy(like(zero, doubt)) * cost
    if side == 0:
        store(sums.fun[chunk], block, loss)
    if side == point.split:
        store(sums.entropy[chunk], block, entropy)
        store(sums.dual_sums[chunk, 0], block, negatives)
        store(sums.dual_sums[chunk, 1], block, positives)


@Tasks
def multinomial(
    chunk: int,
    rows: Rows,
    targets: Targets,
    chunks: np.ndarray,
    point: Point,
    sums: Sums,
    labels: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """loss = ln Σₖ exp(zₖ) − z of the row's class, and αᵢₖ = softmax(z)ₖ for the other classes."""
    blocks = len(point.weights)
    q = scratch[chunk]
    loss = entropy = zero = zeros(q)
    for i in range(chunks[chunk], chunks[chunk + 1]):
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        own_score = wrong = zero
        ahead = row_ahead(rows, i + 1, point.weights[0])
        for k in range(blocks):
            store(q, k, score(rows, i, point.weights[k], zero, ahead))
            own_score += where(mask_of(zero, targets.bits[k, i]), load(q, k), 0)
        loss += where(mask_of(zero, 1), softmax(q, blocks) - lane_sum(own_score), 0) * cost
        for k in range(blocks):
            dual = like(zero, load(point.duals[k], i)) if point.duals.shape[1] else load(q, k)
            dual = where(mask_of(zero, targets.bits[k, i]), 0, dual)
            store(q, k, dual * load(point.shrink[labels[i]], k))
            wrong += load(q, k)
        wrong = like(zero, lane_sum(wrong))
        for k in range(blocks):
            own = mask_of(zero, targets.bits[k, i])
            dual = load(q, k)
            add_at(sums.dual_sums[chunk, labels[i]], k, dual * cost)
            signed = where(own, wrong, -dual) * cost
            if sums.neg_grad.shape[2]:
                add_row(rows, i, sums.neg_grad[chunk, k], signed, signed, ahead)
            if point.with_entropy:
                p = where(own, abs(1 - wrong), dual)
                entropy -= p * log(p) * cost
    store(sums.fun[chunk], 0, loss)
    store(sums.entropy[chunk], 0, entropy)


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
                    add_at(out, feature(rows, j), slope * value(rows, j) * value(rows, j))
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
            line = total[feature(rows, a)]
            scaled = D[i] * value(rows, a)
            b = np.uint64(a)
            while b < stop:
                line[feature(rows, b)] += scaled * value(rows, b)
                b += np.uint64(1)
            line[last] += scaled
        total[last, last] += D[i]
