"""What the estimators of graded labels share, and the one for matrices."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from fastlr.data.grades import HALVES, graded_corpus
from fastlr.data.validation import validated
from fastlr.errors import InputError
from fastlr.estimators.featurising import Featurising, TrainingLabels
from fastlr.estimators.inputs import Y, as_grades, as_matrix, as_sample_weight
from fastlr.estimators.linear import Linear
from fastlr.featurise.featuriser import Matrix
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.settings.layout import Range


def _has_a_scale(estimator: "Regressor") -> bool:
    if estimator.grade_range is None:
        raise AttributeError("partial_fit needs a grade_range, which one batch cannot show")
    return True


class Regressor(RegressorMixin, Featurising):
    grade_range: Range | None
    partial_fit = available_if(_has_a_scale)(Featurising.partial_fit)

    def _given(self) -> dict[str, Any]:
        return {**super()._given(), "graded": True, "grade_range": self.grade_range}

    def _target(self, y: Y, rows: int, *, is_batch: bool) -> TrainingLabels:
        given = self._plan().layout.grade_range
        known = self.grade_range_ if is_batch and hasattr(self, "_model") else given
        fields = {"grades": as_grades(y, rows), "labels": Labels.alike(rows, HALVES[0])}
        return TrainingLabels(
            fields, partial(graded_corpus, given=given, known=known if is_batch else None)
        )

    def _with_labels(self, rows: Batch, y: Y, sample_weight: ArrayLike | None = None) -> Batch:
        weights = as_sample_weight(sample_weight, len(rows))
        return replace(rows, grades=as_grades(y, len(rows)), sample_weight=weights)

    @property
    def grade_range_(self) -> Range | None:
        """The ends of the scale that the model has."""
        return self._fitted.decision.grade_range

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's grade."""
        return Model.grades(*self._scoring(X))


class MatrixRegressor(Regressor):
    """A regressor from the rows of a sparse or dense matrix to a grade, such as a rating.

    Parameters
    ----------
    classifier : A `LogisticRegression` that fixes the training options. By default C is 1.
    grade_range : The ends of the scale, such as (0, 5), which predictions never leave. By default
        they are the least and the greatest label.
    """

    def __init__(self, classifier: Linear | None = None, grade_range: Range | None = None) -> None:
        self.classifier = classifier
        self.grade_range = grade_range

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _training_rows(self, X: Any) -> tuple[Any, Matrix]:
        batch = validated(as_matrix(X), self._threads(), training=True)
        return batch, Matrix(batch.n_features, batch.values.dtype)

    def _records(self, X: Any) -> Any:
        known, batch = self.n_features_in_, validated(as_matrix(X), self._threads(), training=True)
        if batch.n_features != known:
            name = type(self).__name__
            raise InputError(
                f"X has {batch.n_features} features, but {name} is expecting {known} features"
                " as input"
            )
        return batch

    @property
    def n_features_in_(self) -> int:
        return self._fitted.scorer.n_features

    @property
    def coef_(self) -> np.ndarray:
        """The weights, as one row. σ(w·x + b) is the place of a grade on its scale."""
        return self._whole.flat.coef()

    @property
    def intercept_(self) -> np.ndarray:
        return self._fitted.flat.intercept
