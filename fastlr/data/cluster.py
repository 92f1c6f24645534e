"""A data set on a Dask cluster. Each worker holds its shards, and no row comes to the driver.

Every task is a pure function of a shard and its arguments, so Dask can redo whatever a dead
worker held.
"""

import collections
import contextlib
import copy
import itertools
import queue
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.data.dataset import Dataset, Group, Q, Result, add_up
from fastlr.errors import InputError, missing_extra
from fastlr.parts.part import P, Part
from fastlr.runtime import progress

try:
    import distributed
except ImportError as error:
    raise missing_extra("a cluster", "dask") from error

_CONNECT_SECONDS = 5
_FIRST_WORKER_SECONDS = 15
_NO_WORKER_SECONDS = 120
_FAN_IN, _MOST_WAITING = 8, 4096
_GROUPS_AHEAD = 3  # for each thread; every one of them is a copy of some rows


@contextlib.contextmanager
def connected(client: Any) -> Iterator[Any]:
    """Yield a Dask client that has a worker. `client` is one, or the address of a scheduler."""
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = distributed.Client(client, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"cannot reach a Dask scheduler at {client}; start one with `dask scheduler`"
                ) from error
            stack.enter_context(client)
        demand = client.submit(int, pure=False)  # an adaptive cluster starts workers only for tasks
        stack.callback(demand.release)
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(
                "the Dask scheduler has no workers; start some with `dask worker`"
            ) from error
        yield client


def _waited_for(client: Any, get: Callable[..., Any]) -> Any:
    """Wait for a result. That outlasts the death of a worker, but gives up if none is left."""
    last_seen = time.monotonic()
    while True:
        try:
            return get(timeout=5)
        except distributed.KilledWorker as error:
            raise InputError("workers keep dying on one shard; give them more memory") from error
        except (TimeoutError, queue.Empty):
            if client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > _NO_WORKER_SECONDS:
                raise InputError(
                    "all Dask workers are gone; start some with `dask worker`"
                ) from None


def result(future: Any) -> Any:
    return _waited_for(future.client, future.result)


def _apply(part: Part, function: Callable[..., Any], wrapped: Callable[[], tuple[Any, ...]]) -> Any:
    return function(part, *wrapped())


def _add(*results: Sequence[Any]) -> list[Any]:
    """Add results into a copy: Dask keeps a task's arguments, and received arrays are read-only."""
    return add_up([list(map(copy.copy, results[0])), *results[1:]])


def _keyed(part: P, keys: np.ndarray) -> P:
    return replace(part, keys=keys)


def _work_on(
    parts: list[P], work: Callable[[P, Group], Iterable[Result]], group: Group
) -> list[Result]:
    return list(work(parts[0].concatenate(parts), group))


@dataclass(frozen=True)
class _Opaque:
    """Keeps Dask from searching the arguments for tasks, and from taking a tuple apart."""

    arguments: tuple[Any, ...]

    def __call__(self) -> tuple[Any, ...]:
        return self.arguments


def submit(client: Any, function: Callable[..., Any], part: Any, *arguments: Any) -> Any:
    with warnings.catch_warnings():
        # Weights travel in the task: scattered data would be lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_apply, part, function, _Opaque(arguments).__call__, pure=False)


def _same(_: None, value: object) -> Any:
    return value


def as_they_end(
    client: Any, function: Callable[..., Result], shared: Any, each: Iterable[Any]
) -> Iterator[Result]:
    """Yield `function(shared, item)` for each item, in any order. `shared` is the result of a task,
    so that each worker gets it once, and Dask can make it again."""
    held, remaining = submit(client, _same, None, shared), iter(each)
    running: set[Any] = set()
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while True:
        for item in itertools.islice(remaining, _MOST_WAITING - len(running)):
            running.add(future := submit(client, function, held, item))
            future.add_done_callback(ended.put)
        if not running:
            return
        running.remove(future := _waited_for(client, ended.get))
        yield result(future)


@dataclass(frozen=True)
class OnCluster(Dataset[P]):
    client: Any
    shards: Sequence[Any]
    memory: int
    threads: int = 1

    def _map(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        return [submit(self.client, function, shard, *arguments) for shard in self.shards]

    def each(self, function: Callable[..., Result], *arguments: object) -> Iterator[Result]:
        return map(result, progress.counted(self._map(function, *arguments), len(self.shards)))

    def total(self, function: Callable[..., Sequence[Any]], *arguments: object) -> list[Any]:
        sums = self._map(function, *arguments)
        while len(sums) > _FAN_IN:
            groups = (sums[k : k + _FAN_IN] for k in range(0, len(sums), _FAN_IN))
            sums = [self.client.submit(_add, *group, pure=False) for group in groups]
        return _add(*map(result, sums))

    def store(self, function: Callable[..., Q], *arguments: object) -> Dataset[Q]:
        return OnCluster(self.client, self._map(function, *arguments), self.memory)

    def view(self, function: Callable[..., Q], *arguments: object) -> Dataset[Q]:
        return self.store(function, *arguments)

    def with_keys(self, keys: np.ndarray) -> Dataset[P]:
        pairs = zip(self.shards, np.split(keys, np.cumsum(list(self.each(len)))), strict=False)
        return replace(self, shards=[submit(self.client, _keyed, *pair) for pair in pairs])

    def mixed(self) -> Dataset[P]:
        return self  # only sums are taken, and they know no order

    def regrouped(
        self,
        pick: Callable[[P, Group], P],
        work: Callable[[P, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        running: collections.deque[Any] = collections.deque()
        ahead = _GROUPS_AHEAD * self.groups_at_once
        for group in groups:
            running.append(submit(self.client, _work_on, self._map(pick, group), work, group))
            if len(running) > ahead:
                yield from result(running.popleft())
        while running:
            yield from result(running.popleft())

    @property
    def groups_at_once(self) -> int:
        return max(sum(self.client.nthreads().values()), 1)

    @property
    def group_memory(self) -> int:
        """Half of the smallest worker's memory for each thread, since it holds shards too."""
        workers = self.client.scheduler_info()["workers"].values()
        shares = [(w["memory_limit"] or self.memory) // w["nthreads"] for w in workers]
        return int(min(shares, default=self.memory)) // 2
