"""Shards of rows, which give SDCA work for more cores than it has blocks of classes."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels import merging
from fastlr.kernels.simd.access import aligned_zeros
from fastlr.parts.batch import Batch
from fastlr.solvers.wave import Wave

MOST_TASKS = 16

# A merge touches every weight and wakes the threads, so between two merges a shard gets this many
# nonzeros for each feature, and this many in all. A block of lanes is dearer to merge, and is worth
# it sooner under softmax, which has no other tasks.
_NONZEROS_A_FEATURE, _NONZEROS_A_SOFTMAX_FEATURE, _NONZEROS_A_BLOCK_FEATURE = 1.5, 3, 12
_SMALLEST_STRETCH = 100_000
_WEIGHTS_A_VISIT = 4  # that are merged in the time of a visit to a nonzero


class Cut(NamedTuple):
    shards: int = 1
    merges: int = 1  # in a pass


def cut_of(batch: Batch, wave: Wave, most: int) -> Cut:
    """As many shards as the rows pay for, up to `most` and to `MOST_TASKS` with the blocks. They
    drift apart, so n of them meet n² times in a pass, or at least half as often."""
    lanes = _NONZEROS_A_SOFTMAX_FEATURE if wave.softmax else _NONZEROS_A_BLOCK_FEATURE
    stretch = batch.n_features * (lanes if wave.width > 1 else _NONZEROS_A_FEATURE)
    stretches = int(batch.nonzeros // max(stretch, _SMALLEST_STRETCH))
    tasks, shards = 1 if wave.softmax else wave.blocks, 1
    while 2 * shards <= most and shards * tasks < MOST_TASKS:
        if stretches < (2 if shards * tasks == 1 else (2 * shards) ** 3 // 2):
            break
        shards *= 2
    return Cut(shards, max(min(stretches // shards, shards**2), 1))


class Copies:
    """Of the weights, for the shards after the first. They are kept from pass to pass."""

    def __init__(self) -> None:
        self._room = np.zeros(0)

    def of(self, weights: np.ndarray, shards: int) -> np.ndarray:
        """Room for them, which `merge` fills."""
        if len(self._room) < shards - 1 or self._room.ndim == 1:
            self._room = aligned_zeros((shards - 1, *weights.shape), weights.dtype)
        return self._room[: shards - 1]


def merge(
    weights: np.ndarray, copies: np.ndarray, blocks: np.ndarray, threads: int, *, mean: bool = True
) -> None:
    """Set the weights of `blocks` and their copies to their mean, or else to the weights."""
    if len(copies):
        flat = weights.reshape(len(weights), -1), copies.reshape(*copies.shape[:2], -1)
        tasks = np.add.outer(blocks * merging.STRIPES, np.arange(merging.STRIPES)).ravel()
        work = copies.size // _WEIGHTS_A_VISIT
        merging.merge.run(tasks, *flat, len(copies) * mean, threads=threads, work=work)
