"""`TextClassifier`: from labelled strings to a model that explains itself."""

import itertools
from typing import Any, Self

import numpy as np

from fastlr.data.local import in_memory
from fastlr.errors import InputError
from fastlr.estimators.base import Probabilistic
from fastlr.estimators.inputs import as_list, as_records, as_strings, text_target
from fastlr.estimators.linear import Linear
from fastlr.estimators.vectorizer import TakesTexts, TextVectorizer, featurise
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.tasks import thread_count
from fastlr.spec.checks import is_count, require
from fastlr.spec.plan import make_plan
from fastlr.training.pipeline import Corpus
from fastlr.training.progress import Watch
from fastlr.training.text_defaults import train_text


class TextClassifier(Probabilistic, TakesTexts):
    """With no arguments it chooses its own features and C, and calibrates its probabilities.

    `vectorizer`, a `TextVectorizer`, fixes the features. `classifier`, a `LogisticRegression` or
    `Perceptron`, fixes the training options. Both are only read.
    """

    def __init__(
        self, vectorizer: TextVectorizer | None = None, classifier: Linear | None = None
    ) -> None:
        self.vectorizer = vectorizer
        self.classifier = classifier

    def _given(self) -> dict[str, Any]:
        vectorizer, classifier = self.vectorizer, self.classifier
        require(isinstance(vectorizer, TextVectorizer | None), "vectorizer", vectorizer, "fastlr's")
        require(isinstance(classifier, Linear | None), "classifier", classifier, "one of fastlr's")
        halves = (half._given() for half in (vectorizer, classifier) if half is not None)
        return {name: value for given in halves for name, value in given.items()}

    def _watch(self) -> Watch:
        return Watch() if self.classifier is None else self.classifier._watch()

    def _beam(self) -> int | None:
        return getattr(self.classifier, "beam", None)

    def _threads(self) -> int:
        return thread_count(getattr(self.classifier, "n_jobs", None))

    def fit(self, X: Any, y: Any) -> Self:
        """X is texts. y has a label for each or, for multilabel, a list of labels."""
        plan, strings = make_plan(self._given(), text=True), as_strings(X)
        if not strings:
            raise InputError("there are no rows to train on")
        labels, classes, multilabel = text_target(y, len(strings))
        corpus = Corpus(
            in_memory(as_records(strings, labels), self._threads()), classes, multilabel
        )
        return self._finish_fit(train_text(corpus, plan, self._watch()))

    def _rows(self, X: Any) -> tuple[Batch, int]:
        learnt, threads = self._fitted.featuriser, self._threads()
        assert learnt is not None
        return featurise(learnt, X, threads), threads

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The fitted vectoriser, whose parameters show what was chosen."""
        learnt = self._fitted.featuriser
        assert learnt is not None
        vectorizer = TextVectorizer(**learnt.settings())
        vectorizer._featuriser = learnt
        return vectorizer

    def predict(self, X: Any) -> Any:
        """An array of labels or, for multilabel, a list of lists, best label first."""
        model = self._fitted
        batch, threads = self._rows(X)
        if not model.decision.multilabel:
            return model.classes[model.best(batch, threads)]
        indptr, ids, _ = model.answers(batch, None, threads)
        labels = model.classes[ids].tolist()
        return [labels[start:stop] for start, stop in itertools.pairwise(indptr.tolist())]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. A multilabel row counts only if its whole set of labels is right."""
        if not self._fitted.decision.multilabel:
            return float(super().score(X, as_list(y, "label"), sample_weight))
        predicted = self.predict(X)
        labels, classes, _ = text_target(y, len(predicted))
        truth = np.split(classes[labels.ids], np.cumsum(labels.per_row)[:-1])
        right = [set(a) == set(b.tolist()) for a, b in zip(predicted, truth, strict=True)]
        return float(np.average(right, weights=sample_weight))

    def top_features(self, n: int = 10) -> dict[Any, list[tuple[str, float]]]:
        """For each class, the (feature, weight) pairs that speak most for it, strongest first."""
        require(is_count(n), "n", n, "a positive integer")
        return explain.top_features(self._fitted, n)

    def explain(self, text: str, label: Any = None) -> Explanation:
        """The contributions that add up to the text's score for its best label, or for `label`."""
        return explain.explain(self._fitted, Records.of(as_strings([text])), label)
