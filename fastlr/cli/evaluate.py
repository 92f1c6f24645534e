"""`fastlr evaluate`."""

import json
import warnings
from typing import Any

from fastlr.cli.console import printable, table
from fastlr.cli.flags import Flags, batches, check_output, load_model
from fastlr.errors import DataWarning, InputError
from fastlr.model.metrics import Evaluation

_MOST_CLASSES_SHOWN = 100


def _readable(report: dict[str, Any], *, multilabel: bool) -> str:
    shares = {"exact match" if multilabel else "accuracy": "accuracy", "macro-F1": "macro_f1"}
    if multilabel:
        shares.update({"micro-F1": "micro_f1", "precision at 1": "precision_at_1"})
    if len(report["per_class"]) > _MOST_CLASSES_SHOWN:
        ranking = {"precision at 3": "precision_at_3", "precision at 5": "precision_at_5"}
        shares.update(ranking if multilabel else {})
        shares.update({"recall at 5": "recall_at_5", "nDCG at 5": "ndcg_at_5"})
    numbers = {"log loss": "log_loss", "calibration error": "calibration_error"}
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
    sections = [
        table(summary, "<>"),
        table([["class", "precision", "recall", "F1", "rows"], *lines], "<>>>>"),
    ]
    if hidden:
        sections.append(f"and {hidden:,} rarer classes, which --json lists")
    if confused := [list(pair.values()) for pair in report["most_confused"]]:
        sections.append(table([["most confused", "taken for", "rows"], *confused], "<<>"))
    return "\n\n".join(sections)


def run(flags: Flags) -> None:
    model = load_model(flags)
    if flags["plot"]:
        from fastlr.cli import plot

        check_output(flags["plot"], [flags["model"], *flags["data"]])
        plot.check_name(flags["plot"])
    evaluation = Evaluation(model)
    for batch in batches(model, flags, labelled=True):
        evaluation.add(batch)
    if not evaluation.rows:
        raise InputError(f"{flags['data'][0]}: there are no labelled rows to evaluate")
    if unknown := evaluation.unknown:
        message = (
            f"{unknown.total():,} labels, such as {next(iter(unknown))!r}, are unknown to the model"
        )
        warnings.warn(f"{message} and count as mistakes", DataWarning, stacklevel=1)
    if flags["plot"]:  # first, since a closed pipe ends the command
        plot.draw(evaluation, flags["plot"])
    report = evaluation.report()
    if flags["as_json"]:
        print(printable(json.dumps(report, default=str)))
    else:
        print(_readable(report, multilabel=model.decision.multilabel))
