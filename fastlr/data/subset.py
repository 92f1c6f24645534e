"""Working on a subset of the columns, so that cost follows the features that occur."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastlr.kernels import csr
from fastlr.kernels.rows import Rows
from fastlr.parts.batch import Batch

_WIDEST_TABLE = 1 << 24


@dataclass(frozen=True)
class Columns:
    """Sorted `ids` out of `width` columns."""

    ids: np.ndarray
    width: int

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, int]]:
        return Columns, (self.ids, self.width)

    @cached_property
    def places(self) -> np.ndarray:
        places = np.zeros(self.width, np.int32)
        places[self.ids] = np.arange(1, len(self) + 1, dtype=np.int32)
        return places

    def select(self, batch: Batch) -> Batch:
        """These columns of `batch`, renumbered from 0. The batch is at most `width` wide."""
        assert batch.width <= self.width
        if self.width <= _WIDEST_TABLE:
            rows, places = batch.rows, self.places
        else:
            present, inverse = np.unique(batch.indices, return_inverse=True)
            rows = replace(batch, indices=inverse.astype(np.int32)).rows
            found = np.searchsorted(self.ids, present) + 1
            places = np.where(np.isin(present, self.ids), found, 0).astype(np.int32)
        room = batch.nonzeros + 1
        indptr, indices = np.empty_like(batch.indptr), np.empty(room, np.int32)
        values = np.empty(room, batch.values.dtype)
        csr.select_columns(rows, places, Rows(indptr, indices, values))
        kept = indptr[-1]
        return replace(
            batch, indptr=indptr, indices=indices[:kept], values=values[:kept], width=len(self)
        )


def row_counts(batch: Batch, wanted: np.ndarray | None = None) -> np.ndarray:
    """How many of the wanted rows have each column."""
    counts = np.zeros(batch.width, np.int32)
    csr.count_columns(batch.rows, np.ones(len(batch), bool) if wanted is None else wanted, counts)
    return counts


def occurring(batch: Batch) -> np.ndarray:
    if batch.width > min(_WIDEST_TABLE, 16 * batch.nonzeros):
        return np.unique(batch.indices)
    return np.flatnonzero(row_counts(batch))


def column_sizes(batch: Batch) -> tuple[np.ndarray]:
    """The weighted sum of each column's absolute values."""
    sizes = np.zeros(batch.width)
    csr.add_column_sizes(batch.rows, batch.row_weights, sizes)
    return (sizes,)
