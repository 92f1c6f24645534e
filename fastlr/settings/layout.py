"""How to read a file. What the user leaves as None is found in the file, and a model keeps it."""

import codecs
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from fastlr.errors import InputError
from fastlr.settings import limits
from fastlr.settings.checks import is_number, require

FORMATS = (
    *("svmlight", "csv", "tsv", "jsonl", "parquet", "fasttext", "lines"),
    *("json", "xlsx", "folder", "vw", "arrow"),
)
COLUMNAR = "parquet", "arrow"
# These are written only if they are set.
OPTIONAL_FIELDS = (
    *("escapechar", "sheet", "indicators", "all_columns", "columns", "weight_column"),
    *("label_from_path", "skip_bad_rows", "group_column", "graded", "grade_range"),
)

ColumnReference = str | int  # a name, or a number from 1
Range = tuple[float, float]  # the ends of a scale of grades

_CONTENTS = {"svmlight": "svmlight data", "vw": "Vowpal Wabbit's format"}
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}

# The kinds of a table's columns.
KINDS = "text", "category", "number", "date", "vector", "ignore"
TEXT, CATEGORY, NUMBER, DATE, VECTOR, IGNORE = KINDS
FILLED_SINCE = (
    "the column {} was empty or constant in training, so the model cannot learn from it now that "
    "it has values; train anew on rows that have it"
)


def check_kind(name: object, kind: object) -> None:
    require(kind in KINDS, f"the kind of column {name!r}", kind, f"one of {', '.join(KINDS)}")


@dataclass(frozen=True)
class Layout:
    format: str | None = None
    label_column: str | int | tuple[str | int, ...] | None = None  # several hold 0 or 1 each
    text_columns: tuple[str | int, ...] = ()
    label_separator: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quotechar: str | None = None  # the empty string turns quoting off
    encoding: str | None = None
    index_base: int | bool | None = None  # of svmlight; found in training
    escapechar: str | None = None
    sheet: str | int | None = None
    indicators: int | None = None  # the length of lists that have a 0 or 1 for each label
    all_columns: bool | None = None  # None takes them where no column is the text
    columns: tuple[tuple[str, str | None], ...] | None = None  # of a table; None is by rule
    weight_column: str | int | None = None
    label_from_path: bool | None = None  # each file or folder that is named is a class
    skip_bad_rows: bool | None = None  # a model does not keep it
    group_column: str | None = None  # rows with one value of it stay on one side of every split
    graded: bool | None = None  # whether the labels are numbers on a scale, and not classes
    grade_range: Range | None = None

    def __post_init__(self) -> None:
        if self.grade_range is not None:
            ends = tuple(self.grade_range) if isinstance(self.grade_range, Iterable) else ()
            rise = len(ends) == 2 and all(map(is_number, ends)) and 0 < ends[1] - ends[0] < math.inf
            require(rise, "grade_range", self.grade_range, "two numbers, the lower one first")
            if self.graded is False:
                raise InputError("a grade range needs graded labels, so leave out --no-graded")
            object.__setattr__(self, "grade_range", tuple(map(float, ends)))
            object.__setattr__(self, "graded", True)
        columns = self.text_columns
        columns = (columns,) if isinstance(columns, str | int) else tuple(columns)
        object.__setattr__(self, "text_columns", columns)
        if self.columns is not None:
            pairs = self.columns.items() if isinstance(self.columns, Mapping) else self.columns
            are_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs)
            require(are_pairs, "columns", self.columns, "a dict from names to kinds")
            kinds = {str(name): kind and str(kind).strip().lower() for name, kind in pairs}
            for name, kind in kinds.items():
                check_kind(name, IGNORE if kind is None else kind)
            object.__setattr__(self, "columns", tuple(kinds.items()) or None)
        if not isinstance(self.label_column, str | int | None):
            labels = tuple(dict.fromkeys(self.label_column))
            object.__setattr__(self, "label_column", labels if labels[1:] else (*labels, None)[0])
        for name in "delimiter", "quotechar", "label_separator", "escapechar":
            value = getattr(self, name)
            object.__setattr__(self, name, value and _SPELLED_OUT.get(value.lower(), value))
        require(
            self.format in (None, *FORMATS), "format", self.format, f"one of {', '.join(FORMATS)}"
        )
        delimiter, quote = self.delimiter, self.quotechar
        usable = delimiter is None or (
            len(delimiter) == 1 and delimiter not in f"\r\n{quote or chr(34)}"
        )
        require(usable, "delimiter", delimiter, "one character other than the quote, or 'tab'")
        require(len(quote or "") <= 1, "quotechar", quote, "one character, or 'none'")
        escape = self.escapechar
        usable = not escape or (len(escape) == 1 and escape not in f"\r\n{delimiter or ''}")
        require(usable, "escapechar", escape, "one character other than the delimiter")
        if self.label_from_path and (self.label_column is not None or self.label_separator):
            raise InputError(
                "label_from_path (--label-from-path) reads no labels from the rows; leave it out, "
                "or the label's column and separator"
            )
        base = self.index_base
        require(
            not isinstance(base, int) or abs(base) < limits.LARGEST_INDEX,
            "index_base",
            base,
            "0 or 1",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(
                f"unknown encoding {self.encoding!r}: try latin-1 or utf-16"
            ) from error

    def with_kinds(self, kinds: Mapping[str, str | None] | None) -> "Layout":
        return replace(self, columns=tuple(kinds.items()) if kinds else None)

    def to_json(self) -> dict[str, object]:
        fields = sorted(vars(self).items())
        kept = {name: x for name, x in fields if x is not None or name not in OPTIONAL_FIELDS}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in kept.items()}

    @property
    def label_columns(self) -> tuple[ColumnReference, ...]:
        column = self.label_column
        return column if isinstance(column, tuple) else () if column is None else (column,)

    @property
    def content(self) -> str:
        """What the rows are, in words. A model takes only what it was trained on."""
        return _CONTENTS.get(self.format or "", "text")

    @property
    def is_text(self) -> bool:
        return self.content == "text"

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding or "utf-8").name in ("utf-8", "utf-8-sig")
