"""Tables, through the library and the command."""

import datetime
import json
import pickle
from pathlib import Path

import files
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from conftest import DATA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

import fastlr
from fastlr import DataWarning, LogisticRegression, TableClassifier, TextClassifier
from fastlr.data.validation import to_csr
from fastlr.parts.records import table_records

pytestmark = pytest.mark.filterwarnings("error::fastlr.DataWarning")

KINDS = {
    "id": "ignore",
    "subject": "text",
    "product": "category",
    "amount": "number",
    "opened": "date",
}


def tickets(count=400, seed=0):
    """Each column tells a little of the label."""
    rng, made = np.random.default_rng(seed), []
    for k in range(count):
        word, product, large, late = rng.integers(2, size=4).tolist()
        is_urgent = word + product + large + late + rng.normal(0, 0.3) > 2
        row = {
            "id": k + 1,
            "subject": f"the {['slow', 'broken'][word]} thing number {rng.integers(1000)}",
            "product": ["mouse", "server"][product],
            "amount": None if k % 20 == 7 else round(rng.uniform(1, 90) + 100 * large, 2),
            "opened": str(datetime.date(2023 + late, *rng.integers(1, (13, 29)))),
            "label": ["calm", "urgent"][int(is_urgent)],
        }
        made.append(row)
    return made


def split(rows):
    frame = pd.DataFrame(rows)
    return frame.drop(columns="label"), frame["label"]


X, Y = split(tickets())
NEW, NEW_Y = split(tickets(300, seed=1))


@pytest.fixture(scope="module")
def model():
    return TableClassifier().fit(X, Y)


def test_each_column_gets_its_kind_and_adds_to_the_text(model):
    assert model.columns_ == KINDS
    alone = TextClassifier().fit(X["subject"], Y).score(NEW["subject"], NEW_Y)
    assert model.score(NEW, NEW_Y) > max(0.75, alone + 0.08)


@pytest.mark.parametrize(
    ("kind", "either_parser"),
    [(kind, "python") for kind in (*files.FORMATS, "polars", "arrow", "typed", "dicts")]
    + [(kind, "scanner") for kind in ("csv", "tsv", "jsonl", "json")],
    indirect=["either_parser"],
)
def test_the_same_table_gives_the_same_model(model, kind, tmp_path, either_parser):
    if kind in files.FORMATS:
        other = fastlr.fit_files(files.write(tmp_path / "rows", tickets(), kind), all_columns=True)
    elif kind == "dicts":
        other = TableClassifier().fit(X.to_dict("records"), Y)
        assert other.predict(NEW.to_dict("records")).tolist() == model.predict(NEW).tolist()
        assert other.predict([]).shape == (0,)
    elif kind == "typed":
        typed = X.assign(
            opened=pd.to_datetime(X["opened"]), product=X["product"].astype("category")
        )
        other = TableClassifier().fit(typed, Y)
    else:
        table = pa.Table.from_pandas(X)
        other = TableClassifier().fit(table if kind == "arrow" else pl.from_arrow(table), Y)
    assert other.columns_ == KINDS
    np.testing.assert_allclose(other.predict_proba(NEW), model.predict_proba(NEW), atol=1e-6)


def test_a_file_with_decimal_commas_and_the_day_first(model, command):
    opened = pd.to_datetime(X["opened"]).dt.strftime("%d/%m/%Y")
    X.assign(opened=opened, label=Y).to_csv("rows.csv", sep=";", decimal=",", index=False)
    said = command("train", "rows.csv", "-o", "model", "--all-columns").err
    assert "'amount' (decimal comma)" in said
    assert "'opened' (day first)" in said
    assert "warning" not in said
    np.testing.assert_allclose(fastlr.load("model").predict_proba(NEW), model.predict_proba(NEW))


def test_columns_match_by_name(model):
    shuffled = NEW[NEW.columns[::-1]].drop(columns="id").assign(extra=1).rename(columns=str.upper)
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(NEW))
    assert model.predict(NEW[:0]).shape == (0,)
    with pytest.raises(ValueError, match="no column 'amount'"):
        model.predict(NEW.drop(columns="amount"))
    with pytest.raises(ValueError, match="table, not list"):
        model.predict(["a text"])


def test_empty_unseen_and_out_of_range(model):
    odd = {"subject": [None, ""], "product": ["new", None], "amount": [1e300, None]}
    odd["opened"] = ["1900-01-01", None]
    assert np.isfinite(model.predict_proba(odd)).all()
    far, edge = (model.predict_proba(NEW.assign(amount=x)) for x in (1e9, X["amount"].max()))
    np.testing.assert_array_equal(far, edge)


def test_stray_words_and_open_dates_are_said(model):
    stray = X.assign(amount=["lots"] * 3 + X["amount"][3:].tolist())
    for call in lambda: TableClassifier().fit(stray, Y), lambda: model.predict(stray):
        with pytest.warns(DataWarning, match="3 cells of the column 'amount' are no numbers"):
            call()
    with pytest.warns(DataWarning, match="'opened' to have the month first"):
        model.predict(NEW.assign(opened="01/02/2024"))


def test_explanations_are_in_the_tables_words(model):
    row = {"subject": "broken", "product": "server", "amount": 150, "opened": "2024-06-01"}
    why = model.explain(row)
    names = " | ".join(name for name, _ in why.contributions)
    for words in 'subject: "broken"', "product = server", "amount from 1", "opened from 2024-0":
        assert words in names
    assert sum(share for _, share in why.contributions) == pytest.approx(why.score, abs=1e-5)
    assert model.explain(NEW.iloc[3]) == model.explain(NEW[3:4])
    assert "product = server" in dict(model.top_features(8)["urgent"])


@pytest.mark.parametrize(
    ("cells", "how"),
    [
        (np.where((Y == "urgent") & (np.arange(400) % 3 > 0), "yes", ""), "only for 'urgent'"),
        (Y.map({"calm": "P3", "urgent": "P1"}), "value alone"),
        (np.where((Y == "urgent") ^ (np.arange(400) % 100 == 0), "P1", "P3"), "value alone"),
        (np.where((Y == "urgent") ^ (np.arange(400) % 100 == 0), "yes", ""), "only for 'urgent'"),
        ((Y == "urgent") * 5 + np.random.default_rng(0).random(400), "value alone"),
    ],
)
def test_a_leak_is_named(cells, how):
    with pytest.warns(DataWarning, match=f"'after' may give the label away.*{how}.*columns="):
        TableClassifier().fit(X.assign(after=cells), Y)


@pytest.mark.filterwarnings("error:.*may give the label away")
def test_an_ignored_column_is_no_leak():
    leaking = X.assign(after=Y)
    assert TableClassifier({"after": "ignore"}).fit(leaking, Y).score(leaking, Y) < 1


def test_pairs_are_crossed_only_where_that_helps():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abcd"), 1500) for name in "xyz"})
    crossed = TableClassifier().fit(frame, frame["x"] == frame["y"])
    assert crossed.score(frame, frame["x"] == frame["y"]) == 1
    assert crossed.explain({"x": "a", "y": "a", "z": "b"}).contributions[0][0] == "x = a and y = a"
    plain = TableClassifier().fit(frame, (frame["x"] == "a") ^ (rng.random(1500) < 0.2))
    assert not any(" and " in name for name, _ in plain.explain(frame[:1]).contributions)


def test_columns_of_noise_do_no_clear_harm():
    matrix, y = reference.text_like(2400, 300, 3)
    rng, texts = np.random.default_rng(0), reference.as_texts(matrix)
    frame = pd.DataFrame({f"n{k}": rng.random(2400) for k in range(6)}).assign(
        user=rng.integers(500, size=2400).astype(str) + "u",
        note=rng.permutation(texts),
        text=texts,
    )
    whole = TableClassifier().fit(frame[:1200], y[:1200]).score(frame[1200:], y[1200:])
    assert whole > TextClassifier().fit(texts[:1200], y[:1200]).score(texts[1200:], y[1200:]) - 0.02


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_vectors(kind, tmp_path):
    vectors = np.random.default_rng(0).normal(5, 1, (300, 6)).round(3)
    y = np.where(vectors[:, 2] > 5, "high", "low")
    rows = [{"label": b, "point": a} for a, b in zip(vectors.tolist(), y.tolist(), strict=True)]
    model = fastlr.fit_files(files.write(tmp_path / "rows", rows, kind), all_columns=True)
    assert model.columns_ == {"point": "vector"}
    assert model.score(pd.DataFrame({"point": list(vectors)}), y) > 0.95
    assert model.top_features(1)["high"][0][0] == "point[2]"
    with pytest.raises(ValueError, match="row 2 of the column 'point' is not a list of 6"):
        model.predict({"point": [None, [1, 2]]})


def test_as_an_estimator(model, tmp_path):
    search = GridSearchCV(TableClassifier({"amount": "ignore"}), {"classifier__C": [1e-3, 9]}, cv=2)
    assert search.fit(X, Y).best_estimator_.columns_["amount"] == "ignore"
    model.save(tmp_path / "model")
    for copy in fastlr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert type(copy) is TableClassifier
        np.testing.assert_array_equal(copy.predict_proba(NEW), model.predict_proba(NEW))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"amount": "money"}, "one of text, category"),
        ({"price": "number"}, "no column 'price'"),
        ({"product": "number"}, "'product' has no numbers"),
        (dict.fromkeys(KINDS, "ignore"), "no column"),
    ],
)
def test_bad_columns(columns, message):
    with pytest.raises(ValueError, match=message):
        TableClassifier(columns).fit(X, Y)


@pytest.mark.parametrize("multi_class", ["ovr", "tree"])
def test_multilabel_flat_and_as_a_tree(multi_class):
    y = [[a, b] for a, b in zip(X["product"], Y, strict=True)]
    model = TableClassifier(classifier=LogisticRegression("auto", multi_class=multi_class)).fit(
        X, y
    )
    assert model.score(X, y) > 0.8


def test_the_command(command):
    files.write("rows.csv", tickets())
    NEW[NEW.columns[::-1]].to_json("new.jsonl", orient="records", lines=True)
    assert "--all-columns" in command("train", "rows.csv", "-o", "text").err
    assert type(fastlr.load("text")) is TextClassifier
    said = command("train", "rows.csv", "-o", "m", "--all-columns", "--column", "id=number").err
    assert "category: 'product'; number: 'id', 'amount'" in said
    assert command("info", "m", "--json").json["columns"] == KINDS | {"id": "number"}
    labels = [row["label"] for row in command("predict", "m", "new.jsonl").rows]
    assert labels == fastlr.load("m").predict(NEW).tolist()
    assert command("evaluate", "m", "rows.csv", "--json").json["accuracy"] > 0.8
    assert "product = " in command("explain", "m", json.dumps(tickets()[0]), "--top", 99).out
    assert "as JSON" in command("explain", "m", "a text").err
    NEW.drop(columns="product").to_csv("less.csv")
    assert "no column 'product'" in command("predict", "m", "less.csv").err
    assert "no column" in command("predict", "m", files.put("lines", "a text\nanother\n")).err

    command("train", "rows.csv", "-o", "m", "--column", "product=Category")
    kinds = command("info", "m", "--json").json["columns"]
    assert kinds == dict.fromkeys(KINDS, "ignore") | {"product": "category"}
    assert "NAME=KIND" in command("train", "rows.csv", "-o", "m", "--column", "id").err
    assert "is the label" in command("train", "rows.csv", "-o", "m", "--column", "label=text").err


def test_a_table_with_no_text_needs_no_flag_nor_a_header(command):
    frame = X[["product", "amount"]].assign(label=Y)[["product", "label", "amount"]]
    frame.to_csv("named.csv", index=False)
    frame.to_csv("bare.csv", index=False, header=False)
    frame.drop(columns="label").to_csv("new.csv", index=False, header=False)
    assert "all are taken" in command("train", "named.csv", "-o", "a").err
    command("train", "bare.csv", "-o", "b", "--no-header", "--label-column", 2)
    expected = [row["label"] for row in command("predict", "a", "named.csv").rows]
    for name in "bare.csv", "new.csv":
        assert [row["label"] for row in command("predict", "b", name).rows] == expected
    with pytest.raises(ValueError, match="which column is the text"):
        fastlr.fit_files("named.csv", TextClassifier())


@pytest.mark.parametrize("whole", [False, True])
def test_a_weight_column(whole, tmp_path):
    weights = np.arange(400) % 3
    frame = X.rename(columns={"subject": "text"})
    frame.assign(label=Y, w=weights).to_csv(path := tmp_path / "rows.csv", index=False)
    found = fastlr.fit_files(path, LogisticRegression(3), weight_column="w", all_columns=whole)
    rows, kind = (frame, TableClassifier) if whole else (frame["text"], TextClassifier)
    expected = kind(classifier=LogisticRegression(3)).fit(rows, Y, weights)
    np.testing.assert_allclose(found.predict_proba(rows), expected.predict_proba(rows), atol=1e-5)
    frame.assign(label=Y, w=[1, 2, "x", -1] * 100).to_csv(path, index=False)
    with pytest.raises(ValueError, match="line 4: the weight 'x'"):
        fastlr.fit_files(path, weight_column="w", all_columns=whole)


def test_on_disk_and_on_a_cluster(tmp_path, elsewhere, one_fold):
    path = files.write(tmp_path / "rows.jsonl", tickets(4000))
    settings = TableClassifier({"subject": "ignore"}, LogisticRegression(1.0, tol=1e-7))
    here, there = (fastlr.fit_files(path, settings, **where) for where in ({}, elsewhere))
    np.testing.assert_allclose(there.predict_proba(NEW), here.predict_proba(NEW), atol=2e-3)


def test_among_very_many_rows_a_value_needs_two(tmp_path, monkeypatch, elsewhere):
    monkeypatch.setattr("fastlr.featurise.fitting.MANY_ROWS", 0)
    pairs = [f"yes,twice{k}\n" for k in range(20)]
    rest = [f"no,once{k}\n" for k in range(30)] + ["no,often\n", "yes,often\n"] * 10_000
    path = files.put(tmp_path / "rows.csv", "".join(["label,shop\n", *pairs, *rest, *pairs]))
    for where in {}, elsewhere:
        model = fastlr.fit_files(path, TableClassifier({"shop": "category"}), **where)
        once, twice, unseen = model.decision_function({"shop": ["once3", "twice3", "new"]})
        assert once == unseen < twice


def test_a_checkpoint_and_the_way_of_very_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._ENOUGH_ROWS", 100)
    monkeypatch.setattr("fastlr.training.splits._ROWS_A_CLASS", 100)
    monkeypatch.setattr("fastlr.data.survey._SAMPLED_ROWS", 500)
    path, folder = files.write(tmp_path / "rows.csv", tickets(2000)), tmp_path / "saved"
    first, again = (fastlr.fit_files(path, all_columns=True, checkpoint=folder) for _ in range(2))
    assert list(folder.glob("wave-*"))
    np.testing.assert_array_equal(first.predict_proba(NEW), again.predict_proba(NEW))
    assert first.score(NEW, NEW_Y) > 0.75


def test_stored_models_of_whole_rows_and_of_vowpal_wabbit_keep_their_answers():
    saved = Path(__file__).parents[1] / "saved"
    expected = json.loads((saved / "v2-rows.json").read_text())
    for name, (rows, probabilities) in expected.items():
        found = fastlr.load(saved / name).predict_proba(rows)
        np.testing.assert_allclose(found, probabilities, atol=1e-6)


def test_a_real_table():
    if not (folder := DATA / "tables" / "access").is_dir():
        pytest.skip("access is not under FASTLR_DATA")
    model = fastlr.fit_files(folder / "train.csv.gz", label_column="ACTION", all_columns=True)
    test = pd.read_csv(folder / "test.csv.gz")
    assert roc_auc_score(test["ACTION"], model.decision_function(test)) >= 0.865


def test_a_few_columns_that_tell_are_found_among_hundreds(monkeypatch):
    monkeypatch.setattr("fastlr.data.survey._SAMPLED_ROWS", 200)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2500, 150)).round(2))
    y = frame.iloc[:, :8].sum(axis=1) > rng.logistic(size=2500) / 2
    model = TableClassifier().fit(frame[:1500], y[:1500])
    weights = np.array([field.weight for field in model._model.featuriser.fields])
    assert np.flatnonzero(weights > weights.min()).tolist() == list(range(8))
    assert model.score(frame[1500:], y[1500:]) > 0.83


def test_many_texts_get_the_vocabularies_that_each_would_alone(tmp_path):
    texts, y = files.topics(1200)
    frame = pd.DataFrame(np.reshape(texts, (-1, 12))).rename(columns=str)
    model = TableClassifier(dict.fromkeys(frame, "text"), LogisticRegression()).fit(frame, y[::12])
    model.save(tmp_path / "m")
    for union in (x._model.featuriser for x in (model, fastlr.load(tmp_path / "m"))):
        for name, block in zip(frame, union.blocks, strict=True):
            alone = fastlr.TextClassifier(None, LogisticRegression()).fit(frame[name], y[::12])
            found = block.transform(table_records(frame, union.kinds))
            assert "lookup" not in vars(block.vocabulary)
            assert not (to_csr(found) != alone.vectorizer_.transform(frame[name])).nnz
