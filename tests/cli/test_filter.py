"""`fastlr filter`, and the folders of shards that it and `predict` write."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import sys
import threading
import time
from pathlib import Path

import files
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastlr
from fastlr.model.flat import Flat
from fastlr.predict.quantiles import Ranks
from fastlr.read.compression import zstandard
from fastlr.read.source import Source

CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstandard()}
CAKE = "filter", "model", "--class", "cake"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("models"), files.rows()
    bakery = [row["text"] for row in rows], [row["label"] for row in rows]
    for name, data in {"model": bakery, "topics": files.topics(300)}.items():
        fastlr.TextClassifier().fit(*data).save(folder / name)
    return folder


@pytest.fixture(autouse=True)
def models(command, saved):
    for path in saved.iterdir():
        files.put(path.name, path.read_bytes())


def content(path):
    return Path(path).read_bytes()


def listing(folder):
    return sorted(str(x.relative_to(folder)) for x in Path(folder).rglob("*") if x.is_file())


def crawl(count, seed=0):
    rows = enumerate(files.topics(count, seed=seed)[0])
    return [json.dumps({"text": x, "meta": {"id": [seed, k]}}).encode() + b"\n" for k, x in rows]


def passing(lines, least):
    texts = [json.loads(line)["text"] for line in lines]
    scores = fastlr.load("topics").predict_proba(texts)[:, :2].sum(axis=1)
    return b"".join(line for line, score in zip(lines, scores, strict=True) if score >= least)


TOPICS = "filter", "topics", "--class", "c0", "--class", "c1"

# What stands above the rows, a row of cake, one of bread, and a line that is no row.
FORMS = {
    "jsonl": ("", '{"n":1.50,"text" : "sweet \\u00e9","m":[{}]} \r\n', '{"text":"rye"}\n', "\r\n"),
    "csv": ('Export\n\nid,text\n', '007,"sweet ""é""\nicing"\n', "8,  rye\n", "\n"),
    "stray.csv": ("\ufeffid;text\r\n", '5" pan;"sweet\r\nicing"\r\n', '7";rye\r\n', "id;text\r\n"),
    "tsv": ("text\tid\n", 'sweet "icing\t1\n', "rye\t2\n", ""),
    "txt": ("", "__label__x  sweet icing\n", "__label__y rye\n", ""),
    "lines": ("", "sweet, icing \r", "rye\r", ""),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_rows_keep_their_bytes(command, name, either_parser, monkeypatch):
    monkeypatch.setattr("fastlr.predict.stream.PART_BYTES", 150)
    top, cake, bread, gap = FORMS[name]
    files.put(f"a.{name}", top + (cake + bread) * 9 + gap + (cake + cake + bread) * 7)
    arguments = f"a.{name}", "-o", f"b.{name}", "--rejected", f"c.{name}.gz", "--json"
    assert command(*CAKE, *arguments).json == {"rows": 39, "passed": 23, "threshold": 0.5}
    assert content(f"b.{name}").decode() == top + cake * 23
    assert gzip.decompress(content(f"c.{name}.gz")).decode() == top + bread * 16
    assert command(*CAKE, f"a.{name}", "--invert").out == top + bread * 16


@pytest.mark.parametrize(
    ("encoding", "mark", "stored"),
    [("cp1252", b"", "cp1252"), ("utf-16", codecs.BOM_BE, "utf-16-be")],
)
def test_another_encoding_stays(command, encoding, mark, stored):
    files.put("a.csv", mark + "text,é\nrye,1\nsweet,€\n".encode(stored))
    command(*CAKE, "a.csv", "-o", "b.csv", "--encoding", encoding)
    assert content("b.csv") == mark + "text,é\nsweet,€\n".encode(stored)


@pytest.mark.parametrize(
    ("name", "top", "rows"),
    [
        ("a.svm", "# made\n", ["0 1:1 # a\n", "1 2:1.0\n"]),
        ("a.vw", "\n", ["0 |f a\n", "1 t|f b\n"]),
    ],
)
def test_rows_of_features(command, name, top, rows):
    command("train", files.put(name, top + "".join(rows * 20)), "-o", "numbers")
    assert command("filter", "numbers", name, "--class", 1).out == rows[1] * 20
    assert (
        "no columns" in command("filter", "numbers", name, "--class", 1, "--score-column", "p").err
    )


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "json", "parquet"])
def test_a_score_column(command, kind, either_parser):
    rows = files.rows(note=lambda k: f'a,"b\n{k}}}')
    files.write(f"a.{kind}", rows)
    flags = "--score-column", "p,é", "--min-probability", 0
    command(*CAKE, f"a.{kind}", f"a.{kind}", "-o", f"b.{kind}", *flags)
    if kind == "parquet":
        found = pq.read_table("b.parquet").to_pylist()
    elif "sv" in kind:
        text = io.StringIO(content(f"b.{kind}").decode(), newline="")
        found = list(csv.DictReader(text, delimiter="," if kind == "csv" else "\t"))
    else:
        text = content(f"b.{kind}")
        found = json.loads(text) if kind == "json" else list(map(json.loads, text.splitlines()))
    scores = fastlr.load("model").predict_proba([row["text"] for row in rows])[:, 1]
    assert [float(row.pop("p,é")) for row in found] == pytest.approx([*scores, *scores])
    assert found == rows * 2
    assert "already" in command(*CAKE, f"b.{kind}", "-o", f"c.{kind}", *flags).err


def test_a_dotted_score_column_is_nested(command):
    rows = [{"text": "rye", "m": x} for x in ({"a": 1}, {"a": 2}, None)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    files.write("a.jsonl", [*rows, {"text": "rye"}])
    flags = "--invert", "--score-column", "m.q.p"
    found = command(*CAKE, "a.jsonl", *flags).rows
    p = {"q": {"p": found[0]["m"]["q"]["p"]}}
    assert [row["m"] for row in found] == [{"a": 1} | p, {"a": 2} | p, p, p]
    command(*CAKE, "a.parquet", *flags, "-o", "b.parquet")
    assert pq.read_table("b.parquet")["m"].to_pylist() == [{"a": x} | p for x in (1, 2, None)]
    for name in "a.jsonl", "a.parquet":
        for column in "m.a", "text.p":
            assert "another name" in command(*CAKE, name, "--score-column", column).err


def test_a_later_row_that_has_the_score_column_is_refused(command, either_parser):
    files.put("a.jsonl", '{"text": "rye", "m": {"p": 1}}\n' * 1200 + '{"text": "", "p": null}\n')
    result = command(*CAKE, "a.jsonl", "--score-column", "p", "--skip-bad-rows", "-o", "b.jsonl")
    assert "line 1201: this row has 'p' already" in result.err and not os.path.exists("b.jsonl")


def test_no_row_of_the_positive_class_passes_as_another(command):
    texts, labels = files.topics(600)
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(600) < 0.4, rng.permutation(labels), labels)
    model = fastlr.TextClassifier(positive="c0", target_recall=0.9).fit(texts, noisy)
    model.save("rare")
    texts = files.topics(300, seed=1)[0]
    files.write("a.jsonl", [{"text": text} for text in texts])
    p, is_other = model.predict_proba(texts), model.predict(texts) != "c0"
    assert model.threshold_ < 0.5 and ((p[:, 1] >= 0.5) & ~is_other).any()

    def passed(*classes):
        flags = [x for name in classes for x in ("--class", name)]
        found = {row["text"] for row in command("filter", "rare", "a.jsonl", *flags).rows}
        return [text in found for text in texts]

    assert passed() == list(p[:, 0] >= model.threshold_) == list(~is_other)
    assert passed("c1", "c2") == list(is_other)
    assert passed("c1") == list(is_other & (p[:, 1] >= 0.5))
    assert fastlr.load("model").threshold_ is None


def test_a_title_does_not_stand_in_for_the_text(command):
    rows = [
        {"title": f"a title {k}", "raw_content": row["text"]} for k, row in enumerate(files.rows())
    ]
    command("train", files.write("a.csv", files.rows()), "-o", "online", "--solver", "online")
    name = files.write("b.jsonl", [row | {"label": "cake"} for row in rows])
    for arguments in CAKE, ("predict", "online"), ("update", "online", "-o", "new"):
        result = command(*arguments, name)
        assert "could be 'title' or 'raw_content'; name one with --text-column" in result.err
    files.write("c.jsonl", [{"id": k, "raw_content": "sweet icing"} for k in range(9)])
    assert "'id' has only numbers" in command(*CAKE, "c.jsonl").err
    files.write("c.jsonl", [{"id": k, "raw_content": f"sweet icing {k}"} for k in range(9)])
    assert len(command(*CAKE, "c.jsonl").rows) == 9


def test_uneven_rows_get_their_score_in_its_column(command):
    files.put("a.csv", "text,a,b\n" + "rye,1,2\n" * 5 + "rye,1\nrye,1,2,,\n")
    out = command(*CAKE, "a.csv", "--invert", "--score-column", "p").out
    assert [row[:-1] for row in csv.reader(io.StringIO(out))][-2:] == [
        ["rye", "1", ""],
        ["rye", "1", "2"],
    ]


def test_parquet_keeps_its_schema(command):
    rows = files.rows(meta=lambda k: {"tags": ["a"] * k}, n=int)
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"made": "here"})
    table = table.set_column(0, "label", table["label"].dictionary_encode())
    table = table.append_column("when", table["n"].cast(pa.timestamp("ms", "UTC")))
    pq.write_table(table, "a.parquet", compression="zstd", row_group_size=9)
    pq.write_table(table[:0], "none.parquet")
    command(*CAKE, "a.parquet", "none.parquet", "-o", "out/")
    found, stored = pq.ParquetFile("out/a.parquet"), pq.read_table("a.parquet")
    assert found.schema_arrow.equals(stored.schema, check_metadata=True)
    assert found.read().to_pylist() == table.to_pylist()[1::2]
    assert found.metadata.row_group(0).column(0).compression == "ZSTD"
    assert pq.read_table("out/none.parquet") == pq.read_table("none.parquet")


def test_multilabel_scores_by_the_likeliest_class(command):
    texts, labels = files.topics(200)
    model = fastlr.TextClassifier().fit(texts, [[x, "all"][: 1 + (x > "c0")] for x in labels])
    model.save("tags")
    files.write("a.jsonl", [{"text": text} for text in texts])
    flags = "--class", "all", "--class", "c2", "--min-probability", 0, "--score-column", "p"
    found = [row["p"] for row in command("filter", "tags", "a.jsonl", *flags).rows]
    assert found == pytest.approx(model.predict_proba(texts)[:, [0, 3]].max(axis=1))


def test_a_top_share_has_one_threshold(command, monkeypatch):
    scored, scores = [], Flat.scores
    monkeypatch.setattr(Flat, "scores", lambda *x: scored.append(len(x[1])) or scores(*x))
    lines = {f"in/{k}.jsonl": crawl(100 * k, k) for k in (1, 2, 3)}
    for name, own in lines.items():
        files.put(name, b"".join(own))
    arguments = *TOPICS, "in", "--top-share", 0.1, "--json", "-o"
    found = command(*arguments, "all.jsonl").json
    assert (found["rows"], found["passed"]) == (600, 60) and command(
        *arguments, "out/"
    ).json == found
    assert sum(scored) == 2 * 600
    expected = [passing(own, found["threshold"] - 1e-12) for own in lines.values()]
    assert [content(f"out/{k}.jsonl") for k in (1, 2, 3)] == expected
    assert content("all.jsonl") == b"".join(expected)

    os.remove("out/1.jsonl")
    os.utime("out/2.jsonl", (1, 1))
    assert command(*arguments, "out/").json == found and os.path.getmtime("out/2.jsonl") == 1
    files.put("in/3.jsonl", b"".join(crawl(700)))
    assert command(*arguments, "out/").json["passed"] == 100 and os.path.getmtime("out/2.jsonl") > 1
    assert "name all the inputs" in command(*TOPICS, "in/1.jsonl", *arguments[-4:], "out/").err
    files.put("same.jsonl", b"".join(crawl(1) * 50))
    assert "many tie" in command(*TOPICS, "same.jsonl", "--top-share", 0.1).err


def test_ranks_stay_close_when_they_are_thinned(monkeypatch):
    monkeypatch.setattr("fastlr.predict.quantiles._EXACT", 10)
    scores = np.sort(1 - np.random.default_rng(0).random(400_000) ** 3)
    for order in scores, scores[::-1], np.random.default_rng(1).permutation(scores):
        ranks = Ranks.merged(map(Ranks.of, np.array_split(order, 100)))
        assert len(ranks.scores) < 40_000
        for share in 1e-4, 0.01, 0.3, 1:
            assert (scores >= ranks.threshold(share)).mean() == pytest.approx(share, rel=0.003)


@pytest.fixture
def shards():
    """The lines of each shard under in/."""
    lines = {f"{k % 2}/{k}.jsonl{x}": crawl(3000, k) for k, x in enumerate(["", *CODECS])}
    lines["0/none.jsonl.gz"] = []
    for name, own in lines.items():
        codec = CODECS.get(Path(name).suffix)
        files.put(f"in/{name}", (codec.compress if codec else bytes)(b"".join(own)))
    return lines


def check_shards(lines, folder="out"):
    assert listing(folder) == sorted([".fastlr-journal", *lines])
    for name, own in lines.items():
        codec, found = CODECS.get(Path(name).suffix), content(f"{folder}/{name}")
        assert (codec.decompress(found) if codec else found) == (passing(own, 0.5) if own else b"")


def test_a_shard_for_each_shard_and_only_what_is_left(command, shards):
    arguments = *TOPICS, "in", "-o", "out/", "--rejected", "others/", "--json"
    first = command(*arguments).json
    check_shards(shards)
    assert listing("others") == listing("out") and first["rows"] == 15_000
    for name in shards:
        os.utime(f"out/{name}", (1, 1))
    os.remove("others/1/1.jsonl.gz")
    shards["0/0.jsonl"].reverse()
    files.put("in/0/0.jsonl", b"".join(shards["0/0.jsonl"]))
    os.utime("in/0/0.jsonl", (2, 2))
    with open("out/.fastlr-journal", "a") as journal:
        journal.write('\n[["0/2.js')
    assert command(*arguments, "--threads", 1).json == first
    assert [x for x in shards if os.path.getmtime(f"out/{x}") > 1] == ["0/0.jsonl", "1/1.jsonl.gz"]
    check_shards(shards)

    assert "another --min-probability" in command(*arguments, "--min-probability", 0.6).err
    assert "another command" in command("predict", "topics", "in", "-o", "out").err
    files.put("topics", content("topics") + b"\0")
    assert "another model" in command(*arguments).err


def test_predictions_for_each_shard(command, shards):
    assert command("predict", "topics", "in/*/*", "-o", "out/", "--keep", "meta.id").status == 0
    assert listing("out")[1:] == sorted(f"{name}.jsonl" for name in shards)
    expected = command("predict", "topics", "in/1/1.jsonl.gz", "--keep", "meta.id").out
    assert content("out/1/1.jsonl.gz.jsonl").decode() == expected
    assert json.loads(expected.splitlines()[7])["meta.id"] == [1, 7]


@pytest.mark.parametrize("flags", [[], ["--top-share", 0.5]])
def test_a_damaged_shard_stops_no_other(command, shards, flags):
    arguments = *TOPICS, "in", "-o", "out/", *flags
    command(*arguments)
    whole = content("in/1/1.jsonl.gz")
    files.put("in/1/1.jsonl.gz", whole[:-2000])
    files.put("in/0/0.jsonl", content("in/0/0.jsonl")[:-9])
    os.remove("out/0/2.jsonl.bz2")
    result = command(*arguments)
    line = 1 + gzip.zlib.decompressobj(31).decompress(whole[:-2000]).count(b"\n")
    assert result.status == 1 and result.err.count("fastlr: ") == 3
    assert f"1.jsonl.gz, line {line}: " in result.err and "0.jsonl, line 3000: " in result.err
    assert set(shards) - set(listing("out")) == {"0/0.jsonl", "1/1.jsonl.gz"}


def test_an_unexpected_error_ends_only_its_shard(command, shards, monkeypatch):
    held = Source.held
    monkeypatch.setattr(Source, "held", lambda x: 1 / 0 if "bz2" in x.name else held(x))
    result = command(*TOPICS, "in", "-o", "out/")
    assert result.status == 1 and "2.jsonl.bz2: ZeroDivisionError" in result.err
    del shards["0/2.jsonl.bz2"]
    check_shards(shards)


def test_on_a_cluster_that_loses_a_worker(command, shards, client):
    def kill():
        while len(list(Path("out").glob("*/[0-9]*"))) < 1:
            time.sleep(0.005)
        nanny = next(iter(client.cluster.workers.values()))
        os.kill(nanny.pid, 9)

    (killer := threading.Thread(target=kill, daemon=True)).start()
    cluster = "--scheduler", client.scheduler.address
    assert command(*TOPICS, "in", "-o", "out/", *cluster, "--json").json["rows"] == 15_000
    killer.join()
    check_shards(shards)
    share = *TOPICS, "in", "--top-share", 0.2, "--json", "-o"
    assert command(*share, "there/", *cluster).json == command(*share, "here/").json
    files.put("in/0/0.jsonl", content("in/0/0.jsonl")[:-9])
    result = command(*TOPICS, "in", "-o", "out/", *cluster, "--skip-bad-rows", "--json")
    assert result.json["rows"] == 14_999 and "0.jsonl, line 3000: " in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in/a.csv", "--class: 'bread', 'cake'"),
        ("in/a.csv --class caek", "the nearest is 'cake'"),
        ("in/a.csv --class cake -o in/a.csv", "is also an input"),
        ("in/a.csv --class cake -o in", "is also an input"),
        ("in --class cake -o in/out/", "is within the input"),
        ("in --class cake -o x.csv --rejected in/b.csv", "is within the input"),
        ("in/*.csv --class cake -o in/x.csv", "is within the input"),
        ("in --class cake -o x.csv --rejected ./x.csv", "the same file"),
        ("in --class cake -o x/ --rejected x/y/", "neither within the other"),
        ("in --class cake -o x/ --rejected y.csv", "both be folders"),
        ("in --class cake -o model/", "is a file"),
        ("in --class cake -o x.parquet", "would be no .parquet file"),
        ("in other.csv --class cake -o x.csv", "other columns"),
        ("book.xlsx --class cake -o x.xlsx", "save it as CSV"),
        ("in --class cake --json", "need a file"),
        ("- --class cake --top-share 0.1", "needs files"),
        ("- --class cake -o x/", "needs files"),
        ("in --class cake --top-share 10", "such as 0.1"),
        ("in --class cake --top-share 0.1 --min-probability 0.1", "give one"),
        ("in --class cake --scheduler tcp://127.0.0.1:1", "needs -o FOLDER/"),
    ],
)
def test_refusals_write_nothing(command, arguments, message, monkeypatch):
    files.write("in/a.csv", files.rows())
    files.write("other.csv", files.rows(n=str))
    files.write("book.xlsx", files.rows())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"rye\n")))
    before = {path: path.is_dir() or content(path) for path in Path().rglob("*")}
    result = command("filter", "model", *arguments.split())
    assert result.status == 1 and message in result.err
    assert {path: path.is_dir() or content(path) for path in Path().rglob("*")} == before
