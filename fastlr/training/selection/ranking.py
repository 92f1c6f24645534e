"""Judging a label tree by where it ranks the labels of held-out rows, and choosing its τ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastlr.model.decision import Decision
from fastlr.model.scorers.tree import Tree
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.training.selection.calibration import HeldOut

_TAUS = np.arange(11) / 10
_PLACES = 128  # of a shortlist; those after them hold next to no probability
_ROWS_AT_ONCE = 1024
_FLOOR = -30.0  # under a row's best score; a label with no training row is far below it
_WORTHWHILE = 0.01  # of the odds; a smaller gain may be noise, and τ blurs probabilities


@dataclass(frozen=True)
class Ranked:
    """The best places of each row's shortlist, with τ = 0."""

    scores: np.ndarray  # (rows, places)
    log_rows: np.ndarray  # of the label in each place
    truth: Labels  # their ids are places, or −1 for a label that has none
    sample_weight: np.ndarray

    @staticmethod
    def joined(parts: Sequence["Ranked"]) -> "Ranked":
        return Ranked(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.log_rows for part in parts]),
            Labels.concatenate([part.truth for part in parts]),
            np.concatenate([part.sample_weight for part in parts]),
        )

    def _corrected(self, tau: float) -> np.ndarray:
        return self.scores - np.float32(tau) * self.log_rows

    def _odds_against(self, tau: float) -> float:
        """(1 − m) / m, where m is the mean of 1 / the rank of a row's first right label."""
        scores, listed = self._corrected(tau), self.truth.ids >= 0
        rows, places = self.truth.rows[listed], self.truth.ids[listed]
        best = np.full(len(scores), -np.inf, np.float32)
        np.maximum.at(best, rows, scores[rows, places])
        ranks = 1 + np.count_nonzero(scores > best[:, None], axis=1)
        mean = np.average(np.isfinite(best) / ranks, weights=self.sample_weight)
        return float((1 - mean) / mean) if mean else np.inf

    @cached_property
    def _losses(self) -> np.ndarray:
        return np.array(list(map(self._odds_against, _TAUS)))

    @property
    def loss(self) -> float:
        return float(self._losses.min())

    @property
    def tau(self) -> float:
        return float(_TAUS[np.argmax(self._losses <= self.loss * (1 + _WORTHWHILE))])

    def held_out(self, decision: Decision) -> HeldOut | None:
        """Under its τ. A softmax over the list says nothing of a row whose label is not on it."""
        rows = np.ones(len(self.scores), bool) if decision.multilabel else self.truth.ids >= 0
        if not rows.any():
            return None
        scores = self._corrected(self.tau)[rows].astype(np.float64)
        return HeldOut(scores, self.truth[rows], self.sample_weight[rows], decision)


def _ranked(rows: Batch, tree: Tree, threads: int) -> Ranked:
    found = tree.top(rows, 1, threads).trimmed(_PLACES)
    assert found.ids is not None
    labels, scores = rows.known_labels, found.scores
    places = found.places_of(labels.rows, labels.ids)
    places[tree.label_rows[labels.ids] == 0] = -1
    return Ranked(
        np.maximum(scores, scores.max(axis=1, keepdims=True) + _FLOOR).astype(np.float32),
        tree.log_rows[found.ids].astype(np.float32),
        Labels(places, range(_PLACES), labels.counts),
        rows.row_weights,
    )


def ranked(rows: Batch, tree: Tree, threads: int) -> list[Ranked]:
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    return [_ranked(rows.run(k, k + _ROWS_AT_ONCE), tree, threads) for k in starts]
