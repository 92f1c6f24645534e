"""Judging a label tree by where it ranks held-out labels, and choosing its τ and calibration."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastlr.calibrate.curves import PRIOR_ROWS
from fastlr.calibrate.held_out import HeldOut, Resources
from fastlr.kernels.arrays import NO_SCORE
from fastlr.metrics.classes import Scored
from fastlr.model.decision import Decision
from fastlr.model.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.model.tree import NodeWeights, Tree
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels

_TAUS = np.arange(11) / 10
_PLACES, _TAIL = 128, 32  # the best of a shortlist, and a sample that stands for the others
_LOG_SCALES, _HALVINGS = 3.0, 10  # a temperature is sought within e^±3
_ROWS_AT_ONCE = 1024
_FLOOR = -30.0  # under a row's best score; a label with no training row is far below it
_WORTHWHILE = 0.01  # of the odds; a smaller gain may be noise, and τ blurs probabilities


def _only_for(tree: Tree, rows: Batch) -> Tree:
    """Return the tree with only the features of these rows, which scores them in less memory."""
    is_used, nodes = np.zeros(tree.width, bool), []
    is_used[rows.indices] = True
    for features, counts, children, values in tree.node_weights():
        own = np.repeat(kept := is_used.take(features), counts)
        nodes.append(NodeWeights(features[kept], counts[kept], children[own], values[own]))
    sizes = np.array([len(node.features) for node in nodes])
    return replace(tree, node_sizes=sizes, weights=NodeWeights.joined(nodes))


@dataclass(frozen=True)
class Ranked(HeldOut):
    """A tree's held-out scores at τ = 0: each row's best labels, and a sample of the others.

    `scores` are (rows, places), and the ids of `labels` are places. A tree is always calibrated.
    """

    most_places = _PLACES + _TAIL

    log_rows: np.ndarray  # of the class in each place
    classes: Labels  # of the rows
    stands_for: tuple[float, ...]  # for each place, how many of the whole shortlist

    @classmethod
    def of(
        cls, rows: Batch, scorer: Tree, decision: Decision, calibrates: bool, resources: Resources
    ) -> HeldOut:
        runs = (rows.run(k, k + _ROWS_AT_ONCE) for k in range(0, len(rows), _ROWS_AT_ONCE))
        fits = scorer.table_bytes <= resources.memory
        return cls.concatenate(
            [
                _ranked(x, scorer if fits else _only_for(scorer, x), decision, resources.threads)
                for x in runs
            ]
        )

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.array(self.stands_for, np.float32)

    def _corrected(self, tau: float) -> np.ndarray:
        return self.scores - np.float32(tau) * self.log_rows

    def _odds_against(self, tau: float) -> float:
        """Return (1 − m) / m, where m is the mean reciprocal rank of a row's first right label."""
        scores, listed = self._corrected(tau), self.labels.ids >= 0
        rows, places = self.labels.rows[listed], self.labels.ids[listed]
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

    def _temperature(self, scores: np.ndarray) -> float:
        """Return the scale at which the best labels' mean probability equals their accuracy. Log
        loss would not do: it has no value for a row whose label is new, or outside the beam."""
        offsets = np.float32(0) if self.offsets is None else self.offsets.astype(np.float32)
        scores, weights = scores - scores.max(axis=1, keepdims=True), self.sample_weight

        def overconfidence(log_scale: float) -> float:
            logits = scores * np.float32(np.exp(log_scale)) + offsets
            sums = np.exp(logits - logits.max(axis=1, keepdims=True)) @ self._counts
            is_right = self.labels.ids == logits.argmax(axis=1)
            return float(np.average(1 / sums - is_right, weights=weights))

        wanted = overconfidence(0) * PRIOR_ROWS / (len(scores) + PRIOR_ROWS)
        log_scale, step = 0.0, _LOG_SCALES
        for _ in range(_HALVINGS):
            step /= 2
            log_scale += step if overconfidence(log_scale) < wanted else -step
        return float(np.exp(log_scale))

    def _with_slopes(self) -> Decision:
        return replace(self.decision, scale=self._temperature(self.scores))

    def _logits(self, decision: Decision) -> np.ndarray:
        return super()._logits(decision) + np.log(self._counts)

    def calibrate(self, model: Model, *, are_new: bool = False) -> Model:
        assert isinstance(model.scorer, Tree) and self.ids is not None
        model = replace(model, scorer=replace(model.scorer, tau=self.tau))
        corrected: HeldOut = replace(self, scores=self._corrected(self.tau))
        if self.decision.multilabel:
            best, ids = corrected.scores[:, :_PLACES].astype(np.float64), self.ids[:, :_PLACES]
            rows = self.labels, self.sample_weight, self.keys
            corrected = HeldOut(self.decision, True, best, *rows, ids=ids)
        return HeldOut.calibrate(corrected, model, are_new=are_new)

    def scored(self, model: Model) -> Scored:
        assert isinstance(model.scorer, Tree) and self.ids is not None
        scores = self._corrected(model.scorer.tau).astype(np.float64)
        scores[self.ids < 0] = NO_SCORE
        found = model.adjusted(Shortlist(scores, self.ids))
        scored = Scored.of(model, self.classes, self.sample_weight, found)
        if scored.log_p is not None and not model.decision.multilabel:
            totals = np.einsum("ij,j", np.exp(scored.log_p), self._counts)
            return scored._replace(log_p=scored.log_p - np.log(totals)[:, None])
        return scored


def _sampled(found: Shortlist) -> tuple[Shortlist, np.ndarray]:
    """Cut a shortlist to its best places and a sample of the rest, with each place's weight."""
    rest = found.scores.shape[1] - _PLACES
    if rest <= 0:
        return found, np.ones(found.scores.shape[1], np.float32)
    tail = min(_TAIL, rest)
    ranks = np.r_[rest : rest + _PLACES, (2 * np.arange(tail) + 1) * rest // (2 * tail)]
    rows = np.arange(len(found.scores))[:, None]
    places = np.argpartition(found.scores, rest, axis=1)[:, ranks]
    stands_for = np.repeat(np.array([1, rest / tail], np.float32), [_PLACES, tail])
    return Shortlist(found.scores[rows, places], found.classes_at(rows, places)), stands_for


def _ranked(rows: Batch, tree: Tree, decision: Decision, threads: int) -> Ranked:
    found, stands_for = _sampled(tree.top(rows, 1, threads))
    assert found.ids is not None
    labels, scores = rows.known_labels, found.scores
    places = found.places_of(labels.rows, labels.ids)
    places[(places >= _PLACES) | (tree.label_rows[labels.ids] == 0)] = -1
    return Ranked(
        decision,
        calibrates=True,
        scores=np.maximum(scores, scores.max(axis=1, keepdims=True) + _FLOOR).astype(np.float32),
        labels=Labels(places, range(_PLACES), labels.counts),
        sample_weight=rows.row_weights,
        keys=rows.row_keys,
        log_rows=tree.log_rows[found.ids].astype(np.float32),
        ids=found.ids,
        classes=labels,
        stands_for=tuple(stands_for.tolist()),
    )
