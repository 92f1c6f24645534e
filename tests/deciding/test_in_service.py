"""A positive class and its targets, drift, calibrating again, and comparing two models."""

import functools
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scipy.stats
from files import served
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file

import fastlr
from fastlr import DataWarning, LogisticRegression, TextClassifier
from fastlr.calibrate import thresholds
from fastlr.calibrate.thresholds import Candidates
from fastlr.errors import InputError

CLASSES = np.array(["abuse", "fine", "question"])
WORDS = fastlr.TextVectorizer(ngrams=1)


def posts(count, seed=0, shares=(0.1, 0.6, 0.3), clarity=0.5):
    """Each word is of the row's class with this `clarity`, and otherwise of any."""
    rng = np.random.default_rng(seed)
    ids = rng.choice(len(shares), count, p=shares)
    own = np.where(rng.random((count, 8)) < clarity, ids[:, None], rng.integers(3, size=(count, 8)))
    words = own * 100 + rng.integers(40, size=own.shape)
    return [" ".join(f"w{k}" for k in row) for row in words], CLASSES[ids]


def write(name, texts, labels):
    Path(name).write_text("label,text\n" + "".join(map("{},{}\n".format, labels, texts)))


@functools.cache
def trained(multi_class="ovr", **settings):
    classifier = LogisticRegression("auto", multi_class=multi_class)
    return TextClassifier(WORDS, classifier, **settings).fit(*posts(3000))


def copy_of(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(("measure", "target"), [("precision", 0.9), ("recall", 0.9)])
@pytest.mark.parametrize(("copies", "weight"), [(1, 1), (4, 1), (1, 5)])
def test_the_promise_for_a_rare_class_by_simulation(measure, target, copies, weight):
    """The scores of the class and of the others are normal, so the truth is known. One in `weight`
    of the others is kept."""
    rng, choose = np.random.default_rng(0), getattr(thresholds, f"threshold_for_{measure}")
    found, kept = [], []
    for _ in range(200):
        right = rng.random(5000) < 0.04 / (0.04 + 0.96 / weight)
        p = scipy.special.expit(rng.standard_normal(5000) + 3.5 * right)
        columns = p, right, np.arange(5000), np.where(right, 1.0, weight)
        rows = Candidates(*(np.repeat(x, copies) for x in columns))
        z = scipy.special.logit(min(choose(rows, target).threshold, 1))
        recall, alarms = scipy.stats.norm.sf([z - 3.5, z])
        precision = 0.04 * recall / (0.04 * recall + 0.96 * alarms) if recall else 1
        found.append((precision, recall)[measure == "recall"])
        kept.append((recall, precision)[measure == "recall"])
    assert np.mean(np.array(found) < target) < 0.075
    assert np.median(kept) > 0.5


@pytest.mark.parametrize("multi_class", ["ovr", "multinomial", "tree"])
@pytest.mark.parametrize("target", ["target_precision", "target_recall"])
def test_the_class_is_given_from_its_threshold(multi_class, target, tmp_path):
    model, (texts, y) = trained(multi_class, positive="abuse", **{target: 0.9}), posts(4000, 1)
    with warnings.catch_warnings(action="error"):
        report = fastlr.evaluate(model, texts, y)
    found, p, given = report["positive"], model.predict_proba(texts), model.predict(texts)
    wanted = np.where(p[:, 0] >= found["threshold"], 0, 1 + p[:, 1:].argmax(axis=1))
    assert (given == CLASSES[wanted]).all()
    assert (given != CLASSES[p.argmax(axis=1)]).any()
    assert report["accuracy"] == model.score(texts, y) == (given == y).mean()
    assert report["abstention"] is None
    truth, flagged = y == "abuse", given == "abuse"
    assert found["precision"] == metrics.precision_score(truth, flagged)
    assert found["recall"] == metrics.recall_score(truth, flagged)
    assert found[target.removeprefix("target_")] >= 0.9
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, p[:, 0]))
    area = metrics.average_precision_score(truth, p[:, 0])
    assert report["average_precision"] == pytest.approx(area)
    assert ((model.predict(texts, min_probability=0.05) == "abuse") == (p[:, 0] >= 0.05)).all()
    row = int((given != CLASSES[p.argmax(axis=1)]).argmax())
    assert model.explain(texts[row]).label == given[row]

    model.save(tmp_path / "m")
    loaded = fastlr.load(tmp_path / "m")
    assert loaded.get_params()[target] == 0.9
    assert (loaded.positive, loaded.held_out_) == ("abuse", model.held_out_)
    for other in loaded, copy_of(model), served(model, tmp_path):
        assert (other.predict(texts[:500]) == given[:500]).all()


def test_with_no_target_it_predicts_as_ever():
    (texts, y), plain, model = posts(500, 1), trained(), trained(positive="abuse")
    assert (model.predict(texts) == plain.predict(texts)).all()
    assert fastlr.evaluate(plain, texts, y)["positive"] is None
    assert fastlr.evaluate(plain, texts, y, positive="abuse") == fastlr.evaluate(model, texts, y)
    low = fastlr.evaluate(plain, texts, y, 0.01, "abuse")["positive"]
    assert (low["threshold"], low["recall"]) == (0.01, pytest.approx(1, abs=0.05))


@pytest.mark.parametrize("target", ["target_precision", "target_recall"])
def test_a_target_out_of_reach_gives_the_nearest(target):
    with pytest.warns(DataWarning, match="for 'abuse'.*the best target that can be met is 0"):
        model = TextClassifier(WORDS, positive="abuse", **{target: 0.999}).fit(*posts(600))
    found = fastlr.evaluate(model, *posts(2000, 1))["positive"]
    assert found[target.removeprefix("target_")] > model._model.report.promise.best > 0.5


def test_a_high_target_uses_every_fold(monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._WORK_FOR_FOLDS", 0)  # as with many classes
    rows = posts(2500, clarity=0.75)
    assert TextClassifier(WORDS).fit(*rows).held_out_["rows"] < 600
    held_out = TextClassifier(WORDS, target_precision=0.995).fit(*rows).held_out_
    assert held_out["rows"] > 2490
    assert held_out["abstention"]["answered"] > 0.8


def test_the_commands(command):
    write("a.csv", *posts(2000))
    write("b.csv", *(test := posts(1000, 1)))
    plain = command("train", "a.csv", "-o", "plain", "--ngrams", 1)
    assert "'abuse' is rare" in plain.err
    assert "--positive abuse" in plain.err
    assert "(mean over the classes)" in command("evaluate", "plain", "b.csv").out
    flags = "--positive", "abuse", "--target-recall", 0.9, "--ngrams", 1
    assert "'abuse' from a probability of" in command("train", "a.csv", "-o", "m", *flags).err
    report, model = command("evaluate", "m", "b.csv", "--json").json, fastlr.load("m")
    assert report == json.loads(json.dumps(fastlr.evaluate(model, *test)))
    assert "(of 'abuse')" in command("evaluate", "m", "b.csv", "--plot", "p.png").out
    given = model.predict(test[0]).tolist()
    ranked = command("predict", "m", "b.csv", "--top", 2).rows
    assert [row["label"] for row in command("predict", "m", "b.csv").rows] == given
    assert [row["label"] for row in ranked] == given
    assert [row["labels"] for row in ranked] == model.predict_top_k(test[0], 2)[0].tolist()
    assert command("filter", "m", "b.csv", "-o", "c.csv", "--json").json == {
        "rows": 1000,
        "passed": given.count("abuse"),
        "threshold": report["positive"]["threshold"],
    }
    facts = command("info", "m", "--json").json
    assert (facts["positive"], facts["target_recall"]) == ("abuse", 0.9)
    folds = command("cv", "a.csv", "--folds", 2, *flags, "--json").json
    assert folds["positive"]["recall"] > 0.88
    assert min(x["positive"]["threshold"] for x in folds["folds"]) < folds["positive"]["threshold"]


def test_an_online_model_keeps_its_class_as_others_come(command):
    texts, y = posts(1500)
    write("a.csv", texts, y)
    write("b.csv", texts[:300], np.where(y[:300] == "question", "a question", y[:300]))
    flags = "--solver", "online", "--positive", "fine", "--target-precision", 0.8
    command("train", "a.csv", "-o", "m", *flags)
    command("update", "m", "b.csv", "-o", "m")
    assert (fastlr.load("m").positive, fastlr.load("m").target_precision) == ("fine", 0.8)
    model = TextClassifier(positive="fine").partial_fit(["a", "b", "c"], ["x", "y", "y"])
    for label in "fine", "a":
        model.partial_fit(["d"], [label])
        assert fastlr.evaluate(model, ["d"], ["fine"])["positive"]["class"] == "fine"


@pytest.mark.parametrize(
    ("settings", "measure"),
    [
        ({"target_precision": 0.95}, lambda x: x["abstention"]["accuracy"]),
        ({"multi_class": "tree", "target_precision": 0.95}, lambda x: x["abstention"]["accuracy"]),
        ({"positive": "abuse", "target_recall": 0.9}, lambda x: x["positive"]["recall"]),
    ],
    ids=["abstaining", "tree", "recall"],
)
def test_drift_is_seen_and_mended(settings, measure):
    model, target = copy_of(trained(**settings)), list(settings.values())[-1]
    recent, later = (posts(3000, seed, clarity=0.33) for seed in (1, 2))
    with pytest.warns(DataWarning, match="target is a .* fastlr calibrate"):
        before = fastlr.evaluate(model, *later)
    scores = model.decision_function(later[0])
    with warnings.catch_warnings(action="error"):
        after = fastlr.evaluate(model.calibrate(*recent), *later)
    assert measure(before) < target <= measure(after)
    assert after["calibration_error"] < before["calibration_error"] / 2
    assert model.held_out_["rows"] == 3000
    assert "multi_class" in settings or (model.decision_function(later[0]) == scores).all()


def test_calibrate_as_a_command(command):
    trained(target_precision=0.95).save("m")
    texts, y = posts(1500, 1)
    write("recent.csv", texts, y)
    write("new.csv", texts, ["spam", *y[1:]])
    write("few.csv", texts[:20], y)
    write("one.csv", texts, ["fine"] * len(y))
    assert "unknown to the model" in command("calibrate", "m", "new.csv", "-o", "same").err
    assert fastlr.load("same").target_precision == 0.95
    command(
        "calibrate", "m", "recent.csv", "-o", "m", "--positive", "abuse", "--target-recall", 0.9
    )
    model = fastlr.load("m")
    assert (model.positive, model.target_precision, model.target_recall) == ("abuse", None, 0.9)
    assert copy_of(model).calibrate(texts, y).held_out_ == model.held_out_
    saved = Path("m").read_bytes()
    for data, cause in {"few.csv": "at least 50 rows", "one.csv": "only one class"}.items():
        assert cause in command("calibrate", "m", data, "-o", "m").err
    assert "also an input" in command("calibrate", "m", "recent.csv", "-o", "recent.csv").err
    assert Path("m").read_bytes() == saved


@pytest.mark.parametrize("kind", ["two", "many", "multilabel"])
def test_onnx_follows_a_calibrated_matrix_model(kind, command):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1400, 5)).astype("f4")
    z = X[:, :3] + rng.standard_normal((1400, 3))
    y = {"two": z[:, 0] > 1, "many": z.argmax(1), "multilabel": z >= z.max(1)[:, None] - 0.5}[kind]
    for name, rows in {"a": slice(600), "b": slice(600, None)}.items():
        dump_svmlight_file(X[rows], y[rows] * 1, name, multilabel=y.ndim > 1, zero_based=False)
    command("train", "a", "-o", "m", "-C", 0.01)
    before = command("evaluate", "m", "b", "--json").json
    flags = ("--positive", 1, "--target-recall", 0.9) * (y.ndim == 1)
    assert command("calibrate", "m", "b", "-o", "m", *flags).status == 0
    (model := fastlr.load("m")).export("m.onnx")
    label, p = onnxruntime.InferenceSession("m.onnx").run(None, {"X": X[:600]})
    np.testing.assert_allclose(p, model.predict_proba(X[:600]), atol=1e-5)
    np.testing.assert_array_equal(label, model.predict(X[:600]))
    report = fastlr.evaluate(model, X[600:], y[600:] * 1)
    assert report["accuracy"] == command("evaluate", "m", "b", "--json").json["accuracy"]
    assert report["log_loss"] < before["log_loss"]


def test_evaluate_takes_large_dense_rows_and_a_perceptron():
    X = np.random.default_rng(0).standard_normal((2000, 10))
    y = X[:, 0] + X[:, 1] ** 2 > 3
    for model in LogisticRegression().fit(X, y), fastlr.Perceptron().fit(X, y):
        report = fastlr.evaluate(model, X, y, positive=True)
        assert report["accuracy"] == model.score(X, y)
        assert report["positive"]["recall"] == metrics.recall_score(y, model.predict(X))


def test_two_models_are_compared_on_the_same_rows(command):
    texts, y = posts(700, 1)
    write("b.csv", texts, y)
    (good := trained()).save("good")
    weak = fastlr.TableClassifier({"text": "text"}).fit({"text": posts(200)[0]}, posts(200)[1])
    weak.save("weak")
    ours, theirs = good.predict(texts) == y, weak.predict({"text": texts}) == y
    found = command("evaluate", "good", "b.csv", "--against", "weak", "--json").json["against"]
    exact = scipy.stats.binomtest(int((ours & ~theirs).sum()), int((ours != theirs).sum()))
    assert found["p_value"] == pytest.approx(exact.pvalue)
    assert found["accuracy"] == theirs.mean()
    assert found["difference"] == pytest.approx(ours.mean() - theirs.mean())
    paired = scipy.stats.ttest_rel(ours * 1.0, theirs * 1.0).confidence_interval()
    assert found["difference_interval"] == pytest.approx(list(paired), abs=0.002)
    assert "this model is better" in command("evaluate", "good", "b.csv", "--against", "weak").out
    same = command("evaluate", "good", "b.csv", "--against", "good", "--json").json["against"]
    assert (same["difference"], same["p_value"]) == (0, 1)
    TextClassifier().fit(["a", "b"], ["x", "y"]).save("other")
    assert "no class in common" in command("evaluate", "good", "b.csv", "--against", "other").err


@pytest.mark.parametrize(
    ("settings", "lists", "cause"),
    [
        ({"positive": "abuze"}, False, "no class 'abuze'.*the nearest is 'abuse'"),
        ({"positive": "abuse"}, True, "needs one label a row"),
        ({"target_recall": 0.9}, False, "needs the class to find"),
        ({"positive": "abuse", "target_recall": 1}, False, "above 0 and below 1"),
        ({"positive": "abuse", "target_recall": 0.9, "target_precision": 0.9}, False, "give one"),
    ],
)
def test_refusals(settings, lists, cause):
    texts, y = posts(60)
    with pytest.raises(InputError, match=cause):
        clone(TextClassifier(**settings)).fit(texts, [[x] for x in y] if lists else y)
