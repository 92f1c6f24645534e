"""Bringing the shards' copies of the weights together."""

import numpy as np

from fastlr.runtime.tasks import Tasks

STRIPES = 16  # tasks for each block

_TILE = 2048  # numbers; the first-level cache holds them while the copies stream past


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
