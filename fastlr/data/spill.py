"""The binary cache behind a data set on disk.

It is a temporary file that has no name, so it vanishes with the process, even a killed one, and
can never be stale. Rows are written in short pieces, with their numbers packed with no loss, and
any list of pieces can be read back as one batch.
"""

import itertools
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels import packing
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels
from fastlr.parts.part import NUMBERS
from fastlr.runtime.atomic import writing_temporary
from fastlr.spec.arrays import offsets, read_only

_DIVISORS = 10.0 ** np.arange(10)
_SAMPLE, _PALETTE_SAMPLE = 256, 4096
_THREE_BYTES, _NO_BYTES = np.dtype("V3"), np.dtype("V0")
_LEAST_COVERED = 1 / 3  # of the values by a palette, or its codes would take more than they save
_SPARE = 8

# What a piece is measured in. A flat array has an element for each of one of the first four.
_UNITS = _ROWS, _LABELS, _NONZEROS, _ARROW_BYTES, _BYTES, _BARE_BYTES = range(6)


class Packing(NamedTuple):
    """How numbers are stored: as `dtype`, over a `divisor`, or as places in a `palette`. Values
    that the palette lacks follow their piece's codes."""

    dtype: np.dtype
    divisor: float = 1.0
    palette: np.ndarray | None = None

    def unpack(self, stored: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` from the start of the bytes `stored`, which has some to spare."""
        size = len(out) * self.dtype.itemsize
        if self.palette is not None and not size:
            out[...] = self.palette[0]
        elif self.palette is not None:
            packing.unpack_values(stored, self.palette, stored[size:], out.view(np.uint32))
        elif self.dtype == _THREE_BYTES:
            packing.unpack_indices(stored, out)
        elif self.divisor == 1:
            out[...] = stored[:size].view(self.dtype)
        else:
            np.divide(stored[:size].view(self.dtype), self.divisor, out=out, dtype=out.dtype)


def _narrowest(low: Any, high: Any, array: np.ndarray) -> np.dtype | None:
    """The narrowest type for such whole numbers, if that is narrower than the array's."""
    kinds = np.uint8, np.uint16, np.int32
    fitting = (k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max)
    return next((k for k in map(np.dtype, fitting) if k.itemsize < array.itemsize), None)


def _as_decimals(array: np.ndarray, low: Any, high: Any) -> tuple[np.ndarray, Packing] | None:
    """A whole number over a power of ten rounds to the very float that its decimal was read as."""
    sample, divisors = array[:_SAMPLE, None], _DIVISORS.astype(array.dtype)
    with np.errstate(over="ignore"):
        exact = (np.rint(sample * divisors) / divisors == sample).all(axis=0)
        divisor = float(divisors[exact.argmax()])
        dtype = _narrowest(np.rint(low * divisor), np.rint(high * divisor), array)
    if not exact.any() or dtype is None:
        return None
    whole = (array if divisor == 1 else np.rint(array * divisor)).astype(dtype)
    back = whole if divisor == 1 else np.divide(whole, divisor, dtype=array.dtype)
    return (whole, Packing(dtype, divisor)) if np.array_equal(back, array) else None


def _by_palette(array: np.ndarray, cuts: np.ndarray) -> tuple[list[Any], Packing] | None:
    bits = read_only(array.view(np.uint32))
    values, counts = np.unique(bits[:_PALETTE_SAMPLE], return_counts=True)
    common = np.argsort(-counts, kind="stable")[: packing.ESCAPE]
    if (counts[common] - 1).sum() < _LEAST_COVERED * counts.sum():
        return None
    palette, slots = np.zeros(packing.ESCAPE + 1, np.uint32), np.zeros(packing.SLOTS, np.uint8)
    palette[: len(common)] = values[common]
    slots[packing.slots_of(values[common[::-1]])] = np.arange(len(common))[::-1]
    pieces = []
    for run in np.split(bits, cuts[1:-1]):
        codes, rest = np.empty(len(run), np.uint8), np.empty(len(run), np.uint32)
        count = packing.pack_values(run, palette, slots, codes, rest)
        pieces.append(np.concatenate([codes, rest[:count].view(np.uint8)]))
    return pieces, Packing(np.dtype(np.uint8), palette=palette)


def pack(array: np.ndarray, cuts: np.ndarray) -> tuple[list[np.ndarray], Packing]:
    """The pieces of an array between `cuts`, each in as few bytes as is quick and loses nothing."""
    array = packed = np.ascontiguousarray(array)
    how, (low, high) = Packing(array.dtype), (array.min(), array.max()) if len(array) else (0, 0)
    if low == high:
        packed, how = np.zeros(len(array), _NO_BYTES), Packing(_NO_BYTES, palette=np.array([low]))
    elif array.dtype.kind == "f":
        if found := _as_decimals(array, low, high):
            packed, how = found
        elif array.dtype == np.float32 and (pieces := _by_palette(array, cuts)):
            return pieces
    elif dtype := _narrowest(low, high, array):
        packed, how = array.astype(dtype), Packing(dtype)
    elif array.dtype == np.int32 and low >= 0 and high < 1 << 24:
        packed, how = np.empty(len(array), _THREE_BYTES), Packing(_THREE_BYTES)
        packing.pack_indices(read_only(array), packed.view(np.uint8))
    return [packed[start:stop] for start, stop in itertools.pairwise(cuts.tolist())], how


class Spill:
    def __init__(self, first: Batch, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._template = first.take(np.zeros(len(first), bool))
        self._names: dict[Any, int] = {}
        self._edges = [np.zeros((1, len(_UNITS)), np.int64)]  # how much comes before each piece
        self._packings: list[list[Packing]] = []  # of each flat array of each piece
        self._given = {"keys"}  # the numbers that are not just their defaults
        self._one_label_each = True
        with writing_temporary("the cache"):
            self._file = tempfile.TemporaryFile(prefix="fastlr-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self.nbytes = 0  # once read back

    @property
    def pieces(self) -> int:
        return len(self._packings)

    @property
    def row_count(self) -> int:
        return int(self._edges[-1][-1, _ROWS])

    @property
    def nonzeros(self) -> int:
        return int(self._edges[-1][-1, _NONZEROS])

    def _metadata(self, batch: Batch) -> dict[str, tuple[np.ndarray, int]]:
        """The labels, weights and keys as flat arrays, each with its unit."""
        labels = batch.known_labels
        flat = {name: (getattr(batch, filled), _ROWS) for name, filled in NUMBERS.items()}
        flat.update(counts=(labels.per_row, _ROWS), ids=(labels.ids_in(self._names), _LABELS))
        return flat

    @staticmethod
    def _content(batch: Batch, arrow: np.ndarray) -> dict[str, tuple[np.ndarray, int]]:
        """The rest. The values come last, since only they vary in length."""
        return {
            "arrow": (arrow, _ARROW_BYTES),
            "lengths": (np.diff(batch.indptr), _ROWS),
            "indices": (batch.indices, _NONZEROS),
            "values": (batch.values, _NONZEROS),
        }

    def _write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]

    def append(self, batch: Batch) -> None:
        if not len(batch):
            return
        count = min(len(batch), -(-batch.nbytes // self._piece_bytes))
        edges = np.zeros((len(_UNITS), count + 1), np.int64)
        rows = edges[_ROWS] = np.arange(count + 1) * len(batch) // count
        edges[_LABELS] = offsets(batch.known_labels.per_row)[rows]
        edges[_NONZEROS] = batch.indptr[rows]
        arrow = np.zeros(0, np.uint8)
        if batch.columns is not None:
            blobs = [batch.columns[a:b].to_bytes() for a, b in itertools.pairwise(rows.tolist())]
            arrow, edges[_ARROW_BYTES, 1:] = np.concatenate(blobs), np.cumsum(list(map(len, blobs)))
        flat = (metadata := self._metadata(batch)) | self._content(batch, arrow)
        runs, packings = zip(*(pack(x, edges[unit]) for x, unit in flat.values()), strict=True)
        in_order = itertools.chain.from_iterable(zip(*runs, strict=True))
        with writing_temporary("the cache"):
            self._write(b"".join(run for run in in_order if run.nbytes))
        sizes = np.array([[run.nbytes for run in own] for own in runs])
        edges[_BYTES], edges[_BARE_BYTES] = (
            offsets(x.sum(0)) for x in (sizes, sizes[: len(metadata)])
        )
        self._edges.append(self._edges[-1][-1] + edges.T[1:])
        self._packings += [list(packings)] * count
        self._given |= {name for name in NUMBERS if getattr(batch, name) is not None}
        self._one_label_each &= batch.known_labels.counts is None
        n_features = max(batch.n_features, self._template.n_features)
        self._template = replace(self._template, n_features=n_features)
        self.nbytes += batch.nbytes

    def _extents(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the sizes of the pieces, in each unit."""
        with self._lock:
            self._edges = [np.concatenate(self._edges)] if self._edges[1:] else self._edges
        (edges,) = self._edges
        return edges[pieces], edges[pieces + 1] - edges[pieces]

    def rows(self, pieces: np.ndarray) -> np.ndarray:
        """The index of each row of these pieces among all rows."""
        starts, sizes = (extent[:, _ROWS] for extent in self._extents(pieces))
        return np.repeat(starts - offsets(sizes)[:-1], sizes) + np.arange(sizes.sum())

    def _fetch(self, start: int, out: np.ndarray) -> None:
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(out.data) != len(out):
                raise OSError("the cache on disk was cut short")

    def _arrays(self, pieces: np.ndarray, *, bare: bool) -> dict[str, np.ndarray]:
        starts, sizes = self._extents(pieces)
        places, stored = np.cumsum(sizes, axis=0) - sizes, _BARE_BYTES if bare else _BYTES
        empty = self._metadata(self._template)
        empty |= {} if bare else self._content(self._template, np.zeros(0, np.uint8))
        flat = {k: np.empty(sizes[:, unit].sum(), x.dtype) for k, (x, unit) in empty.items()}
        content = np.empty(sizes[:, stored].max() + _SPARE, np.uint8)
        for piece, start, size, place in zip(
            *(array.tolist() for array in (pieces, starts, sizes, places)), strict=True
        ):
            self._fetch(start[_BYTES], content[: size[stored]])
            at = 0
            for how, (name, (_, unit)) in zip(self._packings[piece], empty.items(), strict=False):
                if count := size[unit]:
                    how.unpack(content[at:], flat[name][place[unit] : place[unit] + count])
                    at += count * how.dtype.itemsize
        return flat

    def read(self, pieces: np.ndarray, *, bare: bool = False) -> Batch:
        """These pieces as one batch. If it is `bare`, its rows have no features or columns."""
        flat, template = self._arrays(pieces, bare=bare), self._template
        fields: dict[str, Any] = {name: flat[name] for name in self._given}
        counts = None if self._one_label_each else flat["counts"]
        fields["labels"] = Labels(flat["ids"], list(self._names), counts)
        if bare:
            indptr = np.zeros(len(flat["keys"]) + 1, np.int64)
            return replace(template, indptr=indptr, columns=None, **fields)
        if template.columns is not None:
            ends = np.cumsum(self._extents(pieces)[1][:, _ARROW_BYTES])
            blobs = np.split(flat["arrow"], ends[:-1])
            fields["columns"] = Columns.concatenate(list(map(template.columns.from_bytes, blobs)))
        fields |= {"indices": flat["indices"], "values": flat["values"]}
        return replace(template, indptr=offsets(flat["lengths"]), **fields)

    def whole(self) -> Batch:
        return self.read(np.arange(self.pieces)) if self.pieces else self._template
