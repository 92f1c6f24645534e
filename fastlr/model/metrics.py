"""How good a model is, added up over parts so that the rows never need to be held."""

import collections
from typing import Any

import numpy as np

from fastlr.model.matching import Matcher
from fastlr.model.scorers.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, plain_label

BINS = 15

_LEAST_LIKELY = np.log(1e-15)  # for a label that the model never saw, or did not shortlist
_RELEVANT = 0.05  # multilabel: the countless labels near 0 would flatter the calibration
_CONFUSIONS = 10
_RANKS = 5
_DISCOUNTS = 1 / np.log2(np.arange(_RANKS) + 2)
_BEST_GAINS = np.append(1, np.cumsum(_DISCOUNTS))  # by a row's labels; with none it gains 0 of 1
_RANKING = "precision_at_3", "precision_at_5", "ndcg_at_5", "recall_at_5"


def _ratio(top: Any, bottom: Any) -> Any:
    return top / np.maximum(bottom, 1)


def _ranking_sums(hits: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """Of `_RANKING`. `hits` marks the right ones among each row's best places, and `relevant` is
    how many labels it has."""
    found, gains = hits.sum(axis=1), hits @ _DISCOUNTS[: hits.shape[1]]
    ndcg = gains / _BEST_GAINS[np.minimum(relevant, _RANKS)]
    return np.array(
        [hits[:, :3].sum() / 3, found.sum() / 5, ndcg.sum(), _ratio(found, relevant).sum()]
    )


class Evaluation:
    def __init__(self, model: Model, threads: int = 1) -> None:
        self.model = model
        self._threads = threads
        self._place = Matcher(model.classes.tolist()).place
        self.rows = self._exact = self._first_right = 0
        self._loss, self._ranking = 0.0, np.zeros(len(_RANKING))
        self._hits, self._given, self._support = np.zeros((3, len(model.classes)), np.int64)
        self.unknown: collections.Counter[Any] = collections.Counter()
        self.confusions: collections.Counter[tuple[int, int]] = collections.Counter()
        self.bins = np.zeros((3, BINS))  # predictions, their summed confidence, the right ones

    def add(self, batch: Batch) -> None:
        for part, found in self.model.shortlists(batch, _RANKS, self._threads):
            self._add(part.known_labels, found)

    def _add(self, labels: Labels, found: Shortlist) -> None:
        decision, rows, classes = self.model.decision, labels.rows, len(self.model.classes)
        used, ids = np.unique(labels.ids, return_inverse=True)
        ids = np.array([self._place(labels.names[k]) for k in used.tolist()], int)[ids]
        known, places = ids >= 0, found.places_of(rows, ids)
        listed = places >= 0
        self.unknown.update(plain_label(labels.names[k]) for k in labels.ids[~known].tolist())
        truth = np.zeros(found.scores.shape, bool)
        truth[rows[listed], places[listed]] = True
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
        holders, supported = np.divmod(np.unique(rows[known] * classes + ids[known]), classes)
        np.add.at(self._support, supported, 1)
        relevant = np.bincount(np.append(holders, rows[~known]), minlength=len(labels))
        best = found.best_places(_RANKS)
        self._ranking += _ranking_sums(np.take_along_axis(truth, best, 1), relevant)
        if not decision.multilabel:
            pairs = ids[known] * classes + found.best_class()[rows[known]]
            pairs, counts = np.unique(pairs, return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                self.confusions[divmod(pair, classes)] += count
        if decision.probabilistic:
            self._loss -= _LEAST_LIKELY * np.count_nonzero(~listed)
            self._add_probabilities(found, truth, first_right)

    def _add_probabilities(self, found: Shortlist, truth: np.ndarray, right: np.ndarray) -> None:
        log_p = self.model.decision.probabilities(found.scores, self._threads, log=True)
        self._loss -= log_p[truth].sum()
        if self.model.decision.multilabel:
            self._loss -= np.log(-np.expm1(log_p[~truth].clip(max=-1e-15))).sum()
            relevant = log_p > np.log(_RELEVANT)
            self._bin(np.exp(log_p[relevant]), truth[relevant])
        else:
            self._bin(np.exp(log_p.max(axis=1)), right)

    def _bin(self, confidence: np.ndarray, right: np.ndarray) -> None:
        bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
        self.bins += [np.bincount(bins, weights, BINS) for weights in (None, confidence, right)]

    def report(self) -> dict[str, Any]:
        """Macro-F1 is over the labels that occur in the rows or in the predictions."""
        names = [plain_label(name) for name in self.model.classes.tolist()] + list(self.unknown)
        nothing = np.zeros(len(self.unknown), np.int64)
        hits, given = np.append(self._hits, nothing), np.append(self._given, nothing)
        support = np.append(self._support, np.array(list(self.unknown.values()), np.int64))
        f1 = _ratio(2 * hits, given + support)
        occurring = np.flatnonzero(given + support)
        count, confidence, right = self.bins
        probabilistic = self.model.decision.probabilistic
        mistakes = [(pair, n) for pair, n in self.confusions.most_common() if pair[0] != pair[1]]
        return {
            "rows": self.rows,
            "accuracy": self._exact / self.rows,
            "log_loss": float(self._loss / self.rows) if probabilistic else None,
            "macro_f1": float(_ratio(f1.sum(), len(occurring))),
            "micro_f1": float(_ratio(2 * hits.sum(), given.sum() + support.sum())),
            "precision_at_1": self._first_right / self.rows,
            **dict(zip(_RANKING, (self._ranking / self.rows).tolist(), strict=True)),
            "calibration_error": (
                float(_ratio(np.abs(confidence - right).sum(), count.sum()))
                if probabilistic
                else None
            ),
            "per_class": [
                {
                    "label": names[k],
                    "precision": float(_ratio(hits[k], given[k])),
                    "recall": float(_ratio(hits[k], support[k])),
                    "f1": float(f1[k]),
                    "rows": int(support[k]),
                }
                for k in occurring
            ],
            "most_confused": [
                {"label": names[true], "predicted": names[predicted], "rows": n}
                for (true, predicted), n in mistakes[:_CONFUSIONS]
            ],
        }
