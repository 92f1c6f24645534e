"""`TextClassifier` and `TextRegressor`: from labelled strings to a model that explains itself."""

import os
from typing import Any

from fastlr.estimators.featurising import Featurising, FeaturisingClassifier
from fastlr.estimators.inputs import Texts, as_records
from fastlr.estimators.linear import Linear
from fastlr.estimators.regressor import Regressor
from fastlr.estimators.vectorizer import TakesTexts, TextVectorizer
from fastlr.featurise.ngrams import Ngrams
from fastlr.model import explain
from fastlr.model.explain import Explanation
from fastlr.parts.records import Records
from fastlr.settings.checks import require
from fastlr.settings.layout import Range


class OfTexts(Featurising, TakesTexts):
    vectorizer: TextVectorizer | None

    def _stand_ins(self) -> dict[str, object]:
        return {**super()._stand_ins(), "vectorizer": TextVectorizer()}

    def _given(self) -> dict[str, Any]:
        vectorizer = self.vectorizer
        require(isinstance(vectorizer, TextVectorizer | None), "vectorizer", vectorizer, "fastlr's")
        return {**({} if vectorizer is None else vectorizer._given()), **super()._given()}

    def _training_rows(self, X: Texts) -> tuple[Records, Ngrams]:
        return as_records(X), Ngrams()

    def _records(self, X: Texts) -> Records:
        return as_records(X)

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The fitted vectoriser, whose parameters show what was chosen."""
        learnt = self._whole.featuriser.without_encoder
        if not isinstance(learnt, Ngrams):
            raise AttributeError(
                "this model takes its features as they are, and has no vectorizer_"
            )
        vectorizer = TextVectorizer(**learnt.settings())
        vectorizer._featuriser, vectorizer._names = learnt, self._whole.names
        return vectorizer

    def explain(self, text: str, label: object = None) -> Explanation:
        """Return the contributions that add up to the text's score for its best label, or for
        `label`."""
        return explain.explain(self._model_for(row := as_records([text])), row, label)


class TextClassifier(OfTexts, FeaturisingClassifier):
    """A classifier of texts that chooses its features and C, and calibrates its probabilities.

    Parameters
    ----------
    vectorizer : A `TextVectorizer` that fixes the features. By default they are chosen.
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
        vectorizer: TextVectorizer | None = None,
        classifier: Linear | None = None,
        target_precision: float | None = None,
        max_size: int | str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        positive: object = None,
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
    """A regressor from texts to a grade: a rating, a share of votes or a score on a bounded scale.

    Parameters
    ----------
    vectorizer : A `TextVectorizer` that fixes the features. By default they are chosen.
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
