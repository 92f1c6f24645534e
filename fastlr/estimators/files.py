"""Estimators from files: `load` and `fit_files`."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from sklearn.base import clone

from fastlr import jobs
from fastlr.errors import InputError
from fastlr.estimators.base import Classifier
from fastlr.estimators.linear import Linear, LogisticRegression, Perceptron
from fastlr.estimators.text import TextClassifier
from fastlr.estimators.vectorizer import TextVectorizer
from fastlr.model import storage
from fastlr.model.trained import Model
from fastlr.spec.layout import Layout
from fastlr.spec.options import parse_size, require

Path = str | os.PathLike[str]


def _linear(model: Model) -> Linear:
    settings = {
        **model.about.get("options", {}),
        "warm_start": model.about.get("warm_start", False),
    }
    if isinstance(settings.get("class_weight"), list):
        settings["class_weight"] = dict(settings["class_weight"])
    kind = Perceptron if settings.get("perceptron") else LogisticRegression
    parameters = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in settings.items() if name in parameters})


def load(path: Path) -> Any:
    """The estimator that `save` or `fastlr train` wrote to `path`."""
    model = storage.load(path)
    linear = _linear(model)
    if model.featuriser is None:
        return linear._adopt(model)
    recipe = asdict(model.featuriser.recipe)
    vectorizer = TextVectorizer(**recipe) if model.about.get("given_recipe") else None
    is_default = linear.get_params() == LogisticRegression(C="auto").get_params()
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

    `paths` may hold globs. `estimator` supplies the options and is not changed; for text files
    the result is a `TextClassifier`. `memory`, such as "512M", bounds the data held at once.
    `checkpoint` is a folder to resume from. `client` is a Dask `Client` or a scheduler's address.
    `layout` takes format, label_column, text_columns, label_separator, header, delimiter,
    quotechar, encoding and index_base.
    """
    require(
        isinstance(estimator, Classifier | None),
        "estimator",
        estimator,
        "one of fastlr's classifiers",
    )
    patterns = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    require(bool(patterns), "paths", paths, "at least one file")
    given = None if estimator is None else clone(estimator)
    text = given if isinstance(given, TextClassifier) else TextClassifier(classifier=given)
    recipe, linear = text._settings()
    linear._options()  # a mistake in them should not wait for the files to be read
    budget = None if memory is None else parse_size(memory)
    with jobs.load_files(patterns, Layout(**layout), linear.n_jobs, budget, client) as loaded:
        if not loaded.is_text and given is text:
            raise InputError(f"{patterns[0]} is svmlight data, which a TextClassifier cannot read")
        linear = linear if loaded.is_text else given or LogisticRegression()
        watch = replace(linear._watch(), checkpoint=checkpoint)
        model = jobs.train(loaded, linear._options(), recipe, watch)
    return (text if loaded.is_text else linear)._finish_fit(model)
