import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import load_svmlight_file

from fastlr import DataWarning, load_svmlight

CLEAN = b"1 1:0.5 3:0.001\n-1 2:1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "rows").write_bytes(content)
        return load_svmlight(tmp_path / "rows", **options)

    return read


FORMS = {
    "signs and qid": b"+1 qid:72048431380967004 1:.5 3:1e-3\n-1.0 qid:1 2:+1\n",
    "comments and tabs": b"# title\n\n1\t1:0.5\t3:0.001 # note 4:4\n  \n-1 2:1.",
    "BOM and CRLF": b"\xef\xbb\xbf1 3:0.001 1:0.5 \r\n-1 2:1\r\n",
    "CR": CLEAN.replace(b"\n", b"\r"),
    "gzip": gzip.compress(CLEAN),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "zstd": pa.compress(CLEAN, "zstd", asbytes=True),
}


# By name: gzip's bytes hold the time, and parallel test workers must agree on every test's id.
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file(read, form):
    X, y = read(FORMS[form])
    assert X.toarray().tolist() == [[0.5, 0, 0.001], [0, 1, 0]]
    assert y.tolist() == [1, -1]


@pytest.mark.parametrize(
    "line",
    [
        b"1 4294967297:1",
        b"1 18446744073709551617:1",
        b"1 3:abc",
        b"1 3:nan",
        b"1 3:1e999",
        b"1 7:",
        b"1 7",
        b"1 -2:1",
        b"1 2:1 2:1",
        b"1 2:1,5",
        b"cat 1:1",
        b"1, 1:1",
        b"1 2.5:1",
    ],
)
def test_a_bad_line_is_named(read, line, monkeypatch):
    monkeypatch.setattr("fastlr.read.svmlight_matrix._PART_BYTES", 50)
    with pytest.raises(ValueError, match="rows, line 41: "):
        read(CLEAN * 20 + line)


def test_other_refusals(read, monkeypatch):
    with pytest.raises(ValueError, match=r"line 1: .*float32"):
        read(b"1 1:1e39", dtype=np.float32)
    with pytest.raises(ValueError, match="cut or damaged"):
        read(gzip.compress(CLEAN)[:-9])
    with pytest.raises(ValueError, match="no rows"):
        read(b"# nothing\n")
    monkeypatch.setattr("fastlr.settings.limits.LONGEST_LINE", 1000)
    with pytest.raises(ValueError, match="line 1: longer than the limit"):
        read(b"1" + b" 1:1" * 1000)


def test_width_and_base(read):
    assert read(b"0 1:1", n_features=3, zero_based=True)[0].toarray().tolist() == [[0, 1, 0]]
    with pytest.warns(DataWarning, match="ignored 1 values"):
        assert read(CLEAN, n_features=2)[0].toarray().tolist() == [[0.5, 0], [0, 1]]
    with pytest.warns(DataWarning, match="set zero_based"):
        read(b"0 1:1", n_features=3)


def test_multilabel(read):
    assert read(b"1,3 1:1\n 2:1\n0,0 1:1")[1].toarray().tolist() == [
        [0, 1, 0, 1],
        [0] * 4,
        [1, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    "name", ["a9a", "heart_scale", "agaricus.txt.train", "svmlight_classification.txt"]
)
def test_real_files_read_as_in_scikit_learn(real_file, name):
    (X, y), (expected_X, expected_y) = (
        load_svmlight(real_file(name)),
        load_svmlight_file(real_file(name)),
    )
    assert (expected_X != X).nnz == 0
    np.testing.assert_array_equal(y, expected_y)


COUNTED = b"3 6 4\n0,2 1:0.5 3:1\n 2:1\n1\n"
COUNTED_FORMS = {
    "plain": COUNTED,
    "BOM, CRLF and tabs": b"\xef\xbb\xbf" + COUNTED.replace(b"\n", b" \r\n").replace(b" ", b"\t"),
    "a title and empty lines": b"# title 1 2 3\n\n" + COUNTED.replace(b"\n", b" # note\n\n"),
    "gzip": gzip.compress(COUNTED),
}


@pytest.mark.parametrize("form", COUNTED_FORMS)
def test_a_first_line_of_counts_gives_the_shapes_and_the_base(read, form, command, tmp_path):
    X, Y = read(COUNTED_FORMS[form])
    assert X.toarray().tolist() == [[0, 0.5, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0], [0] * 6]
    assert Y.toarray().tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]
    assert command("train", tmp_path / "rows", "-o", "m", "-q") == (0, "", "")
    facts = command("info", "m", "--json").json
    assert (facts["features"], facts["input"]["index_base"]) == (6, 0)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (b"4 6 4", "line 1: this line counts 4 rows, but the file has 3"),
        (b"2 6 4", "line 1: this line counts 2 rows, but the file has 3"),
        (b"3 3 4", "line 2: the index 3 is past the 3 features .*--index-base 1"),
        (b"\n3 6 2", "line 3: the label 2 is not among the 2 that line 2 counts"),
        (b"3 6 5000001", "line 1: 5,000,001 labels are past the limit of 5,000,000"),
        (b"3 99999999999 4", "line 1: 99,999,999,999 features are past the limit"),
    ],
)
def test_a_file_is_held_to_its_counts(read, counts, message):
    with pytest.raises(ValueError, match=message):
        read(COUNTED.replace(b"3 6 4", counts))


def test_counts_with_indices_from_1_or_with_empty_rows(read):
    assert read(COUNTED.replace(b"3 6", b"3 3"), zero_based=False)[0][0].toarray().tolist() == [
        [0.5, 0, 1]
    ]
    with pytest.warns(DataWarning, match="skipped 1 empty lines that the first line counts"):
        assert read(COUNTED.replace(b"3 6", b"4 6") + b" \n")[0].shape == (3, 6)
