"""Fitting the nodes of a tree, each on a compact copy of the rows that reach it.

A node goes to the flat solvers if its rows do not fit in memory, or if coordinate ascent is slow.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.dataset import in_memory
from fastlr.data.validation import from_csr, to_csr
from fastlr.kernels.arrays import Rows
from fastlr.kernels.simd import WIDTH, aligned_zeros
from fastlr.model.tree import NodeWeights, TreeShape
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.runtime.tasks import LONGEST_CALL
from fastlr.settings.options import Options
from fastlr.solve.certificate import relative_gap
from fastlr.solve.problem import Problem
from fastlr.solve.wave import aligned
from fastlr.training.examples import Examples, compacted
from fastlr.training.waves import SolverRun, new_solver, waves_of
from fastlr.tree import nodes_kernel
from fastlr.tree.clusters import LabelSubset, members_of, rows_with_labels
from fastlr.tree.nodes_kernel import Entries, Node, Pruning, keep

_PATIENCE = 100  # epochs; text needs 3 to 30, and columns of unlike scales thousands
_ROUNDING = {4: 2e-5, 8: 1e-13}  # what sums in floats of so many bytes may take off a gap


class Scratch(threading.local):
    """Buffers that each thread reuses from node to node."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return a buffer that is not cleared between uses."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = aligned_zeros((size,), np.uint8)
        return self._buffers[name][:size].view(dtype).reshape(shape)

    def places(self, n_features: int) -> np.ndarray:
        """Return a zero for each feature. Kernels that write to it clear it again."""
        return self.array("places", (n_features,), np.int32)


class Outcome(NamedTuple):
    epochs: float = 0
    gap: float = 0.0  # of the worst child
    pruned_gap: float = 0.0
    used_newton: float = 0
    objective: float = 0.0  # of all children

    @staticmethod
    def over(outcomes: Sequence["Outcome"]) -> "Outcome":
        table = np.array([Outcome(), *outcomes])
        return Outcome(*table.max(axis=0).tolist())._replace(objective=float(table[:, -1].sum()))


class NodeFit(NamedTuple):
    """The fitted children of one node, or a run of them from `first_child` on."""

    node: int
    first_child: int
    intercepts: np.ndarray
    weights: NodeWeights
    outcome: Outcome


def by_feature(parts: Sequence[Entries], places: np.ndarray) -> NodeWeights:
    """Group a node's weights by feature. `places` is from `Scratch.places`."""
    entries = Entries(*(np.concatenate(field) for field in zip(*parts, strict=True)))
    distinct = np.empty(min(len(entries.features), len(places)) + 1, np.uint32)
    features = np.sort(distinct[: nodes_kernel.tally(entries.features, places, distinct)])
    out = Entries(features, np.empty_like(entries.children), np.empty_like(entries.values))
    counts = np.empty(len(features), np.uint16)
    nodes_kernel.arrange(entries, places, out, counts)
    return NodeWeights(features, counts, out.children, out.values)


def node_weights(fits: Sequence[NodeFit], n_features: int) -> list[NodeWeights]:
    """Merge sorted fits into the weights of each node."""
    merged, scratch = [], Scratch()
    for _, group in itertools.groupby(fits, lambda fit: fit.node):
        parts = [fit.weights for fit in group]
        if len(parts) > 1:
            spread = [Entries(np.repeat(w.features, w.counts), w.children, w.values) for w in parts]
            parts = [by_feature(spread, scratch.places(n_features))]
        merged += parts
    return merged


def to_state(fits: Sequence[NodeFit]) -> dict[str, object]:
    """Return the fits as plain arrays, for a checkpoint."""
    state: dict[str, Any] = {"places": np.array([fit[:2] for fit in fits])}
    for k, fit in enumerate(fits):
        arrays = {
            "intercepts": fit.intercepts,
            "outcome": fit.outcome,
            **fit.weights._asdict(),
        }
        state.update({f"{k}.{name}": array for name, array in arrays.items()})
    return state


def from_state(state: dict[str, np.ndarray]) -> list[NodeFit]:
    return [
        NodeFit(
            node,
            first_child,
            state[f"{k}.intercepts"],
            NodeWeights(*(state[f"{k}.{name}"] for name in NodeWeights._fields)),
            Outcome(*state[f"{k}.outcome"].tolist()),
        )
        for k, (node, first_child) in enumerate(state["places"].tolist())
    ]


class BlockFit(NamedTuple):
    """The fitted children of one block or wave, before their weights are grouped by feature."""

    intercepts: np.ndarray
    entries: Entries
    outcome: Outcome


def as_children(batch: Batch, subset: LabelSubset, edges: np.ndarray) -> Batch:
    """Return the rows of a node, labelled by child. Child k has the labels `edges[k]:edges[k +
    1]`."""
    batch, count = rows_with_labels(batch, subset), len(edges) - 1
    labels = batch.known_labels
    children = np.searchsorted(edges, labels.ids, "right") - 1
    labels = Labels(children.astype(np.int32), range(count), labels.counts)
    return replace(batch, labels=labels.without_repeats())


def _prune(weights: np.ndarray, objective: float, pruning: Pruning) -> None:
    """Prune one child's weights in place, by the same rule as `tree.nodes_kernel`."""
    if pruning.share:
        sizes = np.sort(np.abs(weights))
        penalties = 0.5 * np.cumsum(np.square(sizes, dtype=np.float64))
        dropped = np.searchsorted(penalties, pruning.share * objective)
        weights[np.abs(weights) < (sizes[dropped] if dropped < len(sizes) else np.inf)] = 0
    unit = np.uint32(1 << pruning.dropped_bits)
    bits = weights.astype(np.float32).view(np.uint32)
    weights[:] = ((bits + unit // 2) & ~(unit - 1)).view(np.float32)


def _kept(
    run: SolverRun, weights: np.ndarray, pruning: Pruning, features: np.ndarray, first: int
) -> BlockFit:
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
    return BlockFit(wave.collect(weights[:, -1]).astype(np.float64), entries, outcome)


def fit_flat(
    children: Examples,
    first_child: int,
    options: Options,
    pruning: Pruning,
    finish: Callable[[int, SolverRun], np.ndarray],
) -> Iterator[BlockFit]:
    """Fit a node's children with the flat solvers. `finish(number, run)` runs one wave of them."""
    trees: dict[str, Any] = {"n_trees": Options.n_trees, "beam": Options.beam}
    options = replace(options, multi_class="ovr", solver="auto", **trees)
    children = compacted(children)
    features = np.arange(children.n_features) if children.subset is None else children.subset.ids
    rows = children.data, children.summary, children.n_features, children.dtype
    for number, wave in enumerate(waves_of(children, options)):
        run = SolverRun(new_solver(Problem(*rows, wave, options), None, None), None)
        yield _kept(run, finish(number, run), pruning, features, first_child + wave.first)


@dataclass(frozen=True)
class NodeSettings:
    """How each node of one tree is fitted."""

    shape: TreeShape
    options: Options
    pruning: Pruning
    dtype: Any  # of the solver's state
    seed: int


@dataclass(frozen=True)
class NodeRows:
    slot: int
    rows: np.ndarray  # of the batch
    node: Node


class Nodes:
    """Fits the nodes above `count` positions. The batch's labels count from position `first`."""

    def __init__(self, batch: Batch, first: int, count: int, settings: NodeSettings) -> None:
        self._batch, self._first, self._settings = batch, first, settings
        self._members, self._lengths = members_of(batch, count), np.diff(batch.indptr)
        self._scratch = Scratch()
        self.unwanted = threading.Event()

    def _rows_of(self, slot: int, edges: np.ndarray) -> np.ndarray:
        if slot == 0:  # rows with no label speak against every child of the root
            return np.flatnonzero(self._batch.row_weights > 0).astype(np.uint32)
        starts = self._members.starts
        rows = np.sort(self._members.rows[starts[edges[0]] : starts[edges[-1]]])
        return np.append(rows[:1], rows[1:][rows[1:] != rows[:-1]])

    def gather(self, slot: int, *, lasting: bool = False) -> NodeRows:
        """Copy a node's rows. The copy is overwritten by this thread's next, unless `lasting`."""
        batch, dtype = self._batch, self._settings.dtype
        edges = self._settings.shape.child_edges(slot) - self._first
        rows, room = self._rows_of(slot, edges), Scratch() if lasting else self._scratch
        count, entries = len(rows), int(self._lengths[rows].sum()) + 1

        def matrix(name: str) -> Rows:
            indptr = room.array(f"{name} rows", (count + 1,), np.int64)
            indices = room.array(f"{name} indices", (entries,), np.uint32)
            return Rows(indptr, indices, room.array(f"{name} values", (entries,), dtype))

        features = room.array("features", (min(entries, batch.n_features + 1),), np.uint32)
        costs, squares, private_squares = room.array("numbers", (3, count), dtype)
        bits = room.array("bits", (-(-(len(edges) - 1) // WIDTH), count), np.uint16)
        node = Node(
            matrix("shared"), matrix("private"), features, costs, squares, private_squares, bits
        )
        with np.errstate(over="ignore"):  # the fit then fails, and falls back
            costs[:] = batch.row_weights[rows] * self._settings.options.cost
        shared = nodes_kernel.gather(batch.rows, rows, self._scratch.places(batch.n_features), node)
        row_places = self._scratch.array("row places", (len(batch),), np.uint32)
        nodes_kernel.mark(self._members, edges, rows, row_places, node)
        return NodeRows(slot, rows, node._replace(features=features[:shared]))

    def _stop_if_unwanted(self, *_: Any) -> None:
        if self.unwanted.is_set():
            raise CancelledError

    def _block(self, node: Node) -> nodes_kernel.BlockState:
        array, dtype, rows = self._scratch.array, self._settings.dtype, len(node.costs)
        weights, check = array("weights", (2, len(node.features), WIDTH), dtype)
        return nodes_kernel.BlockState(
            weights=weights,
            check=check,
            duals=array("duals", (rows, WIDTH), dtype),
            order=array("order", (rows,), np.uint32),
            row_gaps=array("row gaps", (rows,), np.float32),
            lanes=array("lanes", (nodes_kernel.LANE_ROWS, WIDTH), np.float64),
        )

    def _goal(self, gathered: NodeRows) -> nodes_kernel.Goal:
        settings, squares = self._settings, gathered.node.squares
        options = settings.options
        mean_square = float(squares.sum(dtype=np.float64)) / max(len(squares), 1) or 1.0
        return nodes_kernel.Goal(
            tol=float(options.tol),
            mean_square=mean_square if options.fit_intercept else 0.0,
            rounding=_ROUNDING[np.dtype(settings.dtype).itemsize],
            proves=int(options.prove),
            seed=settings.seed + (gathered.slot << 24),
        )

    def _ascend(
        self,
        node: Node,
        number: int,
        children: int,
        block: nodes_kernel.BlockState,
        goal: nodes_kernel.Goal,
    ) -> BlockFit | None:
        """Fit one block of children by dual coordinate ascent. None if that is too slow."""
        most = int(self._settings.options.max_iter)
        last, epochs, gap = min(most, _PATIENCE) if goal.tol else most, 0, np.inf
        at_once = max(1, LONGEST_CALL // 4 // len(node.shared.indices))  # Ctrl-C waits for a call
        while epochs < last and not gap <= goal.tol:
            self._stop_if_unwanted()
            until = min(epochs + at_once, last)
            epochs, gap = nodes_kernel.ascend(node, number, children, block, goal, epochs, until)
        lanes = block.lanes[:, :children]
        if (epochs < most and not gap <= goal.tol) or not np.isfinite(lanes).all():
            return None
        room = ((len(node.features) + int(node.private.indptr[-1])) * children,)
        kinds = {"kept features": np.uint32, "kept children": np.uint8, "kept values": np.float32}
        out = Entries(*(self._scratch.array(name, room, kind) for name, kind in kinds.items()))
        pruning = self._settings.pruning
        count, pruned_gap = keep(node, number, block, pruning, goal.proves, out)
        while goal.proves and not pruning.allows(gap, pruned_gap):
            pruning = pruning.gentler()
            count, pruned_gap = keep(node, number, block, pruning, goal.proves, out)
        objective = float(lanes[nodes_kernel.OBJECTIVE] @ lanes[nodes_kernel.LIVE])
        outcome = Outcome(epochs, gap, pruned_gap + goal.rounding, objective=objective)
        entries = Entries(*(array[:count].copy() for array in out))
        return BlockFit(lanes[nodes_kernel.INTERCEPT].copy(), entries, outcome)

    def _fall_back(self, gathered: NodeRows, number: int, children: int) -> list[BlockFit]:
        whole, settings = self._batch, self._settings
        truth = gathered.node.bits[number, :, None] >> np.arange(children) & 1
        ids, counts = np.nonzero(truth)[1].astype(np.int32), truth.sum(axis=1, dtype=np.int32)
        batch = from_csr(to_csr(whole)[gathered.rows]).with_targets(
            Labels(ids, range(children), counts), whole.row_weights[gathered.rows]
        )
        data = in_memory([batch], 1).mixed()
        examples = Examples(data, np.arange(children), True, batch.n_features, np.float64)
        arguments = examples, number * WIDTH, settings.options, settings.pruning
        return list(fit_flat(*arguments, lambda _, run: run.to_the_end(self._stop_if_unwanted)))

    def fit(self, gathered: NodeRows, blocks: range) -> NodeFit:
        node, fanout = gathered.node, int(self._settings.shape.fanouts[gathered.slot])
        block, goal, parts = self._block(node), self._goal(gathered), []
        for number in blocks:
            children = min(WIDTH, fanout - number * WIDTH)
            fitted = self._ascend(node, number, children, block, goal)
            parts += [fitted] if fitted else self._fall_back(gathered, number, children)
        places = self._scratch.places(self._batch.n_features)
        return node_fit(gathered.slot, blocks.start * WIDTH, parts, places)


def node_fit(slot: int, first_child: int, parts: list[BlockFit], places: np.ndarray) -> NodeFit:
    intercepts, entries, outcomes = zip(*parts, strict=True)
    weights = by_feature(entries, places)
    return NodeFit(slot, first_child, np.concatenate(intercepts), weights, Outcome.over(outcomes))
