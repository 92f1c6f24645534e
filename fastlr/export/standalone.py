# Written by `fastlr export`, which replaces this folder's files. The model is in the .npz file.
"""A fastlr model that predicts with NumPy alone.

    model = load()
    model.classes_
    model.predict(X), model.predict_proba(X), model.predict_top_k(X, k)

A graded model has only `predict`, which gives grades.

X is what the model was trained on: texts; a table, a dict of columns or a list of dicts; or a dense
or sparse matrix. This file is the same for every model. One model can serve many threads.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import datetime
import functools
import itertools
import json
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

__all__ = ["Model", "load"]

# A change in what this file holds needs a new number, so that old code never meets new data.
DATA = "model-4.npz"

Row = tuple[np.ndarray, np.ndarray]  # features, and their values

_MASK = (1 << 64) - 1
_SEED, _PRIME, _MIXER = 0xCBF29CE484222325, 0x100000001B3, 0x9E3779B97F4A7C15
_CHARACTER_SEED = 0x2545F4914F6CDD1D


def _hash(items: Iterable[int], running: int = _SEED) -> int:
    for item in items:
        running = (running ^ item) * _PRIME & _MASK
    return running


def _mixed(running: int) -> int:
    return (running ^ running >> 32) * _MIXER & _MASK


def _among(ids: np.ndarray | None, row: Row) -> Row:
    """Return the features that the sorted `ids` have, numbered by their places there."""
    if ids is None:
        return row
    places = ids.searchsorted(row[0].astype(ids.dtype))
    known = ids.take(places, mode="clip") == row[0] if len(ids) else places < 0
    return places[known], row[1][known]


def _rounded(values: np.ndarray) -> np.ndarray:
    """Keep six bits of each nonzero, and its size between 2⁻¹² and 15.75."""
    fractions, exponents = np.frexp(np.abs(values).astype(np.float32).clip(2.0**-12, 15.75))
    return np.ldexp(np.floor(fractions * 64 + 0.5), exponents - 6) * np.sign(values)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, (float, np.floating)) and value != value
    return is_nan or type(value).__name__ in ("NoneType", "NAType", "NaTType")


def _titles(table: Any) -> list[Any] | None:
    titles = table if isinstance(table, Mapping) else getattr(table, "columns", None)
    return None if titles is None else list(getattr(table, "column_names", titles))


def _listed(column: Any) -> list[Any]:
    if isinstance(column, (str, bytes)) or not isinstance(column, Iterable):
        raise ValueError(f"expected a list with an item for each row, not {column!r:.40}")
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    if kind in ("float32", "float"):  # as a Python float, its 0.1 would be another number
        return list(np.asarray(column, np.float32))
    for method in "to_pylist", "to_list":
        if hasattr(column, method):
            return getattr(column, method)()
    return list(column)


def _texts(X: Any) -> list[str]:
    shape, titles = getattr(X, "shape", ()), _titles(X)
    if isinstance(X, Mapping) or (len(shape) > 1 and shape[1:] != (1,)):
        raise ValueError("expected one column of texts")
    texts = _listed(X[titles[0]] if titles else X[:, 0] if len(shape) > 1 else X)
    for row, text in enumerate(texts):
        if not (isinstance(text, str) or _is_missing(text)):
            raise ValueError(f"row {row} is {text!r:.40}, not a string")
    return [text if isinstance(text, str) else "" for text in texts]


# Texts

_SPACE, _WORD, _SINGLE, _MARK, _JOINER, _FLAG = range(6)
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3000-\u312f\u31f0-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_INVISIBLE = re.compile("[\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_MANY_MARKS = re.compile(r"[^\w\s\x00-\xff]{32,}")
_LONG_RUN = 500
_ASCII_RUN, _ASCII_TOKEN = re.compile("[!-~]+"), re.compile(r"\w+|\S")
_WIDE_MIXER, _HALF = np.array(_MIXER, np.uint64), np.array(32, np.uint64)


def _sorted_marks(run: re.Match[str]) -> str:
    groups = itertools.groupby(run[0], lambda x: unicodedata.combining(x) > 0)
    return "".join(x for _, group in groups for x in sorted(group, key=unicodedata.combining))


def _fold(text: str) -> str:
    text = _INVISIBLE.sub("", text).replace("\u2019", "'")
    if len(text) > _LONG_RUN:  # `unicodedata` would sort a long run of marks in quadratic time
        runs = re.findall(f"(?s).{{1,{_LONG_RUN}}}", text)
        text = "".join(unicodedata.normalize("NFKD", run) for run in runs)
        text = _MANY_MARKS.sub(_sorted_marks, text)
    text = unicodedata.normalize("NFKC", text).replace("\u0130", "i")
    return unicodedata.normalize("NFKC", text.casefold())


@functools.lru_cache(1 << 16)
def _character(typed: str) -> tuple[str, int, bool]:
    """Return its folded form, its kind, and whether it folds without its neighbours."""
    form = _fold(typed)
    alone = len(form) == 1 and not (
        unicodedata.category(form)[0] == "M" or "\u1160" <= form <= "\u11ff"
    )
    form = form if alone else typed
    category = unicodedata.category(form)
    if form.isspace() or category == "Cc" or form == "\u200b":
        return " ", _SPACE, alone
    if category[0] == "M" or category == "Cf" or "\U0001f3fb" <= form <= "\U0001f3ff":
        return form, _JOINER if form == "\u200d" else _MARK, alone
    if "\U0001f1e6" <= form <= "\U0001f1ff":
        return form, _FLAG, alone
    is_letter = (category[0] in "LN" or form == "_") and not _UNSPACED.match(form)
    return form, _WORD if is_letter else _SINGLE, alone


def _split(text: str) -> tuple[list[str], str]:
    """Return its tokens, and its characters with one blank for each run of space and at each
    end."""
    if text.isascii():
        folded = " ".join(["", *_ASCII_RUN.findall(text.lower()), ""])
        return _ASCII_TOKEN.findall(folded), folded
    entries = list(map(_character, text))
    if not all(alone for _, _, alone in entries):
        entries = list(map(_character, _fold(text)))
    characters, starts, previous = [" "], [], _SPACE
    for form, kind, _ in entries:
        if kind == previous == _SPACE:
            continue
        if kind in (_MARK, _JOINER):
            is_start = previous == _SPACE
            joins = kind == _JOINER and previous != _WORD
            kind = _SINGLE if is_start else _JOINER if joins else previous
        elif kind == _FLAG:
            is_start, kind = previous != _FLAG, _SINGLE if previous == _FLAG else _FLAG
        else:
            is_start = previous != (_WORD if kind == _WORD else _JOINER) and kind != _SPACE
        if is_start:
            starts.append(len(characters))
        characters.append(form)
        previous = kind
    folded = "".join(characters) + ("" if previous == _SPACE else " ")
    return [folded[a:b].rstrip(" ") for a, b in itertools.pairwise([*starts, len(folded)])], folded


def _grams(items: np.ndarray, seed: int, longest: int) -> list[np.ndarray]:
    """Return the hashes of the n-grams for each n, from 1."""
    found = [np.full(len(items), seed, np.uint64)]
    for n in range(min(longest, len(items))):
        mixed = (found[-1][: len(items) - n] ^ items[n:]) * _WIDE_MIXER
        found.append(mixed ^ mixed >> _HALF)
    return found[1:]


def _buckets(hashes: list[np.ndarray], first: int, end: int) -> np.ndarray:
    mixed = np.concatenate(hashes or [np.zeros(0, np.uint64)]) * _WIDE_MIXER >> _HALF
    return (mixed.view(np.int64) * (end - first) >> 32) + first


class _Ngrams:
    def __init__(self, facts: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._facts, self._stop_words = facts, set(facts["stop_words"])
        self._vocabulary, self._factors = arrays.get("vocabulary"), arrays.get("factors")
        self._ends = np.array(facts["norm_ends"], int)
        if facts["stem"]:
            try:
                import Stemmer
            except ImportError as error:
                raise ImportError("this model stems words: pip install PyStemmer") from error
            self._stemmer = functools.partial(Stemmer.Stemmer, facts["stem"])  # one for a thread

    def _cleaned(self, text: str) -> str:
        for pattern in self._facts["dropped"]:
            text = re.sub(pattern, " ", text)
        if not (self._stop_words or self._facts["stem"]):
            return text
        tokens, words, at = _split(text)[0], [], 0
        while at < len(tokens):
            phrases = self._facts["phrases"].get(tokens[at], ())
            length = next((len(x) for x in phrases if tokens[at : at + len(x)] == x), 0)
            if not length and tokens[at] not in self._stop_words:
                words.append(tokens[at])
            at += length or 1
        return " ".join(self._stemmer().stemWords(words) if self._facts["stem"] else words)

    def _counts(self, text: str) -> Row:
        tokens, folded = _split(self._cleaned(text.encode(errors="replace").decode()))
        most, shortest, longest, unigram_end, word_end, end = self._facts["grams"]
        words = np.array([_hash(map(ord, token)) for token in tokens], np.uint64)
        folded = folded if tokens else ""
        points = np.frombuffer(folded.encode("utf-32-le"), "<u4").astype(np.uint64)
        phrases, pieces = _grams(words, _SEED, most), _grams(points, _CHARACTER_SEED, longest)
        kinds = (
            _buckets(phrases[:1], 0, unigram_end),
            _buckets(phrases[1:], unigram_end, word_end),
            _buckets(pieces[shortest - 1 :], word_end, end),
        )
        buckets = np.concatenate([(-1, end), *kinds])  # the first two stand at the ends
        buckets.sort()
        edges = (buckets[1:] != buckets[:-1]).nonzero()[0]
        return buckets[edges[1:]], edges[1:] - edges[:-1]

    def row(self, text: str) -> Row:
        features, counts = _among(self._vocabulary, self._counts(text))
        weighting, values = self._facts["weighting"], counts.astype(float)
        if weighting != "count":
            values = 1 + np.log(values) * (weighting == "tfidf")
        if self._factors is not None:
            values *= self._factors[features]
        if len(self._ends):
            kinds = self._ends.searchsorted(features, "right")
            squares = np.bincount(kinds, values * values)
            lengths = np.sqrt(squares * np.count_nonzero(squares))
            values /= np.where(lengths > 0, lengths, 1)[kinds]
        return features, values

    def rows(self, X: Any) -> Iterator[Row]:
        return map(self.row, _texts(X))

    def texts(self, X: Any) -> list[str]:
        return _texts(X)


def _is_familiar(text: str, scripts: dict[str, Any]) -> bool:
    """Return whether the script with the most bytes in the text is one that training had."""
    counts = [0] * len(scripts["known"])
    for character, times in collections.Counter(text).items():
        _, script = scripts["ranges"][bisect.bisect(scripts["ranges"], [ord(character) + 1]) - 1]
        counts[script] += times * _size(character) * scripts["weights"][script]
    return scripts["known"][counts.index(max(counts)) if any(counts) else scripts["blank"]]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


# Tables

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"}
_BLANKS = "".join(map(chr, range(33)))
_DECORATIONS = set(" \t$%'\u2019\u20ac\xa3\xa5\xa0\u202f")
_DIGITS = re.compile("[0-9]*")
_MONTHS = b"jan feb mar apr may jun jul aug sep oct nov dec".split()
_IDLE_WORDS = b"t z utc gmt at st nd rd th mon tue wed thu fri sat sun".split()
_DAY = 86_400
_POINT, _COMMA = "decimal point", "decimal comma"
_MONTH_FIRST, _DAY_FIRST = "month first", "day first"
_FIRST_ROWS = 1000
_UNITS = {"nanosecond": 1, "microsecond": 10**3, "millisecond": 10**6, "second": 10**9}
_UNITS |= {
    x: n * 10**9 for x, n in (("minute", 60), ("hour", 3600), ("day", _DAY), ("week", 7 * _DAY))
}
_DURATION = re.compile(
    rf"(?:(-?[0-9]{{1,19}}) ({'|'.join(_UNITS)})s?,? ?)?"
    r"\+?(?:([0-9]{1,4}):([0-5][0-9])(?::([0-5][0-9])(\.[0-9]+)?)?(?: ?([AaPp])\.?[Mm]\.?)?)?"
)
_INFINITE = dict.fromkeys(("inf", "+inf", "infinity", "+infinity", "∞"), math.inf)
_INFINITE |= {f"-{x}": -math.inf for x in _INFINITE}
_TIME_DIGITS = {"time32[s]": 0, "time32[ms]": 3, "time64[ns]": 9, "time": 9}  # the last is polars'
_EPOCH = datetime.date(1970, 1, 1).toordinal()


def _cell(value: Any) -> str:
    if _is_missing(value):
        return ""
    if isinstance(value, (float, np.floating)) or type(value).__name__ == "Decimal":
        if float(value).is_integer() and abs(value) < 2**63:
            return str(int(value))
        return re.sub(r"^-?\d{1,3}\.\d{3}$", r"\g<0>0", str(value))  # no mark of thousands
    if isinstance(value, (list, tuple, np.ndarray)):
        return f"[{', '.join(map(_cell, value))}]" if len(value) else ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value).encode(errors="replace").decode()


def _category(cell: str) -> str:
    """Return a cell's normal form, without letter case or outer blanks. It is "" if the cell is
    empty."""
    cell = "".join(x.lower()[0] for x in unicodedata.normalize("NFKC", cell)).strip(_BLANKS)
    if whole := re.fullmatch(r"([-0-9]*)(?:(\.[-0-9]*[1-9])|\.)[-0]*", cell):
        cell = whole[1] + (whole[2] or "")
    return "" if cell in _EMPTY else cell


def _number(cell: str, decimal_mark: str) -> tuple[float, str]:
    """Parse a number, or NaN. Also return the decimal mark that it shows, or "?" if both fit."""
    sign, digits, count, run, marks, exponent, at = 1, 0.0, 0, 0, "", 0, 0
    leads = has_ended = is_open = False
    while at < len(cell):
        byte, at = cell[at], at + 1
        if "0" <= byte <= "9" and not has_ended:
            digits, count, run = digits * 10 + int(byte), count + 1, run + 1
        elif byte in ".,":
            if len(set(marks)) > 1 or (marks and not (run == 3 and leads)):
                return math.nan, ""
            leads, marks, run = leads if marks else 0 < run <= 3 and digits > 0, marks + byte, 0
        elif not count and byte in "-(−":
            sign, is_open = -1, is_open or byte == "("
        elif is_open and byte == ")":
            is_open, has_ended = False, True
        elif count and byte in "eE" and at < len(cell):
            if not (power := re.fullmatch(r"([-+]?)([0-9]{0,3})", cell[at:])):
                return math.nan, ""
            exponent, at, leads = int(power[1] + "0" + power[2]), len(cell), False
        elif byte in _DECORATIONS or (byte == "+" and not count):
            group = _DIGITS.match(cell, at)
            if count and group and group[0]:
                has_ended, run = has_ended or len(group[0]) != 3 or run > 3 or bool(marks), 0
        else:
            return math.nan, ""
    shown, is_decimal, count = marks[-1:], bool(marks), 0 if is_open else count
    if len(marks) > 1 and len(set(marks)) == 1:
        shown, is_decimal, count = ".,".replace(shown, ""), False, count if run == 3 else 0
    elif len(marks) == 1 and run == 3 and leads:
        shown, is_decimal = "?", marks == decimal_mark
    exponent -= run if is_decimal else 0
    scale = float(f"1e{abs(exponent) if abs(exponent) < 23 else exponent}")
    value = digits and sign * (digits / scale if -23 < exponent < 0 else digits * scale)
    return (value if math.isfinite(value) else math.nan, shown) if count else (math.nan, "")


def _settled(usual: str, shown: list[str], spellings: tuple[str, str]) -> str:
    """Return the spelling of training, unless nearly all the first cells show the other; "?" is
    open."""
    other = spellings[usual == spellings[0]]
    least = max(2, shown.count(usual) * 4, shown.count("?") / 4)
    return other if shown.count(other) >= least else usual


def _numbers(cells: list[str], spelling: str | None = None) -> list[float]:
    mark = "," if spelling == _COMMA else "."
    return [_INFINITE.get(x.strip(_BLANKS).lower()) or _number(x, mark)[0] for x in cells]


def _shown_by_number(cell: str) -> str:
    return {".": _POINT, ",": _COMMA}.get(shown := _number(cell, ".")[1], shown)


def _date(cell: bytes) -> tuple[list[int], int, bytes] | None:
    """Parse a date into three fields, seconds and its separator. A month's name is negative."""
    fields: list[int] = []
    seconds = clock = hour = zone = zone_parts = 0
    before = mark = b""
    for token in re.findall(rb"(?s)\d+|[a-z]+|.", cell.lower()):
        if token.isdigit():
            value = min(int(token.lstrip(b"0")[:20] or 0), 1 << 40)
            if len(fields) < 3:
                if len(token) > 4 or len(token) == 3:
                    return None
                fields.append(value)
            elif clock and (before in (b"+", b"-") or zone):
                zone = zone or (1 if before == b"-" else -1)
                minutes = value // 100 * 60 + value % 100 if len(token) == 4 else value * 60
                seconds += zone * 60 * (value if zone_parts else minutes)
                zone_parts += 1
            elif clock < 3 and value <= (60 if clock else 24) and (before == b":") == (clock > 0):
                hour, seconds = hour if clock else value, seconds + value * 60 ** (2 - clock)
                clock += 1
            elif clock != 3 or before not in (b".", b","):
                return None
        elif token[:3] in _MONTHS and len(fields) < 2:
            fields.append(-1 - _MONTHS.index(token[:3]))
        elif token in (b"am", b"pm") and clock:
            seconds += (hour % 12 + 12 * (token == b"pm") - hour) * 3600
        elif token > b":" and token[:3] not in _IDLE_WORDS:
            return None
        elif token <= b":" and len(fields) == 1:
            mark = token
        before = token
    return (fields, seconds, mark) if len(fields) == 3 and fields[1] else None


def _midnight(year: int, month: int, day: int) -> float:
    try:
        return float((datetime.date(year, month, day).toordinal() - _EPOCH) * _DAY)
    except ValueError:
        return math.nan


def _moment(number: float) -> float:
    """Return seconds since 1970, from 20240131 or from Unix time in seconds or milliseconds."""
    if 1e7 < number < 3e7:
        return _midnight(int(number) // 10_000, int(number) // 100 % 100, int(number) % 100)
    if not 1e7 <= abs(number) < 1e14:
        return math.nan
    return number if abs(number) < 1e11 else number / 1000


def _shown_by_date(cell: str) -> str:
    (first, second, _), _, mark = _date(cell.encode()) or ([0, 0, 0], 0, b"")
    if not (0 < first <= 31 and second > 0) or first == second or min(first, second) > 12:
        return ""
    if first > 12 or second > 12:
        return _DAY_FIRST if first > 12 else _MONTH_FIRST
    return "" if mark == b"." else "?"


def _by_patterns(field: dict[str, Any], cell: str) -> float:
    if not re.fullmatch(r".{0,40}[0-9]{4}.{0,40}", cell):
        return math.nan
    for zone, hours in field["zones"].items():
        cell = cell.replace(f" {zone}", f" {hours:+03}00")
    ahead = 0.0
    if (found := re.search(field["zone"], cell)) and found[2]:
        ahead = math.copysign(abs(int(found[2])) * 3600 + int(found[3]) * 60, float(found[2]))
    for pattern in field["patterns"]:
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.strptime(re.sub(field["zone"], r"\1", cell).strip(), pattern)
            seconds = (moment - datetime.datetime(1970, 1, 1)).total_seconds()
            return seconds - ahead if field["years"][0] < seconds < field["years"][1] else math.nan
    return math.nan


def _dates(cells: list[str], spelling: str | None) -> list[float]:
    """Return seconds since 1970."""
    dates, has_day_first = [_date(cell.encode()) for cell in cells], spelling == _DAY_FIRST

    def seconds(date: tuple[list[int], int, bytes]) -> float:
        (first, second, third), time, mark = date
        is_open = 0 < first <= 12 and 0 < second <= 12
        is_day_first = mark == b"." or has_day_first if is_open else first > 12 or second < 0
        day, month = (first, second) if is_day_first else (second, first)
        year, day = (first, third) if first > 31 else (third, day)
        if year < 100:
            year += 2000 if year < 69 else 1900
        return _midnight(year, abs(month), day) + time

    numbers = [math.nan] * len(cells) if all(dates) else _numbers(cells)
    return [seconds(date) if date else _moment(numbers[k]) for k, date in enumerate(dates)]


def _in_seconds(cell: str) -> str:
    if not (found := _DURATION.fullmatch(cell.lstrip(" \x01").rstrip(" "))) or not found.lastindex:
        return cell
    count, unit, hours, minutes, seconds, fraction, half = found.groups("0")
    hour = int(hours) if half == "0" else int(hours) % 12 + (12 if half in "Pp" else 0)
    whole, rest = divmod(abs(int(count)) * _UNITS.get(unit, 0), 10**9)
    clock = hour * 3600 + int(minutes) * 60 + int(seconds)
    return _cell(math.copysign(whole + rest / 1e9, int(count)) + clock + float(fraction))


def _in_hundredths(cell: str) -> str:
    is_percentage = cell.count("%") == 1 and re.search("[0-9]", cell.partition("%")[0])
    return cell.replace("%", "") + "e-2" if is_percentage else cell


def _cells(field: dict[str, Any], column: list[Any]) -> list[str]:
    if field["spelling"] == "in seconds":
        return [_in_seconds(_cell(value)) for value in column]
    if field["percent"] == 1:
        column = [_in_hundredths(_cell(value)) for value in column]
    return [re.sub(r"^\x01(-?\d+) [a-z]*seconds$", r"\1", _cell(value)) for value in column]


def _values(field: dict[str, Any], cells: list[str]) -> list[float]:
    """Parse a column of numbers or dates, each cell by itself."""
    name, kind, trained = field["name"], field["kind"], field["spelling"]
    if trained == "in seconds":
        return _numbers(cells)
    spellings = (_MONTH_FIRST, _DAY_FIRST) if kind == "date" else (_POINT, _COMMA)
    shown = list(map(_shown_by_date if kind == "date" else _shown_by_number, cells))
    spelling = _settled(trained or spellings[0], shown[:_FIRST_ROWS], spellings)
    other = spellings[spelling == spellings[0]]
    if trained not in (None, spelling) and (spelling != _POINT or "?" in shown):
        warnings.warn(
            f"the column {name!r} is read as its first rows show: {spelling}", stacklevel=2
        )
    if other in shown and ({"?", spelling} & set(shown) or (trained and other != _POINT)):
        message = f"{shown.count(other):,} cells of the column {name!r} are spelt otherwise"
        warnings.warn(f"{message} ({other}); the rest are read as usual ({spelling})", stacklevel=2)
    if kind != "date":
        return _numbers(cells, spelling)
    pairs = zip(cells, _dates(cells, spelling), strict=True)
    return [_by_patterns(field, cell) if math.isnan(x) else x for cell, x in pairs]


def _binned(knots: np.ndarray, value: float) -> tuple[int, float]:
    """Return its bin, from 1, and its place among the knots, from -1 to 1."""
    if math.isnan(value):
        return 0, 0.0
    value = min(max(value, knots[0]), knots[-1])
    low = int(knots[1:-1].searchsorted(value, "right"))
    width = knots[low + 1] / 2 - knots[low] / 2
    within = (value / 2 - knots[low] / 2) / width if width > 0 else 1.0
    return low + 1, 2 * (low + within) / (len(knots) - 1) - 1


def _cycle(seconds: float, cycle: str) -> int:
    whole = int(seconds)
    if cycle == "month":
        return int(np.datetime64(whole, "s").astype("M8[M]").astype(int)) % 12
    return (whole // _DAY + 3) % 7 if cycle == "weekday" else whole // 3600 % 24


def _terms(field: dict[str, Any], cells: list[str]) -> Iterator[list[tuple[int, float]]]:
    """Yield the hashes and values of each cell. The first can be crossed with another column's."""
    salts, kind = field["salts"], field["kind"]
    if kind == "category":
        if field["spelling"] == "as written":  # 3.10 is not 3.1
            cells = [re.sub(r"^\s*([-0-9]*\.[-0-9]*0)\s*$", r"\1'", cell) for cell in cells]
        for word in map(_category, cells):
            yield [((_hash(word.encode()) if word else 0) ^ salts[""], 1.0)]
        return
    numbers, knots = _values(field, cells), np.array(field["knots"])
    if strays := sum(math.isnan(x) and bool(_category(cells[k])) for k, x in enumerate(numbers)):
        message = f"{strays:,} cells of the column {field['name']!r} are no {kind}s"
        warnings.warn(f"{message}, and count as empty", stacklevel=2)
    for value in numbers:
        place, trend = _binned(knots, value)
        cycles = [(_cycle(value, x) ^ salts[x], 0.5) for x in field["cycles"] if place]
        trends = [(salts["trend"], trend)] if field["has_trend"] else []
        yield [(place ^ salts["bin"], 1.0), *trends, *cycles]


def _vectors(field: dict[str, Any], column: list[Any]) -> Iterator[Row]:
    centre, lists = np.array(field["centre"]), []
    for cell in column:
        if isinstance(cell, (list, tuple, np.ndarray)):
            lists.append([math.nan if _is_missing(x) else x for x in cell])
        else:
            bare = re.sub(r"[\s,;]+", " ", _cell(cell)).strip("[](){} ")
            lists.append(_numbers(bare.split(" ")) if _category(bare) else [])
    for row, values in enumerate(np.array(each, np.float32) for each in lists):
        if len(values) and (values.shape != centre.shape or not np.isfinite(values).all()):
            raise ValueError(
                f"row {row + 1} of the column {field['name']!r} is not a list of {len(centre)} "
                "finite numbers"
            )
        yield np.arange(len(values)), (values - centre[: len(values)]) / field["spread"]


def _normal(name: Any) -> str:
    return " ".join(str(name).casefold().replace("_", " ").split())


def _bound(value: Any) -> Any:
    is_moment = hasattr(value, "to_pydatetime") and value.unit != "ns"
    return value.to_pydatetime() if is_moment else getattr(value, "item", lambda: value)()


def _as_arrow_has(column: Any, values: list[Any], *, is_typed: bool) -> list[Any]:
    """Spell durations, times and pandas' periods and intervals as fastlr gets them from Arrow."""
    present = [value for value in values if not _is_missing(value)]
    if not present or len(set(map(type, present))) > 1:
        return values
    first, kind = present[0], str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    if hasattr(column, "cat") and kind == "category":  # a gap would make floats of whole bounds
        levels = column.cat.categories
        values, kind = [levels[k] if k >= 0 else None for k in column.cat.codes], str(levels.dtype)
    if isinstance(first, (datetime.timedelta, np.timedelta64)):
        unit = re.search(r"[\['](s|ms|us|ns)[\]']", kind or str(getattr(first, "dtype", "")))
        size = f"m8[{unit[1]}]" if unit else getattr(first, "dtype", "m8[us]")

        def spell(value: Any) -> str:
            count = np.timedelta64(getattr(value, "asm8", value)).astype(size)
            mark = "\x01" if unit or size == "m8[us]" else ""
            return "" if np.isnat(count) else mark + str(count)
    elif isinstance(first, datetime.time):

        def spell(value: Any) -> str:
            return f"{value:%H:%M:%S.%f}000"[: 9 + _TIME_DIGITS.get(kind, 6)].rstrip(".")
    elif is_typed and type(first).__name__ in ("Period", "Interval"):

        def spell(value: Any) -> str:
            if hasattr(value, "ordinal"):
                return str(value.ordinal)
            return str({"left": _bound(value.left), "right": _bound(value.right)})
    else:
        return values
    return ["" if _is_missing(value) else spell(value) for value in values]


def _nested(value: Any, name: str) -> Any:
    """Return what a dotted name reaches in nested dicts. A key that has a dot itself comes
    first."""
    if isinstance(value, (list, tuple, np.ndarray)):
        is_map = len(value) and isinstance(value[0], tuple)  # as Arrow gives one
        value = dict(value if is_map else enumerate(value))
    for spelt in (str, _normal) if isinstance(value, Mapping) else ():
        keys = {spelt(key): inner for key, inner in value.items()}
        for cut in len(name), *(k for k in range(len(name) - 1, 0, -1) if name[k] == "."):
            inner = keys.get(spelt(name[:cut]))
            if (found := _nested(inner, name[cut + 1 :]) if name[cut:] else inner) is not None:
                return found
    return None


def _column(table: Any, name: str) -> list[Any]:
    """Return the column of this name, or of the one name that differs only in letter case or the
    like."""
    if (titles := _titles(table)) is None:
        if not (isinstance(table, (list, tuple)) and all(isinstance(x, Mapping) for x in table)):
            raise ValueError("expected a table, a dict of columns or a list of dicts")
        titles = list(dict.fromkeys(key for row in table for key in row)) if table else [name]
    found = [title for title in titles if str(title).strip() == name]
    found = found or [title for title in titles if _normal(title) == _normal(name)]
    outer = [title for title in titles if _normal(name).startswith(f"{_normal(title)}.")]
    if outer and not found:  # a nested field, such as meta.url
        rows = (
            table
            if isinstance(table, (list, tuple))
            else [{outer[0]: x} for x in _listed(table[outer[0]])]
        )
        cells = [_nested(row, name) for row in rows]
        return _as_arrow_has(cells, cells, is_typed=True)
    if len(found) != 1:
        raise ValueError(f"there is {'more than one' if found else 'no'} column {name!r}")
    if isinstance(table, (list, tuple)):
        return _as_arrow_has(table, [row.get(found[0]) for row in table], is_typed=True)
    column = table[found[0]]
    is_typed = str(getattr(column, "dtype", "object")) != "object"
    return _as_arrow_has(column, _listed(column), is_typed=is_typed)


class _Table:
    def __init__(self, facts: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._facts, self._vocabulary = facts, arrays.get("vocabulary")
        self._texts = [
            _Ngrams(
                text, {k.split(".")[1]: x for k, x in arrays.items() if k.startswith(f"text{n}.")}
            )
            for n, text in enumerate(facts["texts"])
        ]

    def _hashed(self, terms: Iterable[list[tuple[int, float]]]) -> Row:
        codes, values, firsts = [], [], []
        for field, own in zip(self._facts["coded"], terms, strict=True):
            codes += [code for code, _ in own]
            values += [value * field["weight"] for _, value in own]
            firsts.append(_mixed(own[0][0]))
        if self._facts["pair_weight"]:
            codes += [a + b & _MASK for a, b in itertools.combinations(firsts, 2)]
            values += [self._facts["pair_weight"]] * (len(codes) - len(values))
        buckets = np.array([_mixed(code) >> self._facts["spare_bits"] for code in codes], int)
        return _among(self._vocabulary, (buckets, np.array(values)))

    def texts(self, X: Any) -> list[str]:
        """Return the longest text of each row."""
        fields = [field for field in self._facts["blocks"] if field["kind"] == "text"]
        columns = [_cells(field, _column(X, field["name"])) for field in fields]
        return [max(row, key=_size) for row in zip(*columns, strict=True)]

    def rows(self, X: Any) -> Iterator[Row]:
        blocks, coded = self._facts["blocks"], self._facts["coded"]
        columns = {field["name"]: _column(X, field["name"]) for field in blocks + coded}
        if len(lengths := set(map(len, columns.values()))) != 1:
            raise ValueError("the columns differ in length")
        own = [
            map(self._texts[k].row, _cells(field, columns[field["name"]]))
            if field["kind"] == "text"
            else _vectors(field, columns[field["name"]])
            for k, field in enumerate(blocks)
        ]
        terms = [_terms(field, _cells(field, columns[field["name"]])) for field in coded]
        weights = [*(field["weight"] for field in blocks), 1]
        for _ in range(lengths.pop()):
            parts = [*map(next, own), self._hashed(map(next, terms))]
            yield (
                np.concatenate([x + self._facts["edges"][k] for k, (x, _) in enumerate(parts)]),
                np.concatenate([x * weights[k] for k, (_, x) in enumerate(parts)]),
            )


# Vowpal Wabbit's lines, and matrices

_DECIMAL = re.compile(rb"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


class _Namespaces:
    def __init__(self, facts: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._spare_bits, self._vocabulary = facts["spare_bits"], arrays["vocabulary"]

    def _features(self, space: bytes) -> Iterator[tuple[int, float]]:
        head, *fields = re.split(rb"[ \t]+", space)
        name, colon, factor = head.partition(b":")
        if colon and not _DECIMAL.fullmatch(factor):
            raise ValueError(f"{head.decode()!r} has no number after the colon")
        seed, unnamed, count = _hash(name + b"|"), itertools.count(), 1 << 64 - self._spare_bits
        for field in filter(None, fields):
            name, colon, value = field.partition(b":")
            name = name or b"%d" % next(unnamed)
            is_word = bool(colon) and not _DECIMAL.fullmatch(value)
            if name.isdigit() and len(name) <= 8 and int(name) < count and not is_word:
                bucket = ((_mixed(seed) >> self._spare_bits) + int(name)) % count
            else:
                bucket = _mixed(_hash(field if is_word else name, seed)) >> self._spare_bits
            number = float(factor or 1) * (1.0 if is_word else float(value or 1))
            is_no_number = is_word and value.lstrip(b"+-").lower() in (b"", b"nan", b"inf")
            if is_no_number or abs(number) > 1e18:
                raise ValueError(f"{field.decode()!r} has no number within 1e18 after the colon")
            yield bucket, number

    def rows(self, X: Any) -> Iterator[Row]:
        for row, line in enumerate(text.strip().encode(errors="replace") for text in _texts(X)):
            if b"|" not in line or b"\n" in line:
                raise ValueError(f"row {row} is not one line in Vowpal Wabbit's format")
            pairs = [pair for space in line.split(b"|")[1:] for pair in self._features(space)]
            buckets, values = np.array(pairs).reshape(-1, 2).T
            yield _among(self._vocabulary, (buckets.astype(int), values))


class _Matrix:
    def __init__(self, facts: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._width, self._names = facts["width"], facts["names"]

    def _checked(self, X: Any) -> Any:
        if self._names and (titles := _titles(X)) and titles != self._names:
            raise ValueError(f"the columns must be those of training: {self._names!r:.300}")
        X = X.tocsr() if hasattr(X, "tocsr") else X
        X = X if hasattr(X, "indptr") else np.asarray(X, float)
        if tuple(X.shape[1:]) != (self._width,):
            raise ValueError(
                f"X has the shape {X.shape}, but the model takes (rows, {self._width})"
            )
        if not np.isfinite(X.data if hasattr(X, "indptr") else X).all():
            raise ValueError("X contains NaN or infinity")
        return X

    def rows(self, X: Any) -> Iterator[Row]:
        X = self._checked(X)
        for row in range(X.shape[0]):
            if isinstance(X, np.ndarray):
                yield (features := np.flatnonzero(X[row])), X[row, features]
            else:
                entries = slice(X.indptr[row], X.indptr[row + 1])
                yield np.asarray(X.indices[entries]), np.asarray(X.data[entries], float)


# From features to answers


def _log_sigmoid(z: np.ndarray) -> np.ndarray:
    return -np.logaddexp(0, -z)


def _runs(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return all numbers from each start to its stop."""
    sizes = stops - starts
    return np.repeat(stops - sizes.cumsum(), sizes) + np.arange(sizes.sum())


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:count]


class _Tree:
    """Its slots are the inner nodes, level by level, and then the labels."""

    def __init__(self, facts: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._levels, self._beam = facts["levels"], facts["beam"]
        self._labels, self._corrections = arrays["labels"], arrays["corrections"]
        self._children, self._parents = arrays["first_children"], arrays["parents"]
        self._inner = len(self._children) - 1
        self._slots = np.argsort(self._labels) + self._inner

    def _paths(self, z: np.ndarray) -> np.ndarray:
        paths, first = _log_sigmoid(z).reshape(len(self._labels), -1), 1
        paths[:, 0] = 0
        for size in self._levels[1:]:
            paths[:, first : first + size] += paths[:, self._parents[first : first + size]]
            first += size
        return paths

    def _reached(self, paths: np.ndarray, beam: int) -> np.ndarray:
        slots = np.zeros(1, int)
        while slots[0] < self._inner:
            slots = slots[_best(paths[slots], beam)]
            slots = _runs(self._children[slots], self._children[slots + 1])
        return slots

    def listed(self, z: np.ndarray, k: int | None) -> Row:
        """Return the labels that a beam for the k best finds, or all of them; and their scores."""
        paths, (trees, count), leaves = self._paths(z), self._labels.shape, self._levels[-2]
        scores = np.take_along_axis(paths, self._slots, 1).mean(axis=0) + self._corrections
        if k is None:
            return np.arange(count), scores
        beam = min(max(self._beam, -(-k // (count // leaves))), leaves)
        reached = [self._reached(own, beam) for own in paths]
        ids = self._labels[0, reached[0] - self._inner]
        if trees > 1:  # each names its best, whose leaves are then opened in all
            each, nominees = min(max(k, beam), beam * (count // leaves)), []
            for tree, slots in enumerate(reached):
                own = self._labels[tree, slots - self._inner]
                nominees.append(own[_best(paths[tree, slots] + self._corrections[own], each)])
            leaf_of, is_open = self._parents[self._slots], np.zeros((trees, self._inner), bool)
            for tree, slots in enumerate(reached):
                is_open[tree, self._parents[slots]] = True
                is_open[tree, leaf_of[tree, np.concatenate(nominees)]] = True
            ids = np.flatnonzero(np.take_along_axis(is_open, leaf_of, 1).all(axis=0))
            ids = ids[_best(scores[ids], beam * -(-count // leaves))]
        return ids, scores[ids]


class Model:
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        facts = json.loads(arrays.pop("facts").tobytes())
        kinds = {"ngrams": _Ngrams, "table": _Table, "namespaces": _Namespaces, "matrix": _Matrix}
        self._input: Any = kinds[facts["input"]["kind"]](facts["input"], arrays)
        self._tree = _Tree(facts["tree"], arrays) if facts["tree"] else None
        self._arrays, self._decision = arrays, facts["decision"]
        self._scripts = facts["scripts"]
        self._is_rounded, offsets = facts["rounded"], self._decision["offsets"]
        self._offsets = None if offsets is None else np.array(offsets)
        self.classes_ = arrays.get("classes", np.array(facts["classes"], object))

    def _products(self, row: Row) -> np.ndarray:
        """Return w·x + b for each output."""
        arrays, row = self._arrays, (row[0], _rounded(row[1])) if self._is_rounded else row
        (features, values), intercept = _among(arrays.get("columns"), row), arrays["intercept"]
        if "indptr" not in arrays:
            return values @ arrays["weights"].take(features, 0) + intercept
        starts, stops = arrays["indptr"][features], arrays["indptr"][features + 1]
        entries = _runs(starts, stops)
        terms = arrays["weights"][entries] * np.repeat(values, stops - starts)
        return np.bincount(arrays["outputs"][entries], terms, len(intercept)) + intercept

    def _shortlists(self, X: Any, k: int | None) -> Iterator[Row]:
        """Yield for each row the classes that are in the running, and their calibrated logits."""
        decision = self._decision
        for z in map(self._products, self._input.rows(X)):
            ids = np.arange(len(self.classes_))
            ids, scores = (ids, z) if self._tree is None else self._tree.listed(z, k)
            logits = self._logits(scores)
            if decision["binary"]:
                logits = np.append(-logits, logits)
            yield ids, logits if self._offsets is None else logits + self._offsets[ids]

    def _piecewise(self, z: np.ndarray) -> np.ndarray:
        if not self._decision["bend"]:
            return z
        (low, middle, high, level), knee = self._decision["bend"], self._decision["knee"]
        return (
            low * np.minimum(z - knee, 0)
            + middle * z.clip(knee, 0)
            + high * np.maximum(z, 0)
            + level
        )

    def _logits(self, scores: np.ndarray) -> np.ndarray:
        decision = self._decision
        if not (decision["binary"] or decision["multilabel"]):
            is_plain = decision["softmax"] or decision["bend"] or not decision["probabilistic"]
            logits = decision["scale"] * (self._piecewise if is_plain else _log_sigmoid)(scores)
            if not decision["tail"]:
                return logits
            (width, slope, far), behind = decision["tail"], logits.max() - logits
            return -far * behind - (slope - far) * np.minimum(behind, width)
        if decision["of_logarithms"]:
            scores = scores - np.log(-np.expm1(np.minimum(scores, -1e-300)))
        return self._piecewise(scores * decision["scale"] + decision["shift"])

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        decision = self._decision
        if not decision["probabilistic"]:
            raise ValueError("a perceptron has no probabilities")
        if decision["grade_range"]:
            raise ValueError("a graded model has no probabilities; predict gives its grades")
        if decision["binary"] or decision["multilabel"]:
            return np.exp(_log_sigmoid(logits))
        shares = np.exp(logits - logits.max())
        return shares / shares.sum()

    def _chosen(self, ids: np.ndarray, scores: np.ndarray, least: float | None) -> np.ndarray:
        """Return the classes that a row gets, best first."""
        decision, first = self._decision, np.arange(len(ids)) == scores.argmax()
        if least is not None and decision["positive"] is not None:
            passes = self._probabilities(scores) >= least
            own = np.where(passes, np.inf, -np.inf)
            chosen = (
                np.arange(len(ids)) == np.where(ids == decision["positive"], own, scores).argmax()
            )
        elif least is not None:
            chosen = (self._probabilities(scores) >= least) & (first | decision["multilabel"])
        elif decision["multilabel"]:
            bar = math.log(decision["threshold"] / (1 - decision["threshold"]))
            chosen = (scores > bar) | (first & decision["at_least_one"])
        else:
            chosen = first
        return ids[chosen][_best(scores[chosen], len(ids))]

    def predict(self, X: Any, min_probability: float | None = None) -> Any:
        """Return labels; for multilabel, lists of them, or a 0/1 matrix if X is a matrix. A label
        less likely than `min_probability`, or the model's own threshold, is None or left out. With
        a positive class, that is the probability from which this class is given. Under any
        threshold above 0, a text that is like none in training gets no label. A graded model gives
        its grades."""
        if self._decision["grade_range"]:
            low, high = self._decision["grade_range"]
            logits = np.array([z[1] for _, z in self._shortlists(X, 1)], float)
            return low + (high - low) * np.exp(_log_sigmoid(logits))
        if min_probability is not None and not 0 <= min_probability <= 1:
            raise ValueError(f"min_probability must be between 0 and 1, not {min_probability!r}")
        least = self._decision["min_probability"] if min_probability is None else min_probability
        X = list(X) if isinstance(X, Iterator) else X
        chosen = [self._chosen(*listed, least) for listed in self._shortlists(X, 1)]
        for row, text in enumerate(self._input.texts(X) if least and self._scripts else ()):
            if not _is_familiar(text, self._scripts):
                chosen[row] = chosen[row][:0]
        if not self._decision["multilabel"]:
            numbers = np.array([ids[0] if len(ids) else -1 for ids in chosen], int)
            labels = self.classes_[numbers]
            abstains = least is not None and self._decision["positive"] is None
            abstains |= bool((numbers < 0).any())
            return np.where(numbers < 0, None, labels.astype(object)) if abstains else labels
        if not isinstance(self._input, _Matrix):
            return [self.classes_[ids].tolist() for ids in chosen]
        matrix = np.zeros((len(chosen), len(self.classes_)), int)
        for row, ids in enumerate(chosen):
            matrix[row, ids] = 1
        return matrix

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a column for each of `classes_`. Rows add up to 1 unless the model is
        multilabel."""
        rows = [self._probabilities(scores) for _, scores in self._shortlists(X, None)]
        return np.array(rows).reshape(-1, len(self.classes_))

    def predict_top_k(self, X: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's k best labels and their probabilities."""
        if not isinstance(k, (int, np.integer)) or k < 1:
            raise ValueError(f"k must be a positive integer, not {k!r}")
        numbers, shares, shape = [], [], (-1, min(k, len(self.classes_)))
        for ids, scores in self._shortlists(X, k):
            numbers.append(ids[places := _best(scores, k)])
            shares.append(self._probabilities(scores)[places])
        return self.classes_[np.array(numbers, int).reshape(shape)], np.array(shares).reshape(shape)


def load() -> Model:
    """Load the model in this folder."""
    with np.load(os.path.join(os.path.dirname(__file__), DATA), allow_pickle=False) as file:
        return Model(dict(file))
