"""What the readers of text share: a request, the records they yield, and parts made of those."""

import collections
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastlr.errors import DataWarning
from fastlr.parts.batch import Texts
from fastlr.parts.labels import Labels
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

# (label, text). The label is None if missing, and a list in a multilabel file.
Record = tuple[Any, str]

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
    notes: Notes = field(default_factory=Notes)

    def setting(self, name: str) -> Any:
        value = getattr(self.given, name)
        return getattr(self.remembered, name) if value is None else value


@dataclass(frozen=True)
class Opened:
    layout: Layout  # complete
    records: Iterator[Record]
    lists: bool = False  # whether the file's labels are lists, even of one


def peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)


def typed_label(value: Any) -> Any:
    """Integers stay integers; any other label is a string with no outer spaces."""
    if isinstance(value, list):
        return [label for label in map(typed_label, value) if label is not None]
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, int) else str(value).strip() or None


def joined(values: Sequence[Any]) -> str:
    return "\n".join(str(value) for value in values if value is not None)


def _part(labels: list[Any], texts: list[str], *, labelled: bool) -> Texts:
    if not labelled:
        return Texts.of(texts)
    if any(isinstance(label, list) for label in labels):
        return Texts.of(
            texts, Labels.from_lists([x if isinstance(x, list) else [x] for x in labels])
        )
    return Texts.of(texts, Labels.of(labels))


def parts(source: Source, opened: Opened, request: Request, part_bytes: int) -> Iterator[Texts]:
    separator = opened.layout.label_separator
    labels: list[Any] = []
    texts: list[str] = []
    size = 0
    for label, text in opened.records:
        if request.labelled:
            if separator and isinstance(label, str):
                label = label.split(separator) if label.strip() else None
            if (label := typed_label(label)) is None:
                request.notes["skipped {} rows with no label in " + source.name] += 1
                continue
            labels.append(label)
        texts.append(text)
        size += len(text) + 64
        if size >= part_bytes:
            yield _part(labels, texts, labelled=request.labelled)
            labels, texts, size = [], [], 0
    if texts:
        yield _part(labels, texts, labelled=request.labelled)
