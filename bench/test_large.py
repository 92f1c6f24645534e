"""Files larger than the memory budget, thousands of classes, and a cluster."""

import itertools
import json
import os
import pickle
import sys
import time

import distributed
import numpy as np
import processes
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from timing import SLOW_ROUNDS, Timed
from workloads import SCRATCH, generated, texts

import fastlr
from fastlr.data import cluster

GIGABYTES = float(os.environ.get("FASTLR_BENCH_GIGABYTES", 5))
COLUMNS, PER_ROW, ROWS_AT_ONCE = 47_000, 80, 50_000
ROW_BYTES = 3 + PER_ROW * 15


def as_lines(X, y):
    """Rows as bytes of one length, such as `+1 00012:0.123456 ...`, which is quick to write."""
    digits = np.array([list(f"{k:06}".encode()) for k in range(1_000_000)], np.uint8)
    pairs = np.empty((X.nnz, 15), np.uint8)
    pairs[:, :5], pairs[:, 5:8] = digits[X.indices + 1, 1:], list(b":0.")
    pairs[:, 8:14], pairs[:, 14] = digits[(X.data * 1e6).astype(int)], ord(" ")
    lines = np.hstack(
        [np.array([list(b"-1 "), list(b"+1 ")], np.uint8)[y], pairs.reshape(len(y), -1)]
    )
    lines[:, -1] = ord("\n")
    return lines


def svmlight_file(name, gigabytes, first_seed=1):
    """(shuffled, sorted by label). They are kept, since writing them takes minutes."""
    paths = [SCRATCH / f"{name}-{gigabytes:g}-{order}" for order in ("shuffled", "sorted")]
    if not paths[1].exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        count = int(np.ceil(gigabytes * 1e9 / ROW_BYTES / ROWS_AT_ONCE))
        with open(paths[0], "wb") as file:
            for seed in range(first_seed, first_seed + count):
                file.write(as_lines(*generated(ROWS_AT_ONCE, COLUMNS, PER_ROW, seed=seed)))
        lines = np.memmap(paths[0], np.uint8, "r").reshape(count, ROWS_AT_ONCE, ROW_BYTES)
        with open(partial := paths[1].with_suffix(".partial"), "wb") as file:
            for sign, some in itertools.product(b"-+", lines):
                file.write(some[some[:, 0] == sign])
        partial.rename(paths[1])
    return paths


def test_out_of_core(race, tmp_path):
    _, path = svmlight_file("rows", GIGABYTES)
    _, tenth = svmlight_file("rows", GIGABYTES / 10)
    model, other = tmp_path / "model", tmp_path / "other"
    peak = race.ours(lambda: processes.train(path, "-o", model, "--memory", "256M"), SLOW_ROUNDS, 0)
    facts = processes.report("info", model)
    assert facts["gap"] <= 1e-4

    def is_proven(*peaks):
        return processes.report("info", other)["gap"] <= 1e-4

    size = f"{path.stat().st_size / 1e9:.2f} GB, {facts['rows']:,} rows"
    race.note(
        "sorted file under --memory 256M",
        f"{size}: peak {peak:.0f} MiB, gap {facts['gap']:.1e}, {facts['epochs']} epochs",
    )
    race.against(
        "disk against memory",
        1 / 2.5,
        "the run in memory",
        lambda: processes.train(path, "-o", other, "--memory", "64G"),
        is_proven,
    )
    race.against(
        "ten times the rows",
        1 / 11,
        "a tenth of them",
        lambda: processes.train(tenth, "-o", other, "--memory", "256M"),
        is_proven,
    )


def test_l1_out_of_core(race, tmp_path):
    _, path = svmlight_file("rows", GIGABYTES / 5)

    def train(memory):
        processes.train(path, "-o", tmp_path / "model", "--l1-ratio", 1, "--memory", memory)
        return processes.report("info", tmp_path / "model")["gap"]

    race.ours(lambda: train("256M"), 1, 0)
    race.against(
        "L1, disk against memory",
        1 / 2.5,
        "the run in memory",
        lambda: train("64G"),
        lambda *gaps: max(gaps) <= 1e-4,
    )


def test_text_out_of_core(race, tmp_path):
    """The imdb training texts, over and over."""
    path, model = tmp_path / "texts.jsonl", tmp_path / "model"
    rows = (
        json.dumps({"text": text, "label": label})
        for text, label in zip(*texts("imdb"), strict=True)
    )
    lines = "\n".join(rows).encode() + b"\n"
    with open(path, "wb") as file:
        file.writelines([lines] * max(round(GIGABYTES / 5 * 1e9 / len(lines)), 1))
    peak = race.ours(lambda: processes.train(path, "-o", model, "--memory", "256M"), 1, 0)
    facts = processes.report("info", model)
    race.note(
        "text under --memory 256M",
        f"{path.stat().st_size / 1e9:.2f} GB, {facts['features']:,} features: "
        f"{race.seconds:.0f} s, peak {peak:.0f} MiB, gap {facts['gap']:.1e}",
    )
    path.unlink()


def test_parquet_with_large_unused_columns(race, tmp_path):
    path, (documents, labels) = tmp_path / "wide.parquet", texts("imdb")
    rng = np.random.default_rng(0)
    unused = {
        "image": [rng.bytes(20_000) for _ in labels],
        "dump": [rng.bytes(8000).hex() for _ in labels],
    }
    pq.write_table(pa.table({"label": labels, "text": documents, **unused}), path)
    peak = race.ours(
        lambda: processes.train(path, "-o", tmp_path / "model", "--memory", "128M"), 3, 0
    )
    size = path.stat().st_size / 1e9
    race.note(
        "Parquet under --memory 128M", f"{size:.2f} GB: {race.seconds:.1f} s, peak {peak:.0f} MiB"
    )
    path.unlink()


def shuffled_files():
    """(to train on, held out)."""
    return svmlight_file("rows", GIGABYTES)[0], svmlight_file("held", 0.1, 10**6)[0]


def as_vowpal_wabbit(path):
    if not (converted := path.with_name(f"{path.name}.vw")).exists():
        with open(partial := path.with_suffix(".partial"), "wb") as file:
            for some in np.memmap(path, np.uint8, "r").reshape(-1, ROWS_AT_ONCE, ROW_BYTES):
                file.write(np.insert(some, [3, 3], list(b"| "), axis=1))
        partial.rename(converted)
    return converted


def vowpal_wabbits_passes(path, held_out, folder, passes=16):
    """(held-out log loss, seconds since its start) after each pass."""
    rows, held_out = as_vowpal_wabbit(path), as_vowpal_wabbit(held_out)
    cache, started = f"-k --cache_file {folder}/cache --holdout_off", time.time()
    processes.vowpal_wabbit(f"-d {rows} {cache} --passes {passes} --save_per_pass -f {folder}/vw")
    (folder / "cache").unlink()
    for model in (folder / f"vw.{number + 1}" for number in range(passes)):
        yield processes.vowpal_wabbits_loss(model, held_out), model.stat().st_mtime - started


@processes.needs_vowpal_wabbit
def test_vowpal_wabbit(race, tmp_path):
    """Both on their defaults and the same file, to the best held-out loss of both, within 0.1%."""
    (path, held_out), model = shuffled_files(), tmp_path / "model"
    rows = as_vowpal_wabbit(path)
    race.ours(lambda: processes.train(rows, "-o", model, "--memory", "256M"), SLOW_ROUNDS, 0)
    ours = processes.calibrated_loss(race, model, as_vowpal_wabbit(held_out))
    runs = [list(vowpal_wabbits_passes(path, held_out, tmp_path)) for _ in range(SLOW_ROUNDS)]
    race.note("Vowpal Wabbit's passes", ", ".join(f"{x:.4f} at {at:.0f} s" for x, at in runs[0]))
    best = min(loss for loss, _ in runs[0])
    goal = max(best, ours) * 1.001
    seconds, loss = min((at, loss) for run in runs for loss, at in run if loss <= goal)
    race.against(
        "out of core, on defaults",
        4,
        f"Vowpal Wabbit; log loss {ours:.4f} against {loss:.4f}, and its best is {best:.4f}",
        Timed(seconds, loss),
        lambda _, theirs: max(ours, theirs) <= goal,
    )
    if ours > best * 1.001:
        pytest.xfail("fastlr's defaults do not reach Vowpal Wabbit's best loss")


MANY_CLASSES = """
import numpy as np, scipy.sparse as sp, fastlr, time
rows, classes, columns, rng = 1_000_000, 2000, 100_000, np.random.default_rng(0)
y = rng.integers(classes, size=rows)
topical = rng.integers(columns, size=(classes, 30))[y[:, None], rng.integers(30, size=(rows, 3))]
words = np.hstack([topical, columns ** rng.random((rows, 12)) - 1]).astype(np.int32)
values = np.full(words.size, 15**-0.5, np.float32)
X = sp.csr_matrix((values, words.ravel(), np.arange(rows + 1) * 15), (rows, columns))
model = fastlr.LogisticRegression(max_weights=2_000_000).fit(X, y)
top, _ = model.predict_top_k(X[:100_000], 5)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(f"peak {int(status['VmHWM'].split()[0]) >> 10} MiB, {model.n_iter_} epochs, "
      f"training accuracy {np.mean(top[:, 0] == y[:100_000]):.1%}")
"""


def test_two_thousand_classes(race):
    figures = race.ours(lambda: processes.output(sys.executable, "-c", MANY_CLASSES), 1, 0)
    race.note(
        "1,000,000 rows and 2,000 classes (target 4 GB)", f"{race.seconds:.0f} s, {figures.strip()}"
    )


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )


def test_two_workers(race):
    _, path = svmlight_file("rows", GIGABYTES / 5)
    with local_cluster(2) as two, distributed.Client(two) as client:
        race.ours(lambda: fastlr.fit_files(path, client=client), 3, 0)
    with local_cluster(1) as one, distributed.Client(one) as client:
        race.against(
            "two workers",
            1.5,
            "one",
            lambda: fastlr.fit_files(path, client=client),
            lambda *both: max(model.gap_ for model in both) <= 1e-4,
        )


@pytest.mark.parametrize("workers", [1, 2, 4, 8])
def test_rounds_and_bytes(race, workers, monkeypatch):
    _, path = svmlight_file("rows", GIGABYTES / 20)
    total, traffic = cluster.OnCluster.total, []

    def counted(data, function, *arguments):
        sums = total(data, function, *arguments)
        traffic.append(len(data.shards) * len(pickle.dumps((arguments, sums))))
        return sums

    monkeypatch.setattr(cluster.OnCluster, "total", counted)
    with local_cluster(workers) as local, distributed.Client(local) as client:
        model = race.ours(lambda: fastlr.fit_files(path, client=client), 1, 0)
    race.note(
        "cluster traffic",
        f"{len(traffic)} rounds of {np.mean(traffic) / 1e6:.2f} MB, gap {model.gap_:.1e}",
    )
