"""Expanding the paths, globs and NAME=PATH pairs that the user names."""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from fastlr.errors import InputError

# What Spark, Hadoop, Office and file managers leave beside data.
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|_temporary|_delta_log|__MACOSX"
    r"|_spark_metadata|dataset_(infos?|dict)\.json|Thumbs\.db|desktop\.ini|~\$.*|.*\.crc"
)


def _is_kept(name: str) -> bool:
    return not (name.startswith(".") or _BOOKKEEPING.fullmatch(name))


def files_under(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(filter(_is_kept, folders)) if is_new else []
        if {"state.json", "dataset_info.json"} <= set(names):  # Hugging Face's, beside its caches
            names = [name for name in names if re.fullmatch(r"data(-.*|set)\.arrow", name)]
        paths += [os.path.join(parent, name) for name in filter(_is_kept, names)] if is_new else []
    return sorted(paths)


def _matches(pattern: str) -> list[str]:
    if pattern == "-" or os.path.exists(pattern):
        return [pattern]
    pattern = os.path.expanduser(named_class(pattern)[1])  # no shell does so within quotes
    found = sorted(set(glob.glob(pattern, recursive=True)))
    if "**" in pattern:  # it matches a folder and all that is in it
        found = [path for path in found if not os.path.isdir(path)]
    named = set(PurePath(pattern).parts)
    found = [p for p in found if not any(map(_BOOKKEEPING.fullmatch, {*PurePath(p).parts} - named))]
    if not found:
        raise InputError(f"{pattern}: no such file")
    return found


def named_class(pattern: str) -> tuple[str | None, str]:
    """Split NAME=PATH. A key=value folder, or any other path that exists, stays whole."""
    name, _, path = pattern.partition("=")
    is_named = name and path and os.sep not in name and "/" not in name
    if is_named and not (os.path.exists(pattern) or glob.glob(pattern)):
        return name, path
    return None, pattern


def absolute(pattern: str) -> str:
    """Spell a pattern for a machine that has another working folder."""
    name, path = named_class(pattern)
    path = path if path == "-" else os.path.abspath(os.path.expanduser(path))
    return path if name is None else f"{name}={path}"


def expanded(patterns: Iterable[str]) -> list[str]:
    paths = [path for pattern in patterns for path in _matches(pattern)]
    return [path for path in paths if not _BOOKKEEPING.fullmatch(PurePath(path).name)] or paths


def fixed_part(pattern: str) -> str:
    """Return the absolute path of the deepest folder that has all that a pattern can match."""
    if os.path.exists(pattern):
        return os.path.abspath(pattern if os.path.isdir(pattern) else os.path.dirname(pattern))
    parts = PurePath(os.path.expanduser(pattern)).parts
    fixed = PurePath(*itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    return os.path.abspath(fixed if os.path.isdir(fixed) else fixed.parent)


def common_folder(patterns: Iterable[str]) -> str:
    """Return the deepest folder that has all that the patterns can match."""
    return os.path.join(os.path.commonpath(list(map(fixed_part, patterns))), "")


def all_files(patterns: Iterable[str]) -> list[str]:
    paths = expanded(patterns)
    return [file for p in paths for file in (files_under(p) if os.path.isdir(p) else [p])]
