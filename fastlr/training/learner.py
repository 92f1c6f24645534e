"""What the pipeline needs from a way of learning, and the choice of a flat model or a tree."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from fastlr.calibrate.held_out import HeldOut
from fastlr.choose.text import nonzeros
from fastlr.data.corpus import Corpus
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Featuriser, Say
from fastlr.kernels.simd import WIDTH
from fastlr.model.decision import Decision
from fastlr.model.report import TrainingReport
from fastlr.model.scorer import Scorer
from fastlr.settings import limits
from fastlr.settings.options import Options
from fastlr.settings.plan import Plan
from fastlr.training.callbacks import Callbacks, Progress
from fastlr.training.examples import Examples, compacted
from fastlr.training.splits import Fold, anchors_of, most_held_out, plan_folds

FEW_LABELS, _MANY_LABELS = 256, 1000
_LONG_EPOCH = 16e9  # nonzeros × labels; some seconds, and a fit with its search takes dozens
_ASK = "multi_class 'tree' (--multi-class tree)"
# They are imported on first use, since each builds on this module.
_LEARNERS = {
    "flat": "fastlr.training.flat:FlatLearner",
    "tree": "fastlr.tree.learner:TreeLearner",
    "online": "fastlr.online.learner:OnlineLearner",
}


class Learner(ABC):
    """Fits scorers to one set of examples, and says how its trials are sampled and judged.

    The C in the options of its methods is always a number.
    """

    first_C: ClassVar[float] = 3.0  # where the search starts, for rows of length 1
    held_out: ClassVar[type[HeldOut]] = HeldOut
    needs_calibration: ClassVar[bool] = False  # on a matrix too, wherever rows are held out
    # If so, even an idf that has seen the held-out rows would mislead its calibration.
    leans_on_rare_features: ClassVar[bool] = False

    def __init__(self, examples: Examples, options: Options) -> None:
        self.examples = examples

    @classmethod
    def decision(cls, examples: Examples, options: Options) -> Decision:
        """Return the rule from scores to labels, before any calibration."""
        return examples.decision(options)

    @classmethod
    def folds(cls, examples: Examples, options: Options) -> list[Fold]:
        rows, blocks = most_held_out(examples.outputs), -(-examples.outputs // WIDTH)
        return plan_folds(examples, rows, blocks, options.random_state, anchors_of(examples))

    def fewer_classes(
        self, whole: Examples, fold: Fold, options: Options
    ) -> tuple[Examples, Fold] | None:
        """Return a much smaller problem that has the same best C, and its fold; or None. This
        learner's examples are the training side of `whole` under `fold`."""
        return None

    @abstractmethod
    def trial(self, options: Options, progress: Progress) -> Scorer:
        """Fit roughly, just well enough to judge a C. It may start from the trial before it."""

    def forget_trials(self) -> None:  # noqa: B027
        """Do not start the next trial from the last one, since its C is smaller."""

    def warm_start(self) -> object:
        """Return the state of the last trial, which `fit` can start from; or None."""
        return None

    def refit(self, options: Options, progress: Progress) -> Scorer:
        """Fit as `trial` does, but as close to the optimum, and as pruned, as `fit`."""
        return self.trial(options, progress)

    @abstractmethod
    def fit(
        self, options: Options, callbacks: Callbacks, start: object = None
    ) -> tuple[Scorer, TrainingReport]:
        """Fit the final scorer. Unlike a trial's, it takes all features, not `examples.subset`.

        `start` is a scorer to begin from, or the `warm_start` of a trial at this C.
        """


def learner_for(options: Options) -> type[Learner]:
    return pkgutil.resolve_name(_LEARNERS[options.learner])


def flat_is_slow(labels: int, nonzeros: float) -> bool:
    return labels > _MANY_LABELS or (labels > FEW_LABELS and labels * nonzeros > _LONG_EPOCH)


def check_flat_limit(labels: int) -> None:
    if labels > limits.MOST_FLAT_CLASSES:
        raise InputError(
            f"{labels:,} labels are past the limit of {limits.MOST_FLAT_CLASSES:,} for a flat "
            f"model; unless the label is a column of ids, fit a label tree: {_ASK}"
        )


def _flat_is_too_large(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> bool:
    if len(corpus.classes) > limits.MOST_FLAT_CLASSES:
        return True
    if plan.most_weights(corpus.outputs):  # always, unless the rows are features already
        return False
    examples = Examples.of(corpus, corpus.data, featuriser)
    may_be = examples.table_bytes > limits.LARGEST_MODEL
    return may_be and compacted(examples).table_bytes > limits.LARGEST_MODEL


def flat_or_tree(corpus: Corpus, featuriser: Featuriser, plan: Plan, say: Say) -> Plan:
    """Switch the plan to a label tree, if one is needed and the user left that open.
    docs/many-labels.md states the rule."""
    if plan.options.is_tree:
        return plan
    labels, too_large = len(corpus.classes), _flat_is_too_large(corpus, featuriser, plan)
    size = nonzeros(featuriser, corpus) if FEW_LABELS < labels <= _MANY_LABELS else 0
    if not (too_large or flat_is_slow(labels, size)):
        return plan
    if plan.tree_options is not None and (too_large or plan.tree_if_slow):
        possible = labels <= limits.MOST_FLAT_CLASSES
        flat = "slow; multi_class 'ovr' (--multi-class ovr) fits one" if possible else "too large"
        say(f"taking a label tree, since a flat model of {labels:,} labels would be {flat}")
        return replace(plan, options=plan.tree_options)
    check_flat_limit(labels)
    say(f"a flat model of {labels:,} labels is slow to train; a label tree is much quicker: {_ASK}")
    return plan
