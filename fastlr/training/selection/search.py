"""Choosing C: a warm-started walk along a grid, judged on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastlr.model.scorers.scorer import Scorer
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec.options import Options
from fastlr.training.examples import Examples
from fastlr.training.learners.learner import learner_for
from fastlr.training.progress import Progress
from fastlr.training.selection.calibration import HeldOut
from fastlr.training.selection.holdout import Fold, folds

GRID = tuple(float(f"{10 ** (k / 2):.3g}") for k in range(-8, 9))

_SHARE, _MOST_FOLDS = 0.2, 5
_ENOUGH_ROWS = 10_000  # held out, over all folds
_MOST_ROWS = 30_000  # more would not change the choice
_MOST_SCORES = 4_000_000  # calibrating holds several float64 copies of them
_WORK_FOR_FOLDS = 12_000_000  # nonzeros × blocks that more folds may cost in all
_FIRST_C = 3.0  # for rows of length 1
_WORTHWHILE = 0.005  # a smaller gain in held-out loss does not earn a larger, slower C


@dataclass(frozen=True)
class Trial:
    C: float
    loss: float
    held_out: HeldOut | None  # None if no row could be held out


def plan_folds(examples: Examples, seed: int) -> list[Fold]:
    """One split for large data, and up to five for small, where one would be too noisy."""
    summary = examples.summary
    share = min(_SHARE, min(_MOST_ROWS, _MOST_SCORES / examples.outputs) / summary.rows)
    work = max(summary.nonzeros, 1) * -(-examples.outputs // 16)
    count = min(round(_ENOUGH_ROWS / (share * summary.rows)), _WORK_FOR_FOLDS // work, _MOST_FOLDS)
    return folds(examples.data, len(examples.classes), share, max(count, 1), seed)


def _held_out_rows(batch: Batch, fold: Fold) -> Batch:
    held = fold.holds_out(batch) & (batch.row_weights > 0)
    return replace(batch.take(held), sample_weight=batch.row_weights[held])


def _score(
    batch: Batch, fold: Fold, scorer: Scorer, threads: int
) -> tuple[np.ndarray, Labels, np.ndarray]:
    held = batch.remember("held out", (fold.start, fold.share), lambda: _held_out_rows(batch, fold))
    return scorer.scores(held, threads), held.known_labels, held.row_weights


class _Path:
    """The fits of one fold."""

    def __init__(self, examples: Examples, fold: Fold, options: Options) -> None:
        self._data, self._fold = examples.data, fold
        self._learner = learner_for(fold.side(examples, held=False), options)

    def restart(self) -> None:
        self._learner = type(self._learner)(self._learner.examples)

    def scores(self, options: Options, progress: Progress) -> list[tuple]:
        scorer = self._learner.trial(options, progress)
        return list(self._data.each(_score, self._fold, scorer, self._data.threads))


def search(
    splits: Sequence[tuple[Examples, Fold]],
    options: Options,
    judge: Callable[[HeldOut], float],
    progress: Progress,
) -> Trial:
    """The best C, or the trial of `options.C` if that is a number."""
    paths = [_Path(examples, fold, options) for examples, fold in splits]
    examples = splits[0][0]

    def trial(C: float) -> Trial:
        results = [part for path in paths for part in path.scores(replace(options, C=C), progress)]
        scores, labels, s = zip(*results, strict=True)
        if not sum(map(len, scores)):
            return Trial(C, np.inf, None)
        merged = np.concatenate(scores), Labels.concatenate(labels), np.concatenate(s)
        held_out = HeldOut(*merged, examples.decision(options))
        return Trial(C, judge(held_out), held_out)

    if options.C != "auto":
        return trial(float(options.C))
    scale = examples.summary.mean_norm * examples.summary.total_weight / examples.summary.rows
    first = int(np.abs(np.log(np.array(GRID) * np.clip(scale / _FIRST_C, 0.01, 100))).argmin())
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
