"""From scores to probabilities or their logarithms, in place, and finite at any margin."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.loss import log_sigmoid, sigmoid
from fastlr.kernels.simd.access import load_run, store_run
from fastlr.kernels.simd.elementary import exp, log
from fastlr.kernels.simd.lanes import WIDTH, lane_max, lane_sum, like, maximum, minimum
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks

SIGMOID, SOFTMAX, NORMALISED_SIGMOID = range(3)

_LEAST_PLAIN_SCORE = -30.0  # if a row's best score is above this, its sigmoids cannot all vanish


class Link(NamedTuple):
    """SIGMOID is σ(scale·z + shift), SOFTMAX is softmax(scale·z), and NORMALISED_SIGMOID is
    softmax(scale·ln σ(z)), which at a scale of 1 is σ(z) / Σ σ(z)."""

    kind: int
    scale: float
    shift: float
    logarithm: int


@helper
def _sigmoids(z: np.ndarray, link: Link) -> None:
    for k in range(0, len(z), WIDTH):
        logit = load_run(z, k, len(z), 0.0) * link.scale + link.shift
        store_run(z, k, len(z), log_sigmoid(logit) if link.logarithm else sigmoid(logit))


@helper
def _largest(z: np.ndarray) -> float:
    top = load_run(z, 0, len(z), -np.inf)
    for k in range(WIDTH, len(z), WIDTH):
        top = maximum(top, load_run(z, k, len(z), -np.inf))
    return lane_max(top)


@helper
def _normalise(z: np.ndarray, link: Link) -> None:
    top, total = _largest(z), load_run(z, 0, 0, 0.0)
    # The plain quotient needs no logarithm and half the exponentials.
    plain = link.kind == NORMALISED_SIGMOID and link.scale == 1 and not link.logarithm
    plain = plain and top > _LEAST_PLAIN_SCORE
    if link.kind == NORMALISED_SIGMOID and not plain:
        _sigmoids(z, Link(SIGMOID, 1.0, 0.0, 1))
        top = _largest(z)
    for k in range(0, len(z), WIDTH):
        scores = load_run(z, k, len(z), -np.inf)
        logit = (scores - top) * link.scale
        share = sigmoid(scores) if plain else exp(logit)
        store_run(z, k, len(z), logit if link.logarithm else share)
        total += share
    total = like(total, lane_sum(total))
    normaliser = log(total) if link.logarithm else total
    for k in range(0, len(z), WIDTH):
        kept = load_run(z, k, len(z), 0.0)
        store_run(z, k, len(z), kept - normaliser if link.logarithm else minimum(kept / total, 1))


@Tasks
def apply(chunk: int, chunks: int, link: Link, scores: np.ndarray, classes: int) -> None:
    """`scores` has `classes` for one row after another. The rows are cut into `chunks`."""
    rows = len(scores) // classes
    ours = scores[rows * chunk // chunks * classes : rows * (chunk + 1) // chunks * classes]
    if link.kind == SIGMOID:
        _sigmoids(ours, link)
    else:
        for start in range(0, len(ours), classes):
            _normalise(ours[start : start + classes], link)
