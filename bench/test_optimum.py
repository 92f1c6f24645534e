"""Time to within 1e-4 of the optimum: fastlr on its defaults, proof included, beside the fastest
peer given the fewest iterations that get there."""

import functools
import warnings
from dataclasses import replace

import numpy as np
import peers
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
    race.against(f"time to optimum, {group}", target, setting, timed, equal)


@pytest.mark.parametrize("task", [Task(name) for name in BINARY], ids=str)
def test_a_second_core(race, task):
    race.ours(task.fastlr, rounds=3)
    race.against(
        "all cores against one",
        1.7,
        "n_jobs=1",
        lambda: task.fastlr(n_jobs=1),
        lambda ours, theirs: np.array_equal(ours.coef_, theirs.coef_),
    )


def same_test_loss(race, task, ours, theirs):
    losses = [task.log_loss("test", *model) for model in (weights(ours), theirs)]
    race.note("log loss on test rows", "{:.4f} against {:.4f}".format(*losses))
    return max(losses) <= min(losses) * (1 + tuning.SAME_LOSS)


@pytest.mark.parametrize("task", CHOOSING_C, ids=str)
def test_choosing_c_by_the_same_walk(race, task):
    timed, setting = fastest_peer(task)
    race.ours(task.fastlr, rounds=3)
    equal = functools.partial(same_test_loss, race, task)
    race.against('C="auto", the same walk', None, setting, timed, equal)


@pytest.mark.parametrize("task", [replace(task, softmax=True) for task in CHOOSING_C], ids=str)
def test_choosing_c_by_scikit_learn(race, task):
    """One split and seven values of C, where its default has five folds and ten."""
    split = ShuffleSplit(1, test_size=0.2, random_state=0)
    peer = LogisticRegressionCV(
        Cs=peers.GRID[8:15], cv=split, scoring="neg_log_loss", max_iter=1000
    )
    race.ours(task.fastlr, rounds=3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        race.against(
            'C="auto", LogisticRegressionCV',
            10,
            "it",
            lambda: weights(peer.fit(*task.data)),
            functools.partial(same_test_loss, race, task),
        )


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
