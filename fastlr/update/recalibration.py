"""Setting a model's calibration, threshold and estimate again, on recent rows. Its weights stay."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.calibrate.held_out import HeldOut, Resources
from fastlr.calibrate.thresholds import with_earlier_threshold, with_estimate, with_positive
from fastlr.data.corpus import Corpus
from fastlr.data.dataset import gather
from fastlr.data.grades import Scale
from fastlr.errors import InputError
from fastlr.featurise.scripts import SCRIPTS
from fastlr.metrics.classes import numbered_labels, warn_of_unknown
from fastlr.model.decision import Decision
from fastlr.model.familiarity import with_scripts
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher
from fastlr.parts.part import keys_of
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.settings.plan import Plan
from fastlr.training.learner import learner_for
from fastlr.training.search import MOST_SCORES
from fastlr.training.shrinking import with_names_that_fit
from fastlr.training.splits import grouped
from fastlr.update.checks import grades_learnt_before, learnt_before, quality_on, warn_of_shares

_FEWEST_ROWS = 50


def _uncalibrated(model: Model) -> Model:
    kept = "multilabel", "softmax", "binary", "of_logarithms", "grade_range"
    decision = Decision(**{name: getattr(model.decision, name) for name in kept})
    scorer: Any = model.scorer
    scorer = replace(scorer, tau=0.0) if hasattr(scorer, "tau") else scorer
    return replace(model, scorer=scorer, decision=decision).with_report(promise=None)


def _numbered(
    model: Model, batches: Iterable[Batch], most: float, scripts: np.ndarray
) -> Iterator[Batch]:
    matcher, unknown, rows = Matcher(model.classes.tolist()), Counter[Any](), 0
    for batch in batches:
        batch = batch.without_zero_weights()
        if ends := model.decision.grade_range:
            batch = Scale(ends, sum(ends) / 2, is_given=False).named(batch)
        if batch.scripts is not None:
            scripts += np.bincount(batch.scripts, minlength=len(scripts))
        labels, numbers = batch.known_labels, np.arange(rows, rows := rows + len(batch))
        if not model.decision.multilabel and (labels.per_row != 1).any():
            raise InputError("a row has several labels, but the model gives one a row")
        if rows > most:
            raise InputError(f"this model is calibrated on at most {most:,.0f} rows; give fewer")
        labels = numbered_labels(labels, matcher, len(model.classes), unknown)
        labels = replace(labels, counts=labels.per_row if model.decision.multilabel else None)
        yield replace(batch, labels=labels, keys=keys_of(numbers), columns=None, scripts=None)
    warn_of_unknown(unknown)
    if (known := rows - (0 if model.decision.multilabel else unknown.total())) < _FEWEST_ROWS:
        raise InputError(
            f"calibrating needs at least {_FEWEST_ROWS} rows of the model's classes, and there are "
            f"{known:,}; a target needs some hundred"
        )


def recalibrated(model: Model, batches: Iterable[Batch], plan: Plan) -> tuple[Model, str]:
    """Calibrate on `batches`, which are labelled rows as the model's features, for the targets of
    `plan`. Also return why the result is false, if it is."""
    plan = replace(
        with_earlier_threshold(plan, model), options=replace(plan.options, class_weight=None)
    )
    model.decision.require_probabilities()
    if model.is_graded:
        plan.check_graded()
    plain = _uncalibrated(model)
    with_positive(plain, plan)  # a class that it lacks is refused before the rows are read
    kind = learner_for(model.report.options or plan.options).held_out
    resources = Resources(thread_count(plan.options.n_jobs), plan.memory or default_memory())
    most, scripts = (
        MOST_SCORES // min(model.scorer.outputs, kind.most_places),
        np.zeros(len(SCRIPTS), int),
    )
    rows = _numbered(model, batches, most, scripts)
    corpus = Corpus(
        gather(rows, resources.memory, resources.threads), model.classes, plain.decision.multilabel
    )
    data = grouped(corpus, lambda part: part, thorough=True).corpus.data

    def scored(batches: Iterable[Batch]) -> HeldOut:
        found = [
            kind.of(x, plain.scorer, plain.decision, True, resources) for x in batches if len(x)
        ]
        return HeldOut.concatenate(found)

    known = every = scored(data.each(lambda batch: batch))
    labels = np.concatenate(list(data.bare.each(lambda batch: batch.known_labels.ids)))
    if not (corpus.multilabel or model.is_graded) and len(np.unique(labels[labels >= 0])) < 2:
        raise InputError("these rows have only one class; calibrate on a fair sample of new rows")
    if not corpus.multilabel and (labels < 0).any():  # these count as mistakes, and have no score
        known = scored(data.each(lambda batch: batch.take(batch.known_labels.ids >= 0)))
    later = with_estimate(known.calibrate(plain, are_new=True), every, plan)
    later = later if model.schema.scripts is None else with_scripts(later, scripts)
    if budget := model.report.budget:
        plan = replace(plan, max_size=budget.max_size, layout=model.schema.layout or plan.layout)
        later = with_names_that_fit(later, len(later.names), plan)
    flaw = grades_learnt_before(model, data.each(lambda batch: batch))
    if not model.is_graded and (now := quality_on(model, data.each(lambda x: x), numbered=True)):
        warn_of_shares(model, now)
        flaw = learnt_before(model, now)
    if flaw:
        flaw += (
            ". The model would be too sure of itself, so calibrate on rows that it has not learnt"
        )
    return later, flaw
