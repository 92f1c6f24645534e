"""Dual coordinate ascent for  Σ cᵢ·loss(xᵢ·w + b) + ½‖w‖²  (Shalev-Shwartz and Zhang 2013).

Row i keeps a dual variable αᵢ for each class: at the optimum, the probability that the model gives
to the wrong side. Throughout, w = Σ cᵢ·yᵢ·αᵢ·xᵢ. A step maximises the dual objective over one
row's variables by Newton's method on their logarithms, so there is no step size.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import sigmoid
from fastlr.kernels.ordering import shuffle
from fastlr.kernels.rows import (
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
    score,
)
from fastlr.kernels.simd.access import load, prefetch, store, zeros
from fastlr.kernels.simd.lanes import Lanes, any_lane, lane_max, like, mask_of, minimum, where
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

MOST_NEWTON_STEPS = 50  # only a guard: a step that is not converging must not hang the kernel
LINEAR_STEP = 0.3  # below this, the last Newton step needs no exp
COOLING = 0.3  # a row has no gap just after its step, so it keeps this much of its last
TINY = 1e-30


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
    """Which rows are worth what. A row's heat is the largest of its gaps times `urgency`."""

    urgency: np.ndarray  # (blocks,) lanes
    worth_a_step: float
    worth_a_revisit: float
    revisits: int  # at most, for each block
    hot: np.ndarray  # (blocks, rows): room for those to revisit, if there are to be any
    seed: int


class Sums(NamedTuple):
    """What a visit adds up, for each shard. `objective` and `gap` lag, being taken as it goes."""

    objective: np.ndarray  # (blocks,) lanes
    gap: np.ndarray
    dual_sums: np.ndarray  # the change of kernels.objective.Sums.dual_sums
    row_gaps: np.ndarray  # (blocks, rows) of heat, one block under softmax; shared by the shards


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
def rough_terms(dual: Lanes, wrong: Lanes, margin: Lanes) -> tuple[Lanes, Lanes]:
    """A row's terms of the objective and of the gap, near enough and with no logarithm. `wrong` is
    σ(−margin)."""
    both, small = dual + wrong, minimum(wrong, 1 - wrong)
    loss = small * (1 + 0.77 * small) - minimum(margin, 0)
    divergence = (dual - wrong) * (dual - wrong) / (both * (1 - 0.5 * both) + TINY)
    return loss + 0.5 * dual * margin, divergence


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
    how many of them it has listed in `effort.hot`, which may be `order` itself."""
    weights = state.copies[shard - 1, block] if shard else state.weights[block]
    duals, heats, hot = state.duals[block], sums.row_gaps[block], effort.hot[block]
    shards, zero, kept = len(state.copies) + 1, zeros(weights), 0
    urgency = like(zero, load(effort.urgency, block))
    objective = gap = masses = positives = zeros(sums.gap[shard])
    for position in range(len(order)):
        ahead, far = look_ahead(rows, weights, order, position)
        prefetch_targets(targets, block, far)
        prefetch(duals, far)
        prefetch(state.norms, far)
        i = order[position]
        cost, old = row_cost(targets, i), load(duals, i)
        positive = mask_of(zero, targets.bits[block, i])
        z = score(rows, i, weights, zero, ahead)
        margin, ahead = where(positive, z, -z), after_dot(rows, i, ahead)
        wrong = sigmoid(-margin)
        row_objective, row_gap = rough_terms(old, wrong, margin)
        objective += row_objective * cost
        gap += row_gap * cost
        heat = lane_max(row_gap * urgency) * cost
        if heat >= effort.worth_a_step:
            stiffness = cost * (state.norms[i] + state.intercept_norm)
            p, rest = approach_dual(old, wrong, -margin, margin, stiffness)
            new = p + p * (1 - p) * rest  # to first order, which leaves the margin exact
            store(duals, i, new)
            step = where(positive, new - old, old - new) * (cost * shards)
            add_row(rows, i, weights, step, step * state.intercept_norm, ahead)
            mass = (like(gap, new) - old) * cost
            masses += mass
            positives += where(positive, mass, 0)
        else:
            add_nothing(rows, weights, ahead)
        if len(heats):
            heats[i] = heat = heat if is_first else max(heat, COOLING * heats[i])
        if len(hot):
            hot[kept] = i
            kept += heat > effort.worth_a_revisit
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
    """A shard's rows for one block, and then the hottest of them again until they have cooled."""
    shard, block = divmod(task, len(state.weights))
    order, is_first = visit.order[visit.cuts[shard] : visit.cuts[shard + 1]], True
    budget, seed = effort.revisits, np.uint64(effort.seed + block)
    while len(order) and (is_first or budget >= 0):
        count = _visit(shard, block, rows, targets, order, state, effort, sums, is_first)
        order, is_first, budget = effort.hot[block, :count], False, budget - count
        seed = shuffle(order, seed)


@Tasks
def rebuild(
    block: int, rows: Rows, targets: Targets, weights: np.ndarray, duals: np.ndarray
) -> None:
    """w += Σ cᵢ·yᵢ·αᵢ·xᵢ."""
    for i in range(len(rows.indptr) - 1):
        mass = load(duals[block], i) * row_cost(targets, i)
        if any_lane(mass > 0):
            step = where(mask_of(mass, targets.bits[block, i]), mass, -mass)
            add_features(rows, i, weights[block], step, row_ahead(rows, i + 1, weights[block]))
