"""The file behind a data set on disk.

It has no name, so it vanishes with the process, even a killed one, and can never be stale. Rows are
written as the kernels read them, in short pieces, and any list of pieces is read back as one part.
"""

import itertools
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Generic

import numpy as np

from fastlr.data.packing import row_norms
from fastlr.kernels.arrays import offsets
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels
from fastlr.parts.part import P
from fastlr.runtime.atomic import writing_temporary

_LOOKED_AT = 64
_START, _COUNT, _ITEM_BYTES = range(3)  # of one array of one piece

Arrays = dict[str, tuple[np.ndarray, np.ndarray]]  # each with the edges of its pieces


def _in_bytes(array: np.ndarray) -> np.ndarray:
    """Return the array as uint8 if that loses nothing, as with counts and most labels."""
    with np.errstate(invalid="ignore"):
        if not np.array_equal(array[:_LOOKED_AT], array[:_LOOKED_AT].astype(np.uint8)):
            return array
        narrow = array.astype(np.uint8)
    return narrow if np.array_equal(array, narrow) else array


class Spill(Generic[P]):
    def __init__(self, first: P, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._template = first.take(np.zeros(len(first), bool))
        self._names: dict[object, int] = {}
        self._types: dict[str, np.dtype] = {}
        self._extents: list[np.ndarray] = []  # (pieces, arrays, 3) for each appended part
        self._is_weighted, self._one_label_each = False, True
        with writing_temporary("the cache"):
            self._file = tempfile.TemporaryFile(prefix="fastlr-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self.pieces = self.row_count = self.nbytes = 0  # the last is once it is read back

    def _arrays_of(self, part: P, rows: np.ndarray) -> Arrays:
        labels = part.known_labels
        arrays = {
            "keys": (part.row_keys, rows),
            "sample_weight": (part.row_weights, rows),
            "counts": (labels.per_row, rows),
            "ids": (labels.ids_in(self._names), offsets(labels.per_row)[rows]),
        }
        if part.grades is not None:
            arrays["grades"] = part.grades, rows
        if isinstance(part, Batch):
            arrays["lengths"] = np.diff(part.indptr), rows
            arrays["indices"] = part.indices, part.indptr[rows]
            if part.is_packed:
                arrays["norms"] = row_norms(part), rows
            else:
                arrays["values"] = part.values, part.indptr[rows]
        if part.columns is not None:
            blobs = [part.columns[a:b].to_bytes() for a, b in itertools.pairwise(rows.tolist())]
            arrays["columns"] = np.concatenate(blobs), offsets(np.array(list(map(len, blobs))))
        return arrays

    def _write(self, array: np.ndarray) -> None:
        rest = np.ascontiguousarray(array).view(np.uint8).data
        while rest:
            rest = rest[self._file.write(rest) :]

    def append(self, part: P) -> None:
        if not len(part):
            return
        count = min(len(part), -(-part.nbytes // self._piece_bytes))
        arrays = self._arrays_of(part, np.arange(count + 1) * len(part) // count)
        extents = np.empty((count, len(arrays), 3), np.int64)
        for own, (name, (array, edges)) in zip(extents.swapaxes(0, 1), arrays.items(), strict=True):
            self._types[name], stored = array.dtype, _in_bytes(array)
            own[:, _START] = self._file.tell() + edges[:-1] * stored.itemsize
            own[:, _COUNT], own[:, _ITEM_BYTES] = np.diff(edges), stored.itemsize
            with writing_temporary("the cache"):
                self._write(stored)
        self._extents.append(extents)
        self._is_weighted |= part.sample_weight is not None
        self._one_label_each &= part.known_labels.counts is None
        if isinstance(part, Batch) and isinstance(self._template, Batch):
            n_features = max(part.n_features, self._template.n_features)
            self._template = replace(self._template, n_features=n_features)
        self.pieces, self.row_count = self.pieces + count, self.row_count + len(part)
        self.nbytes += part.nbytes

    def _extents_of(self, name: str) -> np.ndarray:
        with self._lock:
            if len(self._extents) > 1:
                self._extents = [np.concatenate(self._extents)]
        return self._extents[0][:, list(self._types).index(name)]

    def rows(self, pieces: np.ndarray) -> np.ndarray:
        """Return the index of each row of these pieces among all rows."""
        sizes = self._extents_of("keys")[:, _COUNT]
        starts, sizes = offsets(sizes)[pieces], sizes[pieces]
        return np.repeat(starts - offsets(sizes)[:-1], sizes) + np.arange(sizes.sum())

    def _fetch(self, start: int, out: np.ndarray) -> np.ndarray:
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(out.data) != out.nbytes:
                raise OSError("the cache on disk was cut short")
        return out

    def _array(self, name: str, pieces: np.ndarray) -> np.ndarray:
        extents = self._extents_of(name)[pieces]
        out, at = np.empty(extents[:, _COUNT].sum(), self._types[name]), 0
        for start, count, item_bytes in extents.tolist():
            own = out[at : (at := at + count)]
            if item_bytes == out.itemsize:
                self._fetch(start, own)
            else:
                own[:] = self._fetch(start, np.empty(count, np.uint8))
        return out

    def _columns(self, pieces: np.ndarray, like: Columns) -> Columns:
        extents = self._extents_of("columns")[pieces].tolist()
        blobs = (self._fetch(start, np.empty(count, np.uint8)) for start, count, _ in extents)
        return Columns.concatenate(list(map(like.from_bytes, blobs)))

    def read(self, pieces: np.ndarray, *, bare: bool = False) -> P:
        """Return these pieces as one part. If it is `bare`, a batch has no features or columns."""
        counts = None if self._one_label_each else self._array("counts", pieces)
        part = replace(
            self._template,
            keys=(keys := self._array("keys", pieces)),
            labels=Labels(self._array("ids", pieces), list(self._names), counts),
            grades=self._array("grades", pieces) if "grades" in self._types else None,
            sample_weight=self._array("sample_weight", pieces) if self._is_weighted else None,
        )
        if bare and isinstance(part, Batch):
            return replace(part, indptr=np.zeros(len(keys) + 1, np.int64), columns=None)
        if part.columns is not None:
            part = replace(part, columns=self._columns(pieces, part.columns))
        if isinstance(part, Batch):
            indptr = offsets(self._array("lengths", pieces))
            indices = self._array("indices", pieces)
            values = indices if part.is_packed else self._array("values", pieces)
            part = replace(part, indptr=indptr, indices=indices, values=values)
            part.with_norms(self._array("norms", pieces) if part.is_packed else None)
        return part

    def whole(self) -> P:
        return self.read(np.arange(self.pieces)) if self.pieces else self._template
