"""Counting the buckets of a stream, and giving each a slot for its weights when it needs one."""

from typing import NamedTuple

import numpy as np

from fastlr.data.csr_kernel import later_feature
from fastlr.kernels.arrays import Rows
from fastlr.kernels.simd import prefetch
from fastlr.runtime.jit import kernel

_MOST_COUNTED = 2**31 - 1


class Slots(NamedTuple):
    """Slots are numbered from 1 as they are given, so the common ones lie together."""

    of_bucket: np.ndarray  # its slot or, if it has none, minus the number of rows that had it
    frequencies: np.ndarray  # of each slot


@kernel
def count(rows: Rows, slots: Slots) -> None:
    for k in range(np.uint64(len(rows.indices))):
        prefetch(slots.of_bucket, later_feature(rows, k))
        found = slots.of_bucket[np.uint32(rows.indices[k])]
        if found > 0:
            slots.frequencies[found] = min(slots.frequencies[found] + 1, _MOST_COUNTED)
        elif found > -_MOST_COUNTED:
            slots.of_bucket[np.uint32(rows.indices[k])] = found - 1


@kernel
def look_up(rows: Rows, slots: Slots, out: np.ndarray, frequencies: np.ndarray) -> None:
    """Fill `out` with each entry's slot, or 0; and `frequencies`, unless it is empty."""
    for k in range(np.uint64(len(out))):
        prefetch(slots.of_bucket, later_feature(rows, k))
        out[k] = slots.of_bucket[np.uint32(rows.indices[k])]
    for k in range(np.uint64(len(frequencies))):
        known = slots.frequencies[np.uint32(max(out[k], 0))]
        frequencies[k] = known if out[k] > 0 else -out[k]
    for k in range(np.uint64(len(out))):
        out[k] = max(out[k], 0)


@kernel
def assign(rows: Rows, slots: Slots, given: int, most: int, out: np.ndarray) -> tuple[int, int]:
    """Find or give a slot for each entry that has a value and a 0 in `out`. Return how many slots
    are now given, and how many entries got none since `most` are."""
    refused = 0
    for k in range(np.uint64(len(out))):
        if out[k] == 0 and rows.values[k] != 0:
            found = slots.of_bucket[rows.indices[k]]
            if found <= 0 and given < most:
                given += 1
                slots.frequencies[given], found = -found, given
                slots.of_bucket[rows.indices[k]] = given
            out[k], refused = max(found, 0), refused + (found <= 0)
    return given, refused
