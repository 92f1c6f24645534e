"""`scipy.sparse`, imported on first use: that is a sixth of a short command, and few need it."""

import importlib
import sys
from typing import Any


def issparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(__getattr__("issparse")(value))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # tools that inspect modules ask for such names
        raise AttributeError(name)
    return getattr(importlib.import_module("scipy.sparse"), name)
