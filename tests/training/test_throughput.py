"""What makes large files quick changes no result: samples, reading again, and threads."""

import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference

from fastlr import TextClassifier, TextVectorizer, fit_files, load
from fastlr.data.dataset import InMemory
from fastlr.errors import InputError
from fastlr.model import storage
from fastlr.runtime import memory
from fastlr.runtime.threads import shared, side_by_side
from fastlr.training import examples, search

SMALL = "--memory", "1M"


@pytest.fixture(autouse=True)
def one_fold(monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)


def write(name, texts, labels):
    rows = ({"text": a, "label": b} for a, b in zip(texts, labels, strict=True))
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def noisy_texts(rows):
    texts, labels = reference.labelled_texts(rows)
    labels[::7] = ["food"] * len(labels[::7])
    return texts, labels


@pytest.mark.parametrize("telling", ["words", "endings"])
def test_character_ngrams_must_earn_a_cost_that_is_felt(command, monkeypatch, telling):
    texts, labels = noisy_texts(1500)
    if telling == "endings":  # no word occurs twice
        texts = [f"{k * 7919}{label[:2]}" for k, label in enumerate(labels)]
    write("a.jsonl", texts, labels)
    assert "character 2-5-grams (--char-ngrams)" in command("train", "a.jsonl", "-o", "m").err
    for name in "_COSTLY_WORK", "_FEW_NONZEROS":
        monkeypatch.setattr(f"fastlr.choose.text.{name}", 1000)
    said = command("train", "a.jsonl", "-o", "m").err
    assert f"{'taking' if telling == 'endings' else 'leaving out'} character 2-3-grams" in said
    assert load("m").vectorizer_.char_ngrams == ((2, 3) if telling == "endings" else None)
    given = command("train", "a.jsonl", "-o", "m", "--char-ngrams", "2-4", "-C", 1).err
    assert load("m").vectorizer_.char_ngrams == (2, 4) and "chose" not in given


def test_the_sample_for_c_does_not_grow_with_the_file(command, monkeypatch):
    sizes, walk = [], search._along_the_grid

    def noting(paths, *arguments):
        sizes.append(paths[0].examples.summary.rows)
        return walk(paths, *arguments)

    monkeypatch.setattr(search, "_along_the_grid", noting)
    monkeypatch.setattr("fastlr.training.splits._ENOUGH_ROWS", 400)
    monkeypatch.setattr("fastlr.training.splits._ROWS_A_CLASS", 1)
    for rows in 2500, 7500:
        command("train", write("a.jsonl", *noisy_texts(rows)), "-o", "m", *SMALL)
        assert load("m").gap_ <= 1e-4
    assert sizes == pytest.approx([400, 400], rel=0.2)


def test_rows_from_a_cache_are_stored_in_their_last_form_and_keep_their_names(command, monkeypatch):
    texts, labels = noisy_texts(8000)
    write("a.jsonl", texts, [label == "food" for label in labels])
    found, store = [], examples.store_final
    monkeypatch.setattr(examples, "store_final", lambda *x: found.append(store(*x)) or found[-1])
    expected = fit_files("a.jsonl", TextClassifier(TextVectorizer(char_ngrams=(2, 5))))
    model = fit_files("a.jsonl", expected, memory="16M")
    assert list(map(type, found)) == [InMemory] and model.gap_ <= 1e-4
    scores = model.decision_function(texts), expected.decision_function(texts)
    np.testing.assert_allclose(*scores, atol=0.02)  # these labels' steep calibration magnifies it
    np.testing.assert_allclose(model.predict_proba(texts), expected.predict_proba(texts), atol=0.04)
    for label, features in model.top_features(100).items():
        names = {name for name, _ in features}
        assert len(names) == 100 and names >= {name for name, _ in expected.top_features(20)[label]}


@pytest.mark.parametrize(("kind", "budget"), [("jsonl", "8M"), ("vw", "2M")])
def test_threads_change_no_bit_of_a_model_or_its_answers(command, kind, budget, one_fold):
    rows = list(zip(*noisy_texts(12_000), strict=True))
    for k in range(3):
        name, own = f"{k}.{kind}", rows[k::3]
        if kind == "jsonl":
            write(name, *zip(*own, strict=True))
        else:
            Path(name).write_text("".join(f"{len(b)} |w {a}\n" for a, b in own), "utf-8")
    found = []
    for threads in 1, 2:
        flags = f"?.{kind}", "--threads", threads, "-q"
        assert command("train", *flags, "-o", "m", "-C", 1, "--memory", budget).status == 0
        answers = command("predict", "m", *flags).rows
        report = command("evaluate", "m", *flags, "--json").json
        found.append((storage.load("m").scorer.coef().tobytes(), answers, report))
    assert found[0] == found[1] and len(answers) == len(rows)


def test_files_are_read_side_by_side_and_fail_in_their_turn():
    both, before = threading.Barrier(2, timeout=60), threading.active_count()

    def parts(k):
        if k < 2:
            both.wait()
        yield from range(10 * k, 10 * k + 5)
        if k:
            raise InputError(f"file {k}")

    found = []
    files = side_by_side(map(parts, range(4)), 2, 2)
    with pytest.raises(InputError, match="file 1"):
        for own in files:
            found += [next(own) for _ in range(5)]
            assert not list(own)
    files.close()
    assert found == [*range(5), *range(10, 15)] and threading.active_count() <= before


@pytest.mark.parametrize(("free", "limit", "budget"), [(30, 64, 16), (5, 64, 4), (30, 6, 3)])
def test_the_default_budget_leaves_room(monkeypatch, free, limit, budget):
    machine = SimpleNamespace(total=32 << 30, available=free << 30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_group_limits", lambda _: [[limit << 30]])
    assert memory._machine_limit.__wrapped__() == budget << 30


def test_a_terminal_shows_each_stage_and_its_time_left(command, monkeypatch):
    write("a.jsonl", *noisy_texts(8000))
    assert "left" not in command("train", "a.jsonl", "-o", "m", "-C", 1).err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    shown = command("train", "a.jsonl", "-o", "m", "-C", 1, *SMALL).err
    for stage in "reading", "counting features", "naming features":
        assert f"\r{stage} " in shown
    last_epoch = [x for x in shown.split("\r") if x.startswith("C=1 ")][-1]
    assert "100%" in last_epoch and "00:00 left" in last_epoch
    assert "\rscoring " in command("evaluate", "m", "a.jsonl").err
    assert command("evaluate", "m", "a.jsonl", "-q").err == ""


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_shared_work_is_done_once_and_in_order_up_to_an_error(threads):
    done, found = [], []

    def work(item):
        time.sleep(item % 3 / 1000)
        done.append(item)
        return 1 / (40 - item)

    with pytest.raises(ZeroDivisionError):
        found.extend(shared(work, range(60), threads, 4))
    assert found == [1 / (40 - item) for item in range(40)]
    assert len(done) == len(set(done))
