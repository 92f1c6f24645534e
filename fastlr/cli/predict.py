"""`fastlr predict`, and what all commands share that run a model over files."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterator, Sequence

import click

from fastlr.cli.console import announce_compilation, progress_bar, say
from fastlr.cli.describe import opened_model
from fastlr.cli.options import Flags, given
from fastlr.errors import InputError, warn_of
from fastlr.model.trained import Model
from fastlr.model.tree import Tree
from fastlr.parts.labels import class_number, label_text
from fastlr.predict.outputs import Outputs
from fastlr.predict.predictions import Predictions
from fastlr.predict.shards import Run
from fastlr.predict.stream import Stream, request_for, streaming
from fastlr.read.paths import class_paths
from fastlr.read.patterns import absolute
from fastlr.read.request import Request
from fastlr.runtime import progress
from fastlr.runtime.memory import reuse_freed
from fastlr.runtime.tasks import thread_count
from fastlr.settings.layout import Layout
from fastlr.settings.plan import settings_of
from fastlr.write.files import check_results, claimed, is_folder
from fastlr.write.folder import Folder
from fastlr.write.results import is_parquet

_PLACES = {"model", "data", "output", "rejected", "encoder", "scheduler"}
_NOT_SETTINGS = {*_PLACES, "n_jobs", "quiet", "as_json", "skip_bad_rows"}


def load_model(flags: Flags) -> Model:
    model = opened_model(flags)
    if flags["beam"] and not isinstance(model.scorer, Tree):
        raise InputError(f"{flags['model']} is no label tree, so --beam does not apply")
    return model.with_beam(flags["beam"])


def refuse_for_grades(flags: Flags, *names: str) -> None:
    for flag in click.get_current_context().command.params:
        if flag.opts[-1] in names and flags[str(flag.name)] not in (None, ()):
            raise InputError(f"{flag.opts[-1]} needs classes, and {flags['model']} gives grades")


def check_replacement(flags: Flags, flaw: str) -> None:
    """Refuse to write a flawed model over the one that it came from. Elsewhere, warn of it."""
    path = flags["output"]
    if flaw and os.path.exists(path) and os.path.samefile(flags["model"], path):
        raise InputError(f"{flaw}. {path} stays as it was; -o with another path writes the result")
    warn_of({flaw: bool(flaw)})


def with_labels_as_trained(flags: Flags, model: Model) -> Flags:
    """Take the labels from the paths if training did, and each path names one of its classes."""
    trained, asked = model.schema.layout, layout_of(flags)
    if not (trained and trained.label_from_path) or asked.label_columns or asked.label_separator:
        return flags
    names = {name for _, name in class_paths(flags["data"])}
    return (
        flags | {"label_from_path": True} if names <= set(map(label_text, model.labels)) else flags
    )


def layout_of(flags: Flags) -> Layout:
    return Layout(**settings_of(Layout, given(flags)))


@contextlib.contextmanager
def scoring(flags: Flags) -> Iterator[None]:
    """Show the progress, unless the results go to the terminal."""
    reuse_freed()
    if not flags["quiet"]:
        announce_compilation()
    is_printed = flags.get("output") == "-" and sys.stdout.isatty()
    with progress_bar(quiet=is_printed or flags["quiet"]), progress.stage("scoring"):
        yield


@contextlib.contextmanager
def stream_of(flags: Flags, model: Model, request: Request) -> Iterator[Stream]:
    if flags.get("scheduler"):
        raise InputError("--scheduler writes a file for each input, so it needs -o FOLDER/")
    with streaming(model, flags["data"], request, thread_count(flags["n_jobs"])) as stream:
        if not flags["quiet"]:
            say(stream.description.account)
        yield stream


@contextlib.contextmanager
def claimed_results(flags: Flags, path: str) -> Iterator[None]:
    with claimed(path, [flags["model"], *flags["data"]]):
        check_results(path, flags["data"])
        yield


def _settings(flags: Flags) -> dict[str, object]:
    """Return the command, the model and the flags that were set, but for those that change no
    output."""
    command = click.get_current_context().command
    with open(flags["model"], "rb") as file:
        own: dict[str, object] = {"model": hashlib.file_digest(file, "sha1").hexdigest()}
    for flag in command.params:
        value = flags[str(flag.name)]
        is_unset = value in (None, ()) or (value is False and flag.name != "header")
        if not (is_unset or flag.name in _NOT_SETTINGS):
            own[flag.opts[-1]] = value
    return {"command": command.name, **json.loads(json.dumps(own))}


@contextlib.contextmanager
def sharded(
    flags: Flags, request: Request, paths: Sequence[str], suffix: str = ""
) -> Iterator[Run]:
    """Plan a run into these folders, whose files have their inputs' names and then `suffix`."""
    settings, inputs = _settings(flags), flags["data"]
    if paths[1:]:
        settings["--rejected"] = os.path.relpath(paths[1], paths[0])
    with contextlib.ExitStack() as stack:
        client = None
        if flags["scheduler"]:
            from fastlr.data.cluster import connected

            client = stack.enter_context(connected(flags["scheduler"]))
            paths = list(map(os.path.abspath, paths))
            inputs = list(map(absolute, inputs))
        folders = [Folder(path, settings | {"role": role}) for role, path in enumerate(paths)]
        outputs = Outputs(folders, inputs, suffix, bool(flags.get("top_share")))
        run = Run(outputs, thread_count(flags["n_jobs"]), client, lambda x: say(f"fastlr: {x}"))
        stack.enter_context(scoring(flags))
        stack.enter_context(run.planned(request))
        if not flags["quiet"] and (account := run.account(request)):
            say(account)
        if run.done and not flags["quiet"]:
            say(f"{len(run.done):,} of {len(run.shards):,} files are done already")
        yield run


def check_all_done(run: Run) -> None:
    if run.failed:
        raise InputError(
            f"{len(run.failed):,} of {len(run.shards):,} files could not be read, and have no "
            "output; the same command does only those again"
        )


def run_predict(flags: Flags) -> None:
    model = load_model(flags).with_min_probability(flags["min_probability"])
    if model.is_graded:
        refuse_for_grades(flags, "--top", "--probability-of", "--min-probability")
    path, kept = flags["output"], tuple(dict.fromkeys(flags["keep"]))
    if (wanted := flags["probability_of"]) is not None:
        model.decision.require_probabilities()
        wanted = class_number(model.labels, wanted, "--probability-of")
    name = ".jsonl" if is_folder(path) else path
    wishes = {"labelled": False, "passthrough": kept, "keeps_types": is_parquet(name)}
    request = request_for(model, layout_of(flags), **wishes)
    job = Predictions(model, request, name, flags["top"], wanted, flags["scores"])
    if not is_folder(path):
        with (
            claimed_results(flags, path),
            scoring(flags),
            stream_of(flags, model, request) as stream,
        ):
            job.output.write(job.runs(stream), job.empty, stream.threads)
        return
    with sharded(flags, request, [path], name) as run:
        files = len(run.write(job))
    if not flags["quiet"]:
        say(f"{path} has the predictions of {files:,} {'file' if files == 1 else 'files'}")
    check_all_done(run)
