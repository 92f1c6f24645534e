"""Weights, changed shares of the classes, and rows that belong together: what fastlr states must be
true on new rows."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from files import served, topics, write
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import dump_svmlight_file

import fastlr
from fastlr import DataWarning, LogisticRegression, TableClassifier, TextClassifier

WORDS = fastlr.TextVectorizer(ngrams=1)
CLASSES = np.array(["abuse", "fine", "question"])


def posts(count, shares, seed=0, clarity=0.45):
    rng = np.random.default_rng(seed)
    ids = rng.choice(len(shares), count, p=shares)
    own = np.where(rng.random((count, 8)) < clarity, ids[:, None], rng.integers(3, size=(count, 8)))
    words = own * 100 + rng.integers(40, size=own.shape)
    return [" ".join(f"w{k}" for k in row) for row in words.tolist()], CLASSES[ids]


def saved(name, texts, labels, **columns):
    rows = zip(texts, np.asarray(labels).tolist(), *columns.values(), strict=True)
    return write(name, [dict(zip(["text", "label", *columns], row, strict=True)) for row in rows])


def leaves(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: x for key, item in items for k, x in leaves(item, f"{path}.{key}").items()}
    return {path: value}


@pytest.mark.parametrize("kind", ["two", "three", "multilabel"])
def test_a_row_of_weight_three_counts_as_three_rows(kind, command):
    shares = (0.2, 0.8) if kind == "two" else (0.2, 0.5, 0.3)
    (texts, y), (new, truth) = posts(400, shares), posts(300, shares, 1)
    truth = np.array(["unknown", *truth[1:]] if kind == "three" else truth)
    if kind == "multilabel":
        y, truth = (np.stack([x, np.roll(x, 1)], 1) for x in (y, truth))
    settings = {} if kind == "multilabel" else {"positive": "abuse"}
    (model := TextClassifier(WORDS, **settings).fit(texts, y.tolist())).save("m")
    weights = np.random.default_rng(0).integers(4, size=300) + (np.arange(300) == 0)
    with warnings.catch_warnings(action="ignore"):
        found = fastlr.evaluate(model, new, truth.tolist(), sample_weight=weights)
        repeated = fastlr.evaluate(
            model, np.repeat(new, weights), truth.repeat(weights, 0).tolist()
        )
    data = saved("a.jsonl", new, truth, w=weights.tolist())
    assert command("evaluate", "m", data, "--weight-column", "w", "--json").json == json.loads(
        json.dumps(found)
    )
    assert np.ptp(found["accuracy_interval"]) > np.ptp(repeated["accuracy_interval"])
    ours, theirs = (
        {
            k: x
            for k, x in leaves(report).items()
            if not any(map(k.count, ["rows", "interval", "confused"]))
        }
        for report in (found, repeated)
    )
    assert ours == pytest.approx(theirs)


def test_a_target_holds_where_one_negative_in_ten_was_kept():
    texts, y = posts(6000, (0.2, 0.8), clarity=0.6)
    weights = np.where(y == "fine", 10, 1)
    model = TextClassifier(WORDS, positive="abuse", target_precision=0.8).fit(texts, y, weights)
    found = fastlr.evaluate(model, *posts(30_000, (0.2 / 8.2, 8 / 8.2), 1, 0.6))["positive"]
    low, high = model.held_out_["positive"]["precision_interval"]
    assert max(low, 0.8) < found["precision"] < high
    assert found["recall"] > 0.5
    folds = fastlr.cross_validate(model, texts, y, 2, sample_weight=weights)
    assert folds["baseline_accuracy"] == pytest.approx(8 / 8.2, abs=0.003)


@pytest.mark.parametrize(
    ("shares", "multi_class"),
    [((0.02, 0.98), "ovr"), *(((0.02, 0.9, 0.08), x) for x in ("ovr", "multinomial", "tree"))],
)
def test_calibrate_follows_the_shares_of_the_classes(shares, multi_class, tmp_path):
    even, classifier = (
        np.ones(len(shares)) / len(shares),
        LogisticRegression(3, multi_class=multi_class),
    )
    model = TextClassifier(WORDS, classifier).fit(*posts(3000, even))
    texts, y = posts(10_000, shares, 2)
    before, p = fastlr.evaluate(model, texts, y), model.predict_proba(texts) * shares
    by_bayes = metrics.log_loss(y, p / p.sum(axis=1, keepdims=True))
    with warnings.catch_warnings(action="error"):
        after = fastlr.evaluate(model.calibrate(*posts(6000, shares, 1)), texts, y)
    assert after["log_loss"] < 1.04 * by_bayes < 0.7 * before["log_loss"]
    assert after["calibration_error"] < 0.012
    if len(shares) == 2:
        assert (before["areas_of"], before["calibration_error"] > 0.1) == ("abuse", True)
    p = model.predict_proba(texts[:300])
    assert (model.predict(texts[:300]) == CLASSES[p.argmax(axis=1)]).all()
    np.testing.assert_allclose(served(model, tmp_path).predict_proba(texts[:300]), p, atol=1e-5)
    why = model.explain(texts[0])
    assert expit(why.log_odds) == pytest.approx(why.probability) == p[0].max()


def test_class_weights_steer_the_fit_and_not_the_estimate(command):
    data = saved("a.jsonl", *posts(4000, (0.05, 0.95)))
    texts, y = posts(4000, (0.05, 0.95), 1)
    said = command("train", data, "-o", "m", "--class-weight", "balanced", "--ngrams", 1).err
    assert "probabilities are for equal classes" in said
    assert "for the commonest class alone" in said
    model = fastlr.load("m")
    report = fastlr.evaluate(model, texts, y)
    for key in "accuracy", "baseline_accuracy", "average_precision":
        assert model.held_out_[key] == pytest.approx(report[key], abs=0.06)
    area = metrics.average_precision_score(y == "abuse", model.predict_proba(texts)[:, 0])
    assert (report["areas_of"], report["average_precision"]) == ("abuse", pytest.approx(area))
    assert "warning" not in command("calibrate", "m", saved("b.jsonl", texts, y), "-o", "m").err
    assert fastlr.load("m").predict_proba(texts)[:, 0].mean() == pytest.approx(0.05, abs=0.01)
    assert "(calibration)\n" in command("explain", "m", texts[0]).out
    queue = saved("c.jsonl", *posts(500, (0.3, 0.7), 2))
    said = command("calibrate", "m", queue, "-o", "m").err
    assert "'abuse' has 3" in said and "of these rows, and had 5." in said


@pytest.mark.parametrize("classes", [2, 3])
def test_a_sharp_boundary_with_some_wrong_labels(classes, command):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_000, 3)).astype("f4")
    y = (X[:, :classes].argmax(axis=1) + (rng.random(len(X)) < 0.05)) % classes
    for name, rows in {"a": slice(3000), "b": slice(3000, 6000)}.items():
        dump_svmlight_file(X[rows], y[rows], name, zero_based=False)
    command("train", "a", "-o", "m")
    assert fastlr.evaluate(fastlr.load("m"), X[6000:], y[6000:])["calibration_error"] > 0.08
    assert command("calibrate", "m", "b", "-o", "m").status == 0
    (model := fastlr.load("m")).export("m.onnx")
    assert fastlr.evaluate(model, X[6000:], y[6000:])["calibration_error"] < 0.02
    p = model.predict_proba(X[:300])
    assert len(np.unique(p[:, 0])) == 300  # no ties, so rows can still be ranked
    _, exported = onnxruntime.InferenceSession("m.onnx").run(None, {"X": X[:300]})
    for other in exported, served(model, Path()).predict_proba(X[:300]):
        np.testing.assert_allclose(other, p, atol=1e-4)


def test_two_thresholds_of_one_model_get_a_verdict_for_each_metric(command):
    model = TextClassifier(WORDS, positive="abuse").fit(*posts(1500, (0.1, 0.9)))
    model.save("plain")
    model.set_params(target_recall=0.9).fit(*posts(1500, (0.1, 0.9))).save("eager")
    line = "evaluate", "eager", saved("a.jsonl", *posts(2000, (0.1, 0.9), 1)), "--against", "plain"
    report, out = command(*line, "--json").json, command(*line).out
    other = report["against"]
    assert other["positive"] == command("evaluate", "plain", "a.jsonl", "--json").json["positive"]
    assert other["log_loss"] == report["log_loss"]
    assert (other["log_loss_difference"], other["log_loss_difference_interval"]) == (0, [0, 0])
    verdicts = {"log loss": "tell them apart", "precision": "is worse", "recall": "is better"}
    for metric, verdict in verdicts.items():
        assert any(x.startswith(metric) and x.endswith(verdict) for x in out.splitlines())
    assert "flagged  precision" in out and "answered" not in out
    own = report["positive"]
    (point,) = (x for x in own["thresholds"] if x["threshold"] == own["threshold"])
    assert (point["precision"], point["recall"]) == pytest.approx((own["precision"], own["recall"]))


def documents(count, length, seed=0):
    """Each has words of its own, which say nothing of its label."""
    rng = np.random.default_rng(seed)
    own = rng.integers(20_000, size=(count, 60))
    words = np.take_along_axis(own, rng.integers(60, size=(count, length)), axis=1)
    return [[f"w{k}" for k in row] for row in words.tolist()], np.arange(count) % 2


def windows(count, length, step=20):
    starts, (texts, y) = range(0, length - 39, step), documents(count, length)
    rows = [" ".join(words[k : k + 40]) for words in texts for k in starts]
    order = np.random.default_rng(0).permutation(len(rows))
    return np.array(rows)[order].tolist(), y.repeat(len(starts))[order], order // len(starts)


@pytest.mark.parametrize(
    ("solver", "is_large"), [("auto", False), ("auto", True), ("online", True)]
)
def test_overlapping_windows_stay_on_one_side(solver, is_large, request, command):
    if is_large:
        request.getfixturevalue("large")
    texts, y, _ = windows(1000 if is_large else 200, 140)
    command(
        "train", saved("a.jsonl", texts, y), "-o", "m", "--solver", solver, "-C", 10, "--ngrams", 2
    )
    assert fastlr.load("m").held_out_["accuracy_interval"][0] < 0.52
    assert fastlr.load("m").score(texts, y) > 0.99


def test_windows_of_two_books_leave_nothing_to_hold_out(command):
    data = saved("a.jsonl", *windows(2, 4000)[:2])
    said = command("train", data, "-o", "m", "--target-precision", 0.9, "--ngrams", 1).err
    assert "windows of a long text do, so there is no held-out estimate" in said
    assert (hasattr(model := fastlr.load("m"), "held_out_"), model.threshold_) == (False, None)
    assert "no fold can be kept apart" in command("cv", data).err


@pytest.mark.parametrize(("solver", "is_large"), [("auto", True), ("online", False)])
def test_a_group_column_keeps_rows_together(solver, is_large, request, command):
    if is_large:
        request.getfixturevalue("large")
    texts, y, groups = windows(500 if is_large else 150, 400, step=40)
    data, flags = saved("a.csv", texts, y, author=groups.tolist()), ("--solver", solver, "-C", 10)
    assert command("train", data, "-o", "m", "--group-column", "author", *flags).status == 0
    assert fastlr.load("m").held_out_["accuracy_interval"][0] < 0.52


@pytest.mark.parametrize("model", [TextClassifier(WORDS), TableClassifier({"a": "text"})])
def test_groups_in_the_library(model):
    texts, y, groups = windows(60, 400, step=40)
    X = texts if isinstance(model, TextClassifier) else {"a": texts}
    assert model.fit(X, y).held_out_["accuracy"] > 0.99
    low, high = model.fit(X, y, groups=groups).held_out_["accuracy_interval"]
    assert low < 0.5 < high + 0.05
    with pytest.warns(DataWarning, match="3 groups are too few"):
        assert not hasattr(model.fit(X, y, groups=groups % 3), "held_out_")
    with pytest.raises(ValueError, match="600 labels and 2 groups"):
        model.fit(X, y, groups=[1, 2])


def test_the_online_solver_holds_out_as_many_rows_for_a_target():
    rows, new, held, flagged = posts(6000, (0.03, 0.97)), posts(5000, (0.03, 0.97), 1)[0], [], []
    for solver in "auto", "online":
        classifier = LogisticRegression(3, solver=solver)
        model = TextClassifier(WORDS, classifier, positive="abuse", target_recall=0.8).fit(*rows)
        held.append(model.held_out_["rows"])
        flagged.append(np.count_nonzero(model.predict(new) == "abuse"))
    assert held[0] == held[1] > 5900
    assert flagged[1] == pytest.approx(flagged[0], rel=0.3)


def test_a_good_model_is_not_replaced_by_a_worse_one(command):
    def noisy(count, seed):
        """Rare words, which a model learns by heart."""
        rare = np.random.default_rng(seed).integers(3000, size=(count, 6)).tolist()
        texts, labels = topics(count, 2, seed)
        return [f"{a} r{' r'.join(map(str, b))}" for a, b in zip(texts, rare, strict=True)], labels

    (texts, y), (new, labels) = noisy(900, 0), noisy(900, 1)
    flags = "--solver", "online", "--target-precision", 0.85, "--ngrams", 2, "-C", 300
    command("train", saved("a.jsonl", texts, y), "-o", "m", *flags)
    before, good = Path("m").read_bytes(), fastlr.load("m")
    shuffled = saved("b.jsonl", new * 3, np.random.default_rng(0).permutation(labels * 3))
    flawed = [
        ("calibrate", "a.jsonl", "look like the training rows"),
        ("update", shuffled, "a guess"),
    ]
    for name, data, cause in flawed:
        refused, warned = (command(name, "m", data, "-o", path) for path in ("./m", name))
        assert (refused.status, warned.status, Path("m").read_bytes()) == (1, 0, before)
        assert cause in refused.err and cause in warned.err and Path(name).exists()
    with pytest.warns(DataWarning, match="stays as it was"):
        assert fastlr.load("m").calibrate(texts, y).threshold_ == good.threshold_

    near = saved("c.jsonl", [text.partition(" ")[2] for text in texts], y)
    assert "no held-out estimate" in command("update", "m", near, "-o", "near").err
    assert not hasattr(fastlr.load("near"), "held_out_")
    capitals = saved("d.jsonl", new, [label.upper() for label in labels])
    for name in "calibrate", "update":
        assert "warning" not in command(name, "m", capitals, "-o", "m").err
    assert fastlr.load("m").classes_.tolist() == ["c0", "c1"]
    threshold = fastlr.load("m").threshold_
    command("calibrate", "m", saved("e.jsonl", *noisy(50, 2)), "-o", "m")
    assert fastlr.load("m").threshold_ == threshold  # too few rows to choose another
