"""Telling a file's format from its content."""

import re

from fastlr.errors import InputError
from fastlr.readers.request import Request
from fastlr.readers.sniffing.counts import counts_of
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)\s*", re.IGNORECASE)

_SNIFFED_BYTES = 1 << 16
_SVMLIGHT_ROW = re.compile(
    r"\s*([-+.\deE]+(,\s*[-+.\deE]+)*\s+)?((qid|-?\d+):\S*\s*)+", re.IGNORECASE
)
_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_LABEL_ALONE = re.compile(r"\s*[-+]?[.\d][-+.\deE]*\s*")


def detect_format(source: Source, layout: Layout, request: Request) -> str:
    if source.magic.startswith(b"PAR1"):
        return "parquet"
    if source.magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{source.name} is a workbook or a zip file; save or unpack it as CSV")
    if request.remembered.format == "svmlight":
        return "svmlight"
    block = next(source.blocks(layout, _SNIFFED_BYTES), None)
    text = block.text.decode(errors="replace") if block else ""
    if "\0" in text[:4]:
        raise source.error(1, "this is not UTF-8; name the file's encoding with --encoding")
    head = [line[:2000] for line in text.splitlines() if line.strip()][:50]
    if not head:
        return "fasttext" if request.labelled else "lines"  # either way, no rows
    if _JSON.match(head[0]) or sum(1 for line in head if _JSON.match(line)) * 2 > len(head):
        return "jsonl"
    if sum(1 for line in head if FASTTEXT_LABEL.search(line)) * 2 >= len(head):
        return "fasttext"
    rows = [row for line in head if (row := line.partition("#")[0].strip())]
    rows = [row for row in rows if not _LABEL_ALONE.fullmatch(row)]
    matches = sum(1 for row in rows if _SVMLIGHT_ROW.fullmatch(" ".join(row.split()[:6])))
    enough = matches * 2 >= len(rows) or counts_of(source, layout)
    return "svmlight" if matches and enough else "csv"
