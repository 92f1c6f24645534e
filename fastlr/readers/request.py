"""What a reader is asked for, and what it answers."""

import collections
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastlr.errors import DataWarning
from fastlr.spec.layout import Layout

# (label, text, *carried cells). The label is None if missing, and a list in a multilabel file.
Cells = tuple[Any, ...]

SAMPLED_ROWS = 1000


class Notes(collections.Counter[str]):
    """Counts of what was skipped or ignored, under a message with {} for the count."""

    def warn(self) -> None:
        for message, count in self.items():
            if count:
                warnings.warn(message.replace("{}", f"{count:,}", 1), DataWarning, stacklevel=2)


@dataclass(frozen=True)
class Request:
    given: Layout = Layout()
    remembered: Layout = Layout()  # how the model's training file was read
    labelled: bool = True  # False reads every row, and no label
    carried: tuple[str, ...] = ()  # columns that go along with their rows, as typed
    notes: Notes = field(default_factory=Notes)

    def setting(self, name: str) -> Any:
        value = getattr(self.given, name)
        return getattr(self.remembered, name) if value is None else value


@dataclass(frozen=True)
class Opened:
    layout: Layout  # complete
    cells: Iterator[Cells]
    lists: bool = False  # whether the file's labels are lists, even of one


def peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)
