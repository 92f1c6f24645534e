"""Label trees through `LogisticRegression` and `TextClassifier`."""

import pickle
import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from sklearn.base import clone

from fastlr import LogisticRegression, TextClassifier, TextVectorizer
from fastlr.training.learner import flat_is_slow

pytestmark = pytest.mark.filterwarnings("ignore:.*column of ids")

X, y = reference.many_labels()
X_TEST, Y_TEST = (part[300:] for part in reference.many_labels(seed=1))


def tree(C=10, **settings):
    return LogisticRegression(C, multi_class="tree", **{"tol": 1e-2, **settings})


@pytest.fixture(scope="module")
def model():
    return tree().fit(X, y)


def test_it_is_about_as_accurate_as_a_flat_model(model):
    flat = LogisticRegression(10, tol=1e-2).fit(X, y).score(X_TEST, Y_TEST)
    assert model.score(X_TEST, Y_TEST) > flat - 0.02 > 0.6


def test_its_answers_agree_with_each_other(model):
    scores, probabilities = model.decision_function(X_TEST), model.predict_proba(X_TEST)
    np.testing.assert_allclose(probabilities, reference.softmax(scores, axis=1))
    labels, best = model.predict_top_k(X_TEST, 4)
    np.testing.assert_array_equal(labels, np.argsort(-scores)[:, :4])
    np.testing.assert_allclose(best, np.take_along_axis(probabilities, labels, 1))
    np.testing.assert_array_equal(model.predict(X_TEST), labels[:, 0])
    assert model.predict(X_TEST[:1]) == labels[0, 0]


def test_the_beam_changes_after_the_fit_and_widens_for_a_long_list(model):
    narrow = pickle.loads(pickle.dumps(model)).set_params(beam=1)
    assert (narrow.predict_top_k(X_TEST, 1)[1] > model.predict_top_k(X_TEST, 1)[1]).any()
    assert sorted(narrow.predict_top_k(X_TEST[:1], 999)[0][0]) == list(range(300))
    with pytest.raises(ValueError, match="beam must be a positive integer"):
        narrow.set_params(beam=0).predict(X_TEST)


@pytest.mark.parametrize("each", [1, 3])
def test_the_seed_decides_the_model_and_the_threads_do_not(each, monkeypatch):
    monkeypatch.setattr("fastlr.tree.schedule._SMALLEST_JOB", 1)
    data = reference.many_labels(3000, 700, each=each)
    one, four, other = (
        tree(n_jobs=n_jobs, random_state=seed).fit(*data).decision_function(X_TEST[:50])
        for n_jobs, seed in ((1, 0), (4, 0), (4, 1))
    )
    np.testing.assert_array_equal(one, four)
    assert not np.array_equal(one, other)


def test_a_weight_of_two_is_a_row_twice():
    rows, labels = reference.many_labels(300, 40)
    weights = np.arange(300) % 3 + (np.arange(300) < 40)
    repeated = np.repeat(np.arange(300), weights)
    weighted = tree(tol=1e-9).fit(rows, labels, weights)
    expected = tree(tol=1e-9).fit(rows[repeated], labels[repeated])
    np.testing.assert_allclose(
        weighted.predict_proba(rows), expected.predict_proba(rows), atol=1e-4
    )


def test_auto_corrects_for_a_long_tail_and_calibrates(model):
    rows, labels = reference.many_labels(3000, 300, columns=200)
    test, truth = (part[300:] for part in reference.many_labels(3000, 300, columns=200, seed=1))
    auto = tree("auto").fit(rows, labels)
    assert model._model.scorer.tau == 0
    assert auto.score(test, truth) >= tree(auto.C_).fit(rows, labels).score(test, truth) - 0.01
    assert auto.predict_top_k(test, 1)[1].mean() == pytest.approx(auto.score(test, truth), abs=0.05)


def test_calibration_allows_for_new_labels_and_for_words_that_only_held_out_texts_have():
    rows, labels = reference.many_labels(9000, 2500, columns=1500)
    rng = np.random.default_rng(0)
    texts = [
        f"{text} n{rng.integers(10**9)} n{rng.integers(10**9)}" for text in reference.as_texts(rows)
    ]
    model = TextClassifier().fit(texts[3000:6000], labels[3000:6000])
    best, sure = model.predict_top_k(texts[6000:], 1)
    assert sure.mean() == pytest.approx((best[:, 0] == labels[6000:]).mean(), abs=0.04)
    assert model._model.scorer.kind == "tree" and model.vectorizer_.min_df == 1


def test_c_is_searched_on_a_sample_of_leaves(monkeypatch, capsys):
    monkeypatch.setattr("fastlr.tree.learner._SAMPLED_ROWS", 1500)
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    rows, labels = reference.many_labels(12_000, 2000, 6000)
    model = tree("auto").fit(rows[:11_000], labels[:11_000])
    fixed = tree(30).fit(rows[:11_000], labels[:11_000]).score(rows[11_000:], labels[11_000:])
    assert model.score(rows[11_000:], labels[11_000:]) > fixed - 0.02 > 0.5


def odd_multilabel():
    rows, Y = reference.many_labels(each=2)
    rows, Y = rows.toarray(), Y.toarray()
    rows[300:320], Y[310:330] = 0, 0
    return rows, np.c_[Y, Y[:, 7], np.zeros(len(Y)), np.arange(len(Y)) < 300]


ODD = {
    "two labels": reference.problem(),
    "two rows": (np.eye(2), ["a", "b"]),
    "a row a label": (sp.eye(400, format="csr"), np.arange(400)),
    "no feature at all": (sp.csr_matrix((600, 5)), np.arange(600) % 200),
    "one row many times": (np.ones((600, 3)), np.arange(600) % 200),
    "empty rows, twins and an unused label": odd_multilabel(),
    "every label on every row": (np.eye(6), np.ones((6, 200))),
    "no label on any row": (np.eye(6), np.zeros((6, 200))),
    "columns of unlike scales": (X[:400, :30].toarray() * np.logspace(-3, 5, 30), y[:400] % 20),
}


@pytest.mark.parametrize("C", [10, "auto"])
@pytest.mark.parametrize("case", ODD)
def test_odd_data(case, C, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 2)
    rows, labels = ODD[case]
    model = tree(C).fit(rows, labels)
    assert np.isfinite(model.decision_function(rows)).all()
    assert np.isfinite(model.predict_top_k(rows, 2)[1]).all()
    assert model.gap_ <= 0.0101
    if case in ("two rows", "a row a label") or "label on" in case:
        np.testing.assert_array_equal(model.predict(rows), labels)


def test_twins_are_given_together_and_an_unused_label_never():
    rows, Y = odd_multilabel()
    predicted = tree(100).fit(rows, Y).predict(rows)
    assert (predicted[:, 7] & predicted[:, 300]).sum() >= Y[:, 7].sum() - 2
    assert not predicted[:, 301].any()


def test_nothing_is_as_large_as_rows_times_labels():
    rows, labels = reference.many_labels(20_000, 10_000, 30_000)
    tree().fit(X, y).predict(X)  # compiling is not what is measured
    tracemalloc.start()
    tree().fit(rows, labels).predict_top_k(rows, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 10_000


@pytest.mark.parametrize(
    "settings",
    [
        {"l1_ratio": 1},
        {"solver": "sgd"},
        {"C": np.inf},
        {"early_stopping": True},
        {"max_weights": 9},
    ],
)
def test_an_option_that_trees_lack_names_what_works(settings):
    with pytest.raises(ValueError, match="needs multi_class 'ovr' or 'multinomial'"):
        tree(**settings).fit(X, y)


def test_what_a_tree_has_not(model):
    assert not hasattr(model, "coef_")
    for attempt in (
        lambda: model.coef_,
        lambda: tree(warm_start=True).fit(X, y),
        lambda: tree().partial_fit(X, y),
        lambda: pickle.loads(pickle.dumps(model)).set_params(multi_class="ovr").partial_fit(X, y),
    ):
        with pytest.raises(ValueError, match=r"a tree .*'ovr'"):
            attempt()
    with pytest.raises(ValueError, match="n_trees needs multi_class 'tree'"):
        LogisticRegression(n_trees=2).fit(X, y)


def test_the_limit_on_classes():
    with pytest.raises(ValueError, match="limit of 5,000,000"):
        tree().fit(np.eye(2), sp.eye(2, 5_000_001, format="csr"))


def test_progress_is_told(capsys):
    tree(verbose=1).fit(X, y)
    assert "C=10, tree: loss" in capsys.readouterr().err


def test_the_rule():
    assert not flat_is_slow(256, 1e12)
    assert not flat_is_slow(1000, 1e7)
    assert flat_is_slow(300, 1e8)
    assert flat_is_slow(1001, 1)


@pytest.mark.parametrize("each", [1, 2])
def test_text_takes_the_tree_says_so_and_explains_itself(each, caplog, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    rows, labels = reference.many_labels(3000, 1100, 9000, each)
    texts, lists = reference.as_texts(rows), sp.lil_matrix(labels).rows.tolist()
    model = TextClassifier(TextVectorizer(ngrams=1)).fit(texts, labels if each == 1 else lists)
    assert "taking a label tree" in caplog.text
    why = model.explain(texts[2000], label=3)
    assert sum(share for _, share in why.contributions) == pytest.approx(why.score)
    assert why.score == pytest.approx(model.decision_function(texts[2000:2001])[0, 3])
    assert model.top_features(1)[0][0][0] in {f"w{k * 7919 % 9000}" for k in range(5)}
    assert len(model.predict([])) == 0
    copy = pickle.loads(pickle.dumps(model))
    assert list(copy.predict(texts[:99])) == list(model.predict(texts[:99]))


def test_a_given_classifier_stays_flat_and_hears_of_the_tree(caplog, monkeypatch):
    monkeypatch.setattr("fastlr.training.learner._MANY_LABELS", 2)
    model = TextClassifier(classifier=LogisticRegression()).fit(*reference.labelled_texts())
    assert model._model.scorer.kind == "flat"
    assert "a label tree is much quicker" in caplog.text
    assert (
        clone(model)
        .set_params(classifier__multi_class="tree")
        .fit(*reference.labelled_texts())
        .gap_
        < 2e-4
    )
