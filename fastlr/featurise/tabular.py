"""The featurisers of a table's vectors, categories, numbers and dates. `ngrams` has texts.

A vector is a dense block of features. A category, number or date gives each row a few terms, and
`Hashed` puts those of all such columns, and their pairs, into one block of buckets. Saved models
depend on the hashes.
"""

import calendar
import datetime
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset
from fastlr.data.packing import packed_rows
from fastlr.data.vocabulary import Subset
from fastlr.errors import BadVector
from fastlr.featurise.featuriser import (
    ROWS_TO_SPELL,
    UNNAMED,
    Exported,
    Featuriser,
    NoteCounts,
    Spelling,
)
from fastlr.kernels.arrays import PACKED_FEATURES, Rows, offsets
from fastlr.parse import cell_values
from fastlr.parse.cell_values import AS_WRITTEN, DECIMAL_POINT, IN_SECONDS, Values
from fastlr.parts import passthrough
from fastlr.parts.columns import Array, Strings, as_strings
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.settings.checks import require
from fastlr.settings.layout import CATEGORY, DATE, NUMBER, VECTOR, check_kind
from fastlr.settings.limits import HASH_BITS

if TYPE_CHECKING:  # they import Numba, which describing a model must not
    from fastlr.parse.cells_kernel import PlainColumns
    from fastlr.parse.spans import ScannedColumns

_LONGEST_NAME = 60
CYCLES = "weekday", "month", "hour"
_CYCLE_SHARE = 0.5  # of a date's weight
MANY_ROWS = 1_000_000  # from here on, values of a single row cost too much room for what they tell
_MARKS = 1 << 14  # few enough for a near cache; with 50 terms a row, 7% of rows share one


@dataclass(frozen=True)
class Field:
    """A column as a model uses it, and as the model file describes it."""

    name: str
    kind: str
    weight: float = 1.0  # the value of its features; the length of a text's or a vector's
    knots: tuple[float, ...] = ()  # of a number or date: the least, the bins' edges, the largest
    spelling: str | None = None  # how training wrote its cells, where that can differ
    cycles: tuple[str, ...] = ()  # of a date
    centre: tuple[float, ...] = ()  # of a vector
    spread: float = 1.0  # its mean distance from that
    percent: float | None = None  # what 100% is among its numbers, 1 or 100, if training showed it
    salt: str | None = None  # for its hashes, if its name is another's but for letter case
    has_trend: bool = True  # of a number or date; with very many rows its bins are enough

    def __post_init__(self) -> None:
        check_kind(self.name, self.kind)
        numbers = self.weight, self.spread, *self.knots, *self.centre
        is_sound = all(map(math.isfinite, numbers)) and self.spread > 0
        is_sound &= (len(self.knots) > 1) == (self.kind in (NUMBER, DATE))
        is_sound &= bool(self.centre) == (self.kind == VECTOR) and set(self.cycles) <= set(CYCLES)
        is_sound &= self.percent in (None, 1, 100)
        require(is_sound, "column", self.name, "described in full")

    def salt_of(self, *words: str) -> int:
        """Return what sets the hashes of this column, and of this kind of term, apart from all
        others."""
        text = " ".join([self.salt or self.name, *words]).casefold()
        return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])

    def strings(self, records: Records) -> Array:
        """Return its cells, as an Arrow array."""
        array = records.columns.arrays[self.name]
        if self.name == TEXT_COLUMN:
            return array
        read = cell_values.in_seconds if self.spelling == IN_SECONDS else cell_values.without_units
        array = read(as_strings(array))
        return array if self.percent is None else cell_values.in_percent_units(array, self.percent)


def row_hashes(records: Records) -> np.ndarray:
    """Return a number that is equal for equal rows, and never 0."""
    hashes = np.zeros(len(records), np.uint64)
    for array in passthrough.without(records).columns.arrays.values():
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + cell_values.hashes_of(array)
    return hashes | np.uint64(1)


class Member(Featuriser):
    """A featuriser that can be part of a `TableUnion`."""

    @property
    @abstractmethod
    def fields(self) -> Sequence[Field]: ...

    @abstractmethod
    def with_fields(self, change: Callable[[Field], Field]) -> Self: ...

    @property
    def inputs(self) -> Sequence[str]:
        return [field.name for field in self.fields]


class ColumnFeaturiser(Member):
    """A member that has one column, and a block of features for it alone."""

    field: Field

    @property
    def fields(self) -> Sequence[Field]:
        return (self.field,)

    def with_fields(self, change: Callable[[Field], Field]) -> Self:
        return replace(self, field=change(self.field))  # type: ignore[type-var]

    @property
    def weight(self) -> float:
        return self.field.weight


@dataclass(frozen=True)
class Vectors(ColumnFeaturiser):
    """A dense block: each cell's numbers, centred, and scaled to a mean length of 1."""

    field: Field

    @property
    def n_features(self) -> int:
        return len(self.field.centre)

    def count(self, part: Records, notes: NoteCounts) -> Rows:
        field, size = self.field, self.n_features
        lengths, numbers = cell_values.vectors_of(part.columns.arrays[field.name])
        wrong, infinite = (lengths != size) & (lengths > 0), np.flatnonzero(~np.isfinite(numbers))
        wrong[np.searchsorted(offsets(lengths), infinite, "right") - 1] = True
        if wrong.any():
            # Rows of a sample or a fold have keys, and no longer their numbers.
            row = int(wrong.argmax())
            which = f"row {part.first_row + row + 1}" if part.keys is None else "a cell"
            problem = (
                f"of the column {field.name!r} is not a list of {size} finite numbers, as the "
                "others are"
            )
            raise BadVector(f"{which} {problem}", problem, row=row)
        scaled = (numbers.reshape(-1, size) - np.array(field.centre)) / field.spread
        indices = np.tile(np.arange(size, dtype=np.int32), len(scaled))
        return Rows(offsets(lengths), indices, scaled.astype(np.float32).ravel())

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        return [
            Spelling(f"{self.field.name}[{number}]", ROWS_TO_SPELL) for number in features.tolist()
        ]


class Term(NamedTuple):
    """One hashed feature for each row."""

    codes: np.ndarray  # uint64: equal for rows that share the feature
    values: np.ndarray | float  # before the column's weight
    name: Callable[[int], str]  # of a row's feature
    salt: int  # see `Field.salt_of`
    cell: Callable[[int], str] | None = None  # the part of that name that comes from the row


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns the cells of one column into terms."""

    field: Field

    def adapted(self, first_rows: Records, notes: NoteCounts) -> Field:
        return self.field

    @abstractmethod
    def terms(self, records: Records, notes: NoteCounts) -> list[Term]:
        """Return the column's terms. Only the first is crossed with other columns."""


class Categories(Encoder):
    def hashes(self, array: Array) -> np.ndarray:
        is_exact = self.field.spelling == AS_WRITTEN
        return cell_values.exact_hashes_of(array) if is_exact else cell_values.hashes_of(array)

    def terms(self, records: Records, notes: NoteCounts) -> list[Term]:
        title, array = self.field.name, self.field.strings(records)
        hashes, strings = self.hashes(array), Strings.from_arrow(array)

        def name(row: int) -> str:
            value = strings.text(row).strip()[:_LONGEST_NAME]
            return f"{title} = {value}" if hashes[row] else f"{title} is empty"

        return [
            Term(hashes, 1.0, name, self.field.salt_of(), lambda row: strings.text(row).strip())
        ]


class Numbers(Encoder):
    """A number gives two terms: its quantile bin, and its rank from −1 to 1."""

    kind: ClassVar[str] = NUMBER
    _words: ClassVar[tuple[str, str, str]] = "below", "up", "higher"
    _example: ClassVar[str] = "1,234"
    _guess: ClassVar[str] = (
        "took the comma of {{}} numbers in the column {!r} to part thousands, as in 1,234; if it "
        "is a decimal comma, write a point"
    )

    def _values(self, records: Records) -> Values:
        return cell_values.READERS[self.kind](self.field.strings(records), self.field.spelling)

    def adapted(self, first_rows: Records, notes: NoteCounts) -> Field:
        field, found = self.field, self._values(first_rows)
        spelling = found.spelling_of_new_rows()
        if spelling in (None, field.spelling) or field.spelling == IN_SECONDS:
            return field
        # Typed numbers always show a point, which is no news unless other cells depend on it.
        if field.spelling and (spelling != DECIMAL_POINT or found.open):
            notes[
                f"the column {field.name!r} had {_with(field.spelling)} in training, but is read "
                f"with {_with(spelling)} here, as its first rows show"
            ] = 1
        return replace(field, spelling=spelling)

    def _read(self, records: Records, notes: NoteCounts) -> np.ndarray:
        found, field = self._values(records), self.field
        (usual, own), (other, strays) = found.shown.items()
        cells = f"{{}} cells of the column {field.name!r}"
        notes[f"{cells} are no {self.kind}s, and count as empty"] += found.unread
        notes[self._guess.format(field.name)] += found.doubtful
        if own or found.open or (field.spelling and other != DECIMAL_POINT):
            notes[
                f"{cells} have {_with(other)}, and are read so; those that could have either, "
                f"such as {self._example}, are read with {_with(usual)}"
            ] += strays
        return found.numbers

    def binned(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from fastlr.parse import cells_kernel

        bins, ranks = np.empty(len(numbers), np.uint64), np.empty(len(numbers), np.float32)
        cells_kernel.bin_values(numbers, np.array(self.field.knots), bins, ranks)
        return bins, ranks

    def _spelled(self, value: float) -> str:
        if self.field.spelling == IN_SECONDS and 0 <= value < 1e13:
            return str(datetime.timedelta(seconds=value))
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"

    def _bin_name(self, number: int) -> str:
        """Return a bin in words. It includes its lower edge, and not its upper."""
        name, knots, (below, up, _) = self.field.name, self.field.knots, self._words
        if not number:
            return f"{name} is empty"
        low, high = map(self._spelled, knots[number - 1 : number + 1])
        if number == len(knots) - 1:
            return f"{name} from {low} {up}"
        return f"{name} {below} {high}" if number == 1 else f"{name} from {low} to {high}"

    def terms_of(self, numbers: np.ndarray) -> list[Term]:
        name, (bins, ranks) = self.field.name, self.binned(numbers)
        rising, salt_of = f"{name}, the {self._words[2]} it is", self.field.salt_of
        binned = Term(bins, 1.0, lambda row: self._bin_name(int(bins[row])), salt_of("bin"))
        trend = Term(np.zeros_like(bins), ranks, lambda row: rising, salt_of("trend"))
        return [binned, trend] if self.field.has_trend else [binned]

    def terms(self, records: Records, notes: NoteCounts) -> list[Term]:
        return self.terms_of(self._read(records, notes))


def _with(spelling: str) -> str:
    return f"a {spelling}" if spelling.startswith("decimal") else f"the {spelling}"


def place_in_cycle(cycle: str, seconds: np.ndarray) -> np.ndarray:
    """Return the weekday, month or hour of each time. Monday, January and midnight are 0."""
    whole = np.nan_to_num(seconds).astype(np.int64)
    if cycle == "month":
        return whole.astype("M8[s]").astype("M8[M]").astype(np.int64) % 12
    return (whole // cell_values.DAY + 3) % 7 if cycle == "weekday" else whole // 3600 % 24


class Dates(Numbers):
    """A date is a number of seconds. Its weekday, month and hour are added where they help."""

    kind = DATE
    _words = "before", "on", "later"
    _example = "01/02/2024"
    _guess = (
        "took {{}} dates in the column {!r} to have the month first, as in 01/02/2024 for "
        "2 January; to settle it, write them as 2024-01-02"
    )

    def _spelled(self, value: float) -> str:
        moment, knots = str(np.datetime64(int(value), "s")).replace("T", " "), self.field.knots
        is_long = knots[-1] - knots[0] > 90 * cell_values.DAY
        return moment[:10] if is_long else moment.removesuffix(" 00:00:00")

    def _cycle_term(self, cycle: str, seconds: np.ndarray) -> Term:
        title, places = self.field.name, place_in_cycle(cycle, seconds)

        def name(row: int) -> str:
            if cycle == "hour":
                return f"{title} between {places[row]}:00 and {places[row] + 1}:00"
            if cycle == "month":
                return f"{title} in {calendar.month_name[places[row] + 1]}"
            return f"{title} on a {calendar.day_name[places[row]]}"

        values = _CYCLE_SHARE * ~np.isnan(seconds)
        return Term(places.astype(np.uint64), values, name, self.field.salt_of(cycle))

    def terms_of(self, numbers: np.ndarray) -> list[Term]:
        cycles = [self._cycle_term(cycle, numbers) for cycle in self.field.cycles]
        return super().terms_of(numbers) + cycles


ENCODERS: dict[str, type[Encoder]] = {CATEGORY: Categories, NUMBER: Numbers, DATE: Dates}


class _Sighting(NamedTuple):
    """How a row spells a bucket."""

    bucket: int
    spelling: Spelling
    holders: list[int]  # the hashes of a few rows that have the same value, with repeats


def _first_entries(buckets: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the first `ROWS_TO_SPELL` places of each wanted bucket that occurs. Where it has
    fewer, the last is repeated."""
    places = np.flatnonzero(np.isin(buckets, wanted, kind="table"))
    found, places = np.divmod(np.sort(buckets[places].astype(np.int64) << 32 | places), 1 << 32)
    edges = np.flatnonzero(np.diff(found, prepend=-1, append=-1))
    return places[np.minimum(edges[:-1, None] + np.arange(ROWS_TO_SPELL), edges[1:, None] - 1)]


class _Terms(NamedTuple):
    """Both are (rows, terms)."""

    buckets: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Hashed(Member):
    """The terms of all categories, numbers and dates, which share the buckets."""

    columns: tuple[Field, ...]
    pair_weight: float = 0.0  # of the feature that each pair of columns gets
    vocabulary: Subset | None = None  # None keeps every bucket
    bits: int = HASH_BITS

    @property
    def fields(self) -> Sequence[Field]:
        return self.columns

    def with_fields(self, change: Callable[[Field], Field]) -> Self:
        return replace(self, columns=tuple(map(change, self.columns)))

    @property
    def n_features(self) -> int:
        return 1 << self.bits if self.vocabulary is None else len(self.vocabulary)

    def adapted(self, first_rows: Records, notes: NoteCounts) -> Self:
        return self.with_fields(lambda x: ENCODERS[x.kind](x).adapted(first_rows, notes))

    def terms(self, records: Records, notes: NoteCounts) -> list[list[Term]]:
        """Return a list of terms for each column."""
        return [ENCODERS[field.kind](field).terms(records, notes) for field in self.columns]

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(self._edges[:-1], 2)) if self.pair_weight else []

    def _put(self, terms: list[Term], first: int, weight: float, table: _Terms) -> None:
        from fastlr.parse import cells_kernel

        for k, term in enumerate(terms, first):
            cells_kernel.hash_term(
                term.codes, np.uint64(term.salt), self._spare_bits, table.buckets, k
            )
            table.values[:, k] = term.values * weight

    def _buckets(self, terms: list[list[Term]], rows: int, *, traced: bool = False) -> Rows:
        """Hash the terms and pairs. If `traced`, each has an entry in every row, in order."""
        table = _Terms(*(np.empty((rows, self._edges[-1]), kind) for kind in ("i4", "f4")))
        for own, first, field in zip(terms, self._edges, self.columns, strict=False):
            self._put(own, first, field.weight, table)
        if traced:
            table.values.fill(1)
        crossed = [own[0].codes ^ np.uint64(own[0].salt) for own in terms if self.pair_weight]
        return self._joined(table, np.array(crossed, np.uint64).reshape(len(crossed), rows), traced)

    def _joined(self, table: _Terms, crossed: np.ndarray, traced: bool = False) -> Rows:
        from fastlr.parse import cells_kernel

        rows, width = len(table.buckets), self._edges[-1] + math.comb(len(crossed), 2)
        room = rows * width + 1
        out = Rows(np.empty(rows + 1, np.int64), np.empty(room, np.int32), np.empty(room, "f4"))
        # Frozen features are rounded one by one, so those that meet in a bucket stay apart.
        merges = not traced and self.bits == HASH_BITS
        slots = np.empty(64 << (width // 8).bit_length() if merges else 0, np.int64)
        pairs, marks = (crossed, float(self.pair_weight)), np.empty(_MARKS, np.uint8)
        cells_kernel.join_terms(*table, *pairs, self._spare_bits, slots, marks, out)
        return Rows(out.indptr, out.indices[: out.indptr[-1]], out.values[: out.indptr[-1]])

    @property
    def _spare_bits(self) -> np.uint64:
        return np.uint64(64 - self.bits)

    @cached_property
    def _edges(self) -> list[int]:
        """Where the terms of each column start in a row of them, and where the last end."""
        counts = [
            1 if x.kind == CATEGORY else 1 + x.has_trend + len(x.cycles) for x in self.columns
        ]
        return offsets(np.array(counts, int)).tolist()

    @cached_property
    def _plain(self) -> tuple[np.ndarray, "PlainColumns"]:
        """The numbers of the columns that `plain_terms` can read, and how it reads them."""
        from fastlr.parse.cells_kernel import SMALL_COUNTS, PlainColumns

        def is_plain(x: Field) -> bool:
            return x.kind != DATE and x.spelling in (None, DECIMAL_POINT) and x.percent is None

        plain = np.flatnonzero(list(map(is_plain, self.columns)))
        fields, counts = (
            [self.columns[k] for k in plain],
            np.append(np.arange(SMALL_COUNTS), np.nan),
        )
        table = _Terms(*(np.zeros((len(counts), len(plain)), kind) for kind in ("i4", "f4")))
        for k, field in enumerate(fields):
            self._put(Numbers(field).terms_of(counts) if field.knots else [], k, 1, table)
        weights = np.array([field.weight for field in fields], np.float32)
        codes = packed_rows(Rows(np.array([0, len(plain)]), np.zeros(len(plain), "i4"), weights))
        return plain, PlainColumns(
            plain,
            np.array(self._edges, int)[plain],
            np.array([x.salt_of("bin") if x.knots else x.salt_of() for x in fields], np.uint64),
            codes.values.view(np.uint32),
            offsets(np.array([len(x.knots) for x in fields], int)),
            np.array([knot for x in fields for knot in x.knots], float),
            np.ascontiguousarray(table.buckets.T, np.uint32),
        )

    def _features_in_place(
        self, part: Records, found: "ScannedColumns[str]", notes: NoteCounts
    ) -> Rows:
        """Read plain columns from the cells where they lie, and only the others as arrays."""
        from fastlr.parse import cells_kernel

        (plain, columns), rows, width = self._plain, len(part), self._edges[-1]
        places = np.array([found.places[self.columns[k].name] for k in plain], int)
        room, is_odd = np.zeros((3, cells_kernel.ROWS_A_TILE), np.uint64), ~found.are_ascii(places)
        how = columns._replace(cells=places), cell_values.empty_hashes(), self._spare_bits
        codes = np.empty((rows, width), np.int32)
        cells_kernel.plain_terms(found.as_input(), *how, room, codes, is_odd)
        others = np.delete(np.arange(len(self.columns)), plain[~is_odd])
        if not len(others):
            return Rows(np.arange(rows + 1) * width, codes.ravel(), codes.ravel())
        weights = np.repeat([field.weight for field in self.columns], np.diff(self._edges))
        table = _Terms(codes & PACKED_FEATURES - 1, np.tile(weights.astype("f4"), (rows, 1)))
        for k in others.tolist():
            field = self.columns[k]
            self._put(
                ENCODERS[field.kind](field).terms(part, notes), self._edges[k], field.weight, table
            )
        return self._joined(table, np.zeros((0, rows), np.uint64))

    def count_terms(self, terms: list[list[Term]], rows: int) -> Rows:
        buckets = self._buckets(terms, rows)
        return buckets if self.vocabulary is None else self.vocabulary.select_rows(buckets)

    def count(self, part: Records, notes: NoteCounts) -> Rows:
        return self.count_terms(self.terms(part, notes), len(part))

    def features(self, part: Records, notes: NoteCounts) -> Rows:
        from fastlr.parse.spans import ScannedColumns

        is_frozen = self.bits < HASH_BITS
        if (
            isinstance(found := part.columns.arrays, ScannedColumns)
            and is_frozen
            and not self.pair_weight
        ):
            return self._features_in_place(part, found, notes)
        return self.count(part, notes)

    def _sightings(self, records: Records, wanted: np.ndarray) -> list[_Sighting]:
        """Spell each wanted bucket by the first row that has it."""
        ids, is_first = row_hashes(records), np.zeros(len(records), bool)
        is_first[np.unique(ids, return_index=True)[1]] = True
        records, ids = records.take(is_first), ids[is_first]
        by_column = self.terms(records, Counter())
        terms = [term for own in by_column for term in own]
        pairs = [(k, k) for k in range(len(terms))] + self._pairs()  # of each entry of a row
        buckets = self._buckets(by_column, len(records), traced=True).indices
        entries = _first_entries(buckets, wanted)
        rows, places = np.divmod(entries, len(pairs))

        # Other values may share the bucket, and their rows must not count for a rare one.
        codes = np.array([term.codes for term in terms])[np.array(pairs)[places], rows[..., None]]
        is_same = (places == places[:, :1]) & (codes == codes[:, :1]).all(axis=2)
        holders = ids[np.where(is_same, rows, rows[:, :1])].tolist()
        name = cache(lambda k, row: terms[k].name(row))  # a cell is in many pairs

        def spelling(row: int, left: int, right: int) -> Spelling:
            if left != right:
                return Spelling(f"{name(left, row)} and {name(right, row)}", 1)
            term = terms[left]
            cell = term.cell(row) if term.cell else ""
            rows = 1 if cell else ROWS_TO_SPELL  # a bin is in no row
            return Spelling(term.name(row), rows, cell.isalpha())

        sightings = []
        for entry, own in zip(entries[:, 0].tolist(), holders, strict=True):
            row, place = divmod(entry, len(pairs))
            sightings.append(_Sighting(int(buckets[entry]), spelling(row, *pairs[place]), own))
        return sightings

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        wanted = features if self.vocabulary is None else self.vocabulary.ids[features]
        spelled: dict[int, Spelling] = {}
        holders: dict[int, set[int]] = defaultdict(set)

        def add(sightings: list[_Sighting]) -> None:
            for bucket, spelling, own in sightings:
                text, rows, is_word = spelled.setdefault(bucket, spelling)
                if text.lower() == spelling.text.lower():
                    holders[bucket].update(own)
                    spelled[bucket] = Spelling(text, max(rows, len(holders[bucket])), is_word)

        if isinstance(data, LocalDataset):  # most are found in the first part
            for _, part in data.parts():
                done = [bucket for bucket, x in spelled.items() if x.rows >= ROWS_TO_SPELL]
                if not len(left := wanted[~np.isin(wanted, done)]):
                    break
                add(self._sightings(part, left))
        else:
            for found in data.each(self._sightings, wanted):
                add(found)
        return [spelled.get(bucket, Spelling(UNNAMED, 0)) for bucket in wanted.tolist()]

    def exported(self) -> Exported:
        def described(field: Field) -> dict[str, object]:
            salts = {x: field.salt_of(x) for x in ("bin", "trend", *field.cycles)}
            dates = cell_values.DATE_RULES if field.kind == DATE else {}
            return {**asdict(field), **dates, "salts": {"": field.salt_of(), **salts}}

        facts = {
            "coded": list(map(described, self.columns)),
            "pair_weight": self.pair_weight,
            "spare_bits": 64 - self.bits,
        }
        return facts, {} if self.vocabulary is None else {"vocabulary": self.vocabulary.ids}
