"""Running kernels on several cores, safely under Python threads and fork.

Work is always cut into tasks by the shape of the data, never by the number of threads, and partial
results are added in task order. That is why the thread count changes no bit.

One `prange` serves all kernels, and each thread claims tasks until none is left. It calls a kernel
by its address: if it named the kernel, Numba would compile that again.
"""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import extending, prange
from numba.core import cgutils, types
from numba.core.base import BaseContext as Context
from numba.core.types import Type
from numba.core.typing import BaseContext as Typing
from numba.core.typing import Signature

from fastlr.runtime.jit import BARE, Function, Helper, Operands, Typed, helper, kernel, parallel
from fastlr.runtime.memory import cpu_quota

intrinsic: Any = extending.intrinsic  # its annotation counts the typing context as an argument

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


@intrinsic
def _pointer_to(typing: Typing, value: Type) -> Typed:
    """Return a pointer to a copy of `value` on the stack."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        slot = cgutils.alloca_once(builder, context.get_data_type(value))
        context.pack_value(builder, value, values[0], slot)
        return slot

    return types.CPointer(value)(value), emit


@intrinsic
def _claim(typing: Typing, counter: Type) -> Typed:
    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        return builder.atomic_rmw("add", values[0], cgutils.intp_t(1), "monotonic")

    return types.intp(counter), emit


@intrinsic
def _call(typing: Typing, address: Type, arguments: Type) -> Any:
    """Call Numba's function at `address` with a tuple of integers or addresses."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Operands) -> Value:
        kind = context.call_conv.get_function_type(types.none, arguments.types)
        function = builder.inttoptr(values[0], kind.as_pointer())
        unpacked = cgutils.unpack_tuple(builder, values[1])
        context.call_conv.call_function(builder, function, types.none, arguments.types, unpacked)

    return types.void(address, arguments), emit


@parallel
def _spread(threads: int, work: int, shared: int) -> None:
    for _ in prange(threads):
        _call(work, (shared,))


@functools.cache
def spread_address() -> int:
    """Return the address of the one `prange` loop. Asking for it starts Numba's threads."""
    signature = (types.intp,) * 3
    _spread.compile(signature)
    compiled = _spread.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _addresses_for(piece: Helper) -> Any:
    @intrinsic
    def addresses(typing: Typing, pointer: Type) -> Typed:
        """Return the addresses of the piece that takes `pointer`, and of what that points to."""
        compiled = piece.compiled((pointer,))

        def emit(
            context: Context, builder: IRBuilder, signature: Signature, values: Operands
        ) -> Value:
            context.add_linking_libs([compiled.library])
            function = context.declare_function(builder.module, compiled.fndesc)
            pair = [builder.ptrtoint(x, ir.IntType(64)) for x in (function, values[0])]
            return context.make_tuple(builder, signature.return_type, pair)

        return types.UniTuple(types.intp, 2)(pointer), emit

    return addresses


def launcher(function: Function) -> Function:
    """Compile a kernel that runs `function(index, *arguments)` for each of `indices`."""
    task = helper(function)

    def work(shared: Any) -> None:
        counter, indices, arguments = shared[0]
        while True:
            k = _claim(counter)
            if k >= len(indices):
                break
            task(indices[k], *arguments)

    piece = Helper(work, **BARE)
    work_alone, addresses = piece.for_kernels(), _addresses_for(piece)

    def launch(indices: np.ndarray, threads: int, spread: int, arguments: Any) -> None:
        shared = _pointer_to((_pointer_to(np.intp(0)), indices, arguments))
        if threads == 1:
            work_alone(shared)
        else:
            address, place = addresses(shared)
            _call(spread, (threads, address, place))

    for inner in work, launch:  # symbols and cached files go by these names
        inner.__qualname__ = f"{function.__module__}.{function.__name__}.{inner.__name__}"
    return kernel(launch)


def _forbid_prange() -> None:
    _prange_lock.acquire(blocking=False)


def _inherited_threads() -> bool:
    """Return whether this process was forked, before fastlr was imported, from one where other
    Numba code had started its threads. Linux marks a child that has not called exec."""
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
    """Start Numba's threads, and return `spread_address()`."""
    ours = {} if _WAITING.keys() & os.environ.keys() else _WAITING
    os.environ.update(ours)
    try:
        return spread_address()
    finally:
        for name in ours:
            del os.environ[name]


def thread_count(n_jobs: int | None) -> int:
    """Return threads to use, with scikit-learn's reading of a negative `n_jobs`."""
    most: int = numba.config.NUMBA_NUM_THREADS
    if n_jobs is not None and n_jobs > 0:
        return min(n_jobs, most)
    return max(1, min(cpu_quota(), most) + 1 + (-1 if n_jobs is None else n_jobs))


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
