"""`TableClassifier` and `TableRegressor`: from a table to a model that explains itself."""

import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from sklearn.utils import Tags

from fastlr.errors import InputError, warn_of
from fastlr.estimators.featurising import Featurising, FeaturisingClassifier
from fastlr.estimators.linear import Linear
from fastlr.estimators.regressor import Regressor
from fastlr.featurise.featuriser import Featuriser
from fastlr.featurise.table import TableUnion
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.columns import are_vectors
from fastlr.parts.records import (
    Records,
    as_table,
    column_index,
    column_names,
    row_records,
    table_records,
)
from fastlr.settings.checks import require
from fastlr.settings.layout import FILLED_SINCE, TEXT, VECTOR, Range
from fastlr.settings.plan import make_plan


class OfTables(Featurising):
    columns: Mapping[str, Any] | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.categorical = tags.input_tags.allow_nan = True
        tags.input_tags.two_d_array = False
        return tags

    def _given(self) -> dict[str, Any]:
        columns = self.columns
        require(
            isinstance(columns, Mapping | None), "columns", columns, "a dict from names to kinds"
        )
        return {**super()._given(), "columns": columns, "all_columns": True}

    def _kinds(self, names: list[str]) -> dict[str, str | None]:
        kinds: dict[str, str | None] = dict.fromkeys(names)
        for name, kind in make_plan({"columns": self.columns}).layout.columns or ():
            if (place := column_index(name, names)) is None:
                raise InputError(f"there is no column {name!r}; the table has {names!r:.500}")
            kinds[names[place]] = kind
        return kinds

    def _training_rows(self, X: Any) -> tuple[Records, TableUnion]:
        kinds = self._kinds(column_names(X := as_table(X)))
        return table_records(X, kinds), TableUnion(tuple(kinds.items()))

    def _batch_rows(self, X: Any) -> tuple[Records, Featuriser]:
        """Read a batch. While kinds are still being chosen, it needs all columns that the first
        had."""
        if not hasattr(self, "_model"):
            return self._training_rows(X)
        first_rows = self._online and self._online.first_rows
        if not first_rows or first_rows.base:
            self._warn_of_filled(X)
            return self._records(X), self._model.featuriser.without_encoder
        first = first_rows.parts[0].columns.arrays
        forms = {name: VECTOR if are_vectors(array) else TEXT for name, array in first.items()}
        return table_records(X, forms), TableUnion(tuple(self._kinds(list(self.columns_)).items()))

    def _warn_of_filled(self, X: Any) -> None:
        names = column_names(X := as_table(X))
        for name in cast(TableUnion, self._model.featuriser.without_encoder).unfilled:
            if column_index(name, names) is not None:
                cells = table_records(X, {name: TEXT}).columns.arrays[name]
                warn_of({FILLED_SINCE.format(repr(name)): len(cells.unique()) > 1})

    def _records(self, X: Any) -> Records:
        return table_records(X, self.columns_)

    @property
    def columns_(self) -> dict[str, Any]:
        """The kind of each column."""
        return self._fitted.featuriser.kinds or {}

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.array(list(self.columns_), object)

    @property
    def n_features_in_(self) -> int:
        return len(self.columns_)

    def explain(self, row: Any, label: Any = None) -> Explanation:
        """Return the contributions that add up to a row's score for its best label, or for `label`.
        The row is a dict, a pandas Series or a table of one row."""
        is_one = hasattr(row, "items") and not hasattr(row, "columns")
        if len(records := (row_records if is_one else table_records)(row, self.columns_)) != 1:
            raise InputError(f"explain takes one row, not {len(records):,}")
        return explain.explain(self._model_for(records), records, label)


class TableClassifier(OfTables, FeaturisingClassifier):
    """A classifier of the rows of a data frame or a list of dicts. Columns are matched by name.

    Parameters
    ----------
    columns : A dict from some names to "text", "category", "number", "date", "vector" or "ignore".
        The other columns get their kind by rule, and `columns_` holds them all.
    classifier : A `LogisticRegression` that fixes the training options. Its own default of C=1
        costs accuracy here, so give it `C="auto"`.
    target_precision : Such as 0.95. `predict` then gives None where it is unsure, so that its other
        answers are right at least that often, with 95% confidence.
    max_size : Such as "2M". It then finds the best model whose file is at most that large.
    encoder : The Hugging Face name or the folder of a sentence encoder with ONNX weights. With one,
        it needs fewer labels, and is hundreds of times slower.
    positive : The class that you are looking for. A target is then for this class alone.
    target_recall : The share of the positive rows that it must find.
    """

    def __init__(
        self,
        columns: Mapping[str, Any] | None = None,
        classifier: Linear | None = None,
        target_precision: float | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        positive: object = None,
        target_recall: float | None = None,
    ) -> None:
        self.columns = columns
        self.classifier = classifier
        self.target_precision = target_precision
        self.max_size = max_size
        self.encoder = encoder
        self.positive = positive
        self.target_recall = target_recall


class TableRegressor(OfTables, Regressor):
    """A regressor from the rows of a data frame or a list of dicts to a grade, such as a rating.

    Parameters
    ----------
    columns : A dict from some names to "text", "category", "number", "date", "vector" or "ignore".
        The other columns get their kind by rule, and `columns_` holds them all.
    classifier : A `LogisticRegression` that fixes the training options. Its own default of C=1
        costs accuracy here, so give it `C="auto"`.
    max_size : Such as "2M". It then finds the best model whose file is at most that large.
    encoder : The Hugging Face name or the folder of a sentence encoder with ONNX weights. With one,
        it needs fewer labels, and is hundreds of times slower.
    grade_range : The ends of the scale, such as (0, 5), which predictions never leave. By default
        they are the least and the greatest label.
    """

    def __init__(
        self,
        columns: Mapping[str, str | None] | None = None,
        classifier: Linear | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        grade_range: Range | None = None,
    ) -> None:
        self.columns = columns
        self.classifier = classifier
        self.max_size = max_size
        self.encoder = encoder
        self.grade_range = grade_range
