"""Solving  Hessian · step = right side  by preconditioned conjugate gradients, lane by lane."""

import uuid
from collections.abc import Callable

import numpy as np

from fastlr.data.local import OnDisk
from fastlr.data.subset import Subset
from fastlr.kernels import dense
from fastlr.kernels.simd.access import aligned_zeros
from fastlr.solvers import passes
from fastlr.solvers.problem import Problem
from fastlr.solvers.wave import combine, dots

Preconditioner = Callable[[np.ndarray], np.ndarray]

_MOST_ITERATIONS = 250  # past this a new Hessian is worth more than a better step for the old one
_GRAM_BYTES = 256 << 20
_FREE_WORK = 200_000  # nonzeros that take no longer than the Python around a pass
# The full diagonal undoes the clustering of eigenvalues at the penalty that CG feeds on. The more
# the features outnumber the rows, the more of them lie there, and the less of it is taken.
_LEAST_DIAGONAL_SHARE, _MOST_DIAGONAL_SHARE = 1e-3, 0.1


def gram_cost(
    lanes: int, size: int, nonzeros: float, pairs: float, *, joined: bool = False
) -> float:
    """What exact Hessians of `size` weights cost, in passes over the rows: one for each lane,
    unless those are `joined`.

    A pass visits each nonzero twice, and a block costs about three single classes. A Hessian visits
    each pair of nonzeros in a row; then come its Cholesky factor, and the copies made of it.
    """
    matrices = 1 if joined else lanes
    if matrices * size * size * 8 > _GRAM_BYTES:
        return np.inf
    one_pass = (2 * nonzeros + _FREE_WORK) * (1 if lanes == 1 else 3 * -(-lanes // 16))
    return matrices * (pairs + size**3 / 12 + 20 * size**2) / one_pass


class Hessian:
    """Of the smooth part of the objective, at `weights`, over `subset` and the intercept."""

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
        self.diagonal, nonzeros, pairs = problem.data.total(passes.diagonal, problem.job, self._at)
        self._ridge = self.diagonal * damping[:, None]
        self._ridge[:, :-1] += problem.options.l2
        self._grams = None
        self.cost = gram_cost(int(lanes.sum()), weights.shape[1], nonzeros, pairs)
        if self.cost <= expected_iterations:
            self._grams = problem.data.total(
                passes.grams, problem.job, self._at, np.argwhere(lanes)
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
            (product,) = problem.data.total(passes.Hv, problem.job, self._wide, self._widened(v))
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
            dense.cholesky(lower)
            factors.append(((block, kept, lane), lower))

        def precondition(residual: np.ndarray) -> np.ndarray:
            solved = np.zeros_like(residual)
            for place, lower in factors:
                dense.cholesky_solve(lower, x := residual[place])
                solved[place] = x
            return solved

        return precondition

    def solve(self, right: np.ndarray, free: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
        """A step in the `free` weights that leaves a share `accuracy` of the first residual."""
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
    """Softmax ignores what all classes share, so under L2 the optimum has none of it."""
    live = problem.live[:, None, :]
    weights -= live * (weights.sum(axis=(0, 2), where=live, keepdims=True) / live.sum())
