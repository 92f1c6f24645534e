"""Disk, checkpoints and a cluster give the tree that memory gives."""

import os
import signal

import numpy as np
import pytest
import reference
from sklearn.datasets import dump_svmlight_file

from fastlr import LogisticRegression, fit_files, loading
from fastlr.errors import InputError
from fastlr.settings.plan import make_plan
from fastlr.training.callbacks import Callbacks

X, Y = reference.many_labels(4000, 300, each=2)
TREE = {"C": 10, "multi_class": "tree", "tol": 1e-3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tree") / "rows"
    dump_svmlight_file(X, Y, str(path), multilabel=True)
    path.write_text("4000 900 300\n" + path.read_text())
    return path


@pytest.fixture(scope="module")
def expected(path):
    return fit_files(path, LogisticRegression(**TREE))


def test_the_same_bits(path, expected, elsewhere):
    model = fit_files(path, LogisticRegression(**TREE), **elsewhere)
    np.testing.assert_array_equal(model.decision_function(X), expected.decision_function(X))


def test_auto(path, elsewhere, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    estimator = LogisticRegression("auto", multi_class="tree", tol=1e-2)
    model, expected = fit_files(path, estimator, **elsewhere), fit_files(path, estimator)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_nodes_whose_rows_do_not_fit_are_streamed(path, expected, elsewhere, monkeypatch):
    monkeypatch.setattr("fastlr.tree.schedule.budget", lambda examples: 100_000)
    model = fit_files(path, LogisticRegression(**TREE), **elsewhere)
    assert model.gap_ <= 1.01e-3
    assert 0 < np.abs(model.predict_proba(X) - expected.predict_proba(X)).max() < 0.05


def test_a_dead_worker_costs_only_time(path, expected, client):
    victims = [next(iter(client.run(os.getpid).values()))]

    def kill(stage, epoch):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    with loading.load_files([str(path)], make_plan({}), client) as loaded:
        model = loading.train_on(loaded, make_plan(TREE), Callbacks(kill))
    assert not victims
    np.testing.assert_array_equal(
        model.scorer.weights.values, expected._model.scorer.weights.values
    )
    client.wait_for_workers(2, timeout=60)


def test_shards_are_held_to_the_count_of_rows(path, client, tmp_path):
    (tmp_path / "cut").write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(
        InputError, match="line 1: this line counts 4,000 rows, but the file has 3,999"
    ):
        fit_files(tmp_path / "cut", client=client)


class Killed(Exception):
    pass


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_that_is_stopped_again_and_again_ends_on_the_same_bits(
    path, streamed, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastlr.tree.schedule._SMALLEST_JOB", 50_000)
    if streamed:
        monkeypatch.setattr("fastlr.tree.schedule.budget", lambda _: 100_000)
    plan, saved = make_plan({**TREE, "n_trees": 2, "n_jobs": 1}), []

    def stop_after_new_work(stage, epoch):
        if (files := len(os.listdir(tmp_path))) not in saved and len(saved) < 3:
            saved.append(files)
            raise Killed

    with loading.load_files([str(path)], plan) as loaded:
        whole = loading.train_on(loaded, plan, Callbacks())
        for _ in range(3):
            with pytest.raises(Killed):
                loading.train_on(loaded, plan, Callbacks(stop_after_new_work, tmp_path))
        model = loading.train_on(loaded, plan, Callbacks(checkpoint=tmp_path))
        monkeypatch.setattr("fastlr.tree.nodes.Nodes.fit", None)
        again = loading.train_on(loaded, plan, Callbacks(checkpoint=tmp_path))
        with pytest.raises(InputError, match="other data, options"):
            loading.train_on(loaded, make_plan(TREE), Callbacks(checkpoint=tmp_path))
    for resumed in model, again:
        np.testing.assert_array_equal(resumed.scorer.weights.values, whole.scorer.weights.values)
        np.testing.assert_array_equal(resumed.scorer.intercepts, whole.scorer.intercepts)
