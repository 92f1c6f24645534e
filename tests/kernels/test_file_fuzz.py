"""Damaged model files and noisy text files must be refused or read soundly, never crash."""

import contextlib
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlr
from fastlr.errors import InputError
from fastlr.read.opening import open_file
from fastlr.read.request import Request
from fastlr.read.source import Source
from fastlr.settings.layout import Layout

SAVED = (Path(__file__).parents[1] / "saved" / "v1-text.fastlr").read_bytes()
TEXTS = ["the soup was tasty", "a goal"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@given(st.integers(0, len(SAVED) - 1))
def test_a_model_cut_anywhere_is_refused(path, length):
    path.write_bytes(SAVED[:length])
    with pytest.raises(InputError, match=r"cut or damaged|not a fastlr model"):
        fastlr.load(path)


@given(st.integers(0, len(SAVED) - 1), st.integers(1, 255))
def test_a_changed_byte_never_changes_a_prediction(path, at, flip):
    path.write_bytes(SAVED)
    expected = fastlr.load(path).predict_proba(TEXTS)
    path.write_bytes(SAVED[:at] + bytes([SAVED[at] ^ flip]) + SAVED[at + 1 :])
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(fastlr.load(path).predict_proba(TEXTS), expected)


@given(st.data())
def test_a_forged_model_with_good_checksums_stays_in_bounds(path, data):
    with zipfile.ZipFile(io.BytesIO(SAVED)) as source, zipfile.ZipFile(path, "w") as forged:
        victim = data.draw(st.sampled_from(source.namelist()))
        for name in source.namelist():
            content = bytearray(source.read(name))
            if name == victim:
                content[data.draw(st.integers(0, len(content) - 1))] = data.draw(
                    st.integers(0, 255)
                )
            forged.writestr(name, bytes(content))
    with contextlib.suppress(InputError):
        assert fastlr.load(path).decision_function(TEXTS).shape == (2, 3)


def read(path, layout):
    parts = list(open_file(Source(str(path), "file"), Request(layout), 64, 1).parts)
    return [(part, row) for part in parts for row in range(len(part))]


WORDS = st.sampled_from(["__label__a", "__label__é", "x__label__b", "word", "中", '"', ",", "#"])


@given(st.lists(st.lists(WORDS, max_size=6), max_size=6), st.sampled_from([" ", "\t", "  "]))
def test_fasttext_lines_split_as_plain_python_splits_them(path, lines, gap):
    path.write_text("\n".join(map(gap.join, lines)), encoding="utf-8")
    expected = []
    for words in lines:
        if labels := {word[9:] for word in words if word.startswith("__label__")}:
            expected.append((labels, [word for word in words if not word.startswith("__label__")]))
    found = []
    for part, row in read(path, Layout("fasttext")):
        labels = part.labels[row : row + 1]
        found.append(({labels.names[k] for k in labels.ids}, part.texts.text(row).split()))
    assert found == expected


PIECES = [
    b"label",
    b"text",
    b"a b",
    b",",
    b"\t",
    b";",
    b'"',
    b"\n",
    b"\r",
    b"{",
    b"}",
    b":",
    b"1",
    b"\xff",
    b"__label__",
]


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_noise_is_read_or_refused(path, pieces):
    path.write_bytes(b"".join(pieces))
    with contextlib.suppress(InputError):
        assert len(read(path, Layout())) <= len(pieces)
