"""Sparing LLVM work that it would do again.

Numba optimises each function three times and makes machine code of it, and then does so once more
for each caller on the way up. Here a kernel is optimised once, together with all its pieces.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic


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


class Piece:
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
        """What a kernel calls, with positional arguments. Python calls its `py_func`."""

        def typed(typing: Any, *arguments: Any) -> Any:
            result = self.compiled(tuple(map(types.unliteral, arguments)))

            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                context.add_linking_libs([result.library])
                return context.call_internal(builder, result.fndesc, signature, values)

            return result.signature, emit

        first = inspect.Parameter("typing", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        others = inspect.signature(self._function).parameters.values()
        typed.__signature__ = inspect.Signature([first, *others])  # type: ignore[attr-defined]
        typed.__name__ = self._function.__name__
        called: Any = intrinsic(typed)
        called.py_func = self._function
        return called
