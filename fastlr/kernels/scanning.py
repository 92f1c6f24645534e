"""Scanning a block of a file: its lines, and whether its quotes are those of well-formed CSV."""

import numpy as np

from fastlr.runtime.jit import helper, kernel

_NEWLINE, _RETURN, _SPACE, _TAB = b"\n\r \t"
_ONES, _HIGHS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


@kernel
def count_lines(text: np.ndarray) -> int:
    """A line ends with LF, CR LF or CR."""
    count = np.int64(len(text) > 0 and (text[-1] == _NEWLINE or text[-1] == _RETURN))
    for start in range(0, len(text) - 1, 1 << 14):
        some = np.uint16(0)  # narrow, so that a vector holds many
        for at in range(np.uint64(start), np.uint64(min(start + (1 << 14), len(text) - 1))):
            is_alone = (text[at] == _RETURN) & (text[at + np.uint64(1)] != _NEWLINE)
            some = np.uint16(some + ((text[at] == _NEWLINE) | is_alone))
        count += some
    return count


@helper
def _next_quote(text: np.ndarray, words: np.ndarray, at: int, quote: int) -> int:
    """Its place, or the end. `words` is the text eight bytes at a time."""
    while at < len(text) and text[np.uint64(at)] != quote:
        at += 1
        if at % 8 == 0:
            while at < 8 * len(words):
                differences = words[np.uint64(at // 8)] ^ _ONES * np.uint64(quote)
                if (differences - _ONES) & ~differences & _HIGHS:  # a byte of them is 0
                    break
                at += 8
    return at


@helper
def _is_break(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _RETURN)


@kernel
def survey(text: np.ndarray, words: np.ndarray, delimiter: int, quote: int) -> tuple[int, int]:
    """`text` ends with a line break. Returns the size of its whole rows, or −1 if a quote is out of
    place, and how many of their fields start with a quote and a space. A quote within a field that
    is not quoted is only a character."""
    at = unquoted = spaces = row = spaces_before = 0
    while True:
        at = _next_quote(text, words, at, quote)
        if at == len(text):
            return at, spaces
        before = text[at - 1]  # at 0, that is the last line break
        if not (_is_break(before) or before == delimiter):
            back = at - 1
            while text[back] == _SPACE:
                back -= 1
            if _is_break(text[back]) or text[back] == delimiter:
                return -1, 0  # Python skips these spaces, and Arrow does not
            at += 1
            continue
        back = at
        while back > unquoted and not _is_break(text[back - 1]):
            back -= 1
        if back == 0 or _is_break(text[back - 1]):
            row, spaces_before = back, spaces
        spaces += text[at + 1] == _SPACE
        opening, at = at, _next_quote(text, words, at + 1, quote)
        while at < len(text) and text[at + 1] == quote:
            at = _next_quote(text, words, at + 2, quote)
        if delimiter == _TAB and count_lines(text[opening:at]):
            return -1, 0  # the quotes of a TSV field that spans lines may be stray ones
        if at == len(text):
            return row, spaces_before
        if not (_is_break(text[at + 1]) or text[at + 1] == delimiter):
            return -1, 0
        at = unquoted = at + 1
