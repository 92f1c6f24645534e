import warnings

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression


@given(
    seed=st.integers(0, 10_000),
    classes=st.sampled_from([2, 3]),
    multinomial=st.booleans(),
    C=st.sampled_from([0.01, 1, 100]),
    method=st.sampled_from([("sdca", 0), ("newton", 0), ("newton", 0.5), ("newton", 1)]),
    epochs=st.integers(1, 12),
    fit_intercept=st.booleans(),
    offset=st.sampled_from([0, 3]),
)
def test_the_gap_never_understates(
    seed, classes, multinomial, C, method, epochs, fit_intercept, offset
):
    X, y = reference.problem(40, 6, classes, seed=seed)
    X = X.toarray() + offset  # an offset makes the intercept large, and slow to settle
    weights = np.random.default_rng(seed).exponential(size=len(y))
    multinomial &= classes > 2
    model = LogisticRegression(C, solver=method[0], l1_ratio=method[1], max_iter=epochs)
    model.set_params(
        fit_intercept=fit_intercept, multi_class="multinomial" if multinomial else "ovr"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(X, y, weights)
    problem = C, method[1], weights, multinomial
    reached = reference.objective(X, reference.targets(y), model.coef_, model.intercept_, *problem)
    best = reference.optimum(X, reference.targets(y), *problem, fit_intercept)
    assert ((reached - best) / reached).max() <= model.gap_ <= 1 + 1e-9


@pytest.mark.parametrize("solver", ["sdca", "newton"])
def test_the_gap_holds_for_the_float32_weights_returned(solver):
    X, y = reference.problem()
    X = X.astype(np.float32)
    model = LogisticRegression(solver=solver).fit(X, y)
    reached = reference.objective(X, reference.targets(y), model.coef_, model.intercept_, 1)
    assert model.coef_.dtype == np.float32
    assert 1 - reference.optimum(X, reference.targets(y), 1) / reached <= model.gap_ <= 1e-4
