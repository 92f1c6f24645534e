"""An output file for each input file, on all cores or on a cluster, going on after a kill.

The output folder has a journal in JSON Lines: the settings, and then a record for each shard. A
record is added just before its outputs take their names, so a shard is done if its last record fits
the input and those outputs are there.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

import click

from fastlr.cli.console import say
from fastlr.cli.options import Flags
from fastlr.cli.output import compressed, compression_suffix, input_folder_around
from fastlr.errors import InputError
from fastlr.inference import Stream, part_bytes
from fastlr.model.trained import Model
from fastlr.readers.paths import expanded, sources_of
from fastlr.readers.request import Notes, Request
from fastlr.readers.source import Source
from fastlr.runtime import progress
from fastlr.runtime.atomic import is_partial_of, replacing
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import as_they_end

JOURNAL = ".fastlr-journal"

_PLACES = {"model", "data", "output", "rejected", "encoder", "scheduler"}
_NOT_SETTINGS = {*_PLACES, "n_jobs", "quiet", "as_json"}

Record = dict[str, Any]


class Job(ABC):
    """What a command does with the rows of a stream. It travels to the workers of a cluster."""

    model: Model
    request: Request
    added_suffix = ""  # an output with none is its input's like, and is compressed as that is

    @abstractmethod
    def write(self, stream: Stream, outs: Sequence[BinaryIO]) -> Record:
        """Write the results, and return what is worth keeping of them, such as counts."""


class Shard(NamedTuple):
    source: Source
    name: str  # its path below the input folder
    size: int
    changed: int  # when it last was
    record: Record | None = None  # if it is done
    was_written: bool = False  # by this command, though perhaps from an earlier input
    threads: int = 1


class Outcome(NamedTuple):
    shard: Shard
    result: Any
    notes: Notes
    error: str | None = None


def is_folder(path: str | None) -> bool:
    return path not in (None, "-") and (path.endswith(("/", os.sep)) or os.path.isdir(path))


def shards_of(patterns: Sequence[str], request: Request) -> list[Shard]:
    """Each input file, named by its path below the deepest folder that all inputs share."""
    paths, shards = expanded(patterns), {}
    folders = [x if os.path.isdir(x) else os.path.dirname(x) for x in map(os.path.abspath, paths)]
    for whole in sources_of(patterns, request):
        texts = [replace(whole, path=x.path, name=x.name, members=(x,)) for x in whole.members]
        for source in texts or [whole]:
            if source.path == "-" or not os.path.isfile(source.path):
                raise InputError(f"-o FOLDER/ needs files, and {source.path} is a pipe")
            shards[os.path.abspath(source.path)] = source
    start = len(os.path.join(os.path.commonpath(folders), ""))
    return [Shard(x, path[start:].replace(os.sep, "/"), *x.stamp[0]) for path, x in shards.items()]


def _read_journal(folder: str) -> list[Record]:
    records = []
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, JOURNAL), "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill may have cut it
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def _size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None


def _differences(settings: Record, earlier: Record) -> str:
    names = [name for name in settings | earlier if settings.get(name) != earlier.get(name)]
    return "another " + ("command" if "command" in names else " and another ".join(names))


@dataclass(frozen=True)
class Folders:
    """Where the outputs go. The first folder has the records."""

    paths: Sequence[str]
    added_suffix: str
    settings: Record  # all that decides the outputs, but for the inputs

    def targets(self, name: str) -> list[str]:
        return [os.path.join(folder, name + self.added_suffix) for folder in self.paths]

    def _check(self, inputs: Sequence[str], shards: Sequence[Shard], model: str) -> None:
        first, *others = (os.path.join(os.path.realpath(path), "") for path in self.paths)
        if any(x.startswith(first) or first.startswith(x) for x in others):
            raise InputError("-o and --rejected must be two folders, and neither within the other")
        for folder in self.paths:
            if around := input_folder_around(folder, inputs):
                raise InputError(f"{folder} is within the input {around}; name a folder outside it")
            if os.path.lexists(bare := folder.rstrip("/" + os.sep)) and not os.path.isdir(bare):
                raise InputError(f"{bare} is a file, so it cannot be the output folder")
        targets = (path for shard in shards for path in self.targets(shard.name))
        if existing := list(filter(os.path.exists, targets)):
            paths = filter(os.path.exists, [model, *(shard.source.path for shard in shards)])
            own = {(x.st_dev, x.st_ino) for x in map(os.stat, paths)}
            for path in existing:
                if ((found := os.stat(path)).st_dev, found.st_ino) in own:
                    raise InputError(f"{path} is also an input, and would be lost; name another -o")

    def _records(self, role: int) -> dict[str, Record]:
        """Each shard's last record. Another command's are refused while it has an output there."""
        folder = self.paths[role]
        earlier, *records = _read_journal(folder) or [{}]
        if earlier == (settings := {**self.settings, "role": role}):
            return {record["name"]: record for record in records if "name" in record}
        walk = (name for _, _, names in os.walk(folder) for name in names)
        if earlier and any(not name.startswith(".") for name in walk):
            raise InputError(
                f"{folder} was written with {_differences(settings, earlier)}; name another "
                "folder, or remove that one"
            )
        return {}

    def plan(
        self, inputs: Sequence[str], request: Request, model: str
    ) -> tuple[list[Shard], Notes]:
        """List the shards, with the record of each that is done. Nothing is written before all
        checks have passed."""
        shards = shards_of(inputs, request := replace(request, notes=Notes()))
        self._check(inputs, shards, model)
        records, *_ = map(self._records, range(len(self.paths)))
        written = {os.path.abspath(path) for name in records for path in self.targets(name)}
        if again := [x.source.name for x in shards if os.path.abspath(x.source.path) in written]:
            raise InputError(f"{again[0]} is an output of this command; leave it out of the inputs")
        for role, folder in enumerate(self.paths):
            os.makedirs(folder, exist_ok=True)
            if role or not records:
                with replacing(os.path.join(folder, JOURNAL)) as file:
                    file.write(json.dumps({**self.settings, "role": role}).encode())

        def known(shard: Shard) -> Shard:
            if (record := records.get(shard.name)) is None:
                return shard
            is_same = record.get("input") == [shard.size, shard.changed]
            is_done = is_same and record.get("sizes") == list(map(_size, self.targets(shard.name)))
            return shard._replace(record=record if is_done else None, was_written=True)

        return list(map(known, shards)), request.notes

    def write(self, job: Job, shard: Shard, stream: Callable[[], Stream]) -> Record:
        targets = self.targets(shard.name)
        for path in targets:
            if shard.was_written:  # it must not pass for the output of this input
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
            if "/" in shard.name:
                os.makedirs(os.path.dirname(path), exist_ok=True)
        opened, source = stream(), shard.source
        kind = source.compression or compression_suffix(source.path) * (not shard.size)
        with contextlib.ExitStack() as named:
            files = [named.enter_context(replacing(path)) for path in targets]
            with contextlib.ExitStack() as stack:
                kind = "" if self.added_suffix else kind
                record = job.write(
                    opened, [stack.enter_context(compressed(x, kind)) for x in files]
                )
            record |= {"name": shard.name, "input": [shard.size, shard.changed]}
            record["sizes"] = [file.tell() for file in files]
            with open(os.path.join(self.paths[0], JOURNAL), "ab", buffering=0) as journal:
                journal.write(b"\n" + json.dumps(record).encode())
        return record

    def tidy(self, names: Sequence[str]) -> None:
        """Remove what a killed run or worker has left of these outputs."""
        targets: dict[str, set[str]] = {}
        for folder, last in (os.path.split(x) for name in names for x in self.targets(name)):
            targets.setdefault(folder, set()).add(last)
        for folder, own in targets.items():
            with contextlib.suppress(FileNotFoundError):
                for name in filter(is_partial_of(own), os.listdir(folder)):
                    os.remove(os.path.join(folder, name))


Work = Callable[[Shard, Callable[[], Stream]], Any]


@dataclass(frozen=True)
class _Task:
    model: Model
    request: Request
    work: Work
    is_over: Callable[[], bool] = bool

    def _watched(self, parts: Iterator[Any]) -> Iterator[Any]:
        for part in parts:
            if self.is_over():
                raise InterruptedError
            yield part

    def __call__(self, shard: Shard) -> Outcome:
        """What is wrong with one input ends only that shard."""
        request, source = replace(self.request, notes=Notes()), shard.source
        source.meter[0] = 0

        def stream() -> Stream:
            opened = Stream.of(self.model, source.held(), request, shard.threads)
            return replace(opened, files=map(self._watched, opened.files))

        try:
            return Outcome(shard, self.work(shard, stream), request.notes)
        except InputError as error:
            return Outcome(shard, None, Notes(), str(error))
        except OSError as error:
            if error.filename != source.path:
                raise
            return Outcome(shard, None, Notes(), f"{source.name}: {error.strerror}")
        finally:
            progress.advance(shard.size - source.meter[0])


def _call(_: None, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@dataclass(frozen=True)
class Runner:
    """Runs a function on each shard, with the threads of this process or on a Dask cluster."""

    threads: int
    client: Any = None
    failures: dict[str, str] = field(default_factory=dict)

    def where_the_files_are(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.client is None:
            return function(*arguments)
        from fastlr.data.cluster import result, submit

        return result(submit(self.client, _call, None, function, *arguments))

    def _outcomes(self, task: _Task, shards: list[Shard]) -> Iterator[Outcome]:
        if self.client is not None:
            from fastlr.data import cluster

            for outcome in cluster.as_they_end(self.client, _Task.__call__, task, shards):
                progress.advance(outcome.shard.size)
                yield outcome
            return
        task, left = replace(task, is_over=(over := threading.Event()).is_set), 0
        for k, shard in reversed(list(enumerate(shards))):  # the last ones share the idle threads
            left += shard.size
            if shard.size > part_bytes(task.model):
                shards[k] = shard._replace(threads=math.ceil(self.threads * shard.size / left))
        calls = (functools.partial(task, shard) for shard in shards)
        yield from as_they_end(calls, min(self.threads, len(shards)) or 1, over.set)

    def each(self, job: Job, shards: Sequence[Shard], work: Work) -> Iterator[Outcome]:
        """The outcomes of the shards that go well, in any order. The others are named."""
        progress.expect(sum(shard.size for shard in shards), in_bytes=True)
        largest_first = sorted(shards, key=lambda shard: -shard.size)
        for outcome in self._outcomes(_Task(job.model, job.request, work), largest_first):
            job.request.notes.update(outcome.notes)
            if outcome.error is None:
                yield outcome
            elif outcome.shard.name not in self.failures:
                self.failures[outcome.shard.name] = outcome.error
                say(f"fastlr: {outcome.error}")


@dataclass(frozen=True)
class Run:
    """A command that writes a folder."""

    runner: Runner
    folders: Folders
    shards: Sequence[Shard]
    quiet: bool

    def write(self, job: Job) -> Counter[str]:
        """Do the shards that are not done. Returns the counts over all that now are."""
        left = [shard for shard in self.shards if shard.record is None]
        records = [shard.record for shard in self.shards if shard.record is not None]
        if records and not self.quiet:
            say(f"{len(records):,} of {len(self.shards):,} files are done already")
        outcomes = self.runner.each(job, left, functools.partial(self.folders.write, job))
        records += [outcome.result for outcome in outcomes]
        self.runner.where_the_files_are(self.folders.tidy, [shard.name for shard in self.shards])
        job.request.notes.warn()
        counts = Counter(files=len(records))
        for record in records:
            counts.update(record["counts"])
        return counts

    def check(self) -> None:
        if failed := len(self.runner.failures):
            raise InputError(
                f"{failed:,} of {len(self.shards):,} files could not be read, and have no output; "
                "the same command does only those again"
            )


def _settings(flags: Flags) -> Record:
    """The command, the model and the flags that were set, but for those that change no output."""
    command = click.get_current_context().command
    with open(flags["model"], "rb") as file:
        own: Record = {"model": hashlib.file_digest(file, "sha1").hexdigest()}
    for flag in command.params:
        value = flags[str(flag.name)]
        is_unset = value in (None, ()) or (value is False and flag.name != "header")
        if not (is_unset or flag.name in _NOT_SETTINGS):
            own[flag.opts[-1]] = value
    return {"command": command.name, **own}


@contextlib.contextmanager
def sharded(flags: Flags, job: Job, **settings: Any) -> Iterator[Run]:
    """Plan the run. `settings` stand in for the values of some flags."""
    paths, inputs = [x for x in (flags["output"], flags.get("rejected")) if x], flags["data"]
    own = _settings(flags | settings)
    own |= {"--rejected": os.path.relpath(paths[1], paths[0])} if paths[1:] else {}
    with contextlib.ExitStack() as stack:
        client = None
        if flags["scheduler"]:
            from fastlr.data.cluster import connected

            client = stack.enter_context(connected(flags["scheduler"]))
            paths = list(map(os.path.abspath, paths))
            inputs = [x if x == "-" else os.path.abspath(x) for x in inputs]
        runner = Runner(thread_count(flags["n_jobs"]), client)
        folders = Folders(paths, job.added_suffix, json.loads(json.dumps(own)))
        model = os.path.abspath(flags["model"])
        shards, notes = runner.where_the_files_are(folders.plan, inputs, job.request, model)
        notes.warn()
        yield Run(runner, folders, shards, flags["quiet"])
