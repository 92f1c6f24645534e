"""The score that a share of the rows reach, from summaries of any number of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_EXACT = 1 << 16  # distinct scores
_ERROR = 2e-4  # of a rank, each time that a summary is thinned; rows double between those times


class Ranks(NamedTuple):
    """Distinct scores from the highest down, and how many rows each stands for."""

    scores: np.ndarray
    counts: np.ndarray

    @staticmethod
    def of(scores: np.ndarray) -> "Ranks":
        values, counts = np.unique(-scores, return_counts=True)
        return Ranks(-values, counts)

    @staticmethod
    def _joined(some: Sequence["Ranks"]) -> "Ranks":
        scores, counts = map(np.concatenate, zip(*some, strict=True))
        order = np.argsort(-scores, kind="stable")
        scores, ranks = scores[order], counts[order].cumsum()
        is_last = np.append(scores[1:] != scores[:-1], True)[: len(scores)]
        scores, ranks = scores[is_last], ranks[is_last]
        if len(scores) > _EXACT:  # keep the lowest of each run whose ranks are nearly equal
            is_last = np.diff(np.log(ranks) // _ERROR, append=np.inf) > 0
            scores, ranks = scores[is_last], ranks[is_last]
        return Ranks(scores, np.diff(ranks, prepend=0))

    @staticmethod
    def merged(summaries: Iterable["Ranks"]) -> "Ranks":
        """Merge the summaries as a binary counter carries, so that errors add up only in its
        depth."""
        stack = [(Ranks.of(np.zeros(0)), 0)]
        for summary in summaries:
            stack.append((summary, int(summary.counts.sum())))
            while stack[1:] and stack[-2][1] < 2 * stack[-1][1]:
                (a, rows), (b, more) = stack.pop(), stack.pop()
                stack.append((Ranks._joined([a, b]), rows + more))
        return Ranks._joined([summary for summary, _ in stack])

    def threshold(self, share: float) -> float:
        """Return the highest score that this share of the rows reach; at least one does."""
        if not len(ranks := self.counts.cumsum()):
            return 1.0
        return float(self.scores[np.searchsorted(ranks, round(share * ranks[-1]))])
