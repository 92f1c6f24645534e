"""Reading plain files by ranges of bytes, so that any thread can start anywhere in them.

A range has the rows that start within it. Where a row may span lines, its start is a guess, which
is checked: the first range starts right, and each must end outside all quotes.
"""

import itertools
import re
import threading
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from fastlr.data.sampling import by_item, joined
from fastlr.errors import BadRow, InputError
from fastlr.kernels.arrays import offsets
from fastlr.parts.part import Part
from fastlr.read.delimited import Dialect
from fastlr.read.formats.csv_tsv import whole_rows
from fastlr.read.opening import File, Files, open_files, parts_of
from fastlr.read.request import MOST_BAD_ROWS, Notes, Request
from fastlr.read.source import OPENING_BYTES, Block, Source, count_lines
from fastlr.settings import limits

_MOST_FILES = 128  # each holds its first rows while it is open
_SHORTEST_LOOK, _LONGEST_LOOK = 1 << 11, 1 << 17  # bytes


class ReadInOrder(InputError):
    """Ranges of a file cannot be trusted. Read in order, it gives its rows or names a bad line."""


class _PlainFile:
    def __init__(self, file: File, start: int, first_rows: bytes) -> None:
        self.file, self._start, self._stamp = file, start, file.source.stamp
        self.size, self._bad_rows = file.source.size, list[tuple[int, int, str]]()
        self._dialect = Dialect.of(file.layout) if file.layout.quotechar else None
        is_unquoted = (file.layout.quotechar or "").encode() not in first_rows
        self._rows_seem_lines = is_unquoted or self._is_even(first_rows)

    @staticmethod
    def of(file: File) -> "_PlainFile | None":
        if file.parse is None or file.layout.escapechar or not file.layout.is_utf8:
            return None
        if file.source.ends_lines_with_cr(file.layout):
            return None
        with open(file.source.path, "rb") as opened:
            opening = opened.read(OPENING_BYTES)
        rows = Block(opening.removeprefix(BOM_UTF8), 1).from_line(file.description.first_line).text
        return _PlainFile(file, len(opening) - len(rows), rows) if b"\n" in rows else None

    def _is_even(self, text: bytes) -> bool:
        """Return whether its whole lines have as many delimiters as so many rows would."""
        lines, delimiter = text[: text.rfind(b"\n") + 1], self.file.layout.delimiter or ","
        gaps = count_lines(lines) * (self.file.description.width - 1)
        return bool(lines) and lines.count(delimiter.encode()) == gaps

    def _is_quoted(self, text: bytes, dialect: Dialect) -> bool | None:
        """Return whether `text`, which starts a line, starts within a quoted field; None if
        unsure."""
        delimiter, quote = dialect.delimiter.encode(), dialect.quote.encode()
        if self._rows_seem_lines and self._is_even(text):
            return False
        edges = b"", b"\n", b"\r", delimiter
        for run in re.compile(f"{re.escape(dialect.quote)}+".encode()).finditer(
            text, 0, len(text) - 1
        ):
            start, end = run.span()
            opens, closes = text[start - 1 : start] in edges, text[end : end + 1] in edges
            if (end - start) % 2 and opens != closes and text[end : end + 1] != quote:
                return closes != bool(text.count(quote, 0, start) % 2)
        return None

    def _row_start(self, opened: IO[bytes], offset: int) -> int:
        """Return where the first row from `offset` on starts."""
        if not self._start < offset < self.size:
            return max(offset, self._start)
        opened.seek(offset - 1)
        at = offset - 1 + len(opened.readline(limits.LONGEST_LINE))
        if self._dialect is None:
            return at
        text = opened.read(_SHORTEST_LOOK)
        while (is_quoted := self._is_quoted(text, self._dialect)) is None:
            if len(text) >= _LONGEST_LOOK or not (more := opened.read(len(text))):
                return at
            text += more
        opened.seek(at)
        while is_quoted and (line := opened.readline(limits.LONGEST_LINE)):
            at += len(line)
            is_quoted ^= bool(line.count(self._dialect.quote.encode()) % 2)
        return at

    def _rows_in(self, opened: IO[bytes], start: int, stop: int) -> tuple[int, bytes]:
        """Return where the first row starts, and the rows."""
        first, end = self._row_start(opened, start), self._row_start(opened, stop)
        if not 0 <= end - first <= stop - start + limits.LONGEST_LINE // 2:
            raise InputError("a row is too long")
        opened.seek(first)
        text = opened.read(end - first)
        if text and end == self.size and not text.endswith(b"\n"):
            text += b"\n"
        if text and self._dialect and whole_rows(text, self._dialect) < len(text):
            raise InputError("a row was cut")
        return first, text

    def _note_bad_rows(self, rows: Sequence[BadRow], pieces: Sequence[tuple[int, bytes]]) -> None:
        """Keep the first in the file, each by where its piece starts and its line in that."""
        befores = offsets(np.array([count_lines(text) for _, text in pieces]))
        for row in rows[:MOST_BAD_ROWS]:
            piece = int(befores.searchsorted(row.line)) - 1
            self._bad_rows.append((pieces[piece][0], int(row.line - befores[piece]), row.problem))

    def bad_rows(self) -> Iterator[BadRow]:
        """Yield the first ones. Each takes a count of the lines before it."""
        for start, line, problem in sorted(set(self._bad_rows)):
            yield replace(self.file.source, start=start).error(line, problem)

    def read(self, ranges: Sequence[Sequence[int]], notes: Notes) -> list[Part]:
        assert self.file.parse is not None
        try:
            with open(self.file.source.path, "rb", 2 * _SHORTEST_LOOK) as opened:
                pieces = [self._rows_in(opened, *pair) for pair in ranges]
            text, own = b"".join(text for _, text in pieces), Notes()
            parts = list(parts_of(self.file.parse(Block(text, 1)), own, 1)) if text else []
        except InputError as error:
            raise ReadInOrder(str(error)) from error
        finally:
            if self.file.source.stamp != self._stamp:
                raise self.file.source.changed()
        if own.bad_rows:
            self._note_bad_rows(own.bad_rows, pieces)
        notes.update(dict(own))
        return parts


class PlainFiles:
    """Uncompressed files of lines, as one run of bytes."""

    def __init__(self, files: Sequence[_PlainFile], doubts: Notes) -> None:
        self._files, self._lock = files, threading.Lock()
        self._edges = offsets(np.array([file.size for file in files]))
        self.first, self.size = files[0].file.description, int(self._edges[-1])
        self.doubts, self.notes = doubts, Notes()  # on their first lines; on the rows so far

    @staticmethod
    def of(sources: Sequence[Source], request: Request) -> "PlainFiles | None":
        """Open the files, or return None if some of them can only be read in order."""
        sources = Files.filled(sources)
        if len(sources) > _MOST_FILES or any(x.members or x.is_compressed for x in sources):
            return None
        own = replace(request, notes=Notes(), is_passing=True)
        opened = map(_PlainFile.of, open_files(sources, own, OPENING_BYTES))
        files = [file for file in itertools.takewhile(bool, opened) if file]
        return PlainFiles(files, own.notes) if len(files) == len(sources) else None

    def warn(self) -> None:
        """Tell the notes on the rows, once all have been read."""
        if self.notes:
            bad_rows = itertools.chain.from_iterable(file.bad_rows() for file in self._files)
            self.notes.bad_rows = list(itertools.islice(bad_rows, MOST_BAD_ROWS))
        self.notes.warn()

    def read(self, ranges: np.ndarray) -> Part | None:
        notes, parts = Notes(), []
        for number, own in by_item(ranges, self._edges):
            parts += self._files[number].read(own, notes)
        with self._lock:
            self.notes.update(notes)
        return joined(parts)
