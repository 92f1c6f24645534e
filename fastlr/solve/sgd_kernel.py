"""Per-example SGD: w ← (1 − ηλ₂)·w + η·s·(y − p)·x, for logistic, softmax and perceptron loss.

What would touch every weight at every step is deferred: L2 decay and averaging as in Bottou
(2012), and L1 by the cumulative penalty of Tsuruoka, Tsujii and Ananiadou (2009).
"""

import math
from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.loss import logistic_loss, sigmoid, softmax
from fastlr.kernels.rows import (
    Ahead,
    Targets,
    add_at,
    add_row,
    after_dot,
    dot,
    feature,
    intercept,
    look_ahead,
    prefetch_targets,
    row_cost,
    row_doubt,
)
from fastlr.kernels.simd import (
    Lanes,
    any_lane,
    load,
    mask_of,
    maximum,
    minimum,
    store,
    where,
    zeros,
)
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks

LOGISTIC, SOFTMAX, PERCEPTRON = range(3)

# Averaging subtracts terms 1/scale times the size of the result, so it must fold sooner.
SMALLEST_SCALE = 1e-9
SMALLEST_AVERAGED_SCALE = 1e-2


class Rule(NamedTuple):
    """The loss, the penalties on the mean objective, and what `step_size` needs."""

    loss: int
    rate: float
    linear_decay: float
    root_decay: float
    intercept_rate: float  # relative to the step
    l2: float  # λ₂
    l1: float  # λ₁
    taper: float = 0.0  # this many steps before step `end` shrink linearly toward 0
    end: int = 0


class State(NamedTuple):
    """Each array has a leading axis of blocks. An unused one has no features."""

    weights: np.ndarray
    totals: np.ndarray  # the sum of all iterates
    shrunk: np.ndarray  # how far L1 has moved each weight
    owed: np.ndarray  # (blocks,): how far L1 could have moved a weight
    losses: np.ndarray
    scratch: np.ndarray  # (tasks, at least the blocks of a task) lanes


class _Deferred(NamedTuple):
    scale: float  # the true weights are this times the stored ones
    scale_sum: float  # the sum of all iterates is `totals + scale_sum · weights`
    owed: float  # as in `State`, for the stored weights


@helper
def step_size(rule: Rule, t: int) -> float:
    """η = rate / (1 + max(linear_decay · t, √(root_decay · t))), but for the taper."""
    eta = rule.rate / (1 + max(rule.linear_decay * t, math.sqrt(rule.root_decay * t)))
    if rule.end - t < rule.taper and rule.taper > 0:
        eta *= (rule.end - t) / rule.taper
    return eta


@helper
def _pay_l1(weights: np.ndarray, shrunk: np.ndarray, j: int, owed: float) -> None:
    """Move weight j toward 0 by what it still owes, and no further."""
    old, paid = load(weights, j), load(shrunk, j)
    down = maximum(old - maximum(owed + paid, 0), 0)
    up = minimum(old + maximum(owed - paid, 0), 0)
    new = where(old > 0, down, up)
    store(weights, j, new)
    store(shrunk, j, paid + (new - old))


@helper
def _fold(state: State, blocks: range, deferred: _Deferred) -> None:
    """Make the stored weights the true ones."""
    scale, scale_sum, owed = deferred
    for block in blocks:
        weights, totals, shrunk = state.weights[block], state.totals[block], state.shrunk[block]
        for j in range(len(totals) - 1):
            add_at(totals, j, load(weights, j) * scale_sum)
        for j in range(len(shrunk)):
            _pay_l1(weights, shrunk, j, owed)
            store(shrunk, j, load(shrunk, j) * scale)
        if scale != 1:
            for j in range(len(weights) - 1):
                store(weights, j, load(weights, j) * scale)
        state.owed[block] = owed * scale


@helper
def _penalise(
    state: State, blocks: range, deferred: _Deferred, rule: Rule, eta: float
) -> _Deferred:
    """w ← (1 − ηλ₂)·w, and each weight owes another ηλ₁."""
    scale, scale_sum, owed = deferred
    scale *= 1 - eta * rule.l2
    smallest = SMALLEST_AVERAGED_SCALE if state.totals.shape[1] else SMALLEST_SCALE
    if not smallest < abs(scale) < 1 / smallest or (scale < 0 and rule.l1 > 0):
        _fold(state, blocks, _Deferred(scale, scale_sum, owed))
        scale, scale_sum, owed = 1.0, 0.0, abs(state.owed[blocks.start])
    return _Deferred(scale, scale_sum, owed + eta * rule.l1 / scale)


@helper
def _softmax_residuals(z: np.ndarray, targets: Targets, i: int, blocks: range) -> Lanes:
    """Turn the scores of all classes into y − p. The lanes returned add up to the loss."""
    own_score = zero = zeros(z)
    for block in blocks:
        own_score += where(mask_of(zero, targets.bits[block, i]), load(z, block), 0)
    normaliser = softmax(z, len(blocks))
    for block in blocks:
        y = where(mask_of(zero, targets.bits[block, i]), zero + 1, 0)
        store(z, block, y - load(z, block))
    return where(mask_of(zero, 1), normaliser, 0) - own_score


@helper
def _residuals(loss: int, z: np.ndarray, targets: Targets, i: int, blocks: range) -> Lanes:
    """Turn the scores `z` of row i into y − p, and return its loss."""
    if loss == SOFTMAX:
        return _softmax_residuals(z, targets, i, blocks)
    score = load(z, 0)
    positive = mask_of(score, targets.bits[blocks.start, i])
    margin = where(positive, score, -score)
    if loss == PERCEPTRON:
        miss, value = where(margin > 0, 0 * score, 1), maximum(-margin, 0)
    else:
        doubt = row_doubt(targets.doubts, i)
        miss, value = sigmoid(-margin) - doubt, logistic_loss(margin, doubt)
    store(z, 0, where(positive, miss, -miss))
    return value


@helper
def _add(
    rows: Rows,
    i: int,
    state: State,
    block: int,
    steps: tuple[Lanes, Lanes],
    at: _Deferred,
    left: int,
    ahead: Ahead,
) -> None:
    """w += step·xᵢ and b += its step. The average sees both in the `left` steps from here on."""
    step, intercept_step = steps
    add_row(rows, i, state.weights[block], step, intercept_step, after_dot(rows, i, ahead))
    if state.totals.shape[1]:
        add_row(rows, i, state.totals[block], step * -at.scale_sum, intercept_step * left, ahead)
    if state.shrunk.shape[1]:
        for k in range(rows.indptr[i], rows.indptr[i + 1]):
            _pay_l1(state.weights[block], state.shrunk[block], feature(rows, k), at.owed)


@helper
def _begin(state: State, blocks: range, steps: int) -> _Deferred:
    """The intercept is never scaled, so its average is kept ahead: as if it stayed for `steps`."""
    if state.totals.shape[1]:
        for block in blocks:
            totals = state.totals[block]
            add_at(totals, len(totals) - 1, intercept(state.weights[block]) * steps)
    return _Deferred(1.0, 0.0, state.owed[blocks.start])


@Tasks
def epoch(
    task: int, rows: Rows, targets: Targets, order: np.ndarray, t: int, rule: Rule, state: State
) -> None:
    """One pass from step t on, for one block, or for all of them under softmax."""
    blocks = range(task, len(state.weights) if rule.loss == SOFTMAX else task + 1)
    z, losses = state.scratch[task], zeros(state.losses)
    deferred = _begin(state, blocks, len(order))
    for n in range(len(order)):
        ahead, far = look_ahead(rows, state.weights[task], order, n)
        prefetch_targets(targets, task, far)
        i = order[n]
        eta, s = step_size(rule, t + n), row_cost(targets, i)
        for block in blocks:  # z = w·x + b
            w = state.weights[block]
            store(z, block - task, dot(rows, i, w, zeros(z), ahead) * deferred.scale + intercept(w))
        losses += _residuals(rule.loss, z, targets, i, blocks) * s  # z = y − p
        deferred = _penalise(state, blocks, deferred, rule, eta)  # w = (1 − ηλ₂)·w
        scale, scale_sum, owed = deferred
        for block in blocks:  # w += η·s·(y − p)·x
            residual = load(z, block - task)
            if rule.loss != PERCEPTRON or any_lane(abs(residual) > 0):
                steps = residual * (eta * s / scale), residual * (eta * s * rule.intercept_rate)
                _add(rows, i, state, block, steps, deferred, len(order) - n, ahead)
        deferred = _Deferred(scale, scale_sum + scale, owed)
    _fold(state, blocks, deferred)
    add_at(state.losses, task, losses)
