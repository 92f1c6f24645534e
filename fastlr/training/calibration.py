"""Scores of held-out rows: their loss, and the calibration and threshold that they suggest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastlr.model.decision import Decision, PiecewiseLinear
from fastlr.model.metrics import Scored
from fastlr.model.scorers.scorer import Shortlist
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels

PRIOR_ROWS = 2.0  # pull the calibration of a handful of rows toward none at all
_UNCALIBRATED = np.array([1.0, 0.0])
_LEAST_SCALE, _LEAST_SLOPE = 1e-3, 0.05
_ROW_SUMS = {1: "ij->i", 2: "ij,ij->i", 3: "ij,ij,ij->i"}
_STEPS, _HALVINGS, _CLOSE = 20, 10, 0.01
_FEWEST_FOR_SLOPES = 500  # rows
_BINS_A_LOGIT, _LARGEST_LOGIT = 20, 30
_LOG_SIGMOID = np.array([1.0, 0.8, 0.3])  # about its slope on each piece
_TIE = 0.001  # of the best F1: about one label in a thousand
_MOST_SCORES = 1_000_000

Derivatives = tuple[float, np.ndarray, np.ndarray]  # a summed loss, its gradient and its Hessian


def _minimum(
    measure: Callable[[np.ndarray], Derivatives], start: np.ndarray, floor: np.ndarray
) -> tuple[np.ndarray, float]:
    """Minimise `measure` by Newton's method, with a pull to `start` and bounded below by `floor`.

    Importing SciPy's optimisers would take longer than a small fit.
    """

    def penalised(point: np.ndarray) -> Derivatives:
        loss, gradient, hessian = measure(point)
        away, pull = point - start, PRIOR_ROWS * np.eye(len(start))
        return loss + away @ pull @ away / 2, gradient + pull @ away, hessian + pull

    point, (loss, gradient, hessian) = start, penalised(start)
    for _ in range(_STEPS):
        free, step = (point > floor) | (gradient < 0), np.zeros(len(point))
        step[free] = np.linalg.solve(hessian[free][:, free], gradient[free])
        if np.abs(step).max() < _CLOSE * np.abs(point).max():  # so short that it needs no check
            point, loss = np.maximum(point - step, floor), loss - float(gradient @ step) / 2
            break
        for halving in range(_HALVINGS):
            moved = np.maximum(point - step / 2**halving, floor)
            if (there := penalised(moved))[0] < loss:
                break
        else:
            break
        point, (loss, gradient, hessian) = moved, there
    return point, loss - PRIOR_ROWS * float(((point - start) ** 2).sum()) / 2


def fit_piecewise_sigmoid(
    logits: np.ndarray, truth: np.ndarray, weights: np.ndarray
) -> PiecewiseLinear:
    """Fit the calibration of multilabel logits. It has three slopes, since one cannot serve both
    the countless labels near 0 and the few likely ones. A histogram of the logits is enough."""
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

    start, floor = np.array([1.0, 1.0, 1.0, 0.0]), np.array([_LEAST_SLOPE] * 3 + [-np.inf])
    return PiecewiseLinear(*_minimum(measure, start, floor)[0].tolist())


def fit_piecewise_softmax(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, scale: float
) -> PiecewiseLinear:
    """Fit the calibration of one-vs-all scores, for a softmax of `scale` times its result. It
    starts near ln σ(z)."""
    some = slice(None, None, -(-scores.size // _MOST_SCORES))
    basis = np.array(PiecewiseLinear.pieces(scores[some].astype(np.float32)))
    weights = weights[some]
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

    slopes, _ = _minimum(measure, scale * _LOG_SIGMOID, np.full(3, _LEAST_SLOPE * scale))
    low, middle, high = (slopes / scale).tolist()
    return PiecewiseLinear(low, middle, high, 0.0)


class Room(NamedTuple):
    """What scoring may use."""

    threads: int
    memory: int


@dataclass(frozen=True)
class HeldOut:
    """The scores that trial fits gave to rows that they never saw.

    They judge those fits, calibrate the final model, and estimate how good it is.
    """

    most_places: ClassVar[float] = np.inf  # scores that it keeps of a row

    decision: Decision  # uncalibrated
    calibrates: bool  # if not, the model keeps its plain probabilities, and is judged by those
    scores: np.ndarray  # (rows, outputs)
    labels: Labels  # their ids are columns of `scores`, or −1 for a label that has none
    sample_weight: np.ndarray
    keys: np.ndarray  # equal for copies of a row

    @classmethod
    def of(
        cls, rows: Batch, scorer: Any, decision: Decision, calibrates: bool, room: Room
    ) -> "HeldOut":
        scores = scorer.scores(rows, room.threads)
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

    @cached_property
    def _signs(self) -> np.ndarray:
        return 2 * self._truth.view(np.int8) - 1

    @cached_property
    def _weights(self) -> np.ndarray:
        """The sample weights, scaled to a mean of 1."""
        return self.sample_weight / self.sample_weight.mean()

    @cached_property
    def _on_logits(self) -> tuple[Decision, np.ndarray]:
        return self.decision.on_logits(self.scores)

    @property
    def loss(self) -> float:
        """The mean log loss, after any calibration. Trials are compared by it."""
        if self.calibrates:
            return self._platt[1] / len(self.scores)
        return -float(np.average(self._log_likelihoods(1.0, 0.0)[1], weights=self.sample_weight))

    def _log_likelihoods(self, scale: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities of the shape (rows, outputs), and each row's log-likelihood. Under
        sigmoids, the first are those of each label's true answer."""
        link, z = self._on_logits
        z = z * scale + shift
        if link.independent:
            log_p = link.probabilities(z * self._signs, log=True, overwrite=True)
            return log_p, log_p.sum(axis=1)
        log_p = link.probabilities(z, log=True, overwrite=True)
        return log_p, log_p[self._truth]

    def _derivatives(self, point: np.ndarray) -> Derivatives:
        """The loss and its derivatives in (scale, shift). Only multilabel models get a shift: it
        would move the boundary between two classes, and softmax ignores it."""
        (link, z), shifts, weights = self._on_logits, self.decision.multilabel, self._weights
        log_p, of_rows = self._log_likelihoods(*point)
        p, loss = np.exp(log_p, out=log_p), -float(np.einsum("i,i", of_rows, weights))

        def total(*factors: np.ndarray) -> float:
            return float(np.einsum("i,i", np.einsum(_ROW_SUMS[len(factors)], *factors), weights))

        if not link.independent:
            means = np.einsum("ij,ij->i", p, z)
            slope = np.einsum("i,i", means - z[self._truth], weights)
            spread = total(p, z, z) - np.einsum("i,i,i", means, means, weights)
            return loss, np.array([slope, 0]), np.diag([spread, 1.0])
        residual, curvature = (p - 1) * self._signs, p * (1 - p)
        mixed = total(curvature, z) * shifts
        hessian = np.array([[total(curvature, z, z), mixed], [mixed, total(curvature)]])
        return loss, np.array([total(residual, z), total(residual) * shifts]), hessian

    @cached_property
    def _platt(self) -> tuple[np.ndarray, float]:
        """The (scale, shift) of temperature or Platt scaling, and its summed loss."""
        return _minimum(self._derivatives, _UNCALIBRATED, np.array([_LEAST_SCALE, -np.inf]))

    def _with_slopes(self, decision: Decision) -> Decision:
        if len(self.scores) < _FEWEST_FOR_SLOPES or decision.binary or decision.softmax:
            return decision
        weights = self._weights
        if decision.multilabel:
            logits = self._on_logits[1] * decision.scale + decision.shift
            return replace(decision, bend=fit_piecewise_sigmoid(logits, self._truth, weights))
        bend = fit_piecewise_softmax(self.scores, self.labels.ids, weights, decision.scale)
        return replace(decision, bend=bend)

    def calibrated(self) -> Decision:
        scale, shift = self._platt[0].tolist()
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
        """The calibrated probability above which labels give the best micro-F1. Of thresholds
        that tie, the highest gives the fewest wrong labels."""
        p = replace(decision, probabilistic=True).probabilities(self.scores)
        if decision.at_least_one:
            p[np.arange(len(p)), p.argmax(axis=1)] = 1
        thresholds = np.arange(50, 4, -2.5) / 100
        candidates = p > thresholds[-1]
        p, correct, relevant = p[candidates], self._truth[candidates], len(self.labels.ids)
        f1 = [(correct & (p > t)).sum() / max(relevant + (p > t).sum(), 1) for t in thresholds]
        return float(thresholds[np.argmax(np.array(f1) >= max(f1) * (1 - _TIE))])
