"""Splitting CSV and TSV into rows of fields, for the lines that Arrow cannot be trusted with.

The standard library's reader reports an unclosed quote and the line that it is on.
"""

import collections
import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastlr.readers.source import Source
from fastlr.spec import limits
from fastlr.spec.layout import Layout

ESCAPE_HINT = "; if a backslash escapes quotes here, use --escapechar '\\'"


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


def reader(lines: Iterable[str], dialect: Dialect, *, strict: bool) -> Any:
    delimiter, quote, escape = dialect
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_LINE))
    if escape := escape * (escape != quote):
        # Python would drop an escape that has nothing to escape, as in C:\temp.
        pairs = re.compile(f"{re.escape(escape)}([{re.escape(escape + quote + delimiter)}\r\n])?")
        lines = (pairs.sub(lambda pair: pair[0] if pair[1] else 2 * escape, x) for x in lines)
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote or None,
        escapechar=escape or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=delimiter not in " \t",
        strict=strict,
    )


def checked(source: Source, lines: Iterable[str], first: int, dialect: Dialect) -> Iterator[str]:
    """Refuses a line of too many fields, before each of them becomes an object."""
    for number, line in enumerate(lines, first):
        if len(line) > limits.MOST_COLUMNS and line.count(dialect.delimiter) > limits.MOST_COLUMNS:
            quote = re.escape(dialect.quote)
            unquoted = re.sub(f"{quote}[^{quote}]+{quote}", "", line) if quote else line
            if unquoted.count(dialect.delimiter) > limits.MOST_COLUMNS:
                problem = f"this row is past the limit of {limits.MOST_COLUMNS:,} fields"
                raise source.error(number, problem)
        yield line


def _csv_rows(
    source: Source, lines: Iterable[str], first: int, dialect: Dialect, is_all: bool
) -> Iterator[Row]:
    escapes = has_ended = False

    def watched() -> Iterator[str]:
        nonlocal escapes, has_ended
        for text in lines:
            escapes = escapes or '\\"' in text
            yield text
        has_ended = True

    rows, line = reader(watched(), dialect, strict=True), first
    try:
        for fields in rows:
            yield Row(line, line := first + rows.line_num, fields)
            escapes = False
    except csv.Error as error:
        if has_ended and not is_all:
            return
        raise source.error(
            line,
            "a quote in this row is not closed, or text follows it; close or double the quote, "
            "or use --quotechar none" + ESCAPE_HINT * (escapes and not dialect.escape),
        ) from error


def _tsv_rows(lines: Iterable[str], number: int, dialect: Dialect) -> Iterator[Row]:
    """Split TSV, which may quote as CSV does or treat a quote as a character. A row is read as
    quoted if it parses that way without swallowing lines that are rows themselves."""
    unread, quote = iter(lines), dialect.quote
    returned: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take() -> Iterator[str]:
        while line := returned.popleft() if returned else next(unread, ""):
            taken.append(line)
            yield line

    for line in take():
        fields = line.rstrip("\r\n").split("\t")
        if quote in line and any(field.startswith(quote) for field in fields):
            returned.appendleft(taken.pop())
            try:
                quoted = next(reader(take(), dialect, strict=True))
            except csv.Error:
                quoted = []
            tabs = [other.count("\t") for other in taken if other.strip()]
            if quoted and (len(tabs) == 1 or not min(tabs) >= max(len(quoted) - 1, 1)):
                fields = quoted
            else:
                returned.extendleft(reversed(taken[1:]))
                del taken[1:]
        yield Row(number, number := number + len(taken), fields)
        taken.clear()


def rows(
    source: Source, lines: Iterable[str], first: int, dialect: Dialect, *, is_all: bool = True
) -> Iterator[Row]:
    """Split lines into rows, numbered from `first`. Unless `is_all`, the last may be cut off."""
    lines = checked(source, lines, first, dialect)
    if dialect.delimiter == "\t" and dialect.quote:
        return _tsv_rows(lines, first, dialect)
    return _csv_rows(source, lines, first, dialect, is_all)
