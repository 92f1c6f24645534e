"""Time to within 1e-4 of the optimum: fastlr on its defaults, proof included, beside the fastest
peer given the fewest iterations that get there."""

import warnings

import peers
import pytest
from peers import Task
from sklearn.linear_model import LogisticRegressionCV, SGDClassifier
from workloads import BINARY, MANY

from fastlr import LogisticRegression
from fastlr.training.search import GRID

DTYPES = "float32", "float64"
GROUPS = {
    ("binary", 3): [Task(name, C, dtype=t) for name in BINARY for t in DTYPES for C in (1, 10)],
    ("many classes", 10): [
        Task(name, C, dtype=t) for name in MANY for t in DTYPES for C in (1, 10)
    ],
    ("softmax", 5): [Task(name, softmax=True) for name in MANY[:2]],
    ("L1", 1): [Task("imdb", 1, 1), Task("imdb", 10, 1), Task("20news", 1, 1)],
    ("awkward", 1): [Task("a9a"), Task("imdb-counts"), Task("imdb", 100)],
}
CASES = [
    pytest.param(task, *group, id=str(task)) for group, tasks in GROUPS.items() for task in tasks
]


@pytest.mark.parametrize(("task", "group", "target"), CASES)
def test_time_to_optimum(race, task, group, target):
    name, effort = peers.fastest(task)
    ours = race.ours(task.fastlr, rounds=3)
    theirs = race.against(
        f"time to optimum, {group}", target, name, lambda: peers.run(task, name, effort)
    )
    assert ours.gap_ <= 1e-4
    assert task.objective(ours.coef_, ours.intercept_) <= task.objective(*theirs) * (1 + 1e-4)


@pytest.mark.parametrize("task", [Task(name) for name in BINARY], ids=str)
def test_a_second_core(race, task):
    race.ours(task.fastlr, rounds=3)
    race.against("all cores against one", 1, "n_jobs=1", lambda: task.fastlr(n_jobs=1))


@pytest.mark.parametrize("task", [Task("imdb")], ids=str)
def test_choosing_c(race, task):
    ours = race.ours(lambda: LogisticRegression("auto").fit(*task.data), rounds=3)
    peer = LogisticRegressionCV(Cs=list(GRID), n_jobs=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        race.against('C="auto"', 10, "LogisticRegressionCV", lambda: peer.fit(*task.data))
    race.note("C chosen", f"{ours.C_:g} against {peer.C_}")


@pytest.mark.parametrize("task", [Task(name, dtype=t) for name in MANY for t in DTYPES], ids=str)
def test_predict_proba(race, task):
    X, _ = task.data
    ours, peer = task.fastlr(tol=1e-2), SGDClassifier(loss="log_loss")
    # Given the layout in which its product needs no copy.
    peer.coef_, peer.intercept_, peer.classes_ = ours.coef_, ours.intercept_, ours.classes_
    probabilities = race.ours(lambda: ours.predict_proba(X))
    expected = race.against("predict_proba", 2, "scikit-learn", lambda: peer.predict_proba(X))
    assert abs(probabilities - expected).max() < 1e-4
