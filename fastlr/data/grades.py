"""Graded labels: numbers on a bounded scale, such as ratings or shares of votes.

A reader gives them as they are written. For training they go from 0 to 1, and are the target of a
model of two classes. Each row also gets the class of its side of the mean, for all that goes by
classes: the tests of columns, naive Bayes, the search for duplicates and stratified folds.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset
from fastlr.data.sampling import ReadBlock
from fastlr.errors import InputError
from fastlr.parts.labels import Labels, label_text, not_a_grade
from fastlr.parts.part import P, Part
from fastlr.settings.layout import Range

HALVES = "lower", "upper"


def entropy(shares: np.ndarray) -> np.ndarray:
    sides = np.array([shares, 1 - shares.astype(float)]).clip(min=1e-300)
    return -(sides * np.log(sides)).sum(axis=0)


def grade_of(label: str | float) -> float:
    try:
        if math.isfinite(grade := float(label)):
            return grade
    except (ValueError, TypeError):
        pass
    raise InputError(not_a_grade(label_text(label)))


def with_grades(part: P) -> P:
    """Read the labels as numbers, unless the reader has."""
    if part.grades is not None:
        return part
    if ((labels := part.known_labels).per_row != 1).any():
        raise InputError("a row has several labels or none, but a grade is one number")
    used, places = np.unique(labels.ids, return_inverse=True)
    grades = np.array([grade_of(labels.names[k]) for k in used.tolist()], float)[places]
    return part.with_metadata(grades=grades, labels=Labels.alike(len(part), HALVES[0]))


def on_scale(shares: np.ndarray, ends: Range) -> np.ndarray:
    """Convert numbers from 0 to 1 to the user's grades."""
    return ends[0] + (ends[1] - ends[0]) * shares


def as_typed(share: float, ends: Range) -> float:
    """Convert a training label back, without the rounding of its two conversions."""
    digits = 14 - math.ceil(math.log10(max(map(abs, ends))))
    return round(float(on_scale(np.array(share), ends)), digits) + 0.0


def _sums(part: Part) -> tuple[float, float, float, float]:
    assert part.grades is not None
    grades, weights = part.grades[part.row_weights > 0], part.row_weights
    total = float(np.einsum("i,i", part.grades, weights))
    return grades.min(initial=np.inf), grades.max(initial=-np.inf), total, weights.sum()


def _extent(data: Dataset[P]) -> tuple[float, float, float]:
    """Return the least, the greatest and the mean grade."""
    least, most, totals, weights = np.array([*data.bare.each(_sums)]).reshape(-1, 4).T
    if not weights.any():
        raise InputError("there are no labelled rows to train on, or all their weights are zero")
    return float(least.min()), float(most.max()), float(totals.sum() / weights.sum())


class Scale(NamedTuple):
    ends: Range
    middle: float  # rows above it are in the upper half
    is_given: bool  # by the user, so that no grade may lie outside

    def applied(self, part: P) -> P:
        grades, (low, high) = with_grades(part).grades, self.ends
        assert grades is not None
        if self.is_given and len(outside := grades[(grades < low) | (grades > high)]):
            raise InputError(
                f"the label {outside[0]:.15g} lies outside the grade range of {low:g} to {high:g}"
            )
        labels = Labels((grades > self.middle).astype(np.int32), range(len(HALVES)))
        return part.with_metadata(grades=(grades - low) / (high - low), labels=labels)

    def named(self, part: P) -> P:
        part = self.applied(part)
        return part.with_metadata(labels=replace(part.known_labels, names=HALVES))

    def read(self, read: ReadBlock) -> Part | None:
        return None if (part := read()) is None else self.named(part)


def graded_corpus(
    data: Dataset[P], given: Range | None, known: Range | None, rest: Iterable[ReadBlock] = ()
) -> Corpus:
    """Put the grades on the scale that the user has `given`, or else on their own. `known` is that
    of a model which goes on to learn them. `rest` has the other rows, if these are a sample."""
    low, high, mean = _extent(data)
    if low == high and known is None:
        raise InputError(f"every label is {low:.15g}; a constant is one class, and no scale")
    middle = min(max(mean, low), math.nextafter(high, low))
    scale = Scale(known or given or (low, high), middle, given is not None)
    later = (functools.partial(scale.read, read) for read in rest)
    halves = np.array(HALVES, object)
    return Corpus(data.view(scale.applied), halves, False, rest=later, grade_range=scale.ends)


def rescaled(part: P, old: Range, new: Range) -> P:
    assert part.grades is not None
    return part.with_metadata(grades=(on_scale(part.grades, old) - new[0]) / (new[1] - new[0]))


def on_full_scale(corpus: Corpus, ends: Range) -> Corpus:
    """Widen a scale that a sample has set, so that it holds all rows."""
    low, high, _ = _extent(corpus.data)
    wider = as_typed(min(low, 0), ends), as_typed(max(high, 1), ends)
    return replace(corpus, data=corpus.data.view(rescaled, ends, wider), grade_range=wider)
