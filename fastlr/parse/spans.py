"""Strings as spans of one text, and copying them out to make columns or lines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastlr.kernels.arrays import offsets, read_only
from fastlr.kernels.simd import BYTES
from fastlr.parse import fields_kernel
from fastlr.parts.columns import Array, Strings

Key = TypeVar("Key")


class Spans(NamedTuple):
    """String k is `text[starts[k]:stops[k]]`."""

    text: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @staticmethod
    def of(strings: Strings) -> "Spans":
        return Spans(strings.utf8, strings.indptr[:-1], strings.indptr[1:])

    @staticmethod
    def spelling(strings: Sequence[str]) -> "Spans":
        return Spans.of(Strings.of(strings))

    def take(self, rows: np.ndarray) -> "Spans":
        return Spans(self.text, self.starts[rows], self.stops[rows])

    def gathered(self) -> Strings:
        indptr = offsets(self.stops - self.starts)
        out = np.empty(indptr[-1] + BYTES, np.uint8)
        fields_kernel.gather(*(read_only(np.ascontiguousarray(x)) for x in self), out)
        return Strings(read_only(indptr), out[:-BYTES])

    def with_rows(self, rows: np.ndarray, others: "Spans") -> "Spans":
        """Return a copy in which `others` stand in for these rows."""
        starts, stops, size = self.starts.copy(), self.stops.copy(), len(self.text)
        starts[rows], stops[rows] = others.starts + size, others.stops + size
        return Spans(np.concatenate([self.text, others.text]), starts, stops)

    def listed(self, indptr: np.ndarray, separator: str) -> "Spans":
        """Return each run of strings that `indptr` cuts, joined into one."""
        items, _, stops = joined_by_row([self, separator], len(self.starts))
        ends = np.append(0, stops)[indptr]
        return Spans(items, ends[:-1], np.maximum(ends[1:] - len(separator.encode()), ends[:-1]))


def joined_by_row(pieces: Sequence[Spans | str], rows: int) -> Spans:
    """Join the pieces row by row. A `str` is the same in each row."""
    columns = [Spans.spelling([x]) if isinstance(x, str) else x for x in pieces]
    starts, stops = np.empty((2, rows, len(pieces)), np.int64)
    size = 0
    for k, column in enumerate(columns):
        starts[:, k], stops[:, k] = column.starts + size, column.stops + size
        size += len(column.text)
    text = np.concatenate([column.text for column in columns])
    indptr, utf8 = Spans(text, starts.ravel(), stops.ravel()).gathered()
    return Spans.of(Strings(indptr[:: len(pieces)], utf8))


class ScannedColumns(Mapping[Key, Any]):
    """Columns whose cells still lie in a scanned text. Each becomes an Arrow array on first use."""

    def __init__(self, scanned: fields_kernel.Scanned, places: Mapping[Key, int]) -> None:
        self.scanned, self.places, self._arrays = scanned, places, dict[Key, Any]()

    def __getitem__(self, key: Key) -> Array:
        if key not in self._arrays:
            text, befores, stops, *_ = self.scanned
            starts, ends = (x[:, self.places[key]].astype(np.int64) for x in (befores, stops))
            self._arrays[key] = Spans(text, starts + 1, ends).gathered().to_arrow()
        return self._arrays[key]

    def gather_all(self) -> None:
        """Make all arrays at once, which for many columns is far quicker than one by one."""
        text, befores, stops, *_ = self.scanned
        places, rows = list(self.places.values()), len(befores)
        starts, ends = (x.T[places].astype(np.int64).ravel() for x in (befores, stops))
        cells = Spans(text, starts + 1, ends).gathered().to_arrow()
        self._arrays = {key: cells.slice(k * rows, rows) for k, key in enumerate(self.places)}

    def as_input(self) -> fields_kernel.Scanned:
        return fields_kernel.Scanned(*map(read_only, self.scanned))

    def are_ascii(self, places: np.ndarray) -> np.ndarray:
        """Return whether all cells of each of these columns are."""
        text, befores, stops, *_ = self.scanned
        if text.max(initial=0) < 0x80:
            return np.ones(len(places), bool)
        others = offsets(text >= 0x80)
        return (others[stops[:, places]] == others[befores[:, places] + 1]).all(axis=0)

    def __contains__(self, key: object) -> bool:
        return key in self.places

    def __iter__(self) -> Iterator[Key]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
