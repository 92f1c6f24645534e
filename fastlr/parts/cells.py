"""A table's cells in one form, whatever file or frame they came from: strings, or lists of float32.

An empty cell is the empty string or the empty list.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from fastlr.parts.columns import Strings, arrow_scalar
from fastlr.spec.arrays import offsets

MISSING_TYPES = "NoneType", "NAType", "NaTType"  # the last two are pandas'

# A typed 1.234 gets another 0, so that nobody takes its point for a mark of thousands.
_LIKE_THOUSANDS = r"^(-?\d{1,3}\.\d{3})$"
_LISTS = list, tuple, np.ndarray


class Decimal(str):
    """A JSON number with a fraction, as it was typed: the label 1.50 is not the label 1.5."""


def is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return is_nan or type(value).__name__ in MISSING_TYPES


def _as_string(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, float | np.floating | Decimal):
        is_whole = float(value).is_integer() and abs(float(value)) < 2**63
        return (
            str(int(float(value))) if is_whole else re.sub(_LIKE_THOUSANDS, r"\g<1>0", str(value))
        )
    if isinstance(value, _LISTS):
        return f"[{', '.join(map(_as_string, value))}]" if len(value) else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _cast(cells: Any) -> Any:
    import pyarrow as pa

    if not pa.types.is_floating(cells.type) and not pa.types.is_decimal(cells.type):
        return cells.cast(pa.large_string())
    import pyarrow.compute as pc

    with contextlib.suppress(pa.ArrowInvalid):  # codes with gaps come as floats
        return cells.cast(pa.int64()).cast(pa.large_string())
    return pc.replace_substring_regex(cells.cast(pa.large_string()), _LIKE_THOUSANDS, r"\10")


def as_strings(cells: Any) -> Any:
    """From an Arrow array or a list."""
    import pyarrow as pa

    if not isinstance(cells, list):
        with contextlib.suppress(pa.ArrowException):
            strings = cells if cells.type == pa.large_string() else _cast(cells)
            return strings.fill_null(arrow_scalar("")) if strings.null_count else strings
        cells = cells.to_pylist()
    return Strings.of(list(map(_as_string, cells))).to_arrow()


def holds_vectors(values: Sequence[Any]) -> bool:
    """Whether these first values of a column are lists of numbers, all of one length."""
    lists = [value for value in values if isinstance(value, _LISTS) and len(value)]
    is_even = len(set(map(len, lists))) == 1
    return is_even and all(isinstance(x, Real | Decimal) for value in lists[:10] for x in value)


def as_vectors(cells: Any) -> Any:
    """Raises ValueError unless each cell is empty or a list of numbers."""
    import pyarrow as pa

    kind = pa.large_list(pa.float32())
    try:
        if not isinstance(cells, list):
            return cells.cast(kind, safe=False)
        lists = [np.array(() if is_missing(x) else x, np.float32) for x in cells]
        ends = offsets(np.array([len(each) for each in lists]))
        values = np.concatenate([np.zeros(0, np.float32), *lists])
    except (pa.ArrowException, TypeError) as error:
        raise ValueError(str(error)) from error
    items = pa.Array.from_buffers(pa.float32(), len(values), [None, pa.py_buffer(values)])
    return pa.Array.from_buffers(kind, len(lists), [None, pa.py_buffer(ends)], children=[items])


def are_vectors(array: Any) -> bool:
    return hasattr(array, "flatten")
