"""Forked workers, for jobs that are mostly Python. Threads would spend their time handing over the
GIL."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar, cast

from fastlr.errors import InputError

Result = TypeVar("Result")

CAN_FORK = sys.platform == "linux"  # the system libraries of macOS do not survive a fork
_PR_SET_PDEATHSIG = 1
_inherited: list[Callable[[], object]] = []  # in a worker, the calls, which thus need no pickling


def _start(calls: Sequence[Callable[[], object]], parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    _inherited[:] = calls


def _call(number: int) -> object:
    return _inherited[number]()


def in_processes(calls: Sequence[Callable[[], Result]], count: int) -> Iterator[Result]:
    """Yield the results of some short calls as they finish."""
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, fork, _start, (calls, os.getpid()))
    try:
        for future in as_completed([pool.submit(_call, k) for k in range(len(calls))]):
            yield cast(Result, future.result())
    except BrokenProcessPool as error:
        raise InputError("a worker was killed; the same command does what is left") from error
    finally:
        pool.shutdown(cancel_futures=True)
