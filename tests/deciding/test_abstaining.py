"""The held-out estimate, the calibration, and the promise of `target_precision`."""

import pickle
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA
from files import put, topics, write
from scipy.special import expit, softmax
from scipy.stats import binomtest

import fastlr
from fastlr.calibrate import curves, thresholds
from fastlr.data.dataset import in_memory
from fastlr.data.vocabulary import Frequencies
from fastlr.featurise.fitting import fit_count, fit_factors
from fastlr.featurise.ngrams import Ngrams
from fastlr.metrics.evidence import lower_bound
from fastlr.model.decision import Decision, PiecewiseLinear
from fastlr.model.report import interval
from fastlr.parts.labels import Labels
from fastlr.parts.records import Records
from fastlr.settings.plan import make_plan
from fastlr.settings.recipe import Recipe
from fastlr.train import train


def labelled(name, *arguments, **settings):
    texts, labels = topics(*arguments, **settings)
    return write(name, [{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)])


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (45, 50), (50, 50), (900, 1000)])
def test_bounds_agree_with_scipy(right, rows):
    wilson = binomtest(right, rows).proportion_ci(method="wilson")
    assert interval(right / rows, rows) == pytest.approx(wilson, abs=1e-6)
    exact = binomtest(right, rows, alternative="greater").proportion_ci(0.99).low
    assert lower_bound(right, rows - right, 0.01) == pytest.approx(exact)


CHANCES = {
    "calibrated": lambda p: p,
    "just short everywhere": lambda p: 0 * p + 0.895,
    "wrong when surest": lambda p: np.where(p > 0.97, 0.6, p),
}


@pytest.mark.parametrize(
    ("shape", "copies"), [*((x, 1) for x in CHANCES), ("just short everywhere", 4)]
)
def test_the_promise_by_simulation(shape, copies):
    rng, grid, chosen = np.random.default_rng(0), np.linspace(0.5, 1, 5001), []
    for _ in range(200):
        p = rng.uniform(0.5, 1, 800 // copies)
        rows = p, rng.random(len(p)) < CHANCES[shape](p), np.arange(len(p)), np.ones(len(p))
        candidates = thresholds.Candidates(*(np.repeat(x, copies) for x in rows))
        chosen.append(thresholds.choose_threshold(candidates, 0.9).threshold)
    broken = [t <= 1 and CHANCES[shape](grid[grid >= t]).mean() < 0.9 for t in chosen]
    assert np.mean(broken) <= 0.05
    assert shape != "calibrated" or np.median(chosen) < 0.95  # never answering would do too


def test_the_promise_holds_for_the_model_that_is_kept():
    def rows(count):
        X = rng.normal(size=(count, 20))
        return X, rng.random(count) < expit(X[:, :4].sum(axis=1))

    rng, plan, precisions, shares = (
        np.random.default_rng(0),
        make_plan({"target_precision": 0.87}),
        [],
        [],
    )
    new, truth = rows(20_000)
    for _ in range(40):
        model = fastlr.LogisticRegression()
        model._adopt(train(*model._corpus(*rows(1000), None), plan, model._callbacks()))
        given = np.not_equal(found := model.predict(new), None)
        precisions.append((found == truth)[given].mean() if given.any() else 1)
        shares.append(given.mean())
    assert np.count_nonzero(np.less(precisions, 0.87)) <= 2
    assert np.median(shares) > 0.3


@pytest.mark.parametrize("multi_class", ["ovr", "tree"])
def test_a_threshold_means_the_same_for_the_model_that_is_kept(multi_class):
    """With a strong penalty, a quarter more rows would make it much surer than its trials."""
    classifier = fastlr.LogisticRegression(0.1, multi_class=multi_class)
    model = fastlr.TextClassifier(None, classifier, 0.9).fit(*topics(2000))
    answered = np.not_equal(model.predict(topics(5000, seed=1)[0]), None).mean()
    assert 0.2 < answered < model.held_out_["abstention"]["answered"] + 0.025


def test_words_of_held_out_rows_alone_have_no_naive_bayes_factor():
    texts = replace(
        Records.of(["rye new", "rye", "icing rye", "new"]), labels=Labels.of([0, 0, 1, 1])
    )
    ngrams = Ngrams(Recipe(ngrams=1, min_df=2, weighting="nb"))
    ngrams, counts = fit_count(ngrams, in_memory([texts], 1), Counter())
    fold = fit_factors(ngrams, Frequencies(counts, 2, lambda rows: np.arange(len(rows)) == 3))
    assert not fold.transform(Records.of(["new"])).values.any()
    assert fit_factors(ngrams, Frequencies(counts, 2)).transform(Records.of(["new"])).values.any()


def test_train_says_and_keeps_how_good_the_model_is(command):
    said = command("train", labelled("rows.csv", 900), "-o", "m", "--target-precision", 0.85).err
    facts = command("info", "m", "--json").json
    new = command("evaluate", "m", labelled("new.csv", 3000, seed=1), "--json").json
    held_out, threshold = facts["held_out"], facts["threshold"]
    assert held_out.keys() == new.keys()
    assert held_out["accuracy_interval"][0] < new["accuracy"] < held_out["accuracy_interval"][1]
    assert f"accuracy {held_out['accuracy']:.1%} (95% interval" in said.splitlines()[-1]
    assert f"{held_out['accuracy']:.1%}" in command("info", "m").out
    assert new["abstention"]["accuracy"] > 0.85
    assert 0.3 < new["abstention"]["answered"] < 1

    rows = command("predict", "m", "new.csv").rows
    assert all((row["label"] is None) == (row["probability"] < threshold) for row in rows)
    assert all(
        row["label"] for row in command("predict", "m", "new.csv", "--min-probability", 0).rows
    )
    model = pickle.loads(pickle.dumps(fastlr.load("m")))
    assert (model.target_precision, model.held_out_) == (0.85, held_out)
    texts, labels = topics(3000, seed=1)
    assert model.predict(texts).tolist() == [row["label"] for row in rows]
    assert model.score(texts, labels) == new["accuracy"]


def test_a_matrix_holds_rows_out_only_when_asked(command):
    put("rows.svm", "".join(f"{k % 2} {k % 2 + 1}:1 {k % 7 + 3}:1\n" for k in range(200)))
    command("train", "rows.svm", "-o", "plain")
    command("train", "rows.svm", "-o", "sure", "--target-precision", 0.9)
    assert "held_out" not in command("info", "plain", "--json").json
    assert not hasattr(fastlr.load("plain"), "held_out_")
    assert fastlr.load("sure").held_out_["accuracy"] == 1
    assert np.array_equal(fastlr.load("plain").coef_, fastlr.load("sure").coef_)
    assert fastlr.load("sure").score(*fastlr.load_svmlight("rows.svm")) == 1


def test_the_estimate_is_of_the_pruned_model():
    pruned = fastlr.LogisticRegression(10, max_weights=9)
    model = fastlr.TextClassifier(classifier=pruned).fit(*topics(600, clarity=0.6))
    assert model.held_out_["accuracy"] < model.score(*topics(1000, seed=1, clarity=0.6)) + 0.1


@pytest.mark.parametrize(("rows", "cause"), [(60, "too few"), (900, "out of reach")])
def test_what_cannot_be_promised_is_said(rows, cause):
    texts, labels = topics(rows, clarity=0.2 if rows > 60 else 0.9)
    with pytest.warns(fastlr.DataWarning, match=cause) as caught:
        model = fastlr.TextClassifier(target_precision=0.99).fit(texts, labels)
    assert set(model.predict(texts)) == {None}
    assert None not in set(model.predict(texts, min_probability=0))
    best = float(re.search(r"can be met is ([\d.]+),", str(caught[0].message))[1])
    assert set(model.set_params(target_precision=best).fit(texts, labels).predict(texts)) != {None}


@pytest.mark.parametrize("multi_class", ["ovr", "tree"])
def test_for_multilabel_it_is_the_threshold_of_a_label(multi_class):
    def rows(seed):
        (a, x), (b, y) = topics(800, 6, seed, 0.5), topics(800, 6, seed + 1, 0.5)
        return list(map("{} {}".format, a, b)), list(map(set, zip(x, y, strict=True)))

    classifier = fastlr.LogisticRegression(3, multi_class=multi_class)
    model = fastlr.TextClassifier(None, classifier, 0.93).fit(*rows(0))
    texts, truth = rows(5)
    right = [
        x in own for found, own in zip(model.predict(texts), truth, strict=True) for x in found
    ]
    assert np.mean(right) > 0.93
    assert len(right) > 300
    assert not any(model.predict(texts, 1))


def test_bad_probabilities_are_refused_first(command):
    for target in 0, 1, 95, "nan":
        assert (
            "target_precision must"
            in command("train", "none.csv", "-o", "m", "--target-precision", target).err
        )
    assert (
        "perceptron"
        in command(
            "train", "none.csv", "-o", "m", "--target-precision", 0.9, "--solver", "perceptron"
        ).err
    )
    fastlr.TextClassifier().fit(["rye", "icing"], [0, 1]).save("m")
    for name in "predict", "evaluate":
        for least in -0.1, 1.5, "nan":
            assert (
                "between 0 and 1" in command(name, "m", "none.csv", "--min-probability", least).err
            )


def test_a_bend_is_recovered_and_undone():
    rng, bend = np.random.default_rng(0), PiecewiseLinear(1.5, 0.9, 0.4, 0.0)
    z, weights = rng.normal(-2, 2.5, (20_000, 5)), np.ones(20_000)
    fitted = curves.Histogram.of(z, rng.random(z.shape) < expit(bend.of(z)), weights).fit()[0]
    assert fitted == pytest.approx(bend, abs=0.12)
    drawn = (bend.of(z) + rng.gumbel(size=z.shape)).argmax(axis=1)
    assert np.multiply(
        curves.fit_piecewise_softmax(z, drawn, weights, 2, np.zeros(1)), 2
    ) == pytest.approx(bend, abs=0.12)
    found = Decision(scale=2, bend=bend).probabilities(z)
    np.testing.assert_allclose(found, softmax(2 * bend.of(z), axis=1), atol=1e-9)
    for threshold in 0.01, 0.3, 0.8:
        decision = Decision(True, scale=2, shift=1, threshold=threshold, bend=fitted)
        assert (decision.chosen(z) == (decision.probabilities(z) > threshold)).all()


def test_calibration_on_real_text(command):
    if not (folder := DATA / "text" / "trec6").is_dir():
        pytest.skip("trec6 is not under FASTLR_DATA")
    command("train", folder / "train.jsonl.gz", "-o", "m")
    report = command("evaluate", "m", folder / "test.jsonl.gz", "--json").json
    assert report["calibration_error"] < 0.039  # which a perfect model passes 1 time in 20


def test_a_stored_model_with_a_bend_and_a_promise():
    model = fastlr.load(Path(__file__).parents[1] / "saved" / "v2-abstaining.fastlr")
    texts = ["w1 w2 w3 w4", "w1 w11 w21"]
    assert model.predict(texts).tolist() == ["c0", None]
    assert model.predict_proba(texts)[:, 0] == pytest.approx([0.989254, 0.172012], abs=1e-5)
    assert (model.target_precision, model.held_out_["rows"]) == (0.85, 897)
