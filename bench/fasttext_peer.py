"""fastText as a peer. Lower-casing, tokenising and shuffling its input is not timed."""

import json
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import posts
import processes
from timing import Timed
from workloads import SCRATCH, texts

SETTINGS = {
    "imdb": {"dim": 20, "wordNgrams": 2},
    "reddit100": {"dim": 50, "wordNgrams": 2},
    "languages": {"dim": 16, "minn": 2, "maxn": 4},
    **{name: {"dim": 10, "wordNgrams": 2} for name in posts.SETS},
}
SAME_ACCURACY = 0.002

# The rates and the epochs to try; and a rate with epochs that are ample.
_SEARCH, _LARGE_SEARCH = (
    ((0.5, 1.0), (5, 10, 15), (0.5, 25)),
    ((0.1, 0.25, 0.5), (1, 2, 3), (0.1, 5)),
)
_TRAIN = """
import fasttext, json, sys
_, path, model, settings = sys.argv
fasttext.train_supervised(path, verbose=0, **json.loads(settings)).save_model(model)
"""
_SCORE = "import fasttext, sys; print(fasttext.load_model(sys.argv[1]).test(sys.argv[2])[1])"
_LOSS = """
import fasttext, math, sys
model, rows = fasttext.load_model(sys.argv[1]), [x[:-1].partition(" ") for x in open(sys.argv[2])]
found = zip(rows, *model.predict([row[2] for row in rows], k=-1))
print(-sum(math.log(p[labels.index(row[0])]) for row, labels, p in found) / len(rows))
"""
# As corpus tools call it. The text must be normalised as it was in training.
_WHOLE_JOB = r"""
import fasttext, json, re, sys
model, tokens = fasttext.load_model(sys.argv[1]), re.compile(r"\w+|[^\w\s]").findall
with open(sys.argv[2], "rb") as rows, open(sys.argv[2] + ".out", "w") as out:
    while lines := rows.readlines(1 << 20):
        texts = [" ".join(tokens(json.loads(line)["text"].lower())) for line in lines]
        for (label,), (p,) in zip(*model.predict(texts)):
            print(json.dumps({"label": label[9:], "probability": float(p)}), file=out)
"""


def prepared(name, split):
    if not (path := SCRATCH / f"{name}.{split}.fasttext").exists():
        tokens = re.compile(r"\w+|[^\w\s]").findall
        rows = [
            f"__label__{label} {' '.join(tokens(text.lower()))}\n"
            for text, label in zip(*texts(name, split), strict=True)
        ]
        random.Random(0).shuffle(rows)
        SCRATCH.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(".partial")).write_text("".join(rows), "utf-8", "replace")
        partial.rename(path)
    return path


def train(name, rate, epochs, model):
    """Timed (whether its memory had to be cleared)."""
    settings = {**SETTINGS[name], "lr": rate, "epoch": epochs, "thread": os.cpu_count()}
    arguments = prepared(name, "train"), model, json.dumps(settings)
    # With few threads this build reads memory that it never set, and may abort on a NaN. Only
    # then does it run with all new memory cleared, which can slow it.
    for environment in {}, {"MALLOC_PERTURB_": "255"}:
        started = time.perf_counter()
        try:
            processes.output(sys.executable, "-c", _TRAIN, *arguments, **environment)
            break
        except subprocess.CalledProcessError:
            if environment:
                raise
    return Timed(time.perf_counter() - started, bool(environment))


def accuracy(model, *paths):
    """On prepared files of about one size, with a process for each."""

    def score(path):
        return float(processes.output(sys.executable, "-c", _SCORE, model, path))

    with ThreadPoolExecutor(len(paths)) as pool:
        return sum(pool.map(score, paths)) / len(paths)


def predict_from_python(model, *paths):
    """From JSON Lines to PATH.out, with a process for each file."""
    with ThreadPoolExecutor(len(paths)) as pool:
        list(
            pool.map(lambda x: processes.output(sys.executable, "-c", _WHOLE_JOB, model, x), paths)
        )


def log_loss(model, path):
    return float(processes.output(sys.executable, "-c", _LOSS, model, path))


def run(name, rate, epochs):
    """Timed (accuracy on the test split, whether its memory had to be cleared)."""
    seconds, cleared = train(name, rate, epochs, model := SCRATCH / "fasttext.bin")
    found = accuracy(model, prepared(name, "test"))
    model.unlink()
    return Timed(seconds, (found, cleared))


def tune(name):
    """(rate, epochs): the fewest epochs that come within 0.2 point of its best accuracy."""
    accuracies, (rates, epochs, usual) = {}, _LARGE_SEARCH if name in posts.SETS else _SEARCH

    def tried(rate, epochs):
        seconds, (accuracies[rate, epochs], cleared) = run(name, rate, epochs)
        print(f"  {epochs} epochs at {rate}: {accuracies[rate, epochs]}, {seconds=}, {cleared=}")
        return accuracies[rate, epochs]

    rate = max(rates, key=lambda rate: tried(rate, epochs[0]))
    for more in epochs[1:]:
        tried(rate, more)
    tried(*usual)
    enough = max(accuracies.values()) - SAME_ACCURACY
    good = (setting for setting, found in accuracies.items() if found >= enough)
    return min(good, key=lambda setting: (setting[1], -accuracies[setting]))
