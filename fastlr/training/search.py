"""Choosing C: a warm-started walk along a grid, judged on held-out rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.model.decision import Decision
from fastlr.model.scorers.scorer import Scorer
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec.options import Options
from fastlr.training.calibration import HeldOut
from fastlr.training.callbacks import Progress
from fastlr.training.examples import Examples
from fastlr.training.learners.learner import learner_for
from fastlr.training.learners.tree_ranking import Ranked, ranked
from fastlr.training.splits import Fold, anchors_of, folds

GRID = tuple(float(f"{10 ** (k / 2):.3g}") for k in range(-8, 9))

_SHARE, _MOST_FOLDS = 0.2, 5
_ENOUGH_ROWS = 10_000  # held out, over all folds
_MOST_ROWS = 30_000  # more would not change the choice
_MOST_SCORES = 4_000_000  # calibrating holds several float64 copies of them
_WORK_FOR_FOLDS = 12_000_000  # nonzeros × blocks that more folds may cost in all
_TREE_BLOCKS = 8  # a tree costs about as much as this many blocks of a flat model
_FIRST_C, _FIRST_TREE_C = 3.0, 30.0  # for rows of length 1
_WORTHWHILE = 0.005  # a smaller gain in held-out loss does not earn a larger, slower C


Judge = Callable[[HeldOut], float]


@dataclass(frozen=True)
class Trial:
    C: float
    loss: float
    held_out: HeldOut | Ranked | None  # None if no row could be held out
    warm_start: object = None  # see `Learner.warm_start`

    def calibrate(self, model: Model) -> Model:
        return model if self.held_out is None else self.held_out.calibrate(model)


def plan_folds(examples: Examples, options: Options) -> list[Fold]:
    """One split for large data, and up to five for small, where one would be too noisy."""
    summary = examples.summary
    if options.is_tree:  # anchors would keep rare labels from being held out, and so bias τ
        rows, blocks, anchors = float(_ENOUGH_ROWS), _TREE_BLOCKS, None
    else:
        rows = min(_MOST_ROWS, _MOST_SCORES / examples.outputs)
        blocks, anchors = -(-examples.outputs // 16), anchors_of(examples)
    share, work = min(_SHARE, rows / summary.rows), max(summary.nonzeros, 1) * blocks
    count = min(round(_ENOUGH_ROWS / (share * summary.rows)), _WORK_FOR_FOLDS // work, _MOST_FOLDS)
    return folds(share, max(count, 1), options.random_state, anchors)


def _held_out_rows(batch: Batch, fold: Fold, one_each: bool) -> Batch:
    """Where each row needs a label, those outside a sample of the classes are left out."""
    held = fold.holds_out(batch) & (batch.row_weights > 0)
    held &= batch.known_labels.per_row >= one_each
    return replace(batch.take(held), sample_weight=batch.row_weights[held])


def _scored(rows: Batch, scorer: Scorer, threads: int) -> list[tuple]:
    return [(scorer.scores(rows, threads), rows.known_labels, rows.row_weights, rows.row_keys)]


def _on_held_out(
    batch: Batch, fold: Fold, one_each: bool, measure: Callable[..., list], *arguments: Any
) -> list:
    key = fold.start, fold.share
    held = batch.remember("held out", key, lambda: _held_out_rows(batch, fold, one_each))
    return measure(held, *arguments) if len(held) else []


class _Path:
    """The fits of one fold."""

    def __init__(
        self, examples: Examples, fold: Fold, options: Options, decision: Decision | None = None
    ) -> None:
        """`decision` is that of the whole, if `examples` are a sample."""
        self.examples, self.fold = examples, fold
        self.decision = decision or examples.decision(options)
        self.learner = learner_for(fold.side(examples, held=False), options)

    def restart(self) -> None:
        self.learner = self.learner.afresh()

    def results(self, scorer: Scorer, options: Options) -> list:
        data, measure = self.examples.data, ranked if options.is_tree else _scored
        one_each = not (options.is_tree or self.decision.multilabel)
        found = data.each(_on_held_out, self.fold, one_each, measure, scorer, data.threads)
        return [result for part in found for result in part]


def _joined(results: list, decision: Decision, options: Options) -> HeldOut | Ranked | None:
    if not results or options.is_tree:
        return Ranked.joined(results) if results else None
    scores, labels, s, keys = zip(*results, strict=True)
    merged = np.concatenate(scores), Labels.concatenate(labels), np.concatenate(s)
    return HeldOut(*merged, decision, np.concatenate(keys))


def _trial(paths: Sequence[_Path], options: Options, judge: Judge, progress: Progress) -> Trial:
    results = [
        x for path in paths for x in path.results(path.learner.trial(options, progress), options)
    ]
    C, held_out = float(options.C), _joined(results, paths[0].decision, options)
    if isinstance(held_out, HeldOut):
        return Trial(C, judge(held_out), held_out, paths[0].learner.warm_start())
    return Trial(C, np.inf if held_out is None else held_out.loss, held_out)


def rehearse(
    splits: Iterable[tuple[Examples, Fold]], options: Options, progress: Progress
) -> HeldOut | Ranked | None:
    """Held-out scores on the scale of the final model's, for a threshold that must carry over.

    More rows at the same C make a model surer, by more than they make it right. So each fold's C
    makes up for the rows that it lacks.
    """
    results = []
    for examples, fold in splits:
        path = _Path(examples, fold, options)
        more = examples.summary.total_weight / path.learner.examples.summary.total_weight
        scorer = path.learner.rehearsal(replace(options, C=float(options.C) * more), progress)
        results += path.results(scorer, options)
    return _joined(results, path.decision, options)


def search(
    splits: Sequence[tuple[Examples, Fold]], options: Options, judge: Judge, progress: Progress
) -> Trial:
    """The best C, or the trial of `options.C` if that is a number. `judge` is for flat models."""
    paths = [_Path(examples, fold, options) for examples, fold in splits]
    if options.C == "auto" and (small := _sampled(paths[0], options)) is not None:
        lighter = replace(options, n_trees=1, max_weights=None)
        options = replace(options, C=_best([small], lighter, judge, progress).C)
    return (_best if options.C == "auto" else _trial)(paths, options, judge, progress)


def _sampled(path: _Path, options: Options) -> _Path | None:
    source = path.learner if options.is_tree else learner_for(path.examples, options)
    if (sample := source.sample(options)) is None:
        return None
    if options.is_tree:  # its sample has only the rows that the path trains on
        return _Path(sample, path.fold.following(_SHARE), replace(options, n_trees=1))
    return _Path(sample, replace(path.fold, anchors=anchors_of(sample)), options, path.decision)


def _best(paths: Sequence[_Path], options: Options, judge: Judge, progress: Progress) -> Trial:
    def trial(C: float) -> Trial:
        return _trial(paths, replace(options, C=C), judge, progress)

    summary = paths[0].examples.summary
    scale = summary.mean_norm * summary.total_weight / max(summary.rows, 1)
    scale /= _FIRST_TREE_C if options.is_tree else _FIRST_C
    first = int(np.abs(np.log(np.array(GRID) * np.clip(scale, 0.01, 100))).argmin())
    start = trial(GRID[first])
    if start.held_out is None:
        return start
    best, least_loss = _walk(start, GRID[first + 1 :], trial)
    if least_loss < start.loss:  # the loss falls toward larger C, so no smaller one is better
        return best
    for path in paths:
        path.restart()
    return _walk(start, GRID[first - 1 :: -1], trial)[0]


def _walk(
    best: Trial, grid: Sequence[float], trial: Callable[[float], Trial]
) -> tuple[Trial, float]:
    """The last trial with a worthwhile gain, and the least loss of any."""
    for C in grid:
        latest = trial(C)
        if not latest.loss < best.loss * (1 - _WORTHWHILE):
            return best, min(best.loss, latest.loss)
        best = latest
    return best, best.loss
