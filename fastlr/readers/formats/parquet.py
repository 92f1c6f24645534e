"""Parquet, through pyarrow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastlr.errors import InputError
from fastlr.readers.request import SAMPLED_ROWS, Opened, Request, peek
from fastlr.readers.sniffing.keys import choose_keys, is_nested
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

_PARQUET_ROWS = 2048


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
    layout, keys, lists = choose_keys(source, layout, request, list(head[0]), head)
    label, texts, carried = keys
    if any(isinstance(row[key], bytes | dict | list) for row in head for key in texts):
        raise InputError(f"{source.name}: the text is not a string; name another --text-column")
    if label is not None and any(is_nested(row[label]) for row in head):
        raise InputError(f"{source.name}: a label must be a string, a number or a list of them")
    wanted = list(dict.fromkeys(key for key in (label, *texts, *carried) if key is not None))
    return Opened(layout, map(keys.cells, rows(wanted)), lists)
