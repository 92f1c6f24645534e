import pickle

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastlr import DataWarning, LogisticRegression, Perceptron, TextClassifier, TextVectorizer
from fastlr.features import ClassFrequencies, LexiconFeatures

from_weights = LogisticRegression.from_weights


def expected_failures(estimator):
    if isinstance(estimator, LogisticRegression) and estimator.tol < 1e-9:
        return {}
    reason = "a weight and repeated rows are different walks, which agree only at a tight tol"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        LogisticRegression(),
        LogisticRegression(tol=1e-12, multi_class="multinomial"),
        LogisticRegression(solver="sgd"),
        Perceptron(),
        TextClassifier(),
        TextVectorizer(),
        ClassFrequencies(),
        LexiconFeatures(["good"], ["bad"]),
    ],
    expected_failed_checks=expected_failures,
    xfail_strict=False,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_textbook_sentiment_example():
    model, x = from_weights([2.5, -5, -1.2, 0.5, 2, 0.7], 0.1), [[3, 2, 1, 3, 0, 4.15]]
    assert model.predict_proba(x)[0] == pytest.approx([0.31, 0.69], abs=0.005)
    assert -model.predict_log_proba(x)[0] == pytest.approx([1.17, 0.37], abs=0.005)


def test_textbook_tweet_example():
    model = from_weights([0.0015, -0.0012], 0.00003)
    assert model.predict_proba([[3476, 245]])[0, 1] == pytest.approx(0.993, abs=5e-4)


def test_textbook_boundaries():
    line = from_weights([1, 1], -3)
    assert line.predict([[1, 1.99], [1, 2], [1, 2.01]]).tolist() == [0, 0, 1]
    X = np.random.default_rng(0).uniform(-1.5, 1.5, (3000, 2))
    circle = make_pipeline(PolynomialFeatures(2, include_bias=False), LogisticRegression(1000))
    model = circle.fit(X, (X**2).sum(axis=1) > 1)[-1]
    assert model.coef_[0] / -model.intercept_ == pytest.approx([0, 0, 1, 0, 1], abs=0.02)


def test_textbook_accuracy():
    assert from_weights([1], -0.5).score([[0], [1], [0], [0], [1]], [0, 1, 1, 0, 1]) == 0.8


def test_extreme_margins():
    far = from_weights(np.zeros((3, 1)), [-1002, -1001, -1000])
    for probabilities in far.predict_proba([[0]]), np.exp(far.predict_log_proba([[0]])):
        assert probabilities[0] == pytest.approx([0.0900, 0.2447, 0.6652], abs=1e-4)
    assert from_weights(np.zeros((3, 1)), [1000, 1002, 1001]).predict([[0]]) == 1
    model = from_weights([1], 0)
    assert model.predict_log_proba([[1000], [-1000]]).tolist() == [[-1000, 0], [0, -1000]]
    assert model.predict_proba([[1000], [-1000]]).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("classes", [3, 16, 37])
@pytest.mark.parametrize("shift", [0, -8])
def test_probabilities_and_top_k_match_numpy(classes, shift):
    rng = np.random.default_rng(0)
    X, _ = reference.problem(density=0.9)
    coef, intercept = rng.standard_normal((classes, 15)), rng.standard_normal(classes) + shift
    p = 1 / (1 + np.exp(-(X @ coef.T + intercept)))
    p /= p.sum(axis=1, keepdims=True)
    for model in from_weights(coef, intercept), from_weights(sp.csr_matrix(coef), intercept):
        np.testing.assert_allclose(model.predict_proba(X), p, rtol=1e-10)
        labels, probabilities = model.predict_top_k(X, 2)
        np.testing.assert_array_equal(labels, np.argsort(-p)[:, :2])
        np.testing.assert_allclose(probabilities, -np.sort(-p)[:, :2], rtol=1e-10)


def test_from_weights_sorts_its_classes():
    assert from_weights([1], 0, ["yes", "no"]).predict([[1], [-1]]).tolist() == ["no", "yes"]
    assert from_weights(np.eye(3), 0, list("cab")).predict(np.eye(3)).tolist() == list("cab")


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_known_answers(form):
    X, y = form([[1000.0]] * 4 + [[-1000.0]] * 4), [1, 1, 1, 0, 1, 0, 0, 0]
    assert LogisticRegression().fit(X, y).predict_proba(X)[0, 1] == pytest.approx(0.75, abs=1e-3)
    X = form(np.zeros((100, 3)))
    assert LogisticRegression().fit(X, np.arange(100) < 90).predict_proba(X)[0, 1] == pytest.approx(
        0.9
    )
    model = LogisticRegression(class_weight="balanced").fit(X[:2], [0, 1], [9, 1])
    assert model.predict_proba(X)[0, 1] == pytest.approx(0.5)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_multilabel_is_a_binary_model_for_each_label(form):
    X, y = reference.problem(classes=3)
    Y = np.c_[y == 0, y < 2, np.zeros(len(y)), np.ones(len(y))].astype(int)
    model = LogisticRegression(tol=1e-10).fit(X, form(Y))
    np.testing.assert_allclose(
        model.coef_[1], LogisticRegression(tol=1e-10).fit(X, Y[:, 1]).coef_[0], atol=1e-4
    )
    predicted = sp.csr_matrix(model.predict(X)).toarray()
    np.testing.assert_array_equal(predicted, model.predict_proba(X) > 0.5)
    np.testing.assert_array_equal(predicted[:, 2:], Y[:, 2:])
    assert model.gap_ <= 1e-10


def test_many_classes_in_waves_and_pruned(monkeypatch):
    X, y = reference.text_like(1500, 2000, 70)
    whole = LogisticRegression(10).fit(X, y)
    monkeypatch.setattr("fastlr.training.waves._MOST_BLOCKS", 2)
    np.testing.assert_allclose(LogisticRegression(10).fit(X, y).coef_, whole.coef_, atol=0.05)
    pruned = LogisticRegression(10, max_weights=30_000).fit(X, y)
    assert 25_000 < pruned.coef_.nnz <= 30_000
    assert np.mean(pruned.predict(X) == whole.predict(X)) > 0.9
    Y = reference.targets(y)
    best, reached = (
        reference.objective(X, Y, sp.csr_matrix(m.coef_).toarray(), m.intercept_, 10)
        for m in (whole, pruned)
    )
    assert pruned.gap_ >= (1 - best / reached).max() > 1e-4


def test_scikit_learn_tools():
    X, y = reference.problem(300, classes=3)
    search = GridSearchCV(LogisticRegression(), {"C": [1e-4, 1]}, n_jobs=2, cv=2).fit(X, y)
    assert search.best_params_ == {"C": 1}
    assert CalibratedClassifierCV(Perceptron()).fit(X, y).score(X, y) > 0.6
    model = search.best_estimator_
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X)
    )
    np.testing.assert_array_equal(clone(model).fit(X, y).coef_, model.coef_)


def test_edited_weights_are_used():
    X, y = reference.problem(classes=3)
    model = LogisticRegression().fit(X, y)
    model.predict(X)
    model.coef_[:] = 0
    model.intercept_ = [0, 0, 1]
    assert set(model.predict(X)) == {2}


@pytest.mark.parametrize(
    ("settings", "y", "weights", "message"),
    [
        ({}, [1, 1, 1], None, "only one class"),
        ({}, [0, 1, 1], [0, 1, 1], "only one class"),
        ({}, [0, 1, 1], [0, 0, 0], "weights are zero"),
        ({}, [0, 1, 1], [1, -1, 1], "row 1"),
        ({}, [0, 1, np.nan], None, "row 2"),
        ({}, ["a", None, "b"], None, "row 1"),
        ({}, [0, 1], None, "3 rows"),
        ({"C": 0}, [0, 1, 1], None, "C must be"),
        ({"class_weight": {"x": 2}}, [0, 1, 1], None, "not among the classes"),
        ({"solver": "sdca", "l1_ratio": 1}, [0, 1, 1], None, "'newton', 'sgd' and 'gd' support"),
        ({"learning_rate": 0.1}, [0, 1, 1], None, "needs solver 'sgd' or 'gd'"),
        ({"multi_class": "multinomial"}, np.eye(3), None, "'ovr' takes several"),
    ],
)
def test_mistakes_are_named(settings, y, weights, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**settings).fit(np.eye(3), y, weights)


def test_limits():
    with pytest.raises(ValueError, match="no rows"):
        LogisticRegression().fit(sp.csr_matrix((0, 3)), [])
    with pytest.raises(ValueError, match="limit of 100,000"):
        LogisticRegression().fit(sp.eye(100_001), np.arange(100_001))
    with (
        pytest.warns(DataWarning, match="column of ids"),
        pytest.raises(ValueError, match="max_weights"),
    ):
        LogisticRegression().fit(sp.eye(60_000), np.arange(60_000))


@pytest.mark.parametrize("middle", [1.7e9, 1.7e12, -1.7e12])
@pytest.mark.parametrize(
    "settings", [{}, {"l1_ratio": 1}, {"multi_class": "multinomial"}, {"warm_start": True}]
)
@pytest.mark.filterwarnings("error")
def test_a_column_of_unix_times_is_as_good_as_a_centred_one(middle, settings):
    rng = np.random.default_rng(0)
    near = np.c_[rng.normal(size=400), rng.uniform(-1e4, 1e4, 400).round()]
    y = np.digitize(near @ [1, 2e-4] + rng.normal(size=400), [-1, 1])
    far = near + np.array([0, middle])
    model = LogisticRegression(**settings).fit(far, y).fit(far, y)
    expected = LogisticRegression(**settings, tol=1e-9).fit(near, y).predict_proba(near)
    np.testing.assert_allclose(model.predict_proba(far), expected, atol=0.01)
    assert model.gap_ <= 1e-4


def test_the_history_of_a_stream_is_bounded(monkeypatch):
    monkeypatch.setattr("fastlr.model.report._LONGEST_HISTORY", 5)
    model = LogisticRegression()
    for _ in range(12):
        model.partial_fit(np.eye(2), [0, 1])
    assert [epoch["epoch"] for epoch in model.history_] == [
        8,
        9,
        10,
        11,
        12,
    ] and model.n_iter_ == 12


def test_scikit_learns_settings_get_the_line_to_write():
    with pytest.raises(TypeError, match="write l1_ratio=1 instead"):
        LogisticRegression(penalty="l1")
    with pytest.raises(ValueError, match=r"write C=float\('inf'\)"):
        LogisticRegression().set_params(penalty=None)
    with pytest.raises(ValueError, match="write solver='auto'"):
        LogisticRegression(solver="lbfgs").fit(np.eye(2), [0, 1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_tree_refuses_values_that_its_weights_cannot_follow():
    rng = np.random.default_rng(0)
    model = LogisticRegression(multi_class="tree", max_iter=30)
    with pytest.raises(ValueError, match="scale the columns down"):
        model.fit(rng.random((900, 6)) * 1e60, rng.integers(5, size=900))
