"""Models and their metrics in words: `fastlr info` and `explain`, and the tables of `evaluate`."""

import difflib
import json
import math
import os
import sys
import warnings
from typing import Any

import numpy as np

from fastlr.cli.console import printable, strict, table
from fastlr.cli.options import Flags
from fastlr.errors import DataWarning, InputError
from fastlr.model import storage
from fastlr.model.explain import Explanation, explain, top_features
from fastlr.model.metrics import interval
from fastlr.model.trained import Model
from fastlr.parts.labels import Matcher, label_text, plain_label
from fastlr.spec.checks import size_in_words
from fastlr.spec.report import Coverage

_MOST_CLASSES_SHOWN = 100

_MOST_CLASSES_NAMED = 12


def opened_model(flags: Flags, *, encodes: bool = True) -> Model:
    """The command's MODEL. What is wrong with its encoder is said before any row is read."""
    model = storage.load(flags["model"]).with_encoder_in(flags["encoder"])
    is_needed = (encodes or flags["encoder"]) and not flags.get("scheduler")
    if is_needed and model.featuriser.encoder:
        model.featuriser.encoder.open()
    return model


def _range(ends: list[float]) -> str:
    return f"95% interval {ends[0]:.1%} to {ends[1]:.1%}"


def _abstention(point: Coverage) -> str:
    if math.isinf(point["threshold"]) and not point["answered"]:
        return "abstains on every row"
    right = "" if point["accuracy"] is None else f", {point['accuracy']:.1%} right"
    least = f"from a probability of {point['threshold']:.4g}"
    return f"{least} it answers {point['answered']:.1%} of the rows{right}"


def estimate(model: Model) -> str | None:
    """The held-out estimate, in one line."""
    if (quality := model.report.held_out) is None:
        return None
    name, share, more = "accuracy", quality.accuracy, ""
    if model.decision.multilabel:
        name, share = "precision at 1", quality.precision_at_1
        more = f", micro-F1 {quality.micro_f1:.1%}"
    more += "" if quality.abstention is None else f"; {_abstention(quality.abstention)}"
    ends = interval(share, quality.rows) if model.decision.multilabel else quality.accuracy_interval
    return f"{name} {share:.1%} ({_range(ends)}) on {quality.rows:,} rows{more}"


def budget_cost(model: Model) -> str | None:
    """What `max_size` has cost, in one line."""
    if (budget := model.report.budget) is None:
        return None
    size, name = size_in_words(budget.max_size), "accuracy"
    if budget.accuracy is None or budget.accuracy_without is None:
        return f"{size}; too few rows were held out to tell what that costs"
    name = "precision at 1" if model.decision.multilabel else name
    cost = 100 * (budget.accuracy_without - budget.accuracy)
    return (
        f"{size} costs {f'{cost:.1f} points of' if cost >= 0.05 else 'no'} held-out {name}: "
        f"{budget.accuracy:.1%}, against {budget.accuracy_without:.1%} with no budget"
    )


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


def _facts(model: Model) -> dict[str, Any]:
    report, decision, layout = model.report, model.decision, model.schema.layout
    calibration: dict[str, Any] = {"scale": decision.scale, "shift": decision.shift}
    calibration |= {"bend": list(decision.bend)} if decision.bend else {}
    least = decision.min_probability
    return {
        "model": "logistic regression" if decision.probabilistic else "perceptron",
        "rows": report.rows,
        "classes": model.labels,
        "multilabel": decision.multilabel,
        **model.scorer.facts(),
        "features": model.scorer.n_features,
        "nonzero_weights": model.scorer.nonzeros,
        "C": report.C,
        "solvers": list(report.solvers) or None,
        "epochs": report.epochs,
        "gap": report.gap,
        "gap_after_pruning": report.pruned_gap,
        "threshold": decision.threshold if decision.multilabel and least is None else least,
        "target_precision": report.promise and report.promise.target,
        "best_precision": report.promise and report.promise.best,
        **({"held_out": report.held_out.named(model.labels)} if report.held_out else {}),
        **({"budget": vars(report.budget)} if report.budget else {}),
        "calibration": calibration
        if model.featuriser.makes_features or decision.scale != 1
        else None,
        **model.featuriser.facts(),
        "input": layout and layout.to_json(),
        "options": report.options and report.options.to_json(),
    }


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        shown = {key: item for key, item in value.items() if item not in (None, [], "")}
        return ", ".join(
            f"{key}={_in_words(item) if isinstance(item, float) else repr(item)}"
            for key, item in shown.items()
        )
    if isinstance(value, list):
        more = f", … ({len(value):,} in all)" if len(value) > _MOST_CLASSES_NAMED else ""
        return ", ".join(map(str, value[:_MOST_CLASSES_NAMED])) + more
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format(value, {int: ",", float: ".4g"}.get(type(value), ""))


def run_info(model: Model, *, as_json: bool) -> None:
    facts = strict(_facts(model))
    if as_json:
        print(json.dumps(facts, default=str))
    else:
        if model.decision.bend and facts["calibration"]:
            facts["calibration"]["bend"] = [round(x, 3) for x in model.decision.bend]
        facts |= {"held_out": estimate(model), "budget": budget_cost(model)}
        known = {key: value for key, value in facts.items() if value is not None}
        print(
            table([[key.replace("_", " "), _in_words(value)] for key, value in known.items()], "<<")
        )


def readable(explanation: Explanation, top: int) -> str:
    label, score, probability, contributions = explanation
    rows = [[f"{share:+.3f}", name] for name, share in contributions[:top]]
    if rest := contributions[top:]:
        rows.append([f"{sum(share for _, share in rest):+.3f}", f"({len(rest):,} other features)"])
    rows.append([f"{score:+.3f}", "= score"])
    sure = "" if probability is None else f" (probability {probability:.3f})"
    return f"{printable(label_text(label))}{sure}\n{table(rows, '><')}"


def classes_in_words(model: Model) -> str:
    more = ", … (fastlr info --json lists all)" * (len(model.classes) > _MOST_CLASSES_NAMED)
    return ", ".join(map(repr, model.labels[:_MOST_CLASSES_NAMED])) + more


def class_number(model: Model, name: str, flag: str) -> int:
    if (number := Matcher(model.classes.tolist()).place(name)) < 0:
        listed = classes_in_words(model)
        names = {label_text(x).casefold(): x for x in model.labels}
        close = difflib.get_close_matches(name.casefold()[:200], names, 1, 0.3)
        nearest = f"; the nearest is {names[close[0]]!r}" if close else ""
        raise InputError(f"{flag}: the model has no class {name!r}, but {listed}{nearest}")
    return number


def _commonest(model: Model) -> list[int]:
    """The classes with the most rows, as far as the model knows, in that order."""
    rows = np.zeros(len(model.classes))
    if (known := model.scorer.class_rows) is not None:
        rows = known
    elif quality := model.report.held_out:
        rows[quality.per_class.classes] = quality.per_class.rows
    return np.argsort(-rows.astype(float), kind="stable")[:_MOST_CLASSES_SHOWN].tolist()


def _explain_row(model: Model, text: str, top: int, number: int | None, as_json: bool) -> None:
    if os.path.isfile(text) and text != "-":
        warnings.warn(
            f"{text!r} is explained as it is typed, though a file of that name exists; to explain "
            "the file's content, give - and send it to standard input",
            DataWarning,
            stacklevel=1,
        )
    row = model.featuriser.typed_row(sys.stdin.read() if text == "-" else text)
    explanation = explain(model, row, None if number is None else model.classes.tolist()[number])
    as_dict = explanation._replace(label=plain_label(explanation.label))._asdict()
    print(json.dumps(as_dict, default=str) if as_json else readable(explanation, top))


def run_explain(
    model: Model, text: str | None, top: int, label: str | None, *, as_json: bool
) -> None:
    number = None if label is None else class_number(model, label, "--class")
    if text is not None:
        _explain_row(model, text, top, number, as_json)
        return
    features = [(label_text(label), pairs) for label, pairs in top_features(model, top).items()]
    hidden = 0 if as_json or number is not None else max(len(features) - _MOST_CLASSES_SHOWN, 0)
    if hidden or number is not None:
        features = [features[k] for k in (_commonest(model) if number is None else [number])]
    if as_json:
        print(json.dumps(dict(features)))
        return
    for label, pairs in features:
        lines = table([[f"{weight:+9.3f}", name] for name, weight in pairs], "><")
        print(printable(label), lines, "", sep="\n")
    if hidden:
        print(f"and {hidden:,} rarer classes; --class NAME shows one, and --json all")
