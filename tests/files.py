"""Writing the same rows in each format, and reading them back as plain values."""

import csv
import importlib.util
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from fastlr.read.opening import Files
from fastlr.read.paths import opened
from fastlr.read.request import Request
from fastlr.settings.layout import Layout

FORMATS = "csv", "tsv", "jsonl", "json", "parquet", "xlsx"
TYPED = "jsonl", "json", "parquet"
WORDS = {"bread": "rye loaf crust", "cake": "sweet icing sponge"}


def rows(label="label", text="text", count=40, **others):
    """Two classes. Each of `others` makes its cell from the row's number."""
    made = []
    for k in range(count):
        name, words = list(WORDS.items())[k % 2]
        made.append({label: name, text: f"{words} n{k}", **{x: y(k) for x, y in others.items()}})
    return made


def topics(count, classes=3, seed=0, clarity=0.3):
    """Texts and labels. A word is one of its class's own with the probability `clarity`."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    own = labels[:, None] * 10 + rng.integers(10, size=(count, 8))
    words = np.where(
        rng.random(own.shape) < clarity, own, rng.integers(classes * 10, size=own.shape)
    )
    names = np.array([f"w{k}" for k in range(classes * 10)], object)
    return list(map(" ".join, names[words].tolist())), [f"c{k}" for k in labels.tolist()]


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def workbook(sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def write(path, objects, kind=None):
    kind, names = kind or Path(path).suffix[1:], list(objects[0])
    table = (
        [names, *([row[name] for name in names] for row in objects)] if kind not in TYPED else []
    )
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(objects), buffer := io.BytesIO(), row_group_size=7)
        return put(path, buffer.getvalue())
    if kind == "xlsx":
        return put(path, workbook({"Rows": table}))
    if kind in TYPED:
        lines = (json.dumps(row) + "\n" for row in objects)
        return put(path, json.dumps(objects, indent=1) if kind == "json" else "".join(lines))
    csv.writer(text := io.StringIO(), delimiter="," if kind == "csv" else "\t").writerows(table)
    return put(path, text.getvalue())


def read(path, request=None, part_bytes=200, **layout):
    """(*labels, text) for each row."""
    request, found = request or Request(Layout(**layout)), []
    with opened([str(path)], request) as sources:
        for part in Files(sources, request, part_bytes, 2):
            for row in range(len(part)):
                labels = part.labels and part.labels[row : row + 1]
                names = [labels.names[k] for k in labels.ids] if labels else []
                found.append((*sorted(names, key=str), part.texts.text(row)))
    return found


def as_rows(count, classes=3, seed=0):
    return [{"label": y, "text": x} for x, y in zip(*topics(count, classes, seed), strict=True)]


def by_label(rows):
    return sorted(rows, key=lambda row: row["label"])


def served(model, folder):
    """The model as its exported folder loads it."""
    model.export(folder / "served")
    spec = importlib.util.spec_from_file_location("served", folder / "served/__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.load()
