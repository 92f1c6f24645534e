"""What the cells of a column say, as categories, numbers, dates or vectors."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels import cells
from fastlr.parts.columns import Strings, are_vectors

DECIMAL_POINT, DECIMAL_COMMA = "decimal point", "decimal comma"
DAY_FIRST, MONTH_FIRST = "day first", "month first"
DAY = 86_400

_EMPTY = "", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"
_FIRST_SHORT_YEAR = 69  # as POSIX reads two digits
_SECONDS_OR_MILLISECONDS = 1e11  # the year 5138, or 1973


class Values(NamedTuple):
    numbers: np.ndarray  # NaN where there is none; for dates, seconds since 1970
    strays: int  # cells that are neither empty nor read
    spelling: str | None  # what some cells show, if any does
    doubtful: int  # cells that could be read in two ways, if none shows which


def raw_hashes(strings: Strings) -> np.ndarray:
    hashes = np.empty(strings.rows, np.uint64)
    cells.hash_values(strings.utf8, strings.indptr, hashes)
    return hashes


@functools.cache
def _empty_hashes() -> np.ndarray:
    return raw_hashes(Strings.of(_EMPTY))


def hashes_of(array: Any) -> np.ndarray:
    """Equal for cells that differ only in letter case or the like, and 0 for empty ones."""
    if (strings := Strings.from_arrow(array)).utf8.max(initial=0) >= 0x80:
        import pyarrow.compute as pc

        strings = Strings.from_arrow(pc.utf8_lower(pc.utf8_normalize(array, "NFKC")))
    hashes = raw_hashes(strings)
    cells.clear_among(hashes, _empty_hashes())
    return hashes


def _strays(array: Any, numbers: np.ndarray) -> int:
    unread = np.isnan(numbers) & (np.diff(Strings.from_arrow(array).indptr) > 0)
    return int(np.count_nonzero(hashes_of(array)[unread])) if unread.any() else 0


def numbers_of(array: Any, usual: str | None = None) -> Values:
    """1,234 and 1.234 are read as the other cells show, or else by the `usual` spelling."""
    strings, numbers = Strings.from_arrow(array), np.empty(len(array))

    def parse(spelling: str | None) -> list[int]:
        forms, mark = (
            np.zeros(4, np.int64),
            cells.COMMA if spelling == DECIMAL_COMMA else cells.POINT,
        )
        cells.parse_numbers(strings.utf8, strings.indptr, mark, numbers, forms)
        return forms.tolist()

    _, points, commas, either = parse(usual)
    shown = DECIMAL_COMMA if commas > points else DECIMAL_POINT if points else None
    if shown and (shown == DECIMAL_COMMA) != (usual == DECIMAL_COMMA):
        parse(shown)
    return Values(numbers, _strays(array, numbers), shown, 0 if shown or usual else either)


def _seconds(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    first, following = (each.astype("M8[D]").astype(np.int64) for each in (months, months + 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(exists, (first + day - 1.0) * DAY, np.nan)


def _from_numbers(numbers: np.ndarray) -> np.ndarray:
    """20240131, or Unix time in seconds or milliseconds."""
    is_packed = (numbers > 1000_00_00) & (numbers < 3000_00_00)
    packed = np.where(is_packed, numbers, 0).astype(np.int64)
    unix = np.where(np.abs(numbers) < _SECONDS_OR_MILLISECONDS, numbers, numbers / 1000)
    unix[(np.abs(unix) >= _SECONDS_OR_MILLISECONDS) | (np.abs(numbers) < 1000_00_00)] = np.nan
    return np.where(is_packed, _seconds(packed // 10_000, packed // 100 % 100, packed % 100), unix)


def dates_of(array: Any, usual: str | None = None) -> Values:
    """01/02/2024 is read as the other cells show, or else by the `usual` spelling."""
    strings, fields = Strings.from_arrow(array), np.zeros((len(array), 5), np.int64)
    cells.parse_dates(strings.utf8, strings.indptr, fields)
    first, second, third, seconds, mark = fields.T
    is_year_first = first > 31
    is_open = ~is_year_first & (first > 0) & (second > 0)
    days, months = (np.count_nonzero(is_open & (x > 12)) for x in (first, second))
    shown = DAY_FIRST if days > months else MONTH_FIRST if months else None
    is_open &= (first <= 12) & (second <= 12)
    order = shown or usual
    is_dotted = mark == ord(".")  # nobody writes the month first there
    is_day_first = np.where(is_open, is_dotted | (order == DAY_FIRST), (first > 12) | (second < 0))
    year = np.where(is_year_first, first, third)
    year += (year < 100) * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
    month = np.abs(np.where(is_day_first, second, first))
    day = np.where(is_year_first, third, np.where(is_day_first, first, second))
    numbers = _seconds(year, month, day) + seconds
    if _strays(array, numbers):
        numbers = np.where(second == 0, _from_numbers(numbers_of(array).numbers), numbers)
    doubtful = 0 if order else np.count_nonzero(is_open & ~is_dotted & (first != second))
    return Values(numbers, _strays(array, numbers), shown, int(doubtful))


def vectors_of(array: Any) -> tuple[np.ndarray, np.ndarray]:
    """The length of each cell's list, and all their numbers. An item that is no number is NaN."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if are_vectors(array):
        items = array.flatten()
        numbers = items.to_numpy(zero_copy_only=False)
    else:
        bare = pc.utf8_trim(pc.replace_substring_regex(array, r"[\s,;]+", " "), "[](){} ")
        array = pc.split_pattern(pc.if_else(hashes_of(bare) == 0, None, bare), " ")
        numbers = numbers_of(array.flatten()).numbers
    lengths = array.value_lengths().cast(pa.int64()).fill_null(0).to_numpy()
    with np.errstate(over="ignore"):
        return lengths, numbers.astype(np.float32, copy=False)
