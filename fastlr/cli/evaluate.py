"""`fastlr evaluate` and `calibrate`, which run a model over labelled files."""

import functools
from collections.abc import Sequence
from typing import Any

from fastlr.cli.console import say
from fastlr.cli.describe import opened_model
from fastlr.cli.options import Flags
from fastlr.cli.predict import (
    check_replacement,
    layout_of,
    load_model,
    scoring,
    stream_of,
    with_labels_as_trained,
)
from fastlr.cli.reports import estimates, show
from fastlr.errors import InputError
from fastlr.inference import request_for, streaming_from
from fastlr.model import storage
from fastlr.model.comparison import compared
from fastlr.model.metrics import Evaluation, evaluation_of, warn_of_unknown
from fastlr.model.trained import Model
from fastlr.parts.labels import Matcher, classes_in_words
from fastlr.readers.paths import opened
from fastlr.readers.request import Request
from fastlr.readers.source import Source
from fastlr.runtime.tasks import thread_count
from fastlr.spec.plan import make_plan
from fastlr.write.files import check_output, claimed


def _rival(flags: Flags, model: Model) -> Model:
    """The model of --against. It shares --encoder, if it has the same one."""
    other = storage.load(flags["against"])
    if max(map(Matcher(model.labels).place, other.labels)) < 0:
        raise InputError(
            f"the two models have no class in common: {flags['model']} has "
            f"{classes_in_words(model.labels)}, and {flags['against']} has "
            f"{classes_in_words(other.labels)}"
        )
    ours, theirs = model.featuriser.encoder, other.featuriser.encoder
    if ours and theirs and ours.description.checksum == theirs.description.checksum:
        other = other.with_encoder_in(flags["encoder"])
    if theirs:
        other.featuriser.encoder.open()
    return other


def _count(
    evaluation: Evaluation, sources: Sequence[Source], request: Request, flags: Flags
) -> None:
    threads = thread_count(flags["n_jobs"])
    with streaming_from(evaluation.model, sources, request, threads) as stream:
        for part in stream.each(evaluation.of_batch):
            evaluation.merge(part)
    if not evaluation.rows:
        raise InputError(f"{flags['data'][0]}: there are no labelled rows to evaluate")


def _comparison(ours: Evaluation, theirs: Evaluation, name: str) -> dict[str, Any]:
    if ours.rows != theirs.rows:
        raise InputError(
            f"the two models read {ours.rows:,} and {theirs.rows:,} labelled rows from this data; "
            "name the --label-column for both"
        )
    warn_of_unknown(theirs.unknown, name)
    report = theirs.report()
    own = {key: report[key] for key in ("accuracy", "log_loss", "positive")}
    return own | compared(ours.outcomes(), theirs.outcomes())


def _positive_in(model: Model, other: Evaluation) -> int | None:
    """Find the class that the `other` evaluation reports on."""
    if other.positive is None or model.decision.multilabel:
        return None
    place = Matcher(model.labels).place(other.model.labels[other.positive])
    return place if place >= 0 else None


def run_evaluate(flags: Flags) -> None:
    against, least = flags["against"], flags["min_probability"]
    model, theirs = load_model(flags), None
    flags = with_labels_as_trained(flags, model)
    ours = evaluation_of(model, least, flags["positive"], "--positive", keeps_rows=bool(against))
    if against:
        rival = _rival(flags, model)
        theirs = Evaluation(rival, positive=_positive_in(rival, ours), keeps_rows=True)
        if ours.positive is None:
            ours = Evaluation(ours.model, positive=_positive_in(model, theirs), keeps_rows=True)
    if flags["plot"]:
        from fastlr.cli import plot

        check_output(flags["plot"], [flags["model"], *filter(None, [against]), *flags["data"]])
        plot.check_name(flags["plot"])
    request_of = functools.partial(request_for, given=layout_of(flags))
    with scoring(flags), opened(flags["data"], request := request_of(model)) as sources:
        _count(ours, sources, request, flags)
        if theirs:
            _count(theirs, sources, request_of(theirs.model), flags)
    ours.warn(has_own_threshold=least is None)
    report = ours.report() | ({"against": _comparison(ours, theirs, against)} if theirs else {})
    if flags["plot"]:  # first, since a closed pipe ends the command
        plot.draw(ours, flags["plot"])
    show(report, model.labels, flags, multilabel=model.decision.multilabel)


def run_calibrate(flags: Flags) -> None:
    with claimed(flags["output"], flags["data"]):
        model, flaw = _recalibrated(flags)
        check_replacement(flags, flaw)
        storage.save(model, flags["output"])
    for line in () if flags["quiet"] else (f"saved {flags['output']}", *estimates(model)):
        say(line)


def _recalibrated(flags: Flags) -> tuple[Model, str]:
    from fastlr.training.recalibration import recalibrated  # evaluate starts sooner without

    flags = with_labels_as_trained(flags, model := opened_model(flags))
    settings, names = model.targets(), ("target_precision", "target_recall")
    if any(flags[name] is not None for name in names):
        settings |= {name: flags[name] for name in names}
    settings |= {} if flags["positive"] is None else {"positive": flags["positive"]}
    plan = make_plan(settings | {"n_jobs": flags["n_jobs"], "is_command": True})
    with scoring(flags), stream_of(flags, model, request_for(model, layout_of(flags))) as stream:
        return recalibrated(model, stream.each(lambda batch: batch), plan)
