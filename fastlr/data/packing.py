"""Storing numbers in fewer bytes, with no loss."""

from typing import NamedTuple

import numpy as np

_DIVISORS = 10.0 ** np.arange(10)
_SAMPLE = 256


class Packing(NamedTuple):
    dtype: np.dtype
    divisor: float = 1.0

    def unpack(self, packed: np.ndarray, out: np.ndarray) -> None:
        if self.divisor == 1:
            out[...] = packed
        else:
            np.divide(packed, self.divisor, out=out, dtype=out.dtype)


def _saves(whole: np.ndarray, array: np.ndarray) -> np.dtype | None:
    """The narrowest type for `whole`, if that is narrower than the array's."""
    low, high = whole.min(initial=0), whole.max(initial=0)
    kinds = np.uint8, np.uint16, np.int32
    fitting = (k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max)
    return next((k for k in map(np.dtype, fitting) if k.itemsize < array.itemsize), None)


def pack(array: np.ndarray) -> tuple[np.ndarray, Packing]:
    """Indices, counts and short decimals become small integers.

    A whole number over a power of ten rounds to the very float that its decimal was read as.
    """
    whole, divisor = array, 1.0
    if array.dtype.kind == "f":
        sample, divisors = array[:_SAMPLE, None], _DIVISORS.astype(array.dtype)
        with np.errstate(over="ignore"):
            exact = (np.rint(sample * divisors) / divisors == sample).all(axis=0)
            divisor = float(divisors[exact.argmax()])
            is_short = exact.any() and _saves(np.rint(sample * divisor), array) is not None
            whole = np.rint(array * divisor) if is_short else array
        if not (is_short and np.array_equal(whole / divisor, array)):
            return array, Packing(array.dtype)
    if (dtype := _saves(whole, array)) is None:
        return array, Packing(array.dtype)
    return whole.astype(dtype), Packing(dtype, divisor)
