"""Choosing the weighting and C by trial fits, judged on held-out rows.

C is found by a warm-started walk along a grid. Very many rows are searched on a sample of them, and
very many classes on a sample of those.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.calibrate.held_out import HeldOut, Resources
from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset, in_memory
from fastlr.data.survey import power_of_two_share
from fastlr.data.vocabulary import Frequencies
from fastlr.featurise.featuriser import Featuriser
from fastlr.featurise.fitting import fit_factors, fit_sample, texts_of, uses_labels
from fastlr.kernels.simd import WIDTH
from fastlr.metrics.evidence import tally, typical_weight
from fastlr.model.decision import Decision
from fastlr.model.scorer import Scorer
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher
from fastlr.parts.part import Part
from fastlr.runtime.progress import stage
from fastlr.settings.options import Options
from fastlr.settings.plan import WORTHWHILE, Plan
from fastlr.training.callbacks import Progress
from fastlr.training.examples import Examples, compacted, prepared, stored
from fastlr.training.learner import learner_for
from fastlr.training.splits import Fold, row_sample, widened

GRID = tuple(float(f"{10 ** (k / 2):.3g}") for k in range(-8, 9))

_SAMPLED_WORK = 16e6  # nonzeros × blocks of classes
_LOOKED_AT = 500  # rows
_ENOUGH_MISTAKES = 200  # that a target allows; the bound then gives up a sixth of them
MOST_SCORES = 16_000_000  # of all held-out rows

Split = tuple[Examples, Fold]


@dataclass(frozen=True)
class Weighting:
    """A featuriser, and the counts that it weighs into examples."""

    featuriser: Featuriser
    counts: Examples
    unseen: Fold | None = None  # the rows that the final factors do not learn from
    is_alone: bool = False  # whether its final examples may take the whole budget

    def fitted(self, fold: Fold | None) -> Featuriser:
        counts, held_out = self.counts, fold.holds_out if fold else None
        with stage("weighing features"):
            frequencies = Frequencies(counts.data, len(counts.classes), held_out)
            return fit_factors(self.featuriser, frequencies)

    def examples(self, fitted: Featuriser, *, is_kept: bool = False) -> Examples:
        counts, data = self.counts, self.counts.data
        with stage("weighing features"):
            if fitted.weighs:
                threads = 1 if counts.is_cached else data.threads  # several parts are read at once
                counts = replace(counts, data=data.view(fitted.weigh_batch, threads))
            return compacted(stored(counts) if is_kept else counts)

    @cached_property
    def final(self) -> tuple[Featuriser, Examples]:
        """The featuriser with its factors for the model, and the weighted examples."""
        fitted = self.fitted(self.unseen)
        return fitted, self.examples(fitted, is_kept=self.is_alone)

    def without(self, fold: Fold) -> Examples:
        """Return all rows, weighted by factors that were learnt without the rows that `fold` holds
        out."""
        if self.unseen and (fold.start, fold.share) == (self.unseen.start, self.unseen.share):
            return self.final[1]
        fitted = self.fitted(fold)
        return self.final[1] if fitted is self.featuriser else self.examples(fitted)


@dataclass(frozen=True)
class Trial:
    """A fit at one C, and its scores on held-out rows."""

    C: float
    held_out: HeldOut | None = None  # None if no row was held out
    warm_start: object = None  # see `Learner.warm_start`

    @cached_property
    def loss(self) -> float:
        return np.inf if self.held_out is None else self.held_out.loss


def search(
    featurisers: Sequence[Featuriser],
    counts: Examples,
    plan: Plan,
    progress: Progress,
    known_C: float | None = None,
) -> tuple[Weighting, Trial]:
    """Choose among the featurisers, and choose C if it is "auto". Return the best and its trial.

    `known_C` is the best one for the first weighting, if tuning has found that already.
    """
    C = plan.options.C if known_C is None or len(featurisers) > 1 else known_C
    options = plan.options_at(C, counts.outputs)
    is_open = options.C == "auto" or len(featurisers) > 1
    if not (is_open or plan.text_defaults or plan.target):
        return Weighting(featurisers[0], counts), Trial(float(options.C))
    learner = learner_for(options)
    calibrates = plan.text_defaults or learner.needs_calibration
    stores = plan.text_defaults and not (options.is_tree or options.l1)  # those copy the rows

    def attempt(
        featuriser: Featuriser, rows: Examples, options: Options
    ) -> tuple[Weighting, Trial]:
        folds = learner.folds(rows, options)
        leans = (
            any(text.scarcity for text in texts_of(featuriser)) or learner.leans_on_rare_features
        )
        by_fold = uses_labels(featuriser) or leans
        # So few of very many rows are held out that the model can keep the factors of its trial.
        keeps = uses_labels(featuriser) and rows is not sample and len(folds) == 1
        is_alone = stores and rows is not sample
        weighting = Weighting(featuriser, rows, folds[0] if keeps else None, is_alone)
        splits = [(weighting.without(x) if by_fold else weighting.final[1], x) for x in folds]
        trial = _best_trial(splits, options, calibrates, progress)
        # A matrix starts afresh, so that C="auto" gives the very weights of the C that it finds.
        can_go_on = plan.text_defaults and (keeps or not by_fold)
        return weighting, trial if can_go_on else replace(trial, warm_start=None)

    with stage("drawing a sample"):
        sample = row_sample(counts) if is_open else counts
    attempts = (attempt(featuriser, sample, options) for featuriser in featurisers)
    best, trial = min(attempts, key=lambda pair: pair[1].loss)
    if sample is counts:
        return replace(best, is_alone=True) if stores and counts.is_cached else best, trial
    if not calibrates:
        return Weighting(best.featuriser, counts), trial
    # A fit of a sample is less sure than one of all rows, so its calibration would not carry over.
    C, more = trial.C, counts.totals.rows / sample.totals.rows
    has_rare_features = counts.n_features > counts.totals.rows / 2
    if options.C == "auto" and has_rare_features and _C_falls(counts.outputs, options):
        C = _for_more_rows(C, more, learner.first_C / best.final[1].summary.mean_norm)
    featuriser, options = best.featuriser, replace(options, C=C)
    del best, trial
    return attempt(featuriser, counts, options)


def _C_falls(outputs: int, options: Options) -> bool:
    """Return whether the best C falls as rows are added. Each of many classes stays short of
    rows."""
    return options.is_online or (outputs <= WIDTH and not options.is_tree)


def _for_more_rows(C: float, more: float, usual: float) -> float:
    """Return the C for `more` times the rows that chose this one. A weak prior wins on few rows by
    learning rare features at once, and more rows feel its noise."""
    return min(C, float(f"{max(C / more**0.5, usual):.3g}"))


def folds_for(plan: Plan, counts: Examples, options: Options) -> list[Fold]:
    """Return the learner's folds or, where their rows are too few to show the plan's target, more.

    The numbers of rows decide, before any is scored: a second look would double the risk.
    """
    kind = learner_for(options)
    return widened(
        kind.folds(counts, options), share_to_show(plan, counts, kind.held_out.most_places)
    )


def share_to_show(plan: Plan, corpus: Corpus, most_places: float = np.inf) -> float:
    """Return the share of all rows that the plan's target asks to hold out. `corpus` may be a
    sample."""
    if plan.target is None:
        return 0
    rows, number = corpus.size[0], None
    if plan.positive is not None:
        number = Matcher(corpus.classes.tolist()).place(plan.positive)
    wanted, sums = corpus.data.bare.total(_rows_of_class, number)
    # A mistake that weighs as much as ten rows needs ten times the rows to show.
    heaviest = typical_weight(sums[:, 0] if plan.target.measure == "recall" else sums)
    wanted = min(wanted, sums[0, 0] / (heaviest or 1))
    needed = _ENOUGH_MISTAKES / (1 - plan.target.share)
    most = MOST_SCORES / min(corpus.outputs, most_places) / rows
    return min(min(needed / max(wanted, 1), most) / corpus.scale, 1.0)


def _rows_of_class(part: Part, number: int | None) -> tuple[int, np.ndarray]:
    """Count the rows of a class, or all; and `tally` their weights beside the others'."""
    has_it = np.ones(len(part), bool) if number is None else part.known_labels.ids == number
    return int(has_it.sum()), tally(has_it, part.row_weights)


def refit_on_folds(
    weighting: Weighting, folds: Sequence[Fold], options: Options, progress: Progress
) -> HeldOut | None:
    """Fit each fold as closely as the final model, and return the held-out scores.

    More rows at the same C make a model surer, by more than they make it right. So each fold's C
    makes up for the rows that it lacks.
    """
    found: list[HeldOut] = []
    for fold in folds:
        path = _Path(weighting.without(fold), fold, options, calibrates=False)
        more = path.examples.summary.total_weight / path.learner.examples.summary.total_weight
        found += path.judge(
            path.learner.refit(replace(options, C=float(options.C) * more), progress)
        )
    return HeldOut.concatenate(found) if found else None


class SampleLoss:
    """The held-out loss of a sample under one set of features after another.

    The first call settles the folds and C, so that the later ones differ in their features alone.
    """

    def __init__(self, corpus: Corpus, plan: Plan, progress: Progress) -> None:
        self._corpus, self._plan, self._progress = corpus, plan, progress
        self.C, self.folds = plan.options.C, list[Fold]()
        self.C_of_all_rows: float | None = None  # if the sample is all, and the first features won
        self._first = np.inf

    def __call__(self, batch: Batch) -> float:
        corpus = self._corpus
        options = replace(self._plan.options_at(self.C, corpus.outputs), n_trees=1)
        data = in_memory([batch], corpus.data.threads).mixed()
        examples = Examples(
            data, corpus.classes, corpus.multilabel, batch.n_features, batch.values.dtype
        )
        examples = compacted(prepared(examples, options))
        self.folds = self.folds or learner_for(options).folds(examples, options)
        splits = [(examples, fold) for fold in self.folds]
        trial = _best_trial(splits, options, self._plan.text_defaults, self._progress)
        self.C = trial.C
        if self._first == np.inf:
            self._first = trial.loss
            self.C_of_all_rows = trial.C if len(batch) == corpus.size[0] * corpus.scale else None
        elif trial.loss < self._first * (1 - WORTHWHILE):
            self.C_of_all_rows = None
        return trial.loss


def sampled_C(corpus: Corpus, featuriser: Featuriser, plan: Plan, progress: Progress) -> float:
    """Choose C for all rows on a sample of them."""
    if plan.options.C != "auto":
        return float(plan.options.C)
    some = corpus.sample.run(0, _LOOKED_AT)
    some = featuriser.count_noting(some)[0] if featuriser.makes_features else some
    work = corpus.size[0] * some.nonzeros / len(some) * -(-corpus.outputs // WIDTH)
    share = power_of_two_share(corpus.sample_share, _SAMPLED_WORK / max(work, 1))
    sample = corpus.keyed_sample(featuriser.keyed, share)
    sample = sample if len(sample) else corpus.sample
    batch = fit_sample(featuriser, sample, corpus.data.threads)[1]
    labels, norm = batch.known_labels, np.square(batch.values, dtype=float).sum() / len(batch)
    usual = learner_for(plan.options).first_C / (norm or 1)
    if len(np.unique(labels.ids[batch.row_weights[labels.rows] > 0])) < 2:
        return usual
    (loss := SampleLoss(corpus, plan, progress))(batch)
    rows, trained = corpus.size[0] * corpus.likely_scale, len(batch) * (1 - loss.folds[0].share)
    falls = rows > len(batch) and _C_falls(corpus.outputs, plan.options)
    return _for_more_rows(float(loss.C), rows / trained if falls else 1, usual)


def held_out_rows(batch: Batch, fold: Fold, multilabel: bool) -> Batch:
    """Return the rows that judge a fold. Single-label rows whose class was not sampled are left
    out."""
    held = fold.holds_out(batch) & (batch.row_weights > 0)
    held &= multilabel | (batch.known_labels.per_row > 0)
    return replace(batch if held.all() else batch.take(held), sample_weight=batch.row_weights[held])


def _judged(
    batch: Batch, fold: Fold, kind: type[HeldOut], scorer: Scorer, decision: Decision, *more: Any
) -> HeldOut | None:
    key = fold.start, fold.share
    held = batch.remember("held out", key, lambda: held_out_rows(batch, fold, decision.multilabel))
    return kind.of(held, scorer, decision, *more) if len(held) else None


class _Path:
    """The regularisation path of one fold: its trials at one C after another."""

    def __init__(
        self,
        examples: Examples,
        fold: Fold,
        options: Options,
        calibrates: bool,
        decision: Decision | None = None,
    ) -> None:
        """Start a path. `decision` is that of all classes, if `examples` have only some."""
        self.examples, self._fold, self._calibrates = examples, fold, calibrates
        self.learner = learner_for(options)(fold.side(examples, held=False), options)
        self._decision = decision or self.learner.decision(examples, options)

    def on_fewer_classes(self, options: Options) -> "_Path | None":
        split = self.learner.fewer_classes(self.examples, self._fold, options)
        return split and _Path(*split, options, self._calibrates, self._decision)

    @cached_property
    def _judges(self) -> Dataset[Batch]:
        """The examples or, from a cache, only the held-out ones."""
        data = self.examples.data
        with stage("scoring held-out rows"):
            return data.where(self._fold.holds_out).mixed() if self.examples.is_cached else data

    def judge(self, scorer: Scorer) -> list[HeldOut]:
        data = self._judges
        resources = Resources(data.threads, data.memory)
        arguments = self.learner.held_out, scorer, self._decision, self._calibrates, resources
        return list(filter(None, data.each(_judged, self._fold, *arguments)))


def _trial(paths: Sequence[_Path], options: Options, progress: Progress) -> Trial:
    found = [x for path in paths for x in path.judge(path.learner.trial(options, progress))]
    if not found:
        return Trial(float(options.C))
    return Trial(float(options.C), HeldOut.concatenate(found), paths[0].learner.warm_start())


def _best_trial(
    splits: Iterable[Split], options: Options, calibrates: bool, progress: Progress
) -> Trial:
    """Return the trial of the best C, or of `options.C` if that is a number."""
    paths = [_Path(examples, fold, options, calibrates) for examples, fold in splits]
    if options.C == "auto" and (small := paths[0].on_fewer_classes(options)) is not None:
        lighter = replace(options, n_trees=1, max_weights=None)
        options = replace(options, C=_along_the_grid([small], lighter, progress).C)
        del small
    return (_along_the_grid if options.C == "auto" else _trial)(paths, options, progress)


def _along_the_grid(paths: Sequence[_Path], options: Options, progress: Progress) -> Trial:
    def trial(C: float) -> Trial:
        return _trial(paths, replace(options, C=C), progress)

    learner, whole = paths[0].learner, paths[0].examples.summary
    scale = learner.examples.summary.mean_norm * whole.total_weight / max(whole.rows, 1)
    scale = np.clip(scale / learner.first_C, 0.01, 100)
    first = int(np.abs(np.log(np.array(GRID) * scale)).argmin())
    start = trial(GRID[first])
    if start.held_out is None:
        return start
    best, least = _walk(start, GRID[first + 1 :], trial)
    if least is start:  # otherwise the loss falls toward larger C, so no smaller one is better
        for path in paths:
            path.learner.forget_trials()
        best, least = _walk(start, GRID[first - 1 :: -1], trial)
    return least if options.is_online else best  # one pass costs the same at any C


def _walk(
    best: Trial, grid: Sequence[float], trial: Callable[[float], Trial]
) -> tuple[Trial, Trial]:
    """Try each C while the gain is worthwhile. Return the last such trial, and that of the least
    loss."""
    for C in grid:
        latest = trial(C)
        if not latest.loss < best.loss * (1 - WORTHWHILE):
            return best, latest if latest.loss < best.loss else best
        best = latest
    return best, best
