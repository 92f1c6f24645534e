"""What `update` and `calibrate` check of new rows, before a model that works is replaced."""

import math
import warnings
from collections.abc import Iterable

import numpy as np

from fastlr.errors import DataWarning
from fastlr.metrics.classes import Evaluation
from fastlr.metrics.grades import grade_quality, graded_rows
from fastlr.model.report import Quality
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch

_SURE = 2.5  # standard errors
_OF_THE_MISTAKES = 0.5  # rows with so much fewer look learnt
_OF_THE_ERROR = 0.8  # and graded rows with so much of the usual error
_RARE, _GROWN = 0.5, 2  # of an even share; times a class's share in training
_SOME_SKILL, _LOST_SKILL = 0.1, 0.2  # of the loss that guessing has; of the earlier skill
_FEWEST_FOR_SKILL = 50  # rows


def quality_on(model: Model, batches: Iterable[Batch], *, numbered: bool = False) -> Quality | None:
    evaluation = Evaluation(model)
    for batch in batches:
        evaluation.add(batch, numbered=numbered)
    return evaluation.quality() if evaluation.rows else None


def _mistakes(then: Quality, now: Quality, *, multilabel: bool) -> tuple[float, float, float]:
    """Return the share of mistakes to expect for the classes that the rows have `now`, the share
    that they have, and the standard error of the difference."""
    if multilabel:
        usual, wrong = 1 - then.precision_at_1, 1 - now.precision_at_1
        return usual, wrong, math.sqrt(usual * (1 - usual) * (1 / then.rows + 1 / now.rows))
    both = then.per_class, now.per_class
    _, *places = np.intersect1d(*(x.classes for x in both), return_indices=True)  # type: ignore[call-overload]
    counts = [
        np.array([x.right, x.support, x.rows])[:, k] for x, k in zip(both, places, strict=True)
    ]
    are_in_both = (counts[0][2] > 0) & (counts[1][2] > 0)
    (right, support, rows), (hits, weights, new_rows) = (x[:, are_in_both] for x in counts)
    shares, usual = weights / (weights.sum() or 1), 1 - right / support
    variance = shares**2 @ (usual * (1 - usual) * (1 / rows + 1 / new_rows))
    overall = float(shares @ usual)
    variance = max(variance, overall * (1 - overall) / then.rows)  # a class of one row shows none
    return overall, float(shares @ (1 - hits / weights)), math.sqrt(variance)


def learnt_before(model: Model, now: Quality | None, most_points: float = 1.0) -> str:
    """Say how rows that have this quality under `model` look like its training rows, if they do:
    by clearly fewer mistakes than it makes on new ones, or by `most_points` fewer."""
    if (then := model.report.held_out) is None or now is None:
        return ""
    usual, wrong, chance = _mistakes(then, now, multilabel=model.decision.multilabel)
    if usual - wrong <= max(_SURE * chance, min((1 - _OF_THE_MISTAKES) * usual, most_points)):
        return ""
    return (
        f"these rows look like the training rows, or near-duplicates of them: {1 - wrong:.1%} are "
        f"right, against {1 - usual:.1%} of the held-out ones"
    )


def grades_learnt_before(model: Model, batches: Iterable[Batch]) -> str:
    """Do as `learnt_before`, for a graded model and rows that are scaled for training."""
    if (then := model.report.held_out_grades) is None:
        return ""
    now = grade_quality(*np.hstack([graded_rows(model, x, scaled=True) for x in batches]))
    usual, error = then.mean_absolute_error, now.mean_absolute_error
    chance = then.root_mean_squared_error * math.sqrt(1 / then.rows + 1 / now.rows)
    if error >= min(usual - _SURE * chance, _OF_THE_ERROR * usual):
        return ""
    return (
        "these rows look like the training rows, or near-duplicates of them: their mean error is "
        f"{error:.3g}, against {usual:.3g} for the held-out ones"
    )


def warn_of_shares(model: Model, now: Quality) -> None:
    """Warn if a class that was rare in training is much commoner now, as in a review queue."""
    if (before := model.class_shares) is None:
        return
    counts, classes = now.per_class, len(before)
    shares = np.bincount(counts.classes, counts.support, classes)[:classes] / sum(counts.support)
    excess = shares - _GROWN * before - _SURE * np.sqrt(shares * (1 - shares) / now.rows)
    excess[before > _RARE / classes] = 0
    if excess[number := int(excess.argmax())] > 1 / now.rows:
        warnings.warn(
            f"{model.labels[number]!r} has {shares[number]:.1%} of these rows, and had "
            f"{before[number]:.1%} in training. The probabilities now hold for the new share; if "
            "these rows were picked, as for a review, calibrate on a random sample instead",
            DataWarning,
            stacklevel=4,
        )


def _skill(quality: Quality | None) -> float:
    """Return the share of the log loss that a model saves over knowing the classes' shares."""
    if quality is None or quality.log_loss is None or quality.rows < _FEWEST_FOR_SKILL:
        return math.nan
    shares = np.array([x for x in quality.per_class.support if x]) / sum(quality.per_class.support)
    guessing = -float(shares @ np.log(shares))
    return 1 - quality.log_loss / guessing if guessing else math.nan


def lost_skill(earlier: Model, later: Model) -> str:
    """Say that the later model is hardly better than a guess, if it is and the earlier was not."""
    then, now = earlier.report.held_out, later.report.held_out
    if then is None or now is None or later.decision.multilabel:
        return ""
    if not (_skill(then) > _SOME_SKILL and _skill(now) < _LOST_SKILL * _skill(then)):
        return ""
    return (
        f"the updated model is hardly better than a guess: its held-out accuracy is "
        f"{now.accuracy:.1%}, and was {then.accuracy:.1%}; check the labels of the new rows"
    )
