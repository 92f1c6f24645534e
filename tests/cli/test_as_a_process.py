"""The command among pipes, signals and other people's files."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import files
import psutil
import pytest

from fastlr.runtime.tasks import thread_count

COMMAND = [sys.executable, "-m", "fastlr"]
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)


@pytest.fixture
def temporary(command, monkeypatch):
    """An empty TMPDIR, beside the models `text` and `matrix`."""
    command("train", files.write("a.csv", files.rows()), "-o", "text", "-C", 10)
    command("train", files.put("a.svm", "0 1:1\n1 2:1\n"), "-o", "matrix")
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.abspath("temporary"))
    return Path("temporary")


@pytest.mark.parametrize(
    ("arguments", "header", "form"),
    [
        ("text - --format lines", "", "{}"),
        ("text -", "", "{}"),
        ("text -", "id,text\n", '5" pan,"{},\nmore"'),
        ("text -", "", '{{"text": "{}"}}'),
        ("matrix -", "", "? {1}:1"),
    ],
)
def test_each_line_is_answered_as_it_arrives(arguments, header, form, temporary):
    with subprocess.Popen([*COMMAND, "predict", *arguments.split()], **PIPES, text=True) as process:
        process.stdin.write(header)
        for k in 0, 1, 0:
            print(form.format(["rye", "icing"][k], k + 1), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["label"] in (["bread", "cake"][k], k)
        assert not list(temporary.iterdir())
        assert process.communicate()[0] == "" and process.returncode == 0


@pytest.mark.parametrize("kind", ["csv", "json", "parquet", "xlsx", "gzip", "long"])
def test_any_format_comes_through_a_pipe(kind, temporary, command, monkeypatch):
    files.write("rows", files.rows(count=3000), "csv" if kind in ("gzip", "long") else kind)
    if kind == "long":
        files.write("rows", [{"text": "rye " * 50_000}] * 2, "jsonl")
    if kind == "gzip":
        files.put("rows", gzip.compress(Path("rows").read_bytes()))
    monkeypatch.setattr("fastlr.read.pipe._LONGEST_START", 1000)
    with open("rows") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert command("predict", "text", "-").rows == command("predict", "text", "rows").rows


@pytest.mark.parametrize("arguments", ["predict text - -o out.csv", "train - -o out.csv"])
def test_sigterm_leaves_nothing_behind(arguments, temporary):
    files.put("out.csv", "older")
    with subprocess.Popen([*COMMAND, *arguments.split()], **PIPES, text=True) as process:
        print("label,text\nbread,rye", file=process.stdin, flush=True)
        while not [*Path().glob(".*.partial"), *temporary.glob("*/in")]:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert not [*Path().glob(".*.partial"), *temporary.iterdir()]
    assert Path("out.csv").read_text() == "older"


def test_the_next_run_removes_what_a_kill_has_left(temporary, command):
    arguments = "predict", "text", "-", "-o", "out.csv"
    with subprocess.Popen([*COMMAND, *arguments], **PIPES, text=True) as process:
        print("label,text\nbread,rye", file=process.stdin, flush=True)
        while not list(Path().glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.05)
        assert "another fastlr" in command("predict", "text", "a.csv", "-o", "out.csv").err
        process.kill()
    assert command("predict", "text", "a.csv", "-o", "out.csv").status == 0
    assert not list(Path().glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")
def test_workers_end_with_their_parent_and_write_what_one_thread_does(temporary, command):
    if thread_count(2) < 2:
        pytest.skip("one core")
    Path("in").mkdir()
    for k in range(400):
        texts = ["rye", "sweet icing", None][: 2 + (k % 50 == 0)] * (1 + k % 7)
        rows = [{"text": text, "id": k} for text in texts]
        files.write(f"in/{k}.{'csv' if k % 3 == 1 else 'jsonl'}", rows)
    files.put("in/bad.jsonl", '{"text": "rye"}\n' * 5 + "{\n")
    arguments = ["filter", "text", "in", "--class", "cake", "--top-share", "0.6", "--json", "-o"]
    in_workers = [*COMMAND, *arguments, "workers/", "--threads", "2"]
    with subprocess.Popen(in_workers, **PIPES) as process:
        while not (workers := psutil.Process(process.pid).children()):
            assert process.poll() is None
        process.kill()
    while any(map(is_alive, workers)):
        time.sleep(0.01)
    again = subprocess.run(in_workers, capture_output=True, text=True)
    alone = command(*arguments, "alone/", "--threads", 1)
    assert (again.returncode, again.stdout) == (alone.status, alone.out)
    assert "in/bad.jsonl, line 6" in again.stderr and "in/0.jsonl have no text" in again.stderr
    ours, theirs = (
        {x.name: x.read_bytes() for x in Path(folder).glob("[!.]*")}
        for folder in ("workers", "alone")
    )
    assert ours == theirs and len(ours) == 400


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_standard_output_by_its_name_is_added_to(temporary):
    files.put("out", "older\n")
    subprocess.run(f"{' '.join(COMMAND)} predict text a.csv -o /dev/stdout >> out", shell=True)
    assert Path("out").read_text().startswith('older\n{"label"')


@pytest.mark.parametrize("ending", ["2>&1 | true", "2>&-", ">&- 2>/dev/full"])
def test_the_model_is_saved_though_nobody_listens(ending, temporary):
    subprocess.run(f"{' '.join(COMMAND)} train a.svm -o new --max-iter 1 {ending}", shell=True)
    assert Path("new").exists()


def test_the_mode_of_a_file_is_kept(temporary, command):
    os.chmod("matrix", 0o600)
    assert command("train", "a.svm", "-o", "matrix").status == 0
    assert os.stat("matrix").st_mode & 0o777 == 0o600
