"""How sure a share of right answers is, when rows have weights or belong together.

A row of weight 10 stands for ten, but is one observation. So right and wrong answers are each
counted in units of their own typical weight, those counts give binomial bounds, and the bounds are
weighted back. That is exact if a weight depends on the class alone.
"""

from typing import NamedTuple

import numpy as np

from fastlr.model.report import interval


def tally(right: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the weights of the right and the wrong answers, and below them their squares."""
    return np.array([[x[right].sum(), x[~right].sum()] for x in (weights, weights**2)], float)


def typical_weight(sums: np.ndarray) -> float:
    """Return the mean weight, by weight, for a `tally` or for one of its columns."""
    return float(sums[1].sum() / sums[0].sum()) if sums[0].any() else 0.0


def worth_of_a_row(right: np.ndarray, sources: np.ndarray) -> float:
    """Return the inverse of Kish's design effect. Answers from one source tend to be right or wrong
    together, so they count for less. `sources` are numbered from 0."""
    count, share = len(right), float(right.mean())
    sizes, hits = np.bincount(sources), np.bincount(sources, right)
    if sizes.max() == 1:
        return 1.0
    spread = ((hits - share * sizes) ** 2).sum() + (sizes**2).sum() / count
    return 1 / max(float(spread) / (count * share * (1 - share) + 1), 1)


def lower_bound(right: float, wrong: float, risk: float) -> float:
    """Return the Clopper-Pearson lower bound on the share of right answers."""
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(right, wrong + 1, risk)) if right > 0 else 0.0


class Evidence(NamedTuple):
    """The effective numbers of right and wrong answers."""

    right: float
    wrong: float
    tilt: float = 1.0  # the weight of a wrong answer over that of a right one

    @staticmethod
    def of(sums: np.ndarray, next_wrong: float, worth: float = 1.0) -> "Evidence":
        """Count the answers of a `tally`. `next_wrong` is what one more wrong answer would
        weigh."""
        (right, wrong), (_, wrong_squares) = sums.tolist()
        next_wrong = next_wrong or typical_weight(sums) or 1.0
        of_wrong = (wrong_squares + next_wrong**2) / (wrong + next_wrong)
        of_right = typical_weight(sums[:, 0]) or of_wrong
        return Evidence(worth * right / of_right, worth * wrong / of_wrong, of_wrong / of_right)

    def _weighted(self, share: float) -> float:
        return share / (share + self.tilt * (1 - share))

    @property
    def share(self) -> float:
        return self._weighted(self.right / (self.right + self.wrong or 1))

    def at_least(self, risk: float) -> float:
        return self._weighted(lower_bound(self.right, self.wrong, risk))

    def interval(self) -> list[float]:
        """Return Wilson's 95% interval."""
        count = self.right + self.wrong
        return list(map(self._weighted, interval(self.right / count, count) if count else [0, 1]))
