"""How many rows a model answers at each threshold, and how often it is then right."""

import math

import numpy as np

from fastlr.spec.quality import Coverage

_REPORTED = 0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_EDGES = np.array([0, *range(5, 100)]) / 100


def _point(threshold: float, counts: list[float], rows: float) -> Coverage:
    answered, answers, right = counts
    accuracy = right / answers if answers else None
    return Coverage(threshold=threshold, answered=answered / max(rows, 1), accuracy=accuracy)


class Answered:
    """Counts rows that get an answer, answers, and right answers."""

    def __init__(self, threshold: float | None) -> None:
        self._threshold, self._at_threshold = threshold, np.zeros(3)
        self._between_edges = np.zeros((3, len(_EDGES)))

    def add(self, best: np.ndarray, answers: np.ndarray, right: np.ndarray) -> None:
        """The probability of each row's best label, and of every label that could be given."""
        for k, p in enumerate((best, answers, answers[right])):
            edges = _EDGES.searchsorted(p, "right") - 1
            self._between_edges[k] += np.bincount(edges, minlength=len(_EDGES))
            self._at_threshold[k] += np.count_nonzero(p >= (self._threshold or 0))

    def merge(self, other: "Answered") -> None:
        """Each keeps its own threshold for its rows, and about the mean of those is reported."""
        ours, theirs = self._threshold, other._threshold
        if ours is not None and theirs is not None and theirs not in (ours, math.inf):
            share = other._rows / max(self._rows + other._rows, 1)
            self._threshold = theirs if ours == math.inf else ours + share * (theirs - ours)
        self._at_threshold += other._at_threshold
        self._between_edges += other._between_edges

    @property
    def _rows(self) -> float:
        return float(self._between_edges[0].sum())

    def curve(self) -> list[Coverage]:
        above = np.cumsum(self._between_edges[:, ::-1], axis=1).T[::-1].tolist()
        return [_point(*pair, self._rows) for pair in zip(_EDGES.tolist(), above, strict=True)][1:]

    def reported(self) -> tuple[list[Coverage], Coverage | None]:
        """At some round thresholds and the model's own; and at that alone."""
        points = {x["threshold"]: x for x in self.curve() if x["threshold"] in _REPORTED}
        own = None
        if self._threshold is not None:
            own = _point(self._threshold, self._at_threshold.tolist(), self._rows)
            points[self._threshold] = own
        return [points[threshold] for threshold in sorted(points)], own
