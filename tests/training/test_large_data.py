"""Memory, disk, checkpoints and a cluster give the same model."""

import errno
import gc
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
import reference
from sklearn.datasets import dump_svmlight_file

from fastlr import DataWarning, LogisticRegression, fit_files, load, loading
from fastlr.data.dataset import OnDisk
from fastlr.errors import InputError
from fastlr.featurise.ngrams import Ngrams
from fastlr.parts.batch import Batch
from fastlr.parts.passthrough import key_of
from fastlr.read import workers
from fastlr.read.request import Request
from fastlr.settings.plan import make_plan
from fastlr.settings.recipe import Recipe
from fastlr.training.callbacks import Callbacks

TIGHT = {"tol": 1e-8}
MOST_FOLDS = "fastlr.training.splits._MOST_FOLDS"  # each is the same work again
KINDS = {
    "binary": {},
    "ovr": {},
    "softmax": {"multi_class": "multinomial"},
    "multilabel": {},
    "l1": {"l1_ratio": 1},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files sorted by label."""
    folder = tmp_path_factory.mktemp("large")
    for kind in KINDS:
        X, y = reference.text_like(2500, 1500, 2 if kind in ("binary", "l1") else 3)
        X, y = X[y.argsort()], np.sort(y)
        if kind == "multilabel":
            y = np.c_[np.eye(3)[y], X[:, 5].toarray() > 0]
        dump_svmlight_file(
            X, y, str(folder / kind), multilabel=kind == "multilabel", zero_based=False
        )
    rows = sorted(zip(*reference.labelled_texts(6000)[::-1], strict=True))
    rows[::7] = [("food", text) for _, text in rows[::7]]
    (folder / "text.jsonl").write_text(
        "".join(json.dumps({"label": a, "text": b}) + "\n" for a, b in rows)
    )
    (folder / "text.csv").write_text(
        "label,text\n" + "".join(f"{a},{b}\n" for a, b in rows), "utf-8"
    )
    return folder


def assert_same(model, expected):
    assert model.gap_ <= 1e-8
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=5e-3)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=5e-3)


def test_a_small_budget_really_spills(folder):
    with loading.load_files([str(folder / "binary")], make_plan({"memory": "1M"})) as loaded:
        assert isinstance(loaded.data, OnDisk)
        assert len(loaded.data.mixed()) > 4


@pytest.mark.parametrize("kind", KINDS)
def test_svmlight(folder, kind, elsewhere):
    estimator = LogisticRegression(**KINDS[kind], **TIGHT)
    assert_same(
        fit_files(folder / kind, estimator, **elsewhere), fit_files(folder / kind, estimator)
    )


def test_the_choice_of_c_and_class_weights(folder, elsewhere, monkeypatch):
    monkeypatch.setattr(MOST_FOLDS, 2)
    estimator = LogisticRegression("auto", class_weight="balanced", **TIGHT)
    model, expected = (
        fit_files(folder / "ovr", estimator, **elsewhere),
        fit_files(folder / "ovr", estimator),
    )
    assert model.C_ == expected.C_
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("name", "elsewhere"), [("text.jsonl", "disk"), ("text.csv", "cluster")], indirect=["elsewhere"]
)
def test_text(folder, name, elsewhere, monkeypatch):
    monkeypatch.setattr(MOST_FOLDS, 1)
    model, expected = fit_files(folder / name, **elsewhere), fit_files(folder / name)
    texts, _ = reference.labelled_texts(seed=1)
    assert model.gap_ <= 1e-4
    np.testing.assert_allclose(model.predict_proba(texts), expected.predict_proba(texts), atol=0.03)
    assert model.top_features(1).keys() == expected.top_features(1).keys()


def test_sgd_on_disk_does_not_mind_the_order(folder):
    losses = [
        fit_files(folder / "binary", LogisticRegression(solver=solver), memory="1M").history_[-1][
            "loss"
        ]
        for solver in ("sgd", "newton")
    ]
    assert losses[0] < 1.03 * losses[1]


def test_a_glob_of_files(folder, tmp_path, elsewhere):
    lines = (folder / "binary").read_text().splitlines(keepends=True)
    for number, part in enumerate([lines[:1000], [], lines[1000:]]):
        (tmp_path / f"part-{number}").write_text("".join(part))
    estimator = LogisticRegression(**TIGHT)
    assert_same(
        fit_files(tmp_path / "part-*", estimator, **elsewhere),
        fit_files(folder / "binary", estimator),
    )


def test_a_dead_worker_costs_only_time(folder, client):
    victims = [next(iter(client.run(os.getpid).values()))]

    def kill(stage, epoch):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)

    with loading.load_files([str(folder / "binary")], make_plan({}), client) as loaded:
        model = loading.train_on(loaded, make_plan(TIGHT), Callbacks(kill))
    assert not victims
    expected = fit_files(folder / "binary", LogisticRegression(**TIGHT))
    np.testing.assert_allclose(model.scorer.coef(), expected.coef_, atol=5e-3)
    client.wait_for_workers(2, timeout=60)


def test_a_column_goes_along_on_a_cluster(folder, client):
    data, *_ = workers.read(client, [str(folder / "text.csv")], Request(passthrough=("label",)))
    batches = list(data.each(Ngrams(Recipe(weighting="count")).transform))
    assert sum(map(len, batches)) == 6000
    for batch in batches:
        labels = [batch.labels.names[k] for k in batch.labels.ids]
        assert batch.columns.strings(key_of("label")).to_arrow().to_pylist() == labels


def test_cluster_mistakes_are_named(folder, client, tmp_path):
    with pytest.raises(InputError, match="every worker must see it"):
        fit_files(tmp_path / "missing", client=client)
    with pytest.raises(InputError, match="runs on one machine"):
        fit_files(folder / "binary", LogisticRegression(solver="sgd"), client=client)
    (tmp_path / "bad").write_text((folder / "binary").read_text() + "1 3:abc\n")
    with pytest.raises(InputError, match="line 2501"):
        fit_files(tmp_path / "bad", client=client)


def test_the_command_reaches_a_scheduler(folder, client, command, monkeypatch):
    assert (
        command(
            "train", folder / "binary", "-o", "m", "--scheduler", client.scheduler.address
        ).status
        == 0
    )
    assert command("info", "m", "--json").json["gap"] <= 1e-4
    monkeypatch.setattr("fastlr.data.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        assert (
            "cannot reach"
            in command("train", folder / "binary", "-o", "m", "--scheduler", address).err
        )


class Killed(Exception):
    pass


@pytest.mark.parametrize(
    ("settings", "memory"),
    [
        ({}, None),
        ({}, 1 << 20),
        ({"C": 1e5}, None),
        ({"C": 1e5}, 1 << 20),
        ({"l1_ratio": 1}, None),
        ({"solver": "gd"}, None),
        ({"solver": "sgd", "average": True, "early_stopping": True}, 1 << 20),
    ],
)
def test_a_run_that_is_stopped_after_every_epoch_ends_on_the_same_bits(
    folder, tmp_path, settings, memory
):
    def stop(stage, epoch):
        raise Killed

    plan = make_plan({"max_iter": 14 if memory is None else 6, "memory": memory, **settings})
    with loading.load_files([str(folder / "ovr")], plan) as loaded:
        expected = loading.train_on(loaded, plan, Callbacks())
        for _ in expected.report.history:
            with pytest.raises(Killed):
                loading.train_on(loaded, plan, Callbacks(stop, tmp_path))
        model = loading.train_on(loaded, plan, Callbacks(stop, tmp_path))
    np.testing.assert_array_equal(model.scorer.table, expected.scorer.table)


def test_a_killed_command_goes_on(folder, command):
    flags = [str(folder / "binary"), "--solver", "sgd", "--tol", "0", "--max-iter", "300", "-q"]
    process = subprocess.Popen(
        [sys.executable, "-m", "fastlr", "train", *flags, "-o", "m", "--checkpoint", "saved"]
    )
    while not Path("saved/wave-0.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert command("train", *flags, "-o", "m", "--checkpoint", "saved").status == 0
    assert command("train", *flags, "-o", "whole").status == 0
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert (
        "other data, options"
        in command("train", *flags, "-C", "2", "-o", "m", "--checkpoint", "saved").err
    )
    assert (
        "other data, options"
        in command("train", folder / "ovr", *flags[1:], "-o", "m", "--checkpoint", "saved").err
    )


@pytest.mark.parametrize(
    ("fails", "flags"),
    [
        ("os.fsync", []),
        ("os.fsync", ["--checkpoint", "saved"]),
        ("fastlr.data.spill.Spill._write", ["--memory", "1M"]),
    ],
)
def test_a_full_disk_harms_no_earlier_model(folder, command, monkeypatch, fails, flags):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command("train", folder / "ovr", "-o", "m")
    monkeypatch.setattr(fails, full)
    result = command("train", folder / "binary", "-o", "m", "-q", *flags)
    assert result.status == 1
    assert "No space left" in result.err
    assert ("TMPDIR" in result.err) == ("Spill" in fails)
    assert len(load("m").classes_) == 3
    assert not list(Path().rglob("*.partial"))


def test_an_adaptive_cluster_is_given_work_to_start_on(folder):
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=0, threads_per_worker=1, host="127.0.0.1", **loopback
    ) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with pytest.warns(DataWarning, match="--memory does not apply"):
            model = fit_files(folder / "binary", client=cluster.scheduler_address, memory="1G")
    assert model.gap_ <= 1e-4


def test_a_part_is_pickled_without_its_views(folder):
    with loading.load_files([str(folder / "binary")], make_plan({})) as loaded:
        (part, *_) = loaded.data.held
    size, rows = len(pickle.dumps(part)), part.rows
    assert len(pickle.dumps(part)) == size
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(part)).rows.values, rows.values)


def test_newton_lets_go_of_each_part_without_the_garbage_collector(folder):
    def parts():
        return sum(type(each) is Batch for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = parts()
        fit_files(folder / "binary", LogisticRegression(solver="newton"), memory="1M")
        assert parts() <= before + 2
    finally:
        gc.enable()
