"""The svmlight parser: lines of  label[,label...] [qid:n] index:value ... [# comment]."""

from typing import NamedTuple

import numpy as np

from fastlr.parse.numbers_kernel import (
    LOWER_CASE,
    MOST_DIGITS,
    byte_at,
    read_digits,
    read_number,
    skip,
)
from fastlr.runtime.jit import helper, kernel
from fastlr.settings.limits import LARGEST_INDEX

FINE, BAD_LABEL, BAD_PAIR, BAD_VALUE, INDEX_TOO_LARGE = range(5)

_NEWLINE, _SPACE, _TAB, _HASH, _COLON, _COMMA = b"\n \t#:,"
_Q, _I, _D = b"qid"


class Parsed(NamedTuple):
    """Workspace for the results. A number that needs exact arithmetic is NaN, and its offset in the
    text is in `hard_labels` or `hard_values`."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    label_counts: np.ndarray
    labels: np.ndarray
    starts: np.ndarray  # of each row in the text
    hard_labels: np.ndarray
    hard_values: np.ndarray


@helper
def _ends_line(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _HASH)


@helper
def _ends_field(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | _ends_line(byte)


@helper
def _starts_pair(text: np.ndarray, at: int) -> bool:
    while not _ends_field(byte_at(text, at)):
        if byte_at(text, at) == _COLON:
            return True
        at += 1
    return False


@helper
def _is_qid(text: np.ndarray, at: int) -> bool:
    for letter in _Q, _I, _D:
        if byte_at(text, at) | LOWER_CASE != letter:
            return False
        at += 1
    return byte_at(text, at) == _COLON


@kernel
def parse(text: np.ndarray, out: Parsed, labelled: bool) -> tuple[int, int, int, int, bool]:
    """Parse whole lines with no CR into `out`. Return the status, the offset of any field at
    fault, the numbers of rows and of labels, and whether the indices of every row rise. Unless
    `labelled`, any word may stand for a row's labels."""
    at = rows = entries = labels = hard_labels = hard_values = 0
    rising = True
    out.indptr[0] = 0
    while at < len(text):
        at = skip(text, at, _SPACE, _TAB)
        if _ends_line(byte_at(text, at)):
            while byte_at(text, at) != _NEWLINE:
                at += 1
            at += 1
            continue
        out.starts[rows] = field = at
        first_label = labels
        more = not _starts_pair(text, at)
        while more and not labelled:
            while not _ends_field(byte_at(text, at)):
                at += 1
            more, at = byte_at(text, at - 1) == _COMMA, skip(text, at, _SPACE, _TAB)
            more &= not (_ends_line(byte_at(text, at)) or _starts_pair(text, at))
        while more:
            end, value = read_number(text, at)
            more = end > 0 and byte_at(text, end) == _COMMA
            if end < 0 or not (more or _ends_field(byte_at(text, end))):
                return BAD_LABEL, field, rows, labels, rising
            out.labels[labels], out.hard_labels[hard_labels] = value, at
            labels += 1
            hard_labels += np.isnan(value)
            at = skip(text, end + more, _SPACE, _TAB)
        if _is_qid(text, at):
            end = read_digits(text, at + 4, np.uint64(0))[0]
            if end == at + 4 or not _ends_field(byte_at(text, end)):
                return BAD_PAIR, at, rows, labels, rising
            at = skip(text, end, _SPACE, _TAB)
        previous = -1
        while not _ends_line(byte_at(text, at)):
            colon, index = read_digits(text, at, np.uint64(0))
            if colon == at or byte_at(text, colon) != _COLON:
                return BAD_PAIR, at, rows, labels, rising
            if index > np.uint64(LARGEST_INDEX) or colon - at > MOST_DIGITS:
                return INDEX_TOO_LARGE, at, rows, labels, rising
            end, value = read_number(text, colon + 1)
            if end < 0 or not _ends_field(byte_at(text, end)):
                return BAD_VALUE, at, rows, labels, rising
            out.indices[np.uint64(entries)], out.values[np.uint64(entries)] = index, value
            entries += 1
            if np.isnan(value):
                out.hard_values[hard_values] = colon + 1
                hard_values += 1
            rising &= np.int64(index) > previous
            previous = np.int64(index)
            at = skip(text, end, _SPACE, _TAB)
        out.label_counts[rows] = labels - first_label
        rows += 1
        out.indptr[rows] = entries
    return FINE, 0, rows, labels, rising
