"""From the rows of a CSV file or a sheet to the cells that are wanted of each."""

from collections.abc import Iterable, Iterator, Sequence

from fastlr.readers.delimited import ESCAPE_HINT, Row
from fastlr.readers.request import Notes
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.sniffing.shape import filled_fields
from fastlr.readers.source import Source


def named_width(reading: Reading) -> int:
    """The columns after these have no name, and are not read."""
    assert reading.sample is not None
    sample = reading.sample
    return sample.width if sample.names is None else max(*sample.in_use, *reading.columns, 0) + 1


def wanted_cells(
    source: Source, rows: Iterable[Row], reading: Reading, notes: Notes, *, ragged: bool = False
) -> Iterator[tuple[int, Sequence[str]]]:
    """Rows that are not `ragged` must have the table's number of fields, but for empty ones."""
    assert reading.sample is not None
    width, header = reading.sample.width, list(reading.sample.names or ())
    columns, named = reading.columns, named_width(reading)
    for line, _, fields in rows:
        if not any(map(str.strip, fields)):
            if not reading.labels and (ragged or width == 1 or len(fields) > 1):
                yield line, [""] * len(columns)  # predictions must line up with a sheet's rows
            continue
        if len(fields) != width:
            if not ragged and (filled_fields(fields[width:]) or len(fields) <= min(reading.inputs)):
                escapes = not reading.layout.escapechar and any(x.endswith("\\") for x in fields)
                raise source.error(
                    line,
                    f"this row has {len(fields)} fields where the table has {width}; quote a "
                    "text that holds the separator, or name the --delimiter"
                    + ESCAPE_HINT
                    * escapes,
                )
            if reading.fields and not ragged and len(fields) <= max(reading.inputs):
                notes[
                    f"{{}} rows of {source.name} lack their last cells, which count as empty"
                ] += 1
            fields += [""] * (width - len(fields))
        if header and fields[0].lstrip("\ufeff") == header[0] and fields[1:] == header[1:]:
            continue  # where files were joined
        if named < len(fields) and filled_fields(fields[named:]):
            notes["ignored what {} rows have in the unnamed columns of " + source.name] += 1
        yield line, [fields[k] for k in columns]
