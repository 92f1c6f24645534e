"""The Python side of the tokeniser: Unicode, optional cleaning, and the calls of its kernels.

Texts are compared after NFKC and case folding. For most characters that is one entry of a table,
which is filled a page at a time as scripts turn up. Only a word with marks that compose or change
places goes through `unicodedata`.
"""

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.vocabulary import SortedTally, Subset
from fastlr.errors import InputError, missing_extra
from fastlr.featurise import tokeniser_kernel
from fastlr.kernels.arrays import Rows, offsets, read_only
from fastlr.kernels.simd import BYTES
from fastlr.parse import spans
from fastlr.parse.spans import Spans
from fastlr.parts.columns import Strings, numpy_mask
from fastlr.settings.recipe import Grams, Recipe

_UNSPACED = (
    (0x0E00, 0x0EFF),  # Thai, Lao
    (0x0F00, 0x109F),  # Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3000, 0x312F),  # kana, Bopomofo
    (0x31F0, 0x9FFF),  # Han
    (0xF900, 0xFAFF),
    (0x20000, 0x3FFFF),
)
_ZERO_WIDTH_JOINER = 0x200D
_FIRST_SCRIPT = 0x370  # past the marks that all scripts share
_INVISIBLE = re.compile("[\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_LONG_RUN = 500
_MANY_MARKS = re.compile(r"[^\w\s\x00-\xff]{32,}")

TABLE = np.zeros(0x110000, np.uint32)

_WORDS_ONLY = Grams(1, 0, 0, 1, 1, 1)
_LONGEST_NAME = 48
_LONG_TEXT, _PIECE, _OVERLAP = 1 << 20, 1 << 18, 1 << 10  # bytes
_SPARE_TOKENS = 16  # in an overlap, for a stop phrase that is cut
_SPARE = 2 * BYTES

NAME = f"U{_LONGEST_NAME}"

_URL = re.compile(r"(?i)\b(?:https?://|www\.)\S+")
_HANDLE = re.compile(r"(?<!\w)@\w+")
_MAY_BE_DROPPED = r"(?i)://|www\.|@"
_PLACES_A_STOP_WORD = 16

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


def _in_canonical_order(run: re.Match[str]) -> str:
    groups = itertools.groupby(run[0], lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)


def _presorted(text: str) -> str:
    """Decompose a text and sort its marks, which `unicodedata` does in quadratic time."""
    pieces = (text[at : at + _LONG_RUN] for at in range(0, len(text), _LONG_RUN))
    decomposed = "".join(unicodedata.normalize("NFKD", piece) for piece in pieces)
    return _MANY_MARKS.sub(_in_canonical_order, decomposed)


def fold(text: str, longest_run: float = math.inf) -> str:
    """Fold a text's letter case and forms. `longest_run` is the most characters between two blanks,
    if that is known."""
    text = _INVISIBLE.sub("", text.replace("\u2019", "'"))
    is_long = min(len(text), longest_run) > _LONG_RUN
    text = _presorted(text) if is_long and not text.isascii() else text
    # Turkish İ becomes a plain i only once composed, so that all its spellings fold alike.
    composed = unicodedata.normalize("NFKC", text).replace("\u0130", "i")
    return unicodedata.normalize("NFKC", composed.casefold())


def kind_of(character: str) -> int:
    point, category = ord(character), unicodedata.category(character)
    if character.isspace() or category == "Cc" or point == 0x200B:
        return tokeniser_kernel.SPACE
    if point == _ZERO_WIDTH_JOINER:
        return tokeniser_kernel.JOINER
    if category[0] == "M" or category == "Cf" or 0x1F3FB <= point <= 0x1F3FF:  # skin tones
        return tokeniser_kernel.MARK
    if 0x1F1E6 <= point <= 0x1F1FF:
        return tokeniser_kernel.FLAG
    if (category[0] in "LN" or character == "_") and not any(a <= point <= b for a, b in _UNSPACED):
        return tokeniser_kernel.WORD
    return tokeniser_kernel.SINGLE


@functools.cache
def _composing(block: int) -> set[int]:
    """Return the marks that join the character before them, in a block of 256 code points. From
    `_FIRST_SCRIPT` on, such a pair and the character that it makes lie in one block."""
    pairs = (unicodedata.decomposition(chr(k)).split() for k in range(block << 8, block + 1 << 8))
    return {int(pair[1], 16) for pair in pairs if len(pair) == 2 and pair[0][0] != "<"}


def _is_stable(point: int, folded: str) -> bool:
    """Return whether it folds alike beside any character but a mark."""
    if len(folded) != 1 or "\u1160" <= folded <= "\u11ff":  # Hangul's vowels and finals join too
        return False
    if all(unicodedata.category(x)[0] != "M" for x in (chr(point), folded)):
        return True
    return folded == chr(point) and point >= _FIRST_SCRIPT and point not in _composing(point >> 8)


def _entry(point: int) -> int:
    is_stable = _is_stable(point, folded := fold(chr(point)))
    character = folded if is_stable else chr(point)
    kind = kind_of(character)
    code = (
        ord(" " if kind == tokeniser_kernel.SPACE else character)
        | kind << tokeniser_kernel.KIND_SHIFT
    )
    if not is_stable:
        return code | tokeniser_kernel.UNSTABLE
    return code | tokeniser_kernel.ORDERED if unicodedata.combining(character) else code


def _fill(points: range) -> None:
    TABLE[points.start : points.stop] = [_entry(point) for point in points]


_fill(range(0x80))


def _unstable_runs(texts: Strings) -> np.ndarray:
    runs = np.empty((len(texts.utf8) // 2, 2), np.int64)  # pages that stay untouched cost nothing
    while True:
        pages = np.zeros(len(TABLE) >> tokeniser_kernel.PAGE_BITS, bool)
        count = tokeniser_kernel.survey(texts.utf8, texts.indptr, TABLE, pages, runs)
        if not pages.any():
            return runs[:count]
        for page in np.flatnonzero(pages).tolist():
            _fill(range(page << tokeniser_kernel.PAGE_BITS, page + 1 << tokeniser_kernel.PAGE_BITS))


def foldable(texts: Strings) -> Strings:
    """Return the same texts in a form that `TABLE` folds character by character."""
    if texts.utf8.max(initial=0) < 0x80 or not len(runs := _unstable_runs(texts)):
        return texts
    # Nothing composes across a blank, so all runs are folded at once. A NUL is a blank too.
    joined = spans.joined_by_row([Spans(texts.utf8, *runs.T), "\0"], len(runs))
    folded = Strings.of([fold(joined.text.tobytes().decode(), np.diff(runs).max())])
    _unstable_runs(folded)  # normalising may have brought in new pages
    edges = np.concatenate([[0], runs.ravel(), [len(texts.utf8)]])
    ends = np.flatnonzero(folded.utf8 == 0)
    replacements = Spans(folded.utf8, np.append(0, ends[:-1] + 1), ends)
    pieces = Spans(texts.utf8, edges[:-1], edges[1:])
    indptr, utf8 = pieces.with_rows(np.arange(1, len(edges) - 1, 2), replacements).gathered()
    before = 2 * np.searchsorted(runs[:, 1], texts.indptr, "right")
    return Strings(read_only(texts.indptr - edges[before] + indptr[before]), read_only(utf8))


def _features_a_byte(grams: Grams) -> int:
    return grams.words + (grams.longest - grams.shortest + 1 if grams.longest else 0)


def _work(texts: Strings, grams: Grams) -> tokeniser_kernel.Work:
    longest = int(len(texts.utf8) if texts.rows < 2 else np.diff(texts.indptr).max())
    room, features = longest + _SPARE, (longest + 2) * _features_a_byte(grams)
    slots = max(min(features, grams.buckets) * 2, 1024 if texts.rows < 2 else 1 << 15)
    return tokeniser_kernel.Work(
        table=TABLE,
        characters=np.empty(room, np.uint32),
        starts=np.empty(room, np.int32),
        words=np.empty(room, np.uint64),
        folded=np.empty(room, np.uint8),
        offsets=np.empty(room, np.uint32),
        running=np.empty(room, np.uint64),
        features=np.empty(features + _SPARE, np.uint32),
        counts=np.empty(features + _SPARE, np.int32),
        waiting=np.empty(features + _SPARE, np.uint32),
        slots=np.empty(1 << (slots - 1).bit_length(), np.uint32),
    )


def _split(text: str) -> tuple[tokeniser_kernel.Work, int, int]:
    """Return the split text, and its numbers of characters and tokens."""
    texts = foldable(Strings.of([text]))
    work = _work(texts, _WORDS_ONLY)
    length, count = tokeniser_kernel.split(texts.utf8, 0, len(texts.utf8), work, 0)
    return work, length, count


def tokenize(text: str) -> list[str]:
    work, length, count = _split(text)
    folded = work.characters[:length].astype("<u4").tobytes().decode("utf-32-le")
    starts = work.starts[: count + 1].tolist()
    return [folded[starts[k] : starts[k + 1]].rstrip(" ") for k in range(count)]


def count_ngrams(texts: Strings, grams: Grams) -> Rows:
    texts = foldable(texts)
    room = 1 + (len(texts.utf8) + 2 * texts.rows) * _features_a_byte(grams)
    out = Rows(np.empty_like(texts.indptr), np.empty(room, np.int32), np.empty(room, np.float32))
    tokeniser_kernel.count(texts.utf8, texts.indptr, grams, _work(texts, grams), out)
    for entries in out[1:]:
        entries.resize(out.indptr[-1], refcheck=False)  # gives back the rest without a copy
    return out


def _count_in_pieces(utf8: np.ndarray, recipe: Recipe) -> Rows:
    """Count one long text in little memory. Its pieces overlap, and each overlap is subtracted,
    which also cancels the false n-grams at the cuts."""
    grams, tally, start = recipe.grams, SortedTally(), 0
    fewest = 2 * (grams.words + grams.longest) + _SPARE_TOKENS

    def cut(at: int) -> int:
        while at < len(utf8) and utf8[at] >> 6 == 2:  # within a character
            at += 1
        return min(at, len(utf8))

    def counts(start: int, stop: int) -> Rows:
        piece = Strings(read_only(np.array([0, stop - start], np.int64)), utf8[start:stop])
        return count_ngrams(cleaned(piece, recipe), grams)

    def has_whole_ngrams(rows: Rows) -> bool:
        return rows.values[rows.indices < grams.unigram_end].sum() > fewest

    while start < len(utf8):
        middle, size = cut(start + _PIECE), _OVERLAP
        while not has_whole_ngrams(
            shared := counts(middle, stop := cut(middle + size))
        ) and stop < len(utf8):
            size *= 4
        tally.add_counts(counts(start, stop), 1)
        if stop == len(utf8):
            break
        tally.add_counts(shared, -1)
        start = middle
    ids, times, _ = tally.census(1)
    return Rows(
        np.array([0, np.count_nonzero(times > 0)]),
        ids[times > 0],
        times[times > 0].astype(np.float32),
    )


def count_texts(texts: Strings, recipe: Recipe) -> Rows:
    """Clean the texts, and count their n-grams."""
    if len(texts.utf8) <= _LONG_TEXT or not len(
        long := np.flatnonzero(np.diff(texts.indptr) > _LONG_TEXT)
    ):
        return count_ngrams(cleaned(texts, recipe), recipe.grams)
    runs = []
    for start, stop in itertools.pairwise(np.union1d([0, texts.rows], [long, long + 1]).tolist()):
        own = Strings.from_arrow(texts.to_arrow()[start:stop])
        runs.append(
            _count_in_pieces(own.utf8, recipe) if start in long else count_texts(own, recipe)
        )
    lengths, *entries = zip(*((np.diff(x.indptr), *x[1:]) for x in runs), strict=True)
    return Rows(offsets(np.concatenate(lengths)), *map(np.concatenate, entries))


class Spelled(NamedTuple):
    """For each of some buckets."""

    names: np.ndarray  # its commonest n-gram
    votes: np.ndarray  # by how much that leads
    holders: np.ndarray  # the ids of some distinct rows that have it, and then 0s

    def merged(self, other: "Spelled") -> "Spelled":
        is_same, is_better = self.names == other.names, other.votes > self.votes
        holders = np.where((is_better & ~is_same)[:, None], other.holders, self.holders)
        short = np.flatnonzero(is_same & ~self.holders.all(axis=1) & other.holders.any(axis=1))
        both = np.sort(np.hstack([self.holders[short], other.holders[short]]))
        both[:, 1:] *= both[:, 1:] != both[:, :-1]
        holders[short] = np.sort(both)[:, holders.shape[1] :]
        votes = np.where(is_same, self.votes + other.votes, np.maximum(self.votes, other.votes))
        return Spelled(np.where(is_better, other.names, self.names), votes, holders)


def spell(texts: Strings, grams: Grams, wanted: Subset, ids: np.ndarray, rows: int) -> Spelled:
    """Spell the wanted buckets, and find up to so many `rows` that have each."""
    texts = foldable(texts)
    names = np.zeros((len(wanted), _LONGEST_NAME), np.uint32)
    votes, holders = np.zeros(len(wanted), np.int32), np.zeros((len(wanted), rows), np.uint64)
    work = _work(texts, grams)
    tokeniser_kernel.spell(
        texts.utf8, texts.indptr, grams, work, wanted.lookup, ids, names, votes, holders
    )
    return Spelled(names.view(NAME)[:, 0], votes, holders)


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
    """Return the stop words that are several tokens, as "don't" is, and those tokens."""
    listed = () if isinstance(recipe.stop_words, str) else recipe.stop_words or ()
    return {word: tokens for word in listed if len(tokens := tokenize(word)) > 1}


def phrases_by_start(recipe: Recipe) -> dict[str, list[list[str]]]:
    """Return the stop phrases by their first token, longest first."""
    phrases: dict[str, list[list[str]]] = {}
    for phrase in sorted(phrases_of(recipe).values(), key=len, reverse=True):
        phrases.setdefault(phrase[0], []).append(phrase)
    return phrases


def stop_words_of(recipe: Recipe) -> set[str]:
    listed = _ENGLISH.split() if recipe.stop_words == "english" else recipe.stop_words or ()
    return set(map(fold, listed))


def dropped_by(recipe: Recipe) -> list[re.Pattern[str]]:
    return ([_URL] if recipe.drop_urls else []) + ([_HANDLE] if recipe.drop_handles else [])


@functools.lru_cache(maxsize=8)
def _stop_table(recipe: Recipe) -> np.ndarray:
    words = [word for word in stop_words_of(recipe) if tokenize(word) == [word]]
    phrases = [_split(phrase) for phrase in (*words, *phrases_of(recipe))]
    table = np.zeros(_PLACES_A_STOP_WORD << sum(x[2] for x in phrases).bit_length(), np.uint64)
    for work, _, count in phrases:
        tokeniser_kernel.list_phrase(work.words[1 : count + 1], table)
    return table


def _without_stop_words(texts: Strings, recipe: Recipe) -> Strings:
    """Return the other tokens of each text, with a blank after each."""
    texts = foldable(texts)
    ends, out = np.empty_like(texts.indptr), np.empty(3 * len(texts.utf8) + 1, np.uint8)
    work = _work(texts, _WORDS_ONLY)
    tokeniser_kernel.drop_listed(texts.utf8, texts.indptr, _stop_table(recipe), work, ends, out)
    return Strings(read_only(ends), read_only(out[: ends[-1]]))


def _without_patterns(texts: Strings, patterns: list[re.Pattern[str]]) -> Strings:
    import pyarrow.compute as pc

    rows = np.flatnonzero(numpy_mask(pc.match_substring_regex(texts.to_arrow(), _MAY_BE_DROPPED)))
    own = list(map(texts.text, rows.tolist()))
    for pattern in patterns:
        own = [pattern.sub(" ", text) for text in own]
    return Spans.of(texts).with_rows(rows, Spans.spelling(own)).gathered()


def cleaned(texts: Strings, recipe: Recipe) -> Strings:
    if patterns := dropped_by(recipe):
        texts = _without_patterns(texts, patterns)
    if recipe.stop_words or recipe.stem:
        texts = _without_stop_words(texts, recipe)
    if not recipe.stem:
        return texts
    stem = _stemmer(recipe.stem).stemWords
    return Strings.of([" ".join(stem(texts.text(k).split(" ")[:-1])) for k in range(texts.rows)])


def cleaned_tokens(texts: Sequence[str], recipe: Recipe) -> list[list[str]]:
    strings = cleaned(Strings.of(texts), recipe)
    return [tokenize(strings.text(row)) for row in range(strings.rows)]
