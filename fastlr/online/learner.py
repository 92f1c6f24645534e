"""The online learner: a flat model that takes one step for each row."""

from dataclasses import replace

import numpy as np

from fastlr.data.dataset import LocalDataset
from fastlr.model.scorer import Scorer
from fastlr.online.posterior import Posterior, base_rates
from fastlr.settings import limits
from fastlr.settings.options import Options
from fastlr.training.callbacks import Progress
from fastlr.training.flat import FlatLearner


class OnlineLearner(FlatLearner):
    """Makes the trials that choose the features and C. `online.learning` makes the model."""

    def trial(self, options: Options, progress: Progress) -> Scorer:
        examples, data = self.examples, self.examples.data
        assert isinstance(data, LocalDataset)
        features, rng = examples.n_features, np.random.default_rng(options.random_state)
        posterior = Posterior(examples.outputs, examples.dtype, features, intercept=features)
        posterior.wave = replace(posterior.wave, first=int(examples.binary))
        totals, weight = examples.summary.class_totals, examples.summary.total_weight
        rates = base_rates(totals, weight, multilabel=examples.multilabel)
        if options.fit_intercept:
            posterior.shift(rates[-examples.outputs :])
        for _, batch in data.parts(rng):
            order = rng.permutation(len(batch)) if options.shuffle else np.arange(len(batch))
            posterior.learn(batch, order, options, data.threads)
        is_tight = (options.max_weights or limits.KEPT_WEIGHTS) < limits.KEPT_WEIGHTS
        wanted = np.arange(features), np.arange(examples.outputs)
        most = options.max_weights if is_tight else None
        return self._shifted(posterior.weights(*wanted, most, data.threads).flat, -1)
