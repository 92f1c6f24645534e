"""Fitting nodes whose rows are in memory: each on a compact copy of the rows that reach it."""

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.data.local import in_memory
from fastlr.data.validation import from_csr, to_csr
from fastlr.kernels.simd.lanes import WIDTH
from fastlr.kernels.tree import ascent, gathering
from fastlr.kernels.tree.gathering import Entries, Node
from fastlr.kernels.tree.pruning import Pruning, keep
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.runtime.tasks import LONGEST_CALL
from fastlr.spec.arrays import Rows
from fastlr.spec.options import Options
from fastlr.spec.shape import Shape
from fastlr.training.examples import Examples
from fastlr.training.learners.tree.fallback import Fitted, fit_flat
from fastlr.training.learners.tree.picking import members_of
from fastlr.training.learners.tree.pieces import Outcome, Piece, by_feature
from fastlr.training.learners.tree.scratch import Scratch

_PATIENCE = 100  # epochs; text needs 3 to 30, and columns of unlike scales thousands
_ROUNDING = {4: 2e-5, 8: 1e-13}  # what sums in floats of so many bytes may take off a gap


@dataclass(frozen=True)
class Method:
    """How each node of one tree is fitted."""

    shape: Shape
    options: Options
    pruning: Pruning
    dtype: Any  # of the solver's state
    seed: int


@dataclass(frozen=True)
class Gathered:
    slot: int
    rows: np.ndarray  # of the batch
    node: Node


class Nodes:
    """The nodes over a run of `count` positions. The batch's labels count from the `first`."""

    def __init__(self, batch: Batch, first: int, count: int, method: Method) -> None:
        self._batch, self._first, self._method = batch, first, method
        self._members, self._lengths = members_of(batch, count), np.diff(batch.indptr)
        self._scratch = Scratch()
        self.unwanted = threading.Event()

    def _rows_of(self, slot: int, edges: np.ndarray) -> np.ndarray:
        if slot == 0:  # rows with no label speak against every child of the root
            return np.flatnonzero(self._batch.row_weights > 0).astype(np.uint32)
        starts = self._members.starts
        rows = np.sort(self._members.rows[starts[edges[0]] : starts[edges[-1]]])
        return np.append(rows[:1], rows[1:][rows[1:] != rows[:-1]])

    def gather(self, slot: int, *, lasting: bool = False) -> Gathered:
        """Unless it is `lasting`, the result is good until this thread gathers again."""
        batch, dtype = self._batch, self._method.dtype
        edges = self._method.shape.child_edges(slot) - self._first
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
            costs[:] = batch.row_weights[rows] * self._method.options.cost
        shared = gathering.gather(batch.rows, rows, self._scratch.places(batch.n_features), node)
        row_places = self._scratch.array("row places", (len(batch),), np.uint32)
        gathering.mark(self._members, edges, rows, row_places, node)
        return Gathered(slot, rows, node._replace(features=features[:shared]))

    def _stop_if_unwanted(self, *_: Any) -> None:
        if self.unwanted.is_set():
            raise CancelledError

    def _block(self, node: Node) -> ascent.Block:
        array, dtype, rows = self._scratch.array, self._method.dtype, len(node.costs)
        weights, check = array("weights", (2, len(node.features), WIDTH), dtype)
        return ascent.Block(
            weights=weights,
            check=check,
            duals=array("duals", (rows, WIDTH), dtype),
            order=array("order", (rows,), np.uint32),
            heat=array("heat", (rows,), np.float32),
            lanes=array("lanes", (ascent.LANE_ROWS, WIDTH), np.float64),
        )

    def _goal(self, gathered: Gathered) -> ascent.Goal:
        method, squares = self._method, gathered.node.squares
        options = method.options
        mean_square = float(squares.sum(dtype=np.float64)) / max(len(squares), 1) or 1.0
        return ascent.Goal(
            tol=float(options.tol),
            mean_square=mean_square if options.fit_intercept else 0.0,
            rounding=_ROUNDING[np.dtype(method.dtype).itemsize],
            proves=int(options.prove),
            seed=method.seed + (gathered.slot << 24),
        )

    def _ascend(
        self, node: Node, number: int, children: int, block: ascent.Block, goal: ascent.Goal
    ) -> Fitted | None:
        """None if it gives up."""
        most = int(self._method.options.max_iter)
        last, epochs, gap = min(most, _PATIENCE) if goal.tol else most, 0, np.inf
        at_once = max(1, LONGEST_CALL // 4 // len(node.shared.indices))  # Ctrl-C waits for a call
        while epochs < last and not gap <= goal.tol:
            self._stop_if_unwanted()
            until = min(epochs + at_once, last)
            epochs, gap = ascent.ascend(node, number, children, block, goal, epochs, until)
        lanes = block.lanes[:, :children]
        if (epochs < most and not gap <= goal.tol) or not np.isfinite(lanes).all():
            return None
        room = ((len(node.features) + int(node.private.indptr[-1])) * children,)
        kinds = {"kept features": np.uint32, "kept children": np.uint8, "kept values": np.float32}
        out = Entries(*(self._scratch.array(name, room, kind) for name, kind in kinds.items()))
        pruning = self._method.pruning
        count, pruned_gap = keep(node, number, block, pruning, goal.proves, out)
        while goal.proves and not pruning.allows(gap, pruned_gap):
            pruning = pruning.gentler()
            count, pruned_gap = keep(node, number, block, pruning, goal.proves, out)
        objective = float(lanes[ascent.OBJECTIVE] @ lanes[ascent.LIVE])
        outcome = Outcome(epochs, gap, pruned_gap + goal.rounding, objective=objective)
        entries = Entries(*(array[:count].copy() for array in out))
        return Fitted(lanes[ascent.INTERCEPT].copy(), entries, outcome)

    def _fall_back(self, gathered: Gathered, number: int, children: int) -> list[Fitted]:
        whole, method = self._batch, self._method
        truth = gathered.node.bits[number, :, None] >> np.arange(children) & 1
        ids, counts = np.nonzero(truth)[1].astype(np.int32), truth.sum(axis=1, dtype=np.int32)
        batch = from_csr(to_csr(whole)[gathered.rows]).with_targets(
            Labels(ids, range(children), counts), whole.row_weights[gathered.rows]
        )
        data = in_memory([batch], 1).mixed()
        examples = Examples(data, np.arange(children), True, batch.n_features, np.float64)
        arguments = examples, number * WIDTH, method.options, method.pruning
        return list(fit_flat(*arguments, lambda _, run: run.to_the_end(self._stop_if_unwanted)))

    def fit(self, gathered: Gathered, blocks: range) -> Piece:
        node, fanout = gathered.node, int(self._method.shape.fanouts[gathered.slot])
        block, goal, parts = self._block(node), self._goal(gathered), []
        for number in blocks:
            children = min(WIDTH, fanout - number * WIDTH)
            fitted = self._ascend(node, number, children, block, goal)
            parts += [fitted] if fitted else self._fall_back(gathered, number, children)
        places = self._scratch.places(self._batch.n_features)
        return piece_of(gathered.slot, blocks.start * WIDTH, parts, places)


def piece_of(slot: int, first_child: int, parts: list[Fitted], places: np.ndarray) -> Piece:
    intercepts, entries, outcomes = zip(*parts, strict=True)
    weights = by_feature(entries, places)
    return Piece(slot, first_child, np.concatenate(intercepts), weights, Outcome.over(outcomes))
