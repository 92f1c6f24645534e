"""Derivatives for rows that are dense, or nearly. Gram matrices take them a tile at a time."""

import numpy as np

from fastlr.kernels.simd.access import load, store
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

TILE_ROWS = 65  # odd, so that the runs of one row do not share a set of the cache
LINES = 3  # of the result at once: their sums fill the registers of AVX2

_SKIP = (TILE_ROWS - 1) * WIDTH


@helper
def _place(j: int) -> np.uint64:
    """Of column j in the first row of a tile, which is stored a run of lanes after another."""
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
def gram(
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
