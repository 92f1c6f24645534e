"""Newton's method with the whole Hessian, for few or dense columns in memory, under L2.

It keeps the scores of all rows, so that its line search needs no pass. Near the optimum it hands
over to `Newton`, which proves the gap, and goes on if that falls short.

Arrays here are plain: weights are (problems, classes of a problem, features + 1), and scores are
(problems, classes of a problem, rows). Softmax is one problem; one-vs-all has one class in each.
"""

from typing import NamedTuple

import numpy as np

from fastlr.data.dataset import InMemory
from fastlr.data.grades import entropy
from fastlr.kernels.simd import WIDTH, aligned_zeros
from fastlr.model import scoring_kernel
from fastlr.parts.batch import Batch
from fastlr.runtime.tasks import Tasks
from fastlr.settings.options import Options
from fastlr.solve import dense_kernel
from fastlr.solve.newton import Newton, gram_cost
from fastlr.solve.problem import Problem

PRODUCTS_A_VISIT = 16  # in a tile, for the time of one visit to a nonzero
NOISE = 1e-12  # of the objective, whose sums here take no care over rounding

_MOST_TASKS = 16
_ROWS_A_WEIGHT = 4  # in a chunk, so that adding up the chunks is a small part of their time
_DAMPING = 1e-12  # of the diagonal; softmax has no curvature along equal intercepts
_TOO_SHORT = 0.55  # of the slope; a quadratic gains half of it, and more calls for a longer step
_MOST_DOUBLINGS, _MOST_HALVINGS = 2, 8

_DEAREST = 8.0  # passes for a step: about what CG takes
_CG_PASSES = 1  # what `Newton` costs beyond its sparse Hessians
_BYTES_A_SCORE = 96  # a dozen arrays of float64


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
        """Return X·w for each class."""
        table = np.ascontiguousarray(weights.reshape(-1, self._size).T)
        out = np.empty((len(self._batch), table.shape[1]))
        self._run(
            scoring_kernel.score, 1, scoring_kernel.WeightTable.dense(table[:-1], table[-1]), out
        )
        return np.ascontiguousarray(out.T).reshape(*weights.shape[:2], -1)

    def sums(self, factors: np.ndarray) -> np.ndarray:
        """Return Xᵀ·f for each class."""
        lines = factors.reshape(-1, factors.shape[2])
        out = np.zeros((len(self._chunks) - 1, len(lines), self._size))
        self._run(dense_kernel.weighted_sums, len(lines), lines, out)
        return out.sum(axis=0).reshape(*factors.shape[:2], -1)

    def grams(self, factors: np.ndarray) -> np.ndarray:
        """Return for each problem the lower triangle of Σ zᵢ·zᵢᵀ, where zᵢ = fᵢ ⊗ xᵢ."""
        batch, problems, used = self._batch, len(factors), self._size * factors.shape[1]
        runs = -(-(used + dense_kernel.LINES) // WIDTH)
        chunks = batch.chunks(min(_MOST_TASKS // problems, len(batch) // (_ROWS_A_WEIGHT * used)))
        tasks = range((len(chunks) - 1) * problems)
        room = aligned_zeros((len(tasks), runs, dense_kernel.TILE_ROWS, WIDTH), np.float64)
        out = aligned_zeros(
            (len(chunks) - 1, problems, used + dense_kernel.LINES, runs, WIDTH), np.float64
        )
        work = problems * len(batch) * used * used // (2 * PRODUCTS_A_VISIT)
        arguments = batch.rows, chunks, factors, self._size, room, room.reshape(len(room), -1), out
        dense_kernel.tiled_gram.run(tasks, *arguments, threads=self._threads, work=work)
        return out.reshape(*out.shape[:3], -1)[:, :, :used, :used].sum(axis=0)


def hessians(design: Design, p: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the Hessian of each problem's loss. Only the lower triangle is filled."""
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


class Iterate(NamedTuple):
    weights: np.ndarray
    scores: np.ndarray
    p: np.ndarray
    objective: np.ndarray  # of each problem


class Objective:
    """The objective on dense arrays. `y` is from 0 to 1, and has the shape of the scores."""

    def __init__(self, batch: Batch, y: np.ndarray, options: Options, threads: int) -> None:
        self.y, self.costs = y, batch.row_weights * options.cost
        self._design, self._has_intercept = Design(batch, threads), options.fit_intercept
        self._penalty = np.full(batch.n_features + 1, options.l2)
        self._penalty[-1] = 0
        self._entropy = 0.0 if batch.grades is None else (entropy(batch.doubts) * self.costs).sum()

    def at(self, weights: np.ndarray, scores: np.ndarray | None = None) -> Iterate:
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
        return Iterate(weights, scores, shares / total, loss - self._entropy + penalty)

    def descent(self, at: Iterate) -> np.ndarray:
        descent = self._design.sums((self.y - at.p) * self.costs) - self._penalty * at.weights
        descent[:, :, -1] *= self._has_intercept
        return descent

    def newton_step(self, at: Iterate, descent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the step, and the curvature of each intercept."""
        matrices, (_, classes, size) = hessians(self._design, at.p, self.costs), descent.shape
        intercepts, diagonals = np.s_[size - 1 :: size], np.einsum("kii->ki", matrices)
        if not self._has_intercept:
            matrices[:, intercepts] = matrices[:, :, intercepts] = 0
            diagonals[:, intercepts] = 1
        diagonals += _DAMPING * diagonals + np.concatenate([self._penalty] * classes)
        step, curvatures = descent.copy(), diagonals[:, intercepts].copy()
        for matrix, right in zip(matrices, step.reshape(len(step), -1), strict=True):
            dense_kernel.cholesky(matrix)
            dense_kernel.cholesky_solve(matrix, right)
        if classes > 1:
            step -= step.sum(axis=1, keepdims=True) / classes
        return np.where(np.isfinite(step), step, 0), curvatures

    def best_along(self, at: Iterate, step: np.ndarray, descent: np.ndarray) -> Iterate:
        """Search along a step. Longer ones are tried too: far from the optimum, Newton's is
        short."""
        whole = self.at(at.weights + step)
        lengths = np.ones(len(step))

        def tried(lengths: np.ndarray) -> Iterate:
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
            lengths[worse] *= 0.5 if attempt < _MOST_HALVINGS else 0.0
            least = tried(lengths).objective
        # From the weights alone, as a resumed run would.
        return (
            whole if (lengths == 1).all() else self.at(at.weights + lengths[:, None, None] * step)
        )


def dense_newton_cost(problem: Problem) -> float:
    """Return the cost of a step, in passes over the rows. It is infinite where `Newton` is
    better."""
    wave, summary, options, data = problem.wave, problem.summary, problem.options, problem.data
    if options.l1 or not options.l2 or not (isinstance(data, InMemory) and len(data) == 1):
        return np.inf
    if problem.is_packed:
        return np.inf
    if summary.rows * wave.count * _BYTES_A_SCORE > data.memory / 4 or not problem.fits_float32:
        return np.inf
    size = (problem.n_features + 1) * (wave.count if wave.softmax else 1)
    visits = summary.rows * size * ((size + 2 * WIDTH) / (2 * PRODUCTS_A_VISIT) + 1)
    cost = gram_cost(wave.count, size, summary.nonzeros, visits, joined=wave.softmax)
    sparse = gram_cost(wave.count, problem.n_features + 1, summary.nonzeros, summary.pairs)
    rival = _DEAREST if wave.softmax else min(_DEAREST, sparse + _CG_PASSES)
    return cost if cost <= rival else np.inf


def newton_for(problem: Problem, start: np.ndarray | None = None) -> Newton:
    return (DenseNewton if dense_newton_cost(problem) < np.inf else Newton)(problem, start)


class DenseNewton(Newton):
    def __init__(self, problem: Problem, start: np.ndarray | None = None) -> None:
        super().__init__(problem, start)
        ((_, batch),) = problem.local_data.parts()
        wave, (blocks, lanes) = problem.wave, np.nonzero(problem.live)
        bits = batch.sides(wave.first, wave.blocks, wave.width)
        y = (bits[blocks] >> lanes[:, None] & 1).astype(np.float64)
        y = y if batch.grades is None else np.abs(y - batch.doubts)
        y = y[None] if wave.softmax else y[:, None]
        self._function = Objective(batch, y, problem.options, problem.data.threads)
        self._lanes = blocks, lanes
        self._latest: tuple[Iterate, np.ndarray] | None = None  # with its descent

    @property
    def _has_handed_over(self) -> bool:
        return bool(self.first_objective.any() or self.done.all())

    def step(self, epoch: int) -> None:
        if self._has_handed_over:
            super().step(epoch)
            return
        if self._start is not None:
            self._begin()  # takes the start only if it is any good
            self.first_objective[...] = 0
        if not self.done.all():
            with np.errstate(all="ignore"):
                self._direct_step()

    def _direct_step(self) -> None:
        function, (blocks, lanes), options = self._function, self._lanes, self.problem.options
        if self._latest is None:
            at = function.at(self.weights[blocks, :, lanes].reshape(*function.y.shape[:2], -1))
            self._latest = at, function.descent(at)
        before, descent = self._latest
        step, curvatures = function.newton_step(before, descent)
        at = function.best_along(before, step, descent)
        self._latest = at, function.descent(at)
        squares = self._latest[1] ** 2
        excess = squares[:, :, :-1].sum(axis=2) / options.l2 + squares[:, :, -1] / curvatures
        estimate = np.fmin(excess.sum(axis=1) / (2 * at.objective), 1)
        self.weights[blocks, :, lanes] = at.weights.reshape(len(lanes), -1)
        self.objective[blocks, lanes], self.estimate[blocks, lanes] = at.objective, estimate
        if not ((at.objective < before.objective * (1 - NOISE)) & (estimate > options.tol)).any():
            self._hand_over(at)

    def _hand_over(self, at: Iterate) -> None:
        """Prove the gap in one pass, and leave any problem that falls short to `Newton`."""
        problem, y = self.problem, self._function.y
        misses = np.abs(y - at.p) * self._function.costs
        if problem.wave.softmax:
            groups = np.flatnonzero(problem.live)[:, None]
            self.dual_sums[groups, *self._lanes] = np.einsum("pgi,pki->gk", y, misses * (1 - y))
        else:
            self.dual_sums[:, *self._lanes] = np.einsum(
                "gpki,pki->gp", [y < at.p, y > at.p], misses
            )
        loss = self._prove(problem.live).fun
        np.copyto(self.objective, problem.objective(loss, self.weights), where=problem.live)
        self.done |= self._is_close
        if not self.done.all():
            self._begin()

    def finish(self) -> np.ndarray:
        if not self._has_handed_over:
            self._begin()
        return super().finish()
