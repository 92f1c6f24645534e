"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastlr.readers.request import SAMPLED_ROWS, Cells, Opened, Request, peek
from fastlr.readers.sniffing.keys import choose_keys, is_nested
from fastlr.readers.sniffing.roles import normal
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

_DECODER = json.JSONDecoder(parse_float=str, strict=False)  # keeps the label 1.50 as typed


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
    layout, keys, lists = choose_keys(source, layout, request, names, [row for _, row in head])
    label, texts, _ = keys

    def cells() -> Iterator[Cells]:
        for number, row in objects:
            values = [row[key] for key in texts if key in row]
            if not values:
                raise source.error(number, f"the key {texts[0]!r} is missing")
            if any(isinstance(value, dict | list) for value in values):
                raise source.error(number, "the text is not a string; name another --text-column")
            if label is not None and is_nested(row.get(label)):
                raise source.error(number, "a label must be a string, a number or a list of them")
            yield keys.cells(row)

    return Opened(layout, cells(), lists)
