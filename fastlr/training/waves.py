"""Fitting a flat model at one value of C: a wave of classes at a time, each by the solver that
suits it, with the weights collected into one table and pruned if there is a budget."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.dataset import LocalDataset
from fastlr.errors import InputError
from fastlr.kernels.arrays import offsets
from fastlr.kernels.simd import BYTES
from fastlr.model.flat import Flat
from fastlr.model.report import EpochRecord, TrainingReport
from fastlr.runtime import sparse as sp
from fastlr.runtime.progress import stage
from fastlr.runtime.threads import in_threads
from fastlr.settings import limits
from fastlr.settings.options import Options
from fastlr.solve import dense_kernel
from fastlr.solve.certificate import relative_gap
from fastlr.solve.dense_newton import dense_newton_cost, newton_for
from fastlr.solve.descent import GradientDescent, Sgd
from fastlr.solve.newton import Newton, gram_cost
from fastlr.solve.problem import Problem
from fastlr.solve.sdca import Sdca
from fastlr.solve.solver import Solver, State, Stateful, stored_as
from fastlr.solve.wave import NARROW_BLOCKS, NEVER, Wave
from fastlr.training.callbacks import Checkpoint, Epoch, Progress
from fastlr.training.examples import Examples
from fastlr.training.splits import anchors_of, folds

SOLVERS: dict[str, type[Solver]] = {s.name: s for s in (Sdca, Newton, Sgd, GradientDescent)}

_CHEAP_GRAM = 8.0  # passes: about what SDCA needs for a whole fit

_USUAL_FALL = 3  # of the gap in an epoch

_CERTAIN = 40.0  # the intercept that stands for probability 0 or 1

_STRIDE, _SPARE = 101, 1.1  # of the sample that guesses the least weight that pruning keeps

_COPIED_FEATURES = 1 << 14  # at once, so that their rows stay in the cache for all blocks
_WAVE_BYTES = 1 << 30
_MOST_BLOCKS = 32  # two for each of 16 cores
_BYTES_A_WEIGHT, _BYTES_A_DUAL = 12, 4  # SDCA's float32 state, and the float64 sums of its proof
_KEPT_DUAL_BYTES = 1 << 28
_NEWTON_COPIES = 4  # it keeps several vectors of float64 where SDCA keeps one

States = dict[int, State]  # of SDCA, by the number of the wave


def solver_name(problem: Problem, *, warm: bool) -> str:
    options, summary, wave = problem.options, problem.summary, problem.wave
    local = isinstance(problem.data, LocalDataset)
    if options.solver != "auto":
        if SOLVERS[options.solver].per_example and not local:
            raise InputError(
                f"solver {options.solver!r} runs on one machine; "
                "'auto', 'newton' and 'gd' run on a cluster"
            )
        return options.solver
    duals = summary.rows * wave.blocks * wave.width * 4
    if (
        warm
        or not local
        or options.l2 != 1
        or not options.shuffle
        or duals > problem.data.memory / 2
    ):
        return "newton"
    cost = gram_cost(wave.count, problem.n_features + 1, summary.nonzeros, summary.pairs)
    stiffness = options.cost * summary.weighted_norms / summary.rows  # SDCA's epochs grow with it
    return "newton" if cost <= _CHEAP_GRAM or dense_newton_cost(problem) <= stiffness else "sdca"


def new_solver(problem: Problem, start: np.ndarray | None, earlier: State | None) -> Solver:
    """Return the solver for a problem, from the weights `start` or from SDCA's `earlier` state."""
    name = solver_name(problem, warm=start is not None and earlier is None)
    if name == "newton":
        return newton_for(problem, start)
    if name != "sdca":
        return SOLVERS[name](problem, start)  # type: ignore[arg-type]
    solver = Sdca(problem)
    if earlier is not None:
        solver.continue_from(earlier)
    return solver


class EarlyStopping(Stateful):
    """Keeps each problem's best epoch on held-out rows, and ends it when none better comes."""

    STATE = stored_as("weights", "loss", "waited")

    def __init__(self, held_out: Problem) -> None:
        self._held_out = held_out
        self.weights = held_out.wave.new_weights(held_out.n_features, held_out.dtype)
        self.loss = held_out.wave.spread(np.inf)
        self.waited = np.zeros(self.loss.shape, int)

    def update(self, solver: Solver, ran: np.ndarray) -> np.ndarray:
        """Return each lane's held-out log loss. A lane that has ended gives its best."""
        problem, options = self._held_out, self._held_out.options
        weights = solver.current_weights()
        loss = problem.wave.per_problem(problem.fun(weights, ran)) / problem.total_cost
        ran = ran & (self.waited < options.n_iter_no_change)
        np.copyto(self.weights, weights, where=(ran & (loss < self.loss))[:, None])
        self.waited = np.where(ran & (loss < self.loss - options.tol), 0, self.waited + 1)
        np.minimum(self.loss, loss, out=self.loss, where=ran)
        solver.done |= self.waited >= options.n_iter_no_change
        return np.where(ran, loss, self.loss)


class SolverRun:
    """A solver, and all that must be saved with it to go on after a kill."""

    def __init__(self, solver: Solver, stopping: EarlyStopping | None) -> None:
        self.solver = solver
        self.first_solver = solver.name
        self.stopping = stopping
        self.epochs: list[Epoch] = []

    def to_the_end(self, after_epoch: Callable[["SolverRun"], None]) -> np.ndarray:
        """Run epochs until the solver is done, and return the weights."""
        problem = self.solver.problem
        while len(self.epochs) < problem.options.max_iter and not self.solver.done.all():
            if self.solver.is_stuck:
                if not isinstance(self.solver, Sdca):
                    break
                self.solver = newton_for(problem, self.solver.weights)
            self._epoch()
            after_epoch(self)
        if self.stopping is None:
            return self.solver.finish()
        self.solver.bound[...] = np.nan
        return self.stopping.weights

    def _epoch(self) -> None:
        solver, problem = self.solver, self.solver.problem
        started, ran = time.perf_counter(), ~solver.done
        solver.step(len(self.epochs))
        held_out = self._total(self.stopping.update(solver, ran)) if self.stopping else math.nan
        loss = self._total(solver.objective) / problem.total_cost
        gap = float(solver.estimated_gap[problem.live].max(initial=0))
        seconds = time.perf_counter() - started
        self.epochs.append(Epoch(loss, gap, seconds, self._share_done(gap), held_out))

    def _total(self, lanes: np.ndarray) -> float:
        """Add up a value over the problems. All lanes of a softmax are one problem."""
        problem = self.solver.problem
        values = lanes[problem.live]
        return float((values[:1] if problem.wave.softmax else values).sum())

    def _share_done(self, gap: float) -> float:
        """Estimate the share of all epochs that is done, after one more that left `gap`. Each
        lowers it by about one factor."""
        options, done = self.solver.problem.options, len(self.epochs) + 1
        left = options.max_iter - done
        first = self.epochs[0].gap if self.epochs else gap
        if 0 <= gap <= options.tol:
            left = 0
        elif options.tol > 0 and gap > 0:
            fall = max(np.fmin(first, 1) * _USUAL_FALL / min(gap, 1), _USUAL_FALL) ** (1 / done)
            left = min(left, math.ceil(math.log(max(min(gap, 1) / options.tol, 1), fall)))
        return done / (done + left)

    def _holders(self) -> dict[str, Stateful]:
        return {"solver": self.solver} | ({"stopping": self.stopping} if self.stopping else {})

    def state(self) -> State:
        state = {"name": np.array(self.solver.name), "epochs": np.array(self.epochs)}
        for prefix, holder in self._holders().items():
            state.update({f"{prefix}.{name}": array for name, array in holder.state().items()})
        return state

    def restore(self, state: State) -> None:
        if (name := str(state["name"])) != self.solver.name:
            self.solver = (Sdca if name == "sdca" else newton_for)(self.solver.problem)
        self.epochs = [Epoch(*row) for row in state["epochs"].tolist()]
        for prefix, holder in self._holders().items():
            holder.restore({name: state[f"{prefix}.{name}"] for name in holder.STATE})


def _candidates(weights: np.ndarray, keep: int) -> np.ndarray:
    """Return the places of a few more than the `keep` largest weights, or of all that are not 0."""
    sample, places = np.sort(np.abs(weights[::_STRIDE])), np.empty(len(weights) + BYTES, np.int64)
    floor = sample[-min(int(_SPARE * keep / _STRIDE) + _STRIDE, len(sample)) :][:1].sum()
    if (count := dense_kernel.list_larger(weights, float(floor), places)) <= keep:
        count = dense_kernel.list_larger(weights, 0.0, places)
    return places[:count]


def pruned(block: np.ndarray, classes: int, keep: int) -> Any:
    """Zero all but the `keep` largest weights of a block, in place. Return them as CSR."""
    block[:-1, classes:] = 0
    weights, shape = block[:-1].reshape(-1), (len(block) - 1, classes)
    places = _candidates(weights, keep)
    kept = weights[places]
    if len(kept) > keep:
        is_large = np.abs(kept) > np.partition(np.abs(kept), -keep - 1)[-keep - 1]
        places, kept = places[is_large], kept[is_large]
    weights.fill(0)
    weights[places] = kept
    features, lanes = np.divmod(places, block.shape[1])
    indptr = offsets(np.bincount(features, minlength=shape[0]))
    return sp.csr_array((kept, lanes.astype(np.int32), indptr.astype(np.int32)), shape)


class WeightCollector:
    """Collects the weights of the waves into one scorer."""

    def __init__(self, examples: Examples, options: Options) -> None:
        self._examples = examples
        self._softmax = examples.decision(options).softmax
        size = examples.n_features * examples.outputs
        self._budget = options.max_weights or size
        self.prunes = self._budget < size
        if not self.prunes and examples.table_bytes > limits.LARGEST_MODEL:
            raise InputError(
                f"{examples.n_features:,} features for {examples.outputs:,} classes are past the "
                f"limit of {limits.LARGEST_MODEL >> 30} GiB of weights; set max_weights "
                "(--max-weights), or multi_class 'tree' (--multi-class tree)"
            )
        self._pruned: list[Any] = []
        self._dense: Any = None
        self._intercepts: list[np.ndarray] = []

    def add(self, wave: Wave, weights: np.ndarray) -> None:
        """Add a wave's weights. If there is a budget, they are pruned in place."""
        examples, tables = self._examples, wave.tables(weights)
        self._intercepts.append(wave.collect(weights[:, -1]).astype(np.float64))
        if self.prunes:
            share = self._budget / examples.outputs
            self._pruned += in_threads(
                lambda block: pruned(*block, int(share * block[1])).astype(examples.dtype),
                [(block, table.shape[1]) for block, table in zip(weights, tables, strict=True)],
                examples.data.threads,
            )
        elif examples.outputs == 1:
            self._dense = tables[0].astype(examples.dtype, copy=False)
        else:
            if self._dense is None:
                self._dense = np.empty((examples.n_features, examples.outputs), examples.dtype)
            out = self._dense[:, wave.first : wave.first + wave.count]

            def copy(start: int) -> None:
                rows = slice(start, start + _COPIED_FEATURES)
                np.concatenate([x[rows] for x in tables], 1, out[rows], casting="same_kind")

            starts = range(0, len(out) or 1, _COPIED_FEATURES)
            list(in_threads(copy, starts, min(examples.data.threads, len(starts))))

    def scorer(self) -> Flat:
        dtype, intercept = self._examples.dtype, np.concatenate(self._intercepts)
        constant = np.abs(intercept) == -NEVER
        if self._softmax and dtype == np.float64:  # a shift would round float32, and void the proof
            intercept = intercept - intercept[~constant].mean()
        intercept = np.where(constant, np.sign(intercept) * _CERTAIN, intercept).astype(dtype)
        table = sp.hstack(self._pruned, format="csr") if self.prunes else self._dense
        return Flat(table, intercept)


@dataclass
class Fit:
    scorer: Flat  # over the features of the examples
    report: TrainingReport
    sdca_states: States  # to go on at a larger C
    all_sdca: bool  # whether each wave has one


def waves_of(examples: Examples, options: Options) -> Iterator[Wave]:
    """Cut the classes into waves, each of as many blocks as fit in memory."""
    softmax = examples.decision(options).softmax
    narrow = NARROW_BLOCKS if examples.is_packed else 0
    whole = Wave.of(examples.outputs, binary=examples.binary, softmax=softmax, narrow_blocks=narrow)
    lane_bytes = examples.n_features * _BYTES_A_WEIGHT + examples.summary.rows * _BYTES_A_DUAL
    block_bytes = whole.width * lane_bytes
    if options.l2 != 1 or options.solver == "newton":
        block_bytes *= _NEWTON_COPIES
    affordable = min(_WAVE_BYTES, examples.data.memory // 2) // block_bytes
    blocks = whole.blocks if whole.softmax else int(np.clip(affordable // 2 * 2, 1, _MOST_BLOCKS))
    for first in range(0, whole.count, blocks * whole.width):
        count = min(blocks * whole.width, whole.count - first)
        yield replace(whole, first=whole.first + first, count=count)


def _held_out_split(examples: Examples, options: Options) -> tuple[Examples, Examples | None]:
    share = options.validation_fraction
    while options.early_stopping and share < 1:
        (fold,) = folds(share, 1, options.random_state, anchors_of(examples))
        held = fold.side(examples, held=True)
        if held.summary.total_weight > 0:
            return fold.side(examples, held=False), held
        share *= 2  # so few rows that none was drawn
    return examples, None


def _history(waves: list[list[Epoch]], problems: int) -> list[EpochRecord]:
    """Merge the waves' epochs into one history. A wave that has ended keeps its last loss."""
    history: list[EpochRecord] = []
    seconds = 0.0
    for number in range(max(map(len, waves))):
        latest = [epochs[min(number, len(epochs) - 1)] for epochs in waves if epochs]
        seconds += sum(epochs[number].seconds for epochs in waves if number < len(epochs))
        loss, gap = sum(e.loss for e in latest) / problems, max(e.gap for e in latest)
        entry = EpochRecord(epoch=number + 1, loss=loss, seconds=seconds)
        if not math.isnan(gap):
            entry["gap"] = gap
        if not math.isnan(held_out := sum(e.validation_loss for e in latest) / problems):
            entry["validation_loss"] = held_out
        history.append(entry)
    return history


def _begin(
    problem: Problem, start: Flat | None, earlier: State | None, held_out: Examples | None
) -> SolverRun:
    wave, weights, stopping = problem.wave, None, None
    if start is not None and earlier is None:
        first = wave.first if start.outputs > 1 else 0  # two classes have one output
        weights = wave.pack(*start.classes(slice(first, first + wave.count)), np.float64)
    if held_out is not None:
        stopping = EarlyStopping(replace(problem, data=held_out.data, summary=held_out.summary))
    return SolverRun(new_solver(problem, weights, earlier), stopping)


class _Outcome(NamedTuple):
    """What is kept of a wave's run, whose arrays must go before the next wave makes its own."""

    epochs: list[Epoch]
    solvers: list[str]
    converged: bool
    gap: float
    pruned_gap: float
    sdca_state: State | None


def _run_wave(
    run: SolverRun,
    after_epoch: Callable[[SolverRun], None],
    tables: WeightCollector,
    *,
    keep_state: bool,
    is_only: bool,
) -> _Outcome:
    weights = run.to_the_end(after_epoch)
    solver, problem = run.solver, run.solver.problem
    gap = pruned_gap = solver.gap[problem.live].max(initial=0)
    tables.add(problem.wave, weights)
    if tables.prunes and problem.options.prove:
        objective = problem.objective(problem.fun(weights, problem.live), weights)
        pruned_gap = relative_gap(objective, solver.bound)[problem.live].max(initial=0)
    state = None
    if keep_state and isinstance(solver, Sdca):
        is_heavy = solver.weights.size > problem.summary.nonzeros or tables.prunes or not is_only
        state = solver.lighter_state() if is_heavy else solver.state()
    solvers = [run.first_solver, solver.name]
    return _Outcome(run.epochs, solvers, bool(solver.done.all()), gap, pruned_gap, state)


def fit(
    examples: Examples,
    options: Options,
    start: Flat | None,
    earlier: States,
    progress: Progress,
    checkpoint: Checkpoint | None = None,
) -> Fit:
    """Fit all waves. Each starts from its state in `earlier`, which is used up, or from `start`."""
    examples, held_out = _held_out_split(examples, options)
    tables, waves = WeightCollector(examples, options), list(waves_of(examples, options))
    rows = examples.data, examples.summary, examples.n_features, examples.dtype

    duals = examples.summary.rows * examples.outputs * _BYTES_A_DUAL
    keeps_states = not options.prove and (len(waves) == 1 or duals <= _KEPT_DUAL_BYTES)

    def train(number: int) -> _Outcome:
        problem = Problem(*rows, waves[number], options, examples.is_packed)
        with stage("fitting"):  # shown until the first epoch ends
            run = _begin(problem, start, earlier.pop(number, None), held_out)
        if checkpoint is not None and (state := checkpoint.load(number)) is not None:
            run.restore(state)
        name = f"C={options.C:g}"
        if len(waves) > 1:
            name += f", classes {number + 1}/{len(waves)}"

        def after_epoch(run: SolverRun) -> None:
            if checkpoint is not None:
                checkpoint.save(number, run.state())
            progress(name, run.epochs[-1])

        return _run_wave(run, after_epoch, tables, keep_state=keeps_states, is_only=len(waves) == 1)

    ends = [train(number) for number in range(len(waves))]
    report = TrainingReport(
        solvers=tuple(dict.fromkeys(name for end in ends for name in end.solvers)),
        converged=all(end.converged or end.gap <= options.tol for end in ends) or not options.tol,
        gap=float(np.max([end.gap for end in ends])),
        pruned_gap=float(np.max([end.pruned_gap for end in ends])) if tables.prunes else None,
        history=_history([end.epochs for end in ends], 1 if waves[0].softmax else examples.outputs),
    )
    states = {number: end.sdca_state for number, end in enumerate(ends) if end.sdca_state}
    return Fit(tables.scorer(), report, states, len(states) == len(waves))
