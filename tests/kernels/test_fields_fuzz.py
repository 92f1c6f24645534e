"""With the scanners, a file gives just the rows, remarks or error that the careful parsers give."""

import json
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastlr.errors import InputError
from fastlr.read.formats import lines
from fastlr.read.opening import open_file
from fastlr.read.request import Request
from fastlr.read.sniffing.reading import Reading
from fastlr.read.source import Block, Source
from fastlr.settings.layout import Layout

BREAKS = st.sampled_from(["\n", "\r\n", "\r\r\n"])
CELLS = st.lists(st.sampled_from(["a", " ", "é", "\r", "1", "中", "x" * 62]), max_size=4).map(
    "".join
)


SAMPLED = 30  # clean rows, from which the reader guesses


@st.composite
def damaged(draw, blocks, pieces):
    """A block, and whether a piece was put into it or over one of its bytes."""
    block, piece = draw(blocks).encode(), draw(st.none() | st.sampled_from(pieces))
    if piece is None:
        return block, False
    at = draw(st.integers(0, len(block) - 1))
    return block[:at] + piece + block[min(at + draw(st.booleans()), len(block) - 1) :], True


def blocks_of(line):
    return st.builds(lambda rows, end: end.join([*rows, ""]), st.lists(line, min_size=1), BREAKS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


def read(path, request, small):
    with (
        mock.patch("fastlr.read.chunks.SMALL", small),
        mock.patch("fastlr.read.source.SAMPLED_ROWS", SAMPLED),
    ):
        try:
            parts = list(open_file(Source(str(path), "file"), request, 1 << 20, 1).parts)
        except InputError as error:
            return str(error)
    whole = parts[0].concatenate(parts)
    labels = whole.labels and [whole.labels.names[k] for k in whole.labels.ids[SAMPLED:]]
    cells = {name: array.to_pylist()[SAMPLED:] for name, array in whole.columns.arrays.items()}
    cells["m.flag"] = [cell.lower() for cell in cells.get("m.flag", ())]  # as hashing does
    return cells, repr(labels), +request.notes


def assert_same(path, content, layout, **wishes):
    path.write_bytes(content)
    requests = (Request(layout, traced=True, verbatim=True, **wishes) for _ in range(2))
    scanned, careful = (read(path, *pair) for pair in zip(requests, (0, 1 << 40), strict=True))
    assert scanned == careful


QUOTED = st.lists(st.sampled_from(["a", " ", '""', ",", "\n", "é", "x" * 62]), max_size=4)
CELL = CELLS | QUOTED.map(lambda pieces: f'"{"".join(pieces)}"') | st.just("c")
CSV = blocks_of(st.lists(CELL, min_size=3, max_size=3).map(",".join))


@given(damaged(CSV, [b"", b",", b"\n", b"\r", b"\xff", b'"', b" "]), st.booleans(), st.booleans())
@example((b"a,b,c\n,,\n1,2\n" + b"1,2,3\n" * 20, False), True, False)
@example((b'1,"a" b,2\n"1","2",3\n1,"a,3\n1,2,"3"\n', False), True, True)
def test_csv(path, case, labelled, has_tabs):
    content, delimiter = b"a,b,c\n" + b"x,y,z\n" * SAMPLED + case[0], "\t" if has_tabs else ","
    layout = Layout("csv", "a", ("c",), header=True, delimiter=delimiter, quotechar='"')
    wishes = {"labelled": labelled, "passthrough": ("b",)}
    assert_same(path, content.replace(b",", delimiter.encode()), layout, **wishes)


TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from('"\\/\n\t ab😀'), max_size=90)


@st.composite
def objects(draw):
    numbers = st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False)
    numbers |= st.sampled_from([1.234, -12.0, -0.0, 1234.567, 1e-7, 3])
    other, keys = st.none() | numbers | TEXTS, st.sampled_from(["text", "flag", "m", ""])
    other = st.recursive(other, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=4)
    inner = st.fixed_dictionaries({"flag": st.booleans()}, optional={"text": other})
    columns = {"text": TEXTS, "é": numbers, "m": inner, "other": other, "tags": st.lists(TEXTS)}
    row = {key: draw(st.one_of(*[values] * 5, st.none())) for key, values in columns.items()}
    pairs = draw(st.permutations(list(row.items())))[draw(st.sampled_from([0, 0, 1])) :]
    pairs = [(draw(st.sampled_from([key] * 9 + [key.upper()])), value) for key, value in pairs]
    gaps = draw(st.sampled_from([(",", ":"), (", ", ": "), (" ,\t", " : ")]))
    return json.dumps(dict(pairs), ensure_ascii=draw(st.booleans()), separators=gaps)


FIRST = '{"text": "a", "é": 1.5, "m": {"flag": true}, "other": 1, "tags": ["b"]}\n'.encode()
NOISE = b'|"|\\|\\u|\\ud83d|\\udc00|,|:|{|}|[|]|0|.|e|-|\n|\r|\xff|\x00|"flag":true,'.split(b"|")


@given(damaged(blocks_of(objects()), NOISE))
@example((b'{"text": "", "\\u00e9": 1, "m": {"flag": 1}}\n', True))
@example((b'{"text": "", "\\u00e9": 01, "m.flag": true}\n', True))
@example((b'{"text": "", "\\u00e9": 1, "m": [{"flag": true}]}\n', True))
@example((b'{"text": "", "\\u00e9": 1, "m.flag": true, "a": [1,]}\n', True))
@example((b'{"text": "a", "tags": []}{"text": "b", "tags": []}\n\n', True))
@example((b'{"\\u00e9": 12.000, "other": 2}\n{"\\u00e9": 1E2}\n{"\\u00e9": 10e-1}\n', True))
def test_json_lines(path, case):
    kinds = ("text", "text"), ("é", "number"), ("m.flag", "category")
    for columns in kinds, kinds[:2]:
        layout = Layout("jsonl", "tags", columns=columns)
        assert_same(path, FIRST * SAMPLED + case[0], layout, passthrough=("other",))


LABELS = st.lists(st.sampled_from(["__label__a ", "__label__é\t ", "__label__1 "]), min_size=1)
FASTTEXT = blocks_of(st.builds(lambda labels, text: "".join(labels) + text, LABELS, CELLS))
ODD = ["", "__label__", "__LABEL__x ", ",", "\xa0", "\u3000", "\x1c", "\x01", "\ufeff", "\n", "\r"]


@given(
    damaged(FASTTEXT, [x.encode() for x in ODD]).filter(
        lambda x: x[0].decode(errors="ignore").encode() == x[0]
    )
)
def test_fasttext(case):
    block, source = Block(b"__label__a b\n" * 9 + case[0], 1), Source("", "")

    def rows(chunk):
        labels, texts = (
            x if isinstance(x, list) else x.to_pylist() for x in chunk.columns.values()
        )
        labels = [cell if isinstance(cell, list) else [cell] for cell in labels]
        cells = zip(chunk.lines(), labels, map(str.lstrip, texts), strict=True)
        return [x if reading.labels else (x[0], x[2].lstrip("\ufeff").lstrip()) for x in cells]

    for reading in Reading(Layout(), labels=[0]), Reading(Layout(), labels=[]):
        if (found := lines._scanned_fasttext(source, reading, block)) is None:
            assert case[1] or b"\r" in case[0]
            continue
        expected = lines._any_fasttext(source, reading, [block])
        assert rows(found) == rows(expected) and +found.notes == +expected.notes
