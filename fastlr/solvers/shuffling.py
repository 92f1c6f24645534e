"""The order in which per-example solvers visit the rows."""

import numpy as np

from fastlr.parts.batch import Batch
from fastlr.runtime.tasks import LONGEST_CALL
from fastlr.solvers.problem import Problem

_RUN = 16  # rows; enough that the jump to them is a small part of their time
_STRATA = 32  # runs in flight; the cache still holds the place in each
_LONGEST_TAIL = 16_384  # rows drawn singly, at the full price of a jump each


def epoch_rng(problem: Problem, epoch: int) -> np.random.Generator | None:
    """A function of the seed and the epoch alone, so that a resumed run repeats it."""
    options = problem.options
    return np.random.default_rng([options.random_state, epoch]) if options.shuffle else None


def row_order(count: int, rng: np.random.Generator | None) -> np.ndarray:
    """The order in which to visit `count` rows.

    A jump to a random row costs as much as sixty nonzeros, mostly in address translation. So a
    large matrix is shuffled in runs of 16 rows. 32 runs, one from each 32nd of the matrix, take
    turns row by row, which mixes the classes of a sorted file better than chance does. The
    last rows weigh most in the result, and neighbours are often alike, so those are drawn singly.
    """
    if rng is None:
        return np.arange(count, dtype=np.uint32)
    if count < 16 * _RUN * _STRATA:
        return rng.permutation(count).astype(np.uint32)
    runs = np.arange(-(-count // (_RUN * _STRATA)) * _STRATA).reshape(_STRATA, -1)
    starts = rng.permuted(rng.permuted(runs, axis=1).T, axis=1).astype(np.uint32) * _RUN
    order = (starts[:, None, :] + np.arange(_RUN, dtype=np.uint32)[:, None]).ravel()
    stride = max(_RUN, count // _LONGEST_TAIL)
    tail = rng.permutation(count // stride) * stride + rng.integers(stride, size=count // stride)
    early = np.ones(len(order), bool)
    early[count:] = early[tail] = False
    return np.concatenate([order[early[order]], tail.astype(np.uint32)])


def stretches(
    order: np.ndarray, batch: Batch, problem: Problem, least: int = 1
) -> list[np.ndarray]:
    """`order` cut into at least `least` stretches, each short enough to end soon after Ctrl-C."""
    work = batch.nonzeros * (problem.wave.blocks if problem.wave.softmax else 1)
    return np.array_split(order, max(least, work // LONGEST_CALL + 1))
