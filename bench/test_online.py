"""One pass: against Vowpal Wabbit and fastText, the default solver, and updates."""

import json

import numpy as np
import processes
import pytest
from test_large import as_vowpal_wabbit, shuffled_files
from test_tables import click_log
from test_text import FLOORS
from timing import SLOW_ROUNDS, best_time
from workloads import text_file, texts

ONLINE = "--solver", "online"
ONE_LABEL = [name for name, (metric, _) in FLOORS.items() if metric == "accuracy"]


def into_page_cache(path):
    with open(path, "rb") as file:
        while file.read(1 << 24):
            pass


def one_pass(race, path, model, most_bytes=np.inf):
    peak, cache = race.ours(
        lambda: processes.peak_and_cache(path, "-o", model, *ONLINE), SLOW_ROUNDS, 1
    )
    race.note("memory of one pass", f"{path.name}: peak {peak * 2**20 / 1e6:.0f} MB")
    assert cache < 1000 and peak * 2**20 <= most_bytes  # a warning counts as written


def race_vowpal_wabbit(race, measure, target, rows, flags, ours, held_out, folder):
    into_page_cache(rows)
    timed = best_time(lambda: processes.vowpal_wabbit(f"-d {rows} {flags} -f {folder}/vw"))
    theirs = processes.vowpal_wabbits_loss(folder / "vw", held_out)
    peer = f"Vowpal Wabbit's one pass; log loss {ours:.4f} against {theirs:.4f}"
    race.against(measure, target, peer, timed, lambda *results: ours <= theirs)


def accuracy(model, name):
    return processes.report("evaluate", model, text_file(name, "test"), "-q")["accuracy"]


@processes.needs_vowpal_wabbit
def test_a_click_log(race, tmp_path):
    (train, held), model = click_log(), tmp_path / "model"
    one_pass(race, train[0], model, 600e6)
    ours = processes.calibrated_loss(race, model, held[0])
    race_vowpal_wabbit(race, "click log in one pass", 6, train[1], "-b 24", ours, held[1], tmp_path)


@processes.needs_vowpal_wabbit
def test_a_file_in_its_format(race, tmp_path):
    (rows, held), model = map(as_vowpal_wabbit, shuffled_files()), tmp_path / "model"
    one_pass(race, rows, model)
    ours = processes.calibrated_loss(race, model, held)
    race_vowpal_wabbit(race, "a large file in one pass", 4, rows, "", ours, held, tmp_path)


@pytest.mark.parametrize("name", ONE_LABEL)
def test_accuracy(race, name, tmp_path):
    path, online, default = text_file(name, "train"), tmp_path / "online", tmp_path / "default"
    peak = race.ours(lambda: processes.train(path, "-o", online, *ONLINE), 1, 0)
    processes.train(path, "-o", default)
    ours, best = (
        processes.report("evaluate", online, text_file(name, "test"), "-q"),
        accuracy(default, name),
    )
    race.note(
        "one pass against the default (within 1.5 points)",
        f"{ours['accuracy']:.2%} against {best:.2%}, calibration error "
        f"{ours['calibration_error']:.3f}, {race.seconds:.1f} s, {peak:.0f} MiB, "
        f"model {online.stat().st_size / 1e6:.0f} MB",
    )
    assert ours["accuracy"] >= best - 0.015


@pytest.mark.parametrize("name", ["imdb", "20news", "banking77", "nsmc", "languages"])
def test_ten_updates(race, name, tmp_path):
    rows = [json.dumps({"text": a, "label": b}) + "\n" for a, b in zip(*texts(name), strict=True)]
    paths = [tmp_path / f"{k}.jsonl" for k in range(10)]
    lots = np.array_split(np.random.default_rng(0).permutation(len(rows)), len(paths))
    for path, lot in zip(paths, lots, strict=True):
        path.write_text("".join(rows[k] for k in lot))
    model, whole = tmp_path / "model", tmp_path / "whole"

    def in_turn():
        processes.train(paths[0], "-o", model, *ONLINE)
        for path in paths[1:]:
            processes.output(*processes.FASTLR, "update", "-q", model, path, "-o", model)

    race.ours(in_turn, 1, 0)
    processes.train(text_file(name, "train"), "-o", whole, *ONLINE)
    ours, best = accuracy(model, name), accuracy(whole, name)
    figures = f"{ours:.2%} against {best:.2%}, {race.seconds:.1f} s"
    race.note("ten updates against one pass (within 0.5 point)", figures)
    assert ours >= best - 0.005
