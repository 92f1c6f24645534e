"""Running kernels on several cores, safely under Python threads and fork.

Work is always cut into tasks by the shape of the data, never by the number of threads, and
partial results are added in task order. That is why the thread count changes no bit.
"""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import numba
import numpy as np

from fastlr.runtime.jit import Function
from fastlr.runtime.sharing import launcher, spread_address

# Below this many nonzeros, waking threads (and compiling the prange) costs more than it
# saves.
_SMALLEST_PARALLEL_WORK = 100_000

# Ctrl-C waits for the kernel, so one call gives a thread about this many nonzeros at most.
LONGEST_CALL = 60_000_000

# Numba's workqueue layer aborts when two threads enter prange, and GNU OpenMP kills a forked
# child that does. Whoever cannot take this lock runs serially; a child never can.
_prange_lock = threading.Lock()
_FORKED_WITHOUT_EXEC = 0x40

# A thread with no task sleeps, after a look for the next that is about as long as a wake-up.
_WAITING = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "10000"}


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


@functools.cache
def _start_threads() -> int:
    """Returns `spread_address()`.

    OpenMP's threads would spin for milliseconds after each call, on cores that others need. It
    reads its settings once, on loading, so they are set for no longer, and a user's own stand."""
    ours = {} if _WAITING.keys() & os.environ.keys() else _WAITING
    os.environ.update(ours)
    try:
        return spread_address()
    finally:
        for name in ours:
            del os.environ[name]


def thread_count(n_jobs: int | None) -> int:
    """Threads to use, with scikit-learn's reading of a negative `n_jobs`."""
    cores: int = numba.config.NUMBA_NUM_THREADS
    if n_jobs is None:
        return cores
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


class Tasks:
    """Decorates a kernel `task(index, *arguments)`, to be run for many indices."""

    def __init__(self, task: Function) -> None:
        self._launch = launcher(task)

    def run(self, indices: range | np.ndarray, *arguments: Any, threads: int, work: int) -> None:
        """Run the task for each index. `work` is about how many nonzeros they visit in all."""
        todo = np.array(indices, np.int64)
        threads = int(min(threads, len(todo), numba.config.NUMBA_NUM_THREADS))
        if threads > 1 and work >= _SMALLEST_PARALLEL_WORK and _prange_lock.acquire(blocking=False):
            try:
                self._run_parallel(todo, arguments, threads, work)
            finally:
                _prange_lock.release()
        else:
            self._run(todo, arguments, 1, work)

    def _run_parallel(self, todo: np.ndarray, arguments: Any, threads: int, work: int) -> None:
        spread, previous = _start_threads(), numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            self._run(todo, arguments, threads, work, spread)
        finally:
            numba.set_num_threads(previous)

    def _run(
        self, todo: np.ndarray, arguments: Any, threads: int, work: int, spread: int = 0
    ) -> None:
        at_once = threads * max(1, LONGEST_CALL * len(todo) // max(work, 1))
        for first in range(0, len(todo), at_once):
            self._launch(todo[first : first + at_once], threads, spread, arguments)
