"""Hashed n-grams of a text: a recipe, the buckets that it keeps, and a factor for each.

The rule that picks the recipe unasked is here too, and docs/method.md states it.
"""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset
from fastlr.data.survey import TextSizes, keys_of_texts, power_of_two_share
from fastlr.data.vocabulary import Census, Frequencies, Subset, add_rows
from fastlr.errors import DataWarning
from fastlr.featurisers.featuriser import (
    ROWS_TO_SPELL,
    UNNAMED,
    Exported,
    Loss,
    Notes,
    Say,
    Spelling,
)
from fastlr.featurisers.tabular import ColumnFeaturiser, Field, row_hashes
from fastlr.parts.columns import Strings
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.runtime import archive
from fastlr.spec.arrays import FACTOR_LEVELS, Rows, read_only, rounded
from fastlr.spec.checks import fields_of
from fastlr.spec.layout import TEXT
from fastlr.spec.plan import Plan
from fastlr.spec.recipe import Recipe

if TYPE_CHECKING:  # it imports Numba, which describing a model must not
    from fastlr.featurisers.tokeniser import Spelled

_SHORT_TEXT = 300  # characters; shorter texts have too few words to do without character n-grams
_SYLLABIC_SHARE = 0.3
_BLANK_SHARE = 0.1  # fewer empty texts are usual in real data
_MANY_TEXTS = 1000  # from here on, a feature of a single text only adds noise and size
_NONZEROS_A_CHARACTER = 0.3  # of words and their pairs; each size of character n-gram adds 1
# For a tree, whose rarest labels have little else to go by. Past these numbers of characters,
# character n-grams and the features of a single text gain too little for their cost.
_MOST_FOR_CHARACTERS, _MOST_FOR_SINGLES = 2_000_000, 4_000_000

# Work is nonzeros times blocks of classes. Past this much, character n-grams add seconds.
_FELT_WORK, _FEW_NONZEROS, _CLASSES_A_BLOCK = 50e6, 10e6, 16
_TRIED_WORK, _MOST_TRIED_BLOCKS = 8e6, 4
# The share of the loss that one more nonzero in each row must save. A sample overstates the gain of
# character n-grams, so they must save as much again for each doubling from it to all rows.
_GAIN_A_NONZERO = 1.25e-4

# With few texts, for words, their pairs and character n-grams: the power of the idf, and the length
# of each kind in an average row. Both go to 1 as the texts grow to be enough.
_FEW_TEXTS, _ENOUGH_TEXTS = 1000, 5000
_POWERS, _LENGTHS = np.array([1.6, 1.6, 1.1]), np.array([1, 0.25, 2])
_FEWEST_FOR_BAYES = 300  # texts; fewer would choose between the weightings by luck

_FACTOR_BITS = 2  # in a small model, whose weights are fitted to its factors

_ONLY_TEXT = Field(TEXT_COLUMN, TEXT)


def _scarcity(texts: int) -> float:
    """1 for few texts and 0 for enough, and between them linear in their logarithm."""
    return float(np.interp(math.log(texts or 1), np.log([_FEW_TEXTS, _ENOUGH_TEXTS]), [1, 0]))


def _default_recipe(sizes: TextSizes, *, for_tree: bool, is_scarce: bool) -> Recipe:
    texts, _, characters, syllabic = sizes
    keeps_all = texts < _MANY_TEXTS or (for_tree and characters <= _MOST_FOR_SINGLES)
    recipe = Recipe() if is_scarce else Recipe(norm="balanced", min_df=1 if keeps_all else 2)
    if characters > _SHORT_TEXT * texts:
        return recipe
    if syllabic > _SYLLABIC_SHARE * characters:
        return replace(recipe, char_ngrams=(1, 3))
    if for_tree and characters > _MOST_FOR_CHARACTERS:
        return recipe
    return replace(recipe, char_ngrams=(2, 5))


def with_paying_characters(
    featuriser: Any, what: str, corpus: Corpus, plan: Plan, loss: Loss, say: Say
) -> Any:
    """Where the cost of character n-grams is felt, the two shortest sizes must earn theirs. The
    featuriser is of one text or of a table."""
    blocks = 1 if plan.options.is_tree else -(-corpus.outputs // _CLASSES_A_BLOCK)
    nonzeros = featuriser.nonzeros(corpus, plan) * corpus.likely_scale
    if plan.recipe or nonzeros < max(_FEW_NONZEROS, _FELT_WORK / blocks):
        return featuriser
    both = words, short = featuriser.with_characters(0), featuriser.with_characters(2)
    nonzeros = short.nonzeros(corpus, plan) * min(blocks, _MOST_TRIED_BLOCKS)
    share = power_of_two_share(corpus.sample_share, _TRIED_WORK / nonzeros)
    sample, gain, needed = corpus.keyed_sample(featuriser.keyed, share), 0.0, 0.0
    if len(np.unique(sample.known_labels.ids)) > 1:
        plain, rich = (x.fit_transform(sample, corpus.data.threads)[1] for x in both)
        lower, higher = loss(rich), loss(plain)  # the first settles how many folds there are
        gain = 1 - lower / higher if 0 < higher < np.inf else 0.0
        more = (rich.nonzeros - plain.nonzeros) / len(sample)
        needed = _GAIN_A_NONZERO * more * (1 - math.log2(share / corpus.likely_scale))
    say(
        f"{'taking' if gain > needed else 'leaving out'} character {what}: on {len(sample):,} rows "
        f"they lower the loss by {max(gain, 0):.0%}, and their cost asks for {min(needed, 1):.0%}; "
        f"{plan.setting('--char-ngrams', 'char_ngrams')} sets them"
    )
    return short if gain > needed else words


@dataclass(frozen=True)
class Ngrams(ColumnFeaturiser):
    kind = "ngrams"

    recipe: Recipe = Recipe()
    vocabulary: Subset | None = None  # None keeps every bucket
    factors: np.ndarray | None = None  # if bytes, places in `FACTOR_LEVELS`
    drops_phrases: bool = True  # in version 1, a stop word of several tokens never matched
    field: Field = _ONLY_TEXT
    sizes: TextSizes | None = None  # of the training texts, once `decide` has seen them
    is_tuned: bool = False
    scarcity: float = 0.0  # of the training texts; it only shapes the factors, so it is not saved
    scale: float = 1.0  # of all texts to those that `sizes` are of
    is_rounded: bool = False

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
        if self.field != _ONLY_TEXT:
            sizes = TextSizes.of(self._texts(corpus.sample))
            sizes = TextSizes(*(round(x / corpus.sample_share) for x in sizes))
            return replace(self, sizes=sizes, scale=corpus.likely_scale)
        survey = corpus.data.survey(draws=False)
        if _BLANK_SHARE * survey.rows < survey.texts.blank < survey.rows:
            which = "sampled texts" if corpus.scale > 1 else "texts"
            message = f"{survey.texts.blank:,} of the {survey.rows:,} {which} are empty"
            doubt = f"is this the right {plan.setting('--text-column', 'column')}?"
            warnings.warn(f"{message}: {doubt}", DataWarning, stacklevel=3)
        return replace(self, sizes=survey.texts, scale=corpus.likely_scale)

    def _planned(self, plan: Plan) -> Self:
        """Take the recipe that the user gave, or else the default for these texts and learner."""
        if self.sizes is None:
            return self
        if plan.recipe:
            return replace(self, recipe=plan.recipe)
        options = plan.options  # a stream has no fixed number of texts
        sizes = TextSizes(*(round(x * self.scale) for x in self.sizes))
        scarcity = 0.0 if options.is_tree or options.is_online else _scarcity(sizes.filled)
        recipe = _default_recipe(sizes, for_tree=options.is_tree, is_scarce=scarcity > 0)
        return replace(self, recipe=recipe, scarcity=scarcity)

    def _nonzeros(self, char_ngrams: tuple[int, int] | None) -> float:
        assert self.sizes is not None
        shortest, longest = char_ngrams or (1, 0)
        return self.sizes.characters * (_NONZEROS_A_CHARACTER + longest - shortest + 1)

    def nonzeros(self, corpus: Corpus, plan: Plan) -> float:
        return self._nonzeros((self if self.is_tuned else self._planned(plan)).recipe.char_ngrams)

    def with_characters(self, count: int) -> Self:
        """With only so many of the shortest sizes of character n-grams."""
        shortest, longest = self.recipe.char_ngrams or (1, 0)
        longest = min(longest, shortest + count - 1)
        sizes = (shortest, longest) if longest >= shortest else None
        return replace(self, recipe=replace(self.recipe, char_ngrams=sizes))

    def planned(self, plan: Plan) -> Self:
        return replace(self._planned(plan), is_tuned=True)

    def tune(self, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Self:
        ngrams = self.planned(plan)
        if not (sizes := ngrams.recipe.char_ngrams):
            return ngrams
        what = f"{sizes[0]}-{sizes[0] + 1}-grams" + f" of {self.field.name!r}" * bool(
            self.field.name
        )
        return with_paying_characters(ngrams, what, corpus, plan, loss, say)

    def with_vocabulary(self, census: Census) -> tuple[Self, Subset]:
        if self.vocabulary is not None or not self.recipe.learns:
            return super().with_vocabulary(census)
        is_kept = census.frequencies >= self.recipe.min_df
        fitted = replace(self, vocabulary=(kept := Subset(census.ids[is_kept], self.n_features)))
        if self.recipe.weighting == "tfidf":
            fitted = replace(fitted, factors=fitted._idf(census.frequencies[is_kept], census.rows))
        return fitted, kept

    def _idf(self, frequencies: np.ndarray, texts: int) -> np.ndarray:
        """Among few texts, common words crowd out the rare ones that tell, and nearly every pair of
        words is seen once. So the idf is steeper there, and pairs count for less."""
        factors = 1 + np.log((1 + texts) / (1 + frequencies))
        if self.scarcity and self.vocabulary is not None:
            grams = self.recipe.grams
            kinds = np.digitize(self.vocabulary.ids, [grams.unigram_end, grams.word_end])
            factors **= (_POWERS**self.scarcity)[kinds]
            factors[frequencies == 1] *= math.sqrt(self.scarcity)  # since enough texts drop them
            squares = np.bincount(kinds, frequencies * factors**2, len(_LENGTHS)) / max(texts, 1)
            factors *= (_LENGTHS**self.scarcity / np.sqrt(np.where(squares, squares, 1)))[kinds]
        return factors.astype(np.float32)

    def frozen(self, sample: Corpus, buckets: int, plan: Plan) -> Self | None:
        recipe = self.recipe
        wanted = buckets if recipe.learns and not recipe.n_features else recipe.grams.buckets
        needs_all_rows = self.uses_labels or (plan.recipe and recipe.min_df > 1)
        if wanted > buckets or recipe.norm is None or needs_all_rows:
            return None
        ngrams = replace(self, recipe=replace(recipe, n_features=wanted, min_df=1), scarcity=0.0)
        if not recipe.has_factors:
            return ngrams
        frequencies, texts = np.zeros(wanted, np.int32), sample.size[0]
        for rows in sample.data.each(ngrams.count, Counter()):
            add_rows(rows, frequencies)
        levels = FACTOR_LEVELS[:-1].searchsorted(ngrams._idf(np.arange(texts + 1), texts))
        return replace(ngrams, factors=levels.astype(np.uint8).take(frequencies))

    def word_ranges(self) -> np.ndarray:
        grams = self.recipe.grams
        pairs = (grams.unigram_end if grams.words > 1 else 0), grams.word_end
        return np.array([[0, grams.unigram_end, *pairs]])

    def restricted(self, features: np.ndarray) -> tuple[Self, Subset]:
        if self.vocabulary is None:
            return super().restricted(features)
        vocabulary = replace(self.vocabulary, ids=self.vocabulary.ids[features])
        factors = None if self.factors is None else rounded(self.factors[features], _FACTOR_BITS)
        smaller = replace(self, vocabulary=vocabulary, factors=factors)
        return smaller, Subset(features, self.n_features)

    def without_vocabulary(self) -> Self:
        return replace(self, vocabulary=None, factors=None)

    def with_most_buckets(self, most: int) -> Self:
        is_within = self.recipe.grams.buckets <= most
        return self if is_within else replace(self, recipe=replace(self.recipe, n_features=most))

    @property
    def uses_frequencies(self) -> bool:
        return self.recipe.learns

    def keyed(self, part: Records) -> Records:
        return replace(part, keys=keys_of_texts(self._texts(part)))

    def among_many(self) -> Self:
        """The same, in less memory and more time."""
        vocabulary = self.vocabulary
        return (
            self
            if vocabulary is None
            else replace(self, vocabulary=replace(vocabulary, is_one_of_many=True))
        )

    def weightings(self, plan: Plan, *, binary: bool) -> list[Self]:
        if plan.recipe or not binary or (self.sizes and self.sizes.filled < _FEWEST_FOR_BAYES):
            return [self]
        # Naive Bayes's factors already weigh the kinds of feature against each other.
        recipe = replace(self.recipe, weighting="nb", norm="l2")
        return [self, replace(self, recipe=recipe, factors=None, scarcity=0.0)]

    @property
    def uses_labels(self) -> bool:
        return self.recipe.weighting == "nb"

    @property
    def leans_on_rare_features(self) -> bool:
        return self.scarcity > 0

    def fit_factors(self, frequencies: Frequencies) -> Self:
        """Learn the idf or the naive Bayes ratios. A feature that only held-out rows have gets 0,
        as in a new text, so that it takes no share of its row's length."""
        if self.uses_labels:
            return replace(self, factors=self._log_count_ratios(frequencies))
        if self.recipe.weighting != "tfidf" or frequencies.held_out is None:
            return self
        found, texts = frequencies.overall()
        return replace(self, factors=self._idf(found, texts) * (found >= self.recipe.min_df))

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

        rows = tokeniser.count_texts(self._texts(part), self.applied_recipe)
        return rows if self.vocabulary is None else self.vocabulary.select_rows(rows)

    @property
    def weighs(self) -> bool:
        return self.recipe.weighting != "count" or self.recipe.norm is not None

    def _weighed(self, counts: Rows, out: np.ndarray, threads: int, *, gathers: bool) -> Rows:
        from fastlr.kernels import csr

        frequency, chunks = csr.FREQUENCIES[self.recipe.weighting], counts.chunks(threads)
        factors = self._factors, int(gathers), self.norm_ends, np.empty((len(chunks), csr.ROOM))
        arguments = counts.as_input(), chunks, frequency, *factors, out
        csr.weigh.run(range(len(chunks) - 1), *arguments, threads=threads, work=len(out))
        return counts._replace(values=out)

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        if not self.weighs:
            return counts
        return self._weighed(counts, np.empty_like(counts.values), threads, gathers=True)

    def weigh_by(self, counts: Rows, frequencies: np.ndarray, rows: int, threads: int) -> Rows:
        from fastlr.kernels import csr

        csr.to_factors(frequencies, rows * self.recipe.has_factors, int(self.recipe.min_df))
        return self._weighed(counts, frequencies, threads, gathers=False)

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        """Read the texts again to find the n-gram in each bucket. Character n-grams go in brackets,
        which shows the blanks at their ends."""
        from fastlr.featurisers import tokeniser

        recipe = self.applied_recipe
        buckets = features if self.vocabulary is None else self.vocabulary.ids[features]
        each = data.each(_spell, self.field, recipe, Subset(buckets, recipe.grams.buckets))
        names, _, holders = functools.reduce(tokeniser.Spelled.merged, each)

        def spelling(name: str, bucket: int, rows: int) -> Spelling:
            if not name:
                return Spelling(UNNAMED, 0)
            is_word = bucket < recipe.grams.word_end
            text = name if is_word else f"[{name}]"
            text = text if self.field == _ONLY_TEXT else f'{self.field.name}: "{text}"'
            return Spelling(text, rows, is_word and name.isalpha())

        rows = np.count_nonzero(holders, axis=1)
        return list(map(spelling, names.tolist(), buckets.tolist(), rows.tolist()))

    def account(self) -> str:
        sizes, weighting = self.recipe.char_ngrams, self.recipe.weighting
        characters = f"character {sizes[0]}-{sizes[1]}-grams" if sizes else "no character n-grams"
        return (
            f"word 1-{self.recipe.ngrams}-grams (--ngrams), {characters} (--char-ngrams), "
            f"{weighting} weighting (--weighting)"
        )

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
        if (factors := self.factors) is not None:
            arrays["factors"] = FACTOR_LEVELS[factors] if factors.dtype == np.uint8 else factors
        return facts, arrays


def _spell(records: Records, field: Field, recipe: Recipe, wanted: Subset) -> "Spelled":
    from fastlr.featurisers import tokeniser

    texts = tokeniser.cleaned(Strings.from_arrow(field.strings(records)), recipe)
    return tokeniser.spell(texts, recipe.grams, wanted, row_hashes(records), ROWS_TO_SPELL)
