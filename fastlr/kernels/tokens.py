"""From valid UTF-8 to tokens and hashed n-grams. Saved models depend on every constant here.

`table` has an entry for each code point: its folded form in the low 24 bits and its kind above.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.csr import place_in
from fastlr.kernels.simd import prefetch
from fastlr.runtime.jit import helper, kernel
from fastlr.spec.arrays import Grams, Rows

# A SINGLE is a token by itself, a MARK extends a token, a JOINER also ties the next SINGLE to it,
# and FLAGs (regional indicators) go in pairs.
UNKNOWN, SPACE, WORD, SINGLE, MARK, JOINER, FLAG = range(7)
KIND_SHIFT = 24
UNSTABLE = 1 << 31  # the text must be normalised before the table can fold it
PAGE_BITS = 8

_CODE_POINT = (1 << KIND_SHIFT) - 1
_BLANK = ord(" ")
_WORD_SEED = np.uint64(0xCBF29CE484222325)  # FNV-1a's basis and prime
_PRIME = np.uint64(0x100000001B3)
_CHARACTER_SEED = np.uint64(0x2545F4914F6CDD1D)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_SAFE_LEAD = 20  # votes; a spelling this far ahead is not compared again, which saves time


class Work(NamedTuple):
    """Scratch arrays that are large enough for the longest text."""

    table: np.ndarray
    characters: np.ndarray  # folded, with one blank for each run of space and one at each end
    starts: np.ndarray  # of each token in `characters`
    words: np.ndarray  # the hash of each token, from place 1
    running: np.ndarray
    features: np.ndarray  # buckets: by kind, then by n, then by position
    slots: np.ndarray


@helper
def _decode(utf8: np.ndarray, at: int) -> tuple[int, int]:
    """The code point at `at`, and the offset of the next."""
    lead = np.int64(utf8[np.uint64(at)])
    if lead < 0x80:
        return lead, at + 1
    length = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    point = lead & (0x7F >> length)
    for k in range(1, length):
        point = point << 6 | utf8[np.uint64(at + k)] & 0x3F
    return point, at + length


@kernel
def survey(
    utf8: np.ndarray, indptr: np.ndarray, table: np.ndarray, pages: np.ndarray, unstable: np.ndarray
) -> None:
    """Flag the pages that `table` lacks, and the texts that have an UNSTABLE character."""
    for row in range(len(unstable)):
        at, flags = indptr[row], 0
        while at < indptr[row + 1]:
            point, at = _decode(utf8, at)
            if point >= 0x80:
                flags |= table[point]
                if table[point] == UNKNOWN:
                    pages[point >> PAGE_BITS] = True
        unstable[row] = flags & UNSTABLE != 0


@helper
def _rare_boundary(previous: int, kind: int) -> tuple[bool, int]:
    """Whether a token starts, and the state after it, around marks, joiners and flags."""
    if MARK <= kind <= JOINER:
        if previous == SPACE:
            return True, SINGLE
        return False, JOINER if kind == JOINER and previous != WORD else previous
    if kind == FLAG:
        return previous != FLAG, SINGLE if previous == FLAG else FLAG
    return kind == WORD or (kind == SINGLE and previous == FLAG), kind


@kernel
def split(utf8: np.ndarray, at: int, stop: int, work: Work) -> tuple[int, int]:
    """Fill `characters`, `starts` and `words`. Returns the numbers of characters and tokens.

    Token edges are too irregular to predict, so the common path has no branch on them.
    """
    work.characters[0] = _BLANK
    characters, tokens, previous, word = 1, 0, SPACE, _WORD_SEED
    while at < stop:
        point, at = _decode(utf8, at)
        entry = np.int64(work.table[np.uint64(point)])
        point, kind = entry & _CODE_POINT, entry >> KIND_SHIFT & 7
        repeated_space = (kind == SPACE) & (previous == SPACE)
        if max(kind, previous) <= SINGLE:
            starts, previous = (kind == SINGLE) | ((kind == WORD) & (previous != WORD)), kind
        else:
            starts, previous = _rare_boundary(previous, kind)
        work.characters[np.uint64(characters)] = point
        work.starts[np.uint64(tokens)] = characters
        characters += not repeated_space
        tokens += starts
        word ^= (word ^ _WORD_SEED) & np.uint64(-np.int64(starts))
        word = (word ^ np.uint64(point)) * _PRIME
        work.words[np.uint64(tokens * (kind != SPACE))] = word
    work.characters[characters] = _BLANK
    characters += previous != SPACE
    work.starts[tokens] = characters
    return characters, tokens


@helper
def _extend(running: np.uint64, item: np.uint64) -> np.uint64:
    mixed = (running ^ item) * _MIXER
    return mixed ^ mixed >> _HALF


@helper
def _emit(
    items: np.ndarray,
    seed: np.uint64,
    sizes: tuple[int, int],
    buckets: tuple[int, int],
    work: Work,
    count: int,
) -> int:
    """Append the n-grams of `items` for each n in `sizes`, hashed into the range `buckets`."""
    first, span = np.uint64(buckets[0]), np.uint64(buckets[1] - buckets[0])
    running = work.running
    for k in range(len(items)):
        running[k] = seed
    for n in range(1, min(sizes[1], len(items)) + 1):
        last_items, out = items[n - 1 :], work.features[count:]
        for k in range(len(last_items)):
            running[k] = _extend(running[k], np.uint64(last_items[k]))
        if n >= sizes[0]:
            for k in range(len(last_items)):
                out[k] = first + ((running[k] * _MIXER >> _HALF) * span >> _HALF)
            count += len(last_items)
    return count


@helper
def _hash_features(characters: int, tokens: int, grams: Grams, work: Work) -> int:
    if tokens == 0:
        return 0
    words = work.words[1 : tokens + 1]
    count = _emit(words, _WORD_SEED, (1, min(grams.words, 1)), (0, grams.unigram_end), work, 0)
    if grams.words > 1:
        buckets = grams.unigram_end, grams.word_end
        count = _emit(words, _WORD_SEED, (2, grams.words), buckets, work, count)
    sizes, buckets = (grams.shortest, grams.longest), (grams.word_end, grams.buckets)
    if grams.longest:
        count = _emit(work.characters[:characters], _CHARACTER_SEED, sizes, buckets, work, count)
    return count


@kernel
def count(utf8: np.ndarray, indptr: np.ndarray, grams: Grams, work: Work, out: Rows) -> None:
    """Each text's buckets and their counts, in order of first appearance.

    `slots`, zero at first, is a hash table of places in `out`. Places only grow, so those of
    earlier texts are known to be stale and the table is never cleared.
    """
    filled = out.indptr[0] = 0
    for row in range(len(indptr) - 1):
        characters, tokens = split(utf8, indptr[row], indptr[row + 1], work)
        features = _hash_features(characters, tokens, grams, work)
        size = 1024
        while size < min(16 * features, len(work.slots)):
            size *= 2
        first = filled
        for k in range(features):
            bucket = work.features[k]
            slot = bucket & (size - 1)
            while True:
                place = np.int64(work.slots[np.uint64(slot)]) - 1
                is_new = place < first
                place += (filled - place) * is_new
                out.indices[np.uint64(filled)], out.values[np.uint64(filled)] = bucket, 0
                if out.indices[np.uint64(place)] == bucket:
                    break
                slot = (slot + 1) & (size - 1)
            work.slots[np.uint64(slot)] = place + 1
            out.values[np.uint64(place)] += 1
            filled += is_new
        out.indptr[row + 1] = filled


@helper
def _span(k: int, characters: int, tokens: int, grams: Grams, work: Work) -> tuple[int, int]:
    """Where feature number k lies in `characters`."""
    for n in range(1, min(grams.words, tokens) + 1):
        if k <= tokens - n:
            stop = work.starts[k + n]
            return work.starts[k], stop - (work.characters[stop - 1] == _BLANK)
        k -= tokens - n + 1
    n = grams.shortest
    while k > characters - n:
        k -= characters - n + 1
        n += 1
    return k, k + n


@kernel
def spell(
    utf8: np.ndarray,
    indptr: np.ndarray,
    grams: Grams,
    work: Work,
    lookup: np.ndarray,
    names: np.ndarray,
    votes: np.ndarray,
) -> None:
    """Write to `names` the n-gram that fills each bucket of a `Subset.lookup`.

    Where several share a bucket, Boyer and Moore's vote finds the one in the majority.
    """
    for row in range(len(indptr) - 1):
        characters, tokens = split(utf8, indptr[row], indptr[row + 1], work)
        features = work.features[: _hash_features(characters, tokens, grams, work)]
        for k in range(len(features)):
            prefetch(lookup, features[min(k + 32, len(features) - 1)] >> 5)
            place, is_wanted = place_in(lookup, features[k])
            if not is_wanted or votes[place] > _SAFE_LEAD:
                continue
            start, stop = _span(k, characters, tokens, grams, work)
            name, same = names[place], True
            for at in range(len(name) if votes[place] == 0 else min(stop - start + 1, len(name))):
                point = work.characters[start + at] if start + at < stop else 0
                if votes[place] == 0:
                    name[at] = point
                same &= name[at] == point
            votes[place] += 1 if same else -1
