"""`DenseRows`: a caller's dense matrix, to be scored as it is."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.part import Part


def check_row(values: np.ndarray, row: int) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"row {row} contains {'NaN' if np.isnan(values).any() else 'infinity'}")
    if not np.isfinite(np.einsum("j,j", values, values, dtype=np.float64)):
        raise InputError(f"row {row} has a value too large to square: scale its column")


@dataclass(frozen=True, kw_only=True)
class DenseRows(Part):
    """Not validated: a value that is not finite shows in the scores, and is refused then."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def _picked(self, rows: slice | np.ndarray) -> dict[str, Any]:
        return {**super()._picked(rows), "values": self.values[rows]}
