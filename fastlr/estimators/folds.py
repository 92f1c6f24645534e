"""`cross_validate` and `audit`: what out-of-fold predictions say of an estimator and of labels."""

from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.estimators.base import Classifier
from fastlr.estimators.text_inputs import as_list
from fastlr.parts.cells import is_missing
from fastlr.spec.checks import require
from fastlr.spec.plan import Plan
from fastlr.training.folds import auditing, crossing
from fastlr.training.folds.dealing import Scheme


def _plan_of(estimator: Any) -> Plan:
    is_ours = isinstance(estimator, Classifier)
    require(is_ours, "estimator", estimator, "one of fastlr's classifiers")
    return estimator._plan()


def _scheme(folds: int, groups: Any, y: Any, ordered: bool = False) -> Scheme:
    if groups is None:
        return Scheme(folds, ordered=ordered)
    names, numbers = as_list(groups, "group"), dict[Any, int]()
    if len(names) != (rows := y.shape[0] if hasattr(y, "shape") else len(y)):
        raise InputError(f"inconsistent numbers of samples: {rows} labels and {len(names)} groups")
    ids = np.array([0 if is_missing(x) else numbers.setdefault(x, len(numbers) + 1) for x in names])
    return Scheme(folds, lambda part: ids[part.row_keys], ordered)


def cross_validate(
    estimator: Classifier,
    X: Any,
    y: Any,
    folds: int = Scheme.folds,
    *,
    groups: Any = None,
    ordered: bool = False,
    sample_weight: Any = None,
) -> dict[str, Any]:
    """The metrics of `fastlr evaluate` over all out-of-fold rows, and under "folds" those of each.

    Folds are stratified. `groups` has a value for each row, and keeps equal ones on one side;
    `ordered` tests only on rows after those trained on. `estimator` is not changed.
    """
    plan, scheme = _plan_of(estimator), _scheme(folds, groups, y, ordered)
    task = estimator._task(X, y, sample_weight, for_folds=True)
    return crossing.cross_validate(task, scheme, plan, estimator._watch())


def audit(
    estimator: Classifier,
    X: Any,
    y: Any,
    top: int = 100,
    *,
    folds: int = Scheme.folds,
    groups: Any = None,
    sample_weight: Any = None,
) -> list[dict[str, Any]]:
    """The `top` rows most likely mislabelled, worst first: for each its index as "row", its "line"
    counted from 1, its "label", the "suggested" one with its "probability", and its "text"."""
    plan, scheme = _plan_of(estimator), _scheme(folds, groups, y)
    auditing.check(top, plan)
    task = estimator._task(X, y, sample_weight, for_folds=True)
    return [
        {"row": suspect.number, "line": suspect.number + 1, **suspect.finding}
        for suspect in auditing.audit(task, scheme, top, plan, estimator._watch())
    ]
