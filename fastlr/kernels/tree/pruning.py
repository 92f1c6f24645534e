"""Keeping the large weights of a fitted block, and the gap of what is kept."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import log_sigmoid
from fastlr.kernels.rows import dot, nothing_ahead
from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.elementary import exp, log
from fastlr.kernels.simd.lanes import (
    WIDTH,
    Lanes,
    bits_of,
    lane,
    lane_max,
    like,
    lowest_bit,
    mask_of,
    rounded,
    where,
)
from fastlr.kernels.tree.ascent import (
    INTERCEPT,
    OBJECTIVE,
    Block,
    fetch_weights,
    gaps,
    half_square,
)
from fastlr.kernels.tree.gathering import Entries, Node
from fastlr.runtime.jit import helper, kernel

_SAMPLE = 512  # weights of each kind, shared and private, that a cut is judged on
_EASILY_MISSED = 32  # the weights of a child with a row or two, which a sample passes by
_DEAREST = 0.04  # what pruning may add to a gap
_HALVINGS, _LOG_RANGE = 7, 12.0  # they find the cut to within a tenth


class Pruning(NamedTuple):
    share: float  # of a child's objective that the penalty of its dropped weights comes to
    dropped_bits: int  # of each kept float32

    def gentler(self) -> "Pruning":
        return self._replace(share=self.share / 4 if self.share > 1e-4 else 0.0)

    def allows(self, gap: float, pruned_gap: float) -> bool:
        """Small weights that act together cost more than their penalty."""
        return not self.share or pruned_gap <= gap + _DEAREST


@helper
def _penalty_below(node: Node, block: Block, cut: Lanes) -> Lanes:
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
def _cut(node: Node, block: Block, share: float) -> Lanes:
    """The search runs down from the cut at which a few missed weights would use up the share."""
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
    node: Node, number: int, block: Block, pruning: Pruning, proves: int, out: Entries
) -> tuple[int, float]:
    """Write the weights that are kept to `out`. Returns how many they are and, if it `proves`,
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
