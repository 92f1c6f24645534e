"""What the parsers share: decimal numbers, line counts, and the check of a CSV block's quotes.

A text that holds numbers must end with a byte that is no part of one.
"""

from fractions import Fraction

import numpy as np
from numba.core import types
from numba.core.types import Type
from numba.core.typing import BaseContext as Typing
from numba.extending import intrinsic

from fastlr.runtime.jit import Typed, helper, kernel

_ZERO, _E, _DOT, _PLUS, _MINUS = b"0e.+-"
LOWER_CASE = 0x20
MOST_DIGITS = 19  # that fit in 64 bits
REACH = 60
_EXACT_POWER = 22  # of ten, in a float

_NEWLINE, _RETURN, _SPACE, _TAB = b"\n\r \t"
_ONES, _HIGHS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


def _split(exact: Fraction) -> tuple[float, float]:
    return float(exact), float(exact - Fraction(float(exact)))


# Each power of ten as the sum of two floats.
_POWERS = np.array([_split(Fraction(10) ** e) for e in range(-REACH, REACH + 1)])


@intrinsic
def _fma(typing: Typing, a: Type, b: Type, c: Type) -> Typed:
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda context, builder, _, values: builder.fma(*values)


@helper
def byte_at(text: np.ndarray, at: int) -> int:
    return np.int64(text[np.uint64(at)])


@helper
def read_digits(text: np.ndarray, at: int, value: np.uint64) -> tuple[int, np.uint64]:
    while True:
        digit = np.uint64(byte_at(text, at) - _ZERO)
        if digit > np.uint64(9):
            return at, value
        value = value * np.uint64(10) + digit
        at += 1


@helper
def encode(point: int, out: np.ndarray, end: int) -> int:
    """Write a code point as UTF-8 at `end`, and return where it ends."""
    later = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    out[np.uint64(end)] = (0xFF80 >> later) * (later > 0) | point >> 6 * later
    for k in range(1, later + 1):
        out[end + k] = 0x80 | point >> 6 * (later - k) & 0x3F
    return end + later + 1


@helper
def skip(text: np.ndarray, at: int, one: int, other: int) -> int:
    while byte_at(text, at) == one or byte_at(text, at) == other:
        at += 1
    return at


@helper
def times_power_of_ten(high: float, low: float, exponent: int) -> tuple[float, float]:
    """(high + low) · 10^exponent as the sum of two floats, for an exponent within REACH."""
    power, power_low = _POWERS[exponent + REACH, 0], _POWERS[exponent + REACH, 1]
    product = high * power
    return product, _fma(high, power, -product) + (high * power_low + low * power)


@helper
def _scaled(mantissa: np.uint64, exponent: int) -> float:
    """mantissa · 10^exponent, correctly rounded, or NaN if twice the precision cannot tell."""
    if mantissa < np.uint64(1 << 53) and -_EXACT_POWER <= exponent <= 0:  # Clinger 1990
        return np.int64(mantissa) / _POWERS[REACH - exponent, 0]
    if abs(exponent) > REACH:
        return np.nan
    high = np.float64(np.int64(mantissa >> np.uint64(11))) * 2048
    low = np.float64(np.int64(mantissa & np.uint64(2047)))
    whole = high + low
    product, rest = times_power_of_ten(whole, low - (whole - high), exponent)
    doubt = product * 2.0**-100
    return product + rest if product + (rest - doubt) == product + (rest + doubt) else np.nan


@helper
def read_number(text: np.ndarray, at: int) -> tuple[int, float]:
    """Where the number ends and its value. The end is −1 if there is none."""
    sign = -1.0 if byte_at(text, at) == _MINUS else 1.0
    start = at + (byte_at(text, at) == _MINUS) + (byte_at(text, at) == _PLUS)
    at, mantissa = read_digits(text, start, np.uint64(0))
    digits, exponent = at - start, 0
    if byte_at(text, at) == _DOT:
        point = at + 1
        at, mantissa = read_digits(text, point, mantissa)
        digits, exponent = digits + at - point, point - at
    if digits == 0:
        return -1, 0.0
    if digits > MOST_DIGITS:
        for k in range(start, skip(text, start, _ZERO, _DOT)):
            digits -= byte_at(text, k) == _ZERO
        if digits > MOST_DIGITS:
            exponent = 1 << 40  # out of reach, which leaves the number to Python
    if byte_at(text, at) | LOWER_CASE == _E:
        negative = byte_at(text, at + 1) == _MINUS
        start = at + 1 + negative + (byte_at(text, at + 1) == _PLUS)
        at, power = read_digits(text, start, np.uint64(0))
        if at == start:
            return -1, 0.0
        exponent += (-1 if negative else 1) * (np.int64(power) if at - start < 9 else 1 << 30)
    return at, sign * _scaled(mantissa, exponent)


@helper
def read_roughly(text: np.ndarray, at: int, end: int) -> float:
    """Read a number that `read_number` left as NaN, to nearly all digits."""
    sign, value, exponent, is_fraction = 1.0, 0.0, 0.0, False
    while at < end and byte_at(text, at) | LOWER_CASE != _E:
        byte = byte_at(text, at)
        if byte < _ZERO:
            sign, is_fraction = -sign if byte == _MINUS else sign, byte == _DOT
        elif value < 1e30:
            value, exponent = value * 10 + (byte - _ZERO), exponent - is_fraction
        else:
            exponent += not is_fraction
        at += 1
    power = 0.0
    for k in range(at + 1, end):
        power = power * 10 + max(byte_at(text, k) - _ZERO, 0)
    exponent += -power if at < end and byte_at(text, at + 1) == _MINUS else power
    return sign * value * 10.0**exponent if value else 0.0


@kernel
def count_lines(text: np.ndarray) -> int:
    count = 0
    for start in range(0, len(text), 1 << 14):
        some = np.uint16(0)  # narrow, so that a vector holds many
        for at in range(np.uint64(start), np.uint64(min(start + (1 << 14), len(text)))):
            some = np.uint16(some + (text[at] == _NEWLINE))
        count += some
    return count


@helper
def _next_quote(text: np.ndarray, words: np.ndarray, at: int, quote: int) -> int:
    """The offset of the next quote, or the end. `words` is the text eight bytes at a time."""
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
def ends_line(text: np.ndarray, at: int) -> bool:
    """Whether LF stands here, after any CRs. Any other CR is a character like the rest."""
    return byte_at(text, skip(text, at, _RETURN, _RETURN)) == _NEWLINE


@kernel
def whole_rows(text: np.ndarray, words: np.ndarray, delimiter: int, quote: int) -> int:
    """Return the size of the complete rows of a CSV block, or −1 if a quote is out of place. A
    quote within a field that is not quoted is only a character."""
    at = unquoted = row = 0
    while True:
        at = _next_quote(text, words, at, quote)
        if at == len(text):
            return at
        back = at - 1  # at −1, that is the last line break
        while text[back] == _SPACE and delimiter != _SPACE and delimiter != _TAB:
            back -= 1
        if not (text[back] == _NEWLINE or text[back] == delimiter):
            at += 1
            continue
        back = at
        while back > unquoted and text[back - 1] != _NEWLINE:
            back -= 1
        if back == 0 or text[back - 1] == _NEWLINE:
            row = back
        opening, at = at, _next_quote(text, words, at + 1, quote)
        while at < len(text) and text[at + 1] == quote:
            at = _next_quote(text, words, at + 2, quote)
        if at == len(text):
            return row
        if text[at + 1] == delimiter or ends_line(text, at + 1):
            if delimiter == _TAB and count_lines(text[opening:at]):
                return -1  # these quotes may be stray ones too
            at = unquoted = at + 1
        elif delimiter == _TAB:  # a stray quote, which makes all on its line characters
            at = opening
            while text[at] != _NEWLINE:
                at += 1
            unquoted = at
        else:
            return -1
