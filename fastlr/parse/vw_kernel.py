"""The parser of Vowpal Wabbit's lines:

[label[,label...] [importance [base]]] [tag]|namespace[:factor] feature[:value] ... |...
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels.hashing import BUCKETS, SEED, bucket_of, extended, merge_repeats
from fastlr.parse.numbers_kernel import (
    LOWER_CASE,
    byte_at,
    read_digits,
    read_number,
    read_roughly,
    skip,
)
from fastlr.runtime.jit import helper, kernel, subroutine

FINE, NO_BAR, BAD_LABEL, COSTS, BAD_WEIGHT, BASE, BAD_VALUE = range(7)
LARGEST_VALUE = 1e18  # its square fits float32

_NEWLINE, _SPACE, _TAB, _BAR, _COLON, _COMMA, _QUOTE, _PLUS, _MINUS = b"\n \t|:,'+-"
_NAN, _INF = (int.from_bytes(word) for word in (b"nan", b"inf"))
_LONGEST_INDEX = 8  # digits


class Parsed(NamedTuple):
    """Workspace for the results."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    label_counts: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    origins: np.ndarray  # (entries, 2) or empty: the offsets of each one's namespace and name
    slots: np.ndarray  # see `merge_repeats`; with `origins`, repeats are left apart
    totals: np.ndarray  # of rows, labels, entries, and values that are words


@helper
def _ends_field(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _BAR) | (byte == _NEWLINE)


@subroutine
def _any_number(text: np.ndarray, at: int) -> tuple[int, float]:
    end, value = read_number(text, at)
    return end, read_roughly(text, at, end) if np.isnan(value) else value


@helper
def _name(text: np.ndarray, at: int, running: np.uint64, stop: int) -> tuple[int, np.uint64]:
    """Hash up to the end of the field or the byte `stop`. Return that offset and the hash."""
    while not (_ends_field(byte_at(text, at)) or byte_at(text, at) == stop):
        running = extended(running, byte_at(text, at))
        at += 1
    return at, running


@helper
def _is_no_number(text: np.ndarray, at: int, end: int) -> bool:
    """Whether a value is empty, nan or inf."""
    at, word = skip(text, at, _PLUS, _MINUS), 0
    for k in range(at, min(at + 4, end)):
        word = word << 8 | byte_at(text, k) | LOWER_CASE
    return (word == 0) | (word == _NAN) | (word == _INF)


@subroutine
def _header(text: np.ndarray, at: int, bar: int, out: Parsed) -> tuple[int, int]:
    """Reads what comes before the first bar. Return the status and its offset."""
    row, field, tab = out.totals[0], 0, at
    while tab < bar and byte_at(text, tab) != _TAB:
        tab += 1
    after = skip(text, tab, _SPACE, _TAB)
    if _name(text, after, SEED, _NEWLINE)[0] < bar and byte_at(text, after) != _QUOTE:
        at = after  # Vowpal Wabbit passes over what stands before a tab, such as a row's number
    while at < bar:
        start, end = at, _name(text, at, SEED, _NEWLINE)[0]
        following = skip(text, end, _SPACE, _TAB)
        if end == bar or (following == bar and byte_at(text, at) == _QUOTE):
            break  # the tag
        if field == 0 and _name(text, at, SEED, _COLON)[0] < end:
            return COSTS, start
        while at < end:
            at, value = _any_number(text, at)
            is_listed = field == 0 and 0 <= at < end - 1 and byte_at(text, at) == _COMMA
            if not (at == end or is_listed) or not abs(value) <= LARGEST_VALUE:
                return (BAD_WEIGHT if field else BAD_LABEL), start
            at += is_listed
            if field == 0:
                out.labels[out.totals[1]] = value
                out.totals[1] += 1
                out.label_counts[row] += 1
            elif field == 1 and value >= 0:
                out.weights[row] = value
            elif field != 2 or value != 0:
                return (BASE if field == 2 else BAD_WEIGHT), start
        at, field = following, field + 1
    return FINE, 0


@helper
def _features(text: np.ndarray, at: int, out: Parsed) -> tuple[int, int]:
    """From a bar to the end of the line. Return the status, and that end or the offset at fault.

    A whole number counts on from its namespace's own bucket, as does a feature with no name.
    """
    start = entries = out.totals[2]
    previous, rising = -1, True
    while byte_at(text, at) == _BAR:
        space, factor, unnamed = at + 1, 1.0, 0
        at, seed = _name(text, space, SEED, _COLON)
        if byte_at(text, at) == _COLON:
            at, factor = _any_number(text, at + 1)
            if at < 0 or not _ends_field(byte_at(text, at)):
                return BAD_VALUE, space
        seed = extended(seed, _BAR)
        first, at = bucket_of(seed), skip(text, at, _SPACE, _TAB)
        while not _ends_field(byte_at(text, at)):
            field, value = at, 1.0
            at, number = read_digits(text, field, np.uint64(0))
            if at == field and byte_at(text, at) == _COLON:
                number, unnamed = np.uint64(unnamed), unnamed + 1
            index = (first + np.int64(number)) & (BUCKETS - 1)
            is_whole = byte_at(text, at) == _COLON or _ends_field(byte_at(text, at))
            if not is_whole or at - field > _LONGEST_INDEX or number >= np.uint64(BUCKETS):
                at, running = _name(text, field, seed, _COLON)
                index = bucket_of(running)
            if byte_at(text, at) == _COLON:
                colon = at
                at, value = read_number(text, colon + 1)
                if at < 0 or not _ends_field(byte_at(text, at)):
                    at, running = _name(text, field, seed, _NEWLINE)
                    if _is_no_number(text, colon + 1, at):
                        return BAD_VALUE, field
                    index, value = bucket_of(running), 1.0
                    out.totals[3] += 1
                elif np.isnan(value):
                    value = _any_number(text, colon + 1)[1]
            value *= factor
            if not abs(value) <= LARGEST_VALUE:
                return BAD_VALUE, field
            out.indices[np.uint64(entries)], out.values[np.uint64(entries)] = index, value
            if len(out.origins):
                out.origins[entries, 0], out.origins[entries, 1] = space, field
            entries += value != 0
            rising, previous = rising & (index > previous), index
            at = skip(text, at, _SPACE, _TAB)
    if not rising and not len(out.origins):
        entries = merge_repeats(out.indices, out.values, start, entries, out.slots)
    out.totals[2] = entries
    return FINE, at


@kernel
def parse(text: np.ndarray, out: Parsed, labelled: bool) -> tuple[int, int]:
    """Parse whole lines with no CR. Return the status, and the offset of any field at fault."""
    at = out.indptr[0] = 0
    while at < len(text):
        bar = at = skip(text, at, _SPACE, _TAB)
        while byte_at(text, bar) != _NEWLINE and byte_at(text, bar) != _BAR:
            bar += 1
        if byte_at(text, bar) == _BAR:
            row = out.totals[0]
            out.label_counts[row], out.weights[row] = 0, 1
            status, at = _header(text, at, bar, out) if labelled else (FINE, 0)
            if status == FINE:
                status, at = _features(text, bar, out)
            if status != FINE:
                return status, at
            out.totals[0], out.indptr[row + 1] = row + 1, out.totals[2]
        elif bar > at:
            return NO_BAR, at
        at += 1
    return FINE, 0
