"""Formats whose rows are objects with named, typed fields: JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fastlr.errors import InputError
from fastlr.readers.request import SAMPLED_ROWS, Cells, Opened, Request, peek
from fastlr.readers.sniffing.roles import Sample, normal
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

_DECODER = json.JSONDecoder(parse_float=str, strict=False)  # keeps the label 1.50 as typed
_PARQUET_ROWS = 2048


class _Keys(NamedTuple):
    label: str | None
    texts: list[str]
    carried: list[str]

    def cells(self, row: dict[str, Any]) -> Cells:
        texts = [str(text) for key in self.texts if (text := row.get(key)) is not None]
        cells = None if self.label is None else row.get(self.label), "\n".join(texts)
        return (*cells, *(_cell(row.get(key)) for key in self.carried)) if self.carried else cells


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


def _choose(
    source: Source, layout: Layout, request: Request, names: list[str], rows: list[dict[str, Any]]
) -> tuple[Layout, _Keys, bool]:
    """The layout, the keys to read, and whether the labels are lists."""
    sample = Sample(source.name, names, [[_cell(row.get(name)) for row in rows] for name in names])
    choice = sample.choose(request)
    label = None if choice.label is None else names[choice.label]
    keys = _Keys(label, [names[k] for k in choice.texts], [names[k] for k in choice.carried])
    lists = label is not None and any(isinstance(row.get(label), list) for row in rows)
    return sample.described(layout, choice), keys, lists


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict | list) for item in value)
    return isinstance(value, dict)


def _json_objects(source: Source, layout: Layout) -> Iterator[tuple[int, dict[str, Any]]]:
    keys: dict[str, str] = {}  # each key's first spelling
    for number, line in enumerate(source.lines(layout), 1):
        if line.isspace():
            continue
        try:
            row = _DECODER.decode(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise source.error(number, "this is not a JSON object; JSON Lines has one on each line")
        if not row.keys() <= keys.keys():
            for key in row:
                keys.setdefault(
                    key, next((k for k in keys if normal(k) == normal(key) and k not in row), key)
                )
        yield number, {keys[key]: value for key, value in row.items()}


def open_jsonl(source: Source, layout: Layout, request: Request) -> Opened:
    head, objects = peek(_json_objects(source, layout), SAMPLED_ROWS)
    layout = replace(layout, format="jsonl")
    if not head:
        return Opened(layout, iter(()))
    names = list(dict.fromkeys(key for _, row in head for key in row))
    layout, keys, lists = _choose(source, layout, request, names, [row for _, row in head])
    label, texts, _ = keys

    def cells() -> Iterator[Cells]:
        for number, row in objects:
            values = [row[key] for key in texts if key in row]
            if not values:
                raise source.error(number, f"the key {texts[0]!r} is missing")
            if any(isinstance(value, dict | list) for value in values):
                raise source.error(number, "the text is not a string; name another --text-column")
            if label is not None and _is_nested(row.get(label)):
                raise source.error(number, "a label must be a string, a number or a list of them")
            yield keys.cells(row)

    return Opened(layout, cells(), lists)


def open_parquet(source: Source, layout: Layout, request: Request) -> Opened:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def rows(names: list[str] | None) -> Iterator[dict[str, Any]]:
        try:
            with pq.ParquetFile(source.path) as file:
                for batch in file.iter_batches(_PARQUET_ROWS, columns=names):
                    yield from batch.to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{source.name}: this Parquet file is cut or damaged") from error

    layout = replace(layout, format="parquet")
    if not (head := peek(rows(None), SAMPLED_ROWS)[0]):
        return Opened(layout, iter(()))
    layout, keys, lists = _choose(source, layout, request, list(head[0]), head)
    label, texts, carried = keys
    if any(isinstance(row[key], bytes | dict | list) for row in head for key in texts):
        raise InputError(f"{source.name}: the text is not a string; name another --text-column")
    if label is not None and any(_is_nested(row[label]) for row in head):
        raise InputError(f"{source.name}: a label must be a string, a number or a list of them")
    wanted = list(dict.fromkeys(key for key in (label, *texts, *carried) if key is not None))
    return Opened(layout, map(keys.cells, rows(wanted)), lists)
