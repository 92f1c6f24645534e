"""Writing rows just as their file has them, under its header, and with a score if one is wanted."""

import codecs
import io
from abc import ABC, abstractmethod
from typing import Any, BinaryIO

import numpy as np

from fastlr.cli.cells import Numbers, as_json, in_a_sheet
from fastlr.cli.output import format_suffix
from fastlr.data.spans import Spans, joined
from fastlr.errors import InputError
from fastlr.inference import Stream
from fastlr.parts.columns import Strings, arrow_array

_JSON, _TABLES = ("jsonl", "json"), ("csv", "tsv")
_FORMATS_OF_SUFFIXES = {".parquet": ("parquet",), ".xlsx": ()}
_FORMATS_OF_SUFFIXES |= dict.fromkeys([".csv", ".tsv"], (*_TABLES, "lines"))
_FORMATS_OF_SUFFIXES |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _JSON)
_NOT_COPIED = {
    "xlsx": "is a workbook, whose rows filter cannot copy; save it as CSV",
    "folder": "is read as a text in each file, but filter copies rows; --format lines takes each "
    "line as one, and predict scores whole files",
}
_LINE_ENDS, _BLANKS = np.zeros((2, 256), bool)
_LINE_ENDS[list(b"\r\n")] = _BLANKS[list(b"\r\n \t")] = True
_ROW_GROUP_BYTES = 32 << 20
_WRITTEN_CODECS = {"SNAPPY", "GZIP", "BROTLI", "LZ4", "ZSTD"}


class Copier(ABC):
    """Writes some of the `passthrough.VERBATIM` rows of a stream to one file."""

    @abstractmethod
    def encoded(self, rows: Any, scores: np.ndarray, wanted: np.ndarray) -> Any:
        """The rows where the mask `wanted` is set, ready for `write`. Any thread may call it."""

    @abstractmethod
    def write(self, run: Any) -> None: ...

    @abstractmethod
    def close(self, *, is_whole: bool) -> None: ...


def _before(spans: Spans, skipped: np.ndarray) -> Spans:
    """Without the bytes at their ends that the table `skipped` marks."""
    text, starts, stops = spans.text, spans.starts, spans.stops.copy()
    rows = np.arange(len(stops))
    while len(rows := rows[(stops[rows] > starts[rows]) & skipped[text[stops[rows] - 1]]]):
        stops[rows] -= 1
    return Spans(text, starts, stops)


def _with_cells(rows: Spans, delimiter: str, cells: Spans) -> Spans:
    own = _before(rows, _LINE_ENDS)
    return joined([own, delimiter, cells, rows._replace(starts=own.stops)], len(rows.starts))


def _with_key(rows: Spans, key: str, values: Spans) -> Spans:
    closed = _before(rows, _BLANKS)
    own = _before(closed._replace(stops=closed.stops - 1), _BLANKS)
    is_first = own.text[own.stops - 1] == ord("{")
    keys = Spans.spelling([f", {as_json(key)}: ", f"{as_json(key)}: "]).take(is_first.astype(int))
    return joined([own, keys, values, rows._replace(starts=own.stops)], len(rows.starts))


class _Text(Copier):
    def __init__(self, stream: Stream, out: BinaryIO) -> None:
        source, self._layout = stream.source, stream.description.layout
        self._out, self._column = out, stream.request.added_column
        self._encoding = codecs.lookup(self._layout.encoding or "utf-8").name
        mark = source.byte_order_mark if self._encoding.startswith("utf") else b""
        if self._encoding in ("utf-16", "utf-32"):  # these would start each run with a mark
            self._encoding += "-le" if mark.startswith(codecs.BOM_LE) else "-be"
        is_json = self._layout.format == "json"
        self._is_array = is_json and source.opening(self._layout).lstrip().startswith(b"[")
        self._around = (",\n", "") if self._is_array else ("", "\n") if is_json else None
        self._is_begun = False
        out.write(mark + self._in_its_encoding(b"[" if self._is_array else self._header(stream)))

    def _in_its_encoding(self, text: Any) -> Any:
        if self._layout.is_utf8:
            return text
        return str(text, "utf-8").encode(self._encoding, "backslashreplace")

    def _header(self, stream: Stream) -> bytes:
        """With any title above it."""
        header, first_line = b"", stream.description.first_line
        blocks = stream.source.from_the_top.blocks(self._layout, io.DEFAULT_BUFFER_SIZE)
        for block in blocks if first_line > 1 else ():
            rest = block.from_line(first_line).text
            header += block.text[: len(block.text) - len(rest)]
            if rest:
                break
        if not header or self._column is None:
            return header
        delimiter = str(self._layout.delimiter)
        name = in_a_sheet(Spans.spelling([self._column]), delimiter)
        return _with_cells(Spans.spelling([header.decode()]), delimiter, name).text.tobytes()

    def encoded(self, rows: Any, scores: np.ndarray, wanted: np.ndarray) -> Any:
        if not wanted.any():
            return b""
        spans = Spans.of(Strings.from_arrow(rows)).take(wanted)
        if self._column is not None and self._layout.format in _JSON:
            spans = _with_key(spans, self._column, Numbers(scores[wanted]).json())
        elif self._column is not None:
            spans = _with_cells(spans, str(self._layout.delimiter), Numbers(scores[wanted]).text())
        if self._around:
            spans = joined([self._around[0], spans, self._around[1]], len(spans.starts))
        return spans.gathered().utf8.data

    def write(self, run: Any) -> None:
        if len(run):
            self._out.write(self._in_its_encoding(run[self._is_array and not self._is_begun :]))
            self._is_begun = True

    def close(self, *, is_whole: bool) -> None:
        if self._is_array and is_whole:
            self._out.write(self._in_its_encoding(b"\n]\n"))


class _Parquet(Copier):
    def __init__(self, stream: Stream, out: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetFile(stream.source.path) as file:
            self._own, metadata = file.schema_arrow, file.metadata
        self._schema, self._column = self._own, stream.request.added_column
        if self._column is not None:
            self._schema = self._own.append(pa.field(self._column, pa.float64()))
        leaves = [metadata.schema.column(k) for k in range(metadata.num_columns)]
        codec = metadata.num_row_groups and leaves and metadata.row_group(0).column(0).compression
        self._writer = pq.ParquetWriter(
            out,
            self._schema,
            compression=codec if codec in _WRITTEN_CODECS else "none",
            use_deprecated_int96_timestamps=any(x.physical_type == "INT96" for x in leaves),
            use_compliant_nested_type=not any(".list.item" in x.path for x in leaves),
        )
        self._held: list[Any] = []
        self._size = 0

    def encoded(self, rows: Any, scores: np.ndarray, wanted: np.ndarray) -> Any:
        import pyarrow as pa

        if not rows.schema.equals(self._own):
            raise InputError(
                "the Parquet files have different schemas, so their rows cannot be copied into "
                "one; -o FOLDER/ writes a file for each"
            )
        added = [arrow_array(scores[wanted])] * (self._column is not None)
        columns = rows.filter(arrow_array(wanted)).columns
        return pa.Table.from_arrays([*columns, *added], schema=self._schema)

    def _write_group(self) -> None:
        import pyarrow as pa

        if self._held:
            self._writer.write_table(pa.concat_tables(self._held))
        self._held, self._size = [], 0

    def write(self, run: Any) -> None:
        self._held += [run] * bool(len(run))
        self._size += run.nbytes
        if self._size >= _ROW_GROUP_BYTES:
            self._write_group()

    def close(self, *, is_whole: bool) -> None:
        with self._writer:
            if is_whole:
                self._write_group()


def check_name(stream: Stream, path: str) -> None:
    """Refuse a name that promises another format than the rows have."""
    kind, suffix, source = stream.description.layout.format, format_suffix(path), stream.source
    fits = kind in _FORMATS_OF_SUFFIXES.get(suffix, [kind]) or suffix == format_suffix(source.path)
    if not (fits or source.is_blank):
        raise InputError(
            f"{source.name} reads as {kind}, and filter copies its rows as they are, so {path} "
            f"would be no {suffix} file; give it the input's suffix"
        )


def copier(stream: Stream, out: BinaryIO) -> Copier:
    source, kind = stream.source, str(stream.description.layout.format)
    if kind in _NOT_COPIED:
        raise InputError(f"{source.name} {_NOT_COPIED[kind]}")
    has_columns = kind in (*_JSON, *_TABLES, "parquet")
    if stream.request.added_column is not None and not (has_columns or source.is_blank):
        raise InputError(
            f"{source.name} reads as {kind}, which has no columns, so --score-column does not "
            "apply; predict --probability-of gives each row's score"
        )
    if stream.description.counts:
        stream.request.notes.doubt(f"{source.name}: its first line of counts is not copied")
    return (_Parquet if kind == "parquet" else _Text)(stream, out)
