"""How kernels are compiled: the decorators that `kernels` uses."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

from fastlr.runtime.cache import cache_for
from fastlr.runtime.pieces import KernelCompiler, Piece

Function = Callable[..., Any]

# Kernels never allocate, so reference counting is off: it costs two atomic operations for each
# array handed to a helper.
BARE: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _cached(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(function, nogil=True, **options)
    dispatcher._cache = cache_for(function)
    return dispatcher


def kernel(function: Function) -> Function:
    """A serial loop that Python calls, with the GIL released."""
    return _cached(function, pipeline_class=KernelCompiler, **BARE)


def parallel(function: Function) -> Function:
    """A loop with `prange`. Only `tasks` has one."""
    return _cached(function, parallel=True, **BARE)


def helper(function: Function) -> Function:
    """A piece of a kernel, inlined into it."""
    return Piece(function, forceinline=True, **BARE).for_kernels()


def subroutine(function: Function) -> Function:
    """A piece of a kernel that is too long to compile again for each place that calls it."""
    return Piece(function, **BARE).for_kernels()


def on_first_compilation(notify: Callable[[], None]) -> None:
    """Call `notify` once, if this process has to compile a kernel."""

    class Listener(event.Listener):
        notified = False

        def on_start(self, event: Any) -> None:
            if not self.notified:
                self.notified = True
                notify()

        def on_end(self, event: Any) -> None:
            pass

    event.register("numba:compile", Listener())
