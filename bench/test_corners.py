"""Ordinary jobs that fastlr is not built around, where it may lose."""

import subprocess
import sys

import numpy as np
import processes
import pytest
from joblib import cpu_count
from problems import CLOSE_ENOUGH
from sklearn import datasets, linear_model
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import scale
from timing import best_time
from workloads import DATA, has_texts, texts

from fastlr import LogisticRegression

SPIN = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"


def test_dense_prediction(race):
    """Sentence embeddings, say."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 512), np.float32)
    y = (X[:, :30] + rng.gumbel(size=(len(X), 30))).argmax(axis=1)
    ours = LogisticRegression(0.01, multi_class="multinomial").fit(X[:1000], y[:1000])
    peer = linear_model.LogisticRegression()
    peer.coef_, peer.intercept_, peer.classes_ = ours.coef_, ours.intercept_, ours.classes_
    race.ours(lambda: ours.predict_proba(X))
    race.against(
        "predict_proba on dense rows",
        1,
        "scikit-learn",
        lambda: peer.predict_proba(X),
        lambda ours, theirs: abs(ours - theirs).max() < 1e-4,
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["iris", "breast_cancer"])
def test_small_dense_fit(race, name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = scale(X)

    def objective(model):
        return (model.coef_**2).sum() / 2 - model.predict_log_proba(X)[np.arange(len(y)), y].sum()

    def peers():
        for solver in "newton-cholesky", "newton-cg", "lbfgs":
            for effort in range(1, 100):
                peer = linear_model.LogisticRegression(solver=solver, tol=1e-12, max_iter=effort)
                if objective(peer.fit(X, y)) <= optimum * (1 + CLOSE_ENOUGH):
                    yield best_time(lambda peer=peer: peer.fit(X, y), 15), solver
                    break

    optimum = objective(LogisticRegression(multi_class="multinomial", tol=1e-10).fit(X, y))
    race.ours(lambda: LogisticRegression(multi_class="multinomial").fit(X, y), rounds=15)
    timed, solver = min(peers(), key=lambda pair: pair[0].seconds)
    race.against(
        "small dense fits",
        1,
        f"scikit-learn {solver}",
        timed,
        lambda *both: max(map(objective, both)) <= optimum * (1 + CLOSE_ENOUGH),
    )


def test_small_batches_into_a_wide_model(race):
    documents, labels = texts("20news")
    X = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2)).fit_transform(documents)
    y, order = np.array(labels), np.random.default_rng(0).permutation(len(labels))
    batches, classes = [(X[rows], y[rows]) for rows in order[:640].reshape(-1, 32)], np.unique(y)
    held_out = X[order[-3000:]], y[order[-3000:]]

    def stream(model):
        for batch in batches:
            model.partial_fit(*batch, classes=classes)
        return model

    alpha, measure = 1e-4, "partial_fit, 20 batches of 32"  # its default, and the same objective
    model = race.ours(lambda: stream(LogisticRegression(1 / (alpha * 640))), rounds=3)
    peer = linear_model.SGDClassifier("log_loss", alpha=alpha, random_state=0)
    timed = best_time(lambda: stream(clone(peer)))
    ours, theirs = model.score(*held_out), timed.result.score(*held_out)
    figures, equal = f"accuracy {ours:.1%} against {theirs:.1%}", ours >= theirs - 0.01
    if not equal:
        race.lost(measure, "SGDClassifier", timed, figures)
    race.against(measure, 5, f"SGDClassifier; {figures}", timed, lambda *results: equal)


def test_a_busy_machine(race, tmp_path):
    if not has_texts("imdb"):
        pytest.skip("imdb is not under FASTLR_DATA")

    def train(*flags):
        processes.train(DATA / "text/imdb/train.jsonl.gz", "-o", tmp_path / "model", *flags)
        return (tmp_path / "model").read_bytes()

    others = [subprocess.Popen([sys.executable, "-S", "-c", SPIN]) for _ in range(cpu_count())]
    try:
        race.ours(train, rounds=3, warmup_rounds=0)
        race.against(
            "train with every core busy",
            0.9,
            "one thread",
            lambda: train("--threads", 1),
            bytes.__eq__,
        )
    finally:
        for other in others:
            other.kill()
            other.wait()
