"""Statistical tests of a column against the labels: does it predict them, does its order matter,
and does it give them away? Each row is judged by the other rows alone."""

from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import some_of
from fastlr.parts.labels import label_text

_PRIOR_ROWS = 2, 10, 50
_SURE = 3.0  # standard errors
_FEWEST_ROWS = 30
_MOST_MISSED = 0.02  # of the rows, by a column that still gives the label away
_MOST_OF_CHANCE = 0.3  # where one class has nearly all rows, that many would be no feat
_EXPECTED_CELLS = 10  # in a class that has none, for that to be no chance
_MOST_NAMED = 3


def _numbered(groups: np.ndarray) -> np.ndarray:
    """Return small numbers in the order of the groups. Bins and labels are that already."""
    are_small = (
        groups.dtype.kind in "iu" and len(groups) and 0 <= groups.min() <= groups.max() < 4096
    )
    return groups.astype(np.intp) if are_small else np.unique(groups, return_inverse=True)[1]


def _others(groups: np.ndarray) -> np.ndarray:
    """Count, for each row, the others in its group."""
    return np.bincount(places := _numbered(groups))[places] - 1


def _is_sure(gains: np.ndarray) -> bool:
    return len(gains) > 1 and gains.mean() > _SURE * gains.std() / np.sqrt(len(gains)) + 1e-9


def _pairs(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a number for each row's group and label."""
    return np.unique(groups, return_inverse=True)[1] * (labels.max() + 1) + labels


def is_predictive(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the groups surely help to predict the labels."""
    base = (_others(labels) + 0.5) / len(labels)
    alike, total = _others(_numbered(groups) * (labels.max() + 1) + labels), _others(groups)
    return any(_is_sure(np.log((alike / base + prior) / (total + prior))) for prior in _PRIOR_ROWS)


def _by_luck(free: int, odds: float) -> float:
    """Return how far above its mean a χ² gets once in `odds` times (Laurent and Massart 2000)."""
    return float(2 * np.sqrt(free * np.log(odds)) + 2 * np.log(odds))


def tells_within(strata: list[np.ndarray], groups: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the groups surely tell the labels among the rows of each stratum, by Pearson's
    χ²."""
    total, free = 0.0, 0
    for rows in strata:
        kinds, classes = (np.unique(x[rows], return_inverse=True)[1] for x in (groups, labels))
        np.add.at(seen := np.zeros((kinds.max() + 1, classes.max() + 1)), (kinds, classes), 1)
        expected = np.outer(seen.sum(axis=1), seen.sum(axis=0)) / len(rows)
        total += ((seen - expected) ** 2 / expected).sum()
        free += kinds.max() * classes.max()
    return bool(total > free + _by_luck(free, 10_000))


def mean_differences(
    rows: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return how far each column's χ² for its means by class is above chance; and how far the
    luckiest of so many columns of noise may get."""
    means = sums.sum(axis=1) / (total := max(rows.sum(), 1))
    between = ((sums - np.outer(means, rows)) ** 2 / np.maximum(rows, 1)).sum(axis=1)
    free = max(int(np.count_nonzero(rows)) - 1, 0)
    variances = squares / total - means**2
    excess = np.divide(
        between, variances, out=np.full(len(sums), float(free)), where=variances > 1e-9
    )
    return excess - free, _by_luck(free, 10 * len(sums))


class Agreement(NamedTuple):
    """How often two rows share a label, for each number that repeats."""

    within: np.ndarray  # if they have that number
    between: np.ndarray  # if one has the next
    chance: float

    @staticmethod
    def of(numbers: np.ndarray, labels: np.ndarray) -> "Agreement":
        if not (repeats := _others(numbers) > 0).any():
            return Agreement(np.zeros(0), np.zeros(0), 1.0)
        numbers, labels = numbers[repeats], labels[repeats]
        pairs, counts = np.unique(_pairs(numbers, labels), return_counts=True)
        step = labels.max() + 1
        sizes = np.bincount(places := pairs // step, counts)
        within = np.bincount(places, counts * (counts - 1)) / (sizes * (sizes - 1))
        later = np.searchsorted(pairs, pairs + step).clip(max=len(pairs) - 1)
        shared = np.bincount(places, counts * counts[later] * (pairs[later] == pairs + step))
        between, chance = shared[:-1] / (sizes[:-1] * sizes[1:]), 1 - _chance_to_differ(labels)
        return Agreement((within[:-1] + within[1:]) / 2, between, chance)

    @property
    def is_unordered(self) -> bool:
        """Whether equal numbers surely share a label more often than neighbouring ones."""
        return _is_sure(self.within - self.between)

    @property
    def is_of_copied_amounts(self) -> bool:
        """Whether equal numbers always agree, as duplicates do, and their order tells the label."""
        return _is_sure(self.between - self.chance) and self.within.mean() > 1 - _MOST_MISSED


def _chance_to_differ(labels: np.ndarray) -> float:
    return float(1 - ((np.bincount(labels) / len(labels)) ** 2).sum())


def _missed_share(order: np.ndarray, labels: np.ndarray, is_tied: np.ndarray) -> float:
    """Return how often neighbours in `order` differ in label, as a share of how often they would by
    chance. Neighbours that are not `is_tied` count as chance."""
    chance = _chance_to_differ(labels)
    differs = labels[order][1:] != labels[order][:-1]
    return float(np.where(is_tied, differs, chance).mean() / chance) if chance else 1.0


def _only_in(marked: np.ndarray, labels: np.ndarray, least_rate: float) -> np.ndarray | None:
    """Return the classes that have marked rows, if another class surely has next to none; else
    None."""
    rows, counts = np.bincount(labels), np.bincount(labels, marked)
    rates = counts / np.maximum(rows, 1)
    has = rates > (_MOST_MISSED if rates.max() >= least_rate else 0)
    rate = counts.sum() / max(rows[has].sum(), 1)
    is_usual = rate >= least_rate or (rate >= least_rate / 5 and rows[has].sum() <= len(labels) / 2)
    is_sure = counts.sum() >= _EXPECTED_CELLS and (rows[~has] * rate >= _EXPECTED_CELLS).any()
    return np.flatnonzero(has) if is_usual and is_sure else None


def _listed(classes: np.ndarray) -> str:
    return some_of([repr(label_text(name)) for name in classes.tolist()], _MOST_NAMED)


def _decides(values: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the values alone tell the labels. Hashes must be equal; numbers need only be
    near."""
    # A file sorted by label would make neighbours of equal values agree.
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(values[order], kind="stable")]
    is_tied = (values[order][1:] == values[order][:-1]) | (values.dtype.kind == "f")
    unavoidable = 2 * (labels.max() + 1) / len(labels)  # where one class gives way to the next
    if values.dtype.kind != "f":
        unavoidable = min(unavoidable, (~is_tied).mean() * 2)
    # A row that is missed differs from both its neighbours.
    allowed = min(2 * _MOST_MISSED / (_chance_to_differ(labels) or 1), _MOST_OF_CHANCE)
    return _missed_share(order, labels, is_tied) <= allowed + min(unavoidable, 0.15)


def leak_in(filled: np.ndarray, values: Any, labels: np.ndarray, classes: np.ndarray) -> str | None:
    """Return how a column gives the label away, in words, or None. `values` are its hashes or
    numbers, if it has those."""
    if len(labels) < _FEWEST_ROWS:
        return None
    if (some := _only_in(filled, labels, 0.5)) is not None:
        return f"it is filled in only for {_listed(classes[some])}"
    if values is not None and _decides(values, labels):
        return "its value alone tells the label"
    some = _only_in(~filled, labels, 0.5)
    if some is not None and filled[np.isin(labels, some)].mean() <= _MOST_MISSED:
        return f"it is empty only for {_listed(classes[some])}"
    return None
