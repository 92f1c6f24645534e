import gc
import gzip
import io
import json

import files
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastlr.errors import InputError
from fastlr.read.chunks import Chunk
from fastlr.read.opening import open_file
from fastlr.read.request import Request
from fastlr.read.source import Block, Source
from fastlr.settings.layout import Layout

ROWS = [
    ("NA", "it is fine"),
    ("New York", "a café, a bar"),
    ("01", "one; two"),
    ("null", "no news today"),
] * 3


def table(header="label,text", row='{0},"{1}"', end="\n"):
    return "".join(line + end for line in [header] * bool(header) + [row.format(*r) for r in ROWS])


def parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": [r[1] for r in ROWS], "label": [r[0] for r in ROWS]}), buffer)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path, either_parser):
    def read(content, request=None, **layout):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        size = max(200, len(content) // 200)  # of a part
        file = open_file(
            Source(str(tmp_path / "data"), "data"), request or Request(Layout(**layout)), size, 1
        )
        rows = []
        for part in file.parts:
            for row in range(len(part)):
                labels = part.labels and part.labels[row : row + 1]
                names = [labels.names[k] for k in labels.ids] if labels else []
                rows.append((*names, part.texts.text(row)))
        return rows

    return read


FORMS = {
    "clean": table(),
    "BOM and CRLF": "\ufeff" + table(end="\r\n"),
    "CR": table(end="\r"),
    "no last newline": table()[:-1],
    "semicolons": table("label;text", '{0};"{1}"'),
    "sep line": "sep=;\n" + table("label;text", '{0};"{1}"'),
    "tabs": table("label\ttext", "{0}\t{1}"),
    "pipes": table("label|text", "{0}|{1}"),
    "title": "My reviews\n\n" + table(),
    "padded title": "My reviews,\n,\n" + table(),
    "title with a comma": "Reviews, March 2024\n" + table(),
    "title over unknown names": "My reviews\n" + table("v1,v2"),
    "empty rows": table(end="\n\n,\n"),
    "header in other case": table(" Label , TEXT "),
    "spaces": table(row=' {0} , "{1}"'),
    "unnamed columns": table(end=",,\n"),
    "index column": table(",text,label", '7,"{1}",{0}'),
    "no header": table(""),
    "no header, text first": table("", '"{1}",{0}'),
    "gzip": gzip.compress(table().encode()),
    "JSON Lines": "\n\n".join(
        json.dumps({"id": 1, "text": text, "label": label}) for label, text in ROWS
    ),
    "Parquet": parquet(),
    "joined files": table()[: table().index("NA,", 20)]
    + "\ufeff"
    + table()[:11]
    + table()[table().index("NA,", 20) :],
    "JSON": json.dumps([{"text": text, "label": label} for label, text in ROWS]),
    "JSON from jq": "\n".join(json.dumps({"text": y, "label": x}, indent=2) for x, y in ROWS),
    "workbook": files.workbook(
        {"a": [["My reviews"], [], [None, "Label", "Text"], *([None, *r] for r in ROWS)]}
    ),
    "Zstandard, skippable frame": b"\x5a\x2a\x4d\x18\2\0\0\0hi"
    + pa.compress(table().encode(), "zstd", True),
    # An empty frame that asks for a window of 256 MiB.
    "Zstandard, long": b"\x28\xb5\x2f\xfd\0\x90\1\0\0"
    + pa.compress(table().encode(), "zstd", True),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_file(read, form):
    assert read(FORMS[form]) == ROWS


def test_options(read):
    assert read(table().encode("utf-16"), encoding="utf-16") == ROWS
    assert read(table("a~b", "{0}~'{1}'"), delimiter="~", quotechar="'") == ROWS
    assert read(
        "a,b,c\nx|y,one,two\n", label_column=1, text_columns=("B", "3"), label_separator="|"
    ) == [("x", "y", "one\ntwo")]
    assert read("label,text\na,b\n", header=False, label_column=1)[0] == ("label", "text")


@pytest.mark.parametrize("delimiter", ",\t")
def test_long_fields_are_one_row(read, delimiter):
    long = "word " * 1_000_000
    content = f'label,text\na,"two\n\n""lines"""\nb,{long}\n'.replace(",", delimiter)
    assert read(content) == [("a", 'two\n\n"lines"'), ("b", long)]


def test_stray_quotes_in_a_tsv_lose_no_row(read):
    texts = [
        '"open and',
        "plain text",
        'closed here"',
        '"quoted" then more',
        'five" long',
        '"never closed',
        "the end",
    ]
    assert read("".join(f"ham\t{text}\n" for text in texts)) == [("ham", text) for text in texts]


def test_typed_labels(read):
    lines = [
        '{"label": 1, "text": "a"}',
        '{"Label": 1.50, "text": null}',
        '{"label": ["x", true], "text": "c"}',
    ]
    assert read("\n".join(lines)) == [(1, "a"), ("1.50", ""), ("x", "true", "c")]
    assert read("__label__a __label__b some text\nmore __label__a\n") == [
        ("a", "b", "some text"),
        ("a", "more "),
    ]


def test_rows_with_no_label_are_counted(read):
    request = Request()
    assert read(table() + ",no label here\n", request) == ROWS
    assert list((+request.notes).values()) == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('label,text\na,fine\nb,"unclosed\na,more\n', "line 3: a quote"),
        ('label,text\na,"unclosed\nb,"closed"\n', "line 2: a quote"),
        (table() + "a,one, two\n", "line 14: this row has 3 fields"),
        (table() + "Total\n", "line 14: this row has 1 fields"),
        (table().encode("latin-1"), "line 3: .*--encoding"),
        (table().encode("utf-16"), "line 1: .*--encoding"),
        ("a,b,c\n" + "x,y,some text\n" * 9, "--label-column.*1 'a', 2 'b', 3 'c'"),
        ("label,a,b\n" + "".join(f"x,text {k},more {k}\n" for k in range(9)), "--text-column"),
        ('{"label": "a", "text": "b"}\n{"label": "a", "te', "line 2: this is not a JSON object"),
        ("# export\n" + '{"label": "a", "text": "b"}\n' * 3, "line 1: this is not a JSON object"),
        ("just some words\nand more\n", "no columns"),
        (parquet()[:-20], "cut or damaged"),
        (b"PK\x03\x04", "workbook is cut"),
        (b"\xd0\xcf\x11\xe0", r"\.xls workbook"),
        ('label,text\na,"she said \\"no\\", twice"\n', "line 2: .*--escapechar"),
        ('label,text\na,b c\na,"ends \\", twice"\n', "line 3: .*--escapechar"),
        ("% c\n@RELATION r\n@attribute t string\n@attribute c {a,b}\n@data\n'x y',a\n", "ARFF"),
        ("".join(f"L{k % 2} text {k}\n" for k in range(9)), "a label, a space.*__label__"),
        ("".join(f"L{k % 2} one {k}, two {k}\n" for k in range(9)), "a label, a space"),
        ('[{"label": "a", "text": "b"},\n{"label": "a", "te', "line 2: this JSON is cut"),
        ('[{"label": "a", "text": "b"},\n', "line 2: this JSON is cut"),
        ('[{"label": "a", "text": "b"},\n7]', "line 2: this is not an object"),
        ('{\n"data": [{"label": "a", "text": "b"}]}', "inside an object"),
        ('{"label": {"0": "a"}, "text": {"0": "b c"}}', "orient='records'"),
        ("GOOD a film\nBAD no film\n" * 9, "a label, a space"),
        ('{"label": "a", "text": "b"}\n{"label": {"x": 7}, "text": "b"}', "line 2: a label must"),
        ('{"label": "a", "text": "b"}\n\n{"label": "a", "text": ["b"]}', "line 3: the text is not"),
        pytest.param("a,b\n" + "," * 3_000_000, "line 2: .*1,000,000 fields", id="commas"),
    ],
)
def test_what_is_ambiguous_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    "trained",
    [
        Layout("csv", "label", ("text",), delimiter=","),
        Layout("tsv", 1, (2,), delimiter="\t"),
        Layout("fasttext"),
    ],
)
@pytest.mark.parametrize(
    "content",
    [
        "good, really\n\nzzz qqq",
        'text\n"good, really"\n""\nzzz qqq',
        'label,text\n,"good, really"\na,\n,zzz qqq',
        '{"text": "good, really"}\n{"text": ""}\n{"text": "zzz qqq"}',
        "__label__a good, really\n\n__label__b zzz qqq",
    ],
)
def test_every_row_is_kept_for_prediction(read, trained, content):
    assert read(content, Request(remembered=trained, labelled=False)) == [
        ("good, really",),
        ("",),
        ("zzz qqq",),
    ]


@pytest.mark.parametrize(
    ("name", "rows", "layout"),
    [
        ("SMSSpamCollection", 5574, {}),
        ("spam_latin1.csv", 5572, {"encoding": "latin-1"}),
        ("banking77_test.csv", 3080, {}),
        ("cooking.stackexchange.txt", 15_404, {}),
        ("corefx_issues.tsv", 1615, {}),
    ],
)
@pytest.mark.parametrize("either_parser", ["scanner"], indirect=True)
def test_real_files_keep_all_their_rows(read, real_file, name, rows, layout):
    assert len(read(real_file(name).read_bytes(), **layout)) == rows


@pytest.mark.parametrize("kind", files.FORMATS)
def test_what_was_read_is_freed_with_no_garbage_collection(tmp_path, either_parser, kind):
    """The command seldom collects, so a cycle would keep the whole file in memory."""

    def held():
        return sum(type(each) in (Block, Chunk) for each in gc.get_objects())

    path = files.write(tmp_path / f"rows.{kind}", files.rows())
    files.read(path)  # compiling leaves cycles of its own
    gc.disable()
    try:
        before = held()
        assert len(files.read(path)) == 40
        assert held() <= before
    finally:
        gc.enable()
