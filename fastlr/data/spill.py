"""The binary cache behind a data set on disk.

It is a temporary file that has no name, so it vanishes with the process, even a killed one, and
can never be stale. Rows are written in short pieces, with their numbers packed with no loss, and
any list of pieces can be read back as one part.
"""

import itertools
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels
from fastlr.parts.part import NUMBERS, P
from fastlr.spec.arrays import offsets

_DIVISORS = 10.0 ** np.arange(10)
_SAMPLE = 256

# What a piece is measured in. A flat array has an element for each of one of the first four.
_UNITS = _ROWS, _LABELS, _NONZEROS, _ARROW_BYTES, _BYTES = range(5)


class Packing(NamedTuple):
    dtype: np.dtype
    divisor: float = 1.0

    def unpack(self, packed: np.ndarray, out: np.ndarray) -> None:
        if self.divisor == 1:
            out[...] = packed
        else:
            np.divide(packed, self.divisor, out=out, dtype=out.dtype)


def _saves(whole: np.ndarray, array: np.ndarray) -> np.dtype | None:
    """The narrowest type for `whole`, if that is narrower than the array's."""
    low, high = whole.min(initial=0), whole.max(initial=0)
    kinds = np.uint8, np.uint16, np.int32
    fitting = (k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max)
    return next((k for k in map(np.dtype, fitting) if k.itemsize < array.itemsize), None)


def pack(array: np.ndarray) -> tuple[np.ndarray, Packing]:
    """Store indices, counts and short decimals as small integers, with no loss.

    A whole number over a power of ten rounds to the very float that its decimal was read as.
    """
    whole, divisor = array, 1.0
    if array.dtype.kind == "f":
        sample, divisors = array[:_SAMPLE, None], _DIVISORS.astype(array.dtype)
        with np.errstate(over="ignore"):
            exact = (np.rint(sample * divisors) / divisors == sample).all(axis=0)
            divisor = float(divisors[exact.argmax()])
            is_short = exact.any() and _saves(np.rint(sample * divisor), array) is not None
            whole = np.rint(array * divisor) if is_short else array
        if not (is_short and np.array_equal(whole / divisor, array)):
            return array, Packing(array.dtype)
    if (dtype := _saves(whole, array)) is None:
        return array, Packing(array.dtype)
    return whole.astype(dtype), Packing(dtype, divisor)


class Spill(Generic[P]):
    def __init__(self, first: P, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._template = first.take(np.zeros(len(first), bool))
        self._names: dict[Any, int] = {}
        self._edges = [np.zeros((1, len(_UNITS)), np.int64)]  # how much comes before each piece
        self._packings: list[list[Packing]] = []  # of each flat array of each piece
        self._given = {"keys"}  # the numbers that are not just their defaults
        self._one_label_each = True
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

    def _flat(self, part: P, arrow: np.ndarray) -> dict[str, tuple[np.ndarray, int]]:
        """The part as flat arrays, each with its unit."""
        labels = part.known_labels
        flat = {name: (getattr(part, filled), _ROWS) for name, filled in NUMBERS.items()}
        flat.update(counts=(labels.per_row, _ROWS), ids=(labels.ids_in(self._names), _LABELS))
        if part.columns is not None:
            flat.update(arrow=(arrow, _ARROW_BYTES))
        if isinstance(part, Batch):
            flat.update(lengths=(np.diff(part.indptr), _ROWS))
            flat.update(indices=(part.indices, _NONZEROS), values=(part.values, _NONZEROS))
        return flat

    def _rebuilt(self, flat: dict[str, np.ndarray], arrow_edges: np.ndarray) -> P:
        fields: dict[str, Any] = {name: flat[name] for name in self._given}
        fields["labels"] = self._labels(flat)
        if (columns := self._template.columns) is not None:
            pieces = np.split(flat["arrow"], arrow_edges[1:])
            fields["columns"] = Columns.concatenate(list(map(columns.from_bytes, pieces)))
        if isinstance(self._template, Batch):
            fields["indptr"] = offsets(flat["lengths"])
            fields.update(indices=flat["indices"], values=flat["values"])
        return replace(self._template, **fields)

    def _write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]

    def append(self, part: P) -> None:
        if not len(part):
            return
        count = min(len(part), -(-part.nbytes // self._piece_bytes))
        edges = np.zeros((len(_UNITS), count + 1), np.int64)
        rows = edges[_ROWS] = np.arange(count + 1) * len(part) // count
        edges[_LABELS] = offsets(part.known_labels.per_row)[rows]
        arrow = np.zeros(0, np.uint8)
        if part.columns is not None:
            blobs = [part.columns[a:b].to_bytes() for a, b in itertools.pairwise(rows.tolist())]
            arrow, edges[_ARROW_BYTES, 1:] = np.concatenate(blobs), np.cumsum(list(map(len, blobs)))
        if isinstance(part, Batch) and isinstance(self._template, Batch):
            edges[_NONZEROS] = part.indptr[rows]
            n_features = max(part.n_features, self._template.n_features)
            self._template = replace(self._template, n_features=n_features)
        packed = [(*pack(array), edges[unit]) for array, unit in self._flat(part, arrow).values()]
        runs = [array[cuts[k] : cuts[k + 1]] for k in range(count) for array, _, cuts in packed]
        try:
            self._write(b"".join(np.ascontiguousarray(run).data for run in runs))
        except OSError as error:
            raise InputError(
                f"cannot write the cache in {tempfile.gettempdir()}: {error.strerror}; "
                "free some disk space or point TMPDIR to another disk"
            ) from error
        edges[_BYTES] = np.sum([array.itemsize * cuts for array, _, cuts in packed], axis=0)
        self._edges.append(self._edges[-1][-1] + edges.T[1:])
        self._packings += [[packing for _, packing, _ in packed]] * count
        self._given |= {name for name in NUMBERS if getattr(part, name) is not None}
        self._one_label_each &= part.known_labels.counts is None
        self.nbytes += part.nbytes

    def _extents(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and the sizes of the pieces, in each unit."""
        (edges,) = self._edges = [np.concatenate(self._edges)] if self._edges[1:] else self._edges
        return edges[pieces], edges[pieces + 1] - edges[pieces]

    def rows(self, pieces: np.ndarray) -> np.ndarray:
        """The index of each row of these pieces among all rows."""
        starts, sizes = (extent[:, _ROWS] for extent in self._extents(pieces))
        return np.repeat(starts - offsets(sizes)[:-1], sizes) + np.arange(sizes.sum())

    def _fetch(self, start: int, runs: list[np.ndarray]) -> None:
        with self._lock:
            self._file.seek(start)
            if any(self._file.readinto(run.data) != run.nbytes for run in runs):
                raise OSError("the cache on disk was cut short")

    def whole(self) -> P:
        return self.read(np.arange(self.pieces)) if self.pieces else self._template

    def _arrays(self, pieces: np.ndarray, last: str | None = None) -> dict[str, np.ndarray]:
        """Read the pieces' flat arrays, or those up to the one named `last`."""
        starts, sizes = self._extents(pieces)
        places = np.cumsum(sizes, axis=0) - sizes
        empty = list(self._flat(self._template, np.zeros(0, np.uint8)).items())
        empty = empty[: [name for name, _ in empty].index(last) + 1] if last else empty
        flat = {k: np.empty(sizes[:, unit].sum(), x.dtype) for k, (x, unit) in empty}
        for piece, start, size, place in zip(
            *(array.tolist() for array in (pieces, starts, sizes, places)), strict=True
        ):
            outs = [flat[name][place[unit] :][: size[unit]] for name, (_, unit) in empty]
            pairs = list(zip(self._packings[piece], outs, strict=False))
            runs = [x if x.dtype == how.dtype else np.empty(len(x), how.dtype) for how, x in pairs]
            self._fetch(start[_BYTES], runs)
            for (packing, out), run in zip(pairs, runs, strict=True):
                if run is not out:
                    packing.unpack(run, out)
        return flat

    def _labels(self, flat: dict[str, np.ndarray]) -> Labels:
        return Labels(
            flat["ids"], list(self._names), None if self._one_label_each else flat["counts"]
        )

    def labels(self, pieces: np.ndarray) -> Labels:
        return self._labels(self._arrays(pieces, "ids"))

    def read(self, pieces: np.ndarray) -> P:
        sizes = self._extents(pieces)[1][:, _ARROW_BYTES]
        return self._rebuilt(self._arrays(pieces), np.cumsum(sizes) - sizes)
