"""CSV and TSV as people save them: any common separator, a header or none, a title above it."""

import collections
import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fastlr.errors import InputError
from fastlr.readers import columns, delimited, lines
from fastlr.readers.columns import Choice, Sample
from fastlr.readers.delimited import Row
from fastlr.readers.layout import Layout
from fastlr.readers.records import SAMPLED_ROWS, Opened, Record, Request, peek
from fastlr.readers.source import Source

_DELIMITERS = "\t;|,"  # on a tie the first wins, being the rarer inside a text
_MOST_TITLE_ROWS = 30
_PLAIN_TEXT_COLUMN = Layout(text_columns=("text",))
_LIKE_A_NAME = re.compile(r"[^\W\d][\w.:#()/%-]*( [\w.:#()/%-]+){0,2}|")


def _filled(fields: Sequence[str]) -> int:
    return sum(1 for field in fields if field.strip())


def _usual_width(rows: Iterable[Sequence[str]]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    widths = collections.Counter(len(fields) for fields in rows if _filled(fields))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    return width, widths[width] / max(widths.total(), 1)


def _is_title_of_names(fields: Sequence[str], request: Request) -> bool:
    layouts = request.given, request.remembered
    return sum(columns.is_known_name(field, layouts) for field in fields) >= 2


def _find_delimiter(source: Source, head: list[str], quote: str, request: Request) -> str | None:
    """The separator that cuts the most rows into equally many fields; a header settles it."""
    merits = {}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            if delimiter == "\t":
                rows += (fields for _, fields in delimited.rows(source, head, delimiter, quote))
            else:
                rows += delimited.reader(head, delimiter, quote, strict=False)
        width, share = _usual_width(rows)
        named = any(_is_title_of_names(fields, request) for fields in rows[:_MOST_TITLE_ROWS])
        if named or width > 1:
            merits[delimiter] = named, share
    return max(merits, key=merits.__getitem__, default=None)


def _is_named_as_table(source: Source) -> bool:
    return bool(re.search(r"\.[ct]sv(\.\w+)?$", source.name.lower()))


def _find_header(rows: list[list[str]], request: Request, *, surely_a_table: bool) -> int | None:
    """The place of the header among the first rows, none of which is empty."""
    width, _ = _usual_width(rows)
    layouts = request.given, request.remembered
    for place, fields in enumerate(rows[:_MOST_TITLE_ROWS]):
        names = [field.strip() for field in fields]
        known = sum(columns.is_known_name(name, layouts) for name in names)
        if width == 1 and not surely_a_table:
            return 0 if columns.is_given_name(names[0], (*layouts, _PLAIN_TEXT_COLUMN)) else None
        if known >= min(2, width):
            return place
        below = rows[place + 1 :]
        table = [[row[k].strip() for row in below if k < len(row)] for k in range(len(names))]
        is_data = any(name and name in values for name, values in zip(names, table, strict=True))
        if width > 1 and (len(names) != width or _filled(names) < 2):
            if len(names) == width and (is_data or (known and not names[0])):
                return None if is_data else place  # the latter: a text beside an unnamed index
            continue  # a title
        later = below[:_MOST_TITLE_ROWS]
        if not is_data and any(_is_title_of_names(row, request) for row in later):
            continue  # a title that has as many fields as the table
        like_names = width > 1 and all(_LIKE_A_NAME.fullmatch(name) for name in names)
        stands_out = surely_a_table and any(
            columns.repeats(values) or (columns.is_prose(values) and " " not in name)
            for name, values in zip(names, table, strict=True)
        )
        return place if not is_data and like_names and (known or stands_out) else None
    return None


def _records(
    source: Source, rows: Iterable[Row], sample: Sample, choice: Choice, request: Request
) -> Iterator[Record]:
    width, label, texts = len(sample.columns), choice.label, choice.texts
    header = None if sample.names is None else list(sample.names)
    named = (
        width if header is None else max(k + 1 for k in range(width) if header[k].strip() or not k)
    )
    named = max(named, max(texts) + 1, 0 if label is None else label + 1)
    for line, fields in rows:
        if not any(map(str.strip, fields)):
            if not request.labelled and (width == 1 or len(fields) > 1):
                yield None, ""  # predictions must line up with the rows of a sheet
            continue
        if fields == header:  # where files were joined
            continue
        if len(fields) != width:
            if _filled(fields[width:]) or len(fields) <= min(texts):
                raise source.error(
                    line,
                    f"this row has {len(fields)} fields where the table has {width}; "
                    "quote a text that holds the separator, or name the --delimiter",
                )
            fields += [""] * (width - len(fields))
        if named < width and _filled(fields[named:]):
            request.notes["ignored what {} rows have in the unnamed columns of " + source.name] += 1
        text = fields[texts[0]] if len(texts) == 1 else "\n".join(fields[k] for k in texts)
        yield None if label is None else fields[label], text


def _has_training_shape(rows: list[list[str]], remembered: Layout) -> bool:
    """Whether rows with no header have a label where the training file had its own."""
    width, share = _usual_width(rows)
    label = remembered.label_column
    if not (width > 1 and share == 1 and isinstance(label, int) and label <= width):
        return False
    return remembered.delimiter == "\t" or not columns.is_prose([row[label - 1] for row in rows])


def open_table(source: Source, layout: Layout, request: Request) -> Opened:
    given, quote = request.given, request.setting("quotechar")
    quote = '"' if quote is None else quote
    head, all_lines = peek(source.lines(layout), SAMPLED_ROWS)
    delimiter = given.delimiter or ("\t" if given.format == "tsv" else None)
    remembered = request.remembered.delimiter
    if delimiter is None and remembered and remembered not in _DELIMITERS:
        delimiter = remembered if any(remembered in line for line in head) else None
    found = delimiter or _find_delimiter(source, head, quote, request)
    if found is None and request.labelled:
        raise InputError(
            f"{source.name}: found no columns, no __label__ and no index:value pairs; "
            "name the --delimiter or the --format"
        )
    delimiter = found or ("," if ".csv" in source.name.lower() else "\t")
    # To predict, a file holds one text a line unless something says that it is a table.
    declared = given.format or given.text_columns or given.delimiter
    surely_a_table = bool(request.labelled or declared or _is_named_as_table(source))
    try:
        sampled, rows = peek(delimited.rows(source, all_lines, delimiter, quote), SAMPLED_ROWS)
    except InputError:
        if surely_a_table or _names_a_column(head, request):
            raise
        return lines.open_lines(source, layout, request)
    sampled = [(line, fields) for line, fields in sampled if _filled(fields)]
    filled = [fields for _, fields in sampled]
    place = (
        None
        if given.header is False
        else _find_header(filled, request, surely_a_table=surely_a_table)
    )
    place = 0 if place is None and given.header and filled else place
    same_shape = delimiter == remembered and _has_training_shape(filled, request.remembered)
    if place is None and not (surely_a_table or same_shape):
        return lines.open_lines(source, layout, request)

    names = None if place is None else filled[place]
    body = filled if place is None else filled[place + 1 :]
    width = _usual_width(body)[0] if names is None else len(names)
    table = [[row[k] if k < len(row) else "" for row in body] for k in range(width)]
    sample = Sample(source.name, names, table)
    choice = sample.choose(given, request.remembered, labelled=request.labelled)
    first_line = 0 if place is None else sampled[place][0] + 1
    data = (row for row in rows if row[0] >= first_line)
    kind = "tsv" if delimiter == "\t" else "csv"
    layout = replace(layout, format=kind, delimiter=delimiter, quotechar=quote, header=bool(names))
    return Opened(sample.described(layout, choice), _records(source, data, sample, choice, request))


def _names_a_column(head: list[str], request: Request) -> bool:
    cells = re.split(f"[{_DELIMITERS}]", head[0].replace('"', "")) if head else []
    return any(columns.is_known_name(cell, (request.given, request.remembered)) for cell in cells)
