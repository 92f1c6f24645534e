"""SGD, the perceptron and batch gradient descent. They have no proof, and stop by rules of thumb.

Gradient descent works on the mean objective, and is proximal under L1. It follows a given rate
exactly. Its automatic one is Barzilai and Borwein's, halved until the objective does not rise.
"""

import numpy as np

from fastlr.errors import InputError
from fastlr.kernels.simd import aligned_zeros, as_lanes
from fastlr.solve import passes, sgd_kernel
from fastlr.solve.problem import Problem
from fastlr.solve.sgd_kernel import Rule
from fastlr.solve.solver import Solver, epoch_rng, row_order, stored_as, stretches
from fastlr.solve.wave import aligned, combine, dots

_DIVERGED = 100.0  # a mean loss this high is no model; guessing scores below 12

_FIRST_STEP = 2.0  # over the mean ‖x‖²: half of what a row's largest curvature, ¼·‖x‖², allows
_INTERCEPT_RATE = 0.05  # times the mean ‖x‖²: the intercept is in every row, so it is the noisiest
_TAPER = 1 / 64  # of an epoch: fading steps at its end take the noise out of frequent features

_MOST_HALVINGS = 60  # by then a step is below float64's precision


class Descent(Solver):
    STATE = Solver.STATE | stored_as("best", "stalled_epochs")

    def __init__(self, problem: Problem, weights: np.ndarray) -> None:
        super().__init__(problem, weights)
        self.best = np.full(self.done.shape, np.inf)
        self.stalled_epochs = np.zeros(self.done.shape, int)

    def _settled(self, mean_gradient: np.ndarray) -> np.ndarray:
        """Return the lanes whose gradient is small, or whose loss has stalled."""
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


def _rule(problem: Problem, n_features: int) -> Rule:
    """Return the loss and step sizes. They do not depend on the labels, so all classes share
    them."""
    options, summary = problem.options, problem.summary
    if options.perceptron:
        return Rule(sgd_kernel.PERCEPTRON, 1.0, 0.0, 0.0, float(options.fit_intercept), 0.0, 0.0)
    l2, l1 = options.l2 / problem.total_cost, options.l1 / problem.total_cost
    if options.learning_rate == "auto":
        rate = 1 / max(summary.mean_norm / _FIRST_STEP, 2 * l2)
        intercept_rate = _INTERCEPT_RATE * _FIRST_STEP / rate
    else:
        rate, intercept_rate = float(options.learning_rate), 1.0
    # 1/(λt) suits a strong penalty. Where rows far outnumber features, noise calls for 1/√t.
    decays = (rate * l2, 1 / (n_features + 1)) if options.schedule == "decay" else (0.0, 0.0)
    loss = sgd_kernel.SOFTMAX if problem.wave.softmax else sgd_kernel.LOGISTIC
    is_tapered = options.learning_rate == "auto" and options.schedule == "decay"
    taper = _TAPER * summary.rows if is_tapered else 0.0
    intercept_rate = intercept_rate if options.fit_intercept else 0.0
    return Rule(loss, rate, *decays, intercept_rate, l2, l1, taper)


def state_dtype(problem: Problem) -> np.dtype:
    """Return float32 for the automatic steps, which are far noisier than that; else the data's
    type."""
    options = problem.options
    exact = options.learning_rate != "auto" or options.perceptron or options.average
    return np.dtype(problem.dtype if exact or not problem.fits_float32 else np.float32)


class Sgd(Descent):
    name = "sgd"
    per_example = True
    STATE = Descent.STATE | stored_as("totals", "shrunk", "owed", "steps", "kept")

    def __init__(self, problem: Problem, start: np.ndarray | None = None) -> None:
        wave, options = problem.wave, problem.options
        dtype = state_dtype(problem)
        zero = wave.new_weights(problem.n_features, dtype)
        super().__init__(problem, zero if start is None else aligned(start, dtype))

        def optional(features: int, wanted: object) -> np.ndarray:
            return aligned_zeros((wave.blocks, features if wanted else 0, wave.width), dtype)

        self.n_features = problem.n_features  # of the model; the rows may have been given fewer
        self.totals = optional(problem.n_features + 1, options.average)
        self.shrunk = optional(problem.n_features, options.l1)
        self.owed = np.zeros(wave.blocks)
        self.steps = np.zeros(wave.blocks, np.int64)
        # A finished class is kept here while the others of its block go on.
        self.kept = optional(problem.n_features + 1, options.tol and wave.width > 1)

    def step(self, epoch: int) -> None:
        problem, wave = self.problem, self.problem.wave
        rule = _rule(problem, self.n_features)
        summary, data = problem.summary, problem.local_data
        blocks = np.flatnonzero(~self.done.all(axis=1))
        before = self.weights.copy() if problem.options.tol else None
        losses = np.zeros(self.done.shape)
        arrays = map(as_lanes, (self.weights, self.totals, self.shrunk))
        scratch = passes.scratch(wave, wave.blocks, self.weights.dtype)
        state = sgd_kernel.State(*arrays, self.owed, as_lanes(losses), scratch)  # type: ignore[call-arg]
        first_step = steps = int(self.steps[blocks[0]])
        rule = rule._replace(end=first_step + summary.rows)
        unit = 1.0 if problem.options.perceptron else summary.rows / summary.total_weight
        tasks = blocks[:1] if wave.softmax else blocks
        rng = epoch_rng(problem, epoch)
        for _, batch in data.parts(rng):
            rows = batch.rows, passes.targets(batch, wave, unit)
            work = batch.nonzeros * len(tasks)
            for order in stretches(row_order(len(batch), rng), batch, problem):
                sgd_kernel.epoch.run(
                    tasks, *rows, order, steps, rule, state, threads=data.threads, work=work
                )
                steps += len(order)
        self.steps[blocks] = steps

        mean_loss = losses / (steps - first_step)
        objective = problem.objective(mean_loss * problem.total_cost, self.weights)
        self.objective = np.where(self.done, np.nan_to_num(self.objective, posinf=0), objective)
        self._refuse_divergence(final=False)
        if before is not None:
            # An epoch's net movement is its mean gradient times the sum of its steps.
            before -= self.weights
            distance = np.sqrt(wave.per_problem(dots(before, before, with_intercept=True)))
            midway = sgd_kernel.step_size.py_func(rule, (first_step + steps) / 2)  # type: ignore[attr-defined]
            travel = (steps - first_step) * midway
            settled = self._settled(distance / travel)
            if self.kept.size and (settled & ~self.done).any():
                np.copyto(self.kept, self.current_weights(), where=settled[:, None])
            self.done |= settled

    def current_weights(self) -> np.ndarray:
        weights = self.weights
        if self.totals.size:
            weights = self.totals / self.steps[:, None, None].astype(weights.dtype)
        if self.kept.size:
            finished = self.done & self.problem.wave.spread(True, False)
            weights = np.where(finished[:, None], self.kept, weights)
        return weights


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
        """Return the objective, and the gradient of the smooth part of the mean objective."""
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
            decay = rate * options.l2 / problem.total_cost if options.schedule == "decay" else 0.0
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
