import numpy as np

from fastlr.data.validation import to_csr
from fastlr.model.scorers.scorer import Scorer
from fastlr.runtime.kinds import find_kind
from fastlr.spec.report import TrainingReport
from fastlr.training.learners.learner import Learner


def class_sums(batch, classes):
    return ((to_csr(batch).T @ (np.eye(classes)[batch.labels.ids] * batch.row_weights[:, None])).T,)


class Centroids(Learner):
    kind = "nearest"

    def trial(self, options, progress):
        (sums,) = self.examples.data.total(class_sums, self.examples.outputs)
        return find_kind(Scorer, "nearest")(sums / self.examples.summary.class_totals[:, None])

    def fit(self, options, callbacks, start=None):
        return self.trial(options, callbacks.progress), TrainingReport()
