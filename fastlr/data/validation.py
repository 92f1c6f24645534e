"""From a caller's matrix to a `Batch` that kernels can trust, and back.

SciPy checks neither indices nor `indptr`, its conversions crash on bad ones, and several of its
methods sort a matrix in place. So nothing here calls into SciPy with the caller's arrays before
they are checked, and nothing writes to them.
"""

from typing import Any

import numpy as np

from fastlr.data import csr_kernel
from fastlr.data.packing import row_norms
from fastlr.errors import InputError
from fastlr.kernels.arrays import Rows, read_only
from fastlr.parts.batch import NORMS, Batch, check_row
from fastlr.runtime import sparse as sp
from fastlr.settings import limits

# Sorting a copy this small is free, and gives the very bits that the clean matrix gives.
_ALWAYS_SORTED = 1 << 16


def _floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        raise InputError("Complex data not supported")
    return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def _checked_indptr(X: Any, runs: int, noun: str) -> np.ndarray:
    indptr = np.ascontiguousarray(X.indptr, np.int64)
    if indptr.shape != (runs + 1,) or indptr[0] != 0:
        raise InputError(f"indptr must start at 0 for {noun} 0 and have {runs + 1} entries")
    bad = (indptr[1:] < indptr[:-1]) | (indptr[1:] > min(len(X.indices), len(X.data)))
    if bad.any():
        raise InputError(f"indptr falls or passes the end of the data in {noun} {bad.argmax()}")
    return indptr


def _run_of(indptr: np.ndarray, entry: Any) -> int:
    return int(np.searchsorted(indptr, entry, side="right")) - 1


def _check_indices(indptr: np.ndarray, indices: np.ndarray, size: int, noun: str) -> None:
    bad = (indices[: indptr[-1]] < 0) | (indices[: indptr[-1]] >= size)
    if bad.any():
        entry = bad.argmax()
        other = "column" if noun == "row" else "row"
        raise InputError(
            f"{noun} {_run_of(indptr, entry)} has the {other} index {indices[entry]}, "
            f"outside 0 to {size - 1}"
        )


def _sparse_as_csr(X: Any) -> Any:
    rows, columns = X.shape
    if X.format == "csr":
        return X
    if X.format == "csc":
        _check_indices(_checked_indptr(X, columns, "column"), X.indices, rows, "column")
    elif X.format == "bsr":
        down, across = X.blocksize
        _check_indices(_checked_indptr(X, rows // down, "row"), X.indices, columns // across, "row")
    elif X.format == "coo":
        bad = (X.row < 0) | (X.row >= rows) | (X.col < 0) | (X.col >= columns)
        if bad.any():
            row, column = X.row[bad.argmax()], X.col[bad.argmax()]
            raise InputError(f"row {row}, column {column} is outside the shape {X.shape}")
        # Converting sums duplicates, which must not saturate as bool or wrap as small integers.
        X = sp.coo_array((_floats(X.data), (X.row, X.col)), shape=X.shape)
    return X.tocsr()


def _dense_as_batch(X: np.ndarray) -> Batch:
    values = _floats(X)
    rows, n_features = values.shape
    nonzeros = np.count_nonzero(values != 0)
    if nonzeros == values.size:
        indptr = np.arange(rows + 1, dtype=np.int64) * n_features
        indices = np.tile(np.arange(n_features, dtype=np.int32), rows)
        return Batch(indptr=indptr, indices=indices, values=values.ravel(), n_features=n_features)
    indptr, indices = np.empty(rows + 1, np.int64), np.empty(nonzeros + 1, np.int32)
    kept = np.empty(nonzeros + 1, values.dtype)
    csr_kernel.drop_zeros(read_only(values), Rows(indptr, indices, kept))
    return Batch(indptr=indptr, indices=indices[:-1], values=kept[:-1], n_features=n_features)


def from_csr(X: Any) -> Batch:
    indptr = _checked_indptr(X, X.shape[0], "row")
    kind = np.int32 if X.indices.dtype == np.int32 else np.int64
    indices = np.ascontiguousarray(X.indices[: indptr[-1]], kind)
    values = _floats(X.data[: indptr[-1]])
    return Batch(indptr=indptr, indices=indices, values=values, n_features=int(X.shape[1]))


def to_csr(batch: Batch) -> Any:
    """Return the batch as a SciPy matrix that shares its arrays."""
    small = max(batch.nonzeros, batch.n_features) <= np.iinfo(np.int32).max
    kind = np.int32 if small else np.int64
    arrays = batch.values, batch.indices.astype(kind, copy=False), batch.indptr.astype(kind)
    return sp.csr_matrix(arrays, shape=(len(batch), batch.n_features))


def _inspect(batch: Batch, threads: int, *, find_duplicates: bool) -> tuple[np.ndarray, int]:
    """Return the norms, and one of the verdicts of `data.csr_kernel`."""
    chunks = batch.chunks(threads)
    tasks = range(len(chunks) - 1)
    seen = np.empty((len(tasks), batch.n_features if find_duplicates else 0), np.uint16)
    norms, verdicts = np.empty(len(batch)), np.empty(len(tasks), np.int64)
    arguments = batch.rows, chunks, batch.n_features, seen, norms, verdicts
    csr_kernel.inspect.run(tasks, *arguments, threads=threads, work=batch.nonzeros)
    return norms, csr_kernel.BAD_INDEX if csr_kernel.BAD_INDEX in verdicts else int(verdicts.max())


def _check_values(batch: Batch) -> None:
    finite = np.isfinite(row_norms(batch))
    if not finite.all():
        row = int(finite.argmin())
        check_row(batch.values[batch.indptr[row] : batch.indptr[row + 1]], row)


def validated(X: Any, threads: int, *, training: bool) -> Batch:
    """Check a 2-D NumPy array or SciPy sparse matrix, and return a batch. It copies only if it
    must."""
    if X.shape[1] > limits.LARGEST_INDEX + 1 or X.shape[0] > limits.MOST_ROWS_IN_MEMORY:
        raise InputError(f"the shape {X.shape} is past the limit of {limits.LARGEST_INDEX + 1:,}")
    batch = from_csr(_sparse_as_csr(X)) if sp.issparse(X) else _dense_as_batch(X)
    large = batch.nonzeros > max(_ALWAYS_SORTED, batch.n_features)
    norms, verdict = _inspect(batch, threads, find_duplicates=training and large)
    batch.remember(NORMS, None, lambda: norms)
    if verdict == csr_kernel.BAD_INDEX:
        _check_indices(batch.indptr, batch.indices, batch.n_features, "row")
    if verdict != csr_kernel.FINE and training:
        canonical = to_csr(batch).copy()
        canonical.sum_duplicates()
        batch = from_csr(canonical)
    _check_values(batch)
    return batch
