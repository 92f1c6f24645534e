"""Training at one value of C: all classes, a wave of blocks at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.model.scorers.flat import Flat
from fastlr.solvers.certificate import relative_gap
from fastlr.solvers.problem import Problem
from fastlr.solvers.sdca import Sdca
from fastlr.solvers.solver import State
from fastlr.solvers.wave import Wave
from fastlr.spec.options import Options
from fastlr.spec.report import EpochRecord, TrainingReport
from fastlr.training.examples import Examples
from fastlr.training.learners.checkpoint import Checkpoint
from fastlr.training.learners.flat.epochs import (
    EarlyStopping,
    Run,
    new_solver,
)
from fastlr.training.learners.flat.tables import Tables
from fastlr.training.progress import Epoch, Progress
from fastlr.training.selection.holdout import anchors_of, folds

_WAVE_BYTES = 1 << 30
_MOST_BLOCKS = 32  # two for each of 16 cores
_BYTES_A_WEIGHT, _BYTES_A_DUAL = 12, 4  # SDCA's float32 state, and the float64 sums of its proof
_KEPT_DUAL_BYTES = 1 << 28
_NEWTON_COPIES = 4  # it keeps several vectors of float64 where SDCA keeps one


States = dict[int, State]  # of SDCA, by the number of the wave


@dataclass
class Fit:
    scorer: Flat  # over the features of the examples
    report: TrainingReport
    sdca_states: States  # to go on at a larger C
    all_sdca: bool  # whether each wave has one


def waves_of(examples: Examples, options: Options) -> Iterator[Wave]:
    """As many blocks at a time as fit in memory, so that it does not grow with the classes."""
    whole = Wave.of(
        examples.outputs, binary=examples.binary, softmax=examples.decision(options).softmax
    )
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
    """A wave that has ended keeps its last loss and takes no more time."""
    history: list[EpochRecord] = []
    seconds = 0.0
    for number in range(max(map(len, waves))):
        latest = [epochs[min(number, len(epochs) - 1)] for epochs in waves if epochs]
        seconds += sum(epochs[number].seconds for epochs in waves if number < len(epochs))
        loss, gap = sum(e.loss for e in latest) / problems, max(e.gap for e in latest)
        entry = EpochRecord(epoch=number + 1, loss=loss, seconds=seconds)
        history.append(entry if np.isnan(gap) else {**entry, "gap": gap})
    return history


def _begin(
    problem: Problem, start: Flat | None, earlier: State | None, held_out: Examples | None
) -> Run:
    wave, weights, stopping = problem.wave, None, None
    if start is not None and earlier is None:
        first = wave.first * (start.outputs > 1)  # two classes have one output
        weights = wave.pack(*start.classes(slice(first, first + wave.count)), np.float64)
    if held_out is not None:
        stopping = EarlyStopping(replace(problem, data=held_out.data, summary=held_out.summary))
    return Run(new_solver(problem, weights, earlier), stopping)


class _Outcome(NamedTuple):
    """What is kept of a wave's run, whose arrays must go before the next wave makes its own."""

    epochs: list[Epoch]
    solvers: list[str]
    converged: bool
    gap: float
    pruned_gap: float
    sdca_state: State | None


def _run_wave(
    run: Run, after_epoch: Callable[[Run], None], tables: Tables, *, keep_state: bool, is_only: bool
) -> _Outcome:
    weights = run.to_the_end(after_epoch)
    solver, problem = run.solver, run.solver.problem
    gap = pruned_gap = solver.gap[problem.live].max(initial=0)
    tables.add(problem.wave, weights)
    if tables.prunes and problem.options.prove:
        objective = problem.objective(problem.fun(weights, problem.live), weights)
        pruned_gap = relative_gap(objective, solver.bound)[problem.live].max(initial=0)
    state = None
    if keep_state and isinstance(solver, Sdca) and not (tables.prunes and problem.wave.softmax):
        state = solver.lighter_state() if tables.prunes or not is_only else solver.state()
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
    """Each wave begins from its state in `earlier`, which is used up, or else from `start`."""
    examples, held_out = _held_out_split(examples, options)
    tables, waves = Tables(examples, options), list(waves_of(examples, options))
    rows = examples.data, examples.summary, examples.n_features, examples.dtype

    duals = examples.summary.rows * examples.outputs * _BYTES_A_DUAL
    keeps_states = not options.prove and (len(waves) == 1 or duals <= _KEPT_DUAL_BYTES)

    def train(number: int) -> _Outcome:
        problem = Problem(*rows, waves[number], options)
        run = _begin(problem, start, earlier.pop(number, None), held_out)
        if checkpoint is not None and (state := checkpoint.load(number)) is not None:
            run.restore(state)
        stage = f"C={options.C:g}" + f", classes {number + 1}/{len(waves)}" * (len(waves) > 1)

        def after_epoch(run: Run) -> None:
            if checkpoint is not None:
                checkpoint.save(number, run.state())
            progress(stage, run.epochs[-1])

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
