"""The command on raw text with no options: accuracy, time, memory and size."""

import importlib.util

import fasttext_peer
import processes
import pytest
import tuning
from sklearn.pipeline import make_pipeline
from timing import SLOW_ROUNDS, best_time
from workloads import LARGE_ROWS, LARGE_TEXT, case, large_text, text_file, texts

import fastlr
from fastlr.features import ClassFrequencies

FLOORS = {
    "imdb": ("accuracy", 91.3),
    "20news": ("accuracy", 85.2),
    "banking77": ("accuracy", 91.0),
    "sst2": ("accuracy", 82.0),
    "trec6": ("accuracy", 89.0),
    "zh_shopping": ("accuracy", 93.0),
    "nsmc": ("accuracy", 90.2),
    "reddit100": ("accuracy", 79.8),
    "languages": ("accuracy", 97.2),
    "reuters": ("micro_f1", 86.3),
    "cooking": ("precision_at_1", 65.0),
}


TARGETS = {"imdb": 3, "reddit100": 5, "languages": 1.5, LARGE_TEXT: 3}  # times fastText's speed
LARGE_LOSS = 0.6360  # with character 2-5-grams, which are left out for their cost


def fasttext_settings(name):
    if importlib.util.find_spec("fasttext") is None:
        pytest.skip("fasttext is not installed")
    return tuning.settings(name)


def race_fasttext(race, name, accuracy):
    rate, epochs = fasttext_settings(name)
    timed = best_time(lambda: fasttext_peer.run(name, rate, epochs))
    theirs, cleared = timed.result
    peer = f"fastText, {epochs} epochs at {rate}{', memory cleared' * cleared}"
    peer += f"; accuracy {accuracy:.2%} against {theirs:.2%}"
    equal = accuracy >= theirs - fasttext_peer.SAME_ACCURACY
    race.against(f"fastlr train on {name}", TARGETS[name], peer, timed, lambda *results: equal)


@pytest.mark.parametrize("name", [case(name, quick=name == "imdb") for name in FLOORS])
def test_no_options(race, name, tmp_path):
    model, (metric, floor) = tmp_path / "model", FLOORS[name]
    raced = name in fasttext_peer.SETTINGS
    peak = race.ours(
        lambda: processes.train(text_file(name, "train"), "-o", model), 3 if raced else 1, 0
    )
    report = processes.report("evaluate", model, text_file(name, "test"), "-q")
    race.note(
        "text with no options",
        f"{metric} {report[metric] * 100:.2f} (floor {floor}), calibration error "
        f"{report['calibration_error']:.3f}, {race.seconds:.1f} s, {peak:.0f} MiB, "
        f"model {model.stat().st_size / 1e6:.1f} MB",
    )
    assert report[metric] * 100 >= floor
    assert report["calibration_error"] < 0.03
    if raced:
        race_fasttext(race, name, report[metric])


def test_large_text(race, tmp_path):
    path, model = text_file(LARGE_TEXT, "train"), tmp_path / "model"
    flags = "-o", model, "--memory", "2G"
    peak, cache = race.ours(lambda: processes.peak_and_cache(path, *flags), SLOW_ROUNDS, 0)
    report = processes.report("evaluate", model, text_file(LARGE_TEXT, "test"), "-q")
    race.note(
        "large text",
        f"log loss {report['log_loss']:.4f} (at most {1.02 * LARGE_LOSS:.4f}), "
        f"peak {peak:.0f} MiB, cache {cache / path.stat().st_size:.2f} times the file (at most 2)",
    )
    assert report["log_loss"] <= 1.02 * LARGE_LOSS
    assert cache <= 2 * path.stat().st_size
    race_fasttext(race, LARGE_TEXT, report["accuracy"])
    tenth = large_text("train", LARGE_ROWS["train"] // 10)
    race.against(
        "ten times the texts",
        1 / 11,
        "a tenth of them",
        lambda: processes.train(tenth, *flags),
        lambda *_: processes.report("info", model)["gap"] <= 1e-4,
    )


@pytest.mark.parametrize("name", ["imdb", "banking77"])
def test_one_short_text(race, name, tmp_path):
    processes.train(text_file(name, "train"), "-o", tmp_path / "model")
    model = fastlr.load(tmp_path / "model")
    short = [[text[:100]] for text in texts(name, "test")[0][:1000]]
    race.ours(lambda: [model.predict(one) for one in short])
    race.note("one short text (target 200 µs)", f"{race.seconds / len(short) * 1e6:.0f} µs")


def test_class_frequencies_on_tweets(race):
    """The emoticons that gave these labels are still in the text; see docs/benchmarks.md."""
    text_file("twitter_samples", "train")
    train, test = texts("twitter_samples"), texts("twitter_samples", "test")
    cleaning = {"drop_handles": True, "drop_urls": True, "stop_words": "english", "stem": "english"}
    pipeline = make_pipeline(ClassFrequencies(**cleaning), fastlr.LogisticRegression())
    race.ours(lambda: pipeline.fit(*train), rounds=1)
    whole = fastlr.TextClassifier().fit(*train).score(*test)
    race.note(
        "twitter_samples",
        f"two class frequencies {pipeline.score(*test):.1%}; TextClassifier {whole:.1%}",
    )
