"""Named Arrow columns, and the one form that their cells have: strings, or lists of float32.

An empty cell is the empty string or the empty list. pyarrow is imported on first use, since
matrices never need it.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fastlr.kernels.arrays import offsets, read_only

if TYPE_CHECKING:  # it is imported on first use, since matrices need none of it
    import pyarrow

Array: TypeAlias = "pyarrow.Array"
ArrowType: TypeAlias = "pyarrow.DataType"
Schema: TypeAlias = "pyarrow.Schema"
RecordBatch: TypeAlias = "pyarrow.RecordBatch"

MISSING_TYPES = "NoneType", "NAType", "NaTType"  # the last two are pandas'

# A typed 1.234 gets another 0, so that nobody takes its point for a mark of thousands.
_LIKE_THOUSANDS = r"^(-?\d{1,3}\.\d{3})$"
_LISTS = list, tuple, np.ndarray
# A typed duration is this character, a count and a unit, such as "1500 milliseconds".
DURATION = "\x01"
# These blanks end a fraction that a workbook shows as a percentage. No parser or hash heeds them.
PERCENTAGE = "\t \t"
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


ABSENT = object()


class Strings(NamedTuple):
    """Valid UTF-8, one string after another: the buffers of an Arrow column, as kernels take them.

    They go to and from Arrow by hand, because `pyarrow.array` would import pandas.
    """

    indptr: np.ndarray  # int64, from 0
    utf8: np.ndarray

    @staticmethod
    def of(strings: Sequence[str]) -> "Strings":
        encoded = [string.encode(errors="replace") for string in strings]
        ends = itertools.accumulate(map(len, encoded), initial=0)
        indptr = np.fromiter(ends, np.int64, len(encoded) + 1)
        return Strings(read_only(indptr), np.frombuffer(b"".join(encoded), np.uint8))

    @staticmethod
    def from_arrow(array: Array) -> "Strings":
        """Return a view of a `large_string` array, which may be a slice."""
        _, ends, data = array.buffers()
        indptr = np.frombuffer(ends, np.int64, len(array) + 1, 8 * array.offset)
        first = int(indptr[0])
        utf8 = np.frombuffer(data, np.uint8, int(indptr[-1]) - first, first)
        return Strings(read_only(indptr - first if first else indptr), read_only(utf8))

    def to_arrow(self, valid: np.ndarray | None = None) -> Array:
        import pyarrow as pa

        flags = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
        buffers = [flags, pa.py_buffer(self.indptr), pa.py_buffer(self.utf8)]
        return pa.Array.from_buffers(pa.large_string(), self.rows, buffers)

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def first_bytes(self) -> np.ndarray:
        """The first byte of each string, or 0 for an empty one."""
        if not len(self.utf8):
            return np.zeros(self.rows, np.uint8)
        return self.utf8.take(self.indptr[:-1], mode="clip") * (self.indptr[1:] > self.indptr[:-1])

    @property
    def may_have_phrases(self) -> bool:
        """Whether any byte is a blank, or outside ASCII."""
        return bool((self.utf8.view(np.int8) <= ord(" ")).any())

    def text(self, row: int) -> str:
        return self.utf8[self.indptr[row] : self.indptr[row + 1]].tobytes().decode()


def as_dict(value: Any) -> Any:
    """Turn a map, which Arrow gives as a list of pairs, into a dict. Other values stay."""
    is_map = isinstance(value, list) and value and isinstance(value[0], tuple)
    return dict(value) if is_map else value


def nested_value(value: object, name: str) -> Any:
    """Return the value that a name such as meta.url reaches in nested dicts, or ABSENT. A key that
    has a dot itself comes first, and a number picks an item of a list."""
    if isinstance(value := as_dict(value), _LISTS):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return ABSENT
    cuts = [len(name), *(k for k in range(len(name) - 1, 0, -1) if name[k] == ".")]
    for spelt in str, normal:
        keys = {spelt(key): key for key in value}
        for cut in cuts:
            if (key := keys.get(spelt(name[:cut]))) is not None:
                found = nested_value(value[key], name[cut + 1 :]) if name[cut:] else value[key]
                if found is not ABSENT:
                    return found
    return ABSENT


def normal(name: object) -> str:
    """Return a column's name without letter case, underscores or extra blanks, for matching."""
    return " ".join(str(name).casefold().replace("_", " ").split())


def arrow_scalar(text: str) -> Any:
    """Return a string as an Arrow scalar. Arrow's functions would import pandas to convert a
    `str`."""
    return Strings.of([text]).to_arrow()[0]


def arrow_array(values: np.ndarray, valid: np.ndarray | None = None) -> Array:
    """Return NumPy's numbers or flags as an Arrow array, which is null where they are not
    `valid`."""
    import pyarrow as pa

    buffers = [
        x
        if x is None
        else pa.py_buffer(np.packbits(x, bitorder="little") if x.dtype == bool else x)
        for x in (valid, np.ascontiguousarray(values))
    ]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def int32s(array: Array) -> np.ndarray:
    """Return an int32 array's values, without `to_numpy`, which would import pandas."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array), 4 * array.offset)


def numpy_mask(flags: Array) -> np.ndarray:
    """Return an Arrow array of booleans with no null, for NumPy."""
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[flags.offset :][: len(flags)].view(bool)


@dataclass(frozen=True)
class Columns:
    """At least one Arrow array, all of one length. Strings are `large_string`."""

    arrays: Mapping[str, Any]

    @staticmethod
    def concatenate(runs: Sequence["Columns"]) -> "Columns":
        import pyarrow as pa

        pool = pa.system_memory_pool()  # Arrow's own keeps what is freed, past any memory budget
        names = runs[0].arrays
        return Columns({k: pa.concat_arrays([run.arrays[k] for run in runs], pool) for k in names})

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, rows: slice | np.ndarray) -> "Columns":
        """Return a run of rows, or those where a mask is set."""
        if isinstance(rows, slice):
            return Columns({name: array[rows] for name, array in self.arrays.items()})
        if not rows.any():
            return Columns.concatenate([self[:0]])  # a copy, which lets go of these buffers
        mask = arrow_array(rows)
        return Columns({name: array.filter(mask) for name, array in self.arrays.items()})

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def strings(self, name: str) -> Strings:
        return Strings.from_arrow(self.arrays[name])

    def without(self, names: Iterable[str]) -> "Columns | None":
        dropped = set(names)
        rest = {name: self.arrays[name] for name in self.arrays if name not in dropped}
        return Columns(rest) if rest else None

    def _record_batch(self) -> RecordBatch:
        import pyarrow as pa

        return pa.RecordBatch.from_arrays(list(self.arrays.values()), list(self.arrays))

    def to_bytes(self) -> np.ndarray:
        import pyarrow as pa

        return np.frombuffer(self._record_batch().serialize(pa.system_memory_pool()), np.uint8)

    def from_bytes(self, content: np.ndarray) -> "Columns":
        """Undo `to_bytes`, for columns of this schema. The result is a view of `content`."""
        import pyarrow as pa

        read = pa.ipc.read_record_batch(pa.py_buffer(content), self._record_batch().schema)
        return Columns(dict(zip(self.arrays, read.columns, strict=True)))


class Decimal(str):
    """A JSON number with a fraction, as it was typed: the label 1.50 is not the label 1.5."""


class SheetNumber(str):
    """A workbook's number, whose point parts no thousands."""


class SheetPercentage(SheetNumber):
    """A workbook's 0.75 that it shows as 75%."""


_FRACTIONS = Decimal, float, np.floating


def is_missing(value: object) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return is_nan or type(value).__name__ in MISSING_TYPES


def _with_a_sure_point(number: str) -> str:
    return number + "0" if number[-4:-3] == "." and re.match(_LIKE_THOUSANDS, number) else number


def _as_string(value: object) -> str:
    if type(value) is str:
        return value
    if not isinstance(value, str) and is_missing(value):
        return ""
    if isinstance(value, SheetNumber):
        return _with_a_sure_point(value) + (
            PERCENTAGE if isinstance(value, SheetPercentage) else ""
        )
    if isinstance(value, _FRACTIONS):
        is_whole = (number := float(value)).is_integer() and abs(number) < 2**63
        return str(int(number)) if is_whole else _with_a_sure_point(str(value))
    if isinstance(value, _LISTS):
        return f"[{', '.join(map(_as_string, value))}]" if len(value) else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _durations(cells: Array) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    counts, unit = cells.cast(pa.int64()).cast(pa.large_string()), _UNITS[cells.type.unit]
    mark, after, nothing = map(arrow_scalar, (DURATION, f" {unit}", ""))
    return pc.binary_join_element_wise(mark, counts, after, nothing)


def _cast(cells: Array) -> Array:
    import pyarrow as pa

    if pa.types.is_dictionary(cells.type) and pa.types.is_duration(cells.type.value_type):
        cells = cells.dictionary_decode()
    if pa.types.is_duration(cells.type):
        return _durations(cells)
    if not pa.types.is_floating(cells.type) and not pa.types.is_decimal(cells.type):
        return cells.cast(pa.large_string())
    import pyarrow.compute as pc

    with contextlib.suppress(pa.ArrowInvalid):  # codes with gaps come as floats
        return cells.cast(pa.int64()).cast(pa.large_string())
    indptr, utf8 = Strings.from_arrow(strings := cells.cast(pa.large_string()))
    may_be = (utf8.take(indptr[1:] - 4, mode="clip") == ord(".")) & (np.diff(indptr) > 4)
    if may_be.any():  # the pattern is slow
        sure = pc.replace_substring_regex(
            strings.filter(arrow_array(may_be)), _LIKE_THOUSANDS, r"\10"
        )
        strings = pc.replace_with_mask(strings, arrow_array(may_be), sure)
    if pa.types.is_decimal(cells.type):
        return strings
    whole = cells.cast(pa.int64(), safe=False)  # a code is the same beside a fraction, not 1e+10
    is_whole = pc.equal(whole.cast(cells.type, safe=False), cells)
    if not is_whole.true_count:
        return strings
    return pc.if_else(is_whole, whole.cast(pa.large_string()), strings)


def _with_leaves(kind: ArrowType, change: Callable[[Any], Any]) -> ArrowType:
    """Return the Arrow type with each type in it that is not nested changed."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, change(kind.value_type), kind.ordered)
    if not pa.types.is_nested(kind) or pa.types.is_union(kind):
        return change(kind)
    fields = [kind.field(k) for k in range(kind.num_fields)]
    changed = [field.with_type(_with_leaves(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*changed[0].type)
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.list_(changed[0])


def without_views(schema: Schema) -> Any:
    """Return the schema with plain strings for views of them, which Arrow cannot filter."""
    import pyarrow as pa

    if "_view" not in "".join(map(str, schema.types)):
        return schema
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return pa.schema(_with_leaves(pa.struct(schema), lambda x: plain.get(x, x)), schema.metadata)


def _as_text_if_time(kind: ArrowType) -> ArrowType:
    import pyarrow as pa

    return pa.large_string() if pa.types.is_temporal(kind) else kind


def python_values(array: Array) -> list[Any]:
    """Return an Arrow array as a list. Python's own times have no nanoseconds and end at the year
    9999, so an array with such times gives them as text."""
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return array.cast(_with_leaves(array.type, _as_text_if_time)).to_pylist()


def as_strings(cells: Any) -> Array:
    """Return the cells of an Arrow array or a list, as a `large_string` array with no null."""
    import pyarrow as pa

    if not isinstance(cells, list):
        with contextlib.suppress(pa.ArrowException):
            strings = cells if cells.type == pa.large_string() else _cast(cells)
            return strings.fill_null(arrow_scalar("")) if strings.null_count else strings
        cells = python_values(cells)
    return Strings.of(list(map(_as_string, cells))).to_arrow()


def holds_vectors(values: Sequence[object]) -> bool:
    """Return whether these first values of a column are lists of numbers, all of one length."""
    if not any(issubclass(kind, _LISTS) for kind in set(map(type, values))):
        return False
    lists = [value for value in values if isinstance(value, _LISTS) and len(value)]
    is_even = len(set(map(len, lists))) == 1
    return is_even and all(isinstance(x, Real | Decimal) for value in lists[:10] for x in value)


def as_vectors(cells: Any) -> Array:
    """Return the cells as lists of float32. Raises ValueError for one that is no list of
    numbers."""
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
    items = arrow_array(values)
    return pa.Array.from_buffers(kind, len(lists), [None, pa.py_buffer(ends)], children=[items])


def are_vectors(array: Array) -> bool:
    return hasattr(array, "flatten")
