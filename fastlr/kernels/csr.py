"""Checking, selecting, counting and weighting the features of CSR rows."""

import math

import numpy as np

from fastlr.kernels.simd import WIDTH, bit_count, lane_sum, like, load_run, prefetch
from fastlr.runtime.jit import helper, kernel
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

FINE, BAD_INDEX, UNSORTED, DUPLICATES = range(4)

_AHEAD = 32  # nonzeros of notice for a table that no cache holds
_STAMPS = np.iinfo(np.uint16).max

COUNT, PRESENCE, LOGARITHM = range(3)
FREQUENCIES = {"count": COUNT, "binary": PRESENCE, "tfidf": LOGARITHM, "nb": PRESENCE}

_ONE_PLUS_LOG = 1 + np.log(np.arange(64).clip(1))


@helper
def _order(rows: Rows, first: int, last: int, n_features: int) -> int:
    """Judge the order and range of the indices, in flat loops over all rows, which vectorise."""
    indices = rows.indices[rows.indptr[first] : rows.indptr[last]]
    if len(indices) == 0:
        return FINE
    largest, descents = indices[0], 0
    following = indices[1:]
    for k in range(len(following)):
        largest = max(largest, following[k])
        descents += following[k] <= indices[k]
    if largest >= np.uint64(n_features):
        return BAD_INDEX
    for i in range(first, last):
        start = rows.indptr[i]
        if rows.indptr[first] < start < rows.indptr[i + 1]:
            descents -= rows.indices[start] <= rows.indices[start - 1]
    return UNSORTED if descents else FINE


@helper
def _has_duplicates(rows: Rows, first: int, last: int, seen: np.ndarray) -> bool:
    repeats = 0
    for i in range(first, last):
        stamp = np.uint16((i - first) % _STAMPS + 1)
        if stamp == 1:
            for j in range(len(seen)):
                seen[j] = 0
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            j = rows.indices[k]
            repeats += seen[j] == stamp
            seen[j] = stamp
    return repeats > 0


@Tasks
def inspect(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    n_features: int,
    seen: np.ndarray,
    norms: np.ndarray,
    verdicts: np.ndarray,
) -> None:
    """Fill `norms` with ‖xᵢ‖² and judge the indices. `indptr` must already be sound.

    If `seen` has room for every feature, unsorted rows without duplicates count as fine.
    """
    first, last = chunks[chunk], chunks[chunk + 1]
    verdict = _order(rows, first, last, n_features)
    if verdict == UNSORTED and seen.shape[1] == n_features:
        verdict = DUPLICATES if _has_duplicates(rows, first, last, seen[chunk]) else FINE
    verdicts[chunk] = verdict
    for i in range(first, last):
        total = load_run(norms, 0, 0, 0.0)
        k, stop = rows.indptr[i], rows.indptr[i + 1]
        while k < stop:
            values = like(total, load_run(rows.values, k, stop, 0.0))
            total += values * values
            k += WIDTH
        norms[i] = lane_sum(total)


@helper
def later_feature(rows: Rows, k: int) -> int:
    return rows.indices[min(k + np.uint64(_AHEAD), np.uint64(len(rows.indices) - 1))]


@helper
def place_in(lookup: np.ndarray, feature: int) -> tuple[np.uint64, np.uint64]:
    """How many features of a `Subset.lookup` come before this one, and 1 if it is among them."""
    word, bit = lookup[np.uint64(feature) >> np.uint64(5)], np.uint64(feature) & np.uint64(31)
    below = word & ((np.uint64(1) << bit) - np.uint64(1))
    return (word >> np.uint64(32)) + bit_count(below), word >> bit & np.uint64(1)


@kernel
def fill_lookup(ids: np.ndarray, lookup: np.ndarray) -> None:
    for feature in ids:
        lookup[feature >> 5] |= np.uint64(1 << (feature & 31))
    before = np.uint64(0)
    for k in range(len(lookup)):
        lookup[k], before = lookup[k] | before << np.uint64(32), before + bit_count(lookup[k])


@kernel
def select_features(rows: Rows, lookup: np.ndarray, out: Rows) -> None:
    """Renumber the features of `lookup`, and drop the others. `out` needs one spare entry."""
    kept = np.uint64(0)
    out.indptr[0] = 0
    for i in range(len(rows.indptr) - 1):
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            prefetch(lookup, np.int64(later_feature(rows, k)) >> 5)
            out.indices[kept], is_kept = place_in(lookup, rows.indices[k])
            out.values[kept] = rows.values[k]
            kept += is_kept  # no branch to mispredict
        out.indptr[i + 1] = kept


@kernel
def drop_zeros(dense: np.ndarray, out: Rows) -> None:
    """Copy a dense matrix into CSR. `out` needs one spare entry."""
    kept, spare = np.uint64(0), np.uint64(len(out.values) - 1)
    out.indptr[0] = 0
    for i in range(len(dense)):
        for j in range(dense.shape[1]):
            out.indices[kept], out.values[kept] = j, dense[i, j]
            kept = min(kept + np.uint64(dense[i, j] != 0), spare)
        out.indptr[i + 1] = kept


@kernel
def count_features(rows: Rows, wanted: np.ndarray, counts: np.ndarray) -> None:
    """Add to `counts` how many of the wanted rows have each feature."""
    for i in range(len(wanted)):
        if wanted[i]:
            for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
                prefetch(counts, later_feature(rows, k))
                counts[rows.indices[k]] += 1


@kernel
def count_down(rows: Rows, left: np.ndarray, found: np.ndarray) -> int:
    """Take 1 off `left` for each row that has a feature. Lists in `found` each feature that gets to
    0, with that row, and returns how many do."""
    count = 0
    for i in range(len(rows.indptr) - 1):
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            prefetch(left, later_feature(rows, k))
            if left[rows.indices[k]]:
                left[rows.indices[k]] -= 1
                found[count, 0], found[count, 1] = rows.indices[k], i
                count += left[rows.indices[k]] == 0
    return count


@kernel
def add_feature_sizes(rows: Rows, sample_weight: np.ndarray, sizes: np.ndarray) -> None:
    """Add Σ sᵢ·|xᵢⱼ| to `sizes[j]`."""
    for i in range(len(sample_weight)):
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            sizes[rows.indices[k]] += sample_weight[i] * abs(rows.values[k])


@helper
def _scale(values: np.ndarray, factor: float) -> None:
    for k in range(len(values)):
        values[k] *= np.float32(factor)


@Tasks
def weigh(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    frequency: int,
    factors: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = f(count) · factor. If there are `ends`, each row gets length 1, shared equally among
    the ranges of features that they end. A row lists its features range by range."""
    for i in range(chunks[chunk], chunks[chunk + 1]):
        start = k = rows.indptr[i]
        stop, filled = rows.indptr[i + 1], 0
        for kind in range(max(len(ends), 1)):
            first, square = k, 0.0
            while k < stop and (kind + 1 >= len(ends) or rows.indices[np.uint64(k)] < ends[kind]):
                x = np.float64(rows.values[np.uint64(k)])
                if frequency == PRESENCE:
                    x = 1.0
                elif frequency == LOGARITHM:
                    x = _ONE_PLUS_LOG[np.uint64(x)] if x < len(_ONE_PLUS_LOG) else 1 + math.log(x)
                if len(factors):
                    prefetch(factors, later_feature(rows, np.uint64(k)))
                    x *= factors[rows.indices[np.uint64(k)]]
                out[np.uint64(k)] = x
                square += x * x
                k += 1
            if len(ends) and square > 0:
                _scale(out[first:k], 1 / math.sqrt(square))
                filled += 1
        if filled > 1:
            _scale(out[start:stop], 1 / math.sqrt(filled))
