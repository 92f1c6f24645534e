"""Writing columns of results as JSON Lines, CSV, TSV or Parquet. What users typed stays text."""

import csv
import io
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TextIO

from fastlr.cli.console import printable
from fastlr.errors import InputError
from fastlr.parts.passthrough import Json
from fastlr.readers.paths import all_files
from fastlr.runtime.atomic import replacing
from fastlr.spec.layout import Layout

Run = list[Sequence[Any]]  # the cells of some rows, column by column

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def _suffix(path: str | None) -> str:
    return "".join((path or "").lower().rpartition(".")[1:])


def is_flat(path: str | None) -> bool:
    """Whether the output is CSV or TSV, whose cells cannot be lists."""
    return _suffix(path) in _DELIMITERS


def joined(items: Sequence[Any], layout: Layout | None) -> str:
    """Join a list into one cell, with the separator of the training file."""
    separator = (layout and layout.label_separator) or "|"
    return separator.join(str(item) for item in items if item is not None)


def kept_names(wanted: Sequence[str], own: Sequence[str]) -> list[str]:
    """Output names for the kept input columns, which must not clash with the output's `own`."""
    names: list[str] = []
    for name in wanted:
        others = set(wanted) - {name}
        while name in own or name in names or name in others:
            name = f"input_{name}"
        names.append(name)
    return names


def _as_json(value: Any) -> str:
    if type(value) is float:
        return repr(value) if math.isfinite(value) else "null"
    return printable(value if isinstance(value, Json) else _ENCODER.encode(value))


def _json_cells(cells: Sequence[Any]) -> Iterable[str]:
    """Encode a column as JSON, several times as quickly as `json` does cell by cell."""
    kinds = set(map(type, cells))
    if kinds == {list}:
        items = iter(_json_cells(list(itertools.chain.from_iterable(cells))))
        return [f"[{', '.join(itertools.islice(items, len(cell)))}]" for cell in cells]
    if kinds == {float} and math.isfinite(sum(cells)):
        return map(repr, cells)
    if kinds - {type(None)} in ({str}, {int}):  # labels, mostly, which repeat
        return map({cell: _as_json(cell) for cell in set(cells)}.__getitem__, cells)
    return map(_as_json, cells)


def _write_json(out: TextIO, names: Sequence[str], runs: Iterable[Run]) -> None:
    fields = ", ".join(f"{_as_json(name).replace('%', '%%')}: %s" for name in names)
    for run in runs:
        out.writelines(map(f"{{{fields}}}\n".__mod__, zip(*map(_json_cells, run), strict=True)))
        out.flush()  # before the next rows are waited for


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_risky else value


def _write_table(out: TextIO, names: Sequence[str], runs: Iterable[Run], delimiter: str) -> None:
    writer = csv.writer(out, delimiter=delimiter)
    writer.writerow(map(_cell, names))
    for run in runs:
        writer.writerows(zip(*(map(_cell, cells) for cells in run), strict=True))
        out.flush()


def _plain(value: Any) -> Any:
    return json.loads(value) if isinstance(value, Json) else value


def _arrow_column(name: str, cells: Sequence[Any], kind: Any) -> Any:
    """Make an Arrow column. With no `kind`, cells of one type keep it, and a mix becomes text."""
    import pyarrow as pa

    try:
        if kind != pa.string():
            array = pa.array(list(map(_plain, cells)), kind)
            if kind is not None or not (array.type == pa.null() or "struct" in str(array.type)):
                return array
    except (pa.ArrowException, OverflowError) as error:
        if kind is not None:
            problem = f"the column {name!r} starts as {kind}, but has other values later"
            raise InputError(f"{problem}; write JSON Lines or CSV instead") from error
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _write_parquet(
    out: BinaryIO, names: Sequence[str], runs: Iterator[Run], kinds: dict[str, Any]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(run: Run) -> Any:
        pairs = zip(names, run, strict=True)
        return pa.table({name: _arrow_column(name, x, kinds.get(name)) for name, x in pairs})

    first = table(next(runs, [[] for _ in names]))
    kinds = dict(zip(names, first.schema.types, strict=True))
    with pq.ParquetWriter(out, first.schema) as writer:
        writer.write_table(first)
        for run in runs:
            writer.write_table(table(run))


def is_parquet(path: str | None) -> bool:
    return _suffix(path) == ".parquet"


def write(
    path: str | None, names: Sequence[str], runs: Iterator[Run], kinds: dict[str, Any]
) -> None:
    """Write in the format that the path's suffix names. `kinds` has some columns' Parquet types."""
    if path is None or path == "-":
        _write_json(sys.stdout, names, runs)
        return
    with replacing(path) as binary:
        if is_parquet(path):
            _write_parquet(binary, names, runs, kinds)
            return
        out = io.TextIOWrapper(binary, "utf-8", "replace", newline="")
        try:
            if is_flat(path):
                _write_table(out, names, runs, _DELIMITERS[_suffix(path)])
            else:
                _write_json(out, names, runs)
        finally:
            out.detach()


def check_output(path: str, inputs: list[str]) -> None:
    """Refuse an output that cannot be written or is an input, before any work is done."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not path:
        raise InputError(f"{path} is a folder; name a file to write")
    if not os.path.isdir(folder):
        raise InputError(f"{path}: the folder {folder} does not exist")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise InputError(f"{path}: no permission to write here")
    if os.path.isfile(path) and any(
        p != "-" and os.path.samefile(path, p) for p in all_files(inputs)
    ):
        raise InputError(f"{path} is also an input, and would be lost; name another file to write")
