"""Opening files, each with the reader of its format. A new reader is listed here."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.columns import normal
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.parts.records import BYTES_A_COLUMN, Records
from fastlr.readers.chunks import TableReader
from fastlr.readers.collecting import collect
from fastlr.readers.formats import csv_tsv, jsonl, lines, parquet, svmlight, vw, workbook
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.detection import Counts, detect_format
from fastlr.readers.sniffing.reading import decide
from fastlr.readers.source import Source
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import in_threads, side_by_side
from fastlr.spec.layout import IGNORE, Layout

_TEXT_READERS: dict[str, Callable[[Source, Layout, Request], TableReader]] = {
    "csv": csv_tsv.open_table,
    "tsv": csv_tsv.open_table,
    "jsonl": jsonl.open_jsonl,
    "json": jsonl.open_json,
    "parquet": parquet.open_parquet,
    "xlsx": workbook.open_workbook,
    "fasttext": lines.open_fasttext,
    "lines": lines.open_lines,
    "folder": lines.open_folder,
}
SPLITTABLE = ("svmlight", "vw", "jsonl", "fasttext")  # any line break ends a row
_FEW_COLUMNS, _WIDE_PARTS_HELD = 64, 64
_WITH_BLANK_LINES = ("csv", "tsv", "xlsx", "fasttext", "lines")  # which are rows only to predict
_WITHOUT_COLUMNS = ("svmlight", "vw", "fasttext", "lines", "folder")


@dataclass(frozen=True)
class Description:
    """How a file is read."""

    layout: Layout
    account: str  # in words, with the reasons
    lists: bool = False  # whether its labels are lists, even of one
    counts: Counts | None = None  # from the first line of svmlight
    first_lines: bytes = b""  # of Vowpal Wabbit's format, in training
    header: Sequence[str] | None = None  # the names of a table's columns, if a line has them
    first_line: int = 1  # of its rows


@dataclass(frozen=True)
class File:
    source: Source
    description: Description
    parts: Iterator[Part]

    @property
    def layout(self) -> Layout:
        return self.description.layout


def _refuse_columns(source: Source, layout: Layout, request: Request) -> None:
    if layout.format not in _WITHOUT_COLUMNS or source.is_blank:
        return
    given, reads = request.given, f"{source.name} reads as {layout.format}"
    named = [name for name, kind in request.setting("columns") or () if kind != IGNORE]
    has_tags = layout.format == "vw"
    kept = [name for name in request.passthrough if not (has_tags and normal(name) == vw.TAG)]
    for column in *kept, *named, given.weight_column:
        if column is not None:
            hint = f"; --keep {vw.TAG} gives each row's tag" * (has_tags and column in kept)
            raise InputError(f"{reads}, which has no column {column!r}{hint}")
    if given.all_columns:
        request.notes.doubt(f"{reads}, so --all-columns does not apply")


def _with_label(file: File, label: str) -> Iterator[Part]:
    for part in file.parts:
        if file.layout.format in _WITH_BLANK_LINES and isinstance(part, Records):
            part = replace(part.take(~part.are_blank), keys=None)
        if len(part):
            yield replace(part, labels=Labels(np.zeros(len(part), np.int32), [label]))


def open_file(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    """Looks at the start of the file. The rest is read as `parts` is consumed."""
    if source.path_label is None:
        return _open(source, request, part_bytes, threads)
    file = _open(source, replace(request, labelled=False), part_bytes, threads)
    account = f"{file.description.account}; each file's or folder's name is the label"
    description = replace(file.description, account=account, lists=False)
    return File(file.source, description, _with_label(file, source.path_label))


def _open(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    names = "encoding", "label_separator", "index_base"
    layout = Layout(**{name: request.setting(name) for name in names})
    kind = "folder" if source.members else request.given.format
    kind = kind or detect_format(source, layout, request)
    if source.scatters and kind != "parquet":
        has_lines = kind in (*SPLITTABLE, "csv", "tsv", "lines") and layout.is_utf8
        is_plain = has_lines and not (source.pipe or source.is_compressed)
        source = replace(source, scatters=is_plain and b"\n" in source.opening(layout))
    if request.given.sheet is not None and kind != "xlsx":
        request.notes.doubt(f"{source.name} reads as {kind}, so --sheet does not apply")
    if kind == "svmlight":
        layout, counts = svmlight.described(source, layout)
        _refuse_columns(source, layout, request)
        wishes = {name: getattr(request, name) for name in ("labelled", "traced", "verbatim")}
        batches = svmlight.read(source, layout, part_bytes, threads, **wishes)
        return File(source, Description(layout, "read as svmlight", counts=counts), batches)
    if kind == "vw":
        layout = Layout(kind, encoding=layout.encoding)
        _refuse_columns(source, layout, request)
        is_first = bool(request.labelled or source.path_label) and not source.start
        is_first &= request.updates or not request.remembered.format
        opening = vw.first_lines(source, layout) if is_first else b""
        description = Description(layout, f"read as {layout.content}", first_lines=opening)
        return File(source, description, vw.read(source, layout, request, part_bytes, threads))
    opened = _TEXT_READERS[kind](source, layout, request)
    _refuse_columns(source, opened.layout, request)
    reading = decide(opened.sample, opened.layout, request)
    if opened.sample is not None and request.added_column in opened.sample.titles:
        problem = f"there is a column {request.added_column!r} already"
        raise InputError(f"{source.name}: {problem}; give --score-column another name")

    def parts() -> Iterator[Part]:
        work = functools.partial(collect, source, reading, request)
        room = (request.memory or default_memory()) // _WIDE_PARTS_HELD
        size = max(part_bytes, min(len(reading.fields) * BYTES_A_COLUMN // 2, room))  # as text
        size = size if len(reading.fields) > _FEW_COLUMNS else part_bytes
        for part, notes in in_threads(work, opened.tasks(reading, size), threads):
            request.notes.update(notes)
            if part is not None:
                yield part

    description = Description(reading.layout, reading.account, reading.lists)
    if reading.layout.header and opened.sample is not None:
        description = replace(description, header=opened.sample.names, first_line=opened.first_line)
    return File(source, description, parts())


def _form(file: Description) -> tuple[Any, ...]:
    """What files must share if their rows are to stand in one."""
    header = [normal(name) for name in file.header or ()]
    return file.layout.format, file.layout.delimiter, header


def _open_like(
    like: Description, source: Source, request: Request, part_bytes: int, threads: int
) -> File:
    """Open a later file, which must have the kind of content that the first has."""
    first = like.layout
    if request.remembered.format is None and first.format != "svmlight":
        request = replace(request, remembered=first)
    request = replace(request, updates=False)
    file = open_file(source, request, part_bytes, threads)
    if file.layout.content != first.content:
        both = " and ".join(sorted([first.content, file.layout.content], reverse=True))
        raise InputError(f"{source.name}: {both} cannot be read together")
    if request.verbatim and _form(file.description) != _form(like):
        raise InputError(
            f"{source.name} has another format or other columns than the first file, so their rows "
            "cannot be copied into one; -o FOLDER/ writes a file for each"
        )
    return file


def open_files(sources: Sequence[Source], request: Request, part_bytes: int) -> Iterator[File]:
    """Open the files one by one. Empty ones are passed over."""
    source, *later = Files.filled(sources)
    yield (first := open_file(source, request, part_bytes, 1))
    yield from (_open_like(first.description, source, request, part_bytes, 1) for source in later)


class Files:
    """The parts of several files, in order. Later files are read beside the current one, up to
    `ahead` bytes of them in all, since one thread has to decompress each."""

    def __init__(
        self,
        sources: Sequence[Source],
        request: Request,
        part_bytes: int,
        threads: int,
        ahead: int = 0,
    ) -> None:
        self._sources, self._request, self._part_bytes = (
            [replace(x, meter=[0]) for x in self.filled(sources)],
            request,
            part_bytes,
        )
        self._sizes = [source.size for source in self._sources]
        self._threads, self._room = threads, max(ahead // (threads * part_bytes), 1)
        self._notes = [Notes() for _ in self._sources]  # threads cannot share one counter
        self._first = open_file(self._sources[0], *self._reading(0))
        self._tell(0)
        self.first: Description = self._first.description
        self.first_source = self._first.source
        self.size = sum(self._sizes)
        self._rows = 0

    @staticmethod
    def filled(sources: Sequence[Source]) -> Sequence[Source]:
        return [source for source in sources if not source.is_blank] or sources[:1]

    def _reading(self, k: int) -> tuple[Request, int, int]:
        """How file k is read. It gets its share of the threads."""
        share = self._sizes[k] / (sum(self._sizes[k : k + self._threads]) or 1)
        threads = max(math.ceil(self._threads * share), 1)
        return replace(self._request, notes=self._notes[k]), self._part_bytes, threads

    def _tell(self, k: int) -> None:
        self._request.notes.update(self._notes[k])
        self._notes[k].clear()

    def _parts(self, k: int) -> Iterator[Any]:
        if k == 0:
            yield from self._first.parts
        else:
            yield from _open_like(self.first, self._sources[k], *self._reading(k)).parts

    def _numbered(self, k: int, parts: Iterator[Any]) -> Iterator[Any]:
        for part in parts:
            yield replace(part, first_row=self._rows)
            self._rows += len(part)
        self._tell(k)

    def show_progress(self) -> None:
        """Start the pass, or go on with it in another stage."""
        progress.expect(self.size, in_bytes=True)
        progress.advance(sum(source.meter[0] for source in self._sources))

    def by_file(self) -> Iterator[Iterator[Any]]:
        self.show_progress()
        files: Iterator[Iterator[Any]] = map(self._parts, range(len(self._sources)))
        if len(self._sources) > 1 and self._threads > 1:
            files = side_by_side(files, self._threads, self._room)
        return itertools.starmap(self._numbered, enumerate(files))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.by_file())
