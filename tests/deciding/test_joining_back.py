"""`predict --keep`, `--probability-of` and `--scores`."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from files import FORMATS, put, rows, write

import fastlr


@pytest.fixture
def model(command):
    command("train", write("train.csv", rows()), "-o", "m")
    return fastlr.load("m")


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", FORMATS)
def test_ids_stay_as_typed(command, model, kind, either_parser):
    new = write(f"new.{kind}", rows(count=9, id=lambda k: f"{k:05}"))
    found = command("predict", "m", new, "--keep", "id", "--keep", "label").rows
    assert list(found[0]) == ["id", "input_label", "label", "probability"]
    assert [row["id"] for row in found] == [f"{k:05}" for k in range(9)]
    assert all(row["input_label"] == row["label"] for row in found)


def test_json_values_keep_their_types_and_spellings(command, model):
    cells = ["7", '"7"', "1.50", "null", "true", '[1, {"a": 2.0}]', '"\\u0001x"', '"\\u001b[2J"']
    put("new.jsonl", "".join(f'{{"text": "rye", "100%": {cell}}}\n' for cell in cells))
    lines = command("predict", "m", "new.jsonl", "--keep", "100%").out.splitlines()
    assert [line.partition(', "label"')[0] for line in lines] == [f'{{"100%": {x}' for x in cells]


def test_spreadsheets_and_parquet(command, model):
    cells = ["=1+1", "-5", "00007", "@x"]
    new = write("new.jsonl", rows(count=4, **{"=id": cells.__getitem__, "n": int, "score": float}))
    keep = "--keep", "=id", "--keep", "n", "--keep", "score", "--scores"
    command("predict", "m", new, *keep, "--top", 2, "-o", "out.csv", "--min-probability", 1)
    found = table("out.csv")
    assert [row["'=id"] for row in found] == ["'=1+1", "-5", "00007", "'@x"]
    assert list(found[0])[2:] == [
        "input_score",
        "label",
        "probability",
        "score",
        "label_2",
        "probability_2",
        "score_2",
    ]
    assert {row["label"] for row in found} == {""}
    command("predict", "m", new, *keep, "-o", "out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == command("predict", "m", new, *keep).rows


def test_probability_of_and_scores(command, model):
    texts = [row["text"] for row in rows()]
    found = command("predict", "m", "train.csv", "--probability-of", "cake", "--scores").rows
    assert [row["probability_of"] for row in found] == pytest.approx(
        model.predict_proba(texts)[:, 1]
    )
    assert [row["score"] for row in found] == pytest.approx(np.abs(model.decision_function(texts)))


def test_multilabel(command):
    tagged = [{**row, "label": [row["label"], "food"], "id": k} for k, row in enumerate(rows())]
    command("train", write("rows.jsonl", tagged), "-o", "m")
    flags = (
        "--scores",
        "--keep",
        "id",
        "--probability-of",
        "food",
        "--top",
        3,
        "--min-probability",
        0.5,
    )
    first = command("predict", "m", "rows.jsonl", *flags).rows[0]
    assert list(first) == ["id", "labels", "probabilities", "scores", "probability_of"]
    assert first["labels"] == ["food", "bread"]
    command("predict", "m", "rows.jsonl", *flags, "-o", "out.csv")
    assert [table("out.csv")[0][key] for key in ("label_2", "label_3")] == ["bread", ""]


def test_a_column_that_a_table_model_uses(command):
    new = write("rows.csv", rows(code=lambda k: f"00{k % 3}.50"))
    command("train", new, "-o", "m", "--all-columns")
    kept = command("predict", "m", new, "--keep", "code").rows
    assert [row.pop("code") for row in kept[:2]] == ["000.50", "001.50"]
    assert kept[:2] == command("predict", "m", new).rows[:2]


def test_unknown_names_lose_no_earlier_output(command, model):
    put("out.jsonl", json.dumps("earlier"))
    for flag, message in ("--keep", "no column 'pie'"), ("--probability-of", "no class 'pie'"):
        assert message in command("predict", "m", "train.csv", flag, "pie", "-o", "out.jsonl").err
    with open("out.jsonl") as file:
        assert json.load(file) == "earlier"
