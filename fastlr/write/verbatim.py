"""Writing rows just as their file has them, under its header, and with a score if one is wanted."""

import codecs
import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, BinaryIO, Self

import numpy as np

from fastlr.errors import InputError
from fastlr.parse.spans import Spans, joined_by_row
from fastlr.parts import passthrough
from fastlr.parts.columns import Schema, Strings, arrow_array, without_views
from fastlr.parts.part import Part
from fastlr.read.chunks import whole
from fastlr.read.formats import columnar
from fastlr.read.opening import Description
from fastlr.read.request import Request
from fastlr.read.source import ARROW, SWAPPED_BREAKS, Source
from fastlr.settings.layout import COLUMNAR
from fastlr.write.cells import Floats, as_json, in_a_sheet, kept_column
from fastlr.write.files import format_suffix, write_now

_JSON, _TABLES = ("jsonl", "json"), ("csv", "tsv")
_FORMATS_OF_SUFFIXES = {".parquet": ("parquet",), ".xlsx": ()}
_FORMATS_OF_SUFFIXES |= dict.fromkeys([".arrow", ".feather"], ("arrow",))
_FORMATS_OF_SUFFIXES |= dict.fromkeys([".csv", ".tsv"], (*_TABLES, "lines"))
_FORMATS_OF_SUFFIXES |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _JSON)
_NOT_COPIED = {
    "xlsx": "is a workbook, whose rows filter cannot copy; save it as CSV",
    "folder": "is read as a text in each file, but filter copies rows; --format lines takes each "
    "line as one, and predict scores whole files",
}
_LINE_ENDS, _BLANKS = np.zeros((2, 256), bool)
_LINE_ENDS[list(b"\r\n")] = _BLANKS[list(b"\r\n \t")] = True
_UNLIKE = (
    "the files have different {}, so their rows cannot be copied into one; -o FOLDER/ writes a "
    "file for each"
)
_ROW_GROUP_BYTES = 32 << 20
_CODECS = {"UNCOMPRESSED": "none", **{name: name for name in ("SNAPPY", "GZIP", "BROTLI", "ZSTD")}}


class Copier(ABC):
    """Writes some of the `passthrough.VERBATIM` rows of a stream to one file."""

    @abstractmethod
    def encoded(self, part: Part, scores: np.ndarray, wanted: np.ndarray) -> Any:
        """Return the rows where the mask `wanted` is set, ready for `write`. Any thread may call
        it."""

    @abstractmethod
    def write(self, run: Any) -> None: ...

    @abstractmethod
    def close(self, *, is_whole: bool) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close(is_whole=error is None)


def _before(spans: Spans, skipped: np.ndarray) -> Spans:
    """Drop the bytes at their ends that the table `skipped` marks."""
    text, starts, stops = spans.text, spans.starts, spans.stops.copy()
    rows = np.arange(len(stops))
    while len(rows := rows[(stops[rows] > starts[rows]) & skipped[text[stops[rows] - 1]]]):
        stops[rows] -= 1
    return Spans(text, starts, stops)


def _with_cells(rows: Spans, delimiter: str, cells: Spans) -> Spans:
    own = _before(rows, _LINE_ENDS)
    return joined_by_row([own, delimiter, cells, rows._replace(starts=own.stops)], len(rows.starts))


def _with_key(
    rows: Spans, places: np.ndarray, depths: np.ndarray, name: str, values: Spans
) -> Spans:
    """Add a value to each JSON object, where `fields.place_key` has found room for its name."""
    keys, places = list(map(as_json, name.split("."))), rows.starts + places
    is_null = rows.text[places] != ord("}")
    before = _before(rows._replace(stops=places), _BLANKS)
    before = before._replace(stops=np.where(is_null, places, before.stops))
    after = rows._replace(starts=before.stops + len("null") * is_null)
    form = np.where(is_null, 2, rows.text[before.stops - 1] != ord("{"))
    paths = [": {".join(keys[depth:]) + ": " for depth in range(len(keys))]
    opening = Spans.spelling([start + path for path in paths for start in ("", ", ", "{")])
    closing = Spans.spelling(["}" * count for count in range(len(keys) + 1)])
    added = opening.take(3 * depths + form), values, closing.take(len(keys) - 1 - depths + is_null)
    return joined_by_row([before, *added, after], len(places))


class _Text(Copier):
    def __init__(
        self, source: Source, file: Description, column: str | None, out: BinaryIO
    ) -> None:
        self._layout, self._out, self._column = file.layout, out, column
        self._keys, self._swaps = file.folder_keys, source.ends_lines_with_cr(file.layout)
        self._encoding = codecs.lookup(self._layout.encoding or "utf-8").name
        mark = source.byte_order_mark if self._encoding.startswith("utf") else b""
        if self._encoding in ("utf-16", "utf-32"):  # these would start each run with a mark
            self._encoding += "-le" if mark.startswith(codecs.BOM_LE) else "-be"
        is_json = self._layout.format == "json"
        self._is_array = is_json and source.opening(self._layout).lstrip().startswith(b"[")
        self._around = (",\n", "") if self._is_array else ("", "\n") if is_json else None
        self._is_begun = False
        top = b"[" if self._is_array else self._header(source, file.first_line)
        write_now(out, mark + self._in_its_encoding(top))

    def _in_its_encoding(self, text: Any) -> Any:
        text = bytes(text).translate(SWAPPED_BREAKS) if self._swaps else text
        if self._layout.is_utf8:
            return text
        return str(text, "utf-8").encode(self._encoding, "backslashreplace")

    def _header(self, source: Source, first_line: int) -> bytes:
        """Return the header, with any title above it."""
        header, blocks = b"", source.from_the_top.blocks(self._layout, io.DEFAULT_BUFFER_SIZE)
        for block in blocks if first_line > 1 else ():
            rest = block.from_line(first_line).text
            header += block.text[: len(block.text) - len(rest)]
            if rest:
                break
        delimiter, spans = str(self._layout.delimiter), Spans.spelling([header.decode()])
        for name in filter(None, [*self._keys, self._column]) if header else ():
            spans = _with_cells(spans, delimiter, in_a_sheet(Spans.spelling([name]), delimiter))
        return spans.gathered().utf8.tobytes()

    def encoded(self, part: Part, scores: np.ndarray, wanted: np.ndarray) -> Any:
        if not wanted.any():
            return b""
        spans = Spans.of(Strings.from_arrow(passthrough.verbatim(part))).take(wanted)
        added = {x: kept_column(x, passthrough.kept_cells(part, x)) for x in self._keys}
        if self._layout.format in _JSON:
            if self._column is not None:
                places, depths = (x[wanted] for x in passthrough.key_places(part))
                values = Floats(scores[wanted]).json()
                spans = _with_key(spans, places, depths, self._column, values)
            for key, column in added.items():
                ends = _before(spans, _BLANKS).stops - spans.starts - 1
                spans = _with_key(spans, ends, 0 * ends, key, column.json().take(wanted))
        else:
            delimiter = str(self._layout.delimiter)
            for column in added.values():
                spans = _with_cells(spans, delimiter, column.csv(delimiter).take(wanted))
            if self._column is not None:
                spans = _with_cells(spans, delimiter, Floats(scores[wanted]).text())
        if self._around:
            spans = joined_by_row([self._around[0], spans, self._around[1]], len(spans.starts))
        return spans.gathered().utf8.data

    def write(self, run: Any) -> None:
        if len(run):
            write_now(
                self._out, self._in_its_encoding(run[self._is_array and not self._is_begun :])
            )
            self._is_begun = True

    def close(self, *, is_whole: bool) -> None:
        if self._is_array and is_whole:
            self._out.write(self._in_its_encoding(b"\n]\n"))


def _with_field(rows: Any, names: Sequence[str], values: Any) -> Any:
    """Add the values to an array of structs, under these nested names."""
    import pyarrow as pa

    fields, (name, *below) = list(rows.type), names
    arrays = [
        own if x.nullable else rows.field(k)
        for k, (x, own) in enumerate(zip(fields, rows.flatten(), strict=True))
    ]
    if (place := rows.type.get_field_index(name)) < 0:
        for key in reversed(below):
            values = pa.StructArray.from_arrays([values], [key])
        fields, arrays = [*fields, pa.field(name, values.type)], [*arrays, values]
    elif below and pa.types.is_struct(fields[place].type):
        arrays[place] = _with_field(arrays[place], below, values)
        fields[place] = fields[place].with_type(arrays[place].type)
    else:
        raise InputError(f"there is a column {name!r} already; give --score-column another name")
    return pa.StructArray.from_arrays(arrays, fields=fields)


def _parquet_writer(file: Any, out: BinaryIO, schema: Schema) -> Any:
    """Open a writer with the settings that `file` was written with."""
    import pyarrow.parquet as pq

    metadata, codec = file.metadata, "none"
    if metadata.num_row_groups and metadata.num_columns:
        codec = _CODECS.get(metadata.row_group(0).column(0).compression, "LZ4")  # it has 3 names
    return pq.ParquetWriter(
        out,
        schema,
        compression=codec,
        use_deprecated_int96_timestamps=bool(columnar.int96_columns(file)),
        use_compliant_nested_type=not any(".list.item" in leaf.path for leaf in file.schema),
        write_page_checksum=True,
    )


class _Columnar(Copier):
    def __init__(
        self, source: Source, file: Description, column: str | None, out: BinaryIO
    ) -> None:
        import pyarrow as pa

        if file.layout.format == "parquet":
            opened, _ = columnar.parquet_file(source)
            own, writer = opened.schema_arrow, functools.partial(_parquet_writer, opened)
        else:
            own, _ = columnar.arrow_file(source)
            writer = pa.ipc.new_file if source.magic.startswith(ARROW[0]) else pa.ipc.new_stream
        self._keys, self._column = file.folder_keys, column
        if source.schema is None:
            keys = [pa.field(key, pa.string()) for key in self._keys]
            self._stored, self._own = without_views(own), pa.schema([*own, *keys], own.metadata)
        else:  # the files of a Delta table may differ, and all get its latest schema
            in_folders = dict(source.partition).keys() - self._keys
            self._stored = None
            self._own = pa.schema(x for x in source.schema if x.name not in in_folders)
        self._writer = writer(out, self._scored(self._own.empty_table(), np.zeros(0)).schema)
        self._held: list[Any] = []
        self._size = 0

    def _scored(self, rows: Any, scores: np.ndarray) -> Any:
        import pyarrow as pa

        if self._column is None:
            return rows
        structs = pa.StructArray.from_arrays(
            list(map(whole, rows.columns)), fields=list(rows.schema)
        )
        structs = _with_field(structs, self._column.split("."), arrow_array(scores))
        return pa.Table.from_struct_array(structs).replace_schema_metadata(self._own.metadata)

    def encoded(self, part: Part, scores: np.ndarray, wanted: np.ndarray) -> Any:
        import pyarrow as pa

        if self._stored not in (None, (rows := passthrough.verbatim(part)).schema):
            raise InputError(_UNLIKE.format("schemas"))
        rows, count = rows.filter(mask := arrow_array(wanted)), int(wanted.sum())
        names, columns = [*rows.schema.names, *self._keys], list(rows.columns)
        for key in self._keys:
            values = passthrough.kept_cells(part, key).filter(mask)
            columns.append(values if count and values[0].as_py() else pa.nulls(count))
        if self._stored is None:
            found = dict(zip(map(str.lower, names), columns, strict=True))
            columns = [found.get(x.name.lower(), pa.nulls(count, x.type)) for x in self._own]
        return self._scored(pa.Table.from_arrays(columns, schema=self._own), scores[wanted])

    def _write_group(self) -> None:
        import pyarrow as pa

        held, self._held, self._size = self._held, [], 0
        try:
            if held:
                self._writer.write_table(pa.concat_tables(held))
        except pa.ArrowInvalid as error:  # an Arrow file has one set of them for each column
            raise InputError(_UNLIKE.format("categories")) from error

    def write(self, run: Any) -> None:
        if len(run):
            self._held.append(run)
        self._size += run.nbytes
        if self._size >= _ROW_GROUP_BYTES:
            self._write_group()

    def close(self, *, is_whole: bool) -> None:
        with self._writer:
            if is_whole:
                self._write_group()


def check(source: Source, file: Description, request: Request, paths: Sequence[str]) -> None:
    """Refuse rows that cannot be copied, and `paths` that promise another format than they have."""
    if (kind := str(file.layout.format)) in _NOT_COPIED:
        raise InputError(f"{source.name} {_NOT_COPIED[kind]}")
    has_columns = kind in (*_JSON, *_TABLES, *COLUMNAR)
    if request.added_column is not None and not (has_columns or source.is_blank):
        raise InputError(
            f"{source.name} reads as {kind}, which has no columns, so --score-column does not "
            "apply; predict --probability-of gives each row's score"
        )
    for path, suffix in zip(paths, map(format_suffix, paths), strict=True):
        fits = kind in _FORMATS_OF_SUFFIXES.get(suffix, [kind])
        if not (fits or suffix == format_suffix(source.path) or source.is_blank):
            raise InputError(
                f"{source.name} reads as {kind}, and filter copies its rows as they are, so {path} "
                f"would be no {suffix} file; give it the input's suffix"
            )
    if file.counts:
        request.notes.doubt(f"{source.name}: its first line of counts is not copied")


def copier(source: Source, file: Description, request: Request, out: BinaryIO) -> Copier:
    check(source, file, request, [])
    if file.layout.format in COLUMNAR:
        return _Columnar(source, file, request.added_column, out)
    return _Text(source, file, request.added_column, out)
