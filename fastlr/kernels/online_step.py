"""Online logistic regression by a diagonal Laplace approximation (Chapelle and Li 2011).

Each weight wⱼ has a precision hⱼ: that of the prior, plus the curvature of the rows so far. For a
row with a label y of 0 or 1 and a sample weight s,

    z = w·x      v = Σ xⱼ² / hⱼ      a = z + s·v·(y − σ(a))
    wⱼ += s·(y − σ(a)) · xⱼ / hⱼ      hⱼ += s·σ(a)·(1 − σ(a)) · xⱼ²

The new w minimises the row's loss plus ½ Σ hⱼ·Δwⱼ², so there is no step size.

The intercept is a weight whose prior loosens as the row's features become known. While they tell
little, as in the first texts, a free intercept would drown them in the chance of the first labels.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.loss import log, log_sigmoid, sigmoid
from fastlr.kernels.rows import add_at, prefetch_run
from fastlr.kernels.simd import (
    Lanes,
    any_lane,
    item_bits,
    like,
    load,
    mask_of,
    maximum,
    minimum,
    prefetch,
    store,
    where,
    zeros,
)
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

_MOST_NEWTON_STEPS = 50
_STIFF, _STIFFEST = 1e4, 1e24  # past the second, σ(a) would vanish in float32
_FAR = 100.0  # a margin that no step needs to pass
_TINY, _LOOSEST = 1e-30, 1e-3
_ROWS_AHEAD, _SCALARS_AHEAD = 3, 8


class Posterior(NamedTuple):
    # (blocks, 2 · slots) lanes: each weight, and next to it its curvature.
    table: np.ndarray
    precision: float  # of the prior: 1 / C
    intercept: int  # its slot
    intercept_precision: float  # of its prior, beside features that are all new


class Visit(NamedTuple):
    order: np.ndarray  # of the rows
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the class in lane k
    sample_weight: np.ndarray
    # (blocks, rows) lanes, or no rows: z, and the length of the step, s·|y − σ(a)|.
    scores: np.ndarray
    steps: np.ndarray


@helper
def _wrong_after(margin: Lanes, stiffness: Lanes, close: float) -> Lanes:
    """σ(t), the wrong side's probability after the step, where t + margin + stiffness·σ(t) = 0.

    The left side is convex below 0 and concave above, so Newton's method converges as long as no
    step crosses 0. On the convex side it gains only 1 a step, so a stiff row starts near its root.
    """
    logit = -margin
    if any_lane(stiffness > _STIFF):
        above_root = log(2 * (abs(margin) + _FAR) / maximum(stiffness, 1))
        logit = where(above_root < 0, minimum(logit, above_root), logit)
    p = sigmoid(logit)
    for _ in range(_MOST_NEWTON_STEPS):
        slope = p * (1 - p)
        step = (-stiffness * p - logit - margin) / (1 + stiffness * slope)
        if not any_lane(abs(step) > close):
            return p + slope * step
        moved = logit + step
        logit = where(moved * logit < 0, 0, moved)
        p = sigmoid(logit)
    return p


@helper
def _intercept_prior(posterior: Posterior, v: Lanes, norm: Lanes) -> Lanes:
    """`v` is without the intercept, and `norm` is ‖x‖²."""
    left = minimum(v * posterior.precision / maximum(norm, _TINY), 1)  # of the prior's variance
    return (left * left + _LOOSEST) * posterior.intercept_precision


@helper
def _fetch(table: np.ndarray, slot: int) -> None:
    prefetch(table, 2 * np.int64(slot))
    if table.ndim > 1:
        prefetch(table, 2 * np.int64(slot) + 1)


@helper
def _look_ahead(rows: Rows, visit: Visit, block: int, position: int) -> int:
    """Prefetch for later rows. Returns where the next one's entries start."""
    order, last = visit.order, len(visit.order) - 1
    near, far = (
        order[min(position + _ROWS_AHEAD, last)],
        order[min(position + _SCALARS_AHEAD, last)],
    )
    prefetch(rows.indptr, far)
    prefetch(visit.sample_weight, far)
    prefetch(visit.bits[block], far)
    prefetch_run(rows.indices, rows.indptr[near], rows.indptr[near + 1])
    prefetch_run(rows.values, rows.indptr[near], rows.indptr[near + 1])
    return rows.indptr[order[min(position + 1, last)]]


@helper
def _move(table: np.ndarray, slot: int, x: float, prior: Any, step: Lanes, curve: Lanes) -> None:
    at = 2 * np.int64(slot)
    weight, curvature = load(table, at), load(table, at + 1)
    store(table, at, weight + step * x / (curvature + prior))
    store(table, at + 1, curvature + curve * x * x)


@Tasks
def learn(block: int, rows: Rows, visit: Visit, posterior: Posterior, losses: np.ndarray) -> None:
    """Take a step for each row. `losses` gets the sum of their cross-entropies before it."""
    table, prior, intercept = posterior.table[block], posterior.precision, posterior.intercept
    zero, loss, end = zeros(table), zeros(losses), np.uint64(len(rows.indices) - 1)
    close = 1e-2 if item_bits(table) == 32 else 1e-5  # the error is its square
    for position in range(len(visit.order)):
        i, following = visit.order[position], np.uint64(_look_ahead(rows, visit, block, position))
        start, stop = np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])
        z, v, norm = load(table, 2 * intercept), zero, zero
        for k in range(start, stop):
            _fetch(table, rows.indices[min(following + (k - start), end)])
            at, x = 2 * np.int64(rows.indices[k]), like(zero, rows.values[k])
            z += load(table, at) * x
            v += x * x / (load(table, at + 1) + prior)
            norm += x * x
        intercept_prior = _intercept_prior(posterior, v, norm)
        v += 1 / (load(table, 2 * intercept + 1) + intercept_prior)
        positive, s = mask_of(zero, visit.bits[block, i]), visit.sample_weight[i]
        margin = where(positive, z, -z)
        wrong = _wrong_after(margin, minimum(v * s, _STIFFEST), close)
        length = minimum(wrong * s, (abs(margin) + _FAR) / v)
        step, curve = where(positive, length, -length), length * (1 - length / s)
        for k in range(start, stop):
            _move(table, rows.indices[k], rows.values[k], prior, step, curve)
        _move(table, intercept, 1.0, intercept_prior, step, curve)
        loss -= log_sigmoid(margin) * s
        if visit.steps.shape[1]:
            store(visit.scores[block], i, z)
            store(visit.steps[block], i, length)
    add_at(losses, block, loss)


@helper
def _move_back(
    table: np.ndarray, slot: int, x: Any, prior: Any, step: Lanes, curve: Lanes
) -> Lanes:
    """Returns the precision as it was before the step."""
    at = 2 * np.int64(slot)
    curvature = maximum(load(table, at + 1) - curve * x * x, 0)
    store(table, at, load(table, at) - step * x / (curvature + prior))
    store(table, at + 1, curvature)
    return curvature + prior


@Tasks
def unlearn(block: int, rows: Rows, visit: Visit, posterior: Posterior) -> None:
    """Take back the steps that `learn` recorded, from the last to the first."""
    table, prior, intercept = posterior.table[block], posterior.precision, posterior.intercept
    for position in range(len(visit.order) - 1, -1, -1):
        i = visit.order[position]
        length = load(visit.steps[block], i)
        step = where(mask_of(length, visit.bits[block, i]), length, -length)
        curve = length * (1 - length / visit.sample_weight[i])
        v = norm = zeros(table)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            x = like(v, rows.values[k])
            v += x * x / _move_back(table, rows.indices[k], x, prior, step, curve)
            norm += x * x
        _move_back(table, intercept, 1.0, _intercept_prior(posterior, v, norm), step, curve)
