"""Children of a node as a flat problem: for a node whose rows do not fit in memory, and for one
that coordinate ascent is slow on, where the flat solvers turn to Newton's method."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.tree.gathering import Entries
from fastlr.kernels.tree.pruning import Pruning
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.solvers.certificate import relative_gap
from fastlr.solvers.problem import Problem
from fastlr.solvers.wave import aligned
from fastlr.spec.options import Options
from fastlr.training.examples import Examples, compacted
from fastlr.training.learners.flat.epochs import Run, new_solver
from fastlr.training.learners.flat.waves import waves_of
from fastlr.training.learners.tree.picking import Pick, picked
from fastlr.training.learners.tree.pieces import Outcome


class Fitted(NamedTuple):
    """Some children of one node."""

    intercepts: np.ndarray
    entries: Entries
    outcome: Outcome


def as_children(batch: Batch, pick: Pick, edges: np.ndarray) -> Batch:
    """The rows of a node. Child k has the picked labels from `edges[k]` up to `edges[k + 1]`."""
    batch, count = picked(batch, pick), len(edges) - 1
    labels = batch.known_labels
    children = np.searchsorted(edges, labels.ids, "right") - 1
    labels = Labels(children.astype(np.int32), range(count), labels.counts)
    return replace(batch, labels=labels.without_repeats())


def _prune(weights: np.ndarray, objective: float, pruning: Pruning) -> None:
    """What `kernels.tree.pruning` does, to one child's weights, in place."""
    if pruning.share:
        sizes = np.sort(np.abs(weights))
        penalties = 0.5 * np.cumsum(np.square(sizes, dtype=np.float64))
        dropped = np.searchsorted(penalties, pruning.share * objective)
        weights[np.abs(weights) < (sizes[dropped] if dropped < len(sizes) else np.inf)] = 0
    unit = np.uint32(1 << pruning.dropped_bits)
    bits = weights.astype(np.float32).view(np.uint32)
    weights[:] = ((bits + unit // 2) & ~(unit - 1)).view(np.float32)


def _kept(
    run: Run, weights: np.ndarray, pruning: Pruning, features: np.ndarray, first: int
) -> Fitted:
    solver, problem = run.solver, run.solver.problem
    wave, live = problem.wave, problem.live

    def objective(weights: np.ndarray) -> np.ndarray:
        return problem.objective(problem.fun(weights, live), weights)

    gap, before = solver.gap[live].max(initial=0), objective(weights)
    while True:
        pruned = aligned(weights, weights.dtype)
        columns = [column for table in wave.tables(pruned) for column in table.T]
        for column, each in zip(columns, wave.collect(before).tolist(), strict=True):
            _prune(column, each, pruning)
        pruned_gap = relative_gap(objective(pruned), solver.bound)[live].max(initial=0)
        if not problem.options.prove or pruning.allows(gap, pruned_gap):
            break
        pruning = pruning.gentler()
    rows = [np.flatnonzero(column) for column in columns]
    entries = Entries(
        features[np.concatenate(rows)].astype(np.uint32),
        np.repeat(first + np.arange(wave.count), list(map(len, rows))).astype(np.uint8),
        np.concatenate([c[kept] for c, kept in zip(columns, rows, strict=True)], dtype=np.float32),
    )
    outcome = Outcome(len(run.epochs), gap, pruned_gap, solver.name == "newton", before[live].sum())
    return Fitted(wave.collect(weights[:, -1]).astype(np.float64), entries, outcome)


def fit_flat(
    children: Examples,
    first_child: int,
    options: Options,
    pruning: Pruning,
    finish: Callable[[int, Run], np.ndarray],
) -> Iterator[Fitted]:
    """A wave at a time. `finish(number, run)` takes one to its end and returns its weights."""
    trees: dict[str, Any] = {"n_trees": Options.n_trees, "beam": Options.beam}
    options = replace(options, multi_class="ovr", solver="auto", **trees)
    children = compacted(children)
    features = np.arange(children.n_features) if children.subset is None else children.subset.ids
    rows = children.data, children.summary, children.n_features, children.dtype
    for number, wave in enumerate(waves_of(children, options)):
        run = Run(new_solver(Problem(*rows, wave, options), None, None), None)
        yield _kept(run, finish(number, run), pruning, features, first_child + wave.first)
