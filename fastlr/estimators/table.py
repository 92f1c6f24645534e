"""`TableClassifier` and `TableRegressor`: from a table to a model that explains itself."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlr.errors import InputError, warn_of
from fastlr.estimators.featurising import Featurising, FeaturisingClassifier
from fastlr.estimators.linear import Linear
from fastlr.estimators.regressor import Regressor
from fastlr.featurisers.featuriser import Featuriser
from fastlr.featurisers.table import TableUnion
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.columns import are_vectors
from fastlr.parts.records import (
    Records,
    as_table,
    column_names,
    place_of,
    row_records,
    table_records,
)
from fastlr.spec.checks import require
from fastlr.spec.layout import FILLED_SINCE, TEXT, VECTOR, Range
from fastlr.spec.plan import make_plan


class OfTables(Featurising):
    columns: Mapping[str, Any] | None

    def __sklearn_tags__(self) -> Any:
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
            if (place := place_of(name, names)) is None:
                raise InputError(f"there is no column {name!r}; the table has {names!r:.500}")
            kinds[names[place]] = kind
        return kinds

    def _training_rows(self, X: Any) -> tuple[Records, TableUnion]:
        kinds = self._kinds(column_names(X := as_table(X)))
        return table_records(X, kinds), TableUnion(tuple(kinds.items()))

    def _batch_rows(self, X: Any) -> tuple[Records, Featuriser]:
        """While kinds are still being chosen, a batch has all columns that the first had."""
        if not hasattr(self, "_model"):
            return self._training_rows(X)
        early = self._online and self._online.early
        if not early or early.base:
            self._warn_of_filled(X)
            return self._records(X), self._model.featuriser.without_encoder
        first = early.parts[0].columns.arrays
        forms = {name: VECTOR if are_vectors(array) else TEXT for name, array in first.items()}
        return table_records(X, forms), TableUnion(tuple(self._kinds(list(self.columns_)).items()))

    def _warn_of_filled(self, X: Any) -> None:
        names = column_names(X := as_table(X))
        for name in self._model.featuriser.without_encoder.unfilled:
            if place_of(name, names) is not None:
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
        """The contributions that add up to a row's score for its best label, or for `label`. The
        row is a dict, a pandas Series or a table of one row."""
        is_one = hasattr(row, "items") and not hasattr(row, "columns")
        if len(records := (row_records if is_one else table_records)(row, self.columns_)) != 1:
            raise InputError(f"explain takes one row, not {len(records):,}")
        return explain.explain(self._model_for(records), records, label)


class TableClassifier(OfTables, FeaturisingClassifier):
    """`TextClassifier` for a data frame or a list of dicts, whose columns are matched by name.

    `columns` maps a name to "text", "category", "number", "date", "vector" or "ignore". The others
    get a kind by rule, and `columns_` holds them all. `classifier` fixes the training options; give
    it `C="auto"` to keep the search.

    With `target_precision`, `predict` gives None below a probability that is chosen on held-out
    rows so that, with 95% confidence, the other answers are right at least that often.
    With `positive`, the class that you are looking for, that target is for this class alone, which
    is given from a threshold on; `target_recall` sets that threshold to find a share of its rows.
    With `max_size`, such as "2M", it finds the best model whose saved file is at most that large.
    With `encoder`, the Hugging Face name or the folder of a sentence encoder with ONNX weights, it
    learns from each text's vector too. That needs fewer labels, and is hundreds of times slower.
    """

    def __init__(
        self,
        columns: Mapping[str, Any] | None = None,
        classifier: Linear | None = None,
        target_precision: float | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        positive: Any = None,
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
    """`TextRegressor` for a data frame or a list of dicts. It has `TableClassifier`'s `columns`."""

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
