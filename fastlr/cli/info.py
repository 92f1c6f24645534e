"""`fastlr info`."""

import json
import math
from typing import Any

from fastlr.cli.console import table
from fastlr.featurisers.table import Table
from fastlr.model import storage
from fastlr.model.scorers.tree import Tree
from fastlr.model.trained import Model
from fastlr.parts.labels import plain_label

_MOST_CLASSES_SHOWN = 12


def _strict(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "inf"
    return value


def _tree(tree: Tree) -> dict[str, Any]:
    return {
        "trees": tree.trees,
        "levels": tree.shape.levels[1:],
        "beam": tree.beam,
        "tau": tree.tau,
    }


def _featuriser(model: Model) -> dict[str, Any]:
    if not isinstance(whole := model.featuriser, Table):
        return {"vectorizer": (whole and whole.settings()) or None}
    return {
        "vectorizer": None,
        "columns": dict(whole.columns),
        "column_weights": {x.name: x.weight for x in whole.fields if x.name in whole.used},
        "pair_weight": whole.pair_weight,
    }


def _facts(model: Model) -> dict[str, Any]:
    report, decision, layout = model.report, model.decision, model.schema.layout
    calibration = {"scale": decision.scale, "shift": decision.shift}
    return {
        "model": "logistic regression" if decision.probabilistic else "perceptron",
        "rows": report.rows,
        "classes": [plain_label(label) for label in model.classes.tolist()],
        "multilabel": decision.multilabel,
        "tree": _tree(model.scorer) if isinstance(model.scorer, Tree) else None,
        "features": model.scorer.n_features,
        "nonzero_weights": model.scorer.nonzeros,
        "C": report.C,
        "solvers": list(report.solvers) or None,
        "epochs": report.epochs,
        "gap": report.gap,
        "gap_after_pruning": report.pruned_gap,
        "threshold": decision.threshold if decision.multilabel else None,
        "calibration": calibration if model.featuriser or calibration["scale"] != 1 else None,
        **_featuriser(model),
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


def run(path: str, *, as_json: bool) -> None:
    facts = _strict(_facts(storage.load(path)))
    if as_json:
        print(json.dumps(facts, default=str))
    else:
        known = {key: value for key, value in facts.items() if value is not None}
        print(
            table([[key.replace("_", " "), _in_words(value)] for key, value in known.items()], "<<")
        )
