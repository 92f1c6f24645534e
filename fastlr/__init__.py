"""Logistic regression for large sparse text data."""

import importlib
from typing import TYPE_CHECKING, Any

from fastlr.errors import DataWarning

if TYPE_CHECKING:
    from fastlr.estimators.functions import audit, cross_validate, evaluate, fit_files, load
    from fastlr.estimators.linear import LogisticRegression, Perceptron
    from fastlr.estimators.regressor import MatrixRegressor
    from fastlr.estimators.table import TableClassifier, TableRegressor
    from fastlr.estimators.text import TextClassifier, TextRegressor
    from fastlr.estimators.vectorizer import TextVectorizer
    from fastlr.read.svmlight_matrix import load_svmlight

__version__ = "0.4.0"

__all__ = [
    "DataWarning",
    "LogisticRegression",
    "MatrixRegressor",
    "Perceptron",
    "TableClassifier",
    "TableRegressor",
    "TextClassifier",
    "TextRegressor",
    "TextVectorizer",
    "audit",
    "cross_validate",
    "evaluate",
    "fit_files",
    "load",
    "load_svmlight",
]

# Imported on first use, so that `import fastlr` and `fastlr --help` load nothing heavy.
_HOMES = {
    "LogisticRegression": "estimators.linear",
    "MatrixRegressor": "estimators.regressor",
    "Perceptron": "estimators.linear",
    "TableClassifier": "estimators.table",
    "TableRegressor": "estimators.table",
    "TextClassifier": "estimators.text",
    "TextRegressor": "estimators.text",
    "TextVectorizer": "estimators.vectorizer",
    "audit": "estimators.functions",
    "cross_validate": "estimators.functions",
    "evaluate": "estimators.functions",
    "fit_files": "estimators.functions",
    "load": "estimators.functions",
    "load_svmlight": "read.svmlight_matrix",
}


def __getattr__(name: str) -> Any:
    if name == "features":
        return importlib.import_module("fastlr.features")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlr' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastlr.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "features"]
