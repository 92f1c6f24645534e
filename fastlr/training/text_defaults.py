"""From labelled texts to a calibrated model. docs/method.md states the rule for the defaults."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.subset import Columns
from fastlr.errors import DataWarning
from fastlr.featurisers import ngrams
from fastlr.featurisers.ngrams import Featuriser
from fastlr.featurisers.tokeniser import hashing
from fastlr.model.explain import strongest
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch, Texts
from fastlr.spec.options import Options
from fastlr.spec.recipe import Recipe
from fastlr.training.examples import Examples, prepared
from fastlr.training.pipeline import Watch, final_fit, recorded
from fastlr.training.selection.calibration import HeldOut
from fastlr.training.selection.holdout import Fold
from fastlr.training.selection.search import Trial, plan_folds, search

_SHORT_TEXT = 300  # characters; shorter texts have too few words to do without their pieces
_SYLLABIC_SHARE = 0.3
_MANY_TEXTS = 1000  # from here on, a feature of a single text only adds noise and size
_KEPT_WEIGHTS = 6_000_000
_KEPT_WEIGHTS_A_CLASS = 5_000
_NAMES = 20_000
_FEWEST_NAMES_A_CLASS = 100


def _census(texts: Texts) -> tuple[int, int, int]:
    """Texts, characters, and those of them that are Han, kana or Hangul, by their first byte."""
    utf8 = texts.utf8
    characters = np.count_nonzero(utf8.view(np.int8) >= -0x40)
    return len(texts), int(characters), int(np.count_nonzero(utf8 - np.uint8(0xE3) <= 0xED - 0xE3))


def choose_recipe(texts: Dataset[Texts]) -> Recipe:
    rows, characters, syllabic = texts.total(_census)
    recipe = Recipe(norm="balanced", min_df=2 if rows >= _MANY_TEXTS else 1)
    if characters > _SHORT_TEXT * rows:
        return recipe
    return replace(
        recipe, char_ngrams=(1, 3) if syllabic > _SYLLABIC_SHARE * characters else (2, 5)
    )


@dataclass(frozen=True)
class Corpus:
    """Texts whose label ids point into `classes`."""

    texts: Dataset[Texts]
    classes: np.ndarray
    multilabel: bool


def _select(corpus: Corpus, recipe: Recipe) -> tuple[Featuriser, Examples]:
    """The vocabulary, and the counts over it."""
    counts = corpus.texts.store(ngrams.count, recipe)
    learnt = Featuriser(recipe)
    if recipe.learns:
        frequencies, rows = ngrams.document_frequencies(counts, recipe)
        learnt = ngrams.with_vocabulary(recipe, frequencies, rows)
        counts = counts.store(learnt.select)
    selected = Examples(counts.mixed(), corpus.classes, corpus.multilabel, learnt.width, np.float32)
    if not selected.summary.nonzeros:
        message = "no text has a feature, so the model only knows how common each class is"
        warnings.warn(f"{message}: is the text column empty?", DataWarning, stacklevel=2)
    return learnt, selected


def _names(model: Model, texts: Dataset[Texts]) -> dict[int, str]:
    """Hashing forgets the words, so the texts are read once more for the strongest features."""
    assert model.featuriser is not None
    count = max(_NAMES // len(model.classes), _FEWEST_NAMES_A_CLASS)
    ranked = strongest(model.weights, count, binary=model.binary)
    columns = np.unique(np.concatenate([found for found, _ in ranked]))
    recipe, buckets = model.featuriser.recipe, model.featuriser.buckets(columns)
    names, votes = np.array([""] * len(columns), object), np.full(len(columns), -1)
    for spelled, lead in texts.each(ngrams.spell, recipe, Columns(buckets, recipe.grams.buckets)):
        better = (lead > votes) & (spelled != "")
        names[better], votes[better] = spelled[better], lead[better]
    return dict(zip(columns.tolist(), hashing.readable(names, buckets, recipe.grams), strict=True))


def _calibrated(model: Model, held_out: HeldOut | None) -> Model:
    if held_out is None:
        return model
    scale, shift = held_out.calibration
    decision = replace(model.decision, scale=scale, shift=shift)
    if held_out.multilabel:
        threshold = held_out.best_threshold()
        decision = replace(decision, threshold=threshold, at_least_one=held_out.always_labelled)
    return replace(model, decision=decision)


def train_text(corpus: Corpus, recipe: Recipe | None, options: Options, watch: Watch) -> Model:
    """With no `recipe`, the features are chosen from the training rows."""
    learnt, selected = _select(corpus, recipe or choose_recipe(corpus.texts))
    splits = plan_folds(selected, options.random_state)

    def weighted(by: Featuriser) -> Examples:
        return prepared(replace(selected, data=selected.data.view(by.weigh)), options)

    def naive_bayes(fold: Fold | None = None) -> Featuriser:
        ignored: Callable[[Batch], np.ndarray] | None = fold.holds_out if fold else None
        # Its factors already weigh the kinds of feature against each other.
        plain = replace(learnt, recipe=recipe or replace(learnt.recipe, norm="l2"))
        return ngrams.with_naive_bayes(plain, selected.data, len(corpus.classes), ignored)

    def attempt(weighting: str) -> Trial:
        if weighting == "nb":  # it learns from the labels, so each fold has its own
            pairs = [(weighted(naive_bayes(fold)), fold) for fold in splits]
        else:
            pairs = [(shared, fold) for shared in [weighted(learnt)] for fold in splits]
        return search(pairs, options, HeldOut.calibrated_loss, watch.progress)

    weightings = [learnt.recipe.weighting] + ["nb"] * (recipe is None and selected.binary)
    trials = {weighting: attempt(weighting) for weighting in weightings}
    weighting, best = min(trials.items(), key=lambda item: item[1].loss)
    learnt = naive_bayes() if weighting == "nb" else learnt
    budget = options.max_weights or max(_KEPT_WEIGHTS, _KEPT_WEIGHTS_A_CLASS * selected.outputs)
    model = final_fit(weighted(learnt), replace(options, max_weights=budget), best.C, watch)
    model = replace(_calibrated(model, best.held_out), featuriser=learnt)
    model = model.described(options=recorded(options), given_recipe=recipe is not None)
    return replace(model, names=_names(model, corpus.texts))
