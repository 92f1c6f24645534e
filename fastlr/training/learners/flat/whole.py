"""The flat learner: trials along the path of C, and the final fit with its proof."""

from dataclasses import replace

import numpy as np

from fastlr.data.census import feature_sizes
from fastlr.model.scorers.flat import Flat
from fastlr.model.scorers.scorer import Scorer
from fastlr.spec.limits import KEPT_WEIGHTS
from fastlr.spec.options import Options
from fastlr.spec.report import TrainingReport
from fastlr.training.examples import Examples, restricted
from fastlr.training.learners.checkpoint import Checkpoint
from fastlr.training.learners.flat.sampling import class_sample
from fastlr.training.learners.flat.waves import States, fit
from fastlr.training.learners.learner import Learner
from fastlr.training.progress import Progress, Watch

_PATH_TOL = 1e-2  # neighbours on the grid of C mostly differ by more than this
_MOST_UNPRUNED = 1 << 26  # weights of a trial: 256 MiB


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

    def head_start(self) -> States:
        return dict(self._states)

    def take_over(self, head_start: object) -> None:
        self._states = head_start if isinstance(head_start, dict) else {}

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
        self, options: Options, watch: Watch, start: Scorer | None = None
    ) -> tuple[Scorer, TrainingReport]:
        folder = watch.checkpoint
        checkpoint = Checkpoint(folder, self.examples, options) if folder else None
        examples = _screened(self.examples, options)
        first = start.over(examples.subset) if isinstance(start, Flat) else None
        states = {} if options.early_stopping else self._states  # which holds out other rows
        result = fit(examples, options, first, states, watch.progress, checkpoint)
        return replace(result.scorer, subset=examples.subset), result.report
