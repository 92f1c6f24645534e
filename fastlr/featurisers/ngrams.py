"""Hashed n-grams of a text: a recipe, the buckets that it keeps, and a factor for each.

The rule that picks the recipe unasked is here too, and docs/method.md states it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset
from fastlr.data.vocabulary import Frequencies, Subset, document_frequencies
from fastlr.errors import DataWarning
from fastlr.featurisers.featuriser import Exported, Notes, Say
from fastlr.featurisers.tabular import UNNAMED, ColumnFeaturiser, Field
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Strings
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.runtime import archive
from fastlr.spec.arrays import Rows, read_only
from fastlr.spec.checks import fields_of
from fastlr.spec.layout import TEXT
from fastlr.spec.plan import Plan
from fastlr.spec.recipe import Recipe

_SHORT_TEXT = 300  # characters; shorter texts have too few words to do without character n-grams
_SYLLABIC_SHARE = 0.3
_BLANK_SHARE = 0.1  # fewer empty texts are usual in real data
_MANY_TEXTS = 1000  # from here on, a feature of a single text only adds noise and size
_NONZEROS_A_CHARACTER = 0.3  # of words and their pairs; each size of character n-gram adds 1
# For a tree, whose rarest labels have little else to go by. Past these numbers of characters,
# character n-grams and the features of a single text gain too little for their cost.
_MOST_FOR_CHARACTERS, _MOST_FOR_SINGLES = 2_000_000, 4_000_000

_ONLY_TEXT = Field(TEXT_COLUMN, TEXT)


class TextSizes(NamedTuple):
    filled: int  # texts
    blank: int
    characters: int
    syllabic: int  # characters of Han, kana or Hangul, by their first byte


def _sizes(records: Records, field: Field) -> TextSizes:
    indptr, utf8 = Strings.from_arrow(field.strings(records))
    characters = np.count_nonzero(utf8.view(np.int8) >= -0x40)
    syllabic = np.count_nonzero(utf8 - np.uint8(0xE3) <= 0xED - 0xE3)
    starts = indptr[:-1][np.diff(indptr) > 0]
    filled = int(np.count_nonzero(np.maximum.reduceat(utf8, starts) > ord(" ")))
    return TextSizes(filled, len(records) - filled, int(characters), int(syllabic))


def _default_recipe(sizes: TextSizes, *, for_tree: bool) -> Recipe:
    texts, _, characters, syllabic = sizes
    keeps_all = texts < _MANY_TEXTS or (for_tree and characters <= _MOST_FOR_SINGLES)
    recipe = Recipe(norm="balanced", min_df=1 if keeps_all else 2)
    if characters > _SHORT_TEXT * texts:
        return recipe
    if syllabic > _SYLLABIC_SHARE * characters:
        return replace(recipe, char_ngrams=(1, 3))
    if for_tree and characters > _MOST_FOR_CHARACTERS:
        return recipe
    return replace(recipe, char_ngrams=(2, 5))


def _idf(frequencies: np.ndarray, texts: int) -> np.ndarray:
    return (1 + np.log((1 + texts) / (1 + frequencies))).astype(np.float32)


@dataclass(frozen=True)
class Ngrams(ColumnFeaturiser):
    kind = "ngrams"

    recipe: Recipe = Recipe()
    vocabulary: Subset | None = None  # None keeps every bucket
    factors: np.ndarray | None = None
    drops_phrases: bool = True  # in version 1, a stop word of several tokens never matched
    field: Field = _ONLY_TEXT
    sizes: TextSizes | None = None  # of the training texts, once `decide` has seen them

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Ngrams, tuple(getattr(self, entry.name) for entry in fields(self))  # no cached views

    @property
    def n_features(self) -> int:
        return self.recipe.grams.buckets if self.vocabulary is None else len(self.vocabulary)

    @property
    def text_columns(self) -> Sequence[str]:
        return self.inputs

    def _texts(self, records: Records) -> Strings:
        return Strings.from_arrow(self.field.strings(records))

    def decide(self, corpus: Corpus, plan: Plan, say: Say) -> Self:
        sizes = TextSizes(*corpus.data.total(_sizes, self.field))
        rows = sizes.filled + sizes.blank
        if self.field == _ONLY_TEXT and _BLANK_SHARE * rows < sizes.blank < rows:
            message = f"{sizes.blank:,} of the {rows:,} texts are empty"
            warnings.warn(f"{message}: is this the right --text-column?", DataWarning, stacklevel=3)
        return replace(self, sizes=sizes)

    def _planned(self, plan: Plan) -> Self:
        """Take the recipe that the user gave, or else the default for these texts and learner."""
        if self.sizes is None:
            return self
        recipe = plan.recipe or _default_recipe(self.sizes, for_tree=plan.options.is_tree)
        return replace(self, recipe=recipe)

    def nonzeros(self, corpus: Corpus, plan: Plan) -> float:
        assert self.sizes is not None
        shortest, longest = self._planned(plan).recipe.char_ngrams or (1, 0)
        return self.sizes.characters * (_NONZEROS_A_CHARACTER + longest - shortest + 1)

    def _with_vocabulary(self, frequencies: np.ndarray, texts: int) -> Self:
        vocabulary = Subset.where(frequencies >= self.recipe.min_df)
        idf = _idf(frequencies[vocabulary.ids], texts) if self.recipe.weighting == "tfidf" else None
        return replace(self, vocabulary=vocabulary, factors=idf)

    def fit(self, data: Dataset[Records], plan: Plan, notes: Notes) -> Self:
        ngrams = self._planned(plan)
        if not ngrams.recipe.learns:
            return ngrams
        return ngrams._with_vocabulary(*document_frequencies(data, ngrams.n_features, ngrams.count))

    def fit_count(
        self, data: Dataset[Records], plan: Plan, notes: Notes
    ) -> tuple[Self, Dataset[Batch]]:
        """Tokenises once, where `fit` and then `count` would do so twice."""
        ngrams = self._planned(plan)
        counts = data.store(ngrams.count_batch)
        if not ngrams.recipe.learns:
            return ngrams, counts
        ngrams = ngrams._with_vocabulary(*document_frequencies(counts, ngrams.n_features))
        assert ngrams.vocabulary is not None
        return ngrams, counts.store(ngrams.vocabulary.select)

    def keyed(self, part: Records) -> Records:
        """Key each row by its text. Then the order of a file changes nothing, and no text is on
        both sides of a split."""
        from fastlr.kernels.hashing import crc32

        texts, keys = self._texts(part), np.empty(len(part), np.uint32)
        crc32(texts.utf8, texts.indptr, keys)
        return replace(part, keys=keys)

    def weightings(self, plan: Plan, *, binary: bool) -> list[Self]:
        if plan.recipe or not binary:
            return [self]
        # Naive Bayes's factors already weigh the kinds of feature against each other.
        recipe = replace(self.recipe, weighting="nb", norm="l2")
        return [self, replace(self, recipe=recipe, factors=None)]

    @property
    def uses_labels(self) -> bool:
        return self.recipe.weighting == "nb"

    def fit_factors(self, frequencies: Frequencies) -> Self:
        """Learn the idf or the naive Bayes ratios. A feature that only held-out rows have gets 0,
        as in a new text, so that it takes no share of its row's length."""
        if self.uses_labels:
            return replace(self, factors=self._log_count_ratios(frequencies))
        if self.recipe.weighting != "tfidf" or frequencies.held_out is None:
            return self
        found, texts = frequencies.overall()
        return replace(self, factors=_idf(found, texts) * (found >= self.recipe.min_df))

    def _log_count_ratios(self, frequencies: Frequencies) -> np.ndarray:
        """Each feature's largest log-count ratio over the classes (Wang and Manning 2012)."""
        factors = np.zeros(self.n_features)
        for label in range(1 if frequencies.classes == 2 else frequencies.classes):
            sides = frequencies.of_class(label)
            known = sum(sides) >= (self.recipe.min_df if frequencies.held_out else 0)
            inside, outside = ((n + 1.0) / (((n + 1.0) * known).sum() or 1) for n in sides)
            factors = np.maximum(factors, np.abs(np.log(inside) - np.log(outside)) * known)
        return factors.astype(np.float32)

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

    def count(self, part: Records, notes: Notes) -> Rows:
        from fastlr.featurisers import tokeniser

        recipe = self.applied_recipe
        rows = tokeniser.count_ngrams(tokeniser.cleaned(self._texts(part), recipe), recipe.grams)
        return rows if self.vocabulary is None else self.vocabulary.select_rows(rows)

    @property
    def weighs(self) -> bool:
        return self.recipe.weighting != "count" or self.recipe.norm is not None

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        from fastlr.kernels import csr

        if not self.weighs:
            return counts
        frequency, chunks = csr.FREQUENCIES[self.recipe.weighting], counts.chunks(threads)
        values = np.empty_like(counts.values)
        arguments = counts.as_input(), chunks, frequency, self._factors, self.norm_ends, values
        csr.weigh.run(range(len(chunks) - 1), *arguments, threads=threads, work=len(values))
        return Rows(counts.indptr, counts.indices, values)

    def names(self, data: Dataset[Records], features: np.ndarray) -> list[str]:
        """Read the texts again to find the n-gram in each bucket. Character n-grams go in brackets,
        which shows the blanks at their ends."""
        from fastlr.featurisers import tokeniser

        recipe = self.applied_recipe
        buckets = features if self.vocabulary is None else self.vocabulary.ids[features]
        names, votes = np.zeros(len(buckets), tokeniser.NAME), np.full(len(buckets), -1)
        wanted = Subset(buckets, recipe.grams.buckets)
        for spelled, lead in data.each(_spell, self.field, recipe, wanted):
            better = np.flatnonzero(lead > votes)
            better = better[spelled[better] != ""]
            names[better], votes[better] = spelled[better], lead[better]
        pairs = zip(names.tolist(), buckets.tolist(), strict=True)
        words = [name if bucket < recipe.grams.word_end else f"[{name}]" for name, bucket in pairs]
        if self.field == _ONLY_TEXT:
            return words
        return [f'{self.field.name}: "{word}"' if word else UNNAMED for word in words]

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
        factors = archive.floats(arrays, "factors") if recipe.has_factors else None
        vocabulary = Subset.from_gaps(arrays, "vocabulary", recipe.grams.buckets)
        ngrams = cls(recipe, vocabulary, factors, "drops_phrases" in arrays)
        archive.check(factors is None or factors.shape == (ngrams.n_features,), "factors")
        return ngrams

    def exported(self) -> Exported:
        from fastlr.featurisers import tokeniser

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
        return facts, arrays if self.factors is None else {**arrays, "factors": self.factors}


def _spell(records: Records, field: Field, recipe: Recipe, wanted: Subset) -> tuple[Any, Any]:
    from fastlr.featurisers import tokeniser

    texts = tokeniser.cleaned(Strings.from_arrow(field.strings(records)), recipe)
    return tokeniser.spell(texts, recipe.grams, wanted)
