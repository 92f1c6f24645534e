"""The tokeniser and hasher against a plain Python version."""

import collections
import itertools
import re
import unicodedata
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from fastlr import TextVectorizer
from fastlr.export import standalone
from fastlr.featurise import tokeniser, tokeniser_kernel
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.tokeniser import fold, kind_of
from fastlr.kernels.arrays import offsets
from fastlr.parts.columns import Strings
from fastlr.settings.recipe import Grams, Recipe

MASK = 2**64 - 1
MIXER = 0x9E3779B97F4A7C15
# One letter for each kind: Space, Word, Other (a token by itself), Mark, Joiner, Flag.
TOKEN = re.compile(r"W[WMJ]*|(?:FM*F|[OMJF])(?:M|J[MJ]*O?)*")

TRICKY = "aB_1 .'’\n\xa0éÉe\u0301\u0323ßİΣςﬁＡ中文かな한\u1112\u1161ㅋㅠ"
TRICKY += "กิุ่ো\u09c7\u09be\u093c\u0651\u064e\u0654اनहिन्दी👍🏽❤\ufe0f\u200d\u200c\u00ad🇩🇪"
texts = st.one_of(
    st.text(TRICKY, max_size=30),
    st.text(st.characters(max_codepoint=0x3000, codec="utf-8"), max_size=20),
)


def kinds(text):
    return "".join(" SWOMJF"[kind_of(character)] for character in text)


def plain_tokens(text):
    folded = fold(text)
    return [folded[slice(*match.span())] for match in TOKEN.finditer(kinds(folded))]


def plain_buckets(items, seed, sizes, first, span):
    for n in sizes:
        for start in range(len(items) - n + 1):
            running = seed
            for item in items[start : start + n]:
                running = (running ^ item) * MIXER & MASK
                running ^= running >> 32
            yield first + (((running * MIXER & MASK) >> 32) * span >> 32)


def plain_counts(text, buckets):
    words = []
    for token in plain_tokens(text):
        words.append(0xCBF29CE484222325)
        for character in token:
            words[-1] = (words[-1] ^ ord(character)) * 0x100000001B3 & MASK
    folded = fold(text)
    blanked = "".join(
        " " if kind == "S" else c for c, kind in zip(folded, kinds(folded), strict=True)
    )
    characters = list(map(ord, re.sub(" +", " ", f" {blanked} "))) if words else []
    half = buckets // 2
    counts = collections.Counter(plain_buckets(words, 0xCBF29CE484222325, [1], 0, half // 4))
    counts.update(plain_buckets(words, 0xCBF29CE484222325, (2, 3), half // 4, half - half // 4))
    return counts + collections.Counter(
        plain_buckets(characters, 0x2545F4914F6CDD1D, (2, 3), half, half)
    )


@given(texts)
@example("\u0130\u0323")  # decomposing moves the dot below in between the I and its own dot
def test_tokens(text):
    assert tokeniser.tokenize(text) == plain_tokens(text)
    assert tokeniser.tokenize(unicodedata.normalize("NFD", text)) == plain_tokens(text)


@given(
    st.lists(texts | st.text("ab ", max_size=3000), max_size=4), st.sampled_from([8, 4096, 2**24])
)
def test_counts(documents, buckets):
    grams = Recipe(ngrams=3, char_ngrams=(2, 3), n_features=buckets).grams
    batch = tokeniser.count_ngrams(Strings.of(documents), grams)
    for row, text in enumerate(documents):
        entries = slice(*batch.indptr[row : row + 2])
        found = list(
            zip(batch.indices[entries].tolist(), batch.values[entries].tolist(), strict=True)
        )
        assert sorted(found) == sorted(plain_counts(text, buckets).items())


def test_a_character_that_composes_with_the_one_before_is_unstable():
    for point in range(0x20000):
        pair = unicodedata.decomposition(chr(point)).split()
        if len(pair) == 2 and pair[0][0] != "<" and unicodedata.is_normalized("NFC", chr(point)):
            assert tokeniser._entry(int(pair[1], 16)) & tokeniser_kernel.UNSTABLE


@given(
    st.lists(
        st.lists(texts | st.sampled_from(["x" * 300, " " * 300, "the end "])).map("".join),
        max_size=3,
    ),
    st.sampled_from([{}, {"char_ngrams": (1, 4)}, {"stop_words": ("the end", "a")}]),
)
def test_a_text_in_pieces_has_the_counts_of_the_whole(documents, settings):
    recipe, strings = Recipe(ngrams=3, **settings), Strings.of([x * 4 for x in documents])
    whole = tokeniser.count_texts(strings, recipe)
    with mock.patch.multiple(tokeniser, _LONG_TEXT=400, _PIECE=200, _OVERLAP=16):
        found = tokeniser.count_texts(strings, recipe)
    assert found.indptr.tolist() == whole.indptr.tolist()
    for own in itertools.starmap(slice, itertools.pairwise(whole.indptr)):
        a, b = (dict(zip(x.indices[own], x.values[own], strict=True)) for x in (whole, found))
        assert a == b


ASCII = st.text(st.characters(max_codepoint=127), max_size=70) | st.text("aZ_9 .", max_size=140)
MIXED = st.lists(ASCII | texts | st.integers(0, 200).map("w".__mul__), max_size=6).map("".join)


@given(st.lists(MIXED, max_size=4))
@example(
    ["a" * 64, "b" * 63 + "é", "c" * 64 + "é", "." * 128, "👍\u200d!", "é" + " " * 90 + "\u0301a"]
)
def test_vectors_find_the_words_that_single_characters_do(documents):
    """Beside character n-grams, the words come from the scalar tokeniser."""
    words = Grams(3, 0, 0, 1 << 22, 1 << 23, 1 << 23)
    both = words._replace(shortest=1, longest=1, buckets=1 << 24)
    found, scalar = (tokeniser.count_ngrams(Strings.of(documents), x) for x in (words, both))
    is_word = scalar.indices < words.buckets
    assert found.indptr.tolist() == offsets(is_word)[scalar.indptr].tolist()
    assert found.indices.tolist() == scalar.indices[is_word].tolist()
    assert found.values.tolist() == scalar.values[is_word].tolist()


def test_the_hash_is_pinned_because_saved_models_depend_on_it():
    vectorizer = TextVectorizer(char_ngrams=(5, 5), weighting="count", norm=None, n_features=2**24)
    assert vectorizer.transform(["Café 中"]).indices.tolist() == [
        212457,
        460626,
        4234951,
        14851953,
        14760422,
        15958949,
        11085306,
    ]


STOPS = st.sampled_from(["the", "The", "don't", "don", "é", "New York", "new", "!", "中", " a"])
PIECES = STOPS | st.sampled_from([" ", "t", "\u0301", "x" * 70, "@me", "www.a.b", "york", "É"])


@given(st.lists(st.lists(PIECES).map("".join), min_size=1, max_size=4), st.sets(STOPS, min_size=1))
def test_cleaning_is_that_of_the_plain_program(texts, stop_words):
    recipe = Recipe(weighting="count", stop_words=stop_words, drop_handles=True, drop_urls=True)
    plain, found = (
        standalone._Ngrams(*Ngrams(recipe).exported()),
        tokeniser.cleaned(Strings.of(texts), recipe),
    )
    assert [found.text(k).rstrip(" ") for k in range(len(texts))] == list(
        map(plain._cleaned, texts)
    )
