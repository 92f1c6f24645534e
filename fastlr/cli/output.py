"""Writing columns of results as JSON Lines, CSV, TSV or Parquet."""

import bz2
import contextlib
import gzip
import lzma
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fastlr.cli.cells import Column, as_json, in_a_sheet
from fastlr.data.spans import Spans, joined
from fastlr.errors import DataWarning, InputError
from fastlr.readers.paths import all_files, expanded
from fastlr.readers.source import zstandard
from fastlr.runtime.atomic import replacing
from fastlr.spec.layout import Layout

Empty = Callable[[], Sequence[Column]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}

_COMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 4, file, mtime=0),  # 9 would take most of the run
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
    ".zst": lambda file: zstandard().open(file, "wb"),
}
_NOT_WRITTEN = ".xlsx", ".xls", ".ods", ".zip", ".feather", ".arrow", ".orc", ".avro", ".lz4"


def _suffixes(path: str | None) -> tuple[str, str]:
    """The suffix of the format, and that of any compression."""
    stem, last = os.path.splitext("x" + os.path.basename(path or "").lower())
    return (os.path.splitext(stem)[1], last) if last in _COMPRESSORS else (last, "")


def format_suffix(path: str | None) -> str:
    return _suffixes(path)[0]


def is_parquet(path: str | None) -> bool:
    return format_suffix(path) == ".parquet"


def is_flat(path: str | None) -> bool:
    """Whether the output is CSV or TSV, whose cells cannot be lists."""
    return format_suffix(path) in _DELIMITERS


def separator_of(layout: Layout | None) -> str:
    """What parts the items of a list in one cell: the separator of the training file."""
    return (layout and layout.label_separator) or "|"


def kept_names(wanted: Sequence[str], own: Sequence[str]) -> list[str]:
    """Output names for the kept input columns, which must not clash with the output's `own`."""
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

    path: str | None
    names: Sequence[str]

    def _lines(self, cells: Sequence[Spans], before: Sequence[str], end: str) -> Any:
        pieces: list[Any] = [x for pair in zip(before, cells, strict=True) for x in pair]
        return joined([*pieces, end], len(cells[0].starts)).text.data

    def _sheet_lines(self, cells: Sequence[Spans]) -> Any:
        return self._lines(cells, ["", *self._delimiter * (len(cells) - 1)], "\r\n")

    @property
    def _delimiter(self) -> str:
        return _DELIMITERS[format_suffix(self.path)]

    def encoded(self, columns: Sequence[Column]) -> Any:
        """Some rows, ready for `write`. Any thread may call it."""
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
            out.write(run)

    def write(self, runs: Iterator[Any], empty: Empty = list) -> None:
        if self.path is None or self.path == "-":
            for run in runs:
                sys.stdout.write(str(run, "utf-8"))
                sys.stdout.flush()  # before the next rows are waited for
            return
        if (suffix := format_suffix(self.path)) in _NOT_WRITTEN:
            message = f"{self.path} gets JSON Lines, since fastlr writes no {suffix}"
            warnings.warn(f"{message}; a spreadsheet opens a .csv", DataWarning, stacklevel=1)
        with writing(self.path) as out:
            self.write_to(out, runs, empty)


class _Flushed:
    """A stream whose reader may be waiting for each run of rows."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, content: Any) -> int:
        count = self._file.write(content)
        self._file.flush()
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def compressed(file: BinaryIO, suffix: str) -> Any:
    """A context for writing to `file` with the compression that `suffix` names, if any."""
    return _COMPRESSORS.get(suffix, contextlib.nullcontext)(file)


def compression_suffix(path: str) -> str:
    return _suffixes(path)[1]


@contextlib.contextmanager
def writing(path: str) -> Iterator[Any]:
    """A file that appears once it is whole, compressed as its name says; or standard output."""
    with contextlib.nullcontext(sys.stdout.buffer) if path == "-" else replacing(path) as file:
        flushed: Any = _Flushed(file)
        with compressed(flushed, compression_suffix(path)) as out:
            yield out


def _is_same(path: str, other: str) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the input may be no file
        return os.path.samestat(
            os.stat(path), os.stat(sys.stdin.fileno() if other == "-" else other)
        )
    return False


def input_folder_around(path: str, inputs: Sequence[str]) -> str | None:
    """The input folder that `path` is, or lies in."""
    own = Path(path).resolve()
    folders = filter(os.path.isdir, expanded(inputs))
    return next((x for x in folders if own.is_relative_to(Path(x).resolve())), None)


def check_output(path: str, inputs: list[str]) -> None:
    """Refuse an output that cannot be written or is an input, before any work is done."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not path:
        raise InputError(f"{path} is a folder; name a file to write")
    if not os.path.isdir(folder):
        raise InputError(f"{path}: the folder {folder} does not exist")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise InputError(f"{path}: no permission to write here")
    if os.path.isfile(path) and any(_is_same(path, other) for other in all_files(inputs)):
        raise InputError(f"{path} is also an input, and would be lost; name another file to write")
