"""Strings as spans of one text, and copying them out to make columns or lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastlr.kernels import fields
from fastlr.kernels.simd import BYTES
from fastlr.parts.columns import Strings
from fastlr.spec.arrays import offsets, read_only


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
        fields.gather(*(read_only(np.ascontiguousarray(x)) for x in self), out)
        return Strings(read_only(indptr), out[:-BYTES])

    def with_rows(self, rows: np.ndarray, others: "Spans") -> "Spans":
        """A copy in which `others` stand in for these rows."""
        starts, stops, size = self.starts.copy(), self.stops.copy(), len(self.text)
        starts[rows], stops[rows] = others.starts + size, others.stops + size
        return Spans(np.concatenate([self.text, others.text]), starts, stops)

    def listed(self, indptr: np.ndarray, separator: str) -> "Spans":
        """Each run of strings that `indptr` cuts, joined into one."""
        items, _, stops = joined([self, separator], len(self.starts))
        ends = np.append(0, stops)[indptr]
        return Spans(items, ends[:-1], np.maximum(ends[1:] - len(separator.encode()), ends[:-1]))


def joined(pieces: Sequence[Spans | str], rows: int) -> Spans:
    """Row by row, the pieces one after another. A `str` is the same in each row."""
    columns = [Spans.spelling([x]) if isinstance(x, str) else x for x in pieces]
    starts, stops = np.empty((2, rows, len(pieces)), np.int64)
    size = 0
    for k, column in enumerate(columns):
        starts[:, k], stops[:, k] = column.starts + size, column.stops + size
        size += len(column.text)
    text = np.concatenate([column.text for column in columns])
    indptr, utf8 = Spans(text, starts.ravel(), stops.ravel()).gathered()
    return Spans.of(Strings(indptr[:: len(pieces)], utf8))


def columns_of(
    text: np.ndarray, befores: np.ndarray, stops: np.ndarray, wanted: Sequence[int]
) -> list[Strings]:
    """The `wanted` columns of cells, which lie after `befores` up to `stops`: (rows, columns)."""
    text, befores, stops = map(read_only, (text, befores, stops))
    fields.add_lengths(befores, stops, sizes := np.zeros(stops.shape[1], np.int32))
    places, columns = offsets(sizes[wanted] + BYTES), np.array(wanted, np.int64)
    indptr, out = np.empty((len(wanted), len(stops) + 1), np.int64), np.empty(places[-1], np.uint8)
    indptr[:, 0] = 0
    fields.gather_columns(text, befores, stops, columns, places, indptr, out)
    return [
        Strings(ends, out[at : at + ends[-1]]) for at, ends in zip(places, indptr, strict=False)
    ]
