import copy

import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse as sp

from fastlr import LogisticRegression

X, y = reference.problem()
X.data = np.ceil(np.abs(X.data) * 2)
CLEAN = LogisticRegression().fit(X, y)


def with_int64(X):
    X = X.copy()
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def unsorted(X):
    order = np.concatenate(
        [np.arange(a, b)[::-1] for a, b in zip(X.indptr, X.indptr[1:], strict=False)]
    )
    return sp.csr_matrix((X.data[order], X.indices[order], X.indptr), X.shape)


def duplicated(X):
    return sp.csr_matrix((np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), X.indptr * 2), X.shape)


def read_only(X):
    X = X.copy()
    for array in X.data, X.indices, X.indptr:
        array.flags.writeable = False
    return X


def strided(X):
    X = X.copy()
    X.data = np.repeat(X.data, 2)[::2]
    return X


FORMS = [
    *(with_int64, unsorted, duplicated, read_only, strided),
    *(sp.csc_matrix, sp.coo_array, sp.lil_matrix, sp.dok_array, sp.bsr_matrix, sp.csr_array),
    lambda X: X.astype(np.int8),
    lambda X: X.toarray(),
    lambda X: np.asfortranarray(X.toarray()),
    lambda X: X.toarray().tolist(),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_model_and_is_left_untouched(form):
    changed = form(X)
    before = copy.deepcopy(changed)
    model = LogisticRegression().fit(changed, y)
    np.testing.assert_allclose(model.coef_, CLEAN.coef_, atol=1e-12)
    np.testing.assert_allclose(model.predict_proba(changed), CLEAN.predict_proba(X), atol=1e-12)
    if getattr(changed, "format", None) in ("csr", "csc"):
        for name in "data", "indices", "indptr":
            np.testing.assert_array_equal(getattr(changed, name), getattr(before, name))


def test_bool_data_and_data_frames():
    expected = LogisticRegression().fit((X != 0).astype(float), y).coef_
    np.testing.assert_array_equal(LogisticRegression().fit(X != 0, y).coef_, expected)
    frame = pd.DataFrame(X.toarray()).add_prefix("x")
    model = LogisticRegression().fit(frame, y)
    assert list(model.feature_names_in_) == list(frame.columns)
    np.testing.assert_array_equal(model.coef_, CLEAN.coef_)


@pytest.mark.parametrize("form", [unsorted, duplicated])
def test_large_matrices_too(form):
    X, y = reference.text_like()
    expected = LogisticRegression().fit(X, y)
    np.testing.assert_allclose(
        LogisticRegression().fit(form(X), y).coef_, expected.coef_, atol=1e-4
    )


@pytest.mark.parametrize(
    "action", [lambda X: LogisticRegression().fit(X, y), CLEAN.predict, CLEAN.predict_proba]
)
@pytest.mark.parametrize(
    ("array", "value"),
    [
        ("indices", -1),
        ("indices", 15),
        ("indices", 2**31 - 1),
        ("data", np.nan),
        ("data", -np.inf),
        ("data", 1e200),
    ],
)
def test_a_bad_entry_names_its_row(action, array, value):
    bad = X.copy()
    getattr(bad, array)[bad.indptr[7]] = value
    with pytest.raises(ValueError, match="row 7 "):
        action(bad)


@pytest.mark.parametrize("action", [lambda X: LogisticRegression().fit(X, y), CLEAN.predict])
def test_bad_structure_is_refused(action):
    falling, wrapped, by_column, entries = X.copy(), with_int64(X), X.tocsc(), X.tocoo(True)
    falling.indptr[8] = 0
    wrapped.indices[X.indptr[7]] = 2**32 + 1
    by_column.indices[0] = 10**6
    entries.col[X.indptr[7]] = -3
    for bad, place in (
        (falling, "row 7"),
        (wrapped, "row 7"),
        (by_column, "column 0"),
        (entries, "row 7"),
    ):
        with pytest.raises(ValueError, match=place):
            action(bad)


def test_a_huge_width_costs_little():
    wide = sp.csr_matrix(([1.0, 1, 1, 1], [0, 2_000_000_000] * 2, range(5)), (4, 2_000_000_001))
    for solver in "auto", "sgd":
        model = LogisticRegression(solver=solver).fit(wide, [0, 1, 0, 1])
        assert model.predict(wide).tolist() == [0, 1, 0, 1]
        assert model.coef_.shape == (1, 2_000_000_001)
        assert model.coef_.nnz == 2
