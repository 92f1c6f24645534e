"""Rows in four bytes a nonzero, and the lengths of rows. The solvers read packed rows as they are;
all else that looks at features unpacks them.

Kernels are imported on first use, so that a model can be described without Numba.
"""

from dataclasses import replace

import numpy as np

from fastlr.kernels.arrays import Rows
from fastlr.parts.batch import NORMS, Batch


def packed_rows(rows: Rows) -> Rows:
    """Return the rows packed, which rounds their values."""
    if rows.is_packed:
        return rows
    from fastlr.data import csr_kernel

    csr_kernel.pack(rows.as_input(), codes := np.empty(len(rows.indices), np.int32))
    return Rows(rows.indptr, codes, codes)


def unpacked(batch: Batch) -> Batch:
    if not batch.is_packed:
        return batch
    from fastlr.data import csr_kernel

    indices, values = np.empty_like(batch.indices), np.empty(len(batch.indices), np.float32)
    csr_kernel.unpack(batch.rows, indices, values)
    return replace(batch, indices=indices, values=values)


def row_norms(batch: Batch, threads: int = 1) -> np.ndarray:
    """Return ‖xᵢ‖² for each row."""

    def measured() -> np.ndarray:
        from fastlr.data import csr_kernel

        rows, chunks, norms = batch.arrays, batch.chunks(threads), np.empty(len(batch))
        if batch.is_packed:
            rows = rows._replace(values=np.empty(len(rows.values), np.float32))
            csr_kernel.unpack(batch.rows, np.empty(0, np.int32), rows.values)
        tasks, work = range(len(chunks) - 1), batch.nonzeros
        csr_kernel.measure.run(tasks, rows.as_input(), chunks, norms, threads=threads, work=work)
        return norms

    return batch.remember(NORMS, None, measured)
