"""How to read a file. What the user leaves as None is found in the file, and a model keeps it."""

import codecs
from dataclasses import dataclass
from typing import Any

from fastlr.errors import InputError
from fastlr.spec import limits
from fastlr.spec.checks import require

FORMATS = ("svmlight", "csv", "tsv", "jsonl", "parquet", "fasttext", "lines")

_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}


@dataclass(frozen=True)
class Layout:
    format: str | None = None
    label_column: str | int | None = None  # a name, or a number from 1
    text_columns: tuple[str | int, ...] = ()
    label_separator: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    quotechar: str | None = None  # the empty string turns quoting off
    encoding: str | None = None
    index_base: int | bool | None = None  # of svmlight; found in training

    def __post_init__(self) -> None:
        columns = self.text_columns
        columns = (columns,) if isinstance(columns, str | int) else tuple(columns)
        object.__setattr__(self, "text_columns", columns)
        for name in "delimiter", "quotechar", "label_separator":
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

    def to_json(self) -> dict[str, Any]:
        return {**dict(sorted(vars(self).items())), "text_columns": list(self.text_columns)}

    @property
    def is_text(self) -> bool:
        return self.format != "svmlight"

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding or "utf-8").name in ("utf-8", "utf-8-sig")
