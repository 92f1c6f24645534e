"""A text that is like none in training is not passed or answered as if it were known."""

import numpy as np
import pytest
from files import served, topics, write
from hypothesis import given
from hypothesis import strategies as st

import fastlr
from fastlr import DataWarning, TableClassifier, TextClassifier
from fastlr.featurise.scripts import BLANK, DIGITS, LATIN, RANGES, SCRIPTS, SYMBOLS
from fastlr.model.familiarity import scripts_of
from fastlr.parts.records import TEXT_COLUMN, Records

STRANGE = ["정말 재미있는 영화 w1", "", "  ", "4111 1111", "😀😀!", "Очень хорошо"]


@given(st.lists(st.text(max_size=150) | st.text("ab 1.é한", max_size=150), min_size=1))
def test_the_main_script_against_counting(texts):
    def main_script(text):
        counts = np.zeros(len(SCRIPTS))
        for character in text:
            script = [k for start, k in RANGES if start <= ord(character)][-1]
            weight = {BLANK: 0, DIGITS: 1, SYMBOLS: 1}.get(script, 4)
            counts[script] += weight * len(character.encode())
        return counts.argmax() if counts.any() else BLANK

    assert scripts_of(Records.of(texts), [TEXT_COLUMN]).tolist() == list(map(main_script, texts))
    assert main_script("Ça va?") == LATIN


def test_a_filter_passes_none_and_counts_them(command):
    texts, labels = topics(600, 2, clarity=0.7)
    labels = ["c0" if k % 3 else label for k, label in enumerate(labels)]
    rows = [{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)]
    command("train", write("a.jsonl", rows), "-o", "m", "--ngrams", 1)
    data = write("b.jsonl", [{"text": text} for text in (*STRANGE, "w1 w2", "w11 w12")])
    line = "filter", "m", data, "--class", "c0"
    assert [row["text"] for row in command(*line).rows] == ["w1 w2", "w11 w12"]
    assert [row["text"] for row in command(*line, "--top-share", 0.125).rows] == ["w1 w2"]
    assert len(command(*line, "--min-probability", 0).rows) == 8
    predicted = command("predict", "m", data)
    assert all(row["label"] for row in predicted.rows)
    for result in command(*line), predicted:
        assert "6 texts are like none in training" in result.err


@pytest.mark.parametrize("kind", ["abstaining", "positive", "multilabel", "table"])
def test_under_a_threshold_they_get_no_answer(kind, command, tmp_path):
    (texts, y), new, nothing = topics(500, 2, clarity=0.8), [*STRANGE, "w1 w2"], None
    settings = {"target_precision": 0.6, "positive": "c0" if kind == "positive" else None}
    model, X = TextClassifier(fastlr.TextVectorizer(ngrams=1), **settings), new
    if kind == "multilabel":
        y, nothing = [[label, "all"] for label in y], []
    if kind == "table":
        model, texts, X = (
            TableClassifier({"text": "text"}, **settings),
            {"text": texts},
            {"text": X},
        )
    model.fit(texts, y).save("m")
    with pytest.warns(DataWarning, match="6 texts are like none"):
        found, unbounded = list(model.predict(X)), list(model.predict(X, min_probability=0))
    assert found[:-1] == [nothing] * 6 and found[-1] and all(unbounded)
    assert list(served(model, tmp_path).predict(X)) == found
    rows = command("predict", "m", write("a.jsonl", [{"text": text} for text in new])).rows
    assert [row.get("label", row.get("labels")) for row in rows] == found
    if kind == "abstaining":
        assert fastlr.evaluate(model, X, ["c0"] * 7)["abstention"]["answered"] == 1 / 7


def test_a_script_is_known_once_it_is_learnt():
    model = (
        TextClassifier().partial_fit(*topics(200, 2)).partial_fit(["очень", "плохо"], ["c0", "c1"])
    )
    with pytest.warns(DataWarning, match="1 texts"):
        assert model.predict(["очень", "정말"], min_probability=0.1).tolist() == ["c0", None]
