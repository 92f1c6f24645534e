"""The one way from labelled rows to a model, for every input, size and learner.

A sample decides the columns' kinds, the features, and flat or tree. Small data is its own sample:
it is counted, and held-out rows choose the weighting and C. Large data takes its features and C
from the sample too, and is then read once, to be stored or to be learnt by the online solver.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.survey import drawn
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurisers.featuriser import UNNAMED, Featuriser, Say
from fastlr.model.familiarity import script_counts, with_scripts
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import positive_number
from fastlr.parts.part import Part
from fastlr.readers.formats.svmlight import to_features
from fastlr.runtime.memory import give_back_freed
from fastlr.runtime.progress import stage
from fastlr.spec.plan import Plan
from fastlr.spec.report import TrainingReport
from fastlr.training.abstention import judged, with_earlier_threshold, with_estimate
from fastlr.training.calibration import Room
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples, prepared
from fastlr.training.large import fit_large, frozen, sample_will_do
from fastlr.training.learners.learner import FEW_LABELS, flat_or_tree, learner_for
from fastlr.training.online import held_out_on_folds, learn_online
from fastlr.training.online_state import OnlineState
from fastlr.training.search import (
    SampleLoss,
    folds_for,
    refit_on_folds,
    sampled_C,
    search,
    share_to_show,
)
from fastlr.training.shrinking import Fits, Fitted, shrunk
from fastlr.training.splits import with_keys, with_whole_chains
from fastlr.training.updating import grades_learnt_before, learnt_before, lost_skill, quality_on

_NAMES = 20_000
_SMALL_UPDATE, _ROWS_TO_JUDGE = 0.02, 10_000  # the first is a share of the earlier rows
_OUTGROWN = 4  # an update with so many times the earlier rows chooses C again
_FEW_TO_TUNE, _USUAL_ONLINE_C = 1000, 30.0  # rows; for rows of length 1, with no calibration
_ROWS_TO_RECOGNISE, _MOST_FLATTERY = 4000, 0.04  # the second is of the accuracy
_MUCH_MORE = 1.25  # held-out rows, for which more passes are made


def train(
    corpus: Corpus,
    featuriser: Featuriser,
    plan: Plan,
    callbacks: Callbacks,
    earlier: Model | None = None,
) -> Model:
    """Train a model with `featuriser`, which has learnt nothing yet. `earlier` is a warm start."""
    model = _train(corpus, featuriser, plan, callbacks, earlier)
    return model if plan.is_for_a_fold else model.with_encoder(cache=None)


def _train(
    corpus: Corpus, featuriser: Featuriser, plan: Plan, callbacks: Callbacks, earlier: Model | None
) -> Model:
    say, progress = callbacks.say, callbacks.progress
    plan = plan.with_text_defaults() if featuriser.makes_features else plan
    if plan.options.is_online and callbacks.checkpoint:
        raise InputError(
            "solver 'online' has no checkpoint, as it has no epochs; the other solvers have one, "
            "and fastlr update goes on from a model"
        )

    if corpus.grade_range is not None:
        plan.check_graded()

    corpus, plan = _sampled(corpus, featuriser, plan)
    if plan.positive is not None and not plan.is_partial:  # a stream must not fail at its end
        setting = plan.setting("--positive", "positive")
        positive_number(
            corpus.classes.tolist(), plan.positive, setting, multilabel=corpus.multilabel
        )

    with stage("choosing features"):
        featuriser = featuriser.decide(corpus, plan, say)
        plan = flat_or_tree(corpus, featuriser, plan, say)
    featuriser = featuriser.tune(corpus, plan, loss := SampleLoss(corpus, plan, progress), say)
    fixed = frozen(corpus, featuriser, plan) if corpus.is_large_sample else None

    if plan.options.is_online:
        C = loss.C_of_all_rows or sampled_C(corpus, featuriser, plan, progress)
        start = partial(OnlineState.new, corpus, fixed or featuriser, plan.at(C))
        model, flaw = _online(corpus, start, TrainingReport(plan.options), say)
        model = model.with_report(tuned_rows=model.report.rows)
        warn_of({flaw: bool(flaw)})
    elif fixed is not None:
        C = sampled_C(corpus, featuriser, plan, progress)
        model = with_names(fit_large(corpus, fixed, C, plan, callbacks), corpus, plan)
    else:
        model = _on_counts(corpus.all_rows(), featuriser, plan, callbacks, earlier, loss)
    return with_scripts_of(corpus, model).with_report(given_recipe=plan.recipe is not None)


def with_scripts_of(corpus: Corpus, model: Model) -> Model:
    if not model.featuriser.text_columns:
        return model
    columns = model.featuriser.text_columns
    return with_scripts(model, corpus.data.total(script_counts, columns)[0])


def _sampled(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> tuple[Corpus, Plan]:
    """Return a sample of large data and the rest, if that is enough to decide by; or all rows."""
    options, has_texts = plan.options, featuriser.text_columns or featuriser.kinds
    if options.shuffle and (options.is_online or has_texts):
        corpus = corpus.sampled(options.random_state, is_online=options.is_online)
    if not (options.is_online or corpus.scale == 1 or sample_will_do(corpus, featuriser, plan)):
        return corpus.all_rows(), plan
    return with_whole_chains(corpus, featuriser.keyed, plan) if has_texts else (corpus, plan)


def _on_counts(
    corpus: Corpus,
    featuriser: Featuriser,
    plan: Plan,
    callbacks: Callbacks,
    earlier: Model | None,
    loss: SampleLoss,
) -> Model:
    """Train with a vocabulary from all rows."""
    progress = callbacks.progress
    with stage("finding copies"):
        keyed, plan = with_keys(corpus, featuriser.keyed, plan, callbacks.say)

    # Featurise all rows, and choose their weighting and C.
    with stage("counting features"):
        featuriser, counts = _count(keyed, featuriser, plan, earlier)
    weightings = featuriser.weightings(plan, binary=corpus.binary)
    weighting, trial = search(weightings, counts, plan, progress, loss.C_of_all_rows)
    featuriser, examples = weighting.final
    _release(plan)

    # Fit.
    plan = plan.for_weights(examples.n_features, examples.outputs)
    options = plan.options_at(trial.C, examples.outputs)
    learner = learner_for(options)(examples, options)
    scorer, report = learner.fit(
        options, callbacks, earlier.scorer if earlier else trial.warm_start
    )
    report = replace(report, options=plan.options, rows=counts.totals.rows, C=trial.C)
    report = replace(report, class_totals=counts.class_totals)
    model = Model(
        scorer, corpus.classes, learner.decision(examples, options), featuriser, report=report
    )

    if plan.max_size:
        fits = Fits(weighting, options, progress)
        folds, room = (
            fits.on_folds(model, folds_for(plan, counts, options)),
            Room(counts.data.threads, counts.data.memory),
        )
        return _shrunk(fits.of(model, examples), folds, room, corpus, plan)

    # Calibrate, and estimate how good it is.
    held_out = trial.held_out
    model = held_out.calibrate(model) if held_out and plan.is_judged else model
    if plan.target is not None:
        held_out = refit_on_folds(weighting, folds_for(plan, counts, options), options, progress)
    del counts, weighting, examples, learner  # naming needs the room
    return with_estimate(with_names(model, corpus, plan), held_out, plan)


def _shrunk(
    whole: Fitted, folds: Iterator[Fitted], room: Room, corpus: Corpus, plan: Plan
) -> Model:
    return shrunk(
        whole, folds, plan, room, lambda model, most: with_names(model, corpus, plan, most)
    )


def without_early_choices(model: Model) -> Model:
    """Drop the C and the calibration that a few first rows chose, once the model has outgrown them.
    Its rows are gone, so they cannot be chosen again."""
    report, options = model.report, model.report.options
    tuned, is_open = report.tuned_rows or _FEW_TO_TUNE, options and options.C == "auto"
    if not (is_open and model.featuriser.makes_features) or tuned >= _FEW_TO_TUNE:
        return model
    if (report.rows or 0) < 2 * tuned:
        return model
    decision = model.decision if report.is_judged else model.decision.uncalibrated
    return replace(model, decision=decision).with_report(C=_USUAL_ONLINE_C, tuned_rows=None)


def _going_on(model: Model, plan: Plan, first_rows: Part) -> OnlineState:
    state = OnlineState.of(model, plan)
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


def update(model: Model, corpus: Corpus, plan: Plan, callbacks: Callbacks) -> tuple[Model, str]:
    """Go on from an online model. Its settings stay, and it is calibrated and judged anew. Also
    returns how the result is worse than `model`, if it is."""
    model = without_early_choices(model)
    plan = plan.with_text_defaults() if model.featuriser.makes_features else plan
    corpus, plan = _sampled(corpus, model.featuriser, with_earlier_threshold(plan, model))
    if model.report.is_judged and (repeats := _repeats_earlier_rows(model, corpus)):
        plan = replace(plan, is_judged=False)
        warn_of(
            {f"{repeats}, so there is no held-out estimate, and no promise": not plan.is_partial}
        )
    report, rows = (
        replace(model.report.unjudged(), promise=None),
        corpus.size[0] * corpus.likely_scale,
    )
    has_outgrown = rows >= _OUTGROWN * (report.rows or 0) and not model.featuriser.is_rounded
    if has_outgrown and 1 < len(corpus.classes) <= FEW_LABELS:
        C = sampled_C(corpus, model.featuriser.without_vocabulary(), plan, callbacks.progress)
        report = replace(report, C=C, tuned_rows=int(rows))
    start = partial(_going_on, model, plan.at(report.C), next(corpus.data.each(lambda part: part)))
    later, flaw = _online(corpus, start, report, callbacks.say, model)
    later = replace(later, schema=model.schema)
    if later.scorer.n_features > model.scorer.n_features and not plan.text_defaults:
        later = later.with_schema(feature_names=None)
    later = later if model.schema.scripts is None else with_scripts_of(corpus, later)
    return later, flaw or lost_skill(model, later)


def _online(
    corpus: Corpus,
    start: Callable[[], OnlineState],
    report: TrainingReport,
    say: Say,
    earlier: Model | None = None,
) -> tuple[Model, str]:
    """Learn the rows in one pass, and then calibrate and estimate. Also returns any flaw."""
    state = start()
    _release(state.plan)
    with stage("learning"):
        model, held_out, unseen, flaw = learn_online(corpus, state, report, say)
    plan = state.plan
    if plan.max_size:
        folds = iter([_with_curvatures(*unseen)] if unseen else [])
        return _shrunk(_with_curvatures(model), folds, Room(state.threads, 0), corpus, plan), flaw
    model = with_names(model, corpus, plan)
    model = replace(model, state={}) if plan.options.max_weights else model
    if earlier is not None and len(model.classes) == len(earlier.classes):
        as_before = replace(model, decision=earlier.decision)
        promise = earlier.report.promise
        if _is_small_update(earlier, model):
            return as_before.with_estimate_of(earlier), flaw
        if held_out is None:  # the threshold stays, but no rows back it
            return as_before.with_report(promise=promise and replace(promise, best=0.0)), flaw
    share = share_to_show(plan, corpus) if corpus.scale < np.inf else 0  # a pipe comes only once
    if (
        held_out
        and share
        and share * corpus.size[0] * corpus.scale > _MUCH_MORE * len(held_out.keys)
    ):
        with stage("holding out more rows"), warnings.catch_warnings(action="ignore"):
            held_out = held_out_on_folds(corpus, state, start, share)
    return judged(model, held_out, plan), flaw


def _is_small_update(earlier: Model, later: Model) -> bool:
    """Whether the new rows are too few to change the model much, or to judge it better."""
    known = earlier.report.rows or 0
    return (later.report.rows or 0) - known < min(_SMALL_UPDATE * known, _ROWS_TO_JUDGE)


def _with_curvatures(model: Model, held_out: Batch | None = None) -> Fitted:
    """An online model has its own curvatures, and cannot be fitted again."""
    return Fitted(replace(model, state={}), model.state["curvatures"].ravel(), held_out)


def _count(
    corpus: Corpus, featuriser: Featuriser, plan: Plan, earlier: Model | None
) -> tuple[Featuriser, Examples]:
    """Learn the vocabulary, and turn all rows into counts of it."""
    notes: Counter[str] = Counter()
    _release(plan)
    featuriser, data = featuriser.fit_count(corpus.data, notes)
    warn_of(notes)
    _release(plan)
    data = data.mixed()
    _release(plan)
    counts = Examples.of(corpus, data, featuriser)
    counts = replace(counts, needed=earlier.flat.used_features()) if earlier else counts
    if featuriser.text_columns and not any(data.each(_has_features)):
        message = "no text has a feature, so the model only knows how common each class is"
        warnings.warn(f"{message}: is the text column empty?", DataWarning, stacklevel=2)
    return featuriser, prepared(counts, plan.options)


def _has_features(batch: Batch) -> bool:
    return batch.nonzeros > 0


def _release(plan: Plan) -> None:
    if plan.text_defaults:  # a matrix leaves nothing behind, and a small fit would feel the call
        give_back_freed()


def with_names(model: Model, corpus: Corpus, plan: Plan, most: int = _NAMES) -> Model:
    """Add the names of the strongest features, which hashing has lost: at `most` so many for each
    class."""
    if plan.is_for_a_fold or not plan.text_defaults:
        return model
    count = max(_NAMES // len(model.classes), model.scorer.names_a_class)
    ranked = model.strongest(min(count, most))
    features = np.unique(np.concatenate([terms.features for terms in ranked]))
    names = {k: model.names.get(k, UNNAMED) for k in features.tolist()}
    features = features[[name == UNNAMED for name in names.values()]] if names else features
    with stage("naming features"):
        found = model.featuriser.names(corpus.data, features, model.report.rows or 0)
    return replace(model, names=names | dict(zip(features.tolist(), found, strict=True)))
