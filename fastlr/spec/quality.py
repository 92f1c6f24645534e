"""How good a model is on some rows, and the precision that it promises. Classes are numbers here,
since a label need not be a value that JSON has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from fastlr.spec.checks import require


class Coverage(TypedDict):
    threshold: float
    answered: float  # the share of the rows
    accuracy: float | None  # of the answers, if there are any


@dataclass(frozen=True)
class ClassCounts:
    """Of the classes that occur in the rows or in the predictions."""

    classes: list[int]
    right: list[int]
    given: list[int]
    rows: list[int]

    def __post_init__(self) -> None:
        is_even = len(set(map(len, vars(self).values()))) == 1
        require(is_even, "per_class", "lists of several lengths", "lists of one length")


@dataclass(frozen=True)
class Quality:
    """Its fields are the keys of `evaluate --json`."""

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

    def fits(self, classes: int) -> bool:
        named = [*self.per_class.classes, *(k for pair in self.most_confused for k in pair[:2])]
        return min(named, default=0) >= 0 and max(named, default=0) < classes

    def named(self, labels: Sequence[Any]) -> dict[str, Any]:
        per_class = [
            {
                "label": labels[k],
                "precision": right / max(given, 1),
                "recall": right / max(rows, 1),
                "f1": 2 * right / max(given + rows, 1),
                "rows": rows,
            }
            for k, right, given, rows in zip(*vars(self.per_class).values(), strict=True)
        ]
        most_confused = [
            {"label": labels[true], "predicted": labels[predicted], "rows": rows}
            for true, predicted, rows in self.most_confused
        ]
        return {**vars(self), "per_class": per_class, "most_confused": most_confused}

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "per_class": vars(self.per_class)}


@dataclass(frozen=True)
class Promise:
    target: float  # the precision that was asked for
    best: float  # the highest that the held-out rows can back
