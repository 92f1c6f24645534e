import numpy as np
import pytest
import reference
import scipy.sparse as sp
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression, load_svmlight

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

KINDS = [(2, "ovr"), (18, "ovr"), (18, "multinomial")]


@pytest.mark.parametrize("C", [0.01, 1, 100, 1e4])
@pytest.mark.parametrize(("classes", "multi_class"), KINDS)
def test_text_like_rows_converge(classes, multi_class, C):
    model = LogisticRegression(C, multi_class=multi_class).fit(
        *reference.text_like(1500, classes=classes)
    )
    assert model.gap_ <= 1e-4


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (3, "ovr"), (3, "multinomial")])
def test_a_tight_tolerance_is_honoured(classes, multi_class, l1_ratio):
    model = LogisticRegression(3, multi_class=multi_class, l1_ratio=l1_ratio, tol=1e-9)
    model.fit(*reference.text_like(1000, classes=classes))
    assert model.gap_ <= 1e-9
    assert ((model.coef_ == 0).mean() > 0.6) == bool(l1_ratio)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("C", [0.01, 1, 100, 1e5])
@pytest.mark.parametrize("multi_class", ["ovr", "multinomial"])
@pytest.mark.parametrize(
    "load", [datasets.load_breast_cancer, datasets.load_wine, datasets.load_iris]
)
def test_dense_unscaled_columns_converge(load, multi_class, C, l1_ratio):
    model = LogisticRegression(C, l1_ratio=l1_ratio, multi_class=multi_class)
    assert model.fit(*load(return_X_y=True)).gap_ <= 1e-4


def test_wide_unscaled_imbalanced_and_weighted_rows_converge():
    X, y = reference.text_like()
    rng = np.random.default_rng(0)
    counts = sp.hstack([X * 30, rng.normal(2000, 10, (len(y), 1))], format="csr")
    rare = (y == 1) & (rng.random(len(y)) < 0.01)
    assert LogisticRegression().fit(counts, y).gap_ <= 1e-4
    assert LogisticRegression().fit(X, rare).gap_ <= 1e-4
    assert LogisticRegression(class_weight="balanced").fit(X, rare).gap_ <= 1e-4
    assert LogisticRegression().fit(X, y, rng.lognormal(0, 3, len(y))).gap_ <= 1e-4


def test_a9a(real_file):
    X, y = load_svmlight(real_file("a9a"))
    for settings in {}, {"C": 100}, {"l1_ratio": 1}:
        assert LogisticRegression(**settings).fit(X, y).gap_ <= 1e-4


@pytest.mark.parametrize("solver", ["sdca", "newton"])
@pytest.mark.parametrize("classes", [2, 4])
def test_coefficients_agree_with_scikit_learn(classes, solver):
    X, y = reference.problem(classes=classes)
    settings = {"C": 0.5, "class_weight": {0: 3}, "tol": 1e-11}
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", **settings).fit(X, y)
    ours = LogisticRegression(solver=solver, multi_class="multinomial", **settings).fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4)


def test_no_penalty():
    X, y = reference.problem(500, 5)
    theirs = linear_model.LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10).fit(X, y)
    np.testing.assert_allclose(LogisticRegression(np.inf).fit(X, y).coef_, theirs.coef_, atol=1e-4)
    for separable in ([[-1], [1], [2]], [0, 1, 1]), reference.text_like(300):
        model = LogisticRegression(np.inf).fit(*separable)
        assert np.isfinite(model.coef_).all()
        assert model.score(*separable) == 1
        assert np.isnan(model.gap_)


def test_running_out_of_epochs_warns_with_the_gap():
    with pytest.warns(ConvergenceWarning, match=r"after 2 epochs at a gap of 0\.\d+"):
        model = LogisticRegression(100, max_iter=2).fit(*reference.text_like())
    assert model.gap_ > 1e-4


@pytest.mark.parametrize("solver", ["auto", "sdca", "newton", "sgd", "gd"])
def test_tol_zero_runs_every_epoch(solver):
    model = LogisticRegression(solver=solver, tol=0, max_iter=25).fit(*reference.problem())
    assert [epoch["epoch"] for epoch in model.history_] == list(range(1, 26))
    assert model.history_[-1]["loss"] < model.history_[0]["loss"]
    assert model.history_[-1]["seconds"] > 0


def test_warm_start_goes_on():
    X, y = reference.text_like()
    model = LogisticRegression(warm_start=True, tol=1e-7).fit(X, y)
    assert model.set_params(tol=1e-4).fit(X, y).n_iter_ == 1
    with pytest.raises(ValueError, match="classes of the earlier fit"):
        model.fit(X, y + 1)
