"""Large dense matrices are scored by BLAS, and must behave as sparse ones do."""

import numpy as np
import pytest
import scipy.sparse as sp

from fastlr import LogisticRegression


def dense_case(outputs, weights=np.float64, rows=np.float64):
    rng = np.random.default_rng(0)
    coef = rng.standard_normal((outputs, 300)).astype(weights)
    coef[:, 7] = 0
    model = LogisticRegression.from_weights(coef, rng.standard_normal(outputs))
    return model, (rng.standard_normal((9000, 300)) * (rng.random(300) < 0.9)).astype(rows)


@pytest.mark.parametrize("outputs", [1, 5])
@pytest.mark.parametrize("weights", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [np.float32, np.float64])
def test_scores_are_those_of_the_sparse_rows(outputs, weights, rows):
    model, X = dense_case(outputs, weights, rows)
    tolerance = 1e-4 if weights == rows == np.float32 else 1e-11
    for method in model.decision_function, model.predict_proba:
        np.testing.assert_allclose(method(X), method(sp.csr_array(X)), atol=tolerance)
    scores = model.decision_function(X)
    np.testing.assert_allclose(
        model.decision_function(np.asfortranarray(X)), scores, atol=tolerance
    )
    np.testing.assert_array_equal(model.set_params(n_jobs=1).decision_function(X), scores)
    np.testing.assert_array_equal(model.predict(X), model.predict_top_k(X, 1)[0][:, 0])


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("outputs", [1, 200])
def test_a_bad_value_is_refused_even_where_its_weights_are_zero(outputs, value, word):
    model, X = dense_case(outputs)
    X[8000, 7] = value
    with pytest.raises(ValueError, match=f"row 8000 contains {word}"):
        model.predict(X)


def test_float32_does_not_overflow():
    model, X = dense_case(3, np.float32, np.float32)
    X[5] = 3e38
    expected = X[5].astype(float) @ model.coef_.T.astype(float)
    np.testing.assert_allclose(model.decision_function(X)[5], expected)
