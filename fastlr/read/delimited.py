"""Splitting CSV and TSV into rows of fields, for the lines that a scanner refuses.

The standard library's reader reports an unclosed quote and the line that it is on.
"""

import collections
import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastlr.read.source import Source
from fastlr.settings import limits
from fastlr.settings.layout import Layout

ESCAPE_HINT = "; if a backslash escapes quotes here, use --escapechar '\\'"
# Python would end a row at such a CR. No decoded text has its stand-in.
_INNER_CR, _STAND_IN = re.compile(r"\r(?!\r*+\n)"), "\ud800"


class Dialect(NamedTuple):
    delimiter: str
    quote: str  # these two may be empty
    escape: str

    @staticmethod
    def of(layout: Layout) -> "Dialect":
        return Dialect(layout.delimiter or ",", layout.quotechar or "", layout.escapechar or "")


class Row(NamedTuple):
    line: int
    next_line: int
    fields: list[str]
    problem: str = ""  # why it has no fields, where bad rows are skipped


def reader(lines: Iterable[str], dialect: Dialect, *, strict: bool) -> Iterator[list[str]]:
    delimiter, quote, escape = dialect
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_LINE))
    escape = "" if escape == quote else escape
    if escape:
        # Python would drop an escape that has nothing to escape, as in C:\temp.
        pairs = re.compile(f"{re.escape(escape)}([{re.escape(escape + quote + delimiter)}\r\n])?")
        lines = (pairs.sub(lambda pair: pair[0] if pair[1] else 2 * escape, x) for x in lines)
    rows = csv.reader(
        (_INNER_CR.sub(_STAND_IN, line) if "\r" in line[:-2] else line for line in lines),
        delimiter=delimiter,
        quotechar=quote or None,
        escapechar=escape or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=delimiter not in " \t",
        strict=strict,
    )
    return (
        [x.replace(_STAND_IN, "\r") for x in row] if _STAND_IN in "".join(row) else row
        for row in rows
    )


def checked(source: Source, lines: Iterable[str], first: int, dialect: Dialect) -> Iterator[str]:
    """Refuse a line of too many fields, before each of them becomes an object."""
    for number, line in enumerate(lines, first):
        if len(line) > limits.MOST_COLUMNS and line.count(dialect.delimiter) > limits.MOST_COLUMNS:
            quote = re.escape(dialect.quote)
            unquoted = re.sub(f"{quote}[^{quote}]+{quote}", "", line) if quote else line
            if unquoted.count(dialect.delimiter) > limits.MOST_COLUMNS:
                problem = f"this row is past the limit of {limits.MOST_COLUMNS:,} fields"
                raise source.error(number, problem)
        yield line


class _Lines:
    """Lines that can be given back, for a row that turns out to end sooner."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._unread, self._returned = iter(lines), collections.deque[str]()
        self.taken: list[str] = []  # for the current row
        self.has_ended = False

    def __iter__(self) -> Iterator[str]:
        while line := self._returned.popleft() if self._returned else next(self._unread, ""):
            self.taken.append(line)
            yield line
        self.has_ended = True

    def give_back(self, kept: int) -> None:
        self._returned.extendleft(reversed(self.taken[kept:]))
        del self.taken[kept:]
        self.has_ended = False

    def row(self, number: int, fields: list[str], problem: str = "") -> Row:
        """Make a row of the lines that were taken, the first of which has this number."""
        count, self.taken = len(self.taken), []
        return Row(number, number + count, fields, problem)


def _csv_rows(
    source: Source, lines: _Lines, number: int, dialect: Dialect, is_all: bool
) -> Iterator[Row]:
    while not lines.has_ended:
        try:
            for fields in reader(lines, dialect, strict=True):
                yield (row := lines.row(number, fields))
                number = row.next_line
        except csv.Error as error:
            if lines.has_ended and not is_all:
                return
            problem = (
                "a quote in this row is not closed, or text follows it; close or double the quote, "
                "or use --quotechar none"
            )
            if not dialect.escape and any('\\"' in line for line in lines.taken):
                problem += ESCAPE_HINT
            if not source.skips_bad_rows:
                raise source.error(number, problem) from error
            lines.give_back(1)  # the quote may have swallowed good rows
            yield lines.row(number, [], problem)
            number += 1


def _tsv_rows(lines: _Lines, number: int, dialect: Dialect) -> Iterator[Row]:
    """Split TSV, which may quote as CSV does or treat a quote as a character. A row is read as
    quoted if it parses that way without swallowing lines that are rows themselves."""
    quote = dialect.quote
    for line in lines:
        fields = line.rstrip("\r\n").split("\t")
        if quote in line and any(field.startswith(quote) for field in fields):
            lines.give_back(0)
            try:
                quoted = next(reader(lines, dialect, strict=True))
            except csv.Error:
                quoted = []
            tabs = [other.count("\t") for other in lines.taken if other.strip()]
            if quoted and (len(tabs) == 1 or not min(tabs) >= max(len(quoted) - 1, 1)):
                fields = quoted
            else:
                lines.give_back(1)
        yield (row := lines.row(number, fields))
        number = row.next_line


def rows(
    source: Source, lines: Iterable[str], first: int, dialect: Dialect, *, is_all: bool = True
) -> Iterator[Row]:
    """Split lines into rows, numbered from `first`. Unless `is_all`, the last may be cut off."""
    unread = _Lines(checked(source, lines, first, dialect))
    if dialect.delimiter == "\t" and dialect.quote:
        return _tsv_rows(unread, first, dialect)
    return _csv_rows(source, unread, first, dialect, is_all)
