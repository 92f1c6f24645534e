"""`TextVectorizer`: from strings to CSR."""

import sys
from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from fastlr.data.local import in_memory
from fastlr.data.validation import to_csr
from fastlr.errors import InputError
from fastlr.estimators.inputs import as_records, as_strings, runs_of, text_target
from fastlr.estimators.pickling import PicklesPlainly
from fastlr.featurisers.featuriser import Featuriser
from fastlr.featurisers.ngrams import Ngrams
from fastlr.featurisers.tokeniser import hashing
from fastlr.featurisers.tokeniser.cleaning import cleaner
from fastlr.featurisers.vocabulary import learn_vocabulary, with_naive_bayes
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.spec.plan import settings_of
from fastlr.spec.recipe import Recipe


class TakesTexts(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags


def featurise(learnt: Featuriser, texts: Any, threads: int) -> Batch:
    strings = as_strings(texts)
    runs = list(runs_of(strings))
    if len(runs) == 1:
        return learnt.transform(Records.of(strings))
    parts = in_threads(lambda run: learnt.transform(Records.of(strings[run])), runs, threads)
    return Batch.concatenate(list(parts))


class TextVectorizer(TransformerMixin, TakesTexts, PicklesPlainly):
    """Hashed word and character n-grams. docs/library.md describes each parameter."""

    _featuriser: Featuriser

    def __init__(
        self,
        *,
        ngrams: int = Recipe.ngrams,
        char_ngrams: tuple[int, int] | None = Recipe.char_ngrams,
        weighting: str = Recipe.weighting,
        norm: str | None = Recipe.norm,
        min_df: int = Recipe.min_df,
        n_features: int | None = Recipe.n_features,
        drop_handles: bool = Recipe.drop_handles,
        drop_urls: bool = Recipe.drop_urls,
        stop_words: Any = Recipe.stop_words,
        stem: str | None = Recipe.stem,
        n_jobs: int | None = None,
    ) -> None:
        self.ngrams = ngrams
        self.char_ngrams = char_ngrams
        self.weighting = weighting
        self.norm = norm
        self.min_df = min_df
        self.n_features = n_features
        self.drop_handles = drop_handles
        self.drop_urls = drop_urls
        self.stop_words = stop_words
        self.stem = stem
        self.n_jobs = n_jobs

    def _given(self) -> dict[str, Any]:
        return settings_of(Recipe, self.get_params())

    def _recipe(self) -> Recipe:
        return Recipe(**self._given())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_featuriser") or not self._recipe().learns

    def tokenize(self, text: str) -> list[str]:
        """The word tokens, folded and cleaned. A punctuation mark is a token too."""
        (text,), clean = as_strings([text]), cleaner(self._recipe())
        return hashing.tokenize(text if clean is None else clean(text))

    def fit(self, X: Any, y: Any = None) -> Self:
        if self._recipe().learns:
            self.fit_transform(X, y)
        else:
            self._featuriser = Ngrams(self._recipe())
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        recipe, strings = self._recipe(), as_strings(X)
        if not recipe.learns:
            return self.fit(strings).transform(strings)
        if not strings:
            raise InputError("there are no texts to fit")
        target = text_target(y, len(strings)) if recipe.weighting == "nb" else None
        parts = as_records(strings, target.labels if target else None)
        # The matrix has to fit in memory, so nothing on the way to it goes to disk.
        records = in_memory(parts, thread_count(self.n_jobs), sys.maxsize)
        ngrams, counts = learn_vocabulary(records, recipe)
        if not ngrams.n_features:
            raise InputError(f"no feature occurs in at least min_df={recipe.min_df} texts")
        if target:
            ngrams = with_naive_bayes(ngrams, counts.mixed(), len(target.classes))
        self._featuriser = ngrams
        return to_csr(Batch.concatenate(list(counts.each(ngrams.weigh))))

    def transform(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This TextVectorizer learns from texts: call fit first")
        learnt = getattr(self, "_featuriser", None) or Ngrams(self._recipe())
        return to_csr(featurise(learnt, X, thread_count(self.n_jobs)))
