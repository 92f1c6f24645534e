"""A probabilistic label tree, or the mean of several (Jasinska et al. 2016): its shape, its
weights, and scoring by it.

A label's score is the mean over trees of Σ ln σ(z) along its path, less τ · ln(its rows).
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastlr.data.vocabulary import Subset
from fastlr.kernels.arrays import offsets, read_only
from fastlr.model.scorer import Scorer, Shortlist, Terms, largest
from fastlr.parts.batch import Batch
from fastlr.runtime import archive
from fastlr.runtime.memory import give_back_freed

MOST_CHILDREN = 256  # so that a byte names a child

_MOST_LEVELS = 8
_LEAF = 128  # labels; wider leaves are more accurate, and narrower ones quicker
_BLOCK = 16  # children that are trained for the price of one

MOST_WEIGHTS = 2**32 - 2  # the hash tables point to them in 32 bits

_CELLS_A_FEATURE = 2  # most look-ups miss, and a miss ends at the first empty cell
_DENSE_SHARE, _FEWEST_DENSE = 0.25, 8  # of a node's children; a lane is then quicker than a list
_FREED_AT_ONCE = 16 << 20  # bytes
_LARGEST_TAU = 10.0
_WORK_A_LOOKUP = 8  # in visits of a nonzero


def _in_blocks(children: float) -> int:
    return _BLOCK * max(round(children / _BLOCK), 1)


@dataclass(frozen=True)
class TreeShape:
    """The number of nodes on each level. Those of a level are shared evenly among their parents.

    A slot numbers a node or a label: first the root, then each level in turn, and last the labels.
    A label's position is its place within that last level. A leaf is a node whose children are
    labels.
    """

    levels: tuple[int, ...]  # from 1, the root, to the number of labels

    @staticmethod
    def of(labels: int) -> "TreeShape":
        """Return the shallowest shape for this many labels, since each level costs accuracy."""
        leaves = -(-labels // _LEAF)
        if leaves == 1:
            return TreeShape((1, labels))
        if leaves <= MOST_CHILDREN:
            return TreeShape((1, leaves if leaves < _BLOCK else _in_blocks(leaves), labels))
        top = _in_blocks(math.sqrt(leaves))
        return TreeShape((1, top, top * _in_blocks(leaves / top), labels))

    @property
    def labels(self) -> int:
        return self.levels[-1]

    @property
    def nodes(self) -> int:
        return sum(self.levels[:-1])

    @property
    def is_sound(self) -> bool:
        pairs = list(itertools.pairwise(self.levels))
        rising = all(a <= b <= a * MOST_CHILDREN for a, b in pairs)
        return 0 < len(pairs) <= _MOST_LEVELS and self.levels[0] == 1 and rising

    @cached_property
    def first_slots(self) -> np.ndarray:
        """The first slot of each level, and one past the last."""
        return offsets(np.array(self.levels))

    @cached_property
    def first_children(self) -> np.ndarray:
        """Node n has the slots `first_children[n]` to `first_children[n + 1]`."""
        pairs = itertools.pairwise(self.levels)
        return 1 + offsets(np.concatenate([np.diff(np.arange(a + 1) * b // a) for a, b in pairs]))

    @cached_property
    def fanouts(self) -> np.ndarray:
        return np.diff(self.first_children)

    @cached_property
    def parents(self) -> np.ndarray:
        """The parent of each slot. The root is its own."""
        return np.append(0, np.repeat(np.arange(self.nodes), self.fanouts))

    def edges(self, level: int) -> np.ndarray:
        """Return the positions at which the labels under each slot of a level start, and the last
        end."""
        slots = np.arange(self.first_slots[level], self.first_slots[level + 1] + 1)
        for _ in self.levels[level + 1 :]:
            slots = self.first_children[slots]
        return slots - self.nodes

    @cached_property
    def spans(self) -> np.ndarray:
        """(slots, 2): the first position under each slot, and one past its last."""
        edges = [self.edges(level) for level in range(len(self.levels))]
        return np.concatenate([np.column_stack([each[:-1], each[1:]]) for each in edges])

    def child_edges(self, node: int) -> np.ndarray:
        """Return the positions at which the labels under each child of a node start, and the last
        end."""
        children = slice(*self.first_children[node : node + 2])
        return np.append(self.spans[children, 0], self.spans[node, 1])

    @cached_property
    def widest(self) -> int:
        return int(self.fanouts.max())

    def path(self, position: int) -> list[int]:
        """Return the slots from a label up to a child of the root."""
        slots = [self.nodes + position]
        while parent := int(self.parents[slots[-1]]):
            slots.append(parent)
        return slots


class NodeWeights(NamedTuple):
    features: np.ndarray  # uint32, rising within a node
    counts: np.ndarray  # uint16: how many weights each feature has
    children: np.ndarray  # uint8
    values: np.ndarray  # float32

    @staticmethod
    def joined(parts: list["NodeWeights"]) -> "NodeWeights":
        """Join `parts`, and empty that list as it goes, so that the weights are never there
        twice."""
        sizes = np.array([list(map(len, part)) for part in parts])
        whole = NodeWeights(*map(np.empty, sizes.sum(axis=0), (field.dtype for field in parts[0])))
        freed = 0
        for starts in (sizes.cumsum(axis=0) - sizes)[::-1].tolist():
            for out, start, own in zip(whole, starts, parts.pop(), strict=True):
                out[start : start + len(own)], freed = own, freed + own.nbytes
            if freed > _FREED_AT_ONCE:
                freed = 0
                give_back_freed()
        return whole

    def stored(self, node_sizes: np.ndarray) -> archive.Arrays:
        gaps, firsts = self.features.copy(), offsets(node_sizes)[:-1]
        gaps[1:] -= self.features[:-1]
        firsts = firsts[node_sizes > 0]
        gaps[firsts] = self.features[firsts]
        bits = self.values.view(np.uint32)
        arrays = {
            "node_sizes": archive.narrowest(node_sizes),
            "node_features": archive.narrowest(gaps),
            "weight_counts": archive.narrowest(self.counts),
            "weight_children": self.children,
        }
        if np.bitwise_or.reduce(bits) & 0xFFFF:
            return {**arrays, "weights": self.values}
        return {**arrays, "weight_halves": bits.astype("<u4", copy=False).view("<u2")[1::2]}


def _values(arrays: archive.Arrays) -> np.ndarray:
    if "weight_halves" not in arrays:
        return arrays["weights"]
    halves = archive.counts(arrays, "weight_halves")
    archive.check(halves.dtype == np.uint16, "weight_halves")
    return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def _restored_weights(
    arrays: archive.Arrays, fanouts: np.ndarray, n_features: int
) -> tuple[np.ndarray, NodeWeights]:
    """Check and unpack the stored weights. Return each node's number of features, and them."""
    names = "node_sizes", "node_features", "weight_counts", "weight_children"
    sizes, gaps, counts, children = (archive.counts(arrays, name) for name in names)
    sizes, values = sizes.astype(np.int64), _values(arrays)
    edges, filled = offsets(sizes), sizes > 0
    archive.check(len(sizes) == len(fanouts) and edges[-1] == len(gaps), "node_sizes")

    sums, firsts = offsets(gaps), edges[:-1][filled]
    features = sums[1:] - np.repeat(sums[edges[:-1]], sizes)
    rising = np.count_nonzero(gaps == 0) == np.count_nonzero(gaps[firsts] == 0)
    archive.check(rising and features.max(initial=-1) < n_features, "node_features")

    starts = offsets(counts)
    sound = len(counts) == len(gaps) and counts.all() and counts.max(initial=0) <= MOST_CHILDREN
    archive.check(sound and starts[-1] == len(children) <= MOST_WEIGHTS, "weight_counts")
    largest = np.maximum.reduceat(children, starts[firsts])
    archive.check(
        children.dtype == np.uint8 and (largest < fanouts[filled]).all(), "weight_children"
    )
    sound = values.dtype == np.float32 and values.shape == children.shape
    archive.check(sound and np.isfinite(values).all(), "weights")
    return sizes, NodeWeights(
        features.astype(np.uint32), counts.astype(np.uint16), children, values
    )


def _added(first: Terms, second: Terms) -> Terms:
    features, places = np.unique(np.append(first.features, second.features), return_inverse=True)
    sums = np.bincount(places, np.append(first.values, second.values), len(features))
    return Terms(features, sums.astype(np.float32))


def _cut(batch: Batch, nodes: int, threads: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Return chunks of rows, their work if each row opens `nodes`, and room for a row's
    features."""
    work = (batch.nonzeros + len(batch)) * nodes * _WORK_A_LOOKUP
    count = max(1, min(len(batch), max(threads, work >> 26)))
    longest = batch.nonzeros if len(batch) < 2 else np.diff(batch.indptr).max()
    return (
        np.arange(count + 1) * len(batch) // count,
        work,
        np.empty((count, longest, 3), np.uint32),
    )


@dataclass(frozen=True)
class Tree(Scorer):
    kind = "tree"
    gives_logarithms = True
    names_a_class = 10
    bulky = "weights", "weight_halves", "weight_children"

    shape: TreeShape
    labels: np.ndarray  # (trees, labels): the label at each position
    intercepts: np.ndarray  # (trees, slots)
    node_sizes: np.ndarray  # (trees · nodes,): how many features each has weights for
    weights: NodeWeights
    label_rows: np.ndarray  # in training
    width: int
    tau: float = 0.0
    beam: int = 10

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Tree, tuple(getattr(self, entry.name) for entry in fields(self))  # without the views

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

    @property
    def table_bytes(self) -> int:
        """The size of the hash tables that scoring builds."""
        return 12 * _CELLS_A_FEATURE * len(self.weights.features)

    def node_weights(self) -> Iterator[NodeWeights]:
        """Yield the weights of each node of each tree."""
        (features, counts, children, values), end = self.weights, 0
        for first, last in itertools.pairwise(self._node_edges.tolist()):
            own = slice(end, end := end + int(counts[first:last].sum(dtype=np.int64)))
            yield NodeWeights(features[first:last], counts[first:last], children[own], values[own])

    @cached_property
    def _forest(self) -> Any:
        # Imported late, so that a model can be described without Numba.
        from fastlr.kernels.simd import WIDTH, aligned_zeros
        from fastlr.model import tree_kernel

        shape, (features, counts, children, values) = self.shape, map(read_only, self.weights)
        tables = offsets(self.node_sizes.astype(np.int64) * _CELLS_A_FEATURE + 1)
        fanouts = np.tile(shape.fanouts, self.trees)
        dense_from = np.maximum(fanouts * _DENSE_SHARE, _FEWEST_DENSE).astype(np.uint16)
        dense_ones = np.flatnonzero(counts >= np.repeat(dense_from, self.node_sizes))
        lanes = np.diff(np.searchsorted(dense_ones, self._node_edges)) @ -(-fanouts // WIDTH)
        cells = np.zeros(3 * tables[-1], np.uint32)
        dense = aligned_zeros((lanes, WIDTH), np.float32)
        slots = shape.first_children, shape.parents, self.labels, self._positions
        numbers = self.intercepts.astype(np.float64), -self.tau * self.log_rows
        arrays = *slots, *numbers, tables, cells.view(), children, values, dense.view()
        forest = tree_kernel.Forest(*map(read_only, arrays))
        tree_kernel.fill_tables(
            forest, self._node_edges, features, counts, dense_from, cells, dense
        )
        return forest

    def scores(self, batch: Batch, threads: int = 1) -> np.ndarray:
        from fastlr.model import tree_kernel

        out = np.empty((len(batch), self.outputs))
        chunks, work, found = _cut(batch, len(self.node_sizes), threads)
        paths = np.empty((len(found), self.shape.nodes + self.outputs))
        arguments = batch.rows, chunks, self._forest, found, paths, out
        tree_kernel.score_all.run(range(len(found)), *arguments, threads=threads, work=work)
        return out

    def _beam_for(self, k: int) -> int:
        """Return the beam, widened if need be to reach k labels."""
        leaves = self.shape.levels[-2]
        return min(max(self.beam, -(-k // (self.outputs // leaves))), leaves)

    def listed(self, k: int) -> int:
        return min(self._beam_for(k) * -(-self.outputs // self.shape.levels[-2]), self.outputs)

    def top(self, batch: Batch, k: int, threads: int = 1) -> Shortlist:
        from fastlr.model import tree_kernel

        beam, trees, widest = self._beam_for(k), self.trees, self.shape.widest
        reached = beam * (self.outputs // self.shape.levels[-2])
        nominees = trees * min(max(k, beam), reached) if trees > 1 else 0
        opened = trees * sum(min(beam + nominees, nodes) for nodes in self.shape.levels[:-1])
        chunks, work, found = _cut(batch, opened, threads)
        count = len(found)
        room = tree_kernel.Workspace(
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
        tree_kernel.shortlist.run(range(count), *arguments, threads=threads, work=work)
        return Shortlist(scores, ids)

    @cached_property
    def _weight_edges(self) -> np.ndarray:
        return offsets(self.weights.counts)

    def _column(self, tree: int, slot: int, features: np.ndarray) -> np.ndarray:
        """Return the weights of some features in the classifier that leads to a slot."""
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
        """Share out a row's score. Each node's terms count by σ(−z), the slope of ln σ(z). So a
        sure node adds nothing."""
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

    def strongest(self, count: int, sides: Sequence[tuple[int, int]]) -> list[Terms]:
        """Rank by a label's own weights, which set it apart from the other labels of its leaf."""
        shape, found = self.shape, dict[int, Terms]()
        for number, (features, counts, children, values) in enumerate(self.node_weights()):
            tree, node = divmod(number, shape.nodes)
            if (first := shape.first_children[node] - shape.nodes) < 0:
                continue
            entries = np.flatnonzero(values > 0)
            entries = entries[children[entries].argsort(kind="stable")]
            own, weights = np.repeat(features, counts)[entries], values[entries]
            ends = offsets(np.bincount(children[entries], minlength=shape.fanouts[node])).tolist()
            labels = self.labels[tree, first : first + shape.fanouts[node]].tolist()
            for label, start, stop in zip(labels, ends, ends[1:], strict=False):
                terms = Terms(own[start:stop], weights[start:stop])
                terms = _added(found[label], terms) if tree else terms
                if tree == self.trees - 1:
                    best = largest(terms.values, count)
                    terms = Terms(
                        terms.features[best].astype(np.int32), terms.values[best] / self.trees
                    )
                found[label] = terms
        return [found[output] for output, _ in sides]

    def entries(self) -> Terms:
        return Terms(np.repeat(self.weights.features, self.weights.counts), self.weights.values)

    def with_weights(self, values: np.ndarray, kept: Subset) -> Self:
        (features, counts, children, _), used = self.weights, values != 0
        counts = np.diff(offsets(used)[offsets(counts)]).astype(np.uint16)
        sizes = np.diff(offsets(left := counts > 0)[self._node_edges])
        features = np.searchsorted(kept.ids, features[left]).astype(np.uint32)
        weights = NodeWeights(features, counts[left], children[used], values[used])
        return replace(self, node_sizes=sizes, weights=weights, width=len(kept))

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
        shape = TreeShape(tuple(levels.tolist()))
        archive.check(shape.is_sound and shape.labels == len(rows), "levels")
        trees = len(labels) // shape.labels
        archive.check(trees and len(labels) == trees * shape.labels, "labels")
        labels = labels.astype(np.int32).reshape(trees, -1)
        archive.check((np.sort(labels) == np.arange(shape.labels)).all(), "labels")
        archive.check(intercepts.shape == (trees, shape.nodes + shape.labels), "intercepts")
        archive.check(tau.shape == (1,) and 0 <= tau[0] <= _LARGEST_TAU, "tau")
        archive.check(beam.shape == (1,) and beam[0] > 0, "beam")
        sizes, weights = _restored_weights(arrays, np.tile(shape.fanouts, trees), n_features)
        learnt = labels, intercepts, sizes, weights, rows.astype(np.int64)
        return cls(shape, *learnt, n_features, float(tau[0]), int(beam[0]))
