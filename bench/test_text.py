"""The command on raw text with no options: accuracy, time, memory and size."""

import importlib.util

import fasttext_peer
import processes
import published
import pytest
import tuning
from sklearn.pipeline import make_pipeline
from timing import best_time
from workloads import case, text_file, texts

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


TARGETS = {"imdb": 2, "reddit100": 4, "languages": 1.5}  # times fastText's speed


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
    figure = published.ratio("Text with no options", "ratio", name)
    race.against(f"fastlr train on {name}", TARGETS[name], peer, timed, lambda *_: equal, figure)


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
