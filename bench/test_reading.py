"""From files and strings to matrices, and how soon the command starts."""

import csv
import json
import time

import published
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import pytest
from processes import FASTLR, output
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.feature_extraction.text import HashingVectorizer
from timing import best_time
from workloads import case, matrix, texts

from fastlr import TextVectorizer, load_svmlight, loading
from fastlr.settings.plan import make_plan


@pytest.mark.parametrize("name", [case(name, quick=True) for name in ("imdb", "a9a")])
def test_svmlight(race, name, tmp_path):
    path = str(tmp_path / name)
    dump_svmlight_file(*matrix(name), path)
    race.ours(lambda: load_svmlight(path))
    race.against(
        "reading svmlight",
        8,
        "load_svmlight_file",
        lambda: load_svmlight_file(path),
        lambda ours, theirs: (ours[0] != theirs[0]).nnz == 0 and (ours[1] == theirs[1]).all(),
        published.ratio("Reading and starting", "result", "reading svmlight (imdb, a9a)"),
    )


@pytest.mark.parametrize(
    "name", [case(name, quick=name != "reddit100") for name in ("imdb", "20news", "reddit100")]
)
def test_text_to_counts(race, name):
    documents, _ = texts(name)
    ours = TextVectorizer(ngrams=2, char_ngrams=None, weighting="count", norm=None)
    peer = HashingVectorizer(ngram_range=(1, 2), alternate_sign=False, norm=None)
    race.ours(lambda: ours.transform(documents))
    race.against(
        "text to counts",
        50,
        "HashingVectorizer",
        lambda: peer.transform(documents),
        lambda ours, theirs: ours.sum() >= theirs.sum(),  # it drops punctuation and single letters
        published.ratio(
            "Reading and starting", "result", "text to counts (imdb, 20news, reddit100)"
        ),
    )


STRINGS = pa.schema({"label": pa.string(), "text": pa.string()})
BARE_ARROW = {
    "csv": lambda path: pa.csv.read_csv(
        path,
        parse_options=pa.csv.ParseOptions(newlines_in_values=True),
        convert_options=pa.csv.ConvertOptions(column_types=STRINGS),
    ),
    "jsonl": pa.json.read_json,
    "parquet": pa.parquet.read_table,
}


def write_table(path, kind, columns):
    rows = zip(*columns.values(), strict=True)
    if kind == "parquet":
        pa.parquet.write_table(pa.table(columns), path)
        return str(path)
    with open(path, "w", encoding="utf-8", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerows([list(columns), *rows])
        else:
            objects = (dict(zip(columns, row, strict=True)) for row in rows)
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in objects)
    return str(path)


def read_as_train_does(path):
    """From the path to parts with numbered labels: the rows, and the bytes of their texts."""
    with loading.load_files([path], make_plan({})) as loaded:
        return loaded.data.total(lambda part: (len(part), len(part.texts.utf8)))


@pytest.mark.parametrize("kind", BARE_ARROW)
@pytest.mark.parametrize("name", ["imdb", "nsmc"])
def test_tables(race, name, kind, tmp_path):
    documents, labels = texts(name)
    path = write_table(tmp_path / name, kind, {"label": list(map(str, labels)), "text": documents})
    race.ours(lambda: read_as_train_does(path), rounds=15)
    race.against(
        "reading tables",
        1 / 1.5,
        "bare pyarrow",
        best_time(lambda: BARE_ARROW[kind](path), 15),
        lambda ours, table: ours[0] == len(table),
    )


def shaped(path, kind, rows=20_000, columns=0, length=10):
    texts = [f"{k} " + "word " * length for k in range(rows)]
    unused = {f"c{k}": ["x"] * rows for k in range(columns)}
    return write_table(path, kind, {"label": ["a", "b"] * (rows // 2), "text": texts, **unused})


def with_new_keys(path, rows):
    objects = ({"label": "ab"[k % 2], "text": "a b", f"key {k}": 1} for k in range(rows))
    path.write_text("\n".join(map(json.dumps, objects)))
    return str(path)


GROWING = {
    **{f"{x} rows": lambda p, n, x=x: shaped(p, x, rows=50_000 * n) for x in BARE_ARROW},
    **{f"{x} columns": lambda p, n, x=x: shaped(p, x, 200, columns=1000 * n) for x in BARE_ARROW},
    **{f"{x} length": lambda p, n, x=x: shaped(p, x, 10, length=100_000 * n) for x in BARE_ARROW},
    "jsonl keys": lambda p, n: with_new_keys(p, 20_000 * n),
}


@pytest.mark.parametrize("what", GROWING)
def test_ten_times_as_much(race, what, tmp_path):
    small, large = (GROWING[what](tmp_path / str(times), times) for times in (1, 10))
    race.ours(lambda: read_as_train_does(large))
    race.against(
        "reading ten times as much",
        1 / 10,
        "a tenth of it",
        lambda: read_as_train_does(small),
        lambda ours, tenth: ours[0] >= tenth[0],
    )


def test_help(race):
    race.ours(lambda: output(*FASTLR, "--help"))
    race.note("start-up", f"--help: {race.seconds:.2f} s (target 0.2)")


@pytest.mark.parametrize(
    ("kind", "rows"),
    [("svmlight", "1 1:1\n0 2:1\n"), ("text", "a,good film\nb,dull film\n")],
    ids=["svmlight", "text"],
)
def test_tiny_train(race, kind, rows, tmp_path):
    (tmp_path / kind).write_text(rows * 20)

    def train():
        output(
            *FASTLR,
            "train",
            "-q",
            tmp_path / kind,
            "-o",
            tmp_path / "model",
            NUMBA_CACHE_DIR=str(tmp_path),
        )

    started = time.perf_counter()
    train()
    first = time.perf_counter() - started
    race.ours(train, rounds=3)
    race.note(
        "start-up",
        f"tiny train: {race.seconds:.2f} s (target 0.8); first ever {first:.1f} s (target 6)",
    )
