"""Tables that keep the files of their earlier versions: Delta Lake's, Iceberg's and Hudi's."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fastlr.errors import InputError
from fastlr.readers.request import Request

_DELTA_LOG = "_delta_log"
_OTHERS = {"Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie/hoodie.properties"}
_ENTRY = re.compile(r"(\d{20})\.(json|checkpoint(\.\d{10}\.\d{10})?\.parquet)")
_WAY_OUT = "write its rows to plain Parquet first"


def _actions(log: Path) -> Iterator[dict[str, Any]]:
    """Yield the actions of the last checkpoint, and of each commit after it."""
    entries = [(int(x[1]), path) for path in log.iterdir() if (x := _ENTRY.fullmatch(path.name))]
    last = max((number for number, path in entries if path.suffix == ".parquet"), default=-1)
    commits = sorted(x for x in entries if x[0] > last)
    if [number for number, _ in commits] != list(range(last + 1, last + 1 + len(commits))):
        raise ValueError("some commits are missing")
    for number, path in entries:
        if number == last and path.suffix == ".parquet":
            import pyarrow.parquet as pq

            for action in "add", "metaData":
                yield from pq.ParquetFile(path).read([action]).to_pylist()
    for _, path in commits:
        yield from map(json.loads, filter(bytes.strip, path.read_bytes().splitlines()))


def _live_files(table: Path) -> set[Path] | None:
    """The files of a Delta table's latest version, or None if its log is empty."""
    live: dict[Path, Any] = {}
    settings, is_empty = dict[str, Any](), True
    try:
        for action in _actions(table / _DELTA_LOG):
            if added := action.get("add"):
                live[table / unquote(added["path"])] = added.get("deletionVector")
            elif removed := action.get("remove"):
                # A file may come back in the same commit, with other rows marked as deleted.
                path = table / unquote(removed["path"])
                if live.get(path) == removed.get("deletionVector"):
                    live.pop(path, None)
            settings = dict((action.get("metaData") or {}).get("configuration") or settings)
            is_empty &= not added
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(f"cannot read the log of the Delta table {table}; {_WAY_OUT}") from error
    if any(live.values()) or settings.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(
            f"the Delta table {table} has deletion vectors or column mapping, which fastlr does "
            f"not read; {_WAY_OUT}"
        )
    return None if is_empty else set(live)


def current_files(paths: Sequence[str], request: Request) -> list[str]:
    """The paths, less the files that a Delta table around them has deleted."""

    @functools.cache
    def live_in(folder: Path) -> set[Path] | None:
        with contextlib.suppress(OSError):  # a folder above may be closed to this user
            if (folder / _DELTA_LOG).is_dir():
                return _live_files(folder)
            for name in (name for name, mark in _OTHERS.items() if any(folder.glob(mark))):
                request.notes.doubt(
                    f"{folder} is an {name} table, whose deleted and replaced rows are read too; "
                    f"if it has any, {_WAY_OUT}"
                )
        return None if folder == folder.parent else live_in(folder.parent)

    def is_live(path: Path) -> bool:
        live = live_in(path.parent) if path.suffix == ".parquet" and path.is_file() else None
        return live is None or path in live

    kept = [path for path in paths if is_live(Path(path).resolve())]
    if paths and not kept:
        raise InputError(f"{paths[0]}: its Delta table has deleted all these files")
    note = "passed over {} files that their Delta table has deleted or replaced"
    request.notes[note] += len(paths) - len(kept)
    return kept
