"""`TableClassifier`: from the whole rows of a table to a model that explains itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.estimators.featurising import Featurising, Train
from fastlr.estimators.linear import Linear
from fastlr.featurisers.table import Table
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.records import Records, column_names, place_of, table_records
from fastlr.spec.checks import require
from fastlr.spec.fields import IGNORE
from fastlr.spec.plan import make_plan
from fastlr.training.whole_rows.fitting import train_table


class TableClassifier(Featurising):
    """`TextClassifier` for a pandas, polars or Arrow table, whose columns are matched by name.

    `columns` maps a name to "text", "category", "number", "date", "vector" or "ignore". The others
    get a kind by rule, and `columns_` holds them all. `classifier` fixes the training options; give
    it `C="auto"` to keep the search.

    With `target_precision`, `predict` gives None below a probability that is chosen on held-out
    rows so that, with 95% confidence, the other answers are right at least that often.
    """

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        classifier: Linear | None = None,
        target_precision: float | None = None,
    ) -> None:
        self.columns = columns
        self.classifier = classifier
        self.target_precision = target_precision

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

    def _way(self, X: Any) -> tuple[Records, Train]:
        names = column_names(X)
        kinds: dict[str, str | None] = dict.fromkeys(names)
        for name, kind in make_plan({"columns": self.columns}).layout.columns or ():
            if (place := place_of(name, names)) is None:
                raise InputError(f"there is no column {name!r}; the table has {names!r:.500}")
            kinds[names[place]] = kind
        records = table_records(X, [name for name, kind in kinds.items() if kind != IGNORE])
        given = list(kinds.items())
        return records, lambda rows, plan, callbacks: train_table(rows, given, plan, callbacks)

    @property
    def _table(self) -> Table:
        table = self._fitted.featuriser
        assert isinstance(table, Table)
        return table

    def _records(self, X: Any) -> Records:
        return table_records(X, self._table.used)

    @property
    def columns_(self) -> dict[str, str]:
        """The kind of each column."""
        return dict(self._table.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.array(list(self.columns_), object)

    @property
    def n_features_in_(self) -> int:
        return len(self.columns_)

    def explain(self, row: Any, label: Any = None) -> Explanation:
        """The contributions that add up to a row's score for its best label, or for `label`. The
        row is a dict, a pandas Series or a table of one row."""
        if hasattr(row, "items") and not hasattr(row, "columns"):
            row = {name: [value] for name, value in row.items()}
        if len(records := self._records(row)) != 1:
            raise InputError(f"explain takes one row, not {len(records):,}")
        return explain.explain(self._fitted, records, label)
