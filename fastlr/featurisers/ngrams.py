"""Hashed n-grams of a text: a recipe, the buckets that it keeps, and a factor for each.

Kernels are imported on first use, so that a model can be opened and described without Numba.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.subset import Subset
from fastlr.featurisers.featuriser import Featuriser
from fastlr.parts.batch import Batch
from fastlr.parts.records import TEXT, Records
from fastlr.runtime import archive
from fastlr.spec.arrays import Rows, read_only
from fastlr.spec.checks import fields_of
from fastlr.spec.options import Recipe


@dataclass(frozen=True)
class Ngrams(Featuriser):
    kind = "ngrams"

    recipe: Recipe
    vocabulary: Subset | None = None  # None keeps every bucket
    factors: np.ndarray | None = None
    drops_phrases: bool = True  # in version 1, a stop word of several tokens never matched

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # For workers, without the views.
        return Ngrams, (self.recipe, self.vocabulary, self.factors, self.drops_phrases)

    @property
    def n_features(self) -> int:
        return self.recipe.grams.buckets if self.vocabulary is None else len(self.vocabulary)

    @cached_property
    def _phrases(self) -> set[str]:
        if not isinstance(self.recipe.stop_words, tuple):
            return set()
        from fastlr.featurisers import tokeniser

        return set(tokeniser.phrases_of(self.recipe))

    @cached_property
    def applied_recipe(self) -> Recipe:
        if self.drops_phrases or not self._phrases:
            return self.recipe
        # A blank matches no token, and keeps the cleaning on.
        words = (" " if word in self._phrases else word for word in self.recipe.stop_words or ())
        return replace(self.recipe, stop_words=tuple(words))

    @property
    def fits_version_1(self) -> bool:
        return not (self.drops_phrases and self._phrases)

    @cached_property
    def _factors(self) -> np.ndarray:
        return read_only(np.zeros(0, np.float32) if self.factors is None else self.factors)

    @cached_property
    def norm_ends(self) -> np.ndarray:
        """The ends of the ranges of features that share a row's length equally."""
        grams = self.recipe.grams
        kinds = [grams.unigram_end, grams.word_end, grams.buckets]
        ends = np.array({None: [], "l2": kinds[-1:], "balanced": kinds}[self.recipe.norm], np.int64)
        return ends if self.vocabulary is None else np.searchsorted(self.vocabulary.ids, ends)

    def _weighed(self, counts: Rows, chunks: np.ndarray, threads: int = 1) -> Rows:
        from fastlr.kernels import csr

        frequency = csr.FREQUENCIES[self.recipe.weighting]
        if frequency == csr.COUNT and self.recipe.norm is None:
            return counts
        values = np.empty_like(counts.values)
        arguments = counts.as_input(), chunks, frequency, self._factors, self.norm_ends, values
        csr.weigh.run(range(len(chunks) - 1), *arguments, threads=threads, work=len(values))
        return Rows(counts.indptr, counts.indices, values)

    def weigh(self, counts: Batch, threads: int = 1) -> Batch:
        """`counts` are of this featuriser's features."""
        rows = self._weighed(counts.arrays, counts.chunks(threads), threads)
        return Batch.of(counts, rows, counts.n_features)

    def transform(self, records: Records) -> Batch:
        from fastlr.featurisers import tokeniser

        rows = tokeniser.count_cleaned(records, self.applied_recipe)
        if self.vocabulary is not None:
            rows = self.vocabulary.select_rows(rows)
        others = records.columns.without(TEXT)
        rows = self._weighed(rows, np.array([0, len(records)], np.int64))
        return Batch.of(records, rows, self.n_features, columns=others)

    def names(self, records: Dataset[Records], features: np.ndarray) -> list[str]:
        from fastlr.featurisers import tokeniser

        buckets = features if self.vocabulary is None else self.vocabulary.ids[features]
        return tokeniser.spellings(records, self.applied_recipe, buckets)

    def settings(self) -> dict[str, Any]:
        return asdict(self.recipe)

    def stored(self) -> archive.Arrays:
        arrays = {} if self.vocabulary is None else {"vocabulary": self.vocabulary.gaps()}
        if self.factors is not None:
            arrays["factors"] = self.factors
        if not self.fits_version_1:
            arrays["drops_phrases"] = np.ones(1, np.uint8)
        return arrays

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        recipe = Recipe(**fields_of(Recipe, settings, "recipe"))
        factors = archive.floats(arrays, "factors") if recipe.has_factors else None
        vocabulary = Subset.from_gaps(arrays, "vocabulary", recipe.grams.buckets)
        ngrams = cls(recipe, vocabulary, factors, "drops_phrases" in arrays)
        archive.check(factors is None or factors.shape == (ngrams.n_features,), "factors")
        return ngrams
