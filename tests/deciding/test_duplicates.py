"""Copies of a row are no new evidence: in the estimate, the promise, `cv` and the audit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from files import write

import fastlr
from fastlr import DataWarning, LogisticRegression, TableClassifier, TextClassifier

EFFECTS = np.random.default_rng(0).normal(0, 0.45, 2000)


def draws(count, width, values, seed):
    """Rows of numbers below `values`, and labels that they tell only roughly."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(values, size=(count, width))
    return rows, (EFFECTS[rows].sum(axis=1) > rng.logistic(size=count)).astype(int)


def texts(count, seed=0):
    rows, y = draws(count, 12, 600, seed)
    return [" ".join(f"wörd{k}" for k in row) for row in rows], y


def four_times(originals):
    def changed(text, k):
        return " ".join(f"new{k}" if k % 12 == at else x for at, x in enumerate(text.split()))

    return [y for k, x in enumerate(originals) for y in (x, x.upper(), f"{x} ", changed(x, k))]


def table(count, seed=0, times=1):
    rows, y = draws(count, 6, 30, seed)
    frame = pd.DataFrame(rows.repeat(times, axis=0), columns=list("abcdef")).map("v{}".format)
    return frame.assign(z=np.random.default_rng(seed).random(len(frame))), y.repeat(times)


def matrix(count, seed=0, times=1):
    rows, y = draws(count, 12, 600, seed)
    rows = rows.repeat(times, axis=0)
    rows[:, 0] = np.random.default_rng(seed).integers(600, size=len(rows))
    ones = np.ones(rows.size), rows.ravel(), np.arange(len(rows) + 1) * 12
    return sp.csr_array(ones, (len(rows), 600)), y.repeat(times)


ORIGINALS, Y = texts(600)
COPIED = four_times(ORIGINALS), Y.repeat(4)
CASES = {
    "texts": (TextClassifier(), COPIED, texts(2000, 1)),
    "table": (TableClassifier(), table(600, times=4), table(2000, 1)),
    "matrix": (LogisticRegression("auto"), matrix(600, times=4), matrix(2000, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_and_cv_are_those_of_new_rows(case):
    model, copied, new = CASES[case]
    truth = model.fit(*copied).score(*new)
    assert 0.55 < truth < 0.75
    assert model.held_out_["accuracy"] == pytest.approx(truth, abs=0.06)
    folds = fastlr.cross_validate(model, *copied, 3)
    assert folds["accuracy"] == pytest.approx(truth, abs=0.06)
    for report in model.held_out_, folds:
        assert np.ptp(report["accuracy_interval"]) > 0.06  # that of 600 rows, not 2,400


def test_the_promise_holds_for_new_rows():
    model, (new, y) = TextClassifier(target_precision=0.7).fit(*COPIED), texts(4000, 1)
    answers = model.predict(new)
    given = np.array([x is not None for x in answers])
    assert 0.05 < given.mean() < 0.95
    assert (answers[given] == y[given]).mean() >= 0.7


def test_copies_do_not_vouch_for_a_wrong_label():
    y = np.arange(200) % 2
    originals = [f"{['cold', 'warm'][a]} {text}" for a, text in zip(y, ORIGINALS, strict=False)]
    y[7] = 0
    found = fastlr.audit(TextClassifier(), four_times(originals), y.repeat(4), 4)
    assert sorted(x["row"] for x in found) == [28, 29, 30, 31]


def test_a_few_texts_that_fill_the_file_recur(command):
    six = ["aa bb", "cc dd", "ee ff", "gg hh", "ii jj", "kk ll"]
    rows = [{"text": text, "label": k % 2} for k, text in enumerate(six * 200)]
    assert "a few texts fill 100%" in command("train", write("a.csv", rows), "-o", "m").err
    assert (fastlr.load("m").predict_proba(six).max(axis=1) > 0.99).all()
    table = TableClassifier({"a": "text"}).fit({"a": six * 200}, [0, 1] * 600)
    assert (table.predict_proba({"a": six}).max(axis=1) > 0.99).all()


def test_orders_of_one_customer_are_no_copies():
    """Their labels differ, and the customer is what a model should learn."""
    rng = np.random.default_rng(0)
    who = rng.integers(300, size=3000)
    y = rng.random(3000) < rng.choice([0.2, 0.8], 300)[who]
    frame = pd.DataFrame({"name": who, "street": who * 7, "phone": who * 11}).map("v{}".format)
    model = TableClassifier().fit(frame.assign(z=rng.random(3000)), y)
    assert model.held_out_["accuracy"] > 0.72


def test_groups_are_joined_by_copies_and_an_order_is_warned_of():
    model, users = TextClassifier(classifier=LogisticRegression(30)), np.arange(2400)
    assert fastlr.cross_validate(model, *COPIED, 3, groups=users)["accuracy"] < 0.7
    with pytest.warns(DataWarning, match="400 test rows have the same text"):
        fastlr.cross_validate(model, ORIGINALS[:200] * 3, [*Y[:200]] * 3, 2, ordered=True)


def rows_file(path, case):
    X, y = CASES[case][1]
    if case == "matrix":
        lines = (" ".join(f"{k}:1" for k in np.unique(row)) for row in X.indices.reshape(-1, 12))
        path.write_text("".join(f"{a} {b}\n" for a, b in zip(y, lines, strict=True)))
        return path
    frame = pd.DataFrame({"text": X}) if case == "texts" else X
    return write(path, frame.assign(label=y).to_dict("records"), "jsonl")


@pytest.mark.parametrize(
    ("case", "elsewhere"),
    [("texts", "disk"), ("matrix", "disk"), ("table", "cluster")],
    indirect=["elsewhere"],
)
def test_on_disk_and_on_a_cluster(case, tmp_path, elsewhere, monkeypatch):
    monkeypatch.setattr("fastlr.data.dataset._STAGES_HELD", 30)
    elsewhere = {"memory": "4M"} if "memory" in elsewhere else elsewhere
    settings = LogisticRegression("auto" if case == "matrix" else 3, tol=0.01)
    model = fastlr.fit_files(rows_file(tmp_path / "rows", case), settings, **elsewhere)
    assert model.held_out_["accuracy"] < 0.72


@pytest.mark.parametrize(("memory", "are_compared"), [("1G", True), ("100M", False)])
def test_very_many_rows_are_compared_if_their_sample_has_copies(
    command, monkeypatch, memory, are_compared
):
    monkeypatch.setattr("fastlr.training.splits._MOST_COMPARED_ROWS", 100)
    monkeypatch.setattr("fastlr.training.splits._BYTES_A_COMPARED_ROW", 100_000)
    monkeypatch.setattr("fastlr.data.survey._SAMPLED_ROWS", 600)
    path = rows_file(Path("rows"), "texts")
    said = command("train", path, "-o", "m", "--memory", memory).err
    assert ("held out together" if are_compared else "there is no held-out estimate") in said
    assert hasattr(model := fastlr.load("m"), "held_out_") == are_compared
    assert not are_compared or model.held_out_["accuracy"] < 0.72


def test_the_order_of_the_rows_changes_no_group():
    order = np.random.default_rng(0).permutation(2400)
    first = TextClassifier().fit(*COPIED).held_out_
    second = TextClassifier().fit([COPIED[0][k] for k in order], COPIED[1][order]).held_out_
    assert (first["rows"], first["accuracy"]) == pytest.approx(
        (second["rows"], second["accuracy"]), abs=0.005
    )
