"""Writing a file so that a kill, a full disk or a second writer leaves a whole one."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastlr.errors import InputError

Location = str | os.PathLike[str]

_LONGEST_NAME = 200  # bytes, which leaves room for a suffix on any file system


def is_stream(path: Location) -> bool:
    """Return whether it is a pipe or a device, which is written where it is."""
    return os.path.exists(path) and not os.path.isfile(path)


def _beside(path: Location, suffix: str) -> Path:
    target = Path(path).resolve()
    name, encoded = target.name, os.fsencode(target.name)
    name = name if len(encoded) <= _LONGEST_NAME else hashlib.sha1(encoded).hexdigest()
    return target.with_name(f".{name}.{suffix}")


@contextlib.contextmanager
def locked(path: Location, *, waits: bool, name: Location | None = None) -> Iterator[None]:
    """Keep other writers from `path`. The system lets go of the lock if the process is killed."""
    import filelock

    lock_file = _beside(path, "lock")
    os.stat(lock_file.parent)  # the library would make a missing folder
    lock = filelock.FileLock(lock_file, is_singleton=True)
    try:
        lock.acquire(blocking=waits)
    except filelock.Timeout:
        raise InputError(f"another fastlr is writing {name or path}; wait until it ends") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with contextlib.suppress(OSError):  # on Windows the library removes it
                lock_file.unlink()
        lock.release()


@contextlib.contextmanager
def _through_partial(target: Path) -> Iterator[BinaryIO]:
    partial = _beside(target, "partial")
    partial.unlink(missing_ok=True)  # a killed run has left it
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT has no modes
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has ended well."""
    if is_stream(path):
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    own = target.parent, _beside(target, "partial"), _beside(target, "lock")
    try:
        with locked(target, waits=True), _through_partial(target) as file:
            yield file
    except OSError as error:
        if error.filename is not None and Path(error.filename) not in own:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextlib.contextmanager
def writing_temporary(what: str) -> Iterator[None]:
    """Turn a failure to write a temporary file into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {what} in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}; "
            "free some disk space or point TMPDIR to another disk"
        ) from error
