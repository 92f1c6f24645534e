"""The scanners give what the full parsers give, or leave the block to them."""

import io
import json

import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st
from pyarrow import csv

from fastlr.parts.columns import nested_value
from fastlr.readers import scanning
from fastlr.readers.formats import lines
from fastlr.readers.sniffing.reading import Reading
from fastlr.readers.source import Block, Source
from fastlr.spec.layout import Layout

BREAKS = st.sampled_from(["\n", "\r\n"])
CELLS = st.lists(st.sampled_from(["a", " ", "é", "1", "中", "x" * 62]), max_size=4).map("".join)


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


CSV = blocks_of(st.lists(CELLS, min_size=3, max_size=3).map(",".join))


@given(damaged(CSV, [b"", b",", b"\n", b"\r", b"\xff"]))
def test_csv(case):
    block, is_damaged = case
    if (found := scanning.csv_columns(block, ",", 3, [2, 0])) is None:
        assert is_damaged
        return
    strings = csv.ConvertOptions(column_types=dict.fromkeys("abc", pa.large_string()))
    table = csv.read_csv(
        io.BytesIO(block), csv.ReadOptions(column_names=list("abc")), None, strings
    )
    assert [column.to_pylist() for column in found] == [table[k].to_pylist() for k in "ca"]


SCHEMA = pa.schema({"text": pa.large_string(), "é": pa.int64(), "m.flag": pa.bool_()})
TEXTS = st.text(st.characters(codec="utf-8") | st.sampled_from('"\\/\n\t ab😀'), max_size=90)


@st.composite
def objects(draw):
    other = st.none() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
    keys = st.sampled_from(["text", "flag", "m", ""])
    other = st.recursive(other, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=4)
    inner = st.fixed_dictionaries({"flag": st.booleans()}, optional={"text": other})
    values = TEXTS, st.integers(-(2**63), 2**63 - 1), inner, other
    pairs = zip(["text", "é", "m", "other"], map(draw, values), strict=True)
    gaps = draw(st.sampled_from([(",", ":"), (", ", ": "), (" ,\t", " : ")]))
    row = dict(draw(st.permutations(list(pairs))))
    return json.dumps(row, ensure_ascii=draw(st.booleans()), separators=gaps)


NOISE = b'|"|\\|\\u|\\ud83d|\\udc00|,|:|{|}|[|]|0|.|e|-|\n|\r|\xff|\x00|"flag":true,'.split(b"|")


@given(damaged(blocks_of(objects()), NOISE))
@example((b'{"text": "", "\\u00e9": 1, "m": {"flag": 1}}\n', True))
@example((b'{"text": "", "\\u00e9": 01, "m.flag": true}\n', True))
@example((b'{"text": "", "\\u00e9": 1, "m": [{"flag": true}]}\n', True))
@example((b'{"text": "", "\\u00e9": 1, "m.flag": true, "a": [1,]}\n', True))
def test_json_lines(case):
    block, is_damaged = case
    if (found := scanning.json_columns(block, SCHEMA)) is None:
        assert is_damaged
        return
    rows = [json.loads(line.decode()) for line in block.splitlines() if line]
    for name, column in zip(SCHEMA.names, found, strict=True):
        assert repr(column.to_pylist()) == repr([nested_value(row, name) for row in rows])


LABELS = st.lists(st.sampled_from(["__label__a ", "__label__é\t ", "__label__1 "]), min_size=1)
FASTTEXT = blocks_of(st.builds(lambda labels, text: "".join(labels) + text, LABELS, CELLS))
ODD = ["", "__label__", "__LABEL__x ", ",", "\xa0", "\u3000", "\x1c", "\x01", "\ufeff", "\n", "\r"]


@given(
    damaged(FASTTEXT, [x.encode() for x in ODD]).filter(
        lambda x: x[0].decode(errors="ignore").encode() == x[0]
    )
)
def test_fasttext(case):
    block, reading = Block(case[0], 1), Reading(Layout(), labels=[0])
    if (found := lines._plain_fasttext(reading, block)) is None:
        assert case[1]
        return
    expected = lines._any_fasttext(Source("", ""), reading, block)

    def listed(cells):
        return [cell if isinstance(cell, list) else [cell] for cell in cells]

    assert listed(found[0].to_pylist()) == listed(expected.columns[0])
    assert found[1].to_pylist() == expected.columns[1]
    assert not any(expected.notes.values())
