"""Estimators from files: `load` and `fit_files`."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sklearn.base import clone

from fastlr import jobs
from fastlr.errors import InputError
from fastlr.estimators.base import Classifier
from fastlr.estimators.linear import Linear, LogisticRegression, Perceptron
from fastlr.estimators.text import TextClassifier
from fastlr.estimators.vectorizer import TextVectorizer
from fastlr.model import storage
from fastlr.spec.checks import require
from fastlr.spec.layout import Layout
from fastlr.spec.options import Options
from fastlr.spec.plan import make_plan
from fastlr.spec.report import TrainingReport

Path = str | os.PathLike[str]


def _linear(report: TrainingReport) -> Linear:
    options = report.options or Options()
    settings = {**vars(options), "warm_start": report.warm_start}
    kind = Perceptron if options.perceptron else LogisticRegression
    parameters = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in settings.items() if name in parameters})


def load(path: Path) -> Any:
    """The estimator that `save` or `fastlr train` wrote to `path`."""
    model = storage.load(path)
    report, linear = model.report, _linear(model.report)
    if model.featuriser is None:
        return linear._adopt(model)
    vectorizer = TextVectorizer(**model.featuriser.settings()) if report.given_recipe else None
    is_default = report.options == make_plan({}, text=True).options
    return TextClassifier(vectorizer, None if is_default else linear)._adopt(model)


def fit_files(
    paths: Path | Sequence[Path],
    estimator: Classifier | None = None,
    *,
    memory: int | str | None = None,
    checkpoint: Path | None = None,
    client: Any = None,
    **layout: Any,
) -> Any:
    """Train on files of any size, as `fastlr train` does, and return the fitted estimator.

    `paths` may hold globs and folders. `estimator` supplies the options and is not changed; for
    text files the result is a `TextClassifier`. `memory`, such as "512M", bounds the data held at
    once. `checkpoint` is a folder to resume from. `client` is a Dask `Client` or a scheduler's
    address. `layout` takes format, label_column, text_columns, label_separator, header, delimiter,
    quotechar, escapechar, sheet, encoding and index_base.
    """
    require(
        isinstance(estimator, Classifier | None),
        "estimator",
        estimator,
        "one of fastlr's classifiers",
    )
    patterns = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    require(bool(patterns), "paths", paths, "at least one file")
    copy = None if estimator is None else clone(estimator)
    of_text = copy if isinstance(copy, TextClassifier) else TextClassifier(classifier=copy)
    given = {**of_text._given(), **vars(Layout(**layout)), "memory": memory}
    with jobs.load_files(patterns, make_plan(given), client) as loaded:
        is_text = loaded.layout.format != "svmlight"  # a line of Vowpal Wabbit is a text
        if not is_text and copy is of_text:
            raise InputError(f"{patterns[0]} is svmlight data, which a TextClassifier cannot read")
        watch = replace(of_text._watch(), checkpoint=checkpoint)
        model = jobs.train(loaded, make_plan(given, text=is_text), watch)
    if is_text:
        return of_text._finish_fit(model)
    return (copy or _linear(model.report))._finish_fit(model)
