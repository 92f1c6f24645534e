"""The online learner: a flat model that takes one step for each row."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.data.dataset import LocalDataset
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.scorer import Scorer
from fastlr.spec import limits
from fastlr.spec.options import Options
from fastlr.spec.report import EpochRecord, TrainingReport
from fastlr.training.callbacks import Callbacks, Progress
from fastlr.training.learners.flat import FlatLearner
from fastlr.training.posterior import Posterior, base_rates


class OnlineLearner(FlatLearner):
    """Fits rows whose features are known, as a trial's are. `training.online` takes streams."""

    kind = "online"

    def warm_start(self) -> Any:
        return None

    def _fitted(self, options: Options, most: int | None) -> tuple[Flat, float]:
        examples, data, loss = self.examples, self.examples.data, 0.0
        assert isinstance(data, LocalDataset)
        features, rng = examples.n_features, np.random.default_rng(options.random_state)
        posterior = Posterior(examples.outputs, examples.dtype, features, intercept=features)
        posterior.wave = replace(posterior.wave, first=int(examples.binary))
        totals, weight = examples.summary.class_totals, examples.summary.total_weight
        rates = base_rates(totals, weight, multilabel=examples.multilabel)
        posterior.shift(rates[-examples.outputs :] * options.fit_intercept)
        for _, batch in data.parts(rng):
            order = rng.permutation(len(batch)) if options.shuffle else np.arange(len(batch))
            loss += posterior.learn(batch, order, options, data.threads)
        wanted = np.arange(features), np.arange(examples.outputs)
        return posterior.weights(*wanted, most, data.threads).flat, loss

    def trial(self, options: Options, progress: Progress) -> Scorer:
        is_tight = (options.max_weights or limits.KEPT_WEIGHTS) < limits.KEPT_WEIGHTS
        return self._fitted(options, options.max_weights if is_tight else None)[0]

    def refit(self, options: Options, progress: Progress) -> Scorer:
        return self._fitted(options, options.max_weights)[0]

    def fit(
        self, options: Options, callbacks: Callbacks, start: object = None
    ) -> tuple[Scorer, TrainingReport]:
        started, (flat, loss) = time.perf_counter(), self._fitted(options, options.max_weights)
        loss, seconds = loss / self.examples.summary.total_weight, time.perf_counter() - started
        history = [EpochRecord(epoch=1, loss=loss, seconds=seconds)]
        scorer = Flat(flat.table, flat.intercept, self.examples.subset)
        return scorer, TrainingReport(solvers=(self.kind,), history=history)
