"""The one way from labelled rows to a model, for every input, size and learner.

A sample decides the columns' kinds, the features, and flat or tree. Small data is its own sample:
it is counted, and held-out rows choose the weighting and C. Large data takes its features and C
from the sample too, and is then read once, to be stored or to be learnt by the online solver.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurisers.featuriser import UNNAMED, Featuriser, Say
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import positive_number
from fastlr.runtime.memory import give_back_freed
from fastlr.runtime.progress import stage
from fastlr.spec.plan import Plan
from fastlr.spec.report import TrainingReport
from fastlr.training.abstention import with_estimate
from fastlr.training.calibration import Room
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples, prepared
from fastlr.training.large import fit_large, frozen, sample_will_do
from fastlr.training.learners.learner import flat_or_tree, learner_for
from fastlr.training.online import learn_online
from fastlr.training.online_state import OnlineState
from fastlr.training.search import SampleLoss, folds_for, refit_on_folds, sampled_C, search
from fastlr.training.shrinking import Fits, Fitted, shrunk
from fastlr.training.splits import Grouped, grouped

_NAMES = 20_000
_SMALL_UPDATE, _ROWS_TO_JUDGE = 0.02, 10_000  # the first is a share of the earlier rows
_OUTGROWN = 4  # an update with so many times the earlier rows chooses C again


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

    corpus = _sampled(corpus, featuriser, plan)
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
        state = OnlineState.new(corpus, fixed or featuriser, plan.at(C))
        model = _online(corpus, state, TrainingReport(plan.options), say)
    elif fixed is not None:
        C = sampled_C(corpus, featuriser, plan, progress)
        model, held_out = fit_large(corpus, fixed, C, plan, callbacks)
        model = held_out.calibrate(model) if held_out else model
        model = with_estimate(with_names(model, corpus, plan), held_out, plan)
    else:
        model = _on_counts(corpus.all_rows(), featuriser, plan, callbacks, earlier, loss)
    return model.with_report(given_recipe=plan.recipe is not None)


def _sampled(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> Corpus:
    """Return a sample of large data and the rest, if that is enough to decide by; or all rows."""
    options = plan.options
    if options.shuffle and (options.is_online or featuriser.text_columns or featuriser.kinds):
        corpus = corpus.sampled(options.random_state, is_online=options.is_online)
    if options.is_online or corpus.scale == 1 or sample_will_do(corpus, featuriser, plan):
        return corpus
    return corpus.all_rows()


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
        copies = Grouped(corpus.data)
        if plan.holds_rows_out:
            copies = grouped(corpus, featuriser.keyed, thorough=plan.target is not None)
            copies.report(callbacks.say)

    # Featurise all rows, and choose their weighting and C.
    with stage("counting features"):
        featuriser, counts = _count(replace(corpus, data=copies.data), featuriser, plan, earlier)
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
    model = held_out.calibrate(model) if held_out else model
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


def update(model: Model, corpus: Corpus, plan: Plan, callbacks: Callbacks) -> Model:
    """Go on from an online model. Its settings stay, and it is calibrated and judged anew."""
    plan = plan.with_text_defaults() if model.featuriser.makes_features else plan
    state = OnlineState.of(model, plan.at(model.report.C))
    if plan.options.shuffle:
        corpus = corpus.sampled(plan.options.random_state, is_online=True)
    state.adapt(next(corpus.data.each(lambda part: part)))
    report, rows = model.report, corpus.size[0] * corpus.likely_scale
    if rows >= _OUTGROWN * (report.rows or 0) and len(corpus.classes) > 1 and state.grows:
        state.plan = plan.at(sampled_C(corpus, state.featuriser, plan, callbacks.progress))
    report = replace(report, held_out=None, promise=None)
    later = replace(_online(corpus, state, report, callbacks.say, model), schema=model.schema)
    is_wider = later.scorer.n_features > model.scorer.n_features and not plan.text_defaults
    return later.with_schema(feature_names=None) if is_wider else later


def _online(
    corpus: Corpus,
    state: OnlineState,
    report: TrainingReport,
    say: Say,
    earlier: Model | None = None,
) -> Model:
    """Learn the rows in one pass, and then calibrate and estimate."""
    plan = state.plan
    _release(plan)
    with stage("learning"):
        model, held_out, unseen = learn_online(corpus, state, report, say)
    if plan.max_size:
        folds = iter([_with_curvatures(*unseen)] if unseen else [])
        return _shrunk(_with_curvatures(model), folds, Room(state.threads, 0), corpus, plan)
    model = with_names(model, corpus, plan)
    model = replace(model, state={}) if plan.options.max_weights else model
    if earlier is not None and _is_small_update(earlier, model):
        model = replace(model, decision=earlier.decision)
        return model.with_report(held_out=earlier.report.held_out, promise=earlier.report.promise)
    return with_estimate(held_out.calibrate(model) if held_out else model, held_out, plan)


def _is_small_update(earlier: Model, later: Model) -> bool:
    """Whether the new rows are too few to change the model much, or to judge it better."""
    known = earlier.report.rows or 0
    is_small = (later.report.rows or 0) - known < min(_SMALL_UPDATE * known, _ROWS_TO_JUDGE)
    return is_small and len(later.classes) == len(earlier.classes)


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
        found = model.featuriser.names(corpus.data, features)
    return replace(model, names=names | dict(zip(features.tolist(), found, strict=True)))
