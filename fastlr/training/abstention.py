"""The held-out estimate of a model's quality, and the probability below which it abstains.

That threshold is the lowest at which answers reach the target precision, with 95% confidence.
Thresholds are tested from the strictest down, each by an exact binomial bound. A run of tests that
ends at its first failure risks no more than one test does (Wiens's fallback procedure). The
strictest have too few answers to pass, so the risk is split among several starts.
"""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.errors import DataWarning
from fastlr.model.metrics import Evaluation, Scored, interval
from fastlr.model.trained import Model
from fastlr.spec.plan import Plan
from fastlr.spec.report import PrecisionTarget
from fastlr.training.calibration import HeldOut

RISK = 0.05

_FEWEST_AT_A_START, _MOST_HALVINGS = 50, 6  # each start has half the answers of the next
_TESTS_A_HALVING = 32

_LEAST_FOR_A_LABEL = 0.05


class Candidates(NamedTuple):
    """The answers that a model could give on held-out rows."""

    probabilities: np.ndarray
    right: np.ndarray
    sources: np.ndarray  # equal for those of one row, or of its copies
    floor: float = 0.0  # the threshold that lets them all through


class Choice(NamedTuple):
    threshold: float  # infinite if none keeps the promise
    best: float  # the highest precision that can be promised
    best_threshold: float
    are_too_few: bool  # for the target, even if all were right


def lower_bound(right: float, wrong: float, risk: float) -> float:
    """The Clopper-Pearson lower bound on the share of right answers."""
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(right, wrong + 1, risk)) if right > 0 else 0.0


def _evidence(right: np.ndarray, sources: np.ndarray) -> tuple[float, float]:
    """The effective numbers of right and wrong answers, by Kish's design effect. Answers from one
    source tend to be right or wrong together, so they count for less."""
    count, share = len(right), float(right.mean())
    sizes, hits = np.bincount(sources), np.bincount(sources, right)
    spread = ((hits - share * sizes) ** 2).sum() + (sizes**2).sum() / count
    worth = count / max(spread / (count * share * (1 - share) + 1), 1)
    return worth * share, worth * (1 - share)


def choose_threshold(candidates: Candidates, target: float) -> Choice:
    if not (count := len(candidates.right)):
        return Choice(math.inf, 0.0, math.inf, True)
    order = np.argsort(-candidates.probabilities, kind="stable")
    p, right = candidates.probabilities[order], candidates.right[order]
    sources = np.unique(candidates.sources, return_inverse=True)[1][order]
    halvings = int(np.clip(np.log2(count / _FEWEST_AT_A_START), 0, _MOST_HALVINGS))
    share = RISK / (halvings + 1)
    chosen, best, risk = math.inf, (0.0, math.inf), 0.0
    for step in range(halvings * _TESTS_A_HALVING, -1, -1):
        is_start = step % _TESTS_A_HALVING == 0
        if not (risk := risk + share * is_start):
            continue
        place = int(count * 2 ** (-step / _TESTS_A_HALVING))
        threshold = float(p[place - 1]) if step else candidates.floor
        answered = np.count_nonzero(p >= threshold)
        evidence = _evidence(right[:answered], sources[:answered])
        if is_start and (bound := lower_bound(*evidence, share)) >= best[0]:
            best = bound, threshold
        if lower_bound(*evidence, risk) >= target:
            chosen = threshold
        else:
            risk = 0.0
    flawless = _evidence(np.ones(count, bool), sources)
    return Choice(chosen, *best, lower_bound(*flawless, share) < target)


def _candidates(scored: Scored, keys: np.ndarray, multilabel: bool) -> Candidates:
    assert scored.log_p is not None
    if multilabel:
        rows, places = np.nonzero(scored.log_p >= math.log(_LEAST_FOR_A_LABEL))
    else:
        rows, places = np.arange(len(keys)), scored.found.scores.argmax(axis=1)
    p, right = np.exp(scored.log_p[rows, places]), scored.truth()[0][rows, places]
    return Candidates(p, right, keys[rows], _LEAST_FOR_A_LABEL * multilabel)


def _refusal(choice: Choice, target: float, rows: int) -> str:
    cause = (
        f"{rows:,} held-out rows are too few to show it"
        if choice.are_too_few
        else f"it is out of reach on the {rows:,} held-out rows"
    )
    best = "nothing can be promised"
    if precision := math.floor(choice.best * 1000) / 1000:
        least = math.ceil(choice.best_threshold * 1e6) / 1e6
        best = f"the best that can be promised is {precision:g}, from a probability of {least:g}"
    return (
        f"cannot promise a precision of {target:g}: {cause}; {best}. The model abstains on every "
        "row, unless it is given a min_probability (--min-probability)"
    )


def _abstaining(model: Model, candidates: Candidates, target: float, rows: int) -> Model:
    choice = choose_threshold(candidates, target)
    if math.isinf(choice.threshold):
        warnings.warn(_refusal(choice, target, rows), DataWarning, stacklevel=2)
    decision = replace(model.decision, min_probability=choice.threshold)
    return replace(model, decision=decision).with_report(
        promise=PrecisionTarget(target, choice.best)
    )


def with_estimate(model: Model, held_out: HeldOut | None, plan: Plan) -> Model:
    """Add the held-out metrics to a calibrated model, and the threshold for its target."""
    target = plan.target_precision
    if held_out is None:
        none = Candidates(np.zeros(0), np.zeros(0, bool), np.zeros(0))
        return model if target is None else _abstaining(model, none, target, 0)
    if plan.is_for_a_fold and target is None:
        return model
    scored, keys = held_out.scored(model), held_out.keys
    if target is not None:
        candidates = _candidates(scored, keys, model.decision.multilabel)
        model = _abstaining(model, candidates, target, len(keys))
    evaluation = Evaluation(model)
    evaluation.add_scored(scored)
    quality, sources = evaluation.quality(), np.unique(keys, return_inverse=True)[1]
    if sources.max() + 1 < len(keys):  # copies are right or wrong together
        right = scored.truth()[0][np.arange(len(keys)), scored.found.scores.argmax(axis=1)]
        ends = interval(quality.accuracy, sum(_evidence(right, sources)))
        quality = replace(quality, accuracy_interval=ends)
    return model.with_report(held_out=quality)
