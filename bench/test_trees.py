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

# C, and the floors of precision at 1 for the matrix and for the raw text
SETS = {"wordnet": (300, 63.5, 63.5), "reddit2500": (10, 30.7, 31.5)}
CASES = [case(name, quick=False) for name in SETS]
PEERS = {
    "omikuji": ("Omikuji", sys.executable, 8),
    "pecos": ("PECOS", os.environ.get("FASTLR_PECOS_PYTHON", sys.executable), 5),
}
ROWS, LABELS = 1_000_000, 100_000


@functools.cache
def peer_run(peer, name):
    python, script = PEERS[peer][1], Path(__file__).with_name("tree_peers.py")
    if not Path(python).exists() or subprocess.run([python, "-c", f"import {peer}"]).returncode:
        pytest.skip(f"{PEERS[peer][0]} is not installed")
    folder, runs = tree_workloads.folder(name), []

    def run():
        runs.append(json.loads(processes.output(python, script, peer, folder).splitlines()[-1]))
        return Timed(runs[-1]["seconds"], runs)

    return best_time(run).seconds, runs


def described(peer, name):
    """Its clusters differ from run to run, so its precision is the mean of them."""
    runs, split = peer_run(peer, name)[1], tree_workloads.real(name)
    precisions = np.mean([split.precisions(run["top"]) for run in runs], axis=0)
    return f"{PEERS[peer][0]}, {in_words(precisions)}, {runs[-1]['bytes'] / 1e6:.0f} MB"


def in_words(precisions):
    return "P@1, 3, 5 " + ", ".join(f"{each:.1f}" for each in precisions)


def tree(C, **options):
    return fastlr.LogisticRegression(C=C, multi_class="tree", tol=1e-2, **options)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("name", CASES)
def test_fit(race, name, peer, tmp_path):
    split, (C, floor, _) = tree_workloads.real(name), SETS[name]
    model = race.ours(lambda: tree(C).fit(split.X, split.y))
    model.save(tmp_path / "model")
    ours = split.precisions(model.predict_top_k(split.X_test, 5)[0])
    size = (tmp_path / "model").stat().st_size / 1e6
    race.note("a tree on a matrix", f"{in_words(ours)}, {size:.0f} MB, gap {model.gap_:.3f}")
    race.against(
        f"fitting a tree against {PEERS[peer][0]}",
        PEERS[peer][2],
        described(peer, name),
        Timed(*peer_run(peer, name)),
        lambda *results: ours[0] >= floor,
    )


@pytest.mark.parametrize("name", CASES)
def test_top_five(race, name):
    split, (C, floor, _) = tree_workloads.real(name), SETS[name]
    model, X = tree(C).fit(split.X, split.y).set_params(n_jobs=1), split.X_test
    race.ours(lambda: model.predict_top_k(X, 5)[0])
    singles = list(X[:1000])
    alone = best_time(lambda: [model.predict_top_k(row, 5) for row in singles])[0] / len(singles)
    theirs = min(run["predicting_seconds"] for run in peer_run("pecos", name)[1])
    ours, peer = (f"{seconds / X.shape[0] * 1e6:.0f} µs" for seconds in (race.seconds, theirs))
    race.against(
        "top five on one core",
        3,
        f"PECOS; {ours} a row against {peer}, and {alone * 1e6:.0f} µs for one alone",
        Timed(theirs, None),
        lambda top, _: split.precisions(top)[0] >= floor,
    )


@pytest.mark.parametrize("name", CASES)
def test_no_options(race, name, tmp_path):
    model, floor = tmp_path / "model", SETS[name][2]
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
    race.against(
        "fastlr train on text, many labels",
        1.5,
        "Omikuji's training alone",
        Timed(*peer_run("omikuji", name)),
        lambda *results: ours[0] >= floor,
    )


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
