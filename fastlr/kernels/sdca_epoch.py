"""Dual coordinate ascent for  Σ cᵢ·loss(xᵢ·w + b) + ½‖w‖²  (Shalev-Shwartz and Zhang 2013).

Row i keeps a dual variable αᵢ for each class: at the optimum, the probability that the model gives
to the wrong side. Throughout, w = Σ cᵢ·yᵢ·αᵢ·xᵢ. A step maximises the dual objective over one
row's variables by Newton's method on their logarithms, so there is no step size.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from fastlr.kernels.loss import log_sigmoid, sigmoid, softmax
from fastlr.kernels.rows import Targets, add_at, add_row, look_ahead, row_cost, score
from fastlr.kernels.simd.access import load, prefetch, store, zeros
from fastlr.kernels.simd.elementary import exp, log
from fastlr.kernels.simd.lanes import (
    Lanes,
    any_lane,
    lane_sum,
    like,
    mask_of,
    maximum,
    minimum,
    where,
)
from fastlr.runtime.jit import helper, kernel, parallel
from fastlr.runtime.tasks import Tasks, address_of
from fastlr.spec.arrays import Rows

_MOST_NEWTON_STEPS = 50  # only a guard: a step that is not converging must not hang the kernel
_LINEAR_STEP = 0.3  # below this, the last Newton step needs no exp
_NEGLIGIBLE_LOG = -25.0  # a dual below e to this moves no weight, so it need not converge


class State(NamedTuple):
    weights: np.ndarray  # (blocks, features + 1) lanes
    twin: np.ndarray  # the second shard's copy of them
    duals: np.ndarray  # (blocks, rows) lanes
    norms: np.ndarray  # (rows,): ‖xᵢ‖²
    intercept_norm: float  # the square of the constant feature that carries the intercept


class Visit(NamedTuple):
    """Shard s visits `order[cuts[s]:cuts[s + 1]]`.

    With two shards, each moves its own copy of the weights twice as far, as if the other made the
    same moves, and `merge` then takes the mean. That is the sum of both shards' steps.
    """

    order: np.ndarray
    cuts: np.ndarray


class Sums(NamedTuple):
    """What a visit adds up, for each shard. `objective` and `gap` lag, being taken as it goes."""

    objective: np.ndarray  # (blocks,) lanes
    gap: np.ndarray
    dual_sums: np.ndarray  # the change of kernels.objective.Sums.dual_sums
    row_gaps: np.ndarray  # (blocks, rows), or one block under softmax; shared by the shards
    urgency: np.ndarray  # (blocks,) lanes: what a class's gap counts for in `row_gaps`


@helper
def approach_dual(
    dual: Lanes, p: Lanes, logit: Lanes, margin: Lanes, stiffness: Lanes | float
) -> tuple[Lanes, Lanes]:
    """Newton's method on  t + margin + stiffness · (σ(t) − dual) = 0, from `p` = σ(`logit`).
    Returns σ(t) near the root, and the short step in t that is left.

    The left side is convex below 0 and concave above, so Newton's method converges as long as no
    step crosses 0.
    """
    for _ in range(_MOST_NEWTON_STEPS):
        step = (stiffness * (dual - p) - logit - margin) / (1 + stiffness * (p * (1 - p)))
        if not any_lane(abs(step) > _LINEAR_STEP):
            return p, step
        moved = logit + step
        logit = where(moved * logit < 0, 0, moved)
        p = sigmoid(logit)
    return p, like(p, 0)


@kernel
def _logistic_epoch(
    task: int, rows: Rows, targets: Targets, visit: Visit, state: State, sums: Sums
) -> None:
    """For each row, αᵢ ← its best value with the others fixed, and w ← w + cᵢ·yᵢ·Δαᵢ·xᵢ."""
    shard, block = divmod(task, len(state.weights))
    weights, duals = (state.twin if shard else state.weights)[block], state.duals[block]
    order, shards = visit.order[visit.cuts[shard] : visit.cuts[shard + 1]], len(visit.cuts) - 1
    row_gaps, urgency = sums.row_gaps[block], like(zeros(weights), load(sums.urgency, block))
    zero = zeros(weights)
    objective = gap = positives = negatives = zeros(sums.gap[shard])
    for position in range(len(order)):
        far = look_ahead(rows, targets, block, order, position)
        prefetch(duals, far)
        prefetch(state.norms, far)
        i = order[position]
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        positive = mask_of(zero, targets.bits[block, i])
        old = load(duals, i)
        log_rest = log(1 - old)
        logit = log(old) - log_rest
        z = score(rows, i, weights, zero)
        margin = where(positive, z, -z)
        stiffness = cost * (state.norms[i] + state.intercept_norm)
        p, rest = approach_dual(old, old, logit, margin, stiffness)
        new = p + p * (1 - p) * rest * (1 + (0.5 - p) * rest)
        store(duals, i, new)
        step = where(positive, new - old, old - new) * (cost * shards)
        add_row(rows, i, weights, step, step * state.intercept_norm)

        loss = -log_sigmoid(margin)
        objective += (loss + 0.5 * old * margin) * cost
        row_gap = (loss + log_rest + old * (margin + logit)) * cost
        gap += row_gap
        if len(row_gaps):
            row_gaps[i] = lane_sum(row_gap * urgency)
        mass = (like(gap, new) - old) * cost
        positives += where(positive, mass, 0)
        negatives += where(positive, 0, mass)
    add_at(sums.objective[shard], block, objective)
    add_at(sums.gap[shard], block, gap)
    add_at(sums.dual_sums[shard, 0], block, negatives)
    add_at(sums.dual_sums[shard, 1], block, positives)


@parallel
def _logistic_epochs(tasks: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(tasks)):
        _logistic_epoch(tasks[k], *shared[0])


logistic_epoch = Tasks(_logistic_epoch, _logistic_epochs)


@helper
def _maximise_on_simplex(q: np.ndarray, u: np.ndarray, goal: np.ndarray, stiffness: float) -> None:
    """Solve  uₖ + stiffness · qₖ = goalₖ − μ  for q = eᵘ that sums to 1, starting from q, u."""
    for _ in range(_MOST_NEWTON_STEPS):
        excess = give = zeros(q)
        for k in range(len(q)):
            p = load(q, k)
            share = p / (1 + stiffness * p)
            excess += p + share * (load(goal, k) - stiffness * p - load(u, k))
            give += share
        mu = (lane_sum(excess) - 1) / lane_sum(give)
        largest = zeros(q)
        for k in range(len(q)):
            p, before = load(q, k), load(u, k)
            step = (load(goal, k) - stiffness * p - before - mu) / (1 + stiffness * p)
            after = minimum(before + step, 0)
            matters = maximum(before, after) > _NEGLIGIBLE_LOG
            largest = maximum(largest, where(matters, abs(step), 0))
            store(u, k, after)
            store(q, k, exp(after))
        if not any_lane(largest > _LINEAR_STEP):
            return


class _Room(NamedTuple):
    """Scratch for one row under softmax: (blocks,) lanes each."""

    old: np.ndarray  # q − y before the step, where y is 1 for the row's own class
    q: np.ndarray  # its duals as a distribution over all classes
    u: np.ndarray  # ln q
    goal: np.ndarray
    scores: np.ndarray


@helper
def _unfold(
    rows: Rows,
    targets: Targets,
    i: int,
    weights: np.ndarray,
    duals: np.ndarray,
    room: _Room,
    stiffness: float,
) -> tuple[Lanes, Lanes]:
    """Fill `room` for row i. Returns lanes that add up to its shares of the objective and the gap.

    The gap's is the divergence of softmax(z) from q:  ln Σ exp(z) − q·z − entropy(q).
    """
    wrong = own_score = mean_score = entropy = zero = zeros(room.q)
    for k in range(len(weights)):
        wrong += load(duals[k], i)
    was_wrong = lane_sum(wrong)
    for k in range(len(weights)):
        own = mask_of(zero, targets.bits[k, i])
        p = where(own, max(1 - was_wrong, 0), load(duals[k], i))
        z = score(rows, i, weights[k], zero)
        store(room.old, k, where(own, -was_wrong, p))
        store(room.q, k, p)
        store(room.u, k, log(p))
        store(room.goal, k, z + stiffness * p)
        store(room.scores, k, z)
        own_score += where(own, z, 0)
        mean_score += p * z
        entropy -= p * load(room.u, k)
    normaliser = where(mask_of(zero, 1), softmax(room.scores, len(weights)), 0)
    return normaliser - 0.5 * (own_score + mean_score), normaliser - mean_score - entropy


@helper
def _normaliser(q: np.ndarray, targets: Targets, i: int) -> tuple[float, float]:
    """What brings q just inside the simplex, and the sum of q over the wrong classes."""
    total = wrong = zero = zeros(q)
    for k in range(len(q)):
        total += load(q, k)
        wrong += where(mask_of(zero, targets.bits[k, i]), 0, load(q, k))
    return (1 - 8 * np.finfo(q.dtype).eps) / lane_sum(total), lane_sum(wrong)


@kernel
def _softmax_epoch(
    shard: int,
    rows: Rows,
    targets: Targets,
    visit: Visit,
    state: State,
    sums: Sums,
    labels: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """For each row, q ← its best value with the other rows fixed, and wₖ ← wₖ − cᵢ·Δqₖ·xᵢ.

    A row's duals are its q for the wrong classes; the lane of its own class is 0.
    """
    weights, blocks = state.twin if shard else state.weights, len(state.weights)
    order, shards = visit.order[visit.cuts[shard] : visit.cuts[shard + 1]], len(visit.cuts) - 1
    ours, row_gaps = scratch[shard], sums.row_gaps[0]
    room = _Room(ours[0], ours[1], ours[2], ours[3], ours[4])
    objective = gap = zeros(sums.gap[shard])
    for position in range(len(order)):
        far = look_ahead(rows, targets, 0, order, position)
        i = order[position]
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        for k in range(blocks):
            prefetch(state.duals[k], far)
        stiffness = cost * (state.norms[i] + state.intercept_norm)
        loss, divergence = _unfold(rows, targets, i, weights, state.duals, room, stiffness)
        objective += loss * cost
        gap += divergence * cost
        if len(row_gaps):
            row_gaps[i] = lane_sum(divergence * cost)

        _maximise_on_simplex(room.q, room.u, room.goal, stiffness)
        inverse, wrong = _normaliser(room.q, targets, i)
        for k in range(blocks):
            old = load(room.old, k)
            own = mask_of(old, targets.bits[k, i])
            new = where(own, 0, load(room.q, k) * inverse)
            store(state.duals[k], i, new)
            add_at(
                sums.dual_sums[shard, labels[i]], k, (like(gap, new) - where(own, 0, old)) * cost
            )
            step = (old - where(own, -wrong * inverse, new)) * (cost * shards)
            add_row(rows, i, weights[k], step, step * state.intercept_norm)
    add_at(sums.objective[shard], 0, objective)
    add_at(sums.gap[shard], 0, gap)


@parallel
def _softmax_epochs(shards: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(shards)):
        _softmax_epoch(shards[k], *shared[0])


softmax_epoch = Tasks(_softmax_epoch, _softmax_epochs)


@kernel
def _merge(half: int, weights: np.ndarray, twin: np.ndarray) -> None:
    """Set half of each flat array to the mean of the two."""
    part = slice(half * len(twin) // 2, (half + 1) * len(twin) // 2)
    ours, theirs = weights[part], twin[part]
    for j in range(len(ours)):
        ours[j] = theirs[j] = (ours[j] + theirs[j]) * np.float32(0.5)


@parallel
def _merges(halves: np.ndarray, arguments: Any) -> None:
    shared = address_of(arguments)
    for k in prange(len(halves)):
        _merge(halves[k], *shared[0])


merge = Tasks(_merge, _merges)
