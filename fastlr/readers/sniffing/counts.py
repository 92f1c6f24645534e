"""The first line of an svmlight file as extreme-classification sets are published: its rows,
features and labels. Indices and labels then count from 0."""

import re
from dataclasses import replace
from typing import NamedTuple

from fastlr.readers.request import Notes
from fastlr.readers.source import Block, Source, count_lines
from fastlr.spec import limits
from fastlr.spec.layout import Layout

_NUMBER, _COMMENT = rb"(\d{1,18})", rb"(?:#[^\r\n]*+)"
_COUNTS = re.compile(
    rb"((?:\s|%b)*+)%b[ \t]++%b[ \t]++%b[ \t]*+%b?(?=[\r\n])" % (_COMMENT, *[_NUMBER] * 3, _COMMENT)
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
