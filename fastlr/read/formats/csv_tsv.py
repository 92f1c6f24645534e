"""CSV and TSV. A scanner takes each block of whole rows, and `delimited` the rows that it refuses.
A block with a quote out of place goes to `delimited` whole, which names the line."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.parse import numbers_kernel
from fastlr.parse.fields_kernel import Scanned
from fastlr.parse.spans import ScannedColumns, Spans
from fastlr.parts.columns import Array, Strings
from fastlr.read import chunks, delimited, scanning
from fastlr.read.chunks import Chunk, ChunkTask, TableReader
from fastlr.read.delimited import ESCAPE_HINT, Dialect, Row
from fastlr.read.formats import lines
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import check_plain_lines, filled_fields, find_shape
from fastlr.read.sniffing.reading import Reading
from fastlr.read.source import NOT_UTF8, Block, Source, count_lines
from fastlr.settings.layout import Layout


def named_width(reading: Reading) -> int:
    """Return the number of columns up to the last named one. The rest are not read."""
    assert reading.sample is not None
    sample = reading.sample
    return sample.width if sample.names is None else max(*sample.in_use, *reading.columns, 0) + 1


def wanted_cells(
    source: Source, rows: Iterable[Row], reading: Reading, notes: Notes, *, ragged: bool = False
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield each row's wanted cells. Unless `ragged`, a row must have the table's width."""
    assert reading.sample is not None
    width, header = reading.sample.width, list(reading.sample.names or ())
    columns, named = reading.columns, named_width(reading)
    is_header_no_row = header[1:] or (header and reading.labels)  # one word may well be a text
    for line, _, fields, problem in rows:
        if problem or (source.skips_bad_rows and any(map(source.is_garbled, fields))):
            notes.skip(source, source.error(line, problem or NOT_UTF8))
            continue
        if not any(map(str.strip, fields)):
            if not reading.labels and (ragged or width == 1 or len(fields) > 1):
                yield line, [""] * len(columns)  # predictions must line up with a sheet's rows
            continue
        if len(fields) != width:
            if not ragged and (filled_fields(fields[width:]) or len(fields) <= min(reading.inputs)):
                problem = (
                    f"this row has {len(fields)} fields where the table has {width}; quote a "
                    "text that holds the separator, or name the --delimiter"
                )
                if not reading.layout.escapechar and any(x.endswith("\\") for x in fields):
                    problem += ESCAPE_HINT
                notes.skip(source, source.error(line, problem))
                continue
            if reading.fields and not ragged and len(fields) <= max(reading.inputs):
                notes[
                    f"{{}} rows of {source.name} lack their last cells, which count as empty"
                ] += 1
            fields += [""] * (width - len(fields))
        if (
            is_header_no_row
            and fields[0].lstrip("\ufeff") == header[0]
            and fields[1:] == header[1:]
        ):
            continue  # where files were joined
        if named < len(fields) and filled_fields(fields[named:]):
            notes["ignored what {} rows have in the unnamed columns of " + source.name] += 1
        yield line, [fields[k] for k in columns]


def whole_rows(text: bytes, dialect: Dialect) -> int:
    """Return the bytes of whole rows that lines start with, or −1 if the scanner cannot tell."""
    delimiter, quote, escape = dialect
    if not "".join(dialect).isascii() or (escape and escape.encode() in text):
        return -1
    if not quote or quote.encode() not in text:
        return len(text)
    views = np.frombuffer(text, np.uint8), np.frombuffer(text, np.uint64, len(text) // 8)
    return numbers_kernel.whole_rows(*views, ord(delimiter), ord(quote))


@dataclass(frozen=True)
class _Parser:
    source: Source
    reading: Reading
    dialect: Dialect
    evens_rows: bool  # `verbatim` rows get the table's width, so that a column can follow

    def _chunk(self, rows: Iterator[Row], blocks: Sequence[Block]) -> Chunk:
        """Make a chunk of rows. `blocks` has all their lines, once the rows are used up."""
        shapes: dict[int, tuple[int, int]] = {}  # by a row's line, the next one and its width

        def noted(row: Row) -> Row:
            shapes[row.line] = row.next_line, len(row.fields)
            return row

        cells = list(wanted_cells(self.source, map(noted, rows), self.reading, notes := Notes()))
        chunk = chunks.transposed(cells, self.reading.columns, self.source.error, notes)
        lines = chunk.lines()

        def verbatim() -> Array:
            block = Block(b"".join(each.text for each in blocks), blocks[0].first_line)
            found = block.verbatim(lines, [shapes[line][0] for line in lines])
            return self._evened(found, [shapes[x][1] for x in lines]) if self.evens_rows else found

        return replace(chunk, verbatim=verbatim)

    def _evened(self, rows: Any, widths: Sequence[int]) -> Any:
        assert self.reading.sample is not None
        width, delimiter, even = self.reading.sample.width, self.dialect.delimiter, []
        for row, own in zip(rows.to_pylist(), widths, strict=True):
            cells = row.rstrip("\r\n")
            kept = cells.rsplit(delimiter, max(own - width, 0))[0]  # further cells are empty
            even.append(kept + delimiter * (width - max(own, 1)) + row[len(cells) :])
        return Strings.of(even).to_arrow()

    def _by_python(self, block: Block) -> Chunk:
        lines = self.source.lines(block)
        return self._chunk(
            delimited.rows(self.source, lines, block.first_line, self.dialect), [block]
        )

    def _with_refused(self, block: Block, scanned: Scanned, notes: Notes) -> Scanned:
        """Parse the rows that the scanner has refused, each by itself."""
        assert self.reading.sample is not None
        refused, found = np.flatnonzero(scanned.refused), {}
        if self.reading.sample.width > 1:  # then an empty line is no row
            firsts = np.frombuffer(block.text, np.uint8)[scanned.starts[refused]]
            sizes = np.diff(scanned.starts, append=len(block.text))[refused]
            refused = refused[(sizes > 2) | ~np.isin(firsts, list(b"\r\n"))]
        starts, stops = (
            scanned.starts[refused],
            np.append(scanned.starts, len(block.text))[refused + 1],
        )
        each = zip(
            *(x.tolist() for x in (refused, starts, stops, block.lines_at(starts))), strict=True
        )
        for row, start, stop, line in each:
            lines = self.source.lines(Block(block.text[start:stop], line))
            rows = delimited.rows(self.source, lines, line, self.dialect)
            for _, cells in wanted_cells(self.source, rows, self.reading, notes):
                found[row] = cells
        return scanning.with_rows(scanned, found, self.reading.columns)

    def _refuse_more(self, scanned: Scanned) -> None:
        """Refuse the rows that fill an unnamed column, or may repeat the header."""
        reading, sample = self.reading, self.reading.sample
        assert sample is not None
        unnamed = slice(named_width(reading), sample.width)
        scanned.refused[(scanned.stops[:, unnamed] > scanned.befores[:, unnamed] + 1).any(1)] = True
        if sample.names is not None:
            column, rows = reading.columns[-1], np.flatnonzero(~scanned.refused)
            name, starts = sample.names[column].encode(), scanned.befores[:, column] + 1
            rows = rows[(scanned.stops[:, column] - starts)[rows] == len(name)]
            for k, byte in enumerate(name):
                rows = rows[scanned.text[starts[rows] + k] == byte]
            scanned.refused[rows] = True

    def scanned(self, block: Block) -> Chunk:
        """Parse a block of whole rows."""
        reading, notes, (delimiter, quote, _) = self.reading, Notes(), self.dialect
        assert reading.sample is not None
        if not (found := scanning.csv_cells(block.text, delimiter, quote, reading.sample.width)):
            return self._by_python(block)
        self._refuse_more(found)
        edges, has_refused = np.append(found.starts, len(block.text)), found.refused.any()
        scanned = self._with_refused(block, found, notes) if has_refused else found

        def verbatim() -> Array:
            if has_refused and self.evens_rows:
                return self._by_python(block).verbatim()  # type: ignore[misc]
            stops = edges[edges.searchsorted(scanned.starts, "right")]
            text = np.frombuffer(block.text, np.uint8)
            return Spans(text, scanned.starts.astype(np.int64), stops).gathered().to_arrow()

        cells = ScannedColumns(scanned, {column: column for column in reading.columns})
        return Chunk(
            cells, lambda: block.lines_at(scanned.starts), self.source.error, notes, verbatim
        )

    def irregular(self, block: Block, later: Iterator[Block]) -> tuple[Chunk, Block]:
        """Return the rows that start in `block`, and the rest of the `later` blocks that they
        reach."""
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

        chunk = self._chunk(rows(), taken)
        return chunk, Block(b"".join(each.from_line(stop).text for each in taken[1:]), stop)


def _tasks(
    source: Source, request: Request, reading: Reading, blocks: Iterator[Block]
) -> Iterator[ChunkTask]:
    adds_columns = request.added_column is not None or bool(request.folder_keys)
    parser = _Parser(source, reading, Dialect.of(reading.layout), adds_columns)
    for block in blocks:
        while block.text:
            size = whole_rows(block.text, parser.dialect) if len(block.text) >= chunks.SMALL else 0
            if size <= 0:
                chunk, block = parser.irregular(block, blocks)
                yield chunks.done(chunk)
                continue
            yield functools.partial(parser.scanned, block._replace(text=block.text[:size]))
            if not (cut_row := block.text[size:]):
                break
            if (following := next(blocks, None)) is None:
                block = Block(cut_row, block.first_line + count_lines(block.text[:size]))
            else:
                block = Block(cut_row + following.text, following.first_line - count_lines(cut_row))


def open_table(source: Source, layout: Layout, request: Request) -> TableReader:
    if (found := find_shape(source, layout, request)) is None:
        check_plain_lines(source, request)
        return lines.open_lines(source, layout, request)
    layout, (sample, first_line) = found
    tasks = functools.partial(_tasks, source, request)
    return TableReader.of_lines(source, layout, sample, tasks, first_line)
