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
    monkeypatch.setattr("fastlr.readers.load._PART_BYTES", 50)
    with pytest.raises(ValueError, match="rows, line 41: "):
        read(CLEAN * 20 + line)


def test_other_refusals(read, monkeypatch):
    with pytest.raises(ValueError, match=r"line 1: .*float32"):
        read(b"1 1:1e39", dtype=np.float32)
    with pytest.raises(ValueError, match="cut or damaged"):
        read(gzip.compress(CLEAN)[:-9])
    with pytest.raises(ValueError, match="no rows"):
        read(b"# nothing\n")
    monkeypatch.setattr("fastlr.spec.limits.LONGEST_LINE", 1000)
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
