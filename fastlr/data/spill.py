"""The binary cache behind a data set on disk.

Each column is appended to a temporary file that has no name, so the cache vanishes with the
process, even a killed one, and can never be stale. Rows are indexed in short pieces, and any list
of pieces can be read back as one part.
"""

import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from fastlr.data.dataset import P
from fastlr.data.labels import Labels, offsets
from fastlr.data.parts import Batch
from fastlr.errors import InputError

_ROWS, _ENTRIES, _LABELS = range(3)


class _Column:
    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._file = tempfile.TemporaryFile(prefix="fastlr-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> None:
        rest = np.ascontiguousarray(array, self._dtype).view(np.uint8).data
        while rest:
            rest = rest[self._file.write(rest) :]

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        array = np.empty((stops - starts).sum(), self._dtype)
        rest, size = array.view(np.uint8).data, self._dtype.itemsize
        with self._lock:
            for start, stop in zip((starts * size).tolist(), (stops * size).tolist(), strict=True):
                self._file.seek(start)
                if self._file.readinto(rest[: stop - start]) != stop - start:
                    raise OSError("the cache on disk was cut short")
                rest = rest[stop - start :]
        return array


class Spill(Generic[P]):
    def __init__(self, first: P, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._template = first.take(np.zeros(len(first), bool))
        self._names: dict[Any, int] = {}
        self._columns: dict[str, _Column] = {}
        self._edges = [np.zeros((1, 3), np.int64)]  # rows, entries and labels before each piece
        self._one_label_each = True
        self.nbytes = 0

    @property
    def pieces(self) -> int:
        return sum(map(len, self._edges)) - 1

    def append(self, part: P) -> None:
        if not len(part):
            return
        labels = part.known_labels
        columns = {name: getattr(part, name) for name in part.RAGGED}
        columns["lengths"] = np.diff(part.indptr).astype(np.uint32)
        columns["keys"] = part.row_keys
        columns["label_counts"] = labels.per_row
        columns["label_ids"] = labels.ids_in(self._names)
        try:
            for name, array in columns.items():
                if name not in self._columns:
                    self._columns[name] = _Column(array.dtype)
                self._columns[name].append(array)
        except OSError as error:
            raise InputError(
                f"cannot write the cache in {tempfile.gettempdir()}: {error.strerror}; "
                "free some disk space or point TMPDIR to another disk"
            ) from error
        count = min(len(part), -(-part.nbytes // self._piece_bytes))
        ends = np.arange(1, count + 1) * len(part) // count
        edges = np.stack([ends, part.indptr[ends], offsets(labels.per_row)[ends]], axis=1)
        self._edges.append(self._edges[-1][-1] + edges)
        self._one_label_each &= labels.counts is None
        self.nbytes += part.nbytes
        if isinstance(part, Batch) and isinstance(self._template, Batch):
            self._template = replace(self._template, width=max(part.width, self._template.width))

    def read(self, pieces: np.ndarray) -> P:
        edges = self._edges = [np.concatenate(self._edges)] if len(self._edges) > 1 else self._edges

        def column(name: str, unit: int) -> Any:
            return self._columns[name].read(edges[0][pieces, unit], edges[0][pieces + 1, unit])

        counts = None if self._one_label_each else column("label_counts", _ROWS)
        return replace(
            self._template,
            indptr=offsets(column("lengths", _ROWS)),
            keys=column("keys", _ROWS),
            labels=Labels(column("label_ids", _LABELS), list(self._names), counts),
            **{name: column(name, _ENTRIES) for name in self._template.RAGGED},
        )
