"""`fastlr info` and `explain`, which describe a model."""

import json
import sys
from typing import Any

from fastlr.cli.console import printable, strict, table
from fastlr.cli.summary import estimate
from fastlr.model import storage
from fastlr.model.explain import Explanation, explain, top_features
from fastlr.model.trained import Model
from fastlr.parts.labels import label_text, plain_label

_MOST_CLASSES_SHOWN = 12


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
        "calibration": calibration
        if model.featuriser.makes_features or decision.scale != 1
        else None,
        **model.featuriser.facts(),
        "input": layout and layout.to_json(),
        "options": report.options and report.options.to_json(),
    }


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        shown = {key: item for key, item in value.items() if item not in (None, [])}
        return ", ".join(
            f"{key}={_in_words(item) if isinstance(item, float) else repr(item)}"
            for key, item in shown.items()
        )
    if isinstance(value, list):
        more = f", … ({len(value):,} in all)" if len(value) > _MOST_CLASSES_SHOWN else ""
        return ", ".join(map(str, value[:_MOST_CLASSES_SHOWN])) + more
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format(value, {int: ",", float: ".4g"}.get(type(value), ""))


def run_info(path: str, *, as_json: bool) -> None:
    facts = strict(_facts(model := storage.load(path)))
    if as_json:
        print(json.dumps(facts, default=str))
    else:
        if model.decision.bend and facts["calibration"]:
            facts["calibration"]["bend"] = [round(x, 3) for x in model.decision.bend]
        facts["held_out"] = estimate(model)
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


def run_explain(path: str, text: str | None, top: int, *, as_json: bool) -> None:
    model = storage.load(path)
    if text is not None:
        row = model.featuriser.typed_row(sys.stdin.read() if text == "-" else text)
        explanation = explain(model, row)
        as_dict = explanation._replace(label=plain_label(explanation.label))._asdict()
        print(json.dumps(as_dict, default=str) if as_json else readable(explanation, top))
        return
    features = {label_text(label): pairs for label, pairs in top_features(model, top).items()}
    if as_json:
        print(json.dumps(features))
        return
    for label, pairs in features.items():
        print(
            printable(label),
            table([[f"{weight:+9.3f}", name] for name, weight in pairs], "><"),
            "",
            sep="\n",
        )
