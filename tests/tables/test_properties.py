"""What must hold for any table, on seeded tables with columns of every type."""

import datetime
import decimal
import importlib.util
import logging
import subprocess
import sys

import files
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import fastlr
from fastlr import LogisticRegression, TableClassifier

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("one_fold"),
]

START = datetime.datetime(2023, 1, 1)


def moment(x):
    return START + datetime.timedelta(minutes=int(x * 900_000))


# From a level between 0 and 1, which tells something of the label, to a cell.
WRITTEN = {
    "amount": lambda x: int(x * 90_000) + 1000,
    "price": lambda x: round(x * 9, 3),
    "money": lambda x: f"${x * 3000:,.2f}",
    "share": lambda x: f"{x:.1%}",
    "endless": lambda x: "inf" if x > 0.9 else str(round(x * 7, 2)),
    "count": lambda x: int(x * 9),
    "zip": lambda x: f"{int(x * 12) * 917:05}",
    "flag": lambda x: bool(x > 0.5),
    "colour": lambda x: ["red", "Grün", "blue", None][int(x * 4)],
    "version": lambda x: f"2.{int(x * 6)}.1",
    "day": lambda x: f"{moment(x):%d/%m/%Y}",
    "month": lambda x: f"{moment(x):%Y-%m}",
    "logged": lambda x: f"{moment(x):%d/%b/%Y:%H:%M:%S} +0100",
    "tweeted": lambda x: f"{moment(x):%a %b %d %H:%M:%S} PDT {moment(x):%Y}",
    "kanji": lambda x: f"{moment(x):%Y年%m月%d日}",
    "clock": lambda x: f"{START + datetime.timedelta(x):%I:%M %p}",
    "note": lambda x: f"the thing is {['bad', 'fine'][int(x * 2)]} at shop {int(x * 1e6) % 500}",
}
TYPED = {
    "date": lambda x: moment(x).date(),
    "moment": moment,
    "zoned": lambda x: moment(x).replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2))),
    "wait": lambda x: datetime.timedelta(seconds=int(x * 5000)),
    "time": lambda x: (START + datetime.timedelta(minutes=int(x * 1400))).time(),
    "exact": lambda x: decimal.Decimal(f"{x * 9:.3f}"),
    "bytes": lambda x: b"v%d" % int(x * 4),
    "tags": lambda x: ["a", "b"][: int(x * 3)],
    "point": lambda x: [x, 1 - x],
}
STRAYS = "2,5", "1.234,5", "03/25/2024", "75%", "-inf", "lots", "", "1e300", "9:30", "[", "\x01"


def table(seed, makers, count=6, rows=240):
    """Some columns, and the labels. The seeds from 0 on go through all makers."""
    rng, names = np.random.default_rng(seed), list(makers)
    names = [names[(seed * count + k) % len(names)] for k in range(count)]
    levels = rng.random((count, rows))
    columns = {
        x: [makers[x](k) for k in own.tolist()] for x, own in zip(names, levels, strict=True)
    }
    return columns, np.where(levels.mean(axis=0) + rng.normal(0, 0.1, rows) > 0.5, "yes", "no")


def fitted(columns, y):
    return TableClassifier(None, LogisticRegression(3)).fit(columns, y)


@pytest.mark.parametrize("seed", range(3))
def test_a_stray_cell_changes_no_other_row(seed):
    columns, y = table(seed, WRITTEN)
    model = fitted(columns, y)
    for rows in 1, 40:
        expected = model.predict_proba({x: own[:rows] for x, own in columns.items()})
        for stray in STRAYS:
            found = model.predict_proba({x: [stray, *own[:rows]] for x, own in columns.items()})
            np.testing.assert_array_equal(found[1:], expected)


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 2), (0, 6), (1, 6), (2, 6)])
def test_copying_rows_changes_no_kind(seed, count):
    columns, y = table(seed * 6 // count, WRITTEN, count, 600)
    columns["ticket"] = [f"T{k * 7919 % 10007}" for k in range(600)]
    frame, rng = pd.DataFrame(columns), np.random.default_rng(seed)
    kinds = fitted(frame, y).columns_
    draws = [rng.integers(600, size=60), rng.integers(20, size=200)]
    for more in draws + [np.arange(1800) % 600] * (count > 2):
        rows = rng.permutation(np.append(np.arange(600), more))
        assert fitted(frame.iloc[rows], y[rows]).columns_ == kinds


@pytest.mark.parametrize("copies", [300, 9000])
def test_copied_amounts_stay_numbers_with_no_other_column(copies):
    rng = np.random.default_rng(0)
    amounts = rng.integers(1000, 99_999, 3000)
    y, rows = amounts + rng.normal(0, 15_000, 3000) > 50_000, np.arange(3000 + copies) % 3000
    assert fitted({"a": amounts[rows]}, y[rows]).columns_ == {"a": "number"}


@pytest.mark.parametrize("seed", range(2))
def test_every_format_gives_the_same_model(seed, tmp_path):
    columns, y = table(seed, WRITTEN)
    model, rows = fitted(columns, y), pa.table(columns | {"label": y.tolist()}).to_pylist()
    for kind in "csv", "json", "jsonl", "parquet", "xlsx":
        path = files.write(tmp_path / "rows", rows, kind)
        other = fastlr.fit_files(path, LogisticRegression(3), all_columns=True)
        assert other.columns_ == model.columns_
        np.testing.assert_allclose(other.predict_proba(rows), model.predict_proba(rows), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_an_export_agrees_for_every_type(seed, tmp_path):
    columns, y = table(seed, WRITTEN | TYPED)
    (model := fitted(columns, y)).export(tmp_path / "served")
    spec = importlib.util.spec_from_file_location("served", tmp_path / "served" / "__init__.py")
    spec.loader.exec_module(served := importlib.util.module_from_spec(spec))
    assert "ignore" not in model.columns_.values()
    odd = {x: [*STRAYS, *own[len(STRAYS) :]] if x in WRITTEN else own for x, own in columns.items()}
    for form in odd, pa.table(columns), pd.DataFrame(columns), pa.table(columns).to_pylist():
        found = served.load().predict_proba(form)
        np.testing.assert_allclose(found, model.predict_proba(form), atol=1e-5)


def test_infinity_is_in_the_last_bin():
    model = fitted(*table(0, {"a": lambda x: x * 50}, 1))
    high, infinite, low, minus = model.decision_function({"a": [1e9, np.inf, -1e9, -np.inf]})
    assert high == infinite > low == minus


def test_names_that_differ_in_letter_case_are_two_columns(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((400, 2)) * 9, columns=["T", "t"])
    y = frame["T"] > frame["t"]
    frame.assign(label=y).to_csv(path := tmp_path / "rows.csv", index=False)
    fastlr.fit_files(path).save(tmp_path / "m")
    assert fitted(frame, y).score(frame, y) > 0.95 < fastlr.load(tmp_path / "m").score(frame, y)


def test_a_percentage_is_the_same_in_a_workbook_and_in_csv(command):
    columns, y = table(0, {"rate": lambda x: round(x * 1.5, 3)}, 1)
    book = openpyxl.Workbook()
    book.active.append(["rate", "label"])
    for rate, label in zip(columns["rate"], y.tolist(), strict=True):
        book.active.append([rate, label])
        book.active.cell(book.active.max_row, 1).number_format = "0.0%"
    book.save("rows.xlsx")
    pd.DataFrame({"rate": [f"{x:.1%}" for x in columns["rate"]], "label": y}).to_csv("rows.csv")
    found = []
    for trained in "rows.csv", "rows.xlsx":
        command("train", trained, "-o", "m", "--column", "rate=number")
        for new in "rows.csv", "rows.xlsx":
            rows = command("predict", "m", new, "--probability-of", "yes").rows
            found.append([row["probability_of"] for row in rows])
    found.append(fastlr.load("m").predict_proba(columns)[:, 1])  # as pandas reads the workbook
    np.testing.assert_allclose(found, found[:1] * 5, atol=1e-5)


def test_the_library_logs_kinds_in_its_own_words(caplog):
    with caplog.at_level(logging.INFO, "fastlr"):
        fitted(*table(0, WRITTEN))
    assert "columns={name: kind} changes one" in caplog.text
    code = "import fastlr; fastlr.TableClassifier().fit({'a': [1, 2, 3, 4]}, [0, 1, 0, 1])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
    )
