"""Packing each nonzero into four bytes. `spec.arrays` has the layout."""

import numpy as np

from fastlr.kernels.simd import feature_at, value_at
from fastlr.runtime.jit import kernel
from fastlr.spec.arrays import PACKED_BIAS, PACKED_MAGNITUDE, PACKED_SHIFT, Rows

_SIGN = np.int32(-(1 << 31))
_HALF_STEP = (PACKED_MAGNITUDE & -PACKED_MAGNITUDE) // 2


@kernel
def pack(rows: Rows, codes: np.ndarray) -> None:
    """Fill `codes` from rows of float32."""
    for k in range(len(codes)):
        bits = np.float32(rows.values[k]).view(np.int32)
        size = np.int32((bits & ~_SIGN) + (_HALF_STEP - PACKED_BIAS))
        size = np.int32(min(max(size, np.int32(0)), np.int32(PACKED_MAGNITUDE)) & PACKED_MAGNITUDE)
        codes[k] = bits & _SIGN | size << PACKED_SHIFT | rows.indices[k]


@kernel
def unpack(rows: Rows, indices: np.ndarray, values: np.ndarray) -> None:
    """Fill `values`, and `indices` unless that is empty."""
    for k in range(len(values)):
        values[k] = value_at(rows.values, k)
    for k in range(len(indices)):
        indices[k] = feature_at(rows.indices, rows.values, k)
