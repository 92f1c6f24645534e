"""Running kernels on several cores, safely under Python threads and fork.

Work is always cut into tasks by the shape of the data, never by the number of threads, and
partial results are added in task order. That is why the thread count changes no bit.
"""

import os
import threading
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastlr.runtime.jit import Function

# Below this many nonzeros, waking threads (and compiling the prange wrapper) costs more than it
# saves.
_SMALLEST_PARALLEL_WORK = 100_000

# Ctrl-C waits for the kernel, so one call gives a thread about this many nonzeros at most.
LONGEST_CALL = 60_000_000

# Numba's workqueue layer aborts when two threads enter prange, and GNU OpenMP kills a forked
# child that does. Whoever cannot take this lock runs serially; a child never can.
_prange_lock = threading.Lock()
_FORKED_WITHOUT_EXEC = 0x40


def _forbid_prange() -> None:
    _prange_lock.acquire(blocking=False)


def _inherited_threads() -> bool:
    """Whether this process was forked, before fastlr was imported, from one where other Numba code
    had started its threads. Linux marks a child that has not called exec."""
    try:
        numba.threading_layer()
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (ValueError, OSError):
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


if _inherited_threads():
    _forbid_prange()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forbid_prange)


def thread_count(n_jobs: int | None) -> int:
    """Threads to use, with scikit-learn's reading of a negative `n_jobs`."""
    cores: int = numba.config.NUMBA_NUM_THREADS
    if n_jobs is None:
        return cores
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


@intrinsic
def address_of(typing: Any, value: Any) -> Any:
    """A pointer to a copy of `value`, which must hold no bool: prange takes no nested tuple."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, values[0])

    return types.CPointer(value)(value), emit


class Tasks:
    """A kernel `task(index, *arguments)` and its wrapper `spread(indices, arguments)`."""

    def __init__(self, task: Function, spread: Function) -> None:
        self._task = task
        self._spread = spread

    def run(self, indices: range | np.ndarray, *arguments: Any, threads: int, work: int) -> None:
        """Run the task for each index. `work` is about how many nonzeros they visit in all."""
        threads = min(threads, len(indices), numba.config.NUMBA_NUM_THREADS)
        if threads > 1 and work >= _SMALLEST_PARALLEL_WORK and _prange_lock.acquire(blocking=False):
            try:
                self._run_parallel(np.array(indices, np.int64), arguments, threads, work)
            finally:
                _prange_lock.release()
        else:
            for index in indices:
                self._task(int(index), *arguments)

    def _run_parallel(self, todo: np.ndarray, arguments: Any, threads: int, work: int) -> None:
        at_once = threads * max(1, LONGEST_CALL * len(todo) // work)
        previous = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            for first in range(0, len(todo), at_once):
                self._spread(todo[first : first + at_once], arguments)
        finally:
            numba.set_num_threads(previous)
