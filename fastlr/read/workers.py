"""Reading files on a cluster: each worker parses its own shards, and no row travels."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastlr.data.cluster import OnCluster, result, submit
from fastlr.data.dataset import Dataset
from fastlr.errors import InputError
from fastlr.parts.part import Part
from fastlr.read.opening import SPLITTABLE, Description, File, open_file, open_files
from fastlr.read.paths import sources_of
from fastlr.read.patterns import absolute
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import Counts
from fastlr.read.source import Source
from fastlr.runtime.memory import default_memory
from fastlr.settings.layout import Layout

_LARGEST_SHARD = 512 << 20
_PART_BYTES = 1 << 20


class _Shard(NamedTuple):
    source: Source
    layout: Layout
    counts: Counts | None
    turn: int = 0  # a text file that cannot be cut is parsed whole, and its parts shared out
    turns: int = 1


@contextlib.contextmanager
def _as_worker() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        if isinstance(error, OSError) or str(error).endswith("no such file"):
            raise InputError(
                f"a worker cannot read its file ({error}); every worker must see it at this path"
            ) from error
        raise


def _shards(file: File, count: int) -> list[_Shard]:
    source, layout, counts = file.source, file.layout, file.description.counts
    is_plain = layout.is_utf8 and not source.is_compressed
    if layout.format in SPLITTABLE and is_plain and not source.ends_lines_with_cr(layout):
        edges = [os.path.getsize(source.path) * k // count for k in range(count + 1)]
        pairs = itertools.pairwise(edges)
        return [
            _Shard(replace(source, start=start, stop=stop), layout, counts) for start, stop in pairs
        ]
    turns = count if layout.is_text else 1
    return [_Shard(source, layout, counts, turn, turns) for turn in range(turns)]


def _plan(
    _: None, patterns: list[str], request: Request, slots: int
) -> tuple[list[_Shard], Description, Notes]:
    """Cut the files into shards. It runs on a worker, since the driver need not see the files."""
    request = replace(request, notes=Notes())
    with _as_worker():
        sources = sources_of(patterns, request)
        total = max(sum(source.size for source in sources), 1)
        wanted = slots * -(-total // (slots * _LARGEST_SHARD))
        shards: list[_Shard] = []
        descriptions = []
        for file in open_files(sources, request, _PART_BYTES):
            shards += _shards(file, max(1, round(wanted * file.source.size / total)))
            descriptions.append(file.description)
    lists = any(description.lists for description in descriptions)
    return shards, replace(descriptions[0], lists=lists), request.notes


def _load(
    _: None, shard: _Shard, passthrough: tuple[str, ...], traced: bool
) -> tuple[Part | None, Notes]:
    request = Request(
        shard.layout, Layout(columns=shard.layout.columns), passthrough=passthrough, traced=traced
    )
    with _as_worker():
        file = open_file(
            shard.source, request, _PART_BYTES // 8 if shard.turns > 1 else _PART_BYTES, 1
        )
        request.notes.clear()  # the plan has told the doubts
        parts = list(itertools.islice(file.parts, shard.turn, None, shard.turns))
    whole = parts[0].concatenate(parts) if parts else None
    if whole is not None:
        whole = replace(whole, keys=None)  # they come from `first_row`, which is not known yet
    return whole, request.notes if shard.turn == 0 else Notes()


def _describe(loaded: tuple[Part | None, Notes]) -> tuple[int, Notes]:
    return len(loaded[0] or ()), loaded[1]


def _numbered_from(loaded: tuple[Part, Notes], first_row: int) -> Part:
    return replace(loaded[0], first_row=first_row)


def _check_rows(_: None, shard: _Shard, rows: int) -> Notes:
    assert shard.counts is not None
    return shard.counts.check_rows(shard.source, shard.layout, rows)


def read(
    client: Any, patterns: Sequence[str], request: Request
) -> tuple[Dataset[Any], Description]:
    """Read the files on the workers. Return the data set, and how its first file was read."""
    if "-" in patterns:
        raise InputError("workers cannot read standard input; give a path that they can see")
    paths = list(map(absolute, patterns))
    slots = sum(client.nthreads().values())
    shards, description, doubts = result(submit(client, _plan, None, paths, request, slots))
    request.notes.update(doubts)
    loaded = [
        submit(client, _load, None, shard, request.passthrough, request.traced) for shard in shards
    ]
    parts, rows, rows_of_file = [], 0, 0
    descriptions = [submit(client, _describe, future) for future in loaded]
    for k, (shard, future) in enumerate(zip(shards, loaded, strict=True)):
        count, notes = result(descriptions[k])
        request.notes.update(notes)
        if count:
            parts.append(submit(client, _numbered_from, future, rows))
        rows, rows_of_file = rows + count, count + (rows_of_file if shard.source.start else 0)
        if shard.counts and not any(later.source.start for later in shards[k + 1 : k + 2]):
            request.notes.update(result(submit(client, _check_rows, None, shard, rows_of_file)))
    return OnCluster(client, parts, default_memory()), description
