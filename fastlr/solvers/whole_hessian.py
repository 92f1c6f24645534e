"""Newton's steps from the whole Hessian, for rows in memory with few or dense columns.

Arrays here are plain: weights are (problems, classes of a problem, features + 1), and scores are
(problems, classes of a problem, rows). Softmax is one problem; one-vs-all has one class in each.
"""

from typing import NamedTuple

import numpy as np

from fastlr.kernels import dense, scoring, tiles
from fastlr.kernels.simd.access import aligned_zeros
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.parts.batch import Batch
from fastlr.runtime.tasks import Tasks
from fastlr.spec.options import Options

PRODUCTS_A_VISIT = 16  # in a tile, for the time of one visit to a nonzero
NOISE = 1e-12  # of the objective, whose sums here take no care over rounding

_MOST_TASKS = 16
_ROWS_A_WEIGHT = 4  # in a chunk, so that adding up the chunks is a small part of their time
_DAMPING = 1e-12  # of the diagonal; softmax has no curvature along equal intercepts
_TOO_SHORT = 0.55  # of the slope; a quadratic gains half of it, and more calls for a longer step
_MOST_DOUBLINGS, _MOST_HALVINGS = 2, 8


class Design:
    """The rows as a matrix X, with a last column of ones."""

    def __init__(self, batch: Batch, threads: int) -> None:
        self._batch, self._threads = batch, threads
        self._size = batch.n_features + 1
        self._chunks = batch.chunks(_MOST_TASKS)

    def _run(self, tasks: Tasks, classes: int, *arguments: object) -> None:
        batch, chunks = self._batch, self._chunks
        indices, work = range(len(chunks) - 1), batch.nonzeros * classes
        tasks.run(indices, batch.rows, chunks, *arguments, threads=self._threads, work=work)

    def times(self, weights: np.ndarray) -> np.ndarray:
        """X·w for each class."""
        table = np.ascontiguousarray(weights.reshape(-1, self._size).T)
        out = np.empty((len(self._batch), table.shape[1]))
        self._run(scoring.score, 1, scoring.Table.dense(table[:-1], table[-1]), out)
        return np.ascontiguousarray(out.T).reshape(*weights.shape[:2], -1)

    def sums(self, factors: np.ndarray) -> np.ndarray:
        """Xᵀ·f for each class."""
        lines = factors.reshape(-1, factors.shape[2])
        out = np.zeros((len(self._chunks) - 1, len(lines), self._size))
        self._run(tiles.weighted_sums, len(lines), lines, out)
        return out.sum(axis=0).reshape(*factors.shape[:2], -1)

    def grams(self, factors: np.ndarray) -> np.ndarray:
        """For each problem, the lower triangle of Σ zᵢ·zᵢᵀ, where zᵢ = fᵢ ⊗ xᵢ."""
        batch, problems, used = self._batch, len(factors), self._size * factors.shape[1]
        runs = -(-(used + tiles.LINES) // WIDTH)
        chunks = batch.chunks(min(_MOST_TASKS // problems, len(batch) // (_ROWS_A_WEIGHT * used)))
        tasks = range((len(chunks) - 1) * problems)
        room = aligned_zeros((len(tasks), runs, tiles.TILE_ROWS, WIDTH), np.float64)
        out = aligned_zeros(
            (len(chunks) - 1, problems, used + tiles.LINES, runs, WIDTH), np.float64
        )
        work = problems * len(batch) * used * used // (2 * PRODUCTS_A_VISIT)
        arguments = batch.rows, chunks, factors, self._size, room, room.reshape(len(room), -1), out
        tiles.gram.run(tasks, *arguments, threads=self._threads, work=work)
        return out.reshape(*out.shape[:3], -1)[:, :, :used, :used].sum(axis=0)


def hessians(design: Design, p: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Of the loss, for each problem. Only their lower triangles are right."""
    classes = p.shape[1]
    if classes == 1:
        return design.grams(np.sqrt(p * (1 - p) * costs))
    # Two classes are coupled by −Σ c·p·p′·x·xᵀ, and the blocks in a line add up to 0.
    (lower,) = design.grams(p * np.sqrt(costs))
    size = len(lower) // classes
    blocks = lower.reshape(classes, size, classes, size).swapaxes(1, 2)
    blocks *= -np.tri(classes, k=-1)[:, :, None, None]
    np.einsum("kkij->kij", blocks)[...] = -blocks.sum(axis=0) - blocks.sum(axis=1)
    return lower[None]


class Point(NamedTuple):
    weights: np.ndarray
    scores: np.ndarray
    p: np.ndarray
    objective: np.ndarray  # of each problem


class Objective:
    """`y` is 0 or 1, and has the shape of the scores."""

    def __init__(self, batch: Batch, y: np.ndarray, options: Options, threads: int) -> None:
        self.y, self.costs = y, batch.row_weights * options.cost
        self._design, self._has_intercept = Design(batch, threads), options.fit_intercept
        self._penalty = np.full(batch.n_features + 1, options.l2)
        self._penalty[-1] = 0

    def at(self, weights: np.ndarray, scores: np.ndarray | None = None) -> Point:
        scores = self._design.times(weights) if scores is None else scores
        if scores.shape[1] == 1:
            top = np.maximum(scores, 0)
            shares = np.exp(scores - top)
            total, own = shares + np.exp(-top), scores * self.y
        else:
            top = scores.max(axis=1, keepdims=True)
            shares = np.exp(scores - top)
            total = shares.sum(axis=1, keepdims=True)
            own = (scores * self.y).sum(axis=1, keepdims=True)
        loss = np.einsum("pki,i->p", np.log(total) + (top - own), self.costs)
        penalty = np.einsum("pkj,pkj,j->p", weights, weights, self._penalty) / 2
        return Point(weights, scores, shares / total, loss + penalty)

    def descent(self, at: Point) -> np.ndarray:
        descent = self._design.sums((self.y - at.p) * self.costs) - self._penalty * at.weights
        descent[:, :, -1] *= self._has_intercept
        return descent

    def newton_step(self, at: Point, descent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The step, and the curvature of each intercept."""
        matrices, (_, classes, size) = hessians(self._design, at.p, self.costs), descent.shape
        intercepts, diagonals = np.s_[size - 1 :: size], np.einsum("kii->ki", matrices)
        if not self._has_intercept:
            matrices[:, intercepts] = matrices[:, :, intercepts] = 0
            diagonals[:, intercepts] = 1
        diagonals += _DAMPING * diagonals + np.concatenate([self._penalty] * classes)
        step, curvatures = descent.copy(), diagonals[:, intercepts].copy()
        for matrix, right in zip(matrices, step.reshape(len(step), -1), strict=True):
            dense.cholesky(matrix)
            dense.cholesky_solve(matrix, right)
        if classes > 1:
            step -= step.sum(axis=1, keepdims=True) / classes
        return np.where(np.isfinite(step), step, 0), curvatures

    def best_along(self, at: Point, step: np.ndarray, descent: np.ndarray) -> Point:
        """Far from the optimum, Newton's step is mostly too short for the logistic loss."""
        whole = self.at(at.weights + step)
        lengths = np.ones(len(step))

        def tried(lengths: np.ndarray) -> Point:
            t = lengths[:, None, None]
            return self.at(at.weights + t * step, at.scores + t * (whole.scores - at.scores))

        least = whole.objective
        longer = at.objective - least > _TOO_SHORT * np.einsum("pkj,pkj->p", step, descent)
        for _ in range(_MOST_DOUBLINGS):
            if longer.any():
                objective = tried(lengths * 2).objective
                longer &= objective < least
                lengths, least = lengths * (1 + longer), np.where(longer, objective, least)
        for attempt in range(_MOST_HALVINGS + 1):
            worse = ~(least <= at.objective * (1 + NOISE))
            if not worse.any():
                break
            lengths[worse] *= 0.5 * (attempt < _MOST_HALVINGS)
            least = tried(lengths).objective
        # From the weights alone, as a resumed run would.
        return (
            whole if (lengths == 1).all() else self.at(at.weights + lengths[:, None, None] * step)
        )
