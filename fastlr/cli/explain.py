"""`fastlr explain`."""

import json
import sys

from fastlr.cli.console import printable, table
from fastlr.errors import InputError
from fastlr.featurisers.table import Table
from fastlr.model import storage
from fastlr.model.explain import Explanation, explain, top_features
from fastlr.model.trained import Model
from fastlr.parts.frames import table_records
from fastlr.parts.labels import label_text, plain_label
from fastlr.parts.records import Records


def readable(explanation: Explanation, top: int) -> str:
    label, score, probability, contributions = explanation
    rows = [[f"{share:+.3f}", name] for name, share in contributions[:top]]
    if rest := contributions[top:]:
        rows.append([f"{sum(share for _, share in rest):+.3f}", f"({len(rest):,} other features)"])
    rows.append([f"{score:+.3f}", "= score"])
    sure = "" if probability is None else f" (probability {probability:.3f})"
    return f"{printable(label_text(label))}{sure}\n{table(rows, '><')}"


def _row(model: Model, text: str) -> Records:
    if not isinstance(whole := model.featuriser, Table):
        return Records.of([text])
    try:
        row = dict(**json.loads(text))
    except (ValueError, TypeError) as error:
        example = json.dumps(dict.fromkeys(whole.used[:3], "…"), ensure_ascii=False)
        raise InputError(f"this model takes whole rows; give one as JSON: {example}") from error
    return table_records({name: [value] for name, value in row.items()}, whole.used)


def run(path: str, text: str | None, top: int, *, as_json: bool) -> None:
    model = storage.load(path)
    if text is not None:
        explanation = explain(model, _row(model, sys.stdin.read() if text == "-" else text))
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
