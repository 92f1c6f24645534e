"""JSON Lines, and JSON: an array of objects, or objects one after another on any number of lines.

A scanner, or else Arrow, parses each block of JSON Lines whose wanted keys are all there, with the
types that the first rows have. Python parses any other, and names the line of an error. A key may
be spelled in another letter case from row to row.
"""

import codecs
import functools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastlr.parts.columns import ABSENT, Decimal, Strings, nested_value, normal
from fastlr.readers import chunks, scanning
from fastlr.readers.chunks import Chunk, ChunkTask, TableReader
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.sample import Sample
from fastlr.readers.source import SAMPLED_ROWS, Block, Source
from fastlr.spec import limits
from fastlr.spec.layout import Layout

Numbered = tuple[int, dict[str, Any]]  # an object, and the line that it starts on

DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)

_CHUNK_BYTES, _FEW_ROWS = 1 << 20, 2
_LATE_KEY = (
    "{{}} rows of {} have the key {!r:.60}, which its first rows lack and which is not used; "
    "to use it, give it to the first row, as null if need be"
)
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def _is_a_whole_table(row: dict[str, Any]) -> bool:
    """Whether one object holds all rows, as {"data": [...]} and pandas' default format do."""
    has_text = any(isinstance(x, str) and (" " in x or key == "text") for key, x in row.items())
    nested = (x[0] if isinstance(x, list) and x else x for x in row.values())
    return not has_text and any(isinstance(x, dict | list) and x for x in nested)


def sample_of(source: Source, objects: Sequence[Numbered], request: Request) -> Sample | None:
    is_alone = request.labelled and len(objects) == 1 and not request.nested_names(())
    if is_alone and _is_a_whole_table(objects[0][1]):
        raise source.error(
            objects[0][0],
            "the rows are inside an object; save an array of them, as jq .KEY does, "
            "or pandas with orient='records'",
        )
    columns: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for _, row in objects:
        for key, value in row.items():
            if key not in columns and (first := spellings.setdefault(normal(key), key)) not in row:
                key = first
            columns.setdefault(key, []).append(value)
    for name in request.nested_names(columns):
        if found := [x for _, row in objects if (x := nested_value(row, name)) is not ABSENT]:
            columns[name] = found
    values = list(columns.values())
    sample = Sample(source.name, list(columns), len(values), values.__getitem__, source.partition)
    return sample if columns else None


def wanted_keys(reading: Reading) -> list[str]:
    assert reading.sample is not None
    return [reading.sample.titles[k] for k in reading.columns]


def wanted_values(
    objects: Iterable[Numbered], reading: Reading, notes: Notes
) -> Iterator[tuple[int, Sequence[Any]]]:
    assert reading.sample is not None
    keys, known = wanted_keys(reading), set(reading.sample.titles)
    alike, are_wanted = set(map(normal, known)), reading.takes_new_columns
    dotted = [(k, key) for k, key in enumerate(keys) if "." in key]
    for line, row in objects:
        values = list(map(row.get, keys))
        for key in row.keys() - known if are_wanted else ():
            notes[_LATE_KEY.format(reading.sample.file, key)] += normal(key) not in alike
        if None in values and not row.keys() <= known:
            others = {normal(key): value for key, value in row.items() if key not in known}
            values = [row.get(key, others.get(normal(key))) for key in keys]
        for k, key in dotted:
            if key not in row and (found := nested_value(row, key)) is not ABSENT:
                values[k] = found
        yield line, values


def _objects(source: Source, lines: Iterable[str], first: int) -> Iterator[Numbered]:
    for number, line in enumerate(lines, first):
        if line.isspace():
            continue
        try:
            row = DECODER.decode(line.removeprefix("\ufeff"))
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
    """Whether Arrow's parser checks UTF-8. A second check costs half as much as the parsing."""
    import pyarrow as pa
    from pyarrow import json

    try:
        json.read_json(pa.BufferReader(b'{"a": "\xff"}'))
    except pa.ArrowInvalid:
        return True
    return False


def _schema(reading: Reading) -> Any:
    """The columns' Arrow types. None if the first rows mix types, or Arrow would change one."""
    import pyarrow as pa

    assert reading.sample is not None
    types = [_arrow_type(reading.sample.values(k)) for k in reading.columns]
    is_known = all(kind is not None for kind in types)
    return pa.schema(zip(wanted_keys(reading), types, strict=True)) if is_known else None


def _by_arrow(block: Block, reading: Reading, schema: Any) -> dict[int, Any] | None:
    import pyarrow as pa

    assert reading.sample is not None
    titles, heeds_others = reading.sample.titles[: reading.sample.width], reading.takes_new_columns
    if (columns := scanning.json_columns(block.text, schema)) is not None and not (
        heeds_others and block.text.count(b'":') != len(columns[0]) * len(titles)
    ):
        return dict(zip(reading.columns, columns, strict=True))
    from pyarrow import json

    try:
        others = "infer" if heeds_others else "ignore"
        table = json.read_json(
            pa.BufferReader(block.text),
            json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
        if not set(table.column_names) <= set(titles):
            return None
        table = table.select(schema.names)
        if not _arrow_checks_utf8():
            table.validate(full=True)
    except pa.ArrowException:
        return None
    if any(column.null_count for column in table.columns):
        return None  # the key may be there in another letter case
    return dict(zip(reading.columns, map(chunks.whole, table.columns), strict=True))


def _chunk(source: Source, reading: Reading, schema: Any, block: Block) -> Chunk:
    def by_python() -> Chunk:
        found = _objects(source, source.lines(block), block.first_line)
        rows = list(wanted_values(found, reading, notes := Notes()))
        return chunks.transposed(rows, reading.columns, source.error, notes)

    is_worth_it = len(block.text) >= chunks.SMALL and block.text[:100].lstrip().startswith(b"{")
    cells = _by_arrow(block, reading, schema) if is_worth_it and schema else None
    if cells is None:
        return by_python().within(block)
    rows = chunks.count_rows(cells)
    chunk = Chunk(cells, lambda: block.lines_of(rows, lambda: by_python().lines()), source.error)
    return chunk.within(block)


def _first_objects(source: Source, layout: Layout, request: Request) -> list[Numbered]:
    """A few are enough to score texts, if they have all that is wanted. A small shard would take
    longer to sample than to score."""
    source, given = replace(source, start=0), request.given
    texts = given.text_columns or request.remembered.text_columns
    if texts and not (request.labelled or request.remembered.columns or given.label_from_path):
        lines = source.opening(layout).split(b"\n", _FEW_ROWS)[:-1]
        block = Block(b"".join(line + b"\n" for line in lines), 1)
        few = list(_objects(source, source.lines(block), 1))
        wanted = list(map(str, (*texts, *request.passthrough)))
        if few and all(nested_value(few[0][1], name) not in (None, ABSENT) for name in wanted):
            return few
    head = source.head(layout, lambda line: '"text"' in line and '"label"' in line).lines
    return list(_objects(source, head, 1))


def open_jsonl(source: Source, layout: Layout, request: Request) -> TableReader:
    def tasks(reading: Reading, size: int) -> Iterator[ChunkTask]:
        schema = reading.sample and _schema(reading)
        for block in source.blocks(layout, size):
            if reading.sample is not None:
                yield functools.partial(_chunk, source, reading, schema, block)
            elif block.text.strip():
                raise source.error(block.first_line, "the first rows have no keys to read")

    sample = sample_of(source, _first_objects(source, layout, request), request)
    return TableReader(replace(layout, format="jsonl"), sample, tasks)


def _texts(source: Source, layout: Layout) -> Iterator[str]:
    line = 1
    try:
        for text in codecs.iterdecode(source.chunks(layout, _CHUNK_BYTES), "utf-8"):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise source.not_utf8(line, error) from error


def _check_size(source: Source, line: int, text: str, start: int, end: int) -> None:
    most = limits.LONGEST_LINE
    if end - start > most // 4 and len(text[start:end].encode(errors="replace")) > most:
        raise source.error(line, f"this object is damaged, or past the limit of {most >> 20} MiB")


def _streamed_objects(source: Source, layout: Layout, typed: deque[str]) -> Iterator[Numbered]:
    """Yield the objects one at a time, so that the array is never held whole. The text of each is
    added to `typed`."""
    texts, text, at, line, depth = _texts(source, layout), "", 0, 1, 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, at)
        assert gap is not None
        at, line = gap.end(), line + gap[0].count("\n")
        depth += gap[0].count("[") - gap[0].count("]")
        if text[at : at + 1] not in "{":
            raise source.error(line, "this is not an object; the array must have one for each row")
        try:
            row, end = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The object may only be cut. Doubling what is held keeps the retries linear.
            held, fault = [text[at:]], getattr(error, "pos", at) - at
            while sum(map(len, held)) <= 2 * len(held[0]) and (more := next(texts, "")):
                held.append(more)
            if len(held) == 1 and not (held[0] or depth):
                return
            _check_size(source, line, held[0], 0, len(held[0]) if held[1:] else 0)
            if len(held) == 1:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or long"
                problem = f"this JSON is cut or damaged ({cause}); mend it, or save it again"
                raise source.error(line + held[0].count("\n", 0, fault), problem) from error
            text, at = "".join(held), 0
        else:
            _check_size(source, line, text, at, end)
            typed.append(text[at:end])
            yield line, row
            at, line = end, line + text.count("\n", at, end)


def open_json(source: Source, layout: Layout, request: Request) -> TableReader:
    typed = deque[str](maxlen=None if request.verbatim else 0)
    head, rows = chunks.peek(_streamed_objects(source, layout, typed), SAMPLED_ROWS)

    def tasks(reading: Reading, size: int) -> Iterator[ChunkTask]:
        if reading.sample is not None:
            for run in chunks.in_runs(wanted_values(rows, reading, request.notes), size):
                chunk = chunks.transposed(run, reading.columns, source.error)
                own = Strings.of([typed.popleft() for _ in run if typed])
                yield chunks.done(replace(chunk, verbatim=own.to_arrow))

    return TableReader(replace(layout, format="json"), sample_of(source, head, request), tasks)
