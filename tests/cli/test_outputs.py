"""Where results go, and what is said of a model."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
import zlib
from pathlib import Path

import filelock
import files
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastlr import LogisticRegression
from fastlr.read.compression import zstandard
from fastlr.write.results import Output


@pytest.fixture
def model(command):
    command("train", files.write("t.csv", files.rows()), "-o", "m", "-C", 1)


def test_standard_input_is_not_replaced(command, model, monkeypatch):
    before = Path("t.csv").read_bytes()
    for arguments in ("predict", "m"), ("train",):
        with open("t.csv") as file:
            monkeypatch.setattr("sys.stdin", file)
            assert "also an input" in command(*arguments, "-", "-o", "t.csv").err
    assert Path("t.csv").read_bytes() == before


def test_a_compressed_output_and_one_that_cannot_be_written(command, model):
    codecs = {"csv.gz": gzip, "tsv.BZ2": bz2, "xz": lzma}
    for name, codec in (codecs | dict.fromkeys(["jsonl.zst", "zstd"], zstandard())).items():
        plain = Path(f"p.{name}").with_suffix("")
        for path in plain, f"p.{name}":
            assert not command("predict", "m", "t.csv", "-o", path, "-q").err
        assert codec.decompress(Path(f"p.{name}").read_bytes()) == plain.read_bytes()
    assert Path("p.zstd").read_bytes()[4] & 4  # the flag of a frame with a checksum
    assert "gets JSON Lines" in command("predict", "m", "t.csv", "-o", "p.xlsx").err
    assert Path("p.xlsx").read_bytes() == Path("p.jsonl").read_bytes()


def test_the_thread_count_changes_no_compressed_byte(command, model):
    files.write("a.csv", files.rows(count=50_000))
    for suffix in "gz", "zst":
        for threads in 1, 2:
            command("predict", "m", "a.csv", "-o", f"{threads}.{suffix}", "--threads", threads)
        assert Path(f"1.{suffix}").read_bytes() == Path(f"2.{suffix}").read_bytes()
    assert zlib.decompress(Path("1.gz").read_bytes(), 31).count(b"\n") == 50_000


def test_a_long_name_and_a_place_among_the_inputs(command, model):
    assert command("predict", "m", "t.csv", "-o", name := "中" * 80).status == 0
    assert sorted(os.listdir()) == ["m", "t.csv", name]
    files.write("data/a.csv", files.rows())
    for data in "data", "data/*", "**/*l":
        files.put("data/old.jsonl", '{"text": "rye"}')
        assert "is within the input" in command("predict", "m", data, "-o", "data/p.jsonl").err
    assert not Path("data/p.jsonl").exists()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz"])
def test_an_input_that_is_cut_while_it_is_read(command, model, monkeypatch, name):
    rows = Path(files.write("rows", files.rows(count=9000), name.split(".")[1])).read_bytes()
    first = gzip.compress(rows, 0) if "gz" in name else rows
    files.put(name, first * 9)
    monkeypatch.setattr("fastlr.predict.stream.PART_BYTES", 1 << 16)
    encoded = Output.encoded
    monkeypatch.setattr(
        Output, "encoded", lambda *x: os.truncate(name, len(first) * 5) or encoded(*x)
    )
    result = command("predict", "m", name, "-o", "p.csv")
    assert "changed while it was being read" in result.err and not Path("p.csv").exists()


def test_a_model_has_one_writer_at_a_time(command, model):
    command("train", "t.csv", "-o", "online", "--solver", "online")
    with filelock.FileLock(".online.lock"):
        for arguments in ("update", "online"), ("calibrate", "online"), ("train",):
            assert "another fastlr is writing" in command(*arguments, "t.csv", "-o", "online").err
    assert command("update", "online", "t.csv", "-o", "online").status == 0
    assert sorted(os.listdir()) == ["m", "online", "t.csv"]


def test_kept_columns_keep_their_types_in_parquet(command, model):
    rows = files.rows(meta=lambda k: {"n": k, "tags": ["a"] * (k % 2)})
    table = pa.Table.from_pylist(rows)
    table = table.append_column("small", pa.array(range(40), pa.int8()))
    pq.write_table(table.append_column("at", pa.array(range(40), pa.timestamp("ns"))), "t.parquet")
    for name, kept in (
        ("t.parquet", ["meta", "small", "at"]),
        (files.write("t.json", rows), ["meta"]),
    ):
        command("predict", "m", name, "-o", "p.parquet", *(x for y in kept for x in ("--keep", y)))
        assert pq.read_table("p.parquet").select(kept) == pq.read_table("t.parquet").select(kept)


def test_the_gap_is_that_of_the_saved_weights(command):
    texts, labels = files.topics(300)
    files.write("t.csv", [{"text": a, "label": b} for a, b in zip(texts, labels, strict=True)])
    said = command("train", "t.csv", "-o", "m", "--max-weights", 20).err
    gap = command("info", "m", "--json").json["gap_after_pruning"]
    assert gap > 0.01
    assert f"within {gap:.1e} of the optimum after pruning" in said


def test_explaining_a_files_name_and_one_class(command, model):
    assert "a file of that name exists" in command("explain", "m", "t.csv").err
    assert command("explain", "m", "rye", "--class", "cake", "--json").json["label"] == "cake"
    assert list(command("explain", "m", "--class", "cake", "--json").json) == ["cake"]
    assert "no class 'pie'" in command("explain", "m", "--class", "pie").err


def test_explaining_very_many_classes(command):
    y = np.append(np.arange(300), [299] * 5)
    LogisticRegression(multi_class="tree").fit(np.eye(300)[y], y).save("m")
    shown = command("explain", "m", "--top", 1).out
    assert shown.startswith("299\n")
    assert shown.endswith("and 200 rarer classes; --class NAME shows one, and --json all\n")
    assert len(command("explain", "m", "--json").json) == 300


def test_without_the_compiler(model):
    done = subprocess.run(
        [sys.executable, "-m", "fastlr", "predict", "m", "t.csv"],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stderr == "fastlr: fastlr's kernels run only compiled: unset NUMBA_DISABLE_JIT\n"
