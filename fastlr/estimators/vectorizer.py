"""`TextVectorizer`: from strings to CSR."""

import sys
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from fastlr.data.dataset import Dataset, in_memory
from fastlr.data.validation import to_csr
from fastlr.data.vocabulary import Frequencies
from fastlr.errors import InputError, warn_of
from fastlr.estimators.inputs import Texts, Y, as_records, as_texts, text_target
from fastlr.estimators.pickling import PicklesPlainly
from fastlr.featurise import tokeniser
from fastlr.featurise.featuriser import UNNAMED, Featuriser
from fastlr.featurise.fitting import fit_count, fit_factors
from fastlr.featurise.ngrams import Ngrams
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.settings.plan import settings_of
from fastlr.settings.recipe import Recipe

_SPELLED_RUNS, _MOST_SPELLED = 2, 50_000


class TakesTexts(BaseEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags


def featurise(learnt: Featuriser, records: Records, threads: int) -> Batch:
    notes: Counter[str] = Counter()
    runs, learnt = records.runs(), learnt.with_encoder(threads=threads).adapted(records, notes)
    batches = []
    for batch, noted in in_threads(learnt.transform_noting, runs, min(threads, len(runs))):
        batches.append(batch)
        notes.update(noted)
    warn_of(notes)
    return Batch.concatenate(batches)


def _spellings(learnt: Featuriser, runs: list[Records], threads: int) -> dict[int, str]:
    """Name the commonest features in a sample of the texts. All would cost more than the fit."""
    sample = in_memory(runs[:: -(-len(runs) // _SPELLED_RUNS)], threads)
    found = np.concatenate([batch.indices for batch in sample.each(learnt.transform)])
    features, texts = np.unique(found, return_counts=True)
    features = np.sort(features[np.argsort(-texts, kind="stable")[:_MOST_SPELLED]])
    spellings, rows = learnt.spellings(sample, features), sum(map(len, runs))
    names = zip(features.tolist(), (x.name(rows) for x in spellings), strict=True)
    return {feature: name for feature, name in names if name != UNNAMED}


class TextVectorizer(TransformerMixin, TakesTexts, PicklesPlainly):
    """A transformer from texts to a sparse matrix of hashed word and character n-grams.

    Parameters
    ----------
    ngrams : The most words in an n-gram, up to 8. 0 gives no word features.
    char_ngrams : The shortest and the longest character n-gram, such as (2, 5), or None.
    weighting : "count", "binary", "tfidf", or "nb" for the naive-Bayes log-count ratio.
    norm : "l2" scales each row to length 1, and None leaves it. "balanced" shares that length
        equally between words, longer word n-grams and character n-grams.
    min_df : Drop the features that fewer texts than this have.
    n_features : The number of hash buckets, up to 2²⁴.
    drop_handles : Whether to remove each `@name`.
    drop_urls : Whether to remove web addresses.
    stop_words : "english", which keeps negations, or a list of words to remove.
    stem : A Snowball language, such as "english". It needs the `stem` extra.
    n_jobs : The number of threads, or None for all cores.
    """

    _featuriser: Any
    _names: dict[int, str]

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
        stop_words: str | Sequence[str] | None = Recipe.stop_words,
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
        """Return the word tokens, folded and cleaned. A punctuation mark is a token too."""
        drops_phrases = getattr(getattr(self, "_featuriser", None), "drops_phrases", True)
        recipe = Ngrams(self._recipe(), drops_phrases=drops_phrases).applied_recipe
        return tokeniser.cleaned_tokens(as_texts([text]), recipe)[0]

    def _learn(self, records: Records, y: Y | None) -> Dataset[Batch]:
        """Learn the vocabulary and its factors, and return the texts' counts."""
        recipe, threads = self._recipe(), thread_count(self.n_jobs)
        if not len(records):
            raise InputError("there are no texts to fit")
        target = text_target(y, len(records))[0] if recipe.weighting == "nb" else None
        runs = replace(records, labels=target.labels if target else None).runs()
        # The matrix has to fit in memory, so nothing on the way to it goes to disk.
        data = in_memory(runs, threads, sys.maxsize)
        ngrams, counts = fit_count(Ngrams(recipe), data, Counter())
        if not ngrams.n_features:
            raise InputError(f"no feature occurs in at least min_df={recipe.min_df} texts")
        counts = counts.mixed()
        ngrams = fit_factors(ngrams, Frequencies(counts, len(target.classes) if target else 0))
        self._featuriser, self._names = ngrams, _spellings(ngrams, runs, threads)
        return counts

    def _fit_buckets(self, records: Records | None) -> None:
        self._featuriser, self._names = Ngrams(self._recipe()), {}
        if records:
            self._names = _spellings(self._featuriser, records.runs(), thread_count(self.n_jobs))

    def fit(self, X: Texts, y: Y | None = None) -> Self:
        if self._recipe().learns:
            self._learn(as_records(X), y)
        else:  # it needs no texts, so it takes none from an iterator
            self._fit_buckets(as_records(X) if isinstance(X, Sized) else None)
        return self

    def fit_transform(self, X: Texts, y: Y | None = None) -> Any:
        records = as_records(X)
        if not self._recipe().learns:
            self._fit_buckets(records)
            return to_csr(featurise(self._featuriser, records, thread_count(self.n_jobs)))
        counts = self._learn(records, y)
        return to_csr(next(counts.each(self._featuriser.weigh_batch, counts.threads)))

    def _learnt(self) -> Ngrams:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This TextVectorizer learns from texts: call fit first")
        return getattr(self, "_featuriser", None) or Ngrams(self._recipe())

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return a spelling for each column or, where none was kept, its hash bucket, as in
        `#1234`."""
        learnt = self._learnt()
        buckets = (
            range(learnt.n_features)
            if learnt.vocabulary is None
            else learnt.vocabulary.ids.tolist()
        )
        names = np.array([f"#{bucket}" for bucket in buckets], object)
        # Long spellings are cut, and so may be equal.
        columns = {
            name: k for k, name in getattr(self, "_names", {}).items() if name not in ("", UNNAMED)
        }
        names[list(columns.values())] = list(columns)
        return names

    def transform(self, X: Texts) -> Any:
        return to_csr(featurise(self._learnt(), as_records(X), thread_count(self.n_jobs)))
