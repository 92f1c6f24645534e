"""Optional cleaning before features are taken: handles, URLs, stop words and stems."""

import functools
import re
from collections.abc import Callable
from typing import Any

from fastlr.errors import InputError, missing_extra
from fastlr.featurisers.tokeniser.hashing import tokenize
from fastlr.featurisers.tokeniser.unicode import fold
from fastlr.parts.columns import Strings
from fastlr.spec.recipe import Recipe

_URL = re.compile(r"(?i)\b(?:https?://|www\.)\S+")
_HANDLE = re.compile(r"(?<!\w)@\w+")

# Function words. Negations are left out on purpose: they carry sentiment.
_ENGLISH = """
    a an the this that these those some any each such
    i me my mine myself we us our ours ourselves you your yours yourself yourselves
    he him his himself she her hers herself it its itself they them their theirs themselves
    am is are was were be been being have has had having do does did doing
    will would shall should can could may might
    and or as if because while than then so also
    at by for from in into of on onto to with about through during between
    what which who whom whose when where why how here there
"""


def _stemmer(language: str) -> Any:
    try:
        import Stemmer
    except ImportError as error:
        raise missing_extra("stemming", "stem") from error
    if language not in Stemmer.algorithms():
        raise InputError(f"stem must be one of {', '.join(Stemmer.algorithms())}, not {language!r}")
    return Stemmer.Stemmer(language)


@functools.lru_cache(maxsize=8)
def phrases_of(recipe: Recipe) -> dict[str, list[str]]:
    """The stop words that are several tokens, as "don't" is, and those tokens."""
    listed = () if isinstance(recipe.stop_words, str) else recipe.stop_words or ()
    return {word: tokens for word in listed if len(tokens := tokenize(word)) > 1}


def phrases_by_start(recipe: Recipe) -> dict[str, list[list[str]]]:
    """Those that start with each token, longest first."""
    phrases: dict[str, list[list[str]]] = {}
    for phrase in sorted(phrases_of(recipe).values(), key=len, reverse=True):
        phrases.setdefault(phrase[0], []).append(phrase)
    return phrases


def stop_words_of(recipe: Recipe) -> set[str]:
    listed = _ENGLISH.split() if recipe.stop_words == "english" else recipe.stop_words or ()
    return set(map(fold, listed))


def dropped_by(recipe: Recipe) -> list[re.Pattern[str]]:
    return [_URL] * bool(recipe.drop_urls) + [_HANDLE] * bool(recipe.drop_handles)


def _without_phrases(tokens: list[str], phrases: dict[str, list[list[str]]]) -> list[str]:
    kept, at = [], 0
    while at < len(tokens):
        found = (p for p in phrases.get(tokens[at], ()) if tokens[at : at + len(p)] == p)
        if (phrase := next(found, None)) is None:
            kept.append(tokens[at])
        at += 1 if phrase is None else len(phrase)
    return kept


def cleaner(recipe: Recipe) -> Callable[[str], str] | None:
    """None if the recipe cleans nothing. The function is for one thread."""
    if not (recipe.drop_urls or recipe.drop_handles or recipe.stop_words or recipe.stem):
        return None
    dropped, stop_words, phrases = (
        dropped_by(recipe),
        stop_words_of(recipe),
        phrases_by_start(recipe),
    )
    stemmer = _stemmer(recipe.stem) if recipe.stem else None

    def clean(text: str) -> str:
        for pattern in dropped:
            text = pattern.sub(" ", text)
        if not stop_words and stemmer is None:
            return text
        words = _without_phrases(tokenize(text), phrases) if phrases else tokenize(text)
        words = [word for word in words if word not in stop_words]
        return " ".join(words if stemmer is None else stemmer.stemWords(words))

    return clean


def cleaned(texts: Strings, recipe: Recipe) -> Strings:
    if (clean := cleaner(recipe)) is None:
        return texts
    return Strings.of([clean(texts.text(row)) for row in range(texts.rows)])
