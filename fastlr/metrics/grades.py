"""Judging a graded model. Ranks need all rows, so it keeps three numbers of each."""

import math

import numpy as np

from fastlr.data.grades import with_grades
from fastlr.model.report import GradeQuality
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's rank by weight, less the mean rank. Ties share theirs."""
    places = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(places, weights)
    return (totals.cumsum() - totals / 2)[places] - totals.sum() / 2


def grade_quality(predicted: np.ndarray, true: np.ndarray, weights: np.ndarray) -> GradeQuality:
    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    median = np.quantile(true, 0.5, weights=weights, method="inverted_cdf")
    squared, r2, spearman = mean((predicted - true) ** 2), None, None
    if np.ptp(true):
        r2 = 1 - squared / mean((true - mean(true)) ** 2)
    if np.ptp(true) and np.ptp(predicted):
        ours, theirs = _ranks(predicted, weights), _ranks(true, weights)
        spearman = mean(ours * theirs) / math.sqrt(mean(ours**2) * mean(theirs**2))
    error, baseline = mean(np.abs(predicted - true)), mean(np.abs(true - median))
    return GradeQuality(len(true), error, math.sqrt(squared), r2, spearman, baseline)


def graded_rows(model: Model, batch: Batch, *, scaled: bool = False) -> np.ndarray:
    """Return the arguments of `grade_quality` for a batch, as the rows of one array. Its labels are
    as they were read, or `scaled` for training."""
    batch = with_grades(batch.without_zero_weights())
    assert batch.grades is not None
    true = model.on_scale(batch.grades) if scaled else batch.grades
    return np.array([model.grades(batch), true, batch.row_weights])
