"""Telling a file's format from its content, and reading it. A new reader is listed here."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastlr.errors import InputError
from fastlr.parts.batch import Part
from fastlr.readers.formats import lines, objects, svmlight, table
from fastlr.readers.request import Opened, Request
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

_TEXT_READERS: dict[str, Callable[[Source, Layout, Request], Opened]] = {
    "csv": table.open_table,
    "tsv": table.open_table,
    "jsonl": objects.open_jsonl,
    "parquet": objects.open_parquet,
    "fasttext": lines.open_fasttext,
    "lines": lines.open_lines,
}
SPLITTABLE = ("svmlight", "jsonl", "fasttext")  # any line break ends a row

_SNIFFED_BYTES = 1 << 16
_SVMLIGHT_ROW = re.compile(
    r"\s*([-+.\deE]+(,\s*[-+.\deE]+)*\s+)?((qid|-?\d+):\S*\s*)+", re.IGNORECASE
)
_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_LABEL_ALONE = re.compile(r"\s*[-+]?[.\d][-+.\deE]*\s*")


def _detect(source: Source, layout: Layout, request: Request) -> str:
    if source.magic.startswith(b"PAR1"):
        return "parquet"
    if source.magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{source.name} is a workbook or a zip file; save or unpack it as CSV")
    if request.remembered.format == "svmlight":
        return "svmlight"
    block = next(source.blocks(layout, _SNIFFED_BYTES), None)
    text = block.text.decode(errors="replace") if block else ""
    if "\0" in text[:4]:
        raise source.error(1, "this is not UTF-8; name the file's encoding with --encoding")
    head = [line[:2000] for line in text.splitlines() if line.strip()][:50]
    if not head:
        return "fasttext" if request.labelled else "lines"  # either way, no rows
    if _JSON.match(head[0]) or sum(1 for line in head if _JSON.match(line)) * 2 > len(head):
        return "jsonl"
    if sum(1 for line in head if lines.LABEL.search(line)) * 2 >= len(head):
        return "fasttext"
    rows = [row for line in head if (row := line.partition("#")[0].strip())]
    rows = [row for row in rows if not _LABEL_ALONE.fullmatch(row)]
    matches = sum(1 for row in rows if _SVMLIGHT_ROW.fullmatch(" ".join(row.split()[:6])))
    return "svmlight" if matches and matches * 2 >= len(rows) else "csv"


@dataclass(frozen=True)
class File:
    source: Source
    layout: Layout
    lists: bool
    parts: Iterator[Part]

    @property
    def is_text(self) -> bool:
        return self.layout.format != "svmlight"


def open_file(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    """Looks at the start of the file. The rest is read as `parts` is consumed."""
    settings = {
        name: request.setting(name) for name in ("encoding", "label_separator", "index_base")
    }
    layout = Layout(**settings)
    kind = request.given.format or _detect(source, layout, request)
    if kind == "svmlight":
        batches = svmlight.read(source, layout, part_bytes, threads)
        return File(source, replace(layout, format=kind), False, batches)
    opened = _TEXT_READERS[kind](source, layout, request)
    lists = opened.lists or bool(layout.label_separator)
    return File(source, opened.layout, lists, request.parts(source, opened, request, part_bytes))


def open_files(
    sources: Sequence[Source], request: Request, part_bytes: int, threads: int
) -> Iterator[File]:
    """Files of one kind, text or svmlight. Empty ones have no kind, and are passed over."""
    first = None
    filled = [source for source in sources if not source.is_blank]
    for source in filled or sources[:1]:
        file = open_file(source, request, part_bytes, threads)
        first = first or file
        if file.is_text != first.is_text:
            raise InputError(f"{source.name}: text and svmlight files cannot be read together")
        if request.remembered.format is None and first.is_text:
            request = replace(request, remembered=first.layout)
        yield file


class Files:
    """The parts of several files, one after another."""

    def __init__(
        self, sources: Sequence[Source], request: Request, part_bytes: int, threads: int
    ) -> None:
        (self.first,), self._files = request.peek(
            open_files(sources, request, part_bytes, threads), 1
        )

    def __iter__(self) -> Iterator[Any]:
        rows = 0
        for file in self._files:
            for part in file.parts:
                yield replace(part, first_row=rows)
                rows += len(part)
