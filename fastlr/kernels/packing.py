"""Packing each nonzero into four bytes. `spec.arrays` has the layout."""

import numpy as np

from fastlr.kernels.simd import (
    WIDTH,
    feature_at,
    lane_sum,
    like,
    load_run,
    value_at,
)
from fastlr.runtime.jit import kernel
from fastlr.spec.arrays import PACKED_BIAS, PACKED_MAGNITUDE, PACKED_SHIFT, Rows

_SIGN = np.int32(-(1 << 31))
_HALF_STEP = (PACKED_MAGNITUDE & -PACKED_MAGNITUDE) // 2


@kernel
def pack(rows: Rows, codes: np.ndarray, values: np.ndarray, norms: np.ndarray) -> None:
    """Fill `codes` from rows of float32, `values` with the rounded values, and `norms` with their
    ‖xᵢ‖². `values` may be those of `rows`."""
    for k in range(len(codes)):
        bits = np.float32(rows.values[k]).view(np.int32)
        size = np.int32((bits & ~_SIGN) + (_HALF_STEP - PACKED_BIAS))
        size = np.int32(min(max(size, np.int32(0)), np.int32(PACKED_MAGNITUDE)) & PACKED_MAGNITUDE)
        codes[k] = bits & _SIGN | size << PACKED_SHIFT | rows.indices[k]
    for k in range(len(codes)):
        values[k] = value_at(codes, k)
    for i in range(len(norms)):
        total, stop = load_run(norms, 0, 0, 0.0), rows.indptr[i + 1]
        for k in range(rows.indptr[i], stop, WIDTH):
            x = like(total, load_run(values, k, stop, 0.0))
            total += x * x
        norms[i] = lane_sum(total)


@kernel
def unpack(rows: Rows, indices: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(indices)):
        indices[k], values[k] = feature_at(rows.indices, rows.values, k), value_at(rows.values, k)
