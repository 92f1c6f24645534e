"""Choosing the weight of a sentence encoder beside the n-grams. docs/method.md states the rules."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import InMemory
from fastlr.data.survey import power_of_two_share
from fastlr.errors import InputError
from fastlr.featurise.encoded import Embedding, Encoded
from fastlr.featurise.featuriser import Featuriser, Loss, Say
from fastlr.featurise.fitting import fit_sample, texts_of
from fastlr.featurise.tabular import Field
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime import progress
from fastlr.settings.layout import TEXT
from fastlr.settings.plan import Plan

_FIRST_WEIGHT, _STEP, _LEAST_WEIGHT, _SMALL_WEIGHT, _MOST_WEIGHT = 0.7, 2.0, 0.05, 0.2, 3
_LUCK = 0.5  # over the root of the rows: the share of the loss that a larger weight must save
_TUNED_ROWS = 4000
_LEAST_SPREAD = 0.1  # or a few texts that are alike would magnify all others


def with_embeddings(encoded: Encoded, base: Featuriser, plan: Plan) -> Encoded:
    """Add a vector for each text of `base`."""
    if not base.text_columns:
        way = plan.setting("--column NAME=text", "columns={name: 'text'}")
        raise InputError(f"the encoder needs a text, and no column is one; {way} makes one")
    embeddings = (Embedding(Field(name, TEXT), encoded.encoder) for name in base.text_columns)
    return encoded.with_members([base, *embeddings])


def _centred(embedding: Embedding, sample: Records) -> Embedding:
    vectors, _ = embedding.source.encode(embedding.texts(sample))
    if not len(vectors := vectors[vectors.any(axis=1)]):
        return replace(embedding, centre=np.zeros(embedding.n_features, np.float32))
    centre = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    spread = math.sqrt(np.square(vectors - centre).sum(dtype=np.float64) / len(vectors))
    return replace(embedding, centre=centre, spread=max(spread, _LEAST_SPREAD))


def _weighted(encoded: Encoded, weight: float) -> Encoded:
    """Give each text's vector this weight beside its n-grams."""
    own = {text.field.name: text.weight for text in texts_of(encoded)}
    embeddings = (
        replace(x, field=replace(x.field, weight=weight * own.get(x.field.name, 1.0)))
        for x in encoded.embeddings
    )
    return encoded.with_members([encoded.base, *embeddings])


def _encode(encoded: Encoded, parts: Sequence[Records]) -> None:
    """Fill the cache, with a progress bar that counts texts."""
    with progress.stage("encoding"):
        progress.expect(sum(map(len, parts)) * len(encoded.embeddings))
        for part in parts:
            for embedding in encoded.embeddings:
                encoded.encoder.encode(embedding.texts(part), progress.advance)


def _best_weight(encoded: Encoded, sample: Records, threads: int, loss: Loss) -> float:
    base, rows = fit_sample(encoded.base, sample, threads)
    fitted = encoded.with_members([base, *encoded.embeddings])
    blocks = [rows.arrays, *(x.count(sample, Counter()) for x in encoded.embeddings)]

    def loss_at(weight: float) -> float:
        joined = _weighted(fitted, weight).join(blocks)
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


def tuned_encoder(encoded: Encoded, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Encoded:
    """Centre the vectors, and choose their weight."""
    share = power_of_two_share(corpus.sample_share, _TUNED_ROWS / corpus.size[0])
    sample = corpus.keyed_sample(encoded.keyed, share)
    _encode(encoded, corpus.data.held if isinstance(corpus.data, InMemory) else [sample])
    if encoded.encoder.cache and corpus.scale > 1:  # the rest of a stream comes only once
        encoded.encoder.cache.grows = False
    encoded = replace(encoded, embeddings=tuple(_centred(x, sample) for x in encoded.embeddings))
    if len(np.unique(sample.known_labels.ids)) < 2:
        return _weighted(encoded, _FIRST_WEIGHT)
    if (weight := _best_weight(encoded, sample, corpus.data.threads, loss)) < _SMALL_WEIGHT:
        flag = plan.setting("--encoder", "encoder")
        say(f"the encoder hardly helps on these texts; a model without {flag} is far quicker")
    return _weighted(encoded, weight)
