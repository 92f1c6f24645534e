"""Fitting the curves and offsets that turn logits into true probabilities."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.model.decision import KNEE, Decision, PiecewiseLinear

PRIOR_ROWS = 2.0  # pull the calibration of a handful of rows toward none at all
_LEAST_SLOPE = 0.05
_STEPS, _HALVINGS, _CLOSE = 20, 10, 0.01
_BINS_A_LOGIT, _LARGEST_LOGIT = 20, 30
_WIDTHS = 4, 2, 1, 0.5, 0.25, 0.1  # of the middle piece of two classes' curve, in logits
_WORTH_NARROWING = 0.005  # of the loss; a steeper middle magnifies the solver's tolerance
_LOG_SIGMOID = np.array([1.0, 0.8, 0.3])  # about its slope on each piece
_MOST_SCORES = 1_000_000
_DAMPING, _LONGEST_STEP, _SETTLED = 0.7, 2.0, 0.1  # the last is a gain in summed loss

Derivatives = tuple[float, np.ndarray, np.ndarray]  # a summed loss, its gradient and its Hessian


def minimum(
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


class Histogram(NamedTuple):
    """The logits that occur, with the weight of all answers and of the right ones at each."""

    logits: np.ndarray
    seen: np.ndarray
    right: np.ndarray

    @staticmethod
    def of(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> "Histogram":
        half = _BINS_A_LOGIT * _LARGEST_LOGIT
        bins = (logits * _BINS_A_LOGIT + (half + 0.5)).clip(0, 2 * half).astype(np.intp)
        each = np.broadcast_to(weights[:, None], bins.shape)
        seen = np.bincount(bins.ravel(), each.ravel())
        right, used = np.bincount(bins[truth], each[truth], len(seen)), np.flatnonzero(seen)
        return Histogram((used - half) / _BINS_A_LOGIT, seen[used], right[used])

    def loss(self, z: np.ndarray) -> float:
        return float((self.seen * np.logaddexp(0, z) - self.right * z).sum())

    def fit(self, low: float = KNEE, high: float = 0.0) -> tuple[PiecewiseLinear, float]:
        """Fit three slopes that meet at these logits, and return the loss too. The curve takes
        logits that are moved and stretched so that those two are at `KNEE` and 0."""
        stretch = KNEE / (low - high)
        pieces = PiecewiseLinear.pieces((self.logits - high) * stretch)
        units = np.array([1 / stretch, 1, 1 / stretch, 1])  # so that the prior pulls each alike
        basis = np.array([*pieces, np.ones(len(self.seen))]) * units[:, None]

        def measure(point: np.ndarray) -> Derivatives:
            z = np.einsum("k,kb", point, basis)
            p = np.exp(-np.logaddexp(0, -z))
            hessian = np.einsum("kb,lb,b", basis, basis, self.seen * p * (1 - p))
            return self.loss(z), np.einsum("kb,b", basis, self.seen * p - self.right), hessian

        start, floor = np.array([1, 1 / stretch, 1, high]), np.array([_LEAST_SLOPE] * 3 + [-np.inf])
        point, loss = minimum(measure, start, floor)
        return PiecewiseLinear(*(point * units).tolist()), loss

    def steepest(self) -> float:
        """Return the logit at which a single step in probability fits best."""
        seen, right = self.seen.cumsum(), self.right.cumsum()
        sides = (seen, right), (seen[-1] - seen, right[-1] - right)
        fit = sum(
            x * np.log((x + 1e-9) / (total + 1e-9))
            for total, hits in sides
            for x in (hits.clip(0), (total - hits).clip(0))
        )
        return float(self.logits[np.argmax(fit)]) + 0.5 / _BINS_A_LOGIT


def with_steep_middle(decision: Decision, found: Histogram) -> tuple[Decision, float]:
    """Bend the logits of two classes, which `decision` has scaled and shifted. Labels that follow a
    sharp boundary but for some mistakes need a steep middle and flat ends. Also return the gain."""
    best, plain, middle = decision, found.loss(found.logits), found.steepest()
    least = np.inf
    for width in _WIDTHS:
        high, stretch = middle + width / 2, -KNEE / width
        bend, loss = found.fit(high - width, high)
        if loss >= least * (1 - _WORTH_NARROWING):
            break
        scale, shift = decision.scale * stretch, (decision.shift - high) * stretch
        best, least = replace(decision, scale=scale, shift=shift, bend=bend), loss
    return best, plain - least


def fit_piecewise_softmax(
    scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, scale: float, offsets: np.ndarray
) -> PiecewiseLinear:
    """Fit the calibration of one-vs-all scores, for a softmax of `scale` times its result plus
    `offsets`. It starts near ln σ(z)."""
    some = slice(None, None, -(-scores.size // _MOST_SCORES))
    basis = np.array(PiecewiseLinear.pieces(scores[some].astype(np.float32)))
    weights = weights[some]
    own = basis[:, np.arange(len(weights)), truth[some]].astype(np.float64)
    offsets = offsets.astype(np.float32)

    def measure(point: np.ndarray) -> Derivatives:
        p = np.einsum("k,kic->ic", point.astype(np.float32), basis)
        p += offsets
        top = p.max(axis=1)
        np.exp(p - top[:, None], out=p)
        totals = p.sum(axis=1)
        weighted = basis * (p / totals[:, None])
        means = weighted.sum(axis=2, dtype=np.float64)
        squares = np.einsum("kic,lic->kli", weighted, basis)
        loss = (weights * (top + np.log(totals) - np.einsum("k,ki", point, own))).sum()
        hessian = ((squares - means[:, None] * means) * weights).sum(axis=2)
        return loss, ((means - own) * weights).sum(axis=1), hessian

    slopes, _ = minimum(measure, scale * _LOG_SIGMOID, np.full(3, _LEAST_SLOPE * scale))
    low, middle, high = (slopes / scale).tolist()
    return PiecewiseLinear(low, middle, high, 0.0)


def with_flat_tail(
    decision: Decision,
    scores: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
) -> tuple[Decision, float]:
    """Do for several classes what `with_steep_middle` does for two."""
    some = slice(None, None, -(-scores.size // _MOST_SCORES))
    scores, truth, weights = scores[some], truth[some], weights[some]

    def loss(tried: Decision) -> float:
        log_p = Decision(softmax=True).probabilities(
            tried.calibrated_logits(scores) + offsets, log=True
        )
        return -float((log_p[np.arange(len(truth)), truth] * weights).sum())

    logits = decision.calibrated_logits(scores)
    logits -= logits.max(axis=1, keepdims=True)
    best, least = decision, (plain := loss(decision))
    for width in _WIDTHS:
        stretch = -KNEE / width
        far, slope, *_ = fit_piecewise_softmax(
            logits * stretch, truth, weights, 1 / stretch, offsets
        )
        if (found := loss(tried := replace(decision, tail=(width, slope, far)))) >= least:
            break
        best, least = tried, found
    return best, (plain - least) * some.step


class Shares(NamedTuple):
    """Finds the offsets with which each class is expected as often as it occurs. By Bayes's rule,
    that is all that changes when the classes' shares do."""

    truth: np.ndarray  # (rows, places)
    weights: np.ndarray
    ids: np.ndarray | None  # the class in each place; None is every class, in order
    classes: int
    link: Decision  # takes calibrated logits

    def _by_class(self, values: np.ndarray) -> np.ndarray:
        if self.ids is None:
            return np.einsum("i,ij", self.weights, values)
        weighted = (values * self.weights[:, None])[self.ids >= 0]
        return np.bincount(self.ids[self.ids >= 0], weighted, self.classes)

    def placed(self, offsets: np.ndarray) -> np.ndarray:
        return offsets if self.ids is None else offsets[self.ids]

    def surplus(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how much more of each class there is than expected, and the variance of that."""
        p = self.link.probabilities(logits)
        return self._by_class(self.truth - p), self._by_class(p * (1 - p))

    def fit(self, logits: np.ndarray, start: np.ndarray, spread: float) -> np.ndarray:
        """Take damped Newton steps for each class. The offsets' prior has the variance `spread`."""
        offsets = start
        for _ in range(_STEPS):
            surplus, variance = self.surplus(logits + self.placed(offsets))
            slope = surplus - offsets / spread
            step = _DAMPING * slope / (variance + 1 / spread)
            offsets = offsets + step.clip(-_LONGEST_STEP, _LONGEST_STEP)
            if slope @ step < _SETTLED:
                break
        return offsets
