"""Finding the rows of some labels, and how much memory they will take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec.arrays import Members, offsets
from fastlr.training.examples import Examples

_LEAST_BUDGET = 32 << 20  # less would save nothing beside what the process takes anyway
_BYTES_A_ROW = 40
_GOLDEN = np.uint32(0x9E3779B1)


class Sizes(NamedTuple):
    """Of the rows of each label, less those that weigh nothing."""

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
    """Bytes for the rows of one group and the work on them."""
    return max(examples.data.group_memory, _LEAST_BUDGET)


def bytes_of(examples: Examples, rows: np.ndarray, nonzeros: np.ndarray) -> np.ndarray:
    return rows * _BYTES_A_ROW + nonzeros * (4 + np.dtype(examples.dtype).itemsize)


@dataclass(frozen=True)
class Pick:
    labels: np.ndarray  # out of `classes`
    classes: int
    shares: np.ndarray | None = None  # of each one's rows to take, if not all


def picked(batch: Batch, pick: Pick) -> Batch:
    """The rows that have one of the labels, with those alone, numbered by their place in the pick.
    A pick of all labels copies no row, and so keeps those with no label too."""
    places = np.full(pick.classes, -1, np.int32)
    places[pick.labels] = np.arange(len(pick.labels))
    rows, ids = batch.known_labels.rows, places[batch.known_labels.ids]
    inside = (ids >= 0) & (batch.row_weights[rows] > 0)
    if pick.shares is not None:  # the plain keys would pick the rows that a fold holds out
        inside &= (batch.row_keys * _GOLDEN)[rows] < pick.shares[ids] * 2.0**32
    counts = np.bincount(rows[inside], minlength=len(batch)).astype(np.int32)
    batch = replace(
        batch, labels=Labels(ids[inside], range(len(pick.labels)), counts), columns=None
    )
    return batch if len(pick.labels) == pick.classes else batch.take(counts > 0)


def members_of(batch: Batch, count: int) -> Members:
    """The rows of each of the `count` labels of a picked batch."""
    labels = batch.known_labels
    pairs = np.sort(labels.ids.astype(np.int64) << 32 | labels.rows)
    return Members(offsets(np.bincount(labels.ids, minlength=count)), pairs.astype(np.uint32))
