"""One `prange` for all kernels. Each thread claims tasks until none is left.

The `prange` calls a kernel by its address. If it named the kernel, Numba would compile that again.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, prange
from numba.core import cgutils, types

from fastlr.runtime.jit import BARE, Function, helper, kernel, parallel
from fastlr.runtime.pieces import Piece

intrinsic: Any = extending.intrinsic  # its annotation counts the typing context as an argument


@intrinsic
def _pointer_to(typing: Any, value: Any) -> Any:
    """To a copy on the stack."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_data_type(value))
        context.pack_value(builder, value, values[0], slot)
        return slot

    return types.CPointer(value)(value), emit


@intrinsic
def _claim(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], cgutils.intp_t(1), "monotonic")

    return types.intp(counter), emit


@intrinsic
def _call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call Numba's function at `address` with a tuple of integers or addresses."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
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
    """This starts Numba's threads."""
    signature = (types.intp,) * 3
    _spread.compile(signature)  # type: ignore[attr-defined]
    compiled = _spread.overloads[signature]  # type: ignore[attr-defined]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _addresses_for(piece: Piece) -> Any:
    @intrinsic
    def addresses(typing: Any, pointer: Any) -> Any:
        """Of the piece that takes `pointer`, and of what that points to."""
        compiled = piece.compiled((pointer,))

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            function = context.declare_function(builder.module, compiled.fndesc)
            pair = [builder.ptrtoint(x, ir.IntType(64)) for x in (function, values[0])]
            return context.make_tuple(builder, signature.return_type, pair)

        return types.UniTuple(types.intp, 2)(pointer), emit

    return addresses


def launcher(function: Function) -> Function:
    """A kernel that runs `function(index, *arguments)` for each of `indices`."""
    task = helper(function)

    def work(shared: Any) -> None:
        counter, indices, arguments = shared[0]
        while True:
            k = _claim(counter)
            if k >= len(indices):
                break
            task(indices[k], *arguments)

    piece = Piece(work, **BARE)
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
