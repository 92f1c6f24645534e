"""What the tokeniser knows of Unicode.

Texts are compared after NFKC and case folding. For most characters that is one entry of a table,
which is filled a page at a time as scripts turn up. Only a text with combining marks or the like
goes through `unicodedata`.
"""

import itertools
import re
import unicodedata

import numpy as np

from fastlr.kernels import tokens
from fastlr.parts.columns import Strings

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
_INVISIBLE = (0xAD, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2060, 0x206A), 0xFEFF)
_REPLACED = {0x2019: "'", **dict.fromkeys(_INVISIBLE, "")}
_LONG_RUN = 500
_MANY_MARKS = re.compile(r"[^\w\s\x00-\xff]{32,}")

TABLE = np.zeros(0x110000, np.uint32)


def _in_canonical_order(run: re.Match[str]) -> str:
    groups = itertools.groupby(run[0], lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)


def _presorted(text: str) -> str:
    """An equivalent text. `unicodedata` sorts a run of marks in quadratic time."""
    pieces = (text[at : at + _LONG_RUN] for at in range(0, len(text), _LONG_RUN))
    decomposed = "".join(unicodedata.normalize("NFKD", piece) for piece in pieces)
    return _MANY_MARKS.sub(_in_canonical_order, decomposed)


def fold(text: str) -> str:
    text = text.translate(_REPLACED)
    text = _presorted(text) if len(text) > _LONG_RUN and not text.isascii() else text
    # Turkish İ becomes a plain i only once composed, so that all its spellings fold alike.
    composed = unicodedata.normalize("NFKC", text).replace("\u0130", "i")
    return unicodedata.normalize("NFKC", composed.casefold())


def kind_of(character: str) -> int:
    point, category = ord(character), unicodedata.category(character)
    if character.isspace() or category == "Cc" or point == 0x200B:
        return tokens.SPACE
    if point == _ZERO_WIDTH_JOINER:
        return tokens.JOINER
    if category[0] == "M" or category == "Cf" or 0x1F3FB <= point <= 0x1F3FF:  # skin tones
        return tokens.MARK
    if 0x1F1E6 <= point <= 0x1F1FF:
        return tokens.FLAG
    if (category[0] in "LN" or character == "_") and not any(a <= point <= b for a, b in _UNSPACED):
        return tokens.WORD
    return tokens.SINGLE


def _entry(point: int) -> int:
    folded = fold(chr(point))
    stable = (
        len(folded) == 1
        and unicodedata.category(folded)[0] != "M"
        and not "\u1160" <= folded <= "\u11ff"  # Hangul vowels and finals join what precedes them
    )
    character = folded if stable else chr(point)
    kind = kind_of(character)
    code = ord(" " if kind == tokens.SPACE else character)
    return code | kind << tokens.KIND_SHIFT | (0 if stable else tokens.UNSTABLE)


def _fill(points: range) -> None:
    TABLE[points.start : points.stop] = [_entry(point) for point in points]


_fill(range(0x80))


def _unstable_rows(texts: Strings) -> np.ndarray:
    while True:
        pages = np.zeros(len(TABLE) >> tokens.PAGE_BITS, bool)
        unstable = np.empty(texts.rows, bool)
        tokens.survey(texts.utf8, texts.indptr, TABLE, pages, unstable)
        if not pages.any():
            return np.flatnonzero(unstable)
        for page in np.flatnonzero(pages).tolist():
            _fill(range(page << tokens.PAGE_BITS, page + 1 << tokens.PAGE_BITS))


def foldable(texts: Strings) -> Strings:
    """The same texts in a form that `TABLE` folds character by character."""
    if texts.utf8.tobytes().isascii() or not len(rows := _unstable_rows(texts)):
        return texts
    texts = texts.with_rows_replaced(rows, [fold(texts.text(row)) for row in rows.tolist()])
    _unstable_rows(texts)  # normalising may have brought in new pages
    return texts
