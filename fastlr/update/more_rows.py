"""`update`: going on from an online model with more rows."""

from collections import Counter
from dataclasses import replace
from functools import partial

from fastlr.calibrate.thresholds import with_earlier_threshold
from fastlr.data.corpus import Corpus
from fastlr.data.survey import drawn
from fastlr.errors import warn_of
from fastlr.featurise.fitting import without_vocabulary
from fastlr.model.trained import Model
from fastlr.online.learning import Learnt
from fastlr.online.state import OnlineState, state_of
from fastlr.parts.part import Part
from fastlr.read.formats.svmlight import to_features
from fastlr.settings.plan import Plan
from fastlr.train import judged_online, learn_in_one_pass, sample_or_all, with_scripts_of
from fastlr.training.callbacks import Callbacks
from fastlr.training.learner import FEW_LABELS
from fastlr.training.search import sampled_C
from fastlr.update.checks import grades_learnt_before, learnt_before, lost_skill, quality_on

_SMALL_UPDATE, _ROWS_TO_JUDGE = 0.02, 10_000  # the first is a share of the earlier rows
_OUTGROWN = 4  # an update with so many times the earlier rows chooses C again
_FEW_TO_TUNE, _USUAL_ONLINE_C = 1000, 30.0  # rows; for rows of length 1, with no calibration
_ROWS_TO_RECOGNISE, _MOST_FLATTERY = 4000, 0.04  # the second is of the accuracy


def without_early_choices(model: Model) -> Model:
    """Drop the C and the calibration that a few first rows chose, once the model has outgrown them.
    Its rows are gone, so they cannot be chosen again."""
    report, options = model.report, model.report.options
    rows, is_open = report.tuned_rows or _FEW_TO_TUNE, options and options.C == "auto"
    if not (is_open and model.featuriser.makes_features) or rows >= _FEW_TO_TUNE:
        return model
    if (report.rows or 0) < 2 * rows:
        return model
    decision = model.decision if report.is_judged else model.decision.uncalibrated
    return replace(model, decision=decision).with_report(C=_USUAL_ONLINE_C, tuned_rows=None)


def _going_on(model: Model, plan: Plan, first_rows: Part) -> OnlineState:
    state = state_of(model, plan)
    state.ignores_case = not plan.is_partial
    state.adapt(first_rows)
    return state


def _repeats_earlier_rows(model: Model, corpus: Corpus) -> str:
    some = corpus.named(drawn(corpus.sample, _ROWS_TO_RECOGNISE / len(corpus.sample)))
    rows = model.featuriser.adapted(some, Counter()).transform(some)
    if not model.featuriser.makes_features:
        rows = to_features(some, 0, model.scorer.n_features)
    if model.is_graded:
        return grades_learnt_before(model, [rows])
    return learnt_before(model, quality_on(model, [rows]), _MOST_FLATTERY)


def _is_small_update(earlier: Model, later: Model) -> bool:
    """Return whether the new rows are too few to change the model much, or to judge it better."""
    known = earlier.report.rows or 0
    return (later.report.rows or 0) - known < min(_SMALL_UPDATE * known, _ROWS_TO_JUDGE)


def _judged_as_before(earlier: Model, learnt: Learnt) -> Model | None:
    """Keep the earlier calibration and threshold, unless the new rows can give better ones."""
    if len(learnt.model.classes) != len(earlier.classes):
        return None
    as_before, promise = replace(learnt.model, decision=earlier.decision), earlier.report.promise
    if _is_small_update(earlier, learnt.model):
        return as_before.with_estimate_of(earlier)
    if learnt.held_out is None:  # the threshold stays, but no rows back it
        return as_before.with_report(promise=promise and replace(promise, best=0.0))
    return None


def update(model: Model, corpus: Corpus, plan: Plan, callbacks: Callbacks) -> tuple[Model, str]:
    """Go on from an online model. Its settings stay, and it is calibrated and judged anew. Also
    returns how the result is worse than `model`, if it is."""
    model = without_early_choices(model)
    plan = plan.with_text_defaults() if model.featuriser.makes_features else plan
    corpus, plan = sample_or_all(corpus, model.featuriser, with_earlier_threshold(plan, model))
    if model.report.is_judged and (repeats := _repeats_earlier_rows(model, corpus)):
        plan = replace(plan, is_judged=False)
        if not plan.is_partial:
            warn_of(
                {f"{repeats}, so there is no held-out estimate, and no target is guaranteed": 1}
            )
    report, rows = (
        replace(model.report.unjudged(), promise=None),
        corpus.size[0] * corpus.likely_scale,
    )
    has_outgrown = rows >= _OUTGROWN * (report.rows or 0) and not model.featuriser.is_rounded
    if has_outgrown and 1 < len(corpus.classes) <= FEW_LABELS:
        C = sampled_C(corpus, without_vocabulary(model.featuriser), plan, callbacks.progress)
        report = replace(report, C=C, tuned_rows=int(rows))
    start = partial(_going_on, model, plan.at(report.C), next(corpus.data.each(lambda part: part)))
    learnt = learn_in_one_pass(corpus, state := start(), report, callbacks.say)
    later = _judged_as_before(model, learnt) or judged_online(learnt, corpus, state, start)
    later = replace(later, schema=model.schema)
    if later.scorer.n_features > model.scorer.n_features and not plan.text_defaults:
        later = later.with_schema(feature_names=None)
    later = later if model.schema.scripts is None else with_scripts_of(corpus, later)
    return later, learnt.flaw or lost_skill(model, later)
