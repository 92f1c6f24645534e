"""No regular expression takes more than linear time. A worse one would not end on these inputs."""

import ast
import faulthandler
import importlib
import re
from pathlib import Path

import pytest

import fastlr

PACKAGE = Path(fastlr.__file__).parent
SCANNING = {"search", "sub", "findall", "finditer", "split"}
LENGTH, PATIENCE = 100_000, 120


def patterns_in(path):
    """Each pattern of a module, and whether it is tried at every place of a text."""
    name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    names = vars(importlib.import_module(name))
    for key, value in names.items():
        if isinstance(value, re.Pattern):
            yield value, any(f"{key}.{method}(" in SOURCES for method in SCANNING)
        elif key in ("_CODECS", "_OTHER_FORMATS"):  # by the bytes that a file starts with
            yield from ((re.compile(start), False) for start in value if isinstance(start, bytes))
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        call = isinstance(node, ast.Call) and ast.unparse(node.func).partition("re.")
        if call and not call[0] and call[2] in {"match", "fullmatch", *SCANNING}:
            try:
                pattern = eval(ast.unparse(node.args[0]), names)
            except NameError:  # it is made from the user's settings
                continue
            yield re.compile(pattern), call[2] in SCANNING


FILES = [x for x in sorted(PACKAGE.rglob("*.py")) if re.search(r"\bre\.\w", x.read_text("utf-8"))]
SOURCES = "".join(path.read_text("utf-8") for path in FILES)
STARTS = "", "1 ", "1 |", "[", "{'left': "
RUNS = (
    *'1 a.,:|#"\\[<\n',
    "1 ",
    "1:",
    "1,",
    "1.",
    "0-",
    "09:30:00,",
    "1:1 ",
    " a:1",
    "a ",
    "| ",
    "# \n",
)
RUNS += ", 'right': ", "__label__", '<c r="A1"><f>', "\u0301", "@a", "www."


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_linear_time(path):
    found = set(patterns_in(path))
    assert found or "re.compile(f" in path.read_text("utf-8")
    faulthandler.dump_traceback_later(PATIENCE, exit=True)  # nothing can interrupt a match
    try:
        for pattern, scans in found:
            for text in (f"{a}{b * (LENGTH // len(b))}\x00!" for a in STARTS for b in RUNS):
                text = text.encode() if isinstance(pattern.pattern, bytes) else text
                (pattern.search if scans else pattern.fullmatch)(text)
    finally:
        faulthandler.cancel_dump_traceback_later()
