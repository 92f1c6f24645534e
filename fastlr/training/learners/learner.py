"""What the pipeline needs from a way of learning, and the choice of a flat model or a tree."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from fastlr.errors import InputError
from fastlr.model.scorers.scorer import Scorer
from fastlr.runtime.kinds import find_kind
from fastlr.spec import limits
from fastlr.spec.options import Options
from fastlr.spec.plan import Plan
from fastlr.spec.report import TrainingReport
from fastlr.training.callbacks import Callbacks, Progress
from fastlr.training.examples import Examples

_FEW_LABELS, _MANY_LABELS = 256, 1000
_LONG_EPOCH = 16e9  # nonzeros × labels; some seconds, and a fit with its search takes dozens
_ASK = "multi_class 'tree' (--multi-class tree)"


class Learner(ABC):
    """Fits scorers to one set of prepared examples. The C in its options is always a number."""

    kind: ClassVar[str]  # the name of its module, and the value of `Options.learner`

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def afresh(self) -> "Learner":
        """One whose next trial does not start from the last."""
        return type(self)(self.examples)

    def sample(self, options: Options) -> Examples | None:
        """A much smaller problem that is best at the same C, if there is one."""
        return None

    def warm_start(self) -> object:
        """What a fit of these rows and a few more could take over from the last trial, or None."""
        return None

    def take_over(self, warm_start: object) -> None:  # noqa: B027
        """For `fit`, at the C of that trial."""

    @abstractmethod
    def trial(self, options: Options, progress: Progress) -> Scorer:
        """A fit that is good enough to judge a C by, for rows with the examples' own features. It
        may start from the trial before it."""

    def rehearsal(self, options: Options, progress: Progress) -> Scorer:
        """A trial that is as close to the optimum, and as pruned, as `fit` would leave it."""
        return self.trial(options, progress)

    @abstractmethod
    def fit(
        self, options: Options, callbacks: Callbacks, start: Scorer | None = None
    ) -> tuple[Scorer, TrainingReport]:
        """The fit to keep, for rows that still have the features outside `examples.subset`."""


def learner_for(examples: Examples, options: Options) -> Learner:
    return find_kind(Learner, options.learner)(examples)


def flat_is_slow(labels: int, nonzeros: float) -> bool:
    return labels > _MANY_LABELS or (labels > _FEW_LABELS and labels * nonzeros > _LONG_EPOCH)


def check_flat_limit(labels: int) -> None:
    if labels > limits.MOST_FLAT_CLASSES:
        raise InputError(
            f"{labels:,} labels are past the limit of {limits.MOST_FLAT_CLASSES:,} for a flat "
            f"model; unless the label is a column of ids, fit a label tree: {_ASK}"
        )


def settled(
    plan: Plan, labels: int, callbacks: Callbacks, *, needs_tree: bool, may: bool = True
) -> Plan:
    """The plan of a tree if one is needed, `may` be taken, and was left open by the user."""
    if not needs_tree or plan.options.is_tree:
        return plan
    if may and plan.tree_options is not None:
        possible = labels <= limits.MOST_FLAT_CLASSES
        flat = "slow; multi_class 'ovr' (--multi-class ovr) fits one" if possible else "too large"
        callbacks.say(
            f"taking a label tree, since a flat model of {labels:,} labels would be {flat}"
        )
        return replace(plan, options=plan.tree_options)
    check_flat_limit(labels)
    callbacks.say(
        f"a flat model of {labels:,} labels is slow to train; a label tree is much quicker: {_ASK}"
    )
    return plan
