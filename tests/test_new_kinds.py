"""A new kind of scorer, learner or featuriser is a new file: here, those under new_kinds/."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import fastlr
from fastlr import LogisticRegression, TextClassifier, featurisers
from fastlr.data.corpus import number_classes
from fastlr.data.dataset import in_memory
from fastlr.featurisers.featuriser import Featuriser
from fastlr.model import scorers, storage
from fastlr.parts.labels import Labels
from fastlr.parts.records import Records
from fastlr.runtime.kinds import find_kind
from fastlr.spec import options
from fastlr.spec.plan import make_plan
from fastlr.training import learners
from fastlr.training.callbacks import Callbacks
from fastlr.training.pipeline import train

LABELS = list("abcdef") * 12
TEXTS = [f"{label * 3} {label * 2} {'xyz'[k % 3] * (k % 7)}" for k, label in enumerate(LABELS)]


@pytest.fixture(autouse=True)
def new_files(monkeypatch, command):
    for package in scorers, learners, featurisers:
        folder = Path(__file__).parent / "new_kinds" / package.__name__.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    monkeypatch.setattr(options, "MULTI_CLASS", (*options.MULTI_CLASS, "nearest"))
    Path("rows").write_text("".join(map("__label__{} {}\n".format, LABELS, TEXTS)))
    yield
    for name in [name for name in sys.modules if name.endswith((".nearest", ".letters"))]:
        del sys.modules[name]


def test_a_new_model_works_through_both_front_ends(command, monkeypatch):
    model = TextClassifier(classifier=LogisticRegression("auto", multi_class="nearest"))
    model.fit(TEXTS, LABELS).save("m")
    why = model.explain("ccc")
    assert (why.label, sum(share for _, share in why.contributions)) == (
        "c",
        pytest.approx(why.score),
    )
    assert "aa" in model.top_features(1)["a"][0][0]
    ranked = model.classes_[np.argsort(-model.predict_proba(TEXTS))[:, :1]]

    monkeypatch.setattr(type(model._model.scorer), "scores", None)  # no answer needs all scores
    for copy in fastlr.load("m"), pickle.loads(pickle.dumps(model)):
        assert copy.predict(TEXTS).tolist() == LABELS
        labels, probabilities = copy.predict_top_k(TEXTS, 3)
        np.testing.assert_array_equal(labels[:, :1], ranked)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert [row["label"] for row in command("predict", "m", "rows").rows] == LABELS
    assert command("evaluate", "m", "rows", "--json").json["accuracy"] == 1
    assert command("info", "m", "--json").json["options"]["multi_class"] == "nearest"

    Path("wrong").write_text(
        "__label__e aaa aa bbb bb ccc cc ddd dd fff ff\n"
    )  # e is not shortlisted
    report = command("evaluate", "m", "wrong", "--json").json
    assert (report["accuracy"], report["log_loss"]) == (0, pytest.approx(-np.log(1e-15)))
    assert report["most_confused"][0]["label"] == "e"


def test_a_new_featuriser_is_chosen_saved_and_explained(command):
    parts = in_memory([Records.of(TEXTS, Labels.of(LABELS))], 1)
    corpus, letters = (
        number_classes(parts, parts.label_counts(), lists=False),
        find_kind(Featuriser, "letters")(),
    )
    storage.save(train(corpus, letters, make_plan({}), Callbacks()), "m")
    assert command("info", "m", "--json").json["vectorizer"] == {"alphabet": "abcdef"}
    assert command("evaluate", "m", "rows", "--json").json["accuracy"] == 1
    assert dict(command("explain", "m", "ddd", "--json").json["contributions"])["d"] > 0
    assert fastlr.load("m").predict(["bb"]) == ["b"]
