"""A sheet of an .xlsx workbook, through openpyxl. Cells are read as a CSV file has them."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastlr.errors import InputError, missing_extra, warn_of
from fastlr.parts.columns import SheetNumber, SheetPercentage, normal
from fastlr.read import chunks
from fastlr.read.chunks import ChunkTask, TableReader
from fastlr.read.delimited import Row
from fastlr.read.formats import csv_tsv
from fastlr.read.request import Request
from fastlr.read.sniffing.detection import grid_of
from fastlr.read.sniffing.reading import Reading
from fastlr.read.source import SAMPLED_ROWS, Source
from fastlr.settings.layout import Layout

_STRINGS_SHARE = 1 / 3  # of the memory budget
_UNCALCULATED = (
    "cells hold formulas that were never calculated, and so have no true value; open the workbook "
    "in a spreadsheet, and save it again"
)
_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")  # how a workbook writes line breaks and the like
_LITERAL = re.compile(r'"[^"]*+"?|\\.')  # in a number's format
_FORMULA = re.compile(rb'<c r="([A-Z]{1,3})\d++"([^<>]*+)><f[^<]*+(?:</f>)?(?:<v>([^<]*+))?')


@contextlib.contextmanager
def _named_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have several kinds
        raise InputError(f"{source.name}: this workbook is cut or damaged") from error


def _check_archive(source: Source, memory: int | None) -> None:
    with zipfile.ZipFile(source.path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    if "xl/workbook.xml" not in sizes:
        raise InputError(
            f"{source.name} is a zip file, but no .xlsx workbook; unpack it, or save as CSV"
        )
    strings = sizes.get("xl/sharedStrings.xml", 0)
    if memory and strings > _STRINGS_SHARE * memory:
        raise InputError(
            f"{source.name}: a workbook keeps its texts in one table, which must be held whole and "
            f"here has {strings / 1e6:.0f} MB; raise --memory, or save the sheet as CSV"
        )


def _sheet(source: Source, book: Any, request: Request) -> Any:
    sheets, wanted = book.worksheets, request.setting("sheet")
    named = [
        sheet for sheet in sheets if wanted is not None and normal(sheet.title) == normal(wanted)
    ]
    if not named and (given := request.given.sheet) is not None:
        if str(given).isdecimal() and 1 <= int(given) <= len(sheets):
            return sheets[int(given) - 1]
        listed = ", ".join(f"{k} {sheet.title!r}" for k, sheet in enumerate(sheets, 1))
        raise InputError(f"{source.name} has no sheet {given!r}; --sheet takes one of: {listed}")
    sheet = (named or [each for each in sheets if each.sheet_state == "visible"] or sheets)[0]
    if not named and wanted is not None and sheets[1:]:
        request.notes.doubt(
            f"{source.name} has no sheet {wanted!r}, which training read; "
            f"took {sheet.title!r}, or name one with --sheet"
        )
    return sheet


def _as_field(cell: Any) -> str:
    if isinstance(value := cell.value, str):
        return _CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    written = f"{value:.15g}" if isinstance(value, float) else str(value)
    is_percentage = "%" in _LITERAL.sub("", cell.number_format) and "e" not in written
    return SheetPercentage(written) if is_percentage else SheetNumber(written)


def _uncalculated(source: Source, book: Any, sheet: Any) -> Counter[int]:
    """Count each column's formulas that have no value, which openpyxl gives as empty cells. Some
    writers put 0 for all of them instead."""
    from openpyxl.utils import column_index_from_string

    empty, zeros, rest, all_zero = Counter[int](), Counter[int](), b"", True
    with _named_errors(source), sheet._get_source() as xml:
        while piece := xml.read(1 << 20):
            rows, _, rest = (rest + piece).rpartition(b"</row>")
            for letters, marks, value in _FORMULA.findall(rows) if b"<f" in rows else ():
                column = column_index_from_string(letters.decode()) - 1
                empty[column] += not value and b'"str"' not in marks
                zeros[column] += value == b"0"
                all_zero &= value == b"0"
    return zeros if all_zero and book.calculation and book.calculation.fullCalcOnLoad else empty


def _rows(source: Source, book: Any, sheet: Any) -> Iterator[Row]:
    """Yield the sheet's rows, without trailing empty cells or trailing empty rows."""
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the sheet
    last = 0
    with contextlib.closing(book), _named_errors(source):
        for number, cells in enumerate(sheet.iter_rows(), 1):
            fields = list(map(_as_field, cells))
            while fields and not fields[-1].strip():
                fields.pop()
            if fields:
                yield from (Row(k, k + 1, []) for k in range(last + 1, number))
                yield Row(last := number, number + 1, fields)


def open_workbook(source: Source, layout: Layout, request: Request) -> TableReader:
    with _named_errors(source):
        _check_archive(source, request.memory)
    try:
        import openpyxl
    except ImportError as error:
        raise missing_extra(f"the workbook {source.name}", "xlsx") from error

    with _named_errors(source), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and the like, which are not read
        # By its bytes, since openpyxl would judge a path by its suffix.
        file = open(source.path, "rb")  # noqa: SIM115
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _sheet(source, book, request)
    source = replace(source, name=f"{source.name}, sheet {sheet.title!r}")
    uncalculated = _uncalculated(source, book, sheet)
    head, rows = chunks.peek(_rows(source, book, sheet), SAMPLED_ROWS)
    if not head and book.worksheets[1:]:
        raise InputError(f"{source.name} is empty; name one of {book.sheetnames} with --sheet")
    width = max((len(row.fields) for row in head), default=0)
    padded = [row._replace(fields=row.fields + [""] * (width - len(row.fields))) for row in head]
    sample, first_line = grid_of(source, padded, request)

    if others := [name for name in book.sheetnames if name != sheet.title]:
        sample = replace(sample, hint=f". --sheet reads another sheet, such as {others[0]!r}")

    if uncalculated.total():
        sample = replace(sample, hint=f"{sample.hint}. {uncalculated.total():,} {_UNCALCULATED}")

    def tasks(reading: Reading, size: int) -> Iterator[ChunkTask]:
        missing = sum(uncalculated[column] for column in reading.columns)
        warn_of({f"{source.name}: {{}} {_UNCALCULATED}": missing})  # an error may follow from it
        with file:
            data = itertools.dropwhile(lambda row: row.line < first_line, rows)
            cells = csv_tsv.wanted_cells(source, data, reading, request.notes, ragged=True)
            for run in chunks.in_runs(cells, size) if head else ():
                yield chunks.done(chunks.transposed(run, reading.columns, source.error))

    layout = replace(layout, format="xlsx", sheet=sheet.title, header=sample.names is not None)
    return TableReader(layout, sample if head else None, tasks)
