"""Deciding a column's kind (text, category, number, date or vector) from a sample."""

import decimal
import math
import re
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fastlr.choose.association import Agreement, tells_within
from fastlr.parse import cell_values
from fastlr.parts import columns
from fastlr.parts.columns import Array, Strings, as_strings
from fastlr.parts.records import PANDAS_INDEX
from fastlr.settings.layout import CATEGORY, DATE, IGNORE, NUMBER, TEXT, VECTOR

BINS = 16
_ROWS_A_BIN = 250  # with that many in each, there are twice as many bins
FEW_VALUES = 32  # each gets a bin of its own

_LOOKED_AT = 300  # cells
_PLACES = np.arange(_LOOKED_AT) * 0.6180339887 % 1  # even steps could fall in with a period
_READABLE = 0.8  # of the filled cells of a number or date
_UNIQUE, _REPEATING = 0.98, 0.6  # distinct values for each filled cell
_CODES_REPEAT, _CHOICES_REPEAT = 0.5, 0.1  # the same
_SENTENCE_WORDS, _LONGEST_CHOICE, _LONG_FOR_A_CATEGORY = 4, 6, 40
_LAST_DAYS = 25  # of a month, which a column of dates reaches
_FREQUENT, _SPIKE = 8, 5  # rows of a value; and how many times its neighbours' that is, for a code
_ID_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "row", "rowid", "unnamed", "pk"}
_CODE_WORDS = _ID_WORDS - {"index", "row"} | {"code", "zip", "zipcode", "postcode", "sku", "type"}
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "created", "updated", "at", "utc", "ts"}
_TEXT_WORDS = {"text", "title", "body", "subject", "message", "description", "review", "comment"}
_VERSION_WORDS = {"version", "ver", "release", "build", "firmware"}
_DOTTED, _SHORT_DOTTED = re.compile(r"\d++(\.\d++)++"), re.compile(r"\d\d?\.\d\d?\.\d\d?")
_WRITTEN_VECTOR = re.compile(r"[\[({]\s*+[-+.\deE]++([\s,;]++[-+.\deE]++)++\s*+[\])}]")
_INTERVAL = re.compile(
    r"\{'left': (?>.*?, 'right': ).*\}"
)  # as Arrow has the output of `pandas.cut`
_DURATION = re.compile(cell_values.DURATION_PATTERN.replace("]*", "]*+"))  # Arrow has no *+
_LEADING_ZERO = re.compile(r"0\d+")
_SINCE_1990, _SINCE_2050, _UNTIL_2100 = 6e8, 2.5e9, 4e9


def _shortest(low: float, high: float) -> float:
    """Return the number with the fewest digits that is above `low` and at most `high`."""
    digits = -math.floor(math.log10(high - low))
    with decimal.localcontext(prec=700, rounding=decimal.ROUND_FLOOR):
        cut = (float(round(decimal.Decimal(repr(high)), k)) for k in range(digits - 1, digits + 2))
        return next((x for x in cut if low < x <= high), high)


def blurred(knots: np.ndarray, numbers: np.ndarray, enough: int) -> np.ndarray:
    """Move each knot that fewer than `enough` of the numbers equal to a round one in the gap beside
    it. The bins stay the same, and a model then holds no row's own number."""
    values, rows = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if len(values) < 2:
        return knots
    padded = [2 * values[0] - values[1], *values.tolist(), 2 * values[-1] - values[-2]]
    if not np.isfinite(np.diff(padded)).all():
        return knots
    moved, places = knots.tolist(), np.searchsorted(values, knots).tolist()
    for k, place in enumerate(places):
        below, own, above = map(float, padded[place : place + 3])
        if rows[place] < enough:
            moved[k] = _shortest(below, own) if k else -_shortest(-above, -own)
    moved[0] = min(moved[:2])
    return np.array(moved) + 0.0


def knots_of(numbers: np.ndarray) -> np.ndarray:
    """Return the minimum, the edges of quantile bins, and the maximum."""
    known = np.sort(numbers[np.isfinite(numbers)])
    if not len(known):
        return np.zeros(2)
    edges = np.unique(known)
    if len(edges) > FEW_VALUES:  # a value that fills bins alone must not share one
        bins = 2 * BINS if len(known) >= 2 * BINS * _ROWS_A_BIN else BINS
        cuts = known[np.arange(bins) * len(known) // bins]
        after = np.searchsorted(edges, cuts[1:][cuts[1:] == cuts[:-1]], "right")
        edges = np.union1d(cuts, edges[after[after < len(edges)]])
    return np.append(edges, known[-1])


def _spread(array: Array, filled: np.ndarray) -> list[str]:
    """Return some of the filled cells, from all over the column."""
    rows = np.flatnonzero(filled)
    rows = rows if len(rows) <= _LOOKED_AT else rows[(_PLACES * len(rows)).astype(int)]
    return [cell.strip() for cell in array.take(columns.arrow_array(rows)).to_pylist()]


class SampledColumn:
    """One column of the sample, with each row's class. `kind` is the one that the user gave."""

    def __init__(
        self, name: str, array: Array, labels: np.ndarray, kind: str | None = None
    ) -> None:
        self.name, self.array, self.labels, self._given = name, array, labels, kind
        self._is_vector = columns.are_vectors(array)
        self._read: dict[str, tuple[cell_values.Values, str | None]] = {}
        self._words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))

    def without_copies(self, keys: np.ndarray) -> "SampledColumn":
        """Return the column with each cell once for each key, since a duplicate adds nothing."""
        if self.array is None:
            return self
        cells = cell_values.hashes_of(self.array) + keys * np.uint64(1 << 32 | 1)
        wanted = np.zeros(len(keys), bool)
        wanted[np.unique(cells, return_index=True)[1]] = True
        array = self.array.filter(columns.arrow_array(wanted))
        return SampledColumn(self.name, array, self.labels[wanted], self._given)

    @cached_property
    def _written(self) -> Array:
        return as_strings(self.array)

    @cached_property
    def is_duration(self) -> bool:
        """Whether it holds durations or times of day. A few values with an odd one among them, such
        as "30 days" and "1 year", are better left as they are."""
        if self._given not in (None, NUMBER, CATEGORY):
            return False
        if Strings.from_arrow(self._written).utf8.max(initial=0) < ord(":"):
            return False  # it has no colon and no letter
        some = _spread(self._written, cell_values.hashes_of(self._written) != 0)
        read = [cell for cell in some if (x := _DURATION.match(cell)) and x.lastindex]
        if {1, 2} <= {cell.count(":") for cell in read}:  # 59:59 may be just below 1:00:00
            read = [cell for cell in read if cell.count(":") != 1]
        is_varied = len(set(read)) > FEW_VALUES and len(read) >= _READABLE * len(some)
        return is_varied or 0 < len(read) == len(some)

    @cached_property
    def strings(self) -> Array:
        read = cell_values.in_seconds if self.is_duration else cell_values.without_units
        return read(self._written)

    def read_as(self, kind: str) -> tuple[cell_values.Values, str | None]:
        """Return the cells as numbers or as dates, and the spelling that they settle."""
        if kind not in self._read:
            read = cell_values.READERS[kind]
            spelling = (found := read(self.strings)).spelling_in_training()
            self._read[kind] = read(self.strings, spelling) if spelling else found, spelling
        return self._read[kind]

    @cached_property
    def _has_percent_signs(self) -> bool:
        return self._mostly(lambda cell: "%" in cell)

    @cached_property
    def percent(self) -> float | None:
        """What 100% is among its numbers, if they show it: by signs, or by all being fractions."""
        if self._has_percent_signs:
            return 100.0
        numbers = self.read_as(NUMBER)[0].numbers
        numbers = np.abs(numbers[np.isfinite(numbers)])
        are_fractions = numbers.max(initial=0) <= 1 and (numbers % 1).any()
        return 1.0 if are_fractions or self._is_shown_as_percent else None

    @cached_property
    def _is_shown_as_percent(self) -> bool:
        return columns.PERCENTAGE.encode() in Strings.from_arrow(self.strings).utf8.tobytes()

    def has_far_short_years(self) -> bool:
        """Return whether dates with a year of two digits came out decades ahead, as birthdays
        may."""
        is_far = (self.read_as(DATE)[0].numbers > _SINCE_2050).any()
        return bool(is_far) and not self._mostly(lambda cell: re.search(r"\d{4}", cell))

    def comparable(self, kind: str) -> np.ndarray | None:
        """Return a hash or a number for each cell, for the kinds that have one."""
        if kind in cell_values.READERS:
            return self.read_as(kind)[0].numbers
        if kind != CATEGORY:
            return None
        return self.exact_hashes if self.twice_spelt else self.hashes

    @cached_property
    def hashes(self) -> np.ndarray:
        return cell_values.hashes_of(self.strings)

    @cached_property
    def exact_hashes(self) -> np.ndarray:
        """Like `hashes`, from which they can differ only where a cell ends in a zero or a blank."""
        (indptr, utf8), hashes = Strings.from_arrow(self.strings), self.hashes.copy()
        if (utf8 == ord(".")).any():
            rows = np.flatnonzero(utf8[indptr[1:] - 1] <= ord("0"))
            hashes[rows] = cell_values.exact_hashes_of(self.strings.take(columns.arrow_array(rows)))
        return hashes

    @cached_property
    def twice_spelt(self) -> list[np.ndarray]:
        """The rows of some numbers that are spelt in two ways, as 3.1 and 3.10 are. Common ones
        come first."""
        exact, hashes = self.exact_hashes, self.hashes
        values, times = np.unique(
            hashes[np.isin(hashes, hashes[exact != hashes])], return_counts=True
        )
        groups = (np.flatnonzero(hashes == x) for x in values[np.argsort(-times)][:FEW_VALUES])
        return [rows for rows in groups if (exact[rows] != exact[rows[0]]).any()]

    def _has_telling_zeros(self) -> bool:
        """Return whether its numbers are codes, in which the zeros that end a fraction count."""
        if self._words & _CODE_WORDS:
            return bool(self.twice_spelt)
        return tells_within(self.twice_spelt, self.exact_hashes, self.labels)

    @cached_property
    def filled(self) -> np.ndarray:
        return (cell_values.hashes_of(self.array) if self._is_vector else self.hashes) != 0

    @cached_property
    def distinct_share(self) -> float:
        return len(np.unique(self.hashes[self.filled])) / max(int(self.filled.sum()), 1)

    @cached_property
    def _some(self) -> list[str]:
        return _spread(self.strings, self.filled)

    def _mostly(self, holds: Callable[[str], object]) -> bool:
        return sum(map(bool, map(holds, self._some))) > len(self._some) / 2

    def _is_readable(self, kind: str) -> bool:
        """Return whether most cells are numbers, or dates. One or two words, such as "unknown", may
        be common."""
        some = Strings.of(self._some).to_arrow()
        unread = np.isnan(cell_values.READERS[kind](some).numbers)
        others = len(np.unique(cell_values.hashes_of(some)[unread]))
        if unread.all() or (unread.mean() > 0.5 and others > 2):
            return False  # which saves parsing all of them
        found = self.read_as(kind)[0]
        if found.unread <= (1 - _READABLE) * np.count_nonzero(self.filled):
            return True
        is_read = ~np.isnan(found.numbers)
        words = np.unique(self.hashes[self.filled & ~is_read])
        return len(words) <= 2 and len(np.unique(found.numbers[is_read])) > FEW_VALUES

    def _has_versions(self) -> bool:
        """Return whether it has cells such as 2.3.1. Dates with dots have a year of four digits, or
        one of two and then all exist, and mostly fill the days and months with zeros."""
        if self._words & _VERSION_WORDS:
            return self._mostly(_DOTTED.fullmatch)
        if self._words & _TIME_WORDS or not self._mostly(_SHORT_DOTTED.fullmatch):
            return False
        parts = [x.split(".") for x in self._some if _SHORT_DOTTED.fullmatch(x)]
        if any(_LEADING_ZERO.fullmatch(part) for each in parts for part in each):
            return False
        days = {int(day) for day, _, _ in parts}
        are_dates = all(len(year) == 2 and 0 < int(month) <= 12 for _, month, year in parts)
        return not (are_dates and 0 not in days and _LAST_DAYS <= max(days) <= 31)

    def _is_spiky(self, whole: np.ndarray) -> bool:
        """Return whether some numbers are far more common than their neighbours, as codes are.
        Counts and measures are not, unless they are round."""
        distinct, counts = np.unique(whole, return_counts=True)
        are_next = np.diff(distinct) == 1
        neighbours = np.append(counts[1:] * are_next, 0) + np.append(0, counts[:-1] * are_next)
        is_spike = (counts >= _FREQUENT) & (counts * 2 >= _SPIKE * neighbours) & (distinct > 99)
        is_round = np.isin(distinct % 10, (0, 5, 9)) | (distinct % 64 == 0)
        return bool(counts[is_spike].sum() > len(whole) / 3 and is_round[is_spike].mean() < 0.7)

    def _of_whole_numbers(self, whole: np.ndarray) -> str:
        if self._words & _TIME_WORDS:
            seconds = self.read_as(DATE)[0].numbers[self.filled]
            is_packed = (whole > 1900_00_00).all() and (whole < 2100_00_00).all()
            if (
                ((seconds > _SINCE_1990) | is_packed) & (seconds < _UNTIL_2100)
            ).mean() >= _READABLE:
                return DATE
        if self.distinct_share >= _UNIQUE and len(whole) > BINS:
            counts_rows = (np.diff(whole) > 0).all() or np.ptp(whole) < 1.2 * len(whole)
            return IGNORE if counts_rows or self._words & _ID_WORDS else NUMBER
        is_padded = sum(map(bool, map(_LEADING_ZERO.fullmatch, self._some))) > len(self._some) / 50
        distinct = len(np.unique(whole))
        if distinct <= 2 or is_padded or self._words & _CODE_WORDS:
            return CATEGORY
        # A value that is seldom seen again is of no use as a code, whatever its twins suggest.
        if self.distinct_share > _CODES_REPEAT:
            return NUMBER
        agreement = Agreement.of(whole, self.labels[np.isfinite(self.read_as(NUMBER)[0].numbers)])
        is_code = self._is_spiky(whole) or (distinct > FEW_VALUES and agreement.is_unordered)
        return CATEGORY if is_code and not agreement.is_of_copied_amounts else NUMBER

    def _of_words(self) -> str:
        if self._mostly(_INTERVAL.fullmatch):
            return CATEGORY
        words = np.mean([len(cell.split()) for cell in self._some])
        is_long = np.mean(list(map(len, self._some))) > _LONG_FOR_A_CATEGORY
        is_prose = self._mostly(lambda cell: " " in cell or max(cell) >= "\u0e00")
        distinct = self.distinct_share * np.count_nonzero(self.filled)
        is_a_choice = distinct <= FEW_VALUES and self.distinct_share <= _CHOICES_REPEAT
        if is_a_choice and words < _LONGEST_CHOICE and not self._words & _TEXT_WORDS:
            return CATEGORY
        if is_prose and (words >= _SENTENCE_WORDS or is_long or self._words & _TEXT_WORDS):
            return TEXT
        if self.distinct_share <= _REPEATING or len(set(self._some)) <= 2:
            return CATEGORY
        is_coded = self._mostly(lambda cell: re.search(r"\d", cell) and not re.search("[/@]", cell))
        if is_prose or self._words & _TEXT_WORDS or not (is_coded or self._words & _ID_WORDS):
            return TEXT
        return IGNORE if self.distinct_share >= _UNIQUE else CATEGORY

    def kind_by_rule(self) -> tuple[str, str]:
        """Return the kind, and for a column that is ignored, why. docs/tables.md states the
        rule."""
        if not self.filled.any():
            return IGNORE, "empty"
        if self._is_vector:
            return VECTOR, ""
        if (self.hashes == self.hashes[0]).all() and not self.twice_spelt:
            return IGNORE, "constant"
        if PANDAS_INDEX.fullmatch(self.name):
            return IGNORE, "pandas' index"
        if self.is_duration:
            return NUMBER, ""
        if self._has_versions():
            return CATEGORY, ""
        is_vector = self._mostly(_WRITTEN_VECTOR.fullmatch)
        if (
            is_vector
            and len({len(re.split(r"[\s,;]+", x.strip("[](){} "))) for x in self._some}) < 2
        ):
            return VECTOR, ""
        if self._is_readable(NUMBER):
            if self._has_telling_zeros():
                return CATEGORY, ""
            numbers = self.read_as(NUMBER)[0].numbers
            known, is_share = numbers[np.isfinite(numbers)], self.percent is not None
            is_whole = len(known) and not is_share and not (known % 1).any()
            kind = self._of_whole_numbers(known) if is_whole else NUMBER
        else:
            kind = DATE if self._is_readable(DATE) else self._of_words()
        return kind, "an id" if kind == IGNORE else ""
