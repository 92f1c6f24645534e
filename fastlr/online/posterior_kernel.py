"""Online logistic regression by a diagonal Laplace approximation (Chapelle and Li 2011).

Each weight wⱼ has a precision hⱼ: that of the prior, plus the curvature of the rows so far. For a
row with a label y from 0 to 1 and a sample weight s,

    z = w·x      v = Σ xⱼ² / hⱼ      a = z + s·v·(y − σ(a))
    wⱼ += s·(y − σ(a)) · xⱼ / hⱼ      hⱼ += s·σ(a)·(1 − σ(a)) · xⱼ²

The new w minimises the row's loss plus ½ Σ hⱼ·Δwⱼ², so there is no step size.

The intercept is a weight whose prior loosens as the row's features become known. While they tell
little, as in the first texts, a free intercept would drown them in the chance of the first labels.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.loss import log, logistic_loss, sigmoid
from fastlr.kernels.rows import add_at, feature, row_doubt, value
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

_MOST_NEWTON_STEPS = 50
_STIFF, _STIFFEST = 1e4, 1e24  # past the second, σ(a) would vanish in float32
_FAR = 100.0  # a margin that no step needs to pass
_TINY, _LOOSEST = 1e-30, 1e-3
_AHEAD = np.uint64(48)  # nonzeros


class Posterior(NamedTuple):
    # (blocks, 2 · slots) lanes: each weight, and next to it its curvature.
    table: np.ndarray
    precision: float  # of the prior: 1 / C
    intercept: int  # its slot
    intercept_precision: float  # of its prior, beside features that are all new


class Targets(NamedTuple):
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the class in lane k
    sample_weight: np.ndarray
    doubts: np.ndarray


@helper
def _dual_after(margin: Lanes, doubt: float, stiffness: Lanes, close: float) -> Lanes:
    """σ(t) − doubt, where t + margin + stiffness·(σ(t) − doubt) = 0. σ(t) is the wrong side's
    probability after the step.

    The left side is convex below 0 and concave above, so Newton's method converges as long as no
    step crosses 0. On the convex side it gains only 1 a step, so a stiff row starts near its root.
    """
    logit = -margin
    if any_lane(stiffness > _STIFF) and not doubt:
        above_root = log(2 * (abs(margin) + _FAR) / maximum(stiffness, 1))
        logit = where(above_root < 0, minimum(logit, above_root), logit)
    p = sigmoid(logit)
    for _ in range(_MOST_NEWTON_STEPS):
        slope = p * (1 - p)
        step = (stiffness * (doubt - p) - logit - margin) / (1 + stiffness * slope)
        if not any_lane(abs(step) > close):
            dual = p + slope * step - doubt
            if doubt:  # that difference has few digits left in a stiff row
                dual = where(stiffness > 1, -(logit + step + margin) / stiffness, dual)
            return dual
        moved = logit + step
        logit = where(moved * logit < 0, 0, moved)
        p = sigmoid(logit)
    return p - doubt


@helper
def _intercept_prior(posterior: Posterior, v: Lanes, norm: Lanes) -> Lanes:
    """`v` is without the intercept, and `norm` is ‖x‖²."""
    left = minimum(v * posterior.precision / maximum(norm, _TINY), 1)  # of the prior's variance
    return (left * left + _LOOSEST) * posterior.intercept_precision


@helper
def _fetch(table: np.ndarray, slot: int) -> None:
    prefetch(table, 2 * np.int64(slot))
    if table.ndim == 2:  # narrower lanes share their cache line
        prefetch(table, 2 * np.int64(slot) + 1)


@helper
def _move(table: np.ndarray, slot: int, step: Lanes, curve: Lanes) -> None:
    add_at(table, 2 * np.int64(slot), step)
    add_at(table, 2 * np.int64(slot) + 1, curve)


@Tasks
def learn(
    block: int,
    rows: Rows,
    targets: Targets,
    posterior: Posterior,
    room: np.ndarray,
    losses: np.ndarray,
) -> None:
    """Take a step for each row in turn. `losses` gets the sum of their cross-entropies before it.
    `room` is (blocks, the longest row) lanes."""
    table, prior, intercept = posterior.table[block], posterior.precision, posterior.intercept
    zero, loss, end = zeros(table), zeros(losses), np.uint64(len(rows.indices) - 1)
    close, ratios = 1e-2 if item_bits(table) == 32 else 1e-5, room[block]  # the error is close²
    for i in range(len(targets.sample_weight)):
        start, stop = np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])
        z, v, norm = load(table, 2 * intercept), zero, zero
        for k in range(start, stop):
            _fetch(table, feature(rows, min(k + _AHEAD, end)))
            at, x = 2 * np.int64(feature(rows, k)), like(zero, value(rows, k))
            ratio = x / (load(table, at + 1) + prior)
            store(ratios, k - start, ratio)
            z += load(table, at) * x
            v += x * ratio
            norm += x * x
        own_ratio = 1 / (load(table, 2 * intercept + 1) + _intercept_prior(posterior, v, norm))
        v += own_ratio
        positive, s = mask_of(zero, targets.bits[block, i]), targets.sample_weight[i]
        margin, doubt = where(positive, z, -z), row_doubt(targets.doubts, i)
        dual = _dual_after(margin, doubt, minimum(v * s, _STIFFEST), close)
        length = minimum(dual * s, (abs(margin) + _FAR) / v)
        wrong = maximum(length + doubt * s, 0)  # times s
        step, curve = where(positive, length, -length), wrong * (1 - wrong / s)
        for k in range(start, stop):
            x = like(zero, value(rows, k))
            _move(table, feature(rows, k), step * load(ratios, k - start), curve * (x * x))
        _move(table, intercept, step * own_ratio, curve)
        loss += logistic_loss(margin, doubt) * s
    add_at(losses, block, loss)
