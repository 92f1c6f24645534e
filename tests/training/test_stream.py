import pickle

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from sklearn.base import clone

from fastlr import LogisticRegression, Perceptron
from fastlr.update import sgd_batches as online


@pytest.mark.parametrize("classes", [2, 18])
@pytest.mark.parametrize("average", [False, True])
def test_batches_equal_one_epoch(classes, average):
    X, y = reference.problem(classes=classes)
    settings = {"solver": "sgd", "learning_rate": 0.1, "shuffle": False, "average": average}
    whole = LogisticRegression(np.inf, **settings, tol=0, max_iter=1).fit(X, y)
    model = LogisticRegression(np.inf, **settings)
    for start in range(0, len(y), 7):
        model.partial_fit(X[start : start + 7], y[start : start + 7], classes=range(classes))
    np.testing.assert_allclose(model.coef_, whole.coef_, atol=1e-12)
    np.testing.assert_allclose(model.intercept_, whole.intercept_, atol=1e-12)


@pytest.mark.parametrize("model", [LogisticRegression(), Perceptron()])
def test_a_batch_may_lack_a_class_or_bring_one(model):
    X, y = np.tile(np.eye(3), (20, 1)), np.array(["b", "c", "a"] * 20)
    model.partial_fit(X[y != "a"], y[y != "a"])
    model.partial_fit(X[y == "b"], y[y == "b"])
    assert model.coef_.shape == (1, 3)
    for _ in range(5):
        model.partial_fit(X, y)
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.score(X, y) == 1


def test_it_goes_on_from_a_fit():
    X, y = reference.text_like()
    model = LogisticRegression().fit(X, y)
    before = model.score(X, y)
    assert model.partial_fit(X[:50], y[:50]).score(X, y) > before - 0.03


def test_what_it_cannot_do_is_said():
    with pytest.raises(ValueError, match="classes="):
        LogisticRegression().partial_fit([[1]], [0])
    with pytest.raises(ValueError, match="balanced"):
        LogisticRegression(class_weight="balanced", solver="sgd").partial_fit([[1], [0]], [0, 1])


def wide_batches(classes):
    rng = np.random.default_rng(0)
    columns = (rng.random((400, 12)) ** 4 * 5000).astype(int)
    rows = np.repeat(np.arange(400), 12)
    X = sp.csr_matrix((rng.random(4800), (rows, columns.ravel())), (400, 5000))
    y = rng.integers(classes, size=400)
    return [(X[start : start + 10], y[start : start + 10]) for start in range(0, 400, 10)]


@pytest.mark.parametrize("classes", [2, 18])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(learning_rate=0.3),
        LogisticRegression(0.05, learning_rate=0.3, schedule="constant"),  # the scale underflows
        LogisticRegression(0.1, learning_rate=0.3, average=True),
        LogisticRegression(30, learning_rate=0.3, l1_ratio=0.5),
        LogisticRegression(multi_class="multinomial"),
        Perceptron(),
    ],
)
def test_touching_only_a_batchs_features_changes_nothing(model, classes, monkeypatch):
    def streamed():
        learner, scores = clone(model), []
        for number, (X, y) in enumerate(wide_batches(classes)):
            learner.partial_fit(X, y, classes=range(classes))
            scores.append(learner.decision_function(X[::-1]))
            if number == 25:
                learner = pickle.loads(pickle.dumps(learner))
        return learner, scores

    lazy, lazy_scores = streamed()
    monkeypatch.setattr(online, "is_narrow", lambda batch: False)
    eager, eager_scores = streamed()
    tolerance = 1e-5 if getattr(model, "learning_rate", 1) == "auto" else 1e-10
    assert abs(eager.coef_).max() > 1e-3
    np.testing.assert_allclose(lazy.coef_, eager.coef_, atol=tolerance)
    np.testing.assert_allclose(lazy.intercept_, eager.intercept_, atol=tolerance)
    np.testing.assert_allclose(lazy_scores, eager_scores, atol=tolerance)
    if not getattr(model, "l1_ratio", 0):
        losses = [[epoch["loss"] for epoch in each.history_] for each in (lazy, eager)]
        np.testing.assert_allclose(*losses, rtol=1e-4)


def test_weights_that_were_read_stay_as_they_were():
    first, *others = wide_batches(3)
    model = LogisticRegression().partial_fit(*first, classes=range(3))
    seen = model.coef_, model.intercept_
    kept = [array.copy() for array in seen]
    for batch in others:
        model.partial_fit(*batch)
    assert all(map(np.array_equal, seen, kept))
    assert not np.array_equal(model.coef_, kept[0])


def test_a_batch_that_diverges_leaves_the_model_as_it_was():
    first, (X, y), *_ = wide_batches(3)
    model = LogisticRegression(learning_rate=0.1).partial_fit(*first, classes=range(3))
    twin = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="diverged"):
        model.partial_fit(X * 1e9, y)
    np.testing.assert_allclose(model.partial_fit(X, y).coef_, twin.partial_fit(X, y).coef_)
