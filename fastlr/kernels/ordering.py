"""Random orders and partial sorts, for kernels that cannot go back to NumPy for them."""

import numpy as np

from fastlr.runtime.jit import helper, subroutine


@helper
def draw(seed: np.uint64, below: int) -> tuple[np.uint64, int]:
    """The next seed of Knuth's 64-bit congruential generator, and a number in [0, below)."""
    seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return seed, np.int64((seed >> np.uint64(32)) * np.uint64(below) >> np.uint64(32))


@helper
def shuffle(items: np.ndarray, seed: np.uint64) -> np.uint64:
    """In place. Return the next seed."""
    for last in range(len(items) - 1, 0, -1):
        seed, other = draw(seed, last + 1)
        items[last], items[other] = items[other], items[last]
    return seed


@subroutine
def largest_first(keys: np.ndarray, items: np.ndarray, count: int) -> None:
    """Move the `count` largest keys to the front, and their items with them (Hoare's find)."""
    low, high = 0, len(keys) - 1
    while low < count <= high:
        pivot, left, right = keys[(low + high) // 2], low, high
        while left <= right:
            while keys[left] > pivot:
                left += 1
            while keys[right] < pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                items[left], items[right] = items[right], items[left]
                left, right = left + 1, right - 1
        if count <= right:
            high = right
        else:
            low = left
