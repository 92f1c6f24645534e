"""Compiling kernels and caching them on disk. Their decorators are at the end.

Numba's own cache keeps a caller when a callee in another file changes, raises on a cut file or an
unwritable folder, and lets two processes race on its index. This one stores each compiled signature
in a file of its own, named after the sources of all kernels.

Numba also optimises each function three times, and once more for each caller on the way up. Here a
kernel is optimised once, together with all its helpers.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numba
from llvmlite.ir import Value
from numba.core import compiler, event, types
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastlr.errors import InputError

if numba.config.DISABLE_JIT:
    raise InputError("fastlr's kernels run only compiled: unset NUMBA_DISABLE_JIT")

# All that can be compiled into a kernel, beside each `*_kernel.py`: helpers, constants and the
# types of arguments. They are read as resources, since the package may be in a zip file.
_COMPILED_IN = "kernels", "runtime", "limits.py", "recipe.py", "scripts.py"

Function = Callable[..., Any]

Operands = Sequence[Value]
Emit = Callable[..., Value]
Typed = tuple[Signature, Emit] | None  # what an intrinsic returns; None if it takes no such types

# Kernels never allocate, so reference counting is off: it costs two atomic operations for each
# array handed to a helper.
BARE: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _sources(entry: Traversable, *, is_compiled: bool = False) -> list[bytes]:
    is_compiled |= entry.name in _COMPILED_IN or entry.name.endswith("_kernel.py")
    if entry.name.endswith(".py"):
        return [entry.read_bytes()] if is_compiled else []
    children = (
        sorted(entry.iterdir(), key=str) if entry.name[0].isalpha() and entry.is_dir() else []
    )
    return [x for child in children for x in _sources(child, is_compiled=is_compiled)]


SOURCES = _digest(numba.__version__, _sources(files("fastlr")))


class _Files:
    """Stands in for Numba's index and data files. Any failure only costs a compilation."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = Path(folder)
        self._name = name

    def _path(self, key: tuple[Any, ...]) -> Path:
        signature, machine = key
        variant = _digest(str(signature), machine, numba.config.BOUNDSCHECK)
        return self._folder / f"{self._name}.{variant}.{SOURCES}.kernel"

    def load(self, key: tuple[Any, ...]) -> Any:
        try:
            return pickle.loads(zlib.decompress(self._path(key).read_bytes()))
        except (OSError, zlib.error):
            return None

    def save(self, key: tuple[Any, ...], compiled: Any) -> None:
        path = self._path(key)
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        partial.write_bytes(zlib.compress(dumps(compiled), 1))
        partial.replace(path)
        for stale in self._folder.glob("*.kernel"):
            if SOURCES not in stale.name:
                stale.unlink(missing_ok=True)


class _KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        return sig, codegen.magic_tuple()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load a kernel without importing Numba's compiler, which takes a third of a second."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba found no writable folder
        return NullCache()


class _Once(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self.codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class KernelCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _Once(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _Unfinished(_Once):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Helper:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options
        self.compiled = functools.cache(self._compile)

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), self._options)
        flags.no_compile = flags.no_cpython_wrapper = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _Unfinished(target.codegen(), self._function.__qualname__)
        return compiler.compile_extra(
            typing, target, self._function, arguments, None, flags, {}, library
        )

    def for_kernels(self) -> Any:
        """Compile a function that a kernel calls, with positional arguments. Python calls its
        `py_func`."""

        def typed(typing: Any, *arguments: object) -> Any:
            result = self.compiled(tuple(map(types.unliteral, arguments)))

            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                context.add_linking_libs([result.library])
                return context.call_internal(builder, result.fndesc, signature, values)

            return result.signature, emit

        first = inspect.Parameter("typing", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        others = inspect.signature(self._function).parameters.values()
        typed.__signature__ = inspect.Signature([first, *others])
        typed.__name__ = self._function.__name__
        called: Any = intrinsic(typed)
        called.py_func = self._function
        return called


def _cached(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(function, nogil=True, **options)
    dispatcher._cache = cache_for(function)
    return dispatcher


def kernel(function: Function) -> Function:
    """Compile a serial loop that Python calls, with the GIL released."""
    return _cached(function, pipeline_class=KernelCompiler, **BARE)


def parallel(function: Function) -> Function:
    """Compile a loop with `prange`. Only `tasks` has one."""
    return _cached(function, parallel=True, **BARE)


def helper(function: Function) -> Function:
    """Compile a piece of a kernel, which is inlined into it."""
    return Helper(function, forceinline=True, **BARE).for_kernels()


def subroutine(function: Function) -> Function:
    """Compile a piece of a kernel that is too long to compile again for each place that calls
    it."""
    return Helper(function, **BARE).for_kernels()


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
