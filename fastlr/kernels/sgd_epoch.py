"""Per-example SGD: w ← (1 − ηλ₂)·w − η·s·(p − y)·x, for logistic, softmax and perceptron loss.

During a pass the true weights are `scale` times the stored ones, so L2 decay is one
multiplication a step, and their running sum is `totals + scale_sum · weights` (Bottou 2012).
L1 is the cumulative penalty of Tsuruoka, Tsujii and Ananiadou (2009).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from fastlr.kernels.loss import log_sigmoid, sigmoid, softmax
from fastlr.kernels.rows import Rows, Targets, add_at, add_row, dot, intercept, look_ahead
from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.lanes import Lanes, any_lane, mask_of, maximum, minimum, where
from fastlr.runtime.jit import helper, kernel, parallel
from fastlr.runtime.tasks import Tasks, address_of

LOGISTIC, SOFTMAX, PERCEPTRON = range(3)

# Averaging subtracts terms 1/scale times the size of the result, so it must fold sooner.
_SMALLEST_SCALE = 1e-9
_SMALLEST_AVERAGED_SCALE = 1e-2


class Rule(NamedTuple):
    """Step t has the size rate / (1 + max(linear_decay · t, √(root_decay · t))).

    If `taper` is not 0, that many steps before step `end` shrink linearly toward 0.
    """

    loss: int
    rate: float
    linear_decay: float
    root_decay: float
    intercept_rate: float  # relative to the step
    l2: float
    l1: float
    taper: float = 0.0
    end: int = 0


class State(NamedTuple):
    """Each array has a leading axis of blocks. An unused one has no features."""

    weights: np.ndarray
    totals: np.ndarray  # the sum of all iterates
    shrunk: np.ndarray  # how far L1 has moved each weight
    owed: np.ndarray  # (blocks,): how far L1 could have moved a weight
    losses: np.ndarray
    scratch: np.ndarray  # (tasks, at least the blocks of a task) lanes


@helper
def _pay_l1(weights: np.ndarray, shrunk: np.ndarray, j: int, owed: float) -> None:
    old, paid = load(weights, j), load(shrunk, j)
    down = maximum(old - maximum(owed + paid, 0), 0)
    up = minimum(old + maximum(owed - paid, 0), 0)
    new = where(old > 0, down, up)
    store(weights, j, new)
    store(shrunk, j, paid + (new - old))


@helper
def _fold(state: State, block: int, scale: float, scale_sum: float, owed: float) -> None:
    """Make the stored weights the true ones."""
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
def _residual_and_loss(loss: int, z: Lanes, positive: Lanes) -> tuple[Lanes, Lanes]:
    """y − p and the loss, for a class on its own."""
    margin = where(positive, z, -z)
    if loss == PERCEPTRON:
        miss, value = where(margin > 0, 0 * z, 1), maximum(-margin, 0)
    else:
        miss, value = sigmoid(-margin), -log_sigmoid(margin)
    return where(positive, miss, -miss), value


@kernel
def _epoch(
    task: int, rows: Rows, targets: Targets, order: np.ndarray, steps: int, rule: Rule, state: State
) -> None:
    """One pass for one block, or for all of them under softmax. `steps` were taken before it."""
    span = len(state.weights) if rule.loss == SOFTMAX else 1
    averaged = state.totals.shape[1] > 0
    smallest_scale = _SMALLEST_AVERAGED_SCALE if averaged else _SMALLEST_SCALE
    scores = state.scratch[task]
    zero = zeros(scores)
    losses = zeros(state.losses)
    scale, scale_sum, owed = 1.0, 0.0, state.owed[task]
    if averaged:
        for block in range(task, task + span):
            totals = state.totals[block]
            add_at(totals, len(totals) - 1, intercept(state.weights[block]) * len(order))
    for position in range(len(order)):
        look_ahead(rows, targets, task, order, position)
        i = order[position]
        t = steps + position
        rate = rule.rate / (1 + max(rule.linear_decay * t, math.sqrt(rule.root_decay * t)))
        if rule.end - t < rule.taper and rule.taper > 0:
            rate *= (rule.end - t) / rule.taper
        weight = targets.cost * targets.weights[i]

        for k in range(span):
            weights = state.weights[task + k]
            z = dot(rows, i, weights, zero) * scale + intercept(weights)
            store(scores, k, z)
            if rule.loss == SOFTMAX:
                losses -= where(mask_of(z, targets.bits[task + k, i]), z, 0) * weight
        if rule.loss == SOFTMAX:
            losses += where(mask_of(zero, 1), softmax(scores, span), 0) * weight

        scale *= 1 - rate * rule.l2
        if not smallest_scale < abs(scale) < 1 / smallest_scale or (scale < 0 and rule.l1 > 0):
            for block in range(task, task + span):
                _fold(state, block, scale, scale_sum, owed)
            scale, scale_sum, owed = 1.0, 0.0, abs(state.owed[task])
        owed += rate * rule.l1 / scale

        for k in range(span):
            block = task + k
            positive = mask_of(zero, targets.bits[block, i])
            if rule.loss == SOFTMAX:
                residual = where(positive, zero + 1, 0) - load(scores, k)
            else:
                residual, value = _residual_and_loss(rule.loss, load(scores, k), positive)
                losses += value * weight
            if rule.loss == PERCEPTRON and not any_lane(abs(residual) > 0):
                continue
            step = residual * (rate * weight / scale)
            intercept_step = residual * (rate * weight * rule.intercept_rate)
            add_row(rows, i, state.weights[block], step, intercept_step)
            if averaged:
                # The intercept is never scaled, so this step and all that remain see its change.
                lasting = intercept_step * (len(order) - position)
                add_row(rows, i, state.totals[block], step * -scale_sum, lasting)
            if rule.l1 > 0:
                for at in range(rows.indptr[i], rows.indptr[i + 1]):
                    _pay_l1(state.weights[block], state.shrunk[block], rows.indices[at], owed)
        scale_sum += scale
    for block in range(task, task + span):
        _fold(state, block, scale, scale_sum, owed)
    add_at(state.losses, task, losses)


@parallel
def _epochs(tasks: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(tasks)):
        _epoch(tasks[k], *shared[0])


epoch = Tasks(_epoch, _epochs)
