"""`partial_fit` with the online solver. tests/training/test_stream.py has SGD's."""

import pickle

import files
import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

import fastlr
from fastlr import LogisticRegression, TableClassifier, TextClassifier


def streamed(model, X, y, size, passes=1, **settings):
    for start in [*range(0, len(y), size)] * passes:
        model.partial_fit(X[start : start + size], y[start : start + size], **settings)
    return model


def table(count, seed=0):
    texts, labels = files.topics(count, seed=seed)
    rng = np.random.default_rng(seed)
    amounts = [int(label[1]) * 20 + rng.normal(0, 10) for label in labels]
    return pd.DataFrame(
        {"note": texts, "amount": amounts, "shop": rng.choice([*"abc"], count)}
    ), labels


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "online"),
        ({"solver": "online"}, "online"),
        ({"solver": "sgd"}, "sgd"),
        ({"learning_rate": 0.1}, "sgd"),
        ({"average": True}, "sgd"),
        ({"l1_ratio": 0.5}, "sgd"),
        ({"C": np.inf}, "sgd"),
        ({"multi_class": "multinomial"}, "sgd"),
    ],
)
def test_which_step_is_taken(settings, solver):
    X, y = reference.problem(classes=3)
    found = LogisticRegression(**settings).partial_fit(X, y)
    expected = LogisticRegression(**settings | {"solver": solver}).partial_fit(X, y)
    np.testing.assert_array_equal(found.coef_, expected.coef_)
    assert np.isnan(found.gap_)


@pytest.mark.parametrize("classes", [2, 18])
def test_one_pass_comes_near_the_optimum(classes):
    X, y = reference.text_like(6000, 800, classes)
    train, held = (X[:4000], y[:4000]), (X[4000:], y[4000:])
    best = LogisticRegression(10).fit(*train).score(*held)
    assert LogisticRegression(10, solver="online").fit(*train).score(*held) > best - 0.025
    model = streamed(LogisticRegression(10), *train, 100, classes=range(classes))
    assert model.score(*held) > best - 0.025


def test_the_intercept_finds_a_rare_class_at_once():
    X, _ = reference.text_like(600)
    y = np.random.default_rng(0).random(600) < 0.05
    model = streamed(LogisticRegression(), X[:200], y[:200], 20, classes=[False, True])
    assert 0.02 < model.predict_proba(X[200:])[:, 1].mean() < 0.1


@pytest.mark.parametrize("load", [load_iris, load_digits])
def test_many_passes_end_no_worse_than_sgd(load):
    X, y = load(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[:600]
    X, y = scale(X)[order], y[order]
    losses = []
    for solver in "auto", "sgd":
        model = streamed(LogisticRegression(solver=solver), X, y, 150, 30, classes=np.unique(y))
        losses.append(log_loss(y, model.predict_proba(X)))
    assert losses[0] <= losses[1] * 1.02


@pytest.mark.parametrize("kind", ["matrix", "text", "table"])
def test_a_stream_goes_on_from_a_pickle_or_a_file(kind, tmp_path):
    model, (X, y) = {
        "matrix": lambda: (LogisticRegression(), reference.problem(400, classes=3)),
        "text": lambda: (TextClassifier(), files.topics(400)),
        "table": lambda: (TableClassifier(), table(400)),
    }[kind]()
    streamed(model, X[:200], y[:200], 50).save(tmp_path / "m")
    copies = [pickle.loads(pickle.dumps(model)), fastlr.load(tmp_path / "m")]
    for copy in copies:
        np.testing.assert_allclose(copy.predict_proba(X), model.predict_proba(X), atol=1e-6)
    for each in model, *copies:
        streamed(each, X[200:], y[200:], 50)
    np.testing.assert_allclose(copies[0].predict_proba(X), copies[1].predict_proba(X), atol=1e-4)
    assert np.mean(copies[1].predict(X) == model.predict(X)) > 0.9


def test_texts_one_at_a_time(tmp_path):
    texts, labels = reference.labelled_texts(24)
    model = TextClassifier().partial_fit(texts[:1], labels[:1])
    model.save(tmp_path / "m")
    assert fastlr.load(tmp_path / "m").predict(["anything"]).tolist() == ["food"]
    for text, label in zip(texts[1:], labels[1:], strict=True):
        model.partial_fit([text], [label])
        assert model.explain(text).label == model.predict([text])[0]
    assert model.score(*reference.labelled_texts(60, seed=1)) > 0.9
    model.partial_fit(["a purring kitten"] * 3, ["cats"] * 3)
    assert model.classes_.tolist() == ["cats", "food", "sport", "travel"]
    assert any("kit" in name or "purr" in name for name, _ in model.top_features(3)["cats"])


@pytest.mark.parametrize(
    ("model", "rows"), [(TextClassifier(), files.topics), (TableClassifier(), table)]
)
def test_batches_come_near_a_fit(model, rows):
    train, held = rows(2000), rows(2000, seed=1)
    best = clone(model).fit(*train).score(*held)
    assert streamed(clone(model), *train, 50).score(*held) > best - 0.025


@pytest.mark.parametrize("names", ["ab", "ba", "bac", "cab"])
def test_classes_may_come_in_any_order(names):
    model = TextClassifier(fastlr.TextVectorizer(ngrams=1), LogisticRegression(10))
    model.partial_fit([f"word{names[0]}"] * 40, [names[0]] * 40)
    for name in names[1:] + names:
        model.partial_fit([f"word{name}"] * 3, [name] * 3)
    assert model.predict([f"word{name}" for name in names]).tolist() == list(names)


def test_several_labels_a_row():
    texts, labels = reference.labelled_texts(300)
    sets = [
        [label, *["now"] * ("today" in text)] for text, label in zip(texts, labels, strict=True)
    ]
    model = streamed(TextClassifier(), texts, sets, 30)
    assert model.score(texts, sets) > 0.9
    with pytest.raises(ValueError, match="every batch"):
        model.partial_fit(texts, labels)


def test_a_refused_batch_changes_nothing():
    X, y = reference.problem()
    model, other = (LogisticRegression().partial_fit(X, y) for _ in range(2))
    for bad in {"X": X[:, :5]}, {"sample_weight": 0 * y}, {"y": y.astype(str)}, {"X": X * np.nan}:
        with pytest.raises(ValueError, match=r"features|zero|mix|NaN|finite"):
            model.partial_fit(**{"X": X, "y": y} | bad)
    np.testing.assert_array_equal(model.partial_fit(X, y).coef_, other.partial_fit(X, y).coef_)


def test_a_model_of_another_solver_never_starts_again_in_silence():
    model = TextClassifier().fit(*(rows := reference.labelled_texts()))
    with pytest.raises(ValueError, match="train anew"):
        model.partial_fit(*rows)


@pytest.mark.parametrize("size", [950, 50])
def test_what_a_few_first_rows_chose_does_not_stay(size):
    (X, y), new = files.topics(1000, 2), files.topics(2000, 2, seed=1)
    model = pickle.loads(pickle.dumps(TextClassifier().partial_fit(X[:50], y[:50])))
    model._model = model._model.with_report(C=1e4)
    once = TextClassifier().partial_fit(X, y)
    losses = [
        fastlr.evaluate(x, *new)["log_loss"] for x in (streamed(model, X[50:], y[50:], size), once)
    ]
    assert losses[0] < 1.25 * losses[1]


def test_batches_that_are_sorted_by_label_are_warned_of():
    X, y = files.topics(400, 2)
    order = np.argsort(y)
    with pytest.warns(fastlr.DataWarning, match="sorted by label.*shuffle"):
        streamed(TextClassifier(), np.array(X)[order], np.array(y)[order], 40)


def test_a_column_that_was_empty_at_first_is_warned_of(command):
    rows = files.rows(size=lambda k: k % 7, later=lambda k: "")
    command("train", files.write("a.csv", rows), "-o", "m", "--all-columns", "--solver", "online")
    rows = [row | {"later": row["label"]} for row in rows]
    assert "'later' was empty" in command("update", "m", files.write("b.csv", rows), "-o", "n").err
    with pytest.warns(fastlr.DataWarning, match="'later' was empty.*train anew"):
        fastlr.load("m").partial_fit(rows, [row["label"] for row in rows])


@pytest.mark.parametrize("ends", [(1990, 2021), (150, 200)], ids=["years", "heights"])
def test_a_column_far_from_zero_is_centred(ends):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(*ends, 2000), rng.normal(size=2000)])
    y = (X[:, 0] - np.mean(ends)) / 4 + X[:, 1] > rng.logistic(size=2000)
    model = LogisticRegression(solver="online").fit(X[:500], y[:500])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[500:], y[500:])
    assert model.score(X, y) > LogisticRegression().fit(X, y).score(X, y) - 0.01
    assert model.decision_function(X[:1]) == pytest.approx(X[0] @ model.coef_[0] + model.intercept_)


def test_an_update_whose_new_labels_outgrow_the_budget_is_refused(command):
    command("train", files.write("a.csv", files.as_rows(300)), "-o", "m", "--solver", "online")
    rows = [{"text": "w1 w2", "label": f"n{k}"} for k in range(20_000)]
    result = command("update", "m", files.write("b.csv", rows), "-o", "m", "--memory", "64M")
    assert (result.status, "raise --memory" in result.err) == (1, True)
