"""Tables with no tuning: two real tables, and a generated click log."""

import functools
import os
import time

import numpy as np
import processes
import pyarrow as pa
import pyarrow.compute as pc
import table_peer
import tuning
from pyarrow import csv
from sklearn.metrics import roc_auc_score
from timing import Timed, best_time
from workloads import SCRATCH

from fastlr import TableClassifier

CLICKS = int(os.environ.get("FASTLR_BENCH_CLICKS", 10_000_000))
NUMBERS, CATEGORIES, AT_ONCE = 13, 26, 250_000


def test_posts(race):
    train, test = table_peer.posts()
    ours = race.ours(lambda: TableClassifier().fit(*train), rounds=3).score(*test)
    assert ours >= 0.785
    measures = ("a table of texts and more", 5), ("the same, against a peer of single words", None)
    for (measure, target), setting in zip(measures, tuning.settings(table_peer.NAME), strict=True):
        timed = best_time(functools.partial(table_peer.run, *setting))
        peer = f"scikit-learn, {setting}; accuracy {ours:.2%} against {timed.result:.2%}"
        race.against(measure, target, peer, timed, lambda _, theirs: ours >= theirs)


def test_access(race):
    train, (X, y) = table_peer.table("access", "ACTION")
    model = race.ours(lambda: TableClassifier().fit(*train), rounds=3)
    area = roc_auc_score(y, model.decision_function(X))
    race.note("a table with no text (floor 0.865)", f"ROC AUC {area:.4f}, {race.seconds:.1f} s")
    assert area >= 0.865


def clicks(seed):
    """Long-tailed counts with gaps, and Zipf categories of 10 to a million values, in hex. A hidden
    model has a curve for each count and a weight for each value."""
    hidden, rng = np.random.default_rng(0), np.random.default_rng(seed)
    columns, scores = {}, np.full(AT_ONCE, -1.5)
    for k in range(NUMBERS):
        counts = rng.lognormal(hidden.uniform(0, 5), 1.5, AT_ONCE).astype(np.int64)
        is_empty = rng.random(AT_ONCE) < hidden.uniform(0, 0.4)
        curve = hidden.normal(0, 0.4) * np.sin(np.log1p(counts) * hidden.uniform(0.3, 1))
        columns[f"I{k + 1}"], scores = pa.array(counts, mask=is_empty), scores + curve * ~is_empty
    for k, size in enumerate(np.geomspace(10, 1e6, CATEGORIES).astype(int)):
        ranks = (size ** rng.random(AT_ONCE)).astype(np.int64)
        distinct, places = np.unique(ranks, return_inverse=True)
        words = [f"{(rank * 2654435761 + k) % 2**32:08x}" for rank in distinct.tolist()]
        columns[f"C{k + 1}"] = pa.array(words).take(places)
        scores += hidden.normal(0, 0.25, size + 1)[ranks]
    return pa.table({"label": (scores > rng.logistic(size=AT_ONCE)).astype(int), **columns})


def as_vowpal_wabbit(rows):
    """As its users prepare such logs: each count's logarithm is a value, and also a category."""
    fields = [pa.array(np.where(rows["label"], "1 |i", "-1 |i"))]
    for name in rows.column_names[1 : NUMBERS + 1]:
        logs = pc.log1p(rows[name].cast(pa.float64()))
        value, level = (
            pc.round(logs, 2).cast("string"),
            pc.floor(pc.multiply(logs, 2)).cast("string"),
        )
        fields.append(pc.binary_join_element_wise(f"{name}:", value, f" {name}_", level, ""))
    fields.append("|c")
    fields += [
        pc.binary_join_element_wise(x, rows[x], "_") for x in rows.column_names[-CATEGORIES:]
    ]
    lines = pc.binary_join_element_wise(*fields, " ", null_handling="skip")
    return "\n".join([*lines.to_pylist(), ""]).encode()


def click_files(name, seeds):
    """As CSV, and for Vowpal Wabbit."""
    paths = [SCRATCH / f"clicks-{name}.{suffix}" for suffix in ("csv", "vw")]
    if not paths[1].exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        partial = paths[1].with_suffix(".partial")
        with open(paths[0], "wb") as plain, open(partial, "wb") as other:
            for seed in seeds:
                options = csv.WriteOptions(include_header=seed == seeds[0], quoting_style="none")
                csv.write_csv(rows := clicks(seed), plain, options)
                other.write(as_vowpal_wabbit(rows))
        partial.rename(paths[1])
    return paths


def click_log():
    """(to train on, held out), each in both formats."""
    return click_files(CLICKS, range(2, 2 + CLICKS // AT_ONCE)), click_files("held", [1])


@processes.needs_vowpal_wabbit
def test_a_click_log(race, tmp_path, passes=3):
    train, held = click_log()
    model = tmp_path / "model"
    flags = "-o", model, "--memory", "1G"
    peak, cache = race.ours(lambda: processes.peak_and_cache(train[0], *flags), 1, 1)
    ours = processes.calibrated_loss(race, model, held[0])

    started, results = time.time(), []
    saving = f"--cache_file {tmp_path}/cache --holdout_off --save_per_pass -f {tmp_path}/vw"
    processes.vowpal_wabbit(f"-d {train[1]} -b 24 --passes {passes} {saving}")
    (tmp_path / "cache").unlink()
    for saved in (tmp_path / f"vw.{number + 1}" for number in range(passes)):
        loss = processes.vowpal_wabbits_loss(saved, held[1])
        results.append((loss, saved.stat().st_mtime - started))
    best = min(results)[0]
    seconds = min(at for loss, at in results if loss <= best * 1.001)
    race.note("Vowpal Wabbit's passes", ", ".join(f"{x:.4f} at {at:.0f} s" for x, at in results))
    race.note(
        "click log",
        f"peak {peak:.0f} MiB, cache {cache / 1e9:.2f} GB, "
        f"model {model.stat().st_size / 1e6:.0f} MB",
    )
    assert cache <= 250 * CLICKS and processes.report("info", model)["gap"] <= 1e-4
    assert peak * 2**20 <= 2**30 + 400e6 + model.stat().st_size
    peer = f"Vowpal Wabbit; log loss {ours:.4f} against {best:.4f}"
    race.against("click log", 2.5, peer, Timed(seconds, best), lambda *both: ours <= best * 1.001)
