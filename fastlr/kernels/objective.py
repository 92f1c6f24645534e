"""`fun` and `grad` at fixed weights, and the dual objective's terms at a dual point, in float64.

    fun = Σ cᵢ·loss(xᵢ·w + b)        neg_grad = Σ cᵢ·yᵢ·αᵢ·(xᵢ, 1)

The duals α are SDCA's if they are given, and `neg_grad` is then the v(α) of Shalev-Shwartz and
Zhang. Otherwise they are the model's own probabilities of the wrong side, which makes it minus the
gradient of `fun`. A task is one chunk of rows for one block, or for all blocks under softmax.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import binary_entropy, log_sigmoid, sigmoid, softmax
from fastlr.kernels.rows import Targets, add_at, add_row, row_ahead, row_cost, score
from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.elementary import log
from fastlr.kernels.simd.lanes import lane_sum, like, mask_of, where
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows


class Point(NamedTuple):
    weights: np.ndarray  # (blocks, features + 1) lanes
    duals: np.ndarray  # (blocks, rows) lanes, or no rows
    shrink: np.ndarray  # like `dual_sums`: what the duals of each group of rows are multiplied by
    with_entropy: int
    split: int  # with `duals` only: one task takes `fun`, and the next all the rest


class Sums(NamedTuple):
    """Each has a leading axis of chunks. A row's group is its class, or its one-vs-all side."""

    fun: np.ndarray  # (blocks,) lanes
    entropy: np.ndarray  # Σ cᵢ·entropy(αᵢ)
    dual_sums: np.ndarray  # (groups, blocks) lanes: Σ cᵢ·αᵢ over the rows of a group
    neg_grad: np.ndarray  # (blocks, features + 1) lanes, or no features


@Tasks
def logistic(
    task: int, rows: Rows, targets: Targets, chunks: np.ndarray, point: Point, sums: Sums
) -> None:
    """loss = −ln σ(yᵢ·z), and αᵢ = σ(−yᵢ·z)."""
    side, task = divmod(task, len(point.weights) * (len(chunks) - 1))
    chunk, block = divmod(task, len(point.weights))
    weights, duals, neg_grad = point.weights[block], point.duals[block], sums.neg_grad[chunk, block]
    loss = entropy = positives = negatives = margin = zero = zeros(neg_grad)
    shrink_negative, shrink_positive = load(point.shrink[0], block), load(point.shrink[1], block)
    for i in range(chunks[chunk], chunks[chunk + 1]):
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        positive = mask_of(zero, targets.bits[block, i])
        if side == 0:
            z = score(rows, i, weights, zero, row_ahead(rows, i + 1, weights))
            margin = where(positive, z, -z)
            loss -= log_sigmoid(margin) * cost
        if side < point.split:
            continue
        dual = like(zero, load(duals, i)) if len(duals) else sigmoid(-margin)
        dual *= where(positive, shrink_positive, shrink_negative)
        mass = dual * cost
        signed = where(positive, mass, -mass)
        if len(neg_grad):
            add_row(rows, i, neg_grad, signed, signed, row_ahead(rows, i + 1, neg_grad))
        positives += where(positive, mass, 0)
        negatives += where(positive, 0, mass)
        if point.with_entropy:
            entropy += binary_entropy(dual) * cost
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
