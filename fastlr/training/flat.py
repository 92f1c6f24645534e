"""The flat learner: a weight for each feature and class, fitted by the solvers."""

from dataclasses import replace

import numpy as np

from fastlr.data.vocabulary import Subset, feature_sizes
from fastlr.kernels.simd import WIDTH
from fastlr.model.flat import Flat
from fastlr.model.report import TrainingReport
from fastlr.model.scorer import Scorer
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.settings.limits import KEPT_WEIGHTS
from fastlr.settings.options import Options
from fastlr.training.callbacks import Callbacks, Checkpoint, Progress
from fastlr.training.centring import LARGE, Centres
from fastlr.training.examples import Examples, restricted
from fastlr.training.learner import Learner
from fastlr.training.splits import Fold, anchors_of
from fastlr.training.waves import States, fit

_SAMPLED = 2 * WIDTH
_LEAST_SAVED_WORK = 50_000_000  # visits of a nonzero by a block, in each epoch

_PATH_TOL = 1e-2  # neighbours on the grid of C mostly differ by more than this
_MOST_UNPRUNED = 1 << 26  # weights of a trial: 256 MiB


def _with_classes(batch: Batch, places: np.ndarray) -> Batch:
    labels = batch.known_labels
    ids = places[labels.ids]
    counts = np.bincount(labels.rows[ids >= 0], minlength=len(batch)).astype(np.int32)
    return batch.with_targets(Labels(ids[ids >= 0], range(_SAMPLED), counts), batch.sample_weight)


def _class_sample(examples: Examples, options: Options) -> Examples | None:
    """Return a sample of rare and common classes on all rows, as multilabel data. None if that
    saves too little to be worth its noise, or under softmax, where the classes depend on each
    other."""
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
    """Drop the features that L1 is sure to leave at 0: no residual is above 1, so the gradient of
    the loss is at most C·Σ sᵢ·|xᵢⱼ|. The optimum and its proof are those of all features."""
    if not options.l1 or options.solver not in ("auto", "newton"):
        return examples
    (sizes,) = examples.data.total(feature_sizes)
    return restricted(examples, np.flatnonzero(sizes * options.cost > options.l1 * (1 - 1e-9)))


def _far_centres(examples: Examples, options: Options) -> Centres | None:
    """Find the columns to centre. There are none if the solver's result depends on where 0 is."""
    if not options.fit_intercept or options.solver in ("sgd", "gd"):
        return None
    if not options.is_online and examples.summary.mean_norm < LARGE**2:
        return None
    return Centres.of(examples.data, examples.dtype, is_online=options.is_online)


class FlatLearner(Learner):
    def __init__(self, examples: Examples, options: Options) -> None:
        self._centres = _far_centres(examples, options)
        if self._centres is not None:
            examples = replace(examples, data=examples.data.view(self._centres.applied))
        super().__init__(examples, options)
        self.forget_trials()

    def forget_trials(self) -> None:
        self._states: States = {}  # of SDCA, to go on from
        self._scorer: Flat | None = None  # for the waves that have none

    def warm_start(self) -> States:
        return dict(self._states)

    def fewer_classes(
        self, whole: Examples, fold: Fold, options: Options
    ) -> tuple[Examples, Fold] | None:
        sample = _class_sample(whole, options)
        return None if sample is None else (sample, replace(fold, anchors=anchors_of(sample)))

    def _shifted(self, flat: Flat, sign: int, subset: Subset | None = None) -> Flat:
        """Convert a scorer of centred rows to one of the original rows, or back if `sign` is 1.
        `subset` numbers the features as `flat` does. The intercept needs float64."""
        if self._centres is None:
            return flat
        features, centres = self._centres
        weights = flat.coef()[:, features if subset is None else subset.ids[features]]
        return replace(flat, intercept=flat.intercept + weights @ (sign * centres.astype(float)))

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
        return self._shifted(result.scorer, -1)

    def refit(self, options: Options, progress: Progress) -> Scorer:
        result = fit(self.examples, replace(options, prove=False), None, {}, progress)
        return self._shifted(result.scorer, -1)

    def fit(
        self, options: Options, callbacks: Callbacks, start: object = None
    ) -> tuple[Scorer, TrainingReport]:
        folder, subset = callbacks.checkpoint, self.examples.subset
        checkpoint = Checkpoint(folder, self.examples, options) if folder else None
        examples, first = _screened(self.examples, options), None
        if isinstance(start, Flat):
            first = self._shifted(start, 1, subset).over(examples.subset)
        # Early stopping holds out other rows than the trial did.
        states = start if isinstance(start, dict) and not options.early_stopping else {}
        result = fit(examples, options, first, states, callbacks.progress, checkpoint)
        scorer = replace(result.scorer, subset=examples.subset)
        return self._shifted(scorer, -1, subset), result.report
