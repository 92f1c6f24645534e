"""Dual coordinate ascent for  Σ cᵢ·loss(xᵢ·w + b) + ½‖w‖²  (Shalev-Shwartz and Zhang 2013).

Row i keeps a dual variable αᵢ for each class: at the optimum, the probability that the model gives
to the wrong side, less what a graded label gives it. Throughout, w = Σ cᵢ·yᵢ·αᵢ·xᵢ. A step
maximises the dual objective over one row's variables by Newton's method on their logarithms, so
there is no step size. Under softmax, a row's duals are a distribution over the classes.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.loss import exp, log, sigmoid, softmax
from fastlr.kernels.ordering import shuffle
from fastlr.kernels.rows import (
    Ahead,
    Targets,
    add_at,
    add_features,
    add_nothing,
    add_row,
    after_dot,
    look_ahead,
    prefetch_targets,
    row_ahead,
    row_cost,
    row_doubt,
    score,
)
from fastlr.kernels.simd import (
    Lanes,
    any_lane,
    lane_max,
    lane_sum,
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

MOST_NEWTON_STEPS = 50  # only a guard: a step that is not converging must not hang the kernel
LINEAR_STEP = 0.3  # below this, the last Newton step needs no exp
GAP_DECAY = 0.3  # a row has no gap just after its step, so it keeps this much of its last
TINY = 1e-30

_NEGLIGIBLE_LOG = -25.0  # a dual below e to this moves no weight, so it need not converge

STRIPES = 16  # tasks for each block

_TILE = 2048  # numbers; the first-level cache holds them while the copies stream past


class State(NamedTuple):
    weights: np.ndarray  # (blocks, features + 1) lanes
    copies: np.ndarray  # of the weights, for each shard after the first
    duals: np.ndarray  # (blocks, rows) lanes
    norms: np.ndarray  # (rows,): ‖xᵢ‖²
    intercept_norm: float  # the square of the constant feature that carries the intercept


class Visit(NamedTuple):
    """Shard s visits `order[cuts[s]:cuts[s + 1]]`.

    Each of n shards moves its own copy of the weights n times as far, as if the others made the
    same moves, and `merge` then takes the mean. That is the sum of all their steps.
    """

    order: np.ndarray
    cuts: np.ndarray


class Effort(NamedTuple):
    """Which rows are worth a step or a revisit, by the largest of their gaps times `gap_scale`."""

    gap_scale: np.ndarray  # (blocks,) lanes
    worth_a_step: float
    worth_a_revisit: float
    revisits: int  # at most, for each block
    revisited: np.ndarray  # (blocks, rows): room for those to revisit, if there are to be any
    seed: int


class Sums(NamedTuple):
    """What a visit adds up, for each shard. `objective` and `gap` lag, being taken as it goes."""

    objective: np.ndarray  # (blocks,) lanes
    gap: np.ndarray
    dual_sums: np.ndarray  # the change of kernels.objective.Sums.dual_sums
    row_gaps: np.ndarray  # (blocks, rows) scaled; one block under softmax; shared by the shards


@helper
def approach_dual(
    dual: Lanes, p: Lanes, logit: Lanes, margin: Lanes, stiffness: Lanes | float
) -> tuple[Lanes, Lanes]:
    """Newton's method on  t + margin + stiffness · (σ(t) − dual) = 0, from `p` = σ(`logit`).
    Returns σ(t) near the root, and the short step in t that is left.

    The left side is convex below 0 and concave above, so Newton's method converges as long as no
    step crosses 0.
    """
    for _ in range(MOST_NEWTON_STEPS):
        step = (stiffness * (dual - p) - logit - margin) / (1 + stiffness * (p * (1 - p)))
        if not any_lane(abs(step) > LINEAR_STEP):
            return p, step
        moved = logit + step
        logit = where(moved * logit < 0, 0, moved)
        p = sigmoid(logit)
    return p, like(p, 0)


@helper
def _rough_divergence(p: Lanes, q: Lanes) -> Lanes:
    return (p - q) * (p - q) / ((p + q) * (1 - 0.5 * (p + q)) + TINY)


@helper
def rough_terms(dual: Lanes, wrong: Lanes, margin: Lanes, doubt: float) -> tuple[Lanes, Lanes]:
    """A row's terms of the objective and of the gap, near enough and with no logarithm. `wrong` is
    σ(−margin)."""
    small = minimum(wrong, 1 - wrong)
    loss = small * (1 + 0.77 * small) - minimum(margin, 0)
    if doubt:
        loss = _rough_divergence(like(wrong, doubt), wrong)
    return loss + 0.5 * dual * margin, _rough_divergence(dual + doubt, wrong)


@helper
def _visit(
    shard: int,
    block: int,
    rows: Rows,
    targets: Targets,
    order: np.ndarray,
    state: State,
    effort: Effort,
    sums: Sums,
    is_first: bool,
) -> int:
    """For each row, αᵢ ← its best value with the others fixed, and w ← w + cᵢ·yᵢ·Δαᵢ·xᵢ. Returns
    how many of them it has listed in `effort.revisited`, which may be `order` itself."""
    weights = state.copies[shard - 1, block] if shard else state.weights[block]
    duals, row_gaps, revisited = state.duals[block], sums.row_gaps[block], effort.revisited[block]
    shards, zero, kept = len(state.copies) + 1, zeros(weights), 0
    gap_scale = like(zero, load(effort.gap_scale, block))
    objective = gap = masses = positives = zeros(sums.gap[shard])
    for position in range(len(order)):
        ahead, far = look_ahead(rows, weights, order, position)
        prefetch_targets(targets, block, far)
        prefetch(duals, far)
        prefetch(state.norms, far)
        i = order[position]
        cost, doubt, old = row_cost(targets, i), row_doubt(targets.doubts, i), load(duals, i)
        positive = mask_of(zero, targets.bits[block, i])
        z = score(rows, i, weights, zero, ahead)
        margin, ahead = where(positive, z, -z), after_dot(rows, i, ahead)
        wrong = sigmoid(-margin)
        row_objective, row_gap = rough_terms(old, wrong, margin, doubt)
        objective += row_objective * cost
        gap += row_gap * cost
        scaled_gap = lane_max(row_gap * gap_scale) * cost
        if scaled_gap >= effort.worth_a_step:
            stiffness = cost * (state.norms[i] + state.intercept_norm)
            p, rest = approach_dual(old + doubt, wrong, -margin, margin, stiffness)
            new = p + p * (1 - p) * rest - doubt  # to first order, which leaves the margin exact
            store(duals, i, new)
            step = where(positive, new - old, old - new) * (cost * shards)
            add_row(rows, i, weights, step, step * state.intercept_norm, ahead)
            mass = (like(gap, new) - old) * cost
            masses += mass
            positives += where(positive, mass, 0)
            if doubt:  # a dual below 0 counts for the other side
                crossed = (like(gap, minimum(old, 0)) - minimum(new, 0)) * cost
                masses, positives = masses + 2 * crossed, positives + crossed
        else:
            add_nothing(rows, weights, ahead)
        if len(row_gaps):
            scaled_gap = scaled_gap if is_first else max(scaled_gap, GAP_DECAY * row_gaps[i])
            row_gaps[i] = scaled_gap
        if len(revisited):
            revisited[kept] = i
            kept += scaled_gap > effort.worth_a_revisit
    if is_first:
        add_at(sums.objective[shard], block, objective)
        add_at(sums.gap[shard], block, gap)
    add_at(sums.dual_sums[shard, 0], block, masses - positives)
    add_at(sums.dual_sums[shard, 1], block, positives)
    return kept


@Tasks
def epoch(
    task: int, rows: Rows, targets: Targets, visit: Visit, state: State, sums: Sums, effort: Effort
) -> None:
    """Visit a shard's rows for one block, and then revisit those whose gaps are still large."""
    shard, block = divmod(task, len(state.weights))
    order, is_first = visit.order[visit.cuts[shard] : visit.cuts[shard + 1]], True
    budget, seed = effort.revisits, np.uint64(effort.seed + block)
    while len(order) and (is_first or budget >= 0):
        count = _visit(shard, block, rows, targets, order, state, effort, sums, is_first)
        order, is_first, budget = effort.revisited[block, :count], False, budget - count
        seed = shuffle(order, seed)


@helper
def _wrong_share(duals: np.ndarray, i: int) -> float:
    """Return what row i gives to all wrong classes, under softmax."""
    wrong = zeros(duals[0])
    for k in range(len(duals)):
        wrong += load(duals[k], i)
    return lane_sum(wrong)


@Tasks
def rebuild(
    block: int,
    rows: Rows,
    targets: Targets,
    weights: np.ndarray,
    duals: np.ndarray,
    is_softmax: int,
) -> None:
    """w += Σ cᵢ·yᵢ·αᵢ·xᵢ. Under softmax, α of a row's own class is the sum of the others."""
    for i in range(len(rows.indptr) - 1):
        dual, bits = load(duals[block], i), targets.bits[block, i]
        own = dual + _wrong_share(duals, i) if is_softmax and bits else dual
        step = where(mask_of(dual, bits), own, -dual) * row_cost(targets, i)
        if any_lane(abs(step) > 0):
            add_features(rows, i, weights[block], step, row_ahead(rows, i + 1, weights[block]))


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


class _Workspace(NamedTuple):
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
    room: _Workspace,
    stiffness: float,
    ahead: Ahead,
) -> tuple[Lanes, Lanes]:
    """Fill `room` for row i. Return lanes that add up to its shares of the objective and the gap.

    The gap's is the divergence of softmax(z) from q:  ln Σ exp(z) − q·z − entropy(q).
    """
    own_score = mean_score = entropy = zero = zeros(room.q)
    was_wrong = _wrong_share(duals, i)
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
def softmax_epoch(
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
    room = _Workspace(ours[0], ours[1], ours[2], ours[3], ours[4])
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


@Tasks
def merge(task: int, weights: np.ndarray, copies: np.ndarray, averaged: int) -> None:
    """Set a stripe of `weights`, (blocks, n), and of all its `copies` to the mean of `weights` and
    the first `averaged` copies."""
    block, stripe = divmod(task, STRIPES)
    size, share = weights.shape[1], np.float32(1 / (averaged + 1))
    stop = (stripe + 1) * size // STRIPES
    for start in range(stripe * size // STRIPES, stop, _TILE):
        tile = slice(start, min(start + _TILE, stop))
        mean = weights[block, tile]
        for copy in range(averaged):
            theirs, factor = (
                copies[copy, block, tile],
                share if copy + 1 == averaged else np.float32(1),
            )
            for j in range(len(mean)):
                mean[j] = (mean[j] + theirs[j]) * factor
        for copy in range(len(copies)):
            theirs = copies[copy, block, tile]
            for j in range(len(mean)):
                theirs[j] = mean[j]
