"""Fitting one node of a label tree: gather its rows, solve, and prune.

Each child k minimises  Σ cᵢ·log(1 + exp(−yᵢₖ·(xᵢ·wₖ + bₖ))) + ½‖wₖ‖²  over the rows that reach the
node, where yᵢₖ = 1 if the row has a label under k, and else −1 (Jasinska et al. 2016).

The solver is that of `sdca_epoch`, shaped for many small problems in which most rows are easy: a
row takes a step only if its share of the gap is worth one, and rows with large shares are visited
again before the next epoch. A row's dual is kept as β = c·y·α, so that w = Σ βᵢ·xᵢ.

`places` has an entry for each feature of the whole data, and is zeros before and after a call.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Members, Rows
from fastlr.kernels.loss import binary_entropy, exp, log, log_sigmoid, sigmoid
from fastlr.kernels.ordering import shuffle
from fastlr.kernels.rows import add_features, dot, nothing_ahead, prefetch_run
from fastlr.kernels.simd import (
    WIDTH,
    Lanes,
    bits_of,
    lane,
    lane_max,
    like,
    load,
    lowest_bit,
    mask_of,
    maximum,
    minimum,
    prefetch,
    rounded,
    store,
    where,
    zeros,
)
from fastlr.runtime.jit import helper, kernel, subroutine
from fastlr.solve.sdca_kernel import GAP_DECAY, TINY, approach_dual, rough_terms

_ROWS_AHEAD = 4

# The rows of `BlockState.lanes`. The intercept rides on a constant feature whose square is REACH,
# and is penalised toward a centre that moves to it each epoch. IMBALANCE is Σ βᵢ, which that drives
# to 0. CORRECTION is how far the ESTIMATE of the gap has been below the proof.
LANE_ROWS = 8
LIVE, INTERCEPT, REACH, IMBALANCE, OBJECTIVE, BOUND, ESTIMATE, CORRECTION = range(LANE_ROWS)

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

_SAMPLE = 512  # weights of each kind, shared and private, that a cut is judged on
_EASILY_MISSED = 32  # the weights of a child with a row or two, which a sample passes by
_DEAREST = 0.04  # what pruning may add to a gap
_HALVINGS, _LOG_RANGE = 7, 12.0  # they find the cut to within a tenth


class Node(NamedTuple):
    """A node's rows. A feature that only one of them has is private: its weight is that row's dual
    times its value, so it needs no place among the weights while they are fitted."""

    shared: Rows  # numbered from 0
    private: Rows  # numbered as in the whole data
    features: np.ndarray  # the number that each shared feature has in the whole data
    costs: np.ndarray  # (rows,): C·s
    squares: np.ndarray  # ‖x‖²
    private_squares: np.ndarray  # the part of that which is private
    bits: np.ndarray  # (blocks, rows): bit k is set if the row belongs to the child in lane k


@kernel
def gather(rows: Rows, picked: np.ndarray, places: np.ndarray, node: Node) -> int:
    """Fill `node`, but for its costs and bits. Return the number of shared features. The arrays
    of entries need room for all, and one to spare."""
    shared, private = node.shared, node.private
    at = np.uint64(0)
    for place, i in enumerate(picked):
        prefetch(rows.indptr, picked[min(place + 2 * _ROWS_AHEAD, len(picked) - 1)])
        coming = rows.indptr[picked[min(place + _ROWS_AHEAD, len(picked) - 1)]]
        for line in range(2):
            prefetch(rows.indices, coming + 16 * line)
            prefetch(rows.values, coming + 16 * line)
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            shared.indices[at], shared.values[at] = rows.indices[k], rows.values[k]
            places[rows.indices[k]] -= 1
            at += np.uint64(1)
        shared.indptr[place + 1] = at

    # A count is negative and a new number positive. Nothing below branches on a feature.
    k = kept = aside = np.uint64(0)
    count = shared.indptr[0] = private.indptr[0] = 0
    for i in range(len(picked)):
        square = private_square = 0.0
        while k < np.uint64(shared.indptr[i + 1]):
            j, x = shared.indices[k], shared.values[k]
            known = places[j]
            is_private, is_new = known == -1, known < -1
            node.features[np.uint64(count)] = j
            count += is_new
            places[j] = number = max(known, 0) + is_new * count
            shared.indices[kept], shared.values[kept] = number - 1, x
            private.indices[aside], private.values[aside] = j, x
            kept, aside = kept + np.uint64(not is_private), aside + np.uint64(is_private)
            square += np.float64(x) * x
            private_square += np.float64(x) * x * is_private
            k += np.uint64(1)
        shared.indptr[i + 1], private.indptr[i + 1] = kept, aside
        node.squares[i], node.private_squares[i] = square, private_square
    for j in node.features[:count]:
        places[j] = 0
    return count


@kernel
def mark(
    members: Members, edges: np.ndarray, picked: np.ndarray, row_places: np.ndarray, node: Node
) -> None:
    """Fill `node.bits`. Child k has the labels from `edges[k]` up to `edges[k + 1]`."""
    for place, i in enumerate(picked):
        row_places[i] = place
    for block in range(len(node.bits)):
        for place in range(len(picked)):
            node.bits[block, place] = 0
    for child in range(len(edges) - 1):
        for i in members.rows[members.starts[edges[child]] : members.starts[edges[child + 1]]]:
            node.bits[child // WIDTH, row_places[i]] |= 1 << child % WIDTH


class Entries(NamedTuple):
    """Weights of one node, in any order."""

    features: np.ndarray
    children: np.ndarray
    values: np.ndarray


@kernel
def tally(features: np.ndarray, places: np.ndarray, distinct: np.ndarray) -> int:
    """List the distinct features and return their number. It leaves their counts in `places`, for
    `arrange` to use and clear."""
    count = np.uint64(0)
    for j in features:
        distinct[count] = j
        count += np.uint64(places[j] == 0)
        places[j] += 1
    return np.int64(count)


@kernel
def arrange(entries: Entries, places: np.ndarray, out: Entries, counts: np.ndarray) -> None:
    """A stable counting sort into the order of `out.features`, which has each feature once."""
    start = 0
    for k, j in enumerate(out.features):
        counts[k] = places[j]
        places[j], start = start, start + places[j]
    for k, j in enumerate(entries.features):
        at = np.uint64(places[j])
        out.children[at], out.values[at] = entries.children[k], entries.values[k]
        places[j] += 1
    for j in out.features:
        places[j] = 0


class BlockState(NamedTuple):
    weights: np.ndarray  # (shared features,) lanes
    check: np.ndarray  # like `weights`: v(α), made anew for the proof
    duals: np.ndarray  # (rows,) lanes
    order: np.ndarray  # (rows,)
    row_gaps: np.ndarray  # (rows,): what another visit is likely to gain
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
def _look_ahead(node: Node, bits: np.ndarray, block: BlockState, place: int, last: int) -> None:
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
def _visit(node: Node, bits: np.ndarray, block: BlockState, count: int, mean_share: float) -> int:
    """Visit the first `count` of `block.order`, and move those that are worth another visit to
    its front. Return how many those are. A visit to all rows is an epoch."""
    zero, lanes, is_epoch = zeros(block.weights), block.lanes, count == len(bits)
    reach, imbalance = like(zero, load(lanes, REACH)), like(zero, load(lanes, IMBALANCE))
    centre = like(zero, load(lanes, INTERCEPT)) - imbalance * reach * (0 if is_epoch else 1)
    gap_scale = like(zero, load(lanes, LIVE) / (load(lanes, OBJECTIVE) + TINY))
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
        row_objective, row_gap = rough_terms(dual, wrong, margin, 0.0)
        objective += row_objective * cost
        gap += row_gap * cost
        share = lane_max(row_gap * gap_scale) * cost
        if share > _WORTH_A_STEP * mean_share:
            p, rest = approach_dual(dual, wrong, -margin, margin, cost * (node.squares[i] + reach))
            # To first order only: that leaves the margin exact, however stiff the row.
            new = (p + p * (1 - p) * rest) * cost
            new = where(positive, new, -new)
            store(block.duals, i, new)
            add_features(node.shared, i, block.weights, new - beta, nothing_ahead())
            imbalance += new - beta
        block.row_gaps[i] = share if is_epoch else max(share, GAP_DECAY * block.row_gaps[i])
        block.order[kept] = i
        kept += block.row_gaps[i] > _WORTH_A_REVISIT * mean_share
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
def _sides(node: Node, bits: np.ndarray, block: BlockState, of_duals: bool) -> tuple[Lanes, Lanes]:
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
def _prove(node: Node, bits: np.ndarray, block: BlockState, goal: Goal) -> None:
    """The objective, and the bound of `solve.certificate` from duals shrunk into balance."""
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
def _start(node: Node, bits: np.ndarray, block: BlockState, goal: Goal, children: int) -> None:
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
    store(lanes, CORRECTION, live)
    store(lanes, ESTIMATE, live / _EXPECTED_FALL)


@helper
def _shuffle_runs(order: np.ndarray, seed: np.uint64) -> np.uint64:
    """Shuffle the rows in short runs, which keeps memory access local."""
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
def _epoch(node: Node, bits: np.ndarray, block: BlockState, tol: float, seed: np.uint64) -> None:
    rows = len(bits)
    mean_share = max(lane_max(load(block.lanes, ESTIMATE)) * _EXPECTED_FALL, tol) / rows
    seed, budget = _shuffle_runs(block.order, seed), _REVISITS_A_ROW * rows
    count = _visit(node, bits, block, rows, mean_share)
    while 0 < count < budget:
        seed = shuffle(block.order[:count], seed)
        budget -= count
        count = _visit(node, bits, block, count, mean_share)


@kernel
def ascend(
    node: Node, number: int, children: int, block: BlockState, goal: Goal, first: int, last: int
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
        now, correction = load(lanes, ESTIMATE), load(lanes, CORRECTION)
        fall = maximum(minimum(now / (before + TINY), 1), _FASTEST_FALL if epoch else 1.0)
        estimate = now * fall * correction
        gap = lane_max(where(estimate < 1, estimate, load(lanes, LIVE)))
        if goal.proves and (gap <= goal.tol or epoch == last - 1):
            _prove(node, bits, block, goal)
            proven = gaps(lanes, load(lanes, OBJECTIVE))
            surprise = maximum(minimum(proven / (estimate + TINY), _MOST_SURPRISE), 1)
            store(lanes, CORRECTION, correction * surprise)
            gap = lane_max(proven) + goal.rounding
        if gap <= goal.tol:
            return epoch + 1, gap
    return last, gap


class Pruning(NamedTuple):
    share: float  # of a child's objective that the penalty of its dropped weights comes to
    dropped_bits: int  # of each kept float32

    def gentler(self) -> "Pruning":
        return self._replace(share=self.share / 4 if self.share > 1e-4 else 0.0)

    def allows(self, gap: float, pruned_gap: float) -> bool:
        """Whether pruning cost little enough. Small weights that act together can cost more."""
        return not self.share or pruned_gap <= gap + _DEAREST


@helper
def _penalty_below(node: Node, block: BlockState, cut: Lanes) -> Lanes:
    """About ½ Σ w² over the weights under `cut`, from evenly spaced features and rows."""
    shared = private = zeros(block.weights)
    rows, features = node.private, len(block.weights)
    feature_step = features // _SAMPLE + 1
    for j in range(feature_step // 2, features, feature_step):
        w = load(block.weights, j)
        shared += where(abs(w) < cut, w * w, 0)
    row_step = max(min(rows.indptr[-1] // _SAMPLE, len(block.duals) // 32), 1)
    for i in range(0, len(block.duals), row_step):
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            w = load(block.duals, i) * rows.values[k]
            private += where(abs(w) < cut, w * w, 0)
    return 0.5 * (shared * feature_step + private * row_step)


@helper
def _cut(node: Node, block: BlockState, share: float) -> Lanes:
    """Each lane's pruning threshold, sought downward from where a few weights use the share."""
    allowed = like(zeros(block.weights), load(block.lanes, OBJECTIVE) * share)
    step = _LOG_RANGE
    low = 0.5 * log(allowed * (2 / _EASILY_MISSED)) - step
    for _ in range(_HALVINGS):
        step /= 2
        low = where(_penalty_below(node, block, exp(low + step)) > allowed, low, low + step)
    return exp(low)


@helper
def _emit(weights: Lanes, feature: int, first_child: int, out: Entries, count: int) -> int:
    bits = bits_of(abs(weights) > 0)
    while bits:
        k, at = lowest_bit(bits), np.uint64(count)
        out.features[at], out.children[at] = feature, first_child + k
        out.values[at] = lane(weights, k)
        bits &= bits - 1
        count += 1
    return count


@kernel
def keep(
    node: Node, number: int, block: BlockState, pruning: Pruning, proves: int, out: Entries
) -> tuple[int, float]:
    """Write the weights that are kept to `out`. Return how many they are and, if it `proves`,
    the worst lane's gap with those alone. Only `block.check` changes, so it can be run again."""
    zero, first_child, count = zeros(block.weights), number * WIDTH, 0
    cut = _cut(node, block, pruning.share) if pruning.share else zero
    for j in range(len(block.weights)):
        w = load(block.weights, j)
        w = where(abs(w) > cut, rounded(w, pruning.dropped_bits), 0)
        store(block.check, j, w)
        count = _emit(w, node.features[j], first_child, out, count)
    bits, private, objective = node.bits[number], node.private, zeros(block.lanes)
    intercept = like(zero, load(block.lanes, INTERCEPT))
    for i in range(len(bits)):
        beta, z, square = load(block.duals, i), intercept, zero
        for k in range(np.uint64(private.indptr[i]), np.uint64(private.indptr[i + 1])):
            w = beta * private.values[k]
            w = where(abs(w) > cut, rounded(w, pruning.dropped_bits), 0)
            count = _emit(w, private.indices[k], first_child, out, count)
            z += w * private.values[k]
            square += w * w
        if proves:
            fetch_weights(node.shared, min(i + 2, len(bits) - 1), block.check)
            z += dot(node.shared, i, block.check, zero, nothing_ahead())
            margin = where(mask_of(zero, bits[i]), z, -z)
            objective += 0.5 * square - node.costs[i] * log_sigmoid(margin)
    objective += half_square(block.check, zeros(block.lanes))
    return count, lane_max(gaps(block.lanes, objective))
