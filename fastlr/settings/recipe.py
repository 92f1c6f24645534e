"""How texts become features: the settings, before anything is learnt."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fastlr.settings.checks import is_count, is_flag, require
from fastlr.settings.options import WEIGHTINGS

_LONGEST_NGRAM = 8
_MOST_BUCKETS = 1 << 24
# Where the buckets are the features, each costs a weight; a vocabulary keeps only those in use.
_FEATURE_BUCKETS = 1 << 20


class Grams(NamedTuple):
    words: int  # word n-grams of 1 to this many tokens
    shortest: int  # character n-grams; there are none if `longest` is 0
    longest: int
    # Single words, longer word n-grams and character n-grams each have their own buckets.
    unigram_end: int
    word_end: int
    buckets: int


@dataclass(frozen=True)
class Recipe:
    ngrams: int = 2
    char_ngrams: tuple[int, int] | None = None
    weighting: str = "tfidf"
    norm: str | None = "l2"
    min_df: int = 1
    n_features: int | None = None
    drop_handles: bool = False
    drop_urls: bool = False
    stop_words: str | tuple[str, ...] | None = None
    stem: str | None = None

    def __post_init__(self) -> None:
        def check(name: str, holds: bool, wanted: str) -> None:
            require(holds, name, getattr(self, name), wanted)

        for name in "char_ngrams", "stop_words":
            value = getattr(self, name)
            if isinstance(value, list | set | frozenset):
                object.__setattr__(
                    self, name, tuple(value if isinstance(value, list) else sorted(value))
                )
        sizes, words, buckets = self.char_ngrams, self.stop_words, self.n_features
        is_pair = isinstance(sizes, tuple) and len(sizes) == 2 and all(map(is_count, sizes))
        rising = sizes is None or (is_pair and sizes[0] <= sizes[1] <= _LONGEST_NGRAM)
        check("char_ngrams", rising, f"None or (shortest, longest), at most {_LONGEST_NGRAM}")
        some = is_count(self.ngrams, 0 if sizes else 1) and self.ngrams <= _LONGEST_NGRAM
        check("ngrams", some, f"1 to {_LONGEST_NGRAM}, or 0 beside char_ngrams")
        check("weighting", self.weighting in WEIGHTINGS, f"one of {', '.join(WEIGHTINGS)}")
        check("norm", self.norm in (None, "l2", "balanced"), "None, 'l2' or 'balanced'")
        check("min_df", is_count(self.min_df), "a positive number of texts")
        fits = buckets is None or (is_count(buckets, 8) and buckets <= _MOST_BUCKETS)
        check("n_features", fits, f"None or 8 to {_MOST_BUCKETS:,}")
        for name in "drop_handles", "drop_urls":
            check(name, is_flag(getattr(self, name)), "True or False")
        listed = isinstance(words, tuple) and all(isinstance(word, str) for word in words)
        check("stop_words", listed or words in (None, "english"), "None, 'english' or a list")
        check("stem", self.stem is None or isinstance(self.stem, str), "None or a language")

    @property
    def has_factors(self) -> bool:
        return self.weighting in ("tfidf", "nb")

    @property
    def learns(self) -> bool:
        return self.has_factors or self.min_df > 1

    @cached_property
    def grams(self) -> Grams:
        buckets = int(self.n_features or (_MOST_BUCKETS if self.learns else _FEATURE_BUCKETS))
        shortest, longest = map(int, self.char_ngrams or (0, 0))
        word_end = buckets if not longest else (buckets // 2 if self.ngrams else 0)
        unigram_end = word_end // 4 if self.ngrams > 1 else word_end
        return Grams(int(self.ngrams), shortest, longest, unigram_end, word_end, buckets)
