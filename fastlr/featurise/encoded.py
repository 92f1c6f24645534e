"""A union of a text's or a table's own features and a sentence encoder's vector of each text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.featurise.encoder import EncoderIdentity, SentenceEncoder
from fastlr.featurise.featuriser import UNNAMED, Featuriser, NoteCounts, Spelling
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import TableUnion
from fastlr.featurise.tabular import Field
from fastlr.featurise.union import Union
from fastlr.kernels.arrays import Rows, offsets
from fastlr.parts.records import Records
from fastlr.runtime import archive, progress
from fastlr.settings.checks import parse
from fastlr.settings.layout import TEXT


@dataclass(frozen=True)
class Embedding(Featuriser):
    """A dense block: the vector of a text, centred, and scaled to a mean length of 1."""

    field: Field
    source: SentenceEncoder
    centre: Any = 0.0
    spread: float = 1.0

    @property
    def n_features(self) -> int:
        return self.source.description.size

    @property
    def weight(self) -> float:
        return self.field.weight

    def texts(self, part: Records) -> list[str]:
        return self.field.strings(part).to_pylist()

    def count(self, part: Records, notes: NoteCounts) -> Rows:
        vectors, cuts = self.source.encode(self.texts(part), progress.count_encoded)
        column = f" of the column {self.field.name!r}" if self.field.name else ""
        notes[
            f"{{}} texts{column} are longer than {self.source.description.max_tokens:,} tokens, "
            "and were cut for the encoder; their n-grams are of the whole text"
        ] += int(cuts.sum())
        filled = vectors.any(axis=1)
        scaled = (vectors[filled] - self.centre) / np.float32(self.spread)
        indices = np.tile(np.arange(self.n_features, dtype=np.int32), len(scaled))
        return Rows(offsets(np.where(filled, self.n_features, 0)), indices, scaled.ravel())

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        return [Spelling(UNNAMED, 0)] * len(features)


@dataclass(frozen=True)
class Encoded(Union):
    kind = "encoded"

    base: Featuriser
    own_encoder: SentenceEncoder
    embeddings: tuple[Embedding, ...] = ()

    @property
    def members(self) -> Sequence[Featuriser]:
        return (self.base, *self.embeddings)

    def with_members(self, members: Iterable[Any]) -> Self:
        base, *embeddings = members
        return replace(self, base=base, embeddings=tuple(embeddings))

    @property
    def encoder(self) -> SentenceEncoder:
        return self.own_encoder

    def with_encoder(self, **changes: Any) -> Self:
        encoder = replace(self.encoder, **changes)
        embeddings = tuple(replace(x, source=encoder) for x in self.embeddings)
        return replace(self, own_encoder=encoder, embeddings=embeddings)

    @property
    def without_encoder(self) -> Featuriser:
        return self.base

    @property
    def inputs(self) -> Sequence[str]:
        return self.base.inputs

    @property
    def text_columns(self) -> Sequence[str]:
        return self.base.text_columns

    @property
    def kinds(self) -> dict[str, str | None] | None:
        return self.base.kinds

    def keyed(self, part: Records) -> Records:
        return self.base.keyed(part)

    # Describing and storing it

    def settings(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.description.to_json(),
            "weights": [x.weight for x in self.embeddings],
            "spreads": [x.spread for x in self.embeddings],
            "base": {"featuriser": self.base.kind, "recipe": self.base.settings()},
        }

    def stored(self) -> archive.Arrays:
        return {**self.base.stored(), "centres": np.array([x.centre for x in self.embeddings])}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        kinds: dict[str, type[Featuriser]] = {"ngrams": Ngrams, "table": TableUnion}
        base = kinds[settings["base"]["featuriser"]].restored(settings["base"]["recipe"], arrays)
        encoder = SentenceEncoder(parse(EncoderIdentity, settings["encoder"], "recipe.encoder"))
        weights, spreads = (
            parse(tuple[float, ...], settings[key], f"recipe.{key}")
            for key in ("weights", "spreads")
        )
        centres, names = archive.floats(arrays, "centres").astype(np.float32), base.text_columns
        archive.check(centres.shape == (len(names), encoder.description.size), "centres")
        archive.check(all(0 < spread < math.inf for spread in spreads) and bool(names), "recipe")
        embeddings = tuple(
            Embedding(Field(name, TEXT, weight), encoder, centre, spread)
            for name, weight, centre, spread in zip(names, weights, centres, spreads, strict=True)
        )
        return cls(base, encoder, embeddings)
