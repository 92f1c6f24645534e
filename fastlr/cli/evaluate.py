"""`fastlr evaluate`."""

import warnings

from fastlr.cli.flags import Flags, batches, check_output, load_model
from fastlr.cli.summary import show
from fastlr.errors import DataWarning, InputError
from fastlr.model.metrics import Evaluation


def run(flags: Flags) -> None:
    model = load_model(flags)
    if flags["plot"]:
        from fastlr.cli import plot

        check_output(flags["plot"], [flags["model"], *flags["data"]])
        plot.check_name(flags["plot"])
    evaluation = Evaluation(model)
    for batch in batches(model, flags, labelled=True):
        evaluation.add(batch)
    if not evaluation.rows:
        raise InputError(f"{flags['data'][0]}: there are no labelled rows to evaluate")
    if unknown := evaluation.unknown:
        message = (
            f"{unknown.total():,} labels, such as {next(iter(unknown))!r}, are unknown to the model"
        )
        warnings.warn(f"{message} and count as mistakes", DataWarning, stacklevel=1)
    if flags["plot"]:  # first, since a closed pipe ends the command
        plot.draw(evaluation, flags["plot"])
    show(evaluation.report(), multilabel=model.decision.multilabel, as_json=flags["as_json"])
