"""Files in Vowpal Wabbit's text format."""

from collections.abc import Iterator
from dataclasses import replace

from fastlr.data import vw_lines
from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.readers.request import Request
from fastlr.readers.source import Block, Source, count_lines
from fastlr.runtime.threads import in_threads
from fastlr.spec.layout import Layout

_NAMING_BYTES = 16 << 20


def first_lines(source: Source, layout: Layout) -> bytes:
    """The start of the file, from which a model names its hashed features."""
    return next(source.from_the_top.blocks(layout, _NAMING_BYTES), Block(b"", 1)).text


def read(
    source: Source, layout: Layout, request: Request, part_bytes: int, threads: int
) -> Iterator[Batch]:
    def parse(block: Block) -> tuple[Batch, int]:
        def refusal(offset: int, problem: str) -> InputError:
            return source.error(block.first_line + count_lines(block.text[:offset]), problem)

        if not block.text.isascii():
            source.decoded(block)  # other bytes would hash to other features
        batch, words = vw_lines.rows_of(block.text, refusal, labelled=request.labelled)
        if request.traced:
            lines = enumerate(block.text.splitlines(), block.first_line)
            places = source.places([number for number, line in lines if b"|" in line])
            batch = replace(batch, columns=Columns(places))
        return batch, words

    for batch, words in in_threads(parse, source.blocks(layout, part_bytes), threads):
        request.notes[f"{{}} values in {source.name} are no numbers, and were taken as words"] += (
            words
        )
        if len(batch):
            yield batch
