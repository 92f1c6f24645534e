"""Telling a file's format from its content, and reading svmlight's first line of counts."""

import re
from dataclasses import replace
from typing import NamedTuple

from fastlr.errors import InputError
from fastlr.readers.request import Notes, Request
from fastlr.readers.source import Block, Source, count_lines
from fastlr.spec import limits
from fastlr.spec.layout import Layout

_NUMBER, _COMMENT = rb"(\d{1,18})", rb"(?:#[^\r\n]*+)"
_COUNTS = re.compile(
    rb"((?:\s|%b)*+)%b[ \t]++%b[ \t]++%b[ \t]*+%b?(?=[\r\n])" % (_COMMENT, *[_NUMBER] * 3, _COMMENT)
)

PARQUET, ZIP = b"PAR1", b"PK\x03\x04"  # their first bytes
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__((?:\S|[\xa0\u2007\u202f])*+)\s*", re.IGNORECASE)

_SVMLIGHT_ROW = re.compile(
    r"\s*([-+.\deE]+(,\s*[-+.\deE]+)*\s+)?((qid|-?\d+):\S*\s*)+", re.IGNORECASE
)
_JSON_LINE = re.compile(r'\s*\{\s*"')
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*(\{\s*["}]|\]\s*\Z)|\{[ \t]*[\r\n]\s*")')
_LABEL_ALONE = re.compile(r"\s*[-+]?[.\d][-+.\deE]*\s*")
# A label and a tag, then a namespace that is set off from the label, or features with values.
_VOWPAL_WABBIT = re.compile(
    r"([-+.\deE:,]+ +|shared +){1,3}[^\s|,]*\|[^\s|]+ +\S"
    r"|[-+.\deE:, ]*('[^\s|]*)?\|\S*( +\S+:[-+.\deE]+)+\s*($|\|)"
)


class Counts(NamedTuple):
    rows: int
    features: int
    labels: int
    line: int  # that they stand on

    def removed_from(self, block: Block) -> Block:
        """Its lines keep their numbers."""
        found = _COUNTS.match(block.text) if block.first_line == 1 else None
        return block if found is None else Block(block.text[found.end() :], self.line)

    def check_rows(
        self, source: Source, layout: Layout, rows: int, lines: int | None = None
    ) -> Notes:
        """`rows` were read from the whole file, which has `lines`."""
        if rows == self.rows:
            return Notes()
        source = replace(source, start=0, stop=None)
        if lines is None:
            lines = sum(count_lines(block.text) for block in source.blocks(layout, 1 << 22))
        if not rows < self.rows <= lines - self.line:
            raise source.error(
                self.line,
                f"this line counts {self.rows:,} rows, but the file has {rows:,}; "
                "if that is on purpose, mend the count",
            )
        note = "skipped {} empty lines that the first line counts as rows"
        return Notes({f"{source.name}: {note}": self.rows - rows})


def counts_of(source: Source, layout: Layout) -> Counts | None:
    if (found := _COUNTS.match(source.opening(layout) + b"\n")) is None:
        return None
    rows, features, labels = map(int, found.groups()[1:])
    return Counts(rows, features, labels, 1 + count_lines(found[1]))


def check_limits(source: Source, counts: Counts) -> None:
    bounds = {"labels": limits.MOST_CLASSES, "features": limits.LARGEST_INDEX}
    for name, most in bounds.items():
        if (count := getattr(counts, name)) > most:
            raise source.error(counts.line, f"{count:,} {name} are past the limit of {most:,}")


def _first_lines(opening: bytes) -> list[str]:
    lines = opening.decode(errors="replace").splitlines()
    return [line[:2000] for line in lines if line.strip()][:50]


def _most(pattern: re.Pattern[str], lines: list[str]) -> bool:
    return sum(1 for line in lines if pattern.match(line)) * 2 > len(lines)


def _recognised(source: Source, layout: Layout, head: list[str]) -> str | None:
    """Any format of lines but a table."""
    is_titled = head[0].startswith(("#", "//", "```"))  # which the reader then names
    if _JSON_DOCUMENT.match("\n".join(head[is_titled:])):
        return "json"
    if _JSON_LINE.match(head[0]) or _most(_JSON_LINE, head):
        return "jsonl"
    if sum(1 for line in head if FASTTEXT_LABEL.search(line)) * 2 >= len(head):
        return "fasttext"
    rows = [row for line in head if (row := line.partition("#")[0].strip())]
    rows = [row for row in rows if not _LABEL_ALONE.fullmatch(row)]
    rows = ["" if "|" in row else row for row in rows]  # costs before a bar look like pairs
    matches = sum(1 for row in rows if _SVMLIGHT_ROW.fullmatch(" ".join(row.split()[:6])))
    enough = matches * 2 >= len(rows) or counts_of(source, layout)
    return "svmlight" if matches and enough else None


def is_data_file(source: Source, layout: Layout) -> bool:
    """By its content, which cannot tell a table from a text."""
    if source.magic.startswith(PARQUET):
        return True
    head = _first_lines(source.opening(layout))
    return bool(head and _recognised(source, layout, head))


def _table_or_not(source: Source, head: list[str], request: Request) -> str:
    statements = [line.split()[0].lower() for line in head if not line.startswith("%")]
    if statements[:1] == ["@relation"] and "@attribute" in statements:
        raise InputError(f"{source.name} is ARFF, which fastlr does not read; save it as CSV")
    is_table = request.given.delimiter or request.remembered.delimiter == "|"
    return "vw" if _most(_VOWPAL_WABBIT, head) and not is_table else "csv"


def detect_format(source: Source, layout: Layout, request: Request) -> str:
    if source.magic.startswith(PARQUET):
        return "parquet"
    if source.magic.startswith(ZIP):
        return "xlsx"
    if source.magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{source.name} is an .xls workbook, or has a password; save it as .xlsx or CSV"
        )
    if request.remembered.format in ("svmlight", "vw"):
        return request.remembered.format
    if b"\0" in (opening := source.opening(layout))[:4]:
        raise source.error(1, "this is not UTF-8; name the file's encoding with --encoding")
    if not (head := _first_lines(opening)):
        return "fasttext" if request.labelled else "lines"  # either way, no rows
    return _recognised(source, layout, head) or _table_or_not(source, head, request)
