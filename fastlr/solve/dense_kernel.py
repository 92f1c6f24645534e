"""Dense algebra: Cholesky factors, dot products, and Gram matrices a tile at a time.

BLAS would leave its threads spinning beside ours, and its bits depend on how many it has.
"""

import math

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.kernels.simd import (
    BYTES,
    WIDTH,
    bits_of,
    lane_sum,
    like,
    list_bits,
    load,
    load_run,
    store,
    zeros,
)
from fastlr.runtime.jit import helper, kernel
from fastlr.runtime.tasks import Tasks

_SMALLEST_PIVOT = 1e-13  # relative to the diagonal

TILE_ROWS = 65  # odd, so that the runs of one row do not share a set of the cache
LINES = 3  # of the result at once: their sums fill the registers of AVX2

_SKIP = (TILE_ROWS - 1) * WIDTH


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


@helper
def _place(j: int) -> np.uint64:
    """The offset of column j in the first row of a tile, which is stored run after run of lanes."""
    return np.uint64(j) // np.uint64(WIDTH) * np.uint64(_SKIP) + np.uint64(j)


@helper
def _write_out(rows: Rows, i: int, factors: np.ndarray, size: int, line: np.ndarray) -> None:
    """(xᵢ, 1) times each factor, side by side, into the zeros of a tile's row."""
    for k in range(len(factors)):
        first, factor = np.uint64(k * size), factors[k]
        for at in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
            line[_place(first + np.uint64(rows.indices[at]))] = factor * rows.values[at]
        line[_place(first + np.uint64(size - 1))] = factor


@helper
def _add_square(tile: np.ndarray, flat: np.ndarray, count: int, used: int, out: np.ndarray) -> None:
    """out += tileᵀ·tile, on and below the diagonal at least."""
    for run in range((used + WIDTH - 1) // WIDTH):
        panel = tile[run]
        for j in range(run * WIDTH, used, LINES):
            a, b, c = flat[_place(j) :], flat[_place(j + 1) :], flat[_place(j + 2) :]
            first, second, third = load(out[j], run), load(out[j + 1], run), load(out[j + 2], run)
            for i in range(count):
                lanes, at = load(panel, i), np.uint64(i * WIDTH)
                first += lanes * a[at]
                second += lanes * b[at]
                third += lanes * c[at]
            store(out[j], run, first)
            store(out[j + 1], run, second)
            store(out[j + 2], run, third)


@Tasks
def tiled_gram(
    task: int,
    rows: Rows,
    chunks: np.ndarray,
    factors: np.ndarray,
    size: int,
    tiles: np.ndarray,
    flat_tiles: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add up zᵢ·zᵢᵀ for each chunk and problem, where zᵢ = factors[problem, :, i] ⊗ (xᵢ, 1).

    A task's tile is (runs, TILE_ROWS) lanes, and a result (columns, runs) lanes. Both have `LINES`
    columns to spare.
    """
    chunk, problem = divmod(task, len(factors))
    flat, used = flat_tiles[task], size * factors.shape[1]
    for first in range(chunks[chunk], chunks[chunk + 1], TILE_ROWS):
        count = min(TILE_ROWS, chunks[chunk + 1] - first)
        for k in range(len(flat)):
            flat[k] = 0
        for i in range(count):
            _write_out(rows, first + i, factors[problem, :, first + i], size, flat[i * WIDTH :])
        _add_square(tiles[task], flat, count, used, out[chunk, problem])


@Tasks
def weighted_sums(
    chunk: int, rows: Rows, chunks: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """out[chunk, k] += Σ factors[k, i]·(xᵢ, 1)."""
    for i in range(chunks[chunk], chunks[chunk + 1]):
        for k in range(len(factors)):
            line, factor = out[chunk, k], factors[k, i]
            for at in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
                line[rows.indices[at]] += factor * rows.values[at]
            line[len(line) - 1] += factor


@kernel
def list_larger(values: np.ndarray, floor: float, out: np.ndarray) -> int:
    """List the places of the values whose size is above `floor`, and return how many there are."""
    count = 0
    for first in range(0, len(values), BYTES):
        larger = 0
        for k in range(first, min(first + BYTES, len(values)), WIDTH):
            larger |= bits_of(abs(load_run(values, k, len(values), 0.0)) > floor) << k - first
        count = list_bits(larger, first, out, count)
    return count
