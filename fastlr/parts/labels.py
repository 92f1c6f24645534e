"""The labels of a run of rows, and matching a label to a model's classes."""

import collections
import contextlib
import difflib
import json
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.columns import as_dict

_MOST_NAMED, _MOST_SCORES = 12, 20
_FLAGS = {"0", "1", "0.0", "1.0", "false", "true"}  # the only spellings that are taken unasked
_FLAG_WORDS = {
    **dict.fromkeys(["false", "no", "n", "f"], False),
    **dict.fromkeys(["true", "yes", "y", "t", "x"], True),
}

_BOOLEANS = {"true": "1", "false": "0"}


def plain_label(name: object) -> Any:
    """Return a whole number as an int, so that the svmlight label 1.0 is written as 1."""
    return int(name) if isinstance(name, float) and name.is_integer() else name


def label_text(name: object) -> str:
    return str(plain_label(name))


def composed(name: str) -> str:
    """Return the name in Unicode's composed form. A long one stays as it is, since that can be
    slow."""
    return unicodedata.normalize("NFC", name) if len(name) < 1000 else name


def flag_of(value: object) -> bool | None:
    """Return a cell as True or False, or None if it is no spelling of 0 or 1."""
    try:
        return {0.0: False, 1.0: True}.get(float(str(value)))
    except ValueError:
        return _FLAG_WORDS.get(str(value).strip().lower())


def fractions_among(names: Collection[object]) -> list[float]:
    """Return the labels that are neither whole nor half numbers, if all labels are numbers."""
    try:
        numbers = [float(str(name)) for name in names]
    except ValueError:
        return []
    return [x for x in numbers if x * 2 % 1 > 0]


def are_grades(names: Collection[object]) -> bool:
    """Return whether these distinct labels are taken as grades unasked."""
    return len(names) > _MOST_SCORES and bool(fractions_among(names))


def not_a_grade(label: str) -> str:
    return f"the label {label!r:.40} is not a number, as a grade must be"


def _chosen(value: object) -> list[Any] | None:
    """Return the labels of an annotation tool's object, or None if this is none: Label Studio's
    choices, or the keys of spaCy's flags that are set."""
    if isinstance(value := as_dict(value), list):
        if not (value and isinstance(value[0], dict)):
            return None
        lists = list(map(_chosen, value))
        return None if None in lists else [label for each in lists for label in each or ()]
    if not isinstance(value, dict):
        return None
    if isinstance(choices := value.get("choices"), list):
        return choices
    if isinstance(value.get("value"), dict):
        return _chosen(value["value"])
    flags = {key: str(flag).lower() for key, flag in value.items() if flag is not None}
    are_flags = _FLAGS.issuperset(flags.values())
    return [key for key, flag in flags.items() if flag_of(flag)] if are_flags else None


def listed_labels(value: object, separator: str | None) -> list[Any] | None:
    """Return the labels of a cell that is a list, an annotation tool's object or, with a
    separator, a string; else None."""
    if isinstance(value, str) and value.startswith(('{"', '[{"')):
        with contextlib.suppress(ValueError, RecursionError):
            value = value if _chosen(parsed := json.loads(value)) is None else parsed
    if isinstance(value, dict | list) and (chosen := _chosen(value)) is not None:
        return chosen
    if not (separator and isinstance(value, str)):
        return value if isinstance(value, list) else None
    if (value := value.strip()).startswith("[") and value.endswith("]") and "]" not in value[:-1]:
        return [item.strip().strip("'\"") for item in value[1:-1].split(separator)]
    return value.split(separator) if value else []


def indicator_length(rows: Sequence[Sequence[Any]], expected: int | None = None) -> int | None:
    """Return the length of these lists if they have a 0 or 1 for each label, or else None. A list
    of the labels 0 and 1 themselves would never repeat one."""
    lengths = set(map(len, rows))
    if len(lengths) != 1 or not all(str(x).strip().lower() in _FLAGS for row in rows for x in row):
        return None
    is_sure = lengths == {expected} or any(len(set(map(flag_of, row))) < len(row) for row in rows)
    return lengths.pop() if is_sure else None


@dataclass(frozen=True)
class Labels:
    """The labels of some rows. `ids` point into `names`, row after row, and `counts` says how many
    each row has. It is None if each has exactly one."""

    ids: np.ndarray
    names: Sequence[Any]
    counts: np.ndarray | None = None

    @staticmethod
    def of(names: Sequence[object]) -> "Labels":
        places: dict[Any, int] = {}
        ids = [places.setdefault(name, len(places)) for name in names]
        return Labels(np.array(ids, np.int32), list(places))

    @staticmethod
    def alike(rows: int, name: str) -> "Labels":
        return Labels(np.zeros(rows, np.int32), [name])

    @staticmethod
    def of_numbers(values: np.ndarray, counts: np.ndarray) -> "Labels":
        """Make labels of numbers. `counts` says how many of them each row has."""
        names, ids = np.unique(values + 0.0, return_inverse=True)  # which makes −0 into 0
        each = None if (counts == 1).all() else counts.copy()
        return Labels(ids.astype(np.int32), names.tolist(), each).without_repeats()

    @staticmethod
    def from_lists(rows: Sequence[Sequence[Any]]) -> "Labels":
        distinct = [dict.fromkeys(row) for row in rows]
        flat = Labels.of([name for row in distinct for name in row])
        return Labels(flat.ids, flat.names, np.array([len(row) for row in distinct], np.int32))

    @staticmethod
    def concatenate(parts: Sequence["Labels"]) -> "Labels":
        places: dict[Any, int] = {}
        names = parts[0].names
        numbered = isinstance(names, range) and all(part.names == names for part in parts)
        ids = np.concatenate([part.ids if numbered else part.ids_in(places) for part in parts])
        names = names if numbered else list(places)
        if all(part.counts is None for part in parts):
            return Labels(ids, names)
        return Labels(ids, names, np.concatenate([part.per_row for part in parts]))

    def __len__(self) -> int:
        return len(self.ids if self.counts is None else self.counts)

    @property
    def per_row(self) -> np.ndarray:
        return np.ones(len(self), np.int32) if self.counts is None else self.counts

    @property
    def rows(self) -> np.ndarray:
        """The row of each id."""
        rows = np.arange(len(self))
        return rows if self.counts is None else np.repeat(rows, self.counts)

    def ids_in(self, places: dict[Any, int]) -> np.ndarray:
        """Return the ids under another numbering, which grows by the names that it lacks."""
        table = [places.setdefault(name, len(places)) for name in self.names]
        return np.array(table, np.int32).take(self.ids)

    def renumbered(self, places: np.ndarray, classes: int) -> "Labels":
        """Return the same labels, with name k as class number `places[k]`."""
        return Labels(places.astype(np.int32).take(self.ids), range(classes), self.counts)

    def without_repeats(self) -> "Labels":
        """Drop the labels that a row has twice."""
        if self.counts is None or self.counts.max(initial=0) < 2:
            return self
        rows, ids = np.divmod(np.unique(self.rows * len(self.names) + self.ids), len(self.names))
        counts = np.bincount(rows, minlength=len(self)).astype(np.int32)
        return Labels(ids.astype(np.int32), self.names, counts)

    def __getitem__(self, rows: slice | np.ndarray) -> "Labels":
        """Return a run of rows, or those where a mask is set."""
        if self.counts is None:
            return Labels(self.ids[rows], self.names)
        counts = self.counts[rows]
        if isinstance(rows, slice):
            first = self.counts[: rows.start or 0].sum()
            return Labels(self.ids[first : first + counts.sum()], self.names, counts)
        return Labels(self.ids[np.repeat(rows, self.counts)], self.names, counts)

    def bits(self, first: int, blocks: int, width: int) -> np.ndarray:
        """Return (blocks, rows) masks: bit k of block b is set for class first + b·width + k."""
        if width == 1 and self.counts is None:
            return (self.ids == first).astype(np.uint16)[None]
        lanes = self.ids - first
        inside = (lanes >= 0) & (lanes < blocks * width)
        block, lane = np.divmod(lanes[inside], width)
        bits = np.zeros(blocks * len(self), np.uint16)
        np.bitwise_or.at(bits, block * len(self) + self.rows[inside], (1 << lane).astype(np.uint16))
        return bits.reshape(blocks, -1)


def _loose(name: object) -> str:
    """Return a form that is equal for 1, "1.0" and True, and for "a", b"a" and "a,". The first
    release read a label with its comma."""
    text = label_text(name.decode(errors="replace") if isinstance(name, bytes) else name)
    text = text[2:-1] if text.startswith("b'") and text.endswith("'") else text
    text = _BOOLEANS.get(text.lower(), text.rstrip(",;") or text)
    whole, point, fraction = text.partition(".")
    is_whole = point and whole.lstrip("-").isdecimal() and not fraction.strip("0")
    return composed(whole if is_whole else text)


def _places_of_single(forms: Sequence[str]) -> dict[str, int]:
    counts = collections.Counter(forms)
    return {form: k for k, form in enumerate(forms) if counts[form] == 1}


class Matcher:
    """Finds a label among a model's classes, however it is spelt."""

    def __init__(self, classes: Sequence[object]) -> None:
        self._classes = classes
        self._exact = {label_text(name): k for k, name in enumerate(classes)}
        self._numeric = all(isinstance(name, int | float) for name in classes)

    @cached_property
    def _unambiguous(self) -> dict[str, int]:
        return _places_of_single(list(map(_loose, self._classes)))

    @cached_property
    def _in_any_case(self) -> dict[str, int]:
        return _places_of_single([_loose(name).casefold() for name in self._classes])

    def place(self, name: object) -> int:
        """Return the number of the class, or −1."""
        if (place := self._exact.get(label_text(name))) is not None:
            return place
        with contextlib.suppress(ValueError):
            name = float(label_text(name)) if self._numeric else name
        return self._unambiguous.get(_loose(name), -1)

    def place_of_label(self, name: object) -> int:
        """Do as `place`, but let a row's label differ from its class in letter case too."""
        place = self.place(name)
        return place if place >= 0 else self._in_any_case.get(_loose(name).casefold(), -1)


def classes_in_words(classes: Sequence[object]) -> str:
    more = ", … (fastlr info --json lists all)" if len(classes) > _MOST_NAMED else ""
    return ", ".join(repr(plain_label(x)) for x in classes[:_MOST_NAMED]) + more


def class_number(classes: Sequence[object], name: object, setting: str) -> int:
    """Return the number of the class that the user has named in this `setting`."""
    if (number := Matcher(classes).place(name)) < 0:
        names = {label_text(x).casefold(): plain_label(x) for x in classes}
        close = difflib.get_close_matches(label_text(name).casefold()[:200], names, 1, 0.3)
        nearest = f"; the nearest is {names[close[0]]!r}" if close else ""
        listed = classes_in_words(classes)
        raise InputError(f"{setting}: the model has no class {name!r}, but {listed}{nearest}")
    return number


def positive_number(
    classes: Sequence[object], name: object, setting: str, *, multilabel: bool
) -> int:
    if multilabel:
        raise InputError(
            f"{setting} needs one label a row, and these are multilabel; a target precision alone "
            "sets the threshold of all labels"
        )
    return class_number(classes, name, setting)
