"""The Python side of the tokeniser: tokens, counts of hashed n-grams, and their spellings."""

import numpy as np

from fastlr.data.subset import Columns
from fastlr.featurisers.tokeniser.unicode import TABLE, foldable
from fastlr.kernels import tokens
from fastlr.kernels.rows import Rows
from fastlr.parts.batch import Batch, Texts, read_only

_WORDS_ONLY = tokens.Grams(1, 0, 0, 1, 1, 1)
_LONGEST_NAME = 48


def _features_a_byte(grams: tokens.Grams) -> int:
    return grams.words + (grams.longest - grams.shortest + 1) * bool(grams.longest)


def _work(texts: Texts, grams: tokens.Grams) -> tokens.Work:
    room = 3 + int(len(texts.utf8) if len(texts) < 2 else np.diff(texts.indptr).max())
    features = room * _features_a_byte(grams)
    slots = max(min(features, grams.buckets) * 2, 1024 if len(texts) < 2 else 1 << 15)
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
    texts = foldable(Texts.of([text]))
    work = _work(texts, _WORDS_ONLY)
    length, count = tokens.split(read_only(texts.utf8), 0, len(texts.utf8), work)
    folded = work.characters[:length].astype("<u4").tobytes().decode("utf-32-le")
    starts = work.starts[: count + 1].tolist()
    return [folded[starts[k] : starts[k + 1]].rstrip(" ") for k in range(count)]


def count(texts: Texts, grams: tokens.Grams) -> Batch:
    texts = foldable(texts)
    room = 1 + (len(texts.utf8) + 2 * len(texts)) * _features_a_byte(grams)
    out = Rows(np.empty_like(texts.indptr), np.empty(room, np.int32), np.empty(room, np.float32))
    tokens.count(read_only(texts.utf8), texts.indptr, grams, _work(texts, grams), out)
    used = out.indptr[-1]
    return Batch(
        indptr=out.indptr,
        indices=out.indices[:used].copy(),
        values=out.values[:used].copy(),
        width=grams.buckets,
        labels=texts.labels,
        keys=texts.keys,
    )


def spell(texts: Texts, grams: tokens.Grams, wanted: Columns) -> tuple[np.ndarray, np.ndarray]:
    """For each wanted bucket, the n-gram of these texts that fills it, and how sure that is."""
    texts = foldable(texts)
    names, votes = (
        np.zeros((len(wanted), _LONGEST_NAME), np.uint32),
        np.zeros(len(wanted), np.int32),
    )
    work = _work(texts, grams)
    tokens.spell(read_only(texts.utf8), texts.indptr, grams, work, wanted.places, names, votes)
    return names.view(f"U{_LONGEST_NAME}")[:, 0], votes


def readable(names: np.ndarray, buckets: np.ndarray, grams: tokens.Grams) -> list[str]:
    """Character n-grams go in brackets, which also shows the blanks at their ends."""
    pairs = zip(names.tolist(), buckets.tolist(), strict=True)
    return [name if bucket < grams.word_end else f"[{name}]" for name, bucket in pairs]
