"""Opening files, each with the reader of its format. A new reader is listed here."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from fastlr.data.groups import grouped_by
from fastlr.errors import InputError
from fastlr.parts.columns import normal
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.parts.records import BYTES_A_COLUMN, Records
from fastlr.read.chunks import ChunkTask, Parsed, TableReader, Task
from fastlr.read.collecting import collect
from fastlr.read.formats import columnar, csv_tsv, jsonl, lines, svmlight, vw, workbook
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import Counts, detect_format
from fastlr.read.sniffing.reading import decide
from fastlr.read.source import Block, Source
from fastlr.runtime import progress
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import in_threads, side_by_side
from fastlr.settings.layout import IGNORE, Layout

_TEXT_READERS: dict[str, Callable[[Source, Layout, Request], TableReader]] = {
    "csv": csv_tsv.open_table,
    "tsv": csv_tsv.open_table,
    "jsonl": jsonl.open_jsonl,
    "json": jsonl.open_json,
    "parquet": columnar.open_parquet,
    "arrow": columnar.open_arrow,
    "xlsx": workbook.open_workbook,
    "fasttext": lines.open_fasttext,
    "lines": lines.open_lines,
    "folder": lines.open_folder,
}
Item = TypeVar("Item")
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
    folder_keys: Sequence[str] = ()  # those of the request that are no columns of its own


class _Opened(NamedTuple):
    description: Description
    tasks: Iterator[Task]
    parse: Callable[[Block], Iterator[Task]] | None


@dataclass(frozen=True)
class File:
    """An open file. Its rows come once: from its `tasks`, or as its `parts`."""

    source: Source
    description: Description
    tasks: Iterator[Task]
    # From a block of whole rows, on any thread. None if the file can only be read in order.
    parse: Callable[[Block], Iterator[Task]] | None
    notes: Notes
    threads: int

    @property
    def parts(self) -> Iterator[Part]:
        return parts_of(self.tasks, self.notes, self.threads)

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
            hint = f"; --keep {vw.TAG} gives each row's tag" if has_tags and column in kept else ""
            raise InputError(f"{reads}, which has no column {column!r}{hint}")
    if given.all_columns:
        request.notes.doubt(f"{reads}, so --all-columns does not apply")


def parts_of(tasks: Iterable[Task], notes: Notes, threads: int) -> Iterator[Part]:
    for part, own, _ in in_threads(operator.call, tasks, threads):
        notes.update(own)
        if part:
            yield part


def _with_label(task: Task, layout: Layout, label: str) -> Parsed:
    part, notes, _ = task()
    if layout.format in _WITH_BLANK_LINES and isinstance(part, Records):
        part = replace(part.take(~part.are_blank), keys=None)
    return Parsed(part and replace(part, labels=Labels.alike(len(part), label)), notes)


def _with_groups(task: Task, column: str) -> Parsed:
    parsed = task()
    return parsed._replace(part=grouped_by(parsed.part, column)) if parsed.part else parsed


def _changed(opened: _Opened, change: Callable[[Task], Parsed]) -> _Opened:
    def each(tasks: Iterator[Task]) -> Iterator[Task]:
        return (functools.partial(change, task) for task in tasks)

    description, tasks, parse = opened
    return _Opened(description, each(tasks), parse and (lambda block: each(parse(block))))


def _open_as_class(source: Source, label: str, request: Request, *sizes: int) -> _Opened:
    opened = _open(source, replace(request, labelled=False), *sizes)
    account = f"{opened.description.account}; each file's or folder's name is the label"
    layout = replace(opened.description.layout, label_from_path=True, label_separator=None)
    own = replace(opened.description, layout=layout, account=account, lists=False)
    labelled = functools.partial(_with_label, layout=own.layout, label=label)
    return _changed(opened._replace(description=own), labelled)


def open_file(source: Source, request: Request, part_bytes: int, threads: int) -> File:
    """Look at the start of the file. The rest is read as its rows are asked for."""
    source = replace(source, skips_bad_rows=True) if request.given.skip_bad_rows else source
    if source.path_label is None:
        opened = _open(source, request, part_bytes, threads)
    else:
        opened = _open_as_class(source, source.path_label, request, part_bytes, threads)
    if (column := request.given.group_column) is not None:
        layout = replace(opened.description.layout, group_column=column)
        opened = opened._replace(description=replace(opened.description, layout=layout))
        opened = _changed(opened, functools.partial(_with_groups, column=column))
    return File(source, *opened, request.notes, threads)


def _open(source: Source, request: Request, part_bytes: int, threads: int) -> _Opened:
    names = "encoding", "label_separator", "index_base"
    layout = Layout(**{name: request.setting(name) for name in names})
    kind = "folder" if source.members else request.given.format
    kind = kind or detect_format(source, layout, request)
    if request.given.sheet is not None and kind != "xlsx":
        request.notes.doubt(f"{source.name} reads as {kind}, so --sheet does not apply")
    if kind == "svmlight":
        return _open_svmlight(source, layout, request, part_bytes, threads)
    if kind == "vw":
        return _open_vw(source, Layout(kind, encoding=layout.encoding), request, part_bytes)
    return _open_table(source, _TEXT_READERS[kind](source, layout, request), request, part_bytes)


def _open_svmlight(
    source: Source, given: Layout, request: Request, part_bytes: int, threads: int
) -> _Opened:
    layout, counts = svmlight.described(source, given)
    _refuse_columns(source, layout, request)
    tasks = functools.partial(svmlight.tasks, source, layout, request)
    return _Opened(
        Description(layout, "read as svmlight", counts=counts),
        tasks(source.blocks(layout, part_bytes), counts, threads),
        None if counts else lambda block: tasks([block], None, 1),
    )


def _open_vw(source: Source, layout: Layout, request: Request, part_bytes: int) -> _Opened:
    _refuse_columns(source, layout, request)
    is_first = bool(request.labelled or source.path_label) and not source.start
    is_first &= request.updates or not request.remembered.format
    opening = vw.first_lines(source, layout) if is_first else b""
    return _Opened(
        Description(layout, f"read as {layout.content}", first_lines=opening),
        vw.tasks(source, request, source.blocks(layout, part_bytes)),
        lambda block: vw.tasks(source, request, [block]),
    )


def _open_table(source: Source, opened: TableReader, request: Request, part_bytes: int) -> _Opened:
    _refuse_columns(source, opened.layout, request)
    reading, sample = decide(opened.sample, opened.layout, request), opened.sample
    if sample is not None and request.added_column in sample.titles:
        problem = f"there is a column {request.added_column!r} already"
        raise InputError(f"{source.name}: {problem}; give --score-column another name")

    def collected(tasks: Iterable[ChunkTask]) -> Iterator[Task]:
        return (functools.partial(collect, source, reading, request, task) for task in tasks)

    if len(reading.fields) > _FEW_COLUMNS:
        room = (request.memory or default_memory()) // _WIDE_PARTS_HELD
        part_bytes = max(
            part_bytes, min(len(reading.fields) * BYTES_A_COLUMN // 2, room)
        )  # as text

    description = Description(reading.layout, reading.account, reading.lists)
    if sample is not None:
        header = sample.names if reading.layout.header else None
        own = set(map(normal, sample.titles[: sample.width]))
        keys = [key for key in request.folder_keys if normal(key) not in own]
        description = replace(description, header=header, width=sample.width, folder_keys=keys)
    parse = opened.parse
    return _Opened(
        replace(description, first_line=opened.first_line),
        collected(opened.tasks(reading, part_bytes)),
        parse and (lambda block: collected(parse(reading, iter([block])))),
    )


def _form(file: Description) -> tuple[Any, ...]:
    """Return what files must share if their rows are to stand in one."""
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


def _is_empty(source: Source) -> bool:
    return source.is_blank or columnar.has_no_columns(source)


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
        self.first_file = open_file(self._sources[0], *self._reading(0))
        self._tell(0)
        self.first: Description = self.first_file.description
        self.size = sum(self._sizes)

    @staticmethod
    def filled(sources: Sequence[Source]) -> Sequence[Source]:
        return [source for source in sources if not _is_empty(source)] or sources[:1]

    def _reading(self, k: int) -> tuple[Request, int, int]:
        """Return how file k is read. It gets its share of the threads."""
        share = self._sizes[k] / (sum(self._sizes[k : k + self._threads]) or 1)
        threads = max(math.ceil(self._threads * share), 1)
        return replace(self._request, notes=self._notes[k]), self._part_bytes, threads

    def _tell(self, k: int) -> None:
        self._request.notes.update(self._notes[k])
        self._notes[k].clear()

    def each(self, items_of: Callable[[File], Iterator[Item]]) -> Iterator[Item]:
        """Yield the items of one file after another."""

        def items(k: int) -> Iterator[Item]:
            opened = (
                _open_like(self.first, self._sources[k], *self._reading(k))
                if k
                else self.first_file
            )
            yield from items_of(opened)

        progress.expect(self.size, in_bytes=True)
        progress.advance(sum(source.meter[0] for source in self._sources))
        files: Iterator[Iterator[Item]] = map(items, range(len(self._sources)))
        if len(self._sources) > 1 and self._threads > 1:
            files = side_by_side(files, self._threads, self._room)
        for k, own in enumerate(files):
            yield from own
            self._tell(k)

    def __iter__(self) -> Iterator[Any]:
        rows = 0
        for part in self.each(lambda file: file.parts):
            yield replace(part, first_row=rows)
            rows += len(part)
