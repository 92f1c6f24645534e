"""What `Ngrams` learns from training texts: the buckets to keep, and a factor for each."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.frequencies import row_counts, total_row_counts
from fastlr.data.subset import Subset
from fastlr.featurisers.ngrams import Ngrams
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.spec.options import Recipe

RowFilter = Callable[[Batch], np.ndarray]


def _idf(frequencies: np.ndarray, texts: int) -> np.ndarray:
    return (1 + np.log((1 + texts) / (1 + frequencies))).astype(np.float32)


def _with_vocabulary(recipe: Recipe, counts: Dataset[Batch]) -> tuple[Subset, Ngrams]:
    frequencies, texts = total_row_counts(counts, recipe.grams.buckets)
    ids = np.flatnonzero(frequencies >= recipe.min_df)
    idf = _idf(frequencies[ids], texts)
    vocabulary = Subset(ids.astype(np.int32), len(frequencies))
    return vocabulary, Ngrams(recipe, vocabulary, idf if recipe.weighting == "tfidf" else None)


def learn_vocabulary(records: Dataset[Records], recipe: Recipe) -> tuple[Ngrams, Dataset[Batch]]:
    """The featuriser, which still lacks any naive-Bayes factors, and the counts of its features."""
    plain = replace(recipe, weighting="count", norm=None, n_features=recipe.grams.buckets)
    counts = records.store(Ngrams(plain).transform)
    if not recipe.learns:
        return Ngrams(recipe), counts
    vocabulary, ngrams = _with_vocabulary(recipe, counts)
    return ngrams, counts.store(vocabulary.select)


def _frequencies_without(counts: Batch, ignored: RowFilter) -> tuple[np.ndarray, int]:
    used = ~ignored(counts)
    return row_counts(counts, used), int(used.sum())


def learnt_without(ngrams: Ngrams, counts: Dataset[Batch], ignored: RowFilter) -> Ngrams:
    """Tf-idf to which the `ignored` rows are new texts. Otherwise their own rare features, which
    have no weights, would take a share of their length."""
    if ngrams.recipe.weighting != "tfidf":
        return ngrams
    frequencies, texts = counts.total(_frequencies_without, ignored)
    return replace(ngrams, factors=_idf(frequencies, texts) * (frequencies >= ngrams.recipe.min_df))


def _class_frequencies(counts: Batch, label: int, ignored: RowFilter | None) -> list[np.ndarray]:
    labels = counts.known_labels
    used = np.ones(len(counts), bool) if ignored is None else ~ignored(counts)
    inside = np.zeros(len(counts), bool)
    inside[labels.rows[labels.ids == label]] = True
    return [row_counts(counts, used & inside), row_counts(counts, used & ~inside)]


def with_naive_bayes(
    ngrams: Ngrams, counts: Dataset[Batch], classes: int, ignored: RowFilter | None = None
) -> Ngrams:
    """Weigh each feature by its log-count ratio (Wang and Manning 2012), for the class where
    that is largest. What only the `ignored` rows brought into the vocabulary gets 0."""
    factors = np.zeros(ngrams.n_features)
    for label in range(1 if classes == 2 else classes):
        inside, outside = counts.total(_class_frequencies, label, ignored)
        known = inside + outside >= (ngrams.recipe.min_df if ignored else 0)
        inside, outside = ((n + 1.0) / (((n + 1.0) * known).sum() or 1) for n in (inside, outside))
        factors = np.maximum(factors, np.abs(np.log(inside) - np.log(outside)) * known)
    recipe = replace(ngrams.recipe, weighting="nb")
    return Ngrams(recipe, ngrams.vocabulary, factors.astype(np.float32))
