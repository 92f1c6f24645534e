"""`predict` and `filter` from file to file, over shards and on a cluster; models within a size."""

import functools
import gzip
import itertools
import json
import math
import os
import shutil
import time

import fasttext_peer
import numpy as np
import processes
import pyarrow as pa
import pyarrow.json
import pytest
from posts import ADULT
from test_large import local_cluster
from test_text import fasttext_settings
from timing import best_time
from workloads import SCRATCH, text_file, texts

from fastlr.read.compression import zstandard

SCORED_BYTES, SHARDS = 500e6, 2000
FLAGS = {ADULT: ("--memory", "2G"), "imdb": (), "languages": ("--max-size", "2M")}
TARGETS = {ADULT: 1.8, "imdb": 4, "languages": 1.2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def model_of(name):
        model = tmp_path_factory.mktemp("model") / "model"
        processes.train(text_file(name, "train"), "-o", model, *FLAGS[name])
        return model

    return model_of


@pytest.fixture
def folder():
    (path := SCRATCH / "scoring").mkdir(parents=True, exist_ok=True)
    yield path
    shutil.rmtree(path)


def copies_of_the_test_split(name, size=SCORED_BYTES):
    """Its lines, and how many copies of them each core gets."""
    rows = ({"text": a, "label": b} for a, b in zip(*texts(name, "test"), strict=True))
    lines = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]
    return lines, math.ceil(size / sum(map(len, lines)) / os.cpu_count())


@functools.cache
def first_class(name):
    return min(texts(name, "test")[1])


def filtered(model, name, data, out, *flags):
    """Keep the rows of the first class. Returns the counts, and the peak memory in MiB."""
    if os.path.isdir(out):  # or nothing would be left to do; removing it would take time
        os.rename(out, f"{out.rstrip('/')}-{time.time_ns()}")
    arguments = "filter", model, data, "--class", first_class(name), "-o", out, *flags
    printed, peak, _ = processes.measured(*arguments, "--json")
    return json.loads(printed), peak


@pytest.mark.parametrize("command", ["predict", "filter"])
@pytest.mark.parametrize("name", TARGETS)
def test_file_to_file(race, name, command, trained, folder):
    """fastText has a share of the rows for each core, and writes nothing."""
    model, theirs, out = trained(name), folder / "fasttext.bin", folder / "out.jsonl"
    fasttext_peer.train(name, *fasttext_settings(name), theirs)
    lines, each = copies_of_the_test_split(name, SCORED_BYTES / (1 + 4 * (name == "languages")))
    (path := folder / "rows.jsonl").write_bytes(b"".join(lines) * each * os.cpu_count())
    (share := folder / "share").write_bytes(
        fasttext_peer.prepared(name, "test").read_bytes() * each
    )
    accuracy = processes.report("evaluate", model, text_file(name, "test"))["accuracy"]

    if command == "filter":
        counts, _ = race.ours(lambda: filtered(model, name, path, out), 3)
        assert counts["passed"] == out.read_bytes().count(b"\n") > 0
    else:
        race.ours(lambda: processes.output(*processes.FASTLR, command, model, path, "-o", out), 3)
        answers = pa.json.read_json(out)["label"].to_numpy().reshape(-1, len(lines))
        assert (answers == np.array(texts(name, "test")[1])).mean() == pytest.approx(accuracy)
        report = functools.partial(processes.report, "evaluate", model, path)
        race.note("evaluate on the same rows", f"{best_time(report).seconds:.2f} s")
    timed = best_time(lambda: fasttext_peer.accuracy(theirs, *[share] * os.cpu_count()))
    figures = f"{accuracy:.2%} in {model.stat().st_size / 1e6:.1f} MB"
    figures += f" against {timed.result:.2%} in {theirs.stat().st_size / 1e6:.0f} MB"
    race.against(
        f"{command} on {name}",
        TARGETS[name],
        f"fastText; {path.stat().st_size / 1e6:.0f} MB; {figures}",
        timed,
        lambda _, found: accuracy >= found - fasttext_peer.SAME_ACCURACY,
    )


def test_the_whole_job_from_python(race, trained, folder):
    model, theirs, out = trained(ADULT), folder / "fasttext.bin", folder / "out.jsonl"
    fasttext_peer.train(ADULT, *fasttext_settings(ADULT), theirs)
    lines, each = copies_of_the_test_split(ADULT)
    shares = [folder / f"{k}.jsonl" for k in range(os.cpu_count())]
    for share in shares:
        share.write_bytes(b"".join(lines) * each)

    def accuracy(path):
        answers = pa.json.read_json(path)["label"].to_numpy().reshape(-1, len(lines))
        return (answers == np.array(texts(ADULT, "test")[1])).mean()

    race.ours(lambda: processes.output(*processes.FASTLR, "predict", model, *shares, "-o", out), 3)
    race.against(
        "predict, against the whole job from Python",
        None,
        "fastText",
        lambda: fasttext_peer.predict_from_python(theirs, *shares),
        lambda *_: accuracy(out) >= accuracy(f"{shares[0]}.out") - fasttext_peer.SAME_ACCURACY,
    )


def every(step, line):
    return lambda k, own: line if k % step == step // 2 else own


# How a line is changed, the flags, and the most CPU time that this may take, in times the clean.
UNCLEAN = {
    "gzip to gzip": (None, (), 2),
    "a null text in 2,500": (every(2500, b'{"text": null}\n'), (), 1.3),
    "a column of floats": (lambda k, own: own[:-2] + b', "x": %r}\n' % (k / 7919), (), 1.3),
    "a bad row in 2,500": (every(2500, b'{"text": "cut\n'), ("--skip-bad-rows",), 1.3),
}


@pytest.mark.parametrize("case", UNCLEAN)
def test_against_a_clean_file(race, case, trained, folder):
    """From gzip to gzip, nearly all rows pass, which is the most work."""
    (change, flags, most), (lines, each) = UNCLEAN[case], copies_of_the_test_split(ADULT)
    (clean := folder / "clean.jsonl").write_bytes(b"".join(lines) * each)
    if change:
        command, other = ("predict", trained(ADULT)), folder / "other.jsonl"
        other.write_bytes(b"".join(itertools.starmap(change, enumerate(lines))) * each)
    else:
        command, other = ("filter", trained(ADULT), "--class", "safe"), folder / "other.jsonl.gz"
        other.write_bytes(gzip.compress(clean.read_bytes(), 6))

    def seconds(path, *flags):
        out = folder / f"out{path.suffix}"
        return min(processes.cpu_seconds(*command, path, "-qo", out, *flags) for _ in range(3))

    ours, plain = race.ours(lambda: seconds(other, *flags), 1, 0), seconds(clean)
    race.note(f"CPU time with {case}", f"{ours:.1f} against {plain:.1f} s", plain / ours, 1 / most)


def test_one_long_text(race, trained, folder):
    text = " ".join(texts(ADULT, "test")[0] * 2)[:58_000_000]
    (path := folder / "long.jsonl").write_text(
        json.dumps({"text": text}, ensure_ascii=False), "utf-8"
    )
    _, peak, _ = race.ours(lambda: processes.measured("predict", trained(ADULT), path, "-q"), 1)
    size = path.stat().st_size
    race.note("memory for one text", f"{peak * 2**20 / 1e6:.0f} MB for {size / 1e6:.0f} MB")
    assert peak * 2**20 < 200e6 + 10 * size


def write_shards(folder, count):
    lines, each = copies_of_the_test_split(ADULT)
    lines *= each * os.cpu_count()
    folder.mkdir()
    for k in range(count):
        own = lines[k * len(lines) // count : (k + 1) * len(lines) // count]
        (folder / f"{k:04}.jsonl.zst").write_bytes(zstandard().compress(b"".join(own)))
    return folder


def test_many_small_shards(race, trained, folder):
    run = functools.partial(filtered, trained(ADULT), ADULT, out=f"{folder}/out/")
    many, one = write_shards(folder / "many", SHARDS), write_shards(folder / "one", 1)
    _, peak = race.ours(lambda: run(many), 3)
    race.note("memory over shards (under 600 MB)", f"{peak * 2**20 / 1e6:.0f} MB")
    assert peak * 2**20 < 600e6
    race.against("2,000 shards", 1 / 1.3, "one file", lambda: run(one), lambda a, b: a[0] == b[0])


def test_two_workers(race, trained, folder):
    model, shards = trained(ADULT), write_shards(folder / "in", 16)
    for path in list(shards.iterdir()):
        for copy in range(3):
            os.link(path, shards / f"{copy}-{path.name}")

    def on(cluster):
        return filtered(model, ADULT, shards, f"{folder}/out/", "--scheduler", cluster)[0]

    with local_cluster(2) as two:
        race.ours(lambda: on(two.scheduler_address), 3, 0)
    with local_cluster(1) as one:
        race.against(
            "filter on two workers", 1.7, "one", lambda: on(one.scheduler_address), dict.__eq__
        )


@pytest.mark.parametrize("size", ["2M", "200K"])
@pytest.mark.parametrize("name", ["languages", "imdb", "20news", "banking77"])
def test_within_a_size(race, name, size, tmp_path):
    flags = "-o", (model := tmp_path / "model"), "--max-size", size
    race.ours(lambda: processes.train(text_file(name, "train"), *flags), 1, 0)
    accuracy = processes.report("evaluate", model, text_file(name, "test"), "-q")["accuracy"]
    budget = processes.report("info", model)["budget"]
    race.note(
        "within a size (languages in 2M: 96.9%)",
        f"{accuracy:.2%}; held out {budget['accuracy']:.2%} against "
        f"{budget['accuracy_without']:.2%}; {race.seconds:.1f} s",
    )
    assert model.stat().st_size <= budget["max_size"]
    assert accuracy >= 0.969 or (name, size) != ("languages", "2M")
