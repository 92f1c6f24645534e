"""Dealing rows into folds: by class, by group or in order.

Until a fold is trained on, a row's key is its number, which finds its fold wherever the row lives.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastlr.data.dataset import P
from fastlr.data.values import raw_hashes
from fastlr.errors import InputError
from fastlr.parts import carried
from fastlr.parts.columns import Strings
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part, keys_of
from fastlr.spec.checks import is_count, is_flag, require
from fastlr.training.task import Task

NO_FOLD = -1


@dataclass(frozen=True)
class Scheme:
    folds: int = 5
    groups: Callable[[Part], np.ndarray] | None = None  # a number for each row; 0 is no group
    ordered: bool = False

    def __post_init__(self) -> None:
        require(is_count(self.folds, 2), "folds", self.folds, "a whole number of 2 or more")
        require(is_flag(self.ordered), "ordered", self.ordered, "True or False")
        if self.ordered and self.groups:
            raise InputError("folds go either by group or in order, not both")


def numbered(part: P) -> P:
    return replace(part, keys=np.arange(len(part), dtype=np.uint32) + np.uint32(part.first_row))


def groups_in(column: str, part: Part) -> np.ndarray:
    """From a carried column."""
    assert part.columns is not None
    hashes = raw_hashes(part.columns.strings(carried.key_of(column)))
    hashes[np.isin(hashes, raw_hashes(Strings.of(["", carried.packed(None)])))] = 0
    return hashes


@dataclass(frozen=True)
class Dealt:
    of_row: np.ndarray  # by a row's number, the fold that tests it
    count: int
    ordered: bool

    def trains_on(self, folds: np.ndarray, fold: int) -> np.ndarray:
        return folds < fold if self.ordered else folds != fold

    def training_rows(self, part: P, fold: int) -> P:
        rows = carried.without(part).take(self.trains_on(self.of_row[part.row_keys], fold))
        return replace(rows, keys=keys_of(rows.row_keys))

    def test_rows(self, part: P, fold: int) -> P:
        return carried.without(part).take(self.of_row[part.row_keys] == fold)

    def on_both_sides(self, numbers: np.ndarray, hashes: np.ndarray) -> int:
        """How many of these rows are tested by a model that was trained on an equal hash."""
        folds, (distinct, ids) = self.of_row[numbers], np.unique(hashes, return_inverse=True)
        first, last = np.full(len(distinct), self.count), np.full(len(distinct), NO_FOLD)
        np.minimum.at(first, ids, folds)
        np.maximum.at(last, ids, folds)
        return int(np.count_nonzero(first[ids] < (folds if self.ordered else last[ids])))


def _facts(part: Part, scheme: Scheme) -> tuple[np.ndarray, Labels, np.ndarray]:
    groups = scheme.groups(part) if scheme.groups else np.zeros(0, np.uint64)
    return part.row_keys, part.known_labels, groups


def _strata(labels: Labels, classes: int) -> np.ndarray:
    """A row with several labels goes by its rarest, which is the hardest to spread."""
    ranks = np.bincount(labels.ids, minlength=classes).argsort(kind="stable").argsort()
    strata = np.full(len(labels), classes)
    np.minimum.at(strata, labels.rows, ranks[labels.ids])
    return strata


def _by_group(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """The largest group first, each to the fold that has the fewest rows."""
    ids = np.unique(groups, return_inverse=True)[1]
    ids[groups == 0] = len(groups) + np.arange(np.count_nonzero(groups == 0))
    found, firsts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    if len(found) < count:
        raise InputError(f"{count:,} folds need as many groups, but there are {len(found):,}")
    of_group, loads = np.empty(found[-1] + 1, np.int64), [(0, fold) for fold in range(count)]
    turns = np.lexsort((firsts, -sizes))
    for group, size in zip(found[turns].tolist(), sizes[turns].tolist(), strict=True):
        rows, of_group[group] = loads[0]
        heapq.heapreplace(loads, (rows + size, loads[0][1]))
    return of_group[ids]


def _check_classes(dealt: Dealt, folds: np.ndarray, labels: Labels, task: Task) -> None:
    for fold in range(1 if dealt.ordered else dealt.count):
        seen = labels.ids[dealt.trains_on(folds, fold)]
        if seen.min() == seen.max():
            cause = "is the data sorted by label?" if dealt.ordered else "the others are too rare"
            only = task.classes.tolist()[seen[0]]
            raise InputError(f"fold {fold + 1} would train on the class {only!r} alone: {cause}")


def deal(task: Task, scheme: Scheme, seed: int) -> Dealt:
    keys, parts, groups = zip(*task.data.each(_facts, scheme), strict=True)
    numbers, labels, count = np.concatenate(keys), Labels.concatenate(parts), int(scheme.folds)
    if (rows := len(numbers)) < count + scheme.ordered:
        raise InputError(
            f"{count:,} folds need at least {count + scheme.ordered:,} rows, but there are {rows:,}"
        )
    if scheme.ordered:  # the first block is only trained on, and takes the rows that are left over
        later = rows - 1 - numbers.argsort().argsort()
        folds = np.maximum(count - 1 - later // (rows // (count + 1)), NO_FOLD)
    else:
        lots = np.random.default_rng(seed).permutation(rows)
        order = np.lexsort((lots, _strata(labels, len(task.classes))))
        by_class = scheme.groups is None
        folds = order.argsort() % count if by_class else _by_group(np.hstack(groups), order, count)
    of_row = np.full(numbers.max() + 1, NO_FOLD, np.min_scalar_type(-count))
    of_row[numbers] = folds
    dealt = Dealt(of_row, count, bool(scheme.ordered))
    if not task.multilabel:
        _check_classes(dealt, folds, labels, task)
    return dealt
