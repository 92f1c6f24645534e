"""`fastlr predict`."""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

from fastlr.cli.console import printable
from fastlr.cli.flags import Flags, batches, check_output, load_model
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import plain_label
from fastlr.runtime.atomic import replacing

# The numbers of a row's classes, best first, and their probabilities (None for a perceptron).
Prediction = tuple[list[int], list[Any]]

_ANSWERS_AT_ONCE = 1 << 18
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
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


def _flushing(data: Iterable[Batch], out: TextIO) -> Iterator[Batch]:
    """The answers to a batch go out before the next is waited for."""
    for batch in data:
        yield batch
        out.flush()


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


def _write_table(
    out: TextIO, model: Model, rows: Iterable[Prediction], top: int | None, delimiter: str
) -> None:
    names = [str(plain_label(name)) for name in model.classes.tolist()]
    writer = csv.writer(out, delimiter=delimiter)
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


def _write_parquet(
    out: BinaryIO, model: Model, rows: Iterator[Prediction], top: int | None
) -> None:
    """With the keys of JSON Lines as its columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    labels = list(map(plain_label, model.classes.tolist()))
    are_whole = all(type(label) is int and abs(label) < 2**63 for label in labels)
    labels, kind = (labels, pa.int64()) if are_whole else (list(map(str, labels)), pa.string())
    fields = {} if model.decision.multilabel else {"label": kind, "probability": pa.float64()}
    if model.decision.multilabel or top:
        fields |= {"labels": pa.list_(kind), "probabilities": pa.list_(pa.float64())}
    with pq.ParquetWriter(out, schema := pa.schema(fields)) as writer:
        while run := list(itertools.islice(rows, _ANSWERS_AT_ONCE // (top or 1) + 1)):
            named = [[labels[k] for k in ids] for ids, _ in run]
            columns = {"labels": named, "probabilities": [shares for _, shares in run]}
            if not model.decision.multilabel:
                columns["label"], columns["probability"] = (
                    [best[0] for best in column] for column in list(columns.values())
                )
            writer.write_table(pa.table({name: columns[name] for name in fields}, schema))


def run(flags: Flags) -> None:
    model, path, top = load_model(flags), flags["output"], flags["top"]
    data = batches(model, flags, labelled=False)
    if path in (None, "-"):
        _write_json(sys.stdout, model, _predictions(model, _flushing(data, sys.stdout), top), top)
        return
    check_output(path, [flags["model"], *flags["data"]])
    suffix = "".join(path.lower().rpartition(".")[1:])
    with replacing(path) as binary:
        if suffix == ".parquet":
            _write_parquet(binary, model, _predictions(model, data, top), top)
            return
        out = io.TextIOWrapper(binary, "utf-8", "replace", newline="")
        rows = _predictions(model, _flushing(data, out), top)
        try:
            if suffix in _DELIMITERS:
                _write_table(out, model, rows, top, _DELIMITERS[suffix])
            else:
                _write_json(out, model, rows, top)
        finally:
            out.detach()
