"""Time to within 1e-4 of the optimum: fastlr on its defaults, proof included, beside the fastest
peer given the fewest iterations that get there."""

import functools
from dataclasses import replace

import numpy as np
import peers
import published
import pytest
import tuning
from peers import Setting
from problems import CHOOSING_C, CLOSE_ENOUGH, TO_THE_OPTIMUM, Task
from sklearn.linear_model import LogisticRegressionCV, SGDClassifier
from sklearn.model_selection import ShuffleSplit
from timing import best_time
from workloads import BINARY, MANY, case

CASES = [
    case(each, group, target, quick=task.is_quick)
    for (group, target), tasks in TO_THE_OPTIMUM.items()
    for task in tasks
    for each in (task.in_both_precisions() if "classes" in group else [task])
]


def weights(model):
    return model.coef_, model.intercept_


@functools.lru_cache(maxsize=1)
def fastest_peer(task):
    """(Timed weights, setting). A peer converts the rows for free, so the precision that they come
    in is nothing to it."""
    run = peers.choose_c if task.C == "auto" else peers.run
    settings = [Setting(*found) for found in tuning.settings(task) if peers.is_installed(found[0])]
    if not settings:
        pytest.skip("the fastest peer is not installed")
    timed = [(best_time(functools.partial(run, task, setting)), setting) for setting in settings]
    return min(timed, key=lambda pair: pair[0].seconds)


@pytest.mark.parametrize(("task", "group", "target"), CASES)
def test_time_to_optimum(race, task, group, target):
    def equal(ours, theirs):
        distances = task.distance(*weights(ours)), task.distance(*theirs)
        return max(ours.gap_, *distances) <= CLOSE_ENOUGH

    timed, setting = fastest_peer(replace(task, dtype="float64"))
    race.ours(task.fastlr, rounds=3)
    column = "in float32" if task.dtype == "float32" else "ratio"
    row = published.name_of(task.workload), f"{task.C:g}"
    figure = published.ratio("Time to the optimum", column, *row) if "classes" in group else None
    race.against(f"time to optimum, {group}", target, setting, timed, equal, figure)


FOR_TWO_CORES = [*map(Task, [*BINARY, "20news"]), Task("20news", softmax=True)]


@pytest.mark.parametrize("task", FOR_TWO_CORES, ids=str)
def test_a_second_core(race, task):
    race.ours(task.fastlr, rounds=3)
    race.against(
        "all cores against one",
        1.7,
        "n_jobs=1",
        lambda: task.fastlr(n_jobs=1),
        lambda ours, theirs: np.array_equal(ours.coef_, theirs.coef_),
    )


def race_to_the_same_loss(race, task, measure, target, peer, timed):
    """The peer has been given enough to come within 1% of fastlr."""
    model = race.ours(task.fastlr, rounds=3)
    ours, theirs = (task.log_loss("test", *each) for each in (weights(model), timed.result))
    figures = f"log loss {ours:.4f} at C={model.C_:g} against {theirs:.4f}"
    if ours > theirs * (1 + tuning.SAME_LOSS):
        race.lost(measure, peer, timed, figures)
    equal = theirs <= ours * (1 + tuning.SAME_LOSS)
    race.against(measure, target, f"{peer}; {figures}", timed, lambda *results: equal)


@pytest.mark.parametrize("task", CHOOSING_C, ids=str)
def test_choosing_c_by_the_same_walk(race, task):
    timed, setting = fastest_peer(task)
    race_to_the_same_loss(race, task, 'C="auto", the same walk', None, setting, timed)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("task", [replace(task, softmax=True) for task in CHOOSING_C], ids=str)
def test_choosing_c_by_scikit_learn(race, task):
    """One split and eight values of C, where its default has five folds and ten."""
    split = ShuffleSplit(1, test_size=0.2, random_state=0)
    peer = LogisticRegressionCV(Cs=peers.GRID[9:], cv=split, scoring="neg_log_loss", max_iter=1000)
    enough = task.log_loss("test", *weights(task.fastlr())) * (1 + tuning.SAME_LOSS)
    for tol in 1e-4, 1e-5, 1e-6:
        timed = best_time(lambda tol=tol: weights(peer.set_params(tol=tol).fit(*task.data)))
        if task.log_loss("test", *timed.result) <= enough:
            break
    measure = 'C="auto", LogisticRegressionCV'
    race_to_the_same_loss(race, task, measure, 10, f"it at tol={tol:g}", timed)


@pytest.mark.parametrize(
    "task", [t for name in MANY for t in Task(name).in_both_precisions()], ids=str
)
def test_predict_proba(race, task):
    X, _ = task.data
    ours, peer = task.fastlr(tol=1e-2), SGDClassifier(loss="log_loss")
    # Given the layout in which its product needs no copy.
    peer.coef_, peer.intercept_, peer.classes_ = ours.coef_, ours.intercept_, ours.classes_
    race.ours(lambda: ours.predict_proba(X))
    race.against(
        "predict_proba",
        2,
        "scikit-learn",
        lambda: peer.predict_proba(X),
        lambda ours, theirs: abs(ours - theirs).max() < 1e-4,
    )
