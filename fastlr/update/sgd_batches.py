"""SGD on batches as they come. The penalty is weighed against all the rows seen so far.

A batch touches only its own features. The others owe the penalties, and their share of the average,
until they are next looked at. That is how `solve.sgd_kernel` defers them within a batch.
"""

import time
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.dataset import in_memory
from fastlr.errors import InputError
from fastlr.featurise.featuriser import Matrix
from fastlr.model.flat import Flat
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch, DenseRows
from fastlr.settings.options import Options
from fastlr.solve.descent import Sgd, state_dtype
from fastlr.solve.problem import Problem
from fastlr.solve.sgd_kernel import SMALLEST_AVERAGED_SCALE, SMALLEST_SCALE
from fastlr.solve.wave import Wave
from fastlr.training.examples import Examples, with_class_weights

Tables = dict[str, np.ndarray]  # "weights" and "totals" end with the intercepts; "shrunk" has none
Features = np.ndarray | slice

ALL = np.s_[:]

_PAID_UP = -1e30  # as `shrunk`: a weight that L1 leaves alone


def narrowed(batch: Batch, spare: int = 0) -> tuple[np.ndarray, Batch]:
    """Return the features that occur, and the batch renumbered to those, with `spare` unused
    ones."""
    features, indices = np.unique(batch.indices, return_inverse=True)
    rows = batch.arrays._replace(indices=indices.astype(np.int32))
    return features, Batch.of(batch, rows, len(features) + spare)


def is_narrow(batch: Batch) -> bool:
    """Return whether so few features occur that picking them out is quicker than going over all."""
    return 4 * batch.nonzeros + 1024 < batch.n_features


def _norms(weights: np.ndarray) -> np.ndarray:
    """Return ‖w‖₁ and ‖w‖², over all outputs."""
    return np.array([np.abs(weights).sum(), np.square(weights).sum()], np.float64)


@dataclass
class SgdState:
    """SGD's state between calls. `tables` have a column for each output."""

    tables: Tables
    owed: float = 0.0
    steps: int = 0
    rows: int = 0
    total_weight: float = 0.0
    weighted_norms: float = 0.0
    _scale: float = field(default=1.0, init=False)  # of "weights" and "shrunk"
    _scale_sum: float = field(default=0.0, init=False)  # "totals" lack this times "weights"
    _stored_norms: np.ndarray | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tables = {name: table for name, table in self.tables.items() if len(table)}

    @staticmethod
    def of_zeros(n_features: int, outputs: int, kinds: dict[str, np.dtype]) -> "SgdState":
        shapes = {
            name: (n_features if name == "shrunk" else n_features + 1, outputs) for name in kinds
        }
        stream = SgdState({name: np.zeros(shapes[name], kinds[name]) for name in kinds})
        stream._stored_norms = np.zeros(2)
        return stream

    @property
    def n_features(self) -> int:
        return len(self.tables["weights"]) - 1

    def take(self, features: Features) -> Tables:
        """Return copies of these features' rows of each table, with the deferred updates
        applied."""
        end = self.n_features
        taken = {name: np.vstack([x[:end][features], x[end:]]) for name, x in self.tables.items()}
        weights = taken["weights"][:-1]
        if "totals" in taken:
            taken["totals"][:-1] += weights * self._scale_sum
        if self._scale != 1:
            weights *= self._scale
        if "shrunk" in taken:
            taken["shrunk"] *= self._scale
            debt = np.maximum(self.owed + np.sign(weights) * taken["shrunk"], 0)
            payment = weights.clip(-debt, debt)
            weights -= payment
            taken["shrunk"] -= payment
        return taken

    def plain(self) -> dict[str, object]:
        """Return the fields that a pickle holds."""
        given = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.init}
        return {**given, "tables": self.take(ALL)}

    def put(
        self, features: np.ndarray, taken: Tables, scale: float, scale_sum: float
    ) -> np.ndarray:
        """Store the rows that a batch changed. It also shrank all other rows by `scale`, and added
        them `scale_sum` times to the totals. Return those other rows' `_norms`, before L1."""
        self._scale_sum += self._scale * scale_sum
        self._scale *= scale
        smallest = SMALLEST_AVERAGED_SCALE if "totals" in self.tables else SMALLEST_SCALE
        if not smallest < self._scale <= 1:
            self.tables = self.take(ALL)
            self._scale, self._scale_sum, self._stored_norms = 1.0, 0.0, None
        stored = taken["weights"][:-1] / self._scale
        if self._stored_norms is None:
            self._stored_norms = _norms(self.tables["weights"][:-1])
        others = (self._stored_norms - _norms(self.tables["weights"][features])).clip(min=0)
        self._stored_norms = others + _norms(stored)
        for name, table in self.tables.items():
            rows = taken[name][: len(features)]
            if name == "totals":
                table[features] = rows - stored * self._scale_sum
            else:
                table[features] = stored if name == "weights" else rows / self._scale
            table[self.n_features :] = taken[name][len(features) :]
        return others * [self._scale, self._scale**2]

    def grown(self, old: np.ndarray, new: np.ndarray) -> "SgdState":
        """Return a copy with weights of zero for the classes that `new` adds to `old`."""

        def grow(table: np.ndarray) -> np.ndarray:
            wider = np.zeros((len(table), len(new)), table.dtype)
            wider[:, np.searchsorted(new, old)] = (
                np.hstack([-table, table]) if len(old) == 2 else table
            )
            return wider

        return replace(self, tables={name: grow(table) for name, table in self.take(ALL).items()})

    def flat(self, features: Features, dtype: DTypeLike) -> Flat:
        """Return the model over some features."""
        taken = self.take(features)
        table = taken["totals"] / self.steps if "totals" in taken else taken["weights"]
        table = table.astype(dtype, copy=False)
        return Flat(table[:-1], table[-1].copy())


class SgdScorer(Flat):
    """The model of a stream. Its table is made when it is first asked for."""

    _stream: SgdState

    def __init__(self, stream: SgdState, dtype: DTypeLike) -> None:
        vars(self).update(_stream=stream, intercept=stream.flat(np.s_[:0], dtype).intercept)

    @cached_property
    def table(self) -> np.ndarray:
        return self._stream.flat(ALL, self.dtype).table

    @property
    def n_features(self) -> int:
        return self._stream.n_features

    @property
    def dtype(self) -> np.dtype:
        return self.intercept.dtype

    def expanded(self) -> Flat:
        return self

    def scores(self, batch: Batch | DenseRows, threads: int = 1) -> np.ndarray:
        if "table" in vars(self) or isinstance(batch, DenseRows) or not is_narrow(batch):
            return super().scores(batch, threads)
        features, batch = narrowed(batch)
        return Flat(self._stream.flat(features, self.dtype).table, self.intercept).scores(batch)


def _after(model: Model, examples: Examples) -> SgdState:
    """Return the state to go on from a fitted or loaded model, as if its rows had been like
    these."""
    table = np.vstack([model.flat.over(None).table, model.flat.intercept])
    rows = model.report.rows or 0
    steps = rows * model.report.epochs
    norms = rows * examples.summary.mean_norm
    return SgdState({"weights": table, "totals": table * steps}, 0.0, steps, rows, rows, norms)


def _kinds(problem: Problem) -> dict[str, np.dtype]:
    """Return the name and type of each table that the solver uses."""
    used = {"weights": True, "totals": problem.options.average, "shrunk": problem.options.l1}
    return {name: state_dtype(problem) for name in used if used[name]}


def _epoch(solver: Sgd, stream: SgdState, tables: Tables, number: int) -> Tables:
    """Run one epoch from `tables`, and return the new ones."""
    wave = solver.problem.wave
    solver.owed[:], solver.steps[:] = stream.owed, stream.steps
    solver.n_features = stream.n_features
    used = {name: getattr(solver, name) for name in _kinds(solver.problem)}
    for name in used.keys() & tables.keys():
        for block in range(wave.blocks):
            classes = tables[name][:, block * wave.width : (block + 1) * wave.width]
            used[name][block, :, : classes.shape[1]] = classes
    solver.step(number)
    solver.finish()
    return {name: np.hstack(lanes)[:, : wave.count].copy() for name, lanes in used.items()}


def _on_all_features(problem: Problem, stream: SgdState, number: int) -> tuple[Sgd, SgdState]:
    solver = Sgd(problem)
    tables = _epoch(solver, stream, stream.take(ALL), number)
    return solver, replace(stream, tables=tables, owed=float(solver.owed[0]))


def _on_own_features(
    problem: Problem, stream: SgdState, number: int
) -> tuple[Sgd, SgdState] | None:
    """Run an epoch on only the batch's features, and update `stream`. None if that does not apply.

    One extra feature, which no row has, starts at 1 and shows how the absent ones shrink.
    """
    options, wave = problem.options, problem.wave
    ((_, batch),) = problem.local_data.parts()
    kinds = {name: table.dtype for name, table in stream.tables.items()}
    if not is_narrow(batch) or kinds != _kinds(problem):
        return None
    features, batch = narrowed(batch, spare=1)
    data = in_memory([batch], problem.data.threads, problem.data.memory).mixed()
    solver, absent = Sgd(replace(problem, data=data, n_features=batch.n_features)), len(features)
    first = {"weights": 1, "totals": 0, "shrunk": _PAID_UP}
    before = stream.take(features)
    before = {name: np.insert(rows, absent, first[name], 0) for name, rows in before.items()}
    after = _epoch(solver, stream, before, number)
    scale = float(after["weights"][absent, 0])
    scale_sum = float(after["totals"][absent, 0]) if options.average else 0.0
    stream.owed = float(solver.owed[0])
    after = {name: np.delete(rows, absent, 0) for name, rows in after.items()}
    others = stream.put(features, after, scale, scale_sum) / wave.count - [abs(scale), scale**2]
    solver.objective += wave.per_problem(wave.spread(others @ [options.l1, options.l2 / 2]))
    return solver, stream


def advance(
    model: Model | None, stream: SgdState | None, examples: Examples, options: Options
) -> tuple[Model, SgdState]:
    """Run one epoch over `examples`, whose classes include the model's."""
    if options.class_weight == "balanced" or options.C == "auto" or options.early_stopping:
        raise InputError(
            "partial_fit cannot see all rows, which class_weight='balanced', C='auto' and "
            "early_stopping need; give numbers, or use fit"
        )
    started = time.perf_counter()
    examples = with_class_weights(examples, options.class_weight)
    batch = examples.summary
    if batch.total_weight == 0:
        raise InputError("all sample weights are zero: at least one must be above zero")
    if model is not None:
        stream = stream or _after(model, examples)
        if len(model.classes) < len(examples.classes):
            stream = stream.grown(model.classes, examples.classes)
    seen = {
        name: getattr(stream, name, 0) + getattr(batch, name)
        for name in ("rows", "total_weight", "weighted_norms")
    }
    decision = examples.decision(options)
    wave = Wave.of(examples.outputs, binary=examples.binary, softmax=decision.softmax)
    dtype = examples.dtype if model is None else model.flat.dtype
    rows = examples.data, batch._replace(**seen), examples.n_features, dtype
    problem = Problem(*rows, wave, replace(options, tol=0))
    before = TrainingReport() if model is None else model.report
    stream = stream or SgdState.of_zeros(examples.n_features, examples.outputs, _kinds(problem))
    arguments = problem, stream, before.epochs
    solver, stream = _on_own_features(*arguments) or _on_all_features(*arguments)
    vars(stream).update(seen, steps=int(solver.steps[0]))

    losses = wave.collect(solver.objective) / problem.total_cost
    report = TrainingReport(
        options,
        rows=seen["rows"],
        C=float(options.C),
        solvers=(solver.name,),
        history=before.history,
    ).with_epoch(float(losses.mean()), time.perf_counter() - started)
    scorer, featuriser = SgdScorer(stream, dtype), Matrix(examples.n_features)
    return Model(scorer, examples.classes, decision, featuriser, report=report), stream
