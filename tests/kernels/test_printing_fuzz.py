"""Columns of results are spelt as Python's own writers spell them."""

import csv
import io
import json
import math
import re

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from fastlr.errors import printable
from fastlr.parse.spans import Spans
from fastlr.parts.columns import Strings
from fastlr.read import scanning
from fastlr.write.cells import Floats, Kept, Lists
from fastlr.write.verbatim import _with_key


def texts(spans):
    return spans.gathered().to_arrow().to_pylist()


SHORT = st.builds(
    lambda m, k: float(f"{m}e{k}"), st.integers(-(10**16), 10**16), st.integers(-60, 3)
)


@given(st.lists(st.floats() | st.floats(0, 1) | st.floats(width=32) | SHORT, max_size=50))
@example([2.0**k for k in range(-200, 70)])
@example([x for k in range(-50, 20) for x in (10.0**k, math.nextafter(10.0**k, 0))])
@example(np.random.default_rng(0).random(5000).tolist())
def test_numbers(values):
    expected = [repr(value) if math.isfinite(value) else "null" for value in values]
    assert texts(Floats(np.array(values)).json()) == expected


TEXT = st.text(
    st.sampled_from('a1.e=+-@ ,"\\\t\r\n\x00\x01\x1b\x85\xa0\u2028\u202e中٣'), max_size=5
)
VALUES = st.lists(TEXT | st.none() | st.integers() | st.booleans(), max_size=8)


@given(VALUES, st.data())
def test_kept_cells_as_json(values, data):
    def spelt(value):
        return printable(json.dumps(value, ensure_ascii=False))

    assert texts(Kept.of("", values).json()) == list(map(spelt, values))
    cut = data.draw(st.integers(0, len(values)))
    lists = Lists(Kept.of("", values), np.array([0, cut, len(values)]), "|")
    assert texts(lists.json()) == [spelt(values[:cut]), spelt(values[cut:])]


@given(st.lists(TEXT, max_size=8), st.sampled_from(",\t"))
def test_kept_cells_in_a_sheet(values, delimiter):
    def spelt(value):
        is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value)
        is_risky = re.match(r"\s*[=+\-@]|[\t\r]", value) and not is_number
        csv.writer(out := io.StringIO(), delimiter=delimiter).writerow(
            ["'" * bool(is_risky) + value, ""]
        )
        return out.getvalue()[:-3]

    assert texts(Kept.of("", values).csv(delimiter)) == list(map(spelt, values))


KEYS = st.sampled_from(["a", "b", "é", '"', "", "ab"])
VALUES = st.recursive(
    st.none() | st.integers() | KEYS | st.text('a"\\{}:n', max_size=80),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


def with_key(row, names):
    """The row with 0.5 under the nested names, or None if that would replace something."""
    (name, *below), row = names, {} if row is None else row
    if not isinstance(row, dict) or (name in row and not below):
        return None
    inner = with_key(row.get(name), below) if below else 0.5
    return inner and row | {name: inner}


@given(
    st.dictionaries(KEYS, VALUES),
    st.lists(st.sampled_from("abé"), min_size=1, max_size=3),
    st.sampled_from([{}, {"indent": 1}, {"ensure_ascii": False, "separators": ",:"}]),
)
def test_a_key_is_added_to_json_as_a_plain_program_adds_it(row, names, style):
    objects = Strings.of([json.dumps(row, **style) + " \n"])
    places, depths = scanning.places_of_key(objects, names)
    found = None
    if depths[0] >= 0:
        added = _with_key(
            Spans.of(objects), places, depths, ".".join(names), Spans.spelling(["0.5"])
        )
        found = json.loads(added.gathered().text(0))
    assert found == with_key(row, names)
