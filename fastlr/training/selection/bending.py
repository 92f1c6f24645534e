"""Fitting a `Bend` to held-out logits. One slope cannot serve both the countless labels near 0 and
the few likely ones, which is where people read probabilities."""

from collections.abc import Callable

import numpy as np

from fastlr.model.decision import Bend

_PRIOR = 2.0  # in units of log loss: a slope that few rows inform stays about as it was
_LEAST_SLOPE = 0.05
_STEPS, _HALVINGS, _CLOSE = 20, 10, 0.01
_BINS_A_LOGIT, _LARGEST_LOGIT = 20, 30
_LOG_SIGMOID = np.array([1.0, 0.8, 0.3])  # about its slope on each piece
_MOST_SCORES = 1_000_000

Derivatives = tuple[float, np.ndarray, np.ndarray]  # the loss, its gradient and its Hessian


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


def for_labels(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> Bend:
    """Each label has a sigmoid of its own, so a histogram of the logits says enough."""
    half = _BINS_A_LOGIT * _LARGEST_LOGIT
    bins = (logits * _BINS_A_LOGIT + (half + 0.5)).clip(0, 2 * half).astype(np.intp)
    each = np.broadcast_to(weights[:, None], bins.shape)
    seen = np.bincount(bins.ravel(), each.ravel(), 2 * half + 1)
    right = np.bincount(bins[truth], each[truth], len(seen))
    centres = np.arange(-half, half + 1) / _BINS_A_LOGIT
    basis = np.array([*Bend.pieces(centres), np.ones(len(seen))])

    def measure(point: np.ndarray) -> Derivatives:
        z = np.einsum("k,kb", point, basis)
        p = np.exp(-np.logaddexp(0, -z))
        hessian = np.einsum("kb,lb,b", basis, basis, seen * p * (1 - p))
        loss = (seen * np.logaddexp(0, z) - right * z).sum()
        return loss, np.einsum("kb,b", basis, seen * p - right), hessian

    return Bend(*_minimum(measure, np.array([1.0, 1.0, 1.0, 0.0])).tolist())


def for_classes(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, scale: float) -> Bend:
    """For a softmax of one-vs-all scores. It starts near ln σ(z), and `scale` follows it."""
    some = slice(None, None, -(-scores.size // _MOST_SCORES))
    basis, weights = np.array(Bend.pieces(scores[some].astype(np.float32))), weights[some]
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
    return Bend(low, middle, high, 0.0)
