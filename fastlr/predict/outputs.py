"""Which inputs have their outputs already, and what must go, so that a folder has each row once."""

import functools
import glob
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastlr.errors import InputError
from fastlr.read.paths import sources_of
from fastlr.read.patterns import all_files, common_folder, fixed_part
from fastlr.read.request import Notes, Request
from fastlr.read.source import Source
from fastlr.write.files import input_folder_around
from fastlr.write.folder import Folder, Record


class Shard(NamedTuple):
    source: Source
    record: Record  # its tally is true once it is done
    is_done: bool = False

    @property
    def size(self) -> int:
        return self.record.stamp[0]


class _Places:
    """Gives the paths of one file one spelling. A link to a file counts as a file of its own."""

    def __init__(self) -> None:
        self._real = functools.cache(os.path.realpath)

    def __call__(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(self._real(folder), name)


@dataclass(frozen=True)
class Outputs:
    """Folders that each get a file for each input."""

    folders: Sequence[Folder]
    inputs: Sequence[str]
    added_suffix: str  # an output with none is its input's like, and is compressed as that is
    depends_on_all: bool = False  # as by a threshold from all inputs

    @property
    def root(self) -> str:
        return common_folder(self.inputs)

    @property
    def are_in_sight(self) -> bool:
        """Whether this machine sees the inputs, which one that starts a cluster need not."""
        return all(
            os.path.exists(x) or (glob.has_magic(x) and os.path.isdir(fixed_part(x)))
            for x in self.inputs
        )

    def check(self) -> None:
        first, *others = (os.path.join(os.path.realpath(x.path), "") for x in self.folders)
        if any(x.startswith(first) or first.startswith(x) for x in others):
            raise InputError("-o and --rejected must be two folders, and neither within the other")
        for path in (folder.path for folder in self.folders):
            if around := input_folder_around(path, self.inputs):
                raise InputError(f"{path} is within the input {around}; name a folder outside it")
            if os.path.lexists(bare := path.rstrip("/" + os.sep)) and not os.path.isdir(bare):
                raise InputError(f"{bare} is a file, so it cannot be the output folder")

    def _sources(self, request: Request, place: _Places) -> dict[str, Source]:
        sources = {}
        for whole in sources_of(self.inputs, request):
            texts = [replace(whole, path=x.path, name=x.name, members=(x,)) for x in whole.members]
            for source in texts or [whole]:
                if source.path == "-" or not os.path.isfile(source.path):
                    raise InputError(f"-o FOLDER/ needs files, and {source.path} is a pipe")
                sources[place(source.path)] = source
        return sources

    def _shards(
        self, request: Request, earlier: Sequence[Record], place: _Places
    ) -> dict[str, Shard]:
        """Name each input's output. One that has an output keeps its name."""
        sources, root = self._sources(request, place), self.root
        names = {place(record.source): record.name for record in earlier}
        stamps = {path: list(source.stamp[0]) for path, source in sources.items()}
        digest = hashlib.sha1(json.dumps(sorted(stamps.values())).encode()).hexdigest()
        shards: dict[str, Shard] = {}
        for path, source in sources.items():
            own = os.path.abspath(source.path)
            below = own.removeprefix(root) if own.startswith(root) else os.path.basename(own)
            name = names.get(path) or below.replace(os.sep, "/") + self.added_suffix
            if name in shards:
                both = f"{shards[name].source.name} and {source.name}"
                raise InputError(f"{both} would both be written to {name}; name another folder")
            record = Record(name, own, stamps[path], digest if self.depends_on_all else "")
            shards[name] = Shard(source, record)
        return shards

    def plan(self, request: Request) -> tuple[list[Shard], Notes]:
        """List the shards, and remove the outputs that are out of date. Nothing is written before
        all checks have passed."""
        request, place = replace(request, notes=Notes()), _Places()
        journals = [folder.records() for folder in self.folders]
        shards = self._shards(request, [x for records in journals for x in records], place)
        check = _Check(self, shards, place, request.notes)
        done = [check.done(*pair) for pair in zip(self.folders, journals, strict=True)]
        for name, record in done[0].items():
            if all(name in own for own in done):
                shards[name] = Shard(shards[name].source, record, is_done=True)
        changes = [check.changes(*pair) for pair in zip(self.folders, journals, strict=True)]
        for folder, (kept, dropped) in zip(self.folders, changes, strict=True):
            folder.begin(kept, dropped)
        return list(shards.values()), request.notes


@dataclass
class _Check:
    """Compares the records of a folder with the shards of a run."""

    outputs: Outputs
    shards: dict[str, Shard]
    place: _Places
    notes: Notes

    @functools.cached_property
    def _named(self) -> set[str]:
        """The files that the inputs name, with those that are not read, as in a Delta table."""
        return set(map(self.place, all_files(self.outputs.inputs)))

    @functools.cached_property
    def _read(self) -> set[str]:
        return {self.place(shard.source.path) for shard in self.shards.values()}

    def _is_of_its_shard(self, record: Record) -> bool:
        """Return whether its input is that of the shard of its name, if perhaps moved."""
        if record.name not in self.shards:
            return False
        now = self.shards[record.name].record
        is_moved = record.stamp == now.stamp and not os.path.exists(record.source)
        return is_moved or self.place(record.source) == self.place(now.source)

    def _is_stale(self, record: Record) -> bool:
        """Return whether this run would have read its input, were that still current. One that has
        gone from some other place may only have been deleted to make room."""
        if os.path.exists(record.source):
            path = self.place(record.source)
            return path not in self._read and path in self._named
        return record.source.startswith(self.outputs.root)

    def done(self, folder: Folder, records: Sequence[Record]) -> dict[str, Record]:
        found = {}
        for record in filter(self._is_of_its_shard, records):
            now = self.shards[record.name].record
            if (record.stamp, record.inputs) == (now.stamp, now.inputs) and folder.has(record):
                found[record.name] = record._replace(source=now.source)
        return found

    def changes(
        self, folder: Folder, records: Sequence[Record]
    ) -> tuple[list[Record], list[Record]]:
        """Return the records to keep and those to drop, or refuse the run."""
        kept, dropped = list[Record](), list[Record]()
        made = {record.name for record in records}
        folder.check_links([*made, *self.shards])
        for name in self.shards:
            if name not in made and os.path.lexists(path := folder.place(name)):
                is_input = self.place(path) in self._read
                what = (
                    "is also an input" if is_input else "is there already, and not in the journal"
                )
                raise InputError(f"{path} {what}; name another folder, or move that file")
        for record in records:
            path = folder.place(record.name)
            if self.place(path) in self._read:
                raise InputError(f"{path} is an output of this command; leave it out of the inputs")
            if self._is_of_its_shard(record) and (shard := self.shards[record.name]).is_done:
                kept.append(record._replace(source=shard.record.source))
            elif self._is_of_its_shard(record) or self._is_stale(record):
                folder.check_made(record)
                dropped.append(record)
            else:
                self._check_other(path, record)
                kept.append(record)
        return kept, dropped

    def _check_other(self, path: str, record: Record) -> None:
        """Check an output whose input this run does not name."""
        made = f"{path} was made from {record.source}"
        if record.name in self.shards:
            other = self.shards[record.name].source.name
            raise InputError(f"{made}, and {other} would replace it; name another folder")
        if self.outputs.depends_on_all:
            raise InputError(f"{made}, so it would have another threshold; name all the inputs")
        self.notes[
            "kept {} outputs whose inputs, which this run does not name, are gone"
        ] += not os.path.exists(record.source)
