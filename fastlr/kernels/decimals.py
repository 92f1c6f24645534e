"""Reading decimal numbers from bytes. The text must end with a byte that is no part of one."""

from fractions import Fraction
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from fastlr.runtime.jit import helper

_ZERO, _E, _DOT, _PLUS, _MINUS = b"0e.+-"
LOWER_CASE = 0x20
MOST_DIGITS = 19  # that fit in 64 bits
_REACH = 60


def _split(exact: Fraction) -> tuple[float, float]:
    return float(exact), float(exact - Fraction(float(exact)))


# Each power of ten as the sum of two floats.
_POWERS = np.array([_split(Fraction(10) ** e) for e in range(-_REACH, _REACH + 1)])


@intrinsic
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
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
def skip(text: np.ndarray, at: int, one: int, other: int) -> int:
    while byte_at(text, at) == one or byte_at(text, at) == other:
        at += 1
    return at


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
    """To nearly all digits, the number that `read_number` has found and left as NaN."""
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
