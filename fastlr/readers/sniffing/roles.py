"""Which columns hold the label and the text: found when it is plain, asked for when not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastlr.errors import InputError
from fastlr.readers.request import Request
from fastlr.spec.layout import Layout

_LABEL_NAMES = "label class category categories target sentiment tag intent topic polarity y"
_TEXT_NAMES = (
    "text sentence review content body message document comment tweet title description "
    "question utterance headline abstract summary"
)
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]+")
_LONG_FOR_A_LABEL = 40


def normal(name: Any) -> str:
    return " ".join(str(name).casefold().replace("_", " ").split())


def _is_named(name: str, known: str) -> bool:
    return name.removesuffix("s") in known.split() or name in known.split()


def is_given_name(cell: str, layouts: Sequence[Layout]) -> bool:
    given = [c for layout in layouts for c in (layout.label_column, *layout.text_columns)]
    return normal(cell) in {normal(c) for c in given if isinstance(c, str) and not c.isdecimal()}


def is_known_name(cell: str, layouts: Sequence[Layout]) -> bool:
    return is_given_name(cell, layouts) or _is_named(normal(cell), f"{_LABEL_NAMES} {_TEXT_NAMES}")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def repeats(values: Sequence[str]) -> bool:
    """Like labels: short, and each occurs again and again."""
    filled = [value.strip() for value in values if value.strip()]
    short = sum(map(len, filled)) <= _LONG_FOR_A_LABEL * len(filled)
    return short and 0 < len(set(filled)) <= len(filled) * 0.6


def is_prose(values: Sequence[str]) -> bool:
    """Mostly phrases: with spaces, or in a script that has none."""
    filled = [value.strip() for value in values if value.strip()]
    phrases = [v for v in filled if not is_number(v) and (" " in v or max(v) >= "\u0e00")]
    return len(phrases) > len(filled) / 2


@dataclass(frozen=True)
class Choice:
    label: int | None
    texts: tuple[int, ...]
    carried: tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """The first rows of a table, as strings. `names` is None if it has no header."""

    file: str
    names: Sequence[str] | None
    columns: Sequence[Sequence[str]]

    def _refuse(self, problem: str, option: str) -> InputError:
        names = self.names or [(values or [""])[0][:20] for values in self.columns]
        listed = ", ".join(f"{number} {name!r}" for number, name in enumerate(names[:30], 1))
        return InputError(
            f"{self.file}: {problem}; name one with {option}. The columns are: {listed}"
        )

    def _find(self, column: str | int) -> int | None:
        names = list(self.names or ())
        found = [k for k, name in enumerate(names) if name == column]
        found = found or [k for k, name in enumerate(names) if normal(name) == normal(column)]
        if len(found) > 1 and isinstance(column, str):
            raise self._refuse(f"two columns are called {column!r}", "its number")
        if found and isinstance(column, str):
            return found[0]
        numbered = str(column).isdecimal() and 1 <= int(column) <= len(self.columns)
        return int(column) - 1 if numbered else None

    def _require(self, column: str | int, option: str) -> int:
        if (found := self._find(column)) is None:
            raise self._refuse(f"there is no column {column!r}", option)
        return found

    def _named(self, among: Sequence[int], known: str) -> list[int]:
        """The column called by the first of the `known` names, or else all called by any."""
        names = [normal(name) for name in self.names or [""] * len(self.columns)]
        first = [k for k in among if _is_named(names[k], known.split()[0])]
        return first or [k for k in among if _is_named(names[k], known)]

    def _guess_label(self, among: Sequence[int], texts: Sequence[int]) -> list[int]:
        among = [k for k in among if k not in texts]
        if named := self._named(among, _LABEL_NAMES):
            return named
        if texts and len(among) == 1:
            return among
        repeating = [k for k in among if repeats(self.columns[k])]
        return (
            repeating
            if len(repeating) == 1
            else [k for k in among if not is_prose(self.columns[k])]
        )

    def _guess_texts(self, among: Sequence[int]) -> list[int]:
        if len(among) == 1 and not all(map(is_number, self.columns[among[0]][:1] or [""])):
            return list(among)
        prose = [k for k in among if is_prose(self.columns[k])]
        prose = prose if len(prose) < 2 else [k for k in prose if not repeats(self.columns[k])]
        return prose if len(prose) == 1 or len(among) > 1 else list(among)

    def choose(self, request: Request) -> Choice:
        """Options come first, then the columns of the training file, then a look at this one."""
        given, remembered, labelled = request.given, request.remembered, request.labelled
        in_use = [k for k in range(len(self.columns)) if self._is_in_use(k)]
        label = None
        texts = [self._require(column, "--text-column") for column in given.text_columns]
        if given.label_column is not None:
            label = self._require(given.label_column, "--label-column")
        recalled = [self._find(column) for column in remembered.text_columns]
        by_place = any(isinstance(column, int) for column in remembered.text_columns)
        if None not in recalled and not (by_place and len(in_use) <= len(recalled)):
            texts = texts or [k for k in recalled if k is not None and k != label]
            if label is None and remembered.label_column is not None:
                label = self._find(remembered.label_column)
        if not texts:
            texts = self._named([k for k in in_use if k != label], _TEXT_NAMES)
            if len(texts) > 1 and label is None and not self._named(in_use, _LABEL_NAMES):
                texts = [k for k in texts if not repeats(self.columns[k])] or texts
            if len({normal((self.names or [])[k]) for k in texts}) < len(texts):
                raise self._refuse("two text columns have the same name", "--text-column")
        if label is None and (labelled or not texts) and len(in_use) > 1:
            labels = self._guess_label(in_use, texts)
            label = labels[0] if len(labels) == 1 else None
        if labelled and (label is None or label in texts):
            raise self._refuse("cannot tell which column is the label", "--label-column")
        if not texts and len(texts := self._guess_texts([k for k in in_use if k != label])) != 1:
            raise self._refuse("cannot tell which column is the text", "--text-column")
        carried = (self._require(column, "its name or number") for column in request.carried)
        return Choice(label if labelled else None, tuple(texts), tuple(carried))

    def _is_in_use(self, column: int) -> bool:
        if self.names is not None:
            return bool(self.names[column].strip())
        return len(self.columns) == 1 or any(value.strip() for value in self.columns[column])

    def described(self, layout: Layout, choice: Choice) -> Layout:
        """`layout` with the columns that were chosen, by name where that is unambiguous."""

        def reference(column: int) -> str | int:
            names = [normal(name) for name in self.names or ()]
            unique = self.names is not None and names[column] and names.count(names[column]) == 1
            return self.names[column].strip() if self.names and unique else column + 1

        label = None if choice.label is None else reference(choice.label)
        return replace(layout, label_column=label, text_columns=tuple(map(reference, choice.texts)))
