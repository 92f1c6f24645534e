"""Writing floats as `repr` does: the fewest digits that read back as the same number."""

import math

import numpy as np

from fastlr.parse.numbers_kernel import REACH, times_power_of_ten
from fastlr.runtime.jit import helper, kernel

_ZERO, _DOT, _MINUS, _E = b"0.-e"
_DIGITS = 17
_DOUBT = 1e-6  # of the last digit; far more than the error of two floats


@helper
def _shortest(x: float) -> tuple[int, int]:
    """The digits of x > 0, padded to 17, and the power of ten of the first. 0 if in doubt."""
    power = math.floor(math.log10(x))
    if not _DIGITS - REACH <= power < _DIGITS - 1:
        return 0, 0
    high, low = times_power_of_ten(x, 0.0, _DIGITS - 1 - power)
    digits, rest = np.int64(high) + np.int64(np.floor(low)), low - np.floor(low)
    fraction = math.frexp(x)[0]
    reach = high / fraction * 2.0**-54  # halfway to the next float
    unit = 100
    while unit and 10 ** (_DIGITS - 1) <= digits < 10**_DIGITS - 100:
        below = digits % unit + rest
        off = min(below, unit - below)
        # Below a power of two, floats are twice as close.
        if abs(off - reach) < _DOUBT or (fraction == 0.5 and off > reach / 2 - _DOUBT):
            break
        if off < reach:
            is_tie = off > unit / 2 - _DOUBT
            return 0 if is_tie else digits - digits % unit + unit * (below > off), power
        unit //= 10
    return 0, 0


@kernel
def write_floats(numbers: np.ndarray, out: np.ndarray, lengths: np.ndarray) -> None:
    """Write each number into its row of `out`. Its length stays 0 if Python must write it."""
    for i in range(len(numbers)):
        x, text = numbers[i], out[i]
        digits, power = _shortest(abs(x)) if 0 < abs(x) < np.inf else (0, 0)
        if digits == 0 and x != 0:
            continue
        text[0], at = _MINUS, int(math.copysign(1, x) < 0)
        zeros = -power if -4 <= power < 0 else 0
        dot = at + 1 + max(power, 0)
        for k in range(zeros + 1):
            text[at + k] = _ZERO
        left, end = np.uint64(digits), dot + (2 if power >= -4 else 0)
        for k in range(at + zeros + _DIGITS - 1, at + zeros - 1, -1):
            left, digit = left // np.uint64(10), np.int64(left % np.uint64(10))
            text[k + (k >= dot)] = _ZERO + digit
            end = max(end, (k + (k >= dot) + 1) * (digit != 0))
        text[dot] = _DOT
        if power < -4:
            text[end], text[end + 1] = _E, _MINUS
            text[end + 2], text[end + 3] = _ZERO + -power // 10, _ZERO + -power % 10
            end += 4
        lengths[i] = end
