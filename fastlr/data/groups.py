"""Rows that must stay on one side of every split: those that the user has grouped, and those that
share a passage. They get one key, as duplicates do. docs/method.md states the rules."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.data import duplicates_kernel
from fastlr.parse.cell_values import raw_hashes
from fastlr.parts import passthrough
from fastlr.parts.columns import Columns, Strings, arrow_array
from fastlr.parts.part import P, Part, keys_of

_MOST_CHAINED = 0.25  # of the rows, in groups that are too large
_LARGEST_CHAIN, _MOST_IN_LONGER = 0.2, 0.8  # shares of the rows
_MOST_JOINED = 0.05  # of the rows, in groups of the user that have duplicates in common
_CUT_IN_A_MESH = 0.2  # of the pairs; a chain has far fewer between its pieces
_FEW_GROUPS, _MOST_FOR_CHANCE = 200, 0.5  # fewer would split unevenly; the second is for each row


def with_groups(part: P, groups: np.ndarray) -> P:
    """Give each row the number of its group. 0 is no group."""
    arrays = {} if part.columns is None else part.columns.arrays
    column = arrow_array(groups.astype(np.uint64))
    return replace(part, columns=Columns({**arrays, passthrough.GROUP: column}))


def grouped_by(part: P, column: str) -> P:
    """Group the rows by their cells in a passthrough column. An empty cell is no group."""
    hashes = raw_hashes(Strings.from_arrow(passthrough.kept_cells(part, column)))
    hashes[np.isin(hashes, raw_hashes(Strings.of(["", passthrough.encoded(None)])))] = 0
    return with_groups(part, hashes)


def groups_of(part: Part) -> np.ndarray:
    if part.columns is None or (array := part.columns.arrays.get(passthrough.GROUP)) is None:
        return np.zeros(len(part), np.uint64)
    return np.frombuffer(array.buffers()[1], np.uint64, len(array), 8 * array.offset)


def largest_group(rows: int) -> int:
    """Return the size of the largest group. A text that more rows have than there could be such
    groups is no accident: it recurs."""
    return max(math.isqrt(rows), 2)


class Groups:
    """Disjoint sets of rows. `roots` has one row of each row's set."""

    def __init__(self, rows: int) -> None:
        self.roots, self._sizes = np.arange(rows, dtype=np.int32), np.ones(rows, np.int32)

    @staticmethod
    def of(numbers: np.ndarray) -> "Groups":
        """Make groups from each row's number of one, which is 0 for a row that is alone."""
        groups, rows = Groups(len(numbers)), np.arange(len(numbers), dtype=np.uint64)
        if numbers.any():
            groups.join_equal(np.where(numbers == 0, ~rows, numbers), len(rows))
        return groups

    def __len__(self) -> int:
        return int(np.count_nonzero(self.roots == np.arange(len(self.roots))))

    @property
    def sizes(self) -> np.ndarray:
        """The size of each row's set."""
        return self._sizes[self.roots]

    def join(self, pairs: np.ndarray, largest: int) -> None:
        """Join the sets of each pair in turn, unless that makes one of over `largest` rows."""
        duplicates_kernel.join(
            np.ascontiguousarray(pairs, np.int32), largest, self.roots, self._sizes
        )

    def join_equal(self, ids: np.ndarray, largest: int) -> None:
        _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
        self.join(np.column_stack([firsts[places], np.arange(len(ids))]), largest)

    def _sizes_with(self, pairs: np.ndarray) -> np.ndarray:
        trial = copy.deepcopy(self)
        trial.join(pairs, len(self.roots))
        return trial.sizes

    def would_chain(self, pairs: np.ndarray, largest: int) -> bool:
        """Return whether these pairs reach from row to row, as they do among all the combinations
        of a few values. New rows then have such neighbours too."""
        return bool((self._sizes_with(pairs) > largest).mean() > _MOST_CHAINED)

    def join_chains(self, pairs: np.ndarray) -> bool:
        """Join rows that share a passage, from one to the next. What is too large to hold out is
        cut into pieces. Return whether most rows are in such chains, as windows of a book are."""
        rows = len(self.roots)
        is_long = self._sizes_with(pairs) > max(_LARGEST_CHAIN * rows, largest_group(rows))
        self.join(pairs[~is_long[pairs[:, 0]]], rows)
        self.join(pairs := pairs[is_long[pairs[:, 0]]], largest_group(rows))
        if is_long.mean() <= _MOST_IN_LONGER:
            return False
        # Quotations and stock phrases form a mesh, of which new rows are part too.
        trial = copy.deepcopy(self)
        trial.join(pairs, int(_LARGEST_CHAIN * rows / 2))
        return bool((trial.roots[pairs[:, 0]] != trial.roots[pairs[:, 1]]).mean() < _CUT_IN_A_MESH)

    def shared(self, keys: np.ndarray) -> np.ndarray:
        """Give each set the key of any one of its rows, so it stays uniform and in its sample."""
        rows, keys = np.flatnonzero(self.sizes > 1), keys.copy()
        least, roots = np.full(len(keys), ~np.uint64(0)), self.roots[rows]
        np.minimum.at(least, roots, keys_of(keys[rows]).astype(np.uint64) << 32 | keys[rows])
        keys[rows] = least[roots].astype(np.uint32)
        return keys


def _spread_evenly(keys: np.ndarray) -> np.ndarray:
    """Move the keys so that each range of them has its share of the rows."""
    _, places, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return ((sizes.cumsum() - sizes / 2) / len(keys) * 2**32).astype(np.uint32)[places]


class Together(NamedTuple):
    """Keys that are equal for rows that belong together."""

    keys: np.ndarray
    groups: float  # how many, if they are few; and otherwise infinite

    @staticmethod
    def of(keys: np.ndarray, given: np.ndarray) -> "Together":
        """Join the `given` groups of the user by the `keys` that duplicates and passages share."""
        if given.any():
            groups = Groups.of(given)
            groups.join_equal(keys, int(_MOST_JOINED * len(keys)))
            # A key that duplicates in two groups have must not be that of both.
            keys = groups.shared(keys_of(keys + given))
        count = int(np.count_nonzero(np.diff(np.sort(keys)))) + 1
        if count >= min(_FEW_GROUPS, len(keys) * _MOST_FOR_CHANCE):
            return Together(keys, math.inf)
        return Together(_spread_evenly(keys), count)
