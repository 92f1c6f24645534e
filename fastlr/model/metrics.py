"""The metrics of `evaluate`, added up over parts so that the rows never need to be held."""

import collections
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.model.curves import Curves
from fastlr.model.scorers.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, Matcher, plain_label
from fastlr.spec.report import ClassCounts, Coverage, Quality

_REPORTED = 0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_EDGES = np.array([0, *range(5, 100)]) / 100

BINS = 15

LEAST_LIKELY = np.log(1e-15)  # for a label that the model never saw, or did not shortlist
_RELEVANT = 0.05  # multilabel: the countless labels near 0 would flatter the calibration
_CONFUSIONS = 10
_RANKS = 5
_DISCOUNTS = 1 / np.log2(np.arange(_RANKS) + 2)
_BEST_GAINS = np.append(1, np.cumsum(_DISCOUNTS))  # by a row's labels; with none it gains 0 of 1
_RANKING = "precision_at_3", "precision_at_5", "ndcg_at_5", "recall_at_5"
_SUMS = "rows", "_exact", "_first_right", "_loss", "_ranking", "_hits", "_given", "_support", "bins"
_Z = 1.959964  # of a 95% interval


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
        """Add each row's best probability, those of all possible answers, and which are right."""
        for k, p in enumerate((best, answers, answers[right])):
            edges = _EDGES.searchsorted(p, "right") - 1
            self._between_edges[k] += np.bincount(edges, minlength=len(_EDGES))
            self._at_threshold[k] += np.count_nonzero(p >= (self._threshold or 0))

    def merge(self, other: "Answered") -> None:
        """Add another fold's counts. The threshold becomes the mean of both, weighted by rows."""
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
        """The coverage at some round thresholds, and at the model's own if it has one."""
        points = {x["threshold"]: x for x in self.curve() if x["threshold"] in _REPORTED}
        own = None
        if self._threshold is not None:
            own = _point(self._threshold, self._at_threshold.tolist(), self._rows)
            points[self._threshold] = own
        return [points[threshold] for threshold in sorted(points)], own


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.maximum(bottom, 1)


def _ranking_sums(hits: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Sum the `_RANKING` metrics. `hits` marks the right ones among each row's best places, and
    `relevant` is how many labels it has."""
    found, gains = hits.sum(axis=1), hits @ _DISCOUNTS[: hits.shape[1]]
    ndcg = gains / _BEST_GAINS[np.minimum(relevant, _RANKS)]
    return np.array(
        [hits[:, :3].sum() / 3, found.sum() / 5, ndcg.sum(), _ratio(found, relevant).sum()]
    )


def interval(share: float, rows: float) -> list[float]:
    """Wilson's 95% interval for a share."""
    pull = _Z**2 / rows
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(max((share + pull / 2 + x) / (1 + pull), 0.0), 1.0) for x in (-reach, reach)]


class Scored(NamedTuple):
    labels: Labels  # their ids are the model's classes, or −1 for one that it does not know
    found: Shortlist
    log_p: np.ndarray | None  # of each place; None for a perceptron

    @staticmethod
    def of(model: Model, labels: Labels, found: Shortlist, threads: int = 1) -> "Scored":
        if not model.decision.probabilistic:
            return Scored(labels, found, None)
        return Scored(labels, found, model.decision.probabilities(found.scores, threads, log=True))

    def truth(self) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the places that are right, and one of the labels that have a place."""
        rows = self.labels.rows
        places = self.found.places_of(rows, self.labels.ids)
        truth, listed = np.zeros(self.found.scores.shape, bool), places >= 0
        truth[rows[listed], places[listed]] = True
        return truth, listed


class Evaluation:
    def __init__(self, model: Model, threads: int = 1) -> None:
        self.model, self._threads, classes = model, threads, len(model.classes)
        self.rows = self._exact = self._first_right = 0
        self._loss, self._ranking = 0.0, np.zeros(len(_RANKING))
        self._hits, self._given, self._support = np.zeros((3, classes), np.int64)
        self.unknown: collections.Counter[Any] = collections.Counter()
        self.confusions: collections.Counter[tuple[int, int]] = collections.Counter()
        self.bins = np.zeros((3, BINS))  # predictions, their summed confidence, the right ones
        self._has_two_sides = classes == 2 and not model.decision.multilabel
        self.curves = Curves(classes)
        self.answered = Answered(model.decision.min_probability)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.model.classes.tolist())

    def _numbered(self, labels: Labels) -> Labels:
        used, ids = np.unique(labels.ids, return_inverse=True)
        ids = np.array([self._matcher.place(labels.names[k]) for k in used.tolist()], int)[ids]
        for k, count in collections.Counter(labels.ids[ids < 0].tolist()).items():
            self.unknown[plain_label(labels.names[k])] += count
        return Labels(ids, range(len(self.model.classes)), labels.counts)

    def add(self, batch: Batch, *, numbered: bool = False) -> None:
        """Score a batch and count it. If `numbered`, its label ids are the model's classes."""
        for part, found in self.model.shortlists(batch, _RANKS, self._threads):
            labels = part.known_labels if numbered else self._numbered(part.known_labels)
            self.add_scored(Scored.of(self.model, labels, found, self._threads))

    def of_batch(self, batch: Batch) -> "Evaluation":
        """The counts of one batch, to `merge`. Any thread may call it."""
        evaluation = Evaluation(self.model)
        evaluation._matcher = self._matcher
        evaluation.add(batch)
        return evaluation

    def add_scored(self, scored: Scored) -> None:
        (labels, found, log_p), decision = scored, self.model.decision
        rows, ids, classes = labels.rows, labels.ids.astype(np.int64), len(self.model.classes)
        (truth, listed), known = scored.truth(), ids >= 0
        chosen = decision.chosen(found.scores)
        exact = (chosen == truth).all(axis=1)
        exact[rows[~listed]] = False
        first_right = truth[np.arange(len(labels)), found.scores.argmax(axis=1)]

        self.rows += len(labels)
        self._exact += int(exact.sum())
        self._first_right += int(first_right.sum())
        answers = np.nonzero(chosen)
        given = found.classes_at(*answers)
        np.add.at(self._hits, given[truth[answers]], 1)
        np.add.at(self._given, given, 1)
        # Two spellings of one label, on one row, count once.
        pairs, firsts = np.unique(rows[known] * classes + ids[known], return_index=True)
        holders, supported = np.divmod(pairs, classes)
        np.add.at(self._support, supported, 1)
        relevant = np.bincount(np.append(holders, rows[~known]), minlength=len(labels))
        best = found.best_places(_RANKS)
        self._ranking += _ranking_sums(np.take_along_axis(truth, best, 1), relevant)
        self._add_to_curves(scored, truth, supported[~listed[known][firsts]])
        if not decision.multilabel:
            pairs = ids[known] * classes + found.best_class()[rows[known]]
            pairs, counts = np.unique(pairs, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusions[divmod(pair, classes)] += count
        if log_p is not None:
            self._loss -= LEAST_LIKELY * np.count_nonzero(~listed)
            self._add_probabilities(log_p, truth, first_right)

    def _add_to_curves(self, scored: Scored, truth: np.ndarray, unlisted: np.ndarray) -> None:
        """Rank by probability, not score, so that several folds' models can share the curves."""
        found = scored.found if scored.log_p is None else scored.found._replace(scores=scored.log_p)
        if self._has_two_sides:
            rows = np.arange(len(truth))
            second = rows[:, None], found.places_of(rows, np.ones_like(rows))[:, None]
            found, truth = Shortlist(found.scores[second]), truth[second]
        self.curves.add(found, truth, unlisted)

    def _add_probabilities(self, log_p: np.ndarray, truth: np.ndarray, right: np.ndarray) -> None:
        decision = self.model.decision
        best = answers = np.exp(log_p.max(axis=1))
        self._loss -= log_p[truth].sum()
        if decision.multilabel:
            self._loss -= np.log(-np.expm1(log_p[~truth].clip(max=-1e-15))).sum()
            own = decision.min_probability
            least = _RELEVANT if own is None else min(own, _RELEVANT)
            relevant = log_p >= math.log(least or 1e-300)
            answers, right = np.exp(log_p[relevant]), truth[relevant]
        self.answered.add(best, answers, right)
        binned = answers > _RELEVANT if decision.multilabel else slice(None)
        answers, right = answers[binned], right[binned]
        bins = np.minimum((answers * BINS).astype(int), BINS - 1)
        self.bins += [np.bincount(bins, weights, BINS) for weights in (None, answers, right)]

    def merge(self, other: "Evaluation") -> None:
        """Add the counts of other rows, which may be from another model of the same classes."""
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.unknown.update(other.unknown)
        self.confusions.update(other.confusions)
        self.curves.merge(other.curves)
        self.answered.merge(other.answered)

    def quality(self) -> Quality:
        """The metrics so far. Unknown labels are numbered after the classes. Macro-F1 is over the
        labels that occur in the rows or in the predictions."""
        nothing = np.zeros(len(self.unknown), np.int64)
        hits, given = np.append(self._hits, nothing), np.append(self._given, nothing)
        support = np.append(self._support, np.array(list(self.unknown.values()), np.int64))
        occurring = np.flatnonzero(given + support)
        count, confidence, right = self.bins
        probabilistic, points = self.model.decision.probabilistic, self.curves.points()
        coverage, abstention = self.answered.reported()
        mistakes = [(*pair, n) for pair, n in self.confusions.most_common() if pair[0] != pair[1]]
        error = float(_ratio(np.abs(confidence - right).sum(), count.sum()))
        return Quality(
            rows=self.rows,
            accuracy=self._exact / self.rows,
            accuracy_interval=interval(self._exact / self.rows, self.rows),
            log_loss=float(self._loss / self.rows) if probabilistic else None,
            macro_f1=float(_ratio(_ratio(2 * hits, given + support).sum(), len(occurring))),
            micro_f1=float(_ratio(2 * hits.sum(), given.sum() + support.sum())),
            precision_at_1=self._first_right / self.rows,
            **dict(zip(_RANKING, (self._ranking / self.rows).tolist(), strict=True)),
            calibration_error=error if probabilistic else None,
            roc_auc=points.roc_auc,
            average_precision=points.average_precision,
            coverage=coverage if probabilistic else [],
            abstention=abstention,
            per_class=ClassCounts(
                occurring.tolist(), *(each[occurring].tolist() for each in (hits, given, support))
            ),
            most_confused=mistakes[:_CONFUSIONS],
        )

    def report(self) -> dict[str, Any]:
        return self.quality().named([*self.model.labels, *self.unknown])
