"""Fields by a dotted name, and labels from the names of files."""

import gzip
import json

import files
import pytest

import fastlr

pytestmark = pytest.mark.usefixtures("one_fold")


def nested(count=40):
    return [
        {"doc": {"a.b": {"Body": row["text"]}}, "meta": {"kind": row["label"], "n": k}, "id": k}
        for k, row in enumerate(files.rows(count=count))
    ]


@pytest.mark.parametrize("kind", files.TYPED)
def test_nested_fields(command, kind, either_parser):
    rows = nested()
    rows[5]["meta"] = rows[6]["doc"]["a.b"] = None
    path = files.write(f"a.{kind}", rows)
    expected = [(x["label"], x["text"] * (k != 6)) for k, x in enumerate(files.rows()) if k != 5]
    assert files.read(path, label_column="meta.kind", text_columns="doc.a.b.body") == expected
    columns = "--label-column", "meta.kind", "--text-column", "doc.a.b.Body"
    assert command("train", path, "-o", "model", *columns).status == 0
    found = command("predict", "model", path, "--keep", "meta.n").rows
    assert [(x["meta.n"], x["label"]) for x in found[3:6]] == [
        (3, "cake"),
        (4, "bread"),
        (None, "cake"),
    ]
    assert "no column 'meta.m'" in command("predict", "model", path, "--keep", "meta.m").err


@pytest.mark.parametrize("kind", files.TYPED)
def test_a_key_with_a_dot_wins(tmp_path, kind, either_parser):
    rows = [{"a": {"b": "inner"}, "a.b": "own", "text": "rye"}] * 9
    assert (
        files.read(files.write(tmp_path / "a", rows, kind), label_column="a.b")
        == [("own", "rye")] * 9
    )


def test_a_table_does_not_learn_its_label_from_the_object_around_it(command):
    flags = "--label-column", "meta.kind", "--all-columns", "--column", "doc.a.b.Body=text"
    command("train", files.write("a.jsonl", rows := nested()), "-o", "model", *flags)
    model = fastlr.load("model")
    assert [name for name, kind in model.columns_.items() if kind != "ignore"][-1:] == [
        "doc.a.b.Body"
    ]
    assert model.columns_["meta"] == model.columns_["doc"] == "ignore"
    assert model.predict(rows[:2]).tolist() == ["bread", "cake"]
    assert command("explain", "model", json.dumps(rows[1]), "--json").json["label"] == "cake"


@pytest.mark.parametrize("solver", ["auto", "online"])
def test_labels_from_paths(command, solver):
    texts, labels = files.topics(300, classes=4, clarity=0.9)
    a, b, c, d = ([x for x, y in zip(texts, labels, strict=True) if y == f"c{k}"] for k in range(4))
    for k, text in enumerate(a):
        files.put(f"comp.graphics/{k % 2}/{k}.txt", text)
    lines = "".join(json.dumps({"label": "own", "text": text}) + "\n" for text in b)
    files.put("crawl.jsonl.gz", gzip.compress(lines.encode()))
    files.put("en.txt", "\n \n".join(c))
    files.write("wiki/1.parquet", [{"text": text} for text in d[:9]])
    files.write("wiki/2.csv", [{"id": 1, "text": text} for text in d[9:]])
    paths = "comp.graphics", "crawl.jsonl.gz", "en.txt", "wiki/"
    command("train", *paths, "--label-from-path", "-o", "model", "--solver", solver)
    report = command("evaluate", "model", *paths, "--label-from-path", "--json").json
    found = {row["label"]: row["rows"] for row in report["per_class"]}
    assert found == {"comp.graphics": len(a), "crawl": len(b), "en": len(c), "wiki": len(d)}
    assert report["accuracy"] > 0.98
    if solver == "auto":
        assert (
            command("cv", *paths, "--label-from-path", "--folds", 2, "--json").json["rows"] == 300
        )
        assert fastlr.fit_files(paths, label_from_path=True).classes_.tolist() == list(found)


def test_labels_from_paths_of_features_and_of_weighted_tables(command):
    paths = files.put("a.svm", "9 1:1\n" * 9), files.put("b.svm", "9 2:1\n" * 9)
    assert fastlr.fit_files(paths, label_from_path=True).predict([[0, 1]]).tolist() == ["b"]
    paths = [files.put(f"{x}.csv", "x,w\n" + f"{x},1\n{x},0\n" * 9) for x in "12"]
    model = fastlr.fit_files(paths, label_from_path=True, all_columns=True, weight_column="w")
    model.save("model")
    assert list(model.columns_) == ["x"] and command("info", "model", "--json").json["rows"] == 18
    assert "is a pipe" in command("train", "-", "1.csv", "--label-from-path", "-o", "m").err
    both = "--label-from-path", "--label-column", "x"
    assert "reads no labels" in command("train", *paths, *both, "-o", "m").err
