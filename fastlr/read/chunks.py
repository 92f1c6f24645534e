"""What the reader of a text format gives: a sample to decide on, and then chunks of columns."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastlr.errors import BadRow, InputError
from fastlr.parts.batch import Batch
from fastlr.parts.columns import arrow_array
from fastlr.parts.part import Part
from fastlr.read.request import Notes
from fastlr.read.sniffing.reading import Reading
from fastlr.read.sniffing.sample import Sample
from fastlr.read.source import NOT_UTF8, Block, Source
from fastlr.settings.layout import Layout

Result = TypeVar("Result")
Cells = Any  # an Arrow array, or a list of Python values
Refusal = Callable[[int, str], InputError]  # from a row of a chunk and its problem

SMALL = 1 << 14  # bytes that Python parses in less time than a scanner takes to load
_BYTES_A_ROW = 64  # beside its text, so that empty texts fill a chunk too


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file, by column. Its functions must not refer to it: the cycle would keep its
    block past any memory budget."""

    columns: Mapping[int, Cells]  # those that the `Reading` names
    lines: Callable[[], Sequence[int] | np.ndarray]  # where each row starts
    error: Callable[[int, str], InputError]  # from a line and its problem
    notes: Notes = field(default_factory=Notes)
    verbatim: Callable[[], Any] | None = None  # see `passthrough.VERBATIM`

    def within(self, block: Block) -> "Chunk":
        """Return the same rows, each of which is one line of `block`."""
        lines = self.lines
        return replace(self, verbatim=lambda: block.verbatim(lines()))

    def refusal(self, row: int, problem: str) -> BadRow:
        line = int(self.lines()[row])
        return BadRow(str(self.error(line, problem)), problem, line, row)

    def take(self, rows: np.ndarray) -> "Chunk":
        def taken(cells: Cells) -> Cells:
            is_list = isinstance(cells, list)
            return [cells[k] for k in rows.tolist()] if is_list else cells.take(arrow_array(rows))

        lines, verbatim = self.lines, self.verbatim
        return replace(
            self,
            columns={column: taken(cells) for column, cells in self.columns.items()},
            lines=lambda: np.asarray(lines())[rows],
            verbatim=verbatim and (lambda: taken(verbatim())),
        )

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


class Parsed(NamedTuple):
    """What a block of a file gives."""

    part: Part | None  # None if it has no rows
    notes: Notes
    skipped: np.ndarray | None = None  # if it has bad rows, a mask of them among all its rows


Task = Callable[[], Parsed]  # any thread may run it, and a `ChunkTask` too
ChunkTask = Callable[[], Chunk]
Parse = Callable[[Reading, Iterator[Block]], Iterable[ChunkTask]]


@dataclass(frozen=True)
class TableReader:
    layout: Layout  # with its format and shape
    sample: Sample | None  # None if column 0 is the label and column 1 the text
    tasks: Callable[[Reading, int], Iterable[ChunkTask]]  # for chunks of about so many bytes
    first_line: int = 1  # of the rows, below any title and header
    parse: Parse | None = None  # for a format of lines, whose blocks may come from anywhere

    @staticmethod
    def of_lines(
        source: Source, layout: Layout, sample: Sample | None, parse: Parse, first_line: int = 1
    ) -> "TableReader":
        def tasks(reading: Reading, size: int) -> Iterable[ChunkTask]:
            return parse(reading, (x.from_line(first_line) for x in source.blocks(layout, size)))

        return TableReader(layout, sample, tasks, first_line, parse)


def done(result: Result) -> Callable[[], Result]:
    """Return a task that has nothing left to do."""
    return lambda: result


def numbered_lines(source: Source, block: Block, notes: Notes) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(source.lines(block), block.first_line):
        if source.is_garbled(line):
            notes.skip(source, source.error(number, NOT_UTF8))
        else:
            yield number, line


def parsed_lines(source: Source, block: Block, parse: Callable[[Block, Notes], Batch]) -> Parsed:
    """Run a parser of lines that stops at the first bad one. What follows that is halved, so that
    many bad lines take no quadratic time."""
    notes, batches, skipped = Notes(), list[Batch](), list[bool]()
    left: list[Block | BadRow] = [block]  # the next one last
    while left:
        if isinstance(own := left.pop(), BadRow):
            notes.skip(source, own)
            skipped.append(True)
            continue
        try:
            batches.append(parse(own, notes))
            skipped += [False] * len(batches[-1])
        except BadRow as error:
            if not source.skips_bad_rows:
                raise
            edges, bad = own.line_edges(), error.line - own.first_line
            middle, end = (bad + len(edges)) // 2, len(edges) - 1
            left += own.run(edges, middle, end), own.run(edges, bad + 1, middle)
            left += error.with_traceback(None), own.run(edges, 0, bad)
    batch = replace(Batch.concatenate(batches), keys=None)
    return Parsed(batch, notes, np.array(skipped) if notes.bad_rows else None)


def whole(column: Any) -> Any:
    """Return one array from a chunked one, with no copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def transposed(
    rows: Sequence[tuple[int, Sequence[Any]]],
    columns: Sequence[int],
    error: Callable[[int, str], InputError],
    notes: Notes | None = None,
) -> Chunk:
    """Make a chunk from rows, each a line number and a cell for each of the `columns`."""
    lines = [line for line, _ in rows]
    cells = {column: [row[k] for _, row in rows] for k, column in enumerate(columns)}
    return Chunk(cells, lambda: lines, error, notes or Notes())


def with_values(cells: Cells, rows: Sequence[int], values: Sequence[object]) -> list[Any]:
    """Return the cells as a list, with other `values` in these rows."""
    cells = cells if isinstance(cells, list) else cells.to_pylist()
    for row, value in zip(rows, values, strict=True):
        cells[row] = value
    return cells


def in_runs(
    rows: Iterable[tuple[int, Sequence[Any]]], size: int
) -> Iterator[list[tuple[int, Sequence[Any]]]]:
    """Group the rows into runs of about `size` characters."""
    run, filled = [], 0
    for row in rows:
        run.append(row)
        filled += _BYTES_A_ROW + sum(len(cell) for cell in row[1] if isinstance(cell, str))
        if filled >= size:
            yield run
            run, filled = [], 0
    if run:
        yield run


def peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """Return the first `count` items, and all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)
