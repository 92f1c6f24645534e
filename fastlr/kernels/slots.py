"""Counting the buckets of a stream, and giving each a slot for its weights when it needs one."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.csr import later_feature
from fastlr.kernels.simd import prefetch
from fastlr.runtime.jit import kernel
from fastlr.spec.arrays import Rows

_MOST_COUNTED = 2**31 - 1
_AHEAD = np.uint64(32)


class Slots(NamedTuple):
    """Slots are numbered from 1 as they are given, so the common ones lie together."""

    of_bucket: np.ndarray  # its slot or, if it has none, minus the number of rows that had it
    frequencies: np.ndarray  # of each slot


@kernel
def count(rows: Rows, slots: Slots, out: np.ndarray, so_far: np.ndarray) -> None:
    """Count the rows' buckets, and fill `out` with each entry's slot, or 0. `so_far`, unless it is
    empty, gets the number of rows up to this one that have the bucket."""
    for k in range(np.uint64(len(out))):
        prefetch(slots.of_bucket, later_feature(rows, k))
        found = out[k] = slots.of_bucket[np.uint32(rows.indices[k])]
        if -_MOST_COUNTED < found <= 0:
            slots.of_bucket[np.uint32(rows.indices[k])] = found - 1
    last = np.uint64(len(out) - 1)
    for k in range(np.uint64(len(out))):
        prefetch(slots.frequencies, out[min(k + _AHEAD, last)])
        found = np.int64(out[k])
        slot = out[k] = np.uint32(max(found, 0))
        frequency = slots.frequencies[slot] = min(slots.frequencies[slot] + 1, _MOST_COUNTED)
        if len(so_far):
            so_far[k] = frequency if found > 0 else 1 - found


@kernel
def frequencies(rows: Rows, slots: Slots, known: np.ndarray, out: np.ndarray) -> None:
    """How many rows have the bucket of each entry. `known` has its slot, or 0."""
    for k in range(np.uint64(len(out))):
        slot = known[k] or slots.of_bucket[rows.indices[k]]
        out[k] = slots.frequencies[np.uint32(slot)] if slot > 0 else -slot


@kernel
def assign(rows: Rows, slots: Slots, given: int, most: int, out: np.ndarray) -> tuple[int, int]:
    """Find or give a slot for each entry that has a value and a 0 in `out`. Returns how many slots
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
