"""Scores of held-out rows: their loss, and the calibration and threshold that they suggest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastlr.model.probabilities import log_sigmoid, log_softmax
from fastlr.parts.labels import Labels

_NEWTON_STEPS = 25
_PRIOR_ROWS = 2.0  # pulls the calibration of a handful of rows toward none at all


@dataclass(frozen=True)
class HeldOut:
    scores: np.ndarray  # (rows, outputs)
    labels: Labels
    weights: np.ndarray
    multilabel: bool
    softmax: bool

    @property
    def _independent(self) -> bool:
        return self.multilabel or self.scores.shape[1] == 1

    @cached_property
    def _truth(self) -> np.ndarray:
        if self._independent and not self.multilabel:
            return self.labels.ids[:, None] == 1
        truth = np.zeros(self.scores.shape, bool)
        truth[self.labels.rows, self.labels.ids] = True
        return truth

    def _mean(self, per_row: np.ndarray) -> float:
        return float(np.average(per_row, weights=self.weights))

    @cached_property
    def _logits(self) -> np.ndarray:
        """What the calibration scales, as in `Model.log_probabilities`."""
        return self.scores if self._independent or self.softmax else log_sigmoid(self.scores)

    def log_loss(self) -> float:
        """Of the model's own probabilities."""
        return self._loss(self._logits)

    def calibrated_loss(self) -> float:
        scale, shift = self.calibration
        return self._loss(self._logits * scale + shift)

    def _loss(self, z: np.ndarray) -> float:
        if self._independent:
            return -self._mean(log_sigmoid(np.where(self._truth, z, -z)).sum(axis=1))
        return -self._mean(log_softmax(z)[self._truth])

    def _derivatives(self, scale: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """Of the mean loss, in scale and shift. Only multilabel models get a shift: it would move
        the boundary between two classes, and softmax ignores it."""
        z = self._logits
        p = np.exp((log_sigmoid if self._independent else log_softmax)(z * scale + shift))

        def mean(a: np.ndarray, b: np.ndarray | None = None) -> float:
            return self._mean(a.sum(axis=1) if b is None else np.einsum("ij,ij->i", a, b))

        residual = p - self._truth
        gradient = np.array([mean(residual, z), mean(residual) * self.multilabel])
        if not self._independent:
            spread = mean(p * z, z) - self._mean(np.einsum("ij,ij->i", p, z) ** 2)
            return gradient, np.diag([spread, 1.0])
        slope = p * (1 - p)
        mixed = mean(slope, z) * self.multilabel
        return gradient, np.array([[mean(slope * z, z), mixed], [mixed, mean(slope)]])

    @cached_property
    def calibration(self) -> tuple[float, float]:
        """The (scale, shift) that minimises the loss: temperature or Platt scaling."""
        start = point = np.array([1.0, 0.0])
        prior = _PRIOR_ROWS / len(self.scores)
        for _ in range(_NEWTON_STEPS):
            gradient, hessian = self._derivatives(*point)
            step = np.linalg.solve(hessian + prior * np.eye(2), gradient + prior * (point - start))
            point = point - step * min(
                1, 0.5 * point[0] / max(abs(step[0]), abs(step[1]) / 4, 1e-9)
            )
            if np.abs(step).max() < 0.02 * point[0]:
                break
        return float(point[0]), float(point[1])

    @property
    def always_labelled(self) -> bool:
        return bool(self.labels.per_row.min() > 0)

    def best_threshold(self) -> float:
        """The calibrated probability above which labels give the best micro-F1."""
        scale, shift = self.calibration
        p = np.exp(log_sigmoid(self.scores * scale + shift))
        if self.always_labelled:
            p[np.arange(len(p)), p.argmax(axis=1)] = 1
        thresholds = np.arange(50, 4, -2.5) / 100
        candidates = p > thresholds[-1]
        p, correct, relevant = p[candidates], self._truth[candidates], self._truth.sum()
        f1 = [(correct & (p > t)).sum() / max(relevant + (p > t).sum(), 1) for t in thresholds]
        return float(thresholds[np.argmax(f1)])
