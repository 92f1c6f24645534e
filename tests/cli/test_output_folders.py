"""An output folder has what its inputs give, each row once, and fastlr replaces only its own."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deltalake
import files
import pyarrow as pa
import pytest

import fastlr
from fastlr.cli.main import main

FILTER = "filter", "model", "--class", "cake", "--threads", "1", "-o", "out/"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    rows, path = files.rows(), tmp_path_factory.mktemp("model") / "model"
    fastlr.TextClassifier().fit([x["text"] for x in rows], [x["label"] for x in rows]).save(path)
    return path


@pytest.fixture(autouse=True)
def model(command, saved):
    shutil.copy(saved, "model")


def put(path, *numbers):
    """Write a row of cake and one of bread for each number, and return the first kind."""
    lines = [json.dumps({"text": x, "n": n}) + "\n" for n in numbers for x in ("icing", "rye")]
    files.put(path, "".join(lines))
    os.utime(path, ns=(numbers[0], numbers[0]))
    return "".join(lines[::2])


def contents(folder="out", *, hidden=False):
    paths = (x for x in Path(folder).rglob("*") if x.is_file())
    named = {x.relative_to(folder).as_posix(): x.read_text() for x in paths}
    return {name: text for name, text in named.items() if hidden or not name.startswith(".")}


def refusal(command, *inputs):
    before, result = contents(hidden=True), command(*FILTER, *inputs)
    assert result.status == 1 and contents(hidden=True) == before
    return result.err


def test_another_input_of_the_same_name_is_refused(command):
    first = put("2024/a.jsonl", 1)
    put("2025/a.jsonl", 2)
    put("2025/b.jsonl", 3)
    command(*FILTER, "2024")
    assert "was made from" in refusal(command, "2025")
    os.rename("2024", "moved")
    assert "are done already" in command(*FILTER, "moved").err
    shutil.rmtree("moved")  # as to make room
    assert "was made from" in refusal(command, "2025")
    assert "kept 1 outputs" in command(*FILTER, "2025/b.jsonl").err
    assert contents()["a.jsonl"] == first


def test_what_fastlr_did_not_write_stays(command):
    put("in/x/a.jsonl", 1)
    files.put("out/x/a.jsonl", "mine")
    assert "not in the journal" in refusal(command, "in")
    os.rename("out/x", "elsewhere")
    os.symlink("../elsewhere", "out/x")
    assert "is a link" in refusal(command, "in")
    os.remove("out/x")
    files.put("out/notes", "mine")
    assert command(*FILTER, "in").status == 0
    files.put("out/x/a.jsonl", contents()["x/a.jsonl"].upper())
    put("in/x/a.jsonl", 2)
    assert "has changed since" in refusal(command, "in")
    os.rename("in/x/a.jsonl", "in/b.jsonl")
    assert "has changed since" in refusal(command, "in")
    os.remove("out/x/a.jsonl")
    os.symlink("../nowhere", "out/b.jsonl")
    assert "not in the journal" in refusal(command, "in")


@pytest.mark.parametrize("edit", [(b"a.jsonl", b"../in"), (b'"filter"', b"1"), (b"[", b""), None])
def test_a_folder_with_no_sound_journal_is_refused(command, edit):
    put("in/a.jsonl", 1)
    command(*FILTER, "in")
    journal = Path("out/.fastlr-journal")
    journal.write_bytes(journal.read_bytes().replace(*edit)) if edit else journal.unlink()
    assert "journal" in refusal(command, "in")
    os.remove("out/a.jsonl")
    assert command(*FILTER, "in").status == 0


@pytest.mark.parametrize("is_quoted", [True, False])
def test_a_glob_that_matches_a_second_folder(command, is_quoted):
    rows = []
    for year in 2024, 2025:
        rows.append(put(f"in/{year}/a.jsonl", year))
        command(*FILTER, *(["in/*/*"] if is_quoted else Path().glob("in/*/*")))
    first = "2024/a.jsonl" if is_quoted else "a.jsonl"
    assert contents() == {first: rows[0], "2025/a.jsonl": rows[1]}


def test_a_delta_table_that_is_rewritten(command):
    for _ in range(2):
        deltalake.write_deltalake("in", pa.Table.from_pylist(files.rows()), mode="overwrite")
        (live,) = deltalake.DeltaTable("in").file_uris()
        assert command(*FILTER, "in").status == 0
        assert sorted(os.listdir("out")) == [".fastlr-journal", Path(live).name]


class Steps:
    """Calls a function between two of the steps by which a run changes its folders."""

    def __init__(self, monkeypatch):
        self.left, self.action = -1, None
        for name in "replace", "remove", "fsync":
            monkeypatch.setattr(os, name, self._counted(getattr(os, name)))

    def _step(self):
        self.left -= 1
        if self.left == 0:
            self.action()

    def _counted(self, function):
        def counted(*arguments):
            self._step()
            function(*arguments)
            self._step()

        return counted


@pytest.mark.parametrize("seed", range(8))
def test_random_histories(command, monkeypatch, seed):
    """`wanted` is a plain model of the folder: the text that each name must have."""
    rng, steps, arguments = random.Random(seed), Steps(monkeypatch), (*FILTER, "--rejected", "no/")
    names = [f"{folder}{name}.jsonl" for folder in ("", "x/", "x/y/") for name in "ab"]
    inputs, wanted, ever = {"first.jsonl": put("in/first.jsonl", 1)}, {}, set()

    def kill():
        """A kill runs no clean-up, so what counts is the state at this moment."""
        for folder in "out", "no":
            shutil.copytree(folder, f"killed/{folder}")

    def second_run():
        with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match="1"):
            pool.submit(main, [*arguments, "in"]).result()

    for number in range(2, 20):
        for name in rng.sample(names, rng.randint(0, 3)):
            if name in inputs and rng.random() < 0.5:
                del inputs[name]
                os.remove(f"in/{name}")
            else:
                inputs[name] = put(f"in/{name}", number, *range(rng.randint(0, 2)))
        ever |= set(inputs.items())
        named = rng.sample(sorted(inputs), 1) if rng.random() < 0.3 else list(inputs)
        steps.left, steps.action = rng.randint(1, 24), rng.choice([kill, second_run])
        some = (f"in/{name}" for name in {*named, "first.jsonl"})
        result = command(*arguments, *(["in"] if len(named) > 1 else some))
        steps.left = -1
        assert result.status == 0, result.err
        wanted = {
            x: inputs[x] if x in named else wanted[x] for x in inputs if x in (*named, *wanted)
        }
        wanted["first.jsonl"] = inputs["first.jsonl"]
        assert contents() == wanted and os.listdir("out").count(".fastlr-partial") == 0
        assert contents("no") == {x: text.replace("icing", "rye") for x, text in wanted.items()}
        if os.path.exists("killed"):
            for folder in "out", "no":
                shutil.rmtree(folder)
                os.renames(f"killed/{folder}", folder)
            assert set(contents().items()) <= ever
            assert command(*arguments, "in").status == 0
            wanted = dict(inputs)
            assert contents() == wanted
            assert contents(hidden=True).keys() - wanted.keys() == {".fastlr-journal"}
