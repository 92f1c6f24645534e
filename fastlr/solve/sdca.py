"""Dual coordinate ascent: the fastest way to the optimum on normalised sparse rows.

The dual of an unpenalised intercept couples all rows, so the intercept is penalised toward a
centre, which moves to it after each epoch (the method of multipliers). Where there are fewer blocks
of classes than cores, shards of the rows each get a copy of the weights, and the copies are
averaged. It stops on the certificate.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastlr.data.dataset import OnDisk, Places
from fastlr.data.packing import row_norms
from fastlr.kernels.simd import NARROW, WIDTH, aligned_zeros, as_lanes
from fastlr.parts.batch import Batch
from fastlr.solve import certificate, passes, sdca_kernel
from fastlr.solve.problem import Problem
from fastlr.solve.solver import Solver, State, epoch_rng, row_order, stored_as, stretches, turns
from fastlr.solve.wave import NEVER, Wave

MOST_TASKS = 16

# A merge touches every weight and wakes the threads, so between two merges a shard gets this many
# nonzeros for each feature, and this many in all. A block of lanes is dearer to merge, and is worth
# it sooner under softmax, which has no other tasks.
_NONZEROS_A_FEATURE, _NONZEROS_A_SOFTMAX_FEATURE, _NONZEROS_A_BLOCK_FEATURE = 1.5, 3, 12
_SMALLEST_STRETCH, _MERGES_IF_LARGE = 100_000, 8
_WEIGHTS_A_VISIT = 4  # that are merged in the time of a visit to a nonzero

_FLOAT32_TOL = 1e-6  # float32 state can prove no less than about this
# Shares of the gap that an epoch leaves: above the first, rows are revisited; above the second,
# shards hinder more than they help.
_SLOW, _VERY_SLOW = 0.33, 0.5
_SLOW_IF_LARGE, _VERY_SLOW_IF_LARGE = 0.5, 0.75  # both remedies run on one thread
_SHARDS_TIMES_STIFFNESS = 10  # past this, the noise of their moves costs whole epochs
# Revisits go by this power of a row's gap: at 1, a few rows would take nearly all of them. There
# are fewer of them than rows, so that they never double an epoch's time.
_REVISIT_POWER, _REVISITS_A_ROW = 0.75, 0.75
_HARD = 3  # times the mean gap; in large data, a few percent of the rows have half of it

# A row takes a step, or is visited again at once, if its gap is this many times the mean that is
# expected. Among classes most rows are far below it. Few rows are not worth telling apart.
_WORTH_A_STEP, _WORTH_A_REVISIT, _KERNEL_REVISITS_A_ROW = 0.3, 6.0, 0.5
_EXPECTED_FALL = 0.1  # of the gap in an epoch
_MANY_ROWS = 1000
_WORK_A_ROW = 20  # nonzeros that take as long as the arithmetic of a step
_FIRST_OBJECTIVE = 0.1  # times the cost of a class's rows: a low guess, before any epoch

# The square of the intercept's constant feature. An epoch closes a share of the intercept's error
# that grows with this times the cost of a class, so that product is aimed at first. It adds to each
# row's ‖x‖², and so shortens every step, which is why it stays within these shares of their mean.
_INTERCEPT_REACH, _LEAST_INTERCEPT_SHARE, _MOST_INTERCEPT_SHARE = 20, 0.07, 0.25

# The gap summed during an epoch describes a time well before its end. It is extrapolated by
# this power of its last fall: a bit under a whole epoch's, since a proof that fails wastes a pass.
_LAG = 0.75
_FASTEST_FALL = 0.02  # a first epoch falls faster than any later one will
_CONTINUED_GAP = 0.3  # stands for the epoch before the first, in a fit that goes on from another
_MOST_SURPRISE = 4  # one failed proof corrects the estimate by at most this factor

# By the width of a block: the epochs that show a pace, and about how many take as long as a fit by
# Newton's method. That is dearer on blocks, which it holds in float64.
_PATIENCE, _NEWTON_EPOCHS = {1: 8, NARROW: 20, WIDTH: 20}, {1: 150, NARROW: 500, WIDTH: 500}
_PROOF_BYTES = 256 << 20
_LEAST_GAP = 1e-7  # stands in for a `tol` of 0 when the pace is judged


class Sharding(NamedTuple):
    shards: int = 1
    merges: int = 1  # in a pass


_ONE_SHARD = Sharding()


def sharding_of(batch: Batch, wave: Wave, most: int) -> Sharding:
    """Cut the rows into as many shards as they pay for, up to `most`. Shards drift apart, so n of
    them are averaged n² times in a pass, or at least half as often."""
    lanes = _NONZEROS_A_SOFTMAX_FEATURE if wave.softmax else _NONZEROS_A_BLOCK_FEATURE
    stretch = batch.n_features * (lanes if wave.width > 1 else _NONZEROS_A_FEATURE)
    stretches = int(batch.nonzeros // max(stretch, _SMALLEST_STRETCH))
    tasks, shards = 1 if wave.softmax else wave.blocks, 1
    while 2 * shards <= most and shards * tasks < MOST_TASKS:
        if stretches < (2 if shards * tasks == 1 else (2 * shards) ** 3 // 2):
            break
        shards *= 2
    merges = max(shards**2, _MERGES_IF_LARGE) if batch.is_packed and shards > 1 else shards**2
    return Sharding(shards, max(min(stretches // shards, merges), 1))


class Copies:
    """Copies of the weights, for the shards after the first. They are kept from pass to pass."""

    def __init__(self) -> None:
        self._room = np.zeros(0)

    def of(self, weights: np.ndarray, shards: int) -> np.ndarray:
        """Return the array of copies, which `merge` fills."""
        if len(self._room) < shards - 1 or self._room.ndim == 1:
            self._room = aligned_zeros((shards - 1, *weights.shape), weights.dtype)
        return self._room[: shards - 1]


def _average_copies(
    weights: np.ndarray, copies: np.ndarray, blocks: np.ndarray, threads: int, *, mean: bool = True
) -> None:
    """Set the weights of `blocks` and their copies to their mean, or else to the weights."""
    if len(copies):
        flat = weights.reshape(len(weights), -1), copies.reshape(*copies.shape[:2], -1)
        tasks = np.add.outer(blocks * sdca_kernel.STRIPES, np.arange(sdca_kernel.STRIPES)).ravel()
        work = copies.size // _WEIGHTS_A_VISIT
        sdca_kernel.merge.run(tasks, *flat, len(copies) if mean else 0, threads=threads, work=work)


def state_dtype(problem: Problem) -> type:
    tight = 0 < problem.options.tol < _FLOAT32_TOL
    return np.float32 if problem.fits_float32 and not tight else np.float64


def _revisits(row_gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return rows drawn by their share of the gap. When SDCA is slow, most of the gap is often in a
    few near-duplicates that undo each other's steps."""
    shares = np.cumsum(row_gaps.clip(min=0) ** _REVISIT_POWER, dtype=np.float64)
    draws = np.floor(shares * (len(shares) * _REVISITS_A_ROW / (shares[-1] or 1)) + rng.random())
    counts = np.diff(draws, prepend=0).astype(np.int64)
    return rng.permutation(np.repeat(np.arange(len(shares), dtype=np.uint32), counts))


def _hard_rows(row_gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rows with most of the gap, in a random order."""
    gaps = row_gaps.sum(axis=0)
    return rng.permutation(np.flatnonzero(gaps > _HARD * gaps.mean()).astype(np.uint32))


class Sdca(Solver):
    name = "sdca"
    per_example = True
    STATE = (
        Solver.STATE
        | stored_as("duals", "lagging_gaps", "worst_gaps", "proven", "row_gaps")
        | stored_as("serial", "cost", flow="dual_sums", optimism="gap_correction")
    )

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, problem.prior_weights(state_dtype(problem)))
        wave = problem.wave
        self.done = ~problem.live
        self.duals = aligned_zeros((wave.blocks, problem.summary.rows, wave.width), self.dtype)
        self.dual_sums = np.zeros((wave.groups, *self.done.shape))
        self.lagging_gaps = np.full((2, *self.done.shape), np.inf)  # newest first
        self.worst_gaps = np.zeros(0)  # of each epoch so far
        self.gap_correction = np.ones(
            self.done.shape
        )  # how far the last estimate was below the proof
        self.proven = np.zeros(wave.blocks, bool)  # whether `objective` is exact for `weights`
        self.row_gaps = np.zeros(problem.summary.rows, np.float32)  # kept once progress is slow
        self.serial = np.array(not problem.options.shuffle)
        self.cost = np.array(problem.options.cost)
        self._copies = Copies()
        self._slow = (
            (_SLOW_IF_LARGE, _VERY_SLOW_IF_LARGE) if problem.is_packed else (_SLOW, _VERY_SLOW)
        )

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def continue_from(self, earlier: State) -> None:
        """Start from the state at this C or a smaller one, on these rows or some of them. Keeping
        cᵢ·αᵢ keeps the weights."""
        is_live = np.abs(earlier["weights"][:, -1]) < -NEVER
        if earlier["weights"].dtype != self.dtype or (is_live != self.problem.live).any():
            return
        self.weights[:, -earlier["weights"].shape[1] :] = earlier["weights"]
        self.dual_sums[...], self.row_gaps[...] = earlier["flow"], earlier["row_gaps"]
        np.multiply(earlier["duals"], earlier["cost"] / self.cost, self.duals, casting="same_kind")
        if self.problem.options.prove:
            self._add_up_duals()
        if earlier["weights"].shape != self.weights.shape:
            self._rebuild_weights()
        if earlier["cost"] == self.cost and not isinstance(self.problem.data, OnDisk):
            self._visit_new_rows()
        self.lagging_gaps[0] = _CONTINUED_GAP

    def lighter_state(self) -> State:
        """Return the state without the weights, which half an epoch rebuilds from the duals."""
        return {**self.state(), "weights": self.weights[:, -1:].copy()}

    def _add_up_duals(self) -> None:
        """Sum the duals anew. Each change of C has rounded them, and a proof needs all digits."""
        context, blocks = self.problem.context, np.arange(self.problem.wave.blocks)
        self.dual_sums[...] = 0
        for places, batch in self.problem.local_data.bare.parts():
            arguments = blocks, self.weights, None, self._duals(places)
            self.dual_sums += passes.fun_grad(
                batch.bare(), context, *arguments, with_grad=False
            ).dual_sums

    def _rebuild_weights(self) -> None:
        wave, cost, threads = self.problem.context
        for places, batch in self.problem.local_data.parts():
            rows = batch.rows, passes.targets(batch, wave, cost)
            state = as_lanes(self.weights), as_lanes(self._duals(places)), int(wave.softmax)
            work = batch.nonzeros * wave.blocks
            sdca_kernel.rebuild.run(range(wave.blocks), *rows, *state, threads=threads, work=work)

    def _visit_new_rows(self) -> None:
        """Visit the rows that the warm start lacked, which hold nearly all of the gap. On disk,
        finding them would take as long as an epoch."""
        rng = epoch_rng(self.problem, self.problem.options.max_iter)
        for places, batch in self.problem.local_data.parts(rng):
            duals = self._duals(places)
            new = np.flatnonzero(~duals.any(axis=(0, 2))).astype(np.uint32)
            self._visit(batch, duals, new[row_order(len(new), rng)])
            self.duals[:, places] = duals

    def _duals(self, places: Places) -> np.ndarray:
        """Return these rows' duals: a view if the rows are in memory, and otherwise a copy."""
        return np.ascontiguousarray(self.duals[:, places])

    @property
    def _intercept_norm(self) -> float:
        summary = self.problem.summary
        class_cost = self.problem.total_cost / len(summary.class_totals)
        least, most = _LEAST_INTERCEPT_SHARE, _MOST_INTERCEPT_SHARE
        norm = np.clip(
            _INTERCEPT_REACH / class_cost, least * summary.mean_norm, most * summary.mean_norm
        )
        return float(norm) if self.problem.options.fit_intercept else 0.0

    def _imbalance(self) -> np.ndarray:
        """Return Σ cᵢ·yᵢ·αᵢ."""
        wave = self.problem.wave
        if wave.softmax:
            return wave.spread(self.dual_sums.sum(axis=(1, 2))) - self.dual_sums.sum(axis=0)
        return self.dual_sums[1] - self.dual_sums[0]

    def _gap_scale(self) -> np.ndarray:
        """Return what brings the gap of a mean row to about 1 in the next epoch, for the slowest
        lane."""
        problem, wave, summary = self.problem, self.problem.wave, self.problem.summary
        inside = summary.class_totals[wave.first :][: wave.count]
        smaller = wave.spread(np.minimum(inside, summary.total_weight - inside))
        if summary.softness:  # grades vary by only this share of what two classes would
            smaller *= max(
                1 - summary.softness * summary.total_weight / summary.class_totals.prod(),
                _LEAST_GAP,
            )
        guess = _FIRST_OBJECTIVE * problem.options.cost * smaller
        objective = np.where(np.isfinite(self.objective), self.objective, guess)
        expected = np.where(self.done, 0, self.lagging_gaps[0] * _EXPECTED_FALL)
        expected = expected.max(axis=1, keepdims=True)
        expected = objective * expected.clip(max(problem.options.tol, _LEAST_GAP**2), 1)
        wanted = ~self.done & (expected > 0)
        return np.divide(summary.rows, expected, out=np.zeros(wanted.shape), where=wanted)

    def _effort(self, rows: int, seed: int | None) -> sdca_kernel.Effort:
        """Return the thresholds for a step and a revisit. With a `seed`, the kernel does the
        revisits."""
        is_choosy = self.problem.summary.rows >= _MANY_ROWS
        revisited = np.empty((self.problem.wave.blocks, rows if seed is not None else 0), np.uint32)
        worth = _WORTH_A_STEP if is_choosy else 0.0, _WORTH_A_REVISIT
        revisits = int(_KERNEL_REVISITS_A_ROW * rows)
        return sdca_kernel.Effort(
            as_lanes(self._gap_scale()), *worth, revisits, revisited, seed or 0
        )

    def _visit(
        self,
        batch: Batch,
        duals: np.ndarray,
        order: np.ndarray,
        row_gaps: np.ndarray | None = None,
        cut: Sharding = _ONE_SHARD,
        seed: int | None = None,
    ) -> np.ndarray:
        """Step through `order`. Return (objective, gap)."""
        (wave, cost, threads), blocks, count = self.problem.context, self._open_blocks, cut.shards
        if row_gaps is None:
            row_gaps = np.zeros((wave.blocks, 0), np.float32)
        if batch.sample_weight is not None:
            order = order[batch.sample_weight[order] > 0]
        copies = self._copies.of(self.weights, count)
        arrays = as_lanes(self.weights), as_lanes(copies), as_lanes(duals)
        state = sdca_kernel.State(*arrays, row_norms(batch, threads), self._intercept_norm)
        totals = np.zeros((2, count, *self.done.shape))
        dual_sums = np.zeros((count, *self.dual_sums.shape))
        sums = sdca_kernel.Sums(*map(as_lanes, (*totals, dual_sums)), row_gaps)  # type: ignore[call-arg]
        if wave.softmax:
            epoch, tasks = sdca_kernel.softmax_epoch, np.arange(count)
            scratch = aligned_zeros((count, 8, wave.blocks, wave.width), self.dtype)
            extra: tuple[object, ...] = batch.known_labels.ids, scratch
        else:
            epoch, extra = sdca_kernel.epoch, (self._effort(len(order), seed),)
            tasks = np.add.outer(np.arange(count) * wave.blocks, blocks).ravel()
        rows = batch.rows, passes.targets(batch, wave, cost)
        work = (batch.nonzeros // max(len(batch), 1) + _WORK_A_ROW) * len(order) * len(blocks)
        _average_copies(self.weights, copies, blocks, threads, mean=False)
        for stretch in stretches(order, batch, self.problem, cut.merges):
            visit = sdca_kernel.Visit(stretch, np.arange(count + 1) * len(stretch) // count)
            epoch.run(tasks, *rows, visit, state, sums, *extra, threads=threads, work=work)
            _average_copies(self.weights, copies, blocks, threads)
        self.dual_sums += dual_sums.sum(axis=0)
        return totals.sum(axis=1)

    @property
    def _open_blocks(self) -> np.ndarray:
        return np.flatnonzero(~self.done.all(axis=1) | self.problem.wave.softmax)

    def _most_shards(self) -> int:
        """Return the limit on shards: few under long steps, and halved after a slow epoch, down to
        two."""
        summary = self.problem.summary
        stiffness = self.problem.total_cost / summary.rows * summary.mean_norm
        slow = np.count_nonzero(self.worst_gaps[1:] > self._slow[0] * self.worst_gaps[:-1])
        most = min(_SHARDS_TIMES_STIFFNESS / max(stiffness, 1e-9), MOST_TASKS)
        return 1 if self.serial else max(int(most) >> int(slow), 2)

    def _pass(self, epoch: int) -> np.ndarray:
        problem, wave = self.problem, self.problem.wave
        totals, rng = np.zeros((2, *self.done.shape)), epoch_rng(problem, epoch)
        left = self.worst_gaps[-1] / self.worst_gaps[-2] if epoch > 1 else 0.0
        is_slow = rng is not None and (left > self._slow[0] or bool(self.row_gaps.any()))
        self.serial |= left > self._slow[1]
        revisits_hard = problem.is_packed and not isinstance(problem.data, OnDisk)
        for places, batch in problem.local_data.parts(rng):
            duals, cut = self._duals(places), sharding_of(batch, wave, self._most_shards())
            order = row_order(len(batch), rng, functools.partial(turns, problem, epoch))
            is_whole = cut.shards == 1 and not wave.softmax and len(batch) >= _MANY_ROWS
            seed = int(rng.integers(1 << 62)) if rng is not None and is_whole else None
            draws, problems = is_slow and seed is None, 1 if wave.softmax else wave.blocks
            has_gaps = draws or seed is not None or revisits_hard
            row_gaps = np.zeros((problems, len(batch) if has_gaps else 0), np.float32)
            if rng is not None and draws and (kept := self.row_gaps[places]).any():
                self._visit(batch, duals, _revisits(kept, rng))
            totals += self._visit(batch, duals, order, row_gaps, cut, seed)
            if rng is not None and seed is None and revisits_hard:
                self._visit(batch, duals, _hard_rows(row_gaps, rng))
            self.duals[:, places] = duals
            if draws:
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
        worst = (lagging * self.gap_correction)[~self.done].max(initial=1e-300)
        self.worst_gaps = np.append(self.worst_gaps, worst)

        estimate, tol = self.estimated_gap, problem.options.tol
        promising = ((estimate <= tol) | self.done).all(axis=1) & ~self.proven
        if not problem.options.prove:
            self.done[promising] = True
        elif promising.any():
            self._prove(promising)
            self.gap_correction[promising] *= (self.gap / estimate)[promising].clip(
                1 / _MOST_SURPRISE, _MOST_SURPRISE
            )
            self.done[promising] = ((self.gap <= tol) | ~problem.live)[promising].all(1)[:, None]
            self.done |= ~problem.live

    @property
    def estimated_gap(self) -> np.ndarray:
        """The gap at the epoch's end, estimated from the one summed during it, which lags."""
        now, before = self.lagging_gaps[:2]
        pace = np.divide(now, before, out=np.ones_like(now), where=np.isfinite(before))
        pace = pace.clip(_FASTEST_FALL, 1)
        return np.where(self.proven[:, None], self.gap, now * pace**_LAG * self.gap_correction)

    def _prove(self, wanted: np.ndarray) -> None:
        problem = self.problem
        blocks = np.flatnonzero(wanted | problem.wave.softmax)
        shrink = certificate.balancing_shrink(problem, self.dual_sums)
        # The sums take twice the room of the weights, so wide blocks go only a few at a time.
        at_once = max(problem.data.threads, _PROOF_BYTES // (2 * self.weights[0].nbytes))
        for first in range(0, len(blocks), len(blocks) if problem.wave.softmax else at_once):
            self._prove_blocks(blocks if problem.wave.softmax else blocks[first:][:at_once], shrink)
        self.proven[blocks] = True

    def _prove_blocks(self, blocks: np.ndarray, shrink: np.ndarray) -> None:
        problem, weights, sums = self.problem, self.weights, None
        for places, batch in problem.local_data.parts():
            point = blocks, weights, shrink, self._duals(places)
            sums = passes.fun_grad(batch, problem.context, *point, onto=sums)
        assert sums is not None
        self.objective[blocks] = problem.objective(sums.fun, weights, blocks)[blocks]
        self.bound[blocks] = certificate.lower_bound(problem, sums, weights, blocks)[blocks]

    def finish(self) -> np.ndarray:
        if self.problem.options.prove and not self.proven.all():
            self._prove(~self.proven)
        return self.weights

    @property
    def is_stuck(self) -> bool:
        """Whether Newton's method would be done sooner, at the pace of the later epochs."""
        options, epochs = self.problem.options, len(self.worst_gaps)
        width = self.problem.wave.width
        if options.solver != "auto" or epochs < _PATIENCE[width]:
            return False
        now, before = self.worst_gaps.min(), self.worst_gaps[: epochs // 2].min()
        pace = np.log(before / now) / (epochs - epochs // 2)
        return not max(np.log(now / max(options.tol, _LEAST_GAP)), 1) < _NEWTON_EPOCHS[width] * pace
