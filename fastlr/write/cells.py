"""Columns of results, and how each is spelt in JSON, in CSV and in Arrow.

They hold no Python object for each row. What users typed stays text.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.errors import CONTROL, InputError, printable
from fastlr.parse.spans import Spans, joined_by_row
from fastlr.parts import passthrough
from fastlr.parts.columns import Array, ArrowType, Strings, arrow_array, arrow_scalar, numpy_mask
from fastlr.parts.passthrough import TYPED, Json
from fastlr.write import floats_kernel

_LONGEST_FLOAT = 24
_FORMULA = r"^([\s\pZ\x0b\x1c-\x1f\x85]*[=+\-@]|[\t\r])"
_NUMBER = r"^[-+]?(\p{Nd}+\.?\p{Nd}*|\.\p{Nd}+)([eE][-+]?\p{Nd}+)?$"
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def as_json(value: object) -> str:
    return printable(value if isinstance(value, Json) else _ENCODER.encode(value))


def _matching(strings: Spans, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return numpy_mask(pc.match_substring_regex(strings.gathered().to_arrow(), pattern))


def _replaced(strings: Spans, replacements: dict[str, str]) -> Spans:
    import pyarrow.compute as pc

    array = strings.gathered().to_arrow()
    for old, new in replacements.items():
        array = pc.replace_substring(array, old, new)
    return Spans.of(Strings.from_arrow(array))


def _wrapped(strings: Spans, before: str, after: str = "") -> Spans:
    return joined_by_row([before, strings, after], len(strings.starts))


def in_a_sheet(strings: Spans, delimiter: str) -> Spans:
    """Quote the cells that need it. One that a spreadsheet would run as a formula gets an
    apostrophe first."""
    if (risky := _matching(strings, _FORMULA)).any():
        risky &= ~_matching(strings, _NUMBER)
        strings = strings.with_rows(risky, _wrapped(strings.take(risky), "'"))
    special = _matching(strings, f'["\r\n{delimiter}]')
    quoted = _wrapped(_replaced(strings.take(special), {'"': '""'}), '"', '"')
    return strings.with_rows(special, quoted)


class Column(ABC):
    @abstractmethod
    def json(self) -> Spans: ...

    @abstractmethod
    def text(self) -> Spans:
        """Return the cells as plain text. A missing one is empty."""

    def csv(self, delimiter: str) -> Spans:
        return in_a_sheet(self.text(), delimiter)

    @abstractmethod
    def arrow(self, kind: "ArrowType | None") -> Array:
        """Return an Arrow array. `kind` is the type that its earlier rows had, or None."""


@dataclass(frozen=True)
class Floats(Column):
    values: np.ndarray  # NaN where there is none

    def _written(self, missing: str) -> Spans:
        values, rows = np.ascontiguousarray(self.values, np.float64), len(self.values)
        out, lengths = np.empty((rows, _LONGEST_FLOAT), np.uint8), np.zeros(rows, np.int64)
        floats_kernel.write_floats(values, out, lengths)
        starts = np.arange(rows) * _LONGEST_FLOAT
        written, is_finite = Spans(out.ravel(), starts, starts + lengths), np.isfinite(values)
        if lengths.all():
            return written
        hard = (lengths == 0) & is_finite
        written = written.with_rows(hard, Spans.spelling(list(map(repr, values[hard].tolist()))))
        return written.with_rows(~is_finite, Spans.spelling([missing]))

    def json(self) -> Spans:
        return self._written("null")

    def text(self) -> Spans:
        return self._written("")

    def csv(self, delimiter: str) -> Spans:
        return self.text()

    def arrow(self, kind: "ArrowType | None") -> Array:
        return arrow_array(self.values.astype(np.float64), ~np.isnan(self.values))


class Classes:
    """A model's labels, each spelt once. After them comes the one for no label."""

    def __init__(self, labels: Sequence[object]) -> None:
        self._labels, self._in_sheets = labels, dict[str, Spans]()

    @cached_property
    def json(self) -> Spans:
        return Spans.spelling(list(map(as_json, [*self._labels, None])))

    @cached_property
    def text(self) -> Spans:
        return Spans.spelling([*map(str, self._labels), ""])

    def csv(self, delimiter: str) -> Spans:
        if delimiter not in self._in_sheets:
            self._in_sheets[delimiter] = in_a_sheet(self.text, delimiter)
        return self._in_sheets[delimiter]

    @cached_property
    def arrow(self) -> Array:
        if all(type(label) is int and abs(label) < 2**63 for label in self._labels):
            return arrow_array(np.array(self._labels, np.int64))
        return self.text.gathered().to_arrow().cast("string")


@dataclass(frozen=True)
class Answers(Column):
    classes: Classes
    ids: np.ndarray  # −1 where there is none

    def json(self) -> Spans:
        return self.classes.json.take(self.ids)

    def text(self) -> Spans:
        return self.classes.text.take(self.ids)

    def csv(self, delimiter: str) -> Spans:
        return self.classes.csv(delimiter).take(self.ids)

    def arrow(self, kind: "ArrowType | None") -> Array:
        return self.classes.arrow.take(arrow_array(self.ids, self.ids >= 0))


@dataclass(frozen=True)
class Lists(Column):
    items: Column
    indptr: np.ndarray
    separator: str  # within a cell of CSV

    def json(self) -> Spans:
        return _wrapped(self.items.json().listed(self.indptr, ", "), "[", "]")

    def text(self) -> Spans:
        items = self.items.text()
        is_there = items.stops > items.starts
        return items.take(is_there).listed(
            np.append(0, is_there.cumsum())[self.indptr], self.separator
        )

    def arrow(self, kind: "ArrowType | None") -> Array:
        import pyarrow as pa

        ends = arrow_array(self.indptr.astype(np.int32))
        return pa.ListArray.from_arrays(ends, self.items.arrow(None))


@dataclass(frozen=True)
class WithGaps(Column):
    """The cells of another column, with null in the rows that were `skipped`."""

    cells: Column
    skipped: np.ndarray

    @property
    def _places(self) -> np.ndarray:
        return np.where(self.skipped, -1, np.cumsum(~self.skipped) - 1)

    def _filled(self, cells: Spans, null: str) -> Spans:
        padded = Spans(cells.text, np.append(cells.starts, 0), np.append(cells.stops, 0))
        return padded.take(self._places).with_rows(self.skipped, Spans.spelling([null]))

    def json(self) -> Spans:
        return self._filled(self.cells.json(), "null")

    def text(self) -> Spans:
        return self._filled(self.cells.text(), "")

    def csv(self, delimiter: str) -> Spans:
        return self._filled(self.cells.csv(delimiter), "")

    def arrow(self, kind: "ArrowType | None") -> Array:
        return self.cells.arrow(kind).take(arrow_array(self._places, ~self.skipped))


def _changed_type(name: str, kind: ArrowType) -> InputError:
    problem = f"the column {name!r} starts as {kind}, but has other values later"
    return InputError(f"{problem}; write JSON Lines or CSV instead")


@dataclass(frozen=True)
class Kept(Column):
    """Cells of any type, each as `passthrough.encoded` gives it."""

    name: str
    cells: Strings

    @staticmethod
    def of(name: str, values: Sequence[object]) -> "Kept":
        return Kept(name, Strings.of(list(map(passthrough.encoded, values))))

    @cached_property
    def _is_typed(self) -> np.ndarray:
        return self.cells.first_bytes == ord(TYPED)

    @property
    def _bare(self) -> Spans:
        return Spans(
            self.cells.utf8, self.cells.indptr[:-1] + self._is_typed, self.cells.indptr[1:]
        )

    def _values(self, rows: np.ndarray) -> list[Any]:
        return [passthrough.decoded(self.cells.text(row)) for row in np.flatnonzero(rows).tolist()]

    def json(self) -> Spans:
        plain = _wrapped(_replaced(self._bare.take(~self._is_typed), _ESCAPES), '"', '"')
        cells = self._bare.with_rows(~self._is_typed, plain)
        rare = _matching(cells, CONTROL)
        return cells.with_rows(rare, Spans.spelling(list(map(as_json, self._values(rare)))))

    def text(self) -> Spans:
        firsts = self._bare.gathered().first_bytes * self._is_typed
        cells, is_string = (
            self._bare.with_rows(firsts == ord("n"), Spans.spelling([""])),
            firsts == ord('"'),
        )
        return cells.with_rows(is_string, Spans.spelling(self._values(is_string)))

    def arrow(self, kind: "ArrowType | None") -> Array:
        """Return an Arrow array. With no `kind`, cells of one type keep it, and a mix becomes
        text."""
        import pyarrow as pa
        import pyarrow.compute as pc

        strings = self.text().gathered().to_arrow()
        is_null = pc.equal(self.cells.to_arrow(), arrow_scalar(passthrough.encoded(None)))
        strings = pc.if_else(is_null, pa.nulls(len(strings), strings.type), strings).cast("string")
        if kind == pa.string() or (kind is None and not self._is_typed.all()):
            return strings
        try:
            return self._typed(kind)
        except (pa.ArrowException, OverflowError) as error:
            if kind is None:
                return strings
            raise _changed_type(self.name, kind) from error

    def _typed(self, kind: ArrowType) -> Any:
        import pyarrow as pa

        values = json.loads(b"[%b]" % self._listed.tobytes())
        array = pa.array(values, kind)
        # A struct would drop the keys that it lacks, and give each object those of the others.
        is_changed = "struct" in str(array.type) and array.to_pylist() != values
        if is_changed or array.type == pa.null() or "struct<>" in str(array.type):
            raise pa.ArrowInvalid
        return array

    @property
    def _listed(self) -> np.ndarray:
        return self.json().listed(np.array([0, self.cells.rows]), ",").gathered().utf8


@dataclass(frozen=True)
class KeptArray(Column):
    """A Parquet file's own array, on its way to another."""

    name: str
    array: Any

    def json(self) -> Spans:
        raise TypeError("only for Parquet")

    text = json

    def arrow(self, kind: "ArrowType | None") -> Array:
        import pyarrow as pa

        try:
            is_same = kind is None or kind == self.array.type
            if not is_same and pa.types.is_struct(kind):
                raise pa.ArrowInvalid  # a cast would drop fields
            return self.array if is_same else self.array.cast(kind)
        except pa.ArrowException as error:
            raise _changed_type(self.name, kind) from error


def kept_column(name: str, array: Array) -> Column:
    is_packed = str(array.type) == "large_string"
    return Kept(name, Strings.from_arrow(array)) if is_packed else KeptArray(name, array)
