"""Models in words: `fastlr info` and `explain`."""

import json
import os
import sys
import warnings
from typing import Any

import numpy as np

from fastlr.cli.console import strict, table
from fastlr.cli.options import Flags
from fastlr.cli.reports import MOST_CLASSES_SHOWN, budget_cost, estimate, positive_estimate
from fastlr.errors import DataWarning, InputError, printable
from fastlr.featurise.encoded import Encoded
from fastlr.featurise.featuriser import Featuriser
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.table import TableUnion
from fastlr.model import storage
from fastlr.model.explain import Explanation, explain, top_features
from fastlr.model.scorer import Scorer
from fastlr.model.trained import Model
from fastlr.model.tree import Tree
from fastlr.parts.labels import class_number, label_text, plain_label
from fastlr.parts.records import Records, row_records
from fastlr.settings.layout import IGNORE

_MOST_CLASSES_NAMED = 12
_CURVES = "bend", "tail", "offsets"
_LEAST_STEP = 0.0005  # that shows in three decimals


def opened_model(flags: Flags, *, encodes: bool = True) -> Model:
    """Load the model that the command names as MODEL. What is wrong with its encoder is said before
    any row is read."""
    model = storage.load(flags["model"]).with_encoder_in(flags["encoder"])
    is_needed = (encodes or flags["encoder"]) and not flags.get("scheduler")
    if is_needed and model.featuriser.encoder:
        model.featuriser.encoder.open()
    return model


def _feature_facts(featuriser: Featuriser) -> dict[str, object]:
    base = featuriser.without_encoder
    facts: dict[str, object] = {"vectorizer": base.settings() if isinstance(base, Ngrams) else None}
    if isinstance(base, TableUnion):
        weights = {x.name: x.weight for x in base.fields if x.kind != IGNORE}
        facts |= {"columns": base.kinds, "column_weights": weights}
        facts["pair_weight"] = base.hashed.pair_weight
    if isinstance(featuriser, Encoded):
        weights = {x.field.name: x.weight for x in featuriser.embeddings}
        own = {"weights": weights} if base.kinds else {"weight": featuriser.embeddings[0].weight}
        facts["encoder"] = featuriser.encoder.description.to_json() | own
    return facts


def _tree_facts(tree: Scorer) -> dict[str, object] | None:
    if not isinstance(tree, Tree):
        return None
    return {
        "trees": tree.trees,
        "levels": tree.shape.levels[1:],
        "beam": tree.beam,
        "tau": tree.tau,
    }


def _facts(model: Model) -> dict[str, object]:
    report, decision, layout = model.report, model.decision, model.schema.layout
    calibration: dict[str, Any] = {"scale": decision.scale, "shift": decision.shift}
    calibration |= {key: list(x) for key in _CURVES if (x := getattr(decision, key))}
    least, promised = decision.min_probability, {}
    if promise := report.promise:
        promised = {f"target_{promise.measure}": promise.target}
        promised |= {f"best_{promise.measure}": promise.best}
    return {
        "model": "logistic regression" if decision.probabilistic else "perceptron",
        "rows": report.rows,
        "classes": None if model.is_graded else model.labels,
        **({"grade_range": list(ends)} if (ends := decision.grade_range) else {}),
        "multilabel": decision.multilabel,
        "tree": _tree_facts(model.scorer),
        "features": model.scorer.n_features,
        "nonzero_weights": model.scorer.nonzeros,
        "C": report.C,
        "solvers": list(report.solvers) or None,
        "epochs": report.epochs,
        "gap": report.gap,
        "gap_after_pruning": report.pruned_gap,
        "threshold": decision.threshold if decision.multilabel and least is None else least,
        "target_precision": None,
        "best_precision": None,
        **promised,
        "positive": None if decision.positive is None else model.labels[decision.positive],
        **({"held_out": report.held_out.named(model.labels)} if report.held_out else {}),
        **({"held_out": vars(report.held_out_grades)} if report.held_out_grades else {}),
        **({"budget": vars(report.budget)} if report.budget else {}),
        "calibration": calibration
        if model.featuriser.makes_features or decision.scale != 1
        else None,
        **_feature_facts(model.featuriser),
        "input": layout and layout.to_json(),
        "options": report.options and report.options.to_json(),
    }


def _in_words(value: object) -> str:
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
        for key in set(_CURVES) & (facts["calibration"] or {}).keys():
            numbers = facts["calibration"][key][:_MOST_CLASSES_NAMED]
            facts["calibration"][key] = [round(x, 3) for x in numbers]
        facts |= {"held_out": estimate(model), "budget": budget_cost(model)}
        facts["positive"] = positive_estimate(model) or facts["positive"]
        known = {key: value for key, value in facts.items() if value is not None}
        print(
            table([[key.replace("_", " "), _in_words(value)] for key, value in known.items()], "<<")
        )


def readable(explanation: Explanation, top: int, model: Model) -> str:
    label, score, probability, contributions = explanation
    rows = [[f"{share:+.3f}", name] for name, share in contributions[:top]]
    if rest := contributions[top:]:
        rows.append([f"{sum(share for _, share in rest):+.3f}", f"({len(rest):,} other features)"])
    rows.append([f"{score:+.3f}", "= score"])
    if (odds := explanation.log_odds) is not None and abs(odds - score) >= _LEAST_STEP:
        others = "" if model.decision.independent else " and the other classes' scores"
        rows += [[f"{odds - score:+.3f}", f"(calibration{others})"], [f"{odds:+.3f}", "= log odds"]]
    sure = "" if probability is None else f" (probability {probability:.3f})"
    heading = f"grade {label:.4g}" if model.is_graded else printable(label_text(label)) + sure
    return f"{heading}\n{table(rows, '><')}"


def _commonest(model: Model) -> list[int]:
    """Return the classes with the most rows, as far as the model knows, in that order."""
    rows = np.zeros(len(model.classes))
    if isinstance(model.scorer, Tree):
        rows = model.scorer.label_rows
    elif quality := model.report.held_out:
        rows[quality.per_class.classes] = quality.per_class.rows
    return np.argsort(-rows.astype(float), kind="stable")[:MOST_CLASSES_SHOWN].tolist()


def _typed_row(featuriser: Featuriser, text: str) -> Records:
    """Parse one row as a user types it on the command line."""
    if not featuriser.makes_features:
        raise InputError("this model was not trained on text; leave the text out")
    if (kinds := featuriser.kinds) is None:
        return Records.of([text])
    try:
        row = dict(**json.loads(text))
    except (ValueError, TypeError) as error:
        some = [name for name, kind in kinds.items() if kind != IGNORE][:3]
        example = json.dumps(dict.fromkeys(some, "…"), ensure_ascii=False)
        raise InputError(f"this model takes a table; give a row as JSON: {example}") from error
    return row_records(row, kinds)


def _explain_row(model: Model, text: str, top: int, number: int | None, as_json: bool) -> None:
    if os.path.isfile(text) and text != "-":
        warnings.warn(
            f"{text!r} is explained as it is typed, though a file of that name exists; to explain "
            "the file's content, give - and send it to standard input",
            DataWarning,
            stacklevel=1,
        )
    row = _typed_row(model.featuriser, sys.stdin.read() if text == "-" else text)
    explanation = explain(model, row, None if number is None else model.classes.tolist()[number])
    as_dict = explanation._replace(label=plain_label(explanation.label))._asdict()
    as_dict["log_odds"] = explanation.log_odds
    if model.is_graded:
        as_dict["grade"] = explanation.label
    print(json.dumps(as_dict, default=str) if as_json else readable(explanation, top, model))


def run_explain(
    model: Model, text: str | None, top: int, label: str | None, *, as_json: bool
) -> None:
    number = None if label is None else class_number(model.labels, label, "--class")
    if text is not None:
        _explain_row(model, text, top, number, as_json)
        return
    features = [(label_text(label), pairs) for label, pairs in top_features(model, top).items()]
    hidden = 0 if as_json or number is not None else max(len(features) - MOST_CLASSES_SHOWN, 0)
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
