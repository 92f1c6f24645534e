"""Which labels go together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastlr.kernels.tree import bisection
from fastlr.kernels.tree.bisection import Profiles
from fastlr.parts.batch import Batch
from fastlr.runtime.threads import in_threads
from fastlr.spec.arrays import offsets
from fastlr.spec.shape import Shape
from fastlr.training.examples import Examples
from fastlr.training.learners.tree.picking import Pick, Sizes, budget, bytes_of, members_of, picked

_PROFILE_ROWS = 1000  # of a label; more would not change its profile
_LONGEST_PROFILE, _SHORTEST_PROFILE = 256, 16  # features
_BYTES_A_FEATURE = 8


@dataclass(frozen=True, kw_only=True)
class _Profiling(Pick):
    longest: int
    threads: int


def _profiles(batch: Batch, group: _Profiling) -> Iterator[Profiles]:
    labels, threads = len(group.labels), group.threads
    members = members_of(batch, labels)
    work = offsets(np.diff(batch.indptr)[members.rows])[members.starts]
    starts = offsets(np.minimum(np.diff(work), group.longest))
    entries = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.float32)
    profiles = Profiles(starts, np.empty(labels, np.int64), *entries)
    room = 1 + min(batch.n_features, np.diff(work).max())

    def fill(span: tuple[int, int]) -> None:
        scratch = (
            np.zeros(batch.n_features, np.int32),
            np.empty(room, np.uint32),
            *np.empty((2, room)),
        )
        bisection.fill_profiles(*span, batch.rows, batch.row_weights, members, profiles, *scratch)

    edges = np.searchsorted(work, np.linspace(0, work[-1], threads + 1)[1:-1])
    list(in_threads(fill, itertools.pairwise([0, *edges.tolist(), labels]), threads))
    yield profiles


def _joined(parts: list[Profiles]) -> Profiles:
    if len(parts) == 1:
        return parts[0]
    starts = offsets(np.concatenate([np.diff(part.starts) for part in parts]))
    stops = starts[:-1] + np.concatenate([part.stops - part.starts[:-1] for part in parts])
    features = np.concatenate([part.features for part in parts])
    return Profiles(starts, stops, features, np.concatenate([part.values for part in parts]))


def profiles_of(examples: Examples, sizes: Sizes) -> Profiles:
    """They are made for as many labels at a time as have room for their rows."""
    data, classes, summary = examples.data, len(examples.classes), examples.summary
    shares = _PROFILE_ROWS / np.maximum(sizes.rows, _PROFILE_ROWS)
    needs = np.cumsum(bytes_of(examples, *sizes) * shares)
    room = min(budget(examples) / 3, needs[-1] / data.groups_at_once) + 1
    whole = bytes_of(examples, np.array(summary.rows), np.array(summary.nonzeros))
    if data.groups_at_once == 1 and whole <= budget(examples) / 3:
        room = np.inf
    elif needs[-1] < room:  # a pick of all labels would bring all rows
        room = needs[-1] / 2 + 1
    affordable = max(data.memory, budget(examples)) // (4 * _BYTES_A_FEATURE * classes)
    longest = int(np.clip(affordable, _SHORTEST_PROFILE, _LONGEST_PROFILE))
    groups = [
        _Profiling(labels, classes, shares[labels], longest=longest, threads=data.threads)
        for labels in np.split(np.arange(classes), np.flatnonzero(np.diff(needs // room)) + 1)
    ]
    return _joined(list(data.regrouped(picked, _profiles, groups)))


def _splits(shape: Shape) -> Iterator[np.ndarray]:
    """Rounds of (start, middle, stop), each within the clusters that the last round made."""
    for level in range(len(shape.levels) - 2):
        nodes = slice(shape.first_slots[level], shape.first_slots[level + 1] + 1)
        cuts = shape.first_children[nodes] - shape.first_slots[level + 1]
        edges = shape.edges(level + 1)
        while (wide := np.diff(cuts) > 1).any():
            first, last = cuts[:-1][wide], cuts[1:][wide]
            yield edges[np.column_stack([first, (first + last) // 2, last])]
            cuts = np.union1d(cuts, (first + last) // 2)


def cluster(
    profiles: Profiles, n_features: int, shape: Shape, seed: int, threads: int
) -> np.ndarray:
    """The label at each position."""
    order = np.arange(shape.labels, dtype=np.int32)
    shared = (
        np.empty(len(order)),
        np.empty((len(order), 2), np.float32),
        np.empty(len(order), np.int8),
    )
    rooms = [bisection.Room(np.zeros((n_features, 2), np.float32), *shared) for _ in range(threads)]

    def bisect(task: tuple[np.ndarray, bisection.Room]) -> None:
        bisection.bisect(task[0], profiles, order, task[1], seed)

    for splits in _splits(shape):
        shares = np.array_split(splits, min(threads, len(splits)))
        list(in_threads(bisect, zip(shares, rooms, strict=False), len(shares)))
    return order
