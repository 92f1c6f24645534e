"""Whatever is written as a table comes back, and Arrow's blocks agree with Python's."""

import unicodedata
import zlib
from unittest import mock

import files
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlr.errors import InputError
from fastlr.featurise import tokeniser
from fastlr.featurise.ngrams import Ngrams
from fastlr.parts.records import Records
from fastlr.read.request import Request
from fastlr.settings.layout import Layout

SIZES = st.sampled_from([1, 7, 30, 1 << 20])
TEXTS = st.text('ab é中,;|"\\\n[{', max_size=12).map("t{}".format)
LABELS = st.sampled_from(["a", "NA", "01", "1", "é", "two words", "null"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "data"


def outcome(path, smallest_for_arrow, size, layout, labelled=True):
    request = Request(layout, labelled=labelled)
    with mock.patch("fastlr.read.chunks.SMALL", smallest_for_arrow):
        try:
            return files.read(path, request, size), +request.notes
        except InputError:
            return "refused"


@pytest.mark.parametrize("kind", files.FORMATS)
@given(pairs=st.lists(st.tuples(LABELS, TEXTS), min_size=1, max_size=9), size=SIZES)
def test_rows_come_back(path, kind, pairs, size):
    files.write(path, [{"label": x, "id": 1, "text": y} for x, y in pairs], kind)
    assert outcome(path, 0, size, Layout()) == (pairs, {})


CELLS = st.sampled_from(
    ["a", "b c", " d", "", '"e"', '" f"', '"g\nh"', '"i""j"', 'k"l', '"m', "text"]
)


@pytest.mark.parametrize("delimiter", ",\t")
@given(
    rows=st.lists(
        st.lists(CELLS, min_size=2, max_size=2) | st.lists(CELLS, max_size=3), max_size=8
    ),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    size=SIZES,
    labelled=st.booleans(),
)
def test_arrow_reads_a_messy_table_as_python_does(path, delimiter, rows, end, size, labelled):
    files.put(path, end.join(map(delimiter.join, [["label", "text"], *rows])))
    layout = Layout(delimiter=delimiter, label_column="label", text_columns=("text",))
    expected = outcome(path, 1 << 40, 1 << 20, layout, labelled)
    assert outcome(path, 0, size, layout, labelled) == expected


VALUES = st.sampled_from(
    ['"a"', '"é\\n"', '" "', "1", "1.50", "true", "null", '["a",1]', '["b"]', "[]", "{}"]
)
PAIRS = st.dictionaries(st.sampled_from(["label", "text", "Text", "x"]), VALUES)


@given(first=VALUES, rows=st.lists(PAIRS, max_size=6), size=SIZES)
def test_arrow_reads_messy_json_lines_as_python_does(path, first, rows, size):
    rows = [{"label": first, "text": '"a b"'}] * 3 + rows
    lines = (", ".join(f'"{key}": {value}' for key, value in row.items()) for row in rows)
    files.put(path, "".join(f"{{{line}}}\n" for line in lines))
    layout = Layout(label_column="label", text_columns=("text",))
    assert outcome(path, 0, size, layout) == outcome(path, 1 << 40, 1 << 20, layout)


@given(st.lists(st.text(max_size=40), max_size=5))
def test_keys_are_the_checksums_of_zlib(texts):
    keys = Ngrams().keyed(Records.of(texts)).keys
    assert keys.tolist() == [zlib.crc32(text.encode(errors="replace")) for text in texts]


@given(
    st.text("aéİ한 \u0301\u0316\u0344\u0345\u0f73\uff9e\u20dd\ufb01", max_size=30),
    st.integers(1, 60),
)
def test_sorting_marks_first_changes_no_text(piece, times):
    text = "".join(character * times for character in piece) + piece * times
    assert unicodedata.normalize("NFKC", tokeniser._presorted(text)) == unicodedata.normalize(
        "NFKC", text
    )
