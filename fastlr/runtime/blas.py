"""Products of dense matrices by BLAS, on our threads.

Its own would spin beside the kernels afterwards, and take no notice of `n_jobs`.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlr.runtime.threads import in_threads

_VALUES_A_TASK = 1 << 20
_limiting = threading.Lock()


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The setting is the process's, so of callers that overlap only the first may restore it."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_libraries().limit(limits=1))
        yield


def product(left: np.ndarray, right: np.ndarray, threads: int) -> np.ndarray:
    """left·right as float64, computed in the wider of their types."""
    out = np.empty((len(left), right.shape[1]))
    right = right.astype(np.result_type(left, right), copy=False)
    step = max(256, _VALUES_A_TASK // left.shape[1])

    def multiply(start: int) -> None:
        with np.errstate(all="ignore"):
            out[start : start + step] = left[start : start + step] @ right

    starts = range(0, len(left), step)
    with _one_thread():
        list(in_threads(multiply, starts, min(threads, len(starts))))
    return out
