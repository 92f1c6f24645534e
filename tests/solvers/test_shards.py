"""Work that is cut for many cores, and the steps that spare work."""

import numpy as np
import pytest
import reference

from fastlr import LogisticRegression, TextClassifier
from fastlr.data.validation import to_csr, validated
from fastlr.data.vocabulary import Subset
from fastlr.settings.plan import make_plan
from fastlr.solve import sdca as shards
from fastlr.solve.wave import aligned
from fastlr.training import flat as class_sampling
from fastlr.training import splits as row_sampling
from fastlr.training import waves


@pytest.mark.parametrize("width", [1, 16])
def test_merging_gives_every_shard_the_mean(width):
    every = np.random.default_rng(0).standard_normal((4, 2, 37, width))
    weights, copies = aligned(every[0]), aligned(every[1:])
    shards._average_copies(weights, copies, np.array([1]), 2)
    for merged, before in zip([weights, *copies], every, strict=True):
        np.testing.assert_allclose(merged[1], every[:, 1].mean(axis=0), atol=1e-15)
        np.testing.assert_array_equal(merged[0], before[0])


@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (20, "ovr"), (3, "multinomial")])
def test_many_shards_prove_the_same_optimum_on_any_threads(classes, multi_class, monkeypatch):
    X, y = reference.text_like(6000, 600, classes)
    model = LogisticRegression(0.3, multi_class=multi_class, solver="sdca")
    plain = model.fit(X, y).predict_proba(X)
    monkeypatch.setattr(
        shards, "sharding_of", lambda batch, wave, most: shards.Sharding(min(most, 8), 32)
    )
    one, every = (model.set_params(n_jobs=n).fit(X, y).predict_proba(X) for n in (1, None))
    np.testing.assert_array_equal(one, every)
    assert model.gap_ <= 1e-4
    assert 0 < abs(one - plain).max() < 0.02


def test_a_subset_selects_what_scipy_selects():
    X, _ = reference.text_like(200, 1000)
    ids = np.flatnonzero(np.random.default_rng(0).random(1000) < 0.4)
    selected = Subset(ids, 1000).select(validated(X, 1, training=True))
    assert (to_csr(selected) != X[:, ids]).nnz == 0


@pytest.mark.parametrize("keep", [10, 5000, 10**6])
def test_pruning_keeps_the_largest(keep):
    block = np.random.default_rng(0).standard_normal((20_001, 16))
    sizes = abs(block[:-1, :11]).copy()
    kept = waves.pruned(block, 11, keep).toarray()
    np.testing.assert_array_equal(kept != 0, sizes >= np.sort(sizes, None)[-keep:][0])
    np.testing.assert_array_equal(kept, block[:-1, :11])


def test_only_hard_pruning_that_was_not_asked_for_makes_a_fit_rough():
    def tol(features, **given):
        return make_plan(given).with_text_defaults().for_weights(features, 100).options.tol

    assert tol(10**6) == 1e-2
    assert tol(10**5) == tol(10**6, tol=1e-4) == tol(10**6, max_weights=1000) == 1e-4


@pytest.mark.parametrize("of_rows", [True, False])
def test_a_sample_chooses_about_the_same_c(of_rows, monkeypatch):
    X, y = reference.text_like(12_000, 600, 2 if of_rows else 70)
    whole = LogisticRegression("auto", tol=1e-2).fit(X, y).C_
    monkeypatch.setattr(row_sampling, "_ENOUGH_ROWS", 3000 if of_rows else 10**6)
    monkeypatch.setattr(class_sampling, "_LEAST_SAVED_WORK", 0)
    assert whole / 4 < LogisticRegression("auto", tol=1e-2).fit(X, y).C_ < whole * 4


def test_a_text_fit_that_starts_from_its_trial_ends_where_a_fresh_one_does():
    X, y = reference.text_like(3000, 2000, 3)
    texts = reference.as_texts(X)
    model = TextClassifier().fit(texts, y)
    fresh = LogisticRegression(model.C_).fit(features := model.vectorizer_.transform(texts), y)
    assert model.gap_ <= 1e-4
    assert max(epoch["gap"] for epoch in model.history_) < 1  # no proof came to nothing
    assert abs(model.decision_function(texts) - fresh.decision_function(features)).mean() < 0.02
