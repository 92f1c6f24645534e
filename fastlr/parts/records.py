"""`Records`: rows as named columns, before a featuriser makes them a `Batch`. Also makes them from
a data frame."""

import itertools
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts import columns, passthrough
from fastlr.parts.columns import Array, Columns, Strings, normal
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.settings.layout import IGNORE, VECTOR

TEXT_COLUMN = ""  # holds each row's text; no column of a file can be asked for by this name
PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")  # as Parquet has it
BYTES_A_COLUMN = 16 << 10  # of a part; with fewer, the calls for each column outweigh its cells
_LOOKED_AT = 1000
_RUN_BYTES, _BYTES_A_ROW = 1 << 20, 16


@dataclass(frozen=True, kw_only=True)
class Records(Part):
    columns: Columns

    @staticmethod
    def of(
        texts: Sequence[str],
        labels: Labels | None = None,
        others: Mapping[str, Sequence[str]] | None = None,
    ) -> "Records":
        cells = {**(others or {}), TEXT_COLUMN: texts}
        arrays = {name: Strings.of(strings).to_arrow() for name, strings in cells.items()}
        return Records(columns=Columns(arrays), labels=labels)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def texts(self) -> Strings:
        return self.columns.strings(TEXT_COLUMN)

    @property
    def are_blank(self) -> np.ndarray:
        """Which rows have only white space in their texts and cells."""
        import pyarrow.compute as pc

        own = passthrough.without(self).columns.arrays.values()
        blanks = (columns.numpy_mask(pc.match_substring_regex(x, r"^\s*$")) for x in own)
        return np.logical_and.reduce(list(blanks))

    def runs(self) -> list["Records"]:
        if len(self) < 2:
            return [self]
        if TEXT_COLUMN in self.columns.arrays:
            filled = self.texts.indptr[:-1] + _BYTES_A_ROW * np.arange(len(self))
        else:
            filled = self.nbytes // len(self) * np.arange(len(self))
        edges = (
            np.flatnonzero(
                np.diff(filled // max(_RUN_BYTES, len(self.columns.arrays) * BYTES_A_COLUMN))
            )
            + 1
        )
        return [self.run(*pair) for pair in itertools.pairwise([0, *edges.tolist(), len(self)])]


def as_table(table: Any, names: Iterable[str] = ()) -> Any:
    """Return a list of dicts as a dict of columns; or any other table as it is. A key that a row
    lacks is an empty cell. With no rows, the columns are `names`."""
    if not (isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table)):
        return table
    keys = dict.fromkeys(itertools.chain.from_iterable(table) if table else names)
    return {key: _typed([row.get(key) for row in table]) for key in keys}


def _nested_column(name: str, table: Any, titles: Sequence[Any]) -> list[Any] | None:
    """Return the cells that a dotted name reaches within a column of dicts, if there is that
    column."""
    for title in titles:
        if normal(name).startswith(f"{normal(title)}."):
            cells = table[title]
            cells = cells.to_pylist() if hasattr(cells, "to_pylist") else cells
            found = [columns.nested_value({str(title): cell}, name) for cell in cells]
            if any(not np.isscalar(cell) or columns.is_missing(cell) for cell in cells):
                return [None if value is columns.ABSENT else value for value in found]
    return None


def _typed(cells: list[object]) -> Any:
    """Pass periods and intervals through pandas, which alone converts them for Arrow."""
    kinds = {type(cell).__name__ for cell in cells if not columns.is_missing(cell)}
    return sys.modules["pandas"].array(cells) if kinds in ({"Period"}, {"Interval"}) else cells


def _titles(table: Any) -> list[Any]:
    titles = table if isinstance(table, Mapping) else getattr(table, "columns", None)
    if (titles := getattr(table, "column_names", titles)) is None:
        raise InputError(
            f"expected dicts, or a pandas, polars or Arrow table, not {type(table).__name__}; "
            "TextClassifier takes a list of texts, and LogisticRegression a matrix"
        )
    return list(titles)


def column_names(table: Any) -> list[str]:
    names = [str(title).strip() for title in _titles(table)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two columns are called {twice!r}; rename one")
    return names


def column_index(name: str, names: Sequence[str]) -> int | None:
    """Return the index of `name`, or of the one name that differs only in letter case or the
    like."""
    if name in names:
        return names.index(name)
    alike = [k for k, other in enumerate(names) if normal(other) == normal(name)]
    return alike[0] if len(alike) == 1 else None


def _array(name: str, kind: str | None, column: Any) -> Array:
    import pyarrow as pa

    if isinstance(column, str) or not hasattr(column, "__len__"):
        raise InputError(f"the column {name!r} must have a cell for each row, not {column!r:.40}")
    try:
        array = column.to_arrow() if hasattr(column, "to_arrow") else column
        if not isinstance(array, pa.Array | pa.ChunkedArray):
            array = pa.array(array, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        is_nested = pa.types.is_nested(array.type)
        first = columns.python_values(array.drop_null()[:_LOOKED_AT]) if is_nested else []
    except (pa.ArrowException, OverflowError, UnicodeError):  # its cells are of several types
        array = first = list(column)
    try:
        return columns.as_vectors(array) if is_vector(kind, first) else columns.as_strings(array)
    except ValueError as error:
        raise InputError(f"some cells of the column {name!r} are no lists of numbers") from error


def is_vector(kind: str | None, first_cells: Sequence[Any]) -> bool:
    """Return whether a column is kept as float32. A list of ids under another kind must not be."""
    return kind in (None, VECTOR) and columns.holds_vectors(first_cells)


def table_records(table: Any, kinds: Mapping[str, str | None]) -> Records:
    """Return the columns of `kinds` that are not ignored. A kind that is None is still to be
    found."""
    wanted = [name for name, kind in kinds.items() if kind != IGNORE]
    table = as_table(table, wanted)
    titles, names = _titles(table), column_names(table)
    exact = {name: k for k, name in enumerate(names)}
    places = {name: exact[name] if name in exact else column_index(name, names) for name in wanted}
    cells = {
        name: _nested_column(name, table, titles) if k is None else table[titles[k]]
        for name, k in places.items()
    }
    if missing := [repr(name) for name, column in cells.items() if column is None]:
        raise InputError(f"there is no column {' or '.join(missing[:8])}, which the model uses")
    arrays = {name: _array(name, kinds[name], column) for name, column in cells.items()}
    if len(set(map(len, arrays.values()))) != 1:
        raise InputError("the columns differ in length" if arrays else "there is no column to use")
    return Records(columns=Columns(arrays))


def row_records(row: Any, kinds: Mapping[str, str | None]) -> Records:
    """Return one row from a dict or a pandas Series."""
    return table_records([dict(row.items())], kinds)
