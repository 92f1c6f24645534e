"""The one way from scores to probabilities, against SciPy."""

import numpy as np
import pytest
from scipy import special

from fastlr.model.decision import Decision

EXACT = {
    "multilabel": lambda z, scale: special.log_expit(scale * z + 0.25),
    "softmax": lambda z, scale: special.log_softmax(scale * z, axis=1),
    "one-vs-all": lambda z, scale: special.log_softmax(scale * special.log_expit(z), axis=1),
}


@pytest.mark.parametrize("classes", [1, 3, 16, 37])
@pytest.mark.parametrize("scale", [1.0, 0.4, 3.0])
@pytest.mark.parametrize("kind", EXACT)
def test_probabilities_and_their_logarithms(kind, scale, classes):
    centres = np.array([0, 5, -8, -29, -31, 40, -2000, 2000])[:, None]
    scores = np.random.default_rng(0).standard_normal((len(centres), classes)) * 3 + centres
    multilabel, before = kind == "multilabel", scores.copy()
    decision = Decision(multilabel, kind == "softmax", scale=scale, shift=0.25 * multilabel)
    expected = EXACT[kind](scores, scale)
    np.testing.assert_allclose(decision.probabilities(scores, log=True), expected, 1e-11, 1e-11)
    np.testing.assert_allclose(decision.probabilities(scores), np.exp(expected), 1e-11, 1e-280)
    np.testing.assert_array_equal(scores, before)


def test_threads_change_no_bit():
    scores = np.random.default_rng(0).standard_normal((9001, 7))
    np.testing.assert_array_equal(*(Decision().probabilities(scores, n) for n in (1, 2)))
