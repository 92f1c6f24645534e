"""A recipe together with what it has learnt: which buckets to keep, and a factor for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.subset import Columns, row_counts
from fastlr.featurisers.tokeniser import hashing
from fastlr.featurisers.tokeniser.cleaning import cleaned
from fastlr.kernels import weighting
from fastlr.parts.batch import Batch, Texts, read_only
from fastlr.spec.recipe import Recipe

RowFilter = Callable[[Batch], np.ndarray]

_FREQUENCIES = {
    "count": weighting.COUNT,
    "binary": weighting.PRESENCE,
    "tfidf": weighting.LOGARITHM,
    "nb": weighting.PRESENCE,
}


def count(texts: Texts, recipe: Recipe) -> Batch:
    return hashing.count(cleaned(texts, recipe), recipe.grams)


def spell(texts: Texts, recipe: Recipe, wanted: Columns) -> tuple[np.ndarray, np.ndarray]:
    return hashing.spell(cleaned(texts, recipe), recipe.grams, wanted)


@dataclass(frozen=True)
class Featuriser:
    recipe: Recipe
    vocabulary: Columns | None = None  # None keeps every bucket
    factors: np.ndarray | None = None

    @property
    def width(self) -> int:
        return self.recipe.grams.buckets if self.vocabulary is None else len(self.vocabulary)

    def buckets(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.vocabulary is None else self.vocabulary.ids[columns]

    @cached_property
    def _norm_ends(self) -> np.ndarray:
        """The ends of the ranges of columns that share a row's length equally."""
        grams = self.recipe.grams
        kinds = [grams.unigram_end, grams.word_end, grams.buckets]
        ends = np.array({None: [], "l2": kinds[-1:], "balanced": kinds}[self.recipe.norm], np.int64)
        return ends if self.vocabulary is None else np.searchsorted(self.vocabulary.ids, ends)

    def select(self, counts: Batch) -> Batch:
        return counts if self.vocabulary is None else self.vocabulary.select(counts)

    def weigh(self, selected: Batch) -> Batch:
        frequency = _FREQUENCIES[self.recipe.weighting]
        if frequency == weighting.COUNT and self.recipe.norm is None:
            return selected
        factors = read_only(np.zeros(0, np.float32) if self.factors is None else self.factors)
        values = np.empty_like(selected.values)
        weighting.weigh(selected.rows, frequency, factors, self._norm_ends, values)
        return replace(selected, values=values)

    def transform(self, texts: Texts) -> Batch:
        return self.weigh(self.select(count(texts, self.recipe)))


def _sparse_frequencies(counts: Batch) -> tuple[np.ndarray, np.ndarray, int]:
    ids, frequencies = np.unique(counts.indices, return_counts=True)
    return ids, frequencies.astype(np.int32), len(counts)


def document_frequencies(counts: Dataset[Batch], recipe: Recipe) -> tuple[np.ndarray, int]:
    """How many texts fill each bucket, and how many texts there are."""
    frequencies, texts = np.zeros(recipe.grams.buckets, np.int32), 0
    for ids, found, rows in counts.each(_sparse_frequencies):
        frequencies[ids] += found
        texts += rows
    return frequencies, texts


def with_vocabulary(recipe: Recipe, frequencies: np.ndarray, texts: int) -> Featuriser:
    """Complete, except for naive-Bayes weighting."""
    ids = np.flatnonzero(frequencies >= recipe.min_df)
    idf = (1 + np.log((1 + texts) / (1 + frequencies[ids]))).astype(np.float32)
    vocabulary = Columns(ids.astype(np.int32), len(frequencies))
    return Featuriser(recipe, vocabulary, idf if recipe.weighting == "tfidf" else None)


def _class_frequencies(selected: Batch, label: int, ignored: RowFilter | None) -> list[np.ndarray]:
    labels = selected.known_labels
    used = np.ones(len(selected), bool) if ignored is None else ~ignored(selected)
    inside = np.zeros(len(selected), bool)
    inside[labels.rows[labels.ids == label]] = True
    return [row_counts(selected, used & inside), row_counts(selected, used & ~inside)]


def with_naive_bayes(
    featuriser: Featuriser, selected: Dataset[Batch], classes: int, ignored: RowFilter | None = None
) -> Featuriser:
    """Weigh each feature by its log-count ratio (Wang and Manning 2012), for the class where
    that is largest."""
    factors = np.zeros(featuriser.width)
    for label in range(1 if classes == 2 else classes):
        inside, outside = (n + 1.0 for n in selected.total(_class_frequencies, label, ignored))
        ratio = np.log(inside / inside.sum()) - np.log(outside / outside.sum())
        factors = np.maximum(factors, np.abs(ratio))
    recipe = replace(featuriser.recipe, weighting="nb")
    return Featuriser(recipe, featuriser.vocabulary, factors.astype(np.float32))
