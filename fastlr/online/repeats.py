"""How often the rows of a stream have come, from their least hashes (Bar-Yossef et al. 2002)."""

from dataclasses import dataclass, field

import numpy as np

from fastlr.parts.batch import Batch
from fastlr.parts.part import keys_of

_KEPT_HASHES = 256  # the count of distinct rows is then right to 6%
_NOTABLE = 1.25


def _hashes(rows: Batch) -> np.ndarray:
    terms = np.append(np.sqrt(rows.indices + np.pi) * rows.values, 0)
    sums = np.add.reduceat(terms, rows.indptr[:-1]) * (np.diff(rows.indptr) > 0)
    return keys_of(sums.view(np.uint64))


@dataclass
class Repeats:
    least: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    rows: float = 0
    passes: float = 1  # as last told

    def add(self, rows: Batch) -> float:
        """Return the factor by which the passes have grown, or 1 while that is not notable."""
        self.least = np.union1d(self.least, _hashes(rows))[:_KEPT_HASHES]
        self.rows, distinct = self.rows + len(rows), float(len(self.least))
        if distinct == _KEPT_HASHES:
            distinct = (distinct - 1) * 2**32 / float(self.least[-1])
        if (growth := self.rows / distinct / self.passes) < _NOTABLE:
            return 1
        self.passes *= growth
        return growth
