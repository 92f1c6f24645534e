"""Checking, selecting, counting, weighting and packing the features of CSR rows."""

import math

import numpy as np

from fastlr.kernels.arrays import FACTOR_LEVELS, PACKED_BIAS, PACKED_MAGNITUDE, PACKED_SHIFT, Rows
from fastlr.kernels.loss import log
from fastlr.kernels.simd import (
    WIDTH,
    bit_count,
    bits_of,
    feature_at,
    item_bits,
    lane_sum,
    like,
    load_full,
    load_run,
    low_bits,
    lowest_bit,
    prefetch,
    store_full,
    store_run,
    value_at,
    where,
)
from fastlr.runtime.jit import helper, kernel
from fastlr.runtime.tasks import Tasks

FINE, BAD_INDEX, UNSORTED, DUPLICATES = range(4)

TILE, ROOM = 2048, 16
_AHEAD = 64  # nonzeros of notice for a table that no cache holds
_STAMPS = np.iinfo(np.uint16).max

COUNT, PRESENCE, LOGARITHM = range(3)
FREQUENCIES = {"count": COUNT, "binary": PRESENCE, "tfidf": LOGARITHM, "nb": PRESENCE}

_FEW = 256  # counts below this are not worth a logarithm
_ONE_PLUS_LOG = (1 + np.log(np.arange(_FEW).clip(1))).astype(np.float32)
_ROWS_A_GATHER = 16


_SIGN = np.int32(-(1 << 31))
_HALF_STEP = (PACKED_MAGNITUDE & -PACKED_MAGNITUDE) // 2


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


@helper
def _fill_norms(rows: Rows, first: int, last: int, norms: np.ndarray) -> None:
    for i in range(first, last):
        total = load_run(norms, 0, 0, 0.0)
        k, stop = rows.indptr[i], rows.indptr[i + 1]
        while k < stop:
            values = like(total, load_run(rows.values, k, stop, 0.0))
            total += values * values
            k += WIDTH
        norms[i] = lane_sum(total)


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
    _fill_norms(rows, first, last, norms)


@Tasks
def measure(chunk: int, rows: Rows, chunks: np.ndarray, norms: np.ndarray) -> None:
    _fill_norms(rows, chunks[chunk], chunks[chunk + 1], norms)


@helper
def later_feature(rows: Rows, k: int) -> int:
    return rows.indices[min(k + np.uint64(_AHEAD), np.uint64(len(rows.indices) - 1))]


@helper
def _notice(rows: Rows, stop: int) -> int:
    """How far ahead a loop that ends at `stop` can prefetch."""
    return min(_AHEAD, len(rows.indices) - stop)


@helper
def place_in(lookup: np.ndarray, feature: int) -> tuple[np.uint64, np.uint64]:
    """How many features of a `Subset.lookup` come before this one, and 1 if it is among them."""
    word = np.uint64(lookup[np.uint64(feature) >> np.uint64(5)])
    bit = np.uint64(feature) & np.uint64(31)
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
def find_places(
    features: np.ndarray, ids: np.ndarray, starts: np.ndarray, shift: int, out: np.ndarray
) -> None:
    """The place of each feature among the sorted `ids`, or their number if it is absent. Those with
    `id >> shift == k` begin at `starts[k]`."""
    for k in range(len(features)):
        place, stop = starts[features[k] >> shift], starts[(features[k] >> shift) + 1]
        out[k] = len(ids)
        for at in range(np.uint64(place), np.uint64(stop)):
            out[k] = at if ids[at] == features[k] else np.uint64(out[k])


@helper
def _keep_placed(rows: Rows, start: int, stop: int, places: np.ndarray, out: Rows, row: int) -> int:
    """Append these entries with `places` for their features, but for those whose place is −1.

    `out.indptr[row]` counts the entries so far, for the first row that has not ended. Return that
    row.
    """
    kept = out.indptr[row]
    for k in range(start, stop, WIDTH):
        indices = load_full(places, k - start)
        bits = bits_of(indices < 1 << 31) & low_bits(stop - k)
        while rows.indptr[row] < min(k + WIDTH, stop):
            out.indptr[row] = kept + bit_count(bits & low_bits(rows.indptr[row] - k))
            row += 1
        if bits == low_bits(WIDTH):
            store_full(out.indices, kept, indices)
            store_full(out.values, kept, load_full(rows.values, k))
            kept += WIDTH
            continue
        for j in range(min(WIDTH, stop - k)):
            out.indices[np.uint64(kept)] = places[np.uint64(k - start + j)]
            out.values[np.uint64(kept)] = rows.values[np.uint64(k + j)]
            kept += bits >> j & 1  # no branch to mispredict
    out.indptr[row] = kept
    return row


@kernel
def select_features(rows: Rows, table: np.ndarray, places: np.ndarray, out: Rows) -> None:
    """Renumber the features that `table` has, and drop the others. It is a `Subset.lookup`, or has
    each feature's place or −1. `places` is room for TILE entries. `out` may share the indices and
    values of `rows`.

    They are found in a loop of their own, or each look at the table would wait for a store.
    """
    row = out.indptr[0] = 0
    for start in range(rows.indptr[0], rows.indptr[-1], TILE):
        stop, is_lookup = min(start + TILE, rows.indptr[-1]), item_bits(table) == 64
        features, later = rows.indices[start:stop], rows.indices[start + _notice(rows, stop) :]
        for k in range(len(features)):
            prefetch(table, later[k] >> 5 * is_lookup)
            if is_lookup:
                place, is_kept = place_in(table, features[k])
                places[k] = place | (is_kept - np.uint64(1))
            else:
                places[k] = table[features[k]]
        row = _keep_placed(rows, start, stop, places, out, row)
    for later_row in range(row + 1, len(out.indptr)):
        out.indptr[later_row] = out.indptr[row]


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
def add_feature_sizes(rows: Rows, sample_weight: np.ndarray, sizes: np.ndarray) -> None:
    """Add Σ sᵢ·|xᵢⱼ| to `sizes[j]`."""
    for i in range(len(sample_weight)):
        for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            sizes[rows.indices[k]] += sample_weight[i] * abs(rows.values[k])


@helper
def _scale(values: np.ndarray, start: int, stop: int, factor: float) -> None:
    for k in range(np.uint64(start), np.uint64(stop)):
        values[k] *= np.float32(factor)


@helper
def _first_from(rows: Rows, start: int, stop: int, feature: int) -> int:
    """Where a row's features stop being below `feature`."""
    for k in range(start, stop, WIDTH):
        later = bits_of(load_run(rows.indices, k, stop, feature) < feature) + 1
        if later < 1 << WIDTH:
            return k + lowest_bit(later)
    return stop


@helper
def _frequency(count: float, frequency: int) -> float:
    if frequency == LOGARITHM:
        return _ONE_PLUS_LOG[np.uint32(count)] if count < _FEW else np.float32(1 + math.log(count))
    return np.float32(count if frequency == COUNT else 1)


@helper
def _gather(
    rows: Rows,
    start: int,
    stop: int,
    frequency: int,
    factors: np.ndarray,
    gathers: int,
    out: np.ndarray,
) -> None:
    features, counts, own = rows.indices[start:stop], rows.values[start:stop], out[start:]
    later = rows.indices[start + _notice(rows, stop) :]
    for k in range(len(features)):
        prefetch(factors, later[k])
        if item_bits(factors) == 8:
            factor = FACTOR_LEVELS[np.uint8(factors[features[k]])]
        elif gathers:
            factor = np.float32(factors[features[k]] if len(factors) else 1)
        else:
            factor = own[k]
        own[k] = factor * _frequency(counts[k], frequency)


@kernel
def to_factors(frequencies: np.ndarray, rows: int, min_df: int) -> None:
    """Turn each into its idf among the `rows`, or 1 if those are 0; or into 0 below `min_df`."""
    top = 1 + log(like(load_run(frequencies, 0, 0, 0.0), 1 + rows))
    for k in range(0, len(frequencies), WIDTH):
        found = load_run(frequencies, k, len(frequencies), 0.0)
        factors = top - log(1 + found) if rows else like(found, 1)
        store_run(frequencies, k, len(frequencies), where(found < min_df, 0, factors))


@Tasks
def weigh(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    frequency: int,
    factors: np.ndarray,
    gathers: int,
    ends: np.ndarray,
    rooms: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = f(count) · factor. If there are `ends`, each row gets length 1, shared equally among
    the ranges of features that they end. A row lists its features range by range. Unless it
    `gathers` the factors, `out` has that of each entry already. `rooms` is (chunks, ROOM)."""
    first_row, last_row, room = chunks[chunk], chunks[chunk + 1], rooms[chunk]
    for i in range(first_row, last_row):
        start, stop, filled = rows.indptr[i], rows.indptr[i + 1], 0
        if (i - first_row) % _ROWS_A_GATHER == 0:
            last = rows.indptr[min(i + _ROWS_A_GATHER, last_row)]
            _gather(rows, start, last, frequency, factors, gathers, out)
        end = start
        for kind in range(len(ends)):
            first, squares = end, load_run(out, 0, 0, 0.0)
            end = stop if kind + 1 == len(ends) else _first_from(rows, first, stop, ends[kind])
            for k in range(first, end, WIDTH):
                x = load_run(out, k, end, 0.0)
                squares += x * x
            room[kind], room[kind + 3] = lane_sum(squares), end
            filled += lane_sum(squares) > 0
        for kind in range(len(ends)):
            if room[kind] > 0:
                _scale(out, start, np.int64(room[kind + 3]), 1 / math.sqrt(room[kind] * filled))
            start = np.int64(room[kind + 3])


@kernel
def pack(rows: Rows, codes: np.ndarray) -> None:
    """Fill `codes` from rows of float32."""
    for k in range(len(codes)):
        bits = np.float32(rows.values[k]).view(np.int32)
        size = np.int32((bits & ~_SIGN) + (_HALF_STEP - PACKED_BIAS))
        size = np.int32(min(max(size, np.int32(0)), np.int32(PACKED_MAGNITUDE)) & PACKED_MAGNITUDE)
        codes[k] = bits & _SIGN | size << PACKED_SHIFT | rows.indices[k]


@kernel
def unpack(rows: Rows, indices: np.ndarray, values: np.ndarray) -> None:
    """Fill `values`, and `indices` unless that is empty."""
    for k in range(len(values)):
        values[k] = value_at(rows.values, k)
    for k in range(len(indices)):
        indices[k] = feature_at(rows.indices, rows.values, k)
