"""Metrics in words and tables, for `train`, `info`, `evaluate` and `cv`."""

import json
import math
from typing import Any

from fastlr.cli.console import printable, strict, table
from fastlr.model.metrics import interval
from fastlr.model.trained import Model
from fastlr.spec.report import Coverage

_MOST_CLASSES_SHOWN = 100


def _range(ends: list[float]) -> str:
    return f"95% interval {ends[0]:.1%} to {ends[1]:.1%}"


def _abstention(point: Coverage) -> str:
    if math.isinf(point["threshold"]) and not point["answered"]:
        return "abstains on every row"
    right = "" if point["accuracy"] is None else f", {point['accuracy']:.1%} right"
    least = f"from a probability of {point['threshold']:.4g}"
    return f"{least} it answers {point['answered']:.1%} of the rows{right}"


def estimate(model: Model) -> str | None:
    """Of the held-out rows, in one line."""
    if (quality := model.report.held_out) is None:
        return None
    name, share, more = "accuracy", quality.accuracy, ""
    if model.decision.multilabel:
        name, share = "precision at 1", quality.precision_at_1
        more = f", micro-F1 {quality.micro_f1:.1%}"
    more += "" if quality.abstention is None else f"; {_abstention(quality.abstention)}"
    ends = interval(share, quality.rows)
    return f"{name} {share:.1%} ({_range(ends)}) on {quality.rows:,} rows{more}"


def _coverage(points: list[Coverage]) -> str:
    lines = [
        [f"{point['threshold']:.4g}", f"{point['answered']:.1%}", f"{point['accuracy']:.1%}"]
        for point in points
        if point["accuracy"] is not None
    ]
    return table([["from probability", "answered", "right"], *lines], "<>>")


def _folds(folds: list[dict[str, Any]], shares: dict[str, str]) -> str:
    lines = [
        [number, f"{fold['rows']:,}", *(f"{fold[key]:.2%}" for key in shares.values())]
        for number, fold in enumerate(folds, 1)
    ]
    return table([["fold", "rows", *shares], *lines], "<>" + ">" * len(shares))


def _readable(report: dict[str, Any], *, multilabel: bool) -> str:
    shares = {"exact match" if multilabel else "accuracy": "accuracy", "macro-F1": "macro_f1"}
    if multilabel:
        shares.update({"micro-F1": "micro_f1", "precision at 1": "precision_at_1"})
    if len(report["per_class"]) > _MOST_CLASSES_SHOWN:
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
    if hidden := max(len(classes) - _MOST_CLASSES_SHOWN, 0):
        classes = sorted(classes, key=lambda row: -row["rows"])[:_MOST_CLASSES_SHOWN]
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
    heading += [_abstention(report["abstention"])] if report["abstention"] else []
    sections = [
        "\n".join(heading),
        *([_folds(report["folds"], shares)] if "folds" in report else []),
        *([_coverage(report["coverage"])] if report["coverage"] else []),
        table([["class", "precision", "recall", "F1", "rows"], *lines], "<>>>>"),
    ]
    if hidden:
        sections.append(f"and {hidden:,} rarer classes, which --json lists")
    if confused := [list(pair.values()) for pair in report["most_confused"]]:
        sections.append(table([["most confused", "taken for", "rows"], *confused], "<<>"))
    return "\n\n".join(sections)


def show(report: dict[str, Any], *, multilabel: bool, as_json: bool) -> None:
    if as_json:
        print(printable(json.dumps(strict(report), default=str)))
    else:
        print(_readable(report, multilabel=multilabel))
