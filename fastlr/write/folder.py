"""An output folder, in which fastlr replaces and removes only what it has made itself.

Its journal is JSON Lines: the settings, and then a `Record` for each output. An output is removed
before its record changes, and takes its name only after. So whenever a run is killed, each output
that is there has a true record.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from fastlr.errors import InputError
from fastlr.runtime.atomic import locked, replacing

JOURNAL, SCRATCH = ".fastlr-journal", ".fastlr-partial"
_CHECKED_AT_ONCE = 1 << 20

Settings = Mapping[str, object]


class Tally(NamedTuple):
    """What a command has found in one input."""

    rows: int = 0
    passed: int = 0
    threshold: float = 0.0


class Record(NamedTuple):
    name: str  # of the output, below the folder
    source: str  # the absolute path of its input
    stamp: list[int]  # the size of that, and its time of change
    inputs: str  # a digest of all inputs, if the output depends on them
    tally: Tally = Tally()
    size: int = 0
    checksum: int = 0


def _line(value: object) -> bytes:
    """Encode a line of the journal. It starts with its break, since a kill may have cut the
    last."""
    text = json.dumps(value).encode()
    return b"\n[%b, %d]" % (text, zlib.crc32(text))


def _values(journal: bytes) -> Iterator[object]:
    """Yield the value of each line that is not cut, or None if it has been edited."""
    for line in journal.splitlines():
        with contextlib.suppress(ValueError):
            found = json.loads(line)
            value = found[0] if isinstance(found, list) and found else None
            yield value if _line(value)[1:] == line else None


def _differences(settings: Settings, earlier: Settings) -> str:
    names = [name for name in {**settings, **earlier} if settings.get(name) != earlier.get(name)]
    return "another " + ("command" if "command" in names else " and another ".join(names))


def _has_content(path: str, record: Record) -> bool:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(_CHECKED_AT_ONCE):
            checksum = zlib.crc32(piece, checksum)
        return (file.tell(), checksum) == (record.size, record.checksum)


class Draft(io.FileIO):
    """An output that is being written, under a name of its own."""

    size = checksum = 0

    def write(self, content: bytes) -> int:  # type: ignore[override]
        rest = whole = memoryview(content).cast("B")
        while rest:
            rest = rest[super().write(rest) :]
        self.size, self.checksum = self.size + len(whole), zlib.crc32(whole, self.checksum)
        return len(whole)


@dataclass(frozen=True)
class Folder:
    path: str
    settings: Settings  # all that decides the outputs, but for the inputs

    def place(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{problem}; name another folder, or remove that one")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. A folder that is made for this, and stays empty, goes again."""
        own = Path(self.path).absolute()
        made = [folder for folder in (own, *own.parents) if not folder.exists()]
        own.mkdir(parents=True, exist_ok=True)
        try:
            with locked(own / "fastlr", waits=False, name=self.path):
                try:
                    yield
                finally:
                    self.tidy()
        finally:
            with contextlib.suppress(OSError):
                for folder in made:
                    folder.rmdir()

    def tidy(self) -> None:
        shutil.rmtree(self.place(SCRATCH), ignore_errors=True)

    def records(self) -> list[Record]:
        """Return the last record of each output that is there."""
        try:
            earlier, *values = list(_values(Path(self.place(JOURNAL)).read_bytes())) or [None]
        except FileNotFoundError:
            return []
        if not (isinstance(earlier, dict) and all(isinstance(x, list) for x in values)):
            if any(not name.startswith(".") for name in os.listdir(self.path)):
                raise self._refusal(f"{self.path} has a damaged journal, or one of another version")
            return []
        last = {x[0]: Record(*x)._replace(tally=Tally(*x[4])) for x in cast(list[list], values)}
        records = [record for name, record in last.items() if os.path.lexists(self.place(name))]
        if records and earlier != self.settings:
            raise self._refusal(
                f"{self.path} was written with {_differences(self.settings, earlier)}"
            )
        return records

    def check_links(self, names: Iterable[str]) -> None:
        """Refuse names that would lead out of the folder."""
        real = os.path.join(os.path.realpath(self.path), "")
        for parent in set(map(os.path.dirname, names)) - {""}:
            if os.path.realpath(real + parent) != real + parent.replace("/", os.sep):
                raise InputError(f"{self.place(parent)} is a link, which fastlr does not follow")

    def has(self, record: Record) -> bool:
        """Return whether the output is there, by a quick look."""
        found = os.lstat(self.place(record.name))
        return stat.S_ISREG(found.st_mode) and found.st_size == record.size

    def check_made(self, record: Record) -> None:
        """Refuse to replace or remove an output that is no longer as it was written."""
        path = self.place(record.name)
        if not (self.has(record) and _has_content(path, record)):
            raise InputError(f"{path} has changed since fastlr wrote it; move or remove it")

    def begin(self, kept: Iterable[Record], dropped: Iterable[Record]) -> None:
        """Remove the `dropped` outputs, and start a journal of the `kept` ones."""
        for path in (self.place(record.name) for record in dropped):
            os.remove(path)
            with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
                os.removedirs(os.path.dirname(path))
        os.makedirs(self.path, exist_ok=True)
        with replacing(self.place(JOURNAL)) as file:
            file.write(b"".join(map(_line, [self.settings, *kept])))
        self.tidy()
        os.mkdir(self.place(SCRATCH))

    def scratch(self, name: str) -> str:
        """Return a path for a file that goes when the run ends."""
        return os.path.join(self.place(SCRATCH), hashlib.sha1(os.fsencode(name)).hexdigest())

    def draft(self) -> Draft:
        return Draft(os.path.join(self.place(SCRATCH), f"{uuid.uuid4().hex}.partial"), "x")

    def commit(self, draft: Draft, record: Record) -> None:
        """Give a closed draft its name, once it is on the disk and in the journal."""
        record = record._replace(size=draft.size, checksum=draft.checksum)
        path = self.place(record.name)
        with open(draft.name, "ab", buffering=0) as file:
            os.fsync(file.fileno())
        if os.path.lexists(path):  # a worker that was taken for dead may have written it
            self.check_made(record)
        if "/" in record.name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(self.place(JOURNAL), "ab", buffering=0) as journal:
            journal.write(_line(record))
        os.replace(draft.name, path)
