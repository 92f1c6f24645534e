"""The compiled walk of a tree against dense NumPy, and its beam against scoring every label."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from fastlr import LogisticRegression
from fastlr.data.validation import validated
from fastlr.model.scorer import Shortlist
from fastlr.model.tree import TreeShape

X, y = reference.many_labels(600, 130, 400)
ROWS = X[:60].multiply(np.arange(60)[:, None] > 0).tocsr()  # the first has no feature
BATCH = validated(ROWS, 1, training=False)


def tree_of(levels, trees, monkeypatch):
    monkeypatch.setattr(TreeShape, "of", lambda labels: TreeShape((*levels, labels)))
    model = LogisticRegression(10, multi_class="tree", tol=1e-2, n_trees=trees).fit(X, y)
    return replace(model._model.scorer, tau=0.4)


@pytest.mark.parametrize("trees", [1, 3])
@pytest.mark.parametrize("levels", [(1,), (1, 7), (1, 3, 20)], ids=str)
def test_scores_and_shortlists_are_exact(levels, trees, monkeypatch):
    tree = tree_of(levels, trees, monkeypatch)
    expected = reference.tree_scores(tree, ROWS)
    np.testing.assert_allclose(tree.scores(BATCH), expected, atol=1e-10)
    for beam in 1, 2, 1000:
        scores, ids = tree.with_beam(beam).top(BATCH, 5)
        rows, places = np.nonzero(ids >= 0)
        np.testing.assert_allclose(
            scores[rows, places], expected[rows, ids[rows, places]], atol=1e-10
        )
        assert all(5 <= len(set(row[row >= 0])) == (row >= 0).sum() for row in ids)
    assert (ids >= 0).sum() == expected.size


@pytest.mark.parametrize("beam", [1, 2, 4])
def test_the_beam_keeps_the_best_nodes_of_each_level(beam, monkeypatch):
    tree = tree_of((1, 3, 20), 1, monkeypatch).with_beam(beam)
    shape, found = tree.shape, tree.top(BATCH, 1).ids
    for paths, ids in zip(reference.tree_paths(tree, ROWS)[1:], found[1:], strict=True):
        slots = np.array([0])
        for _ in shape.levels[1:]:
            kept = slots[np.argsort(-paths[slots])[:beam]]
            slots = 1 + np.flatnonzero(np.isin(shape.parents[1:], kept))
        assert set(ids[ids >= 0]) == set(tree.labels[0, slots - shape.nodes])


def test_contributions_are_the_slopes_of_the_score(monkeypatch):
    tree, row = tree_of((1, 7), 2, monkeypatch), ROWS[5].toarray()
    (features, shares), rest = tree.contributions(BATCH.run(5, 6), 17)
    assert shares.sum() + rest == pytest.approx(reference.tree_scores(tree, row)[0, 17])
    steps = 1e-6 * np.diag(row[0])[features]
    up, down = (reference.tree_scores(tree, row + k * steps)[:, 17] for k in (1, -1))
    np.testing.assert_allclose(shares, (up - down) / 2e-6, atol=1e-7)


@given(st.integers(1, 70), st.integers(2, 80), st.integers(1, 100), st.integers(0, 99))
def test_best_places_are_those_of_a_stable_sort(width, k, distinct, seed):
    scores = np.random.default_rng(seed).integers(distinct, size=(3, width)).astype(float)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(Shortlist(scores).best_places(k), expected)


@given(st.integers(2, 5_000_000))
def test_every_count_of_labels_has_a_sound_shape(labels):
    assert TreeShape.of(labels).is_sound
