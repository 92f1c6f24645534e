"""Functions that make or judge estimators: `load`, `fit_files`, `evaluate`, `cross_validate` and
`audit`."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from fastlr import loading
from fastlr.data.corpus import Corpus
from fastlr.data.groups import with_groups
from fastlr.errors import InputError
from fastlr.estimators.base import Estimator
from fastlr.estimators.featurising import Featurising
from fastlr.estimators.inputs import Y, as_groups
from fastlr.estimators.linear import Linear, LogisticRegression, Perceptron
from fastlr.estimators.regressor import MatrixRegressor, Regressor
from fastlr.estimators.table import OfTables, TableClassifier, TableRegressor
from fastlr.estimators.text import OfTexts, TextClassifier, TextRegressor
from fastlr.estimators.vectorizer import TextVectorizer
from fastlr.featurise.featuriser import Featuriser
from fastlr.folds import cross_validation
from fastlr.folds.audit import check_audit, find_suspects
from fastlr.folds.cross_validation import Scheme
from fastlr.metrics.classes import evaluation_of
from fastlr.metrics.grades import grade_quality, graded_rows
from fastlr.model import storage
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.parts.part import P
from fastlr.settings.checks import require
from fastlr.settings.layout import Layout
from fastlr.settings.options import Options
from fastlr.settings.plan import make_plan

Path = str | os.PathLike[str]


def _linear(report: TrainingReport) -> Linear:
    options = report.options or Options()
    settings = {**vars(options), "warm_start": report.warm_start}
    kind = Perceptron if options.perceptron else LogisticRegression
    parameters = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in settings.items() if name in parameters})


def _estimator(model: Model, **settings: Any) -> Estimator:
    """Make the estimator for a model, with those `settings` that it takes."""
    graded, featuriser = model.is_graded, model.featuriser
    kind: type[Estimator] = TextRegressor if graded else TextClassifier
    if featuriser.kinds:
        kind = TableRegressor if graded else TableClassifier
    elif not featuriser.makes_features:
        kind = MatrixRegressor
    return kind(**{name: settings[name] for name in settings.keys() & kind._get_param_names()})


def load(path: Path, encoder: Path | None = None) -> Any:
    """Return the estimator that `save` or `fastlr train` wrote to `path`. `encoder` is the folder
    where its sentence encoder now lies."""
    model = storage.load(path).with_encoder_in(encoder)
    if own := model.featuriser.encoder:
        if encoder is not None:
            own.open()
        encoder = own.folder or own.description.name
    report, linear = model.report, _linear(model.report)
    if not (model.featuriser.makes_features or model.is_graded):
        return linear._adopt(model)
    is_usual = report.options == Options(C="auto") and model.featuriser.makes_features
    classifier = None if is_usual else linear
    settings: dict[str, Any] = {**model.targets(), "classifier": classifier, "encoder": encoder}
    settings["max_size"] = report.budget.max_size if report.budget else None
    settings |= {"columns": model.featuriser.kinds, "grade_range": model.decision.grade_range}
    if report.given_recipe and not model.featuriser.kinds:
        settings["vectorizer"] = TextVectorizer(**model.featuriser.without_encoder.settings())
    return _estimator(model, **settings)._adopt(model)


def fit_files(
    paths: Path | Sequence[Path],
    estimator: Estimator | None = None,
    *,
    memory: int | str | None = None,
    checkpoint: Path | None = None,
    client: Any = None,
    **layout: Any,
) -> Any:
    """Train on files of any size, as `fastlr train` does, and return the fitted estimator.

    `paths` may hold globs and folders. `estimator` supplies the options and is not changed; for
    text files the result is a `TextClassifier`, for tables a `TableClassifier`, and for graded
    labels a regressor. `memory`, such as "512M", bounds the data held at once. `checkpoint` is a
    folder to resume from. `client` is a Dask `Client` or a scheduler's address. `layout` takes
    format, label_column, text_columns, label_separator, header, delimiter, quotechar, escapechar,
    sheet, encoding, index_base, all_columns, columns, weight_column, group_column, label_from_path,
    skip_bad_rows, graded and grade_range.
    """
    copy = None if estimator is None else clone(_checked(estimator))
    patterns = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    require(bool(patterns), "paths", paths, "at least one file")
    outer: Estimator = copy if isinstance(copy, Featurising) else TextClassifier(classifier=copy)
    reading = {name: x for name, x in vars(Layout(**layout)).items() if x is not None}
    given: dict[str, Any] = {"all_columns": False} if isinstance(copy, OfTexts) else {}
    given |= {"graded": False} if copy is outer else {}  # unless it is a regressor
    given = {**given, **outer._given(), **reading, "memory": memory}
    plan = make_plan(given)
    if copy is outer and plan.layout.graded != isinstance(copy, Regressor):
        raise InputError("graded labels need a regressor, and classes a classifier")
    with loading.load_files(patterns, plan, client) as loaded:
        is_matrix, is_table = loaded.layout.format == "svmlight", bool(loaded.layout.columns)
        takes = isinstance(copy, MatrixRegressor), isinstance(copy, OfTables)
        if copy is outer and (is_matrix, is_table) != takes:
            content = "read as a table" if is_table else loaded.layout.content
            raise InputError(
                f"{patterns[0]} is {content}, which a {type(copy).__name__} cannot read"
            )
        callbacks = replace(outer._callbacks(), checkpoint=checkpoint)
        model = loading.train_on(loaded, plan, callbacks)
    if is_matrix and not model.is_graded:
        return (copy or _linear(model.report))._finish_fit(model)
    if copy is not outer:
        outer = _estimator(model, classifier=copy, **reading | {"columns": layout.get("columns")})
    return outer._finish_fit(model)


def _checked(estimator: Any) -> Estimator:
    is_ours = isinstance(estimator, Estimator)
    require(is_ours, "estimator", estimator, "one of fastlr's classifiers or regressors")
    return estimator


def evaluate(
    estimator: Estimator,
    X: Any,
    y: Y,
    min_probability: float | None = None,
    positive: object = None,
    sample_weight: ArrayLike | None = None,
) -> dict[str, object]:
    """Return the metrics of `fastlr evaluate --json` for a fitted estimator on these labelled rows.

    `min_probability` stands in for the model's threshold. `positive` is a class to report on, and
    the areas under the curves are then its own. `sample_weight` is what each row counts for in all
    metrics. It warns if the rows show that the model misses its target.
    """
    model, rows, threads = _checked(estimator)._scoring(X)
    if model.is_graded:
        if min_probability is not None or positive is not None:
            raise InputError(
                "min_probability and positive need classes, and this model gives grades"
            )
        return vars(
            grade_quality(*graded_rows(model, estimator._with_labels(rows, y, sample_weight)))
        )
    evaluation = evaluation_of(model, min_probability, positive, "positive", threads=threads)
    evaluation.add(estimator._with_labels(rows, y, sample_weight))
    evaluation.warn(has_own_threshold=min_probability is None)
    return evaluation.report()


def _with_groups(part: P, numbers: np.ndarray) -> P:
    return with_groups(part, numbers[part.row_keys])


def _rows_for_folds(
    estimator: Estimator, X: Any, y: Any, sample_weight: Any, groups: Any
) -> tuple[Corpus, Featuriser]:
    corpus, featuriser = estimator._corpus(X, y, sample_weight, for_folds=True)
    if groups is None:
        return corpus, featuriser
    numbers = as_groups(groups, y.shape[0] if hasattr(y, "shape") else len(y))
    data = corpus.data.view(_with_groups, numbers)
    return replace(corpus, data=data, has_groups=True), featuriser


def cross_validate(
    estimator: Estimator,
    X: Any,
    y: Y,
    folds: int = Scheme.folds,
    *,
    groups: ArrayLike | None = None,
    ordered: bool = False,
    sample_weight: ArrayLike | None = None,
) -> dict[str, object]:
    """Return the metrics of `fastlr evaluate` over all out-of-fold rows, and under "folds" those of
    each.

    Folds are stratified. `groups` has a value for each row, and keeps equal ones on one side;
    `ordered` tests only on rows after those trained on. `estimator` is not changed.
    """
    plan, scheme = _checked(estimator)._plan(), Scheme(folds, ordered)
    corpus, featuriser = _rows_for_folds(estimator, X, y, sample_weight, groups)
    return cross_validation.cross_validate(corpus, featuriser, scheme, plan, estimator._callbacks())


def audit(
    estimator: Estimator,
    X: Any,
    y: Y,
    top: int = 100,
    *,
    folds: int = Scheme.folds,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> list[dict[str, Any]]:
    """Return the `top` rows most likely mislabelled, worst first: for each its index as "row", its
    "line" counted from 1, its "label", the "suggested" one with its "probability", and its
    "text"."""
    plan, scheme = _checked(estimator)._plan(), Scheme(folds)
    check_audit(top, plan)
    corpus, featuriser = _rows_for_folds(estimator, X, y, sample_weight, groups)
    return [
        {"row": suspect.number, "line": suspect.number + 1, **suspect.finding}
        for suspect in find_suspects(corpus, featuriser, scheme, top, plan, estimator._callbacks())
    ]
