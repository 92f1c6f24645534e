"""From counts to weighted rows."""

import math

import numpy as np

from fastlr.kernels.csr import later_feature
from fastlr.kernels.simd.access import prefetch
from fastlr.runtime.jit import helper
from fastlr.runtime.tasks import Tasks
from fastlr.spec.arrays import Rows

COUNT, PRESENCE, LOGARITHM = range(3)
FREQUENCIES = {"count": COUNT, "binary": PRESENCE, "tfidf": LOGARITHM, "nb": PRESENCE}

_ONE_PLUS_LOG = 1 + np.log(np.arange(64).clip(1))


@helper
def _scale(values: np.ndarray, factor: float) -> None:
    for k in range(len(values)):
        values[k] *= np.float32(factor)


@Tasks
def weigh(
    chunk: int,
    rows: Rows,
    chunks: np.ndarray,
    frequency: int,
    factors: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """out = f(count) · factor. If there are `ends`, each row gets length 1, shared equally among
    the ranges of features that they end. A row lists its features range by range."""
    for i in range(chunks[chunk], chunks[chunk + 1]):
        start = k = rows.indptr[i]
        stop, filled = rows.indptr[i + 1], 0
        for kind in range(max(len(ends), 1)):
            first, square = k, 0.0
            while k < stop and (kind + 1 >= len(ends) or rows.indices[np.uint64(k)] < ends[kind]):
                x = np.float64(rows.values[np.uint64(k)])
                if frequency == PRESENCE:
                    x = 1.0
                elif frequency == LOGARITHM:
                    x = _ONE_PLUS_LOG[np.uint64(x)] if x < len(_ONE_PLUS_LOG) else 1 + math.log(x)
                if len(factors):
                    prefetch(factors, later_feature(rows, np.uint64(k)))
                    x *= factors[rows.indices[np.uint64(k)]]
                out[np.uint64(k)] = x
                square += x * x
                k += 1
            if len(ends) and square > 0:
                _scale(out[first:k], 1 / math.sqrt(square))
                filled += 1
        if filled > 1:
            _scale(out[start:stop], 1 / math.sqrt(filled))
