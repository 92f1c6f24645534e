"""From what users pass to an estimator to matrices, labels and weights."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_array, column_or_1d

from fastlr.data.classes import check_class_count, sort_classes
from fastlr.data.validation import validated
from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.spec import limits


class Target(NamedTuple):
    labels: Labels
    classes: np.ndarray
    multilabel: bool


def as_matrix(X: Any) -> Any:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (np.float64, np.float32):
        return X  # the checks below take longer than a small fit
    if not sp.issparse(X):
        return check_array(
            X, accept_sparse=True, dtype=[np.float64, np.float32], ensure_all_finite=False
        )
    if X.ndim != 2:
        raise InputError(
            f"Expected 2D input, got a sparse array of shape {X.shape}. Reshape your data"
        )
    if 0 in X.shape:
        raise InputError(f"X has no {'columns' if X.shape[0] else 'rows'}: its shape is {X.shape}")
    return X


def _indicator(y: Any) -> Target:
    batch: Batch = validated(y, 1, training=True)
    if not np.isin(batch.values, (0, 1)).all():
        raise InputError("Unknown label type: a y of several columns must hold only 0 and 1")
    on = batch.values == 1
    counts = np.diff(np.concatenate([[0], np.cumsum(on)])[batch.indptr]).astype(np.int32)
    classes = np.arange(batch.n_features)
    return Target(
        Labels(batch.indices[on].astype(np.int32), range(batch.n_features), counts), classes, True
    )


def _refuse_non_labels(y: np.ndarray) -> None:
    if y.dtype.kind == "c":
        raise InputError("Complex data not supported")
    if y.dtype.kind in "fO":
        missing = ~np.isfinite(y) if y.dtype.kind == "f" else (y != y) | np.equal(y, np.array(None))
        if missing.any():
            raise InputError(f"y contains NaN, infinity or None in row {missing.argmax()}")
    if y.dtype.kind == "f" and (fractional := y != np.floor(y)).any():
        raise InputError(
            f"Unknown label type: continuous. Row {fractional.argmax()} has {y[fractional][0]}"
        )


def named_target(names: np.ndarray, rows: int, lists: Labels | None = None) -> Target:
    """From a name for each row or, for multilabel, from the names that `lists` point to."""
    try:
        _refuse_non_labels(names)
    except TypeError as error:  # pandas' NA is neither equal nor unequal to itself
        raise InputError("Unknown label type: labels must all be present") from error
    classes, places = sort_classes(names)
    check_class_count(len(classes), rows, multilabel=lists is not None)
    if lists is None:
        return Target(Labels(places.astype(np.int32), range(len(classes))), classes, False)
    return Target(lists.renumbered(places, len(classes)), classes, True)


def widened(target: Target, *known: Any) -> Target:
    """The target over its own classes and those of `known`."""
    lists = [target.classes, *(np.asarray(labels) for labels in known if labels is not None)]
    if len({isinstance(labels.flat[0], str | bytes) for labels in lists}) > 1:
        raise InputError("labels mix strings and numbers")
    classes, places = sort_classes(np.concatenate(lists))
    return Target(target.labels.renumbered(places, len(classes)), classes, target.multilabel)


def as_target(y: Any, rows: int) -> Target:
    if y is None:
        raise InputError("this classifier requires y to be passed, but the target y is None")
    y = y if sp.issparse(y) else np.asarray(y)
    if y.ndim == 0 or y.shape[0] != rows:
        raise InputError(
            f"inconsistent numbers of samples: X has {rows} rows and y the shape {y.shape}"
        )
    if y.ndim == 2 and y.shape[1] > 1:
        if y.shape[1] > limits.MOST_CLASSES:
            check_class_count(y.shape[1], rows)
        return _indicator(y)
    y = y.toarray() if sp.issparse(y) else y
    return named_target(y if y.ndim == 1 else column_or_1d(y, warn=True), rows)


def as_sample_weight(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has the shape {weights.shape}, expected ({rows},)")
    if (bad := ~((weights >= 0) & (weights < np.inf))).any():
        raise InputError(f"sample_weight is negative, NaN or infinite in row {bad.argmax()}")
    return weights
