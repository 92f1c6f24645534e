"""A model for each fold, made from its training rows alone as `train` would make it."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fastlr.data.values import raw_hashes
from fastlr.errors import DataWarning
from fastlr.featurisers.namespaces import Namespaces
from fastlr.featurisers.table import Table
from fastlr.model.metrics import Evaluation
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Strings
from fastlr.parts.part import Part
from fastlr.parts.records import TEXT, Records
from fastlr.runtime.memory import give_back_freed
from fastlr.spec import fields as kinds
from fastlr.spec.plan import Plan
from fastlr.training.folds.dealing import Dealt, Scheme, deal
from fastlr.training.progress import Watch
from fastlr.training.task import Task

Result = TypeVar("Result")
Measure = Callable[[Model, Batch], Result]  # the keys of the batch are its rows' numbers


def _features(model: Model, rows: Any) -> Batch:
    if isinstance(rows, Records):
        assert model.featuriser is not None
        return model.featuriser.transform(rows)
    is_hashed = isinstance(model.featuriser, Namespaces)
    return model.featuriser.vocabulary.select(rows) if is_hashed else rows  # type: ignore[union-attr]


def _measured(part: Part, dealt: Dealt, fold: int, model: Model, measure: Measure) -> list:
    rows = dealt.test_rows(part, fold)
    return [measure(model, _features(model, rows))] if len(rows) else []


def _watching(watch: Watch, fold: int, count: int) -> Watch:
    return Watch(
        lambda stage, epoch: watch.progress(f"fold {fold + 1}/{count}, {stage}", epoch),
        watch.checkpoint and os.path.join(watch.checkpoint, f"fold-{fold + 1}"),
        watch.say if fold == 0 else lambda _: None,
    )


def each_fold(
    task: Task, dealt: Dealt, plan: Plan, watch: Watch, measure: Measure[Result]
) -> Iterator[tuple[Model, Iterator[Result]]]:
    """Each model, and what `measure` finds for each part of its test rows."""
    plan = replace(plan, is_for_a_fold=True)
    for fold in range(dealt.count):
        rows = task.data.store(dealt.training_rows, fold)
        model = task.learn(rows, plan, _watching(watch, fold, dealt.count))
        del rows
        if message := model.report.shortfall:
            warnings.warn(f"in fold {fold + 1}, {message}", stacklevel=2)
        parts = task.data.each(_measured, dealt, fold, model, measure)
        yield model, (result for results in parts for result in results)
        give_back_freed()


def text_columns(model: Model) -> list[str]:
    if isinstance(model.featuriser, Table):
        return [field.name for field in model.featuriser.of_kind(kinds.TEXT)]
    return [TEXT] if model.featuriser and not isinstance(model.featuriser, Namespaces) else []


def _text_hashes(records: Records, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows that have any text, with their numbers."""
    hashes = np.zeros(len(records), np.uint64)
    for name in names:
        own = raw_hashes(records.columns.strings(name)) ^ raw_hashes(Strings.of([""]))
        hashes = hashes * np.uint64(3) + own
    return records.row_keys[hashes != 0], hashes[hashes != 0]


def _warn_of_copies(task: Task, dealt: Dealt, names: list[str]) -> None:
    numbers, hashes = map(np.concatenate, zip(*task.data.each(_text_hashes, names), strict=True))
    if copies := dealt.on_both_sides(numbers, hashes):
        mend = "drop the duplicates" + ", or group by the text (--group-column)" * (
            not dealt.ordered
        )
        warnings.warn(
            f"{copies:,} test rows have the same text as a training row of their fold, which "
            f"flatters the metrics if new texts are no such copies; {mend}",
            DataWarning,
            stacklevel=3,
        )


def _evaluated(model: Model, rows: Batch) -> Evaluation:
    evaluation = Evaluation(model)
    evaluation.add(rows, numbered=True)
    return evaluation


def cross_validate(task: Task, scheme: Scheme, plan: Plan, watch: Watch) -> dict[str, Any]:
    dealt, total, reports = deal(task, scheme, plan.options.random_state), None, []
    for model, parts in each_fold(task, dealt, plan, watch, _evaluated):
        evaluation, total = Evaluation(model), total or Evaluation(model)
        for part in parts:
            evaluation.merge(part)
        reports.append(evaluation.report())
        total.merge(evaluation)
    assert total is not None
    if names := text_columns(total.model):
        _warn_of_copies(task, dealt, names)
    return {**total.report(), "folds": reports}
