"""From valid UTF-8 to tokens and hashed n-grams. Saved models depend on every constant here.

`table` has an entry for each code point: its folded form in the low 24 bits and its kind above.
`split` takes a character at a time, and defines the tokens. `_hash_words` finds the same ones in
ASCII 64 bytes at a time, as bit masks (Langdale and Lemire 2019), and hashes a token in each lane.
"""

from typing import NamedTuple

import numpy as np

from fastlr.data.csr_kernel import place_in
from fastlr.featurise.scripts import BLANK, DIGITS, LATIN, LETTER_WEIGHT
from fastlr.kernels.arrays import Rows
from fastlr.kernels.hashing import place_of
from fastlr.kernels.simd import (
    BYTES,
    WIDTH,
    Lanes,
    bit_count,
    bits_of,
    bytes_at,
    like,
    list_bits,
    load_full,
    low_bits,
    lowest_bit,
    mask_of,
    prefetch,
    store_full,
    where,
    word_at,
)
from fastlr.parse.numbers_kernel import LOWER_CASE, encode
from fastlr.runtime.jit import helper, kernel
from fastlr.settings.recipe import Grams

# A SINGLE is a token by itself, a MARK extends a token, a JOINER also ties the next SINGLE to it,
# and FLAGs (regional indicators) go in pairs.
UNKNOWN, SPACE, WORD, SINGLE, MARK, JOINER, FLAG = range(7)
KIND_SHIFT = 24
UNSTABLE = 1 << 31  # the text must be normalised before the table can fold it
ORDERED = 1 << 30  # a mark that is unstable only after another such, since they may change places
PAGE_BITS = 4

_CODE_POINT = (1 << KIND_SHIFT) - 1
_BLANK, _LAST_VISIBLE, _A, _ZERO, _UNDERSCORE = b" ~a0_"
_ASCII, _INNER = 0x7F, 0x80
_WORD_SEED = np.uint64(0xCBF29CE484222325)  # FNV-1a's basis and prime
_PRIME = np.uint64(0x100000001B3)
_CHARACTER_SEED = np.uint64(0x2545F4914F6CDD1D)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_SLOTS_A_FEATURE = 16
_SAFE_LEAD = 20  # votes; a spelling this far ahead is not compared again, which saves time

Pair = tuple[int, int]
Ends = tuple[int, int, int, int]


class Work(NamedTuple):
    """Scratch arrays that are large enough for the longest text, and for a vector past its end."""

    table: np.ndarray
    characters: np.ndarray  # folded, with one blank for each run of space and one at each end
    starts: np.ndarray  # of each token in `characters`
    words: np.ndarray  # the hash of each token, from place 1
    folded: np.ndarray  # ASCII from place 1, with _INNER set where a byte goes on with a word
    offsets: np.ndarray  # of each token in `folded`; 0 if `split` has hashed it
    running: np.ndarray
    features: np.ndarray  # buckets: by kind, then by n, then by position
    counts: np.ndarray
    waiting: np.ndarray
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


@helper
def _next_beyond_ascii(utf8: np.ndarray, at: int) -> int:
    while at < len(utf8) and utf8[np.uint64(at)] <= _ASCII:
        at += lowest_bit(bits_of(bytes_at(utf8, at) > _ASCII))
    return at


@kernel
def measure(utf8: np.ndarray, indptr: np.ndarray) -> tuple[int, int, int]:
    """Count the texts that are not blank, the characters, and those of Han, kana or Hangul."""
    filled = later_bytes = syllabic = 0
    for at in range(0, len(utf8), BYTES):
        block = bytes_at(utf8, at)
        later_bytes += bit_count(bits_of(block - 0x80 < 0x40))
        syllabic += bit_count(bits_of(block - 0xE3 < 0xEE - 0xE3))
    for row in range(len(indptr) - 1):
        at = indptr[row]
        while at < indptr[row + 1] and utf8[at] <= _BLANK:
            at += 1
        filled += at < indptr[row + 1]
    return filled, len(utf8) - later_bytes, syllabic


@kernel
def main_scripts(
    utf8: np.ndarray, indptr: np.ndarray, table: np.ndarray, counts: np.ndarray, out: np.ndarray
) -> None:
    """Find the script that has the most bytes in each text. `table` has that of each code point."""
    for row in range(len(out)):
        start, stop, letters, visible = indptr[row], indptr[row + 1], 0, 0
        for at in range(start, stop, BYTES):
            block, inside = bytes_at(utf8, at), low_bits(stop - at)
            letters += bit_count(bits_of((block | LOWER_CASE) - _A < 26) & inside)
            visible += bit_count(bits_of(block > _BLANK) & inside)
        out[row] = LATIN if visible else BLANK
        if 2 * letters >= visible:
            continue
        counts[:] = 0
        while start < stop:
            point, following = _decode(utf8, start)
            script = table[np.uint64(min(point, len(table) - 1))]
            is_letter = not DIGITS <= script <= BLANK
            counts[script] += (following - start) * (LETTER_WEIGHT if is_letter else 1)
            start = following
        counts[BLANK], most = 0, BLANK
        for k in range(len(counts)):  # with `argmax`, loading this kernel would import SciPy
            most = k if counts[k] > counts[most] else most
        out[row] = most


@kernel
def survey(
    utf8: np.ndarray, indptr: np.ndarray, table: np.ndarray, pages: np.ndarray, runs: np.ndarray
) -> int:
    """Flag the pages that `table` lacks, and list the runs between blanks that have an UNSTABLE
    character: each one's start and stop. Return how many there are."""
    at, count, row, stop, past_mark = _next_beyond_ascii(utf8, 0), 0, 0, 0, -1
    while at < len(utf8):
        point, following = _decode(utf8, at)
        if table[point] == UNKNOWN:
            pages[point >> PAGE_BITS] = True
        unstable = table[point] & (UNSTABLE | ORDERED * (at == past_mark))
        past_mark = following if table[point] & ORDERED else -1
        if unstable and at >= stop:
            while indptr[row + 1] <= at:
                row += 1
            start = stop = at
            while start > indptr[row] and utf8[start - 1] > _BLANK:
                start -= 1
            while stop < indptr[row + 1] and utf8[stop] > _BLANK:
                stop += 1
            runs[count, 0], runs[count, 1] = start, stop
            count += 1
        at = _next_beyond_ascii(utf8, following)
    return count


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
def split(utf8: np.ndarray, at: int, stop: int, work: Work, tokens: int) -> tuple[int, int]:
    """Fill `characters`, and add to the `tokens` in `starts` and `words`. Return the numbers of
    characters and tokens.

    Token edges are too irregular to predict, so the common path has no branch on them.
    """
    work.characters[0] = _BLANK
    characters, previous, word = 1, SPACE, _WORD_SEED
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
def _find_ascii_tokens(text: np.ndarray, first: int, stop: int, work: Work, tokens: int) -> Pair:
    """Fill `folded` and add to the `offsets`, up to a byte that is not ASCII or a token that such a
    byte may go on with. Return that place, and the number of tokens."""
    carry = 0
    for at in range(first, stop, BYTES):
        block, inside = bytes_at(text, at), low_bits(stop - at)
        others = bits_of(block > _ASCII) & inside
        inside &= (others & -others) - 1
        is_letter = (block | LOWER_CASE) - _A < 26
        word = bits_of(is_letter | (block - _ZERO < 10) | (block == _UNDERSCORE)) & inside
        inner, carry = word & (word << 1 | carry), word >> 63 & 1
        folded = where(is_letter, block | LOWER_CASE, block & _ASCII)
        store_full(work.folded, at + 1, where(mask_of(block, inner), folded | _INNER, folded))
        visible = bits_of(block - (_BLANK + 1) < _LAST_VISIBLE - _BLANK) & inside
        tokens = list_bits(visible & ~inner, at + 1, work.offsets, tokens)
        if others:
            end = at + lowest_bit(others)
            if end > first and _BLANK < text[end - 1] <= _LAST_VISIBLE:
                return np.int64(work.offsets[tokens - 1]) - 1, tokens - 1
            return end, tokens
    work.folded[stop + 1] = 0
    return stop, tokens


@helper
def _blank_before_ascii(text: np.ndarray, first: int, stop: int) -> int:
    """The next blank that enough ASCII follows for vectors to be worth starting."""
    for at in range(first, stop, BYTES):
        block = bytes_at(text, at)
        near = np.uint64(bits_of(block > _ASCII))
        for step in range(4):
            near |= near >> np.uint64(1 << step)
        blanks = bits_of(block < _BLANK + 1) & ~np.int64(near)
        if blanks:
            return min(at + lowest_bit(blanks), stop)
    return stop


@helper
def _hash_ascii_tokens(tokens: int, work: Work) -> None:
    """FNV over the first eight bytes of a token in each lane, and then over the rest of the few
    longer ones."""
    for k in range(tokens):
        work.running[k] = word_at(work.folded, work.offsets[k])
    for first in range(0, tokens, WIDTH):
        eight, word = load_full(work.running, first), load_full(work.words, first + 1)
        goes_on = (eight & _ASCII) > 0
        word = where(goes_on, ((eight & _ASCII) ^ _WORD_SEED) * _PRIME, word)
        for shift in range(8, 64, 8):
            goes_on &= (eight >> shift & _INNER) > 0
            word = where(goes_on, (word ^ (eight >> shift & _ASCII)) * _PRIME, word)
        store_full(work.words, first + 1, word)
        long = bits_of(goes_on) & low_bits(tokens - first)
        while long:
            k, long = np.uint64(first + lowest_bit(long)), long & (long - 1)
            at, own = np.uint64(work.offsets[k] + 8), work.words[k + np.uint64(1)]
            while work.folded[at] & _INNER:
                own, at = (own ^ np.uint64(work.folded[at] & _ASCII)) * _PRIME, at + np.uint64(1)
            work.words[k + np.uint64(1)] = own


@helper
def _hash_words(utf8: np.ndarray, start: int, stop: int, work: Work) -> int:
    """Fill `words` as `split` does. Return the number of tokens."""
    text, size = utf8[start:], stop - start
    at = tokens = work.folded[0] = 0
    while at < size:
        at, tokens = _find_ascii_tokens(text, at, size, work, tokens)
        if at < size:
            end, before = _blank_before_ascii(text, at, size), tokens
            at, tokens = end, split(text, at, end, work, tokens)[1]
            for k in range(before, tokens):
                work.offsets[np.uint64(k)] = 0
    _hash_ascii_tokens(tokens, work)
    return tokens


@helper
def _extend(running: Lanes, items: Lanes) -> Lanes:
    mixed = (running ^ items) * _MIXER
    return mixed ^ mixed >> _HALF


@helper
def _emit(
    items: np.ndarray, length: int, seed: np.uint64, sizes: Pair, ends: Ends, work: Work, count: int
) -> int:
    """Append the n-grams of `length` items for each n in `sizes`. Single items are hashed into the
    buckets between the first two `ends`, and longer n-grams into those between the others."""
    for n in range(1, min(sizes[1], length) + 1):
        first, last = ends[:2] if n == 1 else ends[2:]
        for k in range(0, length - n + 1, WIDTH):
            running = load_full(work.running, k)
            running = _extend(
                like(running, seed) if n == 1 else running, load_full(items, k + n - 1)
            )
            store_full(work.running, k, running)
            if n >= sizes[0]:
                buckets = (running * _MIXER >> _HALF) * np.uint32(last - first) >> _HALF
                store_full(work.features, count + k, buckets + first)
        count += (length - n + 1) * (n >= sizes[0])
    return count


@helper
def _hash_features(characters: int, tokens: int, grams: Grams, work: Work) -> int:
    if tokens == 0:
        return 0
    ends = 0, grams.unigram_end, grams.unigram_end, grams.word_end
    count = _emit(work.words[1:], tokens, _WORD_SEED, (1, grams.words), ends, work, 0)
    sizes, ends = (grams.shortest, grams.longest), (grams.word_end, grams.buckets)
    return _emit(work.characters, characters, _CHARACTER_SEED, sizes, ends + ends, work, count)


@helper
def _tally(features: int, work: Work, out: Rows, filled: int) -> int:
    """Append the distinct `features` and their counts to `out`. Return where they end.

    Each feature writes its place into a hash table, the earliest last. One that then finds another
    place there is a repeat, or has collided and tries again with a new hash. No loop reads what it
    has just written, which would be several times as slow as a table with probing.
    """
    buckets, counts, slots, waiting = work.features, work.counts, work.slots, work.waiting
    shift, left = np.uint32(22), 0
    while 1 << 32 - shift < min(_SLOTS_A_FEATURE * features, len(slots)):
        shift -= np.uint32(1)
    last = np.uint32((1 << 32 - shift) - 1)
    for k in range(features - 1, -1, -1):
        slots[np.uint32(buckets[np.uint64(k)] & last)] = k
    for k in range(np.uint64(features)):
        counts[k], waiting[np.uint64(left)] = 1, k
        left += slots[np.uint32(buckets[k] & last)] != np.uint32(k)
    mixer = np.uint32(np.uint32(1) << shift)
    while left:
        todo, left = waiting[:left], 0
        for k in todo:
            first = slots[np.uint32(np.uint32(buckets[k] * mixer) >> shift)]
            is_same = buckets[first] == buckets[k]
            counts[k] = not is_same
            counts[first] += is_same
            waiting[np.uint64(left)] = k
            left += not is_same
        mixer = np.uint32(mixer * np.uint32(0x9E3779B1) + np.uint32(0x2545F491))
        for k in waiting[:left][::-1]:
            slots[np.uint32(np.uint32(buckets[k] * mixer) >> shift)] = k
    for k in range(features):
        out.indices[np.uint64(filled)], out.values[np.uint64(filled)] = buckets[k], counts[k]
        filled += counts[k] != 0
    return filled


@kernel
def count(utf8: np.ndarray, indptr: np.ndarray, grams: Grams, work: Work, out: Rows) -> None:
    """Each text's buckets and their counts, in order of first appearance."""
    out.indptr[0] = 0
    for row in range(len(indptr) - 1):
        if grams.longest:
            characters, tokens = split(utf8, indptr[row], indptr[row + 1], work, 0)
        else:
            characters, tokens = 0, _hash_words(utf8, indptr[row], indptr[row + 1], work)
        features = _hash_features(characters, tokens, grams, work)
        out.indptr[row + 1] = _tally(features, work, out, out.indptr[row])


@helper
def _is_listed(hashed: np.uint64, listed: np.ndarray) -> bool:
    return listed[place_of(hashed, listed)] != 0


@kernel
def list_phrase(words: np.ndarray, listed: np.ndarray) -> None:
    """Add to a hash table the hash of some tokens, and the inverse of that of each shorter one."""
    running = np.uint64(0)
    for k in range(len(words)):
        running = running * _MIXER + words[k]
        hashed = running if k + 1 == len(words) else ~running
        listed[place_of(hashed, listed)] = hashed


@kernel
def drop_listed(
    utf8: np.ndarray,
    indptr: np.ndarray,
    listed: np.ndarray,
    work: Work,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each text's tokens with a blank after each, but for the longest phrases of `listed`."""
    end = ends[0] = 0
    for row in range(len(indptr) - 1):
        k, tokens = 0, split(utf8, indptr[row], indptr[row + 1], work, 0)[1]
        while k < tokens:
            running, length = np.uint64(0), 0
            for last in range(k, tokens):
                running = running * _MIXER + work.words[last + 1]
                length = last + 1 - k if _is_listed(running, listed) else length
                if not _is_listed(~running, listed):
                    break
            if not length:
                for at in range(np.uint64(work.starts[k]), np.uint64(work.starts[k + 1])):
                    end = encode(np.int64(work.characters[at]), out, end)
                out[end] = _BLANK
                end += out[end - 1] != _BLANK
            k += max(length, 1)
        ends[row + 1] = end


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
    ids: np.ndarray,
    names: np.ndarray,
    votes: np.ndarray,
    holders: np.ndarray,
) -> None:
    """Write to `names` the n-gram that fills each bucket of a `Subset.lookup`, and to `holders`
    the first distinct `ids` of rows that have it. No id is 0.

    Where several share a bucket, Boyer and Moore's vote finds the one in the majority.
    """
    for row in range(len(indptr) - 1):
        characters, tokens = split(utf8, indptr[row], indptr[row + 1], work, 0)
        features = work.features[: _hash_features(characters, tokens, grams, work)]
        for k in range(len(features)):
            prefetch(lookup, features[min(k + 32, len(features) - 1)] >> 5)
            place, is_wanted = place_in(lookup, features[k])
            if not is_wanted or (votes[place] > _SAFE_LEAD and holders[place, -1]):
                continue
            start, stop = _span(k, characters, tokens, grams, work)
            name, same, is_new = names[place], True, False
            for at in range(len(name) if votes[place] == 0 else min(stop - start + 1, len(name))):
                point = work.characters[start + at] if start + at < stop else 0
                if votes[place] == 0:
                    name[at], is_new = point, is_new or name[at] != point
                same &= name[at] == point
            if votes[place] == 0 and is_new:
                holders[place] = 0
            votes[place] += 1 if same else -1
            for slot in range(holders.shape[1] * same):
                if holders[place, slot] == 0 or holders[place, slot] == ids[row]:
                    holders[place, slot] = ids[row]
                    break
