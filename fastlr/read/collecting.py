"""From a chunk of a file's columns to `Records`: its texts joined, its labels numbered.

Python sees only the distinct values of a label column.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.grades import HALVES
from fastlr.errors import BadRow, InputError
from fastlr.kernels.arrays import offsets
from fastlr.parse import spans
from fastlr.parse.cell_values import hashes_of, numbers_of, without_units
from fastlr.parts import passthrough
from fastlr.parts.columns import (
    Array,
    Columns,
    Strings,
    arrow_array,
    arrow_scalar,
    as_strings,
    as_vectors,
    holds_vectors,
    int32s,
    python_values,
)
from fastlr.parts.labels import Labels, flag_of, label_text, listed_labels, not_a_grade
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.read import scanning
from fastlr.read.chunks import Cells, Chunk, ChunkTask, Parsed, Refusal
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.reading import Reading, Wanted
from fastlr.read.sniffing.roles import REJECTIONS
from fastlr.read.source import Source
from fastlr.settings.layout import COLUMNAR

_NESTED = (
    "a label must be a string, a number, a list of them or an object of 0s and 1s; --label-column "
    "takes a dotted name such as meta.label or annotations.0.label"
)


class _Unusable(NamedTuple):
    """Stands in for a label until its row is known."""

    problem: str


class Labelled(NamedTuple):
    labels: Labels
    missing: np.ndarray  # rows whose cell is empty, and not an empty list


def _typed(value: object, whole_numbers: bool) -> Any:
    """Keep an integer, and turn any other label into a string with no outer spaces, or None."""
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


def _of_values(values: Sequence[object], separator: str | None, whole_numbers: bool) -> Labelled:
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
    """Return every item of every cell, in order. A name is None for an empty one."""
    if isinstance(cells, list):
        return _of_values(cells, separator, whole_numbers)
    import pyarrow as pa

    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if not pa.types.is_nested(cells.type) and not pa.types.is_null(cells.type):
        encoded = cells.dictionary_encode("encode")
        distinct = _of_values(python_values(encoded.dictionary), separator, whole_numbers)
        return _at(distinct, int32s(encoded.indices))
    is_list = pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)
    if not is_list or cells.null_count or pa.types.is_nested(cells.type.value_type):
        return _of_values(python_values(cells), separator, whole_numbers)
    items = as_written(cells.flatten(), None, whole_numbers).labels
    counts = int32s(cells.value_lengths().cast(pa.int32()))
    return Labelled(replace(items, counts=counts), np.zeros(len(cells), bool))


def _refuse_first(labels: Labels, problems: Sequence[str | None], refusal: Refusal) -> None:
    """Raise for the first row whose label has a problem. `problems` has an entry for each name."""
    if any(problems):
        place = np.array(list(map(bool, problems)))[labels.ids].argmax()
        raise refusal(int(labels.rows[place]), str(problems[labels.ids[place]]))


def _kept(labels: Labels, ids: np.ndarray, kept: np.ndarray, names: Sequence[object]) -> Labels:
    counts = np.bincount(labels.rows[kept], minlength=len(labels)).astype(np.int32)
    return Labels(ids[kept].astype(np.int32), names, counts)


def _flags(labels: Labels, where: str, refusal: Refusal) -> np.ndarray:
    """Return each item as True or False. An empty one is False."""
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


def _arrow_strings(cells: Cells) -> Any:
    """Return the cells as `large_string`, or None if that would take a look at each."""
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
    return cells if isinstance(cells, list) else python_values(cells)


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


def _joined(first: Array, second: Array) -> Any:
    import pyarrow.compute as pc

    return pc.coalesce(
        pc.binary_join_element_wise(first, second, arrow_scalar("\n")), first, second
    )


def _texts(columns: list[Cells], refusal: Refusal) -> tuple[Any, int]:
    """Join each row's texts with line breaks. Also return how many rows have none."""
    arrays = list(map(_arrow_strings, columns))
    if all(array is not None for array in arrays):
        texts = functools.reduce(_joined, arrays)
        return texts.fill_null(arrow_scalar("")) if texts.null_count else texts, texts.null_count
    rows = zip(*(_python_strings(cells, refusal) for cells in columns), strict=True)
    found = [[text for text in row if text is not None] for row in rows]
    return Strings.of(list(map("\n".join, found))).to_arrow(), found.count([])


def _as_typed(cells: Cells, as_is: bool) -> Array:
    """Return the cells as `passthrough.encoded` gives them; or `as_is`, unless they are strings."""
    array, kind = _arrow_strings(cells), str(getattr(cells, "type", ""))
    if as_is and kind not in ("", "string", "large_string"):
        return cells
    if kind.startswith(("int", "uint", "bool")):
        import pyarrow.compute as pc

        mark, nothing = arrow_scalar(passthrough.TYPED), arrow_scalar("")
        array = pc.binary_join_element_wise(mark, cells.cast("large_string"), nothing)
    elif array is None or ord(passthrough.TYPED) in Strings.from_arrow(array).first_bytes:
        return Strings.of(list(map(passthrough.encoded, _values(cells)))).to_arrow()
    return array.fill_null(arrow_scalar(passthrough.encoded(None))) if array.null_count else array


def _are_rejections(cells: Cells) -> np.ndarray:
    words = as_written(cells).labels
    is_rejection = np.array([str(word).lower() in REJECTIONS for word in words.names], bool)
    return np.bincount(words.rows, is_rejection[words.ids], len(words)) > 0


def _with_folders(chunk: Chunk, reading: Reading) -> Chunk:
    if (sample := reading.sample) is None:
        return chunk
    folders = {k: list(sample.values(k)) * len(chunk) for k in reading.wanted if k >= sample.width}
    return replace(chunk, columns={**chunk.columns, **folders}) if folders else chunk


def _field(chunk: Chunk, field: Wanted) -> Array:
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


def _numbers(chunk: Chunk, reading: Reading, column: int, noun: str) -> np.ndarray:
    """Parse a column in the spelling of the file's first rows."""
    assert reading.sample is not None
    first = as_strings(list(reading.sample.values(column)))
    cells = without_units(as_strings(chunk.columns[column]))
    found = numbers_of(cells, numbers_of(first).spelling_in_training())
    chunk.notes[f"took the comma of {{}} {noun} to part thousands, as in 1,234"] += found.doubtful
    return found.numbers


def _weights(chunk: Chunk, reading: Reading, column: int) -> np.ndarray:
    weights = _numbers(chunk, reading, column, "weights")
    if (bad := ~(weights >= 0) | np.isinf(weights)).any():
        cell = as_strings(chunk.columns[column])[row := int(bad.argmax())].as_py()
        raise chunk.refusal(row, f"the weight {cell!r:.40} is not a number of 0 or more")
    return weights


def _grades(chunk: Chunk, reading: Reading) -> np.ndarray:
    """Parse graded labels. An empty cell gives NaN."""
    grades = _numbers(chunk, reading, reading.labels[0], "labels")
    if (bad := ~np.isfinite(grades)).any():
        cells = as_strings(chunk.columns[reading.labels[0]])
        if (bad := bad & (hashes_of(cells) != 0)).any():
            problem = not_a_grade(cells[row := int(bad.argmax())].as_py())
            raise chunk.refusal(row, f"{problem}; --skip-bad-rows leaves such rows out")
    return grades


def _places_of_key(chunk: Chunk, objects: Array, name: str) -> dict[str, object]:
    """Find where each JSON object can take a key with this dotted name."""
    places, depths = scanning.places_of_key(Strings.from_arrow(objects), name.split("."))
    if (depths < 0).any():
        problem = f"this row has {name!r} already, or no object to put it in"
        refusal = chunk.refusal(int(depths.argmin()), problem)
        raise InputError(f"{refusal}; give --score-column another name")
    return {passthrough.KEY_PLACE: arrow_array(places), passthrough.KEY_DEPTH: arrow_array(depths)}


def _bad_cells(source: Source, chunk: Chunk, records: Callable[[Chunk], object]) -> list[int]:
    """Skip the rows that `records` refuses, and return them. Each try names one. The others are
    then halved, or many would take quadratic time."""
    bad, left = [], [np.arange(len(chunk))]
    while left:
        try:
            records(replace(chunk.take(rows := left.pop()), notes=Notes()))
        except BadRow as error:
            chunk.notes.skip(source, error)
            bad.append(rows[error.row])
            left += np.array_split(np.delete(rows, error.row), 2)
    return bad


def collect(source: Source, reading: Reading, request: Request, task: ChunkTask) -> Parsed:
    """Parse the rows of `task`, and return them with the notes on them."""
    chunk, bad_cells = task(), []
    notes, records = chunk.notes, functools.partial(_records, source, reading, request)
    bad_lines = [row.line for row in notes.bad_rows]
    try:
        part = records(replace(chunk, notes=(own := Notes())))
    except BadRow:
        if not source.skips_bad_rows:
            raise
        good = np.delete(np.arange(len(chunk)), bad_cells := _bad_cells(source, chunk, records))
        part = records(replace(chunk.take(good), notes=(own := Notes())))
    notes.update(dict(own))
    if not notes.bad_rows:
        return Parsed(part, notes)
    notes.bad_rows.sort(key=lambda row: row.line)
    skipped = np.isin(np.arange(len(chunk)), bad_cells)
    return Parsed(part, notes, np.insert(skipped, np.searchsorted(chunk.lines(), bad_lines), True))


def _records(source: Source, reading: Reading, request: Request, chunk: Chunk) -> Records | None:
    name, notes = source.name, chunk.notes
    if not len(chunk):
        return None
    chunk = _with_folders(chunk, reading)
    pairs = zip(request.passthrough, reading.passthrough, strict=True)
    as_is = request.keeps_types and reading.layout.format in COLUMNAR
    arrays = {passthrough.key_of(x): _as_typed(chunk.columns[k], as_is) for x, k in pairs}
    arrays |= source.places(chunk.lines()) if request.traced else {}
    if request.verbatim and chunk.verbatim is not None:
        arrays[passthrough.VERBATIM] = chunk.verbatim()
    for key in request.folder_keys:
        values = [dict(source.partition).get(key, "")] * len(chunk)
        arrays[passthrough.key_of(key)] = Strings.of(values).to_arrow()
    if request.added_column is not None and reading.layout.format in ("json", "jsonl"):
        arrays |= _places_of_key(chunk, arrays[passthrough.VERBATIM], request.added_column)
    lie = request.is_passing and not (arrays or any(field.is_list for field in reading.fields))
    if reading.fields and lie and isinstance(chunk.columns, spans.ScannedColumns):
        arrays = spans.ScannedColumns(
            chunk.columns.scanned, {x.name: x.column for x in reading.fields}
        )  # type: ignore[assignment]
    elif reading.fields:
        if isinstance(chunk.columns, spans.ScannedColumns):
            chunk.columns.gather_all()
        arrays |= {field.name: _field(chunk, field) for field in reading.fields}
    else:
        arrays[TEXT_COLUMN], absent = _texts(
            [chunk.columns[k] for k in reading.texts], chunk.refusal
        )
        notes[f"{{}} rows of {name} have no text, and were read as empty"] += absent
    weights = None if reading.weights is None else _weights(chunk, reading, reading.weights)
    part = Records(columns=Columns(arrays), sample_weight=weights)
    part = _labelled(part, chunk, reading, name) if reading.labels else part
    part = part.without_zero_weights()  # or their words would enter the vocabulary
    part = replace(part, keys=None)  # they come from `first_row`, which is not known yet
    return part if len(part) else None


def _labelled(part: Records, chunk: Chunk, reading: Reading, name: str) -> Records:
    notes = chunk.notes
    for column in reading.verdicts:
        assert reading.sample is not None
        if (rejected := _are_rejections(chunk.columns[column])).any():
            title = reading.sample.listed([column])
            note = (
                f"skipped {{}} rows of {name} that the column {title} marks as rejected or ignored"
            )
            notes[note] += int(rejected.sum())
            part, chunk = part.take(~rejected), chunk.take(np.flatnonzero(~rejected))
    if reading.layout.graded:
        part = replace(part, grades=(grades := _grades(chunk, reading)))
        labels, missing = Labels.alike(len(part), HALVES[0]), np.isnan(grades)
    else:
        labels, missing = labels_of(chunk, reading)
    part = replace(part, labels=labels)
    if reading.layout.label_separator and not reading.layout.indicators:
        empty = int(np.count_nonzero(labels.per_row == 0))
        notes[f"{{}} rows of {name} have an empty label cell, and count as having no label"] += (
            empty
        )
    elif missing.any():
        notes[f"skipped {{}} rows with no label in {name}"] += int(missing.sum())
        part = part.take(~missing)
    return part
