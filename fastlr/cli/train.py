"""`fastlr train`."""

import math
import time
import warnings
from dataclasses import replace

from fastlr import jobs
from fastlr.cli.console import announce_compilation, progress_bar, say
from fastlr.cli.flags import Flags, check_output, given
from fastlr.errors import InputError
from fastlr.model import storage
from fastlr.model.trained import Model
from fastlr.spec.layout import Layout
from fastlr.spec.options import PERCEPTRON, Options, parse_size
from fastlr.spec.recipe import Recipe
from fastlr.training.pipeline import Watch, shortfall

_NOT_FOR_PERCEPTRON = {"C", "l1_ratio", "learning_rate", "multi_class", "early_stopping"}


def _options(flags: Flags) -> Options:
    settings = given(flags, Options)
    if settings.get("solver") == "perceptron":
        if extra := settings.keys() & _NOT_FOR_PERCEPTRON:
            raise InputError(f"the perceptron has no {min(extra)}; solver 'sgd' has")
        settings = {**PERCEPTRON, **settings, "solver": "sgd"}
    return Options(**settings)


def _reading(layout: Layout) -> str:
    if not layout.text_columns:
        return f"read as {layout.format}"
    texts = " and ".join(map(repr, layout.text_columns))
    return f"read as {layout.format}: the label is column {layout.label_column!r}, the text {texts}"


def _outcome(model: Model) -> str:
    about = model.about
    proof = "" if math.isnan(about["gap"]) else f", within {about['gap']:.1e} of the optimum"
    return (
        f"{about['rows']:,} rows, {len(model.classes):,} classes, "
        f"{model.weights.width:,} features; "
        f"C={about['C']:g}, {len(about['history'])} epochs{proof}"
    )


def run(flags: Flags) -> None:
    started, quiet = time.perf_counter(), flags["quiet"]
    options, layout = _options(flags), Layout(**given(flags, Layout))
    recipe = Recipe(**settings) if (settings := given(flags, Recipe)) else None
    memory = None if flags["memory"] is None else parse_size(flags["memory"])
    check_output(flags["output"], [] if flags["scheduler"] else flags["data"])
    if not quiet:
        announce_compilation()
    with jobs.load_files(
        flags["data"], layout, options.n_jobs, memory, flags["scheduler"]
    ) as loaded:
        if recipe and not loaded.is_text:
            raise InputError(
                f"{flags['data'][0]} is svmlight data, so --{min(settings)} does not apply"
            )
        if loaded.is_text and flags["C"] is None and not options.perceptron:
            options = replace(options, C="auto")
        if not quiet:
            say(_reading(loaded.layout))
        with progress_bar(quiet=quiet) as progress:
            model = jobs.train(loaded, options, recipe, Watch(progress, flags["checkpoint"]))
    if message := shortfall(model):
        warnings.warn(message, stacklevel=1)
    storage.save(model, flags["output"])
    if not quiet:
        say(f"{_outcome(model)}; saved {flags['output']} in {time.perf_counter() - started:.1f} s")
