"""Cross-validation: a model for each fold, made from its training rows alone as `train` would.

Until a fold is trained on, a row's key is its number, which finds its fold wherever the row lives.
"""

import copy
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.groups import Groups, groups_of
from fastlr.errors import DataWarning, InputError
from fastlr.featurise.featuriser import Featuriser
from fastlr.kernels.arrays import offsets
from fastlr.metrics.classes import Evaluation
from fastlr.metrics.evidence import worth_of_a_row
from fastlr.metrics.grades import grade_quality, graded_rows
from fastlr.model.familiarity import marked
from fastlr.model.trained import Model
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.parts.part import P, Part, keys_of
from fastlr.runtime.memory import give_back_freed
from fastlr.settings.checks import is_count, is_flag, require
from fastlr.settings.plan import Plan
from fastlr.train import train
from fastlr.training.callbacks import Callbacks
from fastlr.training.splits import all_keys, grouped

NO_FOLD = -1

Result = TypeVar("Result")
Measure = Callable[[Model, Batch], Result]  # the keys of the batch are its rows' numbers


@dataclass(frozen=True)
class Scheme:
    folds: int = 5
    ordered: bool = False

    def __post_init__(self) -> None:
        require(is_count(self.folds, 2), "folds", self.folds, "a whole number of 2 or more")
        require(is_flag(self.ordered), "ordered", self.ordered, "True or False")


def _with_scrambled_keys(part: P) -> P:
    return replace(part, keys=keys_of(part.row_keys))


@dataclass(frozen=True)
class Folds:
    of_row: np.ndarray  # by a row's number, the fold that tests it
    count: int
    ordered: bool
    sources: np.ndarray  # by a row's number: equal for rows that belong together
    obstacle: str  # why no folds can be apart, if none can

    def trains_on(self, folds: np.ndarray, fold: int) -> np.ndarray:
        return folds < fold if self.ordered else folds != fold

    def is_trained_on(self, fold: int, part: Part) -> np.ndarray:
        return self.trains_on(self.of_row[part.row_keys], fold)

    def test_rows(self, part: P, fold: int) -> P:
        return passthrough.without(part).take(self.of_row[part.row_keys] == fold)

    def on_both_sides(self, numbers: np.ndarray, hashes: np.ndarray) -> int:
        """Count the test rows whose hash is also that of a training row of their fold."""
        folds, (distinct, ids) = self.of_row[numbers], np.unique(hashes, return_inverse=True)
        first, last = np.full(len(distinct), self.count), np.full(len(distinct), NO_FOLD)
        np.minimum.at(first, ids, folds)
        np.maximum.at(last, ids, folds)
        return int(np.count_nonzero(first[ids] < (folds if self.ordered else last[ids])))


def _facts(part: Part) -> tuple[np.ndarray, Labels, np.ndarray]:
    return part.row_keys, part.known_labels, groups_of(part)


def _strata(labels: Labels, classes: int) -> np.ndarray:
    """Return the class that each row is stratified by: its rarest, which is the hardest to
    spread."""
    ranks = np.bincount(labels.ids, minlength=classes).argsort(kind="stable").argsort()
    strata = np.full(len(labels), classes)
    np.minimum.at(strata, labels.rows, ranks[labels.ids])
    return strata


def _groups(given: np.ndarray, duplicates: np.ndarray, count: int) -> Groups:
    """Return the user's groups, joined by the duplicates that they share while the folds can stay
    even."""
    if len(groups := Groups.of(given)) < count:
        raise InputError(f"{count:,} folds need as many groups, but there are {len(groups):,}")
    joined = copy.deepcopy(groups)
    joined.join_equal(duplicates, max(len(duplicates) // (2 * count if given.any() else count), 1))
    return joined if len(joined) >= count else groups


def _stratified(groups: Groups, strata: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Deal out the single rows in `order`. Then each group, from the one with the largest share of
    a class, goes where it leaves the folds' shares of its classes and of all rows most even."""
    alone, folds = groups.sizes == 1, np.empty(len(order), np.int64)
    singles, members = order[alone[order]], order[~alone[order]]
    folds[singles] = np.arange(len(singles)) % count
    if not len(members):
        return folds
    totals = np.bincount(strata)
    loads = np.zeros((len(totals), count))
    np.add.at(loads, (strata[singles], folds[singles]), 1)
    _, firsts, ids = np.unique(groups.roots[members], return_index=True, return_inverse=True)
    pairs, sizes = np.unique(ids * len(totals) + strata[members], return_counts=True)
    owners, classes = np.divmod(pairs, len(totals))
    pulls, rows = sizes / totals[classes] ** 2, loads.sum(axis=0)
    spans = list(
        itertools.starmap(slice, itertools.pairwise(offsets(np.bincount(owners)).tolist()))
    )
    of_group, each = np.empty(len(firsts), np.int64), np.count_nonzero(totals) / len(order) ** 2
    for group in np.lexsort((firsts, -np.bincount(owners, pulls * sizes))).tolist():
        own, size = spans[group], sizes[spans[group]].sum()
        costs = pulls[own] @ loads[classes[own]] + each * size * rows
        fold = of_group[group] = costs.argmin() if rows.all() else rows.argmin()
        loads[classes[own], fold] += sizes[own]
        rows[fold] += size
    folds[members] = of_group[ids]
    return folds


def _check_classes(assigned: Folds, folds: np.ndarray, labels: Labels, corpus: Corpus) -> None:
    for fold in range(1 if assigned.ordered else assigned.count):
        seen = labels.ids[assigned.trains_on(folds, fold)]
        if seen.min() == seen.max():
            cause = (
                "is the data sorted by label?" if assigned.ordered else "the others are too rare"
            )
            only = corpus.classes.tolist()[seen[0]]
            raise InputError(f"fold {fold + 1} would train on the class {only!r} alone: {cause}")


def assign_folds(corpus: Corpus, featuriser: Featuriser, scheme: Scheme, seed: int) -> Folds:
    if scheme.ordered and corpus.has_groups:
        raise InputError("folds go either by group or in order, not both")
    keys, parts, groups = zip(*corpus.data.each(_facts), strict=True)
    numbers, labels, count = np.concatenate(keys), Labels.concatenate(parts), int(scheme.folds)
    if (rows := len(numbers)) < (fewest := count + 1 if scheme.ordered else count):
        raise InputError(f"{count:,} folds need at least {fewest:,} rows, but there are {rows:,}")
    found = grouped(replace(corpus, has_groups=False), featuriser.keyed, thorough=True)
    duplicates, given = all_keys(found.corpus.data), np.hstack(groups)
    together = _groups(given, duplicates, count)
    if scheme.ordered:  # the first block is only trained on, and takes the rows that are left over
        later = rows - 1 - numbers.argsort().argsort()
        folds = np.maximum(count - 1 - later // (rows // (count + 1)), NO_FOLD)
    else:
        draws, strata = (
            np.random.default_rng(seed).permutation(rows),
            _strata(labels, len(corpus.classes)),
        )
        folds = _stratified(together, strata, np.lexsort((draws, strata)), count)
    of_row = np.full(numbers.max() + 1, NO_FOLD, np.min_scalar_type(-count))
    of_row[numbers] = folds
    sources = np.zeros(len(of_row), np.int32)
    sources[numbers] = together.roots
    obstacle = "" if scheme.ordered or corpus.has_groups else found.obstacle
    assigned = Folds(of_row, count, bool(scheme.ordered), sources, obstacle)
    if not corpus.multilabel:
        _check_classes(assigned, folds, labels, corpus)
    if apart := assigned.on_both_sides(numbers, duplicates) or round(found.recurring * rows):
        warnings.warn(
            f"{apart:,} test rows have the same text or cells as a training row of their fold, or "
            "nearly; that flatters the metrics, unless new rows are such duplicates too",
            DataWarning,
            stacklevel=3,
        )
    return assigned


def _measured(part: Part, assigned: Folds, fold: int, model: Model, measure: Measure) -> list:
    rows = assigned.test_rows(part, fold)
    if not len(rows):
        return []
    return [measure(model, marked(model.featuriser.transform(rows), rows, model))]


def _for_fold(callbacks: Callbacks, fold: int, count: int) -> Callbacks:
    return Callbacks(
        lambda stage, epoch: callbacks.progress(f"fold {fold + 1}/{count}, {stage}", epoch),
        callbacks.checkpoint and os.path.join(callbacks.checkpoint, f"fold-{fold + 1}"),
        callbacks.say if fold == 0 else lambda _: None,
    )


def each_fold(
    corpus: Corpus,
    featuriser: Featuriser,
    assigned: Folds,
    plan: Plan,
    callbacks: Callbacks,
    measure: Measure[Result],
) -> Iterator[tuple[Model, Iterator[Result]]]:
    """Yield each fold's model, with the result of `measure` on each part of its test rows."""
    plan = replace(plan, is_for_a_fold=True)
    for fold in range(assigned.count):
        rows = corpus.data.view(partial(passthrough.without, but=passthrough.GROUP))
        rows = rows.where(partial(assigned.is_trained_on, fold))
        rows = rows.view(_with_scrambled_keys)
        model = train(
            replace(corpus, data=rows), featuriser, plan, _for_fold(callbacks, fold, assigned.count)
        )
        del rows
        if message := model.report.shortfall:
            warnings.warn(f"in fold {fold + 1}, {message}", stacklevel=2)
        parts = corpus.data.each(_measured, assigned, fold, model, measure)
        yield model, (result for results in parts for result in results)
        give_back_freed()


def _class_totals(part: Part, classes: int) -> tuple[np.ndarray]:
    return (part.class_totals(classes),)


def _evaluated(totals: list[float], model: Model, rows: Batch) -> tuple[Evaluation, np.ndarray]:
    """Evaluate some rows, and return the numbers of the right ones too. With the `totals` of all
    rows, every fold reports on the same class."""
    rows = rows.without_zero_weights()
    evaluation = Evaluation(model.with_report(class_totals=totals), keeps_rows=True)
    evaluation.add(rows, numbered=True)
    return evaluation, rows.row_keys[evaluation.outcomes().right]


def cross_validate(
    corpus: Corpus, featuriser: Featuriser, scheme: Scheme, plan: Plan, callbacks: Callbacks
) -> dict[str, object]:
    assigned = assign_folds(corpus, featuriser, scheme, plan.options.random_state)
    if assigned.obstacle:
        raise InputError(f"{assigned.obstacle}, so no fold can be kept apart from the others")
    if corpus.grade_range is not None:
        graded = partial(graded_rows, scaled=True)
        each = each_fold(corpus, featuriser, assigned, plan, callbacks, graded)
        rows = [np.hstack(list(parts)) for _, parts in each]
        folds = [vars(grade_quality(*own)) for own in rows]
        return {**vars(grade_quality(*np.hstack(rows))), "folds": folds}
    totals = corpus.data.total(_class_totals, len(corpus.classes))[0].tolist()
    is_right, total, reports = np.zeros(len(assigned.of_row), bool), None, list[dict[str, Any]]()
    measure = partial(_evaluated, totals)
    for model, parts in each_fold(corpus, featuriser, assigned, plan, callbacks, measure):
        evaluation = Evaluation(model.with_report(class_totals=totals))
        for part, right in parts:
            evaluation.merge(part)
            is_right[right] = True
        own = assigned.of_row == len(reports)
        reports.append(evaluation.report(worth_of_a_row(is_right[own], assigned.sources[own])))
        (total := total or Evaluation(evaluation.model)).merge(evaluation)
    assert total is not None
    tested = assigned.of_row != NO_FOLD
    worth = worth_of_a_row(is_right[tested], assigned.sources[tested])
    return {**total.report(worth), "folds": reports}
