"""No stored file holds a training row, or spells what only one or two rows have."""

import pickle
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from files import put, topics, write

from fastlr import (
    LogisticRegression,
    TableClassifier,
    TextClassifier,
    TextVectorizer,
    load,
)
from fastlr.choose.column_kinds import blurred, knots_of
from fastlr.data.dataset import in_memory
from fastlr.features import ClassFrequencies
from fastlr.featurise import ngrams
from fastlr.featurise.tabular import Field, Hashed
from fastlr.parts.records import table_records

RNG = np.random.default_rng(0)
CARDS = list(map(str, RNG.integers(10**14, 10**15, 20)))
NAMES = ["".join(RNG.choice(list("abcdefgh"), 9)) for _ in CARDS]


def planted(count):
    """Each secret is many times in two rows, and each of those rows is there three times."""
    texts, labels = topics(count, 2)
    for k in range(40):
        texts[k] += f" {CARDS[k // 2]} {NAMES[k // 2]}" * 12
        labels[k] = f"c{k // 2 % 2}"
    for k in range(3):
        texts[-1 - k], labels[-1 - k] = f"{texts[-1 - k]} shared7", "c1"
    rows = [*range(count), *range(40), *range(40)][: 99 if count < 100 else None]
    return [texts[k] for k in rows], [labels[k] for k in rows]


def spelt(content, secrets):
    return [secret for secret in secrets if secret.encode() in content]


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize(
    "learn",
    [
        TextClassifier().fit,
        TextClassifier().partial_fit,
        TextVectorizer().fit,
        ClassFrequencies().fit,
    ],
    ids=["fit", "partial_fit", "vectoriser", "frequencies"],
)
def test_a_pickle_of_texts(learn):
    content = pickle.dumps(learn(*planted(200)))
    assert spelt(content, [*CARDS, *NAMES, "shared7"]) == ["shared7"]


def test_among_few_rows_only_words_of_letters_are_spelt_and_only_for_now(tmp_path):
    model = TextClassifier(TextVectorizer(ngrams=2)).partial_fit(*planted(50))
    assert spelt(pickle.dumps(model), [*CARDS, *NAMES]) == NAMES
    later = pickle.loads(pickle.dumps(model)).partial_fit(*topics(20, 2))
    assert not spelt(pickle.dumps(later), [*CARDS, *NAMES])
    assert any(name == CARDS[0] for name, _ in later.explain(CARDS[0]).contributions)


def test_the_cells_of_a_table():
    texts, labels = planted(200)
    cells = [[*text.split()[8:], "7", "nobody"][:2] for text in texts]
    table = {"note": texts, "card": [x[0] for x in cells], "who": [x[1] for x in cells]}
    kinds = {"note": "text", "card": "number", "who": "category"}
    rows = {name: column[:200] for name, column in table.items()}
    model = TableClassifier(kinds, LogisticRegression(10)).fit(rows, labels[:200])
    assert spelt(pickle.dumps(model), [*CARDS, *NAMES, "nobody"]) == ["nobody"]


def test_the_rows_of_other_values_in_its_bucket_do_not_spell_a_value():
    table = {"who": [*CARDS, *["usual"] * 5], "n": list(range(25))}
    rows = table_records(table, {"who": "category", "n": "number"})
    hashed = Hashed((Field("who", "category"),), bits=1)
    found = hashed.spellings(in_memory([rows], 1), np.arange(2))
    assert [x.rows for x in found] == [1, 1]
    hashed = replace(hashed, bits=20)
    buckets = np.unique(hashed.count(rows, Counter()).indices)
    found = hashed.spellings(in_memory([rows], 1), buckets)
    assert [(x.text, x.rows) for x in found if x.rows > 1] == [("who = usual", 3)]


def test_many_texts_are_spelt_from_a_few_columns_at_a_time(command, one_fold, monkeypatch):
    texts, labels = planted(400)
    frame = pd.DataFrame({f"t{k}": texts for k in range(20)})
    frame.assign(side=np.resize(["a", "b"], len(texts)), label=labels).to_csv("a.csv", index=False)
    widths, inner = set(), ngrams.row_hashes
    monkeypatch.setattr(
        ngrams, "row_hashes", lambda rows: widths.add(len(rows.columns.arrays)) or inner(rows)
    )
    command("train", "a.csv", "-o", "m", "--all-columns", "--ngrams", 1, "-C", 1, "--memory", "1M")
    names = set(load("m")._model.names.values())
    assert {f't{k}: "shared7"' for k in range(20)} | {"side = a"} <= names
    assert not spelt(unzipped(Path("m")), [*CARDS, *NAMES]) and widths == {10}


@pytest.mark.parametrize("scale", [1e-9, 1, 1e15])
def test_round_knots_make_the_same_bins(scale):
    numbers = np.random.default_rng(0).normal(size=500) * scale
    knots = knots_of(numbers)
    round_ones = blurred(knots, numbers, 3)
    assert not np.isin(round_ones, numbers).any()
    assert (np.digitize(numbers, round_ones[1:-1]) == np.digitize(numbers, knots[1:-1])).all()
    assert (np.diff(round_ones) >= 0).all()


def test_files_in_many_parts_and_in_vowpal_wabbits_format(command):
    rows = list(zip(*planted(3000), strict=True))
    write("a.jsonl", [{"text": text, "label": label} for text, label in rows])
    put("a.vw", "".join(f"{label[1]} |f {text}\n" for text, label in rows[:200] + rows[-90:]))
    for data, *flags in ("a.jsonl", "--memory", "8M", "--ngrams", 1, "-C", 10), ("a.vw",):
        command("train", data, "-o", "m", *flags)
        assert spelt(unzipped(Path("m")), [*CARDS, *NAMES, "shared7"]) == ["shared7"]
