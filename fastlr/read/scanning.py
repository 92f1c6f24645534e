"""Blocks of lines as columns, by the scanners of `parse.fields_kernel`.

Each returns None for a block that is not UTF-8, so that a careful parser names its line.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlr.kernels.arrays import offsets
from fastlr.kernels.simd import BYTES
from fastlr.parse import fields_kernel
from fastlr.parse.fields_kernel import Scanned
from fastlr.parse.spans import Spans
from fastlr.parts.columns import Strings, arrow_array
from fastlr.read.source import count_lines

_DEEPEST = 32  # brackets of JSON


def _is_utf8(text: np.ndarray) -> bool:
    import pyarrow as pa

    try:
        if text.max(initial=0) >= 0x80:
            Strings(np.array([0, len(text)], np.int64), text).to_arrow().validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _even_lines(text: np.ndarray, delimiter: str, width: int) -> Scanned | None:
    """Split lines where they lie, if each has `width` fields."""
    ends = np.empty(len(text) + BYTES, np.int32)  # pages that stay untouched cost nothing
    rows, stride = fields_kernel.split_lines(text, ord(delimiter), width, ends)
    if rows <= 0:
        return None
    befores, stops = (ends[k : rows * stride + k].reshape(rows, stride) for k in range(2))
    are_blank = stops[:, width - 1] - befores[:, 0] == width
    return Scanned(text, befores, stops, befores[:, 0] + 1, are_blank)


def _room(block: bytes, width: int) -> Scanned:
    rows = count_lines(block)
    text = np.zeros(len(block) + 2 * BYTES, np.uint8)
    befores, stops = np.empty((2, rows, width), np.int32)  # untouched pages cost nothing
    return Scanned(text, befores, stops, np.empty(rows, np.int32), np.empty(rows, bool))


def _first(scanned: Scanned, rows: int) -> Scanned:
    return Scanned(scanned.text, *(array[:rows] for array in scanned[1:]))


def csv_cells(block: bytes, delimiter: str, quote: str, width: int) -> Scanned | None:
    """Find the cells of a block, which has whole rows."""
    if not _is_utf8(text := np.frombuffer(block, np.uint8)):
        return None
    is_plain = len(block) >= BYTES and not (b" " in block or (quote and quote.encode() in block))
    if is_plain and (found := _even_lines(text, delimiter, width)):
        return found
    out = _room(block, width)
    return _first(
        out, fields_kernel.split_rows(text, ord(delimiter), ord(quote) if quote else -1, out)
    )


def with_rows(scanned: Scanned, rows: dict[int, Sequence[str]], columns: Sequence[int]) -> Scanned:
    """Put in these `columns` of some refused rows, and drop the other refused ones."""
    cells = Strings.of([cell for row in rows.values() for cell in row])
    text, befores, stops = np.concatenate([scanned.text, cells.utf8]), *map(np.array, scanned[1:3])
    edges, places = cells.indptr + len(scanned.text), np.ix_(list(rows), columns)
    befores[places], stops[places] = (
        x.reshape(-1, len(columns)) for x in (edges[:-1] - 1, edges[1:])
    )
    (kept := ~scanned.refused)[list(rows)] = True
    return Scanned(text, befores[kept], stops[kept], scanned.starts[kept], ~kept[kept])


def lines(block: bytes) -> Spans | None:
    text = np.frombuffer(block, np.uint8)
    if not _is_utf8(text) or (found := _even_lines(text, "\n", 1)) is None:
        return None
    return Spans(text, found.starts.astype(np.int64), found.stops[:, 0].astype(np.int64))


def fasttext_columns(block: bytes) -> tuple[Any, Spans, np.ndarray] | None:
    """Return each line's list of labels, its text, and whether it is refused."""
    import pyarrow as pa

    if (found := lines(block)) is None:
        return None
    labels = np.empty((len(block) // len("__label__"), 2), np.int64)
    counts, refused = (np.empty(len(found.starts), kind) for kind in (np.int64, bool))
    total = fields_kernel.split_labels(*found, labels, counts, refused)
    names = Spans(found.text, *labels[:total].T).gathered().to_arrow()
    return pa.LargeListArray.from_arrays(arrow_array(offsets(counts)), names), found, refused


def json_cells(block: bytes, keys: fields_kernel.Keys) -> Scanned | None:
    if not _is_utf8(text := np.frombuffer(block, np.uint8)):
        return None
    out = _room(block, len(keys.kinds))
    path, stack = np.empty(len(out.text) + 2 * _DEEPEST, np.uint8), np.empty((_DEEPEST, 2), int)
    return _first(
        out, fields_kernel.split_objects(text, keys, fields_kernel.Scratch(path, stack), out)
    )


def places_of_key(objects: Strings, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Find where each object can take a key. `fields_kernel.place_key` has the details."""
    path, (places, depths) = Strings.of(names), np.empty((2, objects.rows), np.int32)
    room = np.empty(np.diff(objects.indptr).max() + 2 * BYTES, np.uint8)
    fields_kernel.place_key(
        objects.utf8, objects.indptr, path.utf8, path.indptr, room, places, depths
    )
    return places, depths
