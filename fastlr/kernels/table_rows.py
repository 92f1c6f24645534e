"""From the values of a table's columns to CSR rows. Saved models depend on the hashes."""

import numpy as np

from fastlr.kernels.hashed import bucket_of, merge_repeats, mixed
from fastlr.kernels.simd.access import prefetch
from fastlr.runtime.jit import helper, kernel
from fastlr.spec.arrays import Rows

_AHEAD = 64


@kernel
def bin_values(values: np.ndarray, knots: np.ndarray, bins: np.ndarray, trend: np.ndarray) -> None:
    """The bin between two knots, from 1, or 0 for NaN; and the place among the knots, −1 to 1."""
    count = len(knots) - 1
    for row in range(len(values)):
        value, low = min(max(values[row], knots[0]), knots[count]), 0
        for k in range(1, count):
            low += value >= knots[k]
        width = knots[low + 1] / 2 - knots[low] / 2
        within = (value / 2 - knots[low] / 2) / width if width > 0 else 1.0
        is_known = values[row] == values[row]
        bins[row] = (low + 1) * is_known
        trend[row] = 2 * (low + within) / count - 1 if is_known else 0.0


@helper
def _may_repeat(indices: np.ndarray, start: int, stop: int, marks: np.ndarray, mark: int) -> bool:
    """Whether two have the same low bits, or one meets a stale `mark`: true of few rows."""
    is_met = False
    for k in range(np.uint64(start), np.uint64(stop)):
        place = np.uint64(indices[k] & (len(marks) - 1))
        is_met |= marks[place] == mark
        marks[place] = mark
    return is_met


@kernel
def hash_rows(
    codes: np.ndarray,
    values: np.ndarray,
    pairs: np.ndarray,
    pair_value: float,
    slots: np.ndarray,
    marks: np.ndarray,
    out: Rows,
) -> None:
    """`codes` and `values` are (terms, rows). Each term that is not 0 is a feature, as is each of
    the `pairs` of terms. Equal buckets are added up, if there are `slots` for that."""
    filled = out.indptr[0] = 0
    for row in range(codes.shape[1]):
        start = filled
        for term in range(len(codes)):
            out.indices[np.uint64(filled)] = bucket_of(codes[term, row])
            out.values[np.uint64(filled)] = values[term, row]
            filled += values[term, row] != 0
        for k in range(len(pairs)):
            both = mixed(codes[pairs[k, 0], row]) + mixed(codes[pairs[k, 1], row])
            out.indices[np.uint64(filled)], out.values[np.uint64(filled)] = (
                bucket_of(both),
                pair_value,
            )
            filled += 1
        if len(slots) and _may_repeat(out.indices, start, filled, marks, np.uint16(row + 1)):
            filled = merge_repeats(out.indices, out.values, start, filled, slots)
        out.indptr[row + 1] = filled


@kernel
def count_to_two(buckets: np.ndarray, counts: np.ndarray) -> None:
    """Stopping at two lets a count be a byte: a quarter of the room of `csr.count_features`."""
    for k in range(len(buckets)):
        prefetch(counts, buckets[min(k + _AHEAD, len(buckets) - 1)])
        counts[np.uint64(buckets[k])] = min(counts[np.uint64(buckets[k])] + 1, 2)


@kernel
def append_features(rows: Rows, first: int, factor: float, ends: np.ndarray, out: Rows) -> None:
    """Put each row, renumbered from `first` and times `factor`, at its place in `ends`."""
    for row in range(len(ends)):
        at = np.uint64(ends[row])
        for k in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            out.indices[at], out.values[at] = rows.indices[k] + first, rows.values[k] * factor
            at += np.uint64(1)
        ends[row] = at
