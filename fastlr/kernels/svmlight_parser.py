"""The svmlight parser: lines of  label[,label...] [qid:n] index:value ... [# comment]."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from fastlr.runtime.jit import helper, kernel
from fastlr.spec.limits import LARGEST_INDEX

FINE, BAD_LABEL, BAD_PAIR, BAD_VALUE, INDEX_TOO_LARGE = range(5)

_NEWLINE, _RETURN, _SPACE, _TAB, _HASH, _COLON, _COMMA, _DOT, _PLUS, _MINUS = b"\n\r \t#:,.+-"
_ZERO, _E, _Q, _I, _D = b"0eqid"
_LOWER_CASE = 0x20
_MOST_DIGITS = 19  # that fit in 64 bits
_REACH = 60


def _split(exact: Fraction) -> tuple[float, float]:
    return float(exact), float(exact - Fraction(float(exact)))


# Each power of ten as the sum of two floats.
_POWERS = np.array([_split(Fraction(10) ** e) for e in range(-_REACH, _REACH + 1)])


class Parsed(NamedTuple):
    """Room for the results. A number that needs exact arithmetic is NaN, and its offset in the
    text is in `hard_labels` or `hard_values`."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    label_counts: np.ndarray
    labels: np.ndarray
    starts: np.ndarray  # of each row in the text
    hard_labels: np.ndarray
    hard_values: np.ndarray


@intrinsic
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda context, builder, _, values: builder.fma(*values)


@helper
def _at(text: np.ndarray, at: int) -> int:
    return np.int64(text[np.uint64(at)])


@helper
def _digits(text: np.ndarray, at: int, value: np.uint64) -> tuple[int, np.uint64]:
    while True:
        digit = np.uint64(_at(text, at) - _ZERO)
        if digit > np.uint64(9):
            return at, value
        value = value * np.uint64(10) + digit
        at += 1


@helper
def _skip(text: np.ndarray, at: int, one: int, other: int) -> int:
    while _at(text, at) == one or _at(text, at) == other:
        at += 1
    return at


@helper
def _ends_line(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _RETURN) | (byte == _HASH)


@helper
def _ends_field(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | _ends_line(byte)


@helper
def _scaled(mantissa: np.uint64, exponent: int) -> float:
    """mantissa · 10^exponent, correctly rounded, or NaN if twice the precision cannot tell."""
    if abs(exponent) > _REACH:
        return np.nan
    high = np.float64(np.int64(mantissa >> np.uint64(11))) * 2048
    low = np.float64(np.int64(mantissa & np.uint64(2047)))
    whole = high + low
    low -= whole - high
    power, power_low = _POWERS[exponent + _REACH, 0], _POWERS[exponent + _REACH, 1]
    product = whole * power
    rest = _fma(whole, power, -product) + (whole * power_low + low * power)
    doubt = product * 2.0**-100
    return product + rest if product + (rest - doubt) == product + (rest + doubt) else np.nan


@helper
def _number(text: np.ndarray, at: int) -> tuple[int, float]:
    """Where the number ends and its value. The end is −1 if there is none."""
    sign = -1.0 if _at(text, at) == _MINUS else 1.0
    start = at + (_at(text, at) == _MINUS) + (_at(text, at) == _PLUS)
    at, mantissa = _digits(text, start, np.uint64(0))
    digits, exponent = at - start, 0
    if _at(text, at) == _DOT:
        point = at + 1
        at, mantissa = _digits(text, point, mantissa)
        digits, exponent = digits + at - point, point - at
    if digits == 0:
        return -1, 0.0
    if digits > _MOST_DIGITS:
        for k in range(start, _skip(text, start, _ZERO, _DOT)):
            digits -= _at(text, k) == _ZERO
        if digits > _MOST_DIGITS:
            exponent = 1 << 40  # out of reach, which leaves the number to Python
    if _at(text, at) | _LOWER_CASE == _E:
        negative = _at(text, at + 1) == _MINUS
        start = at + 1 + negative + (_at(text, at + 1) == _PLUS)
        at, power = _digits(text, start, np.uint64(0))
        if at == start:
            return -1, 0.0
        exponent += (-1 if negative else 1) * (np.int64(power) if at - start < 9 else 1 << 30)
    return at, sign * _scaled(mantissa, exponent)


@helper
def _starts_pair(text: np.ndarray, at: int) -> bool:
    while not _ends_field(_at(text, at)):
        if _at(text, at) == _COLON:
            return True
        at += 1
    return False


@helper
def _is_qid(text: np.ndarray, at: int) -> bool:
    for letter in _Q, _I, _D:
        if _at(text, at) | _LOWER_CASE != letter:
            return False
        at += 1
    return _at(text, at) == _COLON


@kernel
def parse(text: np.ndarray, out: Parsed, labelled: bool) -> tuple[int, int, int, int, bool]:
    """`text` ends with a newline. Returns the status, the offset of the field at fault, the
    numbers of rows and of labels, and whether the indices of every row rise. Unless they are
    `labelled`, any word may stand for a row's labels."""
    at = rows = entries = labels = hard_labels = hard_values = 0
    rising = True
    out.indptr[0] = 0
    while at < len(text):
        at = _skip(text, at, _SPACE, _TAB)
        if _ends_line(_at(text, at)):
            while _at(text, at) != _NEWLINE and _at(text, at) != _RETURN:
                at += 1
            at += 1
            continue
        out.starts[rows] = field = at
        first_label = labels
        more = not _starts_pair(text, at)
        while more and not labelled:
            while not _ends_field(_at(text, at)):
                at += 1
            more, at = _at(text, at - 1) == _COMMA, _skip(text, at, _SPACE, _TAB)
            more &= not (_ends_line(_at(text, at)) or _starts_pair(text, at))
        while more:
            end, value = _number(text, at)
            more = end > 0 and _at(text, end) == _COMMA
            if end < 0 or not (more or _ends_field(_at(text, end))):
                return BAD_LABEL, field, rows, labels, rising
            out.labels[labels], out.hard_labels[hard_labels] = value, at
            labels += 1
            hard_labels += np.isnan(value)
            at = _skip(text, end + more, _SPACE, _TAB)
        if _is_qid(text, at):
            end = _digits(text, at + 4, np.uint64(0))[0]
            if end == at + 4 or not _ends_field(_at(text, end)):
                return BAD_PAIR, at, rows, labels, rising
            at = _skip(text, end, _SPACE, _TAB)
        previous = -1
        while not _ends_line(_at(text, at)):
            colon, index = _digits(text, at, np.uint64(0))
            if colon == at or _at(text, colon) != _COLON:
                return BAD_PAIR, at, rows, labels, rising
            if index > np.uint64(LARGEST_INDEX) or colon - at > _MOST_DIGITS:
                return INDEX_TOO_LARGE, at, rows, labels, rising
            end, value = _number(text, colon + 1)
            if end < 0 or not _ends_field(_at(text, end)):
                return BAD_VALUE, at, rows, labels, rising
            out.indices[np.uint64(entries)], out.values[np.uint64(entries)] = index, value
            entries += 1
            if np.isnan(value):
                out.hard_values[hard_values] = colon + 1
                hard_values += 1
            rising &= np.int64(index) > previous
            previous = np.int64(index)
            at = _skip(text, end, _SPACE, _TAB)
        out.label_counts[rows] = labels - first_label
        rows += 1
        out.indptr[rows] = entries
    return FINE, 0, rows, labels, rising
