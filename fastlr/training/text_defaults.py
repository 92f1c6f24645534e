"""The features that text gets unasked. docs/method.md states the rule."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.errors import DataWarning
from fastlr.featurisers.ngrams import Ngrams
from fastlr.featurisers.vocabulary import learn_vocabulary, learnt_without, with_naive_bayes
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.memory import give_back_freed
from fastlr.spec.options import Recipe
from fastlr.spec.plan import Plan
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples
from fastlr.training.learners.learner import flat_is_slow, settled
from fastlr.training.pipeline import Candidate, Corpus, train_featurised
from fastlr.training.splits import Fold, keyed_by_text

_SHORT_TEXT = 300  # characters; shorter texts have too few words to do without their pieces
_SYLLABIC_SHARE = 0.3
_BLANK_SHARE = 0.1  # fewer empty texts are usual in real data
_MANY_TEXTS = 1000  # from here on, a feature of a single text only adds noise and size
_NONZEROS_A_CHARACTER = 0.3  # of words and their pairs; each size of character n-gram adds 1
# For a tree, whose rarest labels have little else to go by. Past these numbers of characters,
# pieces and the features of a single text gain too little for their cost.
_MOST_FOR_PIECES, _MOST_FOR_SINGLES = 2_000_000, 4_000_000


class Census(NamedTuple):
    rows: int
    characters: int
    syllabic: int  # characters of Han, kana or Hangul, by their first byte
    blank: int  # texts

    def of_filled(self) -> "Census":
        """A column of a table may be mostly empty, which makes its texts no shorter."""
        return self._replace(rows=self.rows - self.blank, blank=0)


def _census(records: Records) -> Census:
    utf8 = records.texts.utf8
    characters = np.count_nonzero(utf8.view(np.int8) >= -0x40)
    syllabic = np.count_nonzero(utf8 - np.uint8(0xE3) <= 0xED - 0xE3)
    starts = records.texts.indptr[:-1][np.diff(records.texts.indptr) > 0]
    filled = np.count_nonzero(np.maximum.reduceat(utf8, starts) > ord(" "))
    return Census(len(records), int(characters), int(syllabic), len(records) - int(filled))


def census_of(records: Dataset[Records]) -> Census:
    return Census(*records.total(_census))


def _choose_recipe(census: Census, *, for_tree: bool) -> Recipe:
    rows, characters, syllabic, _ = census
    keeps_all = rows < _MANY_TEXTS or (for_tree and characters <= _MOST_FOR_SINGLES)
    recipe = Recipe(norm="balanced", min_df=1 if keeps_all else 2)
    if characters > _SHORT_TEXT * rows:
        return recipe
    if syllabic > _SYLLABIC_SHARE * characters:
        return replace(recipe, char_ngrams=(1, 3))
    if for_tree and characters > _MOST_FOR_PIECES:
        return recipe
    return replace(recipe, char_ngrams=(2, 5))


def nonzeros_of(census: Census, plan: Plan) -> float:
    """About how many a flat model would have."""
    sizes = (plan.recipe or _choose_recipe(census, for_tree=False)).char_ngrams
    pieces = sizes[1] - sizes[0] + 1 if sizes else 0
    return census.characters * (_NONZEROS_A_CHARACTER + pieces)


def recipe_for(census: Census, plan: Plan) -> Recipe:
    return plan.recipe or _choose_recipe(census, for_tree=plan.options.is_tree)


def _settle(corpus: Corpus, plan: Plan, callbacks: Callbacks) -> tuple[Plan, Recipe]:
    census, labels = census_of(corpus.records), len(corpus.classes)
    if _BLANK_SHARE * census.rows < census.blank < census.rows:
        message = f"{census.blank:,} of the {census.rows:,} texts are empty"
        warnings.warn(f"{message}: is this the right --text-column?", DataWarning, stacklevel=3)
    plan = settled(
        plan, labels, callbacks, needs_tree=flat_is_slow(labels, nonzeros_of(census, plan))
    )
    return plan, recipe_for(census, plan)


def train_text(corpus: Corpus, plan: Plan, callbacks: Callbacks) -> Model:
    plan, recipe = _settle(corpus, plan, callbacks)
    ngrams, counts = learn_vocabulary(corpus.records.view(keyed_by_text), recipe)
    give_back_freed()
    counts = counts.mixed()
    give_back_freed()
    rows = Examples(counts, corpus.classes, corpus.multilabel, ngrams.n_features, np.float32)
    if not rows.summary.nonzeros:
        message = "no text has a feature, so the model only knows how common each class is"
        warnings.warn(f"{message}: is the text column empty?", DataWarning, stacklevel=2)

    def as_learnt(fold: Fold | None) -> tuple[Ngrams, Dataset[Batch]]:
        learnt = learnt_without(ngrams, counts, fold.holds_out) if fold else ngrams
        return learnt, counts.view(learnt.weigh, counts.threads)

    def naive_bayes(fold: Fold | None) -> tuple[Ngrams, Dataset[Batch]]:
        # Its factors already weigh the kinds of feature against each other.
        plain = replace(ngrams, recipe=plan.recipe or replace(ngrams.recipe, norm="l2"))
        ignored = fold.holds_out if fold else None
        weighted = with_naive_bayes(plain, counts, len(corpus.classes), ignored)
        return weighted, counts.view(weighted.weigh, counts.threads)

    asked_for_bayes = ngrams.recipe.weighting == "nb"
    # Labels with a row or two lean on rare features, so a tree's calibration feels that leak.
    by_fold = plan.options.is_tree and ngrams.recipe.weighting == "tfidf"
    candidates = [] if asked_for_bayes else [Candidate(as_learnt, by_fold)]
    if asked_for_bayes or (plan.recipe is None and rows.binary):
        candidates.append(Candidate(naive_bayes, by_fold=True))
    model = train_featurised(corpus, rows, candidates, plan, callbacks)
    return model.with_report(given_recipe=plan.recipe is not None)
