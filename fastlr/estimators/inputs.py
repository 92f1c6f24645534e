"""From what users pass to an estimator to matrices, texts, labels and weights."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_array, column_or_1d

from fastlr.data.corpus import check_class_count, one_spelling, sort_classes
from fastlr.data.grades import grade_of
from fastlr.data.validation import validated
from fastlr.errors import DataWarning, InputError
from fastlr.parts.batch import Batch
from fastlr.parts.columns import MISSING_TYPES, Columns, Strings, is_missing
from fastlr.parts.labels import Labels, flag_of, indicator_length
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.settings import limits

# What users pass. pandas, polars and Arrow need not be installed, so their types have no name here.
MatrixLike: TypeAlias = ArrayLike | sp.sparray | sp.spmatrix
Texts: TypeAlias = Iterable[str | None] | ArrayLike
Y: TypeAlias = Iterable[object] | MatrixLike  # a label, a list of labels or a grade for each row


class ClassLabels(NamedTuple):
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


def _indicator(y: Y) -> ClassLabels:
    batch: Batch = validated(y, 1, training=True)
    if not np.isin(batch.values, (0, 1)).all():
        raise InputError("Unknown label type: a y of several columns must hold only 0 and 1")
    on = batch.values == 1
    counts = np.diff(np.concatenate([[0], np.cumsum(on)])[batch.indptr]).astype(np.int32)
    classes = np.arange(batch.n_features)
    return ClassLabels(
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


def named_target(names: np.ndarray, rows: int, lists: Labels | None = None) -> ClassLabels:
    """Number the classes. `names` has each row's label, or those that `lists` point to."""
    try:
        _refuse_non_labels(names)
    except TypeError as error:  # pandas' NA is neither equal nor unequal to itself
        raise InputError("Unknown label type: labels must all be present") from error
    classes, places = sort_classes(names)
    check_class_count(len(classes), rows, multilabel=lists is not None)
    if lists is None:
        return ClassLabels(Labels(places.astype(np.int32), range(len(classes))), classes, False)
    return ClassLabels(lists.renumbered(places, len(classes)), classes, True)


def with_known_classes(target: ClassLabels, *known: Any) -> ClassLabels:
    """Return the target over its own classes and those of `known`."""
    lists = [target.classes, *(np.asarray(labels) for labels in known if labels is not None)]
    if len({isinstance(labels.flat[0], str | bytes) for labels in lists}) > 1:
        raise InputError("labels mix strings and numbers")
    classes, places = sort_classes(np.concatenate(lists))
    return ClassLabels(target.labels.renumbered(places, len(classes)), classes, target.multilabel)


def as_target(y: Any, rows: int) -> ClassLabels:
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


def as_sample_weight(sample_weight: ArrayLike | None, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has the shape {weights.shape}, expected ({rows},)")
    if (bad := ~((weights >= 0) & (weights < np.inf))).any():
        raise InputError(f"sample_weight is negative, NaN or infinite in row {bad.argmax()}")
    return weights


def _one_column(values: Any, noun: str) -> Any:
    if isinstance(values, str | bytes) or values is None:
        raise InputError(f"expected a list of {noun}s, not {type(values).__name__}")
    if hasattr(values, "__array__") and not hasattr(values, "__len__"):
        values = np.asarray(values)
    shape: tuple[int, ...] = getattr(values, "shape", (0,))
    if len(shape) == 1:
        return values
    if len(shape) != 2 or shape[1] != 1 or sp.issparse(values):
        raise InputError(f"expected one column of {noun}s, but the shape is {shape}")
    if hasattr(values, "iloc"):
        return values.iloc[:, 0]
    if hasattr(values, "columns"):  # polars and Arrow
        return values[getattr(values, "column_names", values.columns)[0]]
    return np.asarray(values)[:, 0]


def as_list(values: Any, noun: str) -> list[Any]:
    """Return a list from any iterable, or from a column of NumPy, pandas, polars or Arrow."""
    values = _one_column(values, noun)
    for method in "to_pylist", "tolist", "to_list":
        if hasattr(values, method):
            return getattr(values, method)()
    return values if isinstance(values, list) else list(values)


def as_grades(y: Y, rows: int) -> np.ndarray:
    if y is None:
        raise InputError("this regressor requires y to be passed, but the target y is None")
    y = column_or_1d(y, warn=True) if isinstance(y, np.ndarray) else y
    grades = np.array(list(map(grade_of, as_list(y, "grade"))), float)
    if len(grades) != rows or not rows:
        raise InputError(f"inconsistent numbers of samples: {rows} rows and {len(grades)} grades")
    return grades


def as_groups(groups: ArrayLike | None, rows: int) -> np.ndarray:
    """Number the groups from 1. A missing value gets 0, which is no group."""
    names, numbers = as_list(groups, "group"), dict[Any, int]()
    if len(names) != rows:
        raise InputError(f"inconsistent numbers of samples: {rows} labels and {len(names)} groups")
    return np.array(
        [0 if is_missing(x) else numbers.setdefault(x, len(numbers) + 1) for x in names]
    )


def _warn_of_missing(count: int) -> None:
    if count:
        warnings.warn(f"{count:,} texts are missing, and were taken as empty", DataWarning, 3)


def as_texts(texts: Any) -> list[str]:
    strings, missing = as_list(texts, "text"), set()
    for row, text in enumerate(strings):
        if isinstance(text, str):
            if len(text) > limits.LONGEST_LINE:
                raise InputError(
                    f"row {row} is longer than the limit of {limits.LONGEST_LINE >> 20} MiB"
                )
        elif type(text).__name__ in MISSING_TYPES or (isinstance(text, float) and text != text):
            missing.add(row)
        else:
            raise InputError(f"row {row} is {text!r:.40}, not a string")
    _warn_of_missing(len(missing))
    return ["" if k in missing else x for k, x in enumerate(strings)] if missing else strings


def _in_arrow(texts: Any) -> Any:
    """Return the texts as one `large_string` array if they are in Arrow's memory already, else
    None."""
    library, dtype = type(texts).__module__.partition(".")[0], getattr(texts, "dtype", None)
    if library not in ("pyarrow", "polars") and getattr(dtype, "storage", "") != "pyarrow":
        return None
    import pyarrow as pa

    array = pa.array(texts) if library == "pandas" else texts
    array = array.to_arrow() if library == "polars" else array
    if str(getattr(array, "type", "")) not in ("string", "large_string", "string_view"):
        return None
    array = pa.chunked_array(array if isinstance(array, pa.ChunkedArray) else [array])
    filled = array.cast(pa.large_string()).fill_null("").combine_chunks()
    if (np.diff(Strings.from_arrow(filled).indptr) > limits.LONGEST_LINE).any():
        return None  # `as_texts` holds it to the limit
    _warn_of_missing(array.null_count)
    return filled


def as_records(texts: Any) -> Records:
    texts = _one_column(texts, "text")
    if (array := _in_arrow(texts)) is None:
        return Records.of(as_texts(texts))
    return Records(columns=Columns({TEXT_COLUMN: array}))


def _as_names(labels: Sequence[object]) -> np.ndarray:
    """Return the labels as an array, without NumPy turning numbers among strings into strings."""
    kinds = {isinstance(label, str) for label in labels}
    if kinds == {True}:
        distinct = list(dict.fromkeys(labels))
        if (merged := one_spelling(distinct)) != distinct:
            labels = list(map(dict(zip(distinct, merged, strict=True)).get, labels))
    return np.array(labels, object if len(kinds) > 1 else None)


def _as_matrix(labels: Any) -> Any:
    """Return the labels as a matrix if they are one, or a frame of numbers; else None."""
    if sp.issparse(labels) or len(getattr(labels, "shape", ())) != 2:
        return labels if sp.issparse(labels) else None
    if hasattr(labels, "columns") and labels.shape[1] == 1:
        return None
    matrix = np.asarray(labels)
    is_mixed = hasattr(labels, "columns") and matrix.dtype == object
    if is_mixed and all(isinstance(x, int | float) for x in matrix.flat):
        return matrix.astype(float)  # columns of unlike types came as objects
    return matrix if matrix.dtype.kind in "biuf" else None


def text_target(labels: Any, rows: int) -> tuple[ClassLabels, bool]:
    """Return the target of texts, and whether it was a 0/1 matrix. Lists of labels mean
    multilabel."""
    if labels is None or (matrix := _as_matrix(labels)) is not None:
        target = as_target(labels if labels is None else matrix, rows)
        return target, target.multilabel
    listed = as_list(labels, "label")
    several = [isinstance(label, list | tuple | set | frozenset | np.ndarray) for label in listed]
    if not any(several):
        return as_target(_as_names(listed), rows), False
    if len(listed) != rows:
        raise InputError(f"inconsistent numbers of samples: {rows} texts and {len(listed)} labels")
    lists = [list(x) if many else [x] for x, many in zip(listed, several, strict=True)]
    if length := indicator_length(lists):
        message = f"took each list of 0s and 1s in y as a flag for each of {length} labels"
        warnings.warn(f"{message}; pass y as an array to say so", DataWarning, stacklevel=3)
        return as_target([list(map(flag_of, row)) for row in lists], rows), True
    found = Labels.from_lists(lists)
    if not len(found.names):
        raise InputError("no text has a label")
    target = named_target(_as_names(found.names), rows, found)
    if len(target.classes) < len(found.names):
        target = target._replace(labels=target.labels.without_repeats())
    return target, False
