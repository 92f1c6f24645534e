"""JSON: an array of objects, or objects one after another, on any number of lines."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from fastlr.readers import tables
from fastlr.readers.formats import objects
from fastlr.readers.formats.objects import Numbered
from fastlr.readers.request import Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.source import SAMPLED_ROWS, Source
from fastlr.readers.tables import Table, Task
from fastlr.spec import limits
from fastlr.spec.layout import Layout

_CHUNK_BYTES = 1 << 20
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def _texts(source: Source, layout: Layout) -> Iterator[str]:
    line = 1
    try:
        for text in codecs.iterdecode(source.chunks(layout, _CHUNK_BYTES), "utf-8"):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise source.not_utf8(line, error) from error


def _objects(source: Source, layout: Layout) -> Iterator[Numbered]:
    """One at a time, so that the array is never held whole."""
    texts, text, at, line, depth = _texts(source, layout), "", 0, 1, 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, at)
        assert gap is not None
        at, line = gap.end(), line + gap[0].count("\n")
        depth += gap[0].count("[") - gap[0].count("]")
        if text[at : at + 1] not in "{":
            raise source.error(line, "this is not an object; the array must have one for each row")
        try:
            row, end = objects.DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The object may only be cut. Doubling what is held keeps the retries linear.
            held, fault = [text[at:]], getattr(error, "pos", at) - at
            while sum(map(len, held)) <= 2 * len(held[0]) and (more := next(texts, "")):
                held.append(more)
            if len(held) == 1 and not (held[0] or depth):
                return
            if len(held) == 1 or len(held[0]) > limits.LONGEST_LINE:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or long"
                problem = f"this JSON is cut or damaged ({cause}); mend it, or save it again"
                raise source.error(line + held[0].count("\n", 0, fault), problem) from error
            text, at = "".join(held), 0
        else:
            yield line, row
            at, line = end, line + text.count("\n", at, end)


def open_json(source: Source, layout: Layout, request: Request) -> Table:
    head, rows = tables.peek(_objects(source, layout), SAMPLED_ROWS)

    def tasks(reading: Reading, size: int) -> Iterator[Task]:
        if reading.sample is not None:
            for run in tables.in_runs(objects.wanted_values(rows, reading), size):
                yield tables.done(tables.transposed(run, reading.columns, source.error))

    return Table(replace(layout, format="json"), objects.sample_of(source, head, request), tasks)
