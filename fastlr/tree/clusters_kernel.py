"""Balanced spherical 2-means on the profiles of labels (Prabhu et al. 2018).

A label's profile is the sum of its rows, at length 1.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlr.kernels.arrays import Members, Rows
from fastlr.kernels.ordering import draw, largest_first, shuffle
from fastlr.runtime.jit import helper, kernel

_MOST_ROUNDS = 10
_ONE_STAYS_IN = 6
_SETTLED = 0.02  # a round that moves no more than this share of the labels is the last


class Profiles(NamedTuple):
    starts: np.ndarray  # (labels + 1,): the room of each
    stops: np.ndarray  # (labels,): how far that is filled
    features: np.ndarray
    values: np.ndarray


@kernel
def fill_profiles(
    first: int,
    last: int,
    rows: Rows,
    sample_weight: np.ndarray,
    members: Members,
    out: Profiles,
    places: np.ndarray,
    features: np.ndarray,
    sizes: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill the profiles of labels `first` to `last`, each cut to the largest entries that fit.
    `places` is zeros, before and after."""
    for label in range(first, last):
        count = 0
        for i in members.rows[members.starts[label] : members.starts[label + 1]]:
            for k in range(np.uint64(rows.indptr[i]), np.uint64(rows.indptr[i + 1])):
                j = rows.indices[k]
                place = places[j]
                features[count], sums[count] = j, 0.0
                count += place == 0  # no branch to mispredict
                places[j] = place = place if place else count
                sums[np.uint64(place - 1)] += sample_weight[i] * rows.values[k]
        square = 0.0
        for k in range(count):
            sizes[k] = abs(sums[k])
            square += sums[k] ** 2
        start = out.starts[label]
        kept = min(count, out.starts[label + 1] - start) if 0 < square < np.inf else 0
        largest_first(sizes[:count], features[:count], kept)
        for k in range(kept):
            out.features[start + k] = features[k]
            out.values[start + k] = sums[places[features[k]] - 1] / math.sqrt(square)
        out.stops[label] = start + kept
        for k in range(count):
            places[features[k]] = 0


class Workspace(NamedTuple):
    centres: np.ndarray  # (features, 2): the sum of each side's profiles; zeros between splits
    leanings: np.ndarray  # (labels,), by position; tasks share it, as they do the next two
    pulls: np.ndarray  # (labels, 2), by label: the profile times each centre
    sides: np.ndarray  # (labels,), by label


@helper
def _entries(profiles: Profiles, label: int) -> range:
    return range(np.uint64(profiles.starts[label]), np.uint64(profiles.stops[label]))


@helper
def _move(profiles: Profiles, label: int, centres: np.ndarray, left: float, right: float) -> None:
    for k in _entries(profiles, label):
        centres[profiles.features[k], 0] += np.float32(left) * profiles.values[k]
        centres[profiles.features[k], 1] += np.float32(right) * profiles.values[k]


@helper
def _lean(
    profiles: Profiles, labels: np.ndarray, room: Workspace, leanings: np.ndarray, seed: np.uint64
) -> np.uint64:
    """How much nearer each label is to the left centre than to the right. Its own part in its
    centre does not count: with sparse profiles that would hold it wherever it started. It counts
    for a random few, or twins on opposite sides would swap for ever. Return the next seed."""
    left_square = right_square = 1e-20
    for label in labels:
        left = right = own = np.float32(0)
        for k in _entries(profiles, label):
            j, x = profiles.features[k], profiles.values[k]
            left += room.centres[j, 0] * x
            right += room.centres[j, 1] * x
            own += x * x
        side = room.sides[label]
        left_square += 0 if side else abs(left)
        right_square += abs(right) if side else 0
        room.pulls[label, 0], room.pulls[label, 1] = left, right
        seed, lot = draw(seed, _ONE_STAYS_IN)
        room.pulls[label, side] -= own * (lot > 0)
    left_scale, right_scale = 1 / math.sqrt(left_square), 1 / math.sqrt(right_square)
    for k, label in enumerate(labels):
        leanings[k] = room.pulls[label, 0] * left_scale - room.pulls[label, 1] * right_scale
    return seed


@kernel
def bisect(
    splits: np.ndarray, profiles: Profiles, order: np.ndarray, room: Workspace, seed: int
) -> None:
    """For each (start, middle, stop), arrange `order[start:stop]` into two clusters that meet at
    `middle`."""
    for split in range(len(splits)):
        start, middle, stop = splits[split, 0], splits[split, 1], splits[split, 2]
        labels, leanings, count = order[start:stop], room.leanings[start:stop], middle - start
        state = shuffle(labels, np.uint64(seed + middle))
        for k, label in enumerate(labels):
            room.sides[label] = side = k >= count
            _move(profiles, label, room.centres, 1 - side, side)
        for _ in range(_MOST_ROUNDS):
            state = _lean(profiles, labels, room, leanings, state)
            largest_first(leanings, labels, count)
            moved = 0
            for k, label in enumerate(labels):
                change = np.int64(k >= count) - room.sides[label]
                if change:
                    room.sides[label] += change
                    _move(profiles, label, room.centres, -change, change)
                    moved += 1
            if moved <= _SETTLED * len(labels):
                break
        for label in labels:
            for k in _entries(profiles, label):
                room.centres[profiles.features[k], 0] = room.centres[profiles.features[k], 1] = 0
