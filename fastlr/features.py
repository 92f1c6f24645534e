"""The classic sentiment features: a few dense columns for each text."""

import collections
import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastlr.errors import InputError
from fastlr.estimators.inputs import Texts, Y, as_texts, text_target
from fastlr.estimators.vectorizer import TakesTexts, TextVectorizer
from fastlr.featurise.featuriser import ROWS_TO_SPELL
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.tokeniser import cleaned_tokens, fold

__all__ = ["ClassFrequencies", "LexiconFeatures"]

# Lexicons list "second-rate" and "a+" whole, so words here are longer than the tokeniser's.
_LETTER = r"[\w\u0300-\u036f\u0900-\u0963]"
_WORD = re.compile(rf"{_LETTER}+(?:(?:['-]|\*+){_LETTER}+)*(?:\+(?!\w))?")
_PRONOUNS = re.compile(
    r"(i|me|my|mine|myself|we|us|ours?|ourselves|you|yours?|yourself|yourselves)('\w+)?"
)

Lexicon = str | os.PathLike[str] | Iterable[str]


def _lexicon(source: Lexicon) -> frozenset[str]:
    if isinstance(source, str | os.PathLike):
        content = Path(source).read_bytes()
        try:
            source = content.decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{source}, line {line}: this is not UTF-8; read it yourself and pass the words"
            ) from error
    words = (fold(word).strip() for word in source)
    return frozenset(word for word in words if word and not word.startswith(";"))


class LexiconFeatures(TransformerMixin, TakesTexts):
    """Six columns: the counts of positive and of negative words, whether "no" occurs, the count of
    first- and second-person pronouns, whether "!" occurs, and ln(word count).

    Parameters
    ----------
    positive : The positive words: a list, or the path of a UTF-8 file with a word on each line and
        `;` before comments.
    negative : The negative words, in the same form.
    """

    def __init__(self, positive: Lexicon, negative: Lexicon) -> None:
        self.positive = positive
        self.negative = negative

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Texts, y: Y | None = None) -> Self:
        self.lexicons_ = _lexicon(self.positive), _lexicon(self.negative)
        return self

    def transform(self, X: Texts) -> np.ndarray:
        lexicons = getattr(self, "lexicons_", None) or map(_lexicon, (self.positive, self.negative))
        positive, negative = lexicons
        rows = []
        for text in map(fold, as_texts(X)):
            words = _WORD.findall(text)
            polar = [sum(word in lexicon for word in words) for lexicon in (positive, negative)]
            pronouns = sum(1 for word in words if _PRONOUNS.fullmatch(word))
            rows.append([*polar, "no" in words, pronouns, "!" in text, math.log(len(words) or 1)])
        return np.array(rows, float).reshape(-1, 6)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        return np.array(
            ["positive", "negative", "no", "pronouns", "exclamation", "log_words"], object
        )


def _hashed(word: str) -> str:
    return hashlib.blake2s(word.encode(), digest_size=8).hexdigest()


class ClassFrequencies(TransformerMixin, TakesTexts):
    """For each class, the summed training frequency of a text's distinct words.

    `classes_` gives the order of the columns: sorted, except that two classes come as (positive,
    negative), the positive one being the later in sorted order.

    Parameters
    ----------
    drop_handles : Whether to remove each `@name`.
    drop_urls : Whether to remove web addresses.
    stop_words : "english", which keeps negations, or a list of words to remove.
    stem : A Snowball language, such as "english". It needs the `stem` extra.
    """

    _drops_phrases = False  # for pickles of the first release

    def __init__(
        self,
        *,
        drop_handles: bool = False,
        drop_urls: bool = False,
        stop_words: str | Sequence[str] | None = None,
        stem: str | None = None,
    ) -> None:
        self.drop_handles = drop_handles
        self.drop_urls = drop_urls
        self.stop_words = stop_words
        self.stem = stem

    def _words(self, texts: Texts) -> list[list[str]]:
        recipe = TextVectorizer(**self.get_params())._recipe()
        recipe = Ngrams(recipe, drops_phrases=self._drops_phrases).applied_recipe
        tokens = cleaned_tokens(as_texts(texts), recipe)
        return [[t for t in text if unicodedata.category(t[0])[0] != "P"] for text in tokens]

    def fit(self, X: Texts, y: Y | None) -> Self:
        self._drops_phrases = True
        texts = self._words(X)
        (labels, classes, _), _ = text_target(y, len(texts))
        counters: list[collections.Counter[str]] = [collections.Counter() for _ in classes]
        rows = collections.Counter(word for text in set(map(tuple, texts)) for word in set(text))
        keys = {x: x if count >= ROWS_TO_SPELL else _hashed(x) for x, count in rows.items()}
        for row, label in zip(labels.rows, labels.ids, strict=True):
            counters[label].update(map(keys.__getitem__, texts[row]))
        order = slice(None, None, -1 if len(classes) == 2 else 1)
        self.classes_, self.frequencies_ = classes[order], counters[order]
        return self

    def transform(self, X: Texts) -> np.ndarray:
        check_is_fitted(self)
        distinct = ({*words, *map(_hashed, words)} for words in self._words(X))
        sums = [
            [sum(counts[word] for word in words) for counts in self.frequencies_]
            for words in distinct
        ]
        return np.array(sums, float).reshape(-1, len(self.classes_))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array([f"frequency_{label}" for label in self.classes_], object)
