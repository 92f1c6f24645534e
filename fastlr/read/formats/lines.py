"""Formats with no columns: a text on each line, with `__label__` words or not, or in each file."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.errors import BadRow, InputError
from fastlr.parse.spans import Spans
from fastlr.parts.columns import Strings, arrow_scalar, int32s, numpy_mask
from fastlr.read import chunks, scanning
from fastlr.read.chunks import Chunk, ChunkTask, TableReader
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import FASTTEXT_LABEL
from fastlr.read.sniffing.reading import Reading
from fastlr.read.source import NOT_UTF8, Block, Source
from fastlr.settings.layout import Layout

_JOINED_LABELS = re.compile(r"[,;|]?__label__", re.IGNORECASE)
_PLAIN_LABEL = re.compile(r"[^\s,;]+")
_MARKED = re.compile(r"[,;]|__label__", re.IGNORECASE)
_MOST_REFUSED = 0.5  # of a block's lines; past this, Python takes all at once


def _labels_in(word: str) -> list[str]:
    """Return the labels in one word. A comma that ends a label is dropped, unless it is all of
    it."""
    names = [name for name in _JOINED_LABELS.split(word) if name]
    return [name.rstrip(",;") or name for name in names]


def _scanned(source: Source, block: Block, labels: Any, texts: Any) -> Chunk:
    lines = range(block.first_line, block.first_line + len(texts))
    return Chunk({0: labels, 1: texts}, lambda: lines, source.error)


def _is_plain(label: str) -> bool:
    return bool(_PLAIN_LABEL.fullmatch(label)) and not _MARKED.search(label)


def _one_or_list(labels: list[str]) -> list[str] | str | None:
    return labels if len(labels) > 1 else next(iter(labels), None)


def _scanned_fasttext(source: Source, reading: Reading, block: Block) -> Chunk | None:
    """Scan the lines that start with their labels and need no remark. Python takes the others."""
    import pyarrow.compute as pc

    if (found := scanning.fasttext_columns(block.text)) is None:
        return None
    labels, texts, refused = found
    names, counts = labels.flatten(), int32s(labels.value_lengths().cast("int32"))
    if odd := [name for name in names.unique().to_pylist() if not _is_plain(name)]:
        is_odd = numpy_mask(pc.is_in(names, Strings.of(odd).to_arrow()))
        refused[np.repeat(np.arange(len(counts)), counts)[is_odd]] = True
    is_row, notes = np.ones(len(counts), bool), Notes()
    if reading.labels:
        is_row = counts > 0
        refused |= ~is_row & (texts.starts < texts.stops)
    if refused.mean() > _MOST_REFUSED:
        return None
    if refused.any():
        careful = _any_fasttext(source, reading, block.single_lines(np.flatnonzero(refused)))
        rows, notes = np.array(careful.lines(), int) - block.first_line, careful.notes
        is_row[refused], is_row[rows] = False, True
        labels = list(map(_one_or_list, labels.to_pylist()))
        labels = chunks.with_values(labels, rows.tolist(), careful.columns[0])
        texts = texts.with_rows(rows, Spans.spelling(careful.columns[1]))
    chunk = _scanned(source, block, labels, pc.utf8_ltrim_whitespace(texts.gathered().to_arrow()))
    chunk = replace(chunk if is_row.all() else chunk.take(np.flatnonzero(is_row)), notes=notes)
    if reading.labels and not refused.any() and counts.max() == 1:
        return replace(chunk, columns={**chunk.columns, 0: names})
    return chunk


def _fasttext_chunk(source: Source, reading: Reading, block: Block) -> Chunk:
    chunk = _scanned_fasttext(source, reading, block) if len(block.text) >= chunks.SMALL else None
    return _any_fasttext(source, reading, [block]) if chunk is None else chunk


def _any_fasttext(source: Source, reading: Reading, blocks: Iterable[Block]) -> Chunk:
    rows, notes = [], Notes()
    for number, line in (
        x for block in blocks for x in chunks.numbered_lines(source, block, notes)
    ):
        if reading.labels and line.isspace():
            continue
        pieces = FASTTEXT_LABEL.split(line.rstrip("\r\n").removeprefix("\ufeff"))
        labels = [word for word in pieces[1::2] if word]
        if reading.labels and _MARKED.search("".join(labels)):
            words, labels = labels, [name for word in labels for name in _labels_in(word)]
            notes[
                f"{source.name}: {{}} rows have labels that end in a comma or run into each other; "
                "they were read as if spaces stood there"
            ] += words != labels
            notes[
                f"{source.name}: {{}} rows have a comma within a label; "
                "if their text starts there, put a space before it"
            ] += any("," in name[1:] for name in labels)
        if reading.labels and "\xa0" in "".join(labels) and not "".join(pieces[::2]):
            notes[f"{source.name}: in {{}} rows, no-break spaces join the text to the label"] += 1
        rows.append((number, (_one_or_list(labels), "".join(pieces[::2]))))
    return chunks.transposed(rows, (0, 1), source.error, notes)


def _lines_chunk(source: Source, reading: Reading, block: Block) -> Chunk:
    if len(block.text) >= chunks.SMALL and (found := scanning.lines(block.text)):
        import pyarrow as pa
        import pyarrow.compute as pc

        texts = found.gathered().to_arrow()
        is_blank = numpy_mask(pc.utf8_is_space(texts)) | (found.starts == found.stops)
        labels = pa.repeat(arrow_scalar(source.label or ""), len(texts))
        chunk = _scanned(source, block, labels, texts)
        return chunk.take(np.flatnonzero(~is_blank)) if reading.labels and is_blank.any() else chunk
    lines = chunks.numbered_lines(source, block, notes := Notes())
    kept = (pair for pair in lines if not (reading.labels and pair[1].isspace()))
    rows = [(number, (source.label, line.rstrip("\r\n"))) for number, line in kept]
    return chunks.transposed(rows, (0, 1), source.error, notes)


def _by_blocks(
    source: Source, layout: Layout, parse: Callable[[Source, Reading, Block], Chunk]
) -> TableReader:
    def chunk(reading: Reading, block: Block) -> Chunk:
        return parse(source, reading, block).within(block)

    def tasks(reading: Reading, blocks: Iterator[Block]) -> Iterator[ChunkTask]:
        return (functools.partial(chunk, reading, block) for block in blocks)

    return TableReader.of_lines(source, layout, None, tasks)


def open_fasttext(source: Source, layout: Layout, request: Request) -> TableReader:
    return _by_blocks(source, replace(layout, format="fasttext"), _fasttext_chunk)


def open_lines(source: Source, layout: Layout, request: Request) -> TableReader:
    if request.labelled and source.label is None:
        raise InputError(f"{source.name}: plain lines have no labels; give a file for each class")
    return _by_blocks(source, replace(layout, format="lines"), _lines_chunk)


def open_folder(source: Source, layout: Layout, request: Request) -> TableReader:
    if not source.members:
        raise InputError(f"{source.name} is not a folder, so --format folder does not apply")

    def text(member: Source) -> str | BadRow:
        try:
            return "".join(map(member.decoded, member.blocks(layout, 1 << 20))).rstrip("\r\n")
        except BadRow as error:
            if error.problem != NOT_UTF8:
                raise
            return error

    def error(number: int, problem: str) -> InputError:
        return source.members[number].error(1, problem)

    def tasks(reading: Reading, size: int) -> Iterator[ChunkTask]:
        rows = enumerate((member.label, text(member)) for member in source.members)
        for run in chunks.in_runs(rows, size):
            notes = Notes()
            for number, (_, found) in run:
                if isinstance(found, BadRow):
                    notes.skip(source, BadRow(str(found), line=number))
            good = [row for row in run if isinstance(row[1][1], str)]
            yield chunks.done(chunks.transposed(good, (0, 1), error, notes))

    return TableReader(replace(layout, format="folder"), None, tasks)
