"""Per-example SGD and the perceptron. This picks the steps for `kernels.sgd_epoch`."""

import numpy as np

from fastlr.kernels import sgd_epoch
from fastlr.kernels.sgd_epoch import Rule
from fastlr.kernels.simd.access import aligned_zeros, as_lanes
from fastlr.solvers import passes
from fastlr.solvers.descent import Descent
from fastlr.solvers.problem import Problem
from fastlr.solvers.shuffling import epoch_rng, row_order, stretches
from fastlr.solvers.solver import stored_as
from fastlr.solvers.wave import aligned, dots

_FIRST_STEP = 2.0  # over the mean ‖x‖²: half of what a row's largest curvature, ¼·‖x‖², allows
_INTERCEPT_RATE = 0.05  # times the mean ‖x‖²: the intercept is in every row, so it is the noisiest
_TAPER = 1 / 64  # of an epoch: fading steps at its end take the noise out of frequent features


def _rule(problem: Problem, n_features: int) -> Rule:
    """The rate depends on the rows alone, never on the labels, so all classes share it."""
    options, summary = problem.options, problem.summary
    if options.perceptron:
        return Rule(sgd_epoch.PERCEPTRON, 1.0, 0.0, 0.0, float(options.fit_intercept), 0.0, 0.0)
    l2, l1 = options.l2 / problem.total_cost, options.l1 / problem.total_cost
    if options.learning_rate == "auto":
        rate = 1 / max(summary.mean_norm / _FIRST_STEP, 2 * l2)
        intercept_rate = _INTERCEPT_RATE * _FIRST_STEP / rate
    else:
        rate, intercept_rate = float(options.learning_rate), 1.0
    # 1/(λt) suits a strong penalty. Where rows far outnumber features, noise calls for 1/√t.
    decays = (rate * l2, 1 / (n_features + 1)) if options.schedule == "decay" else (0.0, 0.0)
    loss = sgd_epoch.SOFTMAX if problem.wave.softmax else sgd_epoch.LOGISTIC
    taper = (
        _TAPER * summary.rows * (options.learning_rate == "auto" and options.schedule == "decay")
    )
    return Rule(loss, rate, *decays, intercept_rate * options.fit_intercept, l2, l1, taper)


def state_dtype(problem: Problem) -> np.dtype:
    """The automatic steps are far noisier than float32. A given rate is followed to the digit."""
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
            return aligned_zeros((wave.blocks, features * bool(wanted), wave.width), dtype)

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
        state = sgd_epoch.State(*arrays, self.owed, as_lanes(losses), scratch)  # type: ignore[call-arg]
        first_step = steps = int(self.steps[blocks[0]])
        rule = rule._replace(end=first_step + summary.rows)
        unit = 1.0 if problem.options.perceptron else summary.rows / summary.total_weight
        tasks = blocks[:1] if wave.softmax else blocks
        rng = epoch_rng(problem, epoch)
        for _, batch in data.dealt(rng):
            rows = batch.rows, passes.targets(batch, wave, unit)
            work = batch.nonzeros * len(tasks)
            for order in stretches(row_order(len(batch), rng), batch, problem):
                sgd_epoch.epoch.run(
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
            midway = sgd_epoch.step_size.py_func(rule, (first_step + steps) / 2)  # type: ignore[attr-defined]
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
