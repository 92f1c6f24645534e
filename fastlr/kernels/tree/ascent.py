"""Dual coordinate ascent on one block of a node's children, from the start to the proof.

It is the method of `sdca_epoch`, shaped for many small problems in which most rows are easy: a row
takes a step only if its share of the gap is worth one, and the rows with large shares are visited
again before the next epoch. A row's dual is kept as β = c·y·α, so that w = Σ βᵢ·xᵢ.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import binary_entropy, log_sigmoid, sigmoid
from fastlr.kernels.ordering import shuffle
from fastlr.kernels.rows import add_features, dot, nothing_ahead, prefetch_run
from fastlr.kernels.sdca_epoch import COOLING, TINY, approach_dual, rough_terms
from fastlr.kernels.simd.access import load, prefetch, store, zeros
from fastlr.kernels.simd.elementary import log
from fastlr.kernels.simd.lanes import Lanes, lane_max, like, mask_of, maximum, minimum, where
from fastlr.kernels.tree.gathering import Node
from fastlr.runtime.jit import helper, kernel, subroutine
from fastlr.spec.arrays import Rows

# The rows of `Block.lanes`. The intercept rides on a constant feature whose square is REACH, and
# is penalised toward a centre that moves to it each epoch. IMBALANCE is Σ βᵢ, which that drives
# to 0. OPTIMISM is how far the ESTIMATE of the gap has been below the proof.
LANE_ROWS = 8
LIVE, INTERCEPT, REACH, IMBALANCE, OBJECTIVE, BOUND, ESTIMATE, OPTIMISM = range(LANE_ROWS)

# These were chosen together, by the visits that four text sets took at C from 0.1 to 300. Half or
# twice any of them costs a tenth more at most.
_EXPECTED_FALL = 0.5  # of the gap in an epoch
_WORTH_A_STEP, _WORTH_A_REVISIT = 0.1, 3.0  # times the mean row's share of the expected gap
_REVISITS_A_ROW = 0.5
_FIRST_OBJECTIVE = 0.05  # of the smaller side's cost
_FASTEST_FALL, _MOST_SURPRISE = 0.1, 2.0
_REACH_TIMES_COST, _LEAST_REACH = 10.0, 0.06  # the second is a share of the mean ‖x‖²

_CERTAIN = 1e4  # an intercept whose sigmoid is exactly 0 or 1
_RUN = 8  # rows that stay together in an epoch's order, and so share their fetches
_CACHED_FEATURES, _CACHED_ENTRIES = 4096, 40_000  # about what a second-level cache holds


class Block(NamedTuple):
    weights: np.ndarray  # (shared features,) lanes
    check: np.ndarray  # like `weights`: v(α), made anew for the proof
    duals: np.ndarray  # (rows,) lanes
    order: np.ndarray  # (rows,)
    heat: np.ndarray  # (rows,): what another visit is likely to gain
    lanes: np.ndarray  # (LANE_ROWS,) lanes of float64


class Goal(NamedTuple):
    tol: float
    mean_square: float  # of the rows' lengths, or 0 for no intercept
    rounding: float  # what is added to a gap for the precision of its sums
    proves: int
    seed: int


@helper
def fetch_weights(rows: Rows, i: int, weights: np.ndarray) -> None:
    if len(weights) > _CACHED_FEATURES:
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            prefetch(weights, rows.indices[k])


@helper
def _look_ahead(node: Node, bits: np.ndarray, block: Block, place: int, last: int) -> None:
    rows, order = node.shared, block.order
    far, near = order[min(place + 12, last)], order[min(place + 6, last)]
    prefetch(rows.indptr, far)
    prefetch(bits, far)
    prefetch(block.duals, far)
    prefetch(node.costs, far)
    prefetch(node.squares, far)
    prefetch(node.private_squares, far)
    prefetch_run(rows.indices, rows.indptr[near], rows.indptr[near + 1])
    prefetch_run(rows.values, rows.indptr[near], rows.indptr[near + 1])
    fetch_weights(rows, order[min(place + 2, last)], block.weights)


@subroutine
def _visit(node: Node, bits: np.ndarray, block: Block, count: int, mean_share: float) -> int:
    """Visit the first `count` of `block.order`, and move those that are worth another visit to
    its front. Returns how many those are. A visit to all rows is an epoch."""
    zero, lanes, is_epoch = zeros(block.weights), block.lanes, count == len(bits)
    reach, imbalance = like(zero, load(lanes, REACH)), like(zero, load(lanes, IMBALANCE))
    centre = like(zero, load(lanes, INTERCEPT)) - imbalance * reach * (0 if is_epoch else 1)
    urgency = like(zero, load(lanes, LIVE) / (load(lanes, OBJECTIVE) + TINY))
    objective = gap = zero
    kept = 0
    for place in range(count):
        if len(node.shared.indices) > _CACHED_ENTRIES:
            _look_ahead(node, bits, block, place, count - 1)
        i = block.order[place]
        cost, positive, beta = node.costs[i], mask_of(zero, bits[i]), load(block.duals, i)
        z = (
            dot(node.shared, i, block.weights, zero, nothing_ahead())
            + beta * node.private_squares[i]
        )
        z += centre + imbalance * reach
        margin, dual = where(positive, z, -z), minimum(abs(beta) * (1 / cost), 1)
        wrong = sigmoid(-margin)
        row_objective, row_gap = rough_terms(dual, wrong, margin)
        objective += row_objective * cost
        gap += row_gap * cost
        share = lane_max(row_gap * urgency) * cost
        if share > _WORTH_A_STEP * mean_share:
            p, rest = approach_dual(dual, wrong, -margin, margin, cost * (node.squares[i] + reach))
            # To first order only: that leaves the margin exact, however stiff the row.
            new = (p + p * (1 - p) * rest) * cost
            new = where(positive, new, -new)
            store(block.duals, i, new)
            add_features(node.shared, i, block.weights, new - beta, nothing_ahead())
            imbalance += new - beta
        block.heat[i] = share if is_epoch else max(share, COOLING * block.heat[i])
        block.order[kept] = i
        kept += block.heat[i] > _WORTH_A_REVISIT * mean_share
    store(lanes, IMBALANCE, imbalance)
    store(lanes, INTERCEPT, centre + imbalance * reach)
    if is_epoch:
        store(lanes, OBJECTIVE, maximum(objective, gap))
        store(lanes, ESTIMATE, load(lanes, LIVE) * gap / (maximum(objective, gap) + TINY))
    return kept


@helper
def _clear(array: np.ndarray) -> None:
    for k in range(len(array)):
        store(array, k, zeros(array))


@helper
def _sides(node: Node, bits: np.ndarray, block: Block, of_duals: bool) -> tuple[Lanes, Lanes]:
    """The sums of c·α, or of c, over each lane's positive rows and over its negative rows."""
    positives = negatives = zero = zeros(block.lanes)
    for i in range(len(bits)):
        mass = abs(like(zero, load(block.duals, i))) if of_duals else zero + node.costs[i]
        positives += where(mask_of(zero, bits[i]), mass, 0)
        negatives += where(mask_of(zero, bits[i]), 0, mass)
    return positives, negatives


@helper
def half_square(weights: np.ndarray, zero: Lanes) -> Lanes:
    total = zero
    for j in range(len(weights)):
        w = like(zero, load(weights, j))
        total += w * w
    return 0.5 * total


@helper
def gaps(lanes: np.ndarray, objective: Lanes) -> Lanes:
    """Each lane's proven gap, which is 1 if its sums are not numbers."""
    gap = 1 - load(lanes, BOUND) / objective
    return where(gap < 1, maximum(gap, 0), 1) * load(lanes, LIVE)


@helper
def _prove(node: Node, bits: np.ndarray, block: Block, goal: Goal) -> None:
    """The objective, and the bound of `solvers.certificate` from duals shrunk into balance."""
    zero, lanes = zeros(block.weights), block.lanes
    positives, negatives = _sides(node, bits, block, True)
    store(lanes, IMBALANCE, positives - negatives)
    shrink_positive = shrink_negative = zero + 1
    if goal.mean_square:
        shrink_positive = like(zero, where(positives > negatives, negatives / positives, 1))
        shrink_negative = like(zero, where(negatives > positives, positives / negatives, 1))
    intercept = like(zero, load(lanes, INTERCEPT))
    objective = bound = zeros(lanes)
    _clear(block.check)
    for i in range(len(bits)):
        ahead = min(i + 2, len(bits) - 1)
        fetch_weights(node.shared, ahead, block.weights)
        fetch_weights(node.shared, ahead, block.check)
        cost, private = node.costs[i], node.private_squares[i]
        positive, beta = mask_of(zero, bits[i]), load(block.duals, i)
        z = dot(node.shared, i, block.weights, zero, nothing_ahead()) + beta * private + intercept
        objective += 0.5 * private * beta * beta - cost * log_sigmoid(where(positive, z, -z))
        beta *= where(positive, shrink_positive, shrink_negative)
        add_features(node.shared, i, block.check, beta, nothing_ahead())
        entropy = binary_entropy(minimum(abs(beta) * (1 / cost), 1))
        bound += cost * entropy - 0.5 * private * beta * beta
    store(lanes, OBJECTIVE, objective + half_square(block.weights, zeros(lanes)))
    store(lanes, BOUND, maximum(zeros(lanes), bound - half_square(block.check, zeros(lanes))))


@helper
def _start(node: Node, bits: np.ndarray, block: Block, goal: Goal, children: int) -> None:
    """Zero weights and their best intercept. A child that every row has, or none, has no optimum:
    it gets an intercept past all doubt, and is left alone."""
    lanes = block.lanes
    _clear(block.weights)
    _clear(block.duals)
    _clear(lanes)
    positives, negatives = _sides(node, bits, block, False)
    smaller, odds = minimum(positives, negatives), zeros(lanes)
    live = where(mask_of(odds, (1 << children) - 1), odds + 1, 0)
    if goal.mean_square:
        live, odds = where(smaller > 0, live, 0), log(positives) - log(negatives)
        reach = maximum(_REACH_TIMES_COST / smaller, _LEAST_REACH * goal.mean_square)
        store(lanes, REACH, where(live > 0, reach, 0))
    settled = where(positives > 0, like(odds, _CERTAIN), -_CERTAIN)
    store(lanes, INTERCEPT, where(live > 0, odds, settled))
    store(lanes, OBJECTIVE, smaller * _FIRST_OBJECTIVE)
    store(lanes, LIVE, live)
    store(lanes, OPTIMISM, live)
    store(lanes, ESTIMATE, live / _EXPECTED_FALL)


@helper
def _deal(order: np.ndarray, seed: np.uint64) -> np.uint64:
    """All rows, in short runs that come in a random order."""
    runs = len(order) // _RUN
    for k in range(len(order)):
        order[k] = k
    seed = shuffle(order[:runs], seed)
    for run in range(runs - 1, -1, -1):
        first = order[run] * _RUN
        for k in range(_RUN):
            order[run * _RUN + k] = first + k
    return seed


@helper
def _epoch(node: Node, bits: np.ndarray, block: Block, tol: float, seed: np.uint64) -> None:
    rows = len(bits)
    mean_share = max(lane_max(load(block.lanes, ESTIMATE)) * _EXPECTED_FALL, tol) / rows
    seed, budget = _deal(block.order, seed), _REVISITS_A_ROW * rows
    count = _visit(node, bits, block, rows, mean_share)
    while 0 < count < budget:
        seed = shuffle(block.order[:count], seed)
        budget -= count
        count = _visit(node, bits, block, count, mean_share)


@kernel
def ascend(
    node: Node, number: int, children: int, block: Block, goal: Goal, first: int, last: int
) -> tuple[int, float]:
    """Run epochs `first` to `last` of block `number`, which has `children` lanes in use. Returns
    the epochs done and the worst lane's gap, which is above `tol` if more are needed."""
    bits, lanes, gap = node.bits[number], block.lanes, np.inf
    if first == 0:
        _start(node, bits, block, goal, children)
    for epoch in range(first, last):
        before = load(lanes, ESTIMATE)
        _epoch(node, bits, block, goal.tol, np.uint64(goal.seed + (number << 20) + epoch))
        # What an epoch adds up lags behind its end by about an epoch's fall.
        now, optimism = load(lanes, ESTIMATE), load(lanes, OPTIMISM)
        fall = maximum(minimum(now / (before + TINY), 1), _FASTEST_FALL if epoch else 1.0)
        estimate = now * fall * optimism
        gap = lane_max(where(estimate < 1, estimate, load(lanes, LIVE)))
        if goal.proves and (gap <= goal.tol or epoch == last - 1):
            _prove(node, bits, block, goal)
            proven = gaps(lanes, load(lanes, OBJECTIVE))
            surprise = maximum(minimum(proven / (estimate + TINY), _MOST_SURPRISE), 1)
            store(lanes, OPTIMISM, optimism * surprise)
            gap = lane_max(proven) + goal.rounding
        if gap <= goal.tol:
            return epoch + 1, gap
    return last, gap
