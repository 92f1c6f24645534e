"""`fastlr predict`."""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from fastlr.cli.console import printable
from fastlr.cli.flags import Flags, batches, check_output, load_model
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import plain_label
from fastlr.runtime.atomic import replacing

# The numbers of a row's classes, best first, and their probabilities (None for a perceptron).
Prediction = tuple[list[int], list[Any]]

_ANSWERS_AT_ONCE = 1 << 18
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _predictions(model: Model, data: Iterable[Batch], top: int | None) -> Iterator[Prediction]:
    rows = max(1, _ANSWERS_AT_ONCE // min(top or 1, len(model.classes)))
    for batch in data:
        for start in range(0, len(batch), rows):
            part = batch.run(start, start + rows)
            found = model.answers(part, top, probabilities=model.decision.probabilistic)
            ids = found.ids.tolist()
            shares = (
                [None] * len(ids) if found.probabilities is None else found.probabilities.tolist()
            )
            for first, last in itertools.pairwise(found.indptr.tolist()):
                yield ids[first:last], shares[first:last]


def _write_json(out: TextIO, model: Model, rows: Iterable[Prediction], top: int | None) -> None:
    names = [
        printable(json.dumps(plain_label(x), ensure_ascii=False, default=str))
        for x in model.classes.tolist()
    ]
    for ids, probabilities in rows:
        labels, numbers = (
            [names[k] for k in ids],
            ["null" if p is None else repr(p) for p in probabilities],
        )
        fields = []
        if not model.decision.multilabel:
            fields.append(f'"label": {labels[0]}, "probability": {numbers[0]}')
        if model.decision.multilabel or top:
            fields.append(
                f'"labels": [{", ".join(labels)}], "probabilities": [{", ".join(numbers)}]'
            )
        out.write(f"{{{', '.join(fields)}}}\n")


def _cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_csv(out: TextIO, model: Model, rows: Iterable[Prediction], top: int | None) -> None:
    names = [str(plain_label(name)) for name in model.classes.tolist()]
    writer = csv.writer(out)
    if model.decision.multilabel and not top:
        layout = model.schema.layout
        separator = (layout and layout.label_separator) or "|"
        writer.writerow(["labels", "probabilities"])
        for ids, probabilities in rows:
            numbers = separator.join(repr(p) for p in probabilities if p is not None)
            writer.writerow([_cell(separator.join(names[k] for k in ids)), numbers])
        return
    ranks = ["", *(f"_{rank + 1}" for rank in range(1, min(top or 1, len(names))))]
    writer.writerow([name + rank for rank in ranks for name in ("label", "probability")])
    for ids, probabilities in rows:
        pairs = zip(ids, probabilities, strict=True)
        writer.writerow([cell for k, p in pairs for cell in (_cell(names[k]), p)])


def run(flags: Flags) -> None:
    model, path, top = load_model(flags), flags["output"], flags["top"]
    rows = _predictions(model, batches(model, flags, labelled=False), top)
    if path in (None, "-"):
        _write_json(sys.stdout, model, rows, top)
        return
    check_output(path, [flags["model"], *flags["data"]])
    write = _write_csv if path.lower().endswith(".csv") else _write_json
    with replacing(path) as binary:
        out = io.TextIOWrapper(binary, "utf-8", "replace", newline="")
        try:
            write(out, model, rows, top)
        finally:
            out.detach()
