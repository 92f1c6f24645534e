"""A probabilistic label tree, or the mean of several (Jasinska et al. 2016).

A label's score is the mean over trees of Σ ln σ(z) along its path, less τ · ln(its rows).
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.model.scorers import tree_weights
from fastlr.model.scorers.scorer import Scorer, Shortlist, Terms, largest
from fastlr.model.scorers.tree_weights import Weights
from fastlr.parts.batch import Batch
from fastlr.runtime import archive
from fastlr.runtime import sparse as sp
from fastlr.spec.arrays import offsets, read_only
from fastlr.spec.shape import Shape

_CELLS_A_FEATURE = 2  # most look-ups miss, and a miss ends at the first empty cell
_DENSE_SHARE, _FEWEST_DENSE = 0.25, 8  # of a node's children; a lane is then quicker than a list
_LARGEST_TAU = 10.0
_WORK_A_LOOKUP = 8  # in visits of a nonzero


@dataclass(frozen=True)
class Tree(Scorer):
    kind = "tree"
    gives_logarithms = True

    shape: Shape
    labels: np.ndarray  # (trees, labels): the label at each position
    intercepts: np.ndarray  # (trees, slots)
    node_sizes: np.ndarray  # (trees · nodes,): how many features each has weights for
    weights: Weights
    label_rows: np.ndarray  # in training
    width: int
    tau: float = 0.0
    beam: int = 10

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Tree, tuple(getattr(self, entry.name) for entry in fields(self))  # without the views

    @property
    def bulky(self) -> tuple[str, ...]:
        return "weights", "weight_halves", "weight_children"

    @property
    def n_features(self) -> int:
        return self.width

    @property
    def outputs(self) -> int:
        return self.shape.labels

    @property
    def nonzeros(self) -> int:
        return len(self.weights.values)

    @property
    def trees(self) -> int:
        return len(self.labels)

    @cached_property
    def _node_edges(self) -> np.ndarray:
        return offsets(self.node_sizes)

    @cached_property
    def _positions(self) -> np.ndarray:
        positions = np.empty_like(self.labels)
        np.put_along_axis(positions, self.labels, np.arange(self.outputs, dtype=np.int32), 1)
        return positions

    @cached_property
    def log_rows(self) -> np.ndarray:
        return np.log(np.maximum(self.label_rows, 1), dtype=np.float64)

    def with_beam(self, beam: int) -> "Tree":
        tree = replace(self, beam=beam)
        vars(tree).update(vars(self), beam=beam)  # keeps the hash tables
        return tree

    @cached_property
    def _forest(self) -> Any:
        # Imported late, so that a model can be described without Numba.
        from fastlr.kernels.simd.access import aligned_zeros
        from fastlr.kernels.simd.lanes import WIDTH
        from fastlr.kernels.tree import walk

        shape, (features, counts, children, values) = self.shape, map(read_only, self.weights)
        tables = offsets(self.node_sizes.astype(np.int64) * _CELLS_A_FEATURE + 1)
        fanouts = np.tile(shape.fanouts, self.trees)
        dense_from = np.maximum(fanouts * _DENSE_SHARE, _FEWEST_DENSE).astype(np.uint16)
        dense_ones = np.flatnonzero(counts >= np.repeat(dense_from, self.node_sizes))
        lanes = np.diff(np.searchsorted(dense_ones, self._node_edges)) @ -(-fanouts // WIDTH)
        cells, dense = (
            np.zeros(3 * tables[-1], np.uint32),
            aligned_zeros((lanes, WIDTH), np.float32),
        )
        slots = shape.first_children, shape.parents, self.labels, self._positions
        numbers = self.intercepts.astype(np.float64), -self.tau * self.log_rows
        arrays = *slots, *numbers, tables, cells.view(), children, values, dense.view()
        forest = walk.Forest(*map(read_only, arrays))
        walk.fill_tables(forest, self._node_edges, features, counts, dense_from, cells, dense)
        return forest

    def _cut(self, batch: Batch, nodes: int, threads: int) -> tuple[np.ndarray, int, np.ndarray]:
        """Chunks of rows, their work if each row opens `nodes`, and room for a row's features."""
        work = (batch.nonzeros + len(batch)) * nodes * _WORK_A_LOOKUP
        count = max(1, min(len(batch), max(threads, work >> 26)))
        longest = batch.nonzeros if len(batch) < 2 else np.diff(batch.indptr).max()
        return (
            np.arange(count + 1) * len(batch) // count,
            work,
            np.empty((count, longest, 3), np.uint32),
        )

    def scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        from fastlr.kernels.tree import walk

        out = np.empty((len(batch), self.outputs))
        chunks, work, found = self._cut(batch, len(self.node_sizes), threads)
        paths = np.empty((len(found), self.shape.nodes + self.outputs))
        arguments = batch.rows, chunks, self._forest, found, paths, out
        walk.score_all.run(range(len(found)), *arguments, threads=threads, work=work)
        return out

    @cached_property
    def _widest(self) -> int:
        return int(self.shape.fanouts.max())

    def _beam_for(self, k: int) -> int:
        """Wide enough to reach k labels."""
        leaves = self.shape.levels[-2]
        return min(max(self.beam, -(-k // (self.outputs // leaves))), leaves)

    def listed(self, k: int) -> int:
        return min(self._beam_for(k) * -(-self.outputs // self.shape.levels[-2]), self.outputs)

    def top(self, batch: Batch, k: int, threads: int = 1) -> Shortlist:
        from fastlr.kernels.tree import walk

        beam, trees, widest = self._beam_for(k), self.trees, self._widest
        reached = beam * (self.outputs // self.shape.levels[-2])
        nominees = trees * min(max(k, beam), reached) if trees > 1 else 0
        opened = trees * sum(min(beam + nominees, nodes) for nodes in self.shape.levels[:-1])
        chunks, work, found = self._cut(batch, opened, threads)
        count = len(found)
        room = walk.Room(
            opened=np.zeros((count, len(self.node_sizes)), np.int64),
            trail=np.empty((count, 1 + opened), np.int64),
            paths=np.empty((count, 1 + opened * widest)),
            found=found,
            keys=np.empty((count, opened * widest)),
            items=np.empty((count, opened * widest), np.int64),
            beam=np.empty((count, beam), np.int64),
            nominees=np.empty((count, nominees), np.int64),
        )
        scores = np.empty((len(batch), self.listed(k)))
        ids = np.empty(scores.shape, np.int32)
        arguments = batch.rows, chunks, self._forest, room, widest, scores, ids
        walk.shortlist.run(range(count), *arguments, threads=threads, work=work)
        return Shortlist(scores, ids)

    @cached_property
    def _weight_edges(self) -> np.ndarray:
        return offsets(self.weights.counts)

    def _column(self, tree: int, slot: int, features: np.ndarray) -> np.ndarray:
        """The weights that lead to a slot, for some features."""
        parent, (known, counts, children, values) = self.shape.parents[slot], self.weights
        first, last = self._node_edges[tree * self.shape.nodes + parent :][:2]
        _, ours, theirs = np.intersect1d(features, known[first:last], True, return_indices=True)
        sizes, starts = counts[first + theirs], self._weight_edges[first + theirs]
        entries = np.repeat(starts - offsets(sizes)[:-1], sizes) + np.arange(sizes.sum(dtype=int))
        own = children[entries] == slot - self.shape.first_children[parent]
        column = np.zeros(len(features))
        column[np.repeat(ours, sizes)[own]] = values[entries[own]]
        return column

    def contributions(self, row: Batch, output: int) -> tuple[Terms, float]:
        """σ(−z) is the slope of ln σ(z), so a node that is in no doubt counts for nothing."""
        order = row.indices.argsort()
        features, x = row.indices[order], row.values[order].astype(np.float64)
        shares, path = np.zeros(len(x)), 0.0
        for tree in range(self.trees):
            for slot in self.shape.path(self._positions[tree, output]):
                terms = self._column(tree, slot, features) * x
                z = terms.sum() + self.intercepts[tree, slot]
                shares += np.exp(-np.logaddexp(0, z)) * terms
                path -= np.logaddexp(0, -z)
        score = path / self.trees - self.tau * self.log_rows[output]
        return Terms(features, shares / self.trees), float(score - shares.sum() / self.trees)

    def _positive_leaf_weights(self, tree: int) -> Any:
        """(labels, features)."""
        shape, (features, counts, children, values) = self.shape, self.weights
        leaves = slice(shape.first_slots[-3], shape.nodes + 1)
        edges = self._node_edges[tree * shape.nodes :][leaves]
        starts = self._weight_edges[edges]
        entries = starts[0] + np.flatnonzero(values[starts[0] : starts[-1]] > 0)
        firsts = shape.first_children[leaves][:-1] - shape.nodes
        positions = np.repeat(firsts, np.diff(np.searchsorted(entries, starts))) + children[entries]
        own = slice(edges[0], edges[-1])
        places = (
            self.labels[tree, positions],
            np.repeat(features[own], counts[own])[entries - starts[0]],
        )
        return sp.csr_array((values[entries], places), (self.outputs, self.width))

    def strongest(self, count: int, sides: Sequence[tuple[int, int]]) -> list[Terms]:
        """By a label's own weights, which set it apart from the other labels of its leaf."""
        table = sum(
            map(self._positive_leaf_weights, range(1, self.trees)), self._positive_leaf_weights(0)
        )
        found = []
        for output, _ in sides:
            entries = slice(*table.indptr[output : output + 2])
            values = table.data[entries]
            best = largest(values, count)
            found.append(Terms(table.indices[entries][best], values[best] / self.trees))
        return found

    def stored(self) -> archive.Arrays:
        return {
            "levels": archive.narrowest(np.array(self.shape.levels)),
            "labels": archive.narrowest(self.labels.ravel()),
            "intercepts": self.intercepts,
            "label_rows": archive.narrowest(np.minimum(self.label_rows, 2**32 - 1)),
            "tau": np.array([self.tau]),
            "beam": archive.narrowest(np.array([min(self.beam, self.outputs)])),
            **self.weights.stored(self.node_sizes),
        }

    @classmethod
    def restored(cls, arrays: archive.Arrays, n_features: int) -> Self:
        levels, labels, rows, beam = (
            archive.counts(arrays, name) for name in ("levels", "labels", "label_rows", "beam")
        )
        intercepts, tau = archive.floats(arrays, "intercepts"), archive.floats(arrays, "tau")
        shape = Shape(tuple(levels.tolist()))
        archive.check(shape.is_sound and shape.labels == len(rows), "levels")
        trees = len(labels) // shape.labels
        archive.check(trees and len(labels) == trees * shape.labels, "labels")
        labels = labels.astype(np.int32).reshape(trees, -1)
        archive.check((np.sort(labels) == np.arange(shape.labels)).all(), "labels")
        archive.check(intercepts.shape == (trees, shape.nodes + shape.labels), "intercepts")
        archive.check(tau.shape == (1,) and 0 <= tau[0] <= _LARGEST_TAU, "tau")
        archive.check(beam.shape == (1,) and beam[0] > 0, "beam")
        sizes, weights = tree_weights.restored(arrays, np.tile(shape.fanouts, trees), n_features)
        return cls(
            shape,
            labels,
            intercepts,
            sizes,
            weights,
            rows.astype(np.int64),
            n_features,
            float(tau[0]),
            int(beam[0]),
        )
