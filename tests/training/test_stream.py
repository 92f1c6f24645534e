import numpy as np
import pytest
import reference

from fastlr import LogisticRegression, Perceptron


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
        LogisticRegression(class_weight="balanced").partial_fit([[1], [0]], [0, 1])
