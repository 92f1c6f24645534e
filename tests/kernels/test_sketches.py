"""Sketches and groups, against sets and SciPy."""

import re

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fastlr.data.duplicates import sketch
from fastlr.data.duplicates_kernel import COUNT, ORDER
from fastlr.data.groups import Groups
from fastlr.parts.labels import Labels
from fastlr.parts.records import Records

WORDS = st.text("abcXYZ019éÉжЖ한글", min_size=1, max_size=20)


def words_of(texts):
    return sketch(Records.of(texts, Labels.of([0] * len(texts)))).words


@given(st.lists(WORDS, min_size=1, max_size=40), st.sampled_from([" ", ", ", "\n", " — ", "\xa0"]))
def test_a_sketch_has_the_words_and_not_how_they_are_set(words, gap):
    text = " ".join(words)
    plain, other, turned, last = words_of(
        [text, gap + gap.join(words).upper() + gap, " ".join(words[::-1] * 2), text]
    )
    assert plain.tolist() == other.tolist() == last.tolist()
    assert plain[:ORDER].tolist() == turned[:ORDER].tolist()
    assert plain[COUNT] == len(re.findall(r"\w+", text))


@given(st.lists(st.text(max_size=100), min_size=1))
def test_a_sketch_is_that_of_its_text_alone(texts):
    assert words_of(texts).tolist() == [words_of([text])[0].tolist() for text in texts]


@pytest.mark.parametrize("shared", [0, 10, 20, 28])
def test_equal_slots_estimate_the_shared_words(shared):
    pairs = [
        (range(k, k + 30), range(k + 30 - shared, k + 60 - shared)) for k in range(0, 9000, 60)
    ]
    a, b = (
        words_of([" ".join(f"w{k}" for k in x) for x in side]) for side in zip(*pairs, strict=True)
    )
    assert (a == b)[:, :ORDER].mean() == pytest.approx(shared / (60 - shared), abs=0.03)


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1), st.integers(1, 9))
def test_groups_are_connected_components_up_to_their_size(pairs, largest):
    whole, small, pairs = Groups(30), Groups(30), np.array(pairs)
    whole.join(pairs, 30)
    small.join(pairs, largest)
    ids = sp.csgraph.connected_components(sp.coo_array((np.ones(len(pairs)), pairs.T), (30, 30)))[1]
    assert ((whole.roots == whole.roots[:, None]) == (ids == ids[:, None])).all()
    assert (ids[small.roots] == ids).all()
    assert (small.sizes == np.bincount(small.roots)[small.roots]).all()
    assert small.sizes.max() <= largest
