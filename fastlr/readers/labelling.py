"""From the cells of label columns to `Labels`. Python sees only their distinct values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.parts.labels import Labels, flag_of, label_text, listed_labels
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.tables import Cells, Chunk, Refusal
from fastlr.spec.arrays import offsets

_NESTED = "a label must be a string, a number or a list of them; name another --label-column"


class _Unusable(NamedTuple):
    """Stands in for a label until its row is known."""

    problem: str


class Labelled(NamedTuple):
    labels: Labels
    missing: np.ndarray  # rows whose cell is empty, and not an empty list


def _typed(value: Any, whole_numbers: bool) -> Any:
    """Integers stay integers; any other label is a string with no outer spaces, or None."""
    if isinstance(value, dict | list | tuple):
        return _Unusable(_NESTED)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return _Unusable("the label is not UTF-8; name another --label-column")
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if whole_numbers and isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) else str(value).strip() or None


def _int32s(array: Any) -> np.ndarray:
    """By hand, since `to_numpy` would import pandas."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array), 4 * array.offset)


def _of_values(values: Sequence[Any], separator: str | None, whole_numbers: bool) -> Labelled:
    lists = [listed_labels(value, separator) for value in values]
    if all(items is None for items in lists):
        labels = Labels.of([_typed(value, whole_numbers) for value in values])
        return Labelled(labels, np.array([name is None for name in labels.names], bool)[labels.ids])
    rows = [[x] if items is None else items for x, items in zip(values, lists, strict=True)]
    labels = Labels.of([_typed(item, whole_numbers) for row in rows for item in row])
    missing = [y is None and _typed(x, False) is None for x, y in zip(values, lists, strict=True)]
    counts = np.array(list(map(len, rows)), np.int32)
    return Labelled(replace(labels, counts=counts), np.array(missing, bool))


def _at(found: Labelled, rows: np.ndarray) -> Labelled:
    labels, missing = found.labels, found.missing
    missing = missing[rows] if missing.any() else np.zeros(len(rows), bool)
    if labels.counts is None:
        return Labelled(replace(labels, ids=labels.ids.take(rows)), missing)
    counts = labels.counts[rows]
    shifts = offsets(labels.counts)[rows] - offsets(counts)[:-1]
    ids = labels.ids[np.repeat(shifts, counts) + np.arange(counts.sum())]
    return Labelled(Labels(ids, labels.names, counts), missing)


def as_written(cells: Cells, separator: str | None = None, whole_numbers: bool = True) -> Labelled:
    """Every item of every cell, in order. A name is None for an empty one."""
    if isinstance(cells, list):
        return _of_values(cells, separator, whole_numbers)
    import pyarrow as pa

    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if not pa.types.is_nested(cells.type) and not pa.types.is_null(cells.type):
        encoded = cells.dictionary_encode("encode")
        distinct = _of_values(encoded.dictionary.to_pylist(), separator, whole_numbers)
        return _at(distinct, _int32s(encoded.indices))
    is_list = pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)
    if not is_list or cells.null_count or pa.types.is_nested(cells.type.value_type):
        return _of_values(cells.to_pylist(), separator, whole_numbers)
    items = as_written(cells.flatten(), None, whole_numbers).labels
    counts = _int32s(cells.value_lengths().cast(pa.int32()))
    return Labelled(replace(items, counts=counts), np.zeros(len(cells), bool))


def _refuse_first(labels: Labels, problems: Sequence[str | None], refusal: Refusal) -> None:
    """`problems` has one, or None, for each name."""
    if any(problems):
        place = np.array(list(map(bool, problems)))[labels.ids].argmax()
        raise refusal(int(labels.rows[place]), str(problems[labels.ids[place]]))


def _kept(labels: Labels, ids: np.ndarray, kept: np.ndarray, names: Sequence[Any]) -> Labels:
    counts = np.bincount(labels.rows[kept], minlength=len(labels)).astype(np.int32)
    return Labels(ids[kept].astype(np.int32), names, counts)


def _flags(labels: Labels, where: str, refusal: Refusal) -> np.ndarray:
    """Of each item. An empty one is not set."""
    flags = [name is not None and flag_of(name) for name in labels.names]
    pairs = zip(labels.names, flags, strict=True)
    problems = [f"{where} has {x!r:.40}, not 0 or 1" if y is None else None for x, y in pairs]
    _refuse_first(labels, problems, refusal)
    return np.array(flags, bool)[labels.ids]


def _from_columns(chunk: Chunk, reading: Reading) -> Labelled:
    names, table, empty = list(map(label_text, reading.layout.label_columns)), [], []
    for column, name in zip(reading.labels, names, strict=True):
        labels, missing = as_written(chunk.columns[column])
        if labels.counts is not None:
            raise chunk.refusal(0, f"the label column {name!r} has lists, not 0 or 1")
        table.append(_flags(labels, f"the label column {name!r}", chunk.refusal))
        empty.append(missing)
    chunk.notes["took {} empty cells of the label columns as 0"] += int(np.sum(empty))
    rows, ids = np.nonzero(np.column_stack(table))
    counts = np.bincount(rows, minlength=len(chunk)).astype(np.int32)
    return Labelled(Labels(ids.astype(np.int32), names, counts), np.zeros(len(chunk), bool))


def _from_indicators(found: Labelled, length: int, refusal: Refusal) -> Labelled:
    labels, missing = found
    if (wrong := (labels.per_row != length) & (labels.per_row > 0) & ~missing).any():
        problem = f"this row does not have a 0 or 1 for each of {length} labels, as the first do"
        raise refusal(int(wrong.argmax()), problem)
    places = np.arange(len(labels.ids)) - offsets(labels.per_row)[labels.rows]
    flags = _flags(labels, "this list of flags", refusal)
    return Labelled(_kept(labels, places, flags, list(range(length))), missing)


def labels_of(chunk: Chunk, reading: Reading) -> Labelled:
    if len(reading.labels) > 1:
        return _from_columns(chunk, reading)
    layout, cells = reading.layout, chunk.columns[reading.labels[0]]
    labels, missing = found = as_written(cells, layout.label_separator, reading.whole_numbers)
    problems = [name.problem if isinstance(name, _Unusable) else None for name in labels.names]
    _refuse_first(labels, problems, chunk.refusal)
    if layout.indicators:
        return _from_indicators(found, layout.indicators, chunk.refusal)
    if None in labels.names:
        names, gap = [name for name in labels.names if name is not None], labels.names.index(None)
        labels = _kept(labels, labels.ids - (labels.ids > gap), labels.ids != gap, names)
    return Labelled(labels.without_repeats(), missing)
