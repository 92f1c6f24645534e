"""Cells as numbers, dates, categories and vectors, against Python's own reading."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fastlr.choose.column_kinds import SampledColumn
from fastlr.kernels.arrays import Rows
from fastlr.parse import cell_values
from fastlr.parse.cells_kernel import bin_values, join_terms
from fastlr.parts.columns import as_strings, as_vectors
from fastlr.settings.limits import HASHED_FEATURES

NAN = float("nan")


@pytest.mark.parametrize(
    ("cells", "numbers", "strays", "doubtful"),
    [
        (["1", " -2.5 ", "+.5", "1e3", "1.5E-2", "007"], [1, -2.5, 0.5, 1000, 0.015, 7], 0, 0),
        (["$1,200.50", "12 %", "(3)", "−4", "€ 5"], [1200.5, 12, -3, -4, 5], 0, 0),
        (["1,5", "1.234,5", "1.234", "1,234"], [1.5, 1234.5, 1234, 1.234], 0, 0),
        (["1 234,5", "1'234", "1\u202f234", "1.234.567"], [1234.5, 1234, 1234, 1234567], 0, 0),
        (["1,234", "2.5", "1,234,567"], [1234, 2.5, 1234567], 0, 0),
        (["1,234", "17", "1.234"], [1234, 17, 1.234], 0, 1),
        (["inf", " -Inf", "+Infinity", "∞", "2"], [np.inf, -np.inf, np.inf, np.inf, 2], 0, 0),
        (["0,125", "3"], [0.125, 3], 0, 0),
        (["", "NA", "n/a", "null", "1"], [NAN] * 4 + [1], 0, 0),
        (["many", "1.2.3", "1 2", "3-4", "info", "1e", "12kg", "1e999"], [NAN] * 8, 8, 0),
    ],
)
def test_numbers(cells, numbers, strays, doubtful):
    found, _ = SampledColumn("a", as_strings(cells), None).read_as("number")
    np.testing.assert_array_equal(found.numbers, numbers)
    assert (found.unread, found.doubtful) == (strays, doubtful)


@given(st.lists(st.floats(-1e30, 1e30).map(lambda x: round(x, 3)) | st.floats(1e-30, 1e30)))
def test_typed_numbers_are_themselves_whatever_training_wrote(numbers):
    for cells in numbers, pa.array(numbers, pa.float64()):
        found = cell_values.numbers_of(as_strings(cells), cell_values.DECIMAL_COMMA)
        np.testing.assert_allclose(found.numbers, numbers, rtol=1e-14)


FORMS = {
    "%Y-%m-%d %H:%M:%S": 1,
    "%Y-%m-%dT%H:%M:%S.%fZ": 1,
    "%Y/%m/%d %H:%M": 60,
    "%d.%m.%Y": 86400,
    "%d/%m/%Y %H:%M:%S": 1,
    "%m/%d/%y %I:%M %p": 60,
    "%d-%b-%Y": 86400,
    "%B %d, %Y": 86400,
    "%a, %d %b %Y %H:%M:%S GMT": 1,
    "%Y%m%d": 86400,
    "%d/%b/%Y:%H:%M:%S +0000": 1,
    "%a %b %d %H:%M:%S +0000 %Y": 1,
    "%a %b %d %H:%M:%S UTC %Y": 1,
    "%Y%m%dT%H%M%S": 1,
    "%Y%m%dT%H%M%SZ": 1,
    "%Y年%m月%d日": 86400,
}
MOMENTS = st.datetimes(datetime.datetime(1971, 1, 1), datetime.datetime(2060, 1, 1))


@given(st.lists(MOMENTS), st.sampled_from(sorted(FORMS)))
def test_dates(moments, form):
    moments = [datetime.datetime(2024, 1, 31)] * 2 + moments  # which show the order
    cells = as_strings([moment.strftime(form) for moment in moments])
    found, _ = SampledColumn("a", cells, None).read_as("date")
    seconds = np.array(moments, "M8[us]").astype("M8[s]").astype(np.int64)
    np.testing.assert_array_equal(found.numbers, seconds // FORMS[form] * FORMS[form])
    assert found.unread == found.doubtful == 0


def test_zones_unix_times_and_what_is_no_date():
    same = ["2024-03-01 02:30+02:30", "2024-02-29T19:00:00-0500", "1709251200", "1709251200000"]
    same += [
        "2024-03",
        "March 2024",
        "Thu Feb 29 16:00:00 PST 2024",
        "[29/Feb/2024:20:30:00 -0330]",
    ]
    found = cell_values.dates_of(
        as_strings([*same, "2023-02-29", "13/13/2024", "soon", "5", "1.2.3.4:x", "1234-05"])
    )
    np.testing.assert_array_equal(found.numbers, [1709251200] * 8 + [NAN] * 6)
    assert found.unread == 6


def test_an_open_order_is_that_of_training_or_else_is_counted():
    cells = as_strings(["01/02/2024", "03/03/2024"])
    assert cell_values.dates_of(cells).doubtful == 1
    assert cell_values.dates_of(cells, cell_values.DAY_FIRST).numbers[0] == 1706745600


@given(st.lists(st.text("0123456789.,:-+/ eTZjan(%é", max_size=24), min_size=1))
def test_any_cell_is_read_or_counted(cells):
    array = as_strings(cells)
    for found in cell_values.numbers_of(array), cell_values.dates_of(array):
        filled = cell_values.hashes_of(array) != 0
        assert found.unread == np.count_nonzero(np.isnan(found.numbers) & filled)
        assert not np.isinf(found.numbers).any()


def test_spellings_of_one_category():
    groups = [
        ["Red", " red ", "RED"],
        ["7", "7.0", 7, 7.0],
        ["70"],
        ["true", True],
        ["Café", "CAFÉ"],
    ]
    hashes = [set(cell_values.hashes_of(as_strings(group)).tolist()) for group in groups]
    assert all(len(each) == 1 for each in hashes)
    assert len(set.union(*hashes)) == len(groups)
    assert not cell_values.hashes_of(as_strings(["", None, NAN, "NA", " "])).any()


def test_vectors_typed_and_written():
    lists = [[1, 2.5], None, [-3, 4e-2]]
    written = as_strings(["[1, 2.5]", "", "[-3.  4e-02]"])
    for array in as_vectors(lists), as_vectors(pa.array(lists)), written:
        lengths, numbers = cell_values.vectors_of(array)
        assert lengths.tolist() == [2, 0, 2]
        np.testing.assert_array_equal(numbers, np.float32([1, 2.5, -3, 4e-2]))


@pytest.mark.parametrize("count", [2, 3, 12, 17, 33])
def test_bins_and_trend_match_numpy(count):
    rng = np.random.default_rng(0)
    knots = np.sort(rng.lognormal(size=count))
    numbers = np.append(rng.normal(1, 3, 700), [*knots, np.inf, -np.inf])
    bins, trend = np.empty(len(numbers), np.uint64), np.empty(len(numbers), np.float32)
    bin_values(numbers, knots, bins, trend)
    np.testing.assert_array_equal(bins, np.searchsorted(knots[1:-1], numbers, "right") + 1)
    np.testing.assert_allclose(
        trend, np.interp(numbers, knots, np.linspace(-1, 1, count)), atol=1e-6
    )


def test_terms_in_one_bucket_are_added_up():
    rng, count = np.random.default_rng(0), 7000  # more rows than a mark can tell apart
    kinds = rng.integers(40, size=(5, count))
    buckets = rng.integers(HASHED_FEATURES, size=40, dtype=np.int32)[kinds]
    terms = rng.integers(3, size=kinds.shape).astype(np.float32)

    def hashed(slots):
        out = Rows(np.empty(count + 1, np.int64), *(np.empty(6 * count, x) for x in ("i4", "f4")))
        scratch = np.empty(slots, np.int64), np.empty(1 << 14, np.uint8)
        pairs = np.empty((0, count), np.uint64), 0.0, np.uint64(40)
        join_terms(buckets.T.copy(), terms.T.copy(), *pairs, *scratch, out)
        return sp.csr_matrix((out.values, out.indices, out.indptr), (count, HASHED_FEATURES))

    merged, plain = hashed(64), hashed(0)
    assert plain.nnz == np.count_nonzero(terms) > merged.nnz
    plain.sum_duplicates()
    assert merged.nnz == plain.nnz
    assert not (merged != plain).nnz


RNG, ROWS = np.random.default_rng(0), 4000
CODES = RNG.integers(300, size=ROWS)
LABELS = (RNG.random(ROWS) < RNG.random(300)[CODES]).astype(int)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("a", np.arange(ROWS), "ignore"),
        ("ticket_id", RNG.permutation(10**7)[:ROWS], "ignore"),
        ("a", [f"{k * 2654435761:x}" for k in range(ROWS)], "ignore"),
        ("a", ["same"] * ROWS, "ignore"),
        ("a", [""] * ROWS, "ignore"),
        ("a", CODES, "category"),
        ("a", RNG.integers(10**5, 10**6, 80)[RNG.integers(80, size=ROWS)], "category"),
        ("a", [f"{k:05}" for k in RNG.integers(900, size=ROWS)], "category"),
        ("a", RNG.choice(["New York", "Oslo"], ROWS), "category"),
        ("a", RNG.random(ROWS) < 0.5, "category"),
        ("a", RNG.integers(18, 90, ROWS), "number"),
        ("a", RNG.integers(20, 120, ROWS) * 1000, "number"),
        ("a", (RNG.lognormal(3, 2, ROWS) * (1 + LABELS)).astype(int), "number"),
        ("a", RNG.integers(10**8, size=ROWS), "number"),
        ("a", ["many" if k % 50 == 0 else k / 7 for k in range(ROWS)], "number"),
        ("a", ["unknown" if k % 2 else k / 7 for k in range(ROWS)], "number"),
        ("created", 1_600_000_000 + RNG.integers(10**7, size=ROWS), "date"),
        ("a", (np.datetime64("2020-01-01") + CODES).astype(str), "date"),
        ("a", [f"the printer on floor {k % 9} is broken" for k in range(ROWS)], "text"),
        ("a", [f"{k % 24:02}:{k % 60:02}:{k * 7 % 59:02}" for k in range(ROWS)], "number"),
        ("a", [f"{k} days 00:01:30" for k in range(ROWS)], "number"),
        ("a", RNG.choice(["30 days", "90 days", "1 year"], ROWS), "category"),
        ("a", [f"{k % 12 + 1}:{k % 59:02} {'AP'[k % 7 % 2]}M" for k in range(ROWS)], "number"),
        ("a", [f"{k % 3 + 1}.{k % 5 + 1}.{k % 7 + 1}" for k in range(ROWS)], "category"),
        ("a", [f"{k % 3 + 9}.{k % 5 + 1}.{k % 7 + 10}" for k in range(ROWS)], "category"),
        ("app version", RNG.choice(["1.9", "1.10", "2.1"], ROWS), "category"),
        ("a", [f"{k % 28 + 1}.{k % 11 + 1}.{k % 3 + 22}" for k in range(ROWS)], "date"),
        ("a", [f"{k % 9 + 1:02}.{k % 11 + 1:02}.24" for k in range(ROWS)], "date"),
        ("a", [f"{2020 + k % 5}-{k % 12 + 1:02}" for k in range(ROWS)], "date"),
        (
            "a",
            RNG.choice(["Bank transfer (automatic)", "Sent by the post office"], ROWS),
            "category",
        ),
        ("a", RNG.choice(["0%", "50%"], ROWS), "number"),
        ("a", ["inf" if k % 3 else k for k in range(ROWS)], "number"),
        ("__index_level_0__", RNG.integers(900, size=ROWS), "ignore"),
        ("a", [f"[{k}, 0.5, 1]" for k in range(ROWS)], "vector"),
    ],
)
def test_the_rule(name, cells, kind):
    cells = cells if isinstance(cells, list) else cells.tolist()
    assert SampledColumn(name, as_strings(cells), LABELS).kind_by_rule()[0] == kind
