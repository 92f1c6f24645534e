"""Rows that are JSON objects. A key may be spelled in another letter case from row to row."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastlr.parts.cells import Decimal
from fastlr.parts.columns import normal
from fastlr.readers.request import Request
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.sample import Sample
from fastlr.readers.source import Source

Numbered = tuple[int, dict[str, Any]]  # an object, and the line that it starts on


DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)


def _is_a_whole_table(row: dict[str, Any]) -> bool:
    """As {"data": [...]} is, and what pandas writes unasked."""
    has_text = any(isinstance(x, str) and (" " in x or key == "text") for key, x in row.items())
    nested = (x[0] if isinstance(x, list) and x else x for x in row.values())
    return not has_text and any(isinstance(x, dict | list) and x for x in nested)


def sample_of(source: Source, objects: Sequence[Numbered], request: Request) -> Sample | None:
    if request.labelled and len(objects) == 1 and _is_a_whole_table(objects[0][1]):
        raise source.error(
            objects[0][0],
            "the rows are inside an object; save an array of them, as jq .KEY does, "
            "or pandas with orient='records'",
        )
    columns: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for _, row in objects:
        for key, value in row.items():
            if key not in columns and (first := spellings.setdefault(normal(key), key)) not in row:
                key = first
            columns.setdefault(key, []).append(value)
    values = list(columns.values())
    sample = Sample(source.name, list(columns), len(values), values.__getitem__, source.partition)
    return sample if columns else None


def wanted_keys(reading: Reading) -> list[str]:
    assert reading.sample is not None
    return [reading.sample.titles[k] for k in reading.columns]


def wanted_values(
    objects: Iterable[Numbered], reading: Reading
) -> Iterator[tuple[int, Sequence[Any]]]:
    assert reading.sample is not None
    keys, known = wanted_keys(reading), set(reading.sample.titles)
    for line, row in objects:
        values = list(map(row.get, keys))
        if None in values and not row.keys() <= known:
            others = {normal(key): value for key, value in row.items() if key not in known}
            values = [row.get(key, others.get(normal(key))) for key in keys]
        yield line, values
