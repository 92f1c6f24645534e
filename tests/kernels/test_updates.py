"""The per-example kernels, step for step against dense NumPy."""

import numpy as np
import pytest
import reference
from scipy.optimize import brentq
from scipy.special import expit

from fastlr import LogisticRegression, Perceptron

FIXED = {"solver": "sgd", "schedule": "constant", "shuffle": False, "tol": 0}


def assert_weights(model, expected, tolerance=1e-10):
    np.testing.assert_allclose(model.coef_, expected[0], atol=tolerance)
    np.testing.assert_allclose(model.intercept_, expected[1], atol=tolerance)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("C", [np.inf, 1.0, 0.002])  # the last one folds the scale many times
@pytest.mark.parametrize(("classes", "loss"), [(2, "logistic"), (19, "logistic"), (19, "softmax")])
def test_sgd(classes, loss, C, average):
    X, y = reference.problem(classes=classes)
    weights = np.random.default_rng(0).random(len(y)) * 2
    multi_class = "multinomial" if loss == "softmax" else "ovr"
    model = LogisticRegression(C, learning_rate=0.1, max_iter=3, average=average, **FIXED)
    model.set_params(multi_class=multi_class).fit(X, y, weights)
    assert_weights(
        model, reference.sgd(X.toarray(), reference.targets(y), 0.1, 3, C, weights, loss, average)
    )


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
def test_perceptron(classes, average):
    X, y = reference.problem(classes=classes)
    model = Perceptron(average=average, max_iter=3, shuffle=False).fit(X, y)
    Y = reference.targets(y)
    assert_weights(model, reference.sgd(X.toarray(), Y, 1, 3, loss="perceptron", average=average))
    assert not hasattr(model, "predict_proba")


def test_sgd_l1_is_the_cumulative_penalty():
    X, y = reference.problem(density=1)
    rate, l1 = 0.05, 1 / (0.1 * len(y))
    w, shrunk, b, owed = np.zeros(X.shape[1]), np.zeros(X.shape[1]), 0.0, 0.0
    for x, label in zip(X.toarray(), y, strict=True):
        error, owed = expit(w @ x + b) - label, owed + rate * l1
        moved, b = w - rate * error * x, b - rate * error
        w = np.where(
            moved > 0, np.maximum(moved - owed - shrunk, 0), np.minimum(moved + owed - shrunk, 0)
        )
        shrunk += w - moved
    model = LogisticRegression(0.1, l1_ratio=1, learning_rate=rate, max_iter=1, **FIXED).fit(X, y)
    assert_weights(model, ([w], [b]))
    assert (model.coef_ == 0).any()


@pytest.mark.parametrize("C", [0.5, 1000])
def test_sdca_steps_are_near_exact_coordinate_maxima(C):
    X, y = reference.problem(rows=40)
    w = np.zeros(X.shape[1])
    for x, sign in zip(X.toarray(), 2 * y - 1, strict=True):
        margin, stiffness = sign * w @ x, C * x @ x
        logit = brentq(lambda t, m=margin, s=stiffness: t + m + s * expit(t), -1e5, 1e5)
        w += C * sign * expit(logit) * x
    model = LogisticRegression(
        C, solver="sdca", fit_intercept=False, shuffle=False, tol=0, max_iter=1
    )
    assert_weights(model.fit(X, y), ([w], [0]), 0.05 * np.abs(w).max())


@pytest.mark.parametrize("C", [np.inf, 1.0])
@pytest.mark.parametrize("classes", [2, 4])
def test_batch_descent(classes, C):
    X, y = reference.problem(classes=classes)
    model = LogisticRegression(
        C, solver="gd", learning_rate=0.7, schedule="constant", tol=0, max_iter=9
    )
    assert_weights(
        model.fit(X, y), reference.gradient_descent(X.toarray(), reference.targets(y), 0.7, 9, C)
    )
