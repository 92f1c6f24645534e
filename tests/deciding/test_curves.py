"""ROC AUC, average precision and coverage, against scikit-learn and against counting."""

import numpy as np
import pytest
from files import topics, write
from sklearn.metrics import average_precision_score, roc_auc_score

import fastlr
from fastlr.metrics import curves
from fastlr.model.scorer import Shortlist

NONE = np.zeros((2, 0), int)


def reference(truth, scores, weights=None):
    mixed = [k for k in range(truth.shape[1]) if 0 < truth[:, k].sum() < len(truth)]
    metrics = roc_auc_score, average_precision_score
    return [
        np.mean([metric(truth[:, k], scores[:, k], sample_weight=weights) for k in mixed])
        for metric in metrics
    ]


def areas(found):
    return [(points := found.points()).roc_auc, points.average_precision]


def test_ties_and_labels_outside_a_shortlist():
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(-3, 4, (300, 9)) / 2, rng.random((300, 9)) < 0.2
    truth[:, 0], truth[:, 1] = True, False
    ids = rng.permuted(np.tile(np.arange(9), (300, 1)), axis=1)[:, :5]
    listed = np.zeros_like(truth)
    np.put_along_axis(listed, ids, True, 1)
    found = curves.Curves(9)
    short = Shortlist(np.take_along_axis(scores, ids, 1), ids)
    weights = rng.random(300)
    found.add(short, np.take_along_axis(truth, ids, 1), np.argwhere(truth & ~listed).T, weights)
    expected = reference(truth, np.where(listed, scores, -9), weights)
    assert areas(found) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("classes", "share", "digits"), [(1, 0.5, 9), (1, 0.001, 1), (12, 0.002, 9)]
)
def test_past_the_exact_limit(classes, share, digits, monkeypatch):
    """With a limit 64 times as tight, on rows that come sorted by label."""
    monkeypatch.setattr(curves, "EXACT", 1 << 14)
    rng = np.random.default_rng(1)
    truth = np.sort(rng.random((240_000 // classes, classes)) < share, axis=0)
    scores = (rng.normal(size=truth.shape) + 2.5 * truth).round(digits) * 1e-6
    weights = rng.choice([1.0, 7.0], len(truth)) if share == 0.5 else np.ones(len(truth))
    halves = curves.Curves(classes), curves.Curves(classes)
    for k, rows in enumerate(np.array_split(np.arange(len(truth)), 60)):
        halves[k % 2].add(Shortlist(scores[rows]), truth[rows], NONE, weights[rows])
    halves[0].merge(halves[1])
    assert areas(halves[0]) == pytest.approx(reference(truth, scores, weights), abs=1e-3)
    assert sum(len(level.keys) for level in halves[0]._others.levels()) < truth.size / 2


@pytest.mark.parametrize("kind", ["two", "many", "multilabel", "tree", "two in a tree"])
def test_evaluate_agrees(command, kind):
    def rows(seed):
        texts, labels = topics(150, 2 if "two" in kind else 4, seed)
        if kind == "multilabel":
            labels = [
                [x] + ["more"] * ("w1 " in text) for text, x in zip(texts, labels, strict=True)
            ]
        write(
            f"{seed}.jsonl", [{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)]
        )
        return texts, labels

    _, (texts, labels) = rows(0), rows(1)
    command("train", "0.jsonl", "-o", "m", *["--multi-class", "tree"] * ("tree" in kind))
    report = command("evaluate", "m", "1.jsonl", "--json", "--min-probability", 0.65).json
    p = (model := fastlr.load("m")).predict_proba(texts)
    truth = np.array([[name in np.atleast_1d(x) for name in model.classes_] for x in labels])
    rarer = min(model.classes_, key=topics(150, 2)[1].count) if "two" in kind else None
    assert report["areas_of"] == rarer
    judged = slice(None) if rarer is None else model.classes_ == rarer
    expected = reference(truth[:, judged], p[:, judged])
    assert [report["roc_auc"], report["average_precision"]] == pytest.approx(expected, abs=1e-9)
    assert report["abstention"]["threshold"] == 0.65
    assert report["abstention"] in report["coverage"]
    for point in report["coverage"]:
        given = (p >= point["threshold"]) & ((p == p.max(axis=1)[:, None]) | (kind == "multilabel"))
        assert point["answered"] == pytest.approx(given.any(axis=1).mean())
        assert point["accuracy"] == (pytest.approx(truth[given].mean()) if given.any() else None)
