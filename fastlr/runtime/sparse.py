"""`scipy.sparse`, imported on first use: that is a sixth of a short command, and few need it."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any


@functools.cache
def _module() -> ModuleType:
    return importlib.import_module("scipy.sparse")


def issparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(_module().issparse(value))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # tools that inspect modules ask for such names
        raise AttributeError(name)
    return getattr(_module(), name)
