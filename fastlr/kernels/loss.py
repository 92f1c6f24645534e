"""The logistic and softmax losses on lanes, stable at any margin."""

import numpy as np

from fastlr.kernels.simd.access import load, store, zeros
from fastlr.kernels.simd.elementary import exp, log, log1p
from fastlr.kernels.simd.lanes import Lanes, lane_max, lane_sum, like, maximum, minimum, where
from fastlr.runtime.jit import helper


@helper
def sigmoid(z: Lanes) -> Lanes:
    small = exp(-abs(z))
    return where(z > 0, 1, small) / (1 + small)


@helper
def log_sigmoid(z: Lanes) -> Lanes:
    """ln σ(z). The cross-entropy of a row with margin m is −log_sigmoid(m)."""
    return minimum(z, 0) - log1p(exp(-abs(z)))


@helper
def binary_entropy(p: Lanes) -> Lanes:
    small = minimum(p, 1 - p)
    return (1 - small) * log1p(small / (1 - small)) - small * log(small)


@helper
def softmax(scores: np.ndarray, blocks: int) -> Lanes:
    """Turn `scores[:blocks]` into probabilities. Returns their log-sum-exp, in every lane."""
    top = load(scores, 0)
    for block in range(1, blocks):
        top = maximum(top, load(scores, block))
    top = like(top, lane_max(top))
    total = zeros(scores)
    for block in range(blocks):
        weight = exp(load(scores, block) - top)
        store(scores, block, weight)
        total += weight
    total = like(total, lane_sum(total))
    inverse = 1 / total
    for block in range(blocks):
        store(scores, block, load(scores, block) * inverse)
    return top + log(total)
