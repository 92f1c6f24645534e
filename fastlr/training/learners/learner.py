"""What the pipeline needs from a way of learning."""

from abc import ABC, abstractmethod
from typing import ClassVar

from fastlr.model.scorers.scorer import Scorer
from fastlr.runtime.kinds import find_kind
from fastlr.spec.options import Options
from fastlr.spec.report import TrainingReport
from fastlr.training.examples import Examples
from fastlr.training.progress import Progress, Watch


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

    def head_start(self) -> object:
        """What a fit of these rows and a few more could take over from the last trial, or None."""
        return None

    def take_over(self, head_start: object) -> None:  # noqa: B027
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
        self, options: Options, watch: Watch, start: Scorer | None = None
    ) -> tuple[Scorer, TrainingReport]:
        """The fit to keep, for rows that still have the features outside `examples.subset`."""


def learner_for(examples: Examples, options: Options) -> Learner:
    return find_kind(Learner, options.learner)(examples)
