"""Metrics in words: the estimate that `train` ends with, and the tables of `evaluate` and `cv`."""

import json
import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlr.cli.console import strict, table
from fastlr.cli.options import Flags
from fastlr.errors import printable
from fastlr.model.report import Coverage, interval
from fastlr.model.trained import Model
from fastlr.parts.labels import label_text
from fastlr.settings.checks import size_in_words

MOST_CLASSES_SHOWN = 100

_FEW_CLASSES, _RARE = 10, 0.5  # a class is rare with this much of an even share
_SIGNIFICANT = 0.05
_FEWEST_STEPS, _FEWEST_MISTAKES, _MOSTLY = 4, 50, 0.7
_GRADE_METRICS = {
    "mean absolute error": "mean_absolute_error",
    "that of the median alone": "baseline_error",
    "root mean squared error": "root_mean_squared_error",
    "R2": "r2",
    "Spearman": "spearman",
}


def _range(ends: list[float]) -> str:
    return f"95% interval {ends[0]:.1%} to {ends[1]:.1%}"


def _abstention(point: Coverage) -> str:
    if math.isinf(point["threshold"]) and not point["answered"]:
        return "abstains on every row"
    right = "" if point["accuracy"] is None else f", {point['accuracy']:.1%} right"
    least = f"from a probability of {point['threshold']:.4g}"
    return f"{least} it answers {point['answered']:.1%} of the rows{right}"


def estimate(model: Model) -> str | None:
    """Return the held-out estimate, in one line."""
    if grades := model.report.held_out_grades:
        ranks = "" if grades.spearman is None else f"Spearman {grades.spearman:.3f}, "
        return (
            f"{ranks}mean absolute error {grades.mean_absolute_error:.4g} on {grades.rows:,} rows, "
            f"against {grades.baseline_error:.4g} for the median alone"
        )
    if (quality := model.report.held_out) is None:
        return None
    name, share, more = "accuracy", quality.accuracy, ""
    if model.decision.multilabel:
        name, share = "precision at 1", quality.precision_at_1
        more = f", micro-F1 {quality.micro_f1:.1%}"
    more += "" if quality.abstention is None else f"; {_abstention(quality.abstention)}"
    ends = interval(share, quality.rows) if model.decision.multilabel else quality.accuracy_interval
    if quality.baseline_accuracy is not None:
        more = f", against {quality.baseline_accuracy:.1%} for the commonest class alone{more}"
    return f"{name} {share:.1%} ({_range(ends)}) on {quality.rows:,} rows{more}"


def _positive(found: dict[str, Any]) -> str:
    shares = (
        f"{name} {found[name]:.1%} ({_range(found[f'{name}_interval'])})"
        for name in ("precision", "recall")
    )
    least = "" if found["threshold"] is None else f" from a probability of {found['threshold']:.3g}"
    return f"{found['class']!r}{least}: {', '.join(shares)}"


def _rare(report: dict[str, Any], labels: Sequence[object]) -> str | None:
    """Return how the rarest class does, if the classes are few and skewed. Accuracy would hide
    it."""
    if len(labels) > _FEW_CLASSES or report["positive"]:
        return None
    known = [row for row in report["per_class"] if row["rows"] and row["label"] in labels]
    rarest = min(known, key=lambda row: row["share"], default=None)
    if rarest is None or (share := rarest["share"]) > _RARE / len(labels):
        return None
    before = ", without abstaining," if report["abstention"] else ""
    return (
        f"{rarest['label']!r} is rare ({share:.1%} of the rows), and has{before} precision "
        f"{rarest['precision']:.1%} and recall {rarest['recall']:.1%}; if it is the class that "
        f"matters, add --positive {shlex.quote(label_text(rarest['label']))}"
    )


def positive_estimate(model: Model) -> str | None:
    """Return the held-out precision and recall of the positive class, or else of a rare one."""
    if (quality := model.report.held_out) is None or model.decision.multilabel:
        return None
    if quality.positive:
        return _positive(quality.positive.named(model.labels))
    return (
        _rare(quality.named(model.labels), model.labels)
        if len(model.classes) <= _FEW_CLASSES
        else None
    )


def _graded_hint(model: Model) -> str | None:
    """Suggest --graded if the labels are numbers, and most mistakes are a step up or down."""
    quality = model.report.held_out
    if not quality or len(model.classes) < _FEWEST_STEPS:
        return None
    if not all(label_text(x).lstrip("-").replace(".", "", 1).isdecimal() for x in model.labels):
        return None
    ranks = np.array(model.labels, float).argsort().argsort()
    near = sum(rows for a, b, rows in quality.most_confused if abs(ranks[a] - ranks[b]) == 1)
    if near <= max(_MOSTLY * (1 - quality.accuracy) * quality.rows, _FEWEST_MISTAKES):
        return None
    return "most mistakes are one step off; if the labels are scores, --graded learns their order"


def estimates(model: Model) -> list[str]:
    """Return the lines that say how good a model is."""
    held_out, cost = estimate(model), budget_cost(model)
    lines = (
        held_out and f"held out: {held_out}",
        positive_estimate(model),
        _graded_hint(model),
        cost and f"budget: {cost}",
    )
    return list(filter(None, lines))


def budget_cost(model: Model) -> str | None:
    """Return what `max_size` has cost, in one line."""
    if (budget := model.report.budget) is None:
        return None
    size, name = size_in_words(budget.max_size), "accuracy"
    if budget.accuracy is None or budget.accuracy_without is None:
        return f"{size}; too few rows were held out to tell what that costs"
    if model.is_graded:
        both = f"{budget.accuracy:.3f}, against {budget.accuracy_without:.3f} with no budget"
        return f"{size} leaves a held-out Spearman of {both}"
    name = "precision at 1" if model.decision.multilabel else name
    cost = 100 * (budget.accuracy_without - budget.accuracy)
    return (
        f"{size} costs {f'{cost:.1f} points of' if cost >= 0.05 else 'no'} held-out {name}: "
        f"{budget.accuracy:.1%}, against {budget.accuracy_without:.1%} with no budget"
    )


def _areas_of(label: object) -> str:
    return "mean over the classes" if label is None else f"of {label!r}"


def _coverage(points: list[Coverage]) -> str:
    lines = [
        [f"{point['threshold']:.4g}", f"{point['answered']:.1%}", f"{point['accuracy']:.1%}"]
        for point in points
        if point["accuracy"] is not None
    ]
    return table([["from probability", "answered", "right"], *lines], "<>>")


def _thresholds(positive: dict[str, Any]) -> str:
    keys = "flagged", "precision", "recall"
    lines = [
        [f"{point['threshold']:.4g}", *(f"{point[key]:.1%}" for key in keys)]
        for point in positive["thresholds"]
        if point["precision"] is not None
    ]
    return table([["from probability", *keys], *lines], "<>>>")


def _folds(folds: list[dict[str, Any]], shares: dict[str, str]) -> str:
    lines = [
        [number, f"{fold['rows']:,}", *(f"{fold[key]:.2%}" for key in shares.values())]
        for number, fold in enumerate(folds, 1)
    ]
    return table([["fold", "rows", *shares], *lines], "<>" + ">" * len(shares))


def _verdict(is_better: bool, *, is_clear: bool) -> str:
    if not is_clear:
        return "these rows cannot tell them apart"
    return "this model is better" if is_better else "this model is worse"


def _comparison(report: dict[str, Any], name: str) -> str:
    """Lay out both models' metrics, with a verdict for each."""
    other = report["against"]
    ours, theirs = (x | (x["positive"] or {}) for x in (report, other))
    lines = [["", "this model", name, "difference (95% interval)", ""]]
    for key in "accuracy", "log_loss", "precision", "recall":
        prefix = "" if key == "accuracy" else f"{key}_"
        if (difference := other[f"{prefix}difference"]) is None:
            continue
        (low, high), is_loss = other[f"{prefix}difference_interval"], key == "log_loss"
        is_clear = other["p_value"] < _SIGNIFICANT if key == "accuracy" else low * high > 0
        form = ".4f" if is_loss else ".2%"
        lines.append(
            [
                key.replace("_", " "),
                f"{ours[key]:{form}}",
                f"{theirs[key]:{form}}",
                f"{difference:+{form}} ({low:+{form}} to {high:+{form}})",
                _verdict((difference > 0) != is_loss, is_clear=is_clear),
            ]
        )
    return table(lines, "<>><<")


def _readable(
    report: dict[str, Any], labels: Sequence[object], flags: Flags, multilabel: bool
) -> str:
    shares = {"exact match" if multilabel else "accuracy": "accuracy", "macro-F1": "macro_f1"}
    if multilabel:
        shares.update({"micro-F1": "micro_f1", "precision at 1": "precision_at_1"})
    if len(report["per_class"]) > MOST_CLASSES_SHOWN:
        ranking = {"precision at 3": "precision_at_3", "precision at 5": "precision_at_5"}
        shares.update(ranking if multilabel else {})
        shares.update({"recall at 5": "recall_at_5", "nDCG at 5": "ndcg_at_5"})
    numbers = {"log loss": "log_loss", "calibration error": "calibration_error"}
    numbers |= {"ROC AUC": "roc_auc", "average precision": "average_precision"}
    summary = [["rows", f"{report['rows']:,}"]]
    summary += [[title, f"{report[key]:.2%}"] for title, key in shares.items()]
    summary += [
        [title, f"{report[key]:.4f}"] for title, key in numbers.items() if report[key] is not None
    ]

    classes = report["per_class"]
    if hidden := max(len(classes) - MOST_CLASSES_SHOWN, 0):
        classes = sorted(classes, key=lambda row: -row["rows"])[:MOST_CLASSES_SHOWN]
    lines = [
        [
            row["label"],
            *(f"{row[key]:.1%}" for key in ("precision", "recall", "f1")),
            f"{row['rows']:,}",
        ]
        for row in classes
    ]
    heading = table(summary, "<>").split("\n")
    heading[1] += f"  ({_range(report['accuracy_interval'])})"
    if (baseline := report["baseline_accuracy"]) is not None:
        heading[1] += f", against {baseline:.2%} for the commonest class alone"
    if report["roc_auc"] is not None:
        count = 3 if len(labels) == 2 and not multilabel and report["log_loss"] is not None else 2
        whose = printable(_areas_of(report["areas_of"]))
        heading[-count:] = [f"{line}  ({whose})" for line in heading[-count:]]
    by_threshold = (
        _thresholds(report["positive"]) if report["positive"] else _coverage(report["coverage"])
    )
    remarks: list[Any] = [
        report["abstention"] and _abstention(report["abstention"]),
        report["positive"] and printable(_positive(report["positive"])),
        not multilabel and printable(_rare(report, labels) or ""),
        "against" in report and _comparison(report, flags["against"]),
    ]
    sections = [
        "\n".join(heading),
        *filter(None, remarks),
        *([_folds(report["folds"], shares)] if "folds" in report else []),
        *([by_threshold] if report["coverage"] else []),
        table([["class", "precision", "recall", "F1", "rows"], *lines], "<>>>>"),
    ]
    if hidden:
        sections.append(f"and {hidden:,} rarer classes, which --json lists")
    if confused := [list(pair.values()) for pair in report["most_confused"]]:
        sections.append(table([["most confused", "taken for", "rows"], *confused], "<<>"))
    return "\n\n".join(sections)


def _of_grades(report: dict[str, Any], flags: Flags) -> str:
    """Lay out the metrics, beside those of any other model and of any folds."""
    columns = {f"fold {k}": fold for k, fold in enumerate(report.get("folds", ()), 1)}
    columns = {"all folds": report, **columns} if columns else {"this model": report}
    if other := report.get("against"):
        columns[flags["against"]] = other
    lines = [["", *columns], ["rows", *(f"{x['rows']:,}" for x in columns.values())]]
    for title, key in _GRADE_METRICS.items():
        lines.append(
            [title, *("-" if x[key] is None else f"{x[key]:.4f}" for x in columns.values())]
        )
    text = table(lines if len(columns) > 1 else lines[1:], "<" + ">" * len(columns))
    if not other:
        return text
    difference, (low, high) = other["difference"], other["difference_interval"]
    ends, verdict = f"{low:+.4f} to {high:+.4f}", _verdict(difference < 0, is_clear=low * high > 0)
    return f"{text}\n\nthe mean error differs by {difference:+.4f} (95% interval {ends}): {verdict}"


def show(
    report: dict[str, Any], labels: Sequence[object], flags: Flags, *, multilabel: bool
) -> None:
    if flags["as_json"]:
        print(printable(json.dumps(strict(report), default=str)))
    elif "spearman" in report:
        print(_of_grades(report, flags))
    else:
        print(_readable(report, labels, flags, multilabel))
