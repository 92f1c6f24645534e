"""Opening files, each with the reader of its format. A new reader is listed here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastlr.errors import InputError
from fastlr.parts.part import Part
from fastlr.readers.collecting import collect
from fastlr.readers.formats import jsonl, lines, parquet, svmlight, table
from fastlr.readers.request import Opened, Request, peek
from fastlr.readers.sniffing.counts import Counts
from fastlr.readers.sniffing.detection import detect_format
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

_TEXT_READERS: dict[str, Callable[[Source, Layout, Request], Opened]] = {
    "csv": table.open_table,
    "tsv": table.open_table,
    "jsonl": jsonl.open_jsonl,
    "parquet": parquet.open_parquet,
    "fasttext": lines.open_fasttext,
    "lines": lines.open_lines,
}
SPLITTABLE = ("svmlight", "jsonl", "fasttext")  # any line break ends a row


@dataclass(frozen=True)
class File:
    source: Source
    layout: Layout
    lists: bool
    parts: Iterator[Part]
    counts: Counts | None = None  # from the first line of svmlight


def open_file(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    """Looks at the start of the file. The rest is read as `parts` is consumed."""
    settings = {
        name: request.setting(name) for name in ("encoding", "label_separator", "index_base")
    }
    layout = Layout(**settings)
    kind = request.given.format or detect_format(source, layout, request)
    if request.carried and kind in ("svmlight", "fasttext"):
        raise InputError(
            f"{source.name} reads as {kind}, which has no column {request.carried[0]!r}"
        )
    if kind == "svmlight":
        layout, counts = svmlight.described(source, layout)
        return File(
            source, layout, False, svmlight.read(source, layout, part_bytes, threads), counts
        )
    opened = _TEXT_READERS[kind](source, layout, request)
    lists = opened.lists or bool(layout.label_separator)
    return File(source, opened.layout, lists, collect(source, opened, request, part_bytes))


def open_files(
    sources: Sequence[Source], request: Request, part_bytes: int, threads: int
) -> Iterator[File]:
    """Files of one kind, text or svmlight. Empty ones have no kind, and are passed over."""
    first = None
    filled = [source for source in sources if not source.is_blank]
    for source in filled or sources[:1]:
        file = open_file(source, request, part_bytes, threads)
        first = first or file
        if file.layout.is_text != first.layout.is_text:
            raise InputError(f"{source.name}: text and svmlight files cannot be read together")
        if request.remembered.format is None and first.layout.is_text:
            request = replace(request, remembered=first.layout)
        yield file


class Files:
    """The parts of several files, one after another."""

    def __init__(
        self, sources: Sequence[Source], request: Request, part_bytes: int, threads: int
    ) -> None:
        (self.first,), self._files = peek(open_files(sources, request, part_bytes, threads), 1)

    def __iter__(self) -> Iterator[Any]:
        rows = 0
        for file in self._files:
            for part in file.parts:
                yield replace(part, first_row=rows)
                rows += len(part)
