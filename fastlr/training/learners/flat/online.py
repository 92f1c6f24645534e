"""SGD on batches as they come. The penalty is weighed against all the rows seen so far."""

import time
from dataclasses import replace

import numpy as np

from fastlr.data.local import in_memory
from fastlr.errors import InputError
from fastlr.model.trained import Model
from fastlr.solvers.problem import Problem
from fastlr.solvers.sgd import Sgd, state_dtype
from fastlr.solvers.wave import Wave
from fastlr.spec.options import Options
from fastlr.spec.report import EpochRecord, TrainingReport
from fastlr.training.examples import Examples, with_class_weights
from fastlr.training.learners.flat.stream import ALL, Stream, Streaming, Tables, is_narrow, narrowed

_LONGEST_HISTORY = 1000  # a stream has no end
_PAID_UP = -1e30  # as `shrunk`: a weight that L1 leaves alone


def _after(model: Model, examples: Examples) -> Stream:
    """Go on from a model that was fitted or loaded, as if its rows had been like these."""
    table = np.vstack([model.flat.over(None).table, model.flat.intercept])
    rows = model.report.rows or 0
    steps = rows * model.report.epochs
    norms = rows * examples.summary.mean_norm
    return Stream({"weights": table, "totals": table * steps}, 0.0, steps, rows, rows, norms)


def _kinds(problem: Problem) -> dict[str, np.dtype]:
    """The tables that the solver uses."""
    used = {"weights": True, "totals": problem.options.average, "shrunk": problem.options.l1}
    return {name: state_dtype(problem) for name in used if used[name]}


def _epoch(solver: Sgd, stream: Stream, tables: Tables, number: int) -> Tables:
    """From `tables` to those after the epoch."""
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


def _on_all_features(problem: Problem, stream: Stream, number: int) -> tuple[Sgd, Stream]:
    solver = Sgd(problem)
    tables = _epoch(solver, stream, stream.take(ALL), number)
    return solver, replace(stream, tables=tables, owed=float(solver.owed[0]))


def _on_own_features(problem: Problem, stream: Stream, number: int) -> tuple[Sgd, Stream] | None:
    """Changes `stream`, if the epoch ends well. None where this way does not apply.

    One more feature, which no row has, starts at 1 and shows what befalls all the absent ones.
    """
    options, wave = problem.options, problem.wave
    ((_, batch),) = problem.local_data.dealt()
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
    problem = Problem(
        examples.data,
        batch._replace(**seen),
        examples.n_features,
        dtype,
        wave,
        replace(options, tol=0),
    )

    before = TrainingReport() if model is None else model.report
    history = before.history[1 - _LONGEST_HISTORY :]
    stream = stream or Stream.of_zeros(examples.n_features, examples.outputs, _kinds(problem))
    arguments = problem, stream, before.epochs
    solver, stream = _on_own_features(*arguments) or _on_all_features(*arguments)
    vars(stream).update(seen, steps=int(solver.steps[0]))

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
    return Model(Streaming(stream, dtype), examples.classes, decision, report=report), stream
