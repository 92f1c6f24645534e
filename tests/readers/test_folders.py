"""Globs, folders of data files, partitions, and a folder or a file for each class."""

from pathlib import Path

import pytest
from files import put, read, rows, write

import fastlr
from fastlr.errors import InputError

QUICK = "-o", "m", "--ngrams", 1, "-C", 10
pytestmark = pytest.mark.usefixtures("one_fold", "command")  # for its empty folder
EXPECTED = sorted((row["label"], row["text"]) for row in rows())


@pytest.mark.parametrize("pattern", ["data/**/*.jsonl", "data/**", "data"])
def test_every_depth(pattern):
    for k, folder in enumerate(["data", "data/a", "data/a/b", "data/c/d/e"]):
        write(f"{folder}/rows.jsonl", rows()[k::4])
    for name in "_SUCCESS", ".rows.jsonl.crc", "_temporary/0/rows.jsonl":
        put(f"data/{name}", b"\0\1junk")
    assert sorted(read(pattern)) == EXPECTED


def partitioned(key, kind="parquet", **others):
    for label in "bread", "cake":
        own = [row for row in rows(**others) if row.pop("label") == label]
        write(f"part/{key}={label}/0.{kind}", own)


@pytest.mark.parametrize("pattern", ["part", "part/*", "part/*/*"])
@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize("others", [{}, {"lang": lambda k: "en"}, {"topic": lambda k: "food"}])
def test_a_partition_is_a_column(pattern, kind, others):
    partitioned("label", kind, **others)
    assert sorted(read(pattern)) == EXPECTED


def test_a_partition_by_flag_or_with_a_warning(command):
    partitioned("genre", lang=lambda k: "ab"[k % 4 // 2])
    assert sorted(read("part", label_column="genre")) == EXPECTED
    assert "not the folders' 'genre'" in command("train", "part", *QUICK).err


def test_a_file_s_own_column_wins_and_values_are_unescaped():
    write("own/label=x/category=y/0.csv", rows())
    assert sorted(read("own")) == EXPECTED
    for value in "New%20York", "__HIVE_DEFAULT_PARTITION__":
        write(f"part/label={value}/0.jsonl", [{"text": "a b"}])
    assert read("part") == [("New York", "a b")]


def by_class(parent="texts"):
    for k, (label, text) in enumerate(EXPECTED):
        put(f"{parent}/{label}/{k:02}", f"{text}\n")


def test_a_folder_for_each_class(command, elsewhere):
    by_class()
    put("texts/README.md", "about"), put("texts/cake/.DS_Store", b"\0\xff")
    assert read("texts") == EXPECTED
    quick = fastlr.TextClassifier(classifier=fastlr.LogisticRegression(tol=0.1))
    model = fastlr.fit_files("texts", quick, **elsewhere)
    assert model.predict(["rye"]) == ["bread"]
    assert "warning" not in command("train", "texts", *QUICK).err
    assert command("evaluate", "m", "texts", "--json").json["accuracy"] == 1
    assert len(command("predict", "m", "texts/cake").rows) == 20
    assert command("train", "texts/bread", "texts/cake", *QUICK).status == 0
    assert "is also an input" in command("predict", "m", "texts", "-o", "texts/cake/20").err


def test_what_is_odd_about_class_folders_is_said(command):
    by_class("all/train"), by_class("all/test"), put("all/vocabulary.txt", "rye")
    said = command("train", "all", *QUICK).err
    assert "80 texts lie deeper" in said and "such as all/vocabulary.txt" in said
    put("all/test/cake/latin", b"first\ncaf\xe9")
    with pytest.raises(InputError, match=r"latin, line 2: .*--encoding"):
        read("all/test")


def test_a_file_for_each_class(command):
    for label in "bread", "cake":
        put(f"lines/{label}.txt", "".join(f"{y}\n\n" for x, y in EXPECTED if x == label))
    assert read("lines", format="lines") == read("lines/*.txt", format="lines") == EXPECTED
    assert "--format lines" in command("train", "lines", *QUICK).err
    assert (
        "a file for each class"
        in command("train", "lines/cake.txt", "--format", "lines", *QUICK).err
    )


def test_other_files_beside_data_are_passed_over_aloud(command):
    write("data/rows.csv", rows()), put("data/plot.py", "import sys, os\n")
    assert "such as data/plot.py" in command("train", "data", *QUICK).err
    Path("none").mkdir()
    assert "no files" in command("train", "none", *QUICK).err
