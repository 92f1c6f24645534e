"""Parquet. A column is read only if it is used, or has to be looked at to choose those."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.columns import normal, python_values
from fastlr.readers import chunks
from fastlr.readers.chunks import Chunk, ChunkTask, TableReader
from fastlr.readers.request import Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.sample import Sample, rows_to_look_at
from fastlr.readers.source import SAMPLED_ROWS, Source
from fastlr.spec.layout import Layout

Path = tuple[str, ...]

_BUFFER = _DICTIONARY_PAGE = 1 << 20
_SAMPLED_AT_ONCE, _SAMPLED_BYTES = 100, 1 << 21
_BYTES_A_ROW = 32


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


def _paths(fields: Any, above: Path = ()) -> Iterator[Path]:
    """The paths of a schema's fields, and of those within its structs."""
    import pyarrow as pa

    for each in fields:
        yield (path := (*above, each.name))
        yield from _paths(each.type, path) if pa.types.is_struct(each.type) else ()


def _is_under(leaf: Any, names: set[str]) -> bool:
    return not names.isdisjoint(itertools.accumulate(leaf.path.split("."), "{}.{}".format))


@dataclass(frozen=True)
class _File:
    source: Source
    metadata: Any = None
    nested: Mapping[str, Path] = field(default_factory=dict)  # by the dotted name that is used
    whole_rows: bool = False  # every column is read, for `verbatim`

    def _stored_as(self, name: str) -> str:
        return ".".join(self.nested.get(name, [name]))

    def _column(self, rows: Any, name: str) -> Any:
        top, *below = self.nested.get(name, [name])
        cells = chunks.whole(rows[top]) if hasattr(rows[top], "chunks") else rows[top]
        for key in below:
            cells = cells.flatten()[cells.type.get_field_index(key)]  # null where its struct is
        return cells

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.source.name}: this Parquet file is cut or damaged") from error

    def open(self) -> Any:
        import pyarrow.parquet as pq

        # With no buffer, or with `pre_buffer`, Arrow would hold whole row groups.
        settings = {"metadata": self.metadata, "buffer_size": _BUFFER, "pre_buffer": False}
        with self._named_errors():
            return pq.ParquetFile(self.source.path, **settings)

    def batches(self, names: list[str] | None, rows: int, groups: Any) -> Iterator[Any]:
        with self._named_errors(), self.open() as file:
            yield from file.iter_batches(rows, groups, names, use_threads=False)

    def first_values(self, file: Any, name: str) -> list[Any]:
        """`file` is open already, since opening it takes as long as it is wide."""
        values: list[Any] = []
        size, most = 0, min(SAMPLED_ROWS, rows_to_look_at(self.metadata.num_columns))
        with self._named_errors():
            stored = [self._stored_as(name)]
            for batch in file.iter_batches(_SAMPLED_AT_ONCE, None, stored, use_threads=False):
                values += python_values(self._column(batch, name))
                size += batch.nbytes
                if len(values) >= most or size >= _SAMPLED_BYTES:
                    break
        return _decoded(values)

    def _chunk(self, batch: Any, first: int, reading: Reading) -> Chunk:
        def error(row: int, problem: str) -> InputError:
            return InputError(f"{self.source.name}, row {row}: {problem}")

        assert reading.sample is not None
        cells = {k: self._column(batch, reading.sample.titles[k]) for k in reading.columns}
        lines = range(first + 1, first + 1 + batch.num_rows)
        return Chunk(cells, lambda: lines, error, verbatim=lambda: batch)

    def tasks(self, reading: Reading, size: int) -> Iterator[ChunkTask]:
        """A small row group is a task of its own; a large one is read here, a batch at a time."""
        if (sample := reading.sample) is None:
            return
        names = [sample.titles[k] for k in reading.columns]
        times, wanted = Counter(sample.titles[: sample.width]), set(map(self._stored_as, names))
        if twice := [name for name in names if times[name] > 1]:
            raise InputError(f"{self.source.name}: two columns are called {twice[0]!r}; rename one")
        schema, bytes_a_row = self.metadata.schema, self.source.size / self.metadata.num_rows
        leaves = [k for k in range(len(schema)) if self.whole_rows or _is_under(schema[k], wanted)]
        read = None if self.whole_rows else list(dict.fromkeys(map(self._stored_as, names)))

        @functools.cache
        def sampled_bytes() -> int:
            return sum(sum(map(len, x)) // len(x) for x in map(sample.cells, reading.inputs))

        def whole(group: int, first: int) -> Chunk:
            with self._named_errors(), self.open() as file:
                rows = file.read_row_group(group, read, use_threads=False)
            return self._chunk(rows, first, reading)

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
            for batch in self.batches(read, at_once, [number]):
                self.source.advance(batch.num_rows * bytes_a_row)
                yield chunks.done(self._chunk(batch, first, reading))
                first += batch.num_rows

        sizes = [self.metadata.row_group(k).num_rows for k in range(self.metadata.num_row_groups)]
        firsts, groups = [0, *itertools.accumulate(sizes)], np.flatnonzero(sizes)
        for number in groups.tolist():
            yield from of_group(number)


def open_parquet(source: Source, layout: Layout, request: Request) -> TableReader:
    opened = _File(source).open()  # it is closed when the sample is let go
    names, nested = opened.schema_arrow.names, {}
    for name in request.nested_names(names):
        found = [x for x in _paths(opened.schema_arrow) if normal(".".join(x)) == normal(name)]
        if found:
            nested[name] = min(found, key=lambda path: (".".join(path) != name, len(path)))
    file, names = _File(source, opened.metadata, nested, request.verbatim), [*names, *nested]

    def column(k: int) -> list[Any]:
        return file.first_values(opened, names[k])

    sample = Sample(source.name, names, len(names), column, source.partition, is_costly=True)
    has_rows = file.metadata.num_rows > 0
    return TableReader(replace(layout, format="parquet"), sample if has_rows else None, file.tasks)
