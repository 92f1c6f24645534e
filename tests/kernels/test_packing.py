"""Packed rows are the rounded ones to every kernel, and signatures are those of a plain program."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fastlr.data.packing import packed_rows, row_norms, unpacked
from fastlr.data.passages import HeldOutIndex
from fastlr.data.passages_kernel import PASSAGE
from fastlr.data.validation import from_csr
from fastlr.export.standalone import _rounded
from fastlr.kernels.arrays import PACKED_FEATURES, rounded_to_bits
from fastlr.model.flat import Flat
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.solve import passes
from fastlr.solve.wave import Wave


def packed(batch):
    return Batch.of(batch, packed_rows(batch.arrays), batch.n_features)


def batch_of(rows, values=None, width=PACKED_FEATURES):
    indices = np.concatenate(rows).astype(np.int32)
    values = np.ones(len(indices), np.float32) if values is None else values
    indptr = np.cumsum([0, *map(len, rows)])
    return from_csr(sp.csr_matrix((values, indices, indptr), (len(rows), width)))


FLOATS = st.floats(-100, 100, width=32, allow_subnormal=False).filter(bool)


@given(st.lists(st.tuples(st.integers(0, PACKED_FEATURES - 1), FLOATS), min_size=1))
def test_packing_rounds_the_values_and_keeps_the_features(entries):
    features, values = (np.array(x) for x in zip(*entries, strict=True))
    rows = packed(batch_of([features], values.astype(np.float32)))
    np.testing.assert_array_equal(unpacked(rows).indices, features)
    np.testing.assert_array_equal(unpacked(rows).values, _rounded(values))
    np.testing.assert_allclose(row_norms(rows), np.square(_rounded(values), dtype=float).sum())


def test_narrow_lanes_of_packed_rows_give_the_gradient_of_the_formula():
    X, y = reference.problem(classes=3, density=0.7)
    rows = packed(from_csr(X.astype(np.float32))).with_targets(
        Labels(y.astype("i4"), range(3)), None
    )
    wave = Wave.of(3, binary=False, softmax=False, narrow_blocks=1)
    coef = np.random.default_rng(0).normal(size=(X.shape[1], 3))
    weights = wave.pack(coef, np.zeros(3), np.float32)
    sums = passes.fun_grad(rows, passes.Context(wave, 1.0, 1), np.arange(1), weights, None)
    values = _rounded(X.toarray())
    residuals = (y[:, None] == np.arange(3)) - 1 / (1 + np.exp(-values @ coef))
    assert wave.width == 4
    np.testing.assert_allclose(sums.neg_grad[0, :-1, :3], values.T @ residuals, atol=1e-4)


@pytest.mark.parametrize("bits", [2, 23])
def test_sparse_weights_score_as_the_product_does(bits):
    """Weights of few bits are kept in 16."""
    rng, X = np.random.default_rng(0), reference.problem(density=0.3)[0].astype(np.float32)
    weights = rounded_to_bits(rng.normal(size=(X.shape[1], 37)).astype(np.float32), bits)
    weights *= rng.random(weights.shape) < rng.random((len(weights), 1)) ** 3
    flat, rows = Flat(sp.csr_array(weights), rng.normal(size=37)), packed(from_csr(X))
    expected = _rounded(X.toarray()).astype(float) @ weights + flat.intercept
    for each in rows, unpacked(rows):
        np.testing.assert_allclose(flat.scores(each), expected, atol=1e-12)
    assert flat._sparse_table.full.itemsize == (2 if bits == 2 else 4)


@pytest.mark.parametrize("classes", [2, 16, 37])
def test_dense_weights_score_as_the_product_does(classes):
    """The last features' weights end within a vector."""
    rng, X = np.random.default_rng(0), reference.problem(density=0.3)[0]
    flat = Flat(rng.normal(size=(X.shape[1], classes)), rng.normal(size=classes))
    assert X[:, [-1]].nnz
    expected = X @ flat.table + flat.intercept
    np.testing.assert_allclose(flat.scores(from_csr(X)), expected, atol=1e-12)


def test_a_row_is_flagged_only_if_it_shares_all_a_half_or_a_passage():
    rng, ranges = np.random.default_rng(0), np.array([[0, 10**6, 10**6, 2 * 10**6]])

    def row(words, pairs):
        return np.append(rng.choice(10**6, words), 10**6 + rng.choice(10**6, pairs))

    held = [row(30, 60) for _ in range(300)]
    index = HeldOutIndex(packed(batch_of(held)), ranges, 1000)

    def flagged(rows):
        return index.look_up(packed(batch_of(rows)))[0].mean()

    assert flagged([row(30, 60) for _ in held]) == index.copied_share == 0
    assert flagged([np.concatenate([row(30, 5), x[-PASSAGE + 1 :]]) for x in held]) == 0
    assert flagged([np.concatenate([row(30, 5), x[-30:]]) for x in held]) > 0.97
    assert flagged([np.append(row(1, 0), x[1:30]) for x in held]) > 0.9
    assert flagged(held) == index.copied_share == 1
