"""The shape of a label tree, which follows from the number of nodes on each level."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastlr.spec.arrays import offsets

MOST_CHILDREN = 256  # so that a byte names a child

_MOST_LEVELS = 8
_LEAF = 128  # labels; wider leaves are more accurate, and narrower ones quicker
_BLOCK = 16  # children that are trained for the price of one


def _in_blocks(children: float) -> int:
    return _BLOCK * max(round(children / _BLOCK), 1)


@dataclass(frozen=True)
class Shape:
    """The nodes of a level are dealt to those above in runs of equal length, give or take one.

    A slot numbers a node or a label: first the root, then each level in turn, and last the labels.
    A label's position is its place within that last level. A leaf is a node whose children are
    labels.
    """

    levels: tuple[int, ...]  # from 1, the root, to the number of labels

    @staticmethod
    def of(labels: int) -> "Shape":
        """As shallow as it can be, for each level costs accuracy."""
        leaves = -(-labels // _LEAF)
        if leaves == 1:
            return Shape((1, labels))
        if leaves <= MOST_CHILDREN:
            return Shape((1, leaves if leaves < _BLOCK else _in_blocks(leaves), labels))
        top = _in_blocks(math.sqrt(leaves))
        return Shape((1, top, top * _in_blocks(leaves / top), labels))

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
        """Of each level, and one past the last."""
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
        """Of each slot; the root is its own."""
        return np.append(0, np.repeat(np.arange(self.nodes), self.fanouts))

    def edges(self, level: int) -> np.ndarray:
        """The positions at which the labels under each slot of a level start, and the last end."""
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
        """The positions at which the labels under each child of a node start, and the last end."""
        children = slice(*self.first_children[node : node + 2])
        return np.append(self.spans[children, 0], self.spans[node, 1])

    def path(self, position: int) -> list[int]:
        """The slots from a label up to a child of the root."""
        slots = [self.nodes + position]
        while parent := int(self.parents[slots[-1]]):
            slots.append(parent)
        return slots
