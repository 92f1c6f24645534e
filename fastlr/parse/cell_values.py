"""Parsing a column's cells as categories, numbers, dates, durations or vectors.

Each cell is read by itself. Where it could be read in two ways, as 1,234 and 01/02/2024 can, the
column's spelling decides, and `Values` has the rules that settle that. Kernels are imported on
first use, so that a model can be described without Numba.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import offsets
from fastlr.parts.columns import (
    DURATION,
    PERCENTAGE,
    Array,
    Strings,
    are_vectors,
    arrow_array,
    as_strings,
    numpy_mask,
)
from fastlr.parts.part import keys_of
from fastlr.settings.layout import DATE, NUMBER

DECIMAL_POINT, DECIMAL_COMMA = "decimal point", "decimal comma"
MONTH_FIRST, DAY_FIRST = "month first", "day first"
IN_SECONDS = "in seconds"  # durations and times of day, whatever their unit
AS_WRITTEN = "as written"  # categories among which 3.10 is not 3.1
DAY = 86_400
UNITS = {"week": 7 * DAY, "day": DAY, "hour": 3600, "minute": 60, "second": 1}
FRACTIONS = {"millisecond": 10**3, "microsecond": 10**6, "nanosecond": 10**9}
# 90 seconds; 0:01:30.5; 2:05 PM; and 1 day, 0:01:30 or -1 days +23:58:30, as Python and pandas
# write them.
DURATION_PATTERN = (
    rf"^[ {DURATION}]*(?:(?P<count>-?[0-9]{{1,19}}) (?P<unit>{'|'.join(UNITS | FRACTIONS)})s?,? ?)?"
    r"\+?(?:(?P<hours>[0-9]{1,4}):(?P<minutes>[0-5][0-9])"
    r"(?::(?P<seconds>[0-5][0-9])(?P<fraction>\.[0-9]+)?)?(?: ?(?P<half>[AaPp])\.?[Mm]\.?)?)? *$"
)
# Dates that are not three fields and then a time, which the kernel reads. Arrow tries them in turn.
_DATE_PATTERNS = (
    *("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%Y %b", "%Y-%b"),
    *("%d/%b/%Y:%H:%M:%S", "[%d/%b/%Y:%H:%M:%S]", "%a %b %d %H:%M:%S %Y"),
    *("%Y-%m-%d %H:%M:%S", "%a, %d %b %Y %H:%M:%S", "%Y%m%dT%H%M%S", "%Y%m%d %H:%M:%S"),
    *("%Y年%m月%d日", "%Y年%m月%d日 %H:%M:%S", "%Y年%m月%d日 %H:%M", "%Y年%m月%d日 %H時%M分"),
    *("%Y年%m月", "%Y년 %m월 %d일"),
)
_ZONES = {"UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6}
_ZONES |= {"MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
# The zone is taken out first, since Arrow reads none on Windows.
_ZONE = r"(?P<time>:[0-9]{2}|T[0-9]{6}) ?(?:Z|(?P<hours>[-+][0-9]{2}):?(?P<minutes>[0-9]{2}))"
_YEARS = -5.4e9, 7.3e9  # 1800 and 2200, in seconds; 1234-05 is a code
# For an export.
DATE_RULES = {"patterns": _DATE_PATTERNS, "zones": _ZONES, "zone": _ZONE, "years": _YEARS}

_EMPTY = "", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"
_INFINITE = "inf", "+inf", "infinity", "+infinity", "∞"
_FIRST_SHORT_YEAR = 69  # as POSIX reads two digits
_SECONDS_OR_MILLISECONDS = 1e11  # the year 5138, or 1973
# The open cells that each cell of the other spelling can speak for. New rows are mostly spelt as
# training was, so they must show more, and outnumber those of training's spelling as many times.
_OPEN_IN_TRAINING, _OPEN_IN_NEW_ROWS = 50, 4


class Values(NamedTuple):
    """A column as numbers or dates, and the evidence for each spelling."""

    numbers: np.ndarray  # NaN where there is none; for dates, seconds since 1970
    unread: int  # cells that are neither empty nor read
    shown: dict[str, int]  # the cells that show each spelling; first the one that they were read by
    open: int  # cells that either spelling can read
    doubtful: int  # those of them that were guessed at, since no spelling was given

    def spelling_in_training(self) -> str | None:
        """Return the spelling that most cells show, or None. A few strays cannot decide for many
        open cells."""
        (usual, own), (other, strays) = self.shown.items()
        if strays > own and (not self.open or strays >= max(2, self.open / _OPEN_IN_TRAINING)):
            return other
        return usual if own else None

    def spelling_of_new_rows(self) -> str | None:
        """Return the spelling that they were read by, unless nearly all show the other. None if
        none shows."""
        (usual, own), (other, strays) = self.shown.items()
        if strays >= max(2, own * _OPEN_IN_NEW_ROWS, self.open / _OPEN_IN_NEW_ROWS):
            return other
        return usual if own else None


def _first(spelling: str | None, shown: dict[str, int]) -> dict[str, int]:
    return dict(sorted(shown.items(), key=lambda pair: pair[0] != spelling))


def raw_hashes(strings: Strings) -> np.ndarray:
    """Return a hash of each string, ignoring ASCII letter case and outer blanks."""
    from fastlr.parse import cells_kernel

    hashes = np.empty(strings.rows, np.uint64)
    cells_kernel.hash_values(strings.utf8, strings.indptr, hashes)
    return hashes


@functools.cache
def empty_hashes() -> np.ndarray:
    """Return a table in which no two meet."""
    hashes, size = raw_hashes(Strings.of(_EMPTY)), 16
    while len(np.unique(places := hashes % np.uint64(size))) < len(hashes):
        size *= 2
    table = np.zeros(size, np.uint64)
    table[places] = hashes
    return table


def hashes_of(array: Array) -> np.ndarray:
    """Return a hash of each cell, ignoring letter case, Unicode form and outer blanks. 0 is
    empty."""
    from fastlr.parse import cells_kernel

    if are_vectors(array):
        lengths, numbers = vectors_of(array)
        sums = np.append(np.uint64(0), keys_of(numbers.view(np.uint32)).cumsum(dtype=np.uint64))
        return np.diff(sums[offsets(lengths)])
    if (strings := Strings.from_arrow(array)).utf8.max(initial=0) >= 0x80:
        import pyarrow.compute as pc

        strings = Strings.from_arrow(pc.utf8_lower(pc.utf8_normalize(array, "NFKC")))
    hashes = raw_hashes(strings)
    cells_kernel.clear_among(hashes, empty_hashes())
    return hashes


def exact_hashes_of(array: Array) -> np.ndarray:
    """Hash the cells like `hashes_of`, but with the zeros that end a fraction."""
    import pyarrow.compute as pc

    return hashes_of(pc.replace_substring_regex(array, r"^\s*([-0-9]*\.[-0-9]*0)\s*$", r"\1'"))


def _unread(array: Array, numbers: np.ndarray) -> np.ndarray:
    """Return the rows whose cells are neither read nor empty."""
    unread = np.isnan(numbers) & (np.diff(Strings.from_arrow(array).indptr) > 0)
    rows = np.flatnonzero(unread)
    return rows[hashes_of(array.take(arrow_array(rows))) != 0] if len(rows) else rows


def numbers_of(array: Array, spelling: str | None = None) -> Values:
    """Parse numbers. Without a `spelling`, 1,234 is over a thousand and 1.234 is not."""
    from fastlr.parse import cells_kernel

    strings, numbers = Strings.from_arrow(array), np.empty(len(array))
    forms = np.zeros(len(cells_kernel.FORMS), np.int64)
    mark = cells_kernel.COMMA if spelling == DECIMAL_COMMA else cells_kernel.POINT
    cells_kernel.parse_numbers(strings.utf8, strings.indptr, mark, numbers, forms)
    if len(unread := _unread(array, numbers)):
        hashes = raw_hashes(strings)[unread]
        for value, words in (np.inf, _INFINITE), (-np.inf, [f"-{x}" for x in _INFINITE]):
            numbers[unread[np.isin(hashes, raw_hashes(Strings.of(words)))]] = value
    _, points, commas, open_points, open_commas = forms.tolist()
    shown = _first(spelling, {DECIMAL_POINT: points, DECIMAL_COMMA: commas})
    doubtful, lost = 0 if spelling else open_commas, int(np.isnan(numbers[unread]).sum())
    return Values(numbers, lost, shown, open_points + open_commas, doubtful)


def in_percent_units(array: Array, whole: float) -> Array:
    """Return the strings, with each percentage in the units in which 100% is `whole`: 1 or 100."""
    utf8 = Strings.from_arrow(array).utf8
    if not (utf8 == ord("%" if whole == 1 else PERCENTAGE[-1])).any():
        return array
    import pyarrow.compute as pc

    if whole == 1:  # an exponent, since a division would round the number a second time
        return pc.replace_substring_regex(array, r"^([^%]*\d[^%]*)%([^%]*)$", r"\1\2e-2")
    return pc.replace_substring(array, PERCENTAGE, "e2")


def _seconds(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    first, following = (each.astype("M8[D]").astype(np.int64) for each in (months, months + 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(exists, (first + day - 1.0) * DAY, np.nan)


def _from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return seconds since 1970, from numbers such as 20240131 or Unix time in seconds or
    milliseconds."""
    is_packed = (numbers > 1000_00_00) & (numbers < 3000_00_00)
    packed = np.where(is_packed, numbers, 0).astype(np.int64)
    unix = np.where(np.abs(numbers) < _SECONDS_OR_MILLISECONDS, numbers, numbers / 1000)
    unix[(np.abs(unix) >= _SECONDS_OR_MILLISECONDS) | (np.abs(numbers) < 1000_00_00)] = np.nan
    return np.where(is_packed, _seconds(packed // 10_000, packed // 100 % 100, packed % 100), unix)


def _by_patterns(array: Array) -> np.ndarray:
    """Return seconds since 1970 by the first of `_DATE_PATTERNS` that fits each cell, or NaN."""
    import pyarrow.compute as pc

    seconds = np.full(len(array), np.nan)
    rows = np.flatnonzero(numpy_mask(pc.match_substring_regex(array, r"^.{0,40}\d{4}.{0,40}$")))
    if not len(rows):
        return seconds
    array = pc.utf8_trim_whitespace(array.take(arrow_array(rows)))
    if numpy_mask(pc.match_substring_regex(array, " [A-Z]{3}")).any():
        for zone, offset in _ZONES.items():
            array = pc.replace_substring(array, f" {zone}", f" {offset:+03}00")
    _, hours, minutes = (
        numbers_of(as_strings(x)).numbers for x in pc.extract_regex(array, _ZONE).flatten()
    )
    ahead = np.zeros(len(seconds))
    ahead[rows] = np.nan_to_num(hours * 3600 + np.copysign(minutes * 60, hours))
    array = pc.replace_substring_regex(array, _ZONE, r"\1")
    for pattern in _DATE_PATTERNS:
        if not len(rows):
            break
        found = pc.strptime(array, pattern, "s", error_is_null=True)
        is_read, times = numpy_mask(found.is_valid()), np.frombuffer(found.buffers()[1], np.int64)
        seconds[rows[is_read]] = times[: len(rows)][is_read]
        rows, array = rows[~is_read], array.filter(found.is_null())
    return np.where((seconds > _YEARS[0]) & (seconds < _YEARS[1]), seconds - ahead, np.nan)


def dates_of(array: Array, spelling: str | None = None) -> Values:
    """Parse dates. Without a `spelling`, 01/02/2024 has the month first."""
    from fastlr.parse import cells_kernel

    strings, fields = Strings.from_arrow(array), np.zeros((len(array), 5), np.int64)
    cells_kernel.parse_dates(strings.utf8, strings.indptr, fields)
    first, second, third, seconds, mark = fields.T
    is_year_first = first > 31
    is_open = ~is_year_first & (first > 0) & (second > 0)
    days, months = (int(np.count_nonzero(is_open & (x > 12))) for x in (first, second))
    is_open &= (first <= 12) & (second <= 12)
    is_dotted = mark == ord(".")  # nobody writes the month first there
    is_day_first = np.where(
        is_open, is_dotted | (spelling == DAY_FIRST), (first > 12) | (second < 0)
    )
    year = np.where(is_year_first, first, third)
    year += (year < 100) * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
    month = np.abs(np.where(is_day_first, second, first))
    day = np.where(is_year_first, third, np.where(is_day_first, first, second))
    numbers = _seconds(year, month, day) + seconds
    if len(unread := _unread(array, numbers)):
        numbers = np.where(second == 0, _from_numbers(numbers_of(array).numbers), numbers)
    if len(unread := unread[np.isnan(numbers[unread])]):
        numbers[unread] = _by_patterns(array.take(arrow_array(unread)))
    shown = _first(spelling, {MONTH_FIRST: months, DAY_FIRST: days})
    open_cells = int(np.count_nonzero(is_open & ~is_dotted & (first != second)))
    lost = int(np.isnan(numbers[unread]).sum())
    return Values(numbers, lost, shown, open_cells, 0 if spelling else open_cells)


READERS = {NUMBER: numbers_of, DATE: dates_of}


def in_seconds(array: Array) -> Array:
    """Return the strings, with each duration or time of day replaced by its number of seconds."""
    import pyarrow.compute as pc

    found = pc.extract_regex(array, DURATION_PATTERN)
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def number(name: str) -> np.ndarray:
        return np.nan_to_num(numbers_of(as_strings(parts[name]), DECIMAL_POINT).numbers)

    # A count of nanoseconds has more digits than a float, so its last nine are taken apart.
    counts, units = as_strings(parts["count"]), hashes_of(as_strings(parts["unit"]))
    parts |= {
        "billions": pc.utf8_slice_codeunits(pc.utf8_ltrim(counts, "-"), 0, -9),
        "rest": pc.utf8_slice_codeunits(pc.utf8_ltrim(counts, "-"), -9),
    }
    billions, rest, whole = number("billions"), number("rest"), np.zeros(len(array))
    for unit, size in (UNITS | FRACTIONS).items():
        own = units == raw_hashes(Strings.of([unit]))
        if unit in UNITS:
            whole[own] = (billions[own] * 1e9 + rest[own]) * size
        else:
            whole[own] = billions[own] * (1e9 / size) + rest[own] // size + rest[own] % size / size
    half, hours = Strings.from_arrow(as_strings(parts["half"])).first_bytes | 0x20, number("hours")
    hours = np.where(half > ord(" "), hours % 12 + 12 * (half == ord("p")), hours)
    clock = hours * 3600 + number("minutes") * 60 + number("seconds")
    seconds = np.copysign(whole, number("count")) + clock + number("fraction")
    is_read = (units != 0) | (hashes_of(as_strings(parts["hours"])) != 0)
    numbers = arrow_array(seconds, is_read)
    return pc.if_else(numbers.is_valid(), as_strings(numbers), array)


def without_units(array: Array) -> Array:
    """Return the strings, with each typed duration as its bare count, for a column not
    `IN_SECONDS`."""
    if Strings.from_arrow(array).utf8[:1].tobytes() != DURATION.encode():
        return array
    import pyarrow.compute as pc

    return pc.replace_substring_regex(array, rf"^{DURATION}(-?\d+) [a-z]*seconds$", r"\1")


def vectors_of(array: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of each cell's list, and all their numbers. An item that is no number is
    NaN."""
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
