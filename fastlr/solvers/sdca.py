"""Dual coordinate ascent: the fastest way to the optimum on normalised sparse rows.

The dual of an unpenalised intercept couples all rows, so the intercept is penalised toward a
centre, which moves to it after each epoch (the method of multipliers). Stops on the certificate.
"""

import numpy as np

from fastlr.data.dataset import Places, add_up
from fastlr.data.validation import row_norms
from fastlr.kernels import sdca_epoch
from fastlr.kernels.simd.access import aligned_zeros, as_lanes
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.parts.batch import Batch
from fastlr.solvers import certificate, passes
from fastlr.solvers.problem import Problem
from fastlr.solvers.shuffling import epoch_rng, row_order, stretches
from fastlr.solvers.solver import Solver, State, stored_as
from fastlr.solvers.wave import aligned

_FLOAT32_TOL = 1e-6  # float32 state can prove no less than about this
# Shares of the gap that an epoch leaves: above the first, rows are revisited; above the second,
# shards hinder more than they help.
_SLOW, _VERY_SLOW = 0.33, 0.5
# Revisits go by this power of a row's gap: at 1, a few rows would take nearly all of them. There
# are fewer of them than rows, so that they never double an epoch's time.
_REVISIT_POWER, _REVISITS_A_ROW = 0.75, 0.75

# A merge touches every weight and wakes the threads, so between two merges come this many
# nonzeros for each feature, and this many in all. Rarer merges leave the shards further apart.
_NONZEROS_A_MERGED_FEATURE, _SMALLEST_STRETCH = 3, 200_000
_MOST_MERGES = 16

# The square of the intercept's constant feature. An epoch closes a share of the intercept's error
# that grows with this times the cost of a class, so that product is aimed at first. It adds to each
# row's ‖x‖², and so shortens every step, which is why it stays within these shares of their mean.
_INTERCEPT_REACH, _LEAST_INTERCEPT_SHARE, _MOST_INTERCEPT_SHARE = 20, 0.04, 0.25

# The gap summed during an epoch describes a time well before its end. It is carried forward by
# this power of its last fall: a bit under a whole epoch's, since a proof that fails wastes a pass.
_LAG = 0.85
_FASTEST_FALL = 0.02  # a first epoch falls faster than any later one will
_MOST_SURPRISE = 4  # one failed proof corrects the estimate by at most this factor

# By the width of a block: the epochs that show a pace, and about how many take as long as a fit by
# Newton's method. That is dearer on blocks, which it holds in float64.
_PATIENCE, _NEWTON_EPOCHS = {1: 8, WIDTH: 20}, {1: 150, WIDTH: 500}
_LEAST_GAP = 1e-7  # stands in for a `tol` of 0 when the pace is judged


def state_dtype(problem: Problem) -> type:
    tight = 0 < problem.options.tol < _FLOAT32_TOL
    return np.float32 if problem.fits_float32 and not tight else np.float64


def _revisits(row_gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows drawn by their share of the gap. When SDCA is slow, most of the gap is often in a few
    near-copies that undo each other's steps."""
    shares = np.cumsum(row_gaps.clip(min=0) ** _REVISIT_POWER, dtype=np.float64)
    draws = np.floor(shares * (len(shares) * _REVISITS_A_ROW / (shares[-1] or 1)) + rng.random())
    counts = np.diff(draws, prepend=0).astype(np.int64)
    return rng.permutation(np.repeat(np.arange(len(shares), dtype=np.uint32), counts))


class Sdca(Solver):
    name = "sdca"
    per_example = True
    STATE = (
        Solver.STATE
        | stored_as("duals", "lagging_gaps", "worst_gaps", "optimism", "proven", "row_gaps")
        | stored_as("serial", "cost", flow="dual_sums")
    )

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.prior_weights(state_dtype(problem)))
        wave = problem.wave
        self.done = ~problem.live
        self.duals = aligned_zeros((wave.blocks, problem.summary.rows, wave.width), self.dtype)
        self.dual_sums = np.zeros((wave.groups, *self.done.shape))
        self.lagging_gaps = np.full((2, *self.done.shape), np.inf)  # newest first
        self.worst_gaps = np.zeros(0)  # of each epoch so far
        self.optimism = np.ones(self.done.shape)  # how far the last estimate was below the proof
        self.proven = np.zeros(wave.blocks, bool)  # whether `objective` is exact for `weights`
        self.row_gaps = np.zeros(problem.summary.rows, np.float32)  # kept once progress is slow
        self.serial = np.array(not problem.options.shuffle)
        self.cost = np.array(problem.options.cost)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def continue_from(self, earlier: State) -> None:
        """Take over, in place, the state at a smaller C. Keeping cᵢ·αᵢ keeps the weights."""
        self.weights = earlier["weights"].astype(self.dtype, copy=False)
        self.dual_sums, self.row_gaps = earlier["flow"], earlier["row_gaps"]
        np.multiply(earlier["duals"], earlier["cost"] / self.cost, self.duals, casting="same_kind")

    def _duals(self, places: Places) -> np.ndarray:
        """A view if the rows are in memory, and otherwise a copy."""
        return np.ascontiguousarray(self.duals[:, places])

    @property
    def _intercept_norm(self) -> float:
        summary = self.problem.summary
        class_cost = self.problem.total_cost / len(summary.class_totals)
        least, most = _LEAST_INTERCEPT_SHARE, _MOST_INTERCEPT_SHARE
        norm = np.clip(
            _INTERCEPT_REACH / class_cost, least * summary.mean_norm, most * summary.mean_norm
        )
        return float(norm * self.problem.options.fit_intercept)

    def _imbalance(self) -> np.ndarray:
        """Σ cᵢ·yᵢ·αᵢ."""
        wave = self.problem.wave
        if wave.softmax:
            return wave.spread(self.dual_sums.sum(axis=(1, 2))) - self.dual_sums.sum(axis=0)
        return self.dual_sums[1] - self.dual_sums[0]

    def _visit(
        self, batch: Batch, duals: np.ndarray, order: np.ndarray, row_gaps: np.ndarray, merges: int
    ) -> np.ndarray:
        """Step through `order`, in two shards if there are `merges`. Returns (objective, gap)."""
        wave, cost, threads = self.problem.job
        shards = 2 if merges else 1
        twin = aligned(self.weights, self.dtype) if merges else self.weights
        arrays = as_lanes(self.weights), as_lanes(twin), as_lanes(duals)
        state = sdca_epoch.State(*arrays, row_norms(batch, threads), self._intercept_norm)
        totals, dual_sums = (
            np.zeros((2, shards, *self.done.shape)),
            np.zeros((shards, *self.dual_sums.shape)),
        )
        urgency = np.divide(1, self.objective, out=np.zeros(self.done.shape), where=~self.done)
        sums = sdca_epoch.Sums(
            as_lanes(totals[0]),
            as_lanes(totals[1]),
            as_lanes(dual_sums),
            row_gaps,
            as_lanes(urgency),
        )
        if wave.softmax:
            epoch, tasks = sdca_epoch.softmax_epoch, np.arange(shards)
            scratch = aligned_zeros((shards, 8, wave.blocks, wave.width), self.dtype)
            extra: tuple[np.ndarray, ...] = batch.known_labels.ids, scratch
        else:
            epoch, extra = sdca_epoch.logistic_epoch, ()
            tasks = (np.arange(shards)[:, None] * wave.blocks + self._open_blocks).ravel()
        rows = batch.rows, passes.targets(batch, wave, cost)
        work = batch.nonzeros * len(order) // max(len(batch), 1) * len(self._open_blocks)
        for stretch in stretches(order, batch, self.problem, merges):
            visit = sdca_epoch.Visit(stretch, np.arange(shards + 1) * len(stretch) // shards)
            epoch.run(tasks, *rows, visit, state, sums, *extra, threads=threads, work=work)
            if merges:
                flat = self.weights.reshape(-1), twin.reshape(-1)
                sdca_epoch.merge.run(range(2), *flat, threads=threads, work=work)
        self.dual_sums += dual_sums.sum(axis=0)
        return totals.sum(axis=1)

    @property
    def _open_blocks(self) -> np.ndarray:
        return np.flatnonzero(~self.done.all(axis=1) | self.problem.wave.softmax)

    def _merges(self, batch: Batch) -> int:
        """How often two shards meet in a pass, or 0 for no shards. They give work to a second core
        where blocks cannot, if the rows outweigh the merging and convergence is brisk."""
        wave = self.problem.wave
        if self.serial or (wave.blocks > 1 and not wave.softmax):
            return 0
        stretch = max(
            _NONZEROS_A_MERGED_FEATURE * batch.n_features * min(wave.width, 2), _SMALLEST_STRETCH
        )
        return min(batch.nonzeros // stretch, _MOST_MERGES)

    def _pass(self, epoch: int) -> np.ndarray:
        problem, wave = self.problem, self.problem.wave
        totals, rng = np.zeros((2, *self.done.shape)), epoch_rng(problem, epoch)
        left = self.worst_gaps[-1] / self.worst_gaps[-2] if epoch > 1 else 0.0
        revisiting = rng is not None and (left > _SLOW or bool(self.row_gaps.any()))
        self.serial |= left > _VERY_SLOW
        for places, batch in problem.local_data.dealt(rng):
            duals, problems = self._duals(places), 1 if wave.softmax else wave.blocks
            row_gaps = np.zeros((problems, len(batch) * revisiting), np.float32)
            if rng is not None and revisiting and (kept := self.row_gaps[places]).any():
                self._visit(batch, duals, _revisits(kept, rng), row_gaps[:, :0].copy(), 0)
            totals += self._visit(
                batch, duals, row_order(len(batch), rng), row_gaps, self._merges(batch)
            )
            self.duals[:, places] = duals
            if revisiting:
                self.row_gaps[places] = row_gaps.sum(axis=0)
        return totals

    def step(self, epoch: int) -> None:
        problem, wave, blocks = self.problem, self.problem.wave, self._open_blocks
        self.weights[blocks, -1] += self._intercept_norm * self._imbalance()[blocks]
        self.proven[blocks] = False
        objective, gap = self._pass(epoch)
        objective, gap = wave.per_problem(objective), wave.per_problem(gap)
        self.objective[blocks] = objective[blocks]
        lagging = certificate.relative_gap(objective, objective - gap)
        self.lagging_gaps = np.concatenate([lagging[None], self.lagging_gaps[:-1]])
        worst = (lagging * self.optimism)[~self.done].max(initial=1e-300)
        self.worst_gaps = np.append(self.worst_gaps, worst)

        estimate, tol = self.estimated_gap, problem.options.tol
        promising = ((estimate <= tol) | self.done).all(axis=1) & ~self.proven
        if not problem.options.prove:
            self.done[promising] = True
        elif promising.any():
            self._prove(promising)
            self.optimism[promising] *= (self.gap / estimate)[promising].clip(
                1 / _MOST_SURPRISE, _MOST_SURPRISE
            )
            self.done[promising] = ((self.gap <= tol) | ~problem.live)[promising].all(1)[:, None]
            self.done |= ~problem.live

    @property
    def estimated_gap(self) -> np.ndarray:
        """The gap summed during an epoch lags behind; this carries it to the epoch's end."""
        now, before = self.lagging_gaps[:2]
        pace = np.where(np.isfinite(before), now / before, 1).clip(_FASTEST_FALL, 1)
        return np.where(self.proven[:, None], self.gap, now * pace**_LAG * self.optimism)

    def _prove(self, wanted: np.ndarray) -> None:
        problem = self.problem
        blocks = np.flatnonzero(wanted | problem.wave.softmax)
        shrink = certificate.balancing_shrink(problem, self.dual_sums)
        parts = (
            passes.fun_grad(batch, problem.job, blocks, self.weights, shrink, self._duals(places))
            for places, batch in problem.local_data.dealt()
        )
        sums = passes.Sums(*add_up(parts))
        self.objective[blocks] = problem.objective(sums.fun, self.weights)[blocks]
        self.bound[blocks] = certificate.lower_bound(problem, sums, self.weights)[blocks]
        self.proven[blocks] = True

    def finish(self) -> np.ndarray:
        if self.problem.options.prove and not self.proven.all():
            self._prove(~self.proven)
        return self.weights

    @property
    def is_stuck(self) -> bool:
        """At the pace of the later half of the epochs, Newton's method would be done sooner."""
        options, epochs = self.problem.options, len(self.worst_gaps)
        width = self.problem.wave.width
        if options.solver != "auto" or epochs < _PATIENCE[width]:
            return False
        now, before = self.worst_gaps.min(), self.worst_gaps[: epochs // 2].min()
        pace = np.log(before / now) / (epochs - epochs // 2)
        return not max(np.log(now / max(options.tol, _LEAST_GAP)), 1) < _NEWTON_EPOCHS[width] * pace
