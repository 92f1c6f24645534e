"""The loss at fixed weights, and the dual objective's terms at a dual point, in float64.

The dual point is SDCA's if one is given, and otherwise the model's own probabilities, in which
case `pull` is minus the gradient of the loss. A task is one chunk of rows for one block, or for
all blocks under softmax.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from fastlr.kernels.loss import binary_entropy, log_sigmoid, sigmoid, softmax
from fastlr.kernels.rows import Rows, Targets, add_at, add_row, score
from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.elementary import log
from fastlr.kernels.simd.lanes import lane_sum, like, mask_of, where
from fastlr.runtime.jit import kernel, parallel
from fastlr.runtime.tasks import Tasks, address_of


class Point(NamedTuple):
    weights: np.ndarray  # (blocks, features + 1) lanes
    duals: np.ndarray  # (blocks, rows) lanes, or no rows
    shrink: np.ndarray  # like `flow`: what the duals of each group of rows are multiplied by
    with_entropy: int


class Sums(NamedTuple):
    """Each has a leading axis of chunks. A row's group is its class, or its one-vs-all side."""

    loss: np.ndarray  # (blocks,) lanes
    entropy: np.ndarray
    flow: np.ndarray  # (groups, blocks) lanes: Σ cᵢ·dualᵢ over the rows of a group
    pull: np.ndarray  # (blocks, features + 1) lanes: Σ cᵢ·(±dualᵢ)·(xᵢ, 1); or no features


@kernel
def _logistic(
    task: int, rows: Rows, targets: Targets, chunks: np.ndarray, point: Point, sums: Sums
) -> None:
    chunk, block = divmod(task, len(point.weights))
    weights, duals, pull = point.weights[block], point.duals[block], sums.pull[chunk, block]
    loss = entropy = positives = negatives = zero = zeros(pull)
    shrink_negative, shrink_positive = load(point.shrink[0], block), load(point.shrink[1], block)
    for i in range(chunks[chunk], chunks[chunk + 1]):
        cost = targets.cost * targets.weights[i]
        if cost == 0:
            continue
        positive = mask_of(zero, targets.bits[block, i])
        z = score(rows, i, weights, zero)
        margin = where(positive, z, -z)
        dual = like(zero, load(duals, i)) if len(duals) else sigmoid(-margin)
        dual *= where(positive, shrink_positive, shrink_negative)
        mass = dual * cost
        signed = where(positive, mass, -mass)
        if len(pull):
            add_row(rows, i, pull, signed, signed)
        positives += where(positive, mass, 0)
        negatives += where(positive, 0, mass)
        loss -= log_sigmoid(margin) * cost
        if point.with_entropy:
            entropy += binary_entropy(dual) * cost
    store(sums.loss[chunk], block, loss)
    store(sums.entropy[chunk], block, entropy)
    store(sums.flow[chunk, 0], block, negatives)
    store(sums.flow[chunk, 1], block, positives)


@parallel
def _logistics(tasks: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(tasks)):
        _logistic(tasks[k], *shared[0])


logistic = Tasks(_logistic, _logistics)


@kernel
def _multinomial(
    chunk: int,
    rows: Rows,
    targets: Targets,
    chunks: np.ndarray,
    point: Point,
    sums: Sums,
    labels: np.ndarray,
    scratch: np.ndarray,
) -> None:
    blocks = len(point.weights)
    q = scratch[chunk]
    loss = entropy = zero = zeros(q)
    for i in range(chunks[chunk], chunks[chunk + 1]):
        cost = targets.cost * targets.weights[i]
        if cost == 0:
            continue
        own_score = wrong = zero
        for k in range(blocks):
            store(q, k, score(rows, i, point.weights[k], zero))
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
            add_at(sums.flow[chunk, labels[i]], k, dual * cost)
            signed = where(own, wrong, -dual) * cost
            if sums.pull.shape[2]:
                add_row(rows, i, sums.pull[chunk, k], signed, signed)
            if point.with_entropy:
                p = where(own, abs(1 - wrong), dual)
                entropy -= p * log(p) * cost
    store(sums.loss[chunk], 0, loss)
    store(sums.entropy[chunk], 0, entropy)


@parallel
def _multinomials(chunks: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(chunks)):
        _multinomial(chunks[k], *shared[0])


multinomial = Tasks(_multinomial, _multinomials)
