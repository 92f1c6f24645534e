"""`TextClassifier` and `TextRegressor`: from labelled strings to a model that explains itself."""

import os
from typing import Any

from fastlr.estimators.featurising import Featurising, FeaturisingClassifier
from fastlr.estimators.inputs import as_records
from fastlr.estimators.linear import Linear
from fastlr.estimators.regressor import Regressor
from fastlr.estimators.vectorizer import TakesTexts, TextVectorizer
from fastlr.featurisers.ngrams import Ngrams
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.records import Records
from fastlr.spec.checks import require
from fastlr.spec.layout import Range


class OfTexts(Featurising, TakesTexts):
    vectorizer: TextVectorizer | None

    def _stand_ins(self) -> dict[str, Any]:
        return {**super()._stand_ins(), "vectorizer": TextVectorizer()}

    def _given(self) -> dict[str, Any]:
        vectorizer = self.vectorizer
        require(isinstance(vectorizer, TextVectorizer | None), "vectorizer", vectorizer, "fastlr's")
        return {**({} if vectorizer is None else vectorizer._given()), **super()._given()}

    def _training_rows(self, X: Any) -> tuple[Records, Ngrams]:
        return as_records(X), Ngrams()

    def _records(self, X: Any) -> Records:
        return as_records(X)

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The fitted vectoriser, whose parameters show what was chosen."""
        learnt = self._whole.featuriser.without_encoder
        if not (recipe := learnt.facts()["vectorizer"]):
            raise AttributeError(
                "this model takes its features as they are, and has no vectorizer_"
            )
        vectorizer = TextVectorizer(**recipe)
        vectorizer._featuriser, vectorizer._names = learnt, self._whole.names
        return vectorizer

    def explain(self, text: str, label: Any = None) -> Explanation:
        """The contributions that add up to the text's score for its best label, or for `label`."""
        return explain.explain(self._model_for(row := as_records([text])), row, label)


class TextClassifier(OfTexts, FeaturisingClassifier):
    """With no arguments it chooses its own features and C, and calibrates its probabilities.

    `vectorizer`, a `TextVectorizer`, fixes the features. `classifier`, a `LogisticRegression` or
    `Perceptron`, fixes the training options. Both are only read. A `LogisticRegression` brings its
    own default of C=1, which costs accuracy on text: give it `C="auto"` to keep the search.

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
        vectorizer: TextVectorizer | None = None,
        classifier: Linear | None = None,
        target_precision: float | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        positive: Any = None,
        target_recall: float | None = None,
    ) -> None:
        self.vectorizer = vectorizer
        self.classifier = classifier
        self.target_precision = target_precision
        self.max_size = max_size
        self.encoder = encoder
        self.positive = positive
        self.target_recall = target_recall


class TextRegressor(OfTexts, Regressor):
    """Learns a grade from texts: a rating, a share of votes or a score on a bounded scale.

    `grade_range`, such as (0, 5), has the ends of the scale, which predictions never leave. By
    default they are the least and the greatest label. The other parameters are `TextClassifier`'s.
    """

    def __init__(
        self,
        vectorizer: TextVectorizer | None = None,
        classifier: Linear | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        grade_range: Range | None = None,
    ) -> None:
        self.vectorizer = vectorizer
        self.classifier = classifier
        self.max_size = max_size
        self.encoder = encoder
        self.grade_range = grade_range
