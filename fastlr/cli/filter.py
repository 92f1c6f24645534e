"""`fastlr filter`, which copies the rows that score high enough."""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from fastlr.cli import copying, shards
from fastlr.cli.console import say
from fastlr.cli.options import Flags
from fastlr.cli.output import check_output, input_folder_around, writing
from fastlr.cli.predict import layout_of, load_model, scoring, stream_of
from fastlr.errors import DataWarning, InputError
from fastlr.inference import Stream, request_for
from fastlr.model.quantiles import Ranks
from fastlr.model.trained import Model
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.labels import class_number, classes_in_words
from fastlr.readers.paths import expanded
from fastlr.readers.request import Notes, Request
from fastlr.runtime import progress
from fastlr.spec.checks import is_probability, require

_USUAL_THRESHOLD = 0.5
_SHARE_ERROR = 0.01


@dataclass(frozen=True)
class _Filter(shards.Job):
    model: Model
    request: Request
    classes: Sequence[int]
    threshold: float
    invert: bool
    inputs: str | None = None  # a digest of those that the threshold came from

    def _scores(self, batch: Batch) -> np.ndarray:
        return self.model.probability_of(batch, self.classes)

    def ranks(self, stream: Stream) -> Ranks:
        return Ranks.merged(stream.each(lambda batch: Ranks.of(self._scores(batch))))

    @property
    def for_ranking(self) -> "_Filter":
        """The second pass tells the notes."""
        return replace(self, request=replace(self.request, verbatim=False, notes=Notes()))

    def write(self, stream: Stream, outs: Sequence[BinaryIO]) -> shards.Record:
        """The second of `outs`, if there is one, gets the other rows."""
        copiers, counts, is_whole = list[copying.Copier](), Counter[str](), False

        def work(batch: Batch) -> tuple[list[Any], np.ndarray]:
            rows, scores = passthrough.verbatim(batch), self._scores(batch)
            passes = scores >= self.threshold
            sides = zip(copiers, (passes != self.invert, passes == self.invert), strict=False)
            return [each.encoded(rows, scores, wanted) for each, wanted in sides], passes

        try:
            copiers += (copying.copier(stream, out) for out in outs)
            for runs, passes in stream.each(work):
                counts.update(rows=len(passes), passed=int(np.count_nonzero(passes)))
                for each, run in zip(copiers, runs, strict=True):
                    each.write(run)
            is_whole = True
        finally:
            for each in copiers:
                each.close(is_whole=is_whole)
        return {"counts": dict(counts), "threshold": self.threshold, "inputs": self.inputs}


def _job(flags: Flags) -> _Filter:
    least, share, column = flags["min_probability"], flags["top_share"], flags["score_column"]
    if least is not None and share is not None:
        raise InputError("--min-probability and --top-share both set the threshold; give one")
    require(least is None or is_probability(least), "--min-probability", least, "between 0 and 1")
    require(share is None or 0 < share <= 1, "--top-share", share, "a share up to 1, such as 0.1")
    require(column is None or bool(column.strip()), "--score-column", column, "a name")
    model = load_model(flags)
    model.decision.require_probabilities()
    if share and model.featuriser.encoder:  # the rows are scored twice
        from fastlr.featurisers.encoder import Cache

        model = model.with_encoder(cache=Cache())
    classes = sorted({class_number(model.labels, x, "--class") for x in flags["classes"]})
    if not classes and model.decision.positive is None:
        raise InputError(f"name the class to keep with --class: {classes_in_words(model.labels)}")
    own = [] if model.decision.positive is None else [model.decision.positive]
    classes = classes or own
    least = model.decision.positive_from if least is None and classes == own else least
    wishes = {"labelled": False, "verbatim": True, "added_column": column}
    request = request_for(model, layout_of(flags), **wishes)
    least = _USUAL_THRESHOLD if least is None else least
    return _Filter(model, request, classes, least, flags["invert"])


def _check_files(flags: Flags, paths: Sequence[str]) -> None:
    if len({path if path == "-" else os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("-o and --rejected name the same file")
    if "-" in paths and flags["as_json"]:
        raise InputError("--json prints to standard output, so the rows need a file: -o FILE")
    for path in paths:
        if path != "-":
            check_output(path, [flags["model"], *flags["data"]])
            if around := input_folder_around(path, flags["data"]):
                raise InputError(f"{path} is within the input {around}; name a file outside it")


def _into_files(flags: Flags, job: _Filter, paths: Sequence[str]) -> tuple[_Filter, Counter[str]]:
    _check_files(flags, paths)

    @contextlib.contextmanager
    def opened(job: _Filter) -> Iterator[Stream]:
        with stream_of(flags, job.model, job.request) as stream:
            for path in paths:
                copying.check_name(stream, path)
            yield stream

    if flags["top_share"]:
        hushed = warnings.catch_warnings(action="ignore")
        with progress.stage("ranking"), hushed, opened(job.for_ranking) as stream:
            job = replace(job, threshold=job.ranks(stream).threshold(flags["top_share"]))
    with opened(job) as stream, contextlib.ExitStack() as stack:
        record = job.write(stream, [stack.enter_context(writing(path)) for path in paths])
    return job, Counter(record["counts"])


def _ranks_of(job: _Filter, shard: shards.Shard, stream: Callable[[], Stream]) -> Ranks:
    return job.ranks(stream())


def _with_top_share(job: _Filter, run: shards.Run, share: float) -> tuple[_Filter, shards.Run]:
    """Find the threshold, unless a shard is done that has it from the very same inputs."""
    stamps = sorted((shard.name, shard.size, shard.changed) for shard in run.shards)
    job = replace(job, inputs=hashlib.sha1(json.dumps(stamps).encode()).hexdigest())
    kept = [x.record if x.record and x.record["inputs"] == job.inputs else None for x in run.shards]
    run = replace(run, shards=[x._replace(record=y) for x, y in zip(run.shards, kept, strict=True)])
    if record := next(filter(None, kept), None):
        return replace(job, threshold=record["threshold"]), run
    with progress.stage("ranking"):
        ranking = job.for_ranking
        outcomes = run.runner.each(ranking, run.shards, functools.partial(_ranks_of, ranking))
        ranks = Ranks.merged(outcome.result for outcome in outcomes)
    return replace(job, threshold=ranks.threshold(share)), run


def _report(flags: Flags, job: _Filter, counts: Counter[str]) -> None:
    rows, passed, share = counts["rows"], counts["passed"], flags["top_share"]
    if share and passed > share * rows * (1 + _SHARE_ERROR) + 1:
        message = f"{passed / rows:.1%} of the rows pass, since many tie at the threshold"
        warnings.warn(message, DataWarning, stacklevel=1)
    if flags["as_json"]:
        print(json.dumps({"rows": rows, "passed": passed, "threshold": job.threshold}))
    elif not flags["quiet"]:
        say(
            f"{passed:,} of {rows:,} rows passed ({passed / max(rows, 1):.1%}), from a score of "
            f"{job.threshold:.6g}" + f"; the other {rows - passed:,} were copied" * job.invert
        )


def run_filter(flags: Flags) -> None:
    job, share = _job(flags), flags["top_share"]
    paths = [flags["output"] or "-", *filter(None, [flags["rejected"]])]
    if len(set(map(shards.is_folder, paths))) > 1:
        raise InputError("-o and --rejected must both be folders, or both be files")
    for path in expanded(flags["data"]) if share and not flags["scheduler"] else ():
        if path == "-" or not (os.path.isfile(path) or os.path.isdir(path)):
            raise InputError(
                "--top-share reads the rows twice, so it needs files and not a pipe; "
                "--min-probability works on a pipe"
            )
    if not shards.is_folder(paths[0]):
        with scoring(flags):
            job, counts = _into_files(flags, job, paths)
        _report(flags, job, counts)
        return
    settings = {"classes": job.classes, "min_probability": None if share else job.threshold}
    with scoring(flags), shards.sharded(flags, job, **settings) as run:
        job, run = _with_top_share(job, run, share) if share else (job, run)
        counts = run.write(job)
    _report(flags, job, counts)
    run.check()
