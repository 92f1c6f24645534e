"""Splitting CSV and TSV into rows of fields, each with the number of its first line.

The standard library's reader is used, not Arrow's, because it reports an unclosed quote and the
line that it is on.
"""

import collections
import csv
from collections.abc import Iterable, Iterator

from fastlr.readers.source import Source
from fastlr.spec import limits

Row = tuple[int, list[str]]


def reader(
    lines: Iterable[str], delimiter: str, quote: str, *, strict: bool
) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST_LINE))
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=delimiter not in " \t",
        strict=strict,
    )


def _csv_rows(source: Source, lines: Iterable[str], delimiter: str, quote: str) -> Iterator[Row]:
    rows, line = reader(lines, delimiter, quote, strict=True), 1
    try:
        for fields in rows:
            yield line, fields
            line = rows.line_num + 1  # type: ignore[attr-defined]
    except csv.Error as error:
        raise source.error(
            line,
            "a quote in this row is not closed, or text follows it; close or double the quote, "
            "or use --quotechar none",
        ) from error


def _tsv_rows(lines: Iterable[str], quote: str) -> Iterator[Row]:
    """Some TSV files quote as CSV does, and in others a quote is only a character. A row is read
    as quoted if it parses that way without swallowing lines that are whole rows themselves."""
    unread = iter(lines)
    returned: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take() -> Iterator[str]:
        while line := returned.popleft() if returned else next(unread, ""):
            taken.append(line)
            yield line

    number = 1
    for line in take():
        fields = line.rstrip("\r\n").split("\t")
        if quote in line and any(field.startswith(quote) for field in fields):
            returned.appendleft(taken.pop())
            try:
                quoted = next(reader(take(), "\t", quote, strict=True))
            except csv.Error:
                quoted = []
            tabs = [other.count("\t") for other in taken if other.strip()]
            if quoted and (len(tabs) == 1 or not min(tabs) >= max(len(quoted) - 1, 1)):
                fields = quoted
            else:
                returned.extendleft(reversed(taken[1:]))
                del taken[1:]
        yield number, fields
        number += len(taken)
        taken.clear()


def rows(source: Source, lines: Iterable[str], delimiter: str, quote: str) -> Iterator[Row]:
    if delimiter == "\t" and quote:
        return _tsv_rows(lines, quote)
    return _csv_rows(source, lines, delimiter, quote)
