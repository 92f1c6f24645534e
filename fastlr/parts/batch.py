"""The two kinds of part that a data set is made of: `Batch` (CSR rows) and `Texts`."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fastlr.kernels import csr
from fastlr.kernels.rows import Rows
from fastlr.parts.labels import Labels, offsets

Value = TypeVar("Value")

_NONZEROS_A_CHUNK = 50_000


def read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles again for a read-only array, so kernels get no other kind of input."""
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, kw_only=True)
class Part:
    """Rows of varying length. `indptr` cuts each of the arrays that `RAGGED` names."""

    RAGGED: ClassVar[tuple[str, ...]]

    indptr: np.ndarray
    labels: Labels | None = None
    keys: np.ndarray | None = None  # a uint32 that looks random, to hold rows out by
    first_row: int = 0

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        labels = [part.labels for part in parts if part.labels is not None]
        ragged: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in cls.RAGGED
        }
        return replace(
            parts[0],
            indptr=offsets(np.concatenate([np.diff(part.indptr) for part in parts])),
            labels=Labels.concatenate(labels) if labels else None,
            keys=np.concatenate([part.row_keys for part in parts]),
            **ragged,
        )

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __sizeof__(self) -> int:
        return self.nbytes  # Dask decides by this whether a part is worth moving

    @property
    def nbytes(self) -> int:
        return 32 * len(self) + sum(getattr(self, name).nbytes for name in self.RAGGED)

    @property
    def known_labels(self) -> Labels:
        assert self.labels is not None
        return self.labels

    @property
    def row_keys(self) -> np.ndarray:
        """`keys`, or else a hash of each row's number."""
        if self.keys is not None:
            return self.keys
        mixed = np.arange(self.first_row + 1, self.first_row + 1 + len(self), dtype=np.uint64)
        for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
            mixed *= np.uint64(multiplier)
            mixed ^= mixed >> np.uint64(31)
        return (mixed >> np.uint64(32)).astype(np.uint32)

    def run(self, start: int, stop: int) -> Self:
        """Rows `start` to `stop`, sharing this part's memory."""
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        ragged: dict[str, Any] = {name: getattr(self, name)[entries] for name in self.RAGGED}
        labels = None if self.labels is None else self.labels.run(start, stop)
        return replace(self, indptr=indptr - indptr[0], labels=labels, keys=None, **ragged)

    def take(self, wanted: np.ndarray) -> Self:
        """The rows where the mask `wanted` is set."""
        lengths = np.diff(self.indptr)
        entries = np.repeat(wanted, lengths)
        ragged: dict[str, Any] = {name: getattr(self, name)[entries] for name in self.RAGGED}
        return replace(
            self,
            indptr=offsets(lengths[wanted]),
            labels=None if self.labels is None else self.labels.take(wanted),
            keys=self.row_keys[wanted],
            **ragged,
        )


@dataclass(frozen=True, kw_only=True)
class Texts(Part):
    """Valid UTF-8, one text after another."""

    RAGGED = ("utf8",)

    utf8: np.ndarray

    @staticmethod
    def of(strings: Sequence[str], labels: Labels | None = None) -> "Texts":
        """Labelled texts get keys from their content, so that the order of a file changes nothing
        and a repeated text is never on both sides of a split."""
        encoded = [string.encode(errors="replace") for string in strings]
        keys = None if labels is None else np.fromiter(map(zlib.crc32, encoded), np.uint32)
        indptr = offsets(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        utf8 = np.frombuffer(b"".join(encoded), np.uint8)
        return Texts(indptr=indptr, utf8=utf8, labels=labels, keys=keys)

    def text(self, row: int) -> str:
        return self.utf8[self.indptr[row] : self.indptr[row + 1]].tobytes().decode()

    def with_rows_replaced(self, rows: np.ndarray, strings: Sequence[str]) -> "Texts":
        lengths, pieces, at = np.diff(self.indptr), [], 0
        for row, string in zip(rows.tolist(), strings, strict=True):
            pieces += [self.utf8.data[at : self.indptr[row]], memoryview(string.encode())]
            lengths[row], at = len(pieces[-1]), self.indptr[row + 1]
        utf8 = np.frombuffer(b"".join([*pieces, self.utf8.data[at:]]), np.uint8)
        return replace(self, indptr=offsets(lengths), utf8=utf8)


@dataclass(frozen=True, kw_only=True)
class Batch(Part):
    """Validated CSR rows: indices below `width`, finite values, and for training no repeats."""

    RAGGED = ("indices", "values")

    indices: np.ndarray
    values: np.ndarray
    width: int
    weights: np.ndarray | None = None
    _memo: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def rows(self) -> Rows:
        unsigned = self.indices.view(np.uint32 if self.indices.itemsize == 4 else np.uint64)
        return Rows(read_only(self.indptr), read_only(unsigned), read_only(self.values))

    @cached_property
    def row_weights(self) -> np.ndarray:
        return read_only(np.ones(len(self)) if self.weights is None else self.weights)

    @property
    def nonzeros(self) -> int:
        return int(self.indptr[-1] - self.indptr[0])

    def remember(self, name: str, key: Hashable, compute: Callable[[], Value]) -> Value:
        """`compute()`, kept under `name` until another `key` is asked for."""
        kept = self._memo.pop(name, None)
        if kept is None or kept[0] != key:
            del kept  # frees the old value before the new one is made
            kept = key, compute()
        self._memo[name] = kept
        return kept[1]

    def with_targets(self, labels: Labels | None, weights: np.ndarray | None) -> "Batch":
        batch = replace(self, labels=labels, weights=weights)
        if "norms" in self._memo:
            batch._memo["norms"] = self._memo["norms"]
        return batch

    def chunks(self, most: int) -> np.ndarray:
        """The edges of up to `most` runs of rows with about equal work: a power of two of them."""
        count = max(1, min(most, self.nonzeros // _NONZEROS_A_CHUNK))
        if count == 1:
            return np.array([0, len(self)], np.int64)
        shares = np.linspace(self.indptr[0], self.indptr[-1], (1 << count.bit_length() - 1) + 1)
        edges = np.searchsorted(self.indptr, shares.astype(np.int64))
        edges[-1] = len(self)
        return edges

    def inspect(self, threads: int, *, find_duplicates: bool) -> int:
        """Compute the norms, and return one of the verdicts of `kernels.csr`."""
        chunks = self.chunks(threads)
        tasks = range(len(chunks) - 1)
        seen = np.empty((len(tasks), self.width if find_duplicates else 0), np.uint16)
        norms, verdicts = np.empty(len(self)), np.empty(len(tasks), np.int64)
        arguments = self.rows, chunks, self.width, seen, norms, verdicts
        csr.inspect.run(tasks, *arguments, threads=threads, work=self.nonzeros)
        self._memo["norms"] = None, norms
        return csr.BAD_INDEX if csr.BAD_INDEX in verdicts else int(verdicts.max())

    def norms(self, threads: int = 1) -> np.ndarray:
        """‖xᵢ‖² for each row."""
        if "norms" not in self._memo:
            self.inspect(threads, find_duplicates=False)
        return self._memo["norms"][1]
