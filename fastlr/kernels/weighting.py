"""From counts to weighted rows."""

import math

import numpy as np

from fastlr.kernels.jit import kernel
from fastlr.kernels.rows import Rows

COUNT, PRESENCE, LOGARITHM = range(3)

_ONE_PLUS_LOG = 1 + np.log(np.arange(64).clip(1))


@kernel
def weigh(rows: Rows, frequency: int, factors: np.ndarray, split: int, out: np.ndarray) -> None:
    """out = f(count) · factor. If `split` is not negative, rows get length 1, shared equally
    between the columns below it (words) and the rest (characters), so that the many character
    n-grams do not drown the few words. A row lists its words first."""
    for i in range(len(rows.indptr) - 1):
        start, stop = rows.indptr[i], rows.indptr[i + 1]
        words, word_square, character_square = start, 0.0, 0.0
        for k in range(np.uint64(start), np.uint64(stop)):
            j, x = rows.indices[k], np.float64(rows.values[k])
            if frequency == PRESENCE:
                x = 1.0
            elif frequency == LOGARITHM:
                x = _ONE_PLUS_LOG[np.uint64(x)] if x < len(_ONE_PLUS_LOG) else 1 + math.log(x)
            if len(factors):
                x *= factors[j]
            out[k] = x
            if np.int64(j) < split:
                words += 1
                word_square += x * x
            else:
                character_square += x * x
        if split >= 0:
            kinds = (word_square > 0) + (character_square > 0)
            for first, last, square in (start, words, word_square), (words, stop, character_square):
                scale = np.float32(1 / math.sqrt(square * kinds) if square > 0 else 0)
                for k in range(np.uint64(first), np.uint64(last)):
                    out[k] *= scale
