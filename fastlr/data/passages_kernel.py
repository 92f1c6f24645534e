"""Hashes that a row shares with its duplicates. `data.passages` has the method."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.hashing import mixed, place_of
from fastlr.kernels.rows import feature
from fastlr.kernels.simd import item_bits
from fastlr.runtime.jit import helper, kernel

PASSAGE = 12  # pairs of words
HALVES = 6

_SHORTEST_HALVED, _LONGEST_HALVED = 6, 48  # words; a longer row keeps a passage whole
_SKIPPED = np.uint64(62)  # one passage in four is taken
_NONE = np.uint64(0)
_SPREAD = np.uint32(0x9E3779B1)


class Signatures(NamedTuple):
    hashes: np.ndarray
    indptr: np.ndarray  # each row's first hash is that of the whole row
    bits: np.ndarray  # how rare the features behind each hash are, in all; or empty


@helper
def _item(rows: Rows, k: int) -> np.uint64:
    """A number for a feature whose sums over different sets rarely meet."""
    spread = np.uint64(np.uint32(np.uint32(feature(rows, k) + np.uint64(1)) * _SPREAD))
    return spread * spread


@helper
def _weighs(rarity: np.ndarray) -> bool:
    """Known when the kernel is compiled, so that looking up pays nothing for it."""
    return item_bits(rarity) == 32


@helper
def _first_from(rows: Rows, start: int, stop: int, least: int) -> int:
    """Bisect a row, which lists its features range by range."""
    while start < stop:
        middle = (start + stop) >> 1
        is_below = np.int64(feature(rows, middle)) < least
        start, stop = middle + 1 if is_below else start, stop if is_below else middle
    return start


@helper
def _halves(rows: Rows, start: int, stop: int, rarity: np.ndarray, out: Signatures, at: int) -> int:
    """Deal the features to four piles, and hash each two. One changed word spoils two piles."""
    one, first, second, third, total = np.uint64(1), _NONE, _NONE, _NONE, _NONE
    for k in range(start, stop):
        low, high, item = feature(rows, k) & one, feature(rows, k) >> one & one, _item(rows, k)
        first, second = first + (item & -low), second + (item & -high)
        third, total = third + (item & -(low ^ high)), total + item
    for inside in first, second, third:
        out.hashes[at], out.hashes[at + 1], at = mixed(inside), mixed(total - inside), at + 2
    if _weighs(rarity):
        for half in range(at - HALVES, at):
            out.bits[half] = 0
        for k in range(start, stop):
            low, high = np.int64(feature(rows, k) & one), np.int64(feature(rows, k) >> one & one)
            for half in 1 - low, 3 - high, 5 - (low ^ high):
                out.bits[at - HALVES + half] += rarity[feature(rows, k)]
    return at


@helper
def _passages(
    rows: Rows, start: int, stop: int, rarity: np.ndarray, out: Signatures, at: int
) -> int:
    """Hash each run of features by their sum, and keep the runs that the hash picks."""
    total, bits = np.uint64(0), np.float32(0)
    for k in range(start, stop):
        total += _item(rows, k)
        if _weighs(rarity):
            bits += rarity[feature(rows, k)]
            out.bits[at] = bits
        if k - start >= PASSAGE - 1:
            hashed = out.hashes[np.uint64(at)] = mixed(total)
            at += hashed >> _SKIPPED == 0
            total -= _item(rows, k - PASSAGE + 1)
            if _weighs(rarity):
                bits -= rarity[feature(rows, k - PASSAGE + 1)]
    return at


@kernel
def sign(rows: Rows, ranges: np.ndarray, rarity: np.ndarray, out: Signatures) -> None:
    """`ranges` is (n, 4): where the features of some words start and end, and of their pairs."""
    at = out.indptr[0] = 0
    for i in range(len(rows.indptr) - 1):
        first, last, total = rows.indptr[i], rows.indptr[i + 1], np.uint64(1)
        for k in range(first, last):
            total += _item(rows, k)
        out.hashes[at], at = mixed(total), at + 1
        for own in range(len(ranges)):
            start = _first_from(rows, first, last, ranges[own, 0])
            stop = _first_from(rows, start, last, ranges[own, 1])
            if _SHORTEST_HALVED <= stop - start <= _LONGEST_HALVED:
                at = _halves(rows, start, stop, rarity, out, at)
            start = _first_from(rows, start, last, ranges[own, 2])
            at = _passages(
                rows, start, _first_from(rows, start, last, ranges[own, 3]), rarity, out, at
            )
        out.indptr[i + 1] = at


class Index(NamedTuple):
    table: np.ndarray  # of hashes
    bitmap: np.ndarray  # a bit for each of them, which a near cache holds
    is_met: np.ndarray  # for each place of the table


@helper
def _bit(hashed: np.uint64, index: Index) -> tuple[np.uint64, np.uint8]:
    """The byte and the mask of a hash in the bitmap."""
    place = hashed >> np.uint64(35) & np.uint64(len(index.bitmap) - 1)
    return place, np.uint8(1 << (hashed >> np.uint64(32) & np.uint64(7)))


@kernel
def insert(hashes: np.ndarray, index: Index, places: np.ndarray) -> None:
    for k in range(len(hashes)):
        places[k], (byte, mask) = place_of(hashes[k], index.table), _bit(hashes[k], index)
        index.table[places[k]] = hashes[k]
        index.bitmap[byte] |= mask


@kernel
def look_up(found: Signatures, index: Index, out: np.ndarray) -> None:
    """Flag the rows that have a hash of the index."""
    row = 0
    for k in range(np.uint64(found.indptr[-1])):
        byte, mask = _bit(found.hashes[k], index)
        if index.bitmap[byte] & mask:
            place = place_of(found.hashes[k], index.table)
            while found.indptr[row + 1] <= np.int64(k):
                row += 1
            if index.table[place]:
                out[row] = index.is_met[place] = True
