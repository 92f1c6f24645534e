"""Working on a subset of the features, so that cost follows those that occur."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastlr.parts.batch import Batch
from fastlr.runtime import archive
from fastlr.spec.arrays import Rows

LONGEST_LOOKUP = 1 << 24  # features; past this, a table over them all outweighs a few rows


@dataclass(frozen=True)
class Subset:
    """Sorted `ids` out of `n_features`."""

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
        """For each 32 features, a bit for those that are kept, and above them how many came before.
        That fits a cache, which a number for each feature would not."""
        bits = np.zeros(-(-self.n_features // 32) * 32, bool)
        bits[self.ids] = True
        words = np.packbits(bits, bitorder="little").view("<u4").astype(np.uint64)
        counts = np.bitwise_count(words).astype(np.uint64)
        return words | (counts.cumsum() - counts) << np.uint64(32)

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
