"""From files and strings to matrices, and how soon the command starts."""

import time

import pytest
from processes import FASTLR, output
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.feature_extraction.text import HashingVectorizer
from workloads import case, matrix, texts

from fastlr import TextVectorizer, load_svmlight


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
        20,
        "HashingVectorizer",
        lambda: peer.transform(documents),
        lambda ours, theirs: ours.sum() >= theirs.sum(),  # it drops punctuation and single letters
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
        f"tiny train: {race.seconds:.2f} s (target 1.5); first ever {first:.1f} s (target 20)",
    )
