"""Whatever belongs to a row stays with it, wherever the row goes."""

import dataclasses
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastlr.data.dataset import OnDisk, gather
from fastlr.errors import InputError
from fastlr.featurise.ngrams import Ngrams
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.parts.passthrough import key_of
from fastlr.parts.records import Records
from fastlr.read.opening import Files
from fastlr.read.request import Request
from fastlr.read.source import Source
from fastlr.settings.recipe import Recipe

ROWS = 600
COUNTER = Ngrams(Recipe(ngrams=1, weighting="count", norm=None))


def records():
    """Everything about row k tells k."""
    numbers = range(ROWS)
    labels = Labels.from_lists([[k, -k - 1][: k % 3] for k in numbers])
    plain = Records.of(["é " * (k % 50) for k in numbers], labels, {"id": list(map(str, numbers))})
    typed = {"score": pa.array([k / 2 if k % 5 else None for k in numbers])}
    return dataclasses.replace(
        plain,
        columns=Columns({**plain.columns.arrays, **typed}),
        grades=np.arange(ROWS) / 9,
        sample_weight=np.arange(ROWS) / 7,
        keys=np.arange(ROWS, dtype=np.uint32) * 3,
    )


def assert_rows(part, expected):
    expected = list(expected)
    assert part.columns.arrays["id"].to_pylist() == list(map(str, expected))
    assert part.columns.arrays["score"].to_pylist() == [k / 2 if k % 5 else None for k in expected]
    assert part.sample_weight.tolist() == [k / 7 for k in expected]
    assert part.grades.tolist() == [k / 9 for k in expected]
    assert part.keys.tolist() == [3 * k for k in expected]
    assert part.labels.per_row.tolist() == [k % 3 for k in expected]
    names = [part.labels.names[k] for k in part.labels.ids]
    assert names == [name for k in expected for name in [k, -k - 1][: k % 3]]
    batch = COUNTER.transform(part) if isinstance(part, Records) else part
    assert np.diff(batch.indptr).tolist() == [int(k % 50 > 0) for k in expected]
    assert batch.values.tolist() == [k % 50 for k in expected if k % 50]


@pytest.fixture(params=["records", "batch"])
def part(request):
    return records() if request.param == "records" else COUNTER.transform(records())


def test_these_tests_know_every_field(part):
    fields = {field.name for field in dataclasses.fields(Part)}
    assert fields == part.metadata().keys()
    assert fields == {"columns", "labels", "grades", "sample_weight", "keys", "first_row"}


def test_runs_masks_and_joins(part):
    wanted = np.arange(ROWS) % 7 < 2
    assert_rows(part.run(40, 90).run(5, 20), range(45, 60))
    assert_rows(part.take(wanted), np.flatnonzero(wanted).tolist())
    assert_rows(part.take(wanted & False), [])
    assert_rows(pickle.loads(pickle.dumps(part.run(3, 9))), range(3, 9))
    joined = part.concatenate([part.run(500, 510), part.run(0, 0), part.run(7, 9)])
    assert_rows(joined, [*range(500, 510), 7, 8])


@pytest.mark.parametrize("part", ["batch"], indirect=True)
def test_through_the_disk(part):
    data = gather([part.run(k, k + 100) for k in range(0, ROWS, 100)], 30_000, 1).mixed()
    deal = list(data.parts(np.random.default_rng(0)))
    assert isinstance(data, OnDisk)
    assert sorted(np.concatenate([places for places, _ in deal])) == list(range(ROWS))
    for places, assigned in deal:
        assert_rows(assigned, places.tolist())


@pytest.mark.parametrize("memory", [1 << 12, 1 << 30])
def test_rows_without_a_weight_weigh_one_beside_rows_with_one(part, memory):
    parts = [dataclasses.replace(part.run(0, 2), sample_weight=None), part.run(14, 15)]
    pieces = [piece for _, piece in gather(parts * 30, memory, 1).parts()]
    assert part.concatenate(pieces).sample_weight.tolist() == [1, 1, 2] * 30


def test_rows_without_keys_keep_those_of_their_numbers(part):
    part = dataclasses.replace(part, keys=None, first_row=1000)
    np.testing.assert_array_equal(part.run(10, 20).row_keys, part.row_keys[10:20])
    np.testing.assert_array_equal(part.take(np.arange(ROWS) > 9).row_keys, part.row_keys[10:])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "fasttext"])
def test_a_column_of_a_file_goes_along_as_typed(kind, tmp_path):
    rows = [{"id": f"{k:05}", "label": "ab"[k % 2] * (k != 3), "text": "a b"} for k in range(9)]
    path = tmp_path / "rows"
    forms = {
        "csv": "id,label,text\n" + "".join(",".join(row.values()) + "\n" for row in rows),
        "jsonl": "\n".join(map(json.dumps, rows)),
        "fasttext": "__label__a text",
    }
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(forms[kind])

    def ids():
        files = Files([Source(str(path), "rows")], Request(passthrough=("ID",)), 200, 1)
        columns = (COUNTER.transform(part).columns.strings(key_of("ID")) for part in files)
        return [cell for column in columns for cell in column.to_arrow().to_pylist()]

    if kind == "fasttext":
        with pytest.raises(InputError, match="no column 'ID'"):
            ids()
    else:
        assert ids() == [f"{k:05}" for k in range(9) if k != 3]  # that row has no label
