"""A cell means the same in any batch, in the library, the command and an exported folder."""

import datetime
import importlib.util
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import released
from hypothesis import given
from hypothesis import strategies as st

import fastlr
from fastlr import DataWarning, LogisticRegression, TableClassifier
from fastlr.export import standalone
from fastlr.parse import cell_values
from fastlr.parts.columns import as_strings

pytestmark = [
    pytest.mark.filterwarnings("ignore:the column .* may give the label away"),
    pytest.mark.usefixtures("one_fold"),
]

SAVED = Path(__file__).parents[1] / "saved"
RNG = np.random.default_rng(0)
LEVELS = RNG.random(200)
Y = LEVELS + RNG.normal(0, 0.15, 200) > 0.5
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(int(x * 330)) for x in LEVELS]
# The training cells; an open cell, and the same in no doubt; stray cells; the open one as they
# would have it.
CASES = {
    "number": ([f"{x * 3000:,.2f}" for x in LEVELS], "1,500", "1500", ["2,5", "7,25"], "1.5"),
    "date": (
        [f"{day:%d/%m/%Y}" for day in DAYS],
        *("01/11/2024", "2024-11-01", ["03/25/2024", "04/30/2024"], "2024-01-11"),
    ),
}


def fitted(cells, kind=None):
    return TableClassifier(kind and {"a": kind}, LogisticRegression(30)).fit({"a": cells}, Y)


def exported(model, folder):
    model.export(folder)
    spec = importlib.util.spec_from_file_location("exported", folder / "__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.load()


def answers(model, cells):
    return model.predict_proba({"a": cells})[:, 1]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    model = fitted(CASES[request.param][0])
    folder = tmp_path_factory.mktemp("exports") / "served"
    return (model, exported(model, folder)), *CASES[request.param][1:]


def test_a_stray_cell_changes_no_other_row_and_is_counted(case):
    models, cell, plain, strays, turned = case
    for model in models:
        assert abs(answers(model, [plain]) - answers(model, [turned])) > 0.1
        for batch in [cell, strays[0]], [cell] * 40 + strays:
            with pytest.warns(UserWarning, match=f"^{batch.count(strays[0]) + (len(batch) > 2)} c"):
                assert answers(model, batch)[0] == answers(model, [plain])


def test_rows_that_nearly_all_show_another_spelling_are_read_so(case):
    models, cell, _, strays, turned = case
    for model in models:
        with pytest.warns(UserWarning, match="its first rows show"):
            assert answers(model, [cell, *strays])[0] == answers(model, [turned])


def test_the_first_rows_of_each_file_settle_all_of_it(case, command, monkeypatch):
    monkeypatch.setattr("fastlr.predict.stream.PART_BYTES", 2000)
    (model, _), cell, plain, strays, turned = case
    model.save("m")
    for name, cells in (
        ("other", strays * 200 + [cell] * 900),
        ("usual", [cell] * 1100 + strays * 400),
    ):
        pd.DataFrame({"a": cells, "b": 1}).to_csv(f"{name}.tsv", sep="\t", index=False)
    result = command("predict", "m", "other.tsv", "usual.tsv", "--probability-of", "True")
    found = np.array([row["probability_of"] for row in result.rows])
    np.testing.assert_allclose(found[400:1300], answers(model, [turned])[0])
    np.testing.assert_allclose(found[1300:2400], answers(model, [plain])[0])
    assert "its first rows show" in result.err
    assert "800 cells of the column 'a'" in result.err


@pytest.mark.parametrize(
    ("cells", "plain", "stray"),
    [
        ([f"{1000 + x * 8000:,.0f}" for x in LEVELS], np.round(1000 + LEVELS * 8000), "2,5"),
        (
            [f"{int(x * 12) + 1:02}/0{k % 9 + 1}/2024" for k, x in enumerate(LEVELS)],
            [f"2024-{int(x * 12) + 1:02}-0{k % 9 + 1}" for k, x in enumerate(LEVELS)],
            "25/03/2024",
        ),
    ],
    ids=CASES,
)
def test_one_stray_cell_in_training_does_not_turn_the_column(cells, plain, stray):
    with pytest.warns(DataWarning) as said:
        model = fitted([stray, *cells[1:]])
        np.testing.assert_array_equal(answers(model, cells), answers(model, plain))
    assert any(str(x.message).startswith("1 cells of the column 'a'") for x in said)


def test_a_weight_is_read_as_the_first_rows_of_its_file_show(command, monkeypatch):
    monkeypatch.setattr("fastlr.loading.plain_part_bytes", lambda memory: 2000)
    for name, weights in ("comma", ("0,5", "1,500")), ("point", ("0.5", "1.5")):
        rows = [f"yes\tsome text\t{weights[0]}\n"] * 300 + [f"no\tsome text\t{weights[1]}\n"] * 900
        Path("rows").write_text("label\ttext\tw\n" + "".join(rows))
        command("train", "rows", "-o", name, "--weight-column", "w", "-C", 1)
    comma, point = (fastlr.load(x).decision_function(["some text"]) for x in ("comma", "point"))
    assert comma == point


WAITS = pd.Series(np.array(LEVELS * 5000, "m8[s]"))


def test_a_duration_is_the_same_in_any_unit_or_writing(command, tmp_path):
    model = fitted(WAITS)
    expected, served = answers(model, WAITS), exported(model, tmp_path / "served")
    assert np.ptp(expected) > 0.8
    for cells in (
        *(WAITS.astype(f"m8[{unit}]") for unit in ("ms", "us", "ns")),
        WAITS.astype("category"),
        WAITS.to_numpy().astype("m8[ms]"),
        pa.array(WAITS).cast(pa.duration("ms")),
        pl.from_pandas(WAITS.astype("m8[ns]")),
        list(WAITS.dt.to_pytimedelta()),
        WAITS.astype(str),
        WAITS.dt.total_seconds(),
    ):
        np.testing.assert_array_equal(answers(model, cells), expected)
        np.testing.assert_allclose(answers(served, cells), expected, atol=1e-6)
    np.testing.assert_array_equal(answers(fitted(WAITS.astype("m8[ns]")), WAITS), expected)
    assert answers(model, WAITS[:0]).shape == (0,)
    assert any(x.startswith("a from 0:") for x, _ in model.explain({"a": WAITS[0]}).contributions)

    model.save("m")
    pd.DataFrame({"a": WAITS.astype("m8[ms]")}).to_parquet("new.parquet")
    rows = command("predict", "m", "new.parquet", "--probability-of", "True").rows
    np.testing.assert_allclose([row["probability_of"] for row in rows], expected)


@given(st.lists(st.timedeltas(datetime.timedelta(-9000), datetime.timedelta(9000)), min_size=1))
def test_seconds_are_pythons(spans):
    typed = pa.array(spans).cast(pa.duration("ns"))
    for cells in typed, list(map(str, spans)), list(map(str, map(pd.Timedelta, spans))):
        strings = as_strings(cells)
        found = cell_values.numbers_of(cell_values.in_seconds(strings)).numbers
        np.testing.assert_allclose(found, [x.total_seconds() for x in spans], 1e-14, 1e-9)
        again = [float(standalone._in_seconds(cell)) for cell in strings.to_pylist()]
        np.testing.assert_allclose(again, found, 1e-14)


TYPED = {
    "duration": WAITS.astype("m8[ms]"),
    "time": pd.Series([datetime.time(int(x * 24), k % 60) for k, x in enumerate(LEVELS)]),
    "period": pd.Series(pd.to_datetime(DAYS).to_period("M")),
    "cut": pd.Series(pd.cut(np.where(LEVELS > 0.97, np.nan, LEVELS * 9), [-1, 3, 5, 9])),
    "cut floats": pd.Series(pd.cut(LEVELS, 4)),
    "cut dates": pd.Series(pd.cut(pd.to_datetime(DAYS), 3)),
}


@pytest.mark.parametrize("kind", [None, "category", "text"])
@pytest.mark.parametrize("name", TYPED)
def test_an_export_and_an_explanation_agree_on_typed_columns(name, kind, tmp_path):
    frame, model = pd.DataFrame({"a": TYPED[name], "b": "x"}), fitted(TYPED[name], kind)
    expected, served = model.predict_proba(frame), exported(model, tmp_path / "served")
    assert np.ptp(expected) > 0.5
    assert kind or model.columns_["a"] == ("category" if "cut" in name else "number")
    np.testing.assert_allclose(served.predict_proba(frame), expected, atol=1e-6)
    if kind != "text":
        rows = frame[:9].to_dict("records")
        np.testing.assert_allclose(served.predict_proba(rows), expected[:9], atol=1e-6)
        assert model.explain(rows[0], True).probability == pytest.approx(expected[0, 1])


@pytest.mark.parametrize("name", ["table", "table-two-classes"])
def test_a_stored_model_of_typed_columns_is_exported_with_its_answers(name, tmp_path):
    model = fastlr.load(SAVED / "2a93291" / f"{name}.fastlr")
    with warnings.catch_warnings(action="ignore"):
        found = exported(model, tmp_path / "served").predict_proba(released.TABLE)
        np.testing.assert_allclose(found, model.predict_proba(released.TABLE), atol=1e-6)


def test_a_stored_model_of_version_3():
    model = fastlr.load(SAVED / "v3-durations.fastlr")
    waits = [datetime.timedelta(seconds=x) for x in (300, 4000)]
    assert answers(model, waits) == pytest.approx([0.018491, 0.96447], abs=1e-5)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_list_of_ids_is_no_vector_in_a_batch_of_one(suffix, command, either_parser):
    lists = [[16777217] if y else [16777216, 5][: k % 2 + 1] for k, y in enumerate(Y)]
    model = fitted(lists)
    expected = answers(model, [[16777217], [1, 2]])[0]
    assert answers(model, [[16777217]]) == expected > 0.9
    model.save("m")
    frame = pd.DataFrame({"a": [[16777217]]})
    frame.to_json("new.jsonl", orient="records", lines=True)
    frame.to_parquet("new.parquet")
    assert command("predict", "m", f"new.{suffix}").rows[0]["probability"] == expected


def test_a_large_code_is_the_same_beside_a_fraction():
    model = fitted(np.where(Y, 1e10, 7.0), "category")
    assert answers(model, [1e10, 0.5])[0] == answers(model, [1e10]) > 0.9


@pytest.mark.parametrize("cells", [("3.1", "3.10", "3.9"), ("250", "250.0"), ("3.1", "3.10")])
def test_categories_that_differ_in_their_last_zeros(cells, tmp_path):
    column = {"a": [cells[k % len(cells)] for k in range(200)]}
    labels = [cell == cells[0] for cell in column["a"]]
    TableClassifier(None, LogisticRegression(30)).fit(column, labels).save(tmp_path / "m")
    for model in (loaded := fastlr.load(tmp_path / "m")), exported(loaded, tmp_path / "served"):
        assert list(model.predict(column)) == labels


def test_zeros_that_tell_nothing_leave_a_column_numbers():
    cells = [f"{round(x, 1):.{1 + k % 2}f}" for k, x in enumerate(LEVELS)]
    assert fitted(cells).columns_ == {"a": "number"}


def test_a_symbol_before_a_number_is_no_minus():
    cells = ["∼5", "√2", "∆7", "(5", "-5)", "(5)3", "−5", "(5)", "€ 1’234", "($5.5)"]
    wanted = [np.nan] * 6 + [-5, -5, 1234, -5.5]
    found = cell_values.numbers_of(as_strings(cells))
    assert found.unread == 6
    for numbers in found.numbers, standalone._numbers(cells):
        np.testing.assert_array_equal(numbers, wanted)
