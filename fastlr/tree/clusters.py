"""Clustering labels by their rows, and finding the rows of some labels within a memory budget."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.data.survey import uniform
from fastlr.kernels.arrays import Members, offsets
from fastlr.model.tree import TreeShape
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.runtime.threads import in_threads
from fastlr.training.examples import Examples
from fastlr.tree import clusters_kernel
from fastlr.tree.clusters_kernel import Profiles

_LEAST_BUDGET = 32 << 20  # less would save nothing beside what the process takes anyway
_BYTES_A_ROW = 40

_PROFILE_ROWS = 1000  # of a label; more would not change its profile
_LONGEST_PROFILE, _SHORTEST_PROFILE = 256, 16  # features
_BYTES_A_FEATURE = 8


class Sizes(NamedTuple):
    """The rows and nonzeros of each label. Rows of weight 0 do not count."""

    rows: np.ndarray
    nonzeros: np.ndarray


def _sizes(batch: Batch, classes: int) -> Sizes:
    labels, used = batch.known_labels, batch.row_weights > 0
    counted = used, used * np.diff(batch.indptr)
    return Sizes(
        *(np.bincount(labels.ids, x[labels.rows], classes).astype(np.int64) for x in counted)
    )


def label_sizes(examples: Examples) -> Sizes:
    return Sizes(*examples.data.total(_sizes, len(examples.classes)))


def budget(examples: Examples) -> int:
    """Return bytes for the rows of one group and the work on them."""
    return max(examples.data.group_memory, _LEAST_BUDGET)


def bytes_of(examples: Examples, rows: np.ndarray, nonzeros: np.ndarray) -> np.ndarray:
    return rows * _BYTES_A_ROW + nonzeros * (4 + np.dtype(examples.dtype).itemsize)


@dataclass(frozen=True)
class LabelSubset:
    labels: np.ndarray  # out of `classes`
    classes: int
    shares: np.ndarray | None = None  # of each one's rows to take, if not all


def rows_with_labels(batch: Batch, subset: LabelSubset) -> Batch:
    """Return the rows that have one of the labels, which are renumbered by their place in the
    subset. A subset of all labels copies no row, and so keeps those with no label too."""
    places = np.full(subset.classes, -1, np.int32)
    places[subset.labels] = np.arange(len(subset.labels))
    rows, ids = batch.known_labels.rows, places[batch.known_labels.ids]
    inside = (ids >= 0) & (batch.row_weights[rows] > 0)
    if subset.shares is not None:
        inside &= uniform(batch.row_keys)[rows] < subset.shares[ids]
    counts = np.bincount(rows[inside], minlength=len(batch)).astype(np.int32)
    batch = replace(
        batch, labels=Labels(ids[inside], range(len(subset.labels)), counts), columns=None
    )
    return batch if len(subset.labels) == subset.classes else batch.take(counts > 0)


def members_of(batch: Batch, count: int) -> Members:
    """Return the rows of each of the `count` labels, in a batch from `rows_with_labels`."""
    labels = batch.known_labels
    pairs = np.sort(labels.ids.astype(np.int64) << 32 | labels.rows)
    return Members(offsets(np.bincount(labels.ids, minlength=count)), pairs.astype(np.uint32))


@dataclass(frozen=True, kw_only=True)
class _Profiling(LabelSubset):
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
        clusters_kernel.fill_profiles(
            *span, batch.rows, batch.row_weights, members, profiles, *scratch
        )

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
    """Return each label's profile, the normalised sum of its rows: for as many at a time as fit."""
    data, classes, summary = examples.data, len(examples.classes), examples.summary
    shares = _PROFILE_ROWS / np.maximum(sizes.rows, _PROFILE_ROWS)
    needs = np.cumsum(bytes_of(examples, *sizes) * shares)
    room = min(budget(examples) / 3, needs[-1] / data.groups_at_once) + 1
    whole = bytes_of(examples, np.array(summary.rows), np.array(summary.nonzeros))
    if data.groups_at_once == 1 and whole <= budget(examples) / 3:
        room = np.inf
    elif needs[-1] < room:  # a subset of all labels would bring all rows
        room = needs[-1] / 2 + 1
    affordable = max(data.memory, budget(examples)) // (4 * _BYTES_A_FEATURE * classes)
    longest = int(np.clip(affordable, _SHORTEST_PROFILE, _LONGEST_PROFILE))
    groups = [
        _Profiling(labels, classes, shares[labels], longest=longest, threads=data.threads)
        for labels in np.split(np.arange(classes), np.flatnonzero(np.diff(needs // room)) + 1)
    ]
    return _joined(list(data.regrouped(rows_with_labels, _profiles, groups)))


def _splits(shape: TreeShape) -> Iterator[np.ndarray]:
    """Yield rounds of (start, middle, stop), each within the clusters that the last round made."""
    for level in range(len(shape.levels) - 2):
        nodes = slice(shape.first_slots[level], shape.first_slots[level + 1] + 1)
        cuts = shape.first_children[nodes] - shape.first_slots[level + 1]
        edges = shape.edges(level + 1)
        while (wide := np.diff(cuts) > 1).any():
            first, last = cuts[:-1][wide], cuts[1:][wide]
            yield edges[np.column_stack([first, (first + last) // 2, last])]
            cuts = np.union1d(cuts, (first + last) // 2)


def cluster(
    profiles: Profiles, n_features: int, shape: TreeShape, seed: int, threads: int
) -> np.ndarray:
    """Cluster the labels by balanced k-means. Return the label at each position of the tree."""
    order = np.arange(shape.labels, dtype=np.int32)
    shared = (
        np.empty(len(order)),
        np.empty((len(order), 2), np.float32),
        np.empty(len(order), np.int8),
    )
    rooms = [
        clusters_kernel.Workspace(np.zeros((n_features, 2), np.float32), *shared)
        for _ in range(threads)
    ]

    def bisect(task: tuple[np.ndarray, clusters_kernel.Workspace]) -> None:
        clusters_kernel.bisect(task[0], profiles, order, task[1], seed)

    for splits in _splits(shape):
        shares = np.array_split(splits, min(threads, len(splits)))
        list(in_threads(bisect, zip(shares, rooms, strict=False), len(shares)))
    return order
