"""What compressors, Spark, Delta Lake, Hugging Face and annotation tools write."""

import bz2
import datetime
import gzip
import json
import lzma
import os
import shutil
import sys
import textwrap
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import put, read, rows, write
from pyarrow import feather

import fastlr
from fastlr.errors import InputError
from fastlr.read.compression import zstandard

pytestmark = pytest.mark.usefixtures("one_fold")

ROWS = rows()
PAIRS = [(row["label"], row["text"]) for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TABLE = pa.Table.from_pylist(ROWS)
QUICK = "-o", "m", "--ngrams", 1, "-C", 10


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    labels, texts = zip(*PAIRS, strict=True)
    fastlr.TextClassifier().fit(texts, labels).save(path := tmp_path_factory.mktemp("m") / "m")
    return path


@pytest.fixture
def copied(command, saved):
    """Filter with every row passing, and return the output's path."""

    def run(data, out, *flags):
        every_row = "--class", "cake", "--min-probability", 0
        result = command("filter", saved, data, "-o", out, *every_row, *flags)
        assert result.status == 0 and "read as" in result.err, result.err
        return Path(out)

    return run


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, zstandard().compress])
def test_each_stream_is_read_or_its_damage_is_an_error(compress, tmp_path):
    stream = compress(LINES)
    assert read(put(tmp_path / "a", stream + bytes(8) + compress(b"") + stream)) == 2 * PAIRS
    assert read(put(tmp_path / "a", compress(b""))) == []
    for later in b"?" + stream[1:], stream[:-3]:
        with pytest.raises(InputError, match="cut or damaged"):
            read(put(tmp_path / "a", stream + later))


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("label,text", "{},{}"),
        ("text,label,more", '{1},{0},"a\n,b"'),
        ("label\ttext", "{}\t{}"),
        ("", "__label__{} {}"),
        ("", '{{"label": "{}",\r"text": "{}"}}'),
    ],
)
def test_a_lone_cr_ends_no_row(top, line, end, tmp_path):
    pairs = [(label, text.replace(" ", "\r")) for label, text in PAIRS]
    lines = filter(None, [top, *(line.format(*pair) for pair in pairs)])
    assert read(put(tmp_path / "a", end.join([*lines, ""]))) == pairs


def test_a_file_that_ends_lines_at_cr_is_copied_as_it_is(copied):
    text = "label,text\r" + "".join(f'{label},"{text}\nmore"\r' for label, text in PAIRS)
    assert len(read(put("a.csv", text))) == len(PAIRS)
    assert copied("a.csv", "b.csv").read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", "WARC/1.0\r\nWARC-Type: conversion\r\n\r\nsome text\r\n", "web archive"),
        ("a", "From a@example.org Mon Jan  1 00:00:00 2024\nSubject: rye\n\nrye\n", "mbox"),
        ("a.jsonl.gz", "<!DOCTYPE html>\n<title>403</title>\n", "HTML or XML page"),
        ("a.jsonl.gz", gzip.compress(b"404: Not Found\n"), "format that .jsonl stands for"),
        ("a.parquet", "Entry not found", "format that .parquet stands for"),
        ("a.lz4", pa.compress(LINES, "lz4").to_pybytes(), "LZ4"),
    ],
    ids=range(6),
)
def test_what_is_no_lines_of_text_is_refused_by_name(name, content, message, command, saved):
    result = command("predict", saved, put(name, content))
    assert result.status == 1 and message in result.err and not result.out


@pytest.mark.parametrize("letter", ["Dear baker,\n{}\nThanks", "{0}\n\n{0}", "wrapped"])
def test_a_folder_of_letters_is_not_taken_for_lines(letter, command, saved):
    for k, (_, text) in enumerate(PAIRS[:3]):
        wrapped = textwrap.fill(" ".join([text] * 9), 72)
        put(f"in/{k}.txt", wrapped if letter == "wrapped" else letter.format(text))
    assert "--format folder" in command("predict", saved, "in").err
    assert len((whole := command("predict", saved, "in", "--format", "folder")).rows) == 3
    assert "read as folder" in whole.err


def test_a_text_that_equals_the_header_gets_an_answer(command, saved):
    assert len(command("predict", saved, put("a.csv", "text\nrye\ntext\nicing\n")).rows) == 3


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_int96_times_are_copied_unchanged(unit, copied):
    last = datetime.datetime(9999, 12, 31) if unit == "us" else 10**18 + 1
    times = pa.array([0] * 39 + [last], pa.timestamp(unit))
    table = TABLE.append_column("until", times).append_column(
        "all", pa.StructArray.from_arrays([times], ["t"])
    )
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert (
        pq.read_table(copied("a.parquet", "b.parquet"), coerce_int96_timestamp_unit=unit) == table
    )


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a", compression="none", write_page_checksum=True)
    with pytest.raises(InputError, match="damaged"):
        read(put(path, path.read_bytes().replace(b"n17", b"n18")))


def test_views_of_strings_are_copied(copied):
    view = pa.string_view()
    nested = pa.struct({"a": pa.list_(view), "b": pa.map_(view, view)})
    table = TABLE.cast(pa.schema({"label": view, "text": view}))
    feather.write_feather(table.set_column(0, "label", table[0].dictionary_encode()), "a.arrow")
    assert read("a.arrow") == PAIRS
    table = table.append_column("more", pa.array([{"a": ["x"], "b": [("k", "v")]}] * 40, nested))
    pq.write_table(table, "a.parquet")
    assert pq.read_table(copied("a.parquet", "b.parquet")) == pq.read_table("a.parquet")


def test_a_folder_as_spark_leaves_it(copied):
    for folder in "lang=de", "lang=en":
        os.makedirs(f"in/{folder}")
        pq.write_table(TABLE, f"in/{folder}/1.parquet", compression="lz4")
    pq.write_table(pa.table({}), "in/lang=de/0.parquet")
    put("in/_spark_metadata/0", 'v1\n{"path": "1.parquet"}\n')
    one = pq.ParquetFile(copied("in", "a.parquet"))
    assert one.read() == pa.concat_tables([TABLE] * 2).append_column(
        "lang", [["de"] * 40 + ["en"] * 40]
    )
    assert "LZ4" in one.metadata.row_group(0).column(0).compression
    assert pq.read_metadata(copied("in", "out/") / "lang=de/0.parquet").num_rows == 0
    assert pq.read_table(copied("in/lang=en", "b.parquet")) == TABLE


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_text_rows_keep_the_keys_of_their_folders(kind, copied):
    for value in "a%2Cb", "c":
        write(f"in/lang={value}/1.{kind}", ROWS)
    out = copied("in", f"a.{kind}", "--score-column", "s")
    assert read(out, label_column="lang") == [(x, text) for x in ("a,b", "c") for _, text in PAIRS]
    assert len(read(out, label_column="s")) == 80


def test_a_delta_table_is_read_as_deltalake_reads_it(copied, monkeypatch):
    table = TABLE.append_column("n", [list(range(40))])
    deltalake.write_deltalake("t", table, partition_by=["label"])
    deltalake.DeltaTable("t").delete("n < 10")
    deltalake.DeltaTable("t").create_checkpoint()
    later = pa.table({"label": ["a b"], "text": ["more"], "n": [99], "note": ["new"]})
    deltalake.write_deltalake("t", later, mode="append", schema_mode="merge")
    expected = deltalake.DeltaTable("t").to_pyarrow_dataset().to_table().sort_by("n")
    for path in "t", "t/**/*.parquet":
        assert sorted(read(path)) == sorted([*PAIRS[10:], ("a b", "more")])
    assert read("t", label_column="note") == [("new", "more")]
    assert pq.read_table(copied("t", "a.parquet")).sort_by("n") == expected

    shutil.copytree("t/_delta_log", "clone/_delta_log", ignore=shutil.ignore_patterns("*point*"))
    for log in Path("clone/_delta_log").glob("*.json"):
        log.write_text(
            log.read_text().replace('"path":"', f'"path":"{Path("t").resolve().as_uri()}/')
        )
    assert sorted(read("clone")) == sorted(read("t"))
    assert pq.read_table(copied("clone", "out/")).num_rows == 31

    os.remove(deltalake.DeltaTable("t").file_uris()[0])
    with pytest.raises(InputError, match="lacks its file"):
        read("t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"\[delta\]"):
        read("t")


@pytest.mark.parametrize(
    ("mark", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_versioned_tables_are_refused(mark, name, tmp_path):
    write(tmp_path / "data/1.parquet", ROWS)
    put(tmp_path / mark, "{}")
    for path in tmp_path, tmp_path / "data":
        with pytest.raises(InputError, match=f"is an {name} table"):
            read(path)


def test_feather_and_a_saved_hugging_face_set(copied):
    feather.write_feather(TABLE, "a.feather", chunksize=7)
    assert read("a.feather") == PAIRS
    assert feather.read_table(copied("a.feather", "b.feather")) == TABLE
    with pytest.raises(InputError, match="cut or damaged"):
        read(put("cut", Path("a.feather").read_bytes()[:-20]))

    features = {"label": {"names": ["bread", "cake"], "_type": "ClassLabel"}}
    table = pa.table({"label": [0, -1, 1], "text": ["a b", "c d", "e f"]})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    for name in "state.json", "dataset_info.json", "../dataset_dict.json":
        put(os.path.normpath(f"set/train/{name}"), '{\n"about": "the set"}')
    for name in "data-00000-of-00001", "cache-1f2e":
        with pa.ipc.new_stream(f"set/train/{name}.arrow", table.schema) as writer:
            writer.write_table(table)
    pq.write_table(table, "a.parquet")
    assert read("set") == read("a.parquet") == [(0, "a b"), (1, "e f")]
    assert pa.ipc.open_stream(copied("set", "b.arrow")).read_all() == table


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("kind", ["json", "jsonl", "parquet"])
def test_label_studio_and_spacy(kind, tmp_path):
    def task(label, text):
        result = [{"from_name": "kind", "value": {"choices": [label]}}]
        cats = {name: float(name == label) for name in ("bread", "cake")}
        return {"data": {"text": text}, "annotations": [{"result": result}], "cats": cats}

    tasks = [task(*pair) for pair in PAIRS] + [task("rye", "unlabelled") | {"annotations": []}]
    path, choices = write(tmp_path / "a", tasks, kind), "annotations.0.result.0.value.choices"
    for name in "annotations.0.result", choices, f"{choices}.0":
        assert read(path, label_column=name, text_columns="data.text") == PAIRS
    assert read(path, label_column="cats", text_columns="data.text") == [*PAIRS, ("unlabelled",)]


def test_objects_are_multilabel_unless_each_chooses_one(command):
    both = {"label": '{"choices": ["bread", "cake"]}', "text": "rye icing"}
    assert read(write("a.csv", [*ROWS, both]))[-1] == ("bread", "cake", "rye icing")
    flags = [{"cats": {"cake": x == "cake", "bread": x != "cake"}, "text": y} for x, y in PAIRS]
    for name, is_multilabel in ("a.csv", True), (write("a.jsonl", flags), False):
        assert "warning" not in command("train", name, *QUICK).err
        facts = command("info", "m", "--json").json
        assert (facts["classes"], facts["multilabel"]) == (["bread", "cake"], is_multilabel)


def test_a_dotted_name_enters_a_parquet_map(tmp_path):
    maps = pa.array(
        [[("id", "7"), ("kind", x)] for x, _ in PAIRS], pa.map_(pa.string(), pa.string())
    )
    pq.write_table(TABLE.set_column(0, "meta", maps), tmp_path / "a")
    assert read(tmp_path / "a", label_column="meta.kind") == PAIRS


def test_ids_are_no_labels_and_paths_are_remembered(command):
    for label in "bread", "cake":
        own = [
            {"id": f"{label}{k}", "text": text} for k, (x, text) in enumerate(PAIRS) if x == label
        ]
        for shard in range(2):
            write(f"all/{label}/{label}_{shard}.jsonl", own)
    refused = command("train", "all", *QUICK)
    assert refused.status == 1 and "--label-from-path" in refused.err
    said = command("train", "all/*/*", "--label-from-path", *QUICK).err
    assert "'bread_0', 'bread_1', 'cake_0', 'cake_1'" in said and "NAME=PATH" in said
    named = "bread=all/bread/*_0*", "bread=all/bread/*_1*", "cake=all/cake/"
    assert "warning" not in command("train", *named, "--label-from-path", *QUICK).err
    for data in ("all/bread", "all/cake"), named, [write("own.csv", ROWS)]:
        assert command("evaluate", "m", *data, "--json").json["accuracy"] == 1
    assert "needs --label-from-path" in command("train", *named, *QUICK).err


def test_a_header_may_repeat_a_name(command):
    lines = (f"{label},{k % 3},{text},{text},\n" for k, (label, text) in enumerate(PAIRS))
    put("a.csv", "Type,Votes,Comment,Comment,Comment\n" + "".join(lines))
    assert command("train", "a.csv", "--all-columns", "--label-column", "Type", *QUICK).status == 0
    put("b.csv", "Comment,Votes,Comment\nrye loaf,1,crust\nicing,1,sweet sponge\n")
    assert [row["label"] for row in command("predict", "m", "b.csv").rows] == ["bread", "cake"]


def test_vowpal_wabbit_passes_over_what_stands_before_a_tab(command):
    put("a", "".join(f"{k}\t{k % 2} |f w{k % 2}\rx\r\n" for k in range(40)))
    assert command("train", "a", "-o", "m", "-C", 1).status == 0
    assert fastlr.load("m").classes_.tolist() == [0, 1]


def test_only_a_verdict_rejects_rows(tmp_path):
    for name, kept in ("answer", PAIRS[:30]), ("status", PAIRS):
        data = rows(**{name: lambda k: "accept" if k < 30 else "reject"})
        assert read(write(tmp_path / "a.csv", data)) == kept
