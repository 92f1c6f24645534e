"""`cv` and `audit`, in the command and in the library."""

import numpy as np
import pytest
from files import FORMATS, put, topics, write

import fastlr
from fastlr import LogisticRegression, TextClassifier
from fastlr.estimators.functions import _rows_for_folds
from fastlr.folds.cross_validation import Scheme, assign_folds


def objects(texts, labels, **others):
    pairs = enumerate(zip(texts, labels, strict=True))
    return [{"text": a, "label": b, **{x: y(k) for x, y in others.items()}} for k, (a, b) in pairs]


def folds_of(labels, groups=None, **scheme):
    X = np.ones((len(labels), 1))
    corpus, matrix = _rows_for_folds(LogisticRegression(), X, labels, None, groups)
    return assign_folds(corpus, matrix, Scheme(**scheme), 0).of_row


def test_how_rows_are_assigned():
    labels = np.repeat([0, 1, 2], [50, 10, 3])
    folds = folds_of(labels)
    assert all(np.ptp(np.bincount(folds[labels == k], minlength=5)) <= 1 for k in range(3))
    groups = np.random.default_rng(0).integers(20, size=63)
    folds = folds_of(labels, groups)
    assert all(len(set(folds[groups == k])) <= 1 for k in range(20))
    assert np.ptp(np.bincount(folds)) <= 2
    assert folds_of([0, 1] * 5, folds=3, ordered=True).tolist() == [-1] * 4 + [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("flags", [[], ["--all-columns"]])
def test_a_fold_is_train_and_then_evaluate(command, flags):
    """So nothing of its test rows reaches the vocabulary, the weighting, C or the calibration."""
    rows = objects(*topics(150, 2), size=lambda k: k % 7)
    report = command("cv", write("all.csv", rows), "--folds", 2, "--ordered", "--json", *flags).json
    for fold, start in zip(report["folds"], (50, 100), strict=True):
        command("train", write("earlier.csv", rows[:start]), "-o", "m", *flags)
        assert (
            fold
            == command("evaluate", "m", write("later.csv", rows[start : start + 50]), "--json").json
        )
    assert report.keys() == {*fold, "folds"}
    assert report["rows"] == 100
    assert report["log_loss"] == pytest.approx(np.mean([x["log_loss"] for x in report["folds"]]))


def test_the_library_gives_what_the_command_does(command):
    texts, labels = topics(120)
    result = command("cv", write("rows.csv", objects(texts, labels)), "--folds", 3, "--json")
    assert fastlr.cross_validate(estimator := TextClassifier(), texts, labels, 3) == result.json
    assert "warning" not in result.err
    assert not hasattr(estimator, "classes_")
    assert "95% interval" in command("cv", "rows.csv", "--folds", 2, "-C", 1).out


def test_groups_are_stratified():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(1, 61), rng.integers(2, 30, 60))
    labels = np.where(np.isin(groups, rng.permutation(60)[:5] + 1), 2, groups % 2)
    folds = folds_of(labels, groups)
    assert sorted(set(folds[labels == 2])) == list(range(5))
    assert np.ptp(np.bincount(folds)) < 0.2 * len(folds) / 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--folds", 13], "at least 13 rows"),
        (["--folds", 1], "2 or more"),
        (["--group-column", "nobody"], "no column 'nobody'"),
        (["--group-column", "label"], "as many groups"),
        (["--group-column", "label", "--ordered"], "not both"),
        (["--ordered"], "sorted by label"),
    ],
)
def test_refusals_come_before_training(command, monkeypatch, flags, message):
    monkeypatch.setattr("fastlr.folds.cross_validation.train", None)
    path = write("rows.csv", objects(topics(12)[0], ["a"] * 6 + ["b"] * 6))
    assert message in command("cv", path, *flags).err


def test_matrices_trees_and_rare_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    y = np.append(X[1:].argmax(axis=1), 9)[np.r_[-1, :199]]
    for model in LogisticRegression(), LogisticRegression(multi_class="tree"), fastlr.Perceptron():
        report = fastlr.cross_validate(model, X, y)
        assert (report["rows"], len(report["folds"])) == (200, 5)
        assert 0.8 < report["accuracy"] < 1
    (worst,) = fastlr.audit(LogisticRegression(), X, y, top=1)
    assert (worst["row"], worst["label"], worst["text"]) == (0, 9, None)
    flags = X > 0
    flags[np.abs(X[:, 2]).argmax(), 2] ^= True
    (worst,) = fastlr.audit(LogisticRegression(), X, flags, top=1)
    assert worst["suggested"] == np.flatnonzero(X[np.abs(X[:, 2]).argmax()] > 0).tolist()
    with pytest.raises(ValueError, match="perceptron"):
        fastlr.audit(fastlr.Perceptron(), X, y)


def test_an_audit_finds_flipped_labels():
    texts, labels = topics(400, 4, clarity=0.8)
    truth, flipped = list(labels), range(5, 400, 20)
    for k in flipped:
        labels[k] = f"c{(int(labels[k][1]) + 1) % 4}"
    found = fastlr.audit(TextClassifier(), texts, labels, 20, sample_weight=[0] + [1] * 399)
    hits = [x for x in found if x["row"] in flipped]
    assert len(hits) >= 18
    assert all((x["suggested"], x["text"]) == (truth[x["row"]], texts[x["row"]]) for x in hits)
    assert all(x["probability"] > 0.5 for x in hits)


def one_wrong(count=30):
    rows = objects(*topics(count, 2, clarity=1), id=lambda k: f"{k:05}")
    rows[20]["label"] = "c1" if rows[20]["label"] == "c0" else "c0"
    return rows


QUICK = "-C", 3, "--top", 1, "--folds", 3


@pytest.mark.parametrize("kind", FORMATS)
def test_the_line_of_a_row(command, kind, either_parser):
    rows = one_wrong()
    rows[3]["text"] += "\nw1"
    rows[4]["label"] = ""
    (found,) = command("audit", write(f"rows.{kind}", rows), *QUICK, "--keep", "id").rows
    assert list(found) == ["id", "line", "label", "suggested", "probability", "text"]
    line = {"csv": 23, "tsv": 23, "jsonl": 21, "json": 102, "parquet": 21, "xlsx": 22}[kind]
    assert (found["id"], found["line"], found["text"]) == ("00020", line, rows[20]["text"])


@pytest.mark.parametrize("form", ["__label__{0} w{1}", "{0} {2}:1", "{0} |words w{1}"])
def test_lines_without_columns_in_several_files(command, form):
    lines = [form.format(k % 2 ^ (k == 20), k % 2, k % 2 + 1) + "\r\n" for k in range(30)]
    put("a.txt", "".join(lines[:10]))
    put("b.txt", "".join([lines[10], "\r\n", *lines[11:]]))
    (found,) = command("audit", "a.txt", "b.txt", *QUICK).rows
    assert (found["file"], found["line"]) == ("b.txt", 12)


def test_a_folder_names_the_file_and_a_sheet_gets_text(command):
    for k, row in enumerate(rows := one_wrong()):
        put(f"texts/{row['label']}/{k}.txt", "=" + row["text"])
    assert command("audit", "texts", *QUICK, "-o", "out.csv").status == 0
    with open("out.csv") as file:
        cells = file.read().splitlines()[1].split(",")
    assert cells[0].endswith("20.txt")
    assert cells[-1] == "'=" + rows[20]["text"]


def test_on_disk_and_on_a_cluster(command, elsewhere, tmp_path, one_fold):
    rows = [{**row, "text": (row["text"] + " ") * 60} for row in one_wrong(300)]
    flags = (
        ["--memory", "1M"]
        if "memory" in elsewhere
        else ["--scheduler", elsewhere["client"].scheduler.address]
    )
    rows[20], rows[250] = rows[250], rows[20]
    path = write(tmp_path / "rows.jsonl", rows)
    flags += ["-C", 3, "--folds", 2, "--ngrams", 1, "--tol", 0.3]
    (found,) = command("audit", path, *flags, "--top", 1, "--group-column", "id").rows
    assert found["line"] == 251
    if "memory" in elsewhere:  # a cluster takes seconds for each fold
        assert command("cv", path, *flags, "--ordered", "--json").json["accuracy"] == 199 / 200
