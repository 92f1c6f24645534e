"""`fastlr train`."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

from fastlr import jobs
from fastlr.cli.console import announce_compilation, progress_bar, say
from fastlr.cli.flags import Flags, check_output, given
from fastlr.cli.summary import estimate
from fastlr.errors import InputError
from fastlr.model import storage
from fastlr.model.scorers.tree import Tree
from fastlr.model.trained import Model
from fastlr.runtime.memory import share_one_heap
from fastlr.spec.plan import Plan, make_plan, settings_of
from fastlr.spec.recipe import Recipe
from fastlr.training.progress import Watch


def _outcome(model: Model) -> str:
    report = model.report
    proof = "" if math.isnan(report.gap) else f", within {report.gap:.1e} of the optimum"
    fit = f"C={report.C:g}, {report.epochs} epochs{proof}"
    if isinstance(tree := model.scorer, Tree):
        trees = "a label tree" if tree.trees == 1 else f"{tree.trees} label trees"
        fit = (
            f"{trees} of {tree.shape.nodes:,} nodes, C={report.C:g}, tau={tree.tau:g}, "
            f"each node within {report.pruned_gap:.1e} of its optimum"
        )
    return (
        f"{report.rows:,} rows, {len(model.classes):,} classes, "
        f"{model.scorer.n_features:,} features; {fit}"
    )


@contextlib.contextmanager
def training(flags: Flags, **reading: Any) -> Iterator[tuple[jobs.Loaded, Plan, Watch]]:
    """The files, read, for any command that takes the flags of `train`."""
    quiet, settings = flags["quiet"], given(flags)
    plan = make_plan(settings)
    if flags.get("output") is not None:
        check_output(flags["output"], [] if flags["scheduler"] else flags["data"])
    if plan.memory:
        share_one_heap()
    if not quiet:
        announce_compilation()
    with jobs.load_files(flags["data"], plan, flags["scheduler"], **reading) as loaded:
        plan = make_plan(settings, text=loaded.layout.format != "svmlight")
        if plan.recipe and not loaded.layout.is_text:
            flag, content = min(settings_of(Recipe, settings)), loaded.layout.content
            raise InputError(f"{flags['data'][0]} is {content}, so --{flag} does not apply")
        if not quiet:
            say(loaded.description.account)
        with progress_bar(quiet=quiet) as progress:
            yield (
                loaded,
                plan,
                Watch(progress, flags["checkpoint"], (lambda _: None) if quiet else say),
            )


def run(flags: Flags) -> None:
    started, quiet = time.perf_counter(), flags["quiet"]
    with training(flags) as (loaded, plan, watch):
        model = jobs.train(loaded, plan, watch)
    if message := model.report.shortfall:
        warnings.warn(message, stacklevel=1)
    storage.save(model, flags["output"])
    if not quiet:
        say(f"{_outcome(model)}; saved {flags['output']} in {time.perf_counter() - started:.1f} s")
        if held_out := estimate(model):
            say(f"held out: {held_out}")
