"""Dual coordinate ascent: the fastest way to the optimum on normalised sparse rows.

The dual of an unpenalised intercept couples all rows, so the intercept is penalised toward a
centre, which moves to it after each epoch (the method of multipliers). Stops on the certificate.
"""

from collections.abc import Iterator

import numpy as np

from fastlr.data.dataset import add_up
from fastlr.data.labels import offsets
from fastlr.data.parts import Batch
from fastlr.kernels import sdca
from fastlr.kernels.memory import aligned_zeros, as_lanes
from fastlr.solvers import certificate, passes
from fastlr.solvers.base import Solver, epoch_order, row_orders
from fastlr.solvers.problem import Problem
from fastlr.solvers.wave import aligned

_INTERCEPT_NORM = 0.04  # relative to the mean ‖x‖²
_FLOAT32_TOL = 1e-6  # float32 state can prove no less than about this
_PACE_EPOCHS = 4  # the pace of convergence is taken over this many


def state_dtype(problem: Problem) -> type:
    in_range = 1e-12 < problem.summary.mean_norm < 1e12 and 1e-12 < problem.options.cost < 1e12
    return np.float32 if in_range and not 0 < problem.options.tol < _FLOAT32_TOL else np.float64


class Sdca(Solver):
    name = "sdca"
    per_example = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.prior_weights(state_dtype(problem)))
        wave = problem.wave
        self.done = ~problem.live
        self.sizes = np.zeros(len(problem.local_data), np.int64)  # rows of each part
        self.duals = aligned_zeros((wave.blocks * problem.summary.rows * wave.width,), self.dtype)
        self.flow = np.zeros((wave.groups, *self.done.shape))
        self.lagging_gaps = np.full((_PACE_EPOCHS + 1, *self.done.shape), np.inf)  # newest first
        self.optimism = np.ones(self.done.shape)  # how far the last estimate was below the proof
        self.proven = np.zeros(wave.blocks, bool)  # whether `objective` is exact for `weights`
        self.cost = np.array(problem.options.cost)
        if len(self.sizes) == 1:
            self.sizes[0] = problem.summary.rows
        else:
            self.sizes[:] = list(problem.data.each(len))

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def continue_from(self, earlier: dict[str, np.ndarray]) -> None:
        """Take over the state reached at a smaller C. Keeping cᵢ·dualᵢ keeps the weights."""
        self.weights = aligned(earlier["weights"], self.dtype)
        np.multiply(earlier["duals"], earlier["cost"] / self.cost, self.duals, casting="same_kind")

    def _parts(self, order: np.ndarray) -> Iterator[tuple[int, Batch, np.ndarray]]:
        wave = self.problem.wave
        edges = offsets(self.sizes) * wave.blocks * wave.width
        for index, batch in zip(order, self.problem.local_data.parts(order), strict=True):
            duals = self.duals[edges[index] : edges[index + 1]]
            yield int(index), batch, duals.reshape(wave.blocks, len(batch), wave.width)

    @property
    def _intercept_norm(self) -> float:
        return _INTERCEPT_NORM * self.problem.summary.mean_norm * self.problem.options.fit_intercept

    def _imbalance(self) -> np.ndarray:
        """Σ cᵢ·(±dualᵢ)."""
        wave = self.problem.wave
        if wave.softmax:
            return wave.spread(self.flow.sum(axis=(1, 2))) - self.flow.sum(axis=0)
        return self.flow[1] - self.flow[0]

    def _visit(
        self,
        batch: Batch,
        duals: np.ndarray,
        order: np.ndarray,
        blocks: np.ndarray,
        sums: sdca.Sums,
    ) -> None:
        wave, cost, threads = self.problem.job
        norms = batch.norms(threads)
        state = sdca.State(as_lanes(self.weights), as_lanes(duals), norms, self._intercept_norm)
        rows = batch.rows, passes.targets(batch, wave, cost)
        if wave.softmax:
            scratch = aligned_zeros((5, wave.blocks, wave.width), self.dtype)
            sdca.softmax_epoch(*rows, batch.known_labels.ids, order, state, sums, scratch)
        else:
            work = batch.nonzeros * len(blocks)
            sdca.logistic_epoch.run(blocks, *rows, order, state, sums, threads=threads, work=work)

    def step(self, epoch: int) -> None:
        problem, wave = self.problem, self.problem.wave
        blocks = np.flatnonzero(~self.done.all(axis=1) | wave.softmax)
        self.weights[blocks, -1] += self._intercept_norm * self._imbalance()[blocks]
        self.flow[:, blocks] = 0
        self.proven[blocks] = False
        objective, gap = np.zeros((2, *self.done.shape))
        sums = sdca.Sums(*map(as_lanes, (objective, gap, self.flow)))
        for index, batch, duals in self._parts(epoch_order(len(self.sizes), problem, epoch)):
            for order in row_orders(batch, problem, epoch, index):
                self._visit(batch, duals, order, blocks, sums)
        objective, gap = wave.per_problem(objective), wave.per_problem(gap)
        self.objective[blocks] = objective[blocks]
        lagging = certificate.relative_gap(objective, objective - gap)
        self.lagging_gaps = np.concatenate([lagging[None], self.lagging_gaps[:-1]])

        estimate, tol = self.estimated_gap, problem.options.tol
        promising = ((estimate <= tol) | self.done).all(axis=1) & ~self.proven
        if not problem.options.prove:
            self.done[promising] = True
        elif promising.any():
            self._prove(promising)
            self.optimism[promising] *= (self.gap / estimate)[promising].clip(0.25, 4)
            self.done[promising] = ((self.gap <= tol) | ~problem.live)[promising].all(1)[:, None]
            self.done |= ~problem.live

    @property
    def estimated_gap(self) -> np.ndarray:
        """The gap summed during an epoch is that of its middle; this carries it to the end."""
        now, before = self.lagging_gaps[:2]
        pace = np.where(np.isfinite(before), now / before, 1).clip(0.02, 1)
        return np.where(self.proven[:, None], self.gap, now * pace**0.5 * self.optimism)

    def _prove(self, wanted: np.ndarray) -> None:
        problem = self.problem
        blocks = np.flatnonzero(wanted | problem.wave.softmax)
        shrink = certificate.balancing_shrink(problem, self.flow)
        measures = (
            passes.measure(batch, problem.job, blocks, self.weights, shrink, duals)
            for _, batch, duals in self._parts(np.arange(len(self.sizes)))
        )
        measure = passes.Measure(*add_up(measures))
        self.objective[blocks] = problem.objective(measure.loss, self.weights)[blocks]
        self.bound[blocks] = certificate.lower_bound(problem, measure, self.weights)[blocks]
        self.proven[blocks] = True

    def finish(self) -> np.ndarray:
        if self.problem.options.prove and not self.proven.all():
            self._prove(~self.proven)
        return self.weights

    @property
    def is_stuck(self) -> bool:
        """At the present pace, the epochs that remain cost more than Newton's method would."""
        if self.problem.options.solver != "auto" or np.isinf(self.lagging_gaps[-1]).all():
            return False
        now, before = self.lagging_gaps[0][~self.done], self.lagging_gaps[-1][~self.done]
        pace = np.log(before / now) / _PACE_EPOCHS
        distance = np.log(now * self.optimism[~self.done] / max(self.problem.options.tol, 1e-7))
        newton_epochs = 100 if self.problem.wave.width == 1 else 300
        return not (np.maximum(distance, 1) < newton_epochs * pace).all()
