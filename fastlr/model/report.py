"""What a model knows of itself: the input that it expects, how it was trained, and how good it is.

Classes are numbers here, since a label need not be a value that JSON has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NotRequired, TypedDict

from fastlr.errors import InputError
from fastlr.settings.checks import parse, require
from fastlr.settings.layout import Layout
from fastlr.settings.options import Options

_LONGEST_HISTORY = 1000
Z_95 = 1.959964  # of a 95% interval


def interval(share: float, rows: float) -> list[float]:
    """Return Wilson's 95% interval for a share."""
    pull = Z_95**2 / rows
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(max((share + pull / 2 + x) / (1 + pull), 0.0), 1.0) for x in (-reach, reach)]


class Coverage(TypedDict):
    threshold: float
    answered: float  # the share of the rows
    accuracy: float | None  # of the answers, if there are any


class AtThreshold(TypedDict):
    """How a positive class would do if it were given from this probability on."""

    threshold: float
    flagged: float  # the share of the rows
    precision: float | None
    recall: float


@dataclass(frozen=True)
class ClassCounts:
    """Counts for each class that occurs in the rows or in the predictions. All but `rows` are sums
    of sample weights."""

    classes: list[int]
    right: list[float]
    given: list[float]
    rows: list[int]
    weights: list[float] | None = None  # of the rows, if that is not their number

    def __post_init__(self) -> None:
        is_even = len(set(map(len, _present(self).values()))) == 1
        require(is_even, "per_class", "lists of several lengths", "lists of one length")

    @property
    def support(self) -> Sequence[float]:
        return self.weights or self.rows


@dataclass(frozen=True)
class PositiveCounts:
    """How a model does on the class that the user is looking for. Counts are sums of weights."""

    number: int
    threshold: float | None  # the probability from which it is given, if that alone decides
    right: float
    given: float
    rows: float
    precision_interval: list[float] | None = None  # version 3 has neither interval
    recall_interval: list[float] | None = None
    thresholds: list[AtThreshold] = field(default_factory=list)

    def named(self, labels: Sequence[object]) -> dict[str, object]:
        found: dict[str, Any] = {"class": labels[self.number], "threshold": self.threshold}
        for name, count in {"precision": self.given, "recall": self.rows}.items():
            found[name], key = self.right / (count or 1), f"{name}_interval"
            found[key] = vars(self)[key] or (interval(found[name], count) if count else [0.0, 1.0])
        return found | {"thresholds": self.thresholds}


def _present(record: object) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if value is not None}


@dataclass(frozen=True)
class Quality:
    """A model's metrics on some rows. The fields are the keys of `evaluate --json`."""

    rows: int
    accuracy: float
    accuracy_interval: list[float]
    log_loss: float | None
    macro_f1: float
    micro_f1: float
    precision_at_1: float
    precision_at_3: float
    precision_at_5: float
    ndcg_at_5: float
    recall_at_5: float
    calibration_error: float | None
    roc_auc: float | None
    average_precision: float | None
    coverage: list[Coverage]
    abstention: Coverage | None  # at the model's own threshold
    per_class: ClassCounts
    most_confused: list[tuple[int, int, int]]  # the true class, the predicted one, and the rows
    positive: PositiveCounts | None = None
    areas_of: int | None = None  # the class that the areas under the curves are of; None is all
    baseline_accuracy: float | None = None  # of always naming the commonest class

    def fits(self, classes: int) -> bool:
        named = [*self.per_class.classes, *(k for pair in self.most_confused for k in pair[:2])]
        named += [self.positive.number if self.positive else 0, self.areas_of or 0]
        return min(named, default=0) >= 0 and max(named, default=0) < classes

    def named(self, labels: Sequence[object]) -> dict[str, object]:
        counts, total = self.per_class, sum(self.per_class.support) or 1
        per_class = [
            {
                "label": labels[k],
                "precision": right / (given or 1),
                "recall": right / (support or 1),
                "f1": 2 * right / (given + support or 1),
                "rows": rows,
                "share": support / total,
            }
            for k, right, given, support, rows in zip(
                counts.classes, counts.right, counts.given, counts.support, counts.rows, strict=True
            )
        ]
        most_confused = [
            {"label": labels[true], "predicted": labels[predicted], "rows": rows}
            for true, predicted, rows in self.most_confused
        ]
        return vars(self) | {
            "per_class": per_class,
            "most_confused": most_confused,
            "positive": self.positive and self.positive.named(labels),
            "areas_of": None if self.areas_of is None else labels[self.areas_of],
        }

    def to_json(self) -> dict[str, object]:
        positive = self.positive and vars(self.positive)
        return vars(self) | {"per_class": _present(self.per_class), "positive": positive}


@dataclass(frozen=True)
class GradeQuality:
    """A graded model's metrics on some rows. The fields are the keys of `evaluate --json`."""

    rows: int
    mean_absolute_error: float
    root_mean_squared_error: float
    r2: float | None  # None if all labels are equal
    spearman: float | None  # or all predictions
    baseline_error: float  # the mean absolute error of always giving the median


@dataclass(frozen=True)
class Promise:
    """What a model's threshold was chosen for."""

    target: float  # the share that was asked for
    best: float  # the highest that the held-out rows can back
    measure: str = "precision"  # or "recall", of a positive class

    def __post_init__(self) -> None:
        require(self.measure in ("precision", "recall"), "measure", self.measure, "a known one")

    @property
    def share(self) -> float:
        """What is promised."""
        return min(self.target, self.best)

    def to_json(self) -> dict[str, object]:
        return {key: x for key, x in vars(self).items() if x != "precision"}


@dataclass(frozen=True)
class Budget:
    """The size that the model's file had to fit, and what that cost on the held-out rows."""

    max_size: int
    accuracy: float | None = None  # for multilabel, the precision at 1; for grades, Spearman's
    accuracy_without: float | None = None  # of the model that has no budget


@dataclass(frozen=True)
class InputSchema:
    layout: Layout | None = None  # how the training files were read
    feature_names: list[str] | None = None  # of a data frame
    sparse_labels: bool = False  # y was a sparse matrix, so predictions are one too
    indicator_labels: bool | None = None  # y of texts was a 0/1 matrix, so predictions act as one
    scripts: list[str] | None = None  # of the training texts; with None, no text is unfamiliar


class EpochRecord(TypedDict):
    """An entry of `history_`."""

    epoch: int
    loss: float
    seconds: NotRequired[float]  # not in a file, where it would make two saves differ
    gap: NotRequired[float]
    validation_loss: NotRequired[float]  # under early stopping


@dataclass(frozen=True)
class TrainingReport:
    """How a model was trained. The defaults describe weights that were set by hand."""

    options: Options | None = None  # as asked for, so C may be "auto"
    given_recipe: bool = False
    warm_start: bool = False
    rows: int | None = None
    C: float = math.nan
    solvers: tuple[str, ...] = ()
    converged: bool = True
    gap: float = math.nan  # before any pruning
    pruned_gap: float | None = None
    history: list[EpochRecord] = field(default_factory=list)
    held_out: Quality | None = None
    held_out_grades: GradeQuality | None = None
    promise: Promise | None = None
    budget: Budget | None = None
    tuned_rows: int | None = None  # that an online model had when its C was chosen
    class_totals: list[float] | None = None  # of the sample weights, with one label a row

    @property
    def epochs(self) -> int:
        """The number of epochs. For a tree, it is the most that any node took."""
        return self.history[-1]["epoch"] if self.history else 0

    @property
    def is_judged(self) -> bool:
        return bool(self.held_out or self.held_out_grades)

    def unjudged(self) -> "TrainingReport":
        """Return it without the held-out estimate."""
        return replace(self, held_out=None, held_out_grades=None)

    def with_epoch(self, loss: float, seconds: float) -> "TrainingReport":
        """Add an entry to the history, which keeps the last ones: a stream has no end."""
        history = self.history[1 - _LONGEST_HISTORY :]
        seconds += history[-1]["seconds"] if history else 0
        epoch = EpochRecord(epoch=self.epochs + 1, loss=loss, seconds=seconds)
        return replace(self, history=[*history, epoch])

    @property
    def shortfall(self) -> str | None:
        """What to tell the user if training stopped before it had converged."""
        if self.converged or self.options is None:
            return None
        epochs, tol = self.epochs, self.options.tol
        reached = "" if math.isnan(self.gap) else f" at a gap of {self.gap:.2g}"
        ran_out = epochs >= self.options.max_iter
        mend = "raise max_iter" if ran_out else "raise tol or scale the columns"
        return f"training stopped after {epochs} epochs{reached}, short of tol={tol:g}: {mend}"


def to_about(schema: InputSchema, report: TrainingReport) -> dict[str, object]:
    """Merge both into the `about` object of the model file."""
    about = {
        **vars(schema),
        **vars(report),
        "layout": schema.layout and schema.layout.to_json(),
        "options": report.options and report.options.to_json(),
        "held_out": report.held_out and report.held_out.to_json(),
        "held_out_grades": report.held_out_grades and vars(report.held_out_grades),
        "promise": report.promise and report.promise.to_json(),
        "budget": report.budget and vars(report.budget),
        "history": [{k: v for k, v in e.items() if k != "seconds"} for e in report.history],
    }
    return {key: value for key, value in about.items() if value is not None}


def from_about(about: Any) -> tuple[InputSchema, TrainingReport]:
    names = {entry.name for entry in fields(InputSchema)}
    if not isinstance(about, dict):
        raise InputError("about must be an object")
    schema = parse(InputSchema, {k: v for k, v in about.items() if k in names}, "about")
    report = parse(TrainingReport, {k: v for k, v in about.items() if k not in names}, "about")
    for epoch in report.history:
        epoch.setdefault("seconds", math.nan)
    return schema, report
