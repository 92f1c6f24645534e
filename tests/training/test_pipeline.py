"""Every kind of input takes the one way to a model, at every size."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference

from fastlr import LogisticRegression, TableClassifier, TextClassifier, loading
from fastlr.choose.table import _scaled
from fastlr.data.validation import to_csr
from fastlr.model import storage
from fastlr.parts.records import table_records
from fastlr.settings.plan import make_plan
from fastlr.training import search
from fastlr.training.callbacks import Callbacks

ROWS = 6000
X, Y = reference.text_like(2 * ROWS, 600, 2)
TEXTS = reference.as_texts(X)
FORMS = {
    "text": ("", "__label__{y} {text}\n", {"ngrams": 1}),
    "table": ("label,words,side\n", "{y},{text},s{side}\n", {"all_columns": True, "ngrams": 1}),
    "vw": ("", "{y} |w {text}\n", {}),
    "svmlight": ("", "{y} {pairs}\n", {"C": "auto"}),
}


def write(path, form, rows):
    header, line, _ = FORMS[form]
    pairs = (
        " ".join(f"{j + 1}:1" for j in sorted(X.indices[X.indptr[k] : X.indptr[k + 1]].tolist()))
        for k in rows
    )
    lines = (
        line.format(y=Y[k], text=TEXTS[k], side=k % 3, pairs=each)
        for k, each in zip(rows, pairs, strict=True)
    )
    Path(path).write_text(header + "".join(lines))
    return str(path)


@pytest.mark.parametrize(("form", "memory"), [*((form, None) for form in FORMS), ("table", "1M")])
def test_many_rows_choose_on_a_sample_and_are_calibrated(form, memory, command, monkeypatch):
    monkeypatch.setattr("fastlr.training.splits._ENOUGH_ROWS", ROWS // 5)
    monkeypatch.setattr("fastlr.training.splits._ROWS_A_CLASS", 1)
    monkeypatch.setattr("fastlr.training.splits._MOST_FOLDS", 1)
    monkeypatch.setattr("fastlr.data.survey._SAMPLED_ROWS", ROWS // 4)
    trial, rows = search._trial, []

    def counted(paths, *arguments):
        rows.append(paths[0].examples.summary.rows)
        return trial(paths, *arguments)

    monkeypatch.setattr(search, "_trial", counted)
    plan = make_plan({**FORMS[form][2], "memory": memory})
    with loading.load_files([write("train", form, range(ROWS))], plan) as loaded:
        model = loading.train_on(loaded, plan, Callbacks())
    is_matrix = form == "svmlight"
    assert len(rows) > 2
    assert [count for count in rows if count > ROWS / 3] == [ROWS] * (not is_matrix)
    assert (model.decision.scale == 1) == is_matrix
    storage.save(model, "m")
    report = command("evaluate", "m", write("test", form, range(ROWS, 2 * ROWS)), "--json").json
    assert is_matrix or report["calibration_error"] < 0.03
    assert is_matrix or abs(report["accuracy"] - model.report.held_out.accuracy) < 0.04


@pytest.mark.parametrize("labels", [Y, np.arange(2 * ROWS) % 2 + Y], ids=["two", "three"])
def test_text_is_a_table_of_one_column(labels):
    texts, y, new = TEXTS[:600], labels[:600], TEXTS[-50:]
    table = TableClassifier({"a": "text"}).fit({"a": texts}, y)
    expected = TextClassifier().fit(texts, y).predict_proba(new)
    np.testing.assert_array_equal(table.predict_proba({"a": new}), expected)


def test_a_union_is_its_members_side_by_side():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"title": TEXTS[:200], "body": TEXTS[200:400], "n": rng.random(200)})
    frame["point"] = [None if k % 7 == 0 else x for k, x in enumerate(rng.random((200, 3)))]
    frame.loc[::5, "body"] = ""
    union = TableClassifier(None, LogisticRegression()).fit(frame, Y[:200])._model.featuriser
    union = _scaled(union, union.fields[1::2], 0.3)
    records = table_records(frame, union.kinds)
    dense = [to_csr(x.transform(records)).toarray() * x.weight for x in union.members]
    assert [block.any() for block in dense] == [True] * 4
    weighed = union.weigh_batch(union.count_noting(records)[0])
    for batch in union.transform(records, Counter()), weighed:
        np.testing.assert_allclose(to_csr(batch).toarray(), np.hstack(dense), 1e-6)
