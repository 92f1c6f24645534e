"""The held-out estimate of a model's quality, and the threshold that keeps its promise.

For a precision, that is the lowest at which answers reach the target, with 95% confidence.
Thresholds are tested from the strictest down, each by an exact binomial bound. A run of tests that
ends at its first failure risks no more than one test does (Wiens's fallback procedure). The
strictest have too few answers to pass, so the risk is split among several starts.
"""

import bisect
import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlr.errors import DataWarning
from fastlr.model.decision import Decision
from fastlr.model.metrics import Evaluation, Scored
from fastlr.model.trained import Model
from fastlr.parts.labels import Matcher
from fastlr.spec.plan import Plan, Target
from fastlr.spec.report import Promise, interval
from fastlr.training.calibration import HeldOut

RISK = 0.05

_FEWEST_AT_A_START, _MOST_HALVINGS = 50, 6  # each start has half the answers of the next
_TESTS_A_HALVING = 32
_SPARE = 1.1  # times the answers that a first start needs
_ROUNDING = 1e-12  # so that the row which sets a threshold passes it, however it is scored

_LEAST_FOR_A_LABEL = 0.05


class Candidates(NamedTuple):
    """The answers that a model could give on held-out rows."""

    probabilities: np.ndarray
    right: np.ndarray
    sources: np.ndarray  # equal for those of one row, or of its copies
    floor: float = 0.0  # the threshold that lets them all through

    def take(self, places: np.ndarray) -> "Candidates":
        p, right, sources, floor = self
        return Candidates(p[places], right[places], sources[places], floor)


class Choice(NamedTuple):
    threshold: float  # infinite if none keeps the promise
    best: float  # the highest share that can be promised
    best_threshold: float
    are_too_few: bool  # for the target, even if all were right


_NO_CHOICE = Choice(math.inf, 0.0, math.inf, True)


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


def _ranked(candidates: Candidates) -> Candidates:
    """Likeliest first, with the sources numbered from 0."""
    ranked = candidates.take(np.argsort(-candidates.probabilities, kind="stable"))
    return ranked._replace(sources=np.unique(ranked.sources, return_inverse=True)[1])


def _tested(ranked: Candidates, target: float, first: float, last: int) -> Choice:
    """Test the thresholds that give from `first` to `last` answers. Each doubling is a start."""
    (p, right, sources, floor), doublings = ranked, math.log2(last / first) + 1e-9
    share = RISK / (int(doublings) + 1)
    chosen, best, risk = math.inf, (0.0, math.inf), 0.0
    for step in range(int(doublings * _TESTS_A_HALVING) + 1):
        is_start = step % _TESTS_A_HALVING == 0
        if not (risk := risk + share * is_start):
            continue
        place = int(first * 2 ** (step / _TESTS_A_HALVING))
        threshold = float(p[place - 1]) if place < len(p) else floor
        answered = np.count_nonzero(p >= threshold)
        evidence = _evidence(right[:answered], sources[:answered])
        if is_start and (bound := lower_bound(*evidence, share)) >= best[0]:
            best = bound, threshold
        if lower_bound(*evidence, risk) >= target:
            chosen = threshold
        else:
            risk = 0.0
    flawless = _evidence(np.ones(last, bool), sources[:last])
    return Choice(chosen, *best, lower_bound(*flawless, share) < target)


def choose_threshold(candidates: Candidates, target: float) -> Choice:
    """For the precision of all answers."""
    if not (count := len(candidates.right)):
        return _NO_CHOICE
    halvings = int(np.clip(np.log2(count / _FEWEST_AT_A_START), 0, _MOST_HALVINGS))
    return _tested(_ranked(candidates), target, count / 2**halvings, count)


def threshold_for_precision(candidates: Candidates, target: float) -> Choice:
    """For one class, which may be rare: the tests start where flawless answers would just pass,
    and end where even all its rows would be too few."""
    candidates = candidates.take(candidates.probabilities > 0)
    if not (rows := int(candidates.right.sum())):
        return _NO_CHOICE
    ranked, last = _ranked(candidates), min(int(rows / target), len(candidates.right))
    ranked = ranked._replace(floor=float(ranked.probabilities[-1]))
    worth = sum(_evidence(np.ones(last, bool), ranked.sources[:last])) / last
    for starts in range(1, _MOST_HALVINGS + 2):
        first = max(_SPARE * math.log(RISK / starts) / math.log(target) / worth, _FEWEST_AT_A_START)
        if last < first * 2**starts:
            break
    first = max(first, last / 2**_MOST_HALVINGS) if first <= rows else max(rows / 2, 1)
    return _tested(ranked, target, first, last)


def threshold_for_recall(candidates: Candidates, target: float) -> Choice:
    """The highest that finds this share of one class's rows. Recall only grows as the threshold
    falls, so the tests need not share the risk."""
    p, _, sources, _ = _ranked(candidates.take(candidates.right))
    if not len(thresholds := p[p > 0].tolist()):
        return _NO_CHOICE

    def bound(threshold: float) -> float:
        return lower_bound(*_evidence(p >= threshold, sources), RISK)

    place = bisect.bisect_left(thresholds, target, key=bound)
    chosen = thresholds[place] if place < len(thresholds) else math.inf
    return Choice(chosen, bound(thresholds[-1]), thresholds[-1], len(thresholds) == len(p))


def _candidates(scored: Scored, keys: np.ndarray, decision: Decision) -> Candidates:
    assert scored.log_p is not None
    if decision.positive is not None:
        places = scored.found.places_of_class(decision.positive)
        p = np.exp(scored.log_p[np.arange(len(keys)), places]) * (places >= 0)
        return Candidates(p, scored.labels.ids == decision.positive, keys)
    if decision.multilabel:
        rows, places = np.nonzero(scored.log_p >= math.log(_LEAST_FOR_A_LABEL))
    else:
        rows, places = np.arange(len(keys)), scored.found.scores.argmax(axis=1)
    p, right = np.exp(scored.log_p[rows, places]), scored.truth()[0][rows, places]
    return Candidates(p, right, keys[rows], _LEAST_FOR_A_LABEL * decision.multilabel)


def _refusal(choice: Choice, target: Target, rows: int, label: str | None) -> str:
    cause = (
        f"{rows:,} held-out rows are too few to show it"
        if choice.are_too_few
        else f"it is out of reach on the {rows:,} held-out rows"
    )
    best, outcome = "nothing can be promised", "gives each row its likeliest class"
    if share := math.floor(choice.best * 1000) / 1000:
        least = math.ceil(choice.best_threshold * 1e6) / 1e6
        best = f"the best that can be promised is {share:g}, from a probability of {least:g}"
        outcome = "has that threshold"
    if label is None:
        outcome = "abstains on every row, unless it is given a min_probability (--min-probability)"
    wanted = f"a {target.measure} of {target.share:g}" + f" for {label}" * (label is not None)
    return f"cannot promise {wanted}: {cause}; {best}. The model {outcome}"


def _with_threshold(model: Model, candidates: Candidates, target: Target, rows: int) -> Model:
    number, choose = model.decision.positive, choose_threshold
    if number is not None:
        choose = threshold_for_recall if target.measure == "recall" else threshold_for_precision
    choice = choose(candidates, target.share)
    threshold: float | None = choice.threshold
    if math.isinf(choice.threshold):
        label = None if number is None else repr(model.labels[number])
        warnings.warn(_refusal(choice, target, rows, label), DataWarning, stacklevel=2)
        if number is not None:
            threshold = choice.best_threshold if choice.best >= 1e-3 else None
    if number is not None and threshold is not None:
        threshold *= 1 - _ROUNDING
    model = replace(model, decision=replace(model.decision, min_probability=threshold))
    return model.with_report(promise=Promise(target.share, choice.best, target.measure))


def with_positive(model: Model, plan: Plan) -> Model:
    """Note the plan's positive class. Among the first batches of a stream, it may not have come."""
    is_absent = plan.is_partial and Matcher(model.labels).place(plan.positive) < 0
    if plan.positive is None or (is_absent and not model.decision.multilabel):
        return model
    number = model.positive_number(plan.positive, plan.setting("--positive", "positive"))
    return replace(model, decision=replace(model.decision, positive=number))


def with_estimate(model: Model, held_out: HeldOut | None, plan: Plan) -> Model:
    """Add the held-out metrics to a calibrated model, and the threshold for its target."""
    model, target = with_positive(model, plan), plan.target
    if plan.positive is not None and model.decision.positive is None:
        target = None
    if held_out is None:
        none = Candidates(np.zeros(0), np.zeros(0, bool), np.zeros(0))
        return model if target is None else _with_threshold(model, none, target, 0)
    if plan.is_for_a_fold and target is None:
        return model
    scored, keys = held_out.scored(model), held_out.keys
    if target is not None:
        candidates = _candidates(scored, keys, model.decision)
        model = _with_threshold(model, candidates, target, len(keys))
    evaluation = Evaluation(model)
    evaluation.add_scored(scored)
    quality, sources = evaluation.quality(), np.unique(keys, return_inverse=True)[1]
    if sources.max() + 1 < len(keys):  # copies are right or wrong together
        right = scored.truth()[0][np.arange(len(keys)), model.given_places(scored.found)]
        ends = interval(quality.accuracy, sum(_evidence(right, sources)))
        quality = replace(quality, accuracy_interval=ends)
    return model.with_report(held_out=quality)
