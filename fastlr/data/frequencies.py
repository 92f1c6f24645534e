"""Document frequencies, and other sums over the rows for each feature."""

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset
from fastlr.data.subset import LONGEST_LOOKUP
from fastlr.kernels import csr
from fastlr.parts.batch import Batch


def row_counts(
    batch: Batch, wanted: np.ndarray | None = None, onto: np.ndarray | None = None
) -> np.ndarray:
    """How many of the wanted rows have each feature, added `onto` those of other batches."""
    counts = np.zeros(batch.n_features, np.int32) if onto is None else onto
    csr.count_features(batch.rows, np.ones(len(batch), bool) if wanted is None else wanted, counts)
    return counts


def _sparse_row_counts(batch: Batch) -> tuple[np.ndarray, np.ndarray, int]:
    ids, counts = np.unique(batch.indices, return_counts=True)
    return ids, counts.astype(np.int32), len(batch)


def total_row_counts(data: Dataset[Batch], n_features: int) -> tuple[np.ndarray, int]:
    """How many rows have each feature, and how many there are. Workers send only what they have."""
    counts, rows = np.zeros(n_features, np.int32), 0
    if isinstance(data, LocalDataset):
        for _, part in data.parts():
            row_counts(part, onto=counts)
            rows += len(part)
    else:
        for ids, found, more in data.each(_sparse_row_counts):
            counts[ids] += found
            rows += more
    return counts, rows


def occurring(batch: Batch) -> np.ndarray:
    if batch.n_features > min(LONGEST_LOOKUP, 16 * batch.nonzeros):
        return np.unique(batch.indices)
    return np.flatnonzero(row_counts(batch))


def feature_sizes(batch: Batch) -> tuple[np.ndarray]:
    """The weighted sum of each feature's absolute values."""
    sizes = np.zeros(batch.n_features)
    csr.add_feature_sizes(batch.rows, batch.row_weights, sizes)
    return (sizes,)
