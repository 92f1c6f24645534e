"""The bases of the estimators of texts and tables, which make their own features."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fastlr.data.corpus import Corpus, keyed_by_number
from fastlr.data.dataset import Dataset, in_memory
from fastlr.data.groups import with_groups
from fastlr.errors import DataWarning, InputError
from fastlr.estimators.base import Estimator, Probabilistic
from fastlr.estimators.inputs import Y, as_groups, as_list, as_sample_weight, text_target
from fastlr.estimators.label_lists import LabelLists
from fastlr.estimators.linear import Linear, LogisticRegression
from fastlr.estimators.vectorizer import featurise
from fastlr.featurise.featuriser import Featuriser
from fastlr.loading import encoder_of
from fastlr.metrics.classes import numbered_labels
from fastlr.model import explain, familiarity
from fastlr.model.answers import answers_for, best_classes
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher
from fastlr.parts.records import Records
from fastlr.runtime.tasks import thread_count
from fastlr.settings.checks import is_count, require
from fastlr.settings.plan import make_plan
from fastlr.train import train
from fastlr.training.callbacks import Callbacks
from fastlr.update.recalibration import recalibrated


class TrainingLabels(NamedTuple):
    fields: dict[str, Any]  # for the rows
    corpus: Callable[[Dataset[Any]], Corpus]  # of those rows
    is_matrix: bool = False  # whether y has a 0 or 1 for each label


class Featurising(Estimator):
    classifier: Linear | None
    target_precision: float | None = None  # for pickles of the first release
    max_size: int | str | None = None
    encoder: Any = None
    positive: Any = None
    target_recall: float | None = None

    def _records(self, X: Any) -> Records:
        raise NotImplementedError

    def _stand_ins(self) -> dict[str, object]:
        """Return the estimator that replaces each None parameter once one of its own is set."""
        return {"classifier": LogisticRegression(C="auto")}

    def _given(self) -> dict[str, Any]:
        classifier = self.classifier
        require(isinstance(classifier, Linear | None), "classifier", classifier, "one of fastlr's")
        names = "positive", "target_precision", "target_recall", "max_size", "encoder"
        own = {name: getattr(self, name) for name in names}
        return own if classifier is None else classifier._given() | own

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `classifier__…` and `vectorizer__…` also work while those are None: they
        become `LogisticRegression(C="auto")` and `TextVectorizer()`."""
        for name, stand_in in self._stand_ins().items():
            is_none = params.get(name, getattr(self, name)) is None
            if is_none and any(key.startswith(f"{name}__") for key in params):
                params[name] = stand_in
        return super().set_params(**params)

    def _callbacks(self) -> Callbacks:
        return Callbacks() if self.classifier is None else self.classifier._callbacks()

    def _beam(self) -> int | None:
        return getattr(self.classifier, "beam", None)

    def _threads(self) -> int:
        return thread_count(getattr(self.classifier, "n_jobs", None))

    def _training_rows(self, X: Any) -> tuple[Records, Featuriser]:
        raise NotImplementedError

    def _batch_rows(self, X: Any) -> tuple[Records, Featuriser]:
        """Return the `_training_rows` of `partial_fit`, whose batches must all have one form."""
        return self._training_rows(X)

    def _target(self, y: Y, rows: int, *, is_batch: bool) -> TrainingLabels:
        raise NotImplementedError

    def _labelled(
        self,
        X: Any,
        y: Y,
        sample_weight: ArrayLike | None,
        *,
        groups: ArrayLike | None = None,
        for_folds: bool = False,
        is_batch: bool = False,
    ) -> tuple[Corpus, Featuriser, bool]:
        """Return what `_corpus` does, and whether y is a 0/1 matrix."""
        encoded = encoder_of(self._plan())
        records, featuriser = self._batch_rows(X) if is_batch else self._training_rows(X)
        if not len(records):
            raise InputError("there are no rows to train on")
        target = self._target(y, len(records), is_batch=is_batch)
        weights = as_sample_weight(sample_weight, len(records))
        records = replace(records, sample_weight=weights, **target.fields)
        records = keyed_by_number(records) if for_folds else records
        if groups is not None:
            records = with_groups(records, as_groups(groups, len(records)))
        if weights is not None and weights.any():
            records = records.without_zero_weights()  # or their words would enter the vocabulary
        corpus = target.corpus(in_memory(records.runs(), self._threads()))
        corpus = replace(corpus, has_groups=groups is not None)
        return corpus, encoded(featuriser), target.is_matrix

    def _corpus(
        self, X: Any, y: Y, sample_weight: ArrayLike | None, *, for_folds: bool = False
    ) -> tuple[Corpus, Featuriser]:
        return self._labelled(X, y, sample_weight, for_folds=for_folds)[:2]

    def fit(
        self, X: Any, y: Y, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Train on X. y has each row's grade or label, or its list of labels or 0/1 row.
        Rows with one value in `groups`, such as a customer's, stay on one side of every split."""
        plan = self._plan()
        corpus, featuriser, is_matrix = self._labelled(X, y, sample_weight, groups=groups)
        model = train(corpus, featuriser, plan, self._callbacks())
        return self._finish_fit(model.with_schema(indicator_labels=is_matrix or None))

    def partial_fit(
        self, X: Any, y: Y, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn these rows too, with the online solver. A batch may be one row, lack classes or
        bring new ones. `classes` names some that are still to come."""
        given = self._given()
        if given.get("solver", "auto") not in ("auto", "online") or given.get("perceptron"):
            raise InputError(
                "partial_fit needs a LogisticRegression with solver 'auto' or 'online'"
            )
        if self.max_size is not None:
            raise InputError("max_size leaves out what partial_fit needs; fit takes it")
        plan = make_plan(given | {"solver": "online"}).with_text_defaults()
        corpus, featuriser, is_matrix = self._labelled(X, y, sample_weight, is_batch=True)
        known = len(self._model.classes) if hasattr(self, "_model") else len(corpus.classes)
        if is_matrix and len(corpus.classes) != known:
            raise InputError(f"y has {len(corpus.classes)} columns, but the model {known} labels")
        if classes is not None and not (is_matrix or corpus.grade_range):
            corpus = corpus.with_classes(as_list(classes, "label"))
        return self._learn_online(corpus, featuriser, plan, indicator_labels=is_matrix or None)

    def calibrate(self, X: Any, y: Y, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the calibration, the threshold and `held_out_` again on these recent rows, which the
        model must not have learnt. The weights stay. It follows `positive` and the targets. If the
        result would be false or worse, it warns and changes nothing."""
        plan, model, records = self._plan(), self._whole, self._records(X)
        batch = featurise(model.featuriser, records, self._threads())
        batch = self._with_labels(familiarity.marked(batch, records, model), y, sample_weight)
        later, flaw = recalibrated(model, [batch], plan)
        if flaw:
            warnings.warn(f"{flaw}. The estimator stays as it was", DataWarning, stacklevel=2)
        return self if flaw else self._adopt(later)

    def _scoring(self, X: Any) -> tuple[Model, Batch, int]:
        self._fitted  # noqa: B018  # says so first if it is not fitted
        threads, model = self._threads(), self._model_for(records := self._records(X))
        batch = featurise(model.featuriser, records, threads)
        return model, familiarity.marked(batch, records, model), threads

    def top_features(self, n: int = 10) -> dict[Any, list[tuple[str, float]]]:
        """Return for each class the (feature, weight) pairs that speak most for it, strongest
        first. A graded model has the two classes "lower" and "upper"."""
        require(is_count(n), "n", n, "a positive integer")
        return explain.top_features(self._whole, n)


class FeaturisingClassifier(Featurising, Probabilistic):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _target(self, y: Y, rows: int, *, is_batch: bool) -> TrainingLabels:
        target, is_matrix = text_target(y, rows)
        return TrainingLabels(
            {"labels": target.labels}, lambda data: Corpus(data, *target[1:]), is_matrix
        )

    def _label_sets(self, model: Model, indptr: np.ndarray, ids: np.ndarray) -> Any:
        labels = model.classes[ids].tolist()
        lists = [labels[start:stop] for start, stop in itertools.pairwise(indptr.tolist())]
        return LabelLists(lists, len(model.classes)) if model.schema.indicator_labels else lists

    def score(self, X: Any, y: Y, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy. A multilabel row counts only if its whole set of labels is right.
        The label 1 matches the class "1" of a model from a file."""
        model, batch, threads = self._scoring(X)
        weights = as_sample_weight(sample_weight, len(batch))
        if not model.decision.multilabel:
            truth, place = as_list(y, "label"), Matcher(model.classes.tolist()).place_of_label
            if len(truth) != len(batch) or not truth:
                counts = f"{len(batch)} texts and {len(truth)} labels"
                raise InputError(f"inconsistent numbers of samples: {counts}")
            places = np.array(list(map(place, truth)))
            return float(np.average(best_classes(model, batch, threads) == places, weights=weights))
        named, matcher = self._with_labels(batch, y).known_labels, Matcher(model.classes.tolist())
        labels = numbered_labels(named, matcher, len(model.classes), Counter())
        indptr, ids, *_ = answers_for(model, batch, None, threads)
        pairs = zip(
            np.split(ids, indptr[1:-1]),
            np.split(labels.ids, labels.per_row.cumsum()[:-1]),
            strict=True,
        )
        return float(np.average([set(a) == set(b) for a, b in pairs], weights=weights))
