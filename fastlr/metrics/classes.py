"""The one judge of a model on labelled rows: for `evaluate`, `cv` and the held-out estimate.

Each row counts by its sample weight. Sums are added up over parts, so the rows need not be held.
"""

import collections
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import DataWarning
from fastlr.kernels.arrays import NO_SCORE
from fastlr.metrics.curves import Curves, Points
from fastlr.metrics.evidence import Evidence, tally, typical_weight
from fastlr.model.answers import chosen_places, shortlists
from fastlr.model.report import AtThreshold, ClassCounts, Coverage, PositiveCounts, Quality
from fastlr.model.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, Matcher, plain_label, positive_number

_REPORTED = 0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_REPORTED_FOR_A_CLASS = 0.05, 0.2, 0.4, *_REPORTED
_EDGES = np.array([0, *range(5, 100)]) / 100

BINS = 15

LEAST_LIKELY = np.log(1e-15)  # for a label that the model never saw, or did not shortlist
_RELEVANT = 0.05  # multilabel: the countless labels near 0 would flatter the calibration
_CONFUSIONS = 10
_RARE = 0.25  # of the rows
_RANKS = 5
_DISCOUNTS = 1 / np.log2(np.arange(_RANKS) + 2)
_BEST_GAINS = np.append(1, np.cumsum(_DISCOUNTS))  # by a row's labels; with none it gains 0 of 1
_RANKING = "precision_at_3", "precision_at_5", "ndcg_at_5", "recall_at_5"
_SUMS = (
    *("rows", "_loss", "_ranking", "_first_right", "_hits", "_given", "_support", "_class_rows"),
    *("_exact", "_precision", "_recall", "_is_positive", "bins"),
)


def _point(threshold: float, counts: Sequence[float], rows: float) -> Coverage:
    answered, answers, right = counts
    accuracy = right / answers if answers else None
    return Coverage(threshold=threshold, answered=answered / (rows or 1), accuracy=accuracy)


class Answered:
    """Counts rows that get an answer, answers, and right answers, at each threshold."""

    def __init__(self, threshold: float | None) -> None:
        self.threshold, self._rows_answered = threshold, 0.0
        self.at_threshold = np.zeros((2, 2))  # a `tally` of the answers
        self._between_edges = np.zeros((3, len(_EDGES)))

    def add(self, p: np.ndarray, rows: np.ndarray, right: np.ndarray, weights: np.ndarray) -> None:
        """Add the possible answers: their probabilities, their rows, and which are right."""
        best, each, least = np.zeros(len(weights)), weights[rows], self.threshold or 0
        np.maximum.at(best, rows, p)
        for k, (own, counts) in enumerate([(best, weights), (p, each), (p[right], each[right])]):
            edges = _EDGES.searchsorted(own, "right") - 1
            self._between_edges[k] += np.bincount(edges, counts, len(_EDGES))
        self._rows_answered += float(weights[best >= least].sum())
        self.at_threshold += tally(right[p >= least], each[p >= least])

    def merge(self, other: "Answered") -> None:
        """Add another fold's counts. The threshold becomes the mean of both, weighted by rows."""
        ours, theirs = self.threshold, other.threshold
        if ours is None or ours == math.inf:
            self.threshold = ours if theirs is None else theirs
        elif theirs is not None and theirs != math.inf:
            self.threshold = ours + (theirs - ours) * other._rows / (self._rows + other._rows or 1)
        self._rows_answered += other._rows_answered
        self.at_threshold += other.at_threshold
        self._between_edges += other._between_edges

    @property
    def _rows(self) -> float:
        return float(self._between_edges[0].sum())

    def curve(self) -> list[Coverage]:
        above = np.cumsum(self._between_edges[:, ::-1], axis=1).T[::-1].tolist()
        return [_point(*pair, self._rows) for pair in zip(_EDGES.tolist(), above, strict=True)][1:]

    def reported(
        self, wanted: Sequence[float] = _REPORTED
    ) -> tuple[list[Coverage], Coverage | None]:
        """Return the coverage at some round thresholds, and at the model's own if it has one."""
        points = {x["threshold"]: x for x in self.curve() if x["threshold"] in wanted}
        own = None
        if self.threshold is not None:
            right, wrong = self.at_threshold[0].tolist()
            own = _point(self.threshold, [self._rows_answered, right + wrong, right], self._rows)
            points[self.threshold] = own
        return [points[threshold] for threshold in sorted(points)], own


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom, bottom, 1)


def _plain(sums: np.ndarray) -> list[float]:
    """Return whole sums as integers, which take less room in a model's file."""
    return (sums if (sums % 1).any() else sums.astype(np.int64)).tolist()


def _ranking_metrics(hits: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Return the `_RANKING` metrics of each row. `hits` marks the right ones among its best places,
    and `relevant` is how many labels it has."""
    found, gains = hits.sum(axis=1), hits @ _DISCOUNTS[: hits.shape[1]]
    ndcg = gains / _BEST_GAINS[np.minimum(relevant, _RANKS)]
    return np.array([hits[:, :3].sum(axis=1) / 3, found / 5, ndcg, _ratio(found, relevant)])


class Scored(NamedTuple):
    labels: Labels  # their ids are the model's classes, or −1 for one that it does not know
    weights: np.ndarray  # of the rows
    found: Shortlist
    log_p: np.ndarray | None  # of each place; None for a perceptron

    @staticmethod
    def of(
        model: Model, labels: Labels, weights: np.ndarray, found: Shortlist, threads: int = 1
    ) -> "Scored":
        decision, log_p = model.decision, None
        if decision.probabilistic:
            log_p = decision.probabilities(found.scores, threads, log=True)
        return Scored(labels, weights, found, log_p)

    def truth(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the places that are right, and one of the labels that have a place."""
        rows = self.labels.rows
        places = self.found.places_of(rows, self.labels.ids)
        truth, listed = np.zeros(self.found.scores.shape, bool), places >= 0
        truth[rows[listed], places[listed]] = True
        return truth, listed

    def of_class(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's log-probability of a class, or its score; and which rows have it."""
        values = self.found.scores if self.log_p is None else self.log_p
        places, has_it = self.found.places_of_class(number), np.zeros(len(values), bool)
        has_it[self.labels.rows[self.labels.ids == number]] = True
        return np.where(places >= 0, values[np.arange(len(values)), places], NO_SCORE), has_it


class Outcomes(NamedTuple):
    """How a model did on each row."""

    weights: np.ndarray
    right: np.ndarray
    losses: np.ndarray  # NaN for a perceptron
    flagged: np.ndarray  # as the positive class
    is_positive: np.ndarray


def numbered_labels(
    labels: Labels, matcher: Matcher, classes: int, unknown: collections.Counter[object]
) -> Labels:
    """Give labels the numbers of a model's classes. One that it lacks gets −1, and counts as
    `unknown`."""
    used, places = np.unique(labels.ids, return_inverse=True)
    ids = np.array([matcher.place_of_label(labels.names[k]) for k in used.tolist()], np.int32)[
        places
    ]
    for k, count in collections.Counter(labels.ids[ids < 0].tolist()).items():
        unknown[plain_label(labels.names[k])] += count
    return Labels(ids, range(classes), labels.counts)


def warn_of_unknown(unknown: collections.Counter[object], model: str = "the model") -> None:
    if unknown:
        labels = f"{unknown.total():,} labels, such as {next(iter(unknown))!r},"
        message = f"{labels} are unknown to {model} and count as mistakes"
        warnings.warn(message, DataWarning, stacklevel=3)


class Evaluation:
    """`positive` is the class to report on, if not the model's own. If it `keeps_rows`, it notes
    the outcome of each."""

    def __init__(
        self, model: Model, threads: int = 1, positive: int | None = None, keeps_rows: bool = False
    ) -> None:
        self.model, self._threads, classes = model, threads, len(model.classes)
        self.rows, self._loss, self._first_right = 0, 0.0, 0.0
        self._ranking, self._class_rows = np.zeros(len(_RANKING)), np.zeros(classes, np.int64)
        self._hits, self._given, self._support = np.zeros((3, classes))
        # Each is a `tally`: of all rows, the flagged ones, the positive ones, and all rows again.
        self._exact, self._precision, self._recall, self._is_positive = np.zeros((4, 2, 2))
        self.unknown: collections.Counter[Any] = collections.Counter()
        self._unknown_weights: dict[Any, float] = collections.defaultdict(float)
        self.confusions: collections.Counter[tuple[int, int]] = collections.Counter()
        self.bins = np.zeros((3, BINS))  # predictions, their summed confidence, the right ones
        self.positive = model.decision.positive if positive is None else positive
        self._of = model.class_that_matters if positive is None else positive
        self._of_either = positive is None and model.has_equal_classes
        self._curves = Curves(classes)
        self.answered = Answered(model.decision.abstains_below)
        self._flagged = Answered(self._own_threshold)
        self._outcomes: list[Outcomes] | None = [] if keeps_rows else None

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.model.classes.tolist())

    def _numbered(self, rows: Batch) -> Labels:
        named = rows.known_labels
        labels = numbered_labels(named, self._matcher, len(self.model.classes), self.unknown)
        weights = np.bincount(named.ids, rows.row_weights[named.rows] * (labels.ids < 0))
        for k in np.flatnonzero(weights).tolist():
            self._unknown_weights[plain_label(named.names[k])] += weights[k]
        return labels

    def add(self, batch: Batch, *, numbered: bool = False) -> None:
        """Score a batch and count it. If `numbered`, its label ids are the model's classes."""
        for part, found in shortlists(
            self.model, batch.without_zero_weights(), _RANKS, self._threads
        ):
            labels = part.known_labels if numbered else self._numbered(part)
            scored = Scored.of(self.model, labels, part.row_weights, found, self._threads)
            self.add_scored(scored, self.model.may_answer(part))

    def of_batch(self, batch: Batch) -> "Evaluation":
        """Return the counts of one batch, to `merge`. Any thread may call it."""
        evaluation = Evaluation(self.model, 1, self.positive, self._outcomes is not None)
        evaluation._matcher = self._matcher
        evaluation.add(batch)
        return evaluation

    def add_scored(self, scored: Scored, may_answer: np.ndarray) -> None:
        (truth, listed), chosen = scored.truth(), chosen_places(self.model, scored.found)
        if self.model.decision.multilabel:
            chosen &= may_answer[:, None]
        weights, rows = scored.weights, np.arange(len(truth))
        exact = (chosen == truth).all(axis=1)
        exact[scored.labels.rows[~listed]] = False
        self.rows += len(rows)
        self._exact += tally(exact, weights)
        self._first_right += float(weights[truth[rows, scored.found.scores.argmax(axis=1)]].sum())
        self._add_classes(scored, truth, listed, chosen)
        losses = self._add_probabilities(scored, truth, listed, may_answer)
        flags = self._add_positive(scored, chosen, may_answer)
        if self._outcomes is not None:
            self._outcomes.append(Outcomes(weights, exact, losses, *flags))

    def _add_classes(
        self, scored: Scored, truth: np.ndarray, listed: np.ndarray, chosen: np.ndarray
    ) -> None:
        """Add the counts of each class, the ranks of the labels, and the curves."""
        labels, weights, found, log_p = scored
        rows, ids, classes = labels.rows, labels.ids.astype(np.int64), len(self.model.classes)
        answers, known = np.nonzero(chosen), ids >= 0
        given = found.classes_at(*answers)
        np.add.at(self._hits, given, weights[answers[0]] * truth[answers])
        np.add.at(self._given, given, weights[answers[0]])
        # Two spellings of one label, on one row, count once.
        pairs, firsts = np.unique(rows[known] * classes + ids[known], return_index=True)
        holders, supported = held = np.array(np.divmod(pairs, classes))
        np.add.at(self._support, supported, weights[holders])
        np.add.at(self._class_rows, supported, 1)
        relevant = np.bincount(np.append(holders, rows[~known]), minlength=len(labels))
        hits = np.take_along_axis(truth, found.best_places(_RANKS), 1)
        self._ranking += (_ranking_metrics(hits, relevant) * weights).sum(axis=1)
        if not self.model.decision.multilabel:
            pairs = ids[known] * classes + given[rows[known]]
            pairs, counts = np.unique(pairs, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusions[divmod(pair, classes)] += count
        # Rank by probability, not score, so that several folds' models can share the curves.
        if self._of is None or self._of_either:
            ranked = found if log_p is None else found._replace(scores=log_p)
            self._curves.add(ranked, truth, held[:, ~listed[known][firsts]], weights)
        else:
            own, has_it = scored.of_class(self._of)
            self._curves.add(Shortlist(own[:, None]), has_it[:, None], held[:, :0], weights)

    def _add_probabilities(
        self, scored: Scored, truth: np.ndarray, listed: np.ndarray, may_answer: np.ndarray
    ) -> np.ndarray:
        """Add the log loss, the coverage and the calibration. Return each row's loss."""
        (labels, weights, found, log_p), decision = scored, self.model.decision
        if log_p is None:
            return np.full(len(weights), np.nan)
        losses = -LEAST_LIKELY * np.bincount(labels.rows[~listed], minlength=len(weights))
        losses -= log_p.sum(axis=1, where=truth)
        if decision.multilabel:
            losses -= np.log(-np.expm1(log_p.clip(max=-1e-15))).sum(axis=1, where=~truth)
            own = decision.min_probability
            least = _RELEVANT if own is None else min(own, _RELEVANT)
            rows, places = np.nonzero(log_p >= math.log(least or 1e-300))
        else:
            rows, places = np.arange(len(weights)), found.scores.argmax(axis=1)
        self._loss += float((losses * weights).sum())
        p, right = np.exp(log_p[rows, places]), truth[rows, places]
        self.answered.add(p * may_answer[rows], rows, right, weights)
        if self._of is not None and len(self.model.classes) == 2:
            log_own, right = scored.of_class(self._of)
            p = np.exp(log_own)
        counted = weights[rows] * (p > _RELEVANT) if decision.multilabel else weights
        bins = np.minimum((p * BINS).astype(int), BINS - 1)
        self.bins += [np.bincount(bins, counted * x, BINS) for x in (1, p, right)]
        return losses

    def _add_positive(
        self, scored: Scored, chosen: np.ndarray, may_answer: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the precision and recall. Return which rows are flagged, and which are positive."""
        weights, rows = scored.weights, np.arange(len(chosen))
        if self.positive is None:
            return np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        log_p, is_positive = scored.of_class(self.positive)
        flagged = scored.found.classes_at(*np.nonzero(chosen)) == self.positive
        if scored.log_p is not None:
            self._flagged.add(p := np.exp(log_p) * may_answer, rows, is_positive, weights)
            flagged &= may_answer & (p >= (self.model.decision.abstains_below or 0))
        self._precision += tally(is_positive[flagged], weights[flagged])
        self._recall += tally(flagged[is_positive], weights[is_positive])
        self._is_positive += tally(is_positive, weights)
        return flagged, is_positive

    def merge(self, other: "Evaluation") -> None:
        """Add the counts of other rows, which may be from another model of the same classes."""
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if self._outcomes is not None:
            self._outcomes += other._outcomes or []
        self.unknown.update(other.unknown)
        for name, weight in other._unknown_weights.items():
            self._unknown_weights[name] += weight
        self.confusions.update(other.confusions)
        self._curves.merge(other._curves)
        self.answered.merge(other.answered)
        self._flagged.merge(other._flagged)

    @property
    def areas_of(self) -> int | None:
        """The class that the curves are of, or None for all. Of two that were about equal in
        training, it is any that is rare in these rows."""
        is_rare = self._of_either and self._support.min() < _RARE * self._support.sum()
        return int(self._support.argmin()) if is_rare else self._of

    def points(self) -> Points:
        points = self._curves.points()
        if not self._of_either:
            return points
        points = Points(*(x[points.classes == self.areas_of] for x in points))
        return points._replace(shares=points.shares / (points.shares.sum() or 1))

    def outcomes(self) -> Outcomes:
        return Outcomes(*map(np.concatenate, zip(*self._outcomes or [], strict=True)))

    @property
    def _own_threshold(self) -> float | None:
        """The probability from which the positive class is given, if that alone decides."""
        decision = self.model.decision
        if decision.positive_from is not None:
            return decision.positive_from if decision.positive == self.positive else None
        least = decision.abstains_below or 0
        is_plain = decision.probabilistic and (least >= 0.5 or len(self.model.classes) == 2)
        return max(least, 0.5) if is_plain else None

    def _evidence(self, measure: str, worth: float = 1.0) -> Evidence:
        """Return the counts behind "accuracy", "answers", or the positive class's "precision" or
        "recall"."""
        sums, may_be_wrong = {
            "accuracy": (self._exact, self._exact),
            "answers": (self.answered.at_threshold, self._exact),
            "precision": (self._precision, self._is_positive[:, 1]),
            "recall": (self._recall, self._recall),
        }[measure]
        return Evidence.of(sums, typical_weight(may_be_wrong), worth)

    def _positive_counts(self, worth: float) -> PositiveCounts | None:
        if self.positive is None:
            return None
        (right, wrong), (rows, others) = map(_plain, (self._precision[0], self._is_positive[0]))
        is_probabilistic = self.model.decision.probabilistic
        points = self._flagged.reported(_REPORTED_FOR_A_CLASS)[0] if is_probabilistic else []
        thresholds = [
            AtThreshold(
                threshold=x["threshold"],
                flagged=x["answered"],
                precision=x["accuracy"],
                recall=min(x["answered"] * (x["accuracy"] or 0) * (rows + others) / (rows or 1), 1),
            )
            for x in points
        ]
        precision, recall = (self._evidence(x, worth).interval() for x in ("precision", "recall"))
        counts = right, right + wrong, rows
        own = self._flagged.threshold
        return PositiveCounts(self.positive, own, *counts, precision, recall, thresholds)

    def _class_counts(self) -> ClassCounts:
        """Return the counts of each class. Unknown labels are numbered after the classes."""
        nothing = np.zeros(len(self.unknown))
        hits, given = np.append(self._hits, nothing), np.append(self._given, nothing)
        rows = np.append(self._class_rows, np.array(list(self.unknown.values()), np.int64))
        support = np.append(self._support, [self._unknown_weights[x] for x in self.unknown])
        own = np.flatnonzero(given + support)
        weights = None if np.array_equal(rows, support) else _plain(support[own])
        return ClassCounts(
            own.tolist(), _plain(hits[own]), _plain(given[own]), rows[own].tolist(), weights
        )

    def quality(self, worth: float = 1.0) -> Quality:
        """Return the metrics so far. A row has this `worth` in the intervals: less than 1, if rows
        belong together. Macro-F1 is over the labels that occur in the rows or in the
        predictions."""
        counts, total = self._class_counts(), float(self._exact[0].sum())
        hits, given, support = map(np.array, (counts.right, counts.given, counts.support))
        count, confidence, right = self.bins
        decision, points = self.model.decision, self.points()
        coverage, abstention = self.answered.reported()
        mistakes = [(*pair, n) for pair, n in self.confusions.most_common() if pair[0] != pair[1]]
        error = float(_ratio(np.abs(confidence - right).sum(), count.sum()))
        return Quality(
            rows=self.rows,
            accuracy=float(self._exact[0, 0]) / total,
            accuracy_interval=self._evidence("accuracy", worth).interval(),
            log_loss=self._loss / total if decision.probabilistic else None,
            macro_f1=float(_ratio(_ratio(2 * hits, given + support).sum(), len(hits))),
            micro_f1=float(_ratio(2 * hits.sum(), given.sum() + support.sum())),
            precision_at_1=min(self._first_right / total, 1.0),
            **dict(zip(_RANKING, (self._ranking / total).tolist(), strict=True)),
            calibration_error=error if decision.probabilistic else None,
            roc_auc=points.roc_auc,
            average_precision=points.average_precision,
            coverage=coverage if decision.probabilistic else [],
            abstention=abstention,
            per_class=counts,
            most_confused=mistakes[:_CONFUSIONS],
            positive=self._positive_counts(worth),
            areas_of=self.areas_of,
            baseline_accuracy=None if decision.multilabel else float(support.max()) / total,
        )

    def report(self, worth: float = 1.0) -> dict[str, Any]:
        return self.quality(worth).named([*self.model.labels, *self.unknown])

    def _breach(self) -> str | None:
        """Return how the rows show, with 95% confidence, that the model misses its target."""
        promise, number = self.model.report.promise, self.model.decision.positive
        if promise is None or number not in (None, self.positive):
            return None
        evidence = self._evidence("answers" if number is None else promise.measure)
        if evidence.interval()[1] >= promise.share:
            return None
        subject = "its answers" if number is None else repr(self.model.labels[number])
        return (
            f"the model's target is a {promise.measure} of {promise.share:.1%} for {subject}, "
            f"but it has only {evidence.share:.1%} on these rows, and luck cannot explain that"
        )

    def warn(self, *, has_own_threshold: bool) -> None:
        """Warn of labels that the model lacks, and of a missed target."""
        warn_of_unknown(self.unknown)
        if has_own_threshold and (breach := self._breach()):
            mend = "fastlr calibrate, or the method calibrate, sets it again on recent rows"
            warnings.warn(f"{breach}; {mend}", DataWarning, stacklevel=3)


def evaluation_of(
    model: Model, min_probability: float | None, positive: object, setting: str, **options: Any
) -> Evaluation:
    """Start the evaluation that the user asks for. Beside a `positive` class, the threshold is its
    own."""
    number = (
        None
        if positive is None
        else positive_number(model.labels, positive, setting, multilabel=model.decision.multilabel)
    )
    if number is not None and min_probability is not None:
        model = replace(model, decision=replace(model.decision, positive=number))
    return Evaluation(model.with_min_probability(min_probability), positive=number, **options)
