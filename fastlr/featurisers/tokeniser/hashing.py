"""Calling the tokeniser's kernels: tokens, counts of hashed n-grams, and their spellings."""

import numpy as np

from fastlr.data.subset import Subset
from fastlr.featurisers.tokeniser.unicode import TABLE, foldable
from fastlr.kernels import tokens
from fastlr.parts.columns import Strings
from fastlr.spec.arrays import Grams, Rows

_WORDS_ONLY = Grams(1, 0, 0, 1, 1, 1)
_LONGEST_NAME = 48

NAME = f"U{_LONGEST_NAME}"


def _features_a_byte(grams: Grams) -> int:
    return grams.words + (grams.longest - grams.shortest + 1) * bool(grams.longest)


def _work(texts: Strings, grams: Grams) -> tokens.Work:
    room = 3 + int(len(texts.utf8) if texts.rows < 2 else np.diff(texts.indptr).max())
    features = room * _features_a_byte(grams)
    slots = max(min(features, grams.buckets) * 2, 1024 if texts.rows < 2 else 1 << 15)
    return tokens.Work(
        table=TABLE,
        characters=np.empty(room, np.uint32),
        starts=np.empty(room, np.int32),
        words=np.empty(room, np.uint64),
        running=np.empty(room, np.uint64),
        features=np.empty(features, np.int32),
        slots=np.zeros(1 << (slots - 1).bit_length(), np.uint32),
    )


def tokenize(text: str) -> list[str]:
    texts = foldable(Strings.of([text]))
    work = _work(texts, _WORDS_ONLY)
    length, count = tokens.split(texts.utf8, 0, len(texts.utf8), work)
    folded = work.characters[:length].astype("<u4").tobytes().decode("utf-32-le")
    starts = work.starts[: count + 1].tolist()
    return [folded[starts[k] : starts[k + 1]].rstrip(" ") for k in range(count)]


def count(texts: Strings, grams: Grams) -> Rows:
    texts = foldable(texts)
    room = 1 + (len(texts.utf8) + 2 * texts.rows) * _features_a_byte(grams)
    out = Rows(np.empty_like(texts.indptr), np.empty(room, np.int32), np.empty(room, np.float32))
    tokens.count(texts.utf8, texts.indptr, grams, _work(texts, grams), out)
    used = out.indptr[-1]
    return Rows(out.indptr, out.indices[:used].copy(), out.values[:used].copy())


def spell(texts: Strings, grams: Grams, wanted: Subset) -> tuple[np.ndarray, np.ndarray]:
    """For each wanted bucket, the n-gram of these texts that fills it, and how sure that is."""
    texts = foldable(texts)
    names = np.zeros((len(wanted), _LONGEST_NAME), np.uint32)
    votes = np.zeros(len(wanted), np.int32)
    work = _work(texts, grams)
    tokens.spell(texts.utf8, texts.indptr, grams, work, wanted.lookup, names, votes)
    return names.view(NAME)[:, 0], votes
