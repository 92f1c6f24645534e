"""ROC and precision-recall curves, from scores that come a part at a time.

A class and a score share one 64-bit key, so one sort ranks all classes. Past a million keys, every
second one stands for two, but for each class's best, where precision is decided (the relative-error
sketch of Cormode, Karnin, Liberty, Thaler and Veselý).
"""

from typing import NamedTuple

import numpy as np

from fastlr.model.scorers.scorer import Shortlist

EXACT = 1 << 20  # keys

_FEWEST_SPARED = 256  # of each class, on each level
_SIGN = np.uint64(1 << 63)


class _Sketch:
    """A quantile sketch. A key on level h stands for 2ʰ. A class's keys rise as its scores fall."""

    def __init__(self, classes: int, shift: np.uint64) -> None:
        self._starts = np.arange(classes, dtype=np.uint64) << shift
        self._shift, self._spared = shift, max(_FEWEST_SPARED, EXACT // 4 // classes)
        self.levels: list[list[np.ndarray]] = []
        self._room: list[int] = []
        self._coin = np.random.default_rng(0)

    def add(self, keys: np.ndarray, level: int = 0) -> None:
        while len(self.levels) <= level:
            self.levels.append([])
            self._room.append(EXACT)
        if sum(map(len, self.levels[level])) > self._room[level]:
            self._halve(level)
        self.levels[level].append(keys)

    def sorted(self, level: int) -> np.ndarray:
        keys = np.concatenate([self._starts[:0], *self.levels[level]])
        keys.sort()
        self.levels[level] = [keys]
        return keys

    def _halve(self, level: int) -> None:
        keys = self.sorted(level)
        sizes = np.diff(np.searchsorted(keys, self._starts), append=len(keys))
        paired = np.maximum(sizes - self._spared, 0) // 2 * 2
        runs = np.column_stack([sizes - paired, paired]).ravel()
        leaves = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        self.levels[level] = [keys[~leaves]]
        self._room[level] = max(EXACT, 2 * int((sizes - paired).sum()))
        self.add(keys[leaves][self._coin.integers(2) :: 2].copy(), level + 1)

    def ahead_of(self, keys: np.ndarray) -> np.ndarray:
        """How many of each key's class have a higher score, and how many one at least as high."""
        counts, classes = np.zeros((2, len(keys))), (keys >> self._shift).astype(np.intp)
        for level, own in enumerate(map(self.sorted, range(len(self.levels)))):
            ends = np.array([own.searchsorted(keys, "left"), own.searchsorted(keys, "right")])
            counts += (ends - own.searchsorted(self._starts)[classes]) << level
        return counts


class Points(NamedTuple):
    """The curves' points: one for each row that has a class, by class and then by falling score."""

    classes: np.ndarray
    shares: np.ndarray  # of the mean over classes; they add up to 1
    false_alarms: np.ndarray  # the share of other rows that score higher, with half of the ties
    precision: np.ndarray
    recall: np.ndarray

    @property
    def roc_auc(self) -> float | None:
        return float(1 - (self.shares * self.false_alarms).sum()) if len(self.shares) else None

    @property
    def average_precision(self) -> float | None:
        return float((self.shares * self.precision).sum()) if len(self.shares) else None


class Curves:
    def __init__(self, classes: int) -> None:
        self._bits = np.uint64(classes.bit_length())
        self._shift = np.uint64(64) - self._bits
        self._last = (np.uint64(1) << self._shift) - np.uint64(1)
        self._own, self._others = _Sketch(classes, self._shift), _Sketch(classes, self._shift)
        self._classes, self._rows = classes, 0

    def add(self, found: Shortlist, truth: np.ndarray, unlisted: np.ndarray) -> None:
        """Add scored rows. `unlisted` are true classes outside the shortlists, which rank last."""
        keys = (0.0 - found.scores).astype(np.float64, copy=False).view(np.uint64)
        keys ^= (keys.view(np.int64) >> 63).view(np.uint64) | _SIGN  # now in the order of floats
        keys >>= self._bits
        ids = np.arange(truth.shape[1]) if found.ids is None else found.ids
        keys |= ids.astype(np.uint64) << self._shift
        last = unlisted.astype(np.uint64) << self._shift | self._last
        self._own.add(np.append(keys[truth], last))
        self._others.add(keys[~truth & (ids >= 0)])
        self._rows += len(truth)

    def merge(self, other: "Curves") -> None:
        for ours, theirs in (self._own, other._own), (self._others, other._others):
            for level in range(len(theirs.levels)):
                ours.add(theirs.sorted(level), level)
        self._rows += other._rows

    def points(self) -> Points:
        """The points of each class that some rows have and some do not."""
        levels = list(map(self._own.sorted, range(len(self._own.levels))))
        keys = np.concatenate(levels)
        weights = np.repeat(2.0 ** np.arange(len(levels)), list(map(len, levels)))
        order = keys.argsort(kind="stable")
        classes = (keys[order] >> self._shift).astype(np.intp)
        sizes = np.bincount(classes, weights[order], self._classes)
        mixed = sizes[classes] < self._rows
        keys, weights, classes = keys[order][mixed], weights[order][mixed], classes[mixed]
        own, others = sizes[classes], self._rows - sizes[classes]
        hits, (above, level_with) = self._own.ahead_of(keys)[1], self._others.ahead_of(keys)
        level_with = np.where(keys & self._last == self._last, others, level_with)
        count = np.count_nonzero((sizes > 0) & (sizes < self._rows))
        false_alarms = (above + level_with) / 2 / others
        shares = weights / own / max(count, 1)
        return Points(classes, shares, false_alarms, hits / (hits + level_with), hits / own)
