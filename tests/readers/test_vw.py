"""Vowpal Wabbit's text format."""

import pickle

import numpy as np
import pytest
from files import put
from hypothesis import given
from hypothesis import strategies as st

import fastlr
from fastlr.errors import InputError
from fastlr.parse import vw_lines

LINES = "".join(
    f"1 |title good film{k % 3} |stars n:{4 + k % 2}\n-1 |title dull film{k % 3} |stars n:1\n"
    for k in range(30)
)


def parsed(text):
    """(labels, weight, {name: value}) for each row."""
    text = text.encode() + b"\n"
    batch, _ = vw_lines.rows_of(text, lambda _, problem: InputError(problem), labelled=True)
    names, found = [name for name, _ in vw_lines.spellings(text, batch.indices, 1)], []
    for row in range(len(batch)):
        labels, entries = batch.labels[row : row + 1], slice(*batch.indptr[row : row + 2])
        features = dict(zip(names[entries], batch.values[entries].tolist(), strict=True))
        assert len(features) == len(names[entries])
        found.append(([labels.names[k] for k in labels.ids], batch.row_weights[row], features))
    return found


@pytest.mark.parametrize(
    ("line", "labels", "weight", "features"),
    [
        ("1 | a b:2", [1], 1, {"a": 1, "b": 2}),
        ("-1 2.5 |f a", [-1], 2.5, {"f^a": 1}),
        ("1 2 17|f a", [1], 2, {"f^a": 1}),
        ("1 17|f a", [1], 1, {"f^a": 1}),
        ("1 'id:7 |f a", [1], 1, {"f^a": 1}),
        ("1 3 0 'x |f a", [1], 3, {"f^a": 1}),
        ("'only |f a", [], 1, {"f^a": 1}),
        ("|f a", [], 1, {"f^a": 1}),
        ("1,3 |f a", [1, 3], 1, {"f^a": 1}),
        ("0 |f:2 a:3 b |g a |f a", [0], 1, {"f^a": 7, "f^b": 2, "g^a": 1}),
        ("1\t|f\t9:1e-1 009:.15|g", [1], 1, {"f^9": 0.25}),
        ("1 |f a:0 #b é 123456789012:2", [1], 1, {"f^#b": 1, "f^é": 1, "f^123456789012": 2}),
        ("1 |f city:Oslo city:Rome", [1], 1, {"f^city:Oslo": 1, "f^city:Rome": 1}),
        ("1 |f a:0.50000000000000000000000001 b:1e-99", [1], 1, {"f^a": 0.5, "f^b": 0}),
        ("1 |", [1], 1, {}),
    ],
)
def test_a_line(line, labels, weight, features):
    assert parsed(line) == [(labels, weight, pytest.approx(features))]


def test_a_feature_with_no_name_is_numbered_by_its_place():
    (first, second) = parsed("1 |f 0:3 1:4\n1 |f :3 :4")
    assert first == second


FEATURES = st.lists(st.tuples(st.sampled_from([*"abc", "7", "12", "日本"]), st.integers(1, 9)))


@given(st.lists(st.lists(st.tuples(st.sampled_from(["", "f", "go"]), FEATURES), min_size=1)))
def test_against_a_plain_reading(rows):
    lines, expected = [], []
    for spaces in rows:
        lines.append("1 ")
        expected.append({})
        for space, features in spaces:
            lines[-1] += f"|{space} " + " ".join(f"{name}:{value}" for name, value in features)
            for name, value in features:
                name = f"{space}^{name}".removeprefix("^")
                expected[-1][name] = expected[-1].get(name, 0) + value
    assert [row[2] for row in parsed("\r\n".join(lines))] == expected


@given(st.text("01.e-,:|' \t\r\nafin", max_size=40))
def test_any_text_is_read_or_refused(text):
    try:
        batch, _ = vw_lines.rows_of(
            text.encode() + b"\n", lambda _, x: InputError(x), labelled=True
        )
    except InputError:
        return
    assert len(batch) == sum("|" in line for line in text.split("\n"))
    assert np.isfinite(batch.values).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1:0.5 2:1 |f a", "has a cost"),
        ("2:1:0.4 |f a", "has a cost"),
        ("shared |f a", "bandits"),
        ("1 -2 |f a", "importance"),
        ("1 id |f a", "tag"),
        ("1 1 0.3 |f a", "base prediction"),
        ("1 |f a:nan", "'a:nan' has no number"),
        ("1 |f a: b", "'a:' has no number"),
        ("1 |f a:1e99", "has no number"),
        ("1 a b", "expected a |"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(command, line, message):
    result = command("train", put("rows", f"{LINES}{line}\n"), "-o", "model")
    assert result.status == 1
    assert "rows, line 61: " in result.err
    assert message in result.err


def test_a_file_of_costs_is_not_taken_for_svmlight(command):
    result = command("train", put("rows", "1:0.5 2:1 |f a b\n" * 9), "-o", "model")
    assert "line 1: the label '1:0.5' has a cost" in result.err


def test_the_whole_path(command):
    assert "read as Vowpal" in command("train", put("rows", LINES), "-o", "model").err
    facts = command("info", "model", "--json").json
    assert (facts["input"]["format"], facts["options"]["C"]) == ("vw", "auto")
    assert command("evaluate", "model", "rows", "--json").json["accuracy"] == 1
    new = put("new", "|title good unseen |stars n:5\n'tag |title dull\n")
    assert [row["label"] for row in command("predict", "model", new).rows] == [1, -1]
    assert command("explain", "model", "--json").json["-1"][0][0] == "title^dull"
    model = pickle.loads(pickle.dumps(fastlr.load("model")))
    assert model.predict(["|stars n:5", "1 |title dull"]).tolist() == [1, -1]
    assert "title^dull" in dict(model.explain("|title dull").contributions)
    with pytest.raises(InputError, match="row 1"):
        model.predict(["|f a", "dull"])


def test_importance_counts_as_repeating_a_row(tmp_path):
    repeated, weighted = (
        fastlr.fit_files(put(tmp_path / "rows", LINES + more), fastlr.LogisticRegression(tol=1e-9))
        for more in ("1 |title dull\n" * 3, "1 3 |title dull\n")
    )
    new = ["|title dull"]
    assert repeated.decision_function(new) == pytest.approx(
        weighted.decision_function(new), abs=1e-5
    )


def test_on_disk_and_on_a_cluster(tmp_path, elsewhere, one_fold):
    path, settings = put(tmp_path / "rows", LINES * 200), fastlr.LogisticRegression(0.01, tol=1e-7)
    here, there = (fastlr.fit_files(path, settings, **where) for where in ({}, elsewhere))
    new = LINES.splitlines()
    np.testing.assert_allclose(there.predict_proba(new), here.predict_proba(new), atol=1e-3)


@pytest.mark.parametrize("lines", ["1 |\n-1 |\n1 |\n" * 5, "1|good film\n0|dull film\n" * 9])
def test_rows_with_no_feature_train_and_a_table_with_bars_stays_one(command, lines):
    is_table = "film" in lines
    flags = [] if is_table else ["--format", "vw"]
    assert command("train", put("rows", lines), "-o", "model", *flags).status == 0
    assert command("info", "model", "--json").json["input"]["format"] == ["vw", "csv"][is_table]


def test_rcv1(command, real_file):
    command("train", real_file("rcv1_small.vw"), "-o", "model")
    report = command("evaluate", "model", real_file("rcv1_small_test.vw"), "--json").json
    assert report["accuracy"] >= 0.865
