"""The flat learner: a weight for each feature and class, fitted by the solvers."""

from dataclasses import replace

import numpy as np

from fastlr.data.frequencies import feature_sizes
from fastlr.kernels.simd import WIDTH
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.scorer import Scorer
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec.limits import KEPT_WEIGHTS
from fastlr.spec.options import Options
from fastlr.spec.report import TrainingReport
from fastlr.training.callbacks import Callbacks, Progress
from fastlr.training.examples import Examples, restricted
from fastlr.training.learners.checkpoint import Checkpoint
from fastlr.training.learners.flat_waves import States, fit
from fastlr.training.learners.learner import Learner

_SAMPLED = 2 * WIDTH
_LEAST_SAVED_WORK = 50_000_000  # visits of a nonzero by a block, in each epoch

_PATH_TOL = 1e-2  # neighbours on the grid of C mostly differ by more than this
_MOST_UNPRUNED = 1 << 26  # weights of a trial: 256 MiB


def _with_classes(batch: Batch, places: np.ndarray) -> Batch:
    labels = batch.known_labels
    ids = places[labels.ids]
    counts = np.bincount(labels.rows[ids >= 0], minlength=len(batch)).astype(np.int32)
    return batch.with_targets(Labels(ids[ids >= 0], range(_SAMPLED), counts), batch.sample_weight)


def class_sample(examples: Examples, options: Options) -> Examples | None:
    """Classes of all sizes, as multilabel data. None if that saves too little to be worth its
    noise, or under softmax, where no class stands alone."""
    saved = (examples.outputs - _SAMPLED) // WIDTH * examples.summary.nonzeros
    if examples.outputs < 2 * _SAMPLED or saved < _LEAST_SAVED_WORK or options.multi_class != "ovr":
        return None
    sizes = examples.summary.class_totals
    by_size = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    if len(by_size) < _SAMPLED:
        return None
    chosen = by_size[(2 * np.arange(_SAMPLED) + 1) * len(by_size) // (2 * _SAMPLED)]
    places = np.full(examples.outputs, -1, np.int32)
    places[chosen] = np.arange(_SAMPLED)
    data = examples.data.view(_with_classes, places)
    return replace(examples, data=data, classes=examples.classes[chosen], multilabel=True)


def _screened(examples: Examples, options: Options) -> Examples:
    """Without the features that L1 is sure to leave at 0: no residual is above 1, so the gradient
    of the loss is at most C·Σ sᵢ·|xᵢⱼ|. The optimum and its proof are those of all features."""
    if not options.l1 or options.solver not in ("auto", "newton"):
        return examples
    (sizes,) = examples.data.total(feature_sizes)
    return restricted(examples, np.flatnonzero(sizes * options.cost > options.l1 * (1 - 1e-9)))


class FlatLearner(Learner):
    kind = "flat"

    def __init__(self, examples: Examples) -> None:
        super().__init__(examples)
        self._states: States = {}  # of SDCA, to go on from
        self._scorer: Flat | None = None  # for the waves that have none

    def sample(self, options: Options) -> Examples | None:
        return class_sample(self.examples, options)

    def warm_start(self) -> States:
        return dict(self._states)

    def take_over(self, warm_start: object) -> None:
        self._states = warm_start if isinstance(warm_start, dict) else {}

    def trial(self, options: Options, progress: Progress) -> Scorer:
        proves = options.solver in ("auto", "sdca", "newton")
        huge = self.examples.n_features * self.examples.outputs > _MOST_UNPRUNED
        # A tight budget changes how good the model is, which a trial must show.
        is_tight = (options.max_weights or KEPT_WEIGHTS) < KEPT_WEIGHTS
        rough = replace(
            options,
            tol=max(options.tol, _PATH_TOL) if proves else options.tol,
            max_weights=options.max_weights if huge or is_tight else None,
            early_stopping=False,
            prove=False,
        )
        result = fit(self.examples, rough, self._scorer, self._states, progress)
        self._states, self._scorer = result.sdca_states, None if result.all_sdca else result.scorer
        return result.scorer

    def rehearsal(self, options: Options, progress: Progress) -> Scorer:
        return fit(self.examples, replace(options, prove=False), None, {}, progress).scorer

    def fit(
        self, options: Options, callbacks: Callbacks, start: Scorer | None = None
    ) -> tuple[Scorer, TrainingReport]:
        folder = callbacks.checkpoint
        checkpoint = Checkpoint(folder, self.examples, options) if folder else None
        examples = _screened(self.examples, options)
        first = start.over(examples.subset) if isinstance(start, Flat) else None
        states = {} if options.early_stopping else self._states  # which holds out other rows
        result = fit(examples, options, first, states, callbacks.progress, checkpoint)
        return replace(result.scorer, subset=examples.subset), result.report
