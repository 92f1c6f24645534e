"""From rows of numbers to a model."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fastlr.model.scorers.flat import Weights
from fastlr.model.trained import Decision, Model
from fastlr.spec.options import Options
from fastlr.training.examples import Examples, prepared, screened
from fastlr.training.learners.flat.checkpoint import Checkpoint
from fastlr.training.learners.flat.waves import Progress, fit, silent
from fastlr.training.selection.calibration import HeldOut
from fastlr.training.selection.search import plan_folds, search


@dataclass(frozen=True)
class Watch:
    """What goes on beside training, and changes nothing in its result."""

    progress: Progress = silent
    checkpoint: str | os.PathLike[str] | None = None


def recorded(options: Options) -> dict[str, Any]:
    """The options as JSON values, less those that must not change a model's bytes."""
    record = {k: v.item() if isinstance(v, np.generic) else v for k, v in asdict(options).items()}
    del record["n_jobs"], record["prove"]
    if not isinstance(options.class_weight, str | None):
        record["class_weight"] = [list(pair) for pair in options.class_weight.items()]
    return record


def final_fit(
    examples: Examples, options: Options, C: float, watch: Watch, start: Weights | None = None
) -> Model:
    """`examples` are prepared."""
    chosen = replace(options, C=C)
    checkpoint = Checkpoint(watch.checkpoint, examples, chosen) if watch.checkpoint else None
    examples = screened(examples, chosen)
    result = fit(
        examples, chosen, start and start.over(examples.columns), watch.progress, checkpoint
    )
    about = {
        "options": recorded(options),
        "rows": examples.summary.rows,
        "C": C,
        "solvers": result.solvers,
        "converged": result.converged,
        "gap": result.gap,
        "pruned_gap": result.pruned_gap,
        "history": result.history,
    }
    decision = Decision(examples.multilabel, examples.is_softmax(options), not options.perceptron)
    weights = replace(result.weights, columns=examples.columns)
    return Model(weights, examples.classes, decision, about=about)


def train_matrix(
    examples: Examples, options: Options, watch: Watch, start: Weights | None = None
) -> Model:
    examples = prepared(examples, options, None if start is None else start.used_columns())
    if options.C == "auto":
        splits = [(examples, fold) for fold in plan_folds(examples, options.random_state)]
        C = search(splits, options, HeldOut.log_loss, watch.progress).C
    else:
        C = float(options.C)
    return final_fit(examples, options, C, watch, start)


def shortfall(model: Model) -> str | None:
    """What to tell the user if training stopped before it had converged."""
    about = model.about
    if about["converged"]:
        return None
    epochs, options = len(about["history"]), about["options"]
    reached = "" if np.isnan(about["gap"]) else f" at a gap of {about['gap']:.2g}"
    mend = "raise max_iter" if epochs >= options["max_iter"] else "raise tol or scale the columns"
    return (
        f"training stopped after {epochs} epochs{reached}, short of tol={options['tol']:g}: {mend}"
    )
