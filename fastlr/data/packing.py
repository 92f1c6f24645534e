"""Rows in four bytes a nonzero, and the lengths of rows. The solvers read packed rows as they are;
all else that looks at features unpacks them.

Kernels are imported on first use, so that a model can be described without Numba.
"""

from dataclasses import replace

import numpy as np

from fastlr.parts.batch import NORMS, Batch


def packed(batch: Batch) -> Batch:
    """Return the rows packed. This rounds the values of `batch` too, in place."""
    from fastlr.kernels import packing

    codes, norms = np.empty(len(batch.indices), np.int32), np.empty(len(batch))
    packing.pack(batch.rows, codes, batch.values, norms)
    return replace(batch, indices=codes, values=codes).with_norms(norms)


def unpacked(batch: Batch) -> Batch:
    if not batch.is_packed:
        return batch
    from fastlr.kernels import packing

    indices, values = np.empty_like(batch.indices), np.empty(len(batch.indices), np.float32)
    packing.unpack(batch.rows, indices, values)
    return replace(batch, indices=indices, values=values)


def row_norms(batch: Batch, threads: int = 1) -> np.ndarray:
    """Return ‖xᵢ‖² for each row."""

    def measured() -> np.ndarray:
        from fastlr.kernels import csr

        rows, chunks, norms = unpacked(batch).rows, batch.chunks(threads), np.empty(len(batch))
        tasks = range(len(chunks) - 1)
        csr.measure.run(tasks, rows, chunks, norms, threads=threads, work=batch.nonzeros)
        return norms

    return batch.remember(NORMS, None, measured)
