"""Large data: features and C from a sample, one pass, and rows that are stored once."""

import collections
import gzip
import importlib.util
import pickle
import threading
from dataclasses import replace
from pathlib import Path

import files
import numpy as np
import pandas as pd
import pytest
from files import as_rows, by_label

import fastlr
from fastlr import LogisticRegression, TableClassifier, TextClassifier, TextVectorizer, loading
from fastlr.data.spill import Spill
from fastlr.errors import InputError
from fastlr.featurise.tabular import Field, Hashed
from fastlr.parse import cell_values
from fastlr.parse.spans import ScannedColumns
from fastlr.parts.columns import Columns
from fastlr.parts.records import Records
from fastlr.read import opening, scanning
from fastlr.read.formats import csv_tsv, jsonl, lines
from fastlr.settings.plan import make_plan
from fastlr.training.callbacks import Callbacks

pytestmark = pytest.mark.usefixtures("large")

ROWS = 9000
NEW = files.topics(3000, seed=99)


@pytest.fixture
def counted(monkeypatch):
    """How many rows are parsed, how many of them by Python, and how many are written to disk."""
    counts, lock = collections.Counter(), threading.Lock()

    def count(owner, name, key, rows):
        inner = getattr(owner, name)

        def noting(*arguments, **settings):
            result = inner(*arguments, **settings)
            with lock:
                counts[key] += rows(result, arguments)
            return result

        monkeypatch.setattr(owner, name, noting)

    count(opening, "collect", "parsed", lambda result, _: len(result[0] or ()))
    count(jsonl, "_by_python", "by python", lambda chunk, _: len(chunk))
    count(csv_tsv._Parser, "_chunk", "by python", lambda chunk, _: len(chunk))
    count(lines, "_any_fasttext", "by python", lambda chunk, _: len(chunk))
    count(Spill, "append", "written", lambda _, arguments: len(arguments[1]))
    monkeypatch.setattr("fastlr.read.chunks.SMALL", 0)
    monkeypatch.setattr("fastlr.data.sampling._PROBED_PIECES", 4)
    return counts


def trained(command, *arguments, name="m"):
    result = command("train", *arguments, "-o", name, "--ngrams", 2)
    assert result.status == 0, result.err
    return fastlr.load(name), result.err


def is_hashed(model):
    return model._model.featuriser.is_rounded


def with_lines_and_quotes(rows):
    return [x | {"text": x["text"].replace(" ", '\n"a, b"\n', k % 3)} for k, x in enumerate(rows)]


@pytest.fixture(scope="module")
def best():
    """The accuracy with a vocabulary from all rows."""
    model = TextClassifier(TextVectorizer(min_df=2)).fit(*files.topics(ROWS))
    return model.score(*NEW)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.csv.gz", "a.parquet"])
def test_sorted_rows_are_parsed_once_and_learnt_as_well_as_any(command, counted, best, name):
    rows = by_label(with_lines_and_quotes(as_rows(ROWS)))
    files.write(plain := name.removesuffix(".gz"), rows)
    if name != plain:
        files.put(name, gzip.compress(Path(plain).read_bytes()))
    model, said = trained(command, name)
    assert ROWS <= counted["parsed"] < 1.02 * ROWS and not counted["by python"] + counted["written"]
    assert is_hashed(model) and model.gap_ <= 1e-4 and "warning" not in said
    assert f"{ROWS:,} rows" in said and model.score(*NEW) > best - 0.015
    assert model.held_out_["accuracy"] == pytest.approx(model.score(*NEW), abs=0.07)  # of 400
    assert model.top_features(1)["c2"][0][0][:2] == "w2"


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_the_proof_is_of_the_features_that_predict(classes, monkeypatch):
    monkeypatch.setattr("fastlr.training.large._ROOM_FOR_COUNTS", np.inf)
    texts, labels = files.topics(ROWS, classes)
    weights = np.random.default_rng(0).integers(1, 4, ROWS)
    model = TextClassifier(TextVectorizer()).fit(texts, labels, weights)
    X = model.vectorizer_.transform(texts).astype(np.float64)
    X = X[:, used := np.unique(X.indices)]
    exact = LogisticRegression(model.C_, tol=1e-9).fit(X, labels, weights)
    signs = np.where(np.array(labels)[:, None] == model.classes_[-len(exact.coef_) :], 1, -1)

    def objective(coef, intercept):
        losses = weights @ np.logaddexp(0, -signs * (X @ coef.T + intercept))
        return model.C_ * losses + (coef.astype(float) ** 2).sum(axis=1) / 2

    ours = objective(model._model.flat.coef()[:, used], model._model.flat.intercept)
    excess = 1 - objective(exact.coef_, exact.intercept_) / ours
    assert is_hashed(model) and -1e-7 < excess.max() <= model.gap_ <= 1e-4


def test_softmax_of_few_classes(best):
    model = TextClassifier(classifier=LogisticRegression("auto", multi_class="multinomial"))
    rows = as_rows(ROWS)
    model.fit([row["text"] for row in rows], [row["label"] for row in rows])
    assert is_hashed(model) and model.gap_ <= 1e-4 and model.score(*NEW) > best - 0.015


def test_rows_are_stored_once_and_threads_change_no_bit(command, counted, best):
    files.write("a.jsonl", by_label(as_rows(ROWS)))
    for threads in 1, 2:
        model, _ = trained(
            command, "a.jsonl", "--memory", "1M", "--threads", threads, name=str(threads)
        )
    assert counted["written"] == 2 * ROWS and Path("1").read_bytes() == Path("2").read_bytes()
    assert model.gap_ <= 1e-4 and model.score(*NEW) > best - 0.015


@pytest.mark.parametrize("solver", ["auto", "online"])
def test_odd_rows_stay_on_the_quick_path(command, counted, solver):
    rows = [row | {"s": 0.5 + k % 3} for k, row in enumerate(as_rows(ROWS, 2))]
    rows[5000] |= {"label": "stray"}
    rows[7050] |= {"text": 12}
    for k in range(100, ROWS, 300):
        rows[k], rows[k + 1] = rows[k] | {"text": None}, rows[k + 1] | {"label": None}
    flags = "--weight-column", "s", "--stop-words", "english", "--solver", solver
    model, said = trained(command, files.write("a.jsonl", rows), *flags)
    assert counted["by python"] == 1 and counted["parsed"] < 1.02 * ROWS and is_hashed(model)
    assert model.classes_.tolist() == ["c0", "c1", "stray"] and f"{ROWS - 30:,} rows, 3" in said
    for warning in "30 rows of a.jsonl have no text", "skipped 30 rows", "the label 'stray'":
        assert said.count(warning) == 1
    assert model.score(*files.topics(2000, 2, seed=5)) > 0.78


def test_only_odd_fasttext_lines_leave_the_scanner(command, counted):
    rows = [f"__label__{row['label']} {row['text']}\ufeff\n\n" for row in as_rows(ROWS)]
    rows[5000:5003] = "w1 __label__c0\n", "__label__c1, __like__ w11\n", "no label\n"
    _, said = trained(command, files.put("a.txt", "".join(rows)))
    assert 3 <= counted["by python"] <= 6 and f"{ROWS - 1:,} rows, 3 classes" in said


@pytest.mark.parametrize(("name", "end"), [("a.jsonl", "\n \t"), ("a.csv", "\r\r\n")])
def test_blanks_between_rows_stay_on_the_quick_path(command, counted, monkeypatch, name, end):
    lines = Path(files.write(name, as_rows(ROWS))).read_text().splitlines()
    monkeypatch.delattr(csv_tsv, "wanted_cells")  # it parses refused rows
    _, said = trained(command, files.put(name, end.join(lines).encode()))
    assert not counted["by python"] and f"{ROWS:,} rows, 3 classes" in said


def test_a_wrong_guess_at_where_a_row_starts_loses_nothing(command, counted):
    rows = as_rows(ROWS)
    rows[6000]["text"] = "c0,a row within a text\n" * 2000
    model, said = trained(command, files.write("a.csv", rows))
    assert counted["parsed"] > 1.02 * ROWS and f"{ROWS:,} rows" in said and model.gap_ <= 1e-4


@pytest.mark.parametrize(("name", "bad"), [("a.jsonl", '{"label": '), ("a.csv", "c0,a,b,c")])
def test_a_bad_line_is_named(command, name, bad):
    lines = Path(files.write(name, as_rows(ROWS))).read_text().splitlines()
    lines[7000] = bad
    result = command("train", files.put(name, "\n".join(lines)), "-o", "m")
    assert result.status == 1 and f"{name}, line 7001" in result.err and not Path("m").exists()


def test_a_file_that_changes_after_its_sample_is_refused(command):
    with loading.load_files([files.write("a.jsonl", as_rows(ROWS))], plan := make_plan({})) as rows:
        files.write("a.jsonl", as_rows(ROWS + 1))
        with pytest.raises(InputError, match=r"a\.jsonl changed while it was being read"):
            loading.train_on(rows, plan, Callbacks())


def noise(count, words):
    """Texts that tell nothing of their labels, so that only a copy can be got right."""
    rng = np.random.default_rng(0)
    return rng.integers(5000, size=(count, words)), rng.integers(2, size=count)


def spelt(words):
    return " ".join(f"w{k}" for k in words)


def near_copies():
    for words, label in zip(*noise(ROWS // 3, 16), strict=True):
        for changed in words, words, np.where(np.arange(16) == 8, 5000, words):
            yield {"label": f"c{label}", "text": spelt(changed)}


def windows():
    for words, label in zip(*noise(ROWS // 2, 90), strict=True):
        yield from ({"label": f"c{label}", "text": spelt(words[k:][:60])} for k in (0, 30))


@pytest.mark.parametrize(("rows", "solver"), [(near_copies, "auto"), (windows, "online")])
def test_rows_that_repeat_a_held_out_row_wait_with_it(command, rows, solver):
    shuffled = list(np.random.default_rng(0).permutation(list(rows())))
    model, said = trained(command, files.write("a.jsonl", shuffled), "--solver", solver)
    assert "rows are held out together" in said and model.held_out_["accuracy"] < 0.6
    assert model.score([x["text"] for x in shuffled], [x["label"] for x in shuffled]) > 0.95


def test_there_is_no_estimate_if_most_rows_share_a_passage_with_a_held_out_row(command):
    passages, labels = noise(1500, 25)
    picks = np.random.default_rng(1).integers(len(passages), size=(ROWS, 3))
    rows = [{"label": f"c{labels[own[0]]}", "text": spelt(passages[own].ravel())} for own in picks]
    model, said = trained(command, files.write("a.jsonl", rows))
    assert "there is no held-out estimate" in said and model._model.report.held_out is None


def table(count, seed=0):
    rng, (texts, labels) = np.random.default_rng(seed), files.topics(count, 2, seed)
    is_second = np.array(labels) == "c1"
    odd = ["", "NA", " 7", "1.50", "-3", "20000", "1e3", "0", "9999", "10000", "0012"]
    shops = ["Oslo", "OSLO ", "null", "", "3.10", "a-long-name-of-a-shop", "b"]
    days = [f"2024-0{k + 1}-1{k}" for k in range(7)]
    frame = pd.DataFrame({"note": texts, "count": (rng.poisson(9, count) + 3 * is_second)})
    frame["count"] = (
        frame["count"].astype(str).mask(rng.random(count) < 0.1, rng.choice(odd, count))
    )
    frame["shop"] = np.take(shops, (rng.integers(5, size=count) + 2 * is_second))
    frame["city"], frame["day"] = rng.choice(["Köln", "KÖLN", "x"], count), rng.choice(days, count)
    return frame, labels


def test_cells_are_hashed_where_they_lie_as_they_are_in_columns(command):
    frame, labels = table(ROWS)
    frame.loc[::9, "shop"] = np.resize(
        [*cell_values._EMPTY, "NONE", "Az09", "12345678"], len(frame[::9])
    )
    frame.assign(label=labels).to_csv("a.csv", index=False)
    model, _ = trained(command, "a.csv", "--all-columns", "--column", "count=number")
    exact = TableClassifier({"count": "number"}, LogisticRegression(3, l1_ratio=0.01, tol=0.01))
    new = table(2000, 1)
    assert is_hashed(model) and model.score(*new) > exact.fit(frame, labels).score(*new) - 0.015
    featuriser = model._model.featuriser
    featuriser = replace(featuriser, hashed=replace(featuriser.hashed, pair_weight=0.0))
    for hashed in (
        featuriser.hashed,
        replace(featuriser.hashed, columns=featuriser.hashed.columns[:2]),
    ):
        with loading.load_files(["a.csv"], make_plan({"all_columns": True})) as loaded:
            part = next(iter(loaded.rest))()
        lying, columns = (hashed.packed(x)[0].arrays for x in (part, part.run(0, len(part))))
        for found, expected in zip(lying, columns, strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("odd_number", ["", "4x", "1,5"])
def test_random_cells_are_hashed_in_lanes_as_one_by_one(odd_number):
    rng, letters = np.random.default_rng(0), list("09:@AZ[`az{.- ")
    words = ["".join(rng.choice(letters, size)) for size in rng.integers(11, size=3000)]
    numbers = [str(rng.integers(10**size)).zfill(size) for size in rng.integers(1, 7, size=3000)]
    words[::50], numbers[::100] = np.resize(cell_values._EMPTY, 60), [odd_number] * 30
    text = "".join(f"{a}\t{b}\n" for a, b in zip(numbers, words, strict=True)).encode()
    cells = ScannedColumns(scanning.csv_cells(text, "\t", "", 2), {"number": 0, "word": 1})
    number = Field("number", "number", 0.3, (0, 5, 70, 9999, 10_000, 1e6), has_trend=False)
    hashed, part = Hashed((number, Field("word", "category", 0.7)), bits=20), Columns(cells)
    (lying, notes), (columns, expected) = (
        hashed.packed(Records(columns=x)) for x in (part, Columns(dict(cells)))
    )
    np.testing.assert_array_equal(lying.indices, columns.indices)
    assert +notes == +expected and bool(+notes) == (odd_number == "4x")


def test_only_columns_of_few_values_are_lightened(monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"few": rng.integers(4, size=ROWS), "many": rng.integers(900, size=ROWS)})
    labels, found = frame.few % 2 + frame.many % 2 > rng.logistic(1, size=ROWS), []
    for rows in 10**9, 20:
        monkeypatch.setattr("fastlr.choose.columns._ROWS_A_VALUE", rows)
        model = TableClassifier(dict.fromkeys(frame, "category")).fit(frame, labels)
        weights = {x.name: x.weight for x in model._model.featuriser.fields}
        found.append((weights["few"], weights["many"], model.held_out_["log_loss"]))
    (few, many, loss), lightened = found
    assert lightened[0] < few / 4 and lightened[1:] == (many, pytest.approx(loss, 0.005))


@pytest.mark.parametrize("kind", ["text", "table"])
def test_a_model_is_stored_and_exported_whole(kind, tmp_path):
    model = TextClassifier() if kind == "text" else TableClassifier({"count": "number"})
    rows = files.topics if kind == "text" else table
    X, expected = rows(200, seed=1)[0], model.fit(*rows(ROWS))
    model.save(tmp_path / "m")
    model.export(tmp_path / "small")
    spec = importlib.util.spec_from_file_location("small", tmp_path / "small" / "__init__.py")
    spec.loader.exec_module(small := importlib.util.module_from_spec(spec))
    assert is_hashed(model)
    for copy in fastlr.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)), small.load():
        np.testing.assert_allclose(copy.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    "flags", [("--multi-class", "tree"), ("--min-df", 2), ("--target-precision", 0.9)]
)
def test_what_needs_all_rows_gets_them(command, best, flags):
    model, said = trained(command, files.write("a.jsonl", as_rows(ROWS)), *flags, "--memory", "2M")
    assert not is_hashed(model) and f"{ROWS:,} rows" in said
    assert model.held_out_["accuracy"] == pytest.approx(best, abs=0.04)


def test_no_sample_is_drawn_from_a_table_too_wide_for_one(monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 50))).add_prefix("x")
    monkeypatch.delattr("fastlr.data.sampling.Seekable.draw")
    model = TableClassifier(None, LogisticRegression()).fit(frame, frame.x0 + frame.x1 > 0)
    assert not is_hashed(model) and model.score(frame, frame.x0 + frame.x1 > 0) > 0.9


def test_a_target_that_the_sample_can_show_holds_for_new_rows(command, monkeypatch):
    monkeypatch.setattr("fastlr.training.search._ENOUGH_MISTAKES", 20)
    flags = "--target-precision", 0.8, "--class-weight", "balanced"
    model, _ = trained(command, files.write("a.jsonl", as_rows(ROWS)), *flags)
    answers = [(x, y) for x, y in zip(model.predict(NEW[0]), NEW[1], strict=True) if x is not None]
    assert is_hashed(model) and len(answers) > 1000 and np.mean([x == y for x, y in answers]) > 0.8


@pytest.mark.parametrize(("memory", "hashed"), [("4G", False), ("2M", True)])
def test_many_classes_keep_a_vocabulary_where_the_budget_has_room(command, memory, hashed):
    rows = [x | {"label": f"{x['label']}-{k % 2}"} for k, x in enumerate(as_rows(ROWS))]
    files.write("a.jsonl", rows)
    assert is_hashed(trained(command, "a.jsonl", "--memory", memory)[0]) == hashed


def test_an_update_with_more_classes_than_fit_is_refused(command, monkeypatch):
    files.write("a.jsonl", as_rows(ROWS))
    files.write("b.jsonl", [x | {"label": f"new{k % 200}"} for k, x in enumerate(as_rows(2000))])
    trained(command, "a.jsonl", "--solver", "online")
    before = Path("m").read_bytes()
    monkeypatch.setattr("fastlr.training.one_pass.USUAL_MEMORY", 0)
    result = command("update", "m", "b.jsonl", "-o", "m", "--memory", "64M")
    assert result.status == 1 and "whose weights would take" in result.err
    assert Path("m").read_bytes() == before
