"""From the strings of a table's columns to hashes, numbers and dates, and from those to CSR rows.
Saved models depend on the hashes."""

import math
from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.hashing import PRIME, SEED, extended, merge_repeats, mixed
from fastlr.kernels.rows import feature, prefetch_run, value
from fastlr.kernels.simd import (
    WIDTH,
    any_lane,
    bits_of,
    like,
    load_full,
    low_bits,
    lowest_bit,
    store_full,
    where,
    word_at,
)
from fastlr.parse.fields_kernel import Scanned
from fastlr.runtime.jit import helper, kernel, subroutine

# What a number's marks show: nothing; a decimal point; a decimal comma; or a mark that could also
# part thousands, as in 1.234 and in 1,234.
FORMS = PLAIN, POINT, COMMA, OPEN_POINT, OPEN_COMMA = range(5)
# The fields of a date. The first three are as written; a month's name stands as minus its number.
FIRST, SECOND, THIRD, SECONDS, MARK = range(5)

_SPACE, _ZERO, _DOT, _COMMA, _PLUS, _MINUS, _COLON, _SLASH, _OPEN, _CLOSE = b" 0.,+-:/()"
_A, _E, _Z = b"aez"
_LOWER_CASE = 0x20
_FOLDED = np.frombuffer(bytes(range(256)).lower(), np.uint8)
ROWS_A_TILE = 64  # the first-level cache holds them while each column is read
SMALL_COUNTS, _LONGEST_FETCH = 10_000, 1024
_LONGEST_EMPTY = 4  # bytes of the words that stand for an empty cell
# By a cell's size: the hash from which the zeros that pad it to eight bytes lead to SEED.
_PADDED_SEEDS = np.array(
    [int(SEED) * pow(int(PRIME), k - 8, 2**64) % 2**64 for k in range(10)], "u8"
)
_POWERS = 10.0 ** np.arange(23)


def _words(text: str) -> np.ndarray:
    return np.array([int.from_bytes(word.encode()) for word in text.split()])


_DECORATIONS = np.array([int.from_bytes(x.encode()) for x in " \t$%'\u2019€£¥\xa0\u202f"])
_LONG_MINUS = int.from_bytes("−".encode())
_MONTHS = _words("jan feb mar apr may jun jul aug sep oct nov dec")
_HALVES = _words("am pm")
_IDLE_WORDS = _words("t z utc gmt at st nd rd th mon tue wed thu fri sat sun")


@helper
def _digit(byte: int) -> int:
    return byte - _ZERO if _ZERO <= byte <= _ZERO + 9 else -1


@helper
def _end_of_fraction(utf8: np.ndarray, start: int, stop: int) -> int:
    """Past the last byte that counts, if this is a number with one point. Otherwise `stop`."""
    dots, end = 0, start
    for at in range(start, stop):
        byte = utf8[np.uint64(at)]
        if not _MINUS <= byte <= _ZERO + 9 or byte == _SLASH:
            return stop
        dots += byte == _DOT
        end = at + 1 if not dots or byte > _ZERO else end
    return end if dots == 1 else stop


@helper
def _hashed(utf8: np.ndarray, start: int, stop: int) -> np.uint64:
    """Hash a string, without outer blanks, ASCII letter case, or zeros that end a fraction."""
    while start < stop and utf8[np.uint64(start)] <= _SPACE:
        start += 1
    while start < stop and utf8[np.uint64(stop - 1)] <= _SPACE:
        stop -= 1
    if start < stop and utf8[np.uint64(stop - 1)] <= _ZERO:
        stop = _end_of_fraction(utf8, start, stop)
    running = SEED
    for at in range(np.uint64(start), np.uint64(stop)):
        running = extended(running, _FOLDED[utf8[at]])
    return running


@helper
def _is_among(hashed: np.uint64, table: np.ndarray) -> bool:
    """`table` has each of its hashes at the remainder by its length, a power of two."""
    return hashed == table[hashed & np.uint64(len(table) - 1)]


@kernel
def hash_values(utf8: np.ndarray, indptr: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = _hashed(utf8, indptr[row], indptr[row + 1])


@kernel
def clear_among(hashes: np.ndarray, unwanted: np.ndarray) -> None:
    for row in range(len(hashes)):
        if _is_among(hashes[row], unwanted):
            hashes[row] = 0


@helper
def _scaled(digits: float, exponent: int) -> float:
    if abs(exponent) >= len(_POWERS):
        return digits * 10.0 ** float(exponent) if digits else 0.0
    return digits * _POWERS[exponent] if exponent >= 0 else digits / _POWERS[-exponent]


@helper
def _place(word: int, among: np.ndarray) -> int:
    """The place of `word` in `among`, from 1; or 0 if it is absent."""
    for k in range(len(among)):
        if among[k] == word:
            return k + 1
    return 0


@subroutine
def _number(utf8: np.ndarray, at: int, stop: int, marks_decimals: int) -> tuple[float, int]:
    """Parse a number, or NaN, and its form. `marks_decimals` settles a mark that fits both ways."""
    sign, digits, count, run, marks, last, leads = 1.0, 0.0, 0, 0, 0, 0, False
    is_mixed, has_ended, is_open, exponent = False, False, False, 0
    while at < stop:
        byte = np.int64(utf8[np.uint64(at)])
        at += 1
        while byte >= 0xC0 and at < stop and utf8[at] & 0xC0 == 0x80:  # a whole character
            byte, at = byte << 8 | utf8[at], at + 1
        if _digit(byte) >= 0 and not has_ended:
            digits, count, run = digits * 10 + (byte - _ZERO), count + 1, run + 1
        elif (byte == _DOT) | (byte == _COMMA):
            if is_mixed or (marks and not (run == 3 and leads)):
                return np.nan, PLAIN
            leads = leads if marks else 0 < run <= 3 and digits > 0
            is_mixed, marks, last, run = marks > 0 and byte != last, marks + 1, byte, 0
        elif count == 0 and ((byte == _MINUS) | (byte == _LONG_MINUS) | (byte == _OPEN)):
            sign, is_open = -1.0, is_open | (byte == _OPEN)
        elif is_open and byte == _CLOSE:
            is_open, has_ended = False, True
        elif count and byte | _LOWER_CASE == _E and at < stop:
            is_negative = utf8[at] == _MINUS
            first = at + (is_negative | (utf8[at] == _PLUS))
            for k in range(first, stop):
                if _digit(utf8[k]) < 0 or k - first > 2:
                    return np.nan, PLAIN
                exponent = exponent * 10 + (utf8[k] - _ZERO)
            exponent, at, leads = -exponent if is_negative else exponent, stop, False
        elif _place(byte, _DECORATIONS) or (byte == _PLUS and not count):
            # Within a number, a blank or an apostrophe only parts thousands.
            if count and at < stop and _digit(utf8[at]) >= 0:
                group = 1
                while at + group < stop and _digit(utf8[at + group]) >= 0:
                    group += 1
                has_ended |= group != 3 or run > 3 or marks > 0
                run = 0
        else:
            return np.nan, PLAIN
    own = POINT if last == _DOT else COMMA
    if count == 0 or is_open or (marks > 1 and not is_mixed and run != 3):
        return np.nan, PLAIN
    if marks == 0:
        form, is_decimal = PLAIN, False
    elif marks > 1 and not is_mixed:
        form, is_decimal = POINT + COMMA - own, False
    elif marks == 1 and run == 3 and leads:
        form, is_decimal = OPEN_COMMA if own == COMMA else OPEN_POINT, own == marks_decimals
    else:
        form, is_decimal = own, True
    value = sign * _scaled(digits, exponent - run * is_decimal)
    return value if math.isfinite(value) else np.nan, form


@kernel
def parse_numbers(
    utf8: np.ndarray, indptr: np.ndarray, marks_decimals: int, out: np.ndarray, forms: np.ndarray
) -> None:
    """Parse each string into `out`, and count in `forms` how many have each form."""
    for row in range(len(out)):
        out[row], form = _number(utf8, indptr[row], indptr[row + 1], marks_decimals)
        forms[form] += 1


@helper
def _date(utf8: np.ndarray, at: int, stop: int, out: np.ndarray) -> bool:
    fields = clock = hour = zone = before = zone_parts = 0
    while at < stop:
        byte, start, token = np.int64(utf8[at]), at, 0
        if _digit(byte) >= 0:
            while at < stop and _digit(utf8[at]) >= 0:
                token = min(token * 10 + (utf8[at] - _ZERO), 1 << 40)
                at += 1
            if fields < 3:
                if at - start > 4 or at - start == 3:
                    return False
                out[fields], fields = token, fields + 1
            elif clock and ((before == _PLUS) | (before == _MINUS) or zone):
                zone = zone or (1 if before == _MINUS else -1)
                minutes = token // 100 * 60 + token % 100 if at - start == 4 else token * 60
                out[SECONDS] += zone * 60 * (token if zone_parts else minutes)
                zone_parts += 1
            elif clock < 3 and token <= (60 if clock else 24) and (before == _COLON) == (clock > 0):
                hour = hour if clock else token
                out[SECONDS] += token * (3600 if clock == 0 else 60 if clock == 1 else 1)
                clock += 1
            elif clock != 3 or not ((before == _DOT) | (before == _COMMA)):
                return False
        elif _A <= byte | _LOWER_CASE <= _Z:
            while at < stop and _A <= utf8[at] | _LOWER_CASE <= _Z:
                token = token << 8 | utf8[at] | _LOWER_CASE if at - start < 3 else token
                at += 1
            month, half = _place(token, _MONTHS), _place(token, _HALVES)
            if month and fields < 2:
                out[fields], fields = -month, fields + 1
            elif half and clock:
                out[SECONDS] += (hour % 12 + 12 * (half - 1) - hour) * 3600
            elif not _place(token, _IDLE_WORDS):
                return False
        elif byte > _COLON:
            return False
        else:
            out[MARK] = byte if fields == 1 else out[MARK]
            at += 1
        before = byte
    return fields == 3


@kernel
def parse_dates(utf8: np.ndarray, indptr: np.ndarray, out: np.ndarray) -> None:
    """Parse each string into a row of fields of the zeroed `out`. `SECOND` stays 0 for no date."""
    for row in range(len(out)):
        if not _date(utf8, indptr[row], indptr[row + 1], out[row]):
            out[row, SECOND] = 0


@kernel
def bin_values(values: np.ndarray, knots: np.ndarray, bins: np.ndarray, trend: np.ndarray) -> None:
    """The bin between two knots, from 1, or 0 for NaN; and the place among the knots, −1 to 1."""
    count = len(knots) - 1
    for first in range(0, len(values), ROWS_A_TILE):
        own, lows = values[first:][:ROWS_A_TILE], bins[first:][:ROWS_A_TILE]
        ranks, left = trend[first:][:ROWS_A_TILE], np.uint64(count)
        for row in range(len(own)):
            lows[row] = 0
        while left > 1:  # a bisection of all rows in step, with no branch
            half = left >> np.uint64(1)
            for row in range(len(own)):
                lows[row] += half * np.uint64(knots[lows[row] + half] <= own[row])
            left -= half
        for row in range(len(own)):
            value, low = min(max(own[row], knots[0]), knots[count]), lows[row]
            width = knots[low + np.uint64(1)] / 2 - knots[low] / 2
            within = (value / 2 - knots[low] / 2) / width if width > 0 else 1.0
            is_known = own[row] == own[row]
            lows[row] = (np.int64(low) + 1) * is_known
            ranks[row] = 2 * (np.int64(low) + within) / count - 1 if is_known else 0.0


@helper
def _bin(number: float, knots: np.ndarray) -> np.uint64:
    """The bin that `bin_values` gives one number."""
    below = 0
    for k in range(1, len(knots) - 1):
        below += knots[np.uint64(k)] <= number
    return np.uint64((below + 1) * (number == number))


class PlainColumns(NamedTuple):
    """Categories, and numbers that have a decimal point and only a bin. Each array has an entry for
    each column."""

    cells: np.ndarray  # its place in a row of cells
    terms: np.ndarray  # its place in a row of terms
    salts: np.ndarray
    weights: np.ndarray  # packed, as uint32
    knot_edges: np.ndarray  # a category has no knots
    knots: np.ndarray
    buckets: np.ndarray  # (columns, SMALL_COUNTS + 1): for each small count, and then an empty cell


@helper
def _load_cells(cells: Scanned, first: int, count: int, cell: int, room: np.ndarray) -> None:
    """Fill `room` with the seed, the first eight bytes and the size of `count` cells of a column.
    A size of 9 stands for any that is too long for lanes."""
    seeds, words, sizes, last = room[0], room[1], room[2], np.uint64(len(cells.text) - 8)
    befores, stops = cells.befores[first:, cell], cells.stops[first:, cell]
    for k in range(np.uint64(count)):
        start = np.uint64(befores[k] + 1)
        size = min(np.uint64(stops[k]) - start, np.uint64(9)) if start <= last else np.uint64(9)
        seeds[k], words[k], sizes[k] = (
            _PADDED_SEEDS[size],
            word_at(cells.text, min(start, last)),
            size,
        )


@helper
def _fetch_row(cells: Scanned, row: int, codes: np.ndarray) -> None:
    """The CPU foresees no walk down a column, so each tile asks for the next."""
    start = np.int64(cells.befores[row, 0])
    prefetch_run(cells.text, start, min(cells.stops[row, -1], start + _LONGEST_FETCH))
    prefetch_run(cells.stops[row], 0, cells.stops.shape[1])
    prefetch_run(codes[row], 0, codes.shape[1])


@helper
def _read_counts(room: np.ndarray, at: int) -> None:
    """Read numbers of up to four digits into `room[0]`. An empty cell gives SMALL_COUNTS, and any
    other cell more."""
    size = load_full(room[2], at)
    digits = (load_full(room[1], at) ^ 0x30303030) << (32 - (size << 3) & 63) & 0xFFFFFFFF
    is_other = ((digits | digits + 0x76767676) & 0x80808080 > 0) | (size > 4)
    pairs = digits * (10 * 256 + 1) >> 8 & 0x00FF00FF
    count = where(size > 0, pairs * (100 * 65536 + 1) >> 16 & 0xFFFF, SMALL_COUNTS)
    store_full(room[0], at, where(is_other, SMALL_COUNTS + 1, count))


@helper
def _hash_words(room: np.ndarray, at: int, empties: np.ndarray, salt: np.uint64) -> int:
    """Turn the seeds of cells of up to eight letters and digits into their salted hashes. Return a
    bit for each other cell."""
    size, running = load_full(room[2], at), load_full(room[0], at)
    ones, spare = like(size, 0x0101010101010101), 32 - (size << 2) & 63
    word, highs = load_full(room[1], at) << spare << spare, ones * 0x80 << spare << spare
    has_marks = ((word + ones * (0x80 - _ZERO)) & highs ^ highs) > 0
    is_upper = (word + ones * (0x80 - 65)) & (word + ones * (0x7F - 90) ^ highs)
    word |= (is_upper & highs) >> 2
    for k in range(8):
        running = (running ^ word >> 8 * k & 0xFF) * PRIME
    if any_lane(size < _LONGEST_EMPTY + 1):
        for empty in empties:
            running = where(running == empty, 0, running)
    store_full(room[0], at, mixed(running ^ salt))
    return bits_of((size > 8) | has_marks)


@kernel
def plain_terms(
    cells: Scanned,
    columns: PlainColumns,
    empties: np.ndarray,
    spare_bits: np.uint64,
    room: np.ndarray,
    codes: np.ndarray,
    is_odd: np.ndarray,
) -> None:
    """Fill in the packed `codes`, (rows, terms), from ASCII cells where they lie. `is_odd` flags
    the columns with a number that may need a remark. `room` is (3, ROWS_A_TILE)."""
    text, found = cells.text, room[0]
    for first in range(0, len(codes), ROWS_A_TILE):
        count = min(ROWS_A_TILE, len(codes) - first)
        for k in range(len(is_odd)):
            cell, out = np.uint64(columns.cells[k]), codes[first:, np.uint64(columns.terms[k])]
            knots = columns.knots[columns.knot_edges[k] : columns.knot_edges[k + 1]]
            salt, weight, of_counts = columns.salts[k], columns.weights[k], columns.buckets[k]
            befores, stops = cells.befores[first:, cell], cells.stops[first:, cell]
            _load_cells(cells, first, count, cell, room)
            for row in range(first + count + k, min(first + 2 * count, len(codes)), len(is_odd)):
                _fetch_row(cells, row, codes)
            if not len(knots):
                for at in range(0, count, WIDTH):
                    others = _hash_words(room, at, empties, salt) & low_bits(count - at)
                    while others:
                        row, others = at + lowest_bit(others), others & (others - 1)
                        hashed = _hashed(text, befores[row] + 1, np.int64(stops[row]))
                        found[row] = mixed(
                            hashed * np.uint64(not _is_among(hashed, empties)) ^ salt
                        )
                for own in range(np.uint64(count)):
                    out[own] = found[own] >> spare_bits | weight
                continue
            for at in range(0, count, WIDTH):
                _read_counts(room, at)
            for own in range(np.uint64(count)):
                if found[own] <= SMALL_COUNTS:
                    out[own] = of_counts[found[own]] | weight
                    continue
                start, stop = befores[own] + 1, np.int64(stops[own])
                number, form = _number(text, start, stop, POINT)
                is_unread = number != number and not _is_among(_hashed(text, start, stop), empties)
                is_odd[k] |= is_unread | (form == COMMA) | (form == OPEN_COMMA)
                out[own] = mixed(_bin(number, knots) ^ salt) >> spare_bits | weight


@helper
def _may_repeat(indices: np.ndarray, start: int, stop: int, marks: np.ndarray, mark: int) -> bool:
    """Whether two have the same low bits, which is true of few rows."""
    is_met = False
    for k in range(np.uint64(start), np.uint64(stop)):
        place = np.uint64(indices[k] & (len(marks) - 1))
        is_met |= marks[place] == mark
        marks[place] = mark
    return is_met


@kernel
def hash_term(
    codes: np.ndarray, salt: np.uint64, spare_bits: np.uint64, out: np.ndarray, term: int
) -> None:
    for row in range(len(out)):
        out[row, term] = mixed(codes[row] ^ salt) >> spare_bits


@kernel
def join_terms(
    buckets: np.ndarray,
    values: np.ndarray,
    crossed: np.ndarray,
    pair_value: float,
    spare_bits: np.uint64,
    slots: np.ndarray,
    marks: np.ndarray,
    out: Rows,
) -> None:
    """Make CSR rows of (rows, terms). Each term that is not 0 is a feature, as is each pair of the
    `crossed` salted codes. Equal buckets are added up, if there are `slots`."""
    filled = out.indptr[0] = 0
    for row in range(len(buckets)):
        start, at = filled, np.uint64(filled)
        for term in range(buckets.shape[1]):
            out.indices[at], out.values[at] = buckets[row, term], values[row, term]
            at += np.uint64(values[row, term] != 0)
        for first in range(len(crossed)):
            own = mixed(crossed[first, row])
            for second in range(np.uint64(first + 1), np.uint64(len(crossed))):
                out.indices[at] = mixed(own + mixed(crossed[second, row])) >> spare_bits
                out.values[at] = pair_value
                at += np.uint64(1)
        filled, mark = np.int64(at), np.uint8(row % 255 + 1)
        for place in range(len(marks) * (mark == 1)):
            marks[place] = 0
        if len(slots) and _may_repeat(out.indices, start, filled, marks, mark):
            filled = merge_repeats(out.indices, out.values, start, filled, slots)
        out.indptr[row + 1] = filled


@kernel
def append_features(rows: Rows, first: int, factor: float, ends: np.ndarray, out: Rows) -> None:
    """Put each row, renumbered from `first` and times `factor`, at its place in `ends`. An `out`
    with no indices gets only the values."""
    for row in range(len(ends)):
        at = np.uint64(ends[row])
        for k in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            out.values[at] = value(rows, k) * factor
            if len(out.indices):
                out.indices[at] = np.int64(feature(rows, k)) + first
            at += np.uint64(1)
        ends[row] = at


@kernel
def take_features(rows: Rows, first: int, end: int, starts: np.ndarray, out: Rows) -> None:
    """Undo `append_features`: from its place in `starts`, take each row's features below `end`."""
    filled = out.indptr[0] = 0
    for row in range(len(starts)):
        k, stop = np.uint64(starts[row]), np.uint64(rows.indptr[row + 1])
        while k < stop and rows.indices[k] < end:
            at = np.uint64(filled)
            out.indices[at], out.values[at] = rows.indices[k] - first, rows.values[k]
            filled += 1
            k += np.uint64(1)
        starts[row], out.indptr[row + 1] = k, filled
