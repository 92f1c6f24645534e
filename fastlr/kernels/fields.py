"""Finding the fields of plain CSV, JSON Lines and fastText lines, and copying them into columns.

Each scanner takes only the commonest form of its format, and returns −1 for any other. The reader
then goes to a full parser, which also names what is wrong. A text ends with a line break.
"""

import numpy as np

from fastlr.kernels.parsing import LOWER_CASE, byte_at, read_digits, skip
from fastlr.kernels.simd import (
    BYTES,
    WIDTH,
    bit_count,
    bits_of,
    bytes_at,
    list_bits,
    load_full,
    lowest_bit,
    store_full,
)
from fastlr.runtime.jit import helper, kernel, subroutine

_NEWLINE, _RETURN, _SPACE, _TAB, _QUOTE, _BACKSLASH, _UNDERSCORE = b'\n\r \t"\\_'
_OPEN, _CLOSE, _COLON, _COMMA, _MINUS, _PLUS, _DOT, _ZERO, _E, _L, _U = b"{}:,-+.0elu"
_OPEN_LIST, _TO_CLOSE = ord("["), 2  # each closing bracket is so far from its opening one
_IN_A_LIST = 0xFF  # stands for an item in a dotted name; no key has this byte
_ROWS_A_TILE = 512  # the second-level cache holds them while each column is copied

_UNESCAPED, _HEX = np.zeros(256, np.uint8), np.full(256, -1 << 16, np.int32)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LABEL, _TRUE, _FALSE, _NULL = (
    np.frombuffer(word, np.uint8) for word in (b"__label__", b"true", b"false", b"null")
)


@helper
def _copy(text: np.ndarray, start: int, stop: int, out: np.ndarray, at: int) -> int:
    """Copy in whole vectors, so `out` needs BYTES to spare. Returns where the copy ends."""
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
        at = _copy(text, starts[k], stops[k], out, at)


@kernel
def add_lengths(befores: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
    """Add up the lengths of the cells of each column."""
    for row in range(len(stops)):
        for column in range(len(out)):
            out[column] += stops[row, column] - befores[row, column] - 1


@kernel
def gather_columns(
    text: np.ndarray,
    befores: np.ndarray,
    stops: np.ndarray,
    wanted: np.ndarray,
    places: np.ndarray,
    indptr: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy the cells of each wanted column to `out`, from its place on, and fill its `indptr`."""
    size = np.uint64(len(text))  # unsigned indices halve the time
    for first in range(0, len(stops), _ROWS_A_TILE):
        for k in range(len(wanted)):
            column, place, ends = np.uint64(wanted[k]), np.uint64(places[k]), indptr[k]
            at = np.uint64(ends[first])
            for row in range(np.uint64(first), np.uint64(min(first + _ROWS_A_TILE, len(stops)))):
                start, stop = np.uint64(befores[row, column] + 1), np.uint64(stops[row, column])
                if stop - start <= WIDTH and start + np.uint64(WIDTH) <= size:
                    store_full(out, place + at, load_full(text, start))
                else:
                    _copy(text, np.int64(start), np.int64(stop), out, np.int64(place + at))
                at += stop - start
                ends[row + np.uint64(1)] = at


@kernel
def split_lines(text: np.ndarray, delimiter: int, width: int, ends: np.ndarray) -> tuple[int, int]:
    """List after `ends[0]` where each field ends, if each line has `width` of them and ends as the
    first does. Returns the number of lines, and of ends in each: CR LF is two."""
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
def _has(text: np.ndarray, at: int, word: np.ndarray) -> bool:
    """Whether `word`, which has no line break, stands at `at`."""
    k = 0
    while k < len(word) and byte_at(text, at + k) == word[k]:
        k += 1
    return k == len(word)


@kernel
def split_labels(
    text: np.ndarray, starts: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> int:
    """Move each line's start past the `__label__` words that it begins with, if no line has any
    later. Lists the start and stop of each label, and returns how many there are."""
    total = marks = 0
    for at in range(0, len(text) - 2, BYTES):
        pairs = (bytes_at(text, at) == _UNDERSCORE) & (bytes_at(text, at + 1) == _UNDERSCORE)
        marks += bit_count(bits_of(pairs & (bytes_at(text, at + 2) | LOWER_CASE == _L)))
    for row in range(len(starts)):
        at, before = starts[row], total
        while _has(text, at, _LABEL):
            labels[total, 0] = at = at + len(_LABEL)
            while byte_at(text, at) > _SPACE:
                at += 1
            labels[total, 1], total, at = at, total + 1, skip(text, at, _SPACE, _TAB)
            if at == labels[total - 1, 1] and text[at] != _NEWLINE and text[at] != _RETURN:
                return -1
        starts[row], counts[row] = at, total - before
    return total if total == marks else -1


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
    """Write the character of an escape as UTF-8. Returns where both end, or −1."""
    if _UNESCAPED[byte_at(text, at + 1)]:
        out[end] = _UNESCAPED[byte_at(text, at + 1)]
        return at + 2, end + 1
    point, at = _code_unit(text, at), at + 6
    if point >> 10 == 0xD800 >> 10 and _code_unit(text, at) >> 10 == 0xDC00 >> 10:
        point, at = 0x10000 + ((point & 0x3FF) << 10 | _code_unit(text, at) & 0x3FF), at + 6
    if point < 0 or point >> 11 == 0xD800 >> 11:
        return -1, end
    later = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    out[end] = (0xFF80 >> later) * (later > 0) | point >> 6 * later
    for k in range(1, later + 1):
        out[end + k] = 0x80 | point >> 6 * (later - k) & 0x3F
    return at, end + later + 1


@helper
def _string(text: np.ndarray, at: int, out: np.ndarray, end: int) -> tuple[int, int]:
    """Copy a JSON string's content to `out[end:]`. Returns where both end, or −1."""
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


@subroutine
def _bare_value(text: np.ndarray, at: int) -> int:
    """Where a JSON number, true, false or null ends, or −1."""
    if _has(text, at, _TRUE) or _has(text, at, _NULL):
        return at + 4
    if _has(text, at, _FALSE):
        return at + 5
    at += byte_at(text, at) == _MINUS
    at = at + 1 if byte_at(text, at) == _ZERO else _digits(text, at)
    if at >= 0 and byte_at(text, at) == _DOT:
        at = _digits(text, at + 1)
    if at >= 0 and byte_at(text, at) | LOWER_CASE == _E:
        is_signed = byte_at(text, at + 1) == _PLUS or byte_at(text, at + 1) == _MINUS
        at = _digits(text, at + 1 + is_signed)
    return at


@helper
def _column_of(key: np.ndarray, keys: np.ndarray, indptr: np.ndarray, likely: int) -> int:
    for step in range(len(indptr) - 1):
        k = likely + step - (len(indptr) - 1) * (likely + step >= len(indptr) - 1)
        if indptr[k + 1] - indptr[k] == len(key) and _has(keys, indptr[k], key):
            return k
    return -1


@kernel
def split_objects(
    text: np.ndarray,
    keys: np.ndarray,
    indptr: np.ndarray,
    are_strings: np.ndarray,
    path: np.ndarray,
    stack: np.ndarray,
    cells: np.ndarray,
    out: np.ndarray,
) -> int:
    """Copy to `out` the values of some keys, if each line is an object that has each of them once.
    `cells` is (2, rows, keys): the place before each value and its stop.

    A nested value goes by its dotted name, which is spelt in `path`. For each open bracket, `stack`
    has the one that closes it, and the length of the name up to there.
    """
    at = end = row = column = 0
    while at < len(text):
        if byte_at(text, at) != _OPEN or row == cells.shape[1]:
            return -1
        found, depth, named = 0, -1, 0
        for k in range(len(are_strings)):
            cells[1, row, k] = -1
        while True:  # `at` is on an opening bracket or a comma
            opens = byte_at(text, at) != _COMMA
            if opens:
                depth += 1
                if depth == len(stack):
                    return -1
                stack[depth, 0], stack[depth, 1] = byte_at(text, at) + _TO_CLOSE, named
            at, k = skip(text, at + 1, _SPACE, _TAB), -1
            if not (opens and byte_at(text, at) == stack[depth, 0]):
                if stack[depth, 0] == _CLOSE:
                    at, named = _string(text, at, path, np.int64(stack[depth, 1]))
                    at = skip(text, at, _SPACE, _TAB) if at >= 0 else at
                    if at < 0 or byte_at(text, at) != _COLON:
                        return -1
                    k = _column_of(path[:named], keys, indptr, column)
                    at = skip(text, at + 1, _SPACE, _TAB)
                else:
                    path[stack[depth, 1]], named = _IN_A_LIST, stack[depth, 1] + 1
                if k < 0 and (byte_at(text, at) == _OPEN or byte_at(text, at) == _OPEN_LIST):
                    path[named], named = _DOT, named + 1
                    continue
                is_string = byte_at(text, at) == _QUOTE
                if is_string:
                    at, stop = _string(text, at, out, end)
                else:
                    start, at = at, _bare_value(text, at)
                    stop = _copy(text, start, at, out, end)
                if at < 0 or (k >= 0 and (cells[1, row, k] >= 0 or is_string != are_strings[k])):
                    return -1
                if k >= 0:
                    cells[0, row, k], cells[1, row, k] = end - 1, stop
                    end, found, column = stop, found + 1, k + 1
                at = skip(text, at, _SPACE, _TAB)
            while depth >= 0 and byte_at(text, at) == stack[depth, 0]:
                at, depth = skip(text, at + 1, _SPACE, _TAB), depth - 1
            if depth < 0 or byte_at(text, at) != _COMMA:
                break
        if depth >= 0 or found < len(are_strings):
            return -1
        if byte_at(text, at) != _NEWLINE and byte_at(text, at) != _RETURN:
            return -1
        while at < len(text) and (text[at] == _NEWLINE or text[at] == _RETURN):
            at += 1
        row += 1
    return row
