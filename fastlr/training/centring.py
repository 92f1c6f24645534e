"""Fitting a column about its middle, where that is far from 0 for its spread, as with years.

Left as it is, such a column differs from the intercept by less than the solvers' rounding. The
intercept is not penalised and takes up the shift, so the problem stays the same.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.parts.batch import Batch

LARGE = 1e3
_FAR = 30  # times the distance from a column's middle to its ends
# The online solver sees no correlation with the intercept, so a much nearer column hinders it.
_FAR_FOR_ONE_PASS, _FEWEST_ROWS = 2, 30
_ROWS_LOOKED_AT = 8


def _in_first_rows(batch: Batch, least: float) -> np.ndarray:
    """Find the features that each of the first rows has. One that is ever 0 is not far from it."""
    first = slice(batch.indptr[0], batch.indptr[rows := min(len(batch), _ROWS_LOOKED_AT)])
    large = batch.indices[first][np.abs(batch.values[first]) > least]
    features, times = np.unique(large, return_counts=True)
    return features[times >= rows]


def _entries(batch: Batch, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the batch's entries that belong to `features`, and each one's index into
    `features`."""
    entries = np.flatnonzero(np.isin(batch.indices, features))
    return entries, np.searchsorted(features, batch.indices[entries])


def _ends(batch: Batch, features: np.ndarray) -> np.ndarray:
    """Return the largest x and the largest −x of each feature. A row that lacks it has 0."""
    entries, places = _entries(batch, features)
    lacks = np.bincount(places, minlength=len(features)) < len(batch)
    ends = np.tile(np.where(lacks, 0, -np.inf), (2, 1))
    np.maximum.at(ends[0], places, batch.values[entries])
    np.maximum.at(ends[1], places, -batch.values[entries])
    return ends


class Centres(NamedTuple):
    features: np.ndarray  # sorted
    values: np.ndarray

    @staticmethod
    def of(data: Dataset[Batch], dtype: np.dtype, *, is_online: bool) -> "Centres | None":
        is_strict = not is_online or data.size()[0] < _FEWEST_ROWS
        least, far = (LARGE, _FAR) if is_strict else (0, _FAR_FOR_ONE_PASS)
        features = functools.reduce(np.intersect1d, data.each(_in_first_rows, least))
        if not len(features):
            return None
        high, minus_low = np.max(list(data.each(_ends, features)), axis=0)
        middles, reach = ((high - minus_low) / 2).astype(dtype), (high + minus_low) / 2
        is_far = (np.abs(middles) > far * reach) & ((reach > 0) | (np.abs(middles) > LARGE))
        return Centres(features[is_far], middles[is_far]) if is_far.any() else None

    def applied(self, batch: Batch) -> Batch:
        (entries, places), values = _entries(batch, self.features), batch.values.copy()
        values[entries] -= self.values[places]
        return replace(batch, values=values)
