"""The best model whose file fits a size.

A weight's saliency is w² times the curvature of the loss along it (LeCun et al. 1990). The features
with the most saliency are kept and fitted again. Of their weights, the most salient are kept, and
rounded so that they compress. Held-out rows choose how many weights there are for each feature, how
far they are rounded, and C. The file's real size decides how many features that leaves.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastlr.calibrate.held_out import HeldOut, Resources
from fastlr.calibrate.thresholds import judged, without_class_weights
from fastlr.data.vocabulary import Subset, feature_sizes
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Featuriser
from fastlr.featurise.fitting import with_only
from fastlr.kernels.arrays import rounded_to_bits
from fastlr.model import storage
from fastlr.model.report import Budget
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.runtime.progress import stage
from fastlr.settings.checks import size_in_words
from fastlr.settings.options import Options
from fastlr.settings.plan import Plan
from fastlr.training.callbacks import Callbacks, Progress
from fastlr.training.examples import Examples, restricted
from fastlr.training.learner import learner_for
from fastlr.training.search import Weighting, held_out_rows
from fastlr.training.splits import Fold

_FOR_NAMES, _BYTES_A_NAME = 0.02, 7  # the first is a share of the size
_SLACK = 100  # bytes, for what a caller adds to the report
_CLOSE, _CLOSE_FOR_A_TRIAL, _MOST_GUESSES = 0.99, 0.03, 6  # shares of the size
_FIRST_BYTES_A_WEIGHT = 3
_ROUGH_TOL = 1e-2
_LEAST_GAIN = 0.001  # of the loss
_MOST_BITS = 23


class Setting(NamedTuple):
    weights_a_feature: float
    bits: int = 2  # of a weight's mantissa
    C_factor: float = 1.0


@dataclass(frozen=True)
class Fitted:
    """A model of any size, and what shrinking it needs."""

    model: Model
    curvatures: np.ndarray  # along each of its scorer's entries
    held_out: Batch | None = None  # rows that it has not seen, as counts of its features
    refit: Callable[[Featuriser, Subset, np.ndarray, float], "Fitted"] | None = None

    @cached_property
    def saliency(self) -> np.ndarray:
        return np.square(self.model.scorer.entries().values) * self.curvatures

    @cached_property
    def ranking(self) -> np.ndarray:
        """The features that have a weight, most salient first."""
        features, places = np.unique(self.model.scorer.entries().features, return_inverse=True)
        totals = np.bincount(places, self.saliency, len(features))
        order = np.argsort(-totals, kind="stable")[: max(np.count_nonzero(totals), 1)]
        return features[order].astype(np.int32)

    def _pruned(self, features: np.ndarray, kept: Subset, count: int, bits: int) -> Model:
        entries = self.model.scorer.entries()
        places = np.flatnonzero(np.isin(entries.features, features))
        if len(places) > count:
            places = places[np.argpartition(-self.saliency[places], count)[:count]]
        values = np.zeros_like(entries.values)
        values[places] = rounded_to_bits(entries.values[places], bits)
        return replace(self.model, scorer=self.model.scorer.with_weights(values, kept))

    def shrunk(self, setting: Setting, weights: int, *, refits: bool) -> tuple[Model, Subset]:
        """Return a model with at most so many weights, and which features it has."""
        features = np.sort(self.ranking[: max(int(weights / setting.weights_a_feature), 1)])
        featuriser, kept = with_only(self.model.featuriser, features)
        if not (refits and self.refit):
            model = self._pruned(features, kept, weights, setting.bits)
            return replace(model, featuriser=featuriser, names={}, state={}), kept
        places = np.searchsorted(kept.ids, features)
        again = self.refit(featuriser, kept, places, setting.C_factor)
        same = Subset(np.arange(len(kept), dtype=np.int32), len(kept))
        return again._pruned(places, same, weights, setting.bits), kept


def _squares(batch: Batch) -> tuple[np.ndarray]:
    return feature_sizes(replace(batch, values=np.square(batch.values)))


@dataclass(frozen=True)
class Fits:
    """Fits models to the counts of a weighting, without the rows that `fold` holds out."""

    weighting: Weighting
    options: Options
    progress: Progress
    fold: Fold | None = None

    def of(self, model: Model, examples: Examples) -> Fitted:
        """Describe a model that has learnt these examples. Σ xⱼ² stands in for the curvature."""
        (squares,), features = examples.data.total(_squares), model.scorer.entries().features
        if examples.subset is not None:
            features = np.searchsorted(examples.subset.ids, features).clip(max=len(squares) - 1)
        refit = functools.partial(self._refitted, model)
        return Fitted(model, squares.astype(np.float32)[features], None, refit)

    def _fitted(self, like: Model, examples: Examples, options: Options) -> Fitted:
        if self.fold is not None:
            examples = self.fold.side(examples, held=False)
            options = replace(options, tol=max(options.tol, _ROUGH_TOL), prove=False)
        learner = learner_for(options)(examples, options)
        scorer, own = learner.fit(options, Callbacks(self.progress))
        report = replace(like.report, gap=own.gap, converged=own.converged, history=own.history)
        report = replace(report, C=float(options.C), pruned_gap=own.pruned_gap)
        return self.of(replace(like, scorer=scorer, report=report), examples)

    def _refitted(
        self, like: Model, featuriser: Featuriser, kept: Subset, wanted: np.ndarray, factor: float
    ) -> Fitted:
        counts = self.weighting.counts
        if len(kept) < counts.n_features:
            counts = replace(counts, data=counts.data.view(kept.select), n_features=len(kept))
        examples = Weighting(featuriser, replace(counts, needed=None)).examples(featuriser)
        if examples.subset is not None:
            wanted = np.flatnonzero(np.isin(examples.subset.ids, wanted))
        options = replace(self.options, C=float(f"{float(self.options.C) * factor:.3g}"))
        like = replace(like, featuriser=featuriser)
        return self._fitted(like, restricted(examples, wanted), options)

    def on_folds(self, like: Model, folds: Sequence[Fold]) -> Iterator[Fitted]:
        """Yield for each fold a model such as `like`, and the rows that it has not seen."""
        weighting, counts = self.weighting, self.weighting.counts
        for fold in folds:
            held = list(filter(len, counts.data.each(held_out_rows, fold, counts.multilabel)))
            if held:
                featuriser = weighting.fitted(fold)
                own = replace(like, featuriser=featuriser), weighting.examples(featuriser)
                fitted = replace(self, fold=fold)._fitted(*own, self.options)
                yield replace(fitted, held_out=Batch.concatenate(held))


def _size(model: Model, plan: Plan) -> int:
    layout = plan.layout.with_kinds(model.featuriser.kinds)
    return storage.size_of(model.with_schema(layout=layout)) + _SLACK


def _accuracy(model: Model, held_out: HeldOut | None, plan: Plan) -> float | None:
    if held_out is None:
        return None
    if model.is_graded:
        return held_out.grade_quality(model).spearman
    scored = without_class_weights(held_out.scored(held_out.calibrate(model)), model, plan)
    best = scored.found.scores.argmax(axis=1)
    return float(np.average(scored.truth()[0][np.arange(len(best)), best], weights=scored.weights))


@dataclass(frozen=True)
class _Search:
    plan: Plan
    resources: Resources
    counts: dict[tuple[float, int], int] = field(default_factory=dict)  # of weights that fitted

    @property
    def _most(self) -> int:
        assert self.plan.max_size is not None
        return self.plan.max_size

    def judged(self, model: Model, counts: Batch) -> HeldOut:
        kind = learner_for(self.plan.options)
        calibrates = self.plan.text_defaults or kind.needs_calibration
        rows = model.featuriser.weigh_batch(counts) if model.featuriser.weighs else counts
        return kind.held_out.of(rows, model.scorer, model.decision, calibrates, self.resources)

    def within(
        self, fitted: Fitted, setting: Setting, finished: Callable[[Model], Model], *, surely: bool
    ) -> tuple[Model, Subset]:
        """Return the largest model of this setting that fits, once it is `finished` for its file.
        Its size is guessed before the refit, and checked after it only if it must fit `surely`."""

        def measured(weights: int, *, refits: bool = False) -> tuple[int, Model, Subset]:
            model, kept = fitted.shrunk(setting, weights, refits=refits)
            return _size(finished(model), self.plan), model, kept

        if (least := measured(1)[0]) > self._most and surely:
            raise InputError(
                f"no model fits {size_in_words(self._most)}: these classes and settings alone take "
                f"{size_in_words(least + 51)}; raise {self.plan.setting('--max-size', 'max_size')}"
            )
        for_names = _FOR_NAMES if self.plan.text_defaults else 0
        room = max(self._most * (1 - for_names) - least, 0)
        every = int(len(fitted.saliency) * setting.weights_a_feature)
        key, last = setting[:2], [room / _FIRST_BYTES_A_WEIGHT, *self.counts.values()][-1]
        weights = int(np.clip(self.counts.get(key, last), 1, every))
        for _ in range(_MOST_GUESSES if surely or key not in self.counts else 0):
            fill = max(measured(weights)[0] - least, 1) / max(room, 1)
            if _CLOSE <= fill <= 1 or (fill < 1 and weights == every):
                break
            weights = int(np.clip(weights / fill * (1 + _CLOSE) / 2, 1, every))
            if abs(fill - 1) < _CLOSE_FOR_A_TRIAL and not surely:
                break
        self.counts[key] = weights
        if not surely:
            return fitted.shrunk(setting, weights, refits=True)
        while (found := measured(weights, refits=weights > 1))[0] > self._most:
            weights = max(int(weights * _CLOSE * room / (found[0] - least)), 1)
        return found[1:]

    def trial(self, fitted: Fitted, setting: Setting, like: Model) -> HeldOut:
        assert fitted.held_out is not None
        report = like.report
        model, kept = self.within(
            fitted, setting, lambda x: replace(x, report=report), surely=False
        )
        return self.judged(model, kept.select(fitted.held_out))

    def best_setting(self, fitted: Fitted, first: Setting, like: Model) -> tuple[Setting, HeldOut]:
        """Move one part of the setting after another, for as long as the loss falls."""
        tried = functools.cache(lambda setting: self.trial(fitted, setting, like))
        searches_C = fitted.refit is not None and self.plan.options.C == "auto"
        bounds = {
            "weights_a_feature": (2, 1, fitted.model.scorer.outputs),
            "C_factor": (10**0.5, *((0.01, 100) if searches_C else (1, 1))),
            "bits": (2, 1, _MOST_BITS),
        }
        best = first
        for name, (step, least, most) in bounds.items():
            for factor in step, 1 / step:
                start = best
                while True:
                    value = getattr(best, name)
                    moved = best._replace(
                        **{name: type(value)(np.clip(value * factor, least, most))}
                    )
                    if not tried(moved).loss < tried(best).loss * (1 - _LEAST_GAIN):
                        break
                    best = moved
                if best != start:
                    break
        return best, tried(best)


def shrunk(
    whole: Fitted,
    folds: Iterator[Fitted],
    plan: Plan,
    resources: Resources,
    named: Callable[[Model, int], Model],
) -> Model:
    """Shrink a model to `plan.max_size`, and return it calibrated and with its estimate. `named`
    gives it up to so many names for each class; the subset has its features among those of the
    `whole`."""
    assert plan.max_size is not None
    search, like = _Search(plan, resources), whole.model.with_report(budget=Budget(plan.max_size))
    setting = Setting(min(4.0, float(like.scorer.outputs)))
    found: list[tuple[HeldOut, HeldOut]] = []
    with stage("shrinking"):
        for fitted in folds:
            assert fitted.held_out is not None
            if found:
                own = search.trial(fitted, setting, like)
            else:
                setting, own = search.best_setting(fitted, setting, like)
            found.append((search.judged(fitted.model, fitted.held_out), own))
    found = found if plan.is_judged else []
    large, small = (HeldOut.concatenate([x[k] for x in found]) if found else None for k in (0, 1))
    accuracies = _accuracy(like, small, plan), _accuracy(like, large, plan)
    budget = Budget(plan.max_size, *accuracies)
    like = judged(like, small, plan)

    def finished(model: Model) -> Model:
        model = small.calibrate(model) if small else model
        model = replace(model, decision=like.decision).with_estimate_of(like)
        return model.with_report(budget=budget)

    with stage("shrinking"):
        model, _ = search.within(whole, setting, finished, surely=True)
    model = finished(model)
    count = (plan.max_size - _size(model, plan)) // (_BYTES_A_NAME * len(model.classes))
    return with_names_that_fit(named(model, count) if count > 0 else model, count, plan)


def with_names_that_fit(model: Model, count: int, plan: Plan) -> Model:
    """Drop the weakest of its names, of which each class has up to `count`, until it fits."""
    assert plan.max_size is not None
    while model.names and _size(model, plan) > plan.max_size:
        count = count * 3 // 4
        strongest = {k for terms in model.strongest(count) for k in terms.features.tolist()}
        model = replace(model, names={k: x for k, x in model.names.items() if k in strongest})
    return model
