"""Columns that pass through with their rows: cells that the user wants back, and the place of each
row in its file. Their names start with a character that keeps them apart from a table's own."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastlr.parts.columns import Array, Columns, Decimal, Strings, arrow_array, int32s
from fastlr.parts.part import P, Part

_APART = "\x1f"
LINE, FILE = f"{_APART}line", f"{_APART}file"
GROUP = f"{_APART}group"  # see `data.groups`
# Each row as its file has it: its lines, the text of a JSON object, or all columns of Parquet.
VERBATIM = f"{_APART}verbatim"
# Where in that text a JSON object can take a new key, and in how many objects of its name that is.
KEY_PLACE, KEY_DEPTH = f"{_APART}key place", f"{_APART}key depth"
TYPED = "\x01"  # starts a cell that is no plain string, and is JSON from there on


class Json(str):
    """A number, list or the like, as it was typed."""


def key_of(name: str) -> str:
    return f"{_APART}kept {name}"


def _as_json(value: object) -> str:
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_json(str(k))}: {_as_json(x)}' for k, x in value.items())}}}"
    is_missing = isinstance(value, float) and not math.isfinite(value)
    return json.dumps(None if is_missing else value, ensure_ascii=False, default=_as_text)


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def encoded(value: object) -> str:
    if type(value) is str and not value.startswith(TYPED):
        return value
    return TYPED + _as_json(value)


def decoded(cell: str) -> str | None:
    if not cell.startswith(TYPED):
        return cell
    return json.loads(cell[1:]) if cell[1] in '"n' else Json(cell[1:])


def kept_cells(part: Part, name: str) -> Array:
    """Return the Arrow array of a column that passes through."""
    assert part.columns is not None
    return part.columns.arrays[key_of(name)]


def verbatim(part: Part) -> Array:
    assert part.columns is not None
    return part.columns.arrays[VERBATIM]


def key_places(part: Part) -> list[np.ndarray]:
    assert part.columns is not None
    return [int32s(part.columns.arrays[name]) for name in (KEY_PLACE, KEY_DEPTH)]


def places(files: Sequence[str], lines: Sequence[int] | np.ndarray) -> dict[str, object]:
    return {FILE: Strings.of(files).to_arrow(), LINE: arrow_array(np.array(lines, np.int64))}


def files_of(part: Part) -> set[str]:
    assert part.columns is not None
    return set(part.columns.arrays[FILE].unique().to_pylist())


def without(part: P, *, but: str = "") -> P:
    arrays = {} if part.columns is None else part.columns.arrays
    own = {name: array for name, array in arrays.items() if name == but or name[:1] != _APART}
    return replace(part, columns=Columns(own) if own else None)
