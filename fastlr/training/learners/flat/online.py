"""SGD on batches as they come. The penalty is weighed against all the rows seen so far."""

import time
from dataclasses import dataclass, replace

import numpy as np

from fastlr.errors import InputError
from fastlr.model.scorers.flat import Flat
from fastlr.model.trained import Model
from fastlr.solvers.problem import Problem
from fastlr.solvers.sgd import Sgd
from fastlr.solvers.wave import Wave
from fastlr.spec.options import Options
from fastlr.spec.report import EpochRecord, TrainingReport
from fastlr.training.examples import Examples, with_class_weights

_CARRIED = "weights", "totals", "shrunk"
_LONGEST_HISTORY = 1000  # a stream has no end


@dataclass(frozen=True)
class Stream:
    """What SGD carries from batch to batch. `tables` are (features + 1, outputs), or smaller.

    A pickle holds these fields by name.
    """

    tables: dict[str, np.ndarray]
    owed: float = 0.0
    steps: int = 0
    rows: int = 0
    total_weight: float = 0.0
    weighted_norms: float = 0.0

    @staticmethod
    def after(model: Model, examples: Examples) -> "Stream":
        """Go on from a model that was fitted or loaded, as if its rows had been like these."""
        table = np.vstack([model.flat.over(None).table, model.flat.intercept])
        rows = model.report.rows or 0
        steps = rows * model.report.epochs
        norms = rows * examples.summary.mean_norm
        return Stream({"weights": table, "totals": table * steps}, 0.0, steps, rows, rows, norms)

    def grown(self, old: np.ndarray, new: np.ndarray) -> "Stream":
        """With weights of zero for the classes that `new` adds."""

        def grow(table: np.ndarray) -> np.ndarray:
            wider = np.zeros((len(table), len(new)), table.dtype)
            wider[:, np.searchsorted(new, old)] = (
                np.hstack([-table, table]) if len(old) == 2 else table
            )
            return wider

        return replace(self, tables={name: grow(table) for name, table in self.tables.items()})


def _table(lanes: np.ndarray, wave: Wave) -> np.ndarray:
    return np.concatenate(lanes, axis=1)[:, : wave.count]


def advance(
    model: Model | None, stream: Stream | None, examples: Examples, options: Options
) -> tuple[Model, Stream]:
    """One epoch over `examples`, whose classes include the model's."""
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
    stream = stream or (Stream({}) if model is None else Stream.after(model, examples))
    if model is not None and len(model.classes) < len(examples.classes):
        stream = stream.grown(model.classes, examples.classes)
    seen = {
        name: getattr(stream, name) + getattr(batch, name)
        for name in ("rows", "total_weight", "weighted_norms")
    }
    decision = examples.decision(options)
    wave = Wave.of(examples.outputs, binary=examples.binary, softmax=decision.softmax)
    dtype = examples.dtype if model is None else model.flat.dtype
    problem = Problem(
        examples.data,
        batch._replace(**seen),
        examples.n_features,
        dtype,
        wave,
        replace(options, tol=0),
    )

    solver = Sgd(problem)
    solver.owed[:], solver.steps[:] = stream.owed, stream.steps
    for name, table in stream.tables.items():
        if len(table) == (lanes := getattr(solver, name)).shape[1]:
            for block in range(wave.blocks):
                classes = table[:, block * wave.width : (block + 1) * wave.width]
                lanes[block, :, : classes.shape[1]] = classes
    before = TrainingReport() if model is None else model.report
    history = before.history[1 - _LONGEST_HISTORY :]
    solver.step(before.epochs)
    table = _table(solver.finish(), wave).astype(dtype, copy=False)

    losses = wave.collect(solver.objective) / problem.total_cost
    seconds = time.perf_counter() - started + (history[-1]["seconds"] if history else 0)
    epoch = EpochRecord(epoch=before.epochs + 1, loss=float(losses.mean()), seconds=seconds)
    report = TrainingReport(
        options,
        rows=seen["rows"],
        C=float(options.C),
        solvers=(solver.name,),
        history=[*history, epoch],
    )
    scorer = Flat(np.ascontiguousarray(table[:-1]), table[-1].copy())
    tables = {name: _table(getattr(solver, name), wave).copy() for name in _CARRIED}
    return (
        Model(scorer, examples.classes, decision, report=report),
        Stream(tables, float(solver.owed[0]), int(solver.steps[0]), **seen),
    )
