"""One text a line: plain, or with fastText's `__label__` words."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fastlr.errors import InputError
from fastlr.readers.request import Opened, Record, Request
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

LABEL = re.compile(r"(?<!\S)__label__(\S*)\s*", re.IGNORECASE)


def _fasttext_records(source: Source, layout: Layout, request: Request) -> Iterator[Record]:
    for line in source.lines(layout):
        if request.labelled and not line.strip():
            continue
        pieces = LABEL.split(line.rstrip("\r\n"))
        labels = list(dict.fromkeys(label for label in pieces[1::2] if label))
        yield labels if len(labels) > 1 else next(iter(labels), None), "".join(pieces[::2])


def open_fasttext(source: Source, layout: Layout, request: Request) -> Opened:
    return Opened(replace(layout, format="fasttext"), _fasttext_records(source, layout, request))


def open_lines(source: Source, layout: Layout, request: Request) -> Opened:
    if request.labelled:
        raise InputError(f"{source.name}: plain lines have no labels; only predict reads them")
    records = ((None, line.rstrip("\r\n")) for line in source.lines(layout))
    return Opened(replace(layout, format="lines"), records)
