"""CSV and TSV as people save them: any common separator, a header or none, a title above it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fastlr.errors import InputError
from fastlr.readers import delimited
from fastlr.readers.delimited import Row
from fastlr.readers.formats import lines
from fastlr.readers.request import SAMPLED_ROWS, Cells, Opened, Request, peek
from fastlr.readers.sniffing import shape
from fastlr.readers.sniffing.roles import Choice, Sample
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout


def _is_named_as_table(source: Source) -> bool:
    return bool(re.search(r"\.[ct]sv(\.\w+)?$", source.name.lower()))


def _cells(
    source: Source, rows: Iterable[Row], sample: Sample, choice: Choice, request: Request
) -> Iterator[Cells]:
    length, label, texts = len(sample.columns), choice.label, choice.texts
    header = None if sample.names is None else list(sample.names)
    named = (
        length
        if header is None
        else max(k + 1 for k in range(length) if header[k].strip() or not k)
    )
    named = max(named, max(texts) + 1, 0 if label is None else label + 1)
    for line, fields in rows:
        if not any(map(str.strip, fields)):
            if not request.labelled and (length == 1 or len(fields) > 1):
                # Predictions must line up with the rows of a sheet.
                yield None, "", *[""] * len(choice.carried)
            continue
        if fields == header:  # where files were joined
            continue
        if len(fields) != length:
            if shape.filled_fields(fields[length:]) or len(fields) <= min(texts):
                raise source.error(
                    line,
                    f"this row has {len(fields)} fields where the table has {length}; "
                    "quote a text that holds the separator, or name the --delimiter",
                )
            fields += [""] * (length - len(fields))
        if named < length and shape.filled_fields(fields[named:]):
            request.notes["ignored what {} rows have in the unnamed columns of " + source.name] += 1
        text = fields[texts[0]] if len(texts) == 1 else "\n".join(fields[k] for k in texts)
        cells = None if label is None else fields[label], text
        yield (*cells, *(fields[k] for k in choice.carried)) if choice.carried else cells


def _delimiter(source: Source, head: list[str], quote: str, request: Request) -> str:
    given, remembered = request.given, request.remembered.delimiter
    if given.delimiter or given.format == "tsv":
        return given.delimiter or "\t"
    if remembered and remembered not in shape.DELIMITERS and remembered in "".join(head):
        return remembered
    found = shape.find_delimiter(source, head, quote, request)
    if found is None and request.labelled:
        raise InputError(
            f"{source.name}: found no columns, no __label__ and no index:value pairs; "
            "name the --delimiter or the --format"
        )
    return found or ("," if ".csv" in source.name.lower() else "\t")


def open_table(source: Source, layout: Layout, request: Request) -> Opened:
    given, quote = request.given, request.setting("quotechar")
    quote = '"' if quote is None else quote
    head, all_lines = peek(source.lines(layout), SAMPLED_ROWS)
    delimiter = _delimiter(source, head, quote, request)
    # To predict, a file holds one text a line unless something says that it is a table.
    declared = given.format or given.text_columns or given.delimiter
    surely_a_table = bool(request.labelled or declared or _is_named_as_table(source))
    try:
        sampled, rows = peek(delimited.rows(source, all_lines, delimiter, quote), SAMPLED_ROWS)
    except InputError:
        if surely_a_table or shape.names_a_column(head, request):
            raise
        return lines.open_lines(source, layout, request)
    sampled = [(line, fields) for line, fields in sampled if shape.filled_fields(fields)]
    filled = [fields for _, fields in sampled]
    place = None
    if given.header is not False:
        place = shape.find_header(filled, request, surely_a_table=surely_a_table)
    if place is None and given.header and filled:
        place = 0
    same_shape = shape.has_training_shape(filled, delimiter, request.remembered)
    if place is None and not (surely_a_table or same_shape):
        return lines.open_lines(source, layout, request)

    names = None if place is None else filled[place]
    body = filled if place is None else filled[place + 1 :]
    length = shape.usual_length(body)[0] if names is None else len(names)
    table = [[row[k] if k < len(row) else "" for row in body] for k in range(length)]
    sample = Sample(source.name, names, table)
    choice = sample.choose(request)
    first_line = 0 if place is None else sampled[place][0] + 1
    data = (row for row in rows if row[0] >= first_line)
    kind = "tsv" if delimiter == "\t" else "csv"
    layout = replace(layout, format=kind, delimiter=delimiter, quotechar=quote, header=bool(names))
    return Opened(sample.described(layout, choice), _cells(source, data, sample, choice, request))
