"""fastText as a peer. Lower-casing, tokenising and shuffling its input is not timed."""

import functools
import os
import random
import re
import subprocess
import sys
import time

import processes
from timing import Timed
from workloads import SCRATCH, texts

DIMENSIONS = {"imdb": 20, "reddit100": 50}
SAME_ACCURACY = 0.002

_RATES, _EPOCHS = (0.5, 1.0), (5, 10, 15)
_USUAL = 0.5, 25  # a rate and epochs that are ample
_TRAIN = """
import fasttext, sys
_, path, model, dimensions, rate, epochs, threads = sys.argv
fasttext.train_supervised(
    path, wordNgrams=2, dim=int(dimensions), lr=float(rate), epoch=int(epochs),
    thread=int(threads), verbose=0,
).save_model(model)
"""
_SCORE = "import fasttext, sys; print(fasttext.load_model(sys.argv[1]).test(sys.argv[2])[1])"


@functools.cache
def _prepared(name, split):
    tokens = re.compile(r"\w+|[^\w\s]").findall
    rows = [
        f"__label__{label} {' '.join(tokens(text.lower()))}\n"
        for text, label in zip(*texts(name, split), strict=True)
    ]
    random.Random(0).shuffle(rows)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    (path := SCRATCH / f"{name}.{split}.fasttext").write_text("".join(rows), "utf-8", "replace")
    return path


def run(name, rate, epochs):
    """Timed (accuracy on the test split, whether its memory had to be cleared)."""
    model = SCRATCH / "fasttext.bin"
    arguments = _prepared(name, "train"), model, DIMENSIONS[name], rate, epochs, os.cpu_count()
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
    seconds = time.perf_counter() - started
    accuracy = processes.output(sys.executable, "-c", _SCORE, model, _prepared(name, "test"))
    model.unlink()
    return Timed(seconds, (float(accuracy), bool(environment)))


def tune(name):
    """(rate, epochs): the fewest epochs that come within 0.2 point of its best accuracy."""
    accuracies = {}

    def accuracy(rate, epochs):
        seconds, (accuracies[rate, epochs], cleared) = run(name, rate, epochs)
        print(f"  {epochs} epochs at {rate}: {accuracies[rate, epochs]}, {seconds=}, {cleared=}")
        return accuracies[rate, epochs]

    rate = max(_RATES, key=lambda rate: accuracy(rate, _EPOCHS[0]))
    for epochs in _EPOCHS[1:]:
        accuracy(rate, epochs)
    accuracy(*_USUAL)
    enough = max(accuracies.values()) - SAME_ACCURACY
    good = (setting for setting, accuracy in accuracies.items() if accuracy >= enough)
    return min(good, key=lambda setting: (setting[1], -accuracies[setting]))
