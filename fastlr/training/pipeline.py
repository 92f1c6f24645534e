"""The steps from labelled rows to a model, whatever its learner and its featuriser."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.featurisers.featuriser import Featuriser
from fastlr.model.scorers.flat import Flat
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.memory import give_back_freed
from fastlr.spec import limits
from fastlr.spec.options import Options
from fastlr.spec.plan import Plan
from fastlr.training import centring
from fastlr.training.abstention import judged
from fastlr.training.calibration import HeldOut
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples, prepared
from fastlr.training.learners.learner import flat_is_slow, learner_for, settled
from fastlr.training.search import Trial, plan_folds, rehearse, search
from fastlr.training.splits import Fold, row_sample

_NAMES = 20_000
_FEWEST_NAMES_A_CLASS, _FEWEST_NAMES_A_LEAF_LABEL = 100, 10


@dataclass(frozen=True)
class Corpus:
    """Records whose label ids point into `classes`."""

    records: Dataset[Records]
    classes: np.ndarray
    multilabel: bool


class Candidate(NamedTuple):
    """One way to featurise a corpus. `make` learns it without the rows that a fold holds out."""

    make: Callable[[Fold | None], tuple[Featuriser, Dataset[Batch]]]
    by_fold: bool  # if not, one featuriser serves all folds of the search


def _final_options(examples: Examples, plan: Plan, C: float) -> Options:
    return replace(plan.options, C=C, max_weights=plan.most_weights(examples.outputs))


def _final_fit(
    examples: Examples,
    plan: Plan,
    C: float,
    callbacks: Callbacks,
    earlier: Model | None = None,
    warm_start: object = None,
) -> Model:
    options = _final_options(examples, plan, C)
    start = None if earlier is None else earlier.scorer
    learner = learner_for(examples, options)
    learner.take_over(warm_start)
    scorer, report = learner.fit(options, callbacks, start)
    report = replace(report, options=plan.options, rows=examples.summary.rows, C=C)
    return Model(scorer, examples.classes, examples.decision(options), report=report)


def _matrix_plan(examples: Examples, plan: Plan, callbacks: Callbacks, counted: bool) -> Plan:
    """A tree is taken unasked only for rows that the first release refused."""
    labels = len(examples.classes)
    too_large = labels > limits.MOST_FLAT_CLASSES or (
        examples.table_bytes > limits.LARGEST_MODEL and not plan.options.max_weights
    )
    needs_tree = too_large or flat_is_slow(labels, examples.summary.nonzeros)
    return settled(plan, labels, callbacks, needs_tree=needs_tree, may=too_large or counted)


def _searched_fit(
    examples: Examples, plan: Plan, callbacks: Callbacks, earlier: Model | None
) -> Model:
    options = plan.options
    if options.C != "auto" and (plan.target_precision is None or not options.is_tree):
        model, held_out = _final_fit(examples, plan, float(options.C), callbacks, earlier), None
    else:
        sample = examples if options.is_tree else row_sample(examples)
        splits = [(sample, fold) for fold in plan_folds(sample, options)]
        best = search(splits, options, HeldOut.log_loss, callbacks.progress)
        model, held_out = _final_fit(examples, plan, best.C, callbacks, earlier), best.held_out
        model = best.calibrate(model) if options.is_tree else model
    if plan.target_precision is not None:
        splits = [(examples, fold) for fold in plan_folds(examples, options)]
        held_out = rehearse(
            splits, _final_options(examples, plan, model.report.C), callbacks.progress
        )
    return judged(model, held_out, plan)


def train_matrix(
    examples: Examples,
    plan: Plan,
    callbacks: Callbacks,
    earlier: Model | None = None,
    *,
    counted: bool = False,
) -> Model:
    """From rows that are features already. `earlier` is a model to start from. `counted` rows are
    from a file that the first release did not read, such as one with a first line of counts."""
    examples = prepared(
        examples, plan.options, None if earlier is None else earlier.flat.used_features()
    )
    plan = _matrix_plan(examples, plan, callbacks, counted)
    if (centres := centring.far_centres(examples, plan.options)) is None:
        return _searched_fit(examples, plan, callbacks, earlier)
    subset = examples.subset
    features = centres.features if subset is None else subset.ids[centres.features]
    earlier = earlier and centring.shifted(earlier, features, centres.values)
    model = _searched_fit(centring.centred(examples, centres), plan, callbacks, earlier)
    return centring.shifted(model, features, -centres.values)


def with_names(model: Model, plan: Plan, spell: Callable[[np.ndarray], list[str]]) -> Model:
    """Of each class's strongest features."""
    if plan.is_for_a_fold:
        return model
    fewest = _FEWEST_NAMES_A_CLASS if isinstance(model.scorer, Flat) else _FEWEST_NAMES_A_LEAF_LABEL
    ranked = model.strongest(max(_NAMES // len(model.classes), fewest))
    features = np.unique(np.concatenate([terms.features for terms in ranked]))
    return replace(model, names=dict(zip(features.tolist(), spell(features), strict=True)))


def train_featurised(
    corpus: Corpus,
    rows: Examples | None,
    candidates: Sequence[Candidate],
    plan: Plan,
    callbacks: Callbacks,
) -> Model:
    """A calibrated model, with the candidate and the C that do best on held-out rows. `rows` is
    the corpus under any candidate, or under none, for the folds to be drawn from. Without it, the
    first candidate serves."""

    def made(candidate: Candidate, fold: Fold | None) -> tuple[Featuriser, Examples]:
        if fold is None and candidate in ready:
            return ready.pop(candidate)
        featuriser, data = candidate.make(fold)
        examples = Examples(data, corpus.classes, corpus.multilabel, featuriser.n_features, dtype)
        return featuriser, prepared(examples, plan.options)

    ready: dict[Candidate, tuple[Featuriser, Examples]] = {}
    dtype = np.float32 if rows is None else rows.dtype
    if rows is None:
        _, rows = ready[candidates[0]] = made(candidates[0], None)
    folds = plan_folds(rows, plan.options)
    options = replace(plan.options, max_weights=plan.most_weights(rows.outputs))
    del rows

    def attempt(
        candidate: Candidate,
    ) -> tuple[Trial, Candidate, Featuriser | None, Examples | None]:
        featuriser, shared = (None, None) if candidate.by_fold else made(candidate, None)
        splits = [(shared or made(candidate, fold)[1], fold) for fold in folds]
        trial = search(splits, options, HeldOut.calibrated_loss, callbacks.progress)
        return trial, candidate, featuriser, shared

    best, winner, featuriser, examples = min(map(attempt, candidates), key=lambda x: x[0].loss)
    if featuriser is None or examples is None:  # the trial's weights are for other features
        (featuriser, examples), best = made(winner, None), replace(best, warm_start=None)
    give_back_freed()
    plan = plan.for_weights(examples.n_features, examples.outputs)
    model = _final_fit(examples, plan, best.C, callbacks, warm_start=best.warm_start)
    options, held_out = _final_options(examples, plan, best.C), best.held_out
    del examples  # naming reads the records again, and needs the room
    if plan.target_precision is not None:
        splits = ((made(winner, fold)[1], fold) for fold in folds)
        held_out = rehearse(splits, options, callbacks.progress)
    model = with_names(model, plan, functools.partial(featuriser.names, corpus.records))
    return replace(judged(best.calibrate(model), held_out, plan), featuriser=featuriser)
