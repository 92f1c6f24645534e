"""Graded labels: how well they rank, and their time beside two classes on the same rows."""

import gzip
import json
import statistics

import posts
import processes
import pytest
from workloads import SCRATCH, text_file

MOST_TIME = 1.3  # times that of two classes
LEAST_SPEARMAN, MOST_ERROR = 0.738, 1.08


def paths(name):
    if name == posts.VOTES:
        text_file(posts.ADULT, "test")  # skips without the clone
        return [posts.votes(split, SCRATCH) for split in ("train", "test")]
    return [text_file(name, split) for split in ("train", "test")]


def as_two_classes(path):
    """The same file, with each label replaced by its side of the median."""
    opened = gzip.open if path.suffix == ".gz" else open
    if not (out := SCRATCH / f"halves-{path.parent.name}-{path.name}").exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        with opened(path, "rb") as lines:
            rows = list(map(json.loads, lines))
        median = statistics.median(row["label"] for row in rows)
        with opened(out, "wt", encoding="utf-8") as file:
            for row in rows:
                row["label"] = int(row["label"] > median)
                print(json.dumps(row, ensure_ascii=False), file=file)
    return out


@pytest.mark.parametrize("solver", ["auto", "online"])
@pytest.mark.parametrize("name", ["ratings", posts.VOTES])
def test_graded(race, name, solver, tmp_path):
    (train, test), model = paths(name), tmp_path / "model"
    flags, halves = ("--solver", solver, "--memory", "2G"), as_two_classes(train)
    race.ours(lambda: processes.train(train, "-o", model, *flags), 3, 1)
    report = processes.report("evaluate", model, test, "-q")
    error, spearman = report["mean_absolute_error"], report["spearman"]
    race.against(
        "graded labels",
        1 / MOST_TIME,
        f"two classes; Spearman {spearman:.3f}, mean absolute error {error:.4g} against "
        f"{report['baseline_error']:.4g} for the median",
        lambda: processes.train(halves, "-o", tmp_path / "other", *flags),
        lambda *_: error < report["baseline_error"],
    )
    if (name, solver) == ("ratings", "auto"):
        assert spearman >= LEAST_SPEARMAN and error <= MOST_ERROR
