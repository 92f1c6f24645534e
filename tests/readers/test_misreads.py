"""Files that could train or predict the wrong thing without a word."""

import json
import sys
import unicodedata
import zipfile
from pathlib import Path

import files
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import FORMATS, TYPED, put, read, rows, write

import fastlr
from fastlr.errors import InputError
from fastlr.parts.labels import Matcher

QUICK = "-o", "m", "--ngrams", 1, "-C", 10
pytestmark = pytest.mark.usefixtures("one_fold", "either_parser")


@pytest.fixture
def train(command):
    """What `train` says, and the model's facts."""

    def run(*arguments):
        result = command("train", *arguments, *QUICK)
        assert result.status == 0, result.err
        return result.err, command("info", "m", "--json").json

    return run


@pytest.mark.parametrize("kind", FORMATS)
def test_a_clean_file_gets_reasons_and_no_warning(kind, train, command):
    said, facts = train(write("data", rows(id=str), kind))
    assert "the label is column 'label', the text 'text' (by name); not used: 'id'" in said
    assert (facts["input"]["format"], facts["classes"]) == (kind, ["bread", "cake"])
    assert "warning" not in said + command("predict", "m", "data").err
    assert command("evaluate", "m", "data", "--json", "-q")[::2] == (0, "")


@pytest.mark.parametrize("action", ["predict", "evaluate"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_a_stand_in_for_the_text_is_named(action, kind, train, command):
    train(write("train.csv", rows("kind", "body")))
    other = command(action, "m", write(f"a.{kind}", rows("kind", "subject")))
    assert other.status == 0 and "'body'" in other.err and "took 'subject'" in other.err
    for label in "label", "kind":
        ids = [{label: row["label"], "id": f"x{k}"} for k, row in enumerate(rows())]
        refused = command(action, "m", write(f"b.{kind}", ids))
        assert refused.status and not refused.out
        assert "'body'" in refused.err and "--text-column" in refused.err


def test_one_column_is_still_the_text_and_a_new_label_column_is_named(train, command):
    train(write("train.csv", rows("kind", "body")))
    result = command("predict", "m", write("a.jsonl", [{"word": "rye"}, {"word": "icing"}]))
    assert [row["label"] for row in result.rows] == ["bread", "cake"]
    assert result.err == "read as jsonl: the text is 'word' (by content)\n"
    result = command("predict", "m", write("a.jsonl", [{"kind": "bread"}, {"kind": "cake"}]))
    assert result.status == 1 and "only the one that had the label" in result.err
    said = command("evaluate", "m", write("b.csv", rows("topic", "body"))).err
    assert "'kind'" in said and "took 'topic'" in said


@pytest.mark.parametrize("kind", TYPED)
@pytest.mark.parametrize("cast", [int, bool, float])
def test_lists_of_flags_are_labels(kind, cast, train, command):
    flags = [[0, 1, 0, 1], [1, 0, 0, 0]]
    data = [row | {"label": list(map(cast, flags[k % 2]))} for k, row in enumerate(rows())]
    said, facts = train(write("data", data, kind))
    assert "each of 4 labels" in said and facts["classes"] == [0, 1, 2, 3]
    assert [sorted(row["labels"]) for row in command("predict", "m", "data").rows[:2]] == [
        [1, 3],
        [0],
    ]
    result = command("evaluate", "m", "data", "--json")
    assert (result.json["accuracy"], result.err) == (1, "")


def test_lists_of_the_labels_0_and_1_stay_so(tmp_path):
    data = [{"label": [0, 1], "text": "a b"}, {"label": [1, 0], "text": "c d"}]
    assert read(write(tmp_path / "a.jsonl", data)) == [(0, 1, "a b"), (0, 1, "c d")]


def test_a_late_list_that_is_no_flags_is_refused(tmp_path):
    data = [{"label": [0, 0, 1], "text": "a"}] * 1100 + [{"label": [0, 2, 1], "text": "a"}]
    with pytest.raises(InputError, match=r"line 1101: .*2, not 0 or 1"):
        read(write(tmp_path / "a.jsonl", data), part_bytes=9999)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_column_for_each_label(kind, train, command):
    data = rows(spam=lambda k: k % 2, urgent=lambda k: k % 2 == 0)
    flags = "--label-column", "spam", "--label-column", "Urgent"
    said, facts = train(write("data", data, kind), *flags)
    assert "warning" not in said
    assert (facts["classes"], facts["multilabel"]) == (["spam", "urgent"], True)
    assert command("evaluate", "m", "data", "--json").json["accuracy"] == 1
    assert fastlr.load("m").predict(["icing"]) == [["spam"]]

    data[12]["spam"], before = 7, Path("m").read_bytes()
    refused = command("train", write("data", data, kind), *flags, *QUICK)
    place = {"jsonl": "line 13", "json": "line 74", "parquet": "row 13"}.get(kind, "line 14")
    assert f"{place}: the label column 'spam' has" in refused.err
    assert refused.status and Path("m").read_bytes() == before


def test_flags_given_twice(train):
    data = write("a.csv", rows(lang=lambda k: "ab"[k % 2]))
    said, facts = train(
        data, "--label-column", "lang", "--label-column", "label", "--tol", 1, "--tol", 0.1
    )
    assert "only the last is used" in said and "--tol is given 2 times" in said
    assert (facts["classes"], facts["options"]["tol"]) == (["bread", "cake"], 0.1)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_empty_cell_is_no_labels_under_a_separator(kind, train):
    data = rows() + [{"label": "", "text": "plain note"}] * 3
    said, facts = train(write("data", data, kind), "--label-separator", "|")
    assert "3 rows of data have an empty label cell" in said and facts["rows"] == 43


def test_lists_written_in_a_cell(train):
    data = [row | {"label": str([row["label"], "food"])} for row in rows()]
    assert "look like lists" in train(write("a.csv", data))[0]
    barred = [*rows(), *[{"label": "cake|bread", "text": "both"}] * 2]
    assert "--label-separator '|'" in train(write("b.csv", barred))[0]
    said, facts = train("a.csv", "--label-separator", ",")
    assert facts["classes"] == ["bread", "cake", "food"] and "warning" not in said


@pytest.mark.parametrize(
    ("start", "labels"),
    [
        ("__label__a,", ["a"]),
        ("__label__a,__label__b", ["a", "b"]),
        ("__label__a__label__b", ["a", "b"]),
        ("__label__a; __label__b", ["a", "b"]),
        ("__label__,", [","]),
        ("__label__New\xa0York", ["New\xa0York"]),
        ("__label__a\u3000__label__b", ["a", "b"]),
    ],
)
def test_fasttext_labels(start, labels, tmp_path):
    assert read(put(tmp_path / "a", f"{start} some text")) == [(*labels, "some text")]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_longer_text_that_is_not_used_is_named(kind, train):
    long = {"reviewBody": lambda k: f"a much longer account, number {k}, " * 9}
    said, _ = train(
        write("data", rows("rating", "summary", **long), kind), "--label-column", "rating"
    )
    assert "the longer 'reviewBody' is not used" in said
    assert "warning" not in train(write("data", rows(**long), kind))[0]


def test_a_count_with_the_name_of_a_text_is_named(train):
    data = write("a.csv", rows(text="title", comments=int))
    assert "took 'comments' as text, but it has only numbers" in train(data)[0]


def test_a_label_that_stands_in_for_the_text_in_training_is_named(train):
    data = write("a.csv", [{"label": row["label"], "spam": k % 2} for k, row in enumerate(rows())])
    assert "took 'label' as the text" in train(data, "--label-column", "spam")[0]


def test_scores_are_named_and_half_stars_are_not(train):
    scores = [row | {"label": round(k % 20 / 23, 4)} for k, row in enumerate(rows())]
    assert "look like scores" in train(write("a.csv", scores))[0]
    stars = [row | {"label": k % 10 / 2} for k, row in enumerate(rows())]
    assert "warning" not in train(write("a.csv", stars))[0]


@pytest.mark.parametrize("kind", FORMATS)
def test_rejected_rows_are_counted(kind, train):
    data = rows(count=1100, answer=lambda k: "reject" if k > 1089 else "accept")
    assert "skipped 10 rows of data that the column 'answer'" in train(write("data", data, kind))[0]
    assert "warning" not in train("data", "--label-column", "answer")[0]


def test_the_types_of_parquet(tmp_path):
    def written(labels, texts):
        pq.write_table(pa.table({"label": labels, "text": texts}), tmp_path / "a")
        return read(tmp_path / "a")

    assert written([0.0, None, 1.0, float("nan")], [b"a", b"b", b"c", b"d"]) == [(0, "a"), (1, "c")]
    assert type(written([0.0], ["a"])[0][0]) is int
    assert written([0.5, 1.0], [7, None]) == [("0.5", "7"), ("1.0", "")]
    assert written([b"a", "é".encode()], ["x", None]) == [("a", "x"), ("é", "")]
    coded = pa.array(["a", "b"]).dictionary_encode()
    assert written(coded, coded) == [("a", "a"), ("b", "b")]
    assert written([["a", "a", None], None, []], ["x", "y", "z"]) == [("a", "x"), ("z",)]
    with pytest.raises(InputError, match="row 2: the text is not UTF-8"):
        written(["a", "b"], [b"x", b"\xff"])


def test_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["a"], ["b c"], ["d e"]], ["label", "text", "text"]), tmp_path / "a")
    with pytest.raises(InputError, match="rename one"):
        read(tmp_path / "a", text_columns=(3,))


def test_unused_columns_of_parquet_are_not_read(tmp_path):
    table = pa.Table.from_pylist(rows(blob=lambda k: f"{k:x>99}"))
    pq.write_table(table, path := tmp_path / "a", compression="none", use_dictionary=False)
    start = pq.read_metadata(path).row_group(0).column(2).data_page_offset
    content = path.read_bytes()
    put(path, content[:start] + b"\xff" * 200 + content[start + 200 :])
    assert len(read(path)) == 40


def test_two_encodings_of_an_accent(train, command):
    def relabelled(*forms):
        names = [unicodedata.normalize(form, "café") for form in forms]
        return [
            row | {"label": names[k % 4 // 2 % len(names)]} if k % 2 else row
            for k, row in enumerate(rows())
        ]

    assert train(write("a.csv", relabelled("NFC", "NFD")))[1]["classes"] == ["bread", "café"]
    assert train(write("b.csv", relabelled("NFD")))[1]["classes"] == ["bread", "cafe\u0301"]
    assert command("evaluate", "m", "a.csv", "--json").json["accuracy"] == 1


def test_classes_of_stored_models_match_labels_as_they_are_read_now():
    place = Matcher(["1.0", "a,", "b'b'", "true", "01"]).place
    assert list(map(place, [1, "a", "b", "true", "01", "c"])) == [-1, 1, 2, 3, 4, -1]
    assert list(map(Matcher(["0.0", "1.0"]).place, [0, 1, True, "1", 2])) == [0, 1, 1, 1, -1]


def test_a_bar_can_still_be_a_delimiter(train, command):
    train(put("a", "".join(f"{k % 2}|good film {k}\n" for k in range(9))))
    assert len(command("predict", "m", put("b", "1 |f 9:0.06\n-1 |f 3:1\n")).rows) == 2


def test_empty_texts_are_counted(train):
    data = [row | {"text": " " * (k % 2)} if k > 9 else row for k, row in enumerate(rows())]
    assert "30 of the 40 texts are empty" in train(write("a.csv", data))[0]
    said, facts = train(
        put("b", Path(write("b", rows(), "jsonl")).read_text() + '{"label": "cake"}')
    )
    assert "1 rows of b have no text" in said and facts["rows"] == 41


def test_the_one_list_of_short_strings_is_the_label(train):
    data = [
        {"n": k, "text": row["text"], "about": [row["label"], f"t{k}"]}
        for k, row in enumerate(rows())
    ]
    assert train(write("a.json", data))[1]["input"]["label_column"] == "about"


def test_escaped_quotes(train, command):
    content = 'label,text\na,"she said \\"no\\", twice"\nb,C:\\temp\nb,"C:\\\\"\n'
    expected = [("a", 'she said "no", twice'), ("b", "C:\\temp"), ("b", "C:\\")]
    assert read(put("a.csv", content), escapechar="\\") == expected
    train("a.csv", "--escapechar", "\\")
    assert len(command("predict", "m", "a.csv").rows) == 3


def test_sheets(train, command, monkeypatch):
    table = [["label", "text"], *(list(row.values()) for row in rows())]
    numbers = [["label", "text"], *([k % 2, f"n {k}"] for k in range(9)), [], [None, " "]]
    put("a.xlsx", files.workbook({"First": numbers, "Second": table}))
    assert train("a.xlsx")[1]["classes"] == ["0", "1"]
    assert len(command("predict", "m", "a.xlsx").rows) == 9
    for sheet in "second", 2:
        said, facts = train("a.xlsx", "--sheet", sheet)
        assert "sheet 'Second'" in said and facts["rows"] == 40
    assert len(command("predict", "m", "a.xlsx").rows) == 40
    assert "1 'First', 2 'Second'" in command("predict", "m", "a.xlsx", "--sheet", "x").err

    put("b.xlsx", files.workbook({"Read me": [["About this export"]], "Rows": table}))
    assert "--sheet reads another sheet, such as 'Rows'" in command("train", "b.xlsx", *QUICK).err

    with zipfile.ZipFile("a.xlsx", "a") as archive:  # where Excel puts its texts
        archive.writestr("xl/sharedStrings.xml", " " * 500_000)
    assert "raise --memory" in command("train", "a.xlsx", "--memory", "1M", *QUICK).err
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert 'pip install ".[xlsx]"' in command("train", "a.xlsx", *QUICK).err


def test_svmlight_labels(command):
    command("train", put("a", "1 1:1\n0 2:1\n"), "-o", "m")
    found = command("predict", "m", put("b", "? 1:1\nUNK 2:1\nx, y 1:1\n2:1\n?\n")).rows
    assert [row["label"] for row in found[:4]] == [1, 0, 1, 0] and len(found) == 5
    for weighted in "1:2.5 3:1 7:0.2\n", "-1:2.5 3:1\n", "1:2.5 1:1\n":
        assert "label:weight" in command("train", put("c", weighted * 9), "-o", "m").err


@pytest.mark.parametrize("top", [(), ("--top", 2)])
@pytest.mark.parametrize("labels", [(), ("--label-separator", "|")])
def test_the_suffix_names_the_output_format(top, labels, train, command):
    train(write("a.csv", rows()), *labels)
    expected = command("predict", "m", "a.csv", *top).rows
    for name in "out.PARQUET", "out.tsv", "out.csv", "out.txt":
        command("predict", "m", "a.csv", "-o", name, *top)
    assert pq.read_table("out.PARQUET").to_pylist() == expected
    assert Path("out.tsv").read_text().replace("\t", ",") == Path("out.csv").read_text()
    assert list(map(json.loads, Path("out.txt").read_text().splitlines())) == expected
