"""Tables that keep the files of their earlier versions: Delta Lake's, Iceberg's and Hudi's."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from fastlr.errors import InputError, missing_extra
from fastlr.read.request import Request
from fastlr.read.source import Source

_MARKS = {
    "Delta": "_delta_log/0*",
    "Iceberg": "metadata/*.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}
_WAY_OUT = "write its rows to plain Parquet first, as Spark and DuckDB can"


def _delta_files(folder: Path) -> list[Source]:
    """List the files of a Delta table's latest version."""
    try:
        import deltalake
        import pyarrow as pa
    except ImportError as error:
        raise missing_extra(f"the Delta table {folder}", "delta") from error

    try:
        table = deltalake.DeltaTable(folder)
        files = pa.table(table.get_add_actions(flatten=False)).to_pylist()
        schema = pa.schema(table.schema().to_arrow())
        is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
        may_hide_rows = "deletionVectors" in (table.protocol().reader_features or ())
        hides_rows = may_hide_rows and len(pa.table(table.deletion_vectors()))
    except Exception as error:  # its kinds have no other base
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"cannot read the log of the Delta table {folder} ({cause})") from error
    if is_mapped or hides_rows:
        raise InputError(
            f"the Delta table {folder} has deletion vectors or column mapping, which fastlr does "
            f"not read; {_WAY_OUT}"
        )
    sources = []
    for file in files:
        path = os.path.join(folder, unquote(file["path"].removeprefix("file:")))  # or a clone's
        pairs = (file.get("partition") or {}).items()
        partition = tuple((key, "" if value is None else str(value)) for key, value in pairs)
        sources.append(Source(os.path.realpath(path), path, partition=partition, schema=schema))
    return sorted(sources, key=lambda source: source.path)


class VersionedTables:
    """Finds the versioned table around a path, and reads each table's log once."""

    def __init__(self) -> None:
        self._around = functools.cache(self._find)

    def _find(self, folder: Path) -> tuple[Path, dict[str, Source]] | None:
        kinds = []
        with contextlib.suppress(OSError):  # a folder above may be closed to this user
            kinds = [kind for kind, mark in _MARKS.items() if any(folder.glob(mark))]
        if "Delta" in kinds:
            return folder, {source.path: source for source in _delta_files(folder)}
        if kinds:
            raise InputError(
                f"{folder} is an {kinds[0]} table, whose files also hold its deleted and replaced "
                f"rows; {_WAY_OUT}"
            )
        return None if folder == folder.parent else self._around(folder.parent)

    def whole(self, folder: str) -> list[Source] | None:
        """Return all the current files, if this folder is a table."""
        table, files = self._around(own := Path(folder).resolve()) or (None, {})
        if table != own:
            return None
        if missing := [path for path in files if not os.path.isfile(path)]:
            raise InputError(f"the Delta table {folder} lacks its file {missing[0]}; copy it again")
        paths = (
            os.path.join(folder, os.path.relpath(x, own)) if Path(x).is_relative_to(own) else x
            for x in files
        )
        return [
            replace(x, path=path, name=path) for x, path in zip(files.values(), paths, strict=True)
        ]

    def current(self, sources: Sequence[Source], request: Request) -> list[Source]:
        """Drop the files that a table around them has deleted."""
        kept = []
        for source in sources:
            path = Path(source.path).resolve() if source.path.endswith(".parquet") else None
            if path is None or source.schema or (table := self._around(path.parent)) is None:
                kept.append(source)
            elif live := table[1].get(str(path)):
                kept.append(replace(source, partition=live.partition, schema=live.schema))
        if sources and not kept:
            raise InputError(f"{sources[0].name}: its Delta table has deleted all these files")
        note = "passed over {} files that their Delta table has deleted or replaced"
        request.notes[note] += len(sources) - len(kept)
        return kept
