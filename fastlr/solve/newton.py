"""Newton's method: any penalty, any scaling of the columns, and rows that live anywhere.

Each step is solved by preconditioned conjugate gradients, lane by lane. Under L1 it stays in one
orthant, where the objective is smooth, and moves only the weights that are not 0 or most want to
leave it. It stops on the certificate or, with no penalty, on a stalled loss.
"""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlr.data.dataset import OnDisk
from fastlr.data.vocabulary import Subset
from fastlr.kernels.simd import aligned_zeros
from fastlr.solve import certificate, dense_kernel, passes
from fastlr.solve.passes import Sums
from fastlr.solve.problem import Problem
from fastlr.solve.solver import Solver, stored_as
from fastlr.solve.wave import aligned, combine, dots

Preconditioner = Callable[[np.ndarray], np.ndarray]

_MOST_ITERATIONS = 250  # past this a new Hessian is worth more than a better step for the old one
_GRAM_BYTES = 256 << 20
_FREE_WORK = 200_000  # nonzeros that take no longer than the Python around a pass
# The full diagonal undoes the clustering of eigenvalues at the penalty that CG feeds on. The more
# the features outnumber the rows, the more of them lie there, and the less of it is taken.
_LEAST_DIAGONAL_SHARE, _MOST_DIAGONAL_SHARE = 1e-3, 0.1

_SUFFICIENT_DECREASE = 1e-4  # Armijo's usual share of the decrease that the gradient promises
_NOISE = 1e-13  # a change of the objective below this share is rounding
_MOST_BACKTRACKS = 20  # by then a step is below float64's precision
_PATIENCE = 5  # epochs without progress before a problem is given up
# The share of its residual that a step may leave. Each iteration of CG costs a pass, so a rough
# step is cheaper than a good one; with an exact Hessian they cost none.
_ROUGH, _FINE = 0.25, 1e-3
_STALLED = 1e-2  # with no penalty: stop once a step gains this times `tol` of the first objective
_ROUNDING_ROOM = 0.999  # of `tol`, so that the proof still holds for weights rounded to float32

# Under L1.
_FEWEST_NEW_WEIGHTS = 100  # so that a start from zero does not take a step for each doubling
_MOST_CORRECTIONS = 8  # each is another solve, and the line search clips what still crosses 0
# With no L2 the Hessian can be singular, so a share of its diagonal is added (Levenberg and
# Marquardt). That rises fast when a full step fails, and falls gently until it is negligible.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING, _NEGLIGIBLE_DAMPING = 0.2, 1e-12, 10, 1e-3
_STIFFEN, _EASE, _DROP = 8, 0.5, 0.1


def gram_cost(
    lanes: int, size: int, nonzeros: float, pairs: float, *, joined: bool = False
) -> float:
    """Return what exact Hessians of `size` weights cost, in passes over the rows: one for each
    lane, unless those are `joined`.

    A pass visits each nonzero twice, and a block costs about three single classes. A Hessian visits
    each pair of nonzeros in a row; then come its Cholesky factor, and the copies made of it.
    """
    matrices = 1 if joined else lanes
    if matrices * size * size * 8 > _GRAM_BYTES:
        return np.inf
    one_pass = (2 * nonzeros + _FREE_WORK) * (1 if lanes == 1 else 3 * -(-lanes // 16))
    return matrices * (pairs + size**3 / 12 + 20 * size**2) / one_pass


class Hessian:
    """The Hessian of the smooth part of the objective, at `weights`, over `subset` and the
    intercept."""

    def __init__(
        self,
        problem: Problem,
        weights: np.ndarray,
        subset: Subset | None,
        lanes: np.ndarray,
        damping: np.ndarray,
        expected_iterations: float,
    ) -> None:
        self.problem = problem
        self._lanes = lanes
        blocks = np.flatnonzero(lanes.any(axis=1))
        self._at = passes.Expansion(uuid.uuid4().hex, weights, subset, blocks)
        self.diagonal, nonzeros, pairs = problem.data.total(
            passes.diagonal, problem.context, self._at
        )
        self._ridge = self.diagonal * damping[:, None]
        self._ridge[:, :-1] += problem.options.l2
        self._grams = None
        self.cost = gram_cost(int(lanes.sum()), weights.shape[1], nonzeros, pairs)
        if self.cost <= expected_iterations:
            self._grams = problem.data.total(
                passes.grams, problem.context, self._at, np.argwhere(lanes)
            )
        # Rows from disk would be narrowed anew for each product, which costs more than it saves.
        self._kept, self._wide = None, self._at
        if subset is not None and isinstance(problem.data, OnDisk):
            self._kept = np.append(subset.ids, problem.n_features)
            self._wide = self._at._replace(weights=self._widened(weights), subset=None)
        self._goal: np.ndarray | None = None
        self.iterations = 0

    @property
    def is_exact(self) -> bool:
        return self._grams is not None

    def _widened(self, narrow: np.ndarray) -> np.ndarray:
        if self._kept is None:
            return narrow
        wide = aligned_zeros((len(narrow), self.problem.n_features + 1, narrow.shape[2]), float)
        wide[:, self._kept] = narrow
        return wide

    def Hv(self, v: np.ndarray) -> np.ndarray:
        problem = self.problem
        if self._grams is None or problem.wave.softmax:
            (product,) = problem.data.total(
                passes.Hv, problem.context, self._wide, self._widened(v)
            )
            product = product if self._kept is None else product.take(self._kept, axis=1)
        else:
            product = np.zeros_like(v)
            for (block, lane), gram in zip(np.argwhere(self._lanes), self._grams, strict=True):
                product[block, :, lane] = np.einsum("ij,j", gram, v[block, :, lane])
        product += self._ridge * v
        return product

    def _by_diagonal(self, free: np.ndarray) -> Preconditioner:
        rank = min(self.problem.summary.rows / self.diagonal.shape[1], 1)
        share = max(_MOST_DIAGONAL_SHARE * rank**2, _LEAST_DIAGONAL_SHARE)
        scale = self.diagonal * share + self._ridge
        inverse = np.divide(1, scale, out=np.zeros_like(scale), where=free & (scale > 0))
        return lambda residual: residual * inverse

    def _by_cholesky(self, grams: list[np.ndarray], free: np.ndarray) -> Preconditioner:
        factors = []
        for (block, lane), gram in zip(np.argwhere(self._lanes), grams, strict=True):
            ridge = self._ridge[block, :, lane]
            kept = np.flatnonzero(free[block, :, lane] & (gram.diagonal() + ridge > 0))
            lower = np.ascontiguousarray(gram[np.ix_(kept, kept)] + np.diag(ridge[kept]))
            dense_kernel.cholesky(lower)
            factors.append(((block, kept, lane), lower))

        def precondition(residual: np.ndarray) -> np.ndarray:
            solved = np.zeros_like(residual)
            for place, lower in factors:
                dense_kernel.cholesky_solve(lower, x := residual[place])
                solved[place] = x
            return solved

        return precondition

    def solve(self, right: np.ndarray, free: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
        """Solve for a step in the `free` weights that leaves a share `accuracy` of the first
        residual."""
        problem, grams = self.problem, self._grams
        inverse = self._by_diagonal(free) if grams is None else self._by_cholesky(grams, free)

        def precondition(residual: np.ndarray) -> np.ndarray:
            solved = inverse(residual)
            if problem.wave.softmax and not problem.options.l1:
                centre_classes(problem, solved)
            return solved

        def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return problem.wave.per_problem(dots(a, b, with_intercept=True))

        step, search = aligned_zeros(right.shape, float), aligned_zeros(right.shape, float)
        residual = right.copy()
        previous, goal = np.zeros(self._lanes.shape), self._goal
        for _ in range(_MOST_ITERATIONS):
            solved = precondition(residual)
            size = dot(residual, solved)
            if goal is None:
                goal = self._goal = size * accuracy**2
            going = size > goal
            if not going.any():
                break
            combine(_ratio(size, previous, going), search, 1.0, solved)
            product = self.Hv(search)
            length = _ratio(size, dot(search, product), going)
            combine(1.0, step, length, search)
            combine(1.0, residual, -length, product)
            previous, goal = size, np.where(length > 0, goal, np.inf)
            self.iterations += 1
        return step


def _ratio(top: np.ndarray, bottom: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top), where=wanted & (bottom > 0))


def centre_classes(problem: Problem, weights: np.ndarray) -> None:
    """Subtract the classes' mean weight. Softmax ignores it, so under L2 the optimum has none."""
    live = problem.live[:, None, :]
    weights -= live * (weights.sum(axis=(0, 2), where=live, keepdims=True) / live.sum())


class Newton(Solver):
    name = "newton"
    per_example = False
    STATE = (
        Solver.STATE
        | stored_as("estimate", "damping", "idle_epochs", "expected_iterations", "first_objective")
        | stored_as(loss="fun", flow="dual_sums", pull="neg_grad")
    )

    def __init__(self, problem: Problem, start: np.ndarray | None = None) -> None:
        super().__init__(problem, problem.prior_weights(np.float64))
        lanes = self.done.shape
        self.done = ~problem.live
        self.fun = np.zeros(lanes)
        self.dual_sums = np.zeros((problem.wave.groups, *lanes))
        self.neg_grad = np.zeros_like(self.weights)
        self.estimate = np.ones(lanes)
        self.damping = np.full(lanes, _FIRST_DAMPING if problem.options.l1 else _LEAST_DAMPING)
        self.idle_epochs = np.zeros(lanes, int)
        self.expected_iterations = np.array(10.0)  # of CG; a guess until it has run
        self.first_objective = np.zeros(lanes)
        self._start = None if start is None else (start,)

    def _begin(self) -> None:
        """Start each problem from the given weights, unless zero weights are better."""
        problem = self.problem
        self._accept(self.weights, problem.fun_grad(self.weights, problem.live), problem.live)
        self.first_objective = self.objective.copy()
        if self._start is not None:
            start = aligned(np.nan_to_num(self._start[0], posinf=0, neginf=0))
            start[:, -1] *= problem.options.fit_intercept
            np.copyto(start, self.weights, where=~problem.live[:, None])
            if problem.wave.softmax and not problem.options.l1:
                centre_classes(problem, start)
            sums = problem.fun_grad(start, problem.live)
            self._accept(start, sums, problem.objective(sums.fun, start) < self.objective)
        self._start = None
        self._assess()

    def _accept(self, weights: np.ndarray, sums: Sums, lanes: np.ndarray) -> None:
        np.copyto(self.objective, self.problem.objective(sums.fun, weights), where=lanes)
        np.copyto(self.fun, sums.fun, where=lanes)
        np.copyto(self.dual_sums, sums.dual_sums, where=lanes)
        np.copyto(self.neg_grad, sums.neg_grad, where=lanes[:, None])
        np.copyto(self.weights, weights, where=lanes[:, None])

    def step(self, epoch: int) -> None:
        if not self.first_objective.any():
            self._begin()
        if self.done.all():
            return
        options = self.problem.options
        before, estimate = self.objective.copy(), self.estimate
        self._line_search(*self._direction())
        self._assess()
        gain = np.subtract(before, self.objective, out=np.zeros_like(before), where=~self.done)
        progress = (gain > _NOISE * before) | (self.estimate < 0.5 * estimate)
        self.idle_epochs = np.where(progress, 0, self.idle_epochs + 1)
        if options.tol and not options.penalised:
            self.done |= gain <= options.tol * _STALLED * self.first_objective

    def _direction(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the step, and the direction of steepest descent."""
        problem, options = self.problem, self.problem.options
        descent = self.neg_grad.copy()
        descent[:, :-1] -= options.l2 * self.weights[:, :-1]
        free = np.broadcast_to(~self.done[:, None], descent.shape).copy()
        free[:, -1] &= bool(options.fit_intercept)
        subset = None
        kept: Any = np.s_[:]
        if options.l1:
            free[:, :-1] &= _add_l1(self.weights[:, :-1], descent[:, :-1], options.l1)
            in_use = (free | (self.weights != 0))[:, :-1].any(axis=2).any(axis=0)
            subset = Subset(np.flatnonzero(in_use), problem.n_features)
            kept = np.s_[:, np.append(subset.ids, problem.n_features)]
        weights, right = aligned(self.weights[kept]), np.ascontiguousarray(descent[kept])
        expected = float(self.expected_iterations)
        hessian = Hessian(problem, weights, subset, ~self.done, self.damping, expected)
        accuracy = np.full(self.done.shape, _FINE if hessian.is_exact else _ROUGH)
        step = np.zeros_like(descent)
        if options.l1:
            step[kept] = _solve_in_orthant(hessian, weights, right, free[kept], accuracy)
        else:
            step = hessian.solve(right, free, accuracy)
        if not hessian.is_exact:
            self.expected_iterations[...] = max(expected, 2 * hessian.iterations)
        return step, descent

    def _line_search(self, step: np.ndarray, descent: np.ndarray) -> None:
        problem = self.problem
        searching = ~self.done
        length = 1.0
        for attempt in range(_MOST_BACKTRACKS):
            trial = aligned(self.weights)
            combine(1.0, trial, length * searching, step)
            if problem.options.l1:
                trial[:, :-1] *= ~_leaves_orthant(self.weights, trial, descent)[:, :-1]
            sums = problem.fun_grad(trial, searching)
            promised = dots(trial - self.weights, descent, with_intercept=True)
            promised = problem.wave.per_problem(promised).clip(min=0)
            allowed = self.objective * (1 + _NOISE) - _SUFFICIENT_DECREASE * promised
            accepted = searching & (problem.objective(sums.fun, trial) <= allowed)
            self._accept(trial, sums, accepted)
            searching &= ~accepted
            if attempt == 0 and problem.options.l1:
                easing = np.where(self.damping > _NEGLIGIBLE_DAMPING, _EASE, _DROP)
                self.damping *= np.where(searching, _STIFFEN, easing)
                self.damping = self.damping.clip(_LEAST_DAMPING, _MOST_DAMPING)
            if not searching.any():
                return
            length *= 0.5 if attempt < 2 else 0.1  # a step that fails thrice is far too long

    def _assess(self) -> None:
        """Estimate the gap for nothing, and pay for the proof only where it should succeed."""
        problem, tol = self.problem, self.problem.options.tol
        if not problem.options.penalised:
            return
        entropy = self.fun + dots(self.weights, self.neg_grad)
        guess = certificate.dual_objective(problem, entropy, self.neg_grad)
        # The intercept's share: its gradient squared, over about its curvature.
        imbalance = self.neg_grad[:, -1] ** 2 / self.dual_sums.sum(axis=0).clip(min=1e-300)
        if problem.options.fit_intercept:
            guess -= problem.wave.per_problem(imbalance)
        self.estimate = certificate.relative_gap(np.where(problem.live, self.objective, 0), guess)
        promising = ~self.done & (self.estimate <= tol)
        if promising.any():
            self._prove(promising)
            self.done |= promising & self._is_close

    def _prove(self, lanes: np.ndarray) -> Sums:
        problem = self.problem
        shrink = certificate.balancing_shrink(problem, self.dual_sums)
        sums = problem.fun_grad(self.weights, lanes, shrink)
        bound = certificate.lower_bound(problem, sums, self.weights)
        self.bound[lanes] = np.fmax(self.bound, bound)[lanes]
        return sums

    @property
    def _is_close(self) -> np.ndarray:
        return self.gap <= self.problem.options.tol * (_ROUNDING_ROOM if self._rounds else 1)

    @property
    def _rounds(self) -> bool:
        return self.problem.dtype != np.float64

    def finish(self) -> np.ndarray:
        problem = self.problem
        if problem.options.penalised and not self.done.all():
            self._prove(~self.done)
        if self._rounds:
            self.weights[...] = self.weights.astype(problem.dtype)
            loss = problem.fun(self.weights, problem.live)
            self.objective = problem.objective(loss, self.weights)
        return self.weights

    @property
    def estimated_gap(self) -> np.ndarray:
        return self.estimate if self.problem.options.penalised else self.gap

    @property
    def is_stuck(self) -> bool:
        exhausted = (self.idle_epochs >= _PATIENCE) | self.done
        return bool(self.problem.options.tol and exhausted.all())


def _add_l1(weights: np.ndarray, descent: np.ndarray, l1: float) -> np.ndarray:
    """Add the L1 term to `descent`. Return the weights to move: those not 0, and as many again
    of those that most want to leave 0."""
    zero = weights == 0
    descent -= np.where(zero, descent.clip(-l1, l1), l1 * np.sign(weights))
    eager = zero & (descent != 0)
    room = np.maximum(weights.shape[1] - zero.sum(axis=1), _FEWEST_NEW_WEIGHTS)
    for block, lane in np.argwhere(eager.sum(axis=1) > room):
        candidates = np.flatnonzero(eager[block, :, lane])
        ranked = np.argpartition(-np.abs(descent[block, candidates, lane]), room[block, lane])
        eager[block, candidates[ranked[room[block, lane] :]], lane] = False
    return ~zero | eager


def _leaves_orthant(weights: np.ndarray, moved: np.ndarray, descent: np.ndarray) -> np.ndarray:
    return moved * np.where(weights == 0, descent, weights) < 0


def _solve_in_orthant(
    hessian: Hessian,
    weights: np.ndarray,
    descent: np.ndarray,
    free: np.ndarray,
    accuracy: np.ndarray,
) -> np.ndarray:
    """Pin the weights that the step would carry across 0, and solve again for the others."""
    step, allowed = hessian.solve(descent, free, accuracy), free
    for _ in range(_MOST_CORRECTIONS):
        crossing = _leaves_orthant(weights, weights + step, descent)
        crossing[:, -1] = False
        if not crossing.any():
            break
        free = free & ~crossing
        step[crossing] = -weights[crossing]
        step += hessian.solve(descent - hessian.Hv(step), free, accuracy)
    uphill = hessian.problem.wave.per_problem(dots(step, descent, with_intercept=True)) <= 0
    if uphill.any():  # pinning can spoil the step; a scaled gradient never points uphill
        scaled = np.divide(descent, hessian.diagonal, out=0 * step, where=hessian.diagonal > 0)
        np.copyto(step, scaled * allowed, where=uphill[:, None])
    return step
