"""Files in Vowpal Wabbit's text format."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fastlr.errors import InputError
from fastlr.parse import vw_lines
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns, Strings
from fastlr.read.chunks import Task, parsed_lines
from fastlr.read.request import Notes, Request
from fastlr.read.source import Block, Source, count_lines
from fastlr.settings.layout import Layout

TAG = "tag"  # the one column that its rows have

_NAMING_BYTES = 16 << 20


def first_lines(source: Source, layout: Layout) -> bytes:
    """Return the start of the file, from which a model names its hashed features."""
    block = next(source.from_the_top.blocks(layout, _NAMING_BYTES), Block(b"", 1))
    if not source.skips_bad_rows:
        return block.text
    (task,) = tasks(source, Request(labelled=False, verbatim=True), [block])
    rows = task().part
    return Strings.from_arrow(passthrough.verbatim(rows)).utf8.tobytes() if rows else b""


def _tag(head: str) -> str | None:
    """Return the last word before the bar, if it touches the bar or starts with an apostrophe."""
    last = ["", *head.split()][-1]
    return last.removeprefix("'") if last and (last[0] == "'" or head.endswith(last)) else None


def tasks(source: Source, request: Request, blocks: Iterable[Block]) -> Iterator[Task]:
    def parse(block: Block, notes: Notes) -> Batch:
        def refusal(offset: int, problem: str) -> InputError:
            return source.error(block.first_line + count_lines(block.text[:offset]), problem)

        if not block.text.isascii():
            source.decoded(block)  # other bytes would hash to other features
        batch, words = vw_lines.rows_of(block.text, refusal, labelled=request.labelled)
        notes[f"{{}} values in {source.name} are no numbers, and were taken as words"] += words
        if not (request.traced or request.passthrough or request.verbatim):
            return batch
        lines = enumerate(block.text.split(b"\n"), block.first_line)
        heads = {number: line.partition(b"|")[0] for number, line in lines if b"|" in line}
        arrays = source.places(list(heads)) if request.traced else {}
        arrays |= {passthrough.VERBATIM: block.verbatim(list(heads))} if request.verbatim else {}
        for name in request.passthrough:
            tags = [passthrough.encoded(_tag(head.decode())) for head in heads.values()]
            arrays[passthrough.key_of(name)] = Strings.of(tags).to_arrow()
        return replace(batch, columns=Columns(arrays))

    return (functools.partial(parsed_lines, source, block, parse) for block in blocks)
