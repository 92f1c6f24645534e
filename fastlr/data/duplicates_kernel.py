"""Sketching rows, and joining those whose sketches are alike. `duplicates` has the method."""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.hashing import mixed
from fastlr.kernels.simd import (
    BYTES,
    WIDTH,
    bit_count,
    bits_of,
    bytes_at,
    load_full,
    low_bits,
    lowest_bit,
    prefetch,
    store_full,
    where,
    word_at,
)
from fastlr.runtime.jit import helper, kernel, subroutine

SLOTS = 2 * WIDTH
ORDER, COUNT = SLOTS - 2, SLOTS - 1  # of words: these two slots hold no MinHash
NO_ITEM = np.uint32(0xFFFFFFFF)
FOLDED_BYTES = 3  # that one byte of a text can become
FIRST_UNCASED = 0x2000
PASSAGE, WINDOW = 12, 8  # words; and passages, of which one is kept

_SPACE, _ZERO, _A = b" 0a"
_HANGUL = 0xEA  # the least of its four first bytes; like ASCII, it needs no folding
_LOWER_CASE = np.uint64(0x2020202020202020)
_HALF, _AHEAD = np.uint64(32), 8
_BASE = np.uint64(0x9E3779B97F4A7C15)
_OLDEST = np.uint64(pow(int(_BASE), PASSAGE, 1 << 64))
_MULTIPLIERS = (np.arange(1, SLOTS + 1, dtype=np.uint64) ** 7 * 0x9E3779B1 >> 7 | 1).astype("u4")


@helper
def _take_least(items: np.ndarray, count: int, row: int, least: np.ndarray) -> None:
    """MinHash: in each slot of the row, keep the least of the items under that slot's hash. The
    slots `ORDER` and `COUNT` count down from `NO_ITEM`."""
    at = row * SLOTS
    order, before = np.uint64(NO_ITEM - least[at + ORDER]), np.int64(NO_ITEM - least[at + COUNT])
    for first in range(0, SLOTS, WIDTH):
        multipliers, low = load_full(_MULTIPLIERS, first), load_full(least, row * SLOTS + first)
        for k in range(np.uint64(count)):
            hashes = multipliers * items[k]
            low = where(hashes < low, hashes, low)
            order += order * np.uint64(2) + items[k]
        store_full(least, row * SLOTS + first, low)
    least[at + ORDER], least[at + COUNT] = NO_ITEM - order, NO_ITEM - min(before + count, 0xFFFF)


@subroutine
def _fold(utf8: np.ndarray, at: int, stop: int, cases: np.ndarray, out: np.ndarray) -> int:
    """Copy a text with no letter case outside ASCII, and blanks for such punctuation. In a script
    with no blanks, each two characters become a word. Return the length."""
    end = before = 0
    while at < stop:
        point = lead = np.int64(utf8[np.uint64(at)])
        if lead < 0xC0 or _HANGUL <= lead < _HANGUL + 4:
            out[np.uint64(end)], end, at, before = lead, end + 1, at + 1, 0
            continue
        later = 1 + (lead >= 0xE0) + (lead >= 0xF0)
        point &= 0x3F >> later
        for k in range(at + 1, min(at + 1 + later, stop)):
            point = point << 6 | utf8[np.uint64(k)] & 0x3F
        at += 1 + later
        point = np.int64(cases[point]) if point < FIRST_UNCASED else point
        is_unspaced = 0x0E00 <= point < 0x1E00 or point > 0x3040
        if point < 0x80 or 0x2000 <= point < 0x2070 or 0x3000 <= point <= 0x3040:
            out[end], end = point if point < 0x80 else _SPACE, end + 1
        elif is_unspaced:
            out[end], out[end + 5] = _SPACE, _SPACE
            for k in range(4):
                out[end + 1 + k] = 0x80 | (before * 0x4F1B + point) >> 7 * k & 0x7F
            end += 6
        else:
            out[end], out[end + 1], end = 0x80 | point, 0x80 | point >> 7, end + 2
        before = point * is_unspaced
    return end


@helper
def _word(text: np.ndarray, start: int, stop: int) -> np.uint32:
    """A hash of a word's first and last eight bytes, with no letter case."""
    spare = np.uint64(8 * max(8 - (stop - start), 0))
    first = (word_at(text, start) | _LOWER_CASE) << spare
    last = (word_at(text, max(stop - 8, start)) | _LOWER_CASE) << spare
    return np.uint32(mixed(mixed(first) + last) >> _HALF)


@subroutine
def _words(text: np.ndarray, at: int, stop: int, items: np.ndarray) -> tuple[int, int, int]:
    """Hash each run of letters and digits. Return their number, how many begin with a letter
    after a blank, and whether any character needs `_fold`. `text` has eight bytes to spare."""
    count = spaced = foreign = 0
    while at < stop:
        block, inside = bytes_at(text, at), low_bits(min(stop - at, BYTES))
        others = bits_of(block > 0x7F) & inside
        letters = bits_of((block | _SPACE) - _A < 26) & inside | others
        filled = letters | bits_of(block - _ZERO < 10) & inside
        starts, ends = filled & ~(filled << 1), filled << 1 & ~filled
        spaced += bit_count(letters & bits_of(block == _SPACE) << 1)
        foreign |= bits_of(block > 0xBF) & ~bits_of(block - _HANGUL < 4) & inside
        while ends:
            items[np.uint64(count)] = _word(text, at + lowest_bit(starts), at + lowest_bit(ends))
            count, starts, ends = count + 1, starts & starts - 1, ends & ends - 1
        at += lowest_bit(starts) or BYTES  # a cut word is read again, unless it fills the block
    return count, spaced, foreign


class Passages(NamedTuple):
    hashes: np.ndarray
    rows: np.ndarray


@helper
def _add_passages(items: np.ndarray, count: int, limit: np.uint64, out: np.ndarray, at: int) -> int:
    """Winnowing (Schleimer, Wilkerson and Aiken 2003): hash each run of words, and keep the least
    hash of each window, unless its mix is past `limit`. Return where they end."""
    hashes, running, runs = out[at:], np.uint64(0), count - PASSAGE + 1
    for k in range(count * (runs > 0)):
        running = running * _BASE + np.uint64(items[np.uint64(k)])
        if k >= PASSAGE:
            running -= _OLDEST * np.uint64(items[np.uint64(k - PASSAGE)])
        hashes[np.uint64(max(k - PASSAGE + 1, 0))] = mixed(running)
    reach = 1
    while reach < WINDOW and runs > reach:
        runs -= reach
        for k in range(np.uint64(runs)):
            hashes[k] = min(hashes[k], hashes[k + np.uint64(reach)])
        reach *= 2
    last = np.uint64(0)
    for k in range(runs):
        hashed = out[np.uint64(at)] = mixed(hashes[np.uint64(k)])
        at, last = at + ((hashed != last) & (mixed(hashed) <= limit)), hashed
    return at


@kernel
def sketch_words(
    utf8: np.ndarray,
    indptr: np.ndarray,
    fewest_blanks: int,
    cases: np.ndarray,
    folded: np.ndarray,
    items: np.ndarray,
    least: np.ndarray,
    limit: np.uint64,
    passages: Passages,
) -> int:
    """Add the words of each text that has enough of them to its row's slots in `least`. List its
    `passages` too, and return the number of all."""
    end = 0
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        count, spaced, foreign = 0, 0, 1
        if stop + 8 <= len(utf8) and not 0x80 <= utf8[start] < _HANGUL:
            count, spaced, foreign = _words(utf8, start, stop, items)
        if foreign:
            count, spaced, _ = _words(folded, 0, _fold(utf8, start, stop, cases, folded), items)
        count *= spaced >= fewest_blanks
        _take_least(items, count, row, least)
        first, end = end, _add_passages(items, count, limit, passages.hashes, end)
        passages.rows[first:end] = row
    return end


@kernel
def sketch_features(rows: Rows, items: np.ndarray, least: np.ndarray, sums: np.ndarray) -> None:
    """Take each row's features as words into `least`, and its values as cells into `sums`."""
    for row in range(len(rows.indptr) - 1):
        start, stop = rows.indptr[row], rows.indptr[row + 1]
        for k in range(np.uint64(start), np.uint64(stop)):
            index, value = np.uint64(rows.indices[k]), np.float32(rows.values[k]).view(np.uint32)
            items[k - np.uint64(start)] = mixed(index + _LOWER_CASE) >> _HALF
            slot = np.uint64(row * SLOTS) + index % np.uint64(SLOTS)
            sums[slot] += np.uint16(mixed(index << _HALF | value) >> np.uint64(48)) * (value != 0)
        _take_least(items, stop - start, row, least)


@kernel
def hash_slots(sketches: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """Hash the slots of each sketch whose `factors` are not 0."""
    for row in range(len(out)):
        total = np.uint64(0)
        for slot in range(SLOTS):
            total += np.uint64(sketches[row, slot]) * factors[slot]
        out[row] = mixed(total)


@kernel
def count_values(sketches: np.ndarray, counts: np.ndarray) -> None:
    """Count the values of each slot by their last bits. `counts` is (slots, a power of two)."""
    for row in range(len(sketches)):
        for slot in range(SLOTS):
            counts[slot, np.uint64(sketches[row, slot] & counts.shape[1] - 1)] += 1


@kernel
def compare(
    sketches: np.ndarray, pairs: np.ndarray, bits: np.ndarray, most: int, out: np.ndarray
) -> None:
    """Compare pairs of sketches in the slots that `bits` has. `out` gets how many differ and, up to
    `most` of them: the slots that either fills, and the bits of shared and of other values."""
    mask = bits.shape[1] - 1
    for k in range(len(pairs)):
        for side in range(2):
            prefetch(sketches[pairs[min(k + _AHEAD, len(pairs) - 1), side]], 0)
        a, b, differing = pairs[k, 0], pairs[k, 1], 0
        for slot in range(SLOTS):
            differing += (sketches[a, slot] != sketches[b, slot]) & (slot < len(bits))
        filled = shared = others = 0
        for slot in range(len(bits) * (differing <= most)):
            x, y = sketches[a, slot], sketches[b, slot]
            both = np.int64(bits[slot, np.uint64(x & mask)]) + bits[slot, np.uint64(y & mask)]
            filled, shared = filled + (x | y != 0), shared + both * (x == y)
            others += both * (x != y)
        out[k, 0], out[k, 1], out[k, 2], out[k, 3] = differing, filled, shared // 2, others // 2


@helper
def _root(parents: np.ndarray, row: int) -> int:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = np.int64(parents[row])
    return row


@kernel
def join(pairs: np.ndarray, largest: int, parents: np.ndarray, sizes: np.ndarray) -> None:
    """Union-find: join the groups of each pair in turn, unless that passes `largest` rows. In the
    end, each row's parent is the root of its group."""
    for k in range(len(pairs)):
        a, b = _root(parents, np.int64(pairs[k, 0])), _root(parents, np.int64(pairs[k, 1]))
        if a != b and sizes[a] + sizes[b] <= largest:
            a, b = (a, b) if sizes[a] >= sizes[b] else (b, a)
            parents[b], sizes[a] = a, sizes[a] + sizes[b]
    for row in range(len(parents)):
        parents[row] = _root(parents, row)
