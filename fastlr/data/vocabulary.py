"""The features that rows have: their document frequencies, and working on a subset of them.

Kernels are imported on first use, so that a model can be opened and described without Numba.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset, RowFilter, gather
from fastlr.data.packing import unpacked
from fastlr.kernels.arrays import Rows, offsets, read_only
from fastlr.parts.batch import Batch
from fastlr.runtime import archive

LONGEST_LOOKUP = 1 << 27  # features; past this, a table over them all outweighs a few rows
_LONGEST_TALLY = 1 << 24  # the same, for a table with a number for each

Count = Callable[[Any], Any]  # from a part to its batch and the notes for the user


@dataclass(frozen=True)
class Subset:
    """Some features: the sorted `ids` out of `n_features`."""

    ids: np.ndarray
    n_features: int
    is_one_of_many: bool = False  # then it keeps no table over all features

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Subset, (self.ids, self.n_features, self.is_one_of_many)  # with no cached table

    def gaps(self) -> np.ndarray:
        """Return the ids as differences, which compress."""
        return archive.narrowest(np.diff(self.ids, prepend=np.int32(0)))

    @staticmethod
    def from_gaps(arrays: archive.Arrays, name: str, n_features: int) -> "Subset | None":
        if name not in arrays:
            return None
        gaps = archive.counts(arrays, name)
        ids = np.cumsum(gaps, dtype=np.int64)
        archive.check(gaps[1:].all() and (ids[-1:] < n_features).all(), name)
        return Subset(ids.astype(np.int32), n_features)

    @cached_property
    def lookup(self) -> np.ndarray:
        """A rank table. Each word has a bit for each of 32 features, and in its upper half the
        number kept before them. It fits the CPU's cache, which a number for each feature would not.
        """
        from fastlr.data import csr_kernel

        lookup = np.zeros(-(-self.n_features // 32), np.uint64)
        csr_kernel.fill_lookup(read_only(self.ids.astype(np.int32, copy=False)), lookup)
        return lookup

    @cached_property
    def _directory(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids, where each run with the same upper bits starts, and how many bits are not."""
        shift = max(self.n_features.bit_length() - len(self).bit_length(), 0)
        sizes = np.bincount(self.ids >> shift, minlength=(self.n_features >> shift) + 1)
        return read_only(self.ids.astype(np.int32, copy=False)), offsets(sizes).astype("i4"), shift

    def select(self, batch: Batch, in_place: bool = False) -> Batch:
        """Return these features of `batch`, renumbered from 0. `in_place` overwrites its own."""
        assert batch.n_features <= self.n_features
        return Batch.of(batch, self.select_rows(unpacked(batch).arrays, in_place), len(self))

    def select_rows(self, rows: Rows, in_place: bool = False) -> Rows:
        if self.is_one_of_many or self.n_features > LONGEST_LOOKUP:
            from fastlr.data import csr_kernel

            places, table = (
                np.empty(len(rows.indices), np.int32),
                np.arange(len(self) + 1, dtype="i4"),
            )
            csr_kernel.find_places(read_only(rows.indices), *self._directory, places)
            table[-1] = -1
            return _selected(rows._replace(indices=places), table, in_place)
        return _selected(rows, self.lookup, in_place)


def _selected(rows: Rows, table: np.ndarray, in_place: bool) -> Rows:
    from fastlr.data import csr_kernel

    out = rows._replace(indptr=np.empty(len(rows.indptr), np.int64))
    if not in_place:
        room = len(rows.indices)
        out = Rows(out.indptr, np.empty(room, np.int32), np.empty(room, rows.values.dtype))
    csr_kernel.select_features(rows.as_input(), table, np.empty(csr_kernel.TILE, np.int32), out)
    return Rows(out.indptr, out.indices[: out.indptr[-1]], out.values[: out.indptr[-1]])


def add_rows(rows: Rows, counts: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
    """Add to `counts` how many of the wanted rows have each feature."""
    from fastlr.data import csr_kernel

    wanted = np.ones(len(rows.indptr) - 1, bool) if wanted is None else wanted
    csr_kernel.count_features(rows.as_input(), wanted, counts)
    return counts


class Census(NamedTuple):
    """The features that occur, in order."""

    ids: np.ndarray
    frequencies: np.ndarray  # how many rows have each
    rows: int

    @staticmethod
    def of(frequencies: np.ndarray, rows: int) -> "Census":
        ids = np.flatnonzero(frequencies > 0).astype(np.int32)
        return Census(ids, frequencies[ids], rows)

    def of_features(self, start: int, stop: int) -> "Census":
        """Return the census of a range of features, numbered from 0."""
        own = slice(*np.searchsorted(self.ids, np.array([start, stop], self.ids.dtype)))
        return Census(self.ids[own] - start, self.frequencies[own], self.rows)


class SortedTally:
    """Takes a census by sorting, in room for only the features that occur. That is slower than
    a table of all features, which hundreds of columns cannot each have."""

    def __init__(self) -> None:
        self._runs, self._waiting = [np.zeros(0, np.int64)], 0  # each feature above its count

    @staticmethod
    def of(rows: Rows) -> np.ndarray:
        ids, counts = np.unique(rows.indices, return_counts=True)
        return ids.astype(np.int64) << 32 | counts

    def add(self, run: np.ndarray) -> None:
        self._runs.append(run)
        self._waiting += len(run)
        if self._waiting > len(self._runs[0]):
            self._merge()

    def add_counts(self, rows: Rows, sign: int) -> None:
        counts = (sign * rows.values.astype(np.int64)).astype(np.uint32)  # which wrap around
        self.add(rows.indices.astype(np.int64) << 32 | counts)

    def _merge(self) -> None:
        both = np.sort(np.concatenate(self._runs))
        firsts = np.flatnonzero(np.diff(both >> 32, prepend=-1))
        counts = np.add.reduceat(both & 0xFFFFFFFF, firsts)
        self._runs, self._waiting = [both[firsts] >> 32 << 32 | counts & 0xFFFFFFFF], 0

    def census(self, rows: int) -> Census:
        self._merge()
        both = self._runs.pop()
        return Census((both >> 32).astype("i4"), both.astype("i4"), rows)


def _distinct(batch: Batch) -> tuple[np.ndarray, np.ndarray, int]:
    return *np.unique(batch.indices, return_counts=True), len(batch)


def census_of(data: Dataset[Batch], n_features: int) -> Census:
    frequencies, rows = np.zeros(n_features, np.int32), 0
    if isinstance(data, LocalDataset):
        for batch in data.each(lambda batch: batch):
            frequencies, rows = add_rows(batch.arrays, frequencies), rows + len(batch)
    else:  # workers send only the features that they have
        for ids, found, count in data.each(_distinct):
            frequencies[ids], rows = frequencies[ids] + found, rows + count
    return Census.of(frequencies, rows)


def counted(
    data: Dataset[Any], count: Count, n_features: int, notes: Counter[str]
) -> tuple[Dataset[Batch], Census]:
    """Turn each part into a batch and keep it, with the census taken in the same pass."""
    if not isinstance(data, LocalDataset):
        pairs: Dataset[Any] = data.store(count)
        for noted in pairs.each(operator.itemgetter(1)):
            notes.update(noted)
        counts = pairs.store(operator.itemgetter(0))
        return counts, census_of(counts, n_features)
    frequencies, rows = np.zeros(n_features, np.int32), data.size()[0]

    def batches() -> Iterator[Batch]:
        for batch, noted in data.each(count):
            notes.update(noted)
            add_rows(batch.arrays, frequencies)
            yield batch

    return gather(batches(), data.memory, data.threads, rows), Census.of(frequencies, rows)


def _by_side(batch: Batch, label: int | None, held_out: RowFilter | None) -> list[Any]:
    def of(rows: np.ndarray) -> np.ndarray:
        return add_rows(batch.arrays, np.zeros(batch.n_features, np.int32), rows)

    used = np.ones(len(batch), bool) if held_out is None else ~held_out(batch)
    if label is None:
        return [of(used), int(used.sum())]
    labels, inside = batch.known_labels, np.zeros(len(batch), bool)
    inside[labels.rows[labels.ids == label]] = True
    return [of(used & inside), of(used & ~inside)]


@dataclass(frozen=True)
class Frequencies:
    """The document frequencies of `counts`, without the rows that are `held_out`, on demand."""

    counts: Dataset[Batch]
    classes: int
    held_out: RowFilter | None = None
    _features: Any = ...
    _latest: dict[int | None, list[Any]] = field(default_factory=dict)

    def of_features(self, start: int, stop: int) -> "Frequencies":
        """Return the frequencies of a range of features. All ranges share one pass over the
        rows."""
        return replace(self, _features=slice(start, stop))

    def _totals(self, label: int | None) -> list[Any]:
        if label not in self._latest:
            self._latest.clear()
            self._latest[label] = self.counts.total(_by_side, label, self.held_out)
        return self._latest[label]

    def overall(self) -> tuple[np.ndarray, int]:
        """Return how many rows have each feature, and how many rows there are."""
        frequencies, rows = self._totals(None)
        return frequencies[self._features], rows

    def of_class(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Return how many rows of this class have each feature, and how many other rows."""
        inside, outside = self._totals(label)
        return inside[self._features], outside[self._features]


def _occurring(batch: Batch) -> np.ndarray:
    if batch.n_features > min(_LONGEST_TALLY, 16 * batch.nonzeros):
        return np.unique(batch.indices)
    return np.flatnonzero(add_rows(batch.arrays, np.zeros(batch.n_features, np.int32)))


def occurring(data: Dataset[Batch], n_features: int, more: np.ndarray | None) -> np.ndarray:
    """Return the features that some row has, and any `more`, sorted."""
    found = itertools.chain(data.each(_occurring), [] if more is None else [more])
    if n_features > _LONGEST_TALLY:
        return functools.reduce(np.union1d, found)
    seen = np.zeros(n_features, bool)
    for ids in found:
        seen[ids] = True
    return np.flatnonzero(seen)


def feature_sizes(batch: Batch) -> tuple[np.ndarray]:
    """Return the weighted sum of each feature's absolute values."""
    from fastlr.data import csr_kernel

    sizes = np.zeros(batch.n_features)
    csr_kernel.add_feature_sizes(batch.rows, batch.row_weights, sizes)
    return (sizes,)
