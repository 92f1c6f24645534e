"""Newton's steps from the whole Hessian, against dense NumPy and finite differences."""

import numpy as np
import pytest
import reference

from fastlr import LogisticRegression
from fastlr.data.validation import validated
from fastlr.settings.options import Options
from fastlr.solve import dense_newton
from fastlr.solve.dense_newton import DenseNewton


@pytest.mark.parametrize("columns", [1, 12, 13, 15, 40])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 3)], ids=["binary", "ovr", "softmax"])
def test_derivatives(shape, columns):
    X, labels = reference.problem(200, columns, 3)
    rng, count = np.random.default_rng(0), max(shape)
    batch = validated(X, 1, training=True).with_targets(None, rng.random(200))
    y = np.eye(3)[labels].T[:count]
    function = dense_newton.Objective(batch, y.reshape(*shape, -1), Options(C=2.0), 1)
    weights, direction = rng.standard_normal((2, *shape, columns + 1))
    here, ahead, behind = (function.at(weights + h * direction) for h in (0, 1e-5, -1e-5))

    table = weights.reshape(count, -1)
    arguments = table[:, :-1], table[:, -1], 2.0, 0, batch.sample_weight, shape[1] > 1
    np.testing.assert_allclose(here.objective, reference.objective(X, y.T, *arguments))
    slope = -(function.descent(here) * direction).sum(axis=(1, 2))
    np.testing.assert_allclose((ahead.objective - behind.objective) / 2e-5, slope, rtol=1e-5)
    change = (function.descent(behind) - function.descent(ahead)) / 2e-5
    step, _ = function.newton_step(here, change)
    expected = direction - direction.mean(axis=1, keepdims=True) * (shape[1] > 1)
    np.testing.assert_allclose(step, expected, atol=1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("C", [1, 1e4])
@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (4, "ovr"), (4, "multinomial")])
def test_it_ends_by_itself_within_its_gap(classes, multi_class, C, fit_intercept, monkeypatch):
    monkeypatch.setattr(DenseNewton, "_begin", lambda self: pytest.fail("it handed over"))
    X, y = reference.problem(300, classes=classes)
    model = LogisticRegression(C, multi_class=multi_class, fit_intercept=fit_intercept).fit(X, y)
    Y, softmax = reference.targets(y), multi_class == "multinomial"
    found = reference.objective(X, Y, model.coef_, model.intercept_, C, multinomial=softmax)
    best = reference.optimum(X, Y, C, multinomial=softmax, fit_intercept=fit_intercept)
    assert ((found - best) / found).max() <= model.gap_ + 1e-12 <= 1e-4
