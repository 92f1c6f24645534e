"""Five epochs of SGD, validation included."""

import functools
import tracemalloc

import numpy as np
import published
import pytest
from problems import Task
from scipy.special import expit
from sklearn.linear_model import SGDClassifier
from timing import best_time
from workloads import BINARY, MANY, case

EPOCHS = 5
FIVE_EPOCHS = {"solver": "sgd", "tol": 0, "max_iter": EPOCHS}
SAME_OBJECTIVE = 1.001  # fastlr's may be this much above a peer's; the last steps of SGD are noise


def tasks(names):
    return [task for name in names for task in Task(name).in_both_precisions()]


def numpy_sgd(X, y):
    """The same update, one row at a time, with L2 as one multiplier."""
    w, b, scale, rng = np.zeros(X.shape[1], X.dtype), 0.0, 1.0, np.random.default_rng(0)
    indptr, indices, data, rows = X.indptr, X.indices, X.data, len(y)
    for t, i in enumerate(np.concatenate([rng.permutation(rows) for _ in range(EPOCHS)])):
        columns, values = indices[indptr[i] : indptr[i + 1]], data[indptr[i] : indptr[i + 1]]
        rate = 2 / (1 + 2 * t / rows)
        step = rate * float(expit(scale * (w[columns] @ values) + b) - y[i])
        scale *= 1 - rate / rows
        w[columns] -= step / scale * values
        b -= 0.05 * step
    return w[None] * scale, [b]


def scipy_minibatches(X, y, size=256):
    w, b, rng = np.zeros(X.shape[1], X.dtype), 0.0, np.random.default_rng(0)
    for epoch in range(EPOCHS):
        for rows in np.array_split(rng.permutation(len(y)), len(y) // size):
            batch, rate = X[rows], 0.2 / (1 + epoch)
            error = (expit(batch @ w + b) - y[rows]).astype(X.dtype)
            w -= rate * (batch.T @ error + len(rows) / len(y) * w)
            b -= rate * float(error.mean())
    return w[None], [b]


def no_worse(race, task, peer):
    def equal(ours, theirs):
        mine, its = task.objective(ours.coef_, ours.intercept_), task.objective(*theirs)
        race.note(f"objective after 5 epochs, against {peer}", f"{mine / its - 1:+.3%}")
        return mine <= its * SAME_OBJECTIVE

    return equal


@pytest.mark.parametrize("task", [case(task, quick=task.is_quick) for task in tasks(BINARY + MANY)])
def test_five_epochs(race, task):
    X, y = task.data
    ours = race.ours(lambda: task.fastlr(**FIVE_EPOCHS))
    peer = SGDClassifier(
        loss="log_loss", alpha=1 / len(y), max_iter=EPOCHS, tol=None, n_jobs=-1, random_state=0
    )
    binary = task.workload in BINARY
    measure, target = ("5 SGD epochs, two classes", 3) if binary else ("5 SGD epochs, many", 8)
    column = "ratio" if task.dtype == "float32" else "in float64"
    race.against(
        measure,
        target,
        "SGDClassifier",
        lambda: (peer.fit(X, y).coef_, peer.intercept_),
        no_worse(race, task, "SGDClassifier"),
        published.ratio("Five epochs of SGD", column, published.name_of(task.workload)),
    )
    if binary:
        passes = race.seconds / EPOCHS / best_time(lambda: X @ ours.coef_[0], 10).seconds
        race.note("an epoch of SGD, in passes of X @ w", f"{passes:.1f}")


@pytest.mark.parametrize("task", [Task(name, dtype="float32") for name in BINARY], ids=str)
def test_numpy_baselines(race, task):
    race.ours(lambda: task.fastlr(**FIVE_EPOCHS))
    for measure, target, peer, function in [
        ("5 SGD epochs, NumPy", 30, "a per-example loop", numpy_sgd),
        ("5 SGD epochs, SciPy", None, "mini-batches of 256", scipy_minibatches),
    ]:
        run = functools.partial(function, *task.data)
        race.against(measure, target, peer, run, no_worse(race, task, peer))


@pytest.mark.parametrize("task", tasks(BINARY), ids=str)
def test_memory_of_a_binary_fit(race, task):
    X, _ = task.data
    size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    race.ours(task.fastlr, rounds=1)
    for solver, options in {"sgd": FIVE_EPOCHS, "auto": {}}.items():
        tracemalloc.start()  # sees everything, since kernels allocate nothing
        task.fastlr(**options)
        added = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        race.note(
            f"memory added by a fit, {solver} (target: under 0.25 of X)", f"{added / size:.3f} of X"
        )
