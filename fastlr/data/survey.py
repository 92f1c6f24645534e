"""What one look at all rows gives: sums, and a sample whose size does not grow with them.

A row's key decides whether it is drawn. A text's key is its hash, so the order of texts changes
nothing.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.parts.columns import Strings
from fastlr.parts.part import P, Part
from fastlr.parts.records import TEXT_COLUMN, Records

_SAMPLED_ROWS, _SAMPLED_BYTES = 1 << 16, 24 << 20


def uniform(keys: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each row. A sample of a share s is the rows whose numbers are
    below s.

    Folds go by ranges of keys, so a key is scrambled first.
    """
    return keys * np.uint32(0x9E3779B1) / 2.0**32


def is_drawn(share: float, part: Part) -> np.ndarray:
    return uniform(part.row_keys) < share


def drawn(part: P, share: float) -> P:
    """Return the rows of `part` that are in the sample of this share."""
    return part if share >= 1 else part.take(is_drawn(share, part))


def power_of_two_share(*ratios: float) -> float:
    """Return the largest power of two up to 1 and each ratio. So a few more bytes change no
    sample."""
    return 2.0 ** math.floor(math.log2(min(1, *ratios)))


def sample_share(rows: int, size: int) -> float:
    return power_of_two_share(_SAMPLED_ROWS / max(rows, 1), _SAMPLED_BYTES / max(size, 1))


def is_plain_text(part: Part) -> bool:
    return isinstance(part, Records) and TEXT_COLUMN in part.columns.arrays


def keys_of_texts(texts: Strings) -> np.ndarray:
    from fastlr.kernels.hashing import crc32  # so that a model can be described without Numba

    crc32(texts.utf8, texts.indptr, keys := np.empty(texts.rows, np.uint32))
    return keys


class LabelCounts(NamedTuple):
    names: Counter[Any]
    rows: int
    unlabelled: int
    has_several: bool  # whether some row has

    @staticmethod
    def of(part: Part) -> "LabelCounts":
        labels = part.known_labels
        sizes, each = np.bincount(labels.ids, minlength=len(labels.names)), labels.per_row
        names = Counter(dict(zip(labels.names, sizes.tolist(), strict=True)))
        return LabelCounts(names, len(each), int((each == 0).sum()), bool((each > 1).any()))

    @staticmethod
    def joined(parts: Iterable["LabelCounts"]) -> "LabelCounts":
        """Return the sum of `parts`."""
        names, rows, unlabelled, has_several = Counter[Any](), 0, 0, False
        for part in parts:
            names.update(part.names)
            rows, unlabelled = rows + part.rows, unlabelled + part.unlabelled
            has_several |= part.has_several
        return LabelCounts(names, rows, unlabelled, has_several)


def _drawn_once(part: P, share: float) -> P:
    """Return the sample, with one copy of each text: a text that fills half the file must not fill
    it."""
    if share >= 1 or not is_plain_text(part):
        return drawn(part, share)
    rows, wanted = np.flatnonzero(is_drawn(share, part)), np.zeros(len(part), bool)
    wanted[rows[np.unique(part.row_keys[rows], return_index=True)[1]]] = True
    return part.take(wanted)


def keyed_sample_of(part: Part, share: float) -> Part:
    if isinstance(part, Records) and is_plain_text(part):
        part = replace(part, keys=keys_of_texts(part.texts))
    return _drawn_once(part, share)


def joined_sample(samples: Iterable[Part], share: float) -> Part:
    """Join the samples of all parts, with one copy of each text."""
    found = list(samples)
    return _drawn_once(found[0].concatenate(found), share)
