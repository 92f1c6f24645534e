"""The features of a table: a union of the featurisers of its columns, side by side.

Their order is each text, each vector, and then the hashed terms of the other columns.
"""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.vocabulary import Subset
from fastlr.featurise.featuriser import Exported, Spelling
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.tabular import ENCODERS, Field, Hashed, Member, Vectors
from fastlr.featurise.union import Union
from fastlr.parse.cell_values import hashes_of
from fastlr.parts.columns import Columns
from fastlr.parts.records import Records
from fastlr.runtime import archive
from fastlr.settings.checks import parse
from fastlr.settings.layout import IGNORE, TEXT, VECTOR
from fastlr.settings.limits import HASH_BITS, HASHED_FEATURES

MANY_TEXTS = 8
_MOSTLY_DISTINCT = 0.5
_SPELLED_TOGETHER = 16  # texts


def mostly_differ(hashes: np.ndarray) -> bool:
    return len(np.unique(hashes)) > _MOSTLY_DISTINCT * len(hashes)


def of_kind(fields: Sequence[Field], *kinds: str) -> list[Field]:
    return [field for field in fields if field.kind in kinds]


def _only(records: Records, names: Sequence[str]) -> Records:
    return replace(records, columns=Columns({name: records.columns.arrays[name] for name in names}))


@dataclass(frozen=True)
class TableUnion(Union):
    kind = "table"

    columns: tuple[tuple[str, str | None], ...]  # names and kinds; None is still to be decided
    blocks: tuple[Member, ...] = ()  # of each text, and then of each vector
    hashed: Hashed = Hashed(())
    is_keyed_by_texts: bool | None = None  # not saved; None leaves it to each part
    is_rounded: bool = False
    unfilled: tuple[str, ...] = ()

    @classmethod
    def of(cls, fields: Sequence[Field], texts: Sequence[Ngrams], **hashed: Any) -> Self:
        if not of_kind(fields, *ENCODERS):
            hashed.setdefault("vocabulary", Subset(np.zeros(0, np.int32), HASHED_FEATURES))
        texts = [text.among_many() for text in texts] if len(texts) > MANY_TEXTS else texts
        return cls(
            tuple((field.name, field.kind) for field in fields),
            (*texts, *map(Vectors, of_kind(fields, VECTOR))),
            Hashed(tuple(of_kind(fields, *ENCODERS)), **hashed),
        )

    @property
    def members(self) -> tuple[Member, ...]:
        return (*self.blocks, self.hashed)

    def with_members(self, members: Any) -> Self:
        *blocks, hashed = members
        return replace(self, blocks=tuple(blocks), hashed=hashed)

    @property
    def fields(self) -> list[Field]:
        """A field for each column, in the table's order."""
        used = {field.name: field for member in self.members for field in member.fields}
        return [used.get(name) or Field(name, IGNORE) for name, _ in self.columns]

    @property
    def inputs(self) -> Sequence[str]:
        return [name for name, _ in self.columns]

    @property
    def text_columns(self) -> Sequence[str]:
        return [name for member in self.members for name in member.text_columns]

    @property
    def kinds(self) -> dict[str, str | None]:
        return dict(self.columns)

    def text_hashes(self, records: Records) -> np.ndarray:
        hashes = [hashes_of(field.strings(records)) for field in of_kind(self.fields, TEXT)]
        return np.bitwise_xor.reduce([np.zeros(len(records), np.uint64), *hashes])

    def keyed(self, part: Records) -> Records:
        """Key each row by its texts, unless they repeat so much that they are like categories."""
        if len(self.blocks) == 1 and not self.hashed.columns:
            return self.blocks[0].keyed(part)
        if self.is_keyed_by_texts is False or not self._texts:
            return part
        hashes = self.text_hashes(part)
        if not (self.is_keyed_by_texts or mostly_differ(hashes)):
            return part
        keys = (hashes * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32)
        return replace(part, keys=np.where(hashes == 0, part.row_keys, keys))

    # Describing and storing it

    @cached_property
    def _texts(self) -> Sequence[Member]:
        return self.blocks[: len(self.text_columns)]

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        """Spell many texts from a few columns at a time. Each text reads and hashes whole rows,
        which would take time in the square of their number."""
        names, found = self.text_columns, []
        if len(names) <= _SPELLED_TOGETHER:
            return super().spellings(data, features)
        groups = -(-len(names) // _SPELLED_TOGETHER)
        cuts = np.searchsorted(features, self.edges)
        for first, end in itertools.pairwise(len(names) * k // groups for k in range(groups + 1)):
            if len(own := features[cuts[first] : cuts[end]]):
                found += super().spellings(data.store(_only, names[first:end]).mixed(), own)
        return found + super().spellings(data, features[cuts[len(names)] :])

    def settings(self) -> dict[str, Any]:
        return {
            "fields": [asdict(field) for field in self.fields],
            "texts": [text.settings() for text in self._texts],
            "pair_weight": self.hashed.pair_weight,
            "hash_bits": self.hashed.bits,
            "unfilled": list(self.unfilled),
        }

    def stored(self) -> archive.Arrays:
        arrays, vocabulary = _prefixed([x.stored() for x in self._texts]), self.hashed.vocabulary
        return arrays if vocabulary is None else {**arrays, "vocabulary": vocabulary.gaps()}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        def text(number: int, field: Field) -> Ngrams:
            prefix = f"text{number}."
            own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
            return replace(Ngrams.restored(settings["texts"][number], own), field=field)

        fields = parse(tuple[Field, ...], settings["fields"], "recipe.fields")
        pair_weight = parse(float, settings["pair_weight"], "recipe.pair_weight")
        vocabulary = Subset.from_gaps(arrays, "vocabulary", HASHED_FEATURES)
        texts = of_kind(fields, TEXT)
        archive.check(len(settings["texts"]) == len(texts) and np.isfinite(pair_weight), "recipe")
        bits = parse(int, settings.get("hash_bits", HASH_BITS), "recipe.hash_bits")
        archive.check(
            bits == HASH_BITS or (0 < bits < HASH_BITS and vocabulary is None), "hash_bits"
        )
        archive.check(
            bits == HASH_BITS or not any(x.has_trend and x.knots for x in fields), "recipe"
        )
        ngrams = [text(*each) for each in enumerate(texts)]
        union = cls.of(fields, ngrams, pair_weight=pair_weight, vocabulary=vocabulary, bits=bits)
        unfilled = parse(tuple[str, ...], settings.get("unfilled", ()), "recipe.unfilled")
        return replace(union, unfilled=unfilled)

    def exported(self) -> Exported:
        texts, (facts, arrays) = [text.exported() for text in self._texts], self.hashed.exported()
        facts |= {
            "blocks": [asdict(field) for member in self.blocks for field in member.fields],
            "texts": [own for own, _ in texts],
            "edges": self.edges,
        }
        return facts, arrays | _prefixed([own for _, own in texts])


def _prefixed(texts: Sequence[archive.Arrays]) -> archive.Arrays:
    return {f"text{k}.{name}": x for k, arrays in enumerate(texts) for name, x in arrays.items()}
