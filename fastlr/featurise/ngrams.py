"""Hashed n-grams of a text: a recipe, the buckets that it keeps, and a factor for each."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.survey import keys_of_texts
from fastlr.data.vocabulary import Subset
from fastlr.featurise.featuriser import (
    ROWS_TO_SPELL,
    UNNAMED,
    Exported,
    NoteCounts,
    Spelling,
)
from fastlr.featurise.tabular import ColumnFeaturiser, Field, row_hashes
from fastlr.kernels.arrays import FACTOR_LEVELS, Rows, read_only
from fastlr.parts.columns import Strings
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.runtime import archive
from fastlr.settings.checks import fields_of
from fastlr.settings.layout import TEXT
from fastlr.settings.recipe import Recipe

if TYPE_CHECKING:  # it imports Numba, which describing a model must not
    from fastlr.featurise.tokeniser import Spelled


ONLY_TEXT = Field(TEXT_COLUMN, TEXT)


class TextSizes(NamedTuple):
    filled: int = 0  # texts
    blank: int = 0
    characters: int = 0
    syllabic: int = 0  # characters of Han, kana or Hangul, by their first byte

    @staticmethod
    def of(texts: Strings) -> "TextSizes":
        from fastlr.featurise import tokeniser_kernel

        filled, characters, syllabic = tokeniser_kernel.measure(texts.utf8, texts.indptr)
        return TextSizes(filled, texts.rows - filled, characters, syllabic)


@dataclass(frozen=True)
class Ngrams(ColumnFeaturiser):
    kind = "ngrams"

    recipe: Recipe = Recipe()
    vocabulary: Subset | None = None  # None keeps every bucket
    factors: np.ndarray | None = None  # if bytes, places in `FACTOR_LEVELS`
    drops_phrases: bool = True  # in version 1, a stop word of several tokens never matched
    field: Field = ONLY_TEXT
    sizes: TextSizes | None = None  # of the training texts, while the recipe is chosen
    scarcity: float = 0.0  # of the training texts; it only shapes the factors, so it is not saved
    scale: float = 1.0  # of all texts to those that `sizes` are of
    is_rounded: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Ngrams, tuple(getattr(self, entry.name) for entry in fields(self))  # no cached views

    @property
    def n_features(self) -> int:
        return self.recipe.grams.buckets if self.vocabulary is None else len(self.vocabulary)

    @property
    def text_columns(self) -> Sequence[str]:
        return self.inputs

    def texts(self, records: Records) -> Strings:
        return Strings.from_arrow(self.field.strings(records))

    def keyed(self, part: Records) -> Records:
        return replace(part, keys=keys_of_texts(self.texts(part)))

    def among_many(self) -> Self:
        """Return a copy that looks buckets up without a table over all of them."""
        vocabulary = self.vocabulary
        return (
            self
            if vocabulary is None
            else replace(self, vocabulary=replace(vocabulary, is_one_of_many=True))
        )

    @cached_property
    def _phrases(self) -> set[str]:
        if not isinstance(self.recipe.stop_words, tuple):
            return set()
        from fastlr.featurise import tokeniser

        return set(tokeniser.phrases_of(self.recipe))

    @cached_property
    def applied_recipe(self) -> Recipe:
        if self.drops_phrases or not self._phrases:
            return self.recipe
        # A blank matches no token, and keeps the cleaning on.
        words = (" " if word in self._phrases else word for word in self.recipe.stop_words or ())
        return replace(self.recipe, stop_words=tuple(words))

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

    def count(self, part: Records, notes: NoteCounts) -> Rows:
        from fastlr.featurise import tokeniser

        rows = tokeniser.count_texts(self.texts(part), self.applied_recipe)
        return rows if self.vocabulary is None else self.vocabulary.select_rows(rows)

    @property
    def weighs(self) -> bool:
        return self.recipe.weighting != "count" or self.recipe.norm is not None

    def _weighed(self, counts: Rows, out: np.ndarray, threads: int, *, gathers: bool) -> Rows:
        from fastlr.data import csr_kernel

        frequency, chunks = csr_kernel.FREQUENCIES[self.recipe.weighting], counts.chunks(threads)
        factors = (
            self._factors,
            int(gathers),
            self.norm_ends,
            np.empty((len(chunks), csr_kernel.ROOM)),
        )
        arguments = counts.as_input(), chunks, frequency, *factors, out
        csr_kernel.weigh.run(range(len(chunks) - 1), *arguments, threads=threads, work=len(out))
        return counts._replace(values=out)

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        if not self.weighs:
            return counts
        return self._weighed(counts, np.empty_like(counts.values), threads, gathers=True)

    def weigh_by(self, counts: Rows, frequencies: np.ndarray, rows: int, threads: int) -> Rows:
        from fastlr.data import csr_kernel

        csr_kernel.to_factors(
            frequencies, rows if self.recipe.has_factors else 0, int(self.recipe.min_df)
        )
        return self._weighed(counts, frequencies, threads, gathers=False)

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        """Read the texts again to find the n-gram in each bucket. Character n-grams go in brackets,
        which shows the blanks at their ends."""
        from fastlr.featurise import tokeniser

        recipe = self.applied_recipe
        buckets = features if self.vocabulary is None else self.vocabulary.ids[features]
        each = data.each(_spell, self.field, recipe, Subset(buckets, recipe.grams.buckets))
        names, _, holders = functools.reduce(tokeniser.Spelled.merged, each)

        def spelling(name: str, bucket: int, rows: int) -> Spelling:
            if not name:
                return Spelling(UNNAMED, 0)
            is_word = bucket < recipe.grams.word_end
            text = name if is_word else f"[{name}]"
            text = text if self.field == ONLY_TEXT else f'{self.field.name}: "{text}"'
            return Spelling(text, rows, is_word and name.isalpha())

        rows = np.count_nonzero(holders, axis=1)
        return list(map(spelling, names.tolist(), buckets.tolist(), rows.tolist()))

    def settings(self) -> dict[str, Any]:
        return asdict(self.recipe)

    def stored(self) -> archive.Arrays:
        arrays = {} if self.vocabulary is None else {"vocabulary": self.vocabulary.gaps()}
        if self.factors is not None:
            arrays["factors"] = self.factors
        if self.drops_phrases and self._phrases:
            arrays["drops_phrases"] = np.ones(1, np.uint8)
        return arrays

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        recipe = Recipe(**fields_of(Recipe, settings, "recipe"))
        factors = arrays["factors"] if recipe.has_factors else None
        if factors is not None and factors.dtype != np.uint8:
            factors = archive.floats(arrays, "factors")
        vocabulary = Subset.from_gaps(arrays, "vocabulary", recipe.grams.buckets)
        ngrams = cls(recipe, vocabulary, factors, "drops_phrases" in arrays)
        archive.check(factors is None or factors.shape == (ngrams.n_features,), "factors")
        return ngrams

    def exported(self) -> Exported:
        from fastlr.featurise import tokeniser

        recipe = self.applied_recipe
        facts = {
            "grams": list(recipe.grams),
            "weighting": recipe.weighting,
            "norm_ends": self.norm_ends.tolist(),
            "dropped": [pattern.pattern for pattern in tokeniser.dropped_by(recipe)],
            "stop_words": sorted(tokeniser.stop_words_of(recipe)),
            "phrases": tokeniser.phrases_by_start(recipe),
            "stem": recipe.stem,
        }
        arrays = {} if self.vocabulary is None else {"vocabulary": self.vocabulary.ids}
        if (factors := self.factors) is not None:
            arrays["factors"] = FACTOR_LEVELS[factors] if factors.dtype == np.uint8 else factors
        return facts, arrays


def _spell(records: Records, field: Field, recipe: Recipe, wanted: Subset) -> "Spelled":
    from fastlr.featurise import tokeniser

    texts = tokeniser.cleaned(Strings.from_arrow(field.strings(records)), recipe)
    return tokeniser.spell(texts, recipe.grams, wanted, row_hashes(records), ROWS_TO_SPELL)
