"""Writing columns of results as JSON Lines, CSV, TSV or Parquet."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from fastlr.errors import DataWarning
from fastlr.parse.spans import Spans, joined_by_row
from fastlr.settings.layout import Layout
from fastlr.write.cells import Column, as_json, in_a_sheet
from fastlr.write.files import format_suffix, write_now, writing

Empty = Callable[[], Sequence[Column]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}

_NOT_WRITTEN = ".xlsx", ".xls", ".ods", ".zip", ".feather", ".arrow", ".orc", ".avro", ".lz4"


def is_parquet(path: str) -> bool:
    return format_suffix(path) == ".parquet"


def is_flat(path: str) -> bool:
    """Return whether the output is CSV or TSV, whose cells cannot be lists."""
    return format_suffix(path) in _DELIMITERS


def separator_of(layout: Layout | None) -> str:
    """Return what parts the items of a list in one cell: the separator of the training file."""
    return (layout and layout.label_separator) or "|"


def kept_names(wanted: Sequence[str], own: Sequence[str]) -> list[str]:
    """Return output names for the kept input columns, which must not clash with the output's
    `own`."""
    names: list[str] = []
    for name in wanted:
        others = set(wanted) - {name}
        while name in own or name in names or name in others:
            name = f"input_{name}"
        names.append(name)
    return names


@dataclass(frozen=True)
class Output:
    """A file in the format that its suffix names, or standard output."""

    path: str
    names: Sequence[str]

    def _lines(self, cells: Sequence[Spans], before: Sequence[str], end: str) -> Any:
        pieces: list[Any] = [x for pair in zip(before, cells, strict=True) for x in pair]
        return joined_by_row([*pieces, end], len(cells[0].starts)).text.data

    def _sheet_lines(self, cells: Sequence[Spans]) -> Any:
        return self._lines(cells, ["", *self._delimiter * (len(cells) - 1)], "\r\n")

    @property
    def _delimiter(self) -> str:
        return _DELIMITERS[format_suffix(self.path)]

    def encoded(self, columns: Sequence[Column]) -> Any:
        """Return some rows, ready for `write`. Any thread may call it."""
        if is_parquet(self.path):
            return columns
        if is_flat(self.path):
            return self._sheet_lines([column.csv(self._delimiter) for column in columns])
        keys = [f"{', ' if k else '{'}{as_json(name)}: " for k, name in enumerate(self.names)]
        return self._lines([column.json() for column in columns], keys, "}\n")

    def _write_parquet(self, out: BinaryIO, runs: Iterator[Any], empty: Empty) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        def table(columns: Sequence[Column], kinds: Sequence[Any]) -> Any:
            arrays = [column.arrow(kind) for column, kind in zip(columns, kinds, strict=True)]
            return pa.Table.from_arrays(arrays, list(self.names))

        columns = next(runs, None)
        first = table(columns or empty(), [None] * len(self.names))
        with pq.ParquetWriter(out, first.schema) as writer:
            writer.write_table(first)
            for run in runs:
                writer.write_table(table(run, first.schema.types))

    def write_to(self, out: BinaryIO, runs: Iterator[Any], empty: Empty) -> None:
        """Write the `encoded` runs. If there are none, `empty` gives Parquet its types."""
        if is_parquet(self.path):
            self._write_parquet(out, runs, empty)
            return
        if is_flat(self.path):
            header = [Spans.spelling([name]) for name in self.names]
            out.write(self._sheet_lines([in_a_sheet(x, self._delimiter) for x in header]))
        for run in runs:
            write_now(out, run)

    def write(self, runs: Iterator[Any], empty: Empty = list, threads: int = 1) -> None:
        if self.path == "-":  # which may take only text, as in a notebook
            for run in runs:
                print(str(run, "utf-8"), end="", flush=True)
            return
        if (suffix := format_suffix(self.path)) in _NOT_WRITTEN:
            message = f"{self.path} gets JSON Lines, since fastlr writes no {suffix}"
            warnings.warn(f"{message}; a spreadsheet opens a .csv", DataWarning, stacklevel=1)
        with writing(self.path, threads) as out:
            self.write_to(out, runs, empty)
