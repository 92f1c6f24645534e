"""Choosing the features on a sample, in three steps: `decided`, `tuned` and, for large data,
`frozen`. Each returns a new featuriser."""

import copy
from dataclasses import replace
from typing import cast

from fastlr.choose.columns import frozen_columns
from fastlr.choose.encoder import tuned_encoder, with_embeddings
from fastlr.choose.table import decided_table, with_best_weights
from fastlr.choose.text import frozen_text, measured, planned, tuned_text, with_paying_characters
from fastlr.data.corpus import Corpus
from fastlr.featurise.encoded import Encoded
from fastlr.featurise.featuriser import Featuriser, Loss, Say
from fastlr.featurise.fitting import texts_of, with_texts
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import MANY_TEXTS, TableUnion
from fastlr.settings.plan import Plan


def decided(featuriser: Featuriser, corpus: Corpus, plan: Plan, say: Say) -> Featuriser:
    """Settle how the rows are read, and take the recipe of each text."""
    match featuriser:
        case Encoded():
            return with_embeddings(featuriser, decided(featuriser.base, corpus, plan, say), plan)
        case TableUnion():
            featuriser = decided_table(featuriser, corpus, plan, say)
        case Ngrams():
            featuriser = measured(featuriser, corpus, plan)
    return with_texts(featuriser, lambda text: planned(text, plan))


def tuned(featuriser: Featuriser, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Featuriser:
    """Choose the settings that need trial fits."""
    if isinstance(featuriser, Encoded):
        base = tuned(featuriser.base, corpus, plan, copy.copy(loss), say)
        return tuned_encoder(replace(featuriser, base=base), corpus, plan, loss, say)
    # The kind of model is settled by now, and the recipe depends on it.
    featuriser = with_texts(featuriser, lambda text: planned(text, plan))
    if isinstance(featuriser, Ngrams):
        return tuned_text(featuriser, corpus, plan, loss, say)
    if not isinstance(featuriser, TableUnion):
        return featuriser
    if len(texts := texts_of(featuriser)) <= MANY_TEXTS:
        featuriser = with_texts(
            featuriser, lambda x: tuned_text(x, corpus, plan, copy.copy(loss), say)
        )
    elif any(text.recipe.char_ngrams for text in texts):  # each alone may cost little
        what = f"n-grams of {len(texts):,} texts"
        featuriser = with_paying_characters(featuriser, what, corpus, plan, copy.copy(loss), say)
    return with_best_weights(cast(TableUnion, featuriser), corpus, loss)


def frozen(featuriser: Featuriser, sample: Corpus, buckets: int, plan: Plan) -> Featuriser | None:
    """Hash into at most so many buckets, with factors from a sample and rounded values. Return None
    if the features need a vocabulary, or have values that cannot be packed."""
    if isinstance(featuriser, Ngrams):
        text = frozen_text(featuriser, sample, buckets, plan)
        return text and replace(text, is_rounded=True)
    if not isinstance(featuriser, TableUnion):
        return None
    if not len(featuriser.blocks) == len(texts := texts_of(featuriser)) <= MANY_TEXTS:
        return None
    share = buckets // (len(texts) + (1 if featuriser.hashed.columns else 0))
    if not all(blocks := [frozen_text(text, sample, share, plan) for text in texts]):
        return None
    hashed = frozen_columns(featuriser.hashed, sample, share, plan)
    return replace(featuriser.with_members([*blocks, hashed]), is_rounded=True)
