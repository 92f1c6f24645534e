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

from fastlr.calibrate.held_out import Resources
from fastlr.calibrate.thresholds import judged, with_estimate
from fastlr.choose.features import decided, tuned
from fastlr.choose.text import weightings
from fastlr.data.corpus import Corpus
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurise.featuriser import UNNAMED, Featuriser, Say
from fastlr.featurise.fitting import fit_count
from fastlr.model.familiarity import script_counts, with_scripts
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.online.learning import Learnt, held_out_on_folds, learn_online
from fastlr.online.state import OnlineState, new_state
from fastlr.parts.batch import Batch
from fastlr.parts.labels import positive_number
from fastlr.runtime.memory import give_back_freed
from fastlr.runtime.progress import stage
from fastlr.settings.plan import Plan
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples, prepared
from fastlr.training.large import can_show_target, fit_large, needs_all_rows, with_buckets
from fastlr.training.learner import flat_or_tree, learner_for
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

_NAMES = 20_000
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

    corpus, plan = sample_or_all(corpus, featuriser, plan)
    if plan.positive is not None and not plan.is_partial:  # a stream must not fail at its end
        setting = plan.setting("--positive", "positive")
        positive_number(
            corpus.classes.tolist(), plan.positive, setting, multilabel=corpus.multilabel
        )

    with stage("choosing features"):
        featuriser = decided(featuriser, corpus, plan, say)
        plan = flat_or_tree(corpus, featuriser, plan, say)
    featuriser = tuned(featuriser, corpus, plan, loss := SampleLoss(corpus, plan, progress), say)
    fixed = with_buckets(corpus, featuriser, plan) if corpus.is_large_sample else None

    if plan.options.is_online:
        C = loss.C_of_all_rows or sampled_C(corpus, featuriser, plan, progress)
        start = partial(new_state, corpus, fixed or featuriser, plan.at(C))
        learnt = learn_in_one_pass(corpus, state := start(), TrainingReport(plan.options), say)
        model = judged_online(learnt, corpus, state, start)
        model = model.with_report(tuned_rows=model.report.rows)
        warn_of({learnt.flaw: bool(learnt.flaw)})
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


def sample_or_all(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> tuple[Corpus, Plan]:
    """Return a sample of large data and the rest, if that is enough to decide by; or all rows."""
    options, has_texts = plan.options, featuriser.text_columns or featuriser.kinds
    if not options.is_online and needs_all_rows(corpus, featuriser, plan):
        return corpus.all_rows(), plan
    if options.shuffle and (options.is_online or has_texts):
        corpus = corpus.sampled(options.random_state, is_online=options.is_online)
    if not (options.is_online or corpus.scale == 1 or can_show_target(corpus, plan)):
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
    with stage("finding duplicates"):
        keyed, plan = with_keys(corpus, featuriser.keyed, plan, callbacks.say)

    # Featurise all rows, and choose their weighting and C.
    with stage("counting features"):
        featuriser, counts = _count(keyed, featuriser, plan, earlier)
    choices = weightings(featuriser, plan, binary=corpus.binary)
    weighting, trial = search(choices, counts, plan, progress, loss.C_of_all_rows)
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
        folds, resources = (
            fits.on_folds(model, folds_for(plan, counts, options)),
            Resources(counts.data.threads, counts.data.memory),
        )
        return _shrunk(fits.of(model, examples), folds, resources, corpus, plan)

    # Calibrate, and estimate how good it is.
    held_out = trial.held_out
    model = held_out.calibrate(model) if held_out and plan.is_judged else model
    if plan.target is not None:
        held_out = refit_on_folds(weighting, folds_for(plan, counts, options), options, progress)
    del counts, weighting, examples, learner  # naming needs the room
    return with_estimate(with_names(model, corpus, plan), held_out, plan)


def _shrunk(
    whole: Fitted, folds: Iterator[Fitted], resources: Resources, corpus: Corpus, plan: Plan
) -> Model:
    return shrunk(
        whole, folds, plan, resources, lambda model, most: with_names(model, corpus, plan, most)
    )


def learn_in_one_pass(
    corpus: Corpus, state: OnlineState, report: TrainingReport, say: Say
) -> Learnt:
    """Learn the rows online, and name the features. Under `max_size`, shrink and judge too."""
    _release(state.plan)
    with stage("learning"):
        learnt = learn_online(corpus, state, report, say)
    model, plan = learnt.model, state.plan
    if plan.max_size:
        folds = iter([_with_curvatures(*learnt.unseen)] if learnt.unseen else [])
        model = _shrunk(_with_curvatures(model), folds, Resources(state.threads, 0), corpus, plan)
        return learnt._replace(model=model)
    model = with_names(model, corpus, plan)
    return learnt._replace(model=replace(model, state={}) if plan.options.max_weights else model)


def judged_online(
    learnt: Learnt, corpus: Corpus, state: OnlineState, start: Callable[[], OnlineState]
) -> Model:
    """Calibrate and estimate. Where a target needs more held-out rows, make more passes."""
    model, held_out, plan = learnt.model, learnt.held_out, state.plan
    if plan.max_size:
        return model
    share = share_to_show(plan, corpus) if corpus.scale < np.inf else 0  # a pipe comes only once
    wanted = share and share * corpus.size[0] * corpus.scale
    if held_out and wanted > _MUCH_MORE * len(held_out.keys):
        with stage("holding out more rows"), warnings.catch_warnings(action="ignore"):
            held_out = held_out_on_folds(corpus, state, start, share)
    return judged(model, held_out, plan)


def _with_curvatures(model: Model, held_out: Batch | None = None) -> Fitted:
    """Prepare an online model for shrinking. It has its own curvatures, and cannot be fitted
    again."""
    return Fitted(replace(model, state={}), model.state["curvatures"].ravel(), held_out)


def _count(
    corpus: Corpus, featuriser: Featuriser, plan: Plan, earlier: Model | None
) -> tuple[Featuriser, Examples]:
    """Learn the vocabulary, and turn all rows into counts of it."""
    notes: Counter[str] = Counter()
    _release(plan)
    featuriser, data = fit_count(featuriser, corpus.data, notes)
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
        spellings = model.featuriser.spellings(corpus.data, features)
    found = (spelling.name(model.report.rows or 0) for spelling in spellings)
    return replace(model, names=names | dict(zip(features.tolist(), found, strict=True)))
