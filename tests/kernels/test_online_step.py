"""The online step against dense NumPy, and against the objective that it minimises."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from scipy.optimize import brentq
from scipy.special import expit

from fastlr import LogisticRegression
from fastlr.data.validation import validated
from fastlr.online.posterior import INTERCEPT_PRECISION, Posterior
from fastlr.parts.labels import Labels
from fastlr.settings.options import Options


def one_pass(X, y, weights, C):
    """The weights and their curvatures, with the intercept last."""
    w, curvature = np.zeros((2, X.shape[1] + 1))
    for x, label, s in zip(np.c_[X, np.ones(len(X))], y, weights, strict=True):
        h = curvature + 1 / C
        left = (x**2 / h)[:-1].sum() / (C * (x[:-1] @ x[:-1]) or 1)
        h[-1] = curvature[-1] + (left**2 + 1e-3) * INTERCEPT_PRECISION
        z, v = w @ x, x @ (x / h)
        a = brentq(lambda a, *c: c[0] + c[1] * (c[2] - expit(a)) - a, -1e3, 1e3, (z, s * v, label))
        w += (a - z) / v * x / h
        curvature += s * expit(a) * expit(-a) * x**2
    return w, curvature


def learnt(X, y, weights, C, outputs):
    batch = validated(X, 1, training=True).with_targets(
        Labels(y.astype("i4"), range(max(outputs, 2))), weights
    )
    posterior = Posterior(outputs, X.dtype, X.shape[1], intercept=X.shape[1])
    posterior.learn(batch, np.arange(len(y)), Options(C=C), 2)
    return posterior


def table_of(posterior, columns):
    flat, *curvatures, _ = posterior.weights(
        np.arange(columns), np.arange(posterior.wave.count), None, 1
    )
    return np.vstack([flat.table, flat.intercept]), np.vstack(curvatures)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 2e-3)])
@pytest.mark.parametrize("C", [0.1, 300.0])
@pytest.mark.parametrize("outputs", [1, 19])
def test_it_takes_the_steps_of_the_formula(outputs, C, dtype, tolerance):
    X, y = reference.problem(classes=max(outputs, 2), density=0.2)
    weights = np.random.default_rng(0).random(len(y)) * 3
    found = table_of(learnt(X.astype(dtype), y, weights, C, outputs), X.shape[1])
    for k, own in enumerate(reference.targets(y).T):
        for ours, expected in zip(found, one_pass(X.toarray(), own, weights, C), strict=True):
            np.testing.assert_allclose(ours[:, k], expected, tolerance, tolerance)


@pytest.mark.parametrize(("size", "weight"), [(1, 1), (10, 1), (1, 1e6), (1e5, 1), (1e-4, 1)])
def test_a_step_ends_where_its_objective_is_flat(size, weight):
    """The second row contradicts the first, where plain Newton steps would cycle."""
    X, y = sp.csr_matrix(np.array([[1.0, 2, 0], [1, 1, -1]]) * size), np.array([0, 1])
    model = LogisticRegression(solver="online", fit_intercept=False, shuffle=False)
    before = model.partial_fit(X[:1], y[:1], [0, 1]).coef_[0].copy()
    after = model.partial_fit(X[1:], y[1:], sample_weight=[weight]).coef_[0]
    first, x = X.toarray()
    h = 1 + expit(before @ first) * expit(-before @ first) * first**2

    def loss(w):
        return weight * np.logaddexp(0, -w @ x)

    nudges = np.eye(3) * 1e-5 / size
    slopes = [(loss(after + d) - loss(after - d)) / (2 * d.sum()) for d in nudges]
    np.testing.assert_allclose(-h * (after - before), slopes, rtol=1e-4)
