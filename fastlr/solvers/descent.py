"""What per-example and batch gradient descent share: no proof, so rules of thumb for stopping."""

import numpy as np

from fastlr.errors import InputError
from fastlr.solvers.problem import Problem
from fastlr.solvers.solver import Solver, stored_as

_DIVERGED = 100.0  # a mean loss this high is no model; guessing scores below 12


class Descent(Solver):
    STATE = Solver.STATE | stored_as("best", "stalled_epochs")

    def __init__(self, problem: Problem, weights: np.ndarray) -> None:
        super().__init__(problem, weights)
        self.best = np.full(self.done.shape, np.inf)
        self.stalled_epochs = np.zeros(self.done.shape, int)

    def _settled(self, mean_gradient: np.ndarray) -> np.ndarray:
        """The lanes whose gradient is small, or whose loss has stalled."""
        problem, options = self.problem, self.problem.options
        loss = self.objective / problem.total_cost
        self.stalled_epochs = np.where(loss < self.best - options.tol, 0, self.stalled_epochs + 1)
        self.best = np.where(self.stalled_epochs == 0, loss, self.best)
        flat = mean_gradient <= options.tol * np.sqrt(problem.summary.mean_norm)
        return flat | (self.stalled_epochs >= options.n_iter_no_change)

    def _refuse_divergence(self, *, final: bool) -> None:
        options = self.problem.options
        loss = self.objective / self.problem.total_cost
        too_high = final and options.learning_rate != "auto" and not options.perceptron
        overflowed = not (np.isfinite(loss).all() and np.isfinite(self.weights[:, -1]).all())
        if overflowed or (too_high and (loss > _DIVERGED).any()):
            raise InputError(
                f"training diverged with learning_rate={options.learning_rate}: "
                "choose a smaller rate or 'auto', or scale the columns"
            )

    def finish(self) -> np.ndarray:
        self._refuse_divergence(final=True)
        return self.current_weights()
