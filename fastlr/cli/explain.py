"""`fastlr explain`."""

import json
import sys

from fastlr.cli.console import printable, table
from fastlr.model import storage
from fastlr.model.explain import Explanation, explain, top_features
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


def run(path: str, text: str | None, top: int, *, as_json: bool) -> None:
    model = storage.load(path)
    if text is not None:
        explanation = explain(model, Records.of([sys.stdin.read() if text == "-" else text]))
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
