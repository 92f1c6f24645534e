"""Small dense algebra. BLAS would leave its threads spinning beside ours, and its bits depend on
how many it has."""

import math

import numpy as np

from fastlr.kernels.simd.access import load, load_run, store, zeros
from fastlr.kernels.simd.lanes import WIDTH, lane_sum, like
from fastlr.runtime.jit import helper, kernel

_SMALLEST_PIVOT = 1e-13  # relative to the diagonal


@helper
def _prefix_dot(a: np.ndarray, b: np.ndarray, stop: int) -> float:
    total = load_run(a, 0, 0, 0.0)
    for start in range(0, stop, WIDTH):
        total += load_run(a, start, stop, 0.0) * load_run(b, start, stop, 0.0)
    return lane_sum(total)


@kernel
def cholesky(matrix: np.ndarray) -> None:
    """Overwrite the lower triangle with L. A column that repeats earlier ones is left uncoupled."""
    for i in range(len(matrix)):
        row = matrix[i]
        for j in range(i):
            row[j] = (row[j] - _prefix_dot(row, matrix[j], j)) / matrix[j, j]
        pivot = row[i] - _prefix_dot(row, row, i)
        row[i] = math.sqrt(pivot if pivot > _SMALLEST_PIVOT * row[i] else row[i])


@kernel
def cholesky_solve(lower: np.ndarray, x: np.ndarray) -> None:
    """x ← (L·Lᵀ)⁻¹·x."""
    for i in range(len(x)):
        x[i] = (x[i] - _prefix_dot(lower[i], x, i)) / lower[i, i]
    for i in range(len(x) - 1, -1, -1):
        solved = x[i] = x[i] / lower[i, i]
        for j in range(i):
            x[j] -= lower[i, j] * solved


@kernel
def lane_dots(
    a: np.ndarray, b: np.ndarray, blocks: np.ndarray, count: int, out: np.ndarray
) -> None:
    """For each lane of `blocks`, the dot product over the first `count` features, in float64."""
    for block in blocks:
        left, right = a[block], b[block]
        even = odd = zeros(out)
        for j in range(0, count - 1, 2):
            even += like(even, load(left, j)) * load(right, j)
            odd += like(even, load(left, j + 1)) * load(right, j + 1)
        if count % 2:
            even += like(even, load(left, count - 1)) * load(right, count - 1)
        store(out, block, even + odd)


@kernel
def combine(a: np.ndarray, x: np.ndarray, b: np.ndarray, y: np.ndarray) -> None:
    """x ← a·x + b·y, with a factor for each block and lane."""
    for block in range(len(x)):
        left, right = x[block], y[block]
        keep, add = load(a, block), load(b, block)
        for j in range(len(left)):
            store(left, j, keep * load(left, j) + add * load(right, j))
