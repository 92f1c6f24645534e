"""Running a job on each input file, on all cores or on a cluster, with an output for each.

A small file takes less time to score than Python takes to get its own code back into the CPU's
caches. So the work on a file is a generator of steps, and a group of files takes each step in turn.
"""

import contextlib
import errno
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO, Generic, NamedTuple, TypeVar, cast

from fastlr.errors import InputError
from fastlr.model.trained import Model
from fastlr.predict.forking import CAN_FORK, in_processes
from fastlr.predict.outputs import Outputs, Shard
from fastlr.predict.stream import Stream, part_bytes
from fastlr.read.opening import open_file
from fastlr.read.request import Notes, Request
from fastlr.read.source import Source
from fastlr.runtime import progress
from fastlr.runtime.threads import as_they_end
from fastlr.write.files import compressed, compression_suffix
from fastlr.write.folder import Tally

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
Work = Callable[[Shard, Stream], Steps[Result]]

_FULL_DISK = errno.ENOSPC, errno.EDQUOT
_MOST_IN_A_GROUP, _GROUPS_A_WORKER = 32, 4
_FEWEST_TO_FORK = 128  # small shards
_TEXT_OF_A_GROUP = 8 << 20  # bytes


class Job(ABC):
    """What a command does with the rows of a stream. It travels to the workers of a cluster."""

    model: Model
    request: Request
    is_ranked = False  # an earlier pass has kept the scores

    @abstractmethod
    def write(self, stream: Stream, outs: Sequence[BinaryIO], scratch: str) -> Tally:
        """Write the results. `scratch` is the path of a file that an earlier pass may have made."""


def _write(outputs: Outputs, job: Job, shard: Shard, stream: Stream) -> Steps[Tally]:
    source, folders = shard.source, outputs.folders
    kind = source.compression if shard.size else compression_suffix(source.path)
    kind = "" if outputs.added_suffix else kind
    yield from stream.read_ahead(featurises=not job.is_ranked)
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(folder.draft()) for folder in folders]
        outs = [stack.enter_context(compressed(cast(BinaryIO, x), kind)) for x in drafts]
        tally = job.write(stream, outs, folders[0].scratch(shard.record.name))
    yield
    for folder, draft in zip(folders, drafts, strict=True):
        folder.commit(draft, shard.record._replace(tally=tally))
    return tally


class _Outcome(NamedTuple, Generic[Result]):
    shard: Shard
    results: list[Result]  # one, unless it has failed
    notes: Notes
    error: str = ""


@dataclass(frozen=True)
class _Task(Generic[Result]):
    model: Model
    request: Request
    work: Work[Result]
    is_over: Callable[[], bool] = bool

    def _steps(self, shard: Shard, threads: int, held: list[int]) -> Steps[_Outcome[Result]]:
        """Work on one shard. Whatever goes wrong ends only that, unless the disk is full."""
        request, source = replace(self.request, notes=Notes()), shard.source
        source.meter[0] = 0
        try:
            source = source.held()
            held.append(len(source.content or b""))
            yield
            stream = Stream.of(self.model, source, request, threads, self.is_over)
            yield
            result = yield from self.work(shard, stream)
            return _Outcome(shard, [result], request.notes)
        except InputError as error:
            return _Outcome(shard, [], Notes(), str(error))
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _FULL_DISK:
                raise
            return _Outcome(shard, [], Notes(), f"{source.name}: {type(error).__name__}: {error}")
        finally:
            progress.advance(shard.size - source.meter[0])

    def __call__(self, group: Sequence[Shard], threads: int = 1) -> list[_Outcome[Result]]:
        outcomes: list[_Outcome[Result]] = []
        running: list[Steps[_Outcome[Result]]] = []
        held: list[int] = []  # the bytes of text that each of those has

        def goes_on(steps: Steps[_Outcome[Result]]) -> bool:
            try:
                next(steps)
            except StopIteration as end:
                outcomes.append(end.value)
                return False
            return True

        for shard in group:
            if goes_on(steps := self._steps(shard, threads, held)):
                running.append(steps)
            if shard is group[-1] or sum(held) >= _TEXT_OF_A_GROUP:
                while running:
                    running = list(filter(goes_on, running))
                held.clear()
        return outcomes


def _groups(shards: Sequence[Shard], workers: int) -> Iterator[Sequence[Shard]]:
    """Cut the shards into groups. The last are short, so that all workers end together."""
    while shards:
        count = min(math.ceil(len(shards) / workers / _GROUPS_A_WORKER), _MOST_IN_A_GROUP)
        yield shards[:count]
        shards = shards[count:]


def _silently(task: _Task[Result], group: Sequence[Shard]) -> list[_Outcome[Result]]:
    with progress.shown(None):
        return task(group)


def _account(source: Source, request: Request) -> str:
    source = replace(source, meter=[0], peeks=True)
    with contextlib.suppress(Exception):
        return open_file(source, replace(request, notes=Notes()), 1, 1).description.account
    return ""


def _call(_: None, function: Callable[[], Result]) -> Result:
    return function()


@dataclass
class Run:
    """A command that writes folders, on this machine or on a Dask cluster."""

    outputs: Outputs
    threads: int
    client: object  # Dask's, or None
    on_failure: Callable[[str], None]
    shards: list[Shard] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # the names of shards

    def _where_the_files_are(self, function: Callable[[], Result]) -> Result:
        if self.client is None:
            return function()
        from fastlr.data.cluster import result, submit

        return cast(Result, result(submit(self.client, _call, None, function)))

    @contextlib.contextmanager
    def planned(self, request: Request) -> Iterator[None]:
        """Lock the folders, and find the `shards`."""
        outputs = self.outputs
        self._where_the_files_are(outputs.check)
        with contextlib.ExitStack() as stack:
            if self.client is None or outputs.are_in_sight:
                for folder in outputs.folders:
                    stack.enter_context(folder.held())
            self.shards, notes = self._where_the_files_are(functools.partial(outputs.plan, request))
            notes.warn()
            yield
            for folder in outputs.folders:
                self._where_the_files_are(folder.tidy)

    def account(self, request: Request) -> str:
        """Say how the first shard that is left is read. If it cannot be, its own turn says why."""
        if (first := next((x for x in self.shards if not x.is_done), None)) is None:
            return ""
        return self._where_the_files_are(functools.partial(_account, first.source, request))

    def _in_threads(
        self, task: _Task[Result], shards: Sequence[Shard]
    ) -> Iterator[list[_Outcome[Result]]]:
        task = replace(task, is_over=(over := threading.Event()).is_set)
        large = [shard for shard in shards if shard.size > part_bytes(task.model)]
        calls, left = [], sum(shard.size for shard in shards)
        for shard in large:  # the last ones share the idle threads
            threads = math.ceil(self.threads * shard.size / left)
            calls.append(functools.partial(task, [shard], threads))
            left -= shard.size
        calls += (functools.partial(task, x) for x in _groups(shards[len(large) :], self.threads))
        threads = self.threads + 1 if self.threads > 1 else 1  # one is mostly waiting for the disk
        return as_they_end(calls, min(threads, len(calls)) or 1, over.set)

    def _elsewhere(
        self, task: _Task[Result], shards: Sequence[Shard]
    ) -> Iterator[list[_Outcome[Result]]]:
        if self.client is None:
            calls = [functools.partial(_silently, task, x) for x in _groups(shards, self.threads)]
            return in_processes(calls, self.threads)
        from fastlr.data import cluster

        return cluster.as_they_end(self.client, _Task.__call__, task, ([x] for x in shards))

    def _kept_here(self, shards: Sequence[Shard], model: Model) -> int:
        """Return how many of the shards, which come largest first, are for this process."""
        if self.client is not None:
            return 0
        large = sum(shard.size > part_bytes(model) for shard in shards)
        may_fork = CAN_FORK and self.threads > 1 and not model.featuriser.encoder
        if may_fork and len(shards) - large >= _FEWEST_TO_FORK:
            return large + 1  # which loads the kernels once for all workers
        return len(shards)

    def _outcomes(self, task: _Task[Result], shards: Sequence[Shard]) -> Iterator[_Outcome[Result]]:
        here = self._kept_here(shards, task.model)
        for outcomes in self._in_threads(task, shards[:here]):
            yield from outcomes
        if shards[here:]:
            for outcomes in self._elsewhere(task, shards[here:]):
                progress.advance(sum(outcome.shard.size for outcome in outcomes))
                yield from outcomes

    def each(self, job: Job, work: Work[Result]) -> Iterator[Result]:
        """Yield the result of each shard that is left and goes well, in any order."""
        left = [x for x in self.shards if not (x.is_done or x.record.name in self.failed)]
        left.sort(key=lambda shard: -shard.size)
        progress.expect(sum(shard.size for shard in left), in_bytes=True)
        for shard, results, notes, error in self._outcomes(
            _Task(job.model, job.request, work), left
        ):
            job.request.notes.update(notes)
            yield from results
            if error:
                self.failed.add(shard.record.name)
                self.on_failure(error)
        job.request.notes.warn()

    @property
    def done(self) -> list[Tally]:
        """Of the shards that earlier runs have done."""
        return [shard.record.tally for shard in self.shards if shard.is_done]

    def write(self, job: Job) -> list[Tally]:
        """Do the shards that are left. Return the tallies of all that are now done."""
        return [*self.done, *self.each(job, functools.partial(_write, self.outputs, job))]
