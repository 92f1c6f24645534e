"""From a chunk of a file's columns to a part: its texts joined, its labels numbered."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.data.values import numbers_of
from fastlr.parts import carried
from fastlr.parts.cells import as_strings, as_vectors, holds_vectors
from fastlr.parts.columns import Columns, Strings, arrow_scalar
from fastlr.parts.records import TEXT, Records
from fastlr.readers import labelling
from fastlr.readers.request import Notes, Request
from fastlr.readers.sniffing.doubts import REJECTIONS
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.whole_rows import Wanted
from fastlr.readers.source import Source
from fastlr.readers.tables import Cells, Chunk, Refusal, Task


def _arrow_strings(cells: Cells) -> Any:
    """As `large_string`, or None if that takes a look at each cell."""
    if isinstance(cells, list):
        return None
    import pyarrow as pa

    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if not str(kind).removeprefix("large_").startswith(("string", "binary")):
        return None
    try:
        return cells if cells.type == pa.large_string() else cells.cast(pa.large_string())
    except pa.ArrowException:
        return None


def _values(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.to_pylist()


def _python_strings(cells: Cells, refusal: Refusal) -> list[str | None]:
    strings: list[str | None] = []
    for row, value in enumerate(_values(cells)):
        try:
            if isinstance(value, dict | list):
                raise refusal(row, "the text is not a string; name another --text-column")
            text = value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError as error:
            raise refusal(row, "the text is not UTF-8; name another --text-column") from error
        strings.append(None if text is None or text != text else str(text))
    return strings


def _joined(first: Any, second: Any) -> Any:
    import pyarrow.compute as pc

    return pc.coalesce(
        pc.binary_join_element_wise(first, second, arrow_scalar("\n")), first, second
    )


def _texts(columns: list[Cells], refusal: Refusal) -> tuple[Any, int]:
    """Those of each row on lines of their own, and how many rows have none."""
    arrays = list(map(_arrow_strings, columns))
    if all(array is not None for array in arrays):
        texts = functools.reduce(_joined, arrays)
        return texts.fill_null(arrow_scalar("")) if texts.null_count else texts, texts.null_count
    rows = zip(*(_python_strings(cells, refusal) for cells in columns), strict=True)
    found = [[text for text in row if text is not None] for row in rows]
    return Strings.of(list(map("\n".join, found))).to_arrow(), found.count([])


def _as_typed(cells: Cells) -> Any:
    array = _arrow_strings(cells)
    is_plain = array is not None and not array.null_count
    if is_plain and ord(carried.TYPED) not in Strings.from_arrow(array).first_bytes:
        return array
    return Strings.of(list(map(carried.packed, _values(cells)))).to_arrow()


def _count_rejections(cells: Cells) -> int:
    words = labelling.as_written(cells).labels
    is_rejection = np.array([str(word).lower() in REJECTIONS for word in words.names], bool)
    return int(np.count_nonzero(is_rejection[words.ids]))


def _with_folders(chunk: Chunk, reading: Reading) -> Chunk:
    if (sample := reading.sample) is None:
        return chunk
    folders = {k: list(sample.values(k)) * len(chunk) for k in reading.wanted if k >= sample.width}
    return replace(chunk, columns=chunk.columns | folders)


def _field(chunk: Chunk, field: Wanted) -> Any:
    if not field.is_list:
        return as_strings(chunk.columns[field.column])
    try:
        return as_vectors(chunk.columns[field.column])
    except ValueError as error:
        rows = enumerate(_values(chunk.columns[field.column]))
        row = next((k for k, cell in rows if cell is not None and not holds_vectors([cell])), 0)
        problem = (
            f"the column {field.name!r} has no list of numbers here, as it has in the first rows"
        )
        raise chunk.refusal(row, problem) from error


def _weights(chunk: Chunk, column: int) -> np.ndarray:
    found = numbers_of(cells := as_strings(chunk.columns[column]))
    if (bad := ~(found.numbers >= 0)).any():
        cell = cells[row := int(bad.argmax())].as_py()
        raise chunk.refusal(row, f"the weight {cell!r:.40} is not a number of 0 or more")
    chunk.notes["took the comma of {} weights to part thousands, as in 1,234"] += found.doubtful
    return found.numbers


def collect(
    source: Source, reading: Reading, request: Request, task: Task
) -> tuple[Records | None, Notes]:
    """The rows that `task` parses, if it has any, and the notes on them."""
    chunk, name = task(), source.name
    notes = chunk.notes
    if not len(chunk):
        return None, notes
    chunk = _with_folders(chunk, reading)
    pairs = zip(request.carried, reading.carried, strict=True)
    arrays = {carried.key_of(title): _as_typed(chunk.columns[k]) for title, k in pairs}
    arrays |= source.places(chunk.lines()) if request.traced else {}
    if reading.fields:
        arrays |= {field.name: _field(chunk, field) for field in reading.fields}
    else:
        arrays[TEXT], absent = _texts([chunk.columns[k] for k in reading.texts], chunk.refusal)
        notes[f"{{}} rows of {name} have no text, and were read as empty"] += absent
    if not reading.labels:
        return Records(columns=Columns(arrays)), notes
    for column in reading.verdicts:
        assert reading.sample is not None
        notes[
            f"{name}: the column {reading.sample.listed([column])} marks {{}} rows as rejected or "
            "ignored, but their labels are taken as true; leave those rows out"
        ] += _count_rejections(chunk.columns[column])
    labels, missing = labelling.labels_of(chunk, reading)
    weights = None if reading.weights is None else _weights(chunk, reading.weights)
    part = Records(columns=Columns(arrays), labels=labels, sample_weight=weights)
    if reading.layout.label_separator and not reading.layout.indicators:
        empty = int(np.count_nonzero(labels.per_row == 0))
        notes[f"{{}} rows of {name} have an empty label cell, and count as having no label"] += (
            empty
        )
    elif missing.any():
        notes[f"skipped {{}} rows with no label in {name}"] += int(missing.sum())
        part = part.take(~missing)
    if part.sample_weight is not None and not part.sample_weight.all():
        part = part.take(part.sample_weight > 0)  # or their words would enter the vocabulary
    part = replace(part, keys=None)  # they come from `first_row`, which is not known yet
    return part if len(part) else None, notes
