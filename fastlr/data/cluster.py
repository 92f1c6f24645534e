"""A data set on a Dask cluster. Workers read their own shards, and only sums come back.

Every task is a pure function of a shard and its arguments, so Dask can redo whatever a dead
worker held.
"""

import contextlib
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.dataset import Dataset, P, Q, Result
from fastlr.data.local import default_memory
from fastlr.errors import InputError, missing_extra
from fastlr.parts.batch import Batch, Part, Texts
from fastlr.parts.labels import Labels, offsets
from fastlr.readers.opening import SPLITTABLE, File, open_file, open_files
from fastlr.readers.request import Notes, Request
from fastlr.readers.source import Source, expand
from fastlr.spec.layout import Layout

try:
    import distributed
except ImportError as error:
    raise missing_extra("a cluster", "dask") from error

_CONNECT_SECONDS = 5
_FIRST_WORKER_SECONDS = 15
_NO_WORKER_SECONDS = 120
_LARGEST_SHARD = 512 << 20
_PART_BYTES = 1 << 20
_FAN_IN = 8


@contextlib.contextmanager
def connected(client: Any) -> Iterator[Any]:
    """`client` is a Client, or the address of a scheduler."""
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = distributed.Client(client, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"cannot reach a Dask scheduler at {client}; start one with `dask scheduler`"
                ) from error
            stack.enter_context(client)
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(
                "the Dask scheduler has no workers; start some with `dask worker`"
            ) from error
        yield client


def _result(future: Any) -> Any:
    """Waits through the death of a worker, but not for ever if none is left."""
    last_seen = time.monotonic()
    while True:
        try:
            return future.result(timeout=5)
        except distributed.KilledWorker as error:
            raise InputError("workers keep dying on one shard; give them more memory") from error
        except TimeoutError:
            if future.client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > _NO_WORKER_SECONDS:
                raise InputError(
                    "all Dask workers are gone; start some with `dask worker`"
                ) from None


def _apply(part: Any, function: Callable[..., Any], wrapped: Callable[[], tuple[Any, ...]]) -> Any:
    return function(part, *wrapped())


def _add(*results: Sequence[Any]) -> list[Any]:
    return [sum(values[1:], values[0]) for values in zip(*results, strict=True)]


@dataclass(frozen=True)
class _Opaque:
    """Keeps Dask from searching the arguments for tasks, and from taking a tuple apart."""

    arguments: tuple[Any, ...]

    def __call__(self) -> tuple[Any, ...]:
        return self.arguments


def _submit(client: Any, function: Callable[..., Any], part: Any, *arguments: Any) -> Any:
    with warnings.catch_warnings():
        # Weights travel in the task: scattered data would be lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_apply, part, function, _Opaque(arguments).__call__, pure=False)


@dataclass(frozen=True)
class OnCluster(Dataset[P]):
    client: Any
    shards: Sequence[Any]
    memory: int
    threads: int = 1

    def _map(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [_submit(self.client, function, shard, *arguments) for shard in self.shards]

    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        return map(_result, self._map(function, *arguments))

    def total(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
        sums = self._map(function, *arguments)
        while len(sums) > _FAN_IN:
            groups = (sums[k : k + _FAN_IN] for k in range(0, len(sums), _FAN_IN))
            sums = [self.client.submit(_add, *group, pure=False) for group in groups]
        # What comes off the wire is read-only, and callers work in place.
        return [x.copy() if isinstance(x, np.ndarray) else x for x in _add(*map(_result, sums))]

    def store(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        return OnCluster(self.client, self._map(function, *arguments), self.memory)

    def view(self, function: Callable[..., Q], *arguments: Any) -> Dataset[Q]:
        return self.store(function, *arguments)

    def mixed(self) -> Dataset[P]:
        return self  # only sums are taken, and they know no order


class _Shard(NamedTuple):
    source: Source
    layout: Layout
    turn: int = 0  # a text file that cannot be cut is parsed whole, and its parts dealt out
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
    source, layout = file.source, file.layout
    if layout.format in SPLITTABLE and layout.is_utf8 and not source.is_compressed:
        edges = [os.path.getsize(source.path) * k // count for k in range(count + 1)]
        pairs = itertools.pairwise(edges)
        return [_Shard(replace(source, start=start, stop=stop), layout) for start, stop in pairs]
    turns = count if file.is_text else 1
    return [_Shard(source, layout, turn, turns) for turn in range(turns)]


def _plan(_: None, patterns: list[str], request: Request, slots: int) -> tuple[list[_Shard], bool]:
    """Runs on a worker, since the driver need not see the files."""
    with _as_worker():
        sizes = {path: os.path.getsize(path) for path in expand(patterns)}
        total = max(sum(sizes.values()), 1)
        wanted = slots * -(-total // (slots * _LARGEST_SHARD))
        shards: list[_Shard] = []
        lists = False
        for file in open_files([Source(path, path) for path in sizes], request, _PART_BYTES, 1):
            shards += _shards(file, max(1, round(wanted * sizes[file.source.path] / total)))
            lists |= file.lists
        return shards, lists


def _load(_: None, shard: _Shard) -> tuple[Part, Notes]:
    request = Request(shard.layout)
    with _as_worker():
        file = open_file(
            shard.source, request, _PART_BYTES // 8 if shard.turns > 1 else _PART_BYTES, 1
        )
        parts: list[Any] = list(itertools.islice(file.parts, shard.turn, None, shard.turns))
    if not parts:
        nothing = np.zeros(0, np.int32)
        empty = Batch(indptr=offsets(nothing), indices=nothing, values=np.zeros(0), width=0)
        parts = [replace(Texts.of([]) if file.is_text else empty, labels=Labels.of([]))]
    whole = parts[0].concatenate(parts)
    if isinstance(whole, Batch):
        whole = replace(whole, width=max(part.width for part in parts), keys=None)
    return whole, request.notes if shard.turn == 0 else Notes()


def _describe(loaded: tuple[Part, Notes]) -> tuple[int, Notes]:
    return len(loaded[0]), loaded[1]


def _numbered_from(loaded: tuple[Part, Notes], first_row: int) -> Part:
    return replace(loaded[0], first_row=first_row)


def read(
    client: Any, patterns: Sequence[str], request: Request
) -> tuple[Dataset[Any], Layout, bool]:
    """The data set, how its first file was read, and whether its labels are lists."""
    if "-" in patterns:
        raise InputError("workers cannot read standard input; give a path that they can see")
    paths = [os.path.abspath(pattern) for pattern in patterns]
    slots = sum(client.nthreads().values())
    shards, lists = _result(_submit(client, _plan, None, paths, request, slots))
    loaded = [_submit(client, _load, None, shard) for shard in shards]
    parts, rows = [], 0
    for future, described in [(f, _submit(client, _describe, f)) for f in loaded]:
        count, notes = _result(described)
        request.notes.update(notes)
        if count:
            parts.append(_submit(client, _numbered_from, future, rows))
        rows += count
    return OnCluster(client, parts, default_memory()), shards[0].layout, lists
