"""From the cells that a reader of text yields to parts of named columns."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastlr.parts.labels import Labels
from fastlr.parts.records import Records
from fastlr.readers.request import Opened, Request
from fastlr.readers.source import Source

_BYTES_A_ROW = 64  # beside its text, so that empty texts fill a part too


def _typed_label(value: Any) -> Any:
    """Integers stay integers; any other label is a string with no outer spaces."""
    if isinstance(value, list):
        return [label for label in map(_typed_label, value) if label is not None]
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, int) else str(value).strip() or None


def _labels(labels: list[Any]) -> Labels:
    if any(isinstance(label, list) for label in labels):
        return Labels.from_lists([x if isinstance(x, list) else [x] for x in labels])
    return Labels.of(labels)


def _part(labels: list[Any], cells: Sequence[Any], request: Request) -> Records:
    """`cells` are those of one row after another."""
    step = 2 + len(request.carried)
    texts, *others = (cells[k::step] for k in range(1, step))
    carried = dict(zip(request.carried, others, strict=True))
    return Records.of(texts, _labels(labels) if request.labelled else None, carried)


def collect(source: Source, opened: Opened, request: Request, part_bytes: int) -> Iterator[Records]:
    separator = opened.layout.label_separator
    labels: list[Any] = []
    cells: list[Any] = []
    size = 0
    for row in opened.cells:
        if request.labelled:
            label = row[0]
            if separator and isinstance(label, str):
                label = label.split(separator) if label.strip() else None
            if (label := _typed_label(label)) is None:
                request.notes["skipped {} rows with no label in " + source.name] += 1
                continue
            labels.append(label)
        cells += row
        size += len(row[1]) + _BYTES_A_ROW
        if size >= part_bytes:
            yield _part(labels, cells, request)
            labels, cells, size = [], [], 0
    if cells:
        yield _part(labels, cells, request)
