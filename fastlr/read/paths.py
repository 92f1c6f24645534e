"""From the paths, globs and folders that the user names to sources."""

import contextlib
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
from fastlr.parts.labels import classes_in_words
from fastlr.read.patterns import common_folder, expanded, files_under, named_class
from fastlr.read.pipe import Pipe
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import is_data_file
from fastlr.read.source import BINARY, Source
from fastlr.read.versioned import VersionedTables
from fastlr.runtime.atomic import writing_temporary

_DATA_NAME = re.compile(
    r"(?i)\.([ct]sv|(nd)?jsonl?|parquet|arrow|feather|xlsx|(lib)?svm|warc|wet|mbox)(\.\w+)?$"
)
_NOTES_NAME = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:ing|id|idation)?(?![a-z])")
# Only known ones, since a class may be called comp.graphics.
_SUFFIXES = re.compile(
    r"(?<=.)(\.([ct]sv|(nd)?jsonl?|parquet|pq|xlsx|(lib)?svm(light)?|vw|te?xt|ft|fasttext|dat|log|md"
    r"|arrow|feather|lines|train|test|dev|val(id)?|gz|bz2|xz|zstd?|snappy))+$",
    re.IGNORECASE,
)
_LONG_FOR_A_TEXT = 1 << 16  # bytes
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_FILES_LOOKED_AT, _MANY_FILES, _FEW_LINES = 9, 10, 20
_GREETING = re.compile(r".{,40},$|(From|To|Subject|Date): ")
_MARGINS = range(50, 101)  # at which the lines of a letter are wrapped


def _file(path: str, label: str | None = None) -> Source:
    pairs = (folder.partition("=") for folder in PurePath(path).parent.parts)
    partition = {
        unquote(k): unquote(v) if v != _NO_VALUE else "" for k, sign, v in pairs if k and sign
    }
    return Source(path, path, partition=tuple(partition.items()), label=label)


def _stem(path: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path)).stem


def _pass_over(paths: Sequence[str], why: str, request: Request) -> None:
    if paths:
        request.notes[f"passed over {{}} files, such as {paths[0]}, {why}"] += len(paths)


def _some_of(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: max(len(paths) // _FILES_LOOKED_AT, 1)]


def _has_texts(paths: Sequence[str], request: Request) -> bool:
    """Return whether most of these files are plain texts, and not data files."""
    some = _some_of(paths)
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


def _is_a_letter(path: str, files: int) -> bool:
    """Return whether a plain file, one of so many, looks like one text of several lines."""
    with open(path, "rb") as file:
        text = file.read(_LONG_FOR_A_TEXT)
    lines = [line.strip() for line in text.decode(errors="replace").strip().split("\n")]
    if len(lines) < 2 or len(text) == _LONG_FOR_A_TEXT:
        return False
    margin = max(map(len, lines))
    are_full = (len(a) + len(b.partition(" ")[0]) >= margin for a, b in itertools.pairwise(lines))
    is_wrapped = len(lines) > 2 and margin in _MARGINS and all(are_full)
    has_paragraphs = 10 * lines.count("") > len(lines)
    is_small_for_a_shard = files >= _MANY_FILES and len(lines) < _FEW_LINES
    return is_wrapped or has_paragraphs or is_small_for_a_shard or bool(_GREETING.match(lines[0]))


def _refuse_letters(folder: str, paths: Sequence[str], request: Request) -> None:
    """Refuse to score a folder line by line if each file may well be one text."""
    some = _some_of(paths)
    if any(_file(path).is_compressed for path in some) or not _has_texts(paths, request):
        return
    if 2 * sum(_is_a_letter(path, len(paths)) for path in some) > len(some):
        raise InputError(
            f"the files of {folder} look like one text each; --format folder reads them so, and "
            "--format lines reads a text from each line"
        )


def _folder(
    folder: str, request: Request, tables: VersionedTables, *, among_folders: bool
) -> list[Source]:
    if (sources := tables.whole(folder)) is not None:
        if not sources:
            raise InputError(f"the Delta table {folder} has no rows")
        return sources
    paths = files_under(folder)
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
    if not (is_declared or request.labelled or request.remembered.format == "lines"):
        _refuse_letters(folder, paths, request)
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


def _class_name(path: str) -> str:
    return _SUFFIXES.sub("", os.path.basename(os.path.abspath(path)))


def class_paths(patterns: Iterable[str]) -> list[tuple[str, str]]:
    """Return each path with the class that it stands for under `label_from_path`."""
    named = ((named_class(pattern)[0], expanded([pattern])) for pattern in patterns)
    return [(path, name or _class_name(path)) for name, paths in named for path in paths]


def _doubt_shards(classes: Sequence[str], request: Request) -> None:
    """Warn of classes such as wiki_00 and wiki_01, which are likely to be shards of one."""
    stems = {re.sub(r"\d+", "", name) for name in classes}
    if len(stems) < len(classes) > 2 and stems != {""}:
        request.notes.doubt(
            f"each path is a class of its own, so the classes are {classes_in_words(classes)}; "
            "NAME=PATH, as in good='wiki_*' bad='crawl_*', gives several paths one class"
        )


def _one_class(path: str, label: str, request: Request, tables: VersionedTables) -> list[Source]:
    """Return the sources of a file or folder whose rows all have this label."""
    if os.path.isdir(path):
        sources = _folder(path, replace(request, labelled=False), tables, among_folders=True)
    elif path != "-" and os.path.isfile(path):
        sources = [_file(path)]
    else:
        raise InputError(f"--label-from-path needs files or folders, and {path} is a pipe")
    texts = sources[0].members
    if texts and not request.given.format and sources[0].size > _LONG_FOR_A_TEXT * len(texts):
        request.notes.doubt(f"took each file of {path} as one text; --format lines takes each line")
    return [replace(source, path_label=label) for source in sources]


def sources_of(patterns: Sequence[str], request: Request) -> list[Source]:
    tables, sources = VersionedTables(), []
    if request.given.label_from_path:
        pairs = class_paths(patterns)
        if not request.has_model:
            _doubt_shards(sorted({label for _, label in pairs}), request)
        sources = [x for pair in pairs for x in _one_class(*pair, request, tables)]
    elif named := [x for x in patterns if named_class(x)[0] is not None]:
        raise InputError(f"{named[0]}: no such file; NAME=PATH needs --label-from-path")
    else:
        paths = expanded(patterns)
        among_folders = sum(map(os.path.isdir, paths)) > 1
        for path in paths:
            if os.path.isdir(path):
                sources += _folder(path, request, tables, among_folders=among_folders)
            else:
                sources.append(_file(path, _stem(path) if len(paths) > 1 else None))
    is_named_outright = len(sources) == 1 and sources[0].path in patterns
    return sources if is_named_outright else tables.current(sources, request)


def folder_keys(patterns: Sequence[str], request: Request) -> list[str]:
    """List the keys of the key=value folders that lie below what the patterns name."""
    sources = sources_of(patterns, replace(request, notes=Notes()))
    if not (keys := dict.fromkeys(key for source in sources for key, _ in source.partition)):
        return []
    fixed = dict(_file(os.path.join(common_folder(patterns), "file")).partition)
    return [key for key in keys if key not in fixed]


def _from_pipe(source: Source, stack: contextlib.ExitStack, streams: bool, steady: bool) -> Source:
    is_input = source.path == "-"
    stream = sys.stdin.buffer if is_input else stack.enter_context(open(source.path, "rb"))  # noqa: SIM115
    source = replace(source, name="standard input" if is_input else source.name, label=None)
    if streams:
        source = replace(source, pipe=Pipe.of(stream, steady=steady))
        source = source.decompressed() if steady and source.is_compressed else source
        is_binary = source.is_compressed or source.magic.startswith(BINARY)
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
    patterns: Sequence[str], request: Request, *, streams: bool = False, steady: bool = False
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
