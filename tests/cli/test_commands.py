import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import reference
from sklearn import metrics

import fastlr

pytestmark = pytest.mark.usefixtures("one_fold")

TEXTS, LABELS = reference.labelled_texts()


def write_csv(name, rows, header=("label", "text"), **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])


@pytest.fixture
def trained(command):
    write_csv("train.csv", zip(LABELS, TEXTS, strict=True))
    assert command("train", "train.csv", "-o", "m").status == 0
    return command


def test_a9a(command, real_file):
    assert command("train", real_file("a9a"), "-o", "m").status == 0
    assert command("evaluate", "m", real_file("a9a.t"), "--json").json["accuracy"] >= 0.846
    expected = fastlr.LogisticRegression().fit(*fastlr.load_svmlight(real_file("a9a")))
    np.testing.assert_allclose(fastlr.load("m").coef_, expected.coef_, atol=1e-9)


def test_the_model_holds_the_index_base(command):
    Path("train").write_text("1 0:1 2:1\n0 1:1\n+1 0:1\n1.0 2:1\n0 1:1\n 1:1\n")
    Path("test").write_text("0 1:1\n2:1 9:1 12:1\n")
    assert "skipped 1 rows" in command("train", "train", "-o", "m", "-C", "100").err
    result = command("predict", "m", "test")
    assert [row["label"] for row in result.rows] == [0, 1]
    assert "ignored 2 values" in result.err
    assert command("info", "m", "--json").json["classes"] == [0, 1]


def test_a_huge_index_and_several_labels(command):
    Path("train").write_text("1,3 2000000000:1\n3 1:1\n" * 5)
    command("train", "train", "-o", "m", "-C", "100")
    assert [sorted(row["labels"]) for row in command("predict", "m", "train").rows[:2]] == [
        [1, 3],
        [3],
    ]
    assert Path("m").stat().st_size < 5000
    assert "feature 2000000000" in command("explain", "m").out


@pytest.mark.parametrize(
    "flags",
    [
        "--solver perceptron",
        "--solver sgd --average --learning-rate 0.5 --schedule constant --no-shuffle",
        "--solver sgd --early-stopping --validation-fraction 0.3 --n-iter-no-change 3",
        "--l1-ratio 0.5 -C 100 --multi-class multinomial --class-weight food=2 --seed 3",
        "--weighting nb --char-ngrams 3-4 --min-df 2 --stem english --max-weights 300",
        "--no-intercept --threads 1",
    ],
)
def test_options_reach_the_model(trained, flags):
    assert trained("train", "train.csv", "-o", "m", *flags.split()).status == 0
    assert trained("evaluate", "m", "train.csv", "--json").json["accuracy"] > 0.9
    assert trained("predict", "m", "train.csv").rows[0]["label"] == "food"
    assert "rows" in trained("info", "m").out


def test_the_command_and_the_library_agree(trained):
    library = fastlr.TextClassifier().fit(TEXTS, LABELS)
    rows = trained("predict", "m", "train.csv", "--top", "2").rows
    labels, probabilities = library.predict_top_k(TEXTS, 2)
    assert [row["labels"] for row in rows] == labels.tolist()
    assert [row["probability"] for row in rows] == pytest.approx(probabilities[:, 0])
    facts = trained("info", "m", "--json").json
    assert (facts["rows"], facts["C"], facts["gap"]) == (120, library.C_, library.gap_)


def test_metrics_are_scikit_learns(trained):
    texts, truth = [text[:9] for text in TEXTS], np.roll(LABELS, 3)
    truth[:30] = "food"
    write_csv("test.csv", zip(truth, texts, strict=True))
    report, model = trained("evaluate", "m", "test.csv", "--json").json, fastlr.load("m")
    predicted = model.predict(texts)
    assert (
        report["accuracy"] == report["precision_at_1"] == metrics.accuracy_score(truth, predicted)
    )
    assert report["log_loss"] == pytest.approx(metrics.log_loss(truth, model.predict_proba(texts)))
    for kind in "macro", "micro":
        assert report[f"{kind}_f1"] == pytest.approx(
            metrics.f1_score(truth, predicted, average=kind)
        )
    assert "most confused" in trained("evaluate", "m", "test.csv").out


def test_multilabel_metrics_and_unknown_labels(command):
    rows = [
        (label + "|happy" * ("good" in text), text)
        for label, text in zip(LABELS, TEXTS, strict=True)
    ]
    write_csv("train.csv", rows, ("tags", "body"), delimiter=";")
    write_csv(
        "test.csv",
        [("food|happy", "good soup bread"), ("sport|new", "team goal")],
        ("tags", "body"),
        delimiter=";",
    )
    command("train", "train.csv", "-o", "m", "--label-separator", "|")
    result = command("evaluate", "m", "test.csv", "--json", "--plot", "plot.png")
    assert [result.json[key] for key in ("accuracy", "precision_at_1", "micro_f1")] == [
        0.5,
        1,
        6 / 7,
    ]
    assert "'new'" in result.err


def test_the_model_remembers_how_to_read(command):
    Path("train").write_bytes(
        "".join(
            f"{k}~{a}~{b}~x\n" for k, (a, b) in enumerate(zip(TEXTS, LABELS, strict=True))
        ).encode("latin-1")
    )
    flags = "--delimiter ~ --no-header --label-column 3 --text-column 2 --encoding latin-1"
    command("train", "train", "-o", "m", *flags.split())
    assert command("evaluate", "m", "train", "--json").json["accuracy"] == 1
    assert [row["label"] for row in command("predict", "m", "train").rows] == LABELS


def test_standard_input(trained, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"tasty soup\n\nzzz")))
    rows = trained("predict", "m", "-").rows
    assert len(rows) == 3
    assert rows[0]["label"] == "food"


def test_labels_stay_text(command):
    nasty = {"food": "=cmd()", "sport": "$\\bad{$ \x1b[2J\x9b", "travel": "-1.5"}
    write_csv(
        "train.csv", [(nasty[label], text) for label, text in zip(LABELS, TEXTS, strict=True)]
    )
    command("train", "train.csv", "-o", "m")
    command("predict", "m", "train.csv", "-o", "out.csv")
    with open("out.csv", encoding="utf-8") as file:
        assert [row[0] for row in csv.reader(file)][:4] == [
            "label",
            "'=cmd()",
            nasty["sport"],
            "-1.5",
        ]
    assert command("predict", "m", "train.csv").rows[1]["label"] == nasty["sport"]
    for arguments in (
        "evaluate m train.csv --plot p.png",
        "explain m",
        "explain m goal",
        "info m",
        "predict m train.csv",
    ):
        result = command(*arguments.split())
        assert result.status == 0
        assert not {"\x1b", "\x9b"} & set(result.out + result.err)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_doubtful_labels_get_a_warning(command):
    write_csv("train.csv", zip([" Pos", "pos", "1", "1.0"] * 30, TEXTS, strict=True))
    err = command("train", "train.csv", "-o", "m", "-q").err
    assert "'Pos' and 'pos'" in err
    assert "'1' and '1.0'" in err
    write_csv("train.csv", enumerate(TEXTS))
    assert "column of ids" in command("train", "train.csv", "-o", "m", "-q", "-C", "1").err


def test_an_explanation_adds_up(trained):
    explanation = trained("explain", "m", "tasty soup", "--json").json
    assert explanation["label"] == "food"
    assert sum(share for _, share in explanation["contributions"]) == pytest.approx(
        explanation["score"]
    )
    assert json.loads(trained("explain", "m", "--json", "--top", "3").out).keys() == set(LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv -o m", "missing.csv: no such file"),
        ("train train.csv -o nowhere/m", "does not exist"),
        ("train train.csv -o train.csv", "also an input"),
        ("train train.csv -o m -C -1", "C must be"),
        ("train train.csv -o m --memory lots", "such as 512M"),
        ("train train.csv -o m --label-column nope", "1 'label', 2 'text'"),
        ("train train.csv -o m --encoding nope", "unknown encoding"),
        ("train train.csv rows.svm -o m -q", "cannot be read together"),
        ("train rows.svm -o m -q", "only one class"),
        ("train empty -o m -q", "no labelled rows"),
        ("train train.csv", "Missing option"),
        ("predict train.csv train.csv", "not a fastlr model"),
        ("predict m rows.svm", "trained on text"),
        ("evaluate m empty", "no labelled rows"),
        ("info missing", "missing: No such file"),
    ],
)
def test_a_mistake_is_one_line(trained, arguments, message):
    Path("rows.svm").write_text("1 1:1\n")
    Path("empty").touch()
    before = Path("m").read_bytes()
    result = trained(*arguments.split())
    assert result.status != 0
    assert message in result.err
    assert result.err.count("\n") == 1
    assert Path("m").read_bytes() == before


def test_demo(command):
    out = command("demo").out
    assert "rows a second" in out
    assert out.count("held-out accuracy") == 2
    assert "= score" in out


def test_rows_and_columns_that_look_wrong_are_named(command):
    write_csv("totals.csv", [*zip(LABELS, TEXTS, strict=True), ("34", "")])
    assert "only one row has the label '34'" in command("train", "totals.csv", "-o", "m").err
    write_csv("blank.csv", [(label, "") for label in LABELS])
    assert "is the text column empty?" in command("train", "blank.csv", "-o", "m").err
    write_csv("clean.csv", zip(LABELS, TEXTS, strict=True))
    assert command("train", "clean.csv", "-o", "m", "-q").err == ""
