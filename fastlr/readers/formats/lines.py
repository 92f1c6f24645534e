"""One text a line: plain, or with fastText's `__label__` words."""

from collections.abc import Iterator
from dataclasses import replace

from fastlr.errors import InputError
from fastlr.readers.request import Cells, Opened, Request
from fastlr.readers.sniffing.detection import FASTTEXT_LABEL
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout


def _fasttext_cells(source: Source, layout: Layout, request: Request) -> Iterator[Cells]:
    for line in source.lines(layout):
        if request.labelled and not line.strip():
            continue
        pieces = FASTTEXT_LABEL.split(line.rstrip("\r\n"))
        labels = list(dict.fromkeys(label for label in pieces[1::2] if label))
        yield labels if len(labels) > 1 else next(iter(labels), None), "".join(pieces[::2])


def open_fasttext(source: Source, layout: Layout, request: Request) -> Opened:
    return Opened(replace(layout, format="fasttext"), _fasttext_cells(source, layout, request))


def open_lines(source: Source, layout: Layout, request: Request) -> Opened:
    if request.labelled:
        raise InputError(f"{source.name}: plain lines have no labels; only predict reads them")
    if request.carried:
        raise InputError(f"{source.name}: plain lines have no column {request.carried[0]!r}")
    cells = ((None, line.rstrip("\r\n")) for line in source.lines(layout))
    return Opened(replace(layout, format="lines"), cells)
