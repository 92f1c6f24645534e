"""The held-out estimate of a model's quality, and the threshold that meets its target.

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

from fastlr.calibrate.held_out import HeldOut
from fastlr.data.corpus import class_factors
from fastlr.errors import DataWarning
from fastlr.metrics.classes import Evaluation, Scored
from fastlr.metrics.evidence import Evidence, tally, typical_weight, worth_of_a_row
from fastlr.model.decision import Decision
from fastlr.model.report import Promise
from fastlr.model.trained import Model
from fastlr.parts.labels import Matcher, positive_number
from fastlr.settings.plan import Plan, Target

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
    sources: np.ndarray  # equal for those of one row, or of its duplicates
    weights: np.ndarray
    floor: float = 0.0  # the threshold that lets them all through

    def take(self, places: np.ndarray) -> "Candidates":
        p, right, sources, weights, floor = self
        return Candidates(p[places], right[places], sources[places], weights[places], floor)

    @property
    def next_wrong(self) -> float:
        """What a wrong answer is likely to weigh."""
        sums = tally(self.right, self.weights)
        return typical_weight(sums[:, 1]) or typical_weight(sums)

    def evidence(self, right: np.ndarray, next_wrong: float) -> Evidence:
        """Weigh up the first answers, of which these are `right`."""
        worth = worth_of_a_row(right, self.sources[: len(right)])
        return Evidence.of(tally(right, self.weights[: len(right)]), next_wrong, worth)


class Choice(NamedTuple):
    threshold: float  # infinite if none meets the target
    best: float  # the highest share that can be guaranteed
    best_threshold: float
    are_too_few: bool  # for the target, even if all were right


_NO_CHOICE = Choice(math.inf, 0.0, math.inf, True)


def _ranked(candidates: Candidates) -> Candidates:
    """Sort them likeliest first, and number the sources from 0."""
    ranked = candidates.take(np.argsort(-candidates.probabilities, kind="stable"))
    return ranked._replace(sources=np.unique(ranked.sources, return_inverse=True)[1])


def _tested(ranked: Candidates, target: float, first: float, last: int) -> Choice:
    """Test the thresholds that give from `first` to `last` answers. Each doubling is a start."""
    (p, right, _, _, floor), doublings = ranked, math.log2(last / first) + 1e-9
    share, next_wrong = RISK / (int(doublings) + 1), ranked.next_wrong
    chosen, best, risk = math.inf, (0.0, math.inf), 0.0
    for step in range(int(doublings * _TESTS_A_HALVING) + 1):
        is_start = step % _TESTS_A_HALVING == 0
        if not (risk := risk + (share if is_start else 0)):
            continue
        place = int(first * 2 ** (step / _TESTS_A_HALVING))
        threshold = float(p[place - 1]) if place < len(p) else floor
        answered = np.count_nonzero(p >= threshold)
        evidence = ranked.evidence(right[:answered], next_wrong)
        if is_start and (bound := evidence.at_least(share)) >= best[0]:
            best = bound, threshold
        if evidence.at_least(risk) >= target:
            chosen = threshold
        else:
            risk = 0.0
    flawless = ranked.evidence(np.ones(last, bool), next_wrong)
    return Choice(chosen, *best, flawless.at_least(share) < target)


def choose_threshold(candidates: Candidates, target: float) -> Choice:
    """Choose the threshold for the precision of all answers."""
    if not (count := len(candidates.right)):
        return _NO_CHOICE
    halvings = int(np.clip(np.log2(count / _FEWEST_AT_A_START), 0, _MOST_HALVINGS))
    return _tested(_ranked(candidates), target, count / 2**halvings, count)


def threshold_for_precision(candidates: Candidates, target: float) -> Choice:
    """Choose the threshold for one class, which may be rare. The tests start where flawless answers
    would just pass, and end where even all its rows would be too few."""
    candidates = candidates.take(candidates.probabilities > 0)
    if not (rows := int(candidates.right.sum())):
        return _NO_CHOICE
    ranked, next_wrong = _ranked(candidates), candidates.next_wrong
    ranked = ranked._replace(floor=float(ranked.probabilities[-1]))
    # The target as a share of the answers, each of which is counted once.
    tilt = next_wrong / typical_weight(tally(ranked.right, ranked.weights)[:, 0])
    counted = target * tilt / (target * tilt + 1 - target)
    last = min(int(rows / counted), len(ranked.right))
    worth = worth_of_a_row(np.ones(last, bool), ranked.sources[:last])
    for starts in range(1, _MOST_HALVINGS + 2):
        first = _SPARE * math.log(RISK / starts) / math.log(counted) / worth
        first = max(first, _FEWEST_AT_A_START)
        if last < first * 2**starts:
            break
    first = max(first, last / 2**_MOST_HALVINGS) if first <= rows else max(rows / 2, 1)
    return _tested(ranked, target, first, last)


def threshold_for_recall(candidates: Candidates, target: float) -> Choice:
    """Choose the highest threshold that finds this share of one class's rows. Recall only grows as
    the threshold falls, so the tests need not share the risk."""
    ranked = _ranked(candidates.take(candidates.right))
    p, next_wrong = ranked.probabilities, ranked.next_wrong
    if not len(thresholds := p[p > 0].tolist()):
        return _NO_CHOICE

    def bound(threshold: float) -> float:
        return ranked.evidence(p >= threshold, next_wrong).at_least(RISK)

    place = bisect.bisect_left(thresholds, target, key=bound)
    chosen = thresholds[place] if place < len(thresholds) else math.inf
    return Choice(chosen, bound(thresholds[-1]), thresholds[-1], len(thresholds) == len(p))


def _candidates(scored: Scored, keys: np.ndarray, decision: Decision, classes: int) -> Candidates:
    assert scored.log_p is not None
    if decision.positive is not None:
        log_p, is_positive = scored.of_class(decision.positive)
        return Candidates(np.exp(log_p), is_positive, keys, scored.weights)
    if decision.multilabel:
        rows, places = np.nonzero(scored.log_p >= math.log(_LEAST_FOR_A_LABEL))
    else:
        rows, places = np.arange(len(keys)), scored.found.scores.argmax(axis=1)
    p, right = np.exp(scored.log_p[rows, places]), scored.truth()[0][rows, places]
    # The best of several labels is never below an even share. A floor of 0 would answer any text.
    floor = _LEAST_FOR_A_LABEL if decision.multilabel else (1 - _ROUNDING) / classes
    return Candidates(p, right, keys[rows], scored.weights[rows], floor)


def _refusal(choice: Choice, target: Target, rows: int, label: str | None) -> str:
    cause = (
        f"{rows:,} held-out rows are too few to show it"
        if choice.are_too_few
        else f"it is out of reach on the {rows:,} held-out rows"
    )
    best, outcome = "no lower target can be met either", "gives each row its likeliest class"
    if share := math.floor(choice.best * 1000) / 1000:
        least = math.ceil(choice.best_threshold * 1e6) / 1e6
        best = f"the best target that can be met is {share:g}, from a probability of {least:g}"
        outcome = "has that threshold"
    if label is None:
        outcome = "abstains on every row, unless it is given a min_probability (--min-probability)"
    wanted = f"a {target.measure} of {target.share:g}"
    if label is not None:
        wanted += f" for {label}"
    return f"cannot guarantee {wanted}: {cause}; {best}. The model {outcome}"


def _at_earlier_threshold(candidates: Candidates, target: Target) -> float | None:
    """Return what can be guaranteed at the model's earlier threshold, unless the rows show that
    this no longer meets the target."""
    if target.earlier is None or math.isinf(target.earlier):
        return None
    ranked = _ranked(
        candidates.take(candidates.right) if target.measure == "recall" else candidates
    )
    passes = ranked.probabilities >= target.earlier
    right = passes if target.measure == "recall" else ranked.right[passes]
    if not len(right):
        return 0.0
    evidence = ranked.evidence(right, ranked.next_wrong)
    return evidence.at_least(RISK) if evidence.interval()[1] >= target.share else None


def _with_threshold(model: Model, candidates: Candidates, target: Target, rows: int) -> Model:
    number, choose = model.decision.positive, choose_threshold
    if number is not None:
        choose = threshold_for_recall if target.measure == "recall" else threshold_for_precision
    choice = choose(candidates, target.share)
    threshold: float | None = choice.threshold
    kept = _at_earlier_threshold(candidates, target) if math.isinf(choice.threshold) else None
    if kept is not None:
        threshold, choice = target.earlier, choice._replace(best=kept)
        warnings.warn(
            f"{rows:,} held-out rows do not show a {target.measure} of {target.share:g} "
            "again, so the model keeps its threshold, and can guarantee only "
            f"{math.floor(kept * 100) / 100:g}",
            DataWarning,
            stacklevel=2,
        )
    elif math.isinf(choice.threshold):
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
    setting, multilabel = plan.setting("--positive", "positive"), model.decision.multilabel
    number = positive_number(model.labels, plan.positive, setting, multilabel=multilabel)
    return replace(model, decision=replace(model.decision, positive=number))


def with_earlier_threshold(plan: Plan, model: Model) -> Plan:
    """Note the threshold that the model has for the plan's target, if it has one."""
    target, promise = plan.target, model.report.promise
    if target is None or promise is None or (promise.measure, promise.target) != target[:2]:
        return plan
    number = None if plan.positive is None else Matcher(model.labels).place(plan.positive)
    earlier = model.decision.min_probability if number == model.decision.positive else None
    return replace(plan, target=target._replace(earlier=earlier))


def without_class_weights(scored: Scored, model: Model, plan: Plan) -> Scored:
    """Undo the class weights of held-out rows. They steer the fit, but new rows have none."""
    given, totals = plan.options.class_weight, model.report.class_totals
    if given is None or totals is None:
        return scored
    factors = class_factors(given, model.classes, np.array(totals))
    return scored._replace(weights=scored.weights / factors[scored.labels.ids])


def judged(model: Model, held_out: HeldOut | None, plan: Plan) -> Model:
    """Calibrate a model on its held-out rows, and add the estimate and the threshold."""
    model = held_out.calibrate(model) if held_out and plan.is_judged else model
    return with_estimate(model, held_out, plan)


def with_estimate(model: Model, held_out: HeldOut | None, plan: Plan) -> Model:
    """Add the held-out metrics to a calibrated model, and the threshold for its target."""
    model, target = with_positive(model, plan), plan.target
    if not plan.is_judged:
        return model
    if plan.positive is not None and model.decision.positive is None:
        target = None
    if held_out is None:
        none = Candidates(np.zeros(0), np.zeros(0, bool), np.zeros(0), np.zeros(0))
        return model if target is None else _with_threshold(model, none, target, 0)
    if plan.is_for_a_fold and target is None:
        return model
    if model.is_graded:
        return model.with_report(held_out_grades=held_out.grade_quality(model))
    scored, keys = without_class_weights(held_out.scored(model), model, plan), held_out.keys
    if target is not None:
        candidates = _candidates(scored, keys, model.decision, len(model.classes))
        model = _with_threshold(model, candidates, target, len(keys))
    evaluation = Evaluation(model, keeps_rows=True)
    evaluation.add_scored(scored, np.ones(len(keys), bool))
    worth = worth_of_a_row(evaluation.outcomes().right, np.unique(keys, return_inverse=True)[1])
    return model.with_report(held_out=evaluation.quality(worth))
