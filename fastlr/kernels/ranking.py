"""The best few of each row's scores."""

import numpy as np

from fastlr.kernels.simd.access import load_run
from fastlr.kernels.simd.lanes import WIDTH, bits_of, lowest_bit
from fastlr.runtime.jit import helper, kernel


@helper
def _is_worse(scores: np.ndarray, a: int, b: int) -> bool:
    return (scores[a] < scores[b]) | ((scores[a] == scores[b]) & (a > b))


@helper
def _sink(scores: np.ndarray, heap: np.ndarray, at: int, place: int) -> None:
    """Put `place` at `at` or under it, in a heap that has its worst on top."""
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        child += _is_worse(scores, heap[min(child + 1, len(heap) - 1)], heap[child])
        if not _is_worse(scores, heap[child], place):
            break
        heap[at], at = heap[child], child
    heap[at] = place


@kernel
def best_places(scores: np.ndarray, out: np.ndarray) -> None:
    """Best first, and of equal scores the earlier. `out` has no more columns than `scores`."""
    count, width = out.shape[1], scores.shape[1]
    for i in range(len(scores)):
        row, heap = scores[i], out[i]
        for k in range(count - 1, -1, -1):
            _sink(row, heap, k, k)
        for start in range(count, width, WIDTH):
            better = bits_of(load_run(row, start, width, -np.inf) > row[heap[0]])
            while better:
                place = start + lowest_bit(better)
                if row[place] > row[heap[0]]:
                    _sink(row, heap, 0, place)
                better &= better - 1
        for last in range(count - 1, 0, -1):
            worst = heap[0]
            _sink(row, heap[:last], 0, heap[last])
            heap[last] = worst
