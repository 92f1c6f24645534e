"""CSV and TSV. A scanner takes each block of lines that has no quote, and Arrow one that is plainly
well formed. Arrow would let a stray quote swallow rows and cannot name a line, so any other block
goes to `delimited`."""

import functools
import itertools
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.kernels import parsing
from fastlr.parts.columns import Strings, arrow_scalar
from fastlr.readers import chunks, delimited, scanning
from fastlr.readers.chunks import Chunk, ChunkTask, TableReader
from fastlr.readers.delimited import ESCAPE_HINT, Dialect, Row
from fastlr.readers.formats import lines
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.detection import filled_fields, find_shape
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.source import OPENING_BYTES, Block, RowWasCut, Source, count_lines, piece_bytes
from fastlr.spec.layout import Layout
from fastlr.spec.limits import LONGEST_LINE

_SPACE = ord(" ")


def named_width(reading: Reading) -> int:
    """The number of columns up to the last named one. The rest are not read."""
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
    for line, _, fields in rows:
        if not any(map(str.strip, fields)):
            if not reading.labels and (ragged or width == 1 or len(fields) > 1):
                yield line, [""] * len(columns)  # predictions must line up with a sheet's rows
            continue
        if len(fields) != width:
            if not ragged and (filled_fields(fields[width:]) or len(fields) <= min(reading.inputs)):
                escapes = not reading.layout.escapechar and any(x.endswith("\\") for x in fields)
                raise source.error(
                    line,
                    f"this row has {len(fields)} fields where the table has {width}; quote a "
                    "text that holds the separator, or name the --delimiter"
                    + ESCAPE_HINT
                    * escapes,
                )
            if reading.fields and not ragged and len(fields) <= max(reading.inputs):
                notes[
                    f"{{}} rows of {source.name} lack their last cells, which count as empty"
                ] += 1
            fields += [""] * (width - len(fields))
        if header and fields[0].lstrip("\ufeff") == header[0] and fields[1:] == header[1:]:
            continue  # where files were joined
        if named < len(fields) and filled_fields(fields[named:]):
            notes["ignored what {} rows have in the unnamed columns of " + source.name] += 1
        yield line, [fields[k] for k in columns]


@dataclass(frozen=True)
class _Plain:
    """Whole rows, in which each quoted field is closed where it ends."""

    block: Block
    size: int  # of its text that they take
    quoted_spaces: int = 0  # fields that start with a quote and a space
    has_quotes: bool = True

    @property
    def whole_rows(self) -> Block:
        return self.block._replace(text=self.block.text[: self.size])


def _surveyed(block: Block, dialect: Dialect, *, on_one_line: bool = False) -> _Plain | None:
    text, (delimiter, quote, escape) = block.text, dialect
    if not "".join(dialect).isascii() or (escape and escape.encode() in text):
        return None
    if not quote or quote.encode() not in text:
        return _Plain(block, len(text), has_quotes=False)
    views = np.frombuffer(text, np.uint8), np.frombuffer(text, np.uint64, len(text) // 8)
    size, quoted_spaces = parsing.survey(*views, ord(delimiter), ord(quote), on_one_line)
    return _Plain(block, size, quoted_spaces) if size >= 0 else None


def _plain_rows(block: Block, dialect: Dialect) -> _Plain | None:
    plain = _surveyed(block, dialect) if len(block.text) >= chunks.SMALL else None
    return plain if plain and plain.size else None


def _row_starts(source: Source, dialect: Dialect, size: int) -> list[int] | None:
    """Where rows start, about every `size` bytes; or None if a quote is out of place."""
    starts, text = [0], b""
    with open(source.path, "rb") as file:
        while more := file.read(size if starts[1:] else OPENING_BYTES) + file.readline(
            LONGEST_LINE
        ):
            text += more if more.endswith(b"\n") else more + b"\n"
            plain = _surveyed(Block(text.removeprefix(BOM_UTF8), 1), dialect)
            if plain is None or len(text) > LONGEST_LINE:
                return None
            text = plain.block.text[plain.size :]
            starts += [file.tell() - len(text)] * (plain.size > 0)
    return None if text else starts[:-1]


def _blocks(source: Source, layout: Layout, size: int, finds_rows: bool) -> Iterator[Block]:
    """The blocks of a file that may scatter. Unless it first `finds_rows`, it is cut at any line,
    which is checked as the blocks come."""
    dialect = Dialect.of(layout)
    if source.scatters and finds_rows:
        starts = _row_starts(source, dialect, piece_bytes(size))
        source = replace(source, scatters=starts is not None, row_starts=starts)
    for block in source.blocks(layout, size):
        if source.scatters and not finds_rows and not _surveyed(block, dialect, on_one_line=True):
            raise RowWasCut(f"{source.name}: a row may have several lines")
        yield block


@dataclass(frozen=True)
class _Parser:
    source: Source
    reading: Reading
    dialect: Dialect
    evens_rows: bool  # `verbatim` rows get the table's width, so that a column can follow

    def _chunk(self, rows: Iterator[Row], blocks: Sequence[Block]) -> Chunk:
        """`blocks` has all their lines, once the rows are used up."""
        shapes: dict[int, tuple[int, int]] = {}  # by a row's line, the next one and its width

        def noted(row: Row) -> Row:
            shapes[row.line] = row.next_line, len(row.fields)
            return row

        cells = list(wanted_cells(self.source, map(noted, rows), self.reading, notes := Notes()))
        chunk = chunks.transposed(cells, self.reading.columns, self.source.error, notes)
        lines = chunk.lines()

        def verbatim() -> Any:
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

    def _by_python(self, plain: _Plain) -> Chunk:
        block = plain.whole_rows
        found = delimited.rows(
            self.source, self.source.lines(block), block.first_line, self.dialect
        )
        return self._chunk(found, [block])

    def _verbatim(self, plain: _Plain, rows: int) -> Any:
        """A line break ends a row if an even number of quotes is before it, unless one is stray."""
        block, (delimiter, quote, _) = plain.whole_rows, self.dialect
        text, edges = np.frombuffer(block.text, np.uint8), block.line_edges()
        if len(edges) > rows + 1 and plain.has_quotes:
            quotes = np.flatnonzero(text == ord(quote))
            if np.isin(text[quotes[::2] - 1], list(f"\r\n{delimiter}{quote}".encode())).all():
                edges = edges[np.searchsorted(quotes, edges) % 2 == 0]
        if len(edges) == rows + 1:
            return Strings(edges, text).to_arrow()
        by_python = self._by_python(plain).verbatim
        return by_python and by_python()

    def _parsed(self, plain: _Plain, width: int, columns: list[int]) -> dict[int, Any]:
        if not plain.has_quotes:
            found = scanning.csv_columns(plain.block.text, self.dialect.delimiter, width, columns)
            if found is not None:
                return dict(zip(columns, found, strict=True))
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
        return {k: chunks.whole(column) for k, column in zip(columns, table.columns, strict=True)}

    def _by_arrow(self, plain: _Plain) -> dict[int, Any] | None:
        """Parse with Arrow. None if a row needs the care of `wanted_cells`."""
        import pyarrow.compute as pc

        reading, sample = self.reading, self.reading.sample
        assert sample is not None
        unnamed = list(range(named_width(reading), sample.width))
        cells = self._parsed(plain, sample.width, reading.columns + unnamed)
        if any(len(Strings.from_arrow(cells.pop(k)).utf8) for k in unnamed):
            return None
        firsts = (Strings.from_arrow(array).first_bytes for array in cells.values())
        so_far = itertools.accumulate(firsts, np.maximum)
        if reading.labels and all((first <= _SPACE).any() for first in so_far):
            return None  # a row may be blank
        spaced = 0
        if b" " in plain.block.text:
            firsts = (Strings.from_arrow(array).first_bytes for array in cells.values())
            spaced = sum(int(np.count_nonzero(first == _SPACE)) for first in firsts)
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
        rows = chunks.count_rows(cells)

        def lines() -> Sequence[int]:
            return plain.whole_rows.lines_of(rows, lambda: self._by_python(plain).lines())

        return Chunk(cells, lines, self.source.error, verbatim=lambda: self._verbatim(plain, rows))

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

        chunk = self._chunk(rows(), taken)
        return chunk, Block(b"".join(each.from_line(stop).text for each in taken[1:]), stop)


def _tasks(
    source: Source, first_line: int, request: Request, reading: Reading, size: int
) -> Iterator[ChunkTask]:
    parser = _Parser(source, reading, Dialect.of(reading.layout), request.added_column is not None)
    finds_rows = request.finds_rows
    # Only the first piece is known to start with the first lines.
    if source.scatters and first_line > count_lines(source.opening(reading.layout)) + 2:
        source = replace(source, scatters=False)
    blocks = (x.from_line(first_line) for x in _blocks(source, reading.layout, size, finds_rows))
    for block in blocks:
        while block.text:
            if (plain := _plain_rows(block, parser.dialect)) is None:
                chunk, block = parser.irregular(block, blocks)
                yield chunks.done(chunk)
                continue
            yield functools.partial(parser.plain, plain)
            if not (cut_row := block.text[plain.size :]):
                break
            if (following := next(blocks, None)) is None:
                block = Block(cut_row, block.first_line + count_lines(block.text[: plain.size]))
            else:
                block = Block(cut_row + following.text, following.first_line - count_lines(cut_row))


def open_table(source: Source, layout: Layout, request: Request) -> TableReader:
    if (found := find_shape(source, layout, request)) is None:
        return lines.open_lines(source, layout, request)
    layout, (sample, first_line) = found
    tasks = functools.partial(_tasks, source, first_line, request)
    return TableReader(layout, sample, tasks, first_line)
