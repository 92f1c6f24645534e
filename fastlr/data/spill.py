"""The binary cache behind a data set on disk.

It is a temporary file that has no name, so it vanishes with the process, even a killed one, and
can never be stale. Rows are written in short pieces, and any list of pieces can be read back as
one part.
"""

import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from fastlr.data.dataset import P
from fastlr.data.packing import Packing, pack
from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, offsets

# What a piece is measured in. A column has one element for each of the first three.
_ROWS, _ENTRIES, _LABELS, _BYTES = range(4)


class Spill(Generic[P]):
    def __init__(self, first: P, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._template = first.take(np.zeros(len(first), bool))
        self._names: dict[Any, int] = {}
        self._edges = [np.zeros((1, 4), np.int64)]  # how much comes before each piece
        self._packings: list[list[Packing]] = []  # of each column of each piece
        self._one_label_each = True
        self._file = tempfile.TemporaryFile(prefix="fastlr-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self.nbytes = 0  # once read back

    @property
    def pieces(self) -> int:
        return len(self._packings)

    def _columns(self, part: P) -> list[tuple[np.ndarray, int]]:
        labels = part.known_labels
        per_row = np.diff(part.indptr), part.row_keys, labels.per_row
        return [
            *((array, _ROWS) for array in per_row),
            (labels.ids_in(self._names), _LABELS),
            *((getattr(part, name), _ENTRIES) for name in part.RAGGED),
        ]

    def _write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]

    def append(self, part: P) -> None:
        if not len(part):
            return
        count = min(len(part), -(-part.nbytes // self._piece_bytes))
        rows = np.arange(count + 1) * len(part) // count
        edges = [rows, part.indptr[rows], offsets(part.known_labels.per_row)[rows]]
        columns = [(*pack(array), edges[unit]) for array, unit in self._columns(part)]
        runs = [array[cuts[k] : cuts[k + 1]] for k in range(count) for array, _, cuts in columns]
        try:
            self._write(b"".join(np.ascontiguousarray(run).data for run in runs))
        except OSError as error:
            raise InputError(
                f"cannot write the cache in {tempfile.gettempdir()}: {error.strerror}; "
                "free some disk space or point TMPDIR to another disk"
            ) from error
        edges.append(np.sum([array.itemsize * cuts for array, _, cuts in columns], axis=0))
        self._edges.append(self._edges[-1][-1] + np.stack(edges, axis=1)[1:])
        self._packings += [[packing for _, packing, _ in columns]] * count
        self._one_label_each &= part.known_labels.counts is None
        self.nbytes += part.nbytes
        if isinstance(part, Batch) and isinstance(self._template, Batch):
            self._template = replace(self._template, width=max(part.width, self._template.width))

    def _extents(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the sizes of the pieces, in each unit."""
        (edges,) = self._edges = [np.concatenate(self._edges)] if self._edges[1:] else self._edges
        return edges[pieces], edges[pieces + 1] - edges[pieces]

    def rows(self, pieces: np.ndarray) -> np.ndarray:
        """The place of each of their rows among all rows."""
        starts, sizes = (extent[:, _ROWS] for extent in self._extents(pieces))
        return np.repeat(starts - offsets(sizes)[:-1], sizes) + np.arange(sizes.sum())

    def _fetch(self, start: int, out: np.ndarray) -> None:
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(out.data) != len(out):
                raise OSError("the cache on disk was cut short")

    def read(self, pieces: np.ndarray) -> P:
        starts, sizes = self._extents(pieces)
        places = (np.cumsum(sizes, axis=0) - sizes).tolist()
        columns = [
            (np.empty(sizes[:, unit].sum(), empty.dtype), unit)
            for empty, unit in self._columns(self._template)
        ]
        buffer = np.empty(sizes[:, _BYTES].max(), np.uint8)
        for k, (piece, size) in enumerate(zip(pieces.tolist(), sizes.tolist(), strict=True)):
            self._fetch(starts[k, _BYTES], buffer[: size[_BYTES]])
            at = 0
            for (out, unit), packing in zip(columns, self._packings[piece], strict=True):
                packed = np.frombuffer(buffer, packing.dtype, size[unit], at)
                packing.unpack(packed, out[places[k][unit] :][: size[unit]])
                at += packed.nbytes
        lengths, keys, counts, ids, *ragged = (out for out, _ in columns)
        arrays: dict[str, Any] = dict(zip(self._template.RAGGED, ragged, strict=True))
        labels = Labels(ids, list(self._names), None if self._one_label_each else counts)
        return replace(self._template, indptr=offsets(lengths), keys=keys, labels=labels, **arrays)
