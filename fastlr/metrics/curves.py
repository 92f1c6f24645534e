"""ROC and precision-recall curves, from scores that come a part at a time.

A class and a score share one 64-bit key, so one sort ranks all classes. Past a million keys, every
second one stands for two, but for each class's best, where precision is decided (the relative-error
sketch of Cormode, Karnin, Liberty, Thaler and Veselý). Keys may have weights.
"""

from typing import NamedTuple

import numpy as np

from fastlr.model.scorer import Shortlist

EXACT = 1 << 20  # keys

_FEWEST_SPARED = 256  # of each class, on each level
_ROUNDING = 1e-10  # of a sum of weights
_SIGN = np.uint64(1 << 63)


class _Keys(NamedTuple):
    keys: np.ndarray
    weights: np.ndarray | None = None  # None is 1 for each, and sorts several times as fast

    @property
    def filled_weights(self) -> np.ndarray:
        return np.ones(len(self.keys)) if self.weights is None else self.weights

    @staticmethod
    def sorted(runs: list["_Keys"]) -> "_Keys":
        keys = np.concatenate([np.zeros(0, np.uint64), *(run.keys for run in runs)])
        if all(run.weights is None for run in runs):
            keys.sort()
            return _Keys(keys)
        return _Keys(keys, np.concatenate([x.filled_weights for x in runs])).take(keys.argsort())

    def take(self, places: np.ndarray) -> "_Keys":
        return _Keys(self.keys[places], None if self.weights is None else self.weights[places])

    def halved(self, coin: np.random.Generator) -> "_Keys":
        """Keep one of each two neighbours, by the odds of their weights."""
        if self.weights is None:
            return _Keys(self.keys[coin.integers(2) :: 2].copy())
        both = self.weights[::2] + self.weights[1::2]
        is_first = coin.random(len(both)) * both < self.weights[::2]
        return _Keys(np.where(is_first, self.keys[::2], self.keys[1::2]), both / 2)

    def weight_before(self, places: np.ndarray) -> np.ndarray:
        return places if self.weights is None else np.append(0, self.weights.cumsum())[places]


class _Sketch:
    """A quantile sketch. A key on level h stands for 2ʰ. A class's keys rise as its scores fall."""

    def __init__(self, classes: int, shift: np.uint64) -> None:
        self._starts = np.arange(classes, dtype=np.uint64) << shift
        self._shift, self._spared = shift, max(_FEWEST_SPARED, EXACT // 4 // classes)
        self._levels: list[list[_Keys]] = []
        self._room: list[int] = []
        self._coin = np.random.default_rng(0)

    def add(self, keys: _Keys, level: int = 0) -> None:
        while len(self._levels) <= level:
            self._levels.append([])
            self._room.append(EXACT)
        if sum(len(run.keys) for run in self._levels[level]) > self._room[level]:
            self._halve(level)
        self._levels[level].append(keys)

    def levels(self) -> list[_Keys]:
        """Return the sorted keys of each level."""
        self._levels = [[_Keys.sorted(runs)] for runs in self._levels]
        return [runs[0] for runs in self._levels]

    def _halve(self, level: int) -> None:
        own = _Keys.sorted(self._levels[level])
        sizes = np.diff(np.searchsorted(own.keys, self._starts), append=len(own.keys))
        paired = np.maximum(sizes - self._spared, 0) // 2 * 2
        runs = np.column_stack([sizes - paired, paired]).ravel()
        leaves = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        self._levels[level] = [own.take(~leaves)]
        self._room[level] = max(EXACT, 2 * int((sizes - paired).sum()))
        self.add(own.take(leaves).halved(self._coin), level + 1)

    def ahead_of(self, keys: np.ndarray) -> np.ndarray:
        """Return how many of each key's class have a higher score, and how many one at least as
        high."""
        counts, classes = np.zeros((2, len(keys))), (keys >> self._shift).astype(np.intp)
        for level, own in enumerate(self.levels()):
            ends = np.array([own.keys.searchsorted(keys), own.keys.searchsorted(keys, "right")])
            starts = own.weight_before(own.keys.searchsorted(self._starts))
            counts += (own.weight_before(ends) - starts[classes]) * 2**level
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
        self._classes, self._rows = classes, 0.0

    def add(
        self, found: Shortlist, truth: np.ndarray, unlisted: np.ndarray, weights: np.ndarray
    ) -> None:
        """Add scored rows. `unlisted` has the rows and the classes of true labels outside the
        shortlists, which rank last."""
        keys = (0.0 - found.scores).astype(np.float64, copy=False).view(np.uint64)
        keys ^= (keys.view(np.int64) >> 63).view(np.uint64) | _SIGN  # now in the order of floats
        keys >>= self._bits
        ids = np.arange(truth.shape[1]) if found.ids is None else found.ids
        keys |= ids.astype(np.uint64) << self._shift
        last = unlisted[1].astype(np.uint64) << self._shift | self._last
        is_other, own, others = ~truth & (ids >= 0), None, None
        if (weights != 1).any():
            each = np.broadcast_to(weights[:, None], keys.shape)
            own, others = np.append(each[truth], weights[unlisted[0]]), each[is_other]
        self._own.add(_Keys(np.append(keys[truth], last), own))
        self._others.add(_Keys(keys[is_other], others))
        self._rows += float(weights.sum())

    def merge(self, other: "Curves") -> None:
        for ours, theirs in (self._own, other._own), (self._others, other._others):
            for level, keys in enumerate(theirs.levels()):
                ours.add(keys, level)
        self._rows += other._rows

    def points(self) -> Points:
        """Return the points of each class that some rows have and some do not."""
        levels = enumerate(self._own.levels())
        found = _Keys.sorted([_Keys(x.keys, x.filled_weights * 2**level) for level, x in levels])
        classes = (found.keys >> self._shift).astype(np.intp)
        sizes = np.bincount(classes, found.filled_weights, self._classes)
        is_mixed = (sizes > 0) & (sizes < self._rows * (1 - _ROUNDING))
        found, classes = found.take(is_mixed[classes]), classes[is_mixed[classes]]
        keys, weights = found.keys, found.filled_weights
        own, others = sizes[classes], self._rows - sizes[classes]
        hits, (above, level_with) = self._own.ahead_of(keys)[1], self._others.ahead_of(keys)
        level_with = np.where(keys & self._last == self._last, others, level_with)
        false_alarms = (above + level_with) / 2 / others
        shares = weights / own / max(np.count_nonzero(is_mixed), 1)
        return Points(classes, shares, false_alarms, hits / (hits + level_with), hits / own)
