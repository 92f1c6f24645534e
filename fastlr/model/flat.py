"""A weight for each feature and output, in a dense or sparse table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlr.data.packing import unpacked
from fastlr.data.vocabulary import Subset
from fastlr.kernels.arrays import offsets
from fastlr.model.scorer import Scorer, Terms, largest
from fastlr.parts.batch import Batch, DenseRows, check_row
from fastlr.runtime import archive
from fastlr.runtime import sparse as sp
from fastlr.runtime.threads import blas_product

_FULL = 0.5
_WORTH_A_SUBSET, _WORTH_A_TABLE = 0.25, 0.5  # shares of the rows, and of the weights, that are used
_LARGEST_DENSE_COEF = 2 << 30


@dataclass(frozen=True)
class Flat(Scorer):
    kind = "flat"

    table: Any  # (features, outputs): a C-ordered array or a CSR array
    intercept: np.ndarray
    subset: Subset | None = None  # the feature of each row of the table, if not all have one

    @staticmethod
    def from_coef(coef: Any, intercept: np.ndarray) -> "Flat":
        """Return a scorer from weights in scikit-learn's layout, (outputs, features)."""
        if not sp.issparse(coef):
            return Flat(np.ascontiguousarray(coef.T), intercept)
        entries = sp.coo_array(coef)
        ids, rows = np.unique(entries.col, return_inverse=True)
        table = sp.csr_array((entries.data, (rows, entries.row)), shape=(len(ids), coef.shape[0]))
        return Flat(table, intercept, Subset(ids.astype(np.int32), coef.shape[1]))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Flat, (self.table, self.intercept, self.subset)  # for workers; without the views

    @property
    def n_features(self) -> int:
        return int(self.table.shape[0]) if self.subset is None else self.subset.n_features

    @property
    def outputs(self) -> int:
        return len(self.intercept)

    @property
    def nonzeros(self) -> int:
        return int(self.table.nnz if sp.issparse(self.table) else np.count_nonzero(self.table))

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    @property
    def bulky(self) -> tuple[str, ...]:
        """Full float32 weights. Zeros compress well, as do the last bytes of most float64."""
        is_full = self.dtype == np.float32 and self.nonzeros > _FULL * self.table.size
        return ("weights",) if is_full else ()

    @cached_property
    def _sparse_table(self) -> Any:
        from fastlr.model.scoring_kernel import WeightTable

        return WeightTable.sparse(self.table, self.intercept.astype(np.float64))

    def _selected(self, batch: Batch) -> Batch:
        assert batch.n_features <= self.n_features
        return batch if self.subset is None else self.subset.select(batch)

    def _features_of(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.subset is None else self.subset.ids[rows]

    def _dense_rows(self, rows: np.ndarray) -> np.ndarray:
        table = self.table[rows]
        return table.toarray() if sp.issparse(table) else table

    @property
    def takes_dense(self) -> bool:
        return self.subset is None and not sp.issparse(self.table)

    def _dense_scores(self, rows: DenseRows, threads: int) -> np.ndarray:
        scores = blas_product(rows.values, self.table, threads)
        if not np.isfinite(scores).all():
            for row in np.flatnonzero(~np.isfinite(scores).all(axis=1)):
                values = rows.values[row].astype(np.float64)
                check_row(values, rows.first_row + int(row))
                scores[row] = np.einsum("j,jk", values, self.table)  # float32 overflowed
        scores += self.intercept
        return scores

    def scores(self, batch: Batch | DenseRows, threads: int = 1) -> np.ndarray:
        if isinstance(batch, DenseRows):
            return self._dense_scores(batch, threads)
        from fastlr.model import scoring_kernel  # so that a model can be described without Numba

        batch = self._selected(batch)
        intercept = self.intercept.astype(np.float64)
        if sp.issparse(self.table):
            table = self._sparse_table.with_room(int(batch.indptr[-1]))._replace(
                intercept=intercept
            )
        else:
            table = scoring_kernel.WeightTable.dense(self.table, intercept)
        out = np.empty((len(batch), self.outputs))
        chunks = batch.chunks(threads)
        work = batch.nonzeros + out.size
        arguments = batch.rows, chunks, table, out
        scoring_kernel.score.run(range(len(chunks) - 1), *arguments, threads=threads, work=work)
        return out

    def contributions(self, row: Batch, output: int) -> tuple[Terms, float]:
        row = unpacked(self._selected(row))
        order = row.indices.argsort()
        used, values = row.indices[order], row.values[order].astype(np.float64)
        shares = values * self._dense_rows(used)[:, output]
        return Terms(self._features_of(used), shares), float(self.intercept[output])

    def strongest(self, count: int, sides: Sequence[tuple[int, int]]) -> list[Terms]:
        is_sparse = sp.issparse(self.table)
        table = self.table.tocsc() if is_sparse else self.table
        every_row, found = np.arange(table.shape[0]), []
        for output, sign in sides:
            entries = slice(*table.indptr[output : output + 2]) if is_sparse else slice(None)
            rows = table.indices[entries] if is_sparse else every_row
            values = sign * (table.data[entries] if is_sparse else table[:, output])
            best = largest(values, count)
            found.append(Terms(self._features_of(rows[best]), values[best]))
        return found

    def entries(self) -> Terms:
        is_sparse, rows = sp.issparse(table := self.table), np.arange(self.table.shape[0])
        rows = np.repeat(rows, np.diff(table.indptr) if is_sparse else self.outputs)
        return Terms(self._features_of(rows), table.data if is_sparse else table.ravel())

    def with_weights(self, values: np.ndarray, kept: Subset) -> Self:
        used = np.flatnonzero(values)
        outputs = self.table.indices[used] if sp.issparse(self.table) else used % self.outputs
        rows, subset = np.searchsorted(kept.ids, self.entries().features[used]), None
        if len(ids := np.unique(rows)) < len(kept) * _WORTH_A_SUBSET:
            rows, subset = np.searchsorted(ids, rows), Subset(ids.astype(np.int32), len(kept))
        shape = len(kept if subset is None else subset), self.outputs
        if len(used) >= shape[0] * shape[1] * _WORTH_A_TABLE or self.outputs == 1:
            table = np.zeros(shape, self.dtype)
            table[rows, outputs] = values[used]
        else:
            indptr = offsets(np.bincount(rows, minlength=shape[0])).astype(np.int32)
            table = sp.csr_array((values[used], outputs.astype(np.int32), indptr), shape)
        return replace(self, table=table, subset=subset)

    def stored(self) -> archive.Arrays:
        arrays = {"intercept": self.intercept}
        if sp.issparse(table := self.table):
            arrays["weight_counts"] = archive.narrowest(np.diff(table.indptr))
            arrays["weight_classes"] = archive.narrowest(table.indices)
        arrays["weights"] = table.data if sp.issparse(table) else table
        if self.subset is not None:
            arrays["columns"] = self.subset.gaps()
        return arrays

    @classmethod
    def restored(cls, arrays: archive.Arrays, n_features: int) -> Self:
        intercept, table = archive.floats(arrays, "intercept"), archive.floats(arrays, "weights")
        subset = Subset.from_gaps(arrays, "columns", n_features)
        shape = n_features if subset is None else len(subset), len(intercept)
        if "weight_counts" in arrays:
            indptr = offsets(archive.counts(arrays, "weight_counts"))
            classes = archive.counts(arrays, "weight_classes")
            sound = indptr[-1] == len(classes) == table.size and (classes < shape[1]).all()
            archive.check(sound, "weights")
            table = sp.csr_array((table, classes.astype(np.int32), indptr.astype(np.int32)), shape)
        archive.check(table.shape == shape and intercept.ndim == 1, "weights")
        return cls(table, intercept, subset)

    def expanded(self) -> "Flat":
        """Add a row for every feature, so that `coef_` is a view, unless it is sparse or huge."""
        huge = self.n_features * self.outputs * self.dtype.itemsize > _LARGEST_DENSE_COEF
        return self if huge or sp.issparse(self.table) else self.over(None)

    def used_features(self) -> np.ndarray:
        rows = np.diff(self.table.indptr) if sp.issparse(self.table) else self.table.any(axis=1)
        return self._features_of(np.flatnonzero(rows))

    def classes(self, wanted: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the dense weights and the intercepts of some outputs."""
        table = self.table[:, wanted]
        return table.toarray() if sp.issparse(table) else table, self.intercept[wanted]

    def over(self, subset: Subset | None) -> "Flat":
        """Return the same model as a dense table with a row for each of `subset`, or for every
        feature."""
        if subset is None and self.subset is None and not sp.issparse(self.table):
            return self
        ids = self._features_of(np.arange(self.table.shape[0]))
        rows = self.n_features if subset is None else len(subset)
        table = np.zeros((rows, self.outputs), self.dtype)
        if subset is None:
            table[ids] = self.classes(np.s_[:])[0]
        else:
            _, here, there = np.intersect1d(ids, subset.ids, True, return_indices=True)
            table[there] = self._dense_rows(here)
        return Flat(table, self.intercept, subset)

    def coef(self) -> Any:
        """Return the weights as (outputs, features): a view of a dense, whole table, or else
        sparse."""
        if self.subset is None and not sp.issparse(self.table):
            return self.table.T
        entries = sp.coo_array(self.table)
        places = entries.col, self._features_of(entries.row)
        return sp.csr_matrix((entries.data, places), (self.outputs, self.n_features))
