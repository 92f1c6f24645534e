"""CSV and TSV. Arrow parses each block of lines that is plainly well formed. It would let a stray
quote swallow rows and cannot name a line, so any other block goes to `delimited`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.kernels import scanning
from fastlr.parts.columns import Strings, arrow_scalar
from fastlr.readers import delimited, tables
from fastlr.readers.delimited import Dialect, Row
from fastlr.readers.formats import grid, lines
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.shape import find_shape
from fastlr.readers.source import Block, Source, count_lines
from fastlr.readers.tables import Chunk, Table, Task
from fastlr.spec.layout import Layout

_SPACE = ord(" ")


@dataclass(frozen=True)
class _Plain:
    """Whole rows, in which each quoted field is closed where it ends."""

    block: Block
    size: int  # of its text that they take
    quoted_spaces: int = 0  # fields that start with a quote and a space


def _plain_rows(block: Block, dialect: Dialect) -> _Plain | None:
    text, (delimiter, quote, escape) = block.text, dialect
    if len(text) < tables.SMALL or not "".join(dialect).isascii():
        return None
    if escape and escape.encode() in text:
        return None
    if not quote or quote.encode() not in text:
        return _Plain(block, len(text))
    views = np.frombuffer(text, np.uint8), np.frombuffer(text, np.uint64, len(text) // 8)
    size, quoted_spaces = scanning.survey(*views, ord(delimiter), ord(quote))
    return _Plain(block, size, quoted_spaces) if size > 0 else None


@dataclass(frozen=True)
class _Parser:
    source: Source
    reading: Reading
    dialect: Dialect

    def _chunk(self, rows: Iterator[Row]) -> Chunk:
        cells = list(grid.wanted_cells(self.source, rows, self.reading, notes := Notes()))
        return tables.transposed(cells, self.reading.columns, self.source.error, notes)

    def _by_python(self, plain: _Plain) -> Chunk:
        block = plain.block._replace(text=plain.block.text[: plain.size])
        found = delimited.rows(
            self.source, self.source.lines(block), block.first_line, self.dialect
        )
        return self._chunk(found)

    def _parsed(self, plain: _Plain, width: int, columns: list[int]) -> dict[int, Any]:
        import pyarrow as pa
        from pyarrow import csv

        names = list(map(str, columns))
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(plain.block.text)[: plain.size]),
            csv.ReadOptions(
                use_threads=False,
                block_size=plain.size + 1,
                column_names=list(map(str, range(width))),
            ),
            csv.ParseOptions(
                delimiter=self.dialect.delimiter,
                quote_char=self.dialect.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=width > 1,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), include_columns=names
            ),
        )
        return {k: tables.whole(column) for k, column in zip(columns, table.columns, strict=True)}

    def _by_arrow(self, plain: _Plain) -> dict[int, Any] | None:
        """None if a row needs the care of `grid.wanted_cells`."""
        import pyarrow.compute as pc

        reading, sample = self.reading, self.reading.sample
        assert sample is not None
        unnamed = list(range(grid.named_width(reading), sample.width))
        cells = self._parsed(plain, sample.width, reading.columns + unnamed)
        if any(len(Strings.from_arrow(cells.pop(k)).utf8) for k in unnamed):
            return None
        firsts = {k: Strings.from_arrow(array).first_bytes for k, array in cells.items()}
        if reading.labels and (functools.reduce(np.maximum, firsts.values()) <= _SPACE).any():
            return None
        spaced = sum(np.count_nonzero(first == _SPACE) for first in firsts.values())
        if spaced and self.dialect.delimiter not in " \t":
            # Spaces after a separator go, and those after a quote stay.
            if not plain.quoted_spaces:
                cells = {k: pc.ascii_ltrim(array, " ") for k, array in cells.items()}
            elif spaced > plain.quoted_spaces or len(cells) < sample.width:
                return None
        if sample.names is None:
            return cells
        last = reading.columns[-1]
        header = arrow_scalar(sample.names[last])
        return None if pc.index(cells[last], header).as_py() >= 0 else cells

    def plain(self, plain: _Plain) -> Chunk:
        import pyarrow as pa

        try:
            cells = self._by_arrow(plain)
        except pa.ArrowInvalid:
            cells = None
        if cells is None:
            return self._by_python(plain)
        rows = tables.count_rows(cells)

        def lines() -> Sequence[int]:
            whole = plain.block._replace(text=plain.block.text[: plain.size])
            return whole.lines_of(rows, lambda: self._by_python(plain).lines())

        return Chunk(cells, lines, self.source.error)

    def irregular(self, block: Block, later: Iterator[Block]) -> tuple[Chunk, Block]:
        """The rows that start in `block`, and the rest of the `later` blocks that they reach."""
        taken, end, stop = [block], block.first_line + count_lines(block.text), block.first_line

        def all_lines() -> Iterator[str]:
            yield from self.source.lines(block)
            for following in later:
                taken.append(following)
                yield from self.source.lines(following)

        def rows() -> Iterator[Row]:
            nonlocal stop
            for row in delimited.rows(self.source, all_lines(), block.first_line, self.dialect):
                yield row
                if (stop := row.next_line) >= end:
                    return

        chunk = self._chunk(rows())
        return chunk, Block(b"".join(each.from_line(stop).text for each in taken[1:]), stop)


def _tasks(source: Source, first_line: int, reading: Reading, size: int) -> Iterator[Task]:
    parser = _Parser(source, reading, Dialect.of(reading.layout))
    blocks = (block.from_line(first_line) for block in source.blocks(reading.layout, size))
    for block in blocks:
        while block.text:
            if (plain := _plain_rows(block, parser.dialect)) is None:
                chunk, block = parser.irregular(block, blocks)
                yield tables.done(chunk)
                continue
            yield functools.partial(parser.plain, plain)
            if not (cut_row := block.text[plain.size :]):
                break
            if (following := next(blocks, None)) is None:
                block = Block(cut_row, block.first_line + count_lines(block.text[: plain.size]))
            else:
                block = Block(cut_row + following.text, following.first_line - count_lines(cut_row))


def open_table(source: Source, layout: Layout, request: Request) -> Table:
    if (found := find_shape(source, layout, request)) is None:
        return lines.open_lines(source, layout, request)
    layout, (sample, first_line) = found
    return Table(layout, sample, functools.partial(_tasks, source, first_line))
