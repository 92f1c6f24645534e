"""`Part`: a run of rows with their metadata, which is sliced and joined along with them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from fastlr.kernels.arrays import read_only
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels

# The fields that have one number for each row, and the properties that give them with defaults.
NUMBERS = {"keys": "row_keys", "sample_weight": "row_weights"}
_METADATA = "columns", "labels", "grades", *NUMBERS
_BYTES_A_ROW = 24  # about what its label and its numbers take


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """Return a hash of each row's number."""
    mixed = numbers.astype(np.uint64) + np.uint64(1)
    for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(31)
    return (mixed >> np.uint64(32)).astype(np.uint32)


@dataclass(frozen=True, kw_only=True)
class Part(ABC):
    columns: Columns | None = None
    labels: Labels | None = None
    grades: np.ndarray | None = None  # in training, from 0 to 1; see `data.grades`
    sample_weight: np.ndarray | None = None
    keys: np.ndarray | None = None  # a uint32 that looks random, to hold rows out by
    first_row: int = 0

    @abstractmethod
    def __len__(self) -> int: ...

    def metadata(self) -> dict[str, Any]:
        """Return the labels, weights, keys and columns, to give to another form of the same
        rows."""
        return {name: getattr(self, name) for name in (*_METADATA, "first_row")}

    def with_metadata(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _picked(self, rows: slice | np.ndarray) -> dict[str, Any]:
        present = ((name, getattr(self, name)) for name in _METADATA)
        return {name: value[rows] for name, value in present if value is not None}

    @classmethod
    def _joined(cls, parts: Sequence[Any]) -> dict[str, Any]:
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(part, filled) for part in parts])
            for name, filled in NUMBERS.items()
            if name == "keys" or any(getattr(part, name) is not None for part in parts)
        }
        if parts[0].labels is not None:
            joined["labels"] = Labels.concatenate([part.labels for part in parts])
        if parts[0].grades is not None:
            joined["grades"] = np.concatenate([part.grades for part in parts])
        if parts[0].columns is not None:
            joined["columns"] = Columns.concatenate([part.columns for part in parts])
        return joined

    def run(self, start: int, stop: int) -> Self:
        """Return rows `start` to `stop`, sharing this part's memory."""
        return replace(self, **self._picked(slice(start, stop)), first_row=self.first_row + start)

    def runs(self) -> list[Self]:
        """Return its rows, cut so that each run is a good task for one thread."""
        return [self]

    def take(self, wanted: np.ndarray) -> Self:
        """Return the rows where the mask `wanted` is set."""
        return replace(self, **{**self._picked(wanted), "keys": self.row_keys[wanted]})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return parts[0] if len(parts) == 1 else replace(parts[0], **cls._joined(parts))

    def __getstate__(self) -> dict[str, object]:
        """Leave out cached views of its arrays, which would each be pickled as a copy."""
        return {
            entry.name: getattr(self, entry.name) if entry.init else {} for entry in fields(self)
        }

    def __sizeof__(self) -> int:
        return self.nbytes  # Dask decides by this whether a part is worth moving

    @property
    def nbytes(self) -> int:
        return _BYTES_A_ROW * len(self) + (0 if self.columns is None else self.columns.nbytes)

    @property
    def known_labels(self) -> Labels:
        assert self.labels is not None
        return self.labels

    @cached_property
    def row_weights(self) -> np.ndarray:
        return read_only(np.ones(len(self)) if self.sample_weight is None else self.sample_weight)

    def sides(self, first: int, blocks: int, width: int) -> np.ndarray:
        """Return the `Labels.bits` for a kernel. A grade is positive above one half."""
        if self.grades is None:
            return self.known_labels.bits(first, blocks, width)
        return (self.grades > 0.5).astype(np.uint16)[None]

    @cached_property
    def doubts(self) -> np.ndarray:
        """The share that each grade gives to the other of its `sides`. Classes have none."""
        grades = np.zeros(0) if self.grades is None else self.grades
        return np.minimum(grades, 1 - grades).clip(min=0).astype(np.float32)

    def class_totals(self, classes: int) -> np.ndarray:
        """Return the sample weight of each class. A grade shares its row's between the two."""
        labels, weights = self.known_labels, self.sample_weight
        if self.grades is not None:
            upper = float(np.einsum("i,i", self.row_weights, self.grades.clip(0, 1)))
            return np.array([self.row_weights.sum() - upper, upper])
        weights = None if weights is None else weights[labels.rows]
        return np.bincount(labels.ids, weights, classes).astype(float)

    def without_zero_weights(self) -> Self:
        weights = self.sample_weight
        return self if weights is None or weights.all() else self.take(weights > 0)

    @property
    def row_keys(self) -> np.ndarray:
        """`keys`, or else a hash of each row's number."""
        if self.keys is not None:
            return self.keys
        return keys_of(np.arange(self.first_row, self.first_row + len(self)))


P = TypeVar("P", bound=Part)
