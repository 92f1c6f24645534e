"""A table of weights, dense or sparse, and the scores that it gives to rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlr.data.subset import Columns
from fastlr.kernels import scoring
from fastlr.parts.batch import Batch, read_only

_NOTHING = read_only(np.zeros(0, np.int32))
_LARGEST_DENSE_COEF = 2 << 30


@dataclass(frozen=True)
class Weights:
    table: Any  # (features, outputs): a C-ordered array or a CSR array
    intercept: np.ndarray
    columns: Columns | None = None  # the input column of each row of the table, if not all have one

    @staticmethod
    def from_coef(coef: Any, intercept: np.ndarray) -> "Weights":
        """From scikit-learn's layout, (outputs, features)."""
        if not sp.issparse(coef):
            return Weights(np.ascontiguousarray(coef.T), intercept)
        entries = sp.coo_array(coef)
        ids, rows = np.unique(entries.col, return_inverse=True)
        table = sp.csr_array((entries.data, (rows, entries.row)), shape=(len(ids), coef.shape[0]))
        return Weights(table, intercept, Columns(ids.astype(np.int32), coef.shape[1]))

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "intercept": self.intercept, "columns": self.columns}

    @property
    def width(self) -> int:
        return int(self.table.shape[0]) if self.columns is None else self.columns.width

    @property
    def outputs(self) -> int:
        return len(self.intercept)

    @property
    def nonzeros(self) -> int:
        return int(self.table.nnz if sp.issparse(self.table) else np.count_nonzero(self.table))

    @property
    def input_columns(self) -> np.ndarray:
        return np.arange(self.width) if self.columns is None else self.columns.ids

    def used_columns(self) -> np.ndarray:
        rows = np.diff(self.table.indptr) if sp.issparse(self.table) else self.table.any(axis=1)
        used = np.flatnonzero(rows)
        return used if self.columns is None else self.columns.ids[used]

    def dense_rows(self, rows: np.ndarray) -> np.ndarray:
        table = self.table[rows]
        return table.toarray() if sp.issparse(table) else table

    def classes(self, wanted: slice) -> tuple[np.ndarray, np.ndarray]:
        """The dense weights and the intercepts of some outputs."""
        table = self.table[:, wanted]
        return table.toarray() if sp.issparse(table) else table, self.intercept[wanted]

    def over(self, columns: Columns | None) -> "Weights":
        """The same model as a dense table with a row for each of `columns`, or for every column."""
        if columns is None and self.columns is None and not sp.issparse(self.table):
            return self
        ids = self.input_columns
        table = np.zeros(
            (self.width if columns is None else len(columns), self.outputs), self.dtype
        )
        if columns is None:
            table[ids] = self.classes(np.s_[:])[0]
        else:
            _, here, there = np.intersect1d(ids, columns.ids, True, return_indices=True)
            table[there] = self.dense_rows(here)
        return Weights(table, self.intercept, columns)

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def expanded(self) -> "Weights":
        """A row for every column, unless the table is sparse or would be huge."""
        huge = self.width * self.outputs * self.dtype.itemsize > _LARGEST_DENSE_COEF
        return self if huge or sp.issparse(self.table) else self.over(None)

    def coef(self) -> Any:
        """In scikit-learn's layout: a view if the table is dense and whole, else sparse."""
        if self.columns is None and not sp.issparse(self.table):
            return self.table.T
        entries = sp.coo_array(self.table)
        columns = entries.row if self.columns is None else self.columns.ids[entries.row]
        return sp.csr_matrix((entries.data, (entries.col, columns)), (self.outputs, self.width))

    @cached_property
    def _flat(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table = self.table
        if not sp.issparse(table):
            return _NOTHING, _NOTHING, read_only(table.reshape(-1))
        return read_only(table.indptr), read_only(table.indices), read_only(table.data)

    def apply(self, batch: Batch, link: int, threads: int = 1) -> np.ndarray:
        """(rows, outputs): the scores, through one of the links of `kernels.predict`."""
        assert batch.width <= self.width
        if self.columns is not None:
            batch = self.columns.select(batch)
        table = scoring.Table(*self._flat, self.intercept.astype(np.float64))
        out = np.empty((len(batch), self.outputs))
        chunks = batch.chunks(threads)
        work = batch.nonzeros + out.size
        arguments = batch.rows, chunks, table, link, out
        scoring.predict.run(range(len(chunks) - 1), *arguments, threads=threads, work=work)
        return out
