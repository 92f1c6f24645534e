import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.sparse as sp
from files import put

import fastlr
from fastlr import LogisticRegression

X = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)


def run(path, rows):
    onnx.checker.check_model(onnx.load(path), full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"X": rows}), strict=True))


@pytest.mark.parametrize(
    ("settings", "rows", "y"),
    [
        ({}, X, Y == 0),
        ({}, X.astype(float), np.array(["é", "b", "c"])[Y]),
        ({"multi_class": "multinomial"}, X, Y * 2.0),
        ({}, X, X[:, :3] > 0),
        ({"max_weights": 5}, X, Y),
        ({}, (X * 100 + 1e6).astype(float), Y),
    ],
)
def test_the_same_answers(settings, rows, y, tmp_path):
    model = LogisticRegression(**settings).fit(sp.csr_array(rows), y)
    model.export(tmp_path / "m.onnx")
    new = np.vstack([rows, rows[:20] * 100]).astype(np.float32)
    found = run(tmp_path / "m.onnx", new)
    assert found["label"].tolist() == model.predict(new).tolist()
    np.testing.assert_allclose(found["probabilities"], model.predict_proba(new), atol=1e-5)


def test_a_perceptron_has_only_labels(tmp_path):
    (model := fastlr.Perceptron().fit(X, Y)).export(tmp_path / "m.onnx")
    assert {k: x.tolist() for k, x in run(tmp_path / "m.onnx", X).items()} == {
        "label": model.predict(X).tolist()
    }


def test_what_onnx_cannot_hold(command, monkeypatch):
    put("rows.svm", "".join(f"{k % 2} {k % 2 + 1}:1\n" for k in range(400)))
    command("train", "rows.svm", "-o", "m", "--target-precision", 0.9)
    fastlr.TextClassifier().fit(["rye", "icing"], [0, 1]).save("text")
    assert "to a folder" in command("export", "text", "-o", "text.onnx").err
    model = fastlr.load("m")
    model._adopt(model._model.with_min_probability(0.7)).save("m")
    assert "below 0.7" in command("export", "m", "-o", "m.ONNX").err
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "fastlr.export.onnx_file")
    monkeypatch.delattr("fastlr.export.onnx_file")
    assert '".[onnx]"' in command("export", "m", "-o", "m.onnx").err
