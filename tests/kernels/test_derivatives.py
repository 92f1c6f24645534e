"""The loss, gradient and Hessian kernels against dense NumPy and finite differences."""

import numpy as np
import pytest
import reference

from fastlr.data.validation import validated
from fastlr.parts.labels import Labels
from fastlr.solve import dense_kernel, passes
from fastlr.solve.wave import Wave


@pytest.fixture(params=[(2, False), (19, False), (19, True)], ids=["binary", "ovr", "softmax"])
def case(request):
    classes, softmax = request.param
    X, y = reference.problem(classes=classes)
    rng = np.random.default_rng(1)
    batch = validated(X, 1, training=True)
    batch = batch.with_targets(Labels(y.astype(np.int32), range(classes)), rng.random(len(y)))
    wave = Wave.of(1 if classes == 2 else classes, binary=classes == 2, softmax=softmax)
    point, direction = rng.standard_normal((2, X.shape[1] + 1, wave.count))
    weights = wave.pack(point[:-1], point[-1], float)
    vector = wave.pack(direction[:-1], direction[-1], float)
    vector[:, -1] = wave.spread(direction[-1])
    job, blocks = passes.Context(wave, 2.5, 1), np.arange(wave.blocks)
    return X, y, point, batch, job, blocks, weights, vector


def test_loss_and_gradient_match_dense_numpy(case):
    X, y, point, batch, job, blocks, weights, _ = case
    sums = passes.fun_grad(batch, job, blocks, weights, None)
    scores = X @ point[:-1] + point[-1]
    loss, residual = reference.loss_and_residual(
        scores, reference.targets(y), 2.5 * batch.sample_weight, job.wave.softmax
    )
    assert sums.fun.sum() == pytest.approx(loss.sum(), rel=1e-13)
    neg_grad = np.concatenate(sums.neg_grad, axis=1)[:, : job.wave.count]
    np.testing.assert_allclose(
        -neg_grad, np.vstack([X.T @ residual, residual.sum(axis=0)]), atol=1e-11
    )


def test_gradient_and_hessian_match_finite_differences(case):
    *_, batch, job, blocks, weights, vector = case
    here, ahead, behind = (
        passes.fun_grad(batch, job, blocks, weights + h * vector, None) for h in (0, 1e-5, -1e-5)
    )
    slope = (ahead.fun.sum() - behind.fun.sum()) / 2e-5
    assert slope == pytest.approx(-(here.neg_grad * vector).sum(), rel=1e-6)
    (product,) = passes.Hv(batch, job, passes.Expansion(0, weights, None, blocks), vector)
    np.testing.assert_allclose(product, (behind.neg_grad - ahead.neg_grad) / 2e-5, atol=1e-6)


def test_gram_and_diagonal_match_the_product(case):
    *_, batch, job, blocks, weights, vector = case
    at = passes.Expansion(0, weights, None, blocks)
    diagonal, _, _ = passes.diagonal(batch, job, at)
    (gram,) = passes.grams(batch, job, at, np.array([[0, 0]]))
    one_class = np.zeros_like(vector)
    one_class[0, :, 0] = vector[0, :, 0]
    np.testing.assert_allclose(
        passes.Hv(batch, job, at, one_class)[0][0, :, 0], gram @ vector[0, :, 0]
    )
    np.testing.assert_allclose(diagonal[0, :, 0], gram.diagonal())


def test_cholesky_solves_what_numpy_solves():
    A = np.random.default_rng(0).standard_normal((60, 37))
    matrix, x = A.T @ A, A[0].copy()
    expected = np.linalg.solve(matrix, x)
    dense_kernel.cholesky(matrix)
    dense_kernel.cholesky_solve(matrix, x)
    np.testing.assert_allclose(x, expected, rtol=1e-9)
