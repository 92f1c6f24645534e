"""Label trees through the command."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import reference
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import ndcg_score

import fastlr

X, Y = reference.many_labels(each=3)


@pytest.fixture(autouse=True)
def files(command, monkeypatch):
    monkeypatch.setattr("fastlr.training.learner._MANY_LABELS", 200)
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    dump_svmlight_file(X, Y, "plain", multilabel=True)
    Path("counted").write_text("1500 900 300\n" + Path("plain").read_text())
    rows = zip(reference.as_texts(X), Y.tolil().rows, strict=True)
    Path("text").write_text("".join(json.dumps({"text": a, "labels": b}) + "\n" for a, b in rows))


@pytest.mark.parametrize(
    ("arguments", "is_tree", "said"),
    [
        ("text --ngrams 1", True, "taking a label tree"),
        ("text --ngrams 1 -C 1 --multi-class ovr", False, "--multi-class tree"),
        ("text --ngrams 1 -C 1 --solver sgd --max-iter 1", False, "--multi-class tree"),
        ("plain", False, "--multi-class tree"),
        ("plain --multi-class tree", True, "a label tree of 4 nodes, C=1, tau=0,"),
        ("plain --trees 2", True, "2 label trees"),
        ("counted", True, "taking a label tree"),
    ],
)
def test_who_gets_a_tree(arguments, is_tree, said, command):
    assert said in command("train", *arguments.split(), "-o", "m").err
    assert bool(command("info", "m", "--json").json["tree"]) == is_tree


@pytest.mark.parametrize("limit", ["MOST_FLAT_CLASSES", "LARGEST_MODEL"])
def test_svmlight_that_is_too_large_to_be_flat_gets_a_tree(limit, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(f"fastlr.settings.limits.{limit}", 299)
        assert (
            "--multi-class tree" in command("train", "plain", "-o", "m", "--multi-class", "ovr").err
        )
        assert not Path("m").exists()
        assert command("train", "plain", "-o", "m", "-q") == (0, "", "")
    options = command("info", "m", "--json").json["options"]
    assert (options["multi_class"], options["C"]) == ("tree", "auto")


def test_the_beam_is_kept_and_can_be_changed(command):
    command("train", "counted", "-o", "m", "-C", "10", "--beam", "1")
    assert command("info", "m", "--json").json["tree"]["beam"] == fastlr.load("m").beam == 1
    narrow, wide = (
        command("evaluate", "m", "counted", "--json", *beam).json for beam in ([], ["--beam", 3])
    )
    assert narrow["recall_at_5"] < wide["recall_at_5"]
    rows = command("predict", "m", "counted", "--top", 3, "--beam", 3).rows
    expected = np.argsort(-fastlr.load("m").decision_function(X))[:, :3]
    assert [row["labels"] for row in rows] == expected.tolist()
    command("train", "plain", "-o", "flat")
    assert "no label tree" in command("predict", "flat", "plain", "--beam", 3).err


@pytest.mark.parametrize("kind", ["tree", "ovr"])
def test_ranking_metrics(kind, command):
    command("train", "plain", "-o", "m", "--multi-class", kind)
    report, scores = (
        command("evaluate", "m", "plain", "--json").json,
        fastlr.load("m").decision_function(X),
    )
    truth = Y.toarray()
    hits = np.take_along_axis(truth, np.argsort(-scores)[:, :5], 1)
    assert report["precision_at_3"] == pytest.approx(hits[:, :3].mean())
    assert report["precision_at_5"] == pytest.approx(hits.mean())
    assert report["recall_at_5"] == pytest.approx((hits.sum(axis=1) / truth.sum(axis=1)).mean())
    assert report["ndcg_at_5"] == pytest.approx(ndcg_score(truth, scores, k=5))
    assert "nDCG at 5" in command("evaluate", "m", "plain", "--plot", "plot.png").out


def test_explain_and_info(command):
    command("train", "text", "-o", "m", "--ngrams", "1", "-C", "10")
    why = command("explain", "m", reference.as_texts(X)[0], "--json", "--top", 99).json
    assert sum(share for _, share in why["contributions"]) == pytest.approx(why["score"])
    assert "w0" in command("explain", "m").out
    facts = command("info", "m", "--json").json
    assert facts["gap"] <= 0.01
    assert facts["gap_after_pruning"] == fastlr.load("m").gap_


def test_ctrl_c_ends_a_long_fit_and_the_older_model_stays(command):
    command("train", "plain", "-o", "m", "--multi-class", "tree", "--tol", 0, "--max-iter", 1)
    before = Path("m").read_bytes()
    flags = "train plain -o m --multi-class tree --tol 0 --max-iter 100000000 --checkpoint saved"
    with subprocess.Popen(
        [sys.executable, "-m", "fastlr", *flags.split()], stderr=subprocess.PIPE
    ) as process:
        while not Path("saved/fingerprint").exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith(b"fastlr: interrupted\n")
    assert Path("m").read_bytes() == before
