"""Label trees against Omikuji and PECOS, and on a million rows."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import processes
import pytest
import tree_workloads
from timing import Timed, best_time
from workloads import SCRATCH, case, text_file

import fastlr

# Every system gets a C for each set. A peer's is the most precise at 1 of those tried, in steps of
# half a decade from its default of 1, or the quicker of two that tie.
COSTS = {
    "wordnet": {"fastlr": 300, "omikuji": 3, "pecos": 3},
    "reddit2500": {"fastlr": 10, "omikuji": 0.3, "pecos": 0.3},
}
SAME_PRECISION = 0.2  # points
# Of precision at 1, for the matrix and for the raw text. They hold even where a peer is weaker.
MATRIX_FLOORS = {"wordnet": 63.5, "reddit2500": 30.7}
TEXT_FLOORS = {"wordnet": 63.5, "reddit2500": 31.5}
CASES = [case(name, quick=False) for name in COSTS]
PEERS = {
    "omikuji": ("Omikuji", sys.executable, 8),
    "pecos": ("PECOS", os.environ.get("FASTLR_PECOS_PYTHON", sys.executable), 5),
}
ROWS, LABELS = 1_000_000, 100_000


@functools.cache
def peer_run(peer, name, *, on_defaults=False):
    """Timed runs of one tree at its best C, or of its defaults."""
    python, script = PEERS[peer][1], Path(__file__).with_name("tree_peers.py")
    if not Path(python).exists() or subprocess.run([python, "-c", f"import {peer}"]).returncode:
        pytest.skip(f"{PEERS[peer][0]} is not installed")
    command = python, script, peer, tree_workloads.folder(name)
    cost, runs = [] if on_defaults else [COSTS[name][peer]], []

    def run():
        runs.append(json.loads(processes.output(*command, *cost).splitlines()[-1]))
        return Timed(runs[-1]["seconds"], runs)

    return best_time(run)


def precisions_of(name, runs):
    """A peer's clusters differ from run to run, so this is the mean of them."""
    split = tree_workloads.real(name)
    return np.mean([split.precisions(run["top"]) for run in runs], axis=0)


def race_peer(race, measure, target, name, peer, ours, *, on_defaults=False):
    """`ours` is fastlr's precision at 1, which is held to the peer's."""
    timed = peer_run(peer, name, on_defaults=on_defaults)
    theirs, size = precisions_of(name, timed.result), timed.result[-1]["bytes"] / 1e6
    words = f"{PEERS[peer][0]}, {in_words(theirs)}, {size:.0f} MB"
    race.against(measure, target, words, timed, lambda *both: ours >= theirs[0] - SAME_PRECISION)


def in_words(precisions):
    return "P@1, 3, 5 " + ", ".join(f"{each:.1f}" for each in precisions)


def tree(C, **options):
    return fastlr.LogisticRegression(C=C, multi_class="tree", tol=1e-2, **options)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("name", CASES)
def test_fit(race, name, peer, tmp_path):
    """Omikuji trains only from a file, so against it fastlr reads that file too."""
    split, C = tree_workloads.real(name), COSTS[name]["fastlr"]
    path, shape = tree_workloads.folder(name) / "train.txt", {"n_features": split.X.shape[1]}

    def fit():
        if peer != "omikuji":
            return tree(C).fit(split.X, split.y)
        return tree(C).fit(*fastlr.load_svmlight(path, dtype=np.float32, **shape))

    model = race.ours(fit)
    model.save(tmp_path / "model")
    ours = split.precisions(model.predict_top_k(split.X_test, 5)[0].astype(int))
    size = (tmp_path / "model").stat().st_size / 1e6
    race.note("a tree on a matrix", f"{in_words(ours)}, {size:.0f} MB, gap {model.gap_:.3f}")
    assert ours[0] >= MATRIX_FLOORS[name]
    race_peer(race, f"one tree against {PEERS[peer][0]}", PEERS[peer][2], name, peer, ours[0])


@pytest.mark.parametrize("name", CASES)
def test_top_five(race, name):
    split, runs = tree_workloads.real(name), peer_run("pecos", name).result
    model, X = tree(COSTS[name]["fastlr"]).fit(split.X, split.y).set_params(n_jobs=1), split.X_test
    top = race.ours(lambda: model.predict_top_k(X, 5)[0])
    assert split.precisions(top)[0] >= MATRIX_FLOORS[name]
    singles = list(X[:1000])
    alone = best_time(lambda: [model.predict_top_k(row, 5) for row in singles])[0] / len(singles)
    theirs = min(run["predicting_seconds"] for run in runs)
    ours, peer = (f"{seconds / X.shape[0] * 1e6:.0f} µs" for seconds in (race.seconds, theirs))
    race.against(
        "top five on one core",
        3,
        f"PECOS; {ours} a row against {peer}, and {alone * 1e6:.0f} µs for one alone",
        Timed(theirs, precisions_of(name, runs)[0]),
        lambda top, precision: split.precisions(top)[0] >= precision - SAME_PRECISION,
    )


@pytest.mark.parametrize("name", CASES)
def test_no_options(race, name, tmp_path):
    """From raw text, against Omikuji's training alone, on a matrix that it gets for free."""
    model = tmp_path / "model"
    peak = race.ours(lambda: processes.train(text_file(name, "train"), "-o", model), 3, 0)
    report = processes.report("evaluate", model, text_file(name, "test"), "-q")
    ours = [report[f"precision_at_{k}"] * 100 for k in (1, 3, 5)]
    facts = processes.report("info", model)
    race.note(
        "a tree from text with no options",
        f"{in_words(ours)}, calibration error {report['calibration_error']:.3f}, "
        f"C {facts['C']:g}, tau {facts['tree']['tau']:g}, {peak:.0f} MiB, "
        f"model {model.stat().st_size / 1e6:.1f} MB",
    )
    assert ours[0] >= TEXT_FLOORS[name]
    race_peer(race, "both on their defaults", 1.5, name, "omikuji", ours[0], on_defaults=True)


def test_ten_times_the_labels(race):
    many, few = (tree_workloads.generated(ROWS, labels) for labels in (LABELS, LABELS // 10))
    model = race.ours(lambda: tree(10).fit(many.X, many.y), 3, 0)
    seconds, small = best_time(lambda: tree(10).fit(few.X, few.y))
    precisions = [
        split.precisions(fitted.predict_top_k(split.X_test, 5)[0])[0]
        for fitted, split in ((model, many), (small, few))
    ]
    race.against(
        "ten times the labels",
        1 / 3,
        "a tenth of them; P@1 {:.1f} and {:.1f}".format(*precisions),
        Timed(seconds, small),
        lambda *models: all(each.gap_ < 0.1 for each in models),
    )


@pytest.mark.parametrize("flags", ["", "--memory 256M"], ids=["in memory", "--memory 256M"])
def test_a_million_rows(race, flags, tmp_path):
    train, test, model = SCRATCH / "many-labels", SCRATCH / "many-labels-test", tmp_path / "model"
    if not test.exists():
        split = tree_workloads.generated(ROWS, LABELS)
        tree_workloads.write_svmlight(train, split.X, split.Y)
        tree_workloads.write_svmlight(test, split.X_test, split.Y_test)
    processes.train(test, "-o", model, *flags.split())  # compiles
    peak = race.ours(lambda: processes.train(train, "-o", model, *flags.split()), 1, 0)
    report = processes.report("evaluate", model, test, "-q")
    race.note(
        "fastlr train on a million rows (target 60 s and 4 GB in memory)",
        f"{race.seconds:.1f} s, {peak:.0f} MiB, P@1 {report['precision_at_1'] * 100:.1f}, "
        f"model {model.stat().st_size / 1e6:.0f} MB",
    )
    if flags:
        assert peak * 2**20 <= (256 << 20) + 400e6 + 2 * model.stat().st_size
