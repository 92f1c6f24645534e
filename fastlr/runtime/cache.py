"""The disk cache of compiled kernels.

Numba's own cache keeps a caller when a callee in another file changes, raises on a cut file or
an unwritable folder, and lets two processes race on its index. This one stores each compiled
signature in a file of its own, named after the sources of all kernels.
"""

import contextlib
import hashlib
import os
import pickle
import threading
import zlib
from collections.abc import Callable
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _sources(entry: Traversable) -> list[bytes]:
    if not entry.is_dir():
        return [entry.read_bytes()] if entry.name.endswith(".py") else []
    return [x for child in sorted(entry.iterdir(), key=str) for x in _sources(child)]


# All that can be compiled into a kernel: other kernels, constants and the types of arguments.
# They are read as resources, since the package may be in a zip file.
_COMPILED_IN = "kernels", "runtime", "spec/limits.py", "spec/arrays.py"
SOURCES = _digest(numba.__version__, [_sources(files("fastlr") / name) for name in _COMPILED_IN])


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
        """Without first importing all that Numba could compile, which takes a third of a second."""
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba found no writable folder
        return NullCache()
