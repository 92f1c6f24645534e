"""An exported folder gives the model's answers with NumPy alone, and is replaced whole."""

import datetime
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from files import put, topics
from hypothesis import given
from hypothesis import strategies as st

import fastlr
from fastlr import LogisticRegression, TableClassifier, TextClassifier, TextVectorizer
from fastlr.export import standalone
from fastlr.parse import cell_values
from fastlr.parts.columns import Strings

pytestmark = pytest.mark.filterwarnings("ignore")

SAVED = Path(__file__).parents[1] / "saved"
ODD = "café İI ß ﬁ ½ 好吃 한국어 한 ｶﾞ ไทย 👩‍👩‍👧 👍🏽 🇩🇪🇫🇷"
ODD += " a\u0301\u0316 \u200d \xad ’ ΑΣ don't @me www.a.b"
WORDS = st.sampled_from([*ODD.split(), *ODD, "w1", "w12", "the", "running", "\ud800", "\0", "\n"])
TEXTS = st.lists(st.one_of(WORDS, st.just(" "), st.text(max_size=4)), max_size=20).map("".join)

_ALONE = """
import importlib, pickle, sys
class Wall:
    def find_spec(self, name, path, target=None):
        top = name.partition(".")[0]
        if not (top in sys.stdlib_module_names or top in ("numpy", "Stemmer") or top in cases):
            raise ImportError(name)
cases = {}
sys.meta_path.insert(0, Wall())
cases.update(pickle.load(sys.stdin.buffer))
answers = {}
for name, X in cases.items():
    model = importlib.import_module(name).load()
    top = model.predict_top_k(X, 3)
    answers[name] = model.classes_, model.predict(X), model.predict_proba(X), top
pickle.dump(answers, sys.stdout.buffer)
"""


def opened(folder):
    spec = importlib.util.spec_from_file_location("exported", folder / "__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.load()


def table(count, seed):
    rng, (texts, labels) = np.random.default_rng(seed), topics(count, seed=seed)
    level = np.array([int(label[1]) for label in labels])
    start = datetime.datetime(2024, 1, 1)
    columns = {
        "body": texts,
        "Shop name": rng.choice(["Éclair", "B", "", "7.50"], count).tolist(),
        "side": rng.integers(2, size=count).tolist(),
        "cost": [
            None if k % 9 == 0 else round(x, 3)
            for k, x in enumerate((level + rng.normal(size=count)).tolist())
        ],
        "at": [
            start + datetime.timedelta(7 * int(rng.integers(50)) + int(k), 3600 * int(k))
            for k in level
        ],
        "embedding": (rng.normal(size=(count, 3)) + level[:, None] / 3).tolist(),
    }
    return columns, labels


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each has a model, rows that it has not seen, and its folder."""
    rng, (texts, labels) = np.random.default_rng(0), topics(700)
    texts = [f"{text} {' '.join(rng.choice(ODD.split(), 2))}" for text in texts]
    new = [*topics(25, seed=1)[0], ODD, "", None]
    lists = [
        [label] + ["often"] * ("w1 " in text) for text, label in zip(texts, labels, strict=True)
    ]
    X = sp.random(900, 40, 0.2, "csr", random_state=0)
    many, few = np.arange(900) % 300, X[:, :3].toarray().argmax(axis=1)
    several = (
        sp.csr_matrix(
            (np.ones(1800), (np.tile(np.arange(900), 2), np.r_[many, (many * 7 + few) % 300]))
        )
        > 0
    )
    rows, (columns, teams) = sp.random(25, 40, 0.3, random_state=1).toarray(), table(300, 0)
    cleaning = {
        "drop_urls": True,
        "drop_handles": True,
        "stop_words": ["the", "don't"],
        "stem": "english",
    }
    kinds = {"Shop name": "category", "side": "category", "body": "text"}
    fitted = {
        "text": (TextClassifier(target_precision=0.8).fit(texts, labels), new),
        "bayes": (
            TextClassifier(TextVectorizer(ngrams=3, weighting="nb", **cleaning)).fit(
                texts, np.equal(labels, "c0")
            ),
            new,
        ),
        "counts": (
            TextClassifier(
                TextVectorizer(ngrams=0, char_ngrams=(1, 3), weighting="count", norm=None),
                LogisticRegression(max_weights=500),
            ).fit(texts[:99], labels[:99]),
            new,
        ),
        "multilabel": (TextClassifier().fit(texts, lists), new),
        "text_tree": (
            TextClassifier(classifier=LogisticRegression(multi_class="tree")).fit(texts, lists),
            new,
        ),
        "table": (TableClassifier(kinds).fit(columns, teams), table(25, 1)[0]),
        "softmax": (LogisticRegression(multi_class="multinomial").fit(X, few), rows),
        "flags": (LogisticRegression(100).fit(X, X[:, :3].toarray() > 0), rows),
        "tree": (LogisticRegression(30, multi_class="tree", beam=1).fit(X, many), rows),
        "forest": (
            LogisticRegression(30, multi_class="tree", beam=1, n_trees=2).fit(X, several),
            rows,
        ),
        "first_release": (fastlr.load(SAVED / "v1-text.fastlr"), new),
    }
    root = tmp_path_factory.mktemp("exports")
    for name, (model, _) in fitted.items():
        model.export(root / name)
    return {name: (model, X, root / name) for name, (model, X) in fitted.items()}


def assert_same(model, X, classes, labels, probabilities, top):
    assert classes.tolist() == model.classes_.tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-5)
    expected = model.predict(X)
    expected = expected.toarray() if sp.issparse(expected) else expected
    assert list(map(np.ndarray.tolist, map(np.array, labels))) == [
        np.array(x).tolist() for x in expected
    ]
    best, shares = model.predict_top_k(X, 3)
    np.testing.assert_allclose(top[1], shares, atol=1e-5)
    assert top[0].tolist() == best.tolist()


def answers(exported, X):
    return (
        exported.classes_,
        exported.predict(X),
        exported.predict_proba(X),
        exported.predict_top_k(X, 3),
    )


def test_a_process_with_numpy_alone_gives_the_same_answers(cases):
    inputs = pickle.dumps({name: X for name, (_, X, _) in cases.items()})
    root = cases["text"][2].parent
    done = subprocess.run(
        [sys.executable, "-c", _ALONE], input=inputs, cwd=root, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    found = pickle.loads(done.stdout)
    assert found.keys() == cases.keys()
    assert None in found["text"][1].tolist()
    for name, (model, X, _) in cases.items():
        assert_same(model, X, *found[name])


@pytest.mark.parametrize("name", ["text", "bayes", "counts"])
def test_any_text(cases, name):
    model, _, folder = cases[name]
    exported = opened(folder)

    @given(TEXTS)
    def check(text):
        texts = [text, text * 40]
        np.testing.assert_allclose(
            exported.predict_proba(texts), model.predict_proba(texts), atol=1e-5
        )

    check()


@given(st.one_of(TEXTS, st.text(), st.text(st.characters(max_codepoint=127))))
def test_tokens_are_the_kernels(text):
    assert standalone._split(text.encode(errors="replace").decode())[
        0
    ] == TextVectorizer().tokenize(text)


def cells(words, *pieces):
    cell = st.lists(st.sampled_from([*words.split(), *pieces]), max_size=9).map("".join)
    return st.lists(cell, min_size=1, max_size=4)


def as_column(strings):
    return Strings.of(strings).to_arrow()


NUMBERS = cells("0 1 25 234 000 . , - + ( ) e E e-3 e400 $ % ' − € x", " ", "\xa0")
DATES = cells(
    "01/02/ 13.04. 2024- 12- 02-30 1 31 24 2024 69 Jan march T Z pm AM "
    "10:30 :59 .5 +0130 -02:00 th Mon x é 20240131 1700000000 , /",
    " ",
)


@given(NUMBERS, st.sampled_from([None, cell_values.DECIMAL_COMMA, cell_values.DECIMAL_POINT]))
def test_numbers_are_the_kernels(strings, usual):
    expected = cell_values.numbers_of(as_column(strings), usual).numbers
    np.testing.assert_allclose(standalone._numbers(strings, usual), expected, 1e-12, 1e-300)


@given(DATES, st.sampled_from([None, cell_values.DAY_FIRST, cell_values.MONTH_FIRST]))
def test_dates_are_the_kernels(strings, usual):
    expected = cell_values.dates_of(as_column(strings), usual).numbers
    np.testing.assert_array_equal(standalone._dates(strings, usual), expected)


@given(st.one_of(NUMBERS, cells(ODD, *ODD, "NA", "n/a", "\t", "1.50", ".0")))
def test_categories_are_the_kernels(strings):
    words = map(standalone._category, strings)
    expected = cell_values.hashes_of(as_column(strings)).tolist()
    assert [standalone._hash(word.encode()) if word else 0 for word in words] == expected


def test_every_form_of_a_table(cases):
    model, columns, folder = cases["table"]
    assert set(model.columns_.values()) == {"text", "category", "number", "date", "vector"}
    exported, frame = opened(folder), pd.DataFrame(columns)
    typed = frame.astype(str).rename(columns={"Shop name": "shop_name"}).assign(cost="1,5", extra=1)
    for X in (
        frame,
        frame.astype({"cost": "float32"}),
        typed,
        pl.DataFrame(columns),
        pa.table(columns),
    ):
        assert_same(model, X, *answers(exported, X))
    assert_same(model, frame, *answers(exported, frame.to_dict("records")))
    with pytest.raises(ValueError, match="no column 'cost'"):
        exported.predict(frame.drop(columns="cost"))
    with pytest.raises(ValueError, match="row 1 of the column 'embedding'"):
        exported.predict(frame[:1].assign(embedding="[1, 2]"))


def test_nested_fields(tmp_path):
    rows = [{"meta": {"site": "abc"[k % 3], "size": {"kb": k % 7}}} for k in range(90)]
    kinds = {"meta.site": "category", "meta.size.kb": "number"}
    y = [k % 3 == 0 or k % 7 > 4 for k in range(90)]
    put(
        tmp_path / "a.jsonl",
        "".join(json.dumps(x | {"label": z}) + "\n" for x, z in zip(rows, y, strict=True)),
    )
    (model := fastlr.fit_files(tmp_path / "a.jsonl", columns=kinds)).export(tmp_path / "served")
    rows = [*rows[:9], {"meta": {"site": "a"}}, {"meta": None}]
    for X in rows, pa.Table.from_pylist(rows):
        found = opened(tmp_path / "served").predict_proba(X)
        np.testing.assert_allclose(found, model.predict_proba(X), atol=1e-5)


def test_crossed_columns_and_vowpal_wabbits_lines(tmp_path):
    rng = np.random.default_rng(0)
    X = {"a": rng.choice(list("xy"), 200).tolist(), "b": rng.choice(list("xy"), 200).tolist()}
    model = TableClassifier().fit(X, np.equal(X["a"], X["b"]))
    model.export(tmp_path / "pairs")
    assert opened(tmp_path / "pairs").predict(X).tolist() == np.equal(X["a"], X["b"]).tolist()
    lines = ["|u a b:2 7:.5 :3 :4", "|u:2 a a 007 c:red|v 123456789:1e-1 é", "| a  b\t12"]
    model = fastlr.fit_files(
        put(tmp_path / "x.vw", "".join(f"{k % 3} {lines[k % 3]}\n" for k in range(30)))
    )
    model.export(tmp_path / "vw")
    lines += ["1 2 'tag|u 7 :1|v é:-3 new", "|u c:red"]
    assert_same(model, lines, *answers(opened(tmp_path / "vw"), lines))
    for line in "no bar", "|u a:nan", "|u:x a":
        with pytest.raises(ValueError, match=r"not one line|no number"):
            opened(tmp_path / "vw").predict([line])


def test_matrices_and_bad_input(cases):
    model, X, folder = cases["softmax"]
    exported, text = opened(folder), opened(cases["text"][2])
    bare = types.SimpleNamespace(
        **{k: getattr(sp.csr_array(X), k) for k in ("indptr", "indices", "data", "shape")}
    )
    for form in sp.coo_matrix(X), X.tolist(), bare:
        assert_same(model, X, *answers(exported, form))
    assert exported.predict(X, 0.6).tolist() == model.predict(X, 0.6).tolist()
    assert text.predict([]).shape == (0,)
    assert text.predict_proba([]).shape == (0, 3)
    for call in (
        lambda: exported.predict(X[:, 1:]),
        lambda: exported.predict(X * np.nan),
        lambda: exported.predict(X, 2),
        lambda: exported.predict_top_k(X, 0),
        lambda: text.predict("one string"),
        lambda: text.predict([3]),
    ):
        with pytest.raises(ValueError, match=r"shape|NaN|must be|expected|not a string"):
            call()


def test_labels_never_reach_the_code(cases, tmp_path):
    labels = ['"""; raise SystemExit #', "a\nb\\"]
    TextClassifier().fit(["rye", "icing"], np.array(labels, object)).export(tmp_path / "odd")
    assert opened(tmp_path / "odd").predict(["rye", "icing"]).tolist() == labels
    folders = [tmp_path / "odd", *(folder for _, _, folder in cases.values())]
    assert {(x / "__init__.py").read_bytes() for x in folders} == {
        Path(standalone.__file__).read_bytes()
    }


def test_an_export_replaces_only_an_export_and_only_whole(command, cases, monkeypatch):
    for name in "text", "softmax":
        cases[name][0].save(name)
    assert command("export", "text", "-o", "served").status == 0
    put("served/__pycache__/x.pyc", "")
    before = {path: path.read_bytes() for path in Path("served").glob("*.*")}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space" in command("export", "softmax", "-o", "served").err
        assert command("export", "softmax", "-o", "new").status
    assert {path: path.read_bytes() for path in Path("served").glob("*.*")} == before
    assert not Path("new").exists()
    put("served/.model-2.npz.0123abcd.partial", "of an export that was killed")
    assert command("export", "softmax", "-o", "served").status == 0
    assert opened(Path("served")).classes_.tolist() == [0, 1, 2]
    assert set(Path("served").glob("*.*")) == set(before)
    for name in "served/notes.txt", "package/__init__.py", "data/model-1.npz":
        put(name, "mine")
        assert Path(name).name in command("export", "text", "-o", Path(name).parent).err
        assert Path(name).read_text() == "mine"
    assert "is a file" in command("export", "text", "-o", "text").err
    assert "importlib" in command("export", "text", "-o", "my-model").err
