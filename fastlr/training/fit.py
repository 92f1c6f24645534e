"""Training at one value of C: all classes, a wave of blocks at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlr import limits
from fastlr.errors import InputError
from fastlr.kernels.threads import in_threads
from fastlr.model.weights import Weights
from fastlr.options import Options
from fastlr.solvers.certificate import relative_gap
from fastlr.solvers.problem import Problem
from fastlr.solvers.wave import NEVER, Wave
from fastlr.training.checkpoint import Checkpoint
from fastlr.training.epochs import EarlyStopping, Epoch, Run, State, arrays_of, new_solver
from fastlr.training.examples import Examples
from fastlr.training.holdout import folds

Progress = Callable[[str, Epoch], None]

_WAVE_BYTES = 1 << 30
_MOST_BLOCKS = 32
_CERTAIN = 40.0  # the intercept that stands for probability 0 or 1


@dataclass
class Fit:
    weights: Weights  # over the columns of the examples
    history: list[dict[str, float]]
    gap: float  # before any pruning
    pruned_gap: float | None
    converged: bool
    solvers: list[str]
    sdca_states: dict[int, State] = field(default_factory=dict)  # to go on at a larger C


def silent(stage: str, epoch: Epoch) -> None:
    pass


def _waves(examples: Examples, options: Options) -> Iterator[Wave]:
    """As many blocks at a time as fit in memory, so that it does not grow with the classes."""
    whole = Wave.of(examples.outputs, binary=examples.binary, softmax=examples.is_softmax(options))
    block_bytes = whole.width * (examples.width * 12 + examples.summary.rows * 4)
    if options.l2 != 1 or options.solver == "newton":
        block_bytes *= 4
    affordable = min(_WAVE_BYTES, examples.data.memory // 2) // block_bytes
    blocks = whole.blocks if whole.softmax else int(np.clip(affordable // 2 * 2, 1, _MOST_BLOCKS))
    for first in range(0, whole.count, blocks * whole.width):
        count = min(blocks * whole.width, whole.count - first)
        yield replace(whole, first=whole.first + first, count=count)


def _held_out_split(examples: Examples, options: Options) -> tuple[Examples, Examples | None]:
    share = options.validation_fraction
    while options.early_stopping and share < 1:
        (fold,) = folds(examples.data, len(examples.classes), share, 1, options.random_state)
        held = fold.side(examples, held=True)
        if held.summary.weight > 0:
            return fold.side(examples, held=False), held
        share *= 2  # so few rows that none was drawn
    return examples, None


def _history(waves: list[list[Epoch]], problems: int) -> list[dict[str, float]]:
    """A wave that has ended keeps its last loss and takes no more time."""
    history, seconds = [], 0.0
    for number in range(max(map(len, waves))):
        latest = [epochs[min(number, len(epochs) - 1)] for epochs in waves if epochs]
        seconds += sum(epochs[number].seconds for epochs in waves if number < len(epochs))
        loss, gap = sum(e.loss for e in latest) / problems, max(e.gap for e in latest)
        entry = {"epoch": number + 1, "loss": loss, "seconds": seconds}
        history.append(entry if np.isnan(gap) else {**entry, "gap": gap})
    return history


def _prune(table: np.ndarray, keep: int) -> Any:
    """Zero all but the `keep` largest weights, in place, and return those as a sparse table."""
    sizes = np.abs(table).ravel()
    if keep < len(sizes):
        sizes.partition(len(sizes) - keep - 1)
        table[np.abs(table) <= sizes[len(sizes) - keep - 1]] = 0
    return sp.csr_array(table)


class _Tables:
    """Collects the waves' weights into one (features, classes) table."""

    def __init__(self, examples: Examples, options: Options) -> None:
        self._examples = examples
        size = examples.width * examples.outputs
        self._budget = options.max_weights
        self.prunes = self._budget is not None and self._budget < size
        if not self.prunes and size * np.dtype(examples.dtype).itemsize > limits.LARGEST_MODEL:
            raise InputError(
                f"{examples.width:,} features for {examples.outputs:,} classes are past the limit "
                f"of {limits.LARGEST_MODEL >> 30} GiB of weights; set max_weights (--max-weights)"
            )
        self._pieces: list[Any] = []
        self._dense: Any = None
        self._filled = 0

    def add(self, tables: list[np.ndarray]) -> None:
        examples = self._examples
        if self.prunes:
            assert self._budget is not None
            share = self._budget / examples.outputs
            self._pieces += in_threads(
                lambda table: _prune(table, int(share * table.shape[1])).astype(examples.dtype),
                tables,
                examples.data.threads,
            )
        elif examples.outputs == 1:
            self._dense = tables[0].astype(examples.dtype, copy=False)
        else:
            if self._dense is None:
                self._dense = np.empty((examples.width, examples.outputs), examples.dtype)
            count = sum(table.shape[1] for table in tables)
            out = self._dense[:, self._filled : self._filled + count]
            self._filled += count

            def fill(rows: slice) -> None:
                np.concatenate([t[rows] for t in tables], 1, out[rows], casting="same_kind")

            stripes = [slice(k, k + 4096) for k in range(0, examples.width, 4096)]
            list(in_threads(fill, stripes, min(examples.data.threads, len(stripes) // 4 + 1)))

    def table(self) -> Any:
        return sp.hstack(self._pieces, format="csr") if self.prunes else self._dense


def _final_intercept(intercept: np.ndarray, *, softmax: bool, dtype: Any) -> np.ndarray:
    constant = np.abs(intercept) == -NEVER
    if softmax and dtype == np.float64:  # in float32 a shift would round, and void the proof
        intercept = intercept - intercept[~constant].mean()
    return np.where(constant, np.sign(intercept) * _CERTAIN, intercept).astype(dtype)


def fit(
    examples: Examples,
    options: Options,
    start: Fit | Weights | None = None,
    progress: Progress = silent,
    checkpoint: Checkpoint | None = None,
) -> Fit:
    """`start` is weights to begin from, or a fit of the same examples at a smaller C."""
    examples, held_out = _held_out_split(examples, options)
    earlier = start.sdca_states if isinstance(start, Fit) else {}
    start = start.weights if isinstance(start, Fit) else start
    tables = _Tables(examples, options)
    waves = list(_waves(examples, options))
    runs: list[list[Epoch]] = []
    intercepts, gaps, pruned_gaps, solvers, states, converged = [], [], [], [], {}, True
    for number, wave in enumerate(waves):
        problem = Problem(
            examples.data, examples.summary, examples.width, examples.dtype, wave, options
        )
        weights = None
        if start is not None and number not in earlier:
            first = wave.first - examples.binary
            weights = wave.pack(*start.classes(slice(first, first + wave.count)), np.float64)
        stopping = None
        if held_out is not None:
            stopping = EarlyStopping(replace(problem, data=held_out.data, summary=held_out.summary))
        run = Run(new_solver(problem, weights, earlier.pop(number, None)), stopping)
        solvers.append(run.solver.name)
        if checkpoint is not None and (state := checkpoint.load(number)) is not None:
            run.restore(state)
        stage = f"C={options.C:g}" + (f", classes {number + 1}/{len(waves)}" * (len(waves) > 1))

        def after_epoch(run: Run = run, number: int = number, stage: str = stage) -> None:
            if checkpoint is not None:
                checkpoint.save(number, run.state())
            progress(stage, run.epochs[-1])

        weights = run.to_the_end(after_epoch)
        solver = run.solver
        runs.append(run.epochs)
        solvers.append(solver.name)
        converged &= bool(solver.done.all())
        gaps.append(solver.gap[problem.live].max(initial=0))
        intercepts.append(wave.collect(weights[:, -1]).copy())
        tables.add(wave.tables(weights))
        if tables.prunes:
            objective = problem.objective(problem.loss(weights, problem.live), weights)
            pruned_gaps.append(relative_gap(objective, solver.bound)[problem.live].max(initial=0))
        elif solver.name == "sdca" and len(waves) <= 2:
            states[number] = arrays_of(solver)
        del run, solver, weights, after_epoch  # before the next wave allocates its own
    softmax = waves[0].softmax
    intercept = np.concatenate(intercepts).astype(np.float64)
    intercept = _final_intercept(intercept, softmax=softmax, dtype=examples.dtype)
    return Fit(
        Weights(tables.table(), intercept),
        _history(runs, 1 if softmax else examples.outputs),
        float(np.max(gaps)),
        float(np.max(pruned_gaps)) if pruned_gaps else None,
        converged or not options.tol,
        list(dict.fromkeys(solvers)),
        states,
    )
