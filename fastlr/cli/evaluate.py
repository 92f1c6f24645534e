"""`fastlr evaluate` and `calibrate`, which run a model over labelled files."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastlr.cli.console import say
from fastlr.cli.describe import opened_model
from fastlr.cli.options import Flags
from fastlr.cli.predict import (
    check_replacement,
    layout_of,
    load_model,
    refuse_for_grades,
    scoring,
    stream_of,
    with_labels_as_trained,
)
from fastlr.cli.reports import estimates, show
from fastlr.errors import InputError
from fastlr.metrics.classes import Evaluation, evaluation_of, warn_of_unknown
from fastlr.metrics.comparison import compared, compared_grades
from fastlr.metrics.grades import grade_quality, graded_rows
from fastlr.model import storage
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher, classes_in_words
from fastlr.predict.stream import Result, request_for, streaming_from
from fastlr.read.paths import opened
from fastlr.read.source import Source
from fastlr.runtime.tasks import thread_count
from fastlr.settings.plan import make_plan
from fastlr.write.files import check_output, claimed


def _rival(flags: Flags, model: Model) -> Model:
    """Load the model of --against. It shares --encoder, if it has the same one."""
    other = storage.load(flags["against"])
    if model.is_graded != other.is_graded:
        raise InputError("one of the two models gives grades, and the other classes")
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


def _each(
    model: Model, work: Callable[[Batch], Result], sources: Sequence[Source], flags: Flags
) -> Iterator[Result]:
    request, is_empty = request_for(model, layout_of(flags)), True
    with streaming_from(model, sources, request, thread_count(flags["n_jobs"])) as stream:
        for result in stream.each(work):
            is_empty = False
            yield result
    if is_empty:
        raise InputError(f"{flags['data'][0]}: there are no labelled rows to evaluate")


def _check_rows(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise InputError(
            f"the two models read {ours:,} and {theirs:,} labelled rows from this data; "
            "name the --label-column for both"
        )


def _grade_report(model: Model, flags: Flags) -> dict[str, object]:
    refuse_for_grades(flags, "--positive", "--min-probability", "--plot")
    models = [model, _rival(flags, model)] if flags["against"] else [model]
    with scoring(flags), opened(flags["data"], request_for(model, layout_of(flags))) as sources:
        each = (_each(x, functools.partial(graded_rows, x), sources, flags) for x in models)
        rows = [np.hstack(list(parts)) for parts in each]
    report, *others = (vars(grade_quality(*own)) for own in rows)
    for other in others:
        _check_rows(report["rows"], other["rows"])
        report["against"] = other | compared_grades(*rows)
    return report


def _comparison(ours: Evaluation, theirs: Evaluation, name: str) -> dict[str, object]:
    _check_rows(ours.rows, theirs.rows)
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
    if model.is_graded:
        show(_grade_report(model, flags), (), flags, multilabel=False)
        return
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
    with (
        scoring(flags),
        opened(flags["data"], request_for(model, layout_of(flags))) as sources,
    ):
        for each in filter(None, [ours, theirs]):
            for part in _each(each.model, each.of_batch, sources, flags):
                each.merge(part)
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
    from fastlr.update.recalibration import recalibrated  # evaluate starts sooner without

    flags = with_labels_as_trained(flags, model := opened_model(flags))
    settings, names = model.targets(), ("target_precision", "target_recall")
    if any(flags[name] is not None for name in names):
        settings |= {name: flags[name] for name in names}
    settings |= {} if flags["positive"] is None else {"positive": flags["positive"]}
    plan = make_plan(settings | {"n_jobs": flags["n_jobs"], "is_command": True})
    with scoring(flags), stream_of(flags, model, request_for(model, layout_of(flags))) as stream:
        return recalibrated(model, stream.each(lambda batch: batch), plan)
