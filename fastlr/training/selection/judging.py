"""What the held-out rows say of the finished model: how good it is, and when it should abstain."""

import math
import warnings
from dataclasses import replace

import numpy as np

from fastlr.errors import DataWarning
from fastlr.model.metrics import Evaluation, Scored
from fastlr.model.trained import Model
from fastlr.spec.plan import Plan
from fastlr.spec.quality import Promise
from fastlr.training.selection import promise
from fastlr.training.selection.calibration import HeldOut
from fastlr.training.selection.ranking import Ranked

_LEAST_FOR_A_LABEL = 0.05


def _candidates(scored: Scored, keys: np.ndarray, multilabel: bool) -> promise.Candidates:
    assert scored.log_p is not None
    if multilabel:
        rows, places = np.nonzero(scored.log_p >= math.log(_LEAST_FOR_A_LABEL))
    else:
        rows, places = np.arange(len(keys)), scored.found.scores.argmax(axis=1)
    p, right = np.exp(scored.log_p[rows, places]), scored.truth()[0][rows, places]
    return promise.Candidates(p, right, keys[rows], _LEAST_FOR_A_LABEL * multilabel)


def _refusal(choice: promise.Choice, target: float, rows: int) -> str:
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


def _abstaining(model: Model, candidates: promise.Candidates, target: float, rows: int) -> Model:
    choice = promise.choose(candidates, target)
    if math.isinf(choice.threshold):
        warnings.warn(_refusal(choice, target, rows), DataWarning, stacklevel=2)
    decision = replace(model.decision, min_probability=choice.threshold)
    return replace(model, decision=decision).with_report(promise=Promise(target, choice.best))


def judged(model: Model, held_out: HeldOut | Ranked | None, plan: Plan) -> Model:
    """`model` has its last calibration."""
    target = plan.target_precision
    if held_out is None:
        none = promise.Candidates(np.zeros(0), np.zeros(0, bool), np.zeros(0))
        return model if target is None else _abstaining(model, none, target, 0)
    if plan.is_for_a_fold and target is None:
        return model
    scored, keys = held_out.scored(model), held_out.keys
    if target is not None:
        candidates = _candidates(scored, keys, model.decision.multilabel)
        model = _abstaining(model, candidates, target, len(keys))
    evaluation = Evaluation(model)
    evaluation.add_scored(scored)
    return model.with_report(held_out=evaluation.quality())
