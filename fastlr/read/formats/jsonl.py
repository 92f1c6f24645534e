"""JSON Lines, and JSON: an array of objects, or objects one after another on any number of lines.

A scanner takes each row of JSON Lines whose values are of the kinds that the first rows have.
Python parses any other, and names the line of an error. A key may be spelled in another letter case
from row to row.
"""

import codecs
import functools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.parse import fields_kernel
from fastlr.parse.fields_kernel import Scanned
from fastlr.parse.spans import Spans
from fastlr.parts.columns import ABSENT, Array, Decimal, Strings, nested_value, normal
from fastlr.read import chunks, scanning
from fastlr.read.chunks import Cells, Chunk, ChunkTask, TableReader
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.reading import Reading
from fastlr.read.sniffing.sample import Sample
from fastlr.read.source import SAMPLED_ROWS, Block, Source, count_lines
from fastlr.settings import limits
from fastlr.settings.layout import Layout

Numbered = tuple[int, dict[str, Any]]  # an object, and the line that it starts on

DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)

_CHUNK_BYTES, _FEW_ROWS = 1 << 20, 2
_LATE_KEY = (
    "{{}} rows of {} have the key {!r:.60}, which its first rows lack and which is not used; "
    "to use it, give it to the first row, as null if need be"
)
_NO_OBJECT = (
    "this is not a JSON object; JSON Lines has one on each line, "
    "and --format json reads an array of them"
)
_PLAIN_KINDS = {str: fields_kernel.STRING, int: fields_kernel.INTEGER, bool: fields_kernel.BOOLEAN}
_IN_A_LIST = re.compile(r"\.\d+(\.|$)")  # a name that the scanner cannot follow
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def _is_a_whole_table(row: dict[str, Any]) -> bool:
    """Return whether one object holds all rows, as {"data": [...]} and pandas' default format
    do."""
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


def _objects(source: Source, lines: Iterable[tuple[int, str]], notes: Notes) -> Iterator[Numbered]:
    for number, line in lines:
        if line.isspace():
            continue
        try:
            row = DECODER.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            yield number, row
        else:
            notes.skip(source, source.error(number, _NO_OBJECT))


def _kinds(reading: Reading, column: int) -> int:
    """Return the kinds of value that the scanner takes for a column, by its first rows."""
    assert reading.sample is not None
    found = set(map(type, reading.sample.values(column))) - {type(None)}
    labels = () if reading.layout.graded else reading.labels
    is_typed = column in (*labels, *reading.texts, *reading.passthrough, *reading.verdicts)
    if found and found <= {int, Decimal} and not is_typed:  # the others become strings
        return fields_kernel.NULL | fields_kernel.INTEGER | fields_kernel.FRACTION
    kind = (
        _PLAIN_KINDS.get(found.pop(), fields_kernel.RAW) if len(found) == 1 else fields_kernel.RAW
    )
    return fields_kernel.NULL | kind


def _keys(reading: Reading) -> fields_kernel.Keys:
    assert reading.sample is not None
    places = {column: k for k, column in enumerate(reading.columns)}
    titles = reading.sample.titles[: reading.sample.width]
    indptr, utf8 = Strings.of(titles)
    return fields_kernel.Keys(
        utf8,
        indptr,
        np.array([places.get(column, -1) for column in range(len(titles))], int),
        np.array([_kinds(reading, column) for column in reading.columns], int),
        bool(reading.takes_new_columns),
        any("." in key for key in wanted_keys(reading)),
    )


def _column(scanned: Scanned, place: int, kinds: int) -> Cells:
    """Return the cells of one column, which are null in a row that was refused."""
    starts, stops = scanned.befores[:, place] + np.int64(1), scanned.stops[:, place].astype(int)
    is_filled = (stops >= 0) & ~scanned.refused
    spans = Spans(scanned.text, starts * is_filled, stops * is_filled)
    if kinds & fields_kernel.RAW:
        spans = spans.with_rows(np.flatnonzero(~is_filled), Spans.spelling(["null"]))
        items = spans.listed(np.array([0, len(starts)]), ",").gathered().text(0)
        return DECODER.decode(f"[{items}]")
    strings = spans.gathered().to_arrow(is_filled)
    typed = {fields_kernel.INTEGER: "int64", fields_kernel.BOOLEAN: "bool"}.get(
        kinds & ~fields_kernel.NULL
    )
    return strings.cast(typed) if typed else strings


def _by_python(source: Source, reading: Reading, blocks: Iterable[Block]) -> Chunk:
    notes = Notes()
    lines = (line for block in blocks for line in chunks.numbered_lines(source, block, notes))
    rows = list(wanted_values(_objects(source, lines, notes), reading, notes))
    return chunks.transposed(rows, reading.columns, source.error, notes)


def _verbatim(block: Block, starts: np.ndarray) -> Array:
    if len(starts) < count_lines(block.text):  # some are empty
        return block.verbatim(block.lines_at(starts))
    edges = np.append(starts, len(block.text)).astype(np.int64)
    return Strings(edges, np.frombuffer(block.text, np.uint8)).to_arrow()


def _scanned(
    source: Source, reading: Reading, keys: fields_kernel.Keys, block: Block
) -> Chunk | None:
    if not (scanned := scanning.json_cells(block.text, keys)):
        return None
    try:
        cells = [_column(scanned, *pair) for pair in enumerate(keys.kinds.tolist())]
    except (ValueError, RecursionError):
        return None
    chunk = Chunk(
        dict(zip(reading.columns, cells, strict=True)),
        lambda: block.lines_at(scanned.starts),
        source.error,
    )
    if not len(refused := np.flatnonzero(scanned.refused)):
        return replace(chunk, verbatim=lambda: _verbatim(block, scanned.starts))
    lines = np.asarray(chunk.lines())[refused]
    careful = _by_python(source, reading, block.single_lines(lines - block.first_line))
    is_row, columns = np.isin(lines, careful.lines()), chunk.columns
    if rows := refused[is_row].tolist():
        columns = {k: chunks.with_values(x, rows, careful.columns[k]) for k, x in columns.items()}
    chunk = replace(chunk, columns=columns, notes=careful.notes)
    return chunk.take(np.delete(np.arange(len(chunk)), refused[~is_row])).within(block)


def _chunk(source: Source, reading: Reading, keys: fields_kernel.Keys, block: Block) -> Chunk:
    scans = len(block.text) >= chunks.SMALL and not any(
        map(_IN_A_LIST.search, wanted_keys(reading))
    )
    chunk = _scanned(source, reading, keys, block) if scans else None
    return _by_python(source, reading, [block]).within(block) if chunk is None else chunk


def _first_objects(source: Source, layout: Layout, request: Request) -> list[Numbered]:
    """Parse the first objects. A few are enough to score texts, if they have all that is wanted: a
    small shard would take longer to sample than to score."""
    source, given = replace(source, start=0), request.given
    texts = given.text_columns or request.remembered.text_columns
    if texts and not (request.labelled or request.remembered.columns or given.label_from_path):
        lines = source.opening(layout).split(b"\n", _FEW_ROWS)[:-1]
        block = Block(b"".join(line + b"\n" for line in lines), 1)
        few = list(_objects(source, enumerate(source.lines(block), 1), Notes()))
        wanted = list(map(str, (*texts, *request.passthrough)))
        if few and all(nested_value(few[0][1], name) not in (None, ABSENT) for name in wanted):
            return few
    head = source.head(layout, lambda line: '"text"' in line and '"label"' in line).lines
    return list(_objects(source, enumerate(head, 1), Notes()))


def open_jsonl(source: Source, layout: Layout, request: Request) -> TableReader:
    keys: list[fields_kernel.Keys] = []

    def tasks(reading: Reading, blocks: Iterator[Block]) -> Iterator[ChunkTask]:
        if reading.sample is not None and not keys:  # blocks may come in many calls
            keys.append(_keys(reading))
        for block in blocks:
            if keys:
                yield functools.partial(_chunk, source, reading, keys[0], block)
            elif block.text.strip():
                raise source.error(block.first_line, "the first rows have no keys to read")

    sample = sample_of(source, _first_objects(source, layout, request), request)
    return TableReader.of_lines(source, replace(layout, format="jsonl"), sample, tasks)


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
