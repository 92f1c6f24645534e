"""What a reader is asked for, and the notes that it leaves."""

import collections
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastlr.errors import BadRow, DataWarning, warn_of
from fastlr.parts.columns import normal
from fastlr.read.source import Source
from fastlr.settings.layout import IGNORE, Layout

MOST_BAD_ROWS = 5  # that are named


class Notes(collections.Counter[str]):
    """Counts of what was skipped or ignored, under a message with {} for the count; and doubts."""

    def __init__(self, counts: Mapping[str, int] | None = None) -> None:
        self.bad_rows: list[BadRow] = []  # all that it was told of, but only the first of others'
        super().__init__(counts)

    def __reduce__(self) -> tuple[type, tuple[dict[str, int]], dict[str, list[BadRow]]]:
        return Notes, (dict(self),), vars(self)

    def doubt(self, message: str) -> None:
        self[message] = 1

    def skip(self, source: Source, row: BadRow) -> None:
        """Count a bad row, or raise it if such rows are not to be skipped."""
        if not source.skips_bad_rows:
            raise row
        self["skipped {} rows that cannot be parsed"] += 1
        self.bad_rows.append(BadRow(str(row), row.problem, row.line))  # with no traceback

    def update(self, others: Mapping[str, int] | None) -> None:  # type: ignore[override]
        super().update(others)
        if isinstance(others, Notes):
            self.bad_rows = (self.bad_rows + others.bad_rows)[:MOST_BAD_ROWS]

    def clear(self) -> None:
        super().clear()
        self.bad_rows = []

    def warn(self) -> None:
        for row in self.bad_rows:
            warnings.warn(f"skipped {row}", DataWarning, stacklevel=2)
        warn_of(self)
        self.clear()


@dataclass(frozen=True)
class Request:
    given: Layout = Layout()
    remembered: Layout = Layout()  # how the model's training file was read
    labelled: bool = True  # False reads every row, and no label
    passthrough: tuple[str, ...] = ()  # columns that go along with their rows, as typed
    memory: int | None = None  # the budget, if the user has set one
    notes: Notes = field(default_factory=Notes)
    traced: bool = False  # each row's file and line go along with it too
    keeps_types: bool = False  # a Parquet file's passthrough columns stay its own arrays
    updates: bool = False  # the rows are for a model to learn from, though it has a layout
    unfilled: Sequence[str] = ()  # the columns that were of no use when that model was trained
    has_model: bool = False  # which no guess at the text may mislead
    verbatim: bool = False  # each row goes along too, just as its file has it
    added_column: str | None = None  # that those rows will get at their end
    folder_keys: Sequence[str] = ()  # of key=value folders, which those rows will get too
    is_passing: bool = False  # no row is kept, so cells may stay where the scanner has found them

    def setting(self, name: str) -> Any:
        value = getattr(self.given, name)
        return getattr(self.remembered, name) if value is None else value

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.given, self.remembered

    @property
    def names(self) -> list[str]:
        """The names of all columns that are asked for, or that training used."""
        columns: list[Any] = [*self.passthrough, self.given.weight_column]
        for layout in self.layouts:
            columns += [*layout.label_columns, *layout.text_columns]
            columns += [name for name, kind in layout.columns or () if kind != IGNORE]
        return list(dict.fromkeys(name for name in columns if isinstance(name, str)))

    def nested_names(self, keys: Iterable[str]) -> list[str]:
        """Return the dotted names that are not among a file's own `keys`."""
        dotted = {normal(name): name for name in self.names if "." in name}
        own = set(map(normal, keys)) if dotted else set()
        return [name for spelling, name in dotted.items() if spelling not in own]
