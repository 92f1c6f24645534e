"""What a column's values say of the labels. Each row is judged by the other rows alone."""

import numpy as np

_PRIOR_ROWS = 2, 10, 50
_SURE = 3.0  # standard errors


def _others(groups: np.ndarray) -> np.ndarray:
    """For each row, how many others are in its group."""
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return sizes[places] - 1


def _is_sure(gains: np.ndarray) -> bool:
    return len(gains) > 1 and gains.mean() > _SURE * gains.std() / np.sqrt(len(gains)) + 1e-9


def _pairs(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A number for each row's group and label."""
    return np.unique(groups, return_inverse=True)[1] * (labels.max() + 1) + labels


def tells_of(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the groups surely help to predict the labels."""
    base = (_others(labels) + 0.5) / len(labels)
    alike, total = _others(_pairs(groups, labels)), _others(groups)
    return any(_is_sure(np.log((alike / base + prior) / (total + prior))) for prior in _PRIOR_ROWS)


def is_unordered(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Whether two rows with one number surely share a label more often than two with neighbouring
    numbers do."""
    repeats = _others(numbers) > 0
    if not repeats.any():
        return False
    numbers, labels = numbers[repeats], labels[repeats]
    pairs, counts = np.unique(_pairs(numbers, labels), return_counts=True)
    step = labels.max() + 1
    sizes = np.bincount(places := pairs // step, counts)
    within = np.bincount(places, counts * (counts - 1)) / (sizes * (sizes - 1))
    following = np.searchsorted(pairs, pairs + step).clip(max=len(pairs) - 1)
    shared = np.bincount(places, counts * counts[following] * (pairs[following] == pairs + step))
    return _is_sure((within[:-1] + within[1:]) / 2 - shared[:-1] / (sizes[:-1] * sizes[1:]))


def missed_share(order: np.ndarray, labels: np.ndarray, is_tied: np.ndarray) -> float:
    """How often a row's label is not that of the next in `order`, against how often chance has it
    so. A row that is not tied to the next is left to chance."""
    chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    differs = labels[order][1:] != labels[order][:-1]
    return float(np.where(is_tied, differs, chance).mean() / chance) if chance else 1.0
