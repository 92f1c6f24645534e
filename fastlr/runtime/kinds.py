"""Finding a scorer, featuriser or learner by name, so that a new kind is only a new file."""

import importlib
import importlib.util
from typing import Any

from fastlr.errors import InputError


def find_kind(interface: Any, name: str) -> Any:
    """The subclass of `interface` whose `kind` is `name`, from the module of that name beside
    the interface's own."""
    path = f"{interface.__module__.rpartition('.')[0]}.{name}"
    if name.isidentifier() and importlib.util.find_spec(path):
        for value in vars(importlib.import_module(path)).values():
            is_one = isinstance(value, type) and issubclass(value, interface)
            if is_one and getattr(value, "kind", None) == name:
                return value
    raise InputError(f"this fastlr has no {interface.__name__.lower()} of the kind {name!r:.40}")
