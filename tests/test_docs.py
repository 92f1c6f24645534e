"""The examples in the manual run, and the manual knows every parameter, flag and page."""

import importlib
import inspect
import json
import re
import shlex
from pathlib import Path

import distributed
import files
import numpy as np
import pytest

import fastlr
from fastlr.cli.main import cli
from fastlr.cli.options import GROUPS
from fastlr.read.compression import zstandard

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = {
    name: blocks
    for name, text in sorted(PAGES.items())
    if (blocks := re.findall(r"```(python|sh|console)\n(.*?)```", text, re.DOTALL))
}
SCHEDULER, MINILM = "tcp://127.0.0.1:8786", "Xenova/all-MiniLM-L6-v2"


def write_the_files_of_the_examples():
    rng = np.random.default_rng(0)
    words = {"good": ["funny", "warm", "wise", "film"], "bad": ["dull", "long", "flat", "film"]}
    rows = [(label, " ".join(rng.choice(words[label], 5))) for label in list(words) * 40]
    numbers = "".join(f"{k % 2} {k % 3 + 1}:1 {k % 7 + 4}:{k % 2 + 0.5}\n" for k in range(99))
    Path("parts").mkdir()
    for name in "train.svm", "test.svm", "parts/1.svm", "parts/2.svm":
        Path(name).write_text(numbers)
    tickets = [
        f"the {text},{k % 4},2024-05-{k % 28 + 1:02},{k * 7 % 90}.5,{label}\n"
        for k, (label, text) in enumerate(rows)
    ]
    for name in "tickets.csv", "new-tickets.csv":
        Path(name).write_text("subject,floor,opened,cost,team\n" + "".join(tickets))
    Path("clicks.vw").write_text("".join(f"{k % 2} |user u{k % 6} n:2\n" for k in range(40)))
    forms = {
        "reviews.csv": ("label,text\n", "{0},{1}\n"),
        "test.csv": ("label,text\n", "{0},{1}\n"),
        "issues.tsv": ("Area\tTitle\tBody\n", "{0}\t{1}\t{1}\n"),
        "new.txt": ("", "__label__{0} {1}\n"),
        "cooking.txt": ("", "__label__{0} __label__food {1}\n"),
    }
    for folder, label in {"wiki": "good", "spam": "bad", "crawl/2024": None}.items():
        pages = [{"text": x, "meta": {"url": k}} for k, (y, x) in enumerate(rows) if label != y]
        lines = "".join(json.dumps(page) + "\n" for page in pages).encode()
        files.put(f"{folder}/00.jsonl.zst", zstandard().compress(lines))
    for language, label in {"en": "good", "de": "bad"}.items():
        for folder in "sentences", "test":
            files.put(f"{folder}/{language}.txt", "".join(f"{x}\n" for y, x in rows if y == label))
    for name, (header, form) in forms.items():
        Path(name).write_text(header + "".join(form.format(*row) for row in rows))


def check_output(shown, printed):
    """The same words, and nearly the same numbers: another CPU rounds its own way."""

    def cut(text):
        text = re.sub(r"\d+ epochs, within \S+|in [\d.]+ s", "", text)
        return re.split(r"(\d+(?:\.\d+)?)", " ".join(text.split()))

    def is_like(a, b):
        numbers = zip(a[1::2], b[1::2], strict=False)
        return a[::2] == b[::2] and all(
            float(x) == pytest.approx(float(y), 0.03, 0.02) for x, y in numbers
        )

    lines = map(cut, printed.splitlines())
    for line in shown.splitlines():
        assert line == "…" or any(is_like(cut(line), other) for other in lines), (line, printed)
    assert "…" in shown or len(shown.splitlines()) == len(printed.splitlines())


@pytest.fixture(scope="module")
def scheduler():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **loopback
    ) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, command, request, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_the_files_of_the_examples()
    names = {}
    for language, code in EXAMPLES[page]:
        if SCHEDULER in code:
            code = code.replace(SCHEDULER, request.getfixturevalue("scheduler"))
        if MINILM in code:  # a generated one stands in for it
            code = code.replace(MINILM, str(request.getfixturevalue("tiny_encoder")))
        if language == "python":
            importlib.invalidate_caches()  # an example may import what another has exported
            exec(code, names)
        for line in re.findall(r"^fastlr (.*)", code, re.MULTILINE):
            result = command(*shlex.split(line, comments=True))
            assert result.status == 0, result.err
        for line, shown in re.findall(r"^\$ fastlr (.*)\n((?:[^$].*\n|\n)*)", code, re.MULTILINE):
            result = command(*shlex.split(line))
            assert result.status == 0, result.err
            check_output(shown, result.err + result.out)


def test_every_parameter_is_described():
    for name in set(fastlr.__all__) - {"DataWarning"}:
        for parameter in inspect.signature(getattr(fastlr, name)).parameters:
            assert re.search(rf"[`(* ]{parameter}[`=,)]", PAGES["library.md"]), (name, parameter)


def test_help_describes_every_parameter():
    public = [getattr(fastlr, name) for name in set(fastlr.__all__) - {"DataWarning"}]
    public += [getattr(fastlr.features, name) for name in fastlr.features.__all__]
    for kind in filter(inspect.isclass, public):
        described = re.findall(r"^(\w+) : \S", inspect.getdoc(kind), re.MULTILINE)
        assert described == list(inspect.signature(kind).parameters), kind


def test_every_flag_is_described():
    text = PAGES["command.md"] + PAGES["inputs.md"]
    for name, command in cli.commands.items():
        for parameter in command.params:
            flags = [flag for flag in parameter.opts if flag.startswith("-")]
            assert not flags or any(flag in text for flag in flags), (name, flags)


def test_help_has_headings_and_whole_sentences(command):
    assert "...\n" not in command("--help").out.partition("Commands:")[2]
    assert "\nReading the data:\n  --format" in command("train", "--help").out
    flags = [
        x for own in cli.commands.values() for x in own.params if x.param_type_name == "option"
    ]
    assert all(flag.help for flag in flags)
    assert {x for own in GROUPS.values() for x in own.split()} <= {
        "--help",
        *(x.opts[-1] for x in flags),
    }


def test_the_files_that_the_architecture_names_exist():
    paths = [x.as_posix() + "/" * x.is_dir() for x in (ROOT / "fastlr").rglob("*")]
    for name in re.findall(r"`([a-z][a-z_/]*(?:\.py|/))`", PAGES["architecture.md"]):
        assert (ROOT / name).exists() or any(x.endswith(f"/{name}") for x in paths), name


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"]
    for target in re.findall(r"\]\(([^)#]+)", PAGES[page]):
        assert (folder / target).exists(), target
    for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)", PAGES[page]):
        titles = re.findall(r"^#+ (.*)", PAGES[Path(target or page).name], re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
