"""`--skip-bad-rows`: a file with bad rows gives what the clean file does."""

import gzip
import json
import re
from pathlib import Path

import files
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastlr

pytestmark = pytest.mark.usefixtures("one_fold")

SKIP = "--skip-bad-rows"
# A header, the form of a good row, and bad rows.
FORMS = {
    "jsonl": (
        "",
        '{{"label": {0}, "text": "{1} w{2}"}}',
        [
            b'{"label": 1, "te',
            b'{"text": "a"}{"text": "b"}',
            b'{"text": "\xff"}',
            b'{"text": {"a": 1}}',
        ],
    ),
    "csv": ("label,text\n", '{0},"{1}\nw{2}"', [b"1,a,b", b'1,"open', b'1,"a"b', b"1,\xff"]),
    "tsv": ("label\ttext\n", "{0}\t{1} w{2}", [b"1\ta\tb", b"0\t\xff"]),
    "txt": ("", "__label__{0} {1} w{2}", [b"__label__1 \xff"]),
    "svm": ("", "{0} 1{0}:1 2{2}:0.5", [b"1 3:x", b"1 3:1 3:1", b"0 3"]),
    "vw": ("", "{0} |f {1} w:0.{2}", [b"1 |f a:nan", b"no bar", b"1 |f \xff"]),
}
BAD = [0, 3, 4, 40, 41, 42, 43, 150, 1500, 1599]


def write(kind, count=1600):
    """Write the files `clean` and `dirty`, and return the lines of the bad rows."""
    header, form, bad = FORMS[kind]
    rows = [form.format(k % 2, ["rye", "icing"][k % 2], k % 7).encode() for k in range(count)]
    files.put(
        f"clean.{kind}",
        header.encode() + b"".join(x + b"\n" for k, x in enumerate(rows) if k not in BAD),
    )
    for number, k in enumerate(BAD):
        rows[k] = bad[number % len(bad)]
    files.put(f"dirty.{kind}", header.encode() + b"\n".join(rows))
    return [1 + header.count("\n") + k + b"".join(rows[:k]).count(b"\n") for k in BAD]


def named_lines(said):
    return list(map(int, re.findall(r"skipped dirty.\w+, line (\d+):", said)))


@pytest.mark.parametrize(
    ("kind", "either_parser"),
    [(kind, "scanner") for kind in FORMS] + [(kind, "python") for kind in ("jsonl", "csv", "txt")],
    indirect=["either_parser"],
)
def test_bad_rows_are_skipped_named_and_answered_with_null(
    command, kind, either_parser, monkeypatch
):
    monkeypatch.setattr("fastlr.predict.stream.PART_BYTES", 2000)
    lines, clean, dirty = write(kind), f"clean.{kind}", f"dirty.{kind}"
    command("train", clean, "-o", "clean", "-C", 1)
    assert ", line " in command("predict", "clean", dirty).err.splitlines()[-1]
    said = command("train", dirty, "-o", "dirty", "-C", 1, SKIP).err
    assert named_lines(said) == lines[:5] and "skipped 10 rows that cannot be parsed" in said
    assert "skip" not in command("info", "dirty").out

    expected, result = (
        command("predict", "clean", clean).rows,
        command("predict", "dirty", dirty, SKIP),
    )
    for k in BAD:
        expected.insert(k, {"label": None, "probability": None})
    assert result.rows == expected and named_lines(result.err) == lines[:5]
    assert command("evaluate", "clean", dirty, SKIP, "--json").json["rows"] == 1590
    flags = "--class", 1, "--top-share", 0.5
    result = command("filter", "clean", dirty, SKIP, *flags)
    assert result.out == command("filter", "clean", clean, *flags).out != ""
    assert result.err.count("skipped 10 rows") == 1


@pytest.mark.parametrize("solver", ["auto", "online"])
def test_a_large_file_is_still_read_once(command, large, monkeypatch, solver):
    lines = write("jsonl", 9000)
    monkeypatch.delattr("fastlr.loading._in_order")
    said = command("train", "dirty.jsonl", "-o", "m", "--solver", solver, SKIP).err
    assert named_lines(said) == lines[:5] and "skipped 10 rows" in said and "8,990 rows" in said


def test_the_library_skips_too(command):
    write("jsonl")
    with pytest.warns(fastlr.DataWarning, match="skipped") as told:
        model = fastlr.fit_files("dirty.jsonl", skip_bad_rows=True)
    assert model._model.report.rows == 1590 and len(told) == 6


def test_kept_columns_and_lists_are_null_too(command):
    command("train", files.write("a.csv", files.rows()), "-o", "m")
    pq.write_table(pa.table({"text": [b"\xff", b"rye", b"\xff"], "n": [1, 2, 3]}), "a.parquet")
    flags = "--keep", "n", "--top", 2, SKIP, "-o"
    command("predict", "m", "a.parquet", *flags, "p.parquet")
    found = pq.read_table("p.parquet").to_pydict()
    assert (found["n"], found["labels"]) == ([None, 2, None], [None, ["bread", "cake"], None])
    command("predict", "m", "a.parquet", *flags, "p.csv")
    assert Path("p.csv").read_text().splitlines()[1::2] == [",,,,", ",,,,"]
    for name, text in {"a": b"\xff", "b": b"rye"}.items():
        files.put(f"letters/{name}", text)
    found = command("predict", "m", "letters", "--format", "folder", SKIP).rows
    assert [row["label"] for row in found] == [None, "bread"]


def test_a_damaged_stream_is_still_an_error(command):
    write("jsonl")
    files.put("a.jsonl.gz", gzip.compress(Path("dirty.jsonl").read_bytes())[:-30])
    files.put("a.json", json.dumps(files.rows())[:-9])
    for name in "a.jsonl.gz", "a.json":
        assert "cut or damaged" in command("train", name, "-o", "m", SKIP).err
