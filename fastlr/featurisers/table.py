"""The features of a whole row: those of each text, of each vector, and then the hashed terms of the
other columns. Kernels are imported on first use, as in `ngrams`."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset
from fastlr.data.subset import Subset
from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Featuriser
from fastlr.featurisers.ngrams import Ngrams
from fastlr.parts import columns
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.parts.records import TEXT, Records
from fastlr.runtime import archive
from fastlr.spec import fields as kinds
from fastlr.spec.arrays import Rows, offsets
from fastlr.spec.checks import parse
from fastlr.spec.fields import Field
from fastlr.spec.limits import HASHED_FEATURES

if TYPE_CHECKING:
    from fastlr.featurisers.terms import Term

CODED = kinds.CATEGORY, kinds.NUMBER, kinds.DATE
_UNNAMED = "(a rare value)"
_MARKS = 1 << 15  # few enough for a near cache; with 50 terms a row, 4% of rows share one


def strings_of(records: Records, name: str) -> Any:
    return columns.as_strings(records.columns.arrays[name])


def text_of(records: Records, name: str) -> Records:
    return replace(records, columns=Columns({TEXT: strings_of(records, name)}))


def _vector_rows(field: Field, records: Records) -> Rows:
    from fastlr.data.cell_values import vectors_of

    (lengths, numbers), size = vectors_of(records.columns.arrays[field.name]), len(field.centre)
    wrong = (lengths != size) & (lengths > 0)
    wrong[np.searchsorted(offsets(lengths), np.flatnonzero(~np.isfinite(numbers)), "right") - 1] = 1
    if wrong.any():
        # Rows that have been dealt out have keys, and no longer their numbers.
        row = f"row {records.first_row + wrong.argmax() + 1}" if records.keys is None else "a cell"
        raise InputError(
            f"{row} of the column {field.name!r} is not a list of {size} finite numbers, as the "
            "others are"
        )
    scaled = (numbers.reshape(-1, size) - np.array(field.centre)) / field.spread
    indices = np.tile(np.arange(size, dtype=np.int32), len(scaled))
    return Rows(offsets(lengths), indices, scaled.astype(np.float32).ravel())


def _side_by_side(blocks: Sequence[tuple[Rows, float]], edges: np.ndarray) -> Rows:
    """Each block is times its factor, and has the features from its edge on."""
    from fastlr.kernels import cells

    if len(blocks) == 1 and blocks[0][1] == 1:
        return blocks[0][0]
    indptr = np.sum([rows.indptr * bool(factor) for rows, factor in blocks], axis=0)
    out = Rows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32))
    ends = indptr[:-1].copy()
    for (rows, factor), first in zip(blocks, edges.tolist(), strict=False):
        if factor:
            cells.append_features(rows.as_input(), first, float(factor), ends, out)
    return out


class Encoded(NamedTuple):
    """Rows before any weight: what trying other weights need not repeat."""

    blocks: list[Rows]  # of each text and each vector
    terms: "list[list[Term]]"  # of each other column


@dataclass(frozen=True)
class Table(Featuriser):
    kind = "table"

    fields: tuple[Field, ...]  # ignored ones too
    texts: tuple[Ngrams, ...] = ()  # for each field of that kind
    pair_weight: float = 0.0  # of each pair of categories, numbers and dates
    vocabulary: Subset | None = None  # of the hashed terms; None keeps every bucket

    @property
    def columns(self) -> tuple[tuple[str, str], ...]:
        return tuple((field.name, field.kind) for field in self.fields)

    @property
    def used(self) -> list[str]:
        return [field.name for field in self.fields if field.kind != kinds.IGNORE]

    def of_kind(self, *wanted: str) -> list[Field]:
        return [field for field in self.fields if field.kind in wanted]

    @property
    def blocks(self) -> list[Field]:
        return self.of_kind(kinds.TEXT) + self.of_kind(kinds.VECTOR)

    @property
    def edges(self) -> np.ndarray:
        sizes = [text.n_features for text in self.texts]
        sizes += [len(field.centre) for field in self.of_kind(kinds.VECTOR)]
        hashed = HASHED_FEATURES if self.vocabulary is None else len(self.vocabulary)
        return offsets(np.array([*sizes, hashed]))

    @property
    def n_features(self) -> int:
        return int(self.edges[-1])

    def terms(self, records: Records, notes: Counter[str]) -> "list[list[Term]]":
        from fastlr.featurisers.terms import terms_of

        return [terms_of(x, strings_of(records, x.name), notes) for x in self.of_kind(*CODED)]

    def encode(self, records: Records, notes: Counter[str]) -> Encoded:
        pairs = zip(self.of_kind(kinds.TEXT), self.texts, strict=True)
        blocks = [text.transform(text_of(records, field.name)).arrays for field, text in pairs]
        blocks += [_vector_rows(field, records) for field in self.of_kind(kinds.VECTOR)]
        return Encoded(blocks, self.terms(records, notes))

    def _pairs(self, terms: "list[list[Term]]") -> list[tuple[int, ...]]:
        firsts = offsets(np.array([len(own) for own in terms], int))[:-1].tolist()
        return list(itertools.combinations(firsts, 2)) if self.pair_weight else []

    def buckets(self, terms: "list[list[Term]]", rows: int, *, traced: bool = False) -> Rows:
        """If `traced`, each row has an entry for each term and then for each pair."""
        from fastlr.kernels import cells

        weights = [field.weight for field in self.of_kind(*CODED)]
        flat = [(term, weight) for own, weight in zip(terms, weights, strict=True) for term in own]
        codes, values = np.empty((len(flat), rows), np.uint64), np.empty((len(flat), rows), "f4")
        for k, (term, weight) in enumerate(flat):
            codes[k], values[k] = term.codes, 1 if traced else term.values * weight
        pairs = np.array(self._pairs(terms), np.int64).reshape(-1, 2)
        width = len(flat) + len(pairs)
        room = rows * width + 1
        out = Rows(np.empty(rows + 1, np.int64), np.empty(room, np.int32), np.empty(room, "f4"))
        slots = np.empty(0 if traced else 64 << (width // 8).bit_length(), np.int64)
        marks = np.zeros(_MARKS, np.uint16)
        cells.hash_rows(codes, values, pairs, float(self.pair_weight), slots, marks, out)
        return Rows(out.indptr, out.indices[: out.indptr[-1]], out.values[: out.indptr[-1]])

    def assemble(self, encoded: Encoded, records: Records) -> Batch:
        assert self.vocabulary is not None
        hashed = self.vocabulary.select_rows(self.buckets(encoded.terms, len(records)))
        blocks = [*zip(encoded.blocks, [x.weight for x in self.blocks], strict=True), (hashed, 1)]
        used = {field.name for field in self.fields}
        rest = {name: x for name, x in records.columns.arrays.items() if name not in used}
        rows = _side_by_side(blocks, self.edges)
        return Batch.of(records, rows, self.n_features, columns=Columns(rest) if rest else None)

    def transform_noting(self, records: Records) -> tuple[Batch, Counter[str]]:
        notes: Counter[str] = Counter()
        return self.assemble(self.encode(records, notes), records), notes

    def transform(self, records: Records) -> Batch:
        return self.transform_noting(records)[0]

    def _spell(self, records: Records, wanted: np.ndarray) -> dict[int, str]:
        terms = self.terms(records, Counter())
        flat = [term for own in terms for term in own]
        sources = [(k,) for k in range(len(flat))] + self._pairs(terms)
        buckets = self.buckets(terms, len(records), traced=True).indices
        entries = np.flatnonzero(np.isin(buckets, wanted))
        found, firsts = np.unique(buckets[entries], return_index=True)
        places = (divmod(entry, len(sources)) for entry in entries[firsts].tolist())
        names = (" and ".join(flat[k].name(row) for k in sources[at]) for row, at in places)
        return dict(zip(found.tolist(), names, strict=True))

    def names(self, records: Dataset[Records], features: np.ndarray) -> list[str]:
        assert self.vocabulary is not None
        edges, names = self.edges, []
        runs = np.split(features, np.searchsorted(features, edges[1:-1]))
        *own, hashed = (run - first for run, first in zip(runs, edges, strict=False))
        for k, (field, numbers) in enumerate(zip(self.blocks, own, strict=True)):
            if field.kind == kinds.VECTOR:
                names += [f"{field.name}[{number}]" for number in numbers.tolist()]
            elif len(numbers):
                words = self.texts[k].names(records.view(text_of, field.name), numbers)
                names += [f'{field.name}: "{word}"' if word else _UNNAMED for word in words]
        wanted, spelled = self.vocabulary.ids[hashed], dict[int, str]()
        if isinstance(records, LocalDataset):  # most are found in the first part
            for _, part in records.parts():
                if len(left := wanted[~np.isin(wanted, list(spelled))]):
                    spelled |= self._spell(part, left)
        else:
            for found in records.each(self._spell, wanted):
                spelled = found | spelled
        return names + [spelled.get(bucket, _UNNAMED) for bucket in wanted.tolist()]

    def settings(self) -> dict[str, Any]:
        return {
            "fields": list(map(asdict, self.fields)),
            "texts": [text.settings() for text in self.texts],
            "pair_weight": self.pair_weight,
        }

    def stored(self) -> archive.Arrays:
        assert self.vocabulary is not None
        own = (text.stored().items() for text in self.texts)
        arrays = {f"text{k}.{name}": array for k, each in enumerate(own) for name, array in each}
        return {**arrays, "vocabulary": self.vocabulary.gaps()}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        def own(prefix: str) -> archive.Arrays:
            return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

        table = cls(
            parse(tuple[Field, ...], settings["fields"], "recipe.fields"),
            tuple(Ngrams.restored(x, own(f"text{k}.")) for k, x in enumerate(settings["texts"])),
            parse(float, settings["pair_weight"], "recipe.pair_weight"),
            Subset.from_gaps(arrays, "vocabulary", HASHED_FEATURES),
        )
        is_whole = len(table.texts) == len(table.of_kind(kinds.TEXT))
        archive.check(is_whole and np.isfinite(table.pair_weight), "recipe")
        archive.check(table.vocabulary is not None, "vocabulary")
        return table
