"""From a model to a decision: the cost of estimates, the audit, the promise and the export."""

import json
import sys
import time
from collections import Counter
from functools import partial

import numpy as np
import processes
import pytest
from timing import best_time
from workloads import text_file, texts

import fastlr
from fastlr import train
from fastlr.cli.main import main
from fastlr.data import corpus

_SERVE = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
import served
model, texts = served.load(), json.loads(sys.argv[2])
model.predict(texts[:1])
started = time.perf_counter()
for text in texts[1:]:
    model.predict([text])
print((time.perf_counter() - started) / max(len(texts) - 1, 1))
"""


def run(*arguments):
    return processes.output(*processes.FASTLR, *arguments, "-q")


@pytest.mark.parametrize("command", ["cv", "audit"])
@pytest.mark.parametrize(("name", "most"), [("imdb", 3), ("banking77", 4)])
def test_five_folds(race, command, name, most, tmp_path):
    data = text_file(name, "train")
    race.ours(lambda: run(command, data), rounds=3)
    once = best_time(lambda: run("train", data, "-o", tmp_path / "model")).seconds
    times = f"{race.seconds:.1f} s against {once:.1f} s"
    race.note("five folds", f"{race.seconds / once:.2f} times train (at most {most}): {times}")


@pytest.mark.parametrize("name", ["imdb", "banking77", "nsmc", "reddit100", "cooking", "wordnet"])
def test_the_cost_of_copies_and_the_estimate(race, name, tmp_path, monkeypatch):
    """Timed where they are made, since they are less than the noise between two runs."""
    arguments, spent = ["train", text_file(name, "train"), "-o", tmp_path / "model"], Counter()

    def timed(what, step, *given):
        started, result = time.perf_counter(), step(*given)
        spent[what] += time.perf_counter() - started
        return result

    race.ours(lambda: run(*arguments), rounds=1)
    main([*map(str, arguments), "-q"])
    for what, module, step in [
        ("finding duplicates", corpus, "_duplicates_in"),
        ("the held-out estimate", train, "with_estimate"),
    ]:
        monkeypatch.setattr(module, step, partial(timed, what, getattr(module, step)))
    main([*map(str, arguments), "-q"])
    for what, seconds in spent.items():
        race.note(f"{what} (at most 5% of train)", f"{seconds / race.seconds:.1%}")


@pytest.mark.parametrize("name", ["sst2", "trec6", "banking77", "imdb"])
def test_the_estimate_with_copies(race, name):
    """Each text is there four times: also in capitals, with a blank, and with a word changed."""
    text_file(name, "train")
    X, y = (np.array(each, object) for each in texts(name))
    new, drawn = np.split(np.random.default_rng(0).permutation(len(y))[:5000], [4000])
    changed = [" ".join(["so", *text.split()[1:]]) for text in X[drawn]]
    rows = [*X[drawn], *map(str.upper, X[drawn]), *X[drawn] + " ", *changed]
    model = race.ours(lambda: fastlr.TextClassifier().fit(rows, y[drawn].tolist() * 4), 1, 0)
    estimate, truth = model.held_out_["accuracy"], model.score(X[new], y[new].tolist())
    race.note("copies", f"estimated {estimate:.1%}; new rows get {truth:.1%}")
    assert estimate <= truth + 0.03


def test_an_audit_finds_flipped_labels(race):
    text_file("banking77", "train")
    (X, y), found = texts("banking77"), []
    classes, truth = np.unique(y, return_inverse=True)

    def audit():
        rng, labels = np.random.default_rng(len(found)), truth.copy()
        flipped = rng.choice(len(y), len(y) // 20, replace=False)
        labels[flipped] = (labels[flipped] + rng.integers(1, len(classes), len(flipped))) % len(
            classes
        )
        rows = [x["row"] for x in fastlr.audit(fastlr.TextClassifier(), X, labels, top=400)]
        found.append(np.isin(rows, flipped).mean())

    race.ours(audit, rounds=3, warmup_rounds=0)
    race.note("flipped rows in the top 400 (floor 93%)", ", ".join(f"{x:.1%}" for x in found))
    assert min(found) >= 0.93


@pytest.mark.parametrize("name", ["imdb", "banking77", "trec6", "reuters", "20news"])
def test_the_promise_on_the_test_split(race, name, tmp_path):
    data, model = text_file(name, "train"), tmp_path / "model"
    race.ours(lambda: run("train", data, "-o", model, "--target-precision", 0.95), 1, 0)
    found = processes.report("evaluate", model, text_file(name, "test"), "-q")["abstention"]
    race.note(
        "a promise of 95%", f"{found['accuracy']:.1%} right, {found['answered']:.1%} answered"
    )


def test_calibrating_on_later_rows(race):
    """The test split of 20news is from later dates than its training rows."""
    text_file("20news", "train")
    model = fastlr.TextClassifier(target_precision=0.95).fit(*texts("20news"))
    X, y = (np.array(each, object) for each in texts("20news", "test"))
    recent, rest = np.split(np.random.default_rng(0).permutation(len(y)), [3000])
    before = fastlr.evaluate(model, X[rest], y[rest])["abstention"]
    race.ours(lambda: model.calibrate(X[recent], y[recent]), 1, 0)
    after = fastlr.evaluate(model, X[rest], y[rest])["abstention"]
    figures = [f"{x['accuracy']:.1%} right, {x['answered']:.1%} answered" for x in (before, after)]
    race.note("calibrating on 3,000 rows (floor 95%)", ", then ".join(figures))
    assert after["accuracy"] >= 0.95


@pytest.mark.parametrize("multi_class", ["ovr", "tree"])
@pytest.mark.parametrize("promise", ["answers", "precision", "recall"])
def test_the_promise_by_simulation(race, promise, multi_class):
    """Whole fits on samples of one set, each judged on the same 30,000 other rows. The positive
    class is the rarer, with a quarter of the rows."""
    text_file("nsmc", "train")
    X, y = (np.array(each, object) for each in texts("nsmc"))
    rng = np.random.default_rng(0)
    test, rest = np.split(rng.permutation(len(y)), [30_000])
    rare, target = Counter(y).most_common()[-1][0], 0.7 if promise == "precision" else 0.9
    settings = {f"target_{promise}": target, "positive": rare}
    settings = {"target_precision": target} if promise == "answers" else settings
    classifier = fastlr.LogisticRegression("auto", multi_class=multi_class)

    def fit():
        rows = rng.choice(rest, 3000, replace=False)
        model = fastlr.TextClassifier(None, classifier, **settings).fit(X[rows], y[rows].tolist())
        report = fastlr.evaluate(model, X[test], y[test].tolist())
        if own := report["abstention"]:
            return own["accuracy"] or 1, own["answered"]
        other = "precision" if promise == "recall" else "recall"
        return report["positive"][promise], report["positive"][other]

    _simulate(race, f"a promise of {target:.0%} from 3,000 rows", target, fit)


def _weighted(rng, X, y):
    """One negative in ten is kept, with a weight of 10."""
    rows = _drawn(rng, y, 1500, 4500)
    settings = {"positive": True, "target_precision": 0.3}
    return fastlr.TextClassifier(**settings).fit(X[rows], y[rows], np.where(y[rows], 1, 10)), 1 / 31


def _with_another_share(rng, X, y):
    """Trained on equal classes, and calibrated on real ones."""
    rows = _drawn(rng, y, 2100, 6900)
    is_first = np.r_[np.arange(2100) < 1500, np.arange(6900) < 1500]
    rows, recent = rows[is_first], rows[~is_first]
    model = fastlr.TextClassifier(positive=True, target_precision=0.5).fit(X[rows], y[rows])
    return model.calibrate(X[recent], y[recent]), 0.1


def _online(rng, X, y):
    rows, classifier = _drawn(rng, y, 300, 5700), fastlr.LogisticRegression("auto", solver="online")
    model = fastlr.TextClassifier(None, classifier, positive=True, target_recall=0.8)
    return model.fit(X[rows], y[rows]), 0.05


def _drawn(rng, y, positives, negatives):
    counts = {True: positives, False: negatives}
    return np.hstack([rng.choice(np.flatnonzero(y == x), n, False) for x, n in counts.items()])


def _simulate(race, name, target, outcome):
    outcomes = []
    race.ours(lambda: outcomes.append(outcome()), rounds=60, warmup_rounds=0)
    broken, (kept, other) = sum(x < target for x, _ in outcomes), np.median(outcomes, axis=0)
    race.note(name, f"broken {broken} times in 60; median {kept:.1%}, and {other:.1%} on the other")
    assert broken <= 5


@pytest.mark.parametrize(
    ("fit", "measure", "target"),
    [
        (_weighted, "precision", 0.3),
        (_with_another_share, "precision", 0.5),
        (_online, "recall", 0.8),
    ],
    ids=["weights", "another share", "online"],
)
def test_the_promise_for_a_rare_class(race, fit, measure, target):
    """Each fit is judged on the same 60,000 other rows, weighted to the share that it is for."""
    text_file("nsmc", "train")
    X, y = (np.array(each, object) for each in texts("nsmc"))
    rng, y = np.random.default_rng(0), y == Counter(y).most_common()[-1][0]
    test, rest = np.split(rng.permutation(len(y)), [60_000])

    def outcome():
        model, share = fit(rng, X[rest], y[rest])
        weights = np.where(y[test], share / y[test].mean(), (1 - share) / (1 - y[test].mean()))
        found = fastlr.evaluate(model, X[test], y[test], sample_weight=weights)["positive"]
        return found[measure], found["precision" if measure == "recall" else "recall"]

    _simulate(race, f"a {measure} of {target:.0%}", target, outcome)


def test_the_promise_on_overlapping_windows(race):
    """Windows of 60 words that overlap by half, from 1,000 reviews."""
    text_file("imdb", "train")
    (X, y), rng = texts("imdb"), np.random.default_rng(0)
    test, rest = np.split(rng.permutation(len(y)), [5000])

    def windows(rows):
        cut = [(X[k].split(), y[k]) for k in rows]
        found = [(" ".join(a[k : k + 60]), b) for a, b in cut for k in range(0, len(a) - 59, 30)]
        return [list(each) for each in zip(*found, strict=True)]

    new = windows(test)

    def outcome():
        model = fastlr.TextClassifier(target_precision=0.8)
        found = fastlr.evaluate(model.fit(*windows(rng.choice(rest, 1000, False))), *new)
        return found["abstention"]["accuracy"] or 1, found["abstention"]["answered"]

    _simulate(race, "a precision of 80%", 0.8, outcome)


def test_an_exported_model(race, tmp_path):
    run("train", text_file("banking77", "train"), "-o", tmp_path / "model")
    fastlr.load(tmp_path / "model").export(tmp_path / "served")
    new = texts("banking77", "test")[0][::3]

    def serve(count):
        return float(
            processes.output(sys.executable, "-c", _SERVE, tmp_path, json.dumps(new[:count]))
        )

    race.ours(lambda: serve(1))
    each = min(serve(1000) for _ in range(3))
    race.note(
        "an exported model (targets 0.3 s and 1 ms)",
        f"a process with one answer {race.seconds:.2f} s, then {each * 1e3:.2f} ms a text",
    )
