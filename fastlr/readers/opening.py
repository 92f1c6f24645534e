"""Opening files, each with the reader of its format. A new reader is listed here."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.columns import normal
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.parts.records import BYTES_A_COLUMN, Records
from fastlr.readers.chunks import ChunkTask, TableReader
from fastlr.readers.collecting import collect
from fastlr.readers.formats import csv_tsv, jsonl, lines, parquet, svmlight, vw, workbook
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.detection import Counts, detect_format
from fastlr.readers.sniffing.reading import decide
from fastlr.readers.source import Block, Source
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
    width: int = 1  # of a table


@dataclass(frozen=True)
class File:
    source: Source
    description: Description
    parts: Iterator[Part]
    # From a block of whole rows, on any thread. None if the file can only be read in order.
    parse: Callable[[Block, Notes], Iterator[Part]] | None = None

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


def _with_label(parts: Iterator[Part], layout: Layout, label: str) -> Iterator[Part]:
    for part in parts:
        if layout.format in _WITH_BLANK_LINES and isinstance(part, Records):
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
    labelled = functools.partial(_with_label, layout=file.layout, label=source.path_label)
    parse = file.parse
    return File(
        source, description, labelled(file.parts), parse and (lambda *x: labelled(parse(*x)))
    )


def _open(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    names = "encoding", "label_separator", "index_base"
    layout = Layout(**{name: request.setting(name) for name in names})
    kind = "folder" if source.members else request.given.format
    kind = kind or detect_format(source, layout, request)
    if request.given.sheet is not None and kind != "xlsx":
        request.notes.doubt(f"{source.name} reads as {kind}, so --sheet does not apply")
    if kind == "svmlight":
        return _open_svmlight(source, layout, request, part_bytes, threads)
    if kind == "vw":
        return _open_vw(
            source, Layout(kind, encoding=layout.encoding), request, part_bytes, threads
        )
    return _open_table(
        source, _TEXT_READERS[kind](source, layout, request), request, part_bytes, threads
    )


def _open_svmlight(
    source: Source, given: Layout, request: Request, part_bytes: int, threads: int
) -> File:
    layout, counts = svmlight.described(source, given)
    _refuse_columns(source, layout, request)
    wishes = {name: getattr(request, name) for name in ("labelled", "traced", "verbatim")}

    def read(blocks: Iterable[Block], threads: int) -> Iterator[Part]:
        return svmlight.read(source, layout, blocks, counts, threads, **wishes)

    description = Description(layout, "read as svmlight", counts=counts)
    parse = None if counts else lambda block, _: read([block], 1)
    return File(source, description, read(source.blocks(layout, part_bytes), threads), parse)


def _open_vw(
    source: Source, layout: Layout, request: Request, part_bytes: int, threads: int
) -> File:
    _refuse_columns(source, layout, request)
    is_first = bool(request.labelled or source.path_label) and not source.start
    is_first &= request.updates or not request.remembered.format
    opening = vw.first_lines(source, layout) if is_first else b""
    return File(
        source,
        Description(layout, f"read as {layout.content}", first_lines=opening),
        vw.read(source, request, source.blocks(layout, part_bytes), threads),
        lambda block, notes: vw.read(source, replace(request, notes=notes), [block], 1),
    )


def _open_table(
    source: Source, opened: TableReader, request: Request, part_bytes: int, threads: int
) -> File:
    _refuse_columns(source, opened.layout, request)
    reading, sample = decide(opened.sample, opened.layout, request), opened.sample
    if sample is not None and request.added_column in sample.titles:
        problem = f"there is a column {request.added_column!r} already"
        raise InputError(f"{source.name}: {problem}; give --score-column another name")

    def collected(
        tasks: Iterable[ChunkTask], notes: Notes, threads: int, is_passing: bool = False
    ) -> Iterator[Part]:
        work = functools.partial(collect, source, reading, request, is_passing=is_passing)
        for part, own in in_threads(work, tasks, threads):
            notes.update(own)
            if part is not None:
                yield part

    def parts() -> Iterator[Part]:
        room = (request.memory or default_memory()) // _WIDE_PARTS_HELD
        size = max(part_bytes, min(len(reading.fields) * BYTES_A_COLUMN // 2, room))  # as text
        size = size if len(reading.fields) > _FEW_COLUMNS else part_bytes
        yield from collected(opened.tasks(reading, size), request.notes, threads)

    def parse(block: Block, notes: Notes) -> Iterator[Part]:
        assert opened.parse is not None
        return collected(opened.parse(reading, iter([block])), notes, 1, is_passing=True)

    description = Description(reading.layout, reading.account, reading.lists)
    if sample is not None:
        header = sample.names if reading.layout.header else None
        description = replace(description, header=header, width=sample.width)
    description = replace(description, first_line=opened.first_line)
    return File(source, description, parts(), parse if opened.parse else None)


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

    def by_file(self) -> Iterator[Iterator[Any]]:
        progress.expect(self.size, in_bytes=True)
        progress.advance(sum(source.meter[0] for source in self._sources))
        files: Iterator[Iterator[Any]] = map(self._parts, range(len(self._sources)))
        if len(self._sources) > 1 and self._threads > 1:
            files = side_by_side(files, self._threads, self._room)
        return itertools.starmap(self._numbered, enumerate(files))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.by_file())
