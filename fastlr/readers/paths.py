"""From the paths, globs and folders that the user names to sources."""

import contextlib
import glob
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import unquote

from fastlr.errors import InputError
from fastlr.readers.request import Request
from fastlr.readers.sniffing.detection import is_data_file
from fastlr.readers.source import PARQUET, ZIP, Pipe, Source
from fastlr.readers.versioned import current_files
from fastlr.runtime.atomic import writing_temporary

# What Spark, Hadoop, Office and file managers leave beside data.
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|_temporary|_delta_log|__MACOSX"
    r"|Thumbs\.db|desktop\.ini|~\$.*|.*\.crc"
)
_DATA_NAME = re.compile(r"\.([ct]sv|(nd)?jsonl?|parquet|xlsx|(lib)?svm)(\.\w+)?$", re.IGNORECASE)
_NOTES_NAME = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:ing|id|idation)?(?![a-z])")
# Only known ones, since a class may be called comp.graphics.
_SUFFIXES = re.compile(
    r"(?<=.)(\.([ct]sv|(nd)?jsonl?|parquet|pq|xlsx|(lib)?svm(light)?|vw|te?xt|ft|fasttext|dat|log|md"
    r"|lines|train|test|dev|val(id)?|gz|bz2|xz|zstd?|snappy))+$",
    re.IGNORECASE,
)
_LONG_FOR_A_TEXT = 1 << 16  # bytes
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_FILES_LOOKED_AT = 9


def _is_kept(name: str) -> bool:
    return not (name.startswith(".") or _BOOKKEEPING.fullmatch(name))


def _files_under(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(filter(_is_kept, folders)) * is_new
        paths += [os.path.join(parent, name) for name in filter(_is_kept, names)] * is_new
    return sorted(paths)


def _matches(pattern: str) -> list[str]:
    if pattern == "-" or os.path.exists(pattern):
        return [pattern]
    pattern = os.path.expanduser(pattern)  # no shell does, within quotes or on Windows
    found = sorted(set(glob.glob(pattern, recursive=True)))
    if "**" in pattern:  # it matches a folder and all that is in it
        found = [path for path in found if not os.path.isdir(path)]
    named = set(PurePath(pattern).parts)
    found = [p for p in found if not any(map(_BOOKKEEPING.fullmatch, {*PurePath(p).parts} - named))]
    if not found:
        raise InputError(f"{pattern}: no such file")
    return found


def expanded(patterns: Iterable[str]) -> list[str]:
    paths = [path for pattern in patterns for path in _matches(pattern)]
    return [path for path in paths if not _BOOKKEEPING.fullmatch(PurePath(path).name)] or paths


def fixed_part(pattern: str) -> str:
    """The absolute path of the deepest folder that has all that a pattern can match."""
    if os.path.exists(pattern):
        return os.path.abspath(pattern if os.path.isdir(pattern) else os.path.dirname(pattern))
    parts = PurePath(os.path.expanduser(pattern)).parts
    fixed = PurePath(*itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    return os.path.abspath(fixed if os.path.isdir(fixed) else fixed.parent)


def all_files(patterns: Iterable[str]) -> list[str]:
    paths = expanded(patterns)
    return [file for p in paths for file in (_files_under(p) if os.path.isdir(p) else [p])]


def _file(path: str, label: str | None = None) -> Source:
    pairs = (folder.partition("=") for folder in PurePath(path).parent.parts)
    partition = {unquote(k): unquote(v) * (v != _NO_VALUE) for k, sign, v in pairs if k and sign}
    return Source(path, path, partition=tuple(partition.items()), label=label)


def _stem(path: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path)).stem


def _pass_over(paths: Sequence[str], why: str, request: Request) -> None:
    if paths:
        request.notes[f"passed over {{}} files, such as {paths[0]}, {why}"] += len(paths)


def _has_texts(paths: Sequence[str], request: Request) -> bool:
    """Whether most of these files are plain texts, and not data files."""
    some = paths[:: max(len(paths) // _FILES_LOOKED_AT, 1)]
    data = [p for p in some if _DATA_NAME.search(p) or is_data_file(_file(p), request.given)]
    return 2 * len(data) < len(some)


def _by_class(folder: str, classes: dict[str, str | None], request: Request) -> Source:
    if request.labelled:
        if not any(classes.values()):
            raise InputError(
                f"{folder} has neither data files nor a subfolder for each class; "
                "for a file for each class with a text on each line, use --format lines"
            )
        strays = [path for path, label in classes.items() if label is None]
        _pass_over(strays, "that are in no class's folder", request)
        classes = {path: label for path, label in classes.items() if label is not None}
        depths = (len(PurePath(path).relative_to(folder).parts) for path in classes)
        request.notes[
            f"{{}} texts lie deeper than the subfolders of {folder}, which were taken as the "
            "classes; if the classes are further down, name their parent folder"
        ] += sum(depth > 2 for depth in depths)
    members = tuple(Source(path, path, label=label) for path, label in classes.items())
    return Source(folder, folder, members=members)


def _folder(folder: str, request: Request, *, among_folders: bool) -> list[Source]:
    paths = current_files(_files_under(folder), request)
    paths = [path for path in paths if not _NOTES_NAME.fullmatch(os.path.relpath(path, folder))]
    if not paths:
        raise InputError(f"{folder}: there are no files in this folder")
    own = os.path.basename(os.path.abspath(folder)) if among_folders else None
    below = {path: PurePath(path).relative_to(folder).parts for path in paths}
    classes = {p: parts[0].rpartition("=")[2] if parts[1:] else own for p, parts in below.items()}
    given = request.given
    if given.format == "lines":
        return [_file(path, label or _stem(path)) for path, label in classes.items()]
    is_declared = given.format or given.delimiter or given.label_column or given.text_columns
    is_nested = any(classes.values()) and not _file(paths[0]).partition
    may_be_texts = is_nested or request.remembered.format == "folder"
    if given.format == "folder" or (
        not is_declared and may_be_texts and _has_texts(paths, request)
    ):
        return [_by_class(folder, classes, request)]
    if not given.format and any(map(_DATA_NAME.search, paths)):
        others = {p for p in paths if not (_DATA_NAME.search(p) or is_data_file(_file(p), given))}
        _pass_over(sorted(others), "that do not look like data; name them to read them", request)
        paths = [path for path in paths if path not in others]
    splits = {path: _SPLIT.findall(os.path.relpath(path, folder).lower()) for path in paths}
    tests = [path for path, found in splits.items() if found and "train" not in found]
    if request.labelled and tests and any("train" in found for found in splits.values()):
        request.notes.doubt(
            f"{folder} has both training and test files, such as {tests[0]}, and all are read; "
            "name only those that are meant"
        )
    return list(map(_file, paths))


def _one_class(path: str, request: Request) -> list[Source]:
    """The sources of a file or folder whose name is the label of all its rows."""
    if os.path.isdir(path):
        sources = _folder(path, replace(request, labelled=False), among_folders=True)
    elif path != "-" and os.path.isfile(path):
        sources = [_file(path)]
    else:
        raise InputError(f"--label-from-path needs files or folders, and {path} is a pipe")
    texts = sources[0].members
    if texts and not request.given.format and sources[0].size > _LONG_FOR_A_TEXT * len(texts):
        request.notes.doubt(f"took each file of {path} as one text; --format lines takes each line")
    label = _SUFFIXES.sub("", os.path.basename(os.path.abspath(path)))
    return [replace(source, path_label=label) for source in sources]


def sources_of(patterns: Iterable[str], request: Request) -> list[Source]:
    patterns = list(patterns)
    paths, sources = expanded(patterns), []
    paths = current_files(paths, request) if paths[1:] or paths != patterns else paths
    if request.given.label_from_path:
        return [source for path in paths for source in _one_class(path, request)]
    among_folders = sum(map(os.path.isdir, paths)) > 1
    for path in paths:
        if os.path.isdir(path):
            sources += _folder(path, request, among_folders=among_folders)
        else:
            sources.append(_file(path, _stem(path) if len(paths) > 1 else None))
    return sources


def _from_pipe(source: Source, stack: contextlib.ExitStack, streams: bool, steady: bool) -> Source:
    is_input = source.path == "-"
    stream = sys.stdin.buffer if is_input else stack.enter_context(open(source.path, "rb"))  # noqa: SIM115
    source = replace(source, name="standard input" if is_input else source.name, label=None)
    if streams:
        source = replace(source, pipe=Pipe.of(stream, steady=steady))
        source = source.decompressed() if steady and source.is_compressed else source
        is_binary = source.is_compressed or source.magic.startswith((PARQUET, ZIP))
        assert source.pipe is not None
        if not is_binary and (b"\n" in source.pipe.start or source.pipe.has_ended):
            return source
    with writing_temporary(f"a copy of {source.name}"):
        # On Windows a reader that has stopped early may still have the copy open.
        folder = tempfile.TemporaryDirectory(prefix="fastlr-", ignore_cleanup_errors=True)
        copy = os.path.join(stack.enter_context(folder), "in")
        with open(copy, "wb") as file:
            shutil.copyfileobj(source.pipe or stream, file)
    return replace(source, path=copy, pipe=None)


@contextlib.contextmanager
def opened(
    patterns: Iterable[str], request: Request, *, streams: bool = False, steady: bool = False
) -> Iterator[list[Source]]:
    """Open the sources. A pipe is copied to a temporary file, unless it `streams` lines. If
    it is `steady` too, their timing changes nothing."""
    streams = streams and "\n".encode(request.setting("encoding") or "utf-8").endswith(b"\n")
    with contextlib.ExitStack() as stack:
        yield [
            source
            if source.members or (source.path != "-" and os.path.isfile(source.path))
            else _from_pipe(source, stack, streams, steady)
            for source in sources_of(patterns, request)
        ]
