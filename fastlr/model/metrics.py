"""The metrics of `evaluate`, added up over parts so that the rows never need to be held."""

import collections
import math
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import DataWarning
from fastlr.model.curves import Curves
from fastlr.model.scorers.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, Matcher, plain_label
from fastlr.spec.arrays import NO_SCORE
from fastlr.spec.report import Z_95, ClassCounts, Coverage, PositiveCounts, Quality, interval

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
_SUMS = (
    "rows",
    "_exact",
    "_first_right",
    "_loss",
    "_ranking",
    "_hits",
    "_given",
    "_support",
    "_flagged",
    "bins",
)


def _point(threshold: float, counts: list[float], rows: float) -> Coverage:
    answered, answers, right = counts
    accuracy = right / answers if answers else None
    return Coverage(threshold=threshold, answered=answered / max(rows, 1), accuracy=accuracy)


class Answered:
    """Counts rows that get an answer, answers, and right answers."""

    def __init__(self, threshold: float | None) -> None:
        self._threshold, self.at_threshold = threshold, np.zeros(3)
        self._between_edges = np.zeros((3, len(_EDGES)))

    def add(self, best: np.ndarray, answers: np.ndarray, right: np.ndarray) -> None:
        """Add each row's best probability, those of all possible answers, and which are right."""
        for k, p in enumerate((best, answers, answers[right])):
            edges = _EDGES.searchsorted(p, "right") - 1
            self._between_edges[k] += np.bincount(edges, minlength=len(_EDGES))
            self.at_threshold[k] += np.count_nonzero(p >= (self._threshold or 0))

    def merge(self, other: "Answered") -> None:
        """Add another fold's counts. The threshold becomes the mean of both, weighted by rows."""
        ours, theirs = self._threshold, other._threshold
        if ours is not None and theirs is not None and theirs not in (ours, math.inf):
            share = other._rows / max(self._rows + other._rows, 1)
            self._threshold = theirs if ours == math.inf else ours + share * (theirs - ours)
        self.at_threshold += other.at_threshold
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
            own = _point(self._threshold, self.at_threshold.tolist(), self._rows)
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


def numbered_labels(
    labels: Labels, matcher: Matcher, classes: int, unknown: collections.Counter[Any]
) -> Labels:
    """With the numbers of a model's classes. One that it lacks gets −1, and counts as `unknown`."""
    used, places = np.unique(labels.ids, return_inverse=True)
    ids = np.array([matcher.place(labels.names[k]) for k in used.tolist()], np.int32)[places]
    for k, count in collections.Counter(labels.ids[ids < 0].tolist()).items():
        unknown[plain_label(labels.names[k])] += count
    return Labels(ids, range(classes), labels.counts)


def warn_of_unknown(unknown: collections.Counter[Any], model: str = "the model") -> None:
    if unknown:
        labels = f"{unknown.total():,} labels, such as {next(iter(unknown))!r},"
        message = f"{labels} are unknown to {model} and count as mistakes"
        warnings.warn(message, DataWarning, stacklevel=3)


class Evaluation:
    """`positive` is the class to report on, if not the model's own. If it `keeps_rows`, it notes
    for each row whether that was right."""

    def __init__(
        self, model: Model, threads: int = 1, positive: int | None = None, keeps_rows: bool = False
    ) -> None:
        self.model, self._threads, classes = model, threads, len(model.classes)
        self.rows = self._exact = self._first_right = 0
        self._loss, self._ranking = 0.0, np.zeros(len(_RANKING))
        self._hits, self._given, self._support = np.zeros((3, classes), np.int64)
        self.unknown: collections.Counter[Any] = collections.Counter()
        self.confusions: collections.Counter[tuple[int, int]] = collections.Counter()
        self.bins = np.zeros((3, BINS))  # predictions, their summed confidence, the right ones
        self.positive = model.decision.positive if positive is None else positive
        has_two_sides = classes == 2 and not model.decision.multilabel
        # The class that the curves are of, or None for all.
        self.curves_of = 1 if self.positive is None and has_two_sides else self.positive
        self.curves = Curves(classes)
        self.answered = Answered(model.decision.abstains_below)
        self._flagged = np.zeros(2, np.int64)  # rows that got the positive class: right, and all
        self._thresholds: collections.Counter[float | None] = collections.Counter()  # and rows
        self.each_right: list[np.ndarray] | None = [] if keeps_rows else None

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.model.classes.tolist())

    def _numbered(self, labels: Labels) -> Labels:
        return numbered_labels(labels, self._matcher, len(self.model.classes), self.unknown)

    def add(self, batch: Batch, *, numbered: bool = False) -> None:
        """Score a batch and count it. If `numbered`, its label ids are the model's classes."""
        for part, found in self.model.shortlists(batch, _RANKS, self._threads):
            labels = part.known_labels if numbered else self._numbered(part.known_labels)
            self.add_scored(Scored.of(self.model, labels, found, self._threads))

    def of_batch(self, batch: Batch) -> "Evaluation":
        """The counts of one batch, to `merge`. Any thread may call it."""
        evaluation = Evaluation(self.model, 1, self.positive, self.each_right is not None)
        evaluation._matcher = self._matcher
        evaluation.add(batch)
        return evaluation

    def add_scored(self, scored: Scored) -> None:
        (labels, found, log_p), decision = scored, self.model.decision
        rows, ids, classes = labels.rows, labels.ids.astype(np.int64), len(self.model.classes)
        (truth, listed), known = scored.truth(), ids >= 0
        chosen = self.model.chosen(found)
        exact = (chosen == truth).all(axis=1)
        exact[rows[~listed]] = False
        first_right = truth[np.arange(len(labels)), found.scores.argmax(axis=1)]

        self.rows += len(labels)
        self._exact += int(exact.sum())
        if self.each_right is not None:
            self.each_right.append(exact)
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
            pairs = ids[known] * classes + given[rows[known]]
            pairs, counts = np.unique(pairs, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusions[divmod(pair, classes)] += count
        if self.positive is not None:
            flagged = given == self.positive
            if log_p is not None and decision.abstains_below is not None:
                flagged &= np.exp(log_p[answers]) >= decision.abstains_below
            self._flagged += np.count_nonzero(truth[answers][flagged]), np.count_nonzero(flagged)
            self._thresholds[self._own_threshold] += len(labels)
        if log_p is not None:
            self._loss -= LEAST_LIKELY * np.count_nonzero(~listed)
            self._add_probabilities(log_p, truth, first_right)

    def _add_to_curves(self, scored: Scored, truth: np.ndarray, unlisted: np.ndarray) -> None:
        """Rank by probability, not score, so that several folds' models can share the curves."""
        found = scored.found if scored.log_p is None else scored.found._replace(scores=scored.log_p)
        if (number := self.curves_of) is not None:
            rows, places = np.arange(len(truth)), found.places_of_class(number)
            found = Shortlist(np.where(places >= 0, found.scores[rows, places], NO_SCORE)[:, None])
            truth, unlisted = np.zeros((len(rows), 1), bool), unlisted[:0]
            truth[scored.labels.rows[scored.labels.ids == number]] = True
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
        if self.each_right is not None:
            self.each_right += other.each_right or []
        self._thresholds.update(other._thresholds)
        self.unknown.update(other.unknown)
        self.confusions.update(other.confusions)
        self.curves.merge(other.curves)
        self.answered.merge(other.answered)

    @property
    def _own_threshold(self) -> float | None:
        """The probability from which the positive class is given, if that alone decides."""
        decision = self.model.decision
        if decision.positive_from is not None:
            return decision.positive_from if decision.positive == self.positive else None
        least = decision.abstains_below or 0
        is_plain = decision.probabilistic and (least >= 0.5 or len(self.model.classes) == 2)
        return max(least, 0.5) if is_plain else None

    def _positive_counts(self) -> PositiveCounts | None:
        if self.positive is None:
            return None
        known = {x: rows for x, rows in self._thresholds.items() if x is not None}
        threshold = next(iter(known), None)
        if len(known) > 1:  # each fold has its own
            threshold = float(np.average(list(known), weights=list(known.values())))
        right, given = self._flagged.tolist()
        return PositiveCounts(
            self.positive, threshold, right, given, int(self._support[self.positive])
        )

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
            positive=self._positive_counts(),
        )

    def report(self) -> dict[str, Any]:
        return self.quality().named([*self.model.labels, *self.unknown])

    def _breach(self) -> str | None:
        """How the rows show, with 95% confidence, that the model's promise does not hold."""
        promise, number = self.model.report.promise, self.model.decision.positive
        if promise is None:
            return None
        _, count, right = self.answered.at_threshold
        subject = "its answers"
        if number is not None:
            count = (self._given if promise.measure == "precision" else self._support)[number]
            right, subject = self._hits[number], repr(self.model.labels[number])
        if not count or interval(right / count, count)[1] >= promise.share:
            return None
        return (
            f"the model promises a {promise.measure} of {promise.share:.1%} for {subject}, but has "
            f"{right / count:.1%} on these rows, which is more than chance"
        )

    def warn(self, *, has_own_threshold: bool) -> None:
        """Warn of labels that the model lacks, and of a broken promise."""
        warn_of_unknown(self.unknown)
        if has_own_threshold and (breach := self._breach()):
            mend = "fastlr calibrate, or the method calibrate, sets it again on recent rows"
            warnings.warn(f"{breach}; {mend}", DataWarning, stacklevel=3)


def evaluation_of(
    model: Model, min_probability: float | None, positive: Any, setting: str, **options: Any
) -> Evaluation:
    """An empty one for what the user asks. Beside a `positive` class, the threshold is its own."""
    number = None if positive is None else model.positive_number(positive, setting)
    if number is not None and min_probability is not None:
        model = replace(model, decision=replace(model.decision, positive=number))
    return Evaluation(model.with_min_probability(min_probability), positive=number, **options)


def compared(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    """Compare two models by which rows each gets right: the interval of Agresti and Min for paired
    shares, and McNemar's exact test."""
    from scipy.special import bdtr  # slow to import

    wins, losses, rows = int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), len(ours)
    middle = (wins - losses) / (rows + 2)
    reach = Z_95 * math.sqrt(wins + losses + 1 - (wins - losses) * middle) / (rows + 2)
    return {
        "accuracy": float(theirs.mean()),
        "difference": (wins - losses) / rows,
        "difference_interval": [max(middle - reach, -1.0), min(middle + reach, 1.0)],
        "p_value": min(2 * float(bdtr(min(wins, losses), wins + losses, 0.5)), 1.0),
    }
