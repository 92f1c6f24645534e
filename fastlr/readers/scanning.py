"""Blocks of plain lines as Arrow columns, by the scanners of `kernels.fields`.

They are several times as quick as Arrow's parsers. Each returns None for a block that is not plain.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlr.data.spans import Spans, columns_of
from fastlr.kernels import fields
from fastlr.kernels.simd import BYTES
from fastlr.parts.columns import Strings, arrow_array
from fastlr.readers.source import count_lines
from fastlr.spec.arrays import offsets

_DEEPEST = 32  # brackets of JSON


def _is_utf8(text: np.ndarray) -> bool:
    import pyarrow as pa

    try:
        if text.max(initial=0) >= 0x80:
            Strings(np.array([0, len(text)], np.int64), text).to_arrow().validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _field_ends(text: np.ndarray, delimiter: str, width: int) -> tuple[Any, Any] | None:
    """The place before each field, and its stop: (rows, fields)."""
    ends = np.empty(len(text) + BYTES, np.int32)  # pages that stay untouched cost nothing
    rows, width = fields.split_lines(text, ord(delimiter), width, ends)
    if rows <= 0 or not _is_utf8(text):
        return None
    return ends[: rows * width].reshape(rows, width), ends[1 : rows * width + 1].reshape(
        rows, width
    )


def csv_columns(
    block: bytes, delimiter: str, width: int, wanted: Sequence[int]
) -> list[Any] | None:
    """Of a block that has no quote."""
    text = np.frombuffer(block, np.uint8)
    if (ends := _field_ends(text, delimiter, width)) is None:
        return None
    return [strings.to_arrow() for strings in columns_of(text, *ends, wanted)]


def lines(block: bytes) -> Spans | None:
    text = np.frombuffer(block, np.uint8)
    if (ends := _field_ends(text, "\n", 1)) is None:
        return None
    return Spans(text, ends[0][:, 0] + np.int64(1), ends[1][:, 0].astype(np.int64))


def fasttext_columns(block: bytes) -> tuple[Any, Any] | None:
    """Each line's list of labels, and its text."""
    import pyarrow as pa

    if (found := lines(block)) is None:
        return None
    labels = np.empty((len(block) // len("__label__"), 2), np.int64)
    counts = np.empty(len(found.starts), np.int64)
    if (total := fields.split_labels(found.text, found.starts, labels, counts)) < 0:
        return None
    names = Spans(found.text, *labels[:total].T).gathered().to_arrow()
    lists = pa.LargeListArray.from_arrays(arrow_array(offsets(counts)), names)
    return lists, found.gathered().to_arrow()


def json_columns(block: bytes, schema: Any) -> list[Any] | None:
    """The values of the schema's keys, if they are strings, integers or booleans."""
    import pyarrow as pa

    if any(map(pa.types.is_nested, schema.types)):
        return None
    text, keys = np.frombuffer(block, np.uint8), Strings.of(schema.names)
    are_strings = np.array([kind == pa.large_string() for kind in schema.types])
    most = min(count_lines(block), len(block) // len(schema))
    cells, out = np.empty((2, most, len(schema)), np.int32), np.empty(len(text) + BYTES, np.uint8)
    room = np.empty(len(out) + 2 * _DEEPEST, np.uint8), np.empty((_DEEPEST, 2), np.int64)
    rows = fields.split_objects(text, keys.utf8, keys.indptr, are_strings, *room, cells, out)
    if rows <= 0 or not _is_utf8(text):
        return None
    found = columns_of(out, cells[0, :rows], cells[1, :rows], list(range(len(schema))))
    columns = [strings.to_arrow() for strings in found]
    for k in np.flatnonzero(~are_strings).tolist():
        if schema.types[k] == pa.bool_() and found[k].first_bytes.min() < ord("f"):
            return None  # Arrow would take 0 and 1 for booleans
        try:
            columns[k] = columns[k].cast(schema.types[k])
        except pa.ArrowInvalid:
            return None
    return columns
