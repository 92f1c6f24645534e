"""Running a job on each input file, on all cores or on a cluster, with an output for each."""

import contextlib
import errno
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO, Generic, NamedTuple, TypeVar, cast

from fastlr.errors import InputError
from fastlr.inference import Stream, part_bytes
from fastlr.model.trained import Model
from fastlr.readers.request import Notes, Request
from fastlr.runtime import progress
from fastlr.runtime.threads import as_they_end
from fastlr.scoring.plan import Outputs, Shard
from fastlr.write.files import compressed, compression_suffix
from fastlr.write.folder import Tally

Result = TypeVar("Result")
Work = Callable[[Shard, Stream], Result]

_FULL_DISK = errno.ENOSPC, errno.EDQUOT


class Job(ABC):
    """What a command does with the rows of a stream. It travels to the workers of a cluster."""

    model: Model
    request: Request

    @abstractmethod
    def write(self, stream: Stream, outs: Sequence[BinaryIO], scratch: str) -> Tally:
        """Write the results. `scratch` is the path of a file that an earlier pass may have made."""


def _write(outputs: Outputs, job: Job, shard: Shard, stream: Stream) -> Tally:
    source, folders = shard.source, outputs.folders
    kind = source.compression if shard.size else compression_suffix(source.path)
    kind = "" if outputs.added_suffix else kind
    with contextlib.ExitStack() as opened:
        drafts = [opened.enter_context(folder.draft()) for folder in folders]
        with contextlib.ExitStack() as stack:
            outs = [stack.enter_context(compressed(cast(BinaryIO, x), kind)) for x in drafts]
            tally = job.write(stream, outs, folders[0].scratch(shard.record.name))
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

    def __call__(self, shard: Shard, threads: int = 1) -> _Outcome[Result]:
        """Whatever goes wrong ends only this shard, unless the disk is full."""
        request, source = replace(self.request, notes=Notes()), shard.source
        source.meter[0] = 0
        try:
            stream = Stream.of(self.model, source.held(), request, threads, self.is_over)
            return _Outcome(shard, [self.work(shard, stream)], request.notes)
        except InputError as error:
            return _Outcome(shard, [], Notes(), str(error))
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _FULL_DISK:
                raise
            return _Outcome(shard, [], Notes(), f"{source.name}: {type(error).__name__}: {error}")
        finally:
            progress.advance(shard.size - source.meter[0])


def _call(_: None, function: Callable[[], Result]) -> Result:
    return function()


@dataclass
class Run:
    """A command that writes folders, with the threads of this process or on a Dask cluster."""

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

    def _outcomes(self, task: _Task[Result], shards: Sequence[Shard]) -> Iterator[_Outcome[Result]]:
        if self.client is not None:
            from fastlr.data import cluster

            for outcome in cluster.as_they_end(self.client, _Task.__call__, task, shards):
                progress.advance(outcome.shard.size)
                yield outcome
            return
        task = replace(task, is_over=(over := threading.Event()).is_set)
        calls, left = [], sum(shard.size for shard in shards)
        for shard in shards:  # the last ones share the idle threads
            is_large = shard.size > part_bytes(task.model)
            threads = math.ceil(self.threads * shard.size / left) if is_large else 1
            calls.append(functools.partial(task, shard, threads))
            left -= shard.size
        threads = self.threads + 1 if self.threads > 1 else 1  # one is mostly waiting for the disk
        yield from as_they_end(calls, min(threads, len(shards)) or 1, over.set)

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
        """Do the shards that are left. Returns the tallies of all that are now done."""
        return [*self.done, *self.each(job, functools.partial(_write, self.outputs, job))]
