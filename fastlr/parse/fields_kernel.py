"""Finding the fields of CSV, JSON Lines and fastText lines, and copying them into columns.

A scanner refuses what needs a remark or may be an error, and a careful parser then takes that row.
A text ends with a line break.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.simd import (
    BYTES,
    WIDTH,
    bit_count,
    bits_of,
    bytes_at,
    list_bits,
    load_full,
    low_bits,
    lowest_bit,
    prefetch,
    store_full,
)
from fastlr.parse.numbers_kernel import LOWER_CASE, byte_at, encode, ends_line, read_digits, skip
from fastlr.runtime.jit import helper, kernel, subroutine

_NEWLINE, _RETURN, _SPACE, _TAB, _QUOTE, _BACKSLASH, _UNDERSCORE = b'\n\r \t"\\_'
_OPEN, _CLOSE, _COLON, _COMMA, _MINUS, _PLUS, _DOT, _ZERO, _E, _L, _U = b"{}:,-+.0elu"
_OPEN_LIST, _TO_CLOSE = ord("["), 2  # each closing bracket is so far from its opening one
_IN_A_LIST = 0xFF  # stands for an item in a dotted name; no key has this byte

# The kinds of a JSON value, as bits. A column that is RAW takes each as it is written.
NULL, STRING, INTEGER, FRACTION, BOOLEAN, RAW = (1 << k for k in range(6))
_GATHERED_AHEAD = 8  # spans
_MOST_DIGITS = 18  # that fit 64 bits

_UNESCAPED, _HEX = np.zeros(256, np.uint8), np.full(256, -1 << 16, np.int32)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LABEL, _TRUE, _FALSE, _NULL = (
    np.frombuffer(word, np.uint8) for word in (b"__label__", b"true", b"false", b"null")
)


class Scanned(NamedTuple):
    """Cell k of a row lies in `text`, after `befores[row, k]` and up to `stops[row, k]`."""

    text: np.ndarray
    befores: np.ndarray
    stops: np.ndarray
    starts: np.ndarray  # of each row in its block
    refused: np.ndarray  # the rows whose cells say nothing


class Keys(NamedTuple):
    """The keys that the first rows of JSON Lines have."""

    utf8: np.ndarray
    indptr: np.ndarray
    columns: np.ndarray  # for each key, its place among the cells, or −1
    kinds: np.ndarray  # for each such place, the kinds of value that it takes
    heeds_others: bool  # a row with another key is refused
    has_nested: bool  # some wanted key has a dot


class Scratch(NamedTuple):
    path: np.ndarray  # the dotted name of a nested value
    stack: np.ndarray  # for each open bracket, the one that closes it and the name's length there


@helper
def _copy(text: np.ndarray, start: int, stop: int, out: np.ndarray, at: int) -> int:
    """Copy in whole vectors, so `out` needs BYTES to spare. Return where the copy ends."""
    if stop - start <= WIDTH <= len(text) - start:
        store_full(out, at, load_full(text, start))
    else:
        for k in range(0, stop - start, BYTES):
            store_full(out, at + k, bytes_at(text, start + k))
    return at + stop - start


@kernel
def gather(text: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for k in range(len(starts)):
        later = min(k + _GATHERED_AHEAD, len(starts) - 1)
        for byte in starts[later], (starts[later] + stops[later]) >> 1, stops[later]:
            prefetch(text, byte)
        at = _copy(text, starts[k], stops[k], out, at)


@kernel
def split_lines(text: np.ndarray, delimiter: int, width: int, ends: np.ndarray) -> tuple[int, int]:
    """List after `ends[0]` where each field ends, if each line has `width` of them and ends as the
    first does. Return the number of lines, and of ends in each: CR LF is two."""
    count, lines, returns = 1, 0, 0
    for at in range(0, len(text), BYTES):
        block = bytes_at(text, at)
        newlines, own_returns = bits_of(block == _NEWLINE), bits_of(block == _RETURN)
        lines, returns = lines + bit_count(newlines), returns + bit_count(own_returns)
        count = list_bits(newlines | own_returns | bits_of(block == delimiter), at, ends, count)
    ends[0], width = -1, width + (returns > 0)
    is_even = count == 1 + lines * width and (returns == 0 or returns == lines)
    for last in range(width, count * is_even, width):
        is_even &= text[ends[last]] == _NEWLINE and (
            returns == 0 or text[ends[last] - 1] == _RETURN
        )
    return lines if is_even else -1, width


@helper
def _copy_until(
    text: np.ndarray, at: int, one: int, other: int, third: int, out: np.ndarray, end: int
) -> tuple[int, int]:
    """Copy to `out[end:]` up to one of three bytes, or the end. Return where both stop."""
    while at < len(text):
        block = bytes_at(text, at)
        store_full(out, end, block)
        plain = lowest_bit(bits_of((block == one) | (block == other) | (block == third)))
        at, end = at + plain, end + plain
        if plain < BYTES:
            break
    return at, end


@helper
def _next_line(text: np.ndarray, at: int) -> int:
    while text[at] != _NEWLINE:
        at += 1
    return at + 1


@helper
def _cell(
    text: np.ndarray, at: int, delimiter: int, quote: int, out: np.ndarray, end: int
) -> tuple[int, int]:
    """Copy a cell without its quotes. Return where both stop; the first is −1 for a stray quote.
    `quote` is −1 for none."""
    if delimiter != _SPACE and delimiter != _TAB:
        at = skip(text, at, _SPACE, _SPACE)
    if byte_at(text, at) != quote:
        while True:
            at, end = _copy_until(text, at, delimiter, _NEWLINE, _RETURN, out, end)
            if byte_at(text, at) != _RETURN or ends_line(text, at):
                return at, end
            at, end = at + 1, end + 1  # the CR is copied already
    while True:
        at, end = _copy_until(text, at + 1, quote, quote, quote, out, end)
        if at >= len(text):
            return -1, end
        at, following = at + 1, byte_at(text, at + 1)
        if following != quote:
            return at if following == delimiter or ends_line(text, at) else -1, end
        out[end], end = quote, end + 1


@kernel
def split_rows(text: np.ndarray, delimiter: int, quote: int, out: Scanned) -> int:
    """Split whole rows of CSV. Return their number. A row is refused if it has another width, a
    stray quote, or only blank cells."""
    at = end = row = 0
    while at < len(text):
        out.starts[row], first, column, is_filled = at, end, 0, False
        while True:
            start = end
            at, end = _cell(text, at, delimiter, quote, out.text, end)
            if at >= 0 and column < out.stops.shape[1]:
                out.befores[row, column], out.stops[row, column] = start - 1, end
                is_filled |= end > start and out.text[start] > _SPACE
            column += 1
            if at < 0 or text[at] != delimiter:
                break
            at += 1
        out.refused[row] = at < 0 or column != out.stops.shape[1] or not is_filled
        at = _next_line(text, np.int64(out.starts[row]) if at < 0 else at)
        end, row = first if out.refused[row] else end, row + 1
    return row


@helper
def _has(text: np.ndarray, at: int, word: np.ndarray) -> bool:
    """Whether `word`, which has no line break, stands at `at`."""
    k = 0
    while k < len(word) and byte_at(text, at + k) == word[k]:
        k += 1
    return k == len(word)


@helper
def _may_have_label(text: np.ndarray, start: int, stop: int) -> bool:
    """Whether `__l` or `__L` stands between the two."""
    marks = 0
    for at in range(start, stop - 2, BYTES):
        pairs = (bytes_at(text, at) == _UNDERSCORE) & (bytes_at(text, at + 1) == _UNDERSCORE)
        found = bits_of(pairs & (bytes_at(text, at + 2) | LOWER_CASE == _L))
        marks |= found & low_bits(stop - at)
    return marks != 0


@kernel
def split_labels(
    text: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    refused: np.ndarray,
) -> int:
    """Move each line's start past the `__label__` words that it begins with, or refuse it if it may
    have others. Lists the start and stop of each label, and returns how many there are."""
    total = 0
    for row in range(len(starts)):
        at, before, is_odd = starts[row], total, False
        while _has(text, at, _LABEL):
            labels[total, 0] = at = at + len(_LABEL)
            while byte_at(text, at) > _SPACE:
                at += 1
            labels[total, 1], total, at = at, total + 1, skip(text, at, _SPACE, _TAB)
            is_odd |= at == labels[total - 1, 1] and at < stops[row]
        starts[row], counts[row] = at, total - before
        refused[row] = is_odd or _may_have_label(text, at, stops[row])
    return total


@helper
def _code_unit(text: np.ndarray, at: int) -> int:
    """The number of a \\u escape at `at`, or one below 0."""
    if at + 6 >= len(text) or byte_at(text, at) != _BACKSLASH or byte_at(text, at + 1) != _U:
        return -1
    unit = 0
    for k in range(2, 6):
        unit = unit * 16 + _HEX[byte_at(text, at + k)]
    return unit


@subroutine
def _unescape(text: np.ndarray, at: int, out: np.ndarray, end: int) -> tuple[int, int]:
    """Write the character of an escape as UTF-8. Return where both end, or −1."""
    if _UNESCAPED[byte_at(text, at + 1)]:
        out[end] = _UNESCAPED[byte_at(text, at + 1)]
        return at + 2, end + 1
    point, at = _code_unit(text, at), at + 6
    if point >> 10 == 0xD800 >> 10 and _code_unit(text, at) >> 10 == 0xDC00 >> 10:
        point, at = 0x10000 + ((point & 0x3FF) << 10 | _code_unit(text, at) & 0x3FF), at + 6
    if point < 0 or point >> 11 == 0xD800 >> 11:
        return -1, end
    return at, encode(point, out, end)


@helper
def _string(text: np.ndarray, at: int, out: np.ndarray, end: int) -> tuple[int, int]:
    """Copy a JSON string's content to `out[end:]`. Return where both end, or −1."""
    at = at + 1 if byte_at(text, at) == _QUOTE else -1
    while at >= 0:
        block = bytes_at(text, at)
        store_full(out, end, block)
        plain = lowest_bit(bits_of((block == _QUOTE) | (block == _BACKSLASH) | (block < _SPACE)))
        at, end = at + plain, end + plain
        if plain == BYTES:
            continue
        if byte_at(text, at) != _BACKSLASH:
            return at + 1 if byte_at(text, at) == _QUOTE else -1, end
        at, end = _unescape(text, at, out, end)
    return -1, end


@helper
def _digits(text: np.ndarray, at: int) -> int:
    end = read_digits(text, at, np.uint64(0))[0]
    return end if end > at else -1


@helper
def _is_whole(text: np.ndarray, dot: int, stop: int) -> bool:
    """Whether a number has no fraction after its whole part, or one of zeros."""
    return dot >= stop or (byte_at(text, dot) == _DOT and skip(text, dot + 1, _ZERO, _ZERO) == stop)


@subroutine
def _bare_value(text: np.ndarray, at: int) -> tuple[int, int]:
    """Where a JSON number, true, false or null ends, or −1; and its kind."""
    if _has(text, at, _NULL):
        return at + 4, NULL
    if _has(text, at, _TRUE) or _has(text, at, _FALSE):
        return at + 4 + (byte_at(text, at) == _FALSE[0]), BOOLEAN
    start = at = at + (byte_at(text, at) == _MINUS)
    whole = at = at + 1 if byte_at(text, at) == _ZERO else _digits(text, at)
    if at >= 0 and byte_at(text, at) == _DOT:
        at = _digits(text, at + 1)
    if at >= 0 and byte_at(text, at) | LOWER_CASE == _E:
        is_negative = byte_at(text, at + 1) == _MINUS
        at = _digits(text, at + 1 + (is_negative or byte_at(text, at + 1) == _PLUS))
        is_small = is_negative and whole == start + 1 and byte_at(text, start) != _ZERO
        return at, FRACTION if is_small else RAW  # the others may be whole numbers
    is_minus_zero = byte_at(text, start - 1) == _MINUS and byte_at(text, start) == _ZERO
    if whole - start > _MOST_DIGITS or (is_minus_zero and _is_whole(text, whole, at)):
        return at, RAW
    return at, INTEGER if at == whole else FRACTION


@helper
def _copy_number(text: np.ndarray, start: int, stop: int, out: np.ndarray, end: int) -> int:
    """Copy a number as `columns.as_strings` spells it: 3.0 as 3, and 1.234 as 1.2340."""
    first = start + (byte_at(text, start) == _MINUS)
    dot = _digits(text, first)
    if _is_whole(text, dot, stop):
        return _copy(text, start, dot, out, end)
    end = _copy(text, start, stop, out, end)
    out[end] = _ZERO
    has_three = byte_at(text, dot) == _DOT and _digits(text, dot + 1) == stop == dot + 4
    return end + (has_three and dot - first <= 3)


@helper
def _column_of(key: np.ndarray, keys: np.ndarray, indptr: np.ndarray, likely: int) -> int:
    for step in range(len(indptr) - 1):
        k = likely + step - (len(indptr) - 1) * (likely + step >= len(indptr) - 1)
        if indptr[k + 1] - indptr[k] == len(key) and _has(keys, indptr[k], key):
            return k
    return -1


@helper
def _value(
    text: np.ndarray, at: int, kinds: int, out: np.ndarray, end: int
) -> tuple[int, int, int]:
    """Copy a value that is not nested, for a column of these `kinds`. Return where both stop, and
    its kind."""
    start = at
    if byte_at(text, at) == _QUOTE:
        (at, stop), kind = _string(text, at, out, end), STRING
    else:
        (at, kind), stop = _bare_value(text, at), end
    if at >= 0 and kinds & RAW:
        stop = _copy(text, start, at, out, end)
    elif at >= 0 and kind & kinds & (INTEGER | FRACTION):
        stop = _copy_number(text, start, at, out, end)
    elif at >= 0 and kind & kinds & BOOLEAN:
        stop = _copy(text, start, at, out, end)
    return at, stop, kind


@helper
def _object(
    text: np.ndarray, at: int, keys: Keys, room: Scratch, out: Scanned, row: int, end: int
) -> tuple[int, int]:
    """Copy the wanted values of one object. Return where it and they end; the first is −1 if it
    is refused. A cell that is null or absent stops at −1."""
    (path, stack), stops = room, out.stops[row]
    depth, named, k, found, has_others = -1, 0, 0, 0, False
    listing, listed_from, listed_depth = -1, 0, 0  # the column whose nested value is being read
    for column in range(len(stops)):
        out.befores[row, column], stops[column] = -1, -1
    while True:  # `at` is on an opening bracket or a comma
        opens = byte_at(text, at) != _COMMA
        if opens:
            depth += 1
            if depth == len(stack):
                return -1, end
            stack[depth, 0], stack[depth, 1] = byte_at(text, at) + _TO_CLOSE, named
        at, column = skip(text, at + 1, _SPACE, _TAB), -1
        if not (opens and byte_at(text, at) == stack[depth, 0]):
            if stack[depth, 0] == _CLOSE:
                at, named = _string(text, at, path, np.int64(stack[depth, 1]))
                at = skip(text, at, _SPACE, _TAB) if at >= 0 else at
                if at < 0 or byte_at(text, at) != _COLON:
                    return -1, end
                k = _column_of(path[:named], keys.utf8, keys.indptr, k) + 1
                column, has_others = keys.columns[k - 1] if k else -1, has_others or k + depth == 0
                at = skip(text, at + 1, _SPACE, _TAB)
            else:
                path[stack[depth, 1]], named = _IN_A_LIST, stack[depth, 1] + 1
            kinds = keys.kinds[column] if column >= 0 else 0
            if column >= 0 and (
                listing >= 0 or out.befores[row, column] != -1 or stops[column] >= 0
            ):
                return -1, end
            found += column >= 0
            if byte_at(text, at) == _OPEN or byte_at(text, at) == _OPEN_LIST:
                if column >= 0:
                    if not kinds & RAW:
                        return -1, end
                    listing, listed_from, listed_depth = column, at, depth
                path[named], named = _DOT, named + 1
                continue
            at, stop, kind = _value(text, at, kinds, out.text, end)
            if at < 0 or (column >= 0 and not kinds & (kind | RAW)):
                return -1, end
            if column >= 0 and kind == NULL:
                out.befores[row, column] = 0
            elif column >= 0:
                out.befores[row, column], stops[column], end = end - 1, stop, stop
            at = skip(text, at, _SPACE, _TAB)
        while depth >= 0 and byte_at(text, at) == stack[depth, 0]:
            at, depth = skip(text, at + 1, _SPACE, _TAB), depth - 1
            if listing >= 0 and depth == listed_depth:
                out.befores[row, listing] = end - 1
                stops[listing] = end = _copy(text, listed_from, at, out.text, end)
                listing = -1
        if depth < 0 or byte_at(text, at) != _COMMA:
            break
    # A key that seems absent may be there in another letter case.
    may_hide = found < len(stops) and (has_others or keys.has_nested)
    return -1 if depth >= 0 or may_hide or (has_others and keys.heeds_others) else at, end


@kernel
def split_objects(text: np.ndarray, keys: Keys, room: Scratch, out: Scanned) -> int:
    """Split JSON Lines, passing over empty lines. Return the number of rows."""
    at = end = row = 0
    while at < len(text):
        if ends_line(text, at):
            at = _next_line(text, at)
            continue
        first = skip(text, at, _SPACE, _TAB)
        stop, filled = (
            _object(text, first, keys, room, out, row, end) if text[first] == _OPEN else (-1, 0)
        )
        is_whole = stop >= 0 and ends_line(text, stop)
        out.starts[row], out.refused[row], row = at, not is_whole, row + 1
        at, end = (stop, filled) if is_whole else (_next_line(text, at), end)
    return row


@helper
def _past_string(text: np.ndarray, at: int) -> int:
    """Where the string that starts at `at` ends."""
    at += 1
    while True:
        block = bytes_at(text, at)
        plain = lowest_bit(bits_of((block == _QUOTE) | (block == _BACKSLASH)))
        at += plain
        if plain < BYTES and text[at] == _QUOTE:
            return at + 1
        at += 2 * (plain < BYTES)


@helper
def _past_blanks(text: np.ndarray, at: int) -> int:
    while text[at] <= _SPACE:
        at += 1
    return at


@helper
def _place_in(
    text: np.ndarray, at: int, names: np.ndarray, edges: np.ndarray, room: np.ndarray
) -> tuple[int, int]:
    depth, entered = -1, 0  # of all brackets, and of the objects that have the names
    while True:
        byte, start, at = text[at], at, at + 1
        if (byte == _OPEN) | (byte == _OPEN_LIST):
            depth += 1
        elif byte == _CLOSE or byte == _OPEN_LIST + _TO_CLOSE:
            if depth == entered:
                return start, entered
            depth -= 1
        elif byte == _QUOTE:
            at = _past_blanks(text, _past_string(text, start))
            if depth > entered or text[at] != _COLON:
                continue
            end, size = _string(text, start, room, 0)
            name = names[edges[entered] : edges[entered + 1]]
            if end >= 0 and size == len(name) and _has(room, 0, name):
                at, entered = _past_blanks(text, at + 1), entered + 1
                if entered + 1 == len(edges) or not (text[at] == _OPEN or text[at] == _NULL[0]):
                    return at, -1
                if text[at] != _OPEN:
                    return at, entered


@kernel
def place_key(
    text: np.ndarray,
    indptr: np.ndarray,
    names: np.ndarray,
    edges: np.ndarray,
    room: np.ndarray,
    places: np.ndarray,
    depths: np.ndarray,
) -> None:
    """Follow some `names` down each sound JSON object, as far as it has them. Its depth is how many
    it has, or −1 if that is all or one is no object. Its place is the closing brace of the last, or
    a null that stands for that."""
    for row in range(len(places)):
        place, depths[row] = _place_in(text, indptr[row], names, edges, room)
        places[row] = place - indptr[row]
