"""Scores of held-out rows: their loss, and the calibration and threshold that they suggest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastlr.model.decision import Decision, PiecewiseLinear
from fastlr.model.metrics import Scored
from fastlr.model.scorers.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels

_PRIOR = 2.0  # in units of log loss: a slope that few rows inform stays about as it was
_LEAST_SLOPE = 0.05
_STEPS, _HALVINGS, _CLOSE = 20, 10, 0.01
_BINS_A_LOGIT, _LARGEST_LOGIT = 20, 30
_LOG_SIGMOID = np.array([1.0, 0.8, 0.3])  # about its slope on each piece
_MOST_SCORES = 1_000_000

Derivatives = tuple[float, np.ndarray, np.ndarray]  # the loss, its gradient and its Hessian

_NEWTON_STEPS = 25
PRIOR_ROWS = 2.0  # pulls the calibration of a handful of rows toward none at all
_FEWEST_FOR_SLOPES = 500  # rows


def _minimum(measure: Callable[[np.ndarray], Derivatives], start: np.ndarray) -> np.ndarray:
    """Newton's method, with the slopes, which come first, held above a floor."""

    def penalised(point: np.ndarray) -> Derivatives:
        loss, gradient, hessian = measure(point)
        away, pull = point - start, _PRIOR * np.eye(len(start))
        return loss + away @ pull @ away / 2, gradient + pull @ away, hessian + pull

    floor = np.where(np.arange(len(start)) < 3, _LEAST_SLOPE * start[0], -np.inf)
    point, (loss, gradient, hessian) = start, penalised(start)
    for _ in range(_STEPS):
        free, step = (point > floor) | (gradient < 0), np.zeros(len(point))
        step[free] = np.linalg.solve(hessian[free][:, free], gradient[free])
        if np.abs(step).max() < _CLOSE * start[0]:
            break
        for halving in range(_HALVINGS):
            moved = np.maximum(point - step / 2**halving, floor)
            if (there := penalised(moved))[0] < loss:
                break
        else:
            break
        point, (loss, gradient, hessian) = moved, there
    return point


def fit_piecewise_sigmoid(
    logits: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> PiecewiseLinear:
    """Each label has a sigmoid of its own, so a histogram of the logits says enough."""
    half = _BINS_A_LOGIT * _LARGEST_LOGIT
    bins = (logits * _BINS_A_LOGIT + (half + 0.5)).clip(0, 2 * half).astype(np.intp)
    each = np.broadcast_to(weights[:, None], bins.shape)
    seen = np.bincount(bins.ravel(), each.ravel(), 2 * half + 1)
    right = np.bincount(bins[truth], each[truth], len(seen))
    centres = np.arange(-half, half + 1) / _BINS_A_LOGIT
    basis = np.array([*PiecewiseLinear.pieces(centres), np.ones(len(seen))])

    def measure(point: np.ndarray) -> Derivatives:
        z = np.einsum("k,kb", point, basis)
        p = np.exp(-np.logaddexp(0, -z))
        hessian = np.einsum("kb,lb,b", basis, basis, seen * p * (1 - p))
        loss = (seen * np.logaddexp(0, z) - right * z).sum()
        return loss, np.einsum("kb,b", basis, seen * p - right), hessian

    return PiecewiseLinear(*_minimum(measure, np.array([1.0, 1.0, 1.0, 0.0])).tolist())


def fit_piecewise_softmax(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, scale: float
) -> PiecewiseLinear:
    """For a softmax of one-vs-all scores. It starts near ln σ(z), and `scale` follows it."""
    some = slice(None, None, -(-scores.size // _MOST_SCORES))
    basis, weights = (
        np.array(PiecewiseLinear.pieces(scores[some].astype(np.float32))),
        weights[some],
    )
    own = basis[:, np.arange(len(weights)), truth[some]].astype(np.float64)

    def measure(point: np.ndarray) -> Derivatives:
        p = np.einsum("k,kic->ic", point.astype(np.float32), basis)
        top = p.max(axis=1)
        np.exp(p - top[:, None], out=p)
        totals = p.sum(axis=1)
        weighted = basis * (p / totals[:, None])
        means = weighted.sum(axis=2, dtype=np.float64)
        squares = np.einsum("kic,lic->kli", weighted, basis)
        loss = (weights * (top + np.log(totals) - np.einsum("k,ki", point, own))).sum()
        hessian = ((squares - means[:, None] * means) * weights).sum(axis=2)
        return loss, ((means - own) * weights).sum(axis=1), hessian

    low, middle, high = (_minimum(measure, scale * _LOG_SIGMOID) / scale).tolist()
    return PiecewiseLinear(low, middle, high, 0.0)


@dataclass(frozen=True)
class HeldOut:
    """The scores that trial fits gave to rows that they never saw.

    They judge those fits, calibrate the final model, and estimate how good it is.
    """

    decision: Decision  # uncalibrated
    calibrates: bool  # if not, the model keeps its plain probabilities, and is judged by those
    scores: np.ndarray  # (rows, outputs)
    labels: Labels  # their ids are columns of `scores`, or −1 for a label that has none
    sample_weight: np.ndarray
    keys: np.ndarray  # equal for copies of a text

    @classmethod
    def of(
        cls, rows: Batch, scorer: Any, decision: Decision, calibrates: bool, threads: int
    ) -> "HeldOut":
        scores = scorer.scores(rows, threads)
        return cls(decision, calibrates, scores, rows.known_labels, rows.row_weights, rows.row_keys)

    @staticmethod
    def concatenate(parts: Sequence["HeldOut"]) -> "HeldOut":
        def joined(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], Labels):
                return Labels.concatenate(values)
            return np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]

        return type(parts[0])(*(joined(field.name) for field in fields(parts[0])))

    @cached_property
    def _truth(self) -> np.ndarray:
        if self.decision.binary:
            return self.labels.ids[:, None] == 1
        truth, scored = np.zeros(self.scores.shape, bool), self.labels.ids >= 0
        truth[self.labels.rows[scored], self.labels.ids[scored]] = True
        return truth

    def _mean(self, per_row: np.ndarray) -> float:
        return float(np.average(per_row, weights=self.sample_weight))

    @cached_property
    def _on_logits(self) -> tuple[Decision, np.ndarray]:
        return self.decision.on_logits(self.scores)

    @property
    def loss(self) -> float:
        """What trials are compared by: the log loss of the probabilities that a model gives."""
        return self._loss(*self._calibration if self.calibrates else (1.0, 0.0))

    def _loss(self, scale: float, shift: float) -> float:
        link, z = self._on_logits
        z = z * scale + shift
        if link.independent:
            margins = np.where(self._truth, z, -z)
            return -self._mean(link.probabilities(margins, log=True, overwrite=True).sum(axis=1))
        return -self._mean(link.probabilities(z, log=True, overwrite=True)[self._truth])

    def _derivatives(self, scale: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """Of the mean loss, in scale and shift. Only multilabel models get a shift: it would move
        the boundary between two classes, and softmax ignores it."""
        (link, z), shifts = self._on_logits, self.decision.multilabel
        p = replace(link, scale=scale, shift=shift).probabilities(z)

        def mean(a: np.ndarray, b: np.ndarray | None = None) -> float:
            return self._mean(a.sum(axis=1) if b is None else np.einsum("ij,ij->i", a, b))

        residual = p - self._truth
        gradient = np.array([mean(residual, z), mean(residual) * shifts])
        if not link.independent:
            spread = mean(p * z, z) - self._mean(np.einsum("ij,ij->i", p, z) ** 2)
            return gradient, np.diag([spread, 1.0])
        slope = p * (1 - p)
        mixed = mean(slope, z) * shifts
        return gradient, np.array([[mean(slope * z, z), mixed], [mixed, mean(slope)]])

    @cached_property
    def _calibration(self) -> tuple[float, float]:
        """The (scale, shift) that minimises the loss: temperature or Platt scaling."""
        start = point = np.array([1.0, 0.0])
        prior = PRIOR_ROWS / len(self.scores)
        for _ in range(_NEWTON_STEPS):
            gradient, hessian = self._derivatives(*point)
            step = np.linalg.solve(hessian + prior * np.eye(2), gradient + prior * (point - start))
            # No step more than halves the scale, which keeps it positive.
            point = point - step * min(
                1, 0.5 * point[0] / max(abs(step[0]), abs(step[1]) / 4, 1e-9)
            )
            if np.abs(step).max() < 0.02 * point[0]:
                break
        return float(point[0]), float(point[1])

    def _with_slopes(self, decision: Decision) -> Decision:
        if len(self.scores) < _FEWEST_FOR_SLOPES or decision.binary or decision.softmax:
            return decision
        weights = self.sample_weight / self.sample_weight.mean()
        if decision.multilabel:
            logits = self._on_logits[1] * decision.scale + decision.shift
            return replace(decision, bend=fit_piecewise_sigmoid(logits, self._truth, weights))
        bend = fit_piecewise_softmax(self.scores, self.labels.ids, weights, decision.scale)
        return replace(decision, bend=bend)

    def calibrated(self) -> Decision:
        scale, shift = self._calibration
        decision = self._with_slopes(replace(self.decision, scale=scale, shift=shift))
        if not decision.multilabel:
            return decision
        decision = replace(decision, at_least_one=bool(self.labels.per_row.min() > 0))
        return replace(decision, threshold=self._best_threshold(decision))

    def scored(self, model: Model) -> Scored:
        return Scored.of(model, self.labels, Shortlist(model.by_class(self.scores)))

    def calibrate(self, model: Model) -> Model:
        return replace(model, decision=self.calibrated()) if self.calibrates else model

    def _best_threshold(self, decision: Decision) -> float:
        """The calibrated probability above which labels give the best micro-F1."""
        p = replace(decision, probabilistic=True).probabilities(self.scores)
        if decision.at_least_one:
            p[np.arange(len(p)), p.argmax(axis=1)] = 1
        thresholds = np.arange(50, 4, -2.5) / 100
        candidates = p > thresholds[-1]
        p, correct, relevant = p[candidates], self._truth[candidates], len(self.labels.ids)
        f1 = [(correct & (p > t)).sum() / max(relevant + (p > t).sum(), 1) for t in thresholds]
        return float(thresholds[np.argmax(f1)])
