"""Detect a file's format from its first lines, and a table's separator, header and title."""

import collections
import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastlr.errors import DataWarning, InputError
from fastlr.parts.columns import normal
from fastlr.read import delimited
from fastlr.read.delimited import Dialect, Row
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing import roles
from fastlr.read.sniffing.sample import Sample, is_prose, repeats, rows_to_look_at
from fastlr.read.source import ARROW, PARQUET, ZIP, Block, Head, Source, count_lines
from fastlr.settings import limits
from fastlr.settings.layout import Layout

_NUMBER, _COMMENT = rb"(\d{1,18})", rb"(?:#[^\r\n]*+)"
_COUNTS = re.compile(
    rb"((?:\s|%b)*+)%b[ \t]++%b[ \t]++%b[ \t]*+%b?(?=[\r\n])" % (_COMMENT, *[_NUMBER] * 3, _COMMENT)
)

_SAVE_AGAIN = "which fastlr does not read; save its rows as Parquet or CSV"
_OTHER_FORMATS = {
    rb"FEA1\0": f"in Feather's first format, {_SAVE_AGAIN}",
    rb"ORC[\0-\x1f]": f"an ORC file, {_SAVE_AGAIN}",
    rb"Obj\x01": f"an Avro file, {_SAVE_AGAIN}",
    rb"SQLite format 3\0": f"an SQLite database, {_SAVE_AGAIN}",
    rb"\x80[\x02-\x05][\x95c}\]]": f"a pickle, {_SAVE_AGAIN}",
    rb"\x93NUMPY|\x89HDF": f"a file of arrays, {_SAVE_AGAIN}",
    rb"PAR1\x15|PK\x03\x04": "a compressed Parquet file or workbook; decompress it",
    rb"ARROW1\0|\xff{4}": "a compressed Arrow file; decompress it",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "compressed with LZ4; decompress it, as lz4 -d does",
    rb"\xff\x06\0\0sNaPpY|\x1f\x9d|\x5d\0\0|LZIP\x01|\x89LZO": "compressed in a way that fastlr "
    "does not read; decompress it, or use gzip, bzip2, xz or Zstandard",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it, and name its file or folder",
    rb"%PDF-|\{\\rtf": "a PDF or RTF document; save its text as a plain file",
    rb"\s*WARC/[\d.]+\r?\n": "a web archive (WARC or WET); write each page's text as JSON Lines "
    "first, as warcio or datatrove can",
    rb"From \S+ [^\n]*\d{4}[^\n]*\n[\w-]+: ": "an mbox of e-mails; write each message's text as "
    "JSON Lines first, as Python's mailbox module can",
    rb"(?i)\s*<(!doctype html|html[\s>]|\?xml |\w[^>\n]*>\s*\n\s*<)": "an HTML or XML page, "
    "such as a failed download leaves; fetch it again, or use --format lines for a text a line",
    rb".{257}ustar[\0 ]{1,2}[\x000]": "a tar archive; unpack it, and name its file or folder",
    rb"version https://git-lfs": "only a pointer to its data; fetch that with git lfs pull",
}
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__((?:\S|[\xa0\u2007\u202f])*+)\s*", re.IGNORECASE)

_DECIMAL = r"[-+]?+[.\d]++(?:[eE][-+]?+\d++)?+"
# After a label, a value may be anything, so that the reader can name a bad one.
_SVMLIGHT_ROW = re.compile(
    rf"(?i){_DECIMAL}(, ?+{_DECIMAL})*+( (qid|sid|cost|-?\d++):[^\s:]*+)++"
    rf"|(qid:\d++ )?+-?\d++:{_DECIMAL}( -?\d++:{_DECIMAL})*+"
)
_JSON_LINE = re.compile(r'\s*+\{\s*+"')
_JSON_DOCUMENT = re.compile(r'\s*+(\[\s*+(\{\s*+["}]|\]\s*+\Z)|\{[ \t]*+[\r\n]\s*+")')
_LABEL_ALONE = re.compile(r"\s*+[-+]?[.\d][-+.\deE]*+\s*+")
_BEFORE_A_BAR = r"(?:[-+.\deE:,]++[ \t]++){1,3}[^\s|,]*+[ \t]*+\|"  # a label, a weight and a tag
# A namespace that is set off from the label; only features with values; or a named one among them.
_VOWPAL_WABBIT = re.compile(
    r"(\d++\t)?([-+.\deE:,]++ ++|shared ++){1,3}[^\s|,]*+\|[^\s|]++ ++\S"
    rf"|[-+.\deE:, \t]*+('[^\s|]*+)?\|\S*+( ++[^\s:]*+:{_DECIMAL})++\s*+($|\|)"
    rf"|(?:{_BEFORE_A_BAR}|[ \t]*+\|).*?\s[^\s\d:|][^\s:|]*+:{_DECIMAL}(?![^\s|])"
)
_MAYBE_VOWPAL_WABBIT = re.compile(_BEFORE_A_BAR)
_STRUCTURED_NAME = re.compile(r"(?i)(\.(?:(?:nd)?jsonl?|parquet|arrow|feather|xlsx))(\.\w+)?$")
_MOST_COMMENTS, _LINES_LOOKED_AT, _ENOUGH_JSON = 5, 50, 4000

DELIMITERS = "\t;|,"  # on a tie the first wins, being the rarer inside a text
_MOST_TITLE_ROWS, _LONGEST_LOOK = 30, 1 << 16
_PLAIN_TEXT_COLUMN = Layout(text_columns=("text",))
_NUMERIC = re.compile(r"[-+$(]?[.,]?\d[-+\d.,:/eE%) ]*+")  # dates and times too
_NO_VALUES = frozenset({"na", "n/a", "nan", "null", "none", "?", "-", ".", "inf", "-inf"})
_LIKE_A_NAME = re.compile(r"[^\W\d][\w.:#()/%-]*( [\w.:#()/%-]+){0,2}|")


class Counts(NamedTuple):
    """The first line of an extreme-classification file: rows, features and labels."""

    rows: int
    features: int
    labels: int
    line: int  # that they stand on

    def removed_from(self, block: Block) -> Block:
        """Return the block without this line. The other lines keep their numbers."""
        found = _COUNTS.match(block.text) if block.first_line == 1 else None
        return block if found is None else Block(block.text[found.end() :], self.line)

    def check_rows(
        self, source: Source, layout: Layout, rows: int, lines: int | None = None
    ) -> Notes:
        """Compare the count with the `rows` that were read from the file's `lines`."""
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
    """Return the first filled lines. A long comment above them is cut short."""
    if opening.startswith(b'{"'):  # which saves a small shard of JSON a twentieth of its time
        opening = opening[:_ENOUGH_JSON]
    lines = opening.decode(errors="replace").split("\n")
    lines = [line[:2000].rstrip("\r") for line in lines if line.strip()]
    comments = len(list(itertools.takewhile(lambda x: x.lstrip().startswith(("%", "#")), lines)))
    return (lines[: min(comments, _MOST_COMMENTS)] + lines[comments:])[:_LINES_LOOKED_AT]


def _most(pattern: re.Pattern[str], lines: list[str]) -> bool:
    return sum(1 for line in lines if pattern.match(line)) * 2 > len(lines)


def _has_header(head: list[str]) -> bool:
    """Return whether the first line names tab-separated columns, as it may above times such as
    09:30."""
    names = head[0].split("\t")
    is_even = len(names) > 1 and {line.count("\t") for line in head} == {len(names) - 1}
    return is_even and all(map(_LIKE_A_NAME.fullmatch, names)) and ":" not in head[0]


def _recognised(source: Source, layout: Layout, head: list[str]) -> str | None:
    """Return the format that these lines have, or None if they may be a table."""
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
    enough = (matches * 2 >= len(rows) and not _has_header(head)) or counts_of(source, layout)
    return "svmlight" if matches and enough else None


def is_data_file(source: Source, layout: Layout) -> bool:
    """Return whether its content shows a data format. CSV cannot be told from a text in this
    way."""
    if source.magic.startswith((PARQUET, *ARROW)):
        return True
    try:
        head = _first_lines(source.opening(layout))
    except InputError:  # the damage is named when its turn comes
        return source.is_compressed
    return bool(head and _recognised(source, layout, head))


def _table_or_not(source: Source, head: list[str], request: Request) -> str:
    statements = [word for line in head if (word := line.split()[0].lower())[0] != "%"]
    is_named = ".arff" in source.name.lower() and not statements
    if is_named or (statements[:1] == ["@relation"] and "@attribute" in statements):
        raise InputError(f"{source.name} is ARFF, which fastlr does not read; save it as CSV")
    if ".json" in source.name.lower() and head[0].startswith(("[[", '["')):
        return "json"  # whose reader says that each row must be an object
    if request.given.delimiter or request.remembered.delimiter == "|":
        return "csv"
    is_like_training = request.remembered.delimiter == "\t" and "\t" in head[0]
    if _most(_VOWPAL_WABBIT, head) and not is_like_training:
        return "vw"
    if _most(_MAYBE_VOWPAL_WABBIT, head) and not request.remembered.format:
        message = "is read as a table; if it has Vowpal Wabbit's format, use --format vw"
        warnings.warn(f"{source.name} {message}", DataWarning, stacklevel=2)  # an error may follow
    return "csv"


def _refuse_other_formats(source: Source) -> None:
    """Name a format that fastlr does not read. It would else be refused for its encoding, or be
    read as text with some junk in it."""
    opening = source.opening(Layout())
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, opening, re.DOTALL):
            raise InputError(f"{source.name} is {what}")


def detect_format(source: Source, layout: Layout, request: Request) -> str:
    if source.magic.startswith(PARQUET):
        return "parquet"
    if source.magic.startswith(ARROW):
        return "arrow"
    if source.magic.startswith(ZIP):
        return "xlsx"
    if source.magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{source.name} is an .xls workbook, or has a password; save it as .xlsx or CSV"
        )
    _refuse_other_formats(source)
    if request.remembered.format in ("svmlight", "vw"):
        return request.remembered.format
    if b"\0" in (opening := source.opening(layout))[:4]:
        raise source.error(1, "this is not UTF-8; name the file's encoding with --encoding")
    if not (head := _first_lines(opening)):
        return "fasttext" if request.labelled else "lines"  # either way, no rows
    return _recognised(source, layout, head) or _table_or_not(source, head, request)


class Grid(NamedTuple):
    sample: Sample
    first_line: int  # of the data


def filled_fields(fields: Sequence[str]) -> int:
    return sum(1 for field in fields if field.strip())


def usual_length(rows: Iterable[Sequence[str]]) -> tuple[int, float]:
    """Return the commonest number of fields, and the share of rows that have it."""
    lengths = collections.Counter(len(fields) for fields in rows if filled_fields(fields))
    length = max(lengths, key=lambda length: (lengths[length], length), default=1)
    return length, lengths[length] / max(lengths.total(), 1)


def _is_title_of_names(fields: Sequence[str], request: Request) -> bool:
    return roles.count_known_names(fields, request.layouts) >= 2


def _is_over_numbers(name: str, values: Sequence[str]) -> bool:
    """Return whether a word stands above a column of numbers, as only a header's does."""
    values = [value for value in values if value and value.lower() not in _NO_VALUES]
    is_word = bool(name) and name.lower() not in _NO_VALUES and not _NUMERIC.fullmatch(name)
    return is_word and bool(values) and all(map(_NUMERIC.fullmatch, values))


def _likeliest(source: Source, head: list[str], dialect: Dialect, request: Request) -> str | None:
    """Return the separator that cuts the most rows into equally many fields; a header settles
    it."""
    merits = {}
    first = head[0][:_LONGEST_LOOK].replace('"', "") if head else ""
    present = [each for each in DELIMITERS if each in first]
    if len(present) == 1 and _is_title_of_names(first.split(present[0]), request):
        return present[0]
    for delimiter in DELIMITERS:
        rows: list[list[str]] = []
        tried = dialect._replace(delimiter=delimiter)
        with contextlib.suppress(csv.Error):
            if delimiter == "\t":
                rows += (row.fields for row in delimited.rows(source, head, 1, tried))
            else:
                rows += delimited.reader(
                    delimited.checked(source, head, 1, tried), tried, strict=False
                )
        length, share = usual_length(rows)
        named = any(_is_title_of_names(fields, request) for fields in rows[:_MOST_TITLE_ROWS])
        if named or length > 1:
            merits[delimiter] = named, share
    return max(merits, key=merits.__getitem__, default=None)


def _find_header(rows: list[list[str]], request: Request, *, surely_a_table: bool) -> int | None:
    """Return the place of the header among the first rows, none of which is empty."""
    length, _ = usual_length(rows)
    layouts = request.layouts
    for place, fields in enumerate(rows[:_MOST_TITLE_ROWS]):
        names = [field.strip() for field in fields]
        known = roles.count_known_names(names, layouts)
        if length == 1 and not surely_a_table:
            return 0 if roles.is_given_name(names[0], (*layouts, _PLAIN_TEXT_COLUMN)) else None
        is_asked_for = not roles.given_names([request.given]).isdisjoint(map(normal, names))
        if known >= min(2, length) or (
            is_asked_for and len(names) == length == filled_fields(names)
        ):
            return place
        below = [row for row in rows[place + 1 :] if not (known and row == fields)]  # joined files
        table = [[row[k].strip() for row in below if k < len(row)] for k in range(len(names))]
        # A column called "married" may have that value too.
        recurring = sum(bool(x) and x in values for x, values in zip(names, table, strict=True))
        over_numbers = sum(map(_is_over_numbers, names, table)) if surely_a_table else 0
        is_data = recurring > 0 and recurring >= over_numbers
        spare = len(names) < length and not any(filled_fields(x[len(names) :]) for x in below)
        if length > 1 and ((len(names) != length and not spare) or filled_fields(names) < 2):
            if len(names) == length and (is_data or (known and not names[0])):
                return None if is_data else place  # the latter: a text beside an unnamed index
            continue  # a title
        later = [row for row in below[:_MOST_TITLE_ROWS] if not any(map(_NUMERIC.fullmatch, row))]
        if not is_data and any(_is_title_of_names(row, request) for row in later):
            continue  # a title that has as many fields as the table
        like_names = length > 1 and all(_LIKE_A_NAME.fullmatch(name) for name in names)
        stands_out = surely_a_table and any(
            repeats(values) or (is_prose(values) and " " not in name)
            for name, values in zip(names, table, strict=True)
        )
        is_likely = over_numbers > 1 or (like_names and (known or stands_out or over_numbers))
        return place if is_likely and not is_data else None
    return None


def _has_row_names(rows: list[list[str]]) -> bool:
    """Return whether each row starts with its number, for which the header has no field, as R
    writes."""
    firsts = [row[0] for row in rows[1:] if len(row) == len(rows[0]) + 1 and row[-1]]
    is_even = len(rows) > 2 and len(rows[0]) > 1 and 2 * len(set(firsts)) > len(rows)
    return is_even and all(map(str.isdecimal, firsts)) and all(map(_LIKE_A_NAME.fullmatch, rows[0]))


def _below_comments(head: list[str]) -> list[int]:
    """Return how many lines to pass over if they are a long comment: all, or all but a header."""
    count = len(list(itertools.takewhile(lambda line: line.strip()[:1] in "#", head)))
    return [count, count - 1] if _MOST_COMMENTS < count < len(head) - 1 else []


def _has_training_shape(rows: list[list[str]], delimiter: str, remembered: Layout) -> bool:
    """Return whether rows with no header have a label where the training file had its own."""
    length, share = usual_length(rows)
    label = remembered.label_column
    regular = delimiter == remembered.delimiter and length > 1 and share == 1
    if not (regular and isinstance(label, int) and label <= length):
        return False
    return remembered.delimiter == "\t" or not is_prose([row[label - 1] for row in rows])


def _known_names(line: str, request: Request) -> int:
    cells = re.split(f"[{DELIMITERS}]", line[:_LONGEST_LOOK].replace('"', ""))
    return roles.count_known_names(cells, request.layouts)


def _refuse_leading_labels(source: Source, head: list[str], rows: list[list[str]]) -> None:
    """Refuse lines such as "spam Buy now", whose first words repeat where no column does."""
    starts = [line.split(None, 1) for line in (set(head) if rows else head) if line.strip()]
    words = [start[0] for start in starts if start[1:] and not re.search(r"[,;|]", start[0])]
    distinct, length = set(map(tuple, rows)), usual_length(rows)[0]
    columns = ([row[k] for row in distinct if k < len(row)] for k in range(min(length, 100)))
    is_spaced = 0.9 * len(starts) <= len(words) and not any("\t" in line for line in head)
    if is_spaced and len(set(words)) > 1 and repeats(words) and not any(map(repeats, columns)):
        raise InputError(
            f"{source.name}: each line looks like a label, a space and a text; put __label__ "
            "before each label, as sed 's/^/__label__/' does, or a tab after it"
        )


def _delimiter(source: Source, head: list[str], dialect: Dialect, request: Request) -> str:
    given, remembered = request.given, request.remembered.delimiter
    if given.delimiter or given.format == "tsv":
        return given.delimiter or "\t"
    if remembered and remembered not in DELIMITERS and remembered in "".join(head):
        return remembered
    found = _likeliest(source, head, dialect, request)
    if found is None and request.labelled and not source.partition:
        _refuse_leading_labels(source, head, [])
        raise InputError(
            f"{source.name}: found no columns, no __label__ and no index:value pairs; "
            "name the --delimiter or the --format. For a file for each class, use --format lines"
        )
    return found or ("," if ".csv" in source.name.lower() else "\t")


def check_plain_lines(source: Source, request: Request) -> None:
    """Refuse to take a file for a text on each line if its name promises something else."""
    if (promised := _STRUCTURED_NAME.search(source.name)) and not request.given.format:
        raise InputError(
            f"{source.name} has no rows in the format that {promised[1]} stands for; fetch or "
            "write it again, or use --format lines if each line is a text"
        )


def grid_of(
    source: Source, rows: list[Row], request: Request, *, surely_a_table: bool = True
) -> Grid:
    rows = [row for row in rows if filled_fields(row.fields)]
    filled, place = [row.fields for row in rows], None
    if surely_a_table and request.given.header is not False and _has_row_names(filled):
        filled[0] = ["", *filled[0]]
    if request.given.header is not False:
        place = _find_header(filled, request, surely_a_table=surely_a_table)
    if place is None and request.given.header and filled:
        place = 0
    names, body = (None, filled) if place is None else (filled[place], filled[place + 1 :])

    def column(k: int) -> list[str]:
        return [row[k] if k < len(row) else "" for row in body]

    width = usual_length(body)[0] if names is None else len(names)
    sample = Sample(source.name, names, width, column, source.partition)
    return Grid(sample, 1 if place is None else rows[place].next_line)


def find_shape(source: Source, layout: Layout, request: Request) -> tuple[Layout, Grid] | None:
    """Find the dialect and header of CSV or TSV. None for a file to predict that has one text a
    line, as is assumed unless something says that it is a table."""
    head, is_all = source.head(layout, lambda line: _known_names(line, request) >= 2)
    for skipped in _below_comments(head) if request.given.header is not False else []:
        with contextlib.suppress(InputError):
            found = _shape(source, layout, request, Head(head[skipped:], is_all), 1 + skipped)
            if found and found[0].header:  # or they may be rows that start with a hashtag
                return found
    return _shape(source, layout, request, Head(head, is_all), 1)


def _shape(
    source: Source, layout: Layout, request: Request, start: Head, first_line: int
) -> tuple[Layout, Grid] | None:
    given, quote, (head, is_all) = request.given, request.setting("quotechar"), start
    most = rows_to_look_at(min(max(map(line.count, DELIMITERS)) for line in head[-3:] or [""]))
    head, is_all = head[:most], is_all and len(head) <= most
    dialect = Dialect(",", '"' if quote is None else quote, request.setting("escapechar") or "")
    dialect = dialect._replace(delimiter=_delimiter(source, head, dialect, request))
    declared = given.format or given.text_columns or given.delimiter
    is_named = re.search(r"\.[ct]sv(\.\w+)?$", source.name.lower())
    surely_a_table = bool(request.labelled or declared or is_named or request.remembered.columns)
    try:
        rows = list(delimited.rows(source, head, first_line, dialect, is_all=is_all))
    except InputError:
        if surely_a_table or _known_names(head[0], request):
            raise
        return None
    grid = grid_of(source, rows, request, surely_a_table=surely_a_table)
    if grid.sample.names is None:
        filled = [row.fields for row in rows if filled_fields(row.fields)]
        if not (
            surely_a_table or _has_training_shape(filled, dialect.delimiter, request.remembered)
        ):
            return None
        if request.labelled and not (declared or given.label_columns or request.remembered.format):
            _refuse_leading_labels(source, head, filled)
    layout = replace(
        layout,
        format="tsv" if dialect.delimiter == "\t" else "csv",
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        escapechar=dialect.escape or None,
        header=grid.sample.names is not None,
    )
    return layout, grid
