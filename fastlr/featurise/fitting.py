"""Fitting a featuriser to the counts of its rows: the vocabulary, and a factor for each feature."""

import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.data.dataset import Dataset, OnDisk, in_memory
from fastlr.data.vocabulary import Census, Frequencies, SortedTally, Subset, census_of, counted
from fastlr.featurise.featuriser import Featuriser, NoteCounts
from fastlr.featurise.namespaces import Namespaces
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import MANY_TEXTS
from fastlr.featurise.tabular import MANY_ROWS, Hashed
from fastlr.featurise.union import Union, leaves, mapped
from fastlr.kernels.arrays import Rows, rounded_to_bits
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.parts.records import Records
from fastlr.settings.limits import HASHED_FEATURES

# With few texts, for words, their pairs and character n-grams: the power of the idf, and the length
# of each kind in an average row. Both go to 1 as the texts grow to be enough.
_POWERS, _LENGTHS = np.array([1.6, 1.6, 1.1]), np.array([1, 0.25, 2])
_FACTOR_BITS = 2  # in a small model, whose weights are fitted to its factors
_MOST_TEXTS_AT_ONCE, _MEMORY_A_TEXT = 4, 512 << 20  # that each have a table of all buckets
_MOST_BUCKETS = 1 << 30  # of all texts in a stream, so that a feature's number fits 31 bits

Reduced = tuple[Featuriser, Subset]  # a featuriser, and which of an earlier one's features it has


def texts_of(featuriser: Featuriser) -> list[Ngrams]:
    return [leaf for leaf in leaves(featuriser) if isinstance(leaf, Ngrams)]


def with_texts(featuriser: Featuriser, change: Callable[[Ngrams], Featuriser]) -> Featuriser:
    return mapped(featuriser, lambda leaf: change(leaf) if isinstance(leaf, Ngrams) else leaf)


def uses_labels(featuriser: Featuriser) -> bool:
    """Return whether `fit_factors` uses labels, and so must never see the held-out rows."""
    return any(text.recipe.weighting == "nb" for text in texts_of(featuriser))


def idf(ngrams: Ngrams, frequencies: np.ndarray, texts: int) -> np.ndarray:
    """Return the inverse document frequencies. Among few texts, common words crowd out the rare
    ones that tell, and nearly every pair of words is seen once. So the idf is steeper there, and
    pairs count for less."""
    factors = 1 + np.log((1 + texts) / (1 + frequencies))
    if ngrams.scarcity and ngrams.vocabulary is not None:
        grams = ngrams.recipe.grams
        kinds = np.digitize(ngrams.vocabulary.ids, [grams.unigram_end, grams.word_end])
        factors **= (_POWERS**ngrams.scarcity)[kinds]
        factors[frequencies == 1] *= math.sqrt(ngrams.scarcity)  # since enough texts drop them
        squares = np.bincount(kinds, frequencies * factors**2, len(_LENGTHS)) / max(texts, 1)
        factors *= (_LENGTHS**ngrams.scarcity / np.sqrt(np.where(squares, squares, 1)))[kinds]
    return factors.astype(np.float32)


def _log_count_ratios(ngrams: Ngrams, frequencies: Frequencies) -> np.ndarray:
    """Return each feature's largest log-count ratio over the classes (Wang and Manning 2012)."""
    factors = np.zeros(ngrams.n_features)
    for label in range(1 if frequencies.classes == 2 else frequencies.classes):
        sides = frequencies.of_class(label)
        known = sum(sides) >= (ngrams.recipe.min_df if frequencies.held_out else 0)
        inside, outside = ((n + 1.0) / (((n + 1.0) * known).sum() or 1) for n in sides)
        factors = np.maximum(factors, np.abs(np.log(inside) - np.log(outside)) * known)
    return factors.astype(np.float32)


def _whole(featuriser: Featuriser) -> Reduced:
    count = featuriser.n_features
    return featuriser, Subset(np.arange(count, dtype=np.int32), count)


def _joined(union: Union, members: Sequence[Reduced]) -> Reduced:
    kept = [own.ids + first for (_, own), first in zip(members, union.edges, strict=False)]
    return union.with_members(x for x, _ in members), Subset(np.concatenate(kept), union.n_features)


def with_vocabulary(featuriser: Featuriser, census: Census) -> Reduced:
    """Keep the buckets that enough rows have, and learn their idf."""
    match featuriser:
        case Union():
            spans = featuriser.spans()
            members = [with_vocabulary(x, census.of_features(*ends)) for x, *ends in spans]
            return _joined(featuriser, members)
        case Ngrams(vocabulary=None) if featuriser.recipe.learns:
            least = featuriser.recipe.min_df
        case Hashed(vocabulary=None):
            least = 2 if census.rows >= MANY_ROWS else 1
        case Namespaces():
            least = 0
        case _:
            return _whole(featuriser)
    is_kept = census.frequencies >= least
    fitted = replace(
        featuriser, vocabulary=(kept := Subset(census.ids[is_kept], featuriser.n_features))
    )
    if isinstance(fitted, Ngrams) and fitted.recipe.weighting == "tfidf":
        return replace(fitted, factors=idf(fitted, census.frequencies[is_kept], census.rows)), kept
    return fitted, kept


def without_vocabulary(featuriser: Featuriser) -> Featuriser:
    """Undo `with_vocabulary`, for a stream whose vocabulary grows."""
    most = _MOST_BUCKETS >> len(texts_of(featuriser)).bit_length()

    def emptied(leaf: Featuriser) -> Featuriser:
        if isinstance(leaf, Ngrams):
            recipe = leaf.recipe
            recipe = recipe if recipe.grams.buckets <= most else replace(recipe, n_features=most)
            return replace(leaf, recipe=recipe, vocabulary=None, factors=None)
        if isinstance(leaf, Namespaces) or (isinstance(leaf, Hashed) and leaf.columns):
            return replace(leaf, vocabulary=None)
        return leaf

    return mapped(featuriser, emptied)


def with_only(featuriser: Featuriser, features: np.ndarray) -> Reduced:
    """Make it smaller to store. It keeps at least these sorted features."""
    if isinstance(featuriser, Union):
        return _joined(featuriser, [with_only(*pair) for pair in featuriser.by_member(features)])
    if not isinstance(featuriser, Ngrams | Hashed | Namespaces) or featuriser.vocabulary is None:
        return _whole(featuriser)
    vocabulary = replace(featuriser.vocabulary, ids=featuriser.vocabulary.ids[features])
    smaller = replace(featuriser, vocabulary=vocabulary)
    if isinstance(smaller, Ngrams) and smaller.factors is not None:
        smaller = replace(smaller, factors=rounded_to_bits(smaller.factors[features], _FACTOR_BITS))
    return smaller, Subset(features, featuriser.n_features)


def fit_factors(featuriser: Featuriser, frequencies: Frequencies) -> Featuriser:
    """Learn the idf or the naive Bayes ratios, or return `featuriser` if that changes nothing. A
    feature that only held-out rows have gets 0, as in a new text."""
    if isinstance(featuriser, Union):
        fitted = [fit_factors(x, frequencies.of_features(*ends)) for x, *ends in featuriser.spans()]
        is_same = all(map(operator.is_, fitted, featuriser.members))
        return featuriser if is_same else featuriser.with_members(fitted)
    if not isinstance(featuriser, Ngrams):
        return featuriser
    if (recipe := featuriser.recipe).weighting == "nb":
        return replace(featuriser, factors=_log_count_ratios(featuriser, frequencies))
    if recipe.weighting != "tfidf" or frequencies.held_out is None:
        return featuriser
    found, texts = frequencies.overall()
    return replace(featuriser, factors=idf(featuriser, found, texts) * (found >= recipe.min_df))


def _tallied(part: Records, texts: Sequence[Ngrams]) -> list[np.ndarray]:
    return [SortedTally.of(text.count(part, Counter())) for text in texts]


def with_text_vocabularies(featuriser: Featuriser, data: Dataset[Records]) -> Featuriser:
    """Learn the vocabularies of all texts in a pass of their own, if they are too many to each have
    a table of all buckets while the rows are counted."""
    texts = texts_of(featuriser)
    if len(texts) <= min(max(data.memory // _MEMORY_A_TEXT, 1), _MOST_TEXTS_AT_ONCE):
        return featuriser
    tallies = [SortedTally() for _ in texts]
    for runs in data.each(_tallied, texts):
        for tally, run in zip(tallies, runs, strict=True):
            tally.add(run)
    rows, remaining = data.size()[0], iter(tallies)
    fitted = with_texts(featuriser, lambda x: with_vocabulary(x, next(remaining).census(rows))[0])
    return with_texts(fitted, Ngrams.among_many) if len(texts) > MANY_TEXTS else fitted


def fit_count(
    featuriser: Featuriser, data: Dataset[Any], notes: NoteCounts
) -> tuple[Featuriser, Dataset[Batch]]:
    """Count all rows and learn the vocabulary, in one pass. Return the counts of it too."""
    if not featuriser.makes_features:
        return featuriser, data
    featuriser = with_text_vocabularies(featuriser, data)
    if isinstance(featuriser, Namespaces):  # the reader has hashed the rows
        counts, census = data, census_of(data, HASHED_FEATURES)
    else:
        counts, census = counted(data, featuriser.count_noting, featuriser.n_features, notes)
    fitted, kept = with_vocabulary(featuriser, census)
    in_place = isinstance(counts, OnDisk)  # each part that it reads is a fresh copy
    return fitted, counts.view(kept.select, in_place)


def fit_sample(featuriser: Featuriser, sample: Part, threads: int) -> tuple[Featuriser, Batch]:
    """Learn from some rows, without their labels, and turn them into features."""
    fitted, counts = fit_count(
        featuriser, in_memory(sample.runs(), threads, sys.maxsize), Counter()
    )
    return fitted, next(counts.mixed().each(fitted.weigh_batch, threads))


def weighed_by(
    featuriser: Featuriser, counts: Rows, frequencies: np.ndarray, rows: int, threads: int
) -> Rows:
    """Weigh counts with no vocabulary: so many of the `rows` have the feature of each entry. One
    that would be dropped gets 0. It may overwrite `frequencies`."""
    if isinstance(featuriser, Ngrams):
        return featuriser.weigh_by(counts, frequencies, rows, threads)
    if not isinstance(featuriser, Union):
        return featuriser.weigh(counts, threads)
    found = featuriser.split(counts._replace(values=frequencies))
    each = zip(featuriser.members, featuriser.split(counts), found, strict=True)
    return featuriser.with_values(
        counts, (weighed_by(x, a, b.values, rows, threads) for x, a, b in each)
    )
