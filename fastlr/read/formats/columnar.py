"""Parquet and Arrow files. A column of Parquet is read only if it is used, or has to be looked at
to choose those."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.columns import (
    ABSENT,
    arrow_array,
    nested_value,
    normal,
    python_values,
    without_views,
)
from fastlr.read import chunks
from fastlr.read.chunks import Cells, Chunk, ChunkTask, TableReader
from fastlr.read.request import Request
from fastlr.read.sniffing.reading import Reading
from fastlr.read.sniffing.sample import Sample, rows_to_look_at
from fastlr.read.source import ARROW, PARQUET, SAMPLED_ROWS, Source
from fastlr.settings.layout import Layout

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BUFFER = _DICTIONARY_PAGE = 1 << 20
_SAMPLED_AT_ONCE, _SAMPLED_BYTES = 100, 1 << 21
_BYTES_A_ROW, _BYTES_WITH_NO_COLUMNS = 32, 1 << 12


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


@contextlib.contextmanager
def _named_errors(source: Source) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        kind = "Arrow" if source.magic.startswith(ARROW) else "Parquet"
        raise InputError(f"{source.name}: this {kind} file is cut or damaged") from error


class _Place(NamedTuple):
    path: tuple[str, ...]  # a column, and fields of structs in it; empty if the file lacks it
    within: str = ""  # the rest of a dotted name, which enters a list or a map there


def _places(
    fields: Iterable["pa.Field"], name: str, above: tuple[str, ...] = ()
) -> Iterator[_Place]:
    """Yield each place that a dotted name can mean."""
    import pyarrow as pa

    words = name.split(".")
    for field in fields:
        path, count = (*above, field.name), field.name.count(".") + 1
        if normal(".".join(words[:count])) != normal(field.name):
            continue
        if (within := ".".join(words[count:])) and pa.types.is_struct(field.type):
            yield from _places(field.type, within, path)
        elif not within or pa.types.is_nested(field.type):
            yield _Place(path, within)


class _Columns:
    """Finds the columns of a file, and the nested ones that are asked for, in its batches."""

    def __init__(self, source: Source, schema: "pa.Schema", request: Request) -> None:
        self._source, self.titles = source, schema.names
        self._places = {name: _Place((name,)) for name in self.titles}
        later = [x for x in source.schema or () if x.name not in dict(source.partition)]
        own = set(map(str.lower, self.titles))
        added = {x.name: _Place(()) for x in later if x.name.lower() not in own}
        for name in request.nested_names(self.titles):
            if found := list(_places(schema, name)):
                added[name] = min(found, key=lambda x: (".".join(x.path) != name, len(x.path)))
            elif any(_places(later, name)):
                added[name] = _Place(())
        self.titles, self._places = self.titles + list(added), self._places | added
        self._class_labels = set()
        with contextlib.suppress(TypeError, KeyError, ValueError, AttributeError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            self._class_labels = {name for name, x in features.items() if "names" in x}

    def stored_as(self, names: Iterable[str]) -> list[str]:
        paths = (self._places[name].path for name in names)
        return list(dict.fromkeys(".".join(path) for path in paths if path))

    def _cells(self, rows: "pa.RecordBatch | pa.Table", name: str) -> Cells:
        path, within = self._places[name]
        if not path:
            return [None] * rows.num_rows
        if rows.schema.get_field_index(path[0]) < 0:
            raise InputError(f"{self._source.name}: two columns are called {name!r}; rename one")
        cells = rows[path[0]]
        cells = chunks.whole(cells) if hasattr(cells, "chunks") else cells
        for key in path[1:]:
            cells = cells.flatten()[cells.type.get_field_index(key)]  # null where its struct is
        if not within:
            return cells
        found = (nested_value(value, within) for value in python_values(cells))
        return [None if value is ABSENT else value for value in found]

    def first_values(self, batches: Iterable["pa.RecordBatch"], name: str) -> list[object]:
        values: list[object] = []
        size, most = 0, min(SAMPLED_ROWS, rows_to_look_at(len(self.titles)))
        with _named_errors(self._source):
            for batch in batches:
                cells = self._cells(batch[:most], name)
                values += map(_decoded, cells if isinstance(cells, list) else python_values(cells))
                size += batch.nbytes
                if len(values) >= most or size >= _SAMPLED_BYTES:
                    break
        return values

    def chunk(self, rows: "pa.RecordBatch | pa.Table", first: int, reading: Reading) -> Chunk:
        def error(row: int, problem: str) -> InputError:
            return InputError(f"{self._source.name}, row {row}: {problem}")

        if (plain := without_views(rows.schema)) != rows.schema:
            rows = rows.cast(plain)
        cells = {k: self._cells(rows, self.titles[k]) for k in reading.columns}
        for k in cells.keys() & reading.labels:
            if self.titles[k] in self._class_labels:  # Hugging Face writes -1 for no label
                numbers = cells[k].fill_null(-1).to_numpy()
                cells[k] = arrow_array(numbers, numbers >= 0)
        lines = range(first + 1, first + 1 + rows.num_rows)
        return Chunk(cells, lambda: lines, error, verbatim=lambda: rows)


def _is_under(leaf: "pq.ColumnSchema", names: set[str]) -> bool:
    return not names.isdisjoint(itertools.accumulate(leaf.path.split("."), "{}.{}".format))


def _opened(
    source: Source, unit: str, metadata: "pq.FileMetaData | None" = None
) -> "pq.ParquetFile":
    import pyarrow.parquet as pq

    with _named_errors(source):
        return pq.ParquetFile(
            source.path,
            metadata=metadata,
            buffer_size=_BUFFER,  # with none, or with `pre_buffer`, Arrow holds whole row groups
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=unit,
        )


def int96_columns(file: "pq.ParquetFile") -> list[str]:
    return [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]


@functools.lru_cache(64)  # the reader asks, and then each copier
def _unit_of(path: str, name: str, *_stamp: int) -> str:
    """Find the unit for a file's INT96 times. Nanoseconds reach only from 1677 to 2262, so they are
    taken only where some times need them and all fit."""
    import pyarrow as pa

    source, has_nanoseconds = Source(path, name), False
    coarse, fine = _opened(source, "us"), _opened(source, "ns")
    times = int96_columns(coarse)
    with _named_errors(source):
        batches = (file.iter_batches(columns=times, use_threads=False) for file in (coarse, fine))
        for rounded, exact in zip(*batches, strict=True):
            try:
                has_nanoseconds |= rounded.cast(exact.schema) != exact
            except pa.ArrowInvalid:
                return "us"
    return "ns" if has_nanoseconds else "us"


def parquet_file(source: Source) -> tuple["pq.ParquetFile", str]:
    """Open the file, and return the unit of its INT96 times too."""
    file = _opened(source, "us")
    if int96_columns(file) and _unit_of(source.path, source.name, *source.stamp[0]) == "ns":
        return _opened(source, "ns"), "ns"
    return file, "us"


def has_no_columns(source: Source) -> bool:
    """Return whether this is Parquet with no schema, as a shard that got no rows may be."""
    is_tiny = 0 < source.size < _BYTES_WITH_NO_COLUMNS and not source.members
    return is_tiny and source.magic.startswith(PARQUET) and not _opened(source, "us").schema_arrow


@dataclass(frozen=True)
class _Parquet:
    source: Source
    metadata: "pq.FileMetaData"
    unit: str
    columns: _Columns
    whole_rows: bool  # every column is read, for `verbatim`

    def open(self) -> "pq.ParquetFile":
        return _opened(self.source, self.unit, self.metadata)

    def batches(self, names: list[str] | None, rows: int, group: int) -> Iterator["pa.RecordBatch"]:
        with _named_errors(self.source), self.open() as file:
            yield from file.iter_batches(rows, [group], names, use_threads=False)

    def tasks(self, reading: Reading, size: int) -> Iterator[ChunkTask]:
        """Yield a task for each small row group. A large one is read here, a batch at a time."""
        if (sample := reading.sample) is None:
            return
        wanted = set(names := self.columns.stored_as(sample.titles[k] for k in reading.columns))
        schema, bytes_a_row = self.metadata.schema, self.source.size / self.metadata.num_rows
        leaves = [k for k in range(len(schema)) if self.whole_rows or _is_under(schema[k], wanted)]
        read = None if self.whole_rows else names

        @functools.cache
        def sampled_bytes() -> int:
            return sum(sum(map(len, x)) // len(x) for x in map(sample.cells, reading.inputs))

        def whole(group: int, first: int) -> Chunk:
            with _named_errors(self.source), self.open() as file:
                rows = file.read_row_group(group, read, use_threads=False)
            return self.columns.chunk(rows, first, reading)

        def of_group(number: int) -> Iterator[ChunkTask]:
            group, first = self.metadata.row_group(number), firsts[number]
            stored = sum(group.column(k).total_uncompressed_size for k in leaves)
            # Texts that all fit a dictionary page may be far longer than they are in the file.
            usual = sampled_bytes() if stored < 2 * _DICTIONARY_PAGE + 4 * group.num_rows else 0
            row_bytes = max(stored // group.num_rows, usual) + _BYTES_A_ROW
            if group.num_rows <= (at_once := max(size // row_bytes, 1)):
                self.source.advance(group.num_rows * bytes_a_row)
                yield functools.partial(whole, number, first)
                return
            for batch in self.batches(read, at_once, number):
                self.source.advance(batch.num_rows * bytes_a_row)
                yield chunks.done(self.columns.chunk(batch, first, reading))
                first += batch.num_rows

        sizes = [self.metadata.row_group(k).num_rows for k in range(self.metadata.num_row_groups)]
        firsts, groups = [0, *itertools.accumulate(sizes)], np.flatnonzero(sizes)
        for number in groups.tolist():
            yield from of_group(number)


def open_parquet(source: Source, layout: Layout, request: Request) -> TableReader:
    opened, unit = parquet_file(source)  # it is closed when the sample is let go
    columns = _Columns(source, opened.schema_arrow, request)
    file = _Parquet(source, opened.metadata, unit, columns, request.verbatim)

    def column(k: int) -> list[object]:
        stored = columns.stored_as([name := columns.titles[k]])
        batches = opened.iter_batches(_SAMPLED_AT_ONCE, None, stored, use_threads=False)
        return columns.first_values(batches, name)

    titles = columns.titles
    sample = Sample(source.name, titles, len(titles), column, source.partition)
    has_rows = file.metadata.num_rows > 0
    return TableReader(replace(layout, format="parquet"), sample if has_rows else None, file.tasks)


def arrow_file(source: Source) -> tuple["pa.Schema", Iterator["pa.RecordBatch"]]:
    """Open a file in either of Arrow's formats. Feather is one of them."""
    import pyarrow as pa

    is_stream, file = not source.magic.startswith(ARROW[0]), pa.OSFile(source.path)
    with _named_errors(source):
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)

    def batches() -> Iterator["pa.RecordBatch"]:
        with _named_errors(source), file:
            found = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            for batch in filter(len, found):
                batch.validate(full=True)  # kernels trust its offsets
                yield batch

    return reader.schema, batches()


def open_arrow(source: Source, layout: Layout, request: Request) -> TableReader:
    schema, batches = arrow_file(source)
    columns, head = _Columns(source, schema, request), list["pa.RecordBatch"]()
    while sum(map(len, head)) < SAMPLED_ROWS and (batch := next(batches, None)) is not None:
        head.append(batch)

    def tasks(reading: Reading, size: int) -> Iterator[ChunkTask]:
        first, left = 0, source.size
        for batch in itertools.chain(head, batches):
            source.advance(read := min(batch.nbytes, left))
            left, step = left - read, size // (batch.nbytes // len(batch) + _BYTES_A_ROW) + 1
            for start in range(0, len(batch), step):
                yield functools.partial(columns.chunk, batch[start:][:step], first + start, reading)
            first += len(batch)

    def column(k: int) -> Sequence[object]:
        return columns.first_values(head, columns.titles[k])

    titles = columns.titles
    sample = Sample(source.name, titles, len(titles), column, source.partition)
    return TableReader(replace(layout, format="arrow"), sample if head else None, tasks)
