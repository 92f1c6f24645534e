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


def correlated_columns():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 10)) @ rng.standard_normal((10, 200))
    X += rng.normal(0, 0.1, X.shape)
    return X, (X @ rng.normal(0, 0.05, 200) > rng.logistic(size=len(X))).astype(int), 1


def contradictory_rows(X):
    """Rows that a plane parts, and a tenth of them again with the other label."""
    y = (X @ np.random.default_rng(1).standard_normal(X.shape[1]) > 0).astype(int)
    again = np.arange(len(y) // 10)
    return X[np.append(np.arange(len(y)), again)], np.append(y, 1 - y[again]), 1e4


def standardised(load):
    X, y = load(return_X_y=True)
    return scale(X), y, 1


SMALL_FITS = {
    "iris": lambda: standardised(datasets.load_iris),
    "breast_cancer": lambda: standardised(datasets.load_breast_cancer),
    "correlated": correlated_columns,
    "contradictory_dense": lambda: contradictory_rows(
        np.random.default_rng(0).standard_normal((1000, 50))
    ),
    "contradictory_text": lambda: contradictory_rows(
        TfidfVectorizer(sublinear_tf=True).fit_transform(texts("imdb")[0][:2000])
    ),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", SMALL_FITS)
def test_small_fit(race, name):
    X, y, C = SMALL_FITS[name]()

    def objective(model):
        loss = -model.predict_log_proba(X)[np.arange(len(y)), y].sum()
        return (model.coef_**2).sum() / 2 + C * loss

    def peers():
        for solver in ["newton-cg", "lbfgs"] + ["newton-cholesky"] * (X.shape[1] < 1000):
            for effort in range(1, 40):
                peer = linear_model.LogisticRegression(
                    C=C, solver=solver, tol=1e-12, max_iter=effort
                )
                if objective(peer.fit(X, y)) <= optimum * (1 + CLOSE_ENOUGH):
                    yield best_time(lambda peer=peer: peer.fit(X, y), 15), solver
                    break

    optimum = objective(LogisticRegression(C, multi_class="multinomial", tol=1e-10).fit(X, y))
    race.ours(lambda: LogisticRegression(C, multi_class="multinomial").fit(X, y), rounds=15)
    timed, solver = min(peers(), key=lambda pair: pair[0].seconds)
    race.against(
        "small fits",
        1,
        f"scikit-learn {solver}",
        timed,
        lambda *both: max(map(objective, both)) <= optimum * (1 + CLOSE_ENOUGH),
    )


@pytest.fixture(scope="module")
def small_batches():
    """Gives a function that streams them into a model, and held-out rows."""
    documents, labels = texts("20news")
    X = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2)).fit_transform(documents)
    y, order = np.array(labels), np.random.default_rng(0).permutation(len(labels))
    batches, classes = [(X[rows], y[rows]) for rows in order[:640].reshape(-1, 32)], np.unique(y)
    held_out = X[order[-3000:]], y[order[-3000:]]

    def stream(model):
        for batch in batches:
            model.partial_fit(*batch, classes=classes)
        return model

    return stream, held_out


def test_the_same_steps_into_a_wide_model(race, small_batches):
    """Both take the same rate and order, and so end with the same weights."""
    stream, _ = small_batches
    rule = {"fit_intercept": False, "shuffle": False}
    ours = LogisticRegression(np.inf, learning_rate=1.0, schedule="constant", **rule)
    peer = linear_model.SGDClassifier(
        "log_loss", penalty=None, learning_rate="constant", eta0=1.0, **rule
    )
    race.ours(lambda: stream(clone(ours)), rounds=3)
    race.against(
        "partial_fit, the same steps",
        5,
        "SGDClassifier",
        lambda: stream(clone(peer)),
        lambda ours, theirs: abs(ours.coef_ - theirs.coef_).max() < 1e-9,
    )


@pytest.mark.parametrize("C", [1, 1 / (1e-4 * 640)])  # ours by default, and the peer's objective
def test_small_batches_into_a_wide_model(race, small_batches, C):
    stream, held_out = small_batches
    model = race.ours(lambda: stream(LogisticRegression(C)), rounds=3)
    peer = linear_model.SGDClassifier("log_loss", random_state=0)
    timed = best_time(lambda: stream(clone(peer)))
    ours, theirs = model.score(*held_out), timed.result.score(*held_out)
    peer = f"SGDClassifier; accuracy {ours:.1%} against {theirs:.1%}"
    race.against("partial_fit, 20 batches of 32", 4, peer, timed, lambda *results: ours >= 0.6)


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
