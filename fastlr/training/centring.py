"""Columns that lie far from 0 for their spread, as Unix times do, are fitted about their middle.

The intercept is not penalised and takes up the shift, so the problem stays the same. Left as they
are, such columns differ from the intercept by less than the solvers' rounding.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.spec.options import Options
from fastlr.training.examples import Examples

_LARGE = 1e3
_FAR = 30  # times the distance from a column's middle to its ends


class Centres(NamedTuple):
    features: np.ndarray  # sorted
    values: np.ndarray


def _large_in_first_row(batch: Batch) -> np.ndarray:
    first = slice(*batch.indptr[:2])
    return batch.indices[first][np.abs(batch.values[first]) > _LARGE]


def _entries(batch: Batch, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the features, and the place of each one's feature among them."""
    entries = np.flatnonzero(np.isin(batch.indices, features))
    return entries, np.searchsorted(features, batch.indices[entries])


def _ends(batch: Batch, features: np.ndarray) -> np.ndarray:
    """The largest x and the largest −x of each feature. A row that lacks it has 0."""
    entries, places = _entries(batch, features)
    lacks = np.bincount(places, minlength=len(features)) < len(batch)
    ends = np.tile(np.where(lacks, 0, -np.inf), (2, 1))
    np.maximum.at(ends[0], places, batch.values[entries])
    np.maximum.at(ends[1], places, -batch.values[entries])
    return ends


def far_centres(examples: Examples, options: Options) -> Centres | None:
    """None if there are none, or if the result of this solver depends on where 0 is."""
    applies = options.fit_intercept and options.solver in ("auto", "sdca", "newton")
    if not applies or options.is_tree or examples.summary.mean_norm < _LARGE**2:
        return None
    features = np.unique(np.concatenate(list(examples.data.each(_large_in_first_row))))
    high, minus_low = np.max(list(examples.data.each(_ends, features)), axis=0)
    middles = ((high - minus_low) / 2).astype(examples.dtype)
    far = np.abs(middles) > _FAR * (high + minus_low) / 2
    return Centres(features[far], middles[far]) if far.any() else None


def _centred(batch: Batch, centres: Centres) -> Batch:
    (entries, places), values = _entries(batch, centres.features), batch.values.copy()
    values[entries] -= centres.values[places]
    return replace(batch, values=values)


def centred(examples: Examples, centres: Centres) -> Examples:
    return replace(examples, data=examples.data.view(_centred, centres))


def shifted(model: Model, features: np.ndarray, shifts: np.ndarray) -> Model:
    """The model that scores x as this one scores x + shifts. Its intercept needs float64."""
    flat = model.flat
    moved = flat.coef()[:, features] @ shifts.astype(np.float64)
    return replace(model, scorer=replace(flat, intercept=flat.intercept + moved))
