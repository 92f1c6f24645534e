"""Each node of a tree against a flat fit on the same rows, and against dense NumPy."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp

from fastlr import LogisticRegression
from fastlr.model.tree import TreeShape

WHOLE = "fastlr.tree.learner"
C = 10.0


@pytest.fixture(autouse=True)
def three_levels(monkeypatch):
    monkeypatch.setattr(TreeShape, "of", lambda labels: TreeShape((1, 2, 5, labels)))


def fitted(each, weighted=False, **settings):
    X, y = reference.many_labels(400, 90, 1500, each)
    weights = np.random.default_rng(0).integers(1, 4, 400) * (np.arange(400) < 380) / 2
    weights = weights if weighted else np.ones(400)
    model = LogisticRegression(C, multi_class="tree", **settings).fit(X, y, weights)
    return model, X, y.toarray() if sp.issparse(y) else np.eye(90)[y], weights


def nodes_of(model, X, Y, weights):
    """For each node: its rows, their targets and weights, and its coef and intercept."""
    tree = model._model.scorer
    shape, table, Y = tree.shape, reference.tree_table(tree), Y[:, tree.labels[0]]
    under = np.array([Y[:, start:stop].any(axis=1) for start, stop in shape.spans]).T
    for node in range(shape.nodes):
        rows, children = under[:, node], slice(*shape.first_children[node : node + 2])
        problem = X[rows], under[rows, children].astype(float), weights[rows]
        yield *problem, table[children], tree.intercepts[0, children]


def true_gap(model, X, Y, weights):
    gaps = []
    for rows, targets, s, coef, intercept in nodes_of(model, X, Y, weights):
        flat = LogisticRegression(C, tol=1e-9, fit_intercept=model.fit_intercept)
        flat.fit(rows, targets, s)
        ours = reference.objective(rows, targets, coef, intercept, C, weights=s)
        best = reference.objective(rows, targets, flat.coef_, flat.intercept_, C, weights=s)
        gaps.append((1 - best / ours).max())
    return max(gaps)


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
@pytest.mark.parametrize(
    ("each", "weighted", "fit_intercept"), [(1, False, True), (3, True, True), (1, True, False)]
)
def test_each_node_is_within_the_gap_of_a_flat_fit(each, weighted, fit_intercept, tol):
    model, *data = fitted(each, weighted, tol=tol, fit_intercept=fit_intercept)
    assert model._model.report.solvers == ("sdca",)
    assert true_gap(model, *data) <= model.gap_ <= 1.01 * tol


def test_finite_differences_find_no_slope_at_a_node():
    model, *data = fitted(3, weighted=True, tol=1e-10)
    rng = np.random.default_rng(0)
    for rows, targets, s, coef, intercept in nodes_of(model, *data):
        dw, db = 1e-5 * rng.standard_normal(coef.shape), 1e-5 * rng.standard_normal(len(coef))
        up, down = (
            reference.objective(rows, targets, coef + k * dw, intercept + k * db, C, weights=s)
            for k in (1, -1)
        )
        np.testing.assert_allclose((up - down) / 2e-5, 0, atol=2e-3)


@pytest.mark.parametrize("patience", [100, 1], ids=["ascent", "flat solvers"])
def test_the_gap_holds_for_the_pruned_weights(patience, monkeypatch):
    whole = fitted(3, tol=1e-3)[0]._model
    monkeypatch.setattr(f"{WHOLE}._UNPRUNED_WEIGHTS", 0)
    monkeypatch.setattr("fastlr.tree.nodes._PATIENCE", patience)
    model, *data = fitted(3, tol=1e-3)
    assert model._model.scorer.nonzeros < 0.7 * whole.scorer.nonzeros
    assert model._model.report.gap <= 1e-3 < true_gap(model, *data) <= model.gap_ < 0.041

    monkeypatch.setattr("fastlr.tree.nodes_kernel._DEAREST", model.gap_ / 3)
    gentler, *data = fitted(3, tol=1e-3)
    assert true_gap(gentler, *data) <= gentler.gap_ <= 1e-3 + model.gap_ / 3
    assert model._model.scorer.nonzeros < gentler._model.scorer.nonzeros < whole.scorer.nonzeros


def test_labels_that_share_words_share_a_leaf(monkeypatch):
    monkeypatch.setattr(TreeShape, "of", lambda labels: TreeShape((1, 4, labels)))
    X, y = reference.many_labels(3000, 40, 5000)
    labels = LogisticRegression(multi_class="tree").fit(X, y)._model.scorer.labels
    assert (
        sorted(map(sorted, labels.reshape(4, 10).tolist())) == np.arange(40).reshape(4, 10).tolist()
    )
