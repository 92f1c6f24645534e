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
from typing import Any

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset, RowFilter, gather
from fastlr.parts.batch import Batch
from fastlr.runtime import archive
from fastlr.spec.arrays import Rows, read_only

LONGEST_LOOKUP = 1 << 27  # features; past this, a table over them all outweighs a few rows
_LONGEST_TALLY = 1 << 24  # the same, for a table with a number for each
_ROW_BITS = 35

Count = Callable[[Any], Any]  # from a part to its batch and the notes for the user


@dataclass(frozen=True)
class Subset:
    """Some features: the sorted `ids` out of `n_features`."""

    ids: np.ndarray
    n_features: int

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, int]]:
        return Subset, (self.ids, self.n_features)  # a worker makes `lookup` for itself

    @staticmethod
    def where(kept: np.ndarray) -> "Subset":
        """The features whose entry is true, or not 0."""
        return Subset(np.flatnonzero(kept).astype(np.int32), len(kept))

    def gaps(self) -> np.ndarray:
        """The ids as differences, which compress."""
        return archive.narrowest(np.diff(self.ids, prepend=0))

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
        from fastlr.kernels import csr

        lookup = np.zeros(-(-self.n_features // 32), np.uint64)
        csr.fill_lookup(read_only(self.ids.astype(np.int32, copy=False)), lookup)
        return lookup

    def select(self, batch: Batch) -> Batch:
        """These features of `batch`, renumbered from 0."""
        assert batch.n_features <= self.n_features
        return Batch.of(batch, self.select_rows(batch.arrays), len(self))

    def select_rows(self, rows: Rows) -> Rows:
        if self.n_features > LONGEST_LOOKUP:
            present, inverse = np.unique(rows.indices, return_inverse=True)
            here = np.flatnonzero(np.isin(present, self.ids))
            places = np.searchsorted(self.ids, present[here])
            found = Subset(here, len(present))._looked_up(
                rows._replace(indices=inverse.astype(np.int32))
            )
            return found._replace(indices=places.astype(np.int32)[found.indices])
        return self._looked_up(rows)

    def _looked_up(self, rows: Rows) -> Rows:
        from fastlr.kernels import csr

        room = len(rows.indices) + 1
        indptr, indices = np.empty(len(rows.indptr), np.int64), np.empty(room, np.int32)
        values = np.empty(room, rows.values.dtype)
        csr.select_features(rows.as_input(), self.lookup, Rows(indptr, indices, values))
        kept = indptr[-1]
        return Rows(indptr, indices[:kept], values[:kept])


def _add_rows(rows: Rows, counts: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
    """Add to `counts` how many of the wanted rows have each feature."""
    from fastlr.kernels import csr

    wanted = np.ones(len(rows.indptr) - 1, bool) if wanted is None else wanted
    csr.count_features(rows.as_input(), wanted, counts)
    return counts


def _distinct(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(batch.indices, return_counts=True)


class Census:
    """Finds the features that enough rows have, and one such row for each."""

    def __init__(self, least_rows: np.ndarray) -> None:
        self._left, self._rows = least_rows, 0
        self._found = [(np.zeros(0, np.int32), np.zeros(0, np.int64))]

    def add(self, batch: Batch) -> Batch:
        from fastlr.kernels import csr

        found = np.empty((batch.nonzeros, 2), np.int32)  # pages that stay untouched cost nothing
        features, rows = found[: csr.count_down(batch.rows, self._left, found)].T
        self._found.append((features.copy(), rows + np.int64(self._rows)))
        self._rows += len(batch)
        return batch

    def add_all(self, data: Dataset[Batch]) -> None:
        if isinstance(data, LocalDataset):
            for batch in data.each(lambda batch: batch):
                self.add(batch)
            return
        for features, counts in data.each(_distinct):  # no row leaves a worker, so none is noted
            left = self._left[features]
            found = features[(left > 0) & (left <= counts)]
            self._left[features] = np.maximum(left - counts, 0)
            self._found.append((found.astype(np.int32), np.zeros(len(found), np.int64)))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted features, and the number of a row for each."""
        features, rows = map(np.concatenate, zip(*self._found, strict=True))
        both = np.sort(features.astype(np.int64) << _ROW_BITS | rows)
        return (both >> _ROW_BITS).astype(np.int32), both & (1 << _ROW_BITS) - 1


def count_all(
    data: Dataset[Any], count: Count, census: Census, notes: Counter[str]
) -> Dataset[Batch]:
    """Turn each part into a batch and keep it, with the census taken in the same pass."""
    if not isinstance(data, LocalDataset):
        pairs: Dataset[Any] = data.store(count)
        for noted in pairs.each(operator.itemgetter(1)):
            notes.update(noted)
        census.add_all(counts := pairs.store(operator.itemgetter(0)))
        return counts

    def batches() -> Iterator[Batch]:
        for batch, noted in data.each(count):
            notes.update(noted)
            yield census.add(batch)

    return gather(batches(), data.memory, data.threads, data.size()[0])


def _by_side(batch: Batch, label: int | None, held_out: RowFilter | None) -> list[Any]:
    def of(rows: np.ndarray) -> np.ndarray:
        return _add_rows(batch.arrays, np.zeros(batch.n_features, np.int32), rows)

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
        """The frequencies of a range of features. All ranges share one pass over the rows."""
        return replace(self, _features=slice(start, stop))

    def _totals(self, label: int | None) -> list[Any]:
        if label not in self._latest:
            self._latest.clear()
            self._latest[label] = self.counts.total(_by_side, label, self.held_out)
        return self._latest[label]

    def overall(self) -> tuple[np.ndarray, int]:
        """How many rows have each feature, and how many rows there are."""
        frequencies, rows = self._totals(None)
        return frequencies[self._features], rows

    def of_class(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """How many rows of this class have each feature, and how many other rows."""
        inside, outside = self._totals(label)
        return inside[self._features], outside[self._features]


def _occurring(batch: Batch) -> np.ndarray:
    if batch.n_features > min(_LONGEST_TALLY, 16 * batch.nonzeros):
        return np.unique(batch.indices)
    return np.flatnonzero(_add_rows(batch.arrays, np.zeros(batch.n_features, np.int32)))


def occurring(data: Dataset[Batch], n_features: int, more: np.ndarray | None) -> np.ndarray:
    """The features that some row has, and any `more`, sorted."""
    found = itertools.chain(data.each(_occurring), [] if more is None else [more])
    if n_features > _LONGEST_TALLY:
        return functools.reduce(np.union1d, found)
    seen = np.zeros(n_features, bool)
    for ids in found:
        seen[ids] = True
    return np.flatnonzero(seen)


def feature_sizes(batch: Batch) -> tuple[np.ndarray]:
    """The weighted sum of each feature's absolute values."""
    from fastlr.kernels import csr

    sizes = np.zeros(batch.n_features)
    csr.add_feature_sizes(batch.rows, batch.row_weights, sizes)
    return (sizes,)
