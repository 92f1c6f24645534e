"""`fastlr filter`, which copies the rows that score high enough."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from fastlr.cli import predict
from fastlr.cli.console import say
from fastlr.cli.options import Flags
from fastlr.errors import DataWarning, InputError
from fastlr.parts.labels import class_number, classes_in_words
from fastlr.predict.filtering import Filter, into_files, into_folders
from fastlr.predict.stream import Stream, request_for
from fastlr.read.paths import folder_keys
from fastlr.read.patterns import expanded
from fastlr.settings.checks import is_probability, require
from fastlr.write.files import is_folder
from fastlr.write.folder import Tally

_SHARE_ERROR = 0.01


def _of_grades(flags: Flags, job: Filter) -> Filter:
    predict.refuse_for_grades(flags, "--class", "--min-probability")
    if ((least := flags["min_grade"]) is None) == (flags["top_share"] is None):
        raise InputError("this model gives grades; give either --min-grade or --top-share")
    require(math.isfinite(least or 0), "--min-grade", least, "a number")
    return replace(job, least=least or 0)


def _job(flags: Flags) -> Filter:
    least, share, column = flags["min_probability"], flags["top_share"], flags["score_column"]
    if least is not None and share is not None:
        raise InputError("--min-probability and --top-share both set the threshold; give one")
    require(least is None or is_probability(least), "--min-probability", least, "between 0 and 1")
    require(share is None or 0 < share <= 1, "--top-share", share, "a share up to 1, such as 0.1")
    require(
        column is None or all(map(str.strip, column.split("."))), "--score-column", column, "a name"
    )
    model = predict.load_model(flags)
    model.decision.require_probabilities()
    wishes = {"labelled": False, "verbatim": True, "added_column": column}
    request = request_for(model, predict.layout_of(flags), **wishes)
    if model.is_graded:
        return _of_grades(flags, Filter(model, request, [1], invert=flags["invert"]))
    if flags["min_grade"] is not None:
        raise InputError("--min-grade needs a graded model; this one takes --min-probability")
    classes = sorted({class_number(model.labels, x, "--class") for x in flags["classes"]})
    if not classes and model.decision.positive is None:
        raise InputError(f"name the class to keep with --class: {classes_in_words(model.labels)}")
    job = Filter(model, request, classes or [model.decision.positive or 0], invert=flags["invert"])
    if least is None and share is None:
        return job.with_models_threshold()
    return replace(job, least=least or 0)


def _check_paths(flags: Flags, paths: Sequence[str]) -> None:
    if len(set(map(is_folder, paths))) > 1:
        raise InputError("-o and --rejected must both be folders, or both be files")
    if len({path if path == "-" else os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("-o and --rejected name the same file")
    if "-" in paths and flags["as_json"]:
        raise InputError("--json prints to standard output, so the rows need a file: -o FILE")
    for path in expanded(flags["data"]) if flags["top_share"] and not flags["scheduler"] else ():
        if path == "-" or not (os.path.isfile(path) or os.path.isdir(path)):
            raise InputError(
                "--top-share reads the rows twice, so it needs files and not a pipe; "
                "--min-probability and --min-grade work on a pipe"
            )


def _report(flags: Flags, job: Filter, tallies: Sequence[Tally]) -> None:
    rows, passed = sum(x.rows for x in tallies), sum(x.passed for x in tallies)
    share, threshold = flags["top_share"], tallies[0].threshold if tallies else job.threshold
    if share and passed > share * rows * (1 + _SHARE_ERROR) + 1:
        message = f"{passed / rows:.1%} of the rows pass, since many tie at the threshold"
        warnings.warn(message, DataWarning, stacklevel=1)
    if flags["as_json"]:
        print(json.dumps({"rows": rows, "passed": passed, "threshold": threshold}))
    elif not flags["quiet"]:
        others = f"; the other {rows - passed:,} were copied" if job.invert else ""
        noun = "grade" if job.model.is_graded else "score"
        say(
            f"{passed:,} of {rows:,} rows passed ({passed / max(rows, 1):.1%}), from a {noun} of "
            f"{threshold:.6g}{others}"
        )


def run_filter(flags: Flags) -> None:
    job, share = _job(flags), flags["top_share"]
    _check_paths(flags, paths := [flags["output"], *filter(None, [flags["rejected"]])])
    if is_folder(paths[0]):
        # Two spellings of one filter may share a folder.
        limits = job.least, job.positive_below
        flags |= {"classes": job.classes, "min_probability": None if share else limits}
        with predict.sharded(flags, job.request, paths) as run:
            tallies = into_folders(job, run, share)
        _report(flags, job, tallies)
        predict.check_all_done(run)
        return
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(predict.claimed_results(flags, path))
        stack.enter_context(predict.scoring(flags))
        keys = folder_keys(flags["data"], job.request)
        job = replace(job, request=replace(job.request, folder_keys=keys))
        passes = iter([flags, flags | {"quiet": True}])  # only the first says how it reads

        def opened() -> AbstractContextManager[Stream]:
            return predict.stream_of(next(passes), job.model, job.request)

        tallies = into_files(job, opened, paths, share)
    _report(flags, job, tallies)
