"""What the estimators share: a fitted `Model`, shown as scikit-learn's attributes."""

import copy
import os
import sys
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.metaestimators import available_if

from fastlr.data.corpus import Corpus
from fastlr.errors import InputError, warn_of
from fastlr.estimators.inputs import Y, as_sample_weight, text_target
from fastlr.estimators.pickling import PicklesPlainly
from fastlr.featurise.featuriser import Featuriser
from fastlr.model import familiarity, storage
from fastlr.model.answers import answers_for, best_classes
from fastlr.model.report import EpochRecord
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.settings.checks import is_count, require
from fastlr.settings.plan import Plan, make_plan
from fastlr.training.callbacks import Callbacks, Epoch
from fastlr.training.examples import NO_WEIGHT
from fastlr.update.online_batches import Incremental


def print_progress(stage: str, epoch: Epoch) -> None:
    gap = "" if np.isnan(epoch.gap) else f", gap {epoch.gap:.1e}"
    print(f"{stage}: loss {epoch.loss:.6f}{gap}, {epoch.seconds:.3f} s", file=sys.stderr)


class Estimator(PicklesPlainly):
    _model: Model
    # Between calls of an online `partial_fit`. `_model` then has all but the features.
    _online: Incremental | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _given(self) -> dict[str, Any]:
        """Return its parameters, as `make_plan` takes them."""
        raise NotImplementedError

    def _plan(self) -> Plan:
        return make_plan(self._given())

    def _callbacks(self) -> Callbacks:
        return Callbacks()

    def _corpus(
        self, X: Any, y: Y, sample_weight: ArrayLike | None, *, for_folds: bool = False
    ) -> tuple[Corpus, Featuriser]:
        """Return the rows to train on, and a featuriser for them that has learnt nothing yet."""
        raise NotImplementedError

    @property
    def _fitted(self) -> Model:
        if not hasattr(self, "_model"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first")
        self._model = self._model.with_beam(self._beam())
        return self._model

    def _beam(self) -> int | None:
        """Return the `beam` parameter, which is the only one that can change after `fit`."""
        return getattr(self, "beam", None)

    def _adopt(self, model: Model) -> Self:
        self._model = model
        self.__dict__.pop("_online", None)
        return self

    def _learn_online(
        self, corpus: Corpus, featuriser: Featuriser, plan: Plan, **schema: Any
    ) -> Self:
        arguments, online = (corpus, featuriser, plan, self._callbacks()), self._online
        if online is None and hasattr(self, "_model"):
            online = Incremental.resumed(self._model, plan)
        online = Incremental.started(*arguments) if online is None else online.after(*arguments)
        self._model = online.like = online.like.with_schema(**schema)
        self._online = online
        return self

    @property
    def _whole(self) -> Model:
        """The fitted model with all its features."""
        return self._fitted if self._online is None else self._online.named

    def _model_for(self, rows: Any) -> Model:
        return self._fitted if self._online is None else self._online.model_for(rows)

    def _finish_fit(self, model: Model) -> Self:
        if message := model.report.shortfall:
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self._adopt(model)

    def _scoring(self, X: Any) -> tuple[Model, Batch, int]:
        """Return the fitted model, X as its features, and the number of threads to use."""
        raise NotImplementedError

    def _with_labels(self, rows: Batch, y: Y, sample_weight: ArrayLike | None = None) -> Batch:
        raise NotImplementedError

    @property
    def history_(self) -> list[EpochRecord]:
        return self._fitted.report.history

    @property
    def n_iter_(self) -> int:
        return self._fitted.report.epochs

    @property
    def C_(self) -> float:
        return self._fitted.report.C

    @property
    def gap_(self) -> float:
        report = self._fitted.report
        return report.pruned_gap or report.gap

    @property
    def held_out_(self) -> dict[str, object]:
        """The metrics of `fastlr evaluate` on the training rows that were held out."""
        model = self._fitted
        if grades := model.report.held_out_grades:
            return dict(vars(grades))
        if model.report.held_out is None:
            raise AttributeError(
                "no rows were held out, so there is no held_out_; fit with C='auto' holds some "
                "out, and fastlr.cross_validate measures any model"
            )
        return copy.deepcopy(model.report.held_out).named(model.labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `fastlr.load` and the command read."""
        storage.save(self._whole, path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that predicts with NumPy alone or, if `path` ends in .onnx, that file."""
        from fastlr.export import export

        export(self._whole, path)


class Classifier(ClassifierMixin, Estimator):
    def _with_labels(self, rows: Batch, y: Y, sample_weight: ArrayLike | None = None) -> Batch:
        """Return the rows with the labels of y, which keep their names."""
        if not len(rows):
            raise InputError("there are no labelled rows")
        (labels, names, _), is_matrix = text_target(y, len(rows))
        layout = self._fitted.schema.layout
        if is_matrix and layout and len(layout.label_columns) == len(names):
            names = np.array(layout.label_columns)
        if (
            weights := as_sample_weight(sample_weight, len(rows))
        ) is not None and not weights.any():
            raise InputError(NO_WEIGHT)
        return replace(rows, labels=replace(labels, names=names.tolist()), sample_weight=weights)

    @property
    def classes_(self) -> np.ndarray:
        return self._fitted.classes

    @property
    def threshold_(self) -> float | None:
        """The probability from which the positive class is given, or else any answer; or None."""
        return self._fitted.decision.min_probability

    def predict(self, X: Any, min_probability: float | None = None) -> Any:
        """Return labels or, for multilabel, each row's labels in the form that y had. A label that
        is less likely than `min_probability`, or the model's own threshold, is None or left out.
        With a positive class, that is the probability from which this class is given. Under any
        threshold above 0, a text that is like none in training gets no label."""
        model, batch, threads = self._scoring(X)
        model = model.with_min_probability(min_probability)
        decision, may_answer = model.decision, model.may_answer(batch)
        if unfamiliar := np.count_nonzero(~model.are_familiar(batch)):
            warn_of({familiarity.NOTE: int(unfamiliar)})
        if decision.multilabel:
            indptr, ids, *_ = answers_for(model, batch, None, threads).of_rows(may_answer)
            return self._label_sets(model, indptr, ids)
        if (least := decision.abstains_below) is None:
            ids = best_classes(model, batch, threads)
        else:
            _, ids, p, _ = answers_for(model, batch, 1, threads, probabilities=True)
            assert p is not None
            may_answer &= p >= least
        if least is None and may_answer.all():
            return model.classes[ids]
        labels = model.classes[ids].astype(object)
        labels[~may_answer] = None
        return labels

    def _label_sets(self, model: Model, indptr: np.ndarray, ids: np.ndarray) -> Any:
        raise NotImplementedError

    def decision_function(self, X: Any) -> np.ndarray:
        """Return one score a row for two classes, and otherwise one for each class. That is w·x +
        b, or for a tree the logarithm of a probability."""
        model, batch, threads = self._scoring(X)
        scores = model.scorer.scores(batch, threads)
        if scores.shape[1] == 2 and not model.decision.multilabel:
            return scores[:, 1] - scores[:, 0]
        return scores[:, 0] if model.decision.binary else scores


def _has_probabilities(estimator: Classifier) -> bool:
    """Return whether it has them, which depends on any classifier that it wraps."""
    inner = getattr(estimator, "classifier", None)
    return inner is None or hasattr(inner, "predict_proba")


class Probabilistic(Classifier):
    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a column for each of `classes_`. Rows add up to 1 unless the model is
        multilabel."""
        return Model.probabilities(*self._scoring(X))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        return Model.probabilities(*self._scoring(X), log=True)

    def predict_top_k(self, X: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's k best labels and their probabilities, with no rows × classes
        matrix."""
        require(is_count(k), "k", k, "a positive integer")
        model, batch, threads = self._scoring(X)
        _, ids, probabilities, _ = answers_for(model, batch, k, threads, probabilities=True)
        assert probabilities is not None
        shape = len(batch), min(k, len(model.classes))
        return model.classes[ids.reshape(shape)], probabilities.reshape(shape)
