"""The terms of a category, number or date: what is hashed for each row, and its name in words."""

import calendar
import datetime
import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlr.data import cell_values as values
from fastlr.kernels import cells
from fastlr.parts.columns import Strings
from fastlr.spec.fields import CATEGORY, DATE, NUMBER, Field

_LONGEST_NAME = 60
_CYCLE_SHARE = 0.5  # of a date's weight
_GUESSES = {
    NUMBER: "took the comma of {} numbers in the column {name!r} to part thousands, as in 1,234; "
    "if it is a decimal comma, write a point",
    DATE: "took {} dates in the column {name!r} to have the month first, as in 01/02/2024 for "
    "2 January; to settle it, write them as 2024-01-02",
}


class Term(NamedTuple):
    codes: np.ndarray  # uint64: equal for rows that share the feature
    values: np.ndarray | float  # before the column's weight
    name: Callable[[int], str]  # of a row's feature


def salt(*words: str) -> int:
    digest = hashlib.sha256(" ".join(words).casefold().encode(errors="replace")).digest()
    return int.from_bytes(digest[:8])


def _salted(codes: np.ndarray, *words: str) -> np.ndarray:
    return codes.astype(np.uint64, copy=False) ^ np.uint64(salt(*words))


def read(field: Field, array: Any, notes: Counter[str]) -> np.ndarray:
    """The numbers of a number or date."""
    found = (values.dates_of if field.kind == DATE else values.numbers_of)(array, field.spelling)
    column = f"the column {field.name!r}"
    notes[f"{{}} cells of {column} are no {field.kind}s, and count as empty"] += found.strays
    notes[_GUESSES[field.kind].replace("{name!r}", repr(field.name))] += found.doubtful
    return found.numbers


def cycle_of(seconds: np.ndarray, cycle: str) -> np.ndarray:
    """From 0: Monday, January, or the hour after midnight."""
    whole = np.nan_to_num(seconds).astype(np.int64)
    if cycle == "month":
        return whole.astype("M8[s]").astype("M8[M]").astype(np.int64) % 12
    return (whole // values.DAY + 3) % 7 if cycle == "weekday" else whole // 3600 % 24


def binned(field: Field, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bins, trend = np.empty(len(numbers), np.uint64), np.empty(len(numbers), np.float32)
    cells.bin_values(numbers, np.array(field.knots), bins, trend)
    return bins, trend


def _spelled(field: Field, value: float) -> str:
    if field.kind == NUMBER:
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    moment = str(np.datetime64(int(value), "s")).replace("T", " ")
    is_long = field.knots[-1] - field.knots[0] > datetime.timedelta(days=90).total_seconds()
    return moment[:10] if is_long else moment.removesuffix(" 00:00:00")


def _bin_name(field: Field, number: int) -> str:
    """A bin has its lower edge, and not its upper."""
    if not number:
        return f"{field.name} is empty"
    low, high = (_spelled(field, knot) for knot in field.knots[number - 1 : number + 1])
    is_date = field.kind == DATE
    if number == len(field.knots) - 1:
        return f"{field.name} from {low} {'on' if is_date else 'up'}"
    if number == 1:
        return f"{field.name} {'before' if is_date else 'below'} {high}"
    return f"{field.name} from {low} to {high}"


def _cycle_term(field: Field, seconds: np.ndarray, cycle: str) -> Term:
    places = cycle_of(seconds, cycle)

    def name(row: int) -> str:
        if cycle == "hour":
            return f"{field.name} between {places[row]}:00 and {places[row] + 1}:00"
        if cycle == "month":
            return f"{field.name} in {calendar.month_name[places[row] + 1]}"
        return f"{field.name} on a {calendar.day_name[places[row]]}"

    return Term(_salted(places, field.name, cycle), _CYCLE_SHARE * ~np.isnan(seconds), name)


def terms_of(field: Field, array: Any, notes: Counter[str]) -> list[Term]:
    """The first is the one that can be crossed with another column's."""
    if field.kind == CATEGORY:
        hashes = values.hashes_of(array)

        def name(row: int) -> str:
            value = Strings.from_arrow(array).text(row).strip()[:_LONGEST_NAME]
            return f"{field.name} = {value}" if hashes[row] else f"{field.name} is empty"

        return [Term(_salted(hashes, field.name), 1.0, name)]
    numbers = read(field, array, notes)
    bins, trend = binned(field, numbers)
    rising = f"{field.name}, the {'later' if field.kind == DATE else 'higher'} it is"
    return [
        Term(_salted(bins, field.name, "bin"), 1.0, lambda row: _bin_name(field, int(bins[row]))),
        Term(_salted(np.zeros_like(bins), field.name, "trend"), trend, lambda row: rising),
        *(_cycle_term(field, numbers, cycle) for cycle in field.cycles),
    ]
