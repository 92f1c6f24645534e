"""Writing a file so that a kill or a full disk leaves the earlier one whole."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from fastlr.errors import InputError

_LONGEST_NAME = 100
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)


def is_partial_of(names: Iterable[str]) -> Callable[[str], bool]:
    """A test for the files that `replacing` leaves of these, if it is killed."""
    own = {name[:_LONGEST_NAME] for name in names}
    return lambda name: (found := _PARTIAL.fullmatch(name)) is not None and found[1] in own


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device must stay one
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name[:_LONGEST_NAME]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT has no modes
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
