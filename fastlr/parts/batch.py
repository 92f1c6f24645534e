"""Rows as features, which is what solvers and scorers take: `Batch` in CSR, and `DenseRows`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fastlr.errors import InputError
from fastlr.kernels.arrays import Rows, offsets
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part

Value = TypeVar("Value")

NORMS = "norms"  # remembered for as long as the features stay the same

_FEW = 8  # below one nonzero in so many, a list of them is quicker than a mask


@dataclass(frozen=True, kw_only=True)
class Batch(Part):
    """Checked CSR rows: indices below `n_features`, finite values, and for training no repeats."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    n_features: int
    scripts: np.ndarray | None = None  # of the rows' texts, for scoring; see `model.familiarity`
    _memo: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def _picked(self, rows: slice | np.ndarray) -> dict[str, Any]:
        entries: slice | np.ndarray
        if isinstance(rows, slice):
            ends = self.indptr[rows.start : rows.stop + 1]
            indptr, entries = ends - ends[0], slice(ends[0], ends[-1])
        else:
            lengths = np.diff(self.indptr)
            indptr = offsets(lengths[rows])
            if indptr[-1] > self.nonzeros // _FEW:
                entries = np.repeat(rows, lengths)
            else:
                shifts = self.indptr[:-1][rows] - indptr[:-1]
                entries = np.repeat(shifts, lengths[rows]) + np.arange(indptr[-1])
        indices = self.indices[entries]
        values = indices if self.is_packed else self.values[entries]
        own = {"indptr": indptr, "indices": indices, "values": values}
        scripts = None if self.scripts is None else self.scripts[rows]
        return {**super()._picked(rows), **own, "scripts": scripts}

    @classmethod
    def _joined(cls, parts: Sequence[Any]) -> dict[str, Any]:
        indices = np.concatenate([part.indices for part in parts])
        return {
            **super()._joined(parts),
            "indptr": offsets(np.concatenate([np.diff(part.indptr) for part in parts])),
            "indices": indices,
            "values": indices if parts[0].is_packed else np.concatenate([x.values for x in parts]),
            "n_features": max(part.n_features for part in parts),
        }

    @property
    def nbytes(self) -> int:
        values = 0 if self.is_packed else self.values.nbytes
        return super().nbytes + 8 * len(self) + self.indices.nbytes + values

    @property
    def is_packed(self) -> bool:
        return self.arrays.is_packed

    @property
    def arrays(self) -> Rows:
        return Rows(self.indptr, self.indices, self.values)

    @cached_property
    def rows(self) -> Rows:
        return self.arrays.as_input()

    @property
    def nonzeros(self) -> int:
        return int(self.indptr[-1] - self.indptr[0])

    def remember(self, name: str, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, and keep it under `name` until another `key` is asked for."""
        kept = self._memo.pop(name, None)
        if kept is None or kept[0] != key:
            del kept  # frees the old value before the new one is made
            kept = key, compute()
        self._memo[name] = kept
        return kept[1]

    @staticmethod
    def of(part: Part, rows: Rows, n_features: int, **changes: Any) -> "Batch":
        """Return these features for the rows of `part`, with their metadata."""
        indptr, indices, values = rows
        metadata = part.metadata() | changes
        return Batch(
            indptr=indptr, indices=indices, values=values, n_features=n_features, **metadata
        )

    def bare(self) -> "Batch":
        """Return the same rows with no features."""
        indices, values = self.indices[:0].copy(), self.values[:0].copy()  # a view would hold all
        return replace(self, indptr=np.zeros_like(self.indptr), indices=indices, values=values)

    @property
    def known_norms(self) -> np.ndarray | None:
        """‖xᵢ‖² for each row, if that has been measured."""
        return self._memo[NORMS][1] if NORMS in self._memo else None

    def with_norms(self, norms: np.ndarray | None) -> "Batch":
        if norms is not None:
            self._memo[NORMS] = None, norms
        return self

    def with_metadata(self, **changes: Any) -> "Batch":
        return replace(self, **changes).with_norms(self.known_norms)

    def with_targets(self, labels: Labels | None, sample_weight: np.ndarray | None) -> "Batch":
        return self.with_metadata(labels=labels, sample_weight=sample_weight)

    def chunks(self, most: int) -> np.ndarray:
        return self.arrays.chunks(most)


def check_row(values: np.ndarray, row: int) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"row {row} contains {'NaN' if np.isnan(values).any() else 'infinity'}")
    if not np.isfinite(np.einsum("j,j", values, values, dtype=np.float64)):
        raise InputError(f"row {row} has a value too large to square: scale its column")


@dataclass(frozen=True, kw_only=True)
class DenseRows(Part):
    """Dense rows to score. They are not checked until a score comes out as not finite."""

    values: np.ndarray
    scripts = None  # as in `Batch`

    def __len__(self) -> int:
        return len(self.values)

    def _picked(self, rows: slice | np.ndarray) -> dict[str, Any]:
        return {**super()._picked(rows), "values": self.values[rows]}
