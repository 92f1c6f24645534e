"""Graded labels: the solvers against references, and each command and estimator on a scale."""

import pickle
import warnings
from pathlib import Path

import files
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import reference
import scipy.sparse as sp
from scipy.optimize import brentq
from scipy.special import entr, expit
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.base import clone, is_regressor
from sklearn.datasets import dump_svmlight_file
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import fastlr
from fastlr import LogisticRegression, MatrixRegressor, TableRegressor, TextRegressor
from fastlr.data.validation import validated
from fastlr.online.posterior import Posterior
from fastlr.settings.options import Options

UNIT = 0, 1
KEYS = [
    "rows",
    "mean_absolute_error",
    "root_mean_squared_error",
    "r2",
    "spearman",
    "baseline_error",
]


def shares(X, kind="spread", seed=0):
    rng = np.random.default_rng(seed)
    z = X @ rng.standard_normal(X.shape[1]) + 0.3 * rng.standard_normal(X.shape[0])
    y = {"spread": expit(z), "narrow": 0.02 + z / 1000, "stars": (expit(3 * z) * 4).round() / 4}
    return y[kind].clip(0, 1).astype(np.float32).astype(float)


def rated(count, seed=0):
    """Rows whose grade, from −2 to 8, follows their words."""
    rng = np.random.default_rng(seed)
    words = rng.integers(60, size=(count, 8))
    z = np.linspace(-1, 1, 60)[words].sum(axis=1) * 0.6 + 0.2 * rng.standard_normal(count)
    texts = [" ".join(f"w{k}x" for k in row) for row in words]
    return [
        {"label": round(10 * expit(x) - 2, 3), "text": y} for x, y in zip(z, texts, strict=True)
    ]


def columns(rows):
    return [row["text"] for row in rows], np.array([row["label"] for row in rows])


TRAIN, TEST = rated(1500), rated(500, seed=1)


def spearman(model):
    return fastlr.evaluate(model, *columns(TEST))["spearman"]


@pytest.mark.parametrize("kind", ["spread", "narrow", "stars"])
@pytest.mark.parametrize(
    ("solver", "columns", "settings"),
    [
        ("sdca", 40, {}),
        ("sdca", 40, {"fit_intercept": False}),
        ("sdca", 40, {"tol": 1e-9}),
        ("sdca", 40, {"max_iter": 1}),
        ("newton", 8, {}),
        ("newton", 400, {"max_iter": 1}),
        ("newton", 40, {"l1_ratio": 1.0}),
        ("newton", 40, {"l1_ratio": 0.5}),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_certificate_holds(solver, columns, settings, kind):
    X, _ = reference.problem(columns=columns, density=min(6 / columns, 1))
    y, weights = shares(X, kind), np.random.default_rng(1).integers(4, size=X.shape[0]) * 1.0
    linear = LogisticRegression(3.0, solver=solver, **settings)
    model = MatrixRegressor(linear, UNIT).fit(X, y, weights)
    # The reference has each row twice, with the weights y and 1 − y.
    twice, sides = sp.vstack([X, X]), np.repeat([[1.0], [0.0]], len(y), axis=0)
    problem = {
        "C": 3.0,
        "l1_ratio": linear.l1_ratio,
        "weights": np.r_[weights * y, weights * (1 - y)],
    }
    floor = 3.0 * weights @ (entr(y) + entr(1 - y))
    ours = reference.objective(twice, sides, model.coef_, model.intercept_, **problem)[0] - floor
    best = reference.optimum(twice, sides, fit_intercept=linear.fit_intercept, **problem)[0] - floor
    assert (ours - best) / ours <= model.gap_ + 1e-9
    assert model.gap_ <= linear.tol or linear.max_iter == 1


@pytest.mark.parametrize("rows", [300, 5000])
def test_the_model_is_that_of_each_row_twice(rows):
    X, _ = reference.text_like(rows, 2000)
    y, linear = shares(X * 3), LogisticRegression(5.0, tol=1e-9)
    model = MatrixRegressor(linear, (1, 5)).fit(X, 1 + 4 * y)
    twice = clone(linear).fit(sp.vstack([X, X]), np.repeat([1, 0], rows), np.r_[y, 1 - y])
    np.testing.assert_allclose(model.predict(X), 1 + 4 * twice.predict_proba(X)[:, 1], atol=1e-3)


@pytest.mark.parametrize("solver", ["sgd", "gd"])
def test_descent_takes_the_textbook_steps(solver):
    X, _ = reference.problem()
    fixed = {
        "learning_rate": 0.1,
        "schedule": "constant",
        "tol": 0,
        "max_iter": 3,
        "shuffle": False,
    }
    model = MatrixRegressor(LogisticRegression(2.0, solver=solver, **fixed), UNIT).fit(
        X, y := shares(X)
    )
    steps = reference.sgd if solver == "sgd" else reference.gradient_descent
    coef, intercept = steps(X.toarray(), y[:, None], 0.1, 3, C=2.0)
    np.testing.assert_allclose(
        np.c_[model.coef_, model.intercept_], np.c_[coef, intercept], atol=1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0.01, 1, 1e4])
@pytest.mark.parametrize("y", [0, 1e-4, 0.3, 0.5, 0.9])
def test_an_online_step_solves_its_equation(y, size, dtype):
    batch = validated(np.full((1, 1), size, dtype), 1, training=True)
    posterior = Posterior(1, dtype, 1, intercept=1)
    posterior.shift(np.array([2.0]))
    options = Options(C=3.0, fit_intercept=False)
    posterior.learn(batch.with_metadata(grades=np.array([y], float)), np.arange(1), options, 1)
    a = brentq(lambda a: 2 + 3 * size**2 * (y - expit(a)) - a, -99, 99)
    flat, curvatures, *_ = posterior.weights(np.arange(1), np.arange(1), None, 1)
    assert flat.table.item() * size == pytest.approx(a - 2, rel=2e-3)
    assert curvatures.item() == pytest.approx(expit(a) * expit(-a) * size**2, rel=5e-3)


def test_the_metrics_are_the_usual_ones():
    model, (texts, y) = TextRegressor().fit(*columns(TRAIN)), columns(TEST)
    weights, y, found = np.arange(len(y)) % 3, y.round(), model.predict(texts)
    ours = fastlr.evaluate(model, texts, y, sample_weight=weights)
    y, found = np.repeat(y, weights), np.repeat(found, weights)
    usual = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    expected = [np.count_nonzero(weights), *(metric(y, found) for metric in usual)]
    expected += [spearmanr(y, found)[0], np.abs(y - np.median(y)).mean()]
    assert ours == pytest.approx(dict(zip(KEYS, expected, strict=True)))
    assert model.held_out_["spearman"] == pytest.approx(spearman(model), abs=0.02)
    assert fastlr.evaluate(model, texts[:3], [1, 1, 1])["spearman"] is None


@pytest.mark.parametrize("solver", ["auto", "online"])
def test_the_commands_speak_in_grades(command, solver):
    files.write("train.jsonl", TRAIN), files.write("test.csv", TEST)
    said = command("train", "train.jsonl", "-o", "m", "--solver", solver).err
    assert "grades from" in said and "held out: Spearman" in said and "warning" not in said
    report = command("evaluate", "m", "test.csv", "--json").json
    assert list(report) == KEYS and report["spearman"] > 0.93
    assert "Spearman" in command("evaluate", "m", "test.csv").out

    model, (texts, _) = fastlr.load("m"), columns(TEST)
    labels, grades = columns(TRAIN)[1], model.predict(texts)
    assert type(model) is TextRegressor and model.grade_range_ == (labels.min(), labels.max())
    assert command("predict", "m", "test.csv").rows == [{"grade": pytest.approx(x)} for x in grades]
    why = command("explain", "m", texts[0], "--json").json
    assert why["grade"] == pytest.approx(grades[0])
    assert sum(share for _, share in why["contributions"]) == pytest.approx(why["score"], abs=1e-5)
    assert list(command("explain", "m", "--json").json) == ["lower", "upper"]
    assert command("info", "m", "--json").json["held_out"] == model.held_out_
    np.testing.assert_allclose(files.served(model, Path()).predict(texts), grades, atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(texts), grades)

    files.write("few.jsonl", TRAIN[:60])
    command("train", "few.jsonl", "-o", "weak", "--grade-range", -2, 8)
    against = command("evaluate", "m", "test.csv", "--against", "weak", "--json").json["against"]
    difference = report["mean_absolute_error"] - against["mean_absolute_error"]
    assert against["difference"] == pytest.approx(difference)
    assert "is better" in command("evaluate", "m", "test.csv", "--against", "weak").out


def test_filter_goes_by_the_grade(command):
    files.write("train.jsonl", TRAIN), files.write("in/a.jsonl", [*TEST, {"text": "안녕"}])
    command("train", "train.jsonl", "-o", "m")
    grades = np.array([x["grade"] for x in command("predict", "m", "in").rows])[:-1]
    kept = command("filter", "m", "in", "--min-grade", -0.5, "--score-column", "g").rows
    assert [x["g"] for x in kept] == grades[grades >= -0.5].tolist()
    assert len(command("filter", "m", "in", "--min-grade", -2).rows) == len(TEST) + 1
    for out in "top.jsonl", "top/":
        top = command("filter", "m", "in", "--top-share", 0.1, "-o", out, "--json").json
        assert top == {"rows": 501, "passed": 50, "threshold": np.sort(grades)[-50]}
    assert "another" in command("filter", "m", "in", "--min-grade", 1, "-o", "top/").err


def test_cv_and_audit(command):
    rows = sorted(TRAIN, key=lambda row: row["label"])
    rows[3] = rows[3] | {"label": 7.123}
    files.write("a.jsonl", rows)
    report = command("cv", "a.jsonl", "--json", "--folds", 3).json
    assert report["rows"] == 1500 and report["spearman"] > 0.9 and len(report["folds"]) == 3
    (worst,) = command("audit", "a.jsonl", "--top", 1, "--folds", 2).rows
    assert (worst["line"], worst["label"]) == (4, 7.123) and worst["suggested"] < 1


@pytest.mark.parametrize(
    ("name", "either_parser"),
    [(name, "python") for name in ("a.tsv", "a.json", "a.parquet")]
    + [(name, "scanner") for name in ("a.txt", "commas.csv")],
    indirect=["either_parser"],
)
def test_every_format_gives_the_same_model(name, tmp_path, either_parser, one_fold):
    rows = [*TRAIN[:300], {"label": None, "text": "no grade"}]
    if name == "commas.csv":
        pd.DataFrame(rows).to_csv(tmp_path / name, sep=";", decimal=",", index=False)
    elif name == "a.txt":
        files.put(
            tmp_path / name, "".join("__label__{label} {text}\n".format(**x) for x in rows[:-1])
        )
    else:
        files.write(tmp_path / name, rows)
    with warnings.catch_warnings(record=True, action="always") as said:
        model = fastlr.fit_files(tmp_path / name)
    assert ["skipped 1 " in str(x.message) for x in said] == [True] * (name != "a.txt")
    expected = TextRegressor().fit(*columns(rows[:-1])).predict(texts := columns(TEST)[0])
    np.testing.assert_allclose(model.predict(texts), expected, atol=1e-6)


def test_whole_scores_get_a_hint(command):
    files.write("a.csv", [x | {"label": round(x["label"] / 2)} for x in TRAIN])
    assert "--graded learns their order" in command("train", "a.csv", "-o", "m").err
    files.write("a.csv", [x | {"label": k % 5} for k, x in enumerate(TRAIN)])
    assert "--graded" not in command("train", "a.csv", "-o", "m").err


def test_what_is_graded_unasked(command):
    def is_graded(labels, *flags):
        files.write("a.jsonl", [x | {"label": y} for x, y in zip(TRAIN, labels, strict=False)])
        assert command("train", "a.jsonl", "-o", "m", "-C", 1, "--ngrams", 1, *flags).status == 0
        return is_regressor(fastlr.load("m"))

    tenths = [k % 21 / 10 for k in range(200)]
    assert (
        is_graded(tenths)
        and is_graded([0] * 1200 + tenths)
        and not is_graded(tenths, "--no-graded")
    )
    assert not is_graded(tenths[:20] * 9) and not is_graded([k % 30 / 2 for k in range(200)])
    assert not is_graded(["other", *tenths]) and is_graded([0, 1, 2] * 20, "--graded")


@pytest.mark.parametrize(
    ("labels", "flags", "cause"),
    [
        ([1, 2, "good"], "--graded", "line 3: the label 'good' is not a number"),
        ([1, 2, [1, 2]], "--graded", "is not a number"),
        ([1, 2, "inf"], "--graded", "is not a number"),
        ([1, 2, 7], "--grade-range 0 5", "7 lies outside the grade range of 0 to 5"),
        ([3, 3, 3], "--grade-range 0 5", "every label is 3"),
        ([1, 2, 3], "--grade-range 5 0", "the lower one first"),
        ([1, 2, 3], "--grade-range 0 5 --no-graded", "leave out --no-graded"),
        ([1, 2, 3], "--graded --positive 3", "--positive needs classes"),
        ([1, 2, 3], "--graded --target-precision 0.9", "--target-precision needs classes"),
        ([1, 2, 3], "--graded --solver perceptron", "perceptron needs classes"),
        (np.arange(30) / 7, "--multi-class tree", "tree needs classes"),
    ],
)
def test_training_refuses(command, labels, flags, cause):
    files.write("a.jsonl", [x | {"label": y} for x, y in zip(TRAIN, labels, strict=False)])
    result = command("train", "a.jsonl", "-o", "m", *flags.split())
    assert result.status == 1 and cause in result.err and not Path("m").exists()


def test_flags_of_the_other_kind_of_model_are_refused(command):
    files.write("a.jsonl", TRAIN[:50]), files.write("b.jsonl", files.as_rows(50))
    command("train", "a.jsonl", "-o", "m"), command("train", "b.jsonl", "-o", "classes")
    causes = {
        "predict m a.jsonl --top 2": "--top needs classes",
        "filter m a.jsonl": "--min-grade or --top-share",
        "filter m a.jsonl --class upper": "--class needs classes",
        "filter classes b.jsonl --min-grade 1": "needs a graded model",
        "evaluate m a.jsonl --positive 1": "--positive needs classes",
        "evaluate m a.jsonl --against classes": "the other classes",
        "evaluate m b.jsonl": "is not a number",
        "calibrate m a.jsonl -o n --positive upper": "--positive needs classes",
    }
    for line, cause in causes.items():
        assert cause in command(*line.split()).err, line


def test_on_disk_and_on_a_cluster(elsewhere, tmp_path, one_fold):
    X = reference.text_like(2500, 1500)[0][:, :1499]
    y = np.sort(shares(X * 3)) * 5
    dump_svmlight_file(
        X := X[shares(X * 3).argsort()], y, str(path := tmp_path / "a.svm"), zero_based=False
    )
    model = fastlr.fit_files(path, linear := LogisticRegression(tol=1e-8), **elsewhere)
    expected = MatrixRegressor(linear).fit(X, y)
    assert type(model) is MatrixRegressor and model.gap_ <= 1e-8
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-3)
    files.write(path := tmp_path / "a.jsonl", sorted(TRAIN, key=lambda row: row["label"]))
    assert spearman(fastlr.fit_files(path, LogisticRegression(3.0, tol=0.01), **elsewhere)) > 0.95


@pytest.mark.parametrize("flags", ["", "--memory 1M", "--solver online"])
def test_large_files_with_a_grade_that_the_sample_lacks(command, large, flags):
    rows = sorted(rated(9000), key=lambda row: row["label"])
    rows.insert(4321, rows[-1] | {"label": 9.5})
    files.write("a.csv", rows)
    said = command("train", "a.csv", "-o", "m", "--ngrams", 1, *flags.split()).err
    model = fastlr.load("m")
    report = fastlr.evaluate(model, *columns(TEST))
    assert report["spearman"] > 0.95 and model._model.featuriser.is_rounded
    assert model.held_out_["mean_absolute_error"] == pytest.approx(
        report["mean_absolute_error"], 0.2
    )
    if "online" in flags:
        assert "labels lie outside the model's scale" in said
    else:
        assert model.grade_range_ == (rows[0]["label"], 9.5)


def test_update_calibrate_and_a_size(command):
    files.write("first.jsonl", TRAIN[:200]), files.write("more.jsonl", TRAIN[200:])
    command("train", "first.jsonl", "-o", "m", "--solver", "online", "--grade-range", -2, 8)
    assert "1,300 more rows" in command("update", "m", "more.jsonl", "-o", "n").err
    assert spearman(fastlr.load("n")) > spearman(fastlr.load("m")) + 0.02
    files.write("few.jsonl", TRAIN[:100])
    command("train", "few.jsonl", "-o", "sure", "-C", 1000, "--ngrams", 2)
    assert "like the training rows" in command("calibrate", "sure", "few.jsonl", "-o", "sure").err

    files.write("harsh.jsonl", [x | {"label": (x["label"] + 2) / 2 - 2} for x in TEST])
    assert command("calibrate", "n", "harsh.jsonl", "-o", "c").status == 0
    before, after = (command("evaluate", x, "harsh.jsonl", "--json").json for x in "nc")
    assert after["mean_absolute_error"] < before["mean_absolute_error"] / 4
    assert "Spearman of" in command("train", "more.jsonl", "-o", "s", "--max-size", "4K").err
    assert Path("s").stat().st_size <= 4096 and spearman(fastlr.load("s")) > 0.93


def test_partial_fit():
    assert not hasattr(TextRegressor(), "partial_fit")
    model = TextRegressor(grade_range=(-2, 8)).partial_fit(*columns(TRAIN[:1]))
    for start in range(1, 1500, 300):
        model.partial_fit(*columns(TRAIN[start : start + 300]))
    assert model.score(*columns(TEST)) > 0.85
    with pytest.raises(ValueError, match="9 lies outside"):
        model.partial_fit(["w1x"], [9])


def test_tables_and_onnx(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(40, 10, 1200), "town": rng.choice(list("abcd"), 1200)})
    y = 1 + 4 * expit((table.age - 40) / 10 + (table.town == "a") + rng.normal(0, 0.3, 1200))
    table.assign(stars=y)[:800].to_csv(tmp_path / "a.csv", index=False)
    model = fastlr.fit_files(tmp_path / "a.csv", label_column="stars")
    assert type(model) is TableRegressor and model.score(table[800:], y[800:]) > 0.88
    assert model.explain(table.iloc[0]).label == pytest.approx(model.predict(table[:1])[0])

    X = table[["age"]].to_numpy(np.float32)
    (matrix := MatrixRegressor().fit(X, y)).export(tmp_path / "m.onnx")
    (grades,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["grade"], {"X": X})
    np.testing.assert_allclose(grades, matrix.predict(X), 1e-5)
    assert matrix.calibrate(X, y).held_out_["rows"] == 1200
    assert fastlr.cross_validate(matrix, X, y)["spearman"] > 0.8


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_takes_them():
    for estimator in (
        TextRegressor(),
        TableRegressor(),
        MatrixRegressor(LogisticRegression(tol=1e-13)),
    ):
        results = check_estimator(estimator, on_fail=None)
        assert not {x["check_name"]: x["exception"] for x in results if x["status"] == "failed"}
    search = GridSearchCV(TextRegressor(), {"classifier__C": [0.01, 10]}, cv=2)
    assert search.fit(*columns(TRAIN[:400])).best_params_ == {"classifier__C": 10}
    with pytest.raises(ValueError, match="'nan' is not a number"):
        TextRegressor().fit(["a", "b"], [1, np.nan])
