"""JSON Lines. Arrow parses each block whose wanted keys are all there, with the types that the
first rows have. Python parses any other, and names the line of an error."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastlr.readers import tables
from fastlr.readers.formats import objects
from fastlr.readers.formats.objects import Numbered
from fastlr.readers.request import Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.source import Block, Source
from fastlr.readers.tables import Chunk, Table, Task
from fastlr.spec.layout import Layout


def _objects(source: Source, lines: Iterable[str], first: int) -> Iterator[Numbered]:
    for number, line in enumerate(lines, first):
        if line.isspace():
            continue
        try:
            row = objects.DECODER.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise source.error(
                number,
                "this is not a JSON object; JSON Lines has one on each line, "
                "and --format json reads an array of them",
            )
        yield number, row


def _arrow_type(values: Sequence[Any]) -> Any:
    import pyarrow as pa

    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        items = _arrow_type([item for value in values for item in value or ()])
        return items and pa.list_(items)
    known = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}
    return known.get(kinds.pop()) if len(kinds) == 1 else None


@functools.cache
def _arrow_checks_utf8() -> bool:
    """Its older parser does not. A second check costs half as much as the parsing."""
    import pyarrow as pa
    from pyarrow import json

    try:
        json.read_json(pa.BufferReader(b'{"a": "\xff"}'))
    except pa.ArrowInvalid:
        return True
    return False


def _schema(reading: Reading) -> Any:
    """None if the first rows mix types, or have one that Arrow would not keep as typed."""
    import pyarrow as pa

    assert reading.sample is not None
    types = [_arrow_type(reading.sample.values(k)) for k in reading.columns]
    is_known = all(kind is not None for kind in types)
    return pa.schema(zip(objects.wanted_keys(reading), types, strict=True)) if is_known else None


def _by_arrow(block: Block, reading: Reading, schema: Any) -> dict[int, Any] | None:
    import pyarrow as pa
    from pyarrow import json

    try:
        table = json.read_json(
            pa.BufferReader(block.text),
            json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        if not _arrow_checks_utf8():
            table.validate(full=True)
    except pa.ArrowException:
        return None
    if any(column.null_count for column in table.columns):
        return None  # the key may be there in another letter case
    return dict(zip(reading.columns, map(tables.whole, table.columns), strict=True))


def _chunk(source: Source, reading: Reading, schema: Any, block: Block) -> Chunk:
    def by_python() -> Chunk:
        found = _objects(source, source.lines(block), block.first_line)
        rows = list(objects.wanted_values(found, reading))
        return tables.transposed(rows, reading.columns, source.error)

    is_worth_it = len(block.text) >= tables.SMALL and block.text[:100].lstrip().startswith(b"{")
    cells = _by_arrow(block, reading, schema) if is_worth_it and schema else None
    if cells is None:
        return by_python()
    rows = tables.count_rows(cells)
    return Chunk(cells, lambda: block.lines_of(rows, lambda: by_python().lines()), source.error)


def open_jsonl(source: Source, layout: Layout, request: Request) -> Table:
    def tasks(reading: Reading, size: int) -> Iterator[Task]:
        schema = reading.sample and _schema(reading)
        for block in source.blocks(layout, size):
            if reading.sample is not None:
                yield functools.partial(_chunk, source, reading, schema, block)
            elif block.text.strip():
                raise source.error(block.first_line, "the first rows have no keys to read")

    head = source.head(layout, lambda line: '"text"' in line and '"label"' in line).lines
    sample = objects.sample_of(source, list(_objects(replace(source, start=0), head, 1)), request)
    return Table(replace(layout, format="jsonl"), sample, tasks)
