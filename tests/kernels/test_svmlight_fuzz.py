"""The svmlight parser against scikit-learn's and Python's, and on noise."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

from fastlr import load_svmlight
from fastlr.errors import InputError

numbers = st.one_of(
    st.builds(
        format, st.floats(-1e100, 1e100), st.sampled_from(["", "g", ".16g", ".18e", ".25f", "+.3E"])
    ),
    st.from_regex(
        r"[-+]?([0-9]{1,22}\.?[0-9]{0,22}|\.[0-9]{1,22})(e[-+]?[0-9]{1,2})?", fullmatch=True
    ),
    st.sampled_from(["9007199254740993", "0.1e1", "4.9e-324", "1e-400", "18446744073709551616"]),
)
rows = st.tuples(numbers, st.dictionaries(st.integers(0, 300), numbers, max_size=8))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "rows.svm"


@given(
    st.lists(rows, min_size=1, max_size=6),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["\n", "\r\n", " # note\n"]),
)
def test_every_number_is_the_one_that_scikit_learn_reads(path, rows, gap, end):
    lines = [
        gap.join([label, *(f"{j}:{x}" for j, x in sorted(row.items()))]) for label, row in rows
    ]
    path.write_bytes(end.join(lines).encode())
    X, y = load_svmlight(path, n_features=301, zero_based=True)
    expected_X, expected_y = load_svmlight_file(path, n_features=301, zero_based=True)
    np.testing.assert_array_equal(X.toarray(), expected_X.toarray())
    np.testing.assert_array_equal(y, expected_y)


def test_many_random_doubles_round_trip(path):
    values = np.random.default_rng(0).lognormal(0, 25, 20_000)
    path.write_text("".join(f"1 1:{x!r} 2:{x:.18e}\n" for x in values.tolist()))
    np.testing.assert_array_equal(load_svmlight(path)[0].toarray(), np.c_[values, values])


PIECES = [
    *b"0 1 9 : : , . - + e # qid: nan 99999999999".split(),
    b" ",
    b" ",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
]


@given(
    st.one_of(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.binary(max_size=40))
)
def test_noise_is_read_soundly_or_refused(path, content):
    path.write_bytes(b"1 1:1\n" + content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            X, _ = load_svmlight(path)
    except InputError as error:
        assert ", line " in str(error) or "multilabel" in str(error)
    else:
        X.check_format(full_check=True)
        assert np.isfinite(X.data).all()
