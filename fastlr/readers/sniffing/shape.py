"""The shape of a table, from its first rows: the separator, the header, and titles above it."""

import collections
import contextlib
import csv
import re
from collections.abc import Iterable, Sequence

from fastlr.readers import delimited
from fastlr.readers.request import Request
from fastlr.readers.sniffing import roles
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

DELIMITERS = "\t;|,"  # on a tie the first wins, being the rarer inside a text
_MOST_TITLE_ROWS = 30
_PLAIN_TEXT_COLUMN = Layout(text_columns=("text",))
_LIKE_A_NAME = re.compile(r"[^\W\d][\w.:#()/%-]*( [\w.:#()/%-]+){0,2}|")


def filled_fields(fields: Sequence[str]) -> int:
    return sum(1 for field in fields if field.strip())


def usual_length(rows: Iterable[Sequence[str]]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    lengths = collections.Counter(len(fields) for fields in rows if filled_fields(fields))
    length = max(lengths, key=lambda length: (lengths[length], length), default=1)
    return length, lengths[length] / max(lengths.total(), 1)


def _is_title_of_names(fields: Sequence[str], request: Request) -> bool:
    layouts = request.given, request.remembered
    return sum(roles.is_known_name(field, layouts) for field in fields) >= 2


def find_delimiter(source: Source, head: list[str], quote: str, request: Request) -> str | None:
    """The separator that cuts the most rows into equally many fields; a header settles it."""
    merits = {}
    for delimiter in DELIMITERS:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            if delimiter == "\t":
                rows += (fields for _, fields in delimited.rows(source, head, delimiter, quote))
            else:
                rows += delimited.reader(head, delimiter, quote, strict=False)
        length, share = usual_length(rows)
        named = any(_is_title_of_names(fields, request) for fields in rows[:_MOST_TITLE_ROWS])
        if named or length > 1:
            merits[delimiter] = named, share
    return max(merits, key=merits.__getitem__, default=None)


def find_header(rows: list[list[str]], request: Request, *, surely_a_table: bool) -> int | None:
    """The place of the header among the first rows, none of which is empty."""
    length, _ = usual_length(rows)
    layouts = request.given, request.remembered
    for place, fields in enumerate(rows[:_MOST_TITLE_ROWS]):
        names = [field.strip() for field in fields]
        known = sum(roles.is_known_name(name, layouts) for name in names)
        if length == 1 and not surely_a_table:
            return 0 if roles.is_given_name(names[0], (*layouts, _PLAIN_TEXT_COLUMN)) else None
        if known >= min(2, length):
            return place
        below = rows[place + 1 :]
        table = [[row[k].strip() for row in below if k < len(row)] for k in range(len(names))]
        is_data = any(name and name in values for name, values in zip(names, table, strict=True))
        if length > 1 and (len(names) != length or filled_fields(names) < 2):
            if len(names) == length and (is_data or (known and not names[0])):
                return None if is_data else place  # the latter: a text beside an unnamed index
            continue  # a title
        later = below[:_MOST_TITLE_ROWS]
        if not is_data and any(_is_title_of_names(row, request) for row in later):
            continue  # a title that has as many fields as the table
        like_names = length > 1 and all(_LIKE_A_NAME.fullmatch(name) for name in names)
        stands_out = surely_a_table and any(
            roles.repeats(values) or (roles.is_prose(values) and " " not in name)
            for name, values in zip(names, table, strict=True)
        )
        return place if not is_data and like_names and (known or stands_out) else None
    return None


def has_training_shape(rows: list[list[str]], delimiter: str, remembered: Layout) -> bool:
    """Whether rows with no header have a label where the training file had its own."""
    length, share = usual_length(rows)
    label = remembered.label_column
    regular = delimiter == remembered.delimiter and length > 1 and share == 1
    if not (regular and isinstance(label, int) and label <= length):
        return False
    return remembered.delimiter == "\t" or not roles.is_prose([row[label - 1] for row in rows])


def names_a_column(head: list[str], request: Request) -> bool:
    cells = re.split(f"[{DELIMITERS}]", head[0].replace('"', "")) if head else []
    return any(roles.is_known_name(cell, (request.given, request.remembered)) for cell in cells)
