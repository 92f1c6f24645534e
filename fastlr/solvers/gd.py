"""Batch gradient descent on the mean objective; proximal under L1.

A given rate is followed exactly. The automatic one is Barzilai and Borwein's, halved until the
objective does not rise.
"""

import numpy as np

from fastlr.solvers.descent import Descent
from fastlr.solvers.problem import Problem
from fastlr.solvers.solver import stored_as
from fastlr.solvers.wave import aligned, combine, dots

_MOST_HALVINGS = 60  # by then a step is below float64's precision


class GradientDescent(Descent):
    name = "gd"
    per_example = False
    STATE = Descent.STATE | stored_as("gradient", "rate")

    def __init__(self, problem: Problem, start: np.ndarray | None = None) -> None:
        zero = problem.wave.new_weights(problem.n_features, np.float64)
        super().__init__(problem, zero if start is None else aligned(start))
        self.gradient = np.zeros_like(zero)
        # One over the largest curvature of a typical row, ¼·‖(x, 1)‖².
        self.rate = np.full(self.done.shape, 4 / (problem.summary.mean_norm + 1))

    def _evaluate(self, weights: np.ndarray, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The objective, and the gradient of the smooth part of the mean objective."""
        problem = self.problem
        sums = problem.fun_grad(weights, lanes)
        gradient = -sums.neg_grad
        gradient[:, :-1] += problem.options.l2 * weights[:, :-1]
        gradient[:, -1] *= problem.options.fit_intercept
        return problem.objective(sums.fun, weights), gradient / problem.total_cost

    def _moved(self, rate: np.ndarray) -> np.ndarray:
        weights = aligned(self.weights)
        combine(1.0, weights, -rate, self.gradient)
        if self.problem.options.l1:
            reach = rate[:, None] * self.problem.options.l1 / self.problem.total_cost
            weights[:, :-1] -= weights[:, :-1].clip(-reach, reach)
        return weights

    def _dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.problem.wave.per_problem(dots(a, b, with_intercept=True))

    def step(self, epoch: int) -> None:
        problem, options = self.problem, self.problem.options
        going = ~self.done
        if epoch == 0:
            self.objective, self.gradient = self._evaluate(self.weights, going)
        automatic = options.learning_rate == "auto"
        if not automatic:
            rate = float(options.learning_rate)
            decay = rate * options.l2 / problem.total_cost * (options.schedule == "decay")
            self.rate[...] = rate / (1 + decay * epoch)
        for halvings in range(_MOST_HALVINGS + 1):
            weights = self._moved(self.rate * going)
            objective, gradient = self._evaluate(weights, going)
            rising = going & ~(objective <= self.objective)
            if not (automatic and rising.any()):
                break
            self.rate[rising] *= 0.5 if halvings < _MOST_HALVINGS - 1 else 0.0

        moved = weights - self.weights
        distance, bend = self._dot(moved, moved), self._dot(moved, gradient - self.gradient)
        slope = np.sqrt(distance) / self.rate.clip(min=1e-300)
        self.weights = weights
        np.copyto(self.objective, objective, where=going)
        np.copyto(self.gradient, gradient, where=going[:, None])
        np.divide(distance, bend, out=self.rate, where=bend > 0)
        self._refuse_divergence(final=False)
        if options.tol:
            self.done |= self._settled(slope)
