"""A union of a text's or a table's own features and a sentence encoder's vector of each text.

docs/method.md states the rules.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset, InMemory
from fastlr.data.survey import power_of_two_share
from fastlr.errors import InputError
from fastlr.featurisers.encoder import Description, SentenceEncoder
from fastlr.featurisers.featuriser import UNNAMED, Featuriser, Loss, Notes, Say, Spelling
from fastlr.featurisers.tabular import Field
from fastlr.featurisers.union import Union
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime import archive, progress
from fastlr.runtime.kinds import find_kind
from fastlr.spec.arrays import Rows, offsets
from fastlr.spec.checks import parse
from fastlr.spec.layout import TEXT
from fastlr.spec.plan import Plan

_FIRST_WEIGHT, _STEP, _LEAST_WEIGHT, _SMALL_WEIGHT, _MOST_WEIGHT = 0.7, 2.0, 0.05, 0.2, 3
_LUCK = 0.5  # over the root of the rows: the share of the loss that a larger weight must save
_TUNED_ROWS = 4000
_LEAST_SPREAD = 0.1  # or a few texts that are alike would magnify all others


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

    def nonzeros(self, corpus: Corpus, plan: Plan) -> float:
        return corpus.size[0] * self.n_features

    def texts(self, part: Records) -> list[str]:
        return self.field.strings(part).to_pylist()

    def centred_on(self, sample: Records) -> Self:
        vectors, _ = self.source.encode(self.texts(sample))
        if not len(vectors := vectors[vectors.any(axis=1)]):
            return replace(self, centre=np.zeros(self.n_features, np.float32))
        centre = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        spread = math.sqrt(np.square(vectors - centre).sum(dtype=np.float64) / len(vectors))
        return replace(self, centre=centre, spread=max(spread, _LEAST_SPREAD))

    def count(self, part: Records, notes: Notes) -> Rows:
        vectors, cuts = self.source.encode(self.texts(part), progress.count_encoded)
        column = f" of the column {self.field.name!r}" * bool(self.field.name)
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

    def _with_members(self, members: Iterable[Any]) -> Self:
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

    def typed_row(self, text: str) -> Records:
        return self.base.typed_row(text)

    def keyed(self, part: Records) -> Records:
        return self.base.keyed(part)

    # Learning

    def decide(self, corpus: Corpus, plan: Plan, say: Say) -> Self:
        if not (base := self.base.decide(corpus, plan, say)).text_columns:
            way = plan.setting("--column NAME=text", "columns={name: 'text'}")
            raise InputError(f"the encoder needs a text, and no column is one; {way} makes one")
        embeddings = (Embedding(Field(name, TEXT), self.encoder) for name in base.text_columns)
        return self._with_members([base, *embeddings])

    def _weighted(self, weight: float) -> Self:
        """Each text's vector has this weight beside its n-grams."""
        own = self.base.facts().get("column_weights", {})
        embeddings = (
            replace(x, field=replace(x.field, weight=weight * own.get(x.field.name, 1.0)))
            for x in self.embeddings
        )
        return self._with_members([self.base, *embeddings])

    def _encode(self, parts: Sequence[Records]) -> None:
        """Fill the cache, with a progress bar that counts texts."""
        with progress.stage("encoding"):
            progress.expect(sum(map(len, parts)) * len(self.embeddings))
            for part in parts:
                for embedding in self.embeddings:
                    self.encoder.encode(embedding.texts(part), progress.advance)

    def tune(self, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Self:
        share = power_of_two_share(corpus.sample_share, _TUNED_ROWS / corpus.size[0])
        sample = corpus.keyed_sample(self.keyed, share)
        self._encode(corpus.data.held if isinstance(corpus.data, InMemory) else [sample])
        if self.encoder.cache and corpus.scale > 1:  # the rest of a stream comes only once
            self.encoder.cache.grows = False
        base = self.base.tune(corpus, plan, copy.copy(loss), say)
        encoded = self._with_members([base, *(x.centred_on(sample) for x in self.embeddings)])
        if len(np.unique(sample.known_labels.ids)) < 2:
            return encoded._weighted(_FIRST_WEIGHT)
        weight = encoded._best_weight(sample, corpus.data.threads, loss)
        if weight < _SMALL_WEIGHT:
            flag = plan.setting("--encoder", "encoder")
            say(f"the encoder hardly helps on these texts; a model without {flag} is far quicker")
        return encoded._weighted(weight)

    def _best_weight(self, sample: Records, threads: int, loss: Loss) -> float:
        base, rows = self.base.fit_transform(sample, threads)
        fitted = self._with_members([base, *self.embeddings])
        blocks = [rows.arrays, *(x.count(sample, Counter()) for x in self.embeddings)]

        def loss_at(weight: float) -> float:
            joined = fitted._weighted(weight).join(blocks)
            return loss(Batch.of(sample, joined, fitted.n_features, columns=None))

        best, least = _FIRST_WEIGHT, loss_at(_FIRST_WEIGHT)
        for step, gain in (1 / _STEP, 0), (_STEP, _LUCK / math.sqrt(len(sample))):
            while _LEAST_WEIGHT <= best * step <= _MOST_WEIGHT:
                if not (found := loss_at(best * step)) < least * (1 - gain):
                    break
                best, least = best * step, found
            if best != _FIRST_WEIGHT:
                break
        return best

    # Describing and storing it

    def account(self) -> str:
        return self.base.account()

    def facts(self) -> dict[str, Any]:
        weights = {x.field.name: x.weight for x in self.embeddings}
        own = {"weights": weights} if self.kinds else {"weight": self.embeddings[0].weight}
        return self.base.facts() | {"encoder": self.encoder.description.to_json() | own}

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
        archive.check((kind := settings["base"]["featuriser"]) in ("ngrams", "table"), "recipe")
        base = find_kind(Featuriser, kind).restored(settings["base"]["recipe"], arrays)
        encoder = SentenceEncoder(parse(Description, settings["encoder"], "recipe.encoder"))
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
