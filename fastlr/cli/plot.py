"""The picture of `fastlr evaluate --plot`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fastlr.errors import InputError, missing_extra, printable
from fastlr.metrics.classes import Evaluation
from fastlr.metrics.curves import Points
from fastlr.parts.labels import label_text
from fastlr.runtime.atomic import replacing

try:
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise missing_extra("--plot", "plot") from error

_FORMATS = ("png", "svg", "pdf")
_MOST_CLASSES = 20
_MARKED = 0.5, 0.7, 0.9, 0.99  # thresholds
_GRID = np.linspace(0, 1, 501)[1:]


def check_name(path: str) -> None:
    if Path(path).suffix[1:].lower() not in _FORMATS:
        raise InputError(f"{path}: the plot's name must end in .png, .svg or .pdf")


def _short(label: object) -> str:
    text = printable(label_text(label))
    return text if len(text) <= 24 else text[:23] + "…"


def _confusions(axes: Axes, evaluation: Evaluation) -> None:
    classes = evaluation.model.classes.tolist()
    trouble = np.zeros(len(classes))
    for (true, predicted), rows in evaluation.confusions.items():
        if true != predicted:
            trouble[[true, predicted]] += rows
    shown = np.sort(np.argsort(-trouble, kind="stable")[:_MOST_CLASSES]).tolist()
    counts = np.array(
        [[evaluation.confusions[true, predicted] for predicted in shown] for true in shown]
    )
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for true, predicted in np.argwhere(counts):
        colour = "white" if shares[true, predicted] > 0.5 else "black"
        size = min(11, 110 / len(shown))
        axes.text(
            predicted,
            true,
            counts[true, predicted],
            ha="center",
            va="center",
            color=colour,
            size=size,
        )
    names = [_short(classes[k]) for k in shown]
    axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), names)
    part = f" ({len(shown)} most confused classes)" if len(shown) < len(classes) else ""
    axes.set(title=f"Confusion matrix{part}", xlabel="predicted", ylabel="true")


def _label_scores(axes: Any, evaluation: Evaluation) -> None:
    """Draw each label's F1, since multilabel data has no confusion matrix."""
    rows = sorted(evaluation.report()["per_class"], key=lambda row: row["rows"])[-_MOST_CLASSES:]
    axes.barh(range(len(rows)), [row["f1"] for row in rows])
    axes.set_yticks(range(len(rows)), [_short(row["label"]) for row in rows])
    axes.set(title="The commonest labels", xlabel="F1", xlim=(0, 1))


def _reliability(axes: Axes, evaluation: Evaluation) -> None:
    count, confidence, right = evaluation.bins[:, evaluation.bins[0] > 0]
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(confidence / count, right / count, lw=1)
    axes.scatter(confidence / count, right / count, 10 + 300 * count / (count.sum() or 1))
    axes.set(
        title="Reliability (area shows rows)",
        xlabel="predicted probability",
        ylabel="share that is right",
    )


def _roc(axes: Axes, points: Points) -> None:
    order = points.false_alarms.argsort()
    found = np.append(0, points.shares[order].cumsum())
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot([0, *_GRID], [0, *found[points.false_alarms[order].searchsorted(_GRID, "right")]])
    area = "" if points.roc_auc is None else f", area {points.roc_auc:.4f}"
    axes.set(title=f"ROC{area}", xlabel="false positive rate", ylabel="true positive rate")


def _precision(axes: Axes, points: Points) -> None:
    """Draw the mean precision over the classes at each recall."""
    if (average := points.average_precision) is not None:
        classes, places = np.unique(points.classes), 2 * points.classes + points.recall
        means = [points.precision[places.searchsorted(2 * classes + x)].mean() for x in _GRID]
        axes.plot(_GRID, means)
    title = "Precision and recall" + ("" if average is None else f", average {average:.4f}")
    axes.set(title=title, xlabel="recall", ylabel="precision", ylim=(0, 1.02))


def _coverage(axes: Any, evaluation: Evaluation) -> None:
    curve = [point for point in evaluation.answered.curve() if point["accuracy"] is not None]
    axes.plot([point["answered"] for point in curve], [point["accuracy"] for point in curve])
    for point in curve:
        if point["threshold"] in _MARKED:
            axes.plot(*(place := (point["answered"], point["accuracy"])), "o", color="C0")
            axes.annotate(point["threshold"], place, (4, 4), textcoords="offset points")
    if (own := evaluation.answered.reported()[1]) and own["accuracy"] is not None:
        axes.plot(own["answered"], own["accuracy"], "D", label=f"its own, {own['threshold']:.3g}")
        axes.legend()
    axes.set(
        title="Abstaining below a probability",
        xlabel="share of rows answered",
        ylabel="share that is right",
    )


def _training(axes: Axes, evaluation: Evaluation) -> None:
    history = evaluation.model.report.history
    epochs = [entry["epoch"] for entry in history]
    axes.plot(epochs, [entry["loss"] for entry in history], ".-", label="training objective")
    if any("validation_loss" in entry for entry in history):
        held_out = [entry.get("validation_loss", np.nan) for entry in history]
        axes.plot(epochs, held_out, ".-", label="held-out log loss")
    axes.legend()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Training", xlabel="epoch", ylabel="mean over the rows")


def draw(evaluation: Evaluation, path: str) -> None:
    # Labels are text: a $ must not start a formula, and a missing glyph is no cause for alarm.
    with mpl.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
        figure = Figure(figsize=(16, 11), layout="constrained")
        (left, middle, right), below = figure.subplots(2, 3, width_ratios=[1.3, 1, 1])
        (_label_scores if evaluation.model.decision.multilabel else _confusions)(left, evaluation)
        _reliability(middle, evaluation)
        _training(right, evaluation)
        _coverage(below[0], evaluation)
        _roc(below[1], points := evaluation.points())
        _precision(below[2], points)
        whose = "mean over the classes"
        if (number := evaluation.areas_of) is not None:
            whose = f"of '{_short(evaluation.model.labels[number])}'"
        for axes in below[1:]:
            axes.set_title(f"{axes.get_title()}\n({whose})")
        with replacing(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower())
