"""Newton's method for small or dense problems under L2, with little Python around each step.

It keeps the scores of all rows, so that its line search needs no pass. Near the optimum it hands
over to `Newton`, which proves the gap, and goes on if that falls short.
"""

import numpy as np

from fastlr.data.local import InMemory
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.solvers.hessian import gram_cost
from fastlr.solvers.newton import Newton
from fastlr.solvers.problem import Problem
from fastlr.solvers.whole_hessian import NOISE, PRODUCTS_A_VISIT, Objective, Point

_DEAREST = 8.0  # passes for a step: about what CG takes
_CG_PASSES = 1  # what `Newton` costs beyond its sparse Hessians
_BYTES_A_SCORE = 96  # a dozen arrays of float64


def direct_cost(problem: Problem) -> float:
    """Of a step, in passes over the rows. It is infinite where `Newton` is better."""
    wave, summary, options, data = problem.wave, problem.summary, problem.options, problem.data
    if options.l1 or not options.l2 or not (isinstance(data, InMemory) and len(data) == 1):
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
    return (Direct if direct_cost(problem) < np.inf else Newton)(problem, start)


class Direct(Newton):
    def __init__(self, problem: Problem, start: np.ndarray | None = None) -> None:
        super().__init__(problem, start)
        ((_, batch),) = problem.local_data.dealt()
        wave, (blocks, lanes) = problem.wave, np.nonzero(problem.live)
        bits = batch.known_labels.bits(wave.first, wave.blocks, wave.width)
        y = (bits[blocks] >> lanes[:, None] & 1).astype(np.float64)
        y = y[None] if wave.softmax else y[:, None]
        self._function = Objective(batch, y, problem.options, problem.data.threads)
        self._lanes = blocks, lanes
        self._latest: tuple[Point, np.ndarray] | None = None  # with its descent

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

    def _hand_over(self, at: Point) -> None:
        """The sums of the duals are at hand, so one pass makes the proof."""
        problem, y = self.problem, self._function.y
        misses = np.abs(y - at.p) * self._function.costs
        if problem.wave.softmax:
            groups = np.flatnonzero(problem.live)[:, None]
            self.dual_sums[groups, *self._lanes] = np.einsum("pgi,pki->gk", y, misses * (1 - y))
        else:
            self.dual_sums[:, *self._lanes] = np.einsum("gpki,pki->gp", [1 - y, y], misses)
        loss = self._prove(problem.live).fun
        np.copyto(self.objective, problem.objective(loss, self.weights), where=problem.live)
        self.done |= self._is_close
        if not self.done.all():
            self._begin()

    def finish(self) -> np.ndarray:
        if not self._has_handed_over:
            self._begin()
        return super().finish()
