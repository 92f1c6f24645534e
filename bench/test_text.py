"""`fastlr train` on raw text with no options: accuracy, time, memory and size."""

import importlib.util
import os
import random
import re
import sys

import processes
import pytest
from sklearn.pipeline import make_pipeline
from workloads import DATA, has_texts, texts

import fastlr
from fastlr.features import ClassFrequencies

TARGETS = {
    "imdb": ("accuracy", 91.3),
    "20news": ("accuracy", 85.2),
    "banking77": ("accuracy", 91.0),
    "sst2": ("accuracy", 82.0),
    "trec6": ("accuracy", 89.0),
    "zh_shopping": ("accuracy", 93.0),
    "nsmc": ("accuracy", 90.2),
    "reddit100": ("accuracy", 79.8),
    "reuters": ("micro_f1", 86.3),
    "cooking": ("precision_at_1", 65.0),
}
FASTTEXT_DIMENSIONS = {"imdb": 20, "reddit100": 50}
FASTTEXT = """
import fasttext, sys
_, path, dimensions, threads = sys.argv
settings = dict(epoch=25, wordNgrams=2, lr=0.5, dim=int(dimensions), thread=int(threads), verbose=0)
fasttext.train_supervised(path, **settings).save_model(path + ".bin")
"""


def split(name, which):
    if not has_texts(name):
        pytest.skip(f"{name} is not under FASTLR_DATA")
    return DATA / "text" / name / f"{which}.jsonl.gz"


def race_fasttext(race, name, path):
    """Lower-casing, tokenising and shuffling its input is not counted against it."""
    tokens = re.compile(r"\w+|[^\w\s]").findall
    rows = [
        f"__label__{label} {' '.join(tokens(text.lower()))}\n"
        for text, label in zip(*texts(name), strict=True)
    ]
    random.Random(0).shuffle(rows)
    path.write_text("".join(rows), "utf-8", "replace")
    command = sys.executable, "-c", FASTTEXT, path, FASTTEXT_DIMENSIONS[name], os.cpu_count()
    # Without the variable, this build reads memory that it never set and aborts on a NaN.
    race.against(
        "fastlr train on text",
        3,
        "fastText",
        lambda: processes.output(*command, MALLOC_PERTURB_="255"),
    )


@pytest.mark.parametrize("name", TARGETS)
def test_no_options(race, name, tmp_path):
    model, (metric, target) = tmp_path / "model", TARGETS[name]
    rounds = 3 if name in FASTTEXT_DIMENSIONS else 1
    peak = race.ours(
        lambda: processes.train(split(name, "train"), "-o", model), rounds, warmup_rounds=0
    )
    report = processes.report("evaluate", model, split(name, "test"), "-q")
    race.note(
        "text with no options",
        f"{metric} {report[metric] * 100:.2f} (target {target}), calibration error "
        f"{report['calibration_error']:.3f}, {race.seconds:.1f} s, {peak:.0f} MiB, "
        f"model {model.stat().st_size / 1e6:.1f} MB",
    )
    if name in FASTTEXT_DIMENSIONS:
        if importlib.util.find_spec("fasttext") is None:
            pytest.skip("fasttext is not installed")
        race_fasttext(race, name, tmp_path / "fasttext")


@pytest.mark.parametrize("name", ["imdb", "banking77"])
def test_one_short_text(race, name, tmp_path):
    processes.train(split(name, "train"), "-o", tmp_path / "model")
    model = fastlr.load(tmp_path / "model")
    short = [[text[:100]] for text in texts(name, "test")[0][:1000]]
    race.ours(lambda: [model.predict(one) for one in short])
    race.note("one short text (target 200 µs)", f"{race.seconds / len(short) * 1e6:.0f} µs")


def test_class_frequencies_on_tweets(race):
    """The emoticons that gave these labels are still in the text; see docs/benchmarks.md."""
    split("twitter_samples", "train")
    train, test = texts("twitter_samples"), texts("twitter_samples", "test")
    cleaning = {"drop_handles": True, "drop_urls": True, "stop_words": "english", "stem": "english"}
    pipeline = make_pipeline(ClassFrequencies(**cleaning), fastlr.LogisticRegression())
    race.ours(lambda: pipeline.fit(*train), rounds=1)
    whole = fastlr.TextClassifier().fit(*train).score(*test)
    race.note(
        "twitter_samples",
        f"two class frequencies {pipeline.score(*test):.1%}; TextClassifier {whole:.1%}",
    )
