"""`TextClassifier`: from labelled strings to a model that explains itself."""

from dataclasses import asdict
from typing import Any, Self

import numpy as np

from fastlr.data.local import in_memory
from fastlr.errors import InputError
from fastlr.estimators.base import Probabilistic
from fastlr.estimators.inputs import as_list, as_strings, labelled_parts, text_target
from fastlr.estimators.linear import Linear, LogisticRegression
from fastlr.estimators.vectorizer import TakesTexts, TextVectorizer, featurise
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.batch import Batch
from fastlr.runtime.tasks import thread_count
from fastlr.spec.options import is_count, require
from fastlr.spec.recipe import Recipe
from fastlr.training.text_defaults import Corpus, train_text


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

    def _settings(self) -> tuple[Recipe | None, Linear]:
        vectorizer, classifier = self.vectorizer, self.classifier
        require(isinstance(vectorizer, TextVectorizer | None), "vectorizer", vectorizer, "fastlr's")
        require(isinstance(classifier, Linear | None), "classifier", classifier, "one of fastlr's")
        recipe = vectorizer._recipe() if vectorizer else None
        return recipe, classifier or LogisticRegression(C="auto")

    def _threads(self) -> int:
        return thread_count(getattr(self.classifier, "n_jobs", None))

    def fit(self, X: Any, y: Any) -> Self:
        """X is texts. y has a label for each or, for multilabel, a list of labels."""
        recipe, classifier = self._settings()
        options, strings = classifier._options(), as_strings(X)
        if not strings:
            raise InputError("there are no rows to train on")
        labels, classes, multilabel = text_target(y, len(strings))
        corpus = Corpus(
            in_memory(labelled_parts(strings, labels), self._threads()), classes, multilabel
        )
        return self._finish_fit(train_text(corpus, recipe, options, classifier._watch()))

    def _rows(self, X: Any) -> tuple[Batch, int]:
        learnt, threads = self._fitted.featuriser, self._threads()
        assert learnt is not None
        return featurise(learnt, X, threads), threads

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The fitted vectoriser, whose parameters show what was chosen."""
        learnt = self._fitted.featuriser
        assert learnt is not None
        vectorizer = TextVectorizer(**asdict(learnt.recipe))
        vectorizer._featuriser = learnt
        return vectorizer

    def predict(self, X: Any) -> Any:
        """An array of labels or, for multilabel, a list of lists, best label first."""
        model = self._fitted
        batch, threads = self._rows(X)
        if not model.decision.multilabel:
            return model.classes[model.best(batch, threads)]
        parts = (model.label_sets(part, threads) for part in model.slices(batch))
        return [model.classes[ids].tolist() for sets in parts for ids in sets]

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
        return explain.explain(self._fitted, as_strings([text])[0], label)
