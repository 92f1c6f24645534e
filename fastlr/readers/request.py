"""What a reader is asked for, and the notes that it leaves."""

import collections
from dataclasses import dataclass, field
from typing import Any

from fastlr.errors import warn_of
from fastlr.spec.layout import Layout


class Notes(collections.Counter[str]):
    """Counts of what was skipped or ignored, under a message with {} for the count; and doubts."""

    def doubt(self, message: str) -> None:
        self[message] = 1

    def warn(self) -> None:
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
    finds_rows: bool = False  # before a file scatters, since some of its rows have several lines

    def setting(self, name: str) -> Any:
        value = getattr(self.given, name)
        return getattr(self.remembered, name) if value is None else value

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.given, self.remembered
