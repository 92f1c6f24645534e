"""Dual coordinate ascent under softmax, where a row's duals are a distribution over the classes.
See `sdca_epoch`."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import softmax
from fastlr.kernels.rows import (
    Ahead,
    Targets,
    add_at,
    add_row,
    after_dot,
    look_ahead,
    prefetch_targets,
    row_cost,
    score,
)
from fastlr.kernels.sdca_epoch import LINEAR_STEP, MOST_NEWTON_STEPS, State, Sums, Visit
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
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

_NEGLIGIBLE_LOG = -25.0  # a dual below e to this moves no weight, so it need not converge


@helper
def _maximise_on_simplex(q: np.ndarray, u: np.ndarray, goal: np.ndarray, stiffness: float) -> None:
    """Solve  uₖ + stiffness · qₖ = goalₖ − μ  for q = eᵘ that sums to 1, starting from q, u."""
    for _ in range(MOST_NEWTON_STEPS):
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
        if not any_lane(largest > LINEAR_STEP):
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
    ahead: Ahead,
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
        z = score(rows, i, weights[k], zero, ahead)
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


@Tasks
def epoch(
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
    weights, blocks = state.copies[shard - 1] if shard else state.weights, len(state.weights)
    order, shards = visit.order[visit.cuts[shard] : visit.cuts[shard + 1]], len(visit.cuts) - 1
    ours, row_gaps = scratch[shard], sums.row_gaps[0]
    room = _Room(ours[0], ours[1], ours[2], ours[3], ours[4])
    objective = gap = zeros(sums.gap[shard])
    for position in range(len(order)):
        ahead, far = look_ahead(rows, weights[0], order, position)
        prefetch(state.norms, far)
        i = order[position]
        cost = row_cost(targets, i)
        if cost == 0:
            continue
        for k in range(blocks):
            prefetch(state.duals[k], far)
            prefetch_targets(targets, k, far)
        stiffness = cost * (state.norms[i] + state.intercept_norm)
        loss, divergence = _unfold(rows, targets, i, weights, state.duals, room, stiffness, ahead)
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
            add_row(
                rows, i, weights[k], step, step * state.intercept_norm, after_dot(rows, i, ahead)
            )
    add_at(sums.objective[shard], 0, objective)
    add_at(sums.gap[shard], 0, gap)
