"""The first rows of a table, column by column, and what a column looks like."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fastlr.errors import InputError, some_of
from fastlr.parts.columns import normal
from fastlr.settings.layout import ColumnReference

_NUMBER = re.compile(r"[-+]?[\d.,:/ -]+")
_LONG_FOR_A_LABEL = 40
_MOST_LISTED = 30
_CELLS_LOOKED_AT, _FEWEST_ROWS = 100_000, 64


def rows_to_look_at(width: int) -> int:
    """Return how many rows to guess by. That goes cell by cell in Python, so a wide table gets
    fewer."""
    return max(_CELLS_LOOKED_AT // max(width, 1), _FEWEST_ROWS)


def as_cell(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def repeats(cells: Sequence[str]) -> bool:
    """Return whether the cells look like labels: short, and each occurs again and again."""
    cells = filled(cells)
    short = sum(map(len, cells)) <= _LONG_FOR_A_LABEL * len(cells)
    return short and 0 < len(set(cells)) <= len(cells) * 0.6


def is_prose(cells: Sequence[str]) -> bool:
    """Return whether most cells are phrases: with spaces, or in a script that has none."""
    cells = filled(cells)
    phrases = [v for v in cells if not is_number(v) and (" " in v or max(v) >= "\u0e00")]
    return len(phrases) > len(cells) / 2


@dataclass(frozen=True)
class Sample:
    """A table's first rows. Columns count from 0: the file's own, then its key=value folders."""

    file: str
    names: Sequence[str] | None  # None if it has no header
    width: int
    fetch: Callable[[int], Sequence[Any]]
    partition: tuple[tuple[str, str], ...] = ()
    hint: str = ""  # where else the columns may be
    weights: int | None = None  # the column of sample weights, which takes no other role
    repeated: frozenset[str] = frozenset()  # names whose repeats are called NAME.1, NAME.2, …
    _fetched: dict[int, Sequence[Any]] = field(default_factory=dict)

    def values(self, column: int) -> Sequence[Any]:
        if column >= self.width:
            return [self.partition[column - self.width][1]]
        if column not in self._fetched:
            self._fetched[column] = self.fetch(column)
        return self._fetched[column]

    def cells(self, column: int) -> list[str]:
        return list(map(as_cell, self.values(column)[: rows_to_look_at(self.width)]))

    def has_lists(self, column: int) -> bool:
        return any(isinstance(value, list) for value in self.values(column))

    @cached_property
    def titles(self) -> list[str]:
        """The name of each column, or "" if it has none."""
        own, seen = [""] * self.width if self.names is None else list(self.names), Counter[str]()
        for column, name in enumerate(own):
            if name in self.repeated:
                own[column] = f"{name.strip()}.{seen[name]}" if seen[name] else name
                seen[name] += 1
        return [*own, *(key for key, _ in self.partition)]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for column, title in enumerate(self.titles):
            if title.strip() and not (column >= self.width and normal(title) in places):
                places.setdefault(normal(title), []).append(column)
        return places

    @cached_property
    def in_use(self) -> list[int]:
        """The file's own columns, less the empty ones that a spreadsheet adds."""
        own = [k for k in range(self.width) if k != self.weights]
        if self.names is not None:
            return [k for k in own if self.names[k].strip()]
        return [k for k in own if self.width == 1 or filled(self.cells(k))]

    @property
    def folders(self) -> list[int]:
        """The key=value folders that no column of the same name hides."""
        added = range(self.width, len(self.titles))
        return [k for k in added if self._places.get(normal(self.titles[k])) == [k]]

    def refusal(self, problem: str, option: str) -> InputError:
        shown = range(min(len(self.titles), _MOST_LISTED))
        names = [
            self.titles[k] or ("" if self.names else (self.cells(k) or [""])[0][:20]) for k in shown
        ]
        listed = ", ".join(f"{number} {name!r}" for number, name in enumerate(names, 1))
        return InputError(
            f"{self.file}: {problem}; name one with {option}. The columns are: {listed}{self.hint}"
        )

    def find(self, column: ColumnReference) -> int | None:
        if isinstance(column, str) and (found := self._places.get(normal(column))):
            found = [k for k in found if self.titles[k] == column] or found
            if len(found) > 1:
                raise self.refusal(f"two columns are called {column!r}", "its number")
            return found[0]
        numbered = str(column).isdecimal() and 1 <= int(column) <= len(self.titles)
        return int(column) - 1 if numbered else None

    def require(self, column: ColumnReference, option: str) -> int:
        if (found := self.find(column)) is None:
            raise self.refusal(f"there is no column {column!r}", option)
        return found

    def reference(self, column: int) -> ColumnReference:
        """Return its name where that is unambiguous, or else its number."""
        title = self.titles[column]
        alike = self._places.get(normal(title), ())
        is_own = [k for k in alike if len(alike) == 1 or self.titles[k] == title.strip()] == [
            column
        ]
        return title.strip() if is_own else column + 1

    def listed(self, columns: Sequence[int], joint: str = " and ") -> str:
        return some_of([repr(self.reference(k)) for k in columns], 8, joint)
