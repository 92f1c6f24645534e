"""Comparing two models on the same rows. Pairing the rows takes out the luck that both share."""

import math

import numpy as np

from fastlr.metrics.classes import Outcomes
from fastlr.model.report import Z_95

Difference = tuple[float, list[float]]  # ours less theirs, and its 95% interval


def _of_shares(
    ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray
) -> tuple[Difference, float]:
    """Compare two masks of right answers: the interval of Agresti and Min, and the p-value of
    McNemar's exact test. Weights are counted in units of those on which the two disagree."""
    from scipy.special import betainc  # slow to import

    telling = weights[ours != theirs] if (ours != theirs).any() else weights
    weights = weights * (telling.sum() / (telling @ telling))
    wins, losses, rows = (float(weights[x].sum()) for x in (ours & ~theirs, theirs & ~ours, ...))
    middle = (wins - losses) / (rows + 2)
    reach = Z_95 * math.sqrt(wins + losses + 1 - (wins - losses) * middle) / (rows + 2)
    tail = float(betainc(max(wins, losses), min(wins, losses) + 1, 0.5)) if wins + losses else 1
    ends = [max(middle - reach, -1.0), min(middle + reach, 1.0)]
    return ((wins - losses) / rows, ends), min(2 * tail, 1.0)


def _of_means(values: list[np.ndarray], weights: list[np.ndarray]) -> Difference:
    """Compare two weighted means, by how far each row moves each (the delta method)."""
    means = [float(np.average(x, weights=own)) for x, own in zip(values, weights, strict=True)]
    ours, theirs = ((values[k] - means[k]) * weights[k] / weights[k].sum() for k in range(2))
    difference, reach = means[0] - means[1], Z_95 * float(np.linalg.norm(ours - theirs))
    return difference, [difference - reach, difference + reach]


def compared_grades(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float | list[float]]:
    """Compare the mean absolute errors of two results of `graded_rows`."""
    both = ours, theirs
    difference, ends = _of_means([np.abs(x[0] - x[1]) for x in both], [x[2] for x in both])
    return {"difference": difference, "difference_interval": ends}


def compared(ours: Outcomes, theirs: Outcomes) -> dict[str, float | list[float] | None]:
    """Return the differences in `against` of `evaluate --json`. One that does not apply is None."""
    both, weights = (ours, theirs), ours.weights
    (difference, ends), p_value = _of_shares(ours.right, theirs.right, weights)
    found: dict[str, Difference] = {}
    if not any(np.isnan(x.losses).any() for x in both):
        found["log_loss"] = _of_means([x.losses for x in both], [weights, weights])
    if all(x.flagged.any() for x in both):
        flagged = [weights * x.flagged for x in both]
        found["precision"] = _of_means([x.is_positive for x in both], flagged)
    if (wanted := ours.is_positive & theirs.is_positive).any():
        found["recall"] = _of_shares(ours.flagged[wanted], theirs.flagged[wanted], weights[wanted])[
            0
        ]
    result: dict[str, float | list[float] | None]
    result = {"difference": difference, "difference_interval": ends, "p_value": p_value}
    for name in "log_loss", "precision", "recall":
        keys = f"{name}_difference", f"{name}_difference_interval"
        result |= dict(zip(keys, found.get(name, (None, None)), strict=True))
    return result
